"""Inputs that are read on demand, because they exceed the memory or are random."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from reglab.machine import get_memory_limit

MAX_LOADED_BYTES = 10**9  # data up to this size is loaded on any machine
CHUNK_BYTES, MAX_CHUNK_ROWS = 2**24, 256
SAMPLE_BYTES = 2**26


def should_stream(stream: bool | str, byte_count: int, is_fast_to_read: bool = False) -> bool:
    """Whether inputs of `byte_count` bytes are read on demand.

    Args:
        stream: The option `data.stream`.
        is_fast_to_read: Whether loading would save little time. Otherwise, "auto" loads up to a
            third of the memory, as the splits are a second copy.
    """
    if isinstance(stream, bool):
        return stream
    return byte_count > max(MAX_LOADED_BYTES, 0 if is_fast_to_read else get_memory_limit() // 3)


class Scan(NamedTuple):
    """What one pass over all samples records. Each array has a row per sample.

    Attributes:
        hashes: The result of `hash_inputs`.
        projections: The inputs' random projections, for finding near-duplicates.
        y: The targets, if the reader has them.
        x: The inputs themselves, if they are to stay in memory. The first two are then None.
    """

    hashes: Any = None
    projections: Any = None
    y: Any = None
    x: Any = None


class RowReader:
    """Reads samples by index. A subclass sets the first three attributes and defines `read_rows`.

    Attributes:
        row_count: The number of samples.
        sample_shape: The shape of one sample in canonical form.
        dtype: Its type in canonical form.
        is_random: Whether `read_rows` depends on its seed.
        is_reproducible: Whether equal rows and seeds give equal inputs.
        needs_workers: Whether reading is slow enough to gain from worker processes.
        files: The files that determine the samples, if known. The scan is then cached.
        cache_key: Identifies that cache entry by its `repr`.
        scan: The result of `scan_reader`, which `load_source` sets.
    """

    row_count: int
    sample_shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_random = False
    is_reproducible = True
    needs_workers = True
    files: Sequence[Path] = ()
    cache_key: object = None
    scan = Scan()

    def read_rows(self, rows: NDArray[np.intp], seed: int | None = None) -> Any:
        """Return the inputs of `rows` as an array or a tensor, for `to_canonical` to convert.

        Args:
            seed: The seed of random transforms in training. None gives the inputs for evaluation.
        """
        raise NotImplementedError

    def read_samples(self, rows: NDArray[np.intp]) -> tuple[Any, Any]:
        """Return the inputs of `rows` for a scan, and their targets or None."""
        return self.read_rows(rows), None

    def to_canonical(self, x: ArrayLike) -> NDArray[Any]:
        """Convert a result of `read_rows` to a contiguous array of `sample_shape` and `dtype`."""
        return np.ascontiguousarray(to_channels_first(np.asarray(x)), self.dtype)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.sample_shape) * self.dtype.itemsize

    @property
    def chunk_size(self) -> int:
        """The number of rows that are small enough to read at once."""
        return min(max(CHUNK_BYTES // self.row_bytes, 1), MAX_CHUNK_ROWS)

    def split_chunks(self, rows: NDArray[np.intp]) -> list[NDArray[np.intp]]:
        """Split `rows` into parts of `chunk_size`."""
        return (
            np.split(rows, range(self.chunk_size, len(rows), self.chunk_size)) if len(rows) else []
        )


@dataclass(frozen=True, eq=False)
class LazyArray:
    """Some of a reader's rows, in place of an array of inputs. Indexing reads them into memory."""

    reader: RowReader
    rows: NDArray[np.intp]
    nbytes = 0  # in memory

    @classmethod
    def from_reader(cls, reader: RowReader) -> Self:
        """Return all rows of `reader`."""
        return cls(reader, np.arange(reader.row_count))

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), *self.reader.sample_shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.reader.dtype

    @property
    def is_random(self) -> bool:
        """Whether training gets other inputs in each epoch."""
        return self.reader.is_random

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> NDArray[Any]:
        rows = self.rows[index]
        if np.ndim(rows) == 0:
            return np.asarray(self[[index]][0])
        chunks = map(self.reader.read_rows, self.reader.split_chunks(rows))
        return self.join_chunks(chunks, len(rows))

    def join_chunks(self, chunks: Iterable[ArrayLike], row_count: int) -> NDArray[Any]:
        """Concatenate results of `read_rows`, which have `row_count` rows in all."""
        x, start = np.empty((row_count, *self.shape[1:]), self.dtype), 0
        for chunk in map(self.reader.to_canonical, chunks):
            x[start : start + len(chunk)], start = chunk, start + len(chunk)
        return x


type Inputs = NDArray[Any] | LazyArray


def select_inputs(x: Inputs, rows: NDArray[np.intp] | slice) -> Inputs:
    """Return `x[rows]`, which stays lazy if `x` is."""
    if isinstance(x, LazyArray):
        return replace(x, rows=x.rows[rows])
    return np.ascontiguousarray(x[rows])


def sample_inputs(x: Inputs, count: int) -> NDArray[Any]:
    """Return a fixed random sample of `count` rows, or fewer if lazy rows exceed `SAMPLE_BYTES`."""
    if isinstance(x, LazyArray):
        count = min(count, max(SAMPLE_BYTES // x.reader.row_bytes, 2))
    return x[np.random.default_rng(0).permutation(len(x))[:count]]


def to_channels_first(x: NDArray[Any]) -> NDArray[Any]:
    """Give images the shape (n, channels, height, width), and scalars the shape (n, 1)."""
    channel_counts = 1, 3, 4
    if x.ndim == 1 or (x.ndim == 3 and x.dtype == np.uint8):
        return x[:, None]
    if x.ndim == 4 and x.shape[3] in channel_counts and x.shape[1] not in channel_counts:
        return x.transpose(0, 3, 1, 2)
    return x
