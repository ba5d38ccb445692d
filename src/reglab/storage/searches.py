"""`search_summary.json`: what a report needs to know of `reglab tune` or `reglab advise`."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

from reglab.storage.formats import VersionedModel

SUMMARY_FILE = "search_summary.json"
Role = Literal["baseline", "winner", "control"]


class RangeSummary(BaseModel):
    """The range of `option`: as `text` in command-line syntax, and as its choices and its span."""

    option: str
    text: str
    choices: list[str]
    bounds: tuple[float, float] | None
    is_log: bool


class TrialSummary(BaseModel):
    """One trial, with its `values` by option."""

    number: int
    values: dict[str, str]
    status: str
    score: float | None


class SearchRecord(BaseModel):
    """The search for one method in one condition.

    Attributes:
        condition: The overrides that distinguish its condition. Empty if there is only one.
        method: The method's name. Empty if the command has one search.
        metric: The validation metric of the scores.
        maximize: A higher score is better.
        ranges: Empty if the method has nothing to search.
        trials: In the order in which they were drawn.
        best_number: The number of the winning trial, if there is one.
        edge_options: The options whose winning value is at an edge of a range that can be widened.
    """

    condition: str
    method: str
    metric: str
    maximize: bool
    ranges: list[RangeSummary]
    trials: list[TrialSummary]
    best_number: int | None
    edge_options: list[str]

    @property
    def label(self) -> str:
        return f"{self.condition} {self.method}".strip()

    @property
    def best_trial(self) -> TrialSummary | None:
        return next((trial for trial in self.trials if trial.number == self.best_number), None)


class Finalist(BaseModel):
    """One setting of the final comparison.

    Attributes:
        role: A `control` is the winner without the regularisers that were searched.
        label: The overrides that distinguish it.
        regularizers: The winner's values for regularisers; for a control, those that it lacks.
        arguments: Those with which `reglab train` runs it. None if only `file` does.
        file: Its experiment file, relative to the output directory, if it has one.
        digests: The hash of each of its runs, with which the run directory's name ends.
    """

    role: Role
    label: str
    regularizers: str = ""
    arguments: list[str] | None
    file: str = ""
    digests: list[str]


class SearchSummary(VersionedModel):
    """The latest search command in an output directory. Resuming never reads it.

    Attributes:
        command: The command line.
        finalists: The settings of its final comparison. For `advise`, only the advised one.
        searches: Those of `tune`.
        wider_ranges: By option, a range of `tune` that extends past the edge that a winner is at.
        detail: The evidence for the headline of `advise`.
        screening: For each method of `advise`: its option, its outcome and its gain.
    """

    command: str
    finalists: list[Finalist]
    searches: list[SearchRecord] = []
    wider_ranges: dict[str, str] = {}
    detail: str = ""
    screening: list[tuple[str, str, str]] = []

    @classmethod
    def from_directory(cls, out: Path) -> Self | None:
        """Return the summary in `out`, or None if it has none, as up to version 0.2.0."""
        return cls.read_json(out / SUMMARY_FILE) if (out / SUMMARY_FILE).exists() else None

    def to_directory(self, out: Path) -> None:
        """Write the summary to `out`."""
        self.write_json(out / SUMMARY_FILE, None)
