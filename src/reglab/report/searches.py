"""The section of the page that shows the trials of `reglab tune`, or the methods of `advise`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from reglab.analysis.method_groups import BASELINE
from reglab.files import MISSING_CELL, format_count, format_number
from reglab.report.charts import Gallery
from reglab.report.formatting import format_compared_heading, format_heading, get_scale
from reglab.report.report_data import ReportData
from reglab.report.search_answers import find_final_comparisons
from reglab.report.text_tables import Table
from reglab.report.trial_charts import MAX_CHARTS, draw_trial_charts
from reglab.storage.searches import SearchRecord, TrialSummary

MAX_TRIAL_ROWS = 30


@dataclass(frozen=True)
class SearchSection:
    """The part of the page that shows a search: a titled gallery, then tables."""

    gallery: Gallery
    tables: list[Table]


def build_search_section(report: ReportData) -> SearchSection | None:
    """Return the section on the trials of the search in `report`, if there was one."""
    if not (finals := find_final_comparisons(report)):
        return None
    summary = finals[0].summary
    if not (searches := summary.searches):
        caption = (
            "The gain is the change on test from adding the method to the others of the search's "
            "best combination, with its 95% interval. A positive gain is an improvement."
        )
        rows = list(map(list, summary.screening))
        table = Table(["method", "outcome", "gain"], rows, caption, "methods")
        gallery = Gallery("Methods tried", "Each was first tried alone, on validation.", [])
        return SearchSection(gallery, [table]) if rows else None

    counts = Counter(trial.status for search in searches for trial in search.trials)
    statuses = ", ".join(f"{count} {status}" for status, count in counts.most_common())
    introduction = (
        f"{format_count(counts.total(), 'trial')}: {statuses}. The best score on one validation "
        "set is too optimistic: quote the test above. In the charts, better scores are at the top."
    )
    headings = {search.metric: _format_metric_heading(report, search.metric) for search in searches}
    methods = [method for method in report.methods.methods if method != BASELINE]
    charts = draw_trial_charts(searches, methods, headings)
    if len(charts) == MAX_CHARTS:
        introduction += f" At most {MAX_CHARTS} charts are drawn."
    tables = [_build_range_table(searches), _build_trial_table(searches, headings)]
    return SearchSection(Gallery("Trials", introduction, charts), tables)


def _format_metric_heading(report: ReportData, metric: str) -> str:
    """Name the loss function too, if all conditions that are ranked by `metric` have the same."""
    headings = {format_compared_heading(c) for c in report.comparisons if c.val_metric == metric}
    return headings.pop() if len(headings) == 1 else format_heading(metric.removeprefix("val/"))


def _build_range_table(searches: Sequence[SearchRecord]) -> Table:
    rows: dict[tuple[str, str], list[str]] = {}
    for search in searches:
        for range_ in search.ranges:
            rows.setdefault((range_.option, range_.text), []).append(search.method)
    if len(searches) > 1:
        cells = [[*key, ", ".join(dict.fromkeys(methods))] for key, methods in rows.items()]
        return Table(["option", "range", "searched for"], cells, "The ranges.", "ranges")
    (search,) = searches
    cells = [[*key, _format_value(search, search.best_trial, key[0])] for key in rows]
    return Table(["option", "range", "winner"], cells, "The ranges.", "ranges")


def _build_trial_table(searches: Sequence[SearchRecord], headings: Mapping[str, str]) -> Table:
    """List the best trials of a single search, or else the winner of each search."""
    options = list(dict.fromkeys(r.option for search in searches for r in search.ranges))
    heading, *other_headings = headings.values()
    score_heading = f"validation {'score' if other_headings else heading}"

    def format_cells(search: SearchRecord, trial: TrialSummary | None) -> list[str]:
        score = MISSING_CELL
        if trial and trial.score is not None:
            score = format_number(get_scale(search.metric) * trial.score)
        return [score, *(_format_value(search, trial, option) for option in options)]

    if len(searches) > 1:
        rows = [[s.label, str(len(s.trials)), *format_cells(s, s.best_trial)] for s in searches]
        caption = (
            "The winner of each search. trials.csv lists all trials, and each directory in "
            "searches/ has its winner as tuned.yaml."
        )
        return Table(["search", "trials", score_heading, *options], rows, caption, "trials")
    (search,) = searches
    sign = 1 if search.maximize else -1
    trials = sorted(
        search.trials,
        key=lambda t: (t.status != "finished", t.status != "pruned", -sign * (t.score or 0)),
    )
    rows = [[str(t.number), *format_cells(search, t), t.status] for t in trials[:MAX_TRIAL_ROWS]]
    caption = f"{len(rows)} of {len(trials)} trials, best first. trials.csv lists all."
    return Table(["trial", score_heading, *options, "status"], rows, caption, "trials")


def _format_value(search: SearchRecord, trial: TrialSummary | None, option: str) -> str:
    if not trial or option not in trial.values:
        return MISSING_CELL
    is_edge = trial is search.best_trial and option in search.edge_options
    return trial.values[option] + (" (edge)" if is_edge else "")
