"""Statistics of how a table's target depends on an entity, on time, or on a number.

Throughout, `targets` is the result of `standardize_targets`, and `codes` holds each row's level,
numbered from 0 without gaps. Each statistic costs at most one sort of the rows.
"""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from reglab.data.tables.cells import Floats

MIN_Z_SCORE = 4.0  # the significance threshold, in standard errors: p is about 3e-5
MAX_CLASSES = 10  # only this many of the most frequent classes are used
QUANTILE_BINS = 10
MIN_TIME_POINTS = 20
MIN_ORDERED_FRACTION = 0.9  # of the differences between consecutive rows
MIN_REGULAR_FRACTION = 0.7  # of the intervals; low enough that business days are regular


def standardize_targets(y: NDArray[Any]) -> Floats:
    """Return one-hot classes or ranks, of shape (rows, outputs), centred with total variance 1."""
    if y.ndim == 1:
        matrix = (y[:, None] == np.argsort(-np.bincount(y))[:MAX_CLASSES]).astype(float)
    else:
        matrix = pd.DataFrame(y[:, :MAX_CLASSES]).rank().to_numpy()
    centered = matrix - matrix.mean(0)
    return np.asarray(centered / (np.sqrt(centered.var(0).sum()) or 1))


def compute_level_means(codes: NDArray[np.intp], targets: Floats) -> Floats:
    """Return the mean target of each level, of shape (levels, outputs)."""
    sums = np.column_stack([np.bincount(codes, column) for column in targets.T])
    return np.asarray(sums / np.bincount(codes)[:, None])


def compute_explained_variance(codes: NDArray[np.intp], targets: Floats) -> float:
    """Return the adjusted R² of the levels, or 0 if it is not significant.

    The test uses the kurtosis, because with a rare class a few rows carry all the variance.
    """
    counts = np.bincount(codes)
    between_df, within_df = len(counts) - 1, len(codes) - len(counts)
    total = np.square(targets - targets.mean(0)).sum()
    if min(between_df, within_df, total) <= 0:
        return 0.0
    within = np.square(targets - compute_level_means(codes, targets)[codes]).sum()
    explained = 1 - (within / within_df) / (total / (len(codes) - 1))
    squares = np.square(targets - targets.mean(0)).sum(1)
    kurtosis = len(codes) * np.square(squares).sum() / total**2
    null_variance = (2 * between_df + kurtosis * (counts == 1).sum()) / (within_df * len(codes))
    return float(explained) if explained > MIN_Z_SCORE * np.sqrt(null_variance) else 0.0


def compute_neighbor_covariance(codes: NDArray[np.intp], targets: Floats) -> float:
    """Return the covariance of consecutive levels' mean targets, or 0 if it is not significant.

    Smooth means also count as significant: noise-free data has equal products, for which the
    z-test would need 17 levels. The measure is von Neumann's ratio, 2 for independent values.
    """
    means = compute_level_means(codes, targets - targets.mean(0))
    products = (means[1:] * means[:-1]).sum(1)
    is_significant = products.sum() > MIN_Z_SCORE * np.sqrt(np.square(products).sum())
    ratio = np.square(np.diff(means, axis=0)).sum() / (np.square(means - means.mean(0)).sum() or 1)
    return float(products.mean()) if is_significant or ratio < 0.5 else 0.0


def is_predictive(numbers: Floats, targets: Floats) -> bool:
    """Return whether the target differs between the quantile bins of `numbers`."""
    has_number = ~np.isnan(numbers)
    quantiles = pd.Series(numbers[has_number]).rank(pct=True).to_numpy()
    bins = np.ceil(QUANTILE_BINS * quantiles)
    codes = np.unique(bins, return_inverse=True)[1]
    return len(codes) > 1 and compute_explained_variance(codes, targets[has_number]) > 0.02


def is_time_axis(times: Floats) -> bool:
    """Return whether the rows form a time series: sorted by `times`, or evenly spaced in it.

    Dates of birth are neither, however well they predict the target.
    """
    points, counts = np.unique(times, return_counts=True)
    if len(points) < MIN_TIME_POINTS:
        return False
    steps = np.diff(times)[np.diff(times) != 0]
    is_ordered = max(np.mean(steps > 0), np.mean(steps < 0)) >= MIN_ORDERED_FRACTION
    intervals = np.diff(points)
    is_even = np.mean(abs(intervals / np.median(intervals) - 1) < 0.15) >= MIN_REGULAR_FRACTION
    is_balanced = np.mean(counts == np.median(counts)) >= MIN_REGULAR_FRACTION
    return bool(is_ordered or (is_even and is_balanced))
