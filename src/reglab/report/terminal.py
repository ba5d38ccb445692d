"""Printing a report. Strings are wrapped in `Text`, because Rich parses `[...]` as markup."""

import sys
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from reglab.analysis.comparison import Comparison
from reglab.report import text_tables
from reglab.report.answers import build_answer
from reglab.report.markup import escape_markdown, render_latex_table, render_markdown_table
from reglab.report.method_tables import build_extra_gain_tables, build_overview_tables
from reglab.report.report_data import ReportData
from reglab.report.suggestions import Suggestion
from reglab.report.text_tables import Table

MAX_ROWS = 24
MAX_WARNINGS = 5
PIPE_WIDTH = 10_000
EFFECT_STYLES = {"better": "blue", "worse": "yellow", "": ""}


def print_report(report: ReportData) -> None:
    """Print the tables, the verdict, the warnings, the page's path and the commands to run next."""
    console = Console()
    if not console.is_terminal:  # leave line wrapping to the reader of the pipe
        console.width = PIPE_WIDTH
    console.print()
    first, *others = report.comparisons
    if others:
        for table in build_overview_tables(report):
            _print_table(console, table)
    elif first.best.finished:
        _print_tables(console, first)
    answer = build_answer(report)
    console.print(Text.assemble((answer.verdict.headline, "bold"), " ", answer.verdict.detail))
    for note in answer.verdict.notes:
        console.print(Text(f"- {note}"))
    if answer.verdict.run:
        console.print(Text(f"Run to use: {answer.verdict.run}"), soft_wrap=True)
    _print_warnings(report, console)
    console.print(Text(f"Report: {report.page_path}"), soft_wrap=True)  # so that it can be copied
    print_suggestions(answer.suggestions)


def print_markup(report: ReportData, language: str) -> None:
    """Print the report in `language`, which is `markdown` or `latex`.

    Everything else goes to standard error, so that standard output can be redirected to a file.
    """
    first, *others = report.comparisons
    if others:
        tables = [*build_overview_tables(report), *build_extra_gain_tables(report)]
    else:
        settings = first.table_settings
        tables = [text_tables.build_ranking_table(first, settings, brief=language == "latex")]
        tables += text_tables.build_further_tables(first, settings, first.requested_measures)
    render_table = render_latex_table if language == "latex" else render_markdown_table
    for table in tables:
        print(render_table(table), end="\n\n")
    verdict = str(build_answer(report).verdict)
    if language == "latex":  # the verdict is advice for the author, not part of a paper
        print(verdict, file=sys.stderr)
    else:
        print(escape_markdown(verdict), end="\n\n")
    _print_warnings(report, Console(stderr=True))


def print_suggestions(suggestions: Sequence[Suggestion]) -> None:
    """Print the commands to run next. They are not wrapped, so that they can be copied."""
    console = Console()
    if suggestions:
        console.print("\nNext:")
    for suggestion in suggestions:
        console.print(Text(f"  # {suggestion.purpose}", "dim"), soft_wrap=True)
        console.print(Text(f"  {suggestion.command}"), soft_wrap=True)


def _print_warnings(report: ReportData, console: Console) -> None:
    if not report.is_complete:
        console.print(Text(f"{report.run_summary}.", "bold yellow"))
    lines = [line.splitlines()[0] for line in report.warnings]
    if len(lines) > MAX_WARNINGS:
        lines[MAX_WARNINGS:] = [f"and {len(lines) - MAX_WARNINGS} more, listed in the report"]
    for line in lines:
        console.print(Text(f"! {line}", "yellow"), soft_wrap=True)


def _print_tables(console: Console, comparison: Comparison) -> None:
    settings = comparison.get_top_settings(MAX_ROWS)
    table = text_tables.build_ranking_table(comparison, settings, brief=True)
    if len(settings) < len(comparison.ranked):
        note = f"All {len(comparison.ranked)} settings are in summary.csv."
        table = replace(table, caption=f"{table.caption} {note}")
    _print_table(console, table, [EFFECT_STYLES[comparison.classify_effect(s)] for s in settings])
    for table in text_tables.build_further_tables(
        comparison, settings, comparison.requested_measures
    ):
        _print_table(console, table)


def _print_table(console: Console, content: Table, styles: Sequence[str] = ()) -> None:
    """If the terminal is too narrow, rows overflow, so that no number is truncated or wrapped."""
    table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
    rows = [[cell.replace(" ± ", "±") for cell in row] for row in content.rows]
    labels, *columns = zip(content.header, *rows, strict=True)
    widths = [max(map(len, " ".join(labels).split()))]
    widths += [max(map(len, [*heading.split(), *cells])) for heading, *cells in columns]
    table.add_column(Text(labels[0]), min_width=widths[0])
    for (heading, *_), width in zip(columns, widths[1:], strict=True):
        table.add_column(
            Text(textwrap.fill(heading, width)), justify="right", no_wrap=True, min_width=width
        )
    for index, (row, style) in enumerate(zip_longest(rows, styles)):
        cell_styles = [
            "bold" if (index, i) in content.bold_cells else "" for i in range(len(widths))
        ]
        table.add_row(*map(Text, row or [], cell_styles), style=style)
    original_width = console.width
    console.width = max(original_width, sum(widths) + 2 * len(widths))
    console.print(table)
    console.width = original_width
    console.print(Text(f"{content.caption}\n" if content.caption else "", "dim"))
