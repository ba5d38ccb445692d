"""Finding samples that differ only by noise, as re-encoded images do, or only in a few columns.

Both searches compare each sample with a fixed number of neighbours in a sorted order, so their
cost is that of a few sorts.
"""

import itertools
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reglab.data.lazy import MAX_LOADED_BYTES, Inputs, LazyArray
from reglab.data.source import Indices, Samples, Source

Pairs = NDArray[np.intp]  # (pairs, 2)

MIN_SAMPLES, MIN_FEATURES = 30, 3
MIN_PAIR_FRACTION = 0.002  # pairs per sample; fewer affect no score, so benchmarks stay intact
PROJECTION_DIMENSIONS = 32  # of the random projection that distances are measured in
HASH_ROUNDS, HASH_BITS, BLOCK_SIZE = 4, 32, 32
BACKGROUND_RANK = 10  # this neighbour counts as unrelated, so larger clusters are missed
MAX_DISTANCE_RATIO = 0.25  # relative to the distance to that neighbour
CHUNK_ELEMENTS = 2**22
ANCHOR_COLUMNS = 4  # the columns with most distinct values; rows are matched on each pair of them
MAX_MATCHED_COLUMNS = 200  # in wider data, the distance search finds rows that differ in a few
MAX_DIFFERING_FRACTION = 0.25  # of the columns
MAX_TARGET_MISMATCH = 0.1  # among the pairs, relative to that among unrelated samples
NO_PAIRS = np.empty((0, 2), np.intp)


def find_near_duplicates(
    source: Source, sets: Sequence[Samples], rows: Indices, y: NDArray[Any]
) -> Indices:
    """Return, for each of `rows`, the index within `rows` of the first member of its cluster.

    Args:
        sets: The source's training, validation and test samples.
        rows: The samples to search, as indices into the concatenation of `sets`.
        y: The concatenated targets, of shape (n, outputs).
    """
    if len(rows) < MIN_SAMPLES:
        return np.arange(len(rows))
    if source.train.x.ndim > 2:
        points = np.concatenate([project_rows(x) for x, _ in sets])[rows]
        pairs = _find_close_pairs(points, is_image=source.train.x.ndim == 4)
    elif not source.schema and len(y) * source.train.x[0].nbytes > MAX_LOADED_BYTES:
        return np.arange(len(rows))  # they may be streamed, which must not change the splits
    else:
        x, y = np.concatenate([x[:] for x, _ in sets])[rows], y[rows]
        if source.schema:  # a date's derived features would count its difference several times
            x = x[:, [not feature.part for feature in source.schema.features]]
        if x.shape[1] < MIN_FEATURES:
            return np.arange(len(rows))
        close = _find_close_pairs(project_rows(_standardize_columns(x)), is_image=False)
        matching = _find_matching_pairs(x) if x.shape[1] <= MAX_MATCHED_COLUMNS else NO_PAIRS
        close = _filter_by_targets(close, y, exact=y.dtype.kind == "i")
        pairs = np.concatenate([close, _filter_by_targets(matching, y, exact=True)])
    if len(pairs) < MIN_PAIR_FRACTION * len(rows):
        return np.arange(len(rows))

    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(pairs)), tuple(pairs.T)), (len(rows), len(rows)))
    labels = connected_components(graph, directed=False)[1]
    return np.asarray(np.unique(labels, return_index=True)[1][labels])


def _standardize_columns(x: NDArray[Any]) -> NDArray[np.float32]:
    sample = np.nan_to_num(x[:: len(x) // 10_000 + 1]).astype(np.float64)
    mean, std = sample.mean(0).astype(x.dtype), sample.std(0)
    scale = np.where(std > 0, std, 1).astype(x.dtype)
    return np.asarray((np.nan_to_num(x) - mean) / scale, np.float32)


def project_rows(x: Inputs) -> NDArray[np.float64]:
    """Project to at most `PROJECTION_DIMENSIONS` dimensions, roughly keeping distance ratios."""
    if isinstance(x, LazyArray):
        return np.asarray(x.reader.scan.projections[x.rows], np.float64)
    width = x[0].size
    if width <= PROJECTION_DIMENSIONS:
        return x.reshape(len(x), width).astype(np.float64)
    matrix = _sample_projection(width)
    chunks = np.array_split(x, x.size // CHUNK_ELEMENTS + 1)
    projected = [
        chunk.reshape(len(chunk), width).astype(np.float32, copy=False) @ matrix for chunk in chunks
    ]
    return np.concatenate(projected, dtype=np.float64)


@lru_cache(1)
def _sample_projection(width: int) -> NDArray[np.float32]:
    return np.random.default_rng(0).choice(np.float32([-1, 1]), (width, PROJECTION_DIMENSIONS))


def _find_close_pairs(points: NDArray[np.float64], is_image: bool) -> Pairs:
    """Return the pairs of points that are far closer to each other than to other neighbours.

    In few dimensions some points are that close by chance, but then at least as many are up to
    twice as far apart. So for features, unlike images, the distances must show a gap above the
    close pairs.
    """
    n, generator = len(points), np.random.default_rng(0)
    points = points - points.mean(0)
    block_size = BLOCK_SIZE if n > 8 * BLOCK_SIZE else n
    background = np.full(n, np.inf)
    pairs, distances = [], []
    for _ in range(HASH_ROUNDS if block_size < n else 1):
        # Locality-sensitive hashing: one bit for the side of each random hyperplane.
        normals = generator.normal(size=(points.shape[1], HASH_BITS))
        offsets = np.einsum("ij,ji->i", points[generator.integers(n, size=HASH_BITS)], normals) / 2
        keys = np.packbits(points @ normals > offsets, 1).view(">u4")[:, 0]
        order = np.argsort(keys, kind="stable")
        blocks = np.r_[order[: n - n % block_size], order[-block_size:]].reshape(-1, block_size)
        for chunk in np.array_split(blocks, blocks.size * block_size // CHUNK_ELEMENTS + 1):
            block = points[chunk]
            norms = np.square(block).sum(2)
            squared = (norms[:, :, None] + norms[:, None] - 2 * block @ block.mT).clip(min=0)
            limits = np.sort(squared, 2)[:, :, BACKGROUND_RANK]
            np.minimum.at(background, chunk, limits)
            is_candidate = squared < (2 * MAX_DISTANCE_RATIO) ** 2 * limits[:, :, None]
            index, i, j = np.nonzero(is_candidate)
            index, i, j = index[i < j], i[i < j], j[i < j]
            pairs.append(np.c_[chunk[index, i], chunk[index, j]])
            distances.append(squared[index, i, j])
    candidates, first = np.unique(np.sort(np.concatenate(pairs)), return_index=True, axis=0)
    limits = background[candidates].min(1).clip(min=1e-30)
    ratios = np.sqrt(np.concatenate(distances)[first] / limits) / MAX_DISTANCE_RATIO
    closest, close, further = (np.count_nonzero(ratios < bound) for bound in (0.05, 1, 2))
    if is_image or close > 2 * (further - close) + 4:
        return np.asarray(candidates[ratios < 1])
    return np.asarray(candidates[ratios < 0.05]) if closest > 0.2 * close else NO_PAIRS


def _find_matching_pairs(x: NDArray[Any]) -> Pairs:
    """Return the pairs of rows that are equal in most columns, in values too rare for chance."""
    n, width = x.shape
    sample = np.sort(x[:: n // 5000 + 1], 0)
    distinct_counts = (np.diff(sample, axis=0) > 0).sum(0)
    anchors = np.argsort(-distinct_counts, kind="stable")[:ANCHOR_COLUMNS]
    candidates = []
    for first, second in itertools.combinations(anchors, 2):
        keys = x[:, first].astype(np.float64) + np.pi * x[:, second].astype(np.float64)
        order = np.argsort(keys, kind="stable")
        pairs = np.c_[order[:-1], order[1:]][np.diff(keys[order]) == 0]
        differing_counts = (~_compare_rows(x, pairs)).sum(1)
        candidates.append(pairs[differing_counts <= MAX_DIFFERING_FRACTION * width])
    pairs = np.unique(np.concatenate(candidates), axis=0)
    if not len(pairs):
        return pairs
    information = np.zeros(len(pairs))  # in nats, assuming independent columns
    for column, is_equal in zip(x.T, _compare_rows(x, pairs).T, strict=True):
        _, codes, counts = np.unique(column, return_inverse=True, return_counts=True)
        information += is_equal * np.log(n / counts[codes[pairs[:, 0]]])
    return np.asarray(pairs[information > 2 * np.log(n) + 3])


def _compare_rows(x: NDArray[Any], pairs: Pairs) -> NDArray[np.bool_]:
    first, second = x[pairs[:, 0]], x[pairs[:, 1]]
    return np.asarray((first == second) | (np.isnan(first) & np.isnan(second)))


def _filter_by_targets(pairs: Pairs, y: NDArray[Any], exact: bool) -> Pairs:
    """Return `pairs` if their targets agree far better than those of random pairs, else no pairs.

    Similar inputs leak information only if they do. `exact` compares by equality, not by distance.
    """
    if not len(pairs):
        return NO_PAIRS
    shuffled = np.c_[np.arange(len(y)), np.random.default_rng(0).permutation(len(y))]
    differences = (y[rows[:, 0]] - y[rows[:, 1]] for rows in (pairs, shuffled))
    mismatch, baseline = (np.mean(delta != 0 if exact else abs(delta)) for delta in differences)
    return pairs if mismatch <= MAX_TARGET_MISMATCH * baseline else NO_PAIRS
