"""Data that is given as a Python object. A pickle in the cache takes it to the worker processes.

Unpickling runs code, so the file never travels with a run, and no other path is read.
"""

import pickle
from hashlib import file_digest
from pathlib import Path
from typing import Any
from uuid import uuid4

import cloudpickle
import numpy as np

from reglab.data.cache import get_cache_directory, lock_cache_directory, remove_old_entries
from reglab.data.source import Source
from reglab.errors import Refusal, format_error

MAX_UNUSED_DAYS = 30
DATA_CLASS_NAMES = ("Dataset", "DataLoader", "LightningDataModule")


def is_data_object(value: object) -> bool:
    """Whether `value` is a `Source`, a torch data set or loader, a data module, or a dict."""
    is_torch = any(cls.__name__ in DATA_CLASS_NAMES for cls in type(value).__mro__)
    has_samples = hasattr(value, "__getitem__") and hasattr(value, "__len__")
    is_option = isinstance(value, str | list | tuple | range | np.ndarray)
    return is_torch or isinstance(value, Source) or (has_samples and not is_option)


def store_object(value: object) -> Path:
    """Pickle `value` into the cache, under the digest of its bytes, and return the file."""
    directory = _get_directory()
    with lock_cache_directory(directory):
        remove_old_entries(directory, MAX_UNUSED_DAYS)
        partial_file = directory / f"{uuid4().hex}.partial"
        try:
            with partial_file.open("w+b") as file:
                _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(value)
                file.seek(0)
                digest = file_digest(file, "sha256").hexdigest()[:16]
            return partial_file.replace(directory / f"{digest}.pickle")
        except (TypeError, AttributeError, pickle.PicklingError) as error:
            raise Refusal(
                f"data: this object cannot be pickled ({format_error(error)}): "
                "create it in a function, and name that as _target_ in conf/data/NAME.yaml"
            ) from error
        finally:
            partial_file.unlink(missing_ok=True)


def load_object(root: str | None) -> Any:
    """`data=object`: return the object that `store_object` saved as the file `root`."""
    file = _get_directory() / Path(root or "").name
    if file.suffix != ".pickle" or not file.is_file():
        raise Refusal(
            f"this machine's cache has no {file}: pass the object again, as reglab.train(data=...)"
        )
    file.touch()
    with file.open("rb") as stream:
        return pickle.load(stream)


def _get_directory() -> Path:
    return get_cache_directory() / "objects"


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Saves a memory map by its path, where NumPy would copy all its values."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.memmap) and value.filename and value.mode != "c":
            whole = value.base if isinstance(value.base, np.memmap) else value
            offset = value.offset + value.ctypes.data - whole.ctypes.data
            if value.flags.c_contiguous:
                return np.memmap, (value.filename, value.dtype, "r", offset, value.shape)
        return super().reducer_override(value)
