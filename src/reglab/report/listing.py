"""The page's table of runs, and the per-seed curves of each setting.

There may be thousands of curves, and Matplotlib takes 20 ms per chart, so they are SVG polylines.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from reglab.analysis.comparison import Comparison
from reglab.analysis.records import CollectedRuns, Setting
from reglab.analysis.statistics import Score, compute_estimate
from reglab.files import MISSING_CELL
from reglab.report.chart_axes import format_direction
from reglab.report.charts import COLORS
from reglab.report.formatting import format_estimate, format_heading, get_loss_name
from reglab.report.traces import Array, aggregate_curves, compute_worst_shown, get_measure_sign

WIDTH, HEIGHT = 300, 150
MAX_PAGE_POINTS, MAX_POINTS, MIN_POINTS = 200_000, 150, 12


@dataclass(frozen=True)
class Sparkline:
    """A minimal chart of one measure by epoch.

    Attributes:
        title: The name of the measure, and the direction in which it is better.
        lines: The split, colour and SVG `points` (within `WIDTH` × `HEIGHT`) of each curve.
        min_label: The value at the bottom of the y axis.
        max_label: The value at the top of the y axis.
        last_epoch: The value at the right end of the x axis.
    """

    title: str
    lines: list[tuple[str, str, str]]
    min_label: str
    max_label: str
    last_epoch: int


def iterate_run_rows(comparison: Comparison) -> Iterator[list[str]]:
    """Yield each run's setting, seed, validation and test scores, best epoch and directory."""
    measure, metrics = comparison.measure, (comparison.val_metric, comparison.test_metric)
    for setting in comparison.ranked:
        label = comparison.get_label(setting)
        for run in setting.runs:
            scores = [[Score(run.metrics[m])] if m in run.metrics else [] for m in metrics]
            cells = [format_estimate(compute_estimate(s), measure, interval=False) for s in scores]
            epochs = f"{run.result.best_epoch or MISSING_CELL} of {run.result.epochs_run}"
            outcome = epochs if run.outcome == "finished" else run.outcome
            yield [label, str(run.seed), *cells, outcome, str(run.directory.path)]


def get_seed_colors(setting: Setting) -> dict[int, str]:
    """Return the colour of each seed's curves."""
    return {run.seed: COLORS[index % len(COLORS)] for index, run in enumerate(setting.runs)}


def build_sparklines(
    comparison: Comparison, setting: Setting, collected: CollectedRuns
) -> Iterator[Sparkline]:
    """Yield sparklines of the loss and the compared measure, scaled to this setting alone."""
    # Each run has up to 4 curves: 2 measures × 2 splits.
    max_points = min(max(MAX_PAGE_POINTS // (4 * len(collected.runs)), MIN_POINTS), MAX_POINTS)
    colors = get_seed_colors(setting)
    loss_name = get_loss_name((setting.finished or setting.runs)[0])
    for measure in dict.fromkeys(["loss", comparison.measure]):
        curves = []
        for split, run in product(("train", "val"), setting.runs):
            curve = aggregate_curves([collected.get_history(run)], f"{split}/{measure}", max_points)
            if curve.size:
                curves.append((split, colors[run.seed], curve[:2]))
        if not curves:
            continue
        epochs, values = np.hstack([curve for *_, curve in curves])
        sign, last = get_measure_sign(comparison, measure), epochs.max()
        worst = compute_worst_shown([curve for *_, curve in curves], sign)
        low, high = (worst, values.max()) if sign > 0 else (values.min(), worst)
        lines = []
        for split, color, (x, y) in curves:
            svg_y = HEIGHT * (high - y) / (high - low or 1)
            points = _format_points(WIDTH * x / last, svg_y.clip(-9 * HEIGHT, 10 * HEIGHT))
            lines.append((split, color, points))
        name = loss_name if measure == "loss" else format_heading(measure)
        title = f"{name}, {format_direction(sign)}"
        yield Sparkline(title, lines, f"{low:.4g}", f"{high:.4g}", int(last))


def _format_points(x: Array, y: Array) -> str:
    """Format SVG `points`. A single point becomes a short horizontal line that ends there."""
    if len(x) == 1:
        x, y = x - [WIDTH / 10, 0], y.repeat(2)
    return " ".join(map(str, np.c_[x, y].round().astype(int).ravel().tolist()))
