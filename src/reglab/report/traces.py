"""Read the histories and snapshots of each setting's runs, and plot them as curves by epoch."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from reglab.analysis.comparison import Comparison
from reglab.analysis.records import CollectedRuns, RunRecord, Setting, format_options
from reglab.report.chart_axes import LEGEND_WIDTH_CHARS, make_legend_entry
from reglab.report.charts import COLORS
from reglab.report.formatting import get_scale
from reglab.storage.directories import Row, Snapshots

MAX_POINTS = 250  # per curve: about one per pixel
OUTLIER_PEAK_RATIO = 10  # relative to the peak of the best setting and of its baseline
OUTLIER_METRICS = ("train/loss", "weights/norm")
WARMUP_FRACTION = 0.1  # of the epochs, whose poor scores do not set the scale of a chart
MAX_SPAN_RATIO = 2  # of the range of a chart's axis to that of its curves without their spikes
SINGLE_POINT_HALF_WIDTH = 0.3  # epochs

Array = NDArray[np.float64]


@dataclass(frozen=True)
class Trace:
    """The recorded data of one setting, with its label and colour in the charts.

    Attributes:
        setting: The setting.
        label: Its legend label. Empty if no option varies.
        color: Its line colour.
        runs: The runs that are plotted.
        histories: The rows of `history.csv`, for each of `runs`.
        snapshots: Weight statistics and fitted curves, by seed.
    """

    setting: Setting
    label: str
    color: str
    runs: list[RunRecord]
    histories: list[list[Row]]
    snapshots: dict[int, Snapshots]

    @property
    def legend_entry(self) -> Line2D:
        return make_legend_entry(self.label, self.color)

    def format_title(self, title: str) -> str:
        """Append the label, if there is one, to `title`."""
        return f"{title}, {self.label}" if self.label else title


def read_traces(comparison: Comparison, collected: CollectedRuns) -> tuple[list[Trace], list[str]]:
    """Read the top-ranked settings, at most one per colour.

    Returns:
        The traces, and the labels of the outlier runs that are excluded from them because their
        peak training loss or weight norm would dominate the axes.
    """
    settings = comparison.get_top_settings(len(COLORS))
    settings = [setting for setting in settings if setting.finished] or settings
    references = [s for s in settings if s in (settings[0], comparison.get_baseline(settings[0]))]
    limits = {name: _compute_peak_limit(references, name, collected) for name in OUTLIER_METRICS}

    def is_outlier(run: RunRecord) -> bool:
        return any(_get_peak(collected.get_history(run), name) > limits[name] for name in limits)

    traces, outlier_labels = [], []
    labels = _format_trace_labels(comparison, settings)
    for setting, label, color in zip(settings, labels, COLORS, strict=False):
        candidates = setting.finished or setting.runs
        outlier_seeds = {run.seed for run in candidates if is_outlier(run)}
        if runs := [run for run in candidates if run.seed not in outlier_seeds]:
            histories = [collected.get_history(run) for run in runs]
            snapshots = _read_snapshots(runs, collected)
            traces.append(Trace(setting, label, color, runs, histories, snapshots))
            outlier_labels += [f"{label} seed={seed}".strip() for seed in sorted(outlier_seeds)]
        else:
            outlier_labels.append(label)
    return traces, outlier_labels


def _format_trace_labels(comparison: Comparison, settings: Sequence[Setting]) -> list[str]:
    """Return the legend labels. If any needs two lines, all are given as differences where shorter.

    For example: `baseline`, `best (baseline with dropout=0.2 l2=0.01)`, and `best with l2=0`.
    """
    labels = [_format_full_label(comparison, setting) for setting in settings]
    if max(map(len, labels)) <= LEGEND_WIDTH_CHARS or len(comparison.baselines) != 1:
        return labels
    (baseline,) = comparison.baselines
    references = {settings[0]: "best", baseline: "baseline"}
    for index, setting in enumerate(settings):
        candidates = [labels[index]]
        for reference, name in references.items():
            if keys := setting.find_differing_keys(reference, comparison.varying_keys):
                candidates.append(f"{name} with {format_options(setting.options, keys)}")
        labels[index] = "baseline" if setting is baseline else min(candidates, key=len)
    if any(label.startswith("best with ") for label in labels):
        labels[0] = f"best ({labels[0]})"
    return labels


def _format_full_label(comparison: Comparison, setting: Setting) -> str:
    if not comparison.varying_keys:
        return ""
    is_baseline = comparison.is_baseline(setting) and not comparison.has_relative_labels
    return comparison.get_label(setting) + (" (baseline)" if is_baseline else "")


def _read_snapshots(runs: Sequence[RunRecord], collected: CollectedRuns) -> dict[int, Snapshots]:
    snapshots = {}
    for run in runs:
        with collected.record_read_errors():
            if run.directory.snapshots.exists():
                snapshots[run.seed] = Snapshots.read_json(run.directory.snapshots)
    return snapshots


def _get_peak(history: list[Row], name: str) -> float:
    return max((abs(row[name]) for row in history if np.isfinite(row.get(name, np.nan))), default=0)


def _compute_peak_limit(references: list[Setting], name: str, collected: CollectedRuns) -> float:
    """Return the peak of the metric `name` above which a run is an outlier.

    `references` are the best setting and its baseline. The baseline's peak may legitimately be
    much larger, so it raises the limit, unless it is so large that the baseline itself diverged.
    """
    peaks = []
    for setting in references:
        histories = map(collected.get_history, setting.finished or setting.runs)
        peaks.append(median(_get_peak(history, name) for history in histories))
    plausible_peaks = [peak for peak in peaks if peak < OUTLIER_PEAK_RATIO**2 * peaks[0]]
    return OUTLIER_PEAK_RATIO * max(plausible_peaks, default=0) or np.inf


def aggregate_curves(
    histories: Sequence[list[Row]], metric: str, max_points: int = MAX_POINTS
) -> Array:
    """Aggregate a metric over runs, by epoch, ignoring non-finite values.

    Args:
        histories: The rows of `history.csv`, for each run.
        metric: A column name, such as `val/loss`.
        max_points: A longer curve is subsampled, but retains its ends, minimum and maximum.

    Returns:
        An array of shape (4, points): the epoch, and the mean, minimum and maximum over the runs
        that reached that epoch. Accuracies are in per cent.
    """
    by_epoch: dict[float, list[float]] = {}
    for history in histories:
        for row in history:
            if "epoch" in row and abs(row.get(metric, np.nan)) < np.inf:
                by_epoch.setdefault(row["epoch"], []).append(row[metric])
    points = [(epoch, fmean(y), min(y), max(y)) for epoch, y in sorted(by_epoch.items())]
    curve = np.array(points, float).reshape(-1, 4).T
    curve[1:] *= get_scale(metric)
    if len(points) <= max_points:
        return curve
    indices = np.linspace(0, len(points) - 1, max_points).round().astype(int)
    return curve[:, np.union1d(indices, [curve[1].argmin(), curve[1].argmax()])]


def remove_spikes(values: Array) -> Array:
    """Return the running median of `values`, over about a fifth of them and at least three."""
    radius = max(len(values) // 10, 1)
    windows = sliding_window_view(np.pad(values, radius, "reflect"), 2 * radius + 1)
    medians: Array = np.sort(windows)[:, radius]
    return medians


def compute_worst_shown(curves: Sequence[Array], sign: int) -> float:
    """Return the worst score that a chart of `curves` should show.

    Worse ones, in a spike or in the first epochs, would flatten the rest of the curves.

    Args:
        curves: Non-empty arrays whose second row has the scores, as from `aggregate_curves`.
        sign: 1 if a higher score is better, otherwise -1.
    """
    losses = [-sign * curve[1] for curve in curves]
    typical = max(remove_spikes(loss)[int(WARMUP_FRACTION * len(loss)) :].max() for loss in losses)
    values = np.hstack(losses)
    limit = typical + max((MAX_SPAN_RATIO - 1) * (typical - values.min()), abs(typical) / 2)
    return float(-sign * values[values <= limit].max())


def draw_curve(axes: Axes, curve: Array, color: str, line: str = "-", band: bool = True) -> None:
    """Plot the mean of a curve from `aggregate_curves` and, if `band`, its min-max range.

    A single point is drawn as a short horizontal line, which has the style of its legend entry.
    """
    if curve.shape[1] == 1:
        axes.update_datalim([(curve[0, 0] + offset, curve[1, 0]) for offset in (-0.8, 0.8)])
        curve = curve.repeat(2, 1)
        curve[0] += -SINGLE_POINT_HALF_WIDTH, SINGLE_POINT_HALF_WIDTH
    epochs, mean, low, high = curve
    axes.plot(epochs, mean, linestyle=line, color=color, linewidth=1.5 if line == "-" else 0.9)
    if band and (high > low).any():
        axes.fill_between(epochs, low, high, color=color, alpha=0.11, linewidth=0)


def get_measure_sign(comparison: Comparison, measure: str) -> int:
    """Return 1 if a higher value of `measure` is better, otherwise -1."""
    return 1 if any(run.result.higher_is_better.get(measure) for run in comparison.runs) else -1
