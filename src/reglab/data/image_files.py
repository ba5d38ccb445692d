"""Finding the image files in a directory, and decoding them in parallel."""

import os
import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reglab.data.decoding import decode_image
from reglab.data.lazy import RowReader
from reglab.data.limits import require_capacity
from reglab.errors import Refusal
from reglab.machine import count_cores
from reglab.processes import exit_with_parent, get_parent_sentinel

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".jp2", ".tga", ".pbm", ".pgm", ".ppm", ".pnm"),
    *(".heic", ".heif", ".jxl"),  # unsupported: listed so that they raise an error, not get skipped
)
IGNORED_DIRECTORY_NAMES = {
    *("__macosx", "__pycache__", "@eadir", "#recycle", "$recycle.bin", "lost+found"),
    "system volume information",
}
MAX_WORKERS = 8
MAX_FILES_PER_TASK = 256
MIN_FILES_FOR_PROCESSES = 2000


def find_images(directory: str | Path) -> list[Path]:
    """Return the image files at any depth, in an order that is independent of the file system."""
    directory = Path(directory).expanduser()
    paths = []
    try:
        with os.scandir(directory) as listing:
            entries = sorted(listing, key=lambda entry: (to_nfc(entry.name).lower(), entry.name))
        for entry in entries:
            name = entry.name.lower()
            if name.startswith(".") or name in IGNORED_DIRECTORY_NAMES:
                continue
            if entry.is_dir():
                paths += find_images(entry.path)
            elif name.endswith(IMAGE_SUFFIXES):
                paths.append(directory / entry.name)
    except OSError as error:
        raise Refusal(f"cannot read the directory {error.filename} ({error.strerror})") from error
    return paths


def to_nfc(name: str) -> str:
    """Return `name` in Unicode normal form C. macOS stores accented letters decomposed."""
    return unicodedata.normalize("NFC", name)


def read_images(paths: Sequence[Path], size: tuple[int, int], channels: int) -> NDArray[np.uint8]:
    """Decode `paths` to an array of shape (n, channels, height, width).

    Many files are decoded in processes: for small files, most of the work holds the GIL.

    Args:
        size: (height, width).
        channels: 3 for RGB, 1 for greyscale.
    """
    import joblib  # these are slow to import, and a warm cache decodes nothing
    from rich.console import Console
    from rich.progress import track

    n, (height, width) = len(paths), size
    require_capacity(n, n * channels * height * width, f"reading {n:,} images at {height}×{width}")
    images = np.empty((n, channels, height, width), np.uint8)

    step = min(n // 32 + 1, MAX_FILES_PER_TASK)
    parallel = joblib.Parallel(
        min(count_cores(), MAX_WORKERS),
        prefer="processes" if n >= MIN_FILES_FOR_PROCESSES else "threads",
        return_as="generator",
        initializer=exit_with_parent,
        initargs=(get_parent_sentinel(),),
        idle_worker_timeout=5,
    )
    starts, console = range(0, n, step), Console(stderr=True)
    tasks = (joblib.delayed(_decode_images)(paths[i : i + step], size, channels) for i in starts)
    with warnings.catch_warnings():
        chunks: Iterable[Any] = zip(starts, parallel(tasks), strict=True)
        if console.is_terminal:
            label = f"Reading {n:,} images"
            chunks = track(chunks, label, total=len(starts), console=console, transient=True)
        for start, chunk in chunks:
            images[start : start + step] = chunk
    return images


class ImageReader(RowReader):
    """Decodes image files on demand.

    Args:
        size: (height, width).
        channels: 3 for RGB, 1 for greyscale.
        cache_key: Identifies the directory and how it is decoded.
    """

    def __init__(
        self, paths: Sequence[Path], size: tuple[int, int], channels: int, cache_key: object
    ) -> None:
        self.files, self.cache_key, self.row_count = paths, cache_key, len(paths)
        self.size, self.channels = size, channels
        self.sample_shape, self.dtype = (channels, *size), np.dtype(np.uint8)

    def read_rows(self, rows: NDArray[np.intp], seed: int | None = None) -> NDArray[Any]:
        with warnings.catch_warnings():
            return _decode_images([self.files[row] for row in rows], self.size, self.channels)


def _decode_images(paths: Sequence[Path], size: tuple[int, int], channels: int) -> NDArray[Any]:
    warnings.filterwarnings("ignore", module="PIL")  # about metadata, or sizes within `MAX_PIXELS`
    return np.array([decode_image(path, size, channels) for path in paths])
