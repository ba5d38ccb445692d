"""The cache of downloads and decoded arrays, which is safe for concurrent jobs."""

import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import numpy as np
from numpy.typing import NDArray
from platformdirs import user_cache_path
from rich.console import Console

from reglab.errors import Refusal
from reglab.files import open_atomic

DOWNLOAD_TIMEOUT = 20.0  # seconds without data after which a mirror counts as stalled


def get_cache_directory() -> Path:
    """Return `$REGLAB_CACHE`, or else the platform's cache directory for reglab."""
    return Path(os.environ.get("REGLAB_CACHE") or user_cache_path("reglab")).expanduser()


@contextmanager
def lock_cache_directory(directory: Path) -> Iterator[None]:
    """Create a directory of the cache, and hold its exclusive write lock."""
    from filelock import FileLock  # slow to import, and a warm cache needs no lock

    try:
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / ".lock"):
            yield
    except OSError as error:
        raise Refusal(
            f"cannot write to the cache {directory} ({error.strerror}): "
            "set REGLAB_CACHE to a writable directory with free space"
        ) from error


def load_cached_array(
    key: object, files: Iterable[Path], decode: Callable[[], NDArray[Any]]
) -> NDArray[Any]:
    """Return the result of `decode`, memory-mapped from the cache if it is there.

    Args:
        key: Identifies the cache entry by its `repr`.
        files: The files that the array is decoded from. A change to any invalidates the entry.
        decode: Computes the array on a cache miss.
    """
    directory = get_cache_directory() / "decoded" / _compute_digest([key])
    path = directory / f"{_compute_digest(map(_get_file_signature, files))}.npy"
    if (array := _open_memmap(path)) is not None:
        return array
    with lock_cache_directory(directory):
        if (array := _open_memmap(path)) is not None:  # another job built it while this one waited
            return array
        array = decode()
        for stale_file in [*directory.glob("*.npy"), *directory.glob("*.partial")]:
            stale_file.unlink()
        with open_atomic(path) as file:
            np.save(file, array)
        return array


def remove_old_entries(directory: Path, max_days: float) -> None:
    """Remove the files and subdirectories of `directory` that are older than `max_days`."""
    for path in directory.glob("[!.]*"):
        with suppress(OSError):  # another process has removed it
            if time.time() - path.stat().st_mtime > max_days * 86_400:
                (shutil.rmtree if path.is_dir() else os.remove)(path)


def _open_memmap(path: Path) -> NDArray[Any] | None:
    with suppress(OSError, ValueError, EOFError):  # missing or truncated
        return np.asarray(np.load(path, mmap_mode="r"))
    return None


def _get_file_signature(file: Path) -> tuple[str, int, int, int]:
    """Include the change time: copying and unpacking can preserve the modification time."""
    try:
        stat = file.stat()
    except OSError as error:
        message = f"cannot read {file} ({error.strerror}): make it readable, or remove it"
        raise Refusal(message) from error
    return str(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _compute_digest(items: Iterable[object]) -> str:
    return sha256(repr(list(items)).encode()).hexdigest()[:16]


def download_file(
    urls: Iterable[str], validate: Callable[[bytes], object], error_hint: str
) -> bytes:
    """Return the content of the first of `urls` that responds and passes validation.

    Args:
        validate: Raises `ValueError` for invalid content.
        error_hint: The start of the error message if all `urls` fail.
    """
    failures = []
    for url in urls:
        spinner = Console(stderr=True).status(f"Downloading {url}")
        try:
            with spinner, urlopen(url, timeout=DOWNLOAD_TIMEOUT) as response:
                content: bytes = response.read()
            validate(content)
            return content
        except (OSError, HTTPException, ValueError) as error:
            failures.append(f"{url} ({error})")
    raise Refusal(" ".join(f"{error_hint}. Tried {' and '.join(failures)}".splitlines()))
