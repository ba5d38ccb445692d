"""Charts of the test predictions: calibration, confusion, and predicted against true."""

import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reglab.analysis.records import CollectedRuns
from reglab.errors import Refusal
from reglab.report.chart_axes import create_axes, make_legend_entry, set_x_labels, set_y_labels
from reglab.report.charts import MUTED_COLOR, TEXT_ON_DARK, TEXT_ON_LIGHT, Chart, Gallery
from reglab.report.traces import Trace

MAX_SEEDS, MAX_POINTS, MAX_CLASSES, MAX_LABELED_CELLS = 10, 500, 200, 36
BIN_COUNT, MIN_BIN_SIZE = 10, 20

Predictions = dict[str, NDArray[Any]]  # the arrays of `predictions.npz`


def draw_prediction_gallery(
    traces: Sequence[Trace], featured: Sequence[Trace], collected: CollectedRuns
) -> Gallery:
    """Draw one reliability diagram of all `traces`, and a chart for each of `featured`.

    That chart is a confusion matrix in classification, and predicted against true in regression.
    """
    pooled = [(t, arrays) for t in traces if (arrays := _pool_predictions(t, collected))]
    # Only class probabilities are stored as float16.
    has_classes = any(arrays["predictions"].dtype == np.float16 for _, arrays in pooled)
    charts = [_draw_reliability(pooled)] if has_classes else []
    draw_chart = _draw_confusion_matrix if has_classes else _draw_predicted_vs_true
    for trace, arrays in pooled:
        if any(trace is featured_trace for featured_trace in featured):
            charts += draw_chart(trace, arrays)
    has_seeds = any(len(trace.runs) > 1 for trace in traces)
    seed_note = f", pooled over up to {MAX_SEEDS} seeds" if has_seeds else ""
    return Gallery("Predictions", f"On the test set{seed_note}.", charts)


def _pool_predictions(trace: Trace, collected: CollectedRuns) -> Predictions:
    """Concatenate the test predictions of the seeds whose output shape matches the first's."""
    parts = []
    for run in trace.runs[:MAX_SEEDS]:
        with collected.record_read_errors():
            if run.metrics and run.directory.predictions.exists():
                parts.append(_read_predictions(run.directory.predictions))
    if not parts:
        return {}
    output_shape = parts[0]["predictions"].shape[1:]
    parts = [part for part in parts if part["predictions"].shape[1:] == output_shape]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _read_predictions(path: Path) -> Predictions:
    try:
        with np.load(path) as arrays:
            return {name: arrays[name] for name in {"predictions", "targets", *arrays}}
    except (EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
        raise Refusal(f"Cannot parse {path} as an .npz file of predictions") from error


def compute_calibration(arrays: Predictions) -> tuple[NDArray[Any], NDArray[Any], float]:
    """Return the mean confidence and the accuracy of each bin, and the overall calibration gap.

    All are in per cent. The gap is the mean confidence minus the accuracy. Sparse bins are dropped.
    In multi-label classification, each label counts as a separate prediction.
    """
    probabilities = arrays["predictions"].astype(np.float32)
    if "predicted" in arrays:
        confidence, is_correct = probabilities.max(1), arrays["predicted"] == arrays["targets"]
    else:
        confidence = np.maximum(probabilities, 1 - probabilities).ravel()
        is_correct = ((probabilities > 0.5) == (arrays["targets"] > 0.5)).ravel()
    bins = np.minimum(confidence * BIN_COUNT, BIN_COUNT - 1).astype(int)
    counts = np.bincount(bins)
    is_populated = counts >= min(MIN_BIN_SIZE, int(counts.max()))
    bin_confidence = np.bincount(bins, confidence)[is_populated] / counts[is_populated]
    bin_accuracy = np.bincount(bins, is_correct)[is_populated] / counts[is_populated]
    gap = float(confidence.mean() - is_correct.mean())
    return 100 * bin_confidence, 100 * bin_accuracy, 100 * gap


def _draw_reliability(pooled: Sequence[tuple[Trace, Predictions]]) -> Chart:
    legend = [trace.legend_entry for trace, _ in pooled]
    legend.append(make_legend_entry("perfectly calibrated", line=":"))
    axes = create_axes(
        "Reliability diagram", "confidence (predicted probability, %)", "accuracy (%)", legend
    )
    gaps, low = [], 90.0
    for trace, arrays in pooled:
        confidence, accuracy, gap = compute_calibration(arrays)
        axes.plot(confidence, accuracy, ".-", color=trace.color, linewidth=1.2)
        gaps.append(f"{gap:+z.1f} for {trace.label}" if trace.label else f"{gap:+z.1f}")
        low = min(low, confidence.min(), accuracy.min())
    axes.plot([0, 100], [0, 100], ":", color=MUTED_COLOR, linewidth=1, zorder=1)
    axes.axis((low - 5, 102, max(low - 5, -2), 102))
    caption = "Closer to the diagonal is better. Below it, a network is overconfident. "
    caption += "Calibration gap (mean confidence minus accuracy), in percentage points: "
    caption += f"{'; '.join(gaps[:3])}."
    return Chart(axes, caption, name="reliability")


def _draw_confusion_matrix(trace: Trace, arrays: Predictions) -> Iterator[Chart]:
    n = arrays["predictions"].shape[1]
    if "predicted" not in arrays or n > MAX_CLASSES:
        return
    cell_indices = arrays["targets"].astype(int) * n + arrays["predicted"]
    counts = np.bincount(cell_indices, minlength=n * n).reshape(n, n)
    percentages = 100 * counts / counts.sum(1, keepdims=True).clip(1)
    stored_names = (snapshot.classes for snapshot in trace.snapshots.values() if snapshot.classes)
    class_names = next(stored_names, list(map(str, range(n))))
    axes = create_axes(trace.format_title("Confusion matrix"), "predicted class", "true class")
    axes.grid(False)
    axes.imshow(np.sqrt(percentages), "Blues", vmin=0, vmax=11, aspect="auto", interpolation="none")
    caption = "In per cent of each true class. The diagonal has the correct predictions."
    if n <= 12:
        threshold = 0 if n * n <= MAX_LABELED_CELLS else 5
        for row, column in np.argwhere(percentages >= threshold).tolist():
            value = percentages[row, column]
            color = TEXT_ON_DARK if value > 45 else TEXT_ON_LIGHT
            axes.text(column, row, f"{value:.0f}", color=color, size=7, ha="center", va="center")
        if threshold:
            caption += f" Cells below {threshold}% are not labelled."
    set_y_labels(axes, class_names)
    set_x_labels(axes, range(n), class_names)
    yield Chart(axes, caption, name=trace.format_title("confusion"))


def _draw_predicted_vs_true(trace: Trace, arrays: Predictions) -> Iterator[Chart]:
    count = len(arrays["targets"])
    rows = np.random.default_rng(0).permutation(count)[:MAX_POINTS]
    true = arrays["targets"].reshape(count, -1)[rows, 0]
    predicted = arrays["predictions"].reshape(count, -1)[rows, 0]
    legend = [make_legend_entry("perfect prediction", line=":")]
    title = trace.format_title("Predicted against true")
    axes = create_axes(title, "true value", "predicted value", legend)
    axes.plot(true, predicted, ".", color=trace.color, alpha=0.5, markersize=4, markeredgewidth=0)
    limits = [true.min(), true.max()]
    axes.plot(limits, limits, ":", color=MUTED_COLOR, linewidth=1)
    output_note = " of the first output" if arrays["predictions"][0].size > 1 else ""
    caption = f"{len(rows):,} of {count:,} predictions{output_note}. Closer to the line is better."
    yield Chart(axes, caption, name=trace.format_title("predicted"))
