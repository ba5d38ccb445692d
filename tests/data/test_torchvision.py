"""torchvision's sets, from files and a server on loopback that the tests make."""

import gzip
import pickle
import struct
import threading
from functools import partial
from hashlib import md5
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from PIL import Image
from torchvision import datasets

from reglab.config.compose import compose_configs
from reglab.data.torchvision_set import torchvision_set
from reglab.errors import Refusal

from harness import run_cli, train_run

GENERATOR = np.random.default_rng(0)
IMAGES = {"train": GENERATOR.integers(256, size=(60, 28, 28), dtype=np.uint8)}
IMAGES["t10k"] = GENERATOR.integers(256, size=(20, 28, 28), dtype=np.uint8)


@pytest.fixture
def archives(tmp_path, monkeypatch):
    """MNIST's four files, small, on a loopback server."""
    (directory := tmp_path / "archives").mkdir()
    monkeypatch.setenv("REGLAB_CACHE", str(tmp_path / "cache"))
    for part, x in IMAGES.items():
        contents = {"images-idx3": struct.pack(">4i", 2051, *x.shape) + x.tobytes()}
        contents["labels-idx1"] = struct.pack(">2i", 2049, len(x)) + bytes(
            n % 10 for n in range(len(x))
        )
        for kind, content in contents.items():
            (directory / f"{part}-{kind}-ubyte.gz").write_bytes(gzip.compress(content))
    checksums = [(file.name, md5(file.read_bytes()).hexdigest()) for file in directory.iterdir()]
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)
    ) as server:
        threading.Thread(target=server.serve_forever).start()
        monkeypatch.setattr(datasets.MNIST, "resources", checksums)
        monkeypatch.setattr(datasets.MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
        yield directory
        server.shutdown()


@pytest.mark.parametrize("is_downloaded", [True, False])
def test_mnist_matches_its_files_and_is_decoded_once(archives, monkeypatch, is_downloaded):
    root = None if is_downloaded else archives
    source = torchvision_set("MNIST", root)
    assert np.array_equal(source.train.x[:, 0], IMAGES["train"])
    assert (source.test.y.tolist(), source.classes[3]) == ([*range(10)] * 2, "3 - three")
    assert len(list(archives.iterdir())) == 4
    monkeypatch.delattr(datasets, "MNIST")
    assert np.array_equal(torchvision_set("MNIST", root).test.x, source.test.x)


def test_cnn_trains_on_mnist(archives, tmp_path):
    options = ["data=mnist", "model=cnn", "hidden=[8]", "dropout=0.1", "batch_norm=true", "l2=1e-3"]
    result = train_run(tmp_path, *options, "epochs=2").read_result()
    assert (result.status, result.config["data"]["dataset"]) == ("finished", "MNIST")
    with pytest.raises(Refusal, match="needs images"):
        train_run(tmp_path, "data=toy", "model=cnn")


def test_download_error_names_target_directory(archives, monkeypatch):
    monkeypatch.setattr(datasets.MNIST, "mirrors", [])
    with pytest.raises(Refusal, match=r"download of MNIST failed.*put its files in .*cache"):
        torchvision_set("MNIST")
    with pytest.raises(Refusal, match="did you mean CIFAR10"):
        torchvision_set("CIFAR1O", archives)


def test_dataset_with_split_argument_and_mixed_sizes_is_read(archives, monkeypatch):
    class Mixed(datasets.VisionDataset):
        def __init__(self, root, split, shade):
            self.n, self.shade = {"train": 6, "test": 4}[split], shade

        def __len__(self):
            return self.n

        def __getitem__(self, row):
            return Image.new("RGB", (9 + row, 12), (self.shade, row, 0)), row % 2

    monkeypatch.setattr(datasets, "Mixed", Mixed, raising=False)
    source = torchvision_set("Mixed", archives, size=5, shade=7)
    assert (source.train.x.shape, source.test.x[3, :, 0, 0].tolist()) == ((6, 3, 5, 5), [7, 3, 0])
    with pytest.raises(Refusal, match="differ in size"):
        torchvision_set("Mixed", archives, shade=7)


@pytest.mark.parametrize("name", ["mnist", "kmnist", "cifar10"])
def test_built_in_configs_name_torchvision_classes(name):
    (config,) = compose_configs([[f"data={name}"]])
    assert issubclass(getattr(datasets, config.data.arguments["dataset"]), datasets.VisionDataset)


@pytest.mark.parametrize("directory", ["", "raw", "MNIST/raw"])
def test_unpacked_files_are_read_without_a_download(archives, tmp_path, monkeypatch, directory):
    (unpacked := tmp_path / "root" / directory).mkdir(parents=True)
    for archive in archives.iterdir():
        (unpacked / archive.stem).write_bytes(gzip.decompress(archive.read_bytes()))
    monkeypatch.setattr(datasets.MNIST, "mirrors", [])
    before = set(tmp_path.glob("root/**"))
    source = torchvision_set("MNIST", tmp_path / "root")
    assert np.array_equal(source.test.x[:, 0], IMAGES["t10k"])
    assert set(tmp_path.glob("root/**")) == before


def test_unpacked_cifar_batches_are_read(archives, tmp_path, monkeypatch):
    (root := tmp_path / "batches").mkdir()
    images = GENERATOR.integers(256, size=(4, 3072), dtype=np.uint8)

    def write_batch(name, content):
        (root / name).write_bytes(pickle.dumps(content))
        return [name, md5((root / name).read_bytes()).hexdigest()]

    batch = {"data": images, "labels": [0, 1, 0, 1]}
    name, checksum = write_batch("batches.meta", {"label_names": ["cat", "dog"]})
    meta = {"filename": name, "key": "label_names", "md5": checksum}
    monkeypatch.setattr(datasets.CIFAR10, "meta", meta)
    monkeypatch.setattr(datasets.CIFAR10, "train_list", [write_batch("data_batch_1", batch)])
    monkeypatch.setattr(datasets.CIFAR10, "test_list", [write_batch("test_batch", batch)])
    monkeypatch.setattr(datasets.CIFAR10, "url", f"{datasets.MNIST.mirrors[0]}absent.tar.gz")
    assert np.array_equal(torchvision_set("CIFAR10", root).train.x.reshape(4, -1), images)


def test_nothing_is_downloaded_into_root(archives, tmp_path):
    (root := tmp_path / "empty").mkdir()
    with pytest.raises(Refusal, match=r"data\.root: torchvision cannot read MNIST"):
        torchvision_set("MNIST", root)
    assert list(root.iterdir()) == []


def test_evaluate_accepts_integer_labels_for_named_classes(archives, tmp_path):
    run = train_run(tmp_path / "out", "data=mnist", "hidden=[4]", "epochs=1")
    np.savez(tmp_path / "test.npz", x=IMAGES["t10k"], y=np.arange(20) % 10)
    done = run_cli("evaluate", run.path, tmp_path / "test.npz")
    assert f"loss {run.read_result().metrics['test/loss']:.4f}" in done.stdout, done.stderr
