"""Finding exact and near-duplicate samples, which must go to the same split."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from reglab.data.checksums import hash_inputs
from reglab.data.lazy import SAMPLE_BYTES, LazyArray
from reglab.data.near_duplicates import find_near_duplicates
from reglab.data.source import Indices, Source

SUBSAMPLE_SIZE = 2000
LARGE_CLUSTER_SIZE = 10  # more identical samples than this may be a mode of the distribution
MAX_MODE_CLUSTERS = 5
MAX_CLUSTER_FRACTION = 0.05  # of all samples: a larger cluster would unbalance a held-out set


def find_duplicates(source: Source) -> Indices:
    """Return the index of each sample's original: the first sample that it duplicates, or itself.

    `source` is canonical. Indices refer to the concatenation of its `train`, `val` and `test`.
    """
    sets = list(source.get_sets().values())
    indices = np.arange(sum(len(samples.y) for samples in sets))
    if not source.adapt:
        return indices
    y = np.concatenate([y.reshape(len(y), -1) for _, y in sets])
    is_streamed = any(isinstance(x, LazyArray) for x, _ in sets)
    hashes = np.concatenate([(hash_inputs if is_streamed else _hash_rows)(x) for x, _ in sets])
    _, first_indices, clusters = np.unique(hashes, return_index=True, return_inverse=True)
    originals = first_indices[clusters]
    is_mode = np.zeros(len(y), bool) if source.compatibility else _find_modes(originals, y)
    originals[is_mode] = indices[is_mode]
    if len(first_indices) < 3 or _has_natural_repeats(source, originals, y, is_mode):
        return indices
    if source.groups_near_duplicates and not source.compatibility:
        rows = np.flatnonzero((originals == indices) & ~is_mode)
        nearest = indices.copy()
        nearest[rows] = rows[find_near_duplicates(source, sets, rows, y)]
        merged = nearest[originals]
        originals = np.where(_find_modes(merged, y), originals, merged)
    return np.asarray(originals)


def _find_modes(originals: Indices, y: NDArray[Any]) -> NDArray[np.bool_]:
    """Return a mask of the samples in large clusters of independent, identical observations.

    All-zero rows are an example. Oversampling also gives large clusters, but it gives many, and
    each has a single target value.
    """
    sizes = np.bincount(originals)
    is_large = sizes > LARGE_CLUSTER_SIZE
    if np.count_nonzero(is_large) > MAX_MODE_CLUSTERS:
        has_conflict = np.bincount(originals, (y != y[originals]).any(1)) > 0
        is_large &= has_conflict | (sizes > MAX_CLUSTER_FRACTION * len(originals))
    return np.asarray(is_large[originals])


def _has_natural_repeats(
    source: Source, originals: Indices, y: NDArray[Any], is_mode: NDArray[np.bool_]
) -> bool:
    """Return whether identical rows are replicates of a few inputs, or chance matches.

    Discrete features explain the matches if whole samples match at most ten times as often as
    their two halves would both match if they were independent.
    """
    train, is_repeat = source.train, originals != np.arange(len(originals))
    if not is_repeat.any():
        return False
    agreement = (y == y[originals]).all(1)[is_repeat].mean()
    if is_repeat[~is_mode].mean() >= (0.5 if agreement < 0.9 else 0.95):
        return True
    is_underspecified = train.x[0].size == 1 or source.times is not None  # times are not in `x`
    if is_underspecified and agreement < 0.9 and not source.compatibility:
        return True
    distinct = np.flatnonzero((~is_repeat & ~is_mode)[: len(train.y)])
    sample_size = min(SUBSAMPLE_SIZE, SAMPLE_BYTES // train.x[0].nbytes + 1)
    sample = train.x[distinct[:: len(distinct) // sample_size + 1]]
    halves = np.array_split(sample.reshape(len(sample), train.x[0].size), 2, 1)
    first, second = (_compute_match_probability(_hash_rows(half)) for half in halves)
    return _compute_match_probability(originals[~is_mode]) <= 10 * first * second


def _compute_match_probability(keys: NDArray[Any]) -> float:
    """Return the probability that two of `keys`, drawn without replacement, are equal."""
    counts, n = np.unique(keys, return_counts=True)[1], len(keys)
    return float((counts * (counts - 1.0)).sum() / max(n * (n - 1), 1))


def _hash_rows(x: NDArray[Any]) -> NDArray[np.int64]:
    return np.fromiter((hash(row.tobytes()) for row in x), np.int64, len(x))
