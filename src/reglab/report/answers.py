"""The one answer of a report: its verdict, and the commands to run next."""

from reglab.report.overview import build_overview_verdict
from reglab.report.report_data import ReportData
from reglab.report.search_answers import build_search_answer
from reglab.report.suggestions import (
    Answer,
    Suggestion,
    qualify_program,
    suggest_resuming,
    suggest_sweeps,
    suggest_using,
)
from reglab.report.verdict import build_verdict


def build_answer(report: ReportData) -> Answer:
    """Return the answer over all conditions. An incomplete study is resumed, not extended."""
    first, *others = report.comparisons
    verdict = build_overview_verdict(report.methods) if others else build_verdict(first)
    suggestions = list(suggest_resuming(report.collected))
    suggestions = suggestions or list(suggest_sweeps(report.collected, verdict.recommendations))
    if others:
        command = report.format_command("--format=latex", "--figures")
        suggestions.append(Suggestion("Export the tables and the figures for a paper", command))
    elif first.best_run:
        suggestions.append(suggest_using(first.best_run))
    suggestions = [qualify_program(suggestion, report.collected) for suggestion in suggestions]
    return build_search_answer(report, Answer(verdict, suggestions))
