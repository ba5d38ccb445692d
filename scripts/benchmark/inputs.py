"""The files that the benchmarks read, all derived from Fashion-MNIST."""

import gzip
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

from PIL import Image

from reglab.data import fashion_mnist


def create_torchvision_copy(directory: Path) -> Path:
    """Write Fashion-MNIST into `directory` in torchvision's layout."""
    raw = directory / "FashionMNIST" / "raw"
    raw.mkdir(parents=True)
    for name in fashion_mnist.SHA256:
        (raw / name).write_bytes(
            gzip.decompress(fashion_mnist.find_idx_file(name, None).read_bytes())
        )
    return directory


@cache
def create_image_directory(side: int) -> Path:
    """Write 15,000 and 1,500 JPEG files in three classes, in the layout of Animal Faces."""
    directory, source = Path(f"images_{side}").resolve(), fashion_mnist.fashion_mnist()
    for split, (x, y), count in [("train", source.train, 5000), ("val", source.test, 500)]:
        for label in range(3):
            (directory / split / str(label)).mkdir(parents=True)
            for index, pixels in enumerate(x[y == label][:count]):
                image = Image.fromarray(pixels[0]).resize((side, side)).convert("RGB")
                image.save(directory / split / str(label) / f"{index}.jpg")
    return directory


@contextmanager
def use_empty_cache() -> Iterator[None]:
    """Use an empty reglab cache in this process and in its child processes."""
    with TemporaryDirectory() as directory, mock.patch.dict(os.environ, REGLAB_CACHE=directory):
        yield
