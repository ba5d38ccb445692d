"""Summarising the searches of `reglab tune` for the report."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from reglab.search.tuning.ranges import Range
from reglab.search.tuning.search import Search
from reglab.storage.searches import RangeSummary, SearchRecord, TrialSummary


def find_wider_ranges(search: Search) -> dict[str, Range]:
    """Return, by option, a wider range for each one whose winning value is at an edge."""
    values = search.winner or {}
    return {
        range_.option: replace(range_, span=span)
        for range_ in search.request.space
        if range_.key in values and (span := search.request.find_wider_span(range_, values))
    }


def merge_wider_ranges(wider_ranges: Sequence[Mapping[str, Range]]) -> dict[str, str]:
    """Return, by option, the range in command-line syntax that covers those of all searches."""
    merged: dict[str, Range] = {}
    for option, range_ in (item for ranges in wider_ranges for item in ranges.items()):
        if (span := range_.span) and (other := merged.get(option, range_).span):
            span = replace(span, low=min(span.low, other.low), high=max(span.high, other.high))
            merged[option] = replace(range_, span=span)
    return {option: range_.text for option, range_ in merged.items()}


def summarize_search(search: Search, edge_options: Sequence[str]) -> SearchRecord:
    """Return the ranges and the trials of `search` as they are stored for the report."""
    request, trials = search.request, []
    for trial in search.trials:
        values = {key.lstrip("+"): x for key, x in request.filter_values(trial.values).items()}
        fields = trial.model_dump(include={"number", "status", "score"})
        trials.append(TrialSummary(values=values, **fields))
    return SearchRecord(
        condition=" ".join(request.condition),
        method=request.method,
        metric=search.metric,
        maximize=search.sign > 0,
        ranges=list(map(_summarize_range, request.space)),
        trials=trials,
        best_number=search.best_trial.number if search.best_trial else None,
        edge_options=list(edge_options),
    )


def _summarize_range(range_: Range) -> RangeSummary:
    span = range_.span
    return RangeSummary(
        option=range_.option,
        text=range_.text,
        choices=list(range_.choices),
        bounds=(span.low, span.high) if span else None,
        is_log=bool(span and span.log),
    )
