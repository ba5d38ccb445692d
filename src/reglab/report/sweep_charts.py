"""Charts across settings: the score against each option, and a heat map of two."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from reglab.analysis.baseline import UPPER_BOUND_OPTIONS, get_magnitude_key
from reglab.analysis.comparison import Comparison
from reglab.analysis.records import Setting, format_options, is_number
from reglab.report import formatting
from reglab.report.chart_axes import (
    create_axes,
    format_direction,
    make_legend_entry,
    set_x_labels,
    set_y_labels,
)
from reglab.report.charts import COLORS, MUTED_COLOR, TEXT_ON_DARK, TEXT_ON_LIGHT, Chart, Gallery
from reglab.report.recommendations import get_grid_boundary
from reglab.storage.options import format_compact

LOG_SCALE_RATIO = 9.5  # an axis is logarithmic if its values span about an order of magnitude
TEST_COLOR, VAL_COLOR = COLORS[:2]


def draw_sweep_gallery(comparison: Comparison) -> Gallery:
    """Draw the score against each varying option, and a heat map if exactly two options vary."""
    charts = [
        _draw_option_chart(comparison, option, settings)
        for option, settings in _slice_by_option(comparison).items()
        if sum(bool(setting.finished) for setting in settings) > 1
    ]
    if len(comparison.varying_keys) == 2 and comparison.best.finished:
        charts += _draw_heat_map(comparison)
    measure_name = formatting.capitalize_first(formatting.get_compared_name(comparison))
    text = "Means with 95% confidence intervals."
    if comparison.baselines:
        text += " Settings whose intervals overlap can still differ significantly: see the gains."
    return Gallery(f"{measure_name} by option", text, charts)


def _slice_by_option(comparison: Comparison) -> dict[str, list[Setting]]:
    """For each option, return the settings that differ only in it from the baseline or the best."""
    if comparison.by_option:
        return {key: [comparison.baseline, *rest] for key, rest in comparison.by_option.items()}
    best, keys = comparison.best, comparison.varying_keys
    return {
        key: [s for s in comparison.ranked if s.find_differing_keys(best, keys) in ([], [key])]
        for key in keys
    }


def _draw_option_chart(comparison: Comparison, option: str, settings: Sequence[Setting]) -> Chart:
    """Draw the validation and test scores of `settings` against their values of `option`."""
    settings = sorted(settings, key=lambda setting: get_magnitude_key(setting.options.get(option)))
    values = [setting.options.get(option) for setting in settings]
    positions, line_start, is_log = compute_axis_positions(values, option in UPPER_BOUND_OPTIONS)
    if option == "ema":  # 0.99 and 0.999 differ greatly in effect, but would overlap on the axis
        positions, is_log = list(range(len(values))), False
    inliers = exclude_outliers(comparison, settings)
    outliers = [setting for setting in settings if setting.finished and setting not in inliers]
    outlier_marker, outlier_y = ("v", 0) if comparison.sign > 0 else ("^", 1)

    legend = [
        make_legend_entry("validation", VAL_COLOR, marker="o", markerfacecolor="white"),
        make_legend_entry("test", TEST_COLOR, marker="o"),
    ]
    if comparison.baselines:
        legend.append(make_legend_entry("baseline", line=":"))
    if outliers:
        legend.append(make_legend_entry("out of range", TEST_COLOR, "", marker=outlier_marker))
    fixed_keys = [] if comparison.by_option else [k for k in comparison.varying_keys if k != option]
    fixed_options = format_options(comparison.best.options, fixed_keys)
    title = f"{option}, at {fixed_options}" if fixed_options else option
    xlabel = f"{option} (log scale)" if is_log else option
    ylabel = formatting.format_compared_heading(comparison)
    axes = create_axes(title, xlabel, ylabel, legend, format_direction(comparison.sign))
    span = positions[-1] - positions[0] or 1
    axes.set_xlim(positions[0] - 0.14 * span, positions[-1] + 0.14 * span)

    scale = formatting.get_scale(comparison.measure)
    for metric, color, fill, offset in (
        (comparison.ranking_metric, VAL_COLOR, "white", -0.012),
        (comparison.test_metric, TEST_COLOR, TEST_COLOR, 0.012),
    ):
        estimates = [s.get_estimate(metric) if s in inliers else None for s in settings]
        x = np.array(positions) + offset * span
        y = scale * np.array([estimate.mean if estimate else np.nan for estimate in estimates])
        error = scale * np.array([(estimate and estimate.interval) or 0 for estimate in estimates])
        bars = np.stack([y - error, y + error, np.full_like(y, np.nan)], axis=1)
        low, high = formatting.get_bounds(metric)
        if metric.endswith("/loss") and not (y < 0).any():  # a custom loss can be negative
            low = 0
        axes.plot(x.repeat(3), bars.ravel().clip(low, high), color=color, linewidth=1)
        axes.plot(x[line_start:], y[line_start:], color=color, linewidth=1.2)
        axes.plot(x, y, "o", color=color, markerfacecolor=fill)
    baseline = comparison.get_baseline(comparison.best)
    reference = baseline.get_estimate(comparison.test_metric)
    if reference and comparison.baselines and baseline not in outliers:
        axes.axhline(scale * reference.mean, color=MUTED_COLOR, ls=":", linewidth=1, zorder=1)
    transform = axes.get_xaxis_transform()  # x in data units, y as a fraction of the axes
    for setting in outliers:
        point = positions[settings.index(setting)], outlier_y
        axes.plot(*point, outlier_marker, color=TEST_COLOR, transform=transform, clip_on=False)
    set_x_labels(axes, positions, [_format_option_tick(value) for value in values])
    return Chart(axes, _format_option_caption(comparison, option, settings, outliers), name=option)


def _format_option_caption(
    comparison: Comparison, option: str, settings: Sequence[Setting], outliers: Sequence[Setting]
) -> str:
    ticks = {setting: _format_option_tick(setting.options.get(option)) for setting in settings}
    sentences = []
    if diverged := [ticks[setting] for setting in settings if setting.count_runs("diverged")]:
        sentences.append(f"Seeds diverged at {', '.join(diverged)}.")
    if outliers:
        estimates = [setting.get_estimate(comparison.test_metric) for setting in outliers]
        scores = [formatting.format_score(e, comparison.measure, interval=False) for e in estimates]
        points = [f"{score} at {ticks[s]}" for s, score in zip(outliers, scores, strict=True)]
        sentences.append(f"Outside the axis range: {', '.join(points)}.")
    ranked = comparison.by_option.get(option)
    if ranked and (side := get_grid_boundary(comparison, ranked[0], option)):
        sentences.append(f"The best value is the {side} tried.")
    return " ".join(sentences)


def exclude_outliers(comparison: Comparison, settings: Sequence[Setting]) -> list[Setting]:
    """Return the settings that have a validation score, best first, without extreme outliers."""
    scores = {s: score.mean for s in settings if (score := s.get_estimate(comparison.val_metric))}
    ranked = sorted(scores, key=lambda setting: -comparison.sign * scores[setting])
    return ranked[: _count_inliers([scores[setting] for setting in ranked])] if ranked else []


def _count_inliers(scores: Sequence[float]) -> int:
    """Return how many of `scores`, sorted from best to worst, can share one axis.

    The others are so far from the best that the differences among the inliers would be invisible.
    """
    distances = np.abs(np.array(scores) - scores[0])
    is_outlier = (distances[2:] > 8 * distances[1:-1]) & (distances[2:] > 0.3 * abs(scores[0]))
    return int(is_outlier.argmax()) + 2 if is_outlier.any() else len(scores)


def compute_axis_positions(
    values: Sequence[Any], separate_disabled: bool = False
) -> tuple[list[float], int, bool]:
    """Position the values of an option on the x axis.

    0 has no position on a log axis, and null has none on any axis, so they are drawn separately
    on the left. Values that are not positive numbers are spaced evenly, without a line.

    Args:
        values: The option's values, in ascending order.
        separate_disabled: Whether to separate 0 on a linear axis too, where it means "no limit".

    Returns:
        The positions, the index of the first value that the line connects, and whether the axis
        is logarithmic.
    """
    enabled = [value for value in values if value is not None and value != 0]
    disabled_count = len(values) - len(enabled)
    if not enabled or disabled_count > 1 or not all(is_number(x) and x > 0 for x in enabled):
        return list(range(len(values))), len(values), False
    is_log = enabled[-1] / enabled[0] > LOG_SCALE_RATIO
    if not (is_log or separate_disabled or None in values):
        return list(values), 0, False
    positions = [math.log10(value) for value in enabled] if is_log else enabled
    gap = (positions[-1] - positions[0]) / min(len(enabled), 4) * 1.5 or positions[0]
    return [positions[0] - gap] * disabled_count + positions, disabled_count, is_log


def _draw_heat_map(comparison: Comparison) -> list[Chart]:
    """Draw the validation score over two options, unless the settings cover under half the grid."""

    def list_values(option: str) -> list[str]:
        values = [setting.options.get(option) for setting in comparison.ranked]
        return list(dict.fromkeys(map(format_compact, sorted(values, key=get_magnitude_key))))

    row_key, column_key = sorted(comparison.varying_keys, key=lambda key: -len(list_values(key)))
    rows, columns = list_values(row_key), list_values(column_key)
    if len(rows) * len(columns) > 2 * len(comparison.ranked):  # as in a random search
        return []
    grid = np.full((len(rows), len(columns)), np.nan)
    cells = {}
    for setting in comparison.ranked:
        row = rows.index(format_compact(setting.options.get(row_key)))
        column = columns.index(format_compact(setting.options.get(column_key)))
        cells[setting] = row, column
        if estimate := setting.get_estimate(comparison.ranking_metric):
            grid[row, column] = formatting.get_scale(comparison.measure) * estimate.mean
    if np.isnan(grid).all():
        return []

    scores = comparison.sign * grid  # higher is better
    ranked = -np.sort(-scores[~np.isnan(scores)])
    worst_inlier = ranked[_count_inliers(ranked.tolist()) - 1]
    shade = ((scores - worst_inlier) / (ranked[0] - worst_inlier or 1)).clip(-0.15)
    edges = np.arange(len(columns) + 1) - 0.5, np.arange(len(rows) + 1) - 0.5
    title = f"Validation {formatting.format_compared_heading(comparison)}"
    axes = create_axes(title, column_key, row_key)
    axes.grid(False)
    axes.pcolormesh(*edges, shade, cmap="Blues", vmin=-0.15, vmax=1.1, edgecolor="white")
    if len(columns) <= 7 and len(rows) <= 12:
        for setting, (row, column) in cells.items():
            text = f"{grid[row, column]:#.4g}" if setting.finished else ""
            text += "†" if setting.count_runs("diverged") else ""
            color = TEXT_ON_DARK if shade[row, column] > 0.62 else TEXT_ON_LIGHT
            axes.text(column, row, text, color=color, fontsize=8, ha="center", va="center")
    row, column = cells[comparison.best]
    outline = np.array([[-1, 1, 1, -1, -1], [-1, -1, 1, 1, -1]]) / 2
    axes.plot(column + outline[0], row + outline[1], color=COLORS[4], linewidth=2, clip_on=False)
    set_y_labels(axes, rows)
    set_x_labels(axes, range(len(columns)), columns)
    caption = f"From {np.nanmin(grid):.4g} to {np.nanmax(grid):.4g}; darker is better."
    caption += " The best on validation is outlined."
    if any(setting.count_runs("diverged") for setting in cells):
        caption += " † marks divergence."
    if np.isnan(grid).any():
        caption += " A blank cell has no finished run."
    return [Chart(axes, caption)]


def _format_option_tick(value: Any) -> str:
    if value is None:
        return "off"
    return format_compact(float(f"{value:.4g}") if isinstance(value, float) else value)
