"""Checksums of data. They detect accidental changes, not forgery."""

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reglab.data.holdout import compute_ranks
from reglab.data.lazy import Inputs, LazyArray
from reglab.data.source import Source

CRC_POLYNOMIAL = 0xEDB88320


def compute_fingerprint(source: Source) -> str:
    """Return a checksum of a canonical source."""
    sets = (source.train, source.val, source.test)
    shapes = [samples and (samples.x.shape, samples.y.shape) for samples in sets]
    description: tuple[object, ...] = source.classes, shapes
    if source.schema:
        description += ([(f.column, f.part, f.categories) for f in source.schema.features],)
    if source.transform_checksum:
        description += (source.transform_checksum,)
    split_keys = (source.groups, source.val_groups, source.test_groups, source.times)
    arrays = [array for samples in filter(None, sets) for array in samples]
    arrays += [compute_ranks(values) for values in split_keys if values is not None]
    return compute_checksum(description, *arrays)


def compute_checksum(description: object, *arrays: Inputs) -> str:
    """Return the CRC-32 of `repr(description)` and the bytes of `arrays`, as 8 hex digits.

    A `LazyArray` gives the same result as its values would, so a run's data is recognised whether
    a machine loads or streams it.
    """
    checksum = zlib.crc32(repr(description).encode())
    for array in arrays:
        if not isinstance(array, LazyArray):
            checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
        elif array.reader.is_reproducible:
            parts = np.append(np.uint32(checksum), hash_inputs(array).astype(np.uint32))
            checksum = _combine_checksums(parts, array.reader.row_bytes)
    return f"{checksum:08x}"


def hash_inputs(x: Inputs) -> NDArray[np.uint64]:
    """Return 64 bits for each sample: the CRC-32 of its first half, and that of all of it."""
    if isinstance(x, LazyArray):
        return np.asarray(x.reader.scan.hashes[x.rows])
    hashes = []
    for row in np.ascontiguousarray(x).reshape(len(x), -1).view(np.uint8):
        first_half = zlib.crc32(row[: len(row) // 2])
        hashes.append(first_half << 32 | zlib.crc32(row[len(row) // 2 :], first_half))
    return np.array(hashes, np.uint64)


def _combine_checksums(checksums: NDArray[np.uint32], byte_count: int) -> int:
    """The CRC-32 of a concatenation, from those of its parts. All but the first have one length.

    CRC(AB) = CRC(A)·x^(8·len(B)) + CRC(B), as polynomials over GF(2). Pairs are merged until one
    part remains.
    """
    shift = np.uint32(zlib.crc32(bytes(byte_count), 1 << 31) ^ zlib.crc32(bytes(byte_count)))
    while len(checksums) > 1:
        checksums = np.pad(checksums, (len(checksums) % 2, 0))
        checksums = _multiply_polynomials(shift, checksums[::2]) ^ checksums[1::2]
        shift = _multiply_polynomials(shift, shift)
    return int(checksums[0])


def _multiply_polynomials(first: np.uint32, second: Any) -> Any:
    """Multiply modulo `CRC_POLYNOMIAL`. The highest bit is the coefficient of x⁰."""
    product = second * 0
    for bit in reversed(range(32)):
        product ^= second * (first >> bit & 1)
        second = (second >> 1) ^ (second & 1) * CRC_POLYNOMIAL
    return product
