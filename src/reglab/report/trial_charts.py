"""Charts of the trials of `reglab tune`. In all of them, better scores are at the top."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from reglab.report.chart_axes import create_axes, make_legend_entry, set_x_labels
from reglab.report.charts import COLORS, MUTED_COLOR, Chart
from reglab.report.formatting import get_scale
from reglab.storage.searches import RangeSummary, SearchRecord, TrialSummary

MAX_CHARTS = 12
OUTLIER_SPREADS = 10  # a loss this many times further from the best than the median is off the axis
OFF_AXIS_HEIGHT = 0.02  # of the marks for trials without a plotted score, as a fraction of the axes
MARKERS: dict[str, dict[str, Any]] = {
    "finished": {"marker": "o"},
    "pruned": {"marker": "o", "markerfacecolor": "none"},
    "diverged or off the axis": {"marker": "x"},
    "winner": {"marker": "*", "markersize": 12},
}


def draw_trial_charts(
    searches: Sequence[SearchRecord], methods: Sequence[str], headings: Mapping[str, str]
) -> list[Chart]:
    """Draw each condition's progress, then its scores against each range, up to `MAX_CHARTS`.

    Args:
        searches: Ordered by condition.
        methods: The methods that get the first colours, in that order.
        headings: The display name of each search's metric.
    """

    def get_color_index(search: SearchRecord) -> int:
        return [*methods, search.method].index(search.method)

    groups = itertools.groupby((s for s in searches if s.trials), lambda s: s.condition)
    conditions = [sorted(group, key=get_color_index) for _, group in groups]
    labeled = [(group, headings[group[0].metric]) for group in conditions]
    progress = itertools.starmap(_draw_progress, labeled)
    charts = itertools.chain(progress, *itertools.starmap(_draw_ranges, labeled))
    return list(itertools.islice(charts, MAX_CHARTS))


def _create_score_axes(
    searches: Sequence[SearchRecord],
    shown: Sequence[SearchRecord],
    title: str,
    xlabel: str,
    ylabel: str,
) -> Axes:
    """Create axes for the searches `shown`, with the y range of all `searches` of the condition."""
    first, worst = searches[0], _find_worst_plotted_score(searches)
    kinds = {_classify_trial(s, trial, worst) for s in shown for trial in s.trials}
    legend = [make_legend_entry(s.method, _get_color(searches, s)) for s in shown]
    legend += [make_legend_entry(k, MUTED_COLOR, "", **x) for k, x in MARKERS.items() if k in kinds]
    axes = create_axes(first.condition or title, xlabel, f"validation {ylabel}", legend)
    scores = _list_scores(searches) or [0]
    best = max(scores) if first.maximize else min(scores)
    margin = 0.08 * (best - worst) or (1 if first.maximize else -1) * (0.01 * abs(best) or 0.01)
    scale = get_scale(first.metric)
    axes.set_ylim(scale * (worst - margin), scale * (best + margin))
    return axes


def _get_color(searches: Sequence[SearchRecord], search: SearchRecord) -> str:
    return COLORS[searches.index(search) % len(COLORS)]


def _list_scores(searches: Sequence[SearchRecord]) -> list[float]:
    trials = (t for search in searches for t in search.trials if t.status in ("finished", "pruned"))
    return [trial.score for trial in trials if trial.score is not None]


def _find_worst_plotted_score(searches: Sequence[SearchRecord]) -> float:
    """A loss has no upper bound, so one trial that nearly diverged would flatten the others."""
    scores = sorted(_list_scores(searches) or [0], reverse=searches[0].maximize)
    if searches[0].maximize and scores[-1] >= 0:
        return scores[-1]
    spread = OUTLIER_SPREADS * abs(float(np.median(scores)) - scores[0])
    return [score for score in scores if abs(score - scores[0]) <= spread or not spread][-1]


def _classify_trial(search: SearchRecord, trial: TrialSummary, worst: float) -> str:
    """Return a key of `MARKERS`, or "" for a trial that is not plotted."""
    if trial.status not in ("finished", "pruned", "diverged"):
        return ""
    score = trial.score if trial.status != "diverged" else None
    if score is None or (score < worst if search.maximize else score > worst):
        return "diverged or off the axis"
    return "winner" if trial.number == search.best_number else trial.status


def _plot_trials(
    axes: Axes, searches: Sequence[SearchRecord], search: SearchRecord, positions: dict[int, float]
) -> None:
    """Mark the trials of `search` at `positions`, which are by trial number."""
    worst, color = _find_worst_plotted_score(searches), _get_color(searches, search)
    for kind, style in MARKERS.items():
        trials = [t for t in search.trials if t.number in positions]
        trials = [trial for trial in trials if _classify_trial(search, trial, worst) == kind]
        x = [positions[trial.number] for trial in trials]
        y = [get_scale(search.metric) * (trial.score or 0) for trial in trials]
        if kind == "diverged or off the axis":
            y, style = [OFF_AXIS_HEIGHT] * len(x), style | {"transform": axes.get_xaxis_transform()}
        if trials:
            axes.plot(x, y, linestyle="", color=color, **style)


def _draw_progress(searches: Sequence[SearchRecord], heading: str) -> Chart:
    axes = _create_score_axes(searches, searches, "Trials in order", "trial", heading)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    for search in searches:
        _plot_trials(axes, searches, search, {t.number: t.number for t in search.trials})
        scores = [t.score if t.status == "finished" else None for t in search.trials]
        accumulate = (np.fmax if search.maximize else np.fmin).accumulate
        best = get_scale(search.metric) * accumulate(np.array(scores, dtype=float))
        numbers = [trial.number for trial in search.trials]
        axes.step(numbers, best, where="post", linewidth=1, color=_get_color(searches, search))
    name = f"trials {searches[0].condition}"
    return Chart(axes, "The line is the best score so far.", name)


def _draw_ranges(searches: Sequence[SearchRecord], heading: str) -> Iterator[Chart]:
    ranges = {range_.option: range_ for search in searches for range_ in search.ranges}
    for option, range_ in ranges.items():
        shown = [s for s in searches if any(other.option == option for other in s.ranges)]
        axes = _create_score_axes(searches, shown, f"Trials by {option}", option, heading)
        values = [trial.values.get(option) for search in shown for trial in search.trials]
        positions = _set_range_axis(axes, range_, list(filter(None, values)))
        for search in shown:
            trials = (trial for trial in search.trials if option in trial.values)
            _plot_trials(
                axes, searches, search, {t.number: positions[t.values[option]] for t in trials}
            )
        caption = f"Searched: {range_.text}."
        yield Chart(axes, caption, f"trials {option} {searches[0].condition}")


def _set_range_axis(axes: Axes, range_: RangeSummary, values: Sequence[str]) -> dict[str, float]:
    """Label the x axis, and return the position of each value.

    The span fills the interval from 0 to 1, between dotted lines. The choices are to its left.
    """
    choices = range_.choices
    positions = {x: 0.22 * (i - len(choices)) for i, x in enumerate(choices)}
    ticks = {position: choice for choice, position in positions.items()}
    if range_.bounds:
        transform = math.log10 if range_.is_log else float
        low, high = map(transform, range_.bounds)
        for value in set(values) - set(choices):
            positions[value] = (transform(float(value)) - low) / (high - low)
        inner = MaxNLocator(4, steps=[1, 2, 5, 10], integer=range_.is_log).tick_values(low, high)
        for tick in [low, *inner, high]:
            position = (tick - low) / (high - low)
            if position in (0, 1) or 0.15 < position < 0.85:
                ticks[position] = f"{10**tick if range_.is_log else tick:.3g}"
        for bound in (0, 1):
            axes.axvline(bound, color=MUTED_COLOR, linestyle=":", linewidth=0.8)
    axes.set_xlim(min(ticks) - 0.1, max(ticks) + 0.1)
    set_x_labels(axes, list(ticks), list(ticks.values()))
    return positions
