"""Fashion-MNIST (Zalando Research, MIT licence), verified against its checksums."""

import gzip
import zlib
from hashlib import sha256
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from reglab.data import cache
from reglab.data.source import Samples, Source
from reglab.errors import Refusal
from reglab.files import write_bytes

CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
DEBIAN_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
MIRRORS = (
    "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion",
    "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
)
# Checksums of the decompressed bytes, because Debian compresses the same data differently.
SHA256 = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}


def fashion_mnist(root: str | Path | None = None) -> Source:
    """Load the 60,000 training images and the official 10,000 test images.

    Args:
        root: A directory with the four .gz files. None uses the cache, Debian's package or a
            download, in that order.
    """

    def read_split(prefix: str) -> Samples:
        # The IDX headers are skipped unparsed, since the checksums cover them.
        pixels = _read_idx_file(f"{prefix}-images-idx3-ubyte", root)[16:]
        labels = _read_idx_file(f"{prefix}-labels-idx1-ubyte", root)[8:]
        return Samples(pixels.reshape(-1, 1, 28, 28), labels.astype(np.int64))

    return Source(read_split("train"), test=read_split("t10k"), classes=CLASSES)


def _read_idx_file(name: str, root: str | Path | None) -> NDArray[np.uint8]:
    path = find_idx_file(name, root)

    def decode_file() -> NDArray[np.uint8]:
        try:
            return np.frombuffer(_decompress_and_verify(name, path.read_bytes()), np.uint8)
        except (OSError, ValueError) as error:
            remedy = "set data.root to a genuine copy, or use data=arrays for other data"
            if path.is_relative_to(cache.get_cache_directory()):
                remedy = "delete this cached copy to download it again"
            raise Refusal(f"cannot use {path} ({error}): {remedy}") from error

    return cache.load_cached_array(path, [path], decode_file)


def find_idx_file(name: str, root: str | Path | None) -> Path:
    """Return the path of `name`.gz in `root`, or else of a local copy, downloaded if necessary."""
    file_name = f"{name}.gz"
    if root is not None:
        path = Path(root).expanduser().resolve() / file_name
        if not path.is_file():
            raise Refusal(f"data.root: there is no {path}; put it there, or set data.root=null")
        return path

    cache_path = cache.get_cache_directory() / "fashion_mnist" / file_name
    for path in (cache_path, DEBIAN_DIRECTORY / file_name):
        if path.is_file():
            return path
    urls = [f"{mirror}/{file_name}" for mirror in MIRRORS]
    hint = (
        f"Fashion-MNIST cannot be downloaded: put its four .gz files in {cache_path.parent}, "
        "or install Debian's package dataset-fashion-mnist"
    )
    with cache.lock_cache_directory(cache_path.parent):
        if not cache_path.is_file():  # another job may have downloaded it in the meantime
            content = cache.download_file(urls, lambda gz: _decompress_and_verify(name, gz), hint)
            write_bytes(cache_path, content)
    return cache_path


def _decompress_and_verify(name: str, compressed: bytes) -> bytes:
    try:
        content = gzip.decompress(compressed)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError("not a valid gzip file") from error
    if sha256(content).hexdigest() != SHA256[name]:
        raise ValueError("its checksum does not match Fashion-MNIST")
    return content
