"""Charts of the weights: their norms, their histogram, and the first layer's features."""

from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np
from PIL import Image

from reglab.analysis.records import CollectedRuns
from reglab.report import chart_axes
from reglab.report.charts import Chart, Gallery
from reglab.report.traces import Trace, aggregate_curves, draw_curve


def draw_weight_gallery(
    traces: Sequence[Trace], featured: Sequence[Trace], collected: CollectedRuns
) -> Gallery:
    """Draw the weight norms and histograms of `traces`, and the features of `featured`."""
    charts = [*_draw_norm_by_epoch(traces), *_draw_norm_by_layer(traces), *_draw_histograms(traces)]
    for trace in featured:
        with collected.record_read_errors():
            charts += _draw_features(trace)
    text = "The weight norm is the L2 norm: the square root of the sum of the squared weights. "
    text += "Many regularisers reduce it, but a smaller norm is not in itself better."
    return Gallery("Weights", text, charts)


def _draw_norm_by_epoch(traces: Sequence[Trace]) -> Iterator[Chart]:
    curves = [(aggregate_curves(trace.histories, "weights/norm"), trace.color) for trace in traces]
    if any(curve.size for curve, _ in curves):
        legend = [trace.legend_entry for trace in traces]
        axes = chart_axes.create_epoch_axes(
            "Weight norm by epoch", "L2 norm of all weights", legend
        )
        for curve, color in curves:
            draw_curve(axes, curve, color)
        yield Chart(axes, name="norm-by-epoch")


def _draw_norm_by_layer(traces: Sequence[Trace]) -> Iterator[Chart]:
    snapshots = [snapshot for trace in traces for snapshot in trace.snapshots.values()]
    layers = list(dict.fromkeys(name for snapshot in snapshots for name in snapshot.selected_norms))
    if not layers:
        return

    def average_norms(norms: Sequence[dict[str, float]]) -> list[float]:
        return [fmean([n[layer] for n in norms if layer in n] or [np.nan]) for layer in layers]

    legend = [trace.legend_entry for trace in traces]
    legend.append(chart_axes.make_legend_entry("initial", line="", marker="o", mfc="white"))
    legend.append(chart_axes.make_legend_entry("selected epoch", line="", marker="o"))
    axes = chart_axes.create_axes(
        "Weight norm by layer", "L2 norm of the layer’s weights", "layer", legend
    )
    for index, trace in enumerate(traces):
        initial = average_norms([snapshot.initial_norms for snapshot in trace.snapshots.values()])
        selected = average_norms([snapshot.selected_norms for snapshot in trace.snapshots.values()])
        y = np.arange(len(layers)) + 0.7 * ((index + 0.5) / len(traces) - 0.5)
        segments = np.stack([initial, selected, np.full(len(layers), np.nan)], axis=1)
        axes.plot(segments.ravel(), y.repeat(3), color=trace.color, linewidth=1.2)
        axes.plot(initial, y, "o", color=trace.color, markerfacecolor="white")
        axes.plot(selected, y, "o", color=trace.color)
    axes.set_ylim(len(layers) - 0.5, -0.5)
    axes.set_xlim(0, 1.03 * axes.get_xlim()[1])
    chart_axes.set_y_labels(axes, layers)
    yield Chart(axes, name="norm-by-layer")


def _draw_histograms(traces: Sequence[Trace]) -> Iterator[Chart]:
    curves = []
    for trace in traces:
        if snapshot := next(iter(trace.snapshots.values()), None):
            edges, counts = np.array(snapshot.histogram_edges), np.array(snapshot.histogram_counts)
            widths = np.diff(edges)
            if len(widths) == len(counts) and counts.sum() > 0 and (widths > 0).all():
                curves.append((edges, counts / counts.sum() / widths, trace.color))
    if curves:
        legend = [trace.legend_entry for trace in traces]
        axes = chart_axes.create_axes("Weight histogram", "weight", "density (log scale)", legend)
        chart_axes.set_log_y_scale(axes)
        for edges, density, color in curves:
            axes.plot(edges.repeat(2), np.pad(density.repeat(2), 1), color=color, linewidth=1.2)
        seed_note = " of the first seed" if len(traces[0].runs) > 1 else ""
        yield Chart(axes, f"The weights{seed_note} at the selected epoch.", name="histogram")


def _draw_features(trace: Trace) -> Iterator[Chart]:
    run = trace.runs[0]
    if run.directory.features.exists():
        with Image.open(run.directory.features) as image:
            pixels = np.asarray(image.convert("RGBA"))
        axes = chart_axes.create_axes(trace.format_title("First-layer features"), "", "")
        axes.set_position((0.005, 0.02, 0.99, axes.get_position().y1 - 0.02))
        axes.set_axis_off()
        axes.imshow(pixels, interpolation="none")
        seed_note = f" (seed {run.seed})" if len(trace.runs) > 1 else ""
        caption = f"Input weights of the first units of the first layer{seed_note}, "
        caption += "minus their projection on the initial weights. Grey is 0."
        yield Chart(axes, caption, name=trace.format_title("features"))
