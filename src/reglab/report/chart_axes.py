"""Figure layout: axes of a fixed size, each with its own title, legend and tick labels."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any, cast

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from reglab.report.charts import MUTED_COLOR, NotebookFigure
from reglab.storage.options import format_compact

# In inches.
FIGURE_WIDTH, PLOT_HEIGHT = 4.0, 2.2
LEFT_MARGIN, RIGHT_MARGIN, BOTTOM_MARGIN = 0.7, 0.12, 0.48
TITLE_HEIGHT, LEGEND_ROW_HEIGHT = 0.34, 0.16
TITLE_LINE_HEIGHT, LEGEND_LINE_HEIGHT = 0.16, 0.125  # of each further line of a wrapped text

AXES_WIDTH_CHARS = 44
MAX_TICK_EXTENT_CHARS = AXES_WIDTH_CHARS + 2  # includes the right margin
LEGEND_WIDTH_CHARS, Y_LABEL_CHARS = 60, 40
MAX_TITLE_LINES, MAX_LEGEND_LABEL_CHARS = 3, 160


def make_legend_entry(
    label: str, color: str = MUTED_COLOR, line: Any = "-", **style: Any
) -> Line2D:
    """Create a legend handle. `line` is a line style, and `style` is passed to `Line2D`."""
    return Line2D([], [], label=label, color=color, linestyle=line, **style)


def create_axes(
    title: str, xlabel: str, ylabel: str, legend: Sequence[Line2D] = (), note: str = ""
) -> Axes:
    """Create a figure with a title, a legend above the plot, and one set of axes.

    Margins and labels have fixed positions, because measuring text takes longer than drawing.
    Legend entries whose label is empty or starts with an underscore are omitted. Long titles and
    legend labels are wrapped. `note` is shown in parentheses after the title.
    """
    legend = [entry for entry in legend if str(entry.get_label())[:1] not in ("", "_")]
    labels = _shorten_labels([str(entry.get_label()) for entry in legend], MAX_LEGEND_LABEL_CHARS)
    column_count = max(LEGEND_WIDTH_CHARS // (max(map(len, labels), default=0) + 5), 1)
    labels = [_wrap_text(label, LEGEND_WIDTH_CHARS) for label in labels]
    legend_height = LEGEND_ROW_HEIGHT * math.ceil(len(labels) / column_count)
    legend_height += LEGEND_LINE_HEIGHT * sum(label.count("\n") for label in labels)
    heading = _wrap_text(f"{title} ({note})" if note else title, AXES_WIDTH_CHARS, MAX_TITLE_LINES)
    title_height = TITLE_HEIGHT + TITLE_LINE_HEIGHT * heading.count("\n")
    height = BOTTOM_MARGIN + PLOT_HEIGHT + title_height + legend_height
    figure = NotebookFigure((FIGURE_WIDTH, height))
    figure.set_label(title)
    figure.suptitle(heading, x=0.005, y=1 - 0.04 / height, ha="left", size=9.5, weight="bold")
    if legend:
        corner = 0.005, 1 - (title_height - 0.1) / height
        figure.legend(legend, labels, loc="upper left", bbox_to_anchor=corner, ncols=column_count)

    left, bottom = LEFT_MARGIN / FIGURE_WIDTH, BOTTOM_MARGIN / height
    axes_width, axes_height = 1 - (LEFT_MARGIN + RIGHT_MARGIN) / FIGURE_WIDTH, PLOT_HEIGHT / height
    axes = figure.add_axes((left, bottom, axes_width, axes_height))
    axes.set_xlabel(_truncate_text(xlabel, AXES_WIDTH_CHARS), verticalalignment="bottom")
    axes.set_ylabel(_truncate_text(ylabel, Y_LABEL_CHARS), verticalalignment="top")
    axes.xaxis.set_label_coords(left + axes_width / 2, 0.01, figure.transFigure)
    axes.yaxis.set_label_coords(0.005, bottom + axes_height / 2, figure.transFigure)
    axes.set_title("", y=1)  # an explicit y disables the automatic title placement
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(_format_tick)
    return axes


def create_epoch_axes(title: str, ylabel: str, legend: Sequence[Line2D], note: str = "") -> Axes:
    """Like `create_axes`, with integer epochs on the x axis."""
    axes = create_axes(title, "epoch", ylabel, legend, note)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    return axes


def format_direction(sign: int) -> str:
    """Return the `note` of a chart of scores. `sign` is 1 if higher is better, otherwise -1."""
    return "higher is better" if sign > 0 else "lower is better"


class _LogTickLocator(LogLocator):
    """Ticks at powers of ten, or at round numbers where fewer than two of those are visible."""

    def tick_values(self, vmin: float, vmax: float) -> Sequence[float]:
        for subs in ((1,), (1, 2, 5)):
            ticks = LogLocator(subs=subs, numticks=6).tick_values(vmin, vmax)
            if sum(vmin <= tick <= vmax for tick in ticks) > 1:
                return ticks
        ticks = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(vmin, vmax)
        return [tick for tick in ticks if tick > 0]


def set_log_y_scale(axes: Axes) -> None:
    """Make the y axis logarithmic, with plain-text tick labels and no minor ticks."""
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(_LogTickLocator())
    axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(_format_tick)


def set_x_labels(axes: Axes, positions: Sequence[float], labels: Sequence[str]) -> None:
    """Label ascending `positions`: horizontally if all labels fit, else as many as fit rotated."""
    labels = _shorten_labels(labels, 20)
    low, high = axes.get_xlim()

    def select_ticks(widths: Sequence[int]) -> dict[float, str]:
        ticks, previous_end = {}, -math.inf
        for position, label, width in zip(positions, labels, widths, strict=True):
            center = (position - low) / (high - low) * AXES_WIDTH_CHARS
            if center - width / 2 >= previous_end and center + width / 2 <= MAX_TICK_EXTENT_CHARS:
                ticks[position], previous_end = label, center + width / 2
        return ticks

    if len(select_ticks([len(label) + 1 for label in labels])) == len(labels):
        axes.set_xticks(positions, labels)
        return
    ticks = select_ticks([3] * len(labels))
    axes.set_xticks(list(ticks), ticks.values(), rotation=35, ha="right", rotation_mode="anchor")
    box = axes.get_position()
    margin = BOTTOM_MARGIN + 0.035 * max(map(len, labels))
    bottom = margin / cast(Figure, axes.figure).get_figheight()
    axes.set_position((box.x0, bottom, box.width, box.y1 - bottom))


def set_y_labels(axes: Axes, labels: Sequence[str]) -> None:
    """Label the rows at y = 0, 1, 2, ..., and widen the left margin to fit the labels."""
    step = len(labels) // 14 + 1
    tick_labels = _shorten_labels(labels[::step], 16)
    axes.set_yticks(range(0, len(labels), step), tick_labels)
    box = axes.get_position()
    left = max(LEFT_MARGIN, 0.34 + 0.075 * max(map(len, tick_labels))) / FIGURE_WIDTH
    axes.set_position((left, box.y0, box.x1 - left, box.height))


def _format_tick(value: float, _: object) -> str:
    return format_compact(float(f"{value:z.6g}"))


def _wrap_text(text: str, width: int, max_lines: int | None = None) -> str:
    text = " ".join(text.split())
    return textwrap.fill(text, width, break_on_hyphens=False, max_lines=max_lines, placeholder="…")


def _truncate_text(text: str, max_length: int, index: int | None = None) -> str:
    """Shorten `text` to its beginning and its end, or the part around `index` instead of that."""
    text = " ".join(text.split())
    if len(text) <= max_length:
        return text
    head_length = max_length // 3
    tail_length = max_length - head_length - 1
    start = len(text) if index is None else index - tail_length // 2
    if start <= head_length:
        return f"{text[: max_length - 1]}…"
    if start + tail_length >= len(text):
        return f"{text[:head_length]}…{text[-tail_length:]}"
    return f"{text[:head_length]}…{text[start : start + tail_length - 1]}…"


def _shorten_labels(labels: Sequence[str], max_length: int) -> list[str]:
    """Truncate `labels`. Those that would become equal show where they differ instead."""
    groups: dict[str, set[str]] = {}
    for label in labels:
        groups.setdefault(_truncate_text(label, max_length), set()).add(label)
    shortened = {}
    for group in groups.values():
        for label in group:
            indices = [_find_first_difference(label, other) for other in group - {label}]
            shortened[label] = _truncate_text(label, max_length, max(indices, default=None))
    return [shortened[label] for label in labels]


def _find_first_difference(text: str, other: str) -> int:
    return next(i for i in range(len(text) + 1) if text[i : i + 1] != other[i : i + 1])
