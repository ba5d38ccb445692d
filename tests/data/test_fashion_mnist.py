import gzip
import struct
from hashlib import sha256

import numpy as np
import pytest

from reglab.data import fashion_mnist as module
from reglab.data.fashion_mnist import fashion_mnist
from reglab.data.splits import split_source
from reglab.errors import Refusal

PIXELS = np.random.default_rng(0).integers(256, size=(3, 1, 28, 28), dtype=np.uint8)
IMAGES = "train-images-idx3-ubyte.gz"


def test_real_data_matches_published_statistics(user_cache_directory, monkeypatch):
    monkeypatch.setenv("REGLAB_CACHE", str(user_cache_directory))
    splits = split_source(fashion_mnist(), seed=0, normalize=True)
    for samples, class_size in [(splits.train, 5500), (splits.val, 500), (splits.test, 1000)]:
        assert samples.x.shape == (10 * class_size, 1, 28, 28)
        assert np.bincount(samples.y).tolist() == [class_size] * 10
    first = [splits.task.classes[label] for label in splits.test.y[:3]]
    assert first == ["Ankle boot", "Pullover", "Trouser"]
    assert np.ravel([splits.encoder.mean, splits.encoder.std]) == pytest.approx(
        (0.286, 0.353), abs=1e-3
    )


@pytest.fixture
def files(monkeypatch, tmp_path):
    """Four small files that count as the genuine ones."""
    contents = {}
    for part in ("train", "t10k"):
        header = struct.pack(">4i", 2051, 3, 28, 28)
        contents[f"{part}-images-idx3-ubyte"] = header + PIXELS.tobytes()
        contents[f"{part}-labels-idx1-ubyte"] = struct.pack(">2i3B", 2049, 3, 9, 0, 4)
    checksums = {name: sha256(content).hexdigest() for name, content in contents.items()}
    monkeypatch.setattr(module, "SHA256", checksums)
    monkeypatch.setattr(module, "DEBIAN_DIRECTORY", tmp_path / "debian")
    return {f"{name}.gz": gzip.compress(content) for name, content in contents.items()}


@pytest.fixture
def set_mirrors(files, server, monkeypatch):
    def set_mirrors(*behaviors):
        server.files = files
        monkeypatch.setattr(
            module, "MIRRORS", [f"{server.url}/{behavior}" for behavior in behaviors]
        )
        if "stalled" in behaviors:
            monkeypatch.setattr("reglab.data.cache.DOWNLOAD_TIMEOUT", 0.1)

    return set_mirrors


def write_files(files, directory):
    directory.mkdir()
    for name, content in files.items():
        (directory / name).write_bytes(content)


def assert_genuine(source):
    for samples in (source.train, source.test):
        np.testing.assert_array_equal(samples.x, PIXELS)
        assert samples.y.tolist() == [9, 0, 4]


def test_cached_copy_is_used(files, cache):
    write_files(files, cache / "fashion_mnist")
    assert_genuine(fashion_mnist())


def test_debian_copy_is_used(files):
    write_files(files, module.DEBIAN_DIRECTORY)
    assert_genuine(fashion_mnist())


def test_root_disables_other_locations(files, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_files(files, tmp_path / "mine")
    assert_genuine(fashion_mnist("~/mine"))
    write_files(files, module.DEBIAN_DIRECTORY)
    with pytest.raises(Refusal, match=f"data.root.*typo/{IMAGES}"):
        fashion_mnist("~/typo")


@pytest.mark.parametrize(
    "corrupt", [lambda content: content[:-20], lambda _: gzip.compress(b"digits")]
)
def test_error_names_corrupt_copy_despite_cached_array(files, corrupt):
    write_files(files, module.DEBIAN_DIRECTORY)
    fashion_mnist()
    (module.DEBIAN_DIRECTORY / IMAGES).write_bytes(corrupt(files[IMAGES]))
    with pytest.raises(Refusal, match=IMAGES):
        fashion_mnist()


def test_mirrors_are_tried_in_order_and_once(set_mirrors, server):
    set_mirrors("missing", "truncated", "html", "good", "slow")
    assert_genuine(fashion_mnist())
    assert_genuine(fashion_mnist())
    behaviors = [path.split("/")[1] for path in server.requests]
    assert behaviors == ["missing", "truncated", "html", "good"] * 4


@pytest.mark.parametrize(
    ("behavior", "reason"),
    [("missing", "404"), ("truncated", "Incomplete"), ("stalled", "timed out"), ("html", "gzip")],
)
def test_failed_download_leaves_no_file_and_gives_remedy(set_mirrors, cache, behavior, reason):
    set_mirrors(behavior)
    with pytest.raises(Refusal, match=f"files in {cache}/fashion_mnist.*{reason}"):
        fashion_mnist()
    assert not list(cache.rglob("*.gz*"))


def test_download_with_wrong_checksum_is_refused(files, set_mirrors, cache):
    files[IMAGES] = gzip.compress(b"digits")
    set_mirrors("good")
    with pytest.raises(Refusal, match="checksum"):
        fashion_mnist()
    assert not list(cache.rglob("*.gz*"))


def test_checksum_error_under_root_does_not_advise_deletion(files, tmp_path):
    for name in files:
        (tmp_path / name).write_bytes(gzip.compress(b"digits"))
    with pytest.raises(Refusal, match=r"checksum.*set data\.root to a genuine copy"):
        fashion_mnist(tmp_path)
