"""Each method's gain against the training size, a panel per data set."""

import math
import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from reglab.analysis.comparison import Comparison
from reglab.analysis.method_groups import BASELINE
from reglab.analysis.methods import MethodComparison
from reglab.analysis.records import is_number
from reglab.report import formatting
from reglab.report.chart_axes import make_legend_entry
from reglab.report.charts import COLORS, MUTED_COLOR, Chart, Gallery, NotebookFigure
from reglab.report.names import SIZE_OPTION, name_conditions, name_methods
from reglab.storage.options import format_compact

MARKERS = "osD^vPX*"  # so that the series are distinct in greyscale too
MAX_PANELS, MAX_COLUMNS = 24, 3
FIGURE_WIDTH, PANEL_HEIGHT = 6.75, 2.2  # inches: the text width of a two-column paper
DODGE_WIDTH = 0.4  # taken by the series at one x, as a fraction of the distance to the next x
LEGEND_CHARS = 100  # per row
AXIS_NAMES = {SIZE_OPTION: "training samples", "data.label_noise": "label noise"}


def draw_gain_gallery(methods: MethodComparison) -> Gallery:
    """Draw the top methods' gains. The gallery is empty if no method has a paired difference."""
    shown = [m for m in methods.methods if any(r.get_difference() for r in methods.get_results(m))]
    names, x_option = name_methods(methods), _select_x_option(methods.conditions)
    panels: dict[str, list[Comparison]] = {}
    titles = name_conditions(methods.conditions, x_option)
    for title, condition in zip(titles, methods.conditions, strict=True):
        panels.setdefault(title, []).append(condition)
    x_name = AXIS_NAMES.get(x_option, x_option)
    title = f"Gain against {x_name}" if x_option else "Gain by condition"
    text = "Each method's gain over the baseline of the same condition, on test, with paired 95% "
    text += "intervals. Higher is better."
    if not shown:
        return Gallery(title, text, [])

    styles = dict(zip(shown, zip(COLORS, MARKERS, strict=False), strict=False))
    panel_count = min(len(panels), MAX_PANELS)
    column_count = 2 if panel_count == 4 else min(panel_count, MAX_COLUMNS)
    row_count = math.ceil(panel_count / column_count)
    size = FIGURE_WIDTH, PANEL_HEIGHT * row_count + 0.5
    figure = NotebookFigure(size, layout="constrained")
    figure.set_label(title)
    for index, (panel_title, conditions) in enumerate(list(panels.items())[:panel_count], start=1):
        axes = figure.add_subplot(row_count, column_count, index, xlabel=x_name)
        axes.set_title(textwrap.fill(panel_title, 84 // column_count), size=9, weight="bold")
        _draw_panel(axes, methods, conditions, x_option, styles)
    legend = [
        make_legend_entry(names[m], color, marker=marker) for m, (color, marker) in styles.items()
    ]
    legend.append(make_legend_entry(names[BASELINE], line=":"))
    legend_rows = math.ceil(sum(len(str(entry.get_label())) + 6 for entry in legend) / LEGEND_CHARS)
    legend_columns = math.ceil(len(legend) / legend_rows)
    figure.legend(
        handles=legend, loc="outside upper center", ncols=legend_columns, fontsize=8, borderpad=0.4
    )
    caption = f"The {len(styles)} methods with the best mean rank. " * (len(styles) < len(shown))
    caption += f"The first {MAX_PANELS} of {len(panels)} panels." * (len(panels) > MAX_PANELS)
    return Gallery(title, text, [Chart(figure.axes[0], caption, name="gain")])


def _select_x_option(conditions: Sequence[Comparison]) -> str:
    """Return the training size if it varies, or else the first numeric option that does, or ""."""
    keys = [key for c in conditions for key, value in c.condition.items() if is_number(value)]
    keys = [k for k in keys if len(set(name_conditions(conditions, k))) < len(conditions)]
    return SIZE_OPTION if SIZE_OPTION in keys else next(iter(keys), "")


def _draw_panel(
    axes: Axes,
    methods: MethodComparison,
    conditions: Sequence[Comparison],
    x_option: str,
    styles: Mapping[str, tuple[str, str]],
) -> None:
    """Draw one series per method. The values of `x_option` are evenly spaced."""
    offsets = DODGE_WIDTH * ((np.arange(len(styles)) + 0.5) / len(styles) - 0.5)
    for offset, (method, (color, marker)) in zip(offsets, styles.items(), strict=True):
        gains, errors = np.full((2, len(conditions)), np.nan)
        for index, condition in enumerate(conditions):
            result = methods.results[condition].get(method)
            if result and (difference := result.get_difference()):
                scale = formatting.get_scale(condition.measure)
                gains[index] = scale * condition.sign * difference.mean
                errors[index] = scale * (difference.interval or 0)
        x = np.arange(len(conditions)) + offset
        axes.errorbar(x, gains, errors, color=color, marker=marker, ms=4, lw=1.2, elinewidth=0.8)
    axes.axhline(0, color=MUTED_COLOR, linestyle=":", linewidth=1, zorder=1)
    values = [condition.condition.get(x_option) for condition in conditions] if x_option else []
    labels = ["all" if value is None else format_compact(value) for value in values]
    axes.set_xticks(range(len(labels)), labels, rotation=35 if len(labels) > 5 else 0)
    axes.set_xlim(-DODGE_WIDTH, len(conditions) - 1 + DODGE_WIDTH)
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    name = formatting.get_compared_name(conditions[0])
    unit = " (points)" if formatting.get_scale(conditions[0].measure) == 100 else ""
    axes.set_ylabel(f"{name} {'gain' if conditions[0].sign > 0 else 'reduction'}{unit}")
