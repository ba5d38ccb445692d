"""Memory maps and image directories that are read on demand."""

import zlib

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from reglab.data import lazy
from reglab.data.checksums import compute_checksum, compute_fingerprint
from reglab.data.lazy import LazyArray, select_inputs
from reglab.data.loading import load_source
from reglab.data.memory_maps import ArrayReader
from reglab.data.objects import load_object, store_object
from reglab.data.scanning import Scanner
from reglab.data.splits import split_source
from reglab.errors import Refusal

from harness import load_weights, train_run

ARRAYS = "reglab.data.arrays.arrays"


@pytest.fixture(autouse=True)
def temporary_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("REGLAB_CACHE", str(tmp_path / "cache"))


def create_images(count=400):
    """Channels-last images, of which the last 20 repeat the first, half of them with noise."""
    x = np.random.default_rng(0).integers(250, size=(count, 6, 5, 3), dtype=np.uint8)
    x[-20:] = x[:20]
    x[-10:, 0, 0] += 1
    return x, np.arange(count) % 2


@given(st.integers(1, 40), st.integers(1, 9), st.lists(st.integers(0, 10**6), max_size=50))
def test_checksum_of_lazy_rows_is_that_of_their_bytes(row_count, width, indices):
    x = np.random.default_rng(width).random((row_count, width), np.float32)
    reader, rows = ArrayReader(x, np.float32), np.array(indices, np.intp) % row_count
    reader.scan = Scanner().scan_reader(reader, "train")
    expected = zlib.crc32(b"'text'" + x[rows].tobytes() + x.tobytes())
    selected = select_inputs(LazyArray.from_reader(reader), rows)
    assert compute_checksum("text", selected, x) == f"{expected:08x}"


def write_source(kind, directory):
    x, y = create_images()
    if kind == "npz":
        np.savez(directory / "data.npz", y=y, x=x)
        return {"_target_": ARRAYS, "root": directory / "data.npz"}
    (root := directory / "data").mkdir()
    if kind == "npy":
        np.save(root / "X_train.npy", np.asfortranarray(x.astype(np.float64)))
        np.save(root / "y_train.npy", y)
        return {"_target_": ARRAYS, "root": root}
    for index, (pixels, label) in enumerate(zip(x, y, strict=True)):
        (root / str(label)).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(root / f"{label}/{index}.png")
    return {"_target_": "reglab.data.image_folder.image_folder", "root": root, "size": [6, 5]}


@pytest.mark.parametrize("kind", ["npz", "npy", "images"])
def test_streamed_source_has_the_fingerprint_and_splits_of_the_loaded(tmp_path, monkeypatch, kind):
    options = write_source(kind, tmp_path)
    loaded = load_source(options, 0)
    monkeypatch.setattr(lazy, "MAX_LOADED_BYTES", 1000)
    monkeypatch.setattr(lazy, "get_memory_limit", lambda: 3000)
    for _ in range(2):  # the second time, from the cached scan
        streamed = load_source(options, 0)
        assert isinstance(streamed.train.x, LazyArray)
        assert compute_fingerprint(streamed) == compute_fingerprint(loaded)
        actual, expected = split_source(streamed, 1), split_source(loaded, 1)
        assert "20 duplicates" in actual.method_description
        for name in ("train", "val", "test"):
            np.testing.assert_array_equal(getattr(actual, name).x[:], getattr(expected, name).x)


def test_changed_file_is_scanned_again(tmp_path):
    options = write_source("npy", tmp_path) | {"stream": True}
    before = compute_fingerprint(load_source(options, 0))
    np.load(tmp_path / "data/X_train.npy", mmap_mode="r+")[333, 1, 1, 1] += 1
    assert compute_fingerprint(load_source(options, 0)) != before


def test_streamed_run_equals_the_loaded(tmp_path, tiny):
    options = [*tiny, "data.normalize=false", "augment=hflip", "mixup=0.5", "dropout=0.2"]
    loaded = train_run(tmp_path / "loaded", *options)
    streamed = train_run(tmp_path / "streamed", *options, "data.stream=true")
    torch.testing.assert_close(load_weights(streamed), load_weights(loaded), rtol=0, atol=0)
    assert streamed.read_result().metrics == pytest.approx(loaded.read_result().metrics)


def test_compressed_arrays_cannot_be_streamed(tmp_path):
    x, y = create_images()
    np.savez_compressed(tmp_path / "data.npz", x=x, y=y)
    with pytest.raises(Refusal, match="needs uncompressed arrays"):
        load_source({"_target_": ARRAYS, "root": tmp_path / "data.npz", "stream": True}, 0)


@pytest.mark.skipif(not psutil.LINUX, reason="other systems count mapped pages differently")
def test_memory_map_does_not_stay_resident(tmp_path):
    np.save(file := tmp_path / "x.npy", np.ones((2000, 5000), np.float32))
    reader = ArrayReader(np.load(file, mmap_mode="r"), np.float32)
    assert reader.read_rows(np.arange(2000)).sum() == 10**7
    (mapping,) = (item for item in psutil.Process().memory_maps() if item.path == str(file))
    assert mapping.rss < file.stat().st_size / 10


def test_memory_map_is_pickled_by_its_path(tmp_path):
    np.save(tmp_path / "x.npy", x := np.arange(100_000.0).reshape(1000, 100))
    file = store_object(np.load(tmp_path / "x.npy", mmap_mode="r")[10:][5:900])
    assert file.stat().st_size < 1000
    np.testing.assert_array_equal(load_object(file), x[15:910])
