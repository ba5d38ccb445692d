"""`Run` and `Study`: stored results as Python objects, displayed as a report in a notebook."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from reglab.analysis.conditions import compare_by_test_set
from reglab.errors import Refusal
from reglab.files import Record
from reglab.report import tables
from reglab.report.answers import build_answer
from reglab.report.report_data import ReportData, load_report_data
from reglab.report.verdict import Verdict, build_verdict
from reglab.storage.directories import Result, Row, RunDirectory

if TYPE_CHECKING:  # imported on demand, because they are slow to import
    from matplotlib.figure import Figure
    from pandas import DataFrame


class Run(Result):
    """One run: the fields of its `result.json`, such as `status`, `metrics` and `config`.

    Attributes:
        folder: The run directory.
    """

    folder: Path

    @property
    def history(self) -> list[Row]:
        """The rows of `history.csv`, in epoch order."""
        return RunDirectory(self.folder).read_history()

    @property
    def figures(self) -> dict[str, "Figure"]:
        """The figures of this run's report, as in `Study.figures`."""
        return Study([self.folder]).figures

    def _repr_html_(self) -> str:
        return Study([self.folder])._repr_html_()


class Study:
    """The runs in one or more output directories, with their tables, verdict and figures.

    Args:
        directories: The output directories or run directories to read.
        report: Their report data, if it is already loaded.

    Attributes:
        folder: The first of `directories`.
    """

    def __init__(self, directories: Sequence[Path], report: ReportData | None = None) -> None:
        self.folder = directories[0]
        self._report = report or load_report_data(directories, self.folder)

    @property
    def verdicts(self) -> dict[str, Verdict]:
        """The verdict for each condition, keyed by the options that distinguish it."""
        return {c.title: build_verdict(c) for c in self._report.comparisons}

    @property
    def verdict(self) -> Verdict:
        """The verdict over all conditions."""
        return build_answer(self._report).verdict

    @property
    def runs(self) -> list[Run]:
        """All runs, finished or not, sorted by seed."""
        return [Run(**dict(r.result), folder=r.directory.path) for r in self._report.collected.runs]

    @property
    def best(self) -> Run:
        """The best run of the best setting, both selected on validation.

        It is chosen from all conditions, so they must share a test set.
        """
        comparison, *others = compare_by_test_set(self._report.collected.runs)
        if others:
            raise Refusal("these runs have several test sets, with a best run each: see `verdicts`")
        if not (run := comparison.best_run):
            raise Refusal(f"no run in {self.folder} has finished with a validation score")
        return Run(**dict(run.result), folder=run.directory.path)

    @property
    def results(self) -> "DataFrame":
        """One row per run, as in `results.csv`."""
        return to_dataframe(tables.build_result_rows(self._report.collected.runs))

    @property
    def summary(self) -> "DataFrame":
        """One row per setting, as in `summary.csv`."""
        return to_dataframe(tables.build_summary_rows(self._report))

    @property
    def comparison(self) -> "DataFrame":
        """One row per condition and method, as in `comparison.csv`."""
        return to_dataframe(tables.build_comparison_rows(self._report))

    @property
    def references(self) -> "DataFrame":
        """One row per reference model, as in `references.csv`."""
        return to_dataframe(tables.build_reference_rows(self._report.collected.runs))

    @cached_property
    def figures(self) -> dict[str, "Figure"]:
        """The report's Matplotlib figures by file name. The caller may modify and save them."""
        from reglab.report.figures import draw_galleries

        charts = draw_galleries(self._report, max_conditions=math.inf).index_charts()
        return {name: chart.figure for name, chart in charts.items()}

    def __repr__(self) -> str:
        return str(self.verdict)

    def _repr_html_(self) -> str:
        from reglab.report.figures import draw_galleries
        from reglab.report.page import render_page

        return render_page(self._report, draw_galleries(self._report), {}, in_notebook=True)


def to_dataframe(rows: Sequence[Record]) -> "DataFrame":
    """Convert `rows` to a DataFrame. pandas is imported on the first call."""
    import pandas

    return pandas.DataFrame(rows)
