"""The content of a report, independent of its output format."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from reglab.analysis import records
from reglab.analysis.baseline import has_option_values
from reglab.analysis.comparison import Comparison
from reglab.analysis.conditions import build_comparisons, require_known_conditions
from reglab.analysis.methods import MethodComparison
from reglab.analysis.records import UNSUCCESSFUL_OUTCOMES, CollectedRuns, format_options
from reglab.errors import Refusal, suggest_name
from reglab.files import format_count
from reglab.processes import join_command
from reglab.storage.options import format_value


@dataclass(frozen=True)
class ReportOptions:
    """The options of `reglab report` that affect the analysis.

    Attributes:
        baseline: Option values of the baseline. They override those stored with the runs.
        conditions: Options that define the problem. They override those stored with the runs.
        where: Option values that a run must have to be included.
    """

    baseline: Mapping[str, Any] = field(default_factory=dict)
    conditions: Sequence[str] = ()
    where: Mapping[str, Any] = field(default_factory=dict)

    def to_arguments(self) -> list[str]:
        """Return the flags that give these options."""
        flags = [f"--conditions={name}" for name in self.conditions]
        for flag, values in (("baseline", self.baseline), ("where", self.where)):
            flags += [f"--{flag}={key}={format_value(value)}" for key, value in values.items()]
        return flags


@dataclass(frozen=True)
class ReportData:
    """What the terminal output, the CSV files and the HTML page are built from.

    Attributes:
        collected: The runs and their manifests.
        comparisons: One comparison per condition.
        page_path: The path of `report.html`.
        options: The options that were requested.
        baseline: The baseline in effect: the requested one, or else the stored one.
    """

    collected: CollectedRuns
    comparisons: list[Comparison]
    page_path: Path
    options: ReportOptions
    baseline: Mapping[str, Any]

    @cached_property
    def methods(self) -> MethodComparison:
        """The methods in all conditions, scored on the test set."""
        return MethodComparison(self.comparisons, self.baseline)

    @cached_property
    def methods_by_extra_test(self) -> list[MethodComparison]:
        """The same for each further test set, in the conditions that have it."""
        by_split: dict[str, list[Comparison]] = {}
        for comparison in self.comparisons:
            for split in comparison.extra_tests:
                by_split.setdefault(split, []).append(comparison)
        return [MethodComparison(group, self.baseline, split) for split, group in by_split.items()]

    def format_command(self, *flags: str, where: Mapping[str, Any] | None = None) -> str:
        """Return the command that rebuilds this report, or writes one on the runs `where`."""
        paths = [path.absolute() for path in self.collected.commands_by_directory]
        directory = self.page_path.parent.absolute()
        options = replace(self.options, where={**self.options.where, **(where or {})})
        out = [] if where or paths == [directory] else [f"--out={directory}"]
        return join_command(
            ["reglab", "report", *map(str, paths), *options.to_arguments(), *out, *flags]
        )

    @property
    def run_summary(self) -> str:
        """The run counts, such as `12 runs: 9 finished, 2 diverged, 1 not started`."""
        counts = Counter(run.outcome for run in self.collected.runs)
        counts["not started"] = self.collected.pending_count
        outcomes = ("finished", *UNSUCCESSFUL_OUTCOMES, "not started")
        parts = [f"{counts[outcome]} {outcome}" for outcome in outcomes if counts[outcome]]
        total = format_count(counts.total(), "run")
        return total if self.is_complete else f"{total}: {', '.join(parts)}"

    @property
    def is_complete(self) -> bool:
        """Whether every planned run has finished."""
        runs = self.collected.runs
        return not self.collected.pending_count and all(run.outcome == "finished" for run in runs)

    @property
    def warnings(self) -> list[str]:
        """One line per unusable file, per failed or diverged run, and per run with a message."""
        return self.collected.problems + [
            f"{run.directory.path.name} {outcome}: {run.result.message.strip()}".removesuffix(": ")
            for outcome in ("failed", "diverged", "finished")
            for run in self.collected.runs
            if run.outcome == outcome and (run.result.message or outcome != "finished")
        ]


def load_runs(directories: Sequence[Path], with_test_statistics: bool = True) -> CollectedRuns:
    """Call `collect_runs`, and add its empty directories and duplicate runs to `problems`."""
    collected = records.collect_runs(directories, with_test_statistics)
    collected.problems += [f"{path} contains no runs" for path in collected.empty_directories]
    for run, preferred in collected.duplicates:
        fingerprints = {run.result.data_fingerprint, preferred.result.data_fingerprint} - {""}
        problem = f"{run.directory.path} is excluded: it duplicates {preferred.directory.path}"
        collected.problems.append(problem + (" on different data" if len(fingerprints) > 1 else ""))
    return collected


def load_report_data(
    directories: Sequence[Path], output_directory: Path, options: ReportOptions | None = None
) -> ReportData:
    """Read and compare the runs, without writing a file. The arguments are as in `write_report`."""
    collected, options = load_runs(directories), options or ReportOptions()
    require_known_conditions(options.conditions, [run.options for run in collected.runs])
    _require_matching_run(collected, options.where, "--where")
    collected.runs = [
        run for run in collected.runs if has_option_values(run.options, options.where)
    ]
    _require_matching_run(collected, options.baseline, "the baseline")
    baseline = options.baseline or _get_stored_baseline(collected)
    conditions = options.conditions or collected.conditions
    comparisons = build_comparisons(collected.runs, baseline, conditions, collected.is_search)
    return ReportData(collected, comparisons, output_directory / "report.html", options, baseline)


def _get_stored_baseline(collected: CollectedRuns) -> Mapping[str, Any]:
    """A stored baseline may not have run yet, which only warns."""
    baseline = collected.baseline or {}
    if any(has_option_values(run.options, baseline) for run in collected.runs):
        return baseline
    problem = f"the baseline {format_options(baseline, baseline)} matches no run"
    collected.problems.append(f"{problem}, so the least regularised setting is used")
    return {}


def _require_matching_run(collected: CollectedRuns, values: Mapping[str, Any], name: str) -> None:
    """Raise `Refusal`, with the reason, unless a run has the option `values`."""
    if any(has_option_values(run.options, values) for run in collected.runs):
        return
    problem = f"{name} {format_options(dict(values), values)} matches no run"
    known_keys = {key for run in collected.runs for key in run.options}
    for key, value in values.items():
        if key not in known_keys:
            raise Refusal(f"{problem}: unknown option {key}; {suggest_name(key, known_keys)}")
        if not any(has_option_values(run.options, {key: value}) for run in collected.runs):
            known = {format_value(r.options[key]) for r in collected.runs if key in r.options}
            raise Refusal(f"{problem}: {key} takes the values {', '.join(sorted(known))}")
    raise Refusal(problem)
