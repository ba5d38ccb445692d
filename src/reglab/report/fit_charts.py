"""Charts of the fitted function, for regression on a single input variable."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.lines import Line2D

from reglab.data.toy import SLOPE, toy
from reglab.report.chart_axes import create_axes, make_legend_entry
from reglab.report.charts import COLORS, MUTED_COLOR, TEXT_COLOR, Chart
from reglab.report.traces import Trace
from reglab.storage.directories import FittedCurve

MAX_SETTINGS = 4


def draw_fit_charts(traces: Sequence[Trace]) -> list[Chart]:
    """Draw each setting's fits by seed and by epoch, all with the same axis limits."""
    by_seed, by_epoch = [], []
    targets: list[float] = []
    for trace in traces[:MAX_SETTINGS]:
        fits = {
            seed: fit
            for seed, snapshots in trace.snapshots.items()
            if (fit := snapshots.fit) and {len(y) for y in fit.y_by_epoch.values()} == {len(fit.x)}
        }
        if len(fits) > 1:
            by_seed.append(_draw_fit_by_seed(trace, list(fits.values())))
        if fits:
            by_epoch.append(_draw_fit_by_epoch(trace, *next(iter(fits.items()))))
        targets += [y for fit in fits.values() for y in fit.train_y]
    charts = by_seed + by_epoch
    if charts:
        _share_limits([chart.axes for chart in charts], targets)
    return charts


def _share_limits(all_axes: Sequence[Axes], targets: Sequence[float]) -> None:
    """Set common limits, and clip fits that overshoot `targets` by over half their range."""
    span = max(targets) - min(targets) or 1
    extents = np.array([axes.dataLim.extents for axes in all_axes])
    (left, low), (right, high) = extents.min(0)[:2], extents.max(0)[2:]
    low, high = max(low, min(targets) - span / 2), min(high, max(targets) + span / 2)
    margin = 0.03 * (right - left or 1)
    for axes in all_axes:
        axes.axis((left - margin, right + margin, low - 0.04 * span, high + 0.04 * span))


def _create_fit_axes(trace: Trace, title: str, legend: list[Line2D]) -> Axes:
    """Create the axes, with the true function if it is known, as it is for the toy data."""
    if trace.runs[0].result.config["data"].get("_target_") != f"{toy.__module__}.toy":
        return create_axes(trace.format_title(title), "x", "y", legend)
    legend = [*legend, make_legend_entry("true function", TEXT_COLOR, "--")]
    axes = create_axes(trace.format_title(title), "x", "y", legend)
    axes.plot([0, 1], [0, SLOPE], "--", color=TEXT_COLOR, linewidth=1.4, zorder=4)
    return axes


def _draw_fit_by_seed(trace: Trace, fits: Sequence[FittedCurve]) -> Chart:
    points_entry = make_legend_entry("training points", line="", marker=".")
    axes = _create_fit_axes(trace, "Fit by seed", [make_legend_entry("last epoch"), points_entry])
    for index, fit in enumerate(fits):
        color = COLORS[index % len(COLORS)]
        axes.plot(fit.x, fit.y_by_epoch[max(fit.y_by_epoch)], color=color, linewidth=1.1)
        axes.plot(fit.train_x, fit.train_y, ".", color=color)
    caption = f"The learned function of all {len(fits)} seeds, one colour per seed."
    return Chart(axes, caption, name=trace.format_title("fitted"))


def _draw_fit_by_epoch(trace: Trace, seed: int, fit: FittedCurve) -> Chart:
    first, last = min(fit.y_by_epoch), max(fit.y_by_epoch)

    def get_color(epoch: int) -> str:
        return to_hex(colormaps["viridis_r"](0.05 + 0.7 * (epoch - first) / (last - first or 1)))

    legend = [make_legend_entry(f"epoch {n:,}", get_color(n)) for n in sorted({first, last})]
    legend.append(make_legend_entry("training points", line="", marker="o"))
    axes = _create_fit_axes(trace, "Fit by epoch", legend)
    for epoch, y in sorted(fit.y_by_epoch.items()):
        axes.plot(fit.x, y, color=get_color(epoch), linewidth=1.8 if epoch == last else 0.7)
    axes.plot(fit.train_x, fit.train_y, "o", color=MUTED_COLOR, mec="white", markersize=6)
    caption = f"The learned function of seed {seed} over the course of training."
    return Chart(axes, caption, name=trace.format_title("fitting"))
