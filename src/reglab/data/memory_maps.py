"""Streaming the rows of a memory-mapped array."""

import mmap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reglab.data.canonical import select_float_dtype, to_inputs
from reglab.data.lazy import CHUNK_BYTES, LazyArray, RowReader, should_stream
from reglab.data.source import Samples, Source
from reglab.errors import Refusal

RELEASE_INTERVAL = 64  # rows; reading one may map several megabytes around it


class ArrayReader(RowReader):
    """Reads rows of `array`, and keeps those of a memory map out of the resident memory.

    Args:
        array: The inputs, in any form that `to_inputs` accepts.
        dtype: The float type of everything but uint8 images.
        files: The files that determine the array, if known.
    """

    needs_workers = False  # sending a row to another process takes as long as reading it

    def __init__(self, array: NDArray[Any], dtype: Any, files: Sequence[Path] = ()) -> None:
        self.array, self.row_count = array, len(array)
        first = to_inputs(array[:1], "x", dtype)
        self.sample_shape, self.dtype = first.shape[1:], first.dtype
        self.files, self.cache_key = files, (list(map(str, files)), self.dtype.name)

    def read_rows(self, rows: NDArray[np.intp], seed: int | None = None) -> NDArray[Any]:
        x = np.empty((len(rows), *self.array.shape[1:]), self.array.dtype)
        for start in range(0, len(rows), RELEASE_INTERVAL):
            part = slice(start, start + RELEASE_INTERVAL)
            x[part] = self.array[rows[part]]
            release_pages(self.array)
        return x


def release_pages(array: Any) -> None:
    """Unmap the pages of a read-only memory map. They stay in the system's page cache."""
    if getattr(array, "mode", None) != "r" or not hasattr(mmap, "MADV_DONTNEED"):
        return
    while isinstance(array, np.ndarray):
        array = array.base
    if isinstance(array, mmap.mmap):
        array.madvise(mmap.MADV_DONTNEED)


def stream_arrays(source: Source, stream: bool | str, files: Sequence[Path] = ()) -> Source:
    """Return `source` with lazy inputs if they are large memory maps, or if `stream` is true.

    Args:
        stream: The option `data.stream`.
        files: The files that determine the inputs, if known.
    """
    x = source.train[0]
    if isinstance(x, LazyArray) or not (isinstance(x, np.memmap) or stream is True):
        return source
    if source.schema:
        raise Refusal("data.stream=true: a table is always held in memory")
    sets = source.get_sets()
    inputs = {name: np.asanyarray(samples[0]) for name, samples in sets.items()}
    if not should_stream(stream, sum(x.nbytes for x in inputs.values()), is_fast_to_read=True):
        return source
    x = inputs["train"]
    dtype = select_float_dtype(x[: CHUNK_BYTES // max(x[:1].nbytes, 1) + 1], source.adapt)
    changes: dict[str, Any] = {
        name: Samples(LazyArray.from_reader(ArrayReader(x, dtype, files)), sets[name][1])
        for name, x in inputs.items()
    }
    return replace(source, **changes)
