"""Number formatting: accuracies in per cent, other scores to three or four significant digits."""

import math

from reglab.analysis.comparison import Comparison
from reglab.analysis.records import RunRecord
from reglab.analysis.statistics import Estimate
from reglab.files import MISSING_CELL

MEASURE_NAMES = {
    "acc": "accuracy",
    "balanced_acc": "balanced accuracy",
    "average_precision": "average precision",
    "auroc": "AUROC",
    "f1": "macro F1",
    "ece": "calibration error",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
}
LOSS_NAMES = {
    "cross_entropy": "cross-entropy",
    "binary_cross_entropy": "binary cross-entropy",
    "squared": "MSE",
    "absolute": "L1 loss",
    "huber": "Huber loss",
}


def get_measure_name(measure: str) -> str:
    """Return the display name of `measure`, such as `accuracy` for `acc`."""
    return MEASURE_NAMES.get(measure, measure)


def get_loss_name(run: RunRecord) -> str:
    """Return the display name of the run's loss function, or `loss` if the user's code sets it."""
    options, choice = run.options, run.options.get("loss")
    if options.get("module") != "learner" or "." in options.get("data.task", ""):
        return "loss"
    is_regression = "rmse" in run.result.higher_is_better and "val/acc" not in run.metrics
    if choice == "auto":  # the task is not stored, but its default metrics are
        is_multilabel = (
            "balanced_acc" not in run.result.higher_is_better and "val/f1" in run.metrics
        )
        choice = "binary_cross_entropy" if is_multilabel else "cross_entropy"
        choice = "squared" if is_regression else choice if "val/acc" in run.metrics else None
    return LOSS_NAMES.get(str(choice), "loss")


def get_compared_name(comparison: Comparison, measure: str = "") -> str:
    """Like `get_measure_name`, for `comparison.measure` by default, but name the loss function."""
    measure = measure or comparison.measure
    if measure != "loss":
        return get_measure_name(measure)
    names = {get_loss_name(run) for setting in comparison.ranked for run in setting.finished[:1]}
    return names.pop() if len(names) == 1 else measure


def format_compared_heading(comparison: Comparison, measure: str = "") -> str:
    """Like `format_heading`, with the name from `get_compared_name`."""
    measure = measure or comparison.measure
    return get_compared_name(comparison, measure) + (" (%)" if get_scale(measure) == 100 else "")


def capitalize_first(text: str) -> str:
    """Capitalise the first character. Unlike `str.capitalize`, leave the others unchanged."""
    return text[:1].upper() + text[1:]


def get_scale(metric: str) -> int:
    """Return the factor by which `metric` is displayed: 100 for accuracies, otherwise 1."""
    return 100 if metric.rpartition("/")[2] in ("acc", "balanced_acc") else 1


def get_bounds(metric: str) -> tuple[float, float]:
    """Return the lowest and the highest possible value of `metric`, on its display scale."""
    measure = metric.rpartition("/")[2]
    lower = 0 if measure in MEASURE_NAMES.keys() - {"r2"} else -math.inf
    upper = get_scale(measure) if measure in MEASURE_NAMES.keys() - {"rmse", "mae"} else math.inf
    return lower, upper


def format_heading(measure: str) -> str:
    """Format a column heading or an axis label, such as `accuracy (%)`."""
    return get_measure_name(measure) + (" (%)" if get_scale(measure) == 100 else "")


def format_estimate(
    estimate: Estimate | None,
    metric: str,
    *,
    sign: str = "",
    interval: bool = True,
    magnitude: float = 0,
) -> str:
    """Format a table cell, such as `87.01 ± 0.31`.

    Args:
        estimate: None gives a placeholder.
        metric: The metric or measure, which determines the scale.
        sign: `+` shows the sign of a positive mean too.
        interval: Append the half-width of the 95% interval, if there is one.
        magnitude: Determines the number of decimals. By default, that of `estimate`.
    """
    if estimate is None:
        return MISSING_CELL
    scale, half_width = get_scale(metric), estimate.interval if interval else None
    magnitude = magnitude or max(abs(estimate.mean), half_width or 0)
    if scale == 100:
        spec = ".2f"
    elif magnitude >= 1e5 or 0 < magnitude < 1e-3:
        spec = ".2e"
    else:
        spec = f".{sum(magnitude < limit for limit in (1000, 100, 10, 0.1))}f"
    text = f"{estimate.mean * scale:{sign}z{spec}}"
    return text if half_width is None else f"{text} ± {half_width * scale:{spec}}"


def format_score_cell(estimate: Estimate | None, metric: str, *, interval: bool = True) -> str:
    """Like `format_estimate`, for a score whose interval may be wider than its possible range.

    Such an interval, which two seeds can give, is clipped and written as `49.91 (0–100)`.
    """
    low, high = get_bounds(metric)
    scale, half_width = get_scale(metric), (estimate.interval or 0) if estimate and interval else 0
    if not estimate or 2 * scale * half_width <= high - low:
        return format_estimate(estimate, metric, interval=interval)
    bounds = _format_clipped_interval(scale * estimate.mean, scale * half_width, low, high)
    return f"{format_estimate(estimate, metric, interval=False)} {bounds}"


def _format_clipped_interval(mean: float, half_width: float, low: float, high: float) -> str:
    return f"({max(mean - half_width, low):.3g}–{min(mean + half_width, high):.3g})"


def format_gain(difference: Estimate | None, comparison: Comparison, magnitude: float = 0) -> str:
    """Format a difference in `comparison.measure` for a table cell, so that positive is better."""
    gain = difference and comparison.to_gain(difference)
    return format_estimate(gain, comparison.measure, sign="+", magnitude=magnitude)


def format_rank(rank: Estimate | None, method_count: int, *, interval: bool = True) -> str:
    """Format a mean rank, such as `1.88 ± 0.54`. An interval wider than all ranks is clipped."""
    if rank is None:
        return MISSING_CELL
    if not interval or rank.ci95 is None:
        return f"{rank.mean:.2f}"
    if 2 * rank.ci95 > method_count - 1:
        return f"{rank.mean:.2f} {_format_clipped_interval(rank.mean, rank.ci95, 1, method_count)}"
    return f"{rank.mean:.2f} ± {rank.ci95:.2f}"


def format_score(estimate: Estimate | None, measure: str, *, interval: bool = True) -> str:
    """Format a score for a sentence, such as `87.01 ± 0.31%`."""
    text = format_score_cell(estimate, measure, interval=interval)
    return f"{text}%" if get_scale(measure) == 100 else text


def format_difference(estimate: Estimate, measure: str, *, sign: str = "+") -> str:
    """Format a difference for a sentence, such as `+0.52 ± 0.31 points`."""
    text = format_estimate(estimate, measure, sign=sign)
    return f"{text} points" if get_scale(measure) == 100 else text


def format_p_value(p: float | None) -> str:
    """Format a p value for a table cell, such as `0.012` or `<0.001`."""
    if p is None:
        return MISSING_CELL
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def format_p_clause(p: float) -> str:
    """Format a p value for a sentence, such as `p = 0.012` or `p < 0.001`."""
    return "p < 0.001" if p < 0.001 else f"p = {format_p_value(p)}"
