"""Learning curves: the loss, the scores and other logged values by epoch."""

from collections.abc import Iterator, Sequence
from statistics import fmean, median_low
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from reglab.analysis.comparison import Comparison
from reglab.analysis.records import RunRecord
from reglab.report.chart_axes import (
    create_epoch_axes,
    format_direction,
    make_legend_entry,
    set_log_y_scale,
)
from reglab.report.charts import Chart, Gallery
from reglab.report.fit_charts import draw_fit_charts
from reglab.report.formatting import (
    capitalize_first,
    format_compared_heading,
    get_compared_name,
    get_measure_name,
    get_scale,
)
from reglab.report.traces import (
    Array,
    Trace,
    aggregate_curves,
    compute_worst_shown,
    draw_curve,
    get_measure_sign,
    remove_spikes,
)

MAX_LOGGED_CHARTS = 6
EXCLUDED_PREFIXES = ("weights/", "penalty/")
LOGGED_Y_LABELS = {"lr": "learning rate", "schedule": "multiplier of the strength"}  # by prefix
LOG_SCALE_RATIO = 50  # max / min of the validation loss above which the axis is logarithmic
LOG_SPIKE_RATIO = 10  # of the top of a logarithmic axis to the curves without their spikes
OVERFIT_RISE_RATIO = 1.05  # final / min of the validation loss above which it is overfitting
MARKER_STYLE = {"mec": "white", "ms": 7, "zorder": 3, "linestyle": ""}


def draw_training_gallery(
    traces: Sequence[Trace], outlier_labels: Sequence[str], comparison: Comparison
) -> Gallery:
    """Draw the learning curves and fitted functions. The first arguments are from `read_traces`."""
    text = "Training scores are running means, with dropout and augmentation on. "
    text += "A dot marks the table’s validation score, at the selected epoch."
    if any(len(trace.runs) > 1 for trace in traces):
        text += " A line is the mean over the seeds still training, and its band is their range."
        text += " Each seed selects its own epoch, so the dot (at the median) can lie off the line."
    if outlier_labels:
        text += f" Excluded as outliers: {', '.join(outlier_labels)}."
    if len(traces) < len(comparison.ranked):
        text += " The curves of every setting are further down."
    measures = dict.fromkeys(["loss", "acc", comparison.measure, *comparison.requested_measures])
    charts = [c for measure in measures for c in _draw_score_chart(traces, comparison, measure)]
    return Gallery("Training", text, charts + draw_fit_charts(traces))


def _draw_score_chart(
    traces: Sequence[Trace], comparison: Comparison, measure: str
) -> Iterator[Chart]:
    """Yield the training and validation curves of `measure`, if it was logged on validation."""
    metric, is_loss = f"val/{measure}", measure == "loss"
    curves = [(t, val) for t in traces if (val := aggregate_curves(t.histories, metric)).size]
    if not curves:
        return
    overfit_curves = {t.label: val for t, val in curves if is_loss and _has_loss_increased(val)}
    values = np.hstack([val[1] for _, val in curves])
    peak = max(remove_spikes(val[1]).max() for _, val in curves)
    is_log = is_loss and 0 < LOG_SCALE_RATIO * values.min() < peak

    legend = [trace.legend_entry for trace in traces]
    legend += [make_legend_entry("validation"), make_legend_entry("training", line="--", lw=0.9)]
    if any(trace.setting.finished for trace in traces):
        legend.append(make_legend_entry(_describe_epoch_selection(traces), line="", marker="o"))
    if overfit_curves:
        legend.append(make_legend_entry("lowest val. loss", line="", marker="v", mfc="white"))
    if any(_has_stopped_early(run) for trace in traces for run in trace.runs):
        legend.append(make_legend_entry("early stop", line="", marker="X"))
    name, sign = get_compared_name(comparison, measure), get_measure_sign(comparison, measure)
    ylabel = format_compared_heading(comparison, measure) + (" (log scale)" if is_log else "")
    axes = create_epoch_axes(capitalize_first(name), ylabel, legend, format_direction(sign))

    train_curves = [aggregate_curves(trace.histories, f"train/{measure}") for trace, _ in curves]
    for (trace, val), train in zip(curves, train_curves, strict=True):
        draw_curve(axes, train, trace.color, "--", band=len(traces) <= 3)
        draw_curve(axes, val, trace.color)
        _draw_epoch_markers(axes, trace, metric, val)
        if trace.label in overfit_curves:
            axes.plot(*val[:2, val[1].argmin()], "v", color=trace.color, mfc="white", zorder=4)

    if is_log:  # clip the training loss too, which can fall by ten orders of magnitude
        set_log_y_scale(axes)
        top = 1.5 * values[values <= LOG_SPIKE_RATIO * peak].max()
        axes.set_ylim(max(axes.dataLim.minposy / 2, values.min() / 100), top)
    else:
        drawn = [curve for curve in (*train_curves, *(val for _, val in curves)) if curve.size]
        _clip_y_axis(axes, compute_worst_shown(drawn, sign), sign)
    is_conclusive = is_loss and all(t.setting.finished and val.shape[1] > 2 for t, val in curves)
    has_verdict = overfit_curves or is_conclusive
    caption = _describe_overfitting(overfit_curves, len(curves)) if has_verdict else ""
    caption += _describe_clipping(axes, curves, sign)
    yield Chart(axes, caption.strip(), name=get_measure_name(measure))


def _clip_y_axis(axes: Axes, worst: float, sign: int) -> None:
    """End the y axis a little beyond the score `worst`, if the data extends further."""
    data_worst, best = axes.dataLim.intervaly[::sign]
    margin = 0.05 * (best - worst or sign * abs(best))
    if sign * data_worst < sign * (worst - 4 * margin):
        axes.set_ylim(*sorted([worst - 4 * margin, best + margin]))


def _describe_clipping(axes: Axes, curves: Sequence[tuple[Trace, Array]], sign: int) -> str:
    """Name the worst point of the validation `curves`, if it is outside the y axis."""
    trace, val = min(curves, key=lambda pair: (sign * pair[1][1]).min())
    epoch, score = val[:2, (sign * val[1]).argmin()]
    low, high = axes.get_ylim()
    if low <= score <= high:
        return ""
    source = f" ({trace.label})" if trace.label else ""
    return f" The y axis is clipped: validation reaches {score:.3g} at epoch {epoch:.0f}{source}."


def _draw_epoch_markers(axes: Axes, trace: Trace, metric: str, val_curve: Array) -> None:
    """Mark the mean score at the median selected epoch, and each run's early stop."""
    style: dict[str, Any] = MARKER_STYLE | {"color": trace.color}
    if runs := [run for run in trace.runs if metric in run.metrics]:
        score = get_scale(metric) * fmean(run.metrics[metric] for run in runs)
        axes.plot(median_low(map(_get_selected_epoch, runs)), score, marker="o", **style)
    if epochs := [run.result.epochs_run for run in trace.runs if _has_stopped_early(run)]:
        axes.plot(epochs, np.interp(epochs, val_curve[0], val_curve[1]), marker="X", **style)


def _has_loss_increased(val_curve: Array) -> bool:
    """Compare the minimum with the mean of the last 10% of epochs, to ignore one noisy epoch."""
    loss = val_curve[1]
    tail = loss[-max(len(loss) // 10, 2) :]
    has_early_minimum = loss.argmin() < len(loss) - len(tail)
    return bool(has_early_minimum and tail.mean() > OVERFIT_RISE_RATIO * loss.min() > 0)


def _describe_overfitting(overfit_curves: dict[str, Array], setting_count: int) -> str:
    if not overfit_curves:
        return "The validation loss has not increased, so it shows no overfitting yet."
    clauses = []
    for label, (epochs, loss, *_) in overfit_curves.items():
        change = f"from {loss.min():.3g} to {loss[-1]:.3g}"
        clauses.append(f"{label} after epoch {epochs[loss.argmin()]:.0f}, {change}".strip())
    text = f"The validation loss increases, which indicates overfitting: {'; '.join(clauses)}."
    return text + (" It does not in the other settings." if len(clauses) < setting_count else "")


def _get_selected_epoch(run: RunRecord) -> int:
    result = run.result
    return result.epochs_run if run.options.get("select") == "last" else result.best_epoch or 0


def _has_stopped_early(run: RunRecord) -> bool:
    return run.outcome == "finished" and run.result.epochs_run < run.options.get("epochs", 0)


def _describe_epoch_selection(traces: Sequence[Trace]) -> str:
    rules = set()
    for options in (run.options for trace in traces for run in trace.runs):
        monitor = get_measure_name(str(options.get("monitor")).removeprefix("val/"))
        rules.add("last epoch" if options.get("select") == "last" else f"best val. {monitor}")
    return rules.pop() if len(rules) == 1 else "selected epoch"


def draw_logged_gallery(traces: Sequence[Trace], comparison: Comparison) -> Gallery:
    """Draw the remaining columns of `history.csv`, which schedules or custom code have logged."""
    standard = {f"{split}/{name}" for split in ("train", "val") for name in comparison.measures}
    standard |= {"epoch", "lr", "train/loss", "val/loss", "train/acc", "val/acc"}
    rows = (row for trace in traces for history in trace.histories for row in history)
    columns = dict.fromkeys(name for row in rows for name in row if name not in standard)
    names = [name for name in columns if not name.startswith(EXCLUDED_PREFIXES)]
    charts = []
    for name in names[:MAX_LOGGED_CHARTS]:
        ylabel = LOGGED_Y_LABELS.get(name.partition("/")[0], "")
        axes = create_epoch_axes(name, ylabel, [trace.legend_entry for trace in traces])
        for trace in traces:
            draw_curve(axes, aggregate_curves(trace.histories, name), trace.color)
        charts.append(Chart(axes))
    return Gallery("Schedules and logged values", "", charts)
