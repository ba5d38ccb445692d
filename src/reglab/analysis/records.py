"""Stored runs as records: read from output directories, deduplicated and grouped by setting."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any, Self, TypeGuard

from reglab.analysis.statistics import Estimate, JackknifeInfluence, Score, compute_estimate
from reglab.errors import Refusal
from reglab.storage import directories
from reglab.storage import options as option_values
from reglab.storage.directories import (
    ExtraJackknives,
    Jackknife,
    Reference,
    References,
    Result,
    Row,
    RunDirectory,
)
from reglab.storage.identity import hash_config, hash_split
from reglab.storage.options import Options, format_compact, format_value

UNSUCCESSFUL_OUTCOMES = ("diverged", "failed", "unfinished")


@dataclass(frozen=True)
class RunRecord:
    """One stored run.

    Attributes:
        directory: Its run directory.
        result: The content of its `result.json`.
        seed: Its seed.
        setting: Equal for runs that differ only in the seed, the logger or unmonitored metrics.
        options: The flattened options of the setting.
        metrics: Its finite scores by name, such as `val/acc`. Empty unless it has finished.
        jackknife: Its leave-one-block-out test scores. Runs of format 1 have none.
        extra_jackknives: The same for each set of `shift` and `data.extra_tests`, by its name.
        references: The reference models that were fitted on its split, by name.
        missing_references: For each reference model that was not fitted, the reason.
    """

    directory: RunDirectory
    result: Result
    seed: int
    setting: str
    options: Options
    metrics: dict[str, float]
    jackknife: Jackknife | None = None
    extra_jackknives: Mapping[str, Jackknife] = field(default_factory=dict)
    references: Mapping[str, Reference] = field(default_factory=dict)
    missing_references: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_result(cls, directory: RunDirectory, result: Result, root: str | None = None) -> Self:
        """Build the record of `result`. If `root` is given, it replaces `data.root`."""
        metrics = result.metrics if result.status == "finished" else {}
        metrics = {name: value for name, value in metrics.items() if math.isfinite(value)}
        try:
            config = {k: v for k, v in result.config.items() if k not in ("seed", "logger")}
            if root:
                config["data"] = config["data"] | {"root": root}
            monitored = str(config.get("monitor")).removeprefix("val/")
            config["metrics"] = {k: v for k, v in config["metrics"].items() if k == monitored}
            options = option_values.flatten_config(config)
            options.pop("metrics", None)
            seed = int(result.config["seed"])
            return cls(directory, result, seed, hash_config(config), options, metrics)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise Refusal(f"Cannot parse the config in {directory.result}: {error!r}") from error

    @property
    def data_digest(self) -> str:
        """A checksum of the data, equal for all seeds. In format 1, only file readers have one."""
        if self.result.data_content:
            return self.result.data_content.source
        data = self.result.config.get("data", {})
        reads_files = "root" in data and str(data.get("_target_")).startswith("reglab.")
        return self.result.data_fingerprint if reads_files else ""

    def get_jackknife(self, split: str) -> Jackknife | None:
        """Return the jackknife of `test`, or of an extra test set such as `test_noise`."""
        if split.startswith("test_"):
            return self.extra_jackknives.get(split.removeprefix("test_"))
        return self.jackknife if split == "test" else None

    def get_score(self, metric: str) -> Score:
        """Return the score of `metric`, with its jackknife influence if it is a test metric."""
        split, _, name = metric.partition("/")
        jackknife = self.get_jackknife(split)
        if not jackknife or name not in jackknife.scores:
            return Score(self.metrics[metric])
        scores, step = jackknife.scores[name], jackknife.steps.get(name, 0)
        test_set, unit_count = jackknife.test_set, jackknife.units
        influence = JackknifeInfluence.from_scores(test_set, unit_count, scores, step)
        return Score(self.metrics[metric], influence)

    @property
    def outcome(self) -> str:
        """`finished`, or one of `UNSUCCESSFUL_OUTCOMES`."""
        status = self.result.status
        return "unfinished" if status in ("running", "interrupted") else status


@dataclass(frozen=True, eq=False)
class Setting:
    """The runs of one configuration, one per seed. Settings are compared by identity."""

    runs: list[RunRecord]
    _estimates: dict[str, Estimate | None] = field(default_factory=dict)

    @property
    def options(self) -> Options:
        return self.runs[0].options

    @property
    def finished(self) -> list[RunRecord]:
        return [run for run in self.runs if run.outcome == "finished"]

    @property
    def is_stable(self) -> bool:
        """Whether at least one run has finished, and none has diverged."""
        return bool(self.finished) and not self.count_runs("diverged")

    def count_runs(self, outcome: str) -> int:
        """Return the number of runs whose `RunRecord.outcome` is `outcome`."""
        return sum(run.outcome == outcome for run in self.runs)

    def get_scores(self, metric: str) -> dict[int, Score]:
        """Return the scores of `metric` by seed, for the runs that have it."""
        return {run.seed: run.get_score(metric) for run in self.runs if metric in run.metrics}

    def get_estimate(self, metric: str) -> Estimate | None:
        """Return the mean of `metric` over seeds, or None if no run has it."""
        if metric not in self._estimates:
            self._estimates[metric] = compute_estimate(self.get_scores(metric).values())
        return self._estimates[metric]

    def find_differing_keys(self, other: "Setting", keys: Iterable[str]) -> list[str]:
        """Return the `keys` that this setting defines with a different value than `other`."""
        values = {key: format_value(self.options[key]) for key in keys if key in self.options}
        return [key for key in values if values[key] != format_value(other.options.get(key))]


@dataclass
class CollectedRuns:
    """The runs in some output directories, and their merged manifests.

    Attributes:
        runs: One run per pair of setting and seed, sorted by seed.
        duplicates: Pairs of an excluded run and the run in `runs` with its setting and seed.
        empty_directories: The directories that contain no run.
        pending_count: The number of runs that are planned but not started.
        commands_by_directory: For each output directory, the commands that added runs to it.
        baseline: The value of the `baseline` option.
        conditions: The value of the `conditions` option.
        is_search: The runs are the finalists of a search, not a grid.
        advice: The findings that `reglab advise` stored.
        problems: The messages of read errors. A report adds its own warnings.
        columns: The schema of each data table as rows, by the data's fingerprint.
    """

    runs: list[RunRecord] = field(default_factory=list)
    duplicates: list[tuple[RunRecord, RunRecord]] = field(default_factory=list)
    empty_directories: list[Path] = field(default_factory=list)
    pending_count: int = 0
    commands_by_directory: dict[Path, list[str]] = field(default_factory=dict)
    baseline: dict[str, Any] | None = None
    conditions: list[str] = field(default_factory=list)
    is_search: bool = False
    advice: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    columns: dict[str, list[dict[str, str]]] = field(default_factory=dict)
    _histories: dict[RunDirectory, list[Row]] = field(default_factory=dict)

    @property
    def commands(self) -> list[str]:
        return [command for commands in self.commands_by_directory.values() for command in commands]

    def get_history(self, run: RunRecord) -> list[Row]:
        """Return the rows of the run's `history.csv`, or an empty list if it cannot be read."""
        if run.directory not in self._histories:
            self._histories[run.directory] = []
            with self.record_read_errors():
                self._histories[run.directory] = run.directory.read_history()
        return self._histories[run.directory]

    @contextmanager
    def record_read_errors(self) -> Iterator[None]:
        """Add a read error to `problems` and suppress it, so that one file can't abort a report."""
        try:
            yield
        except (Refusal, OSError) as error:
            self.problems.append(str(error))


def collect_runs(paths: Sequence[Path], with_test_statistics: bool = True) -> CollectedRuns:
    """Read all runs under `paths`, and keep one for each pair of setting and seed.

    Among duplicates, a finished or diverged run is preferred to an incomplete one, since
    divergence is also a result. After that, the run with more metrics is preferred.

    Args:
        paths: Output directories or run directories.
        with_test_statistics: Also read the jackknife scores and the reference models.

    Raises:
        Refusal: A path does not exist, or no run can be read.
    """
    collected = CollectedRuns()
    all_runs = []
    for directory in _read_manifests(paths, collected):
        with collected.record_read_errors():
            all_runs.append(RunRecord.from_result(directory, directory.read_result()))
    if not all_runs:
        hint = f"no runs in {', '.join(map(str, paths))}; pass an output or run directory"
        raise Refusal(f"nothing to report: {next(iter(collected.problems), hint)}")

    all_runs = _disambiguate_settings(_normalize_data_roots(all_runs))
    unique_runs: dict[tuple[str, int], RunRecord] = {}
    for run in sorted(all_runs, key=lambda run: (not run.result.is_final, -len(run.metrics))):
        if (preferred := unique_runs.setdefault((run.setting, run.seed), run)) is not run:
            collected.duplicates.append((run, preferred))
    collected.runs = sorted(unique_runs.values(), key=lambda run: run.seed)
    _drop_conflicting_tests(collected)
    if with_test_statistics:
        _attach_test_statistics(collected, all_runs)
    return collected


def _read_manifests(paths: Sequence[Path], collected: CollectedRuns) -> list[RunDirectory]:
    """Merge the manifests of `paths` into `collected`, and return the distinct run directories."""
    run_directories: dict[Path, RunDirectory] = {}
    for path in {path.resolve(): path for path in paths}.values():
        if not path.exists():
            raise Refusal(f"{path} does not exist")
        runs = directories.find_runs(path)
        run_directories |= {run.path.resolve(): run for run in runs}
        if not runs and path.is_dir():
            collected.empty_directories.append(path)
        with collected.record_read_errors():
            manifest = directories.Manifest.from_directory(path)
            collected.pending_count += len(set(manifest.planned) - {run.path.name for run in runs})
            collected.commands_by_directory[path] = manifest.commands
            collected.columns |= manifest.columns
            collected.conditions += manifest.conditions
            collected.advice += manifest.advice
            collected.is_search |= manifest.searched
            collected.baseline = collected.baseline or manifest.baseline
    return list(run_directories.values())


def _attach_test_statistics(collected: CollectedRuns, all_runs: Sequence[RunRecord]) -> None:
    """Attach to each run its jackknife, and the references that any run fitted on its split."""

    def get_split_key(run: RunRecord) -> tuple[str, str]:
        data = run.result.config["data"] | {"root": None}  # the data may have been moved
        return hash_split(run.result.config | {"data": data}), run.result.data_fingerprint

    by_split: dict[tuple[str, str], list[References]] = {}
    for run in all_runs:
        with collected.record_read_errors():
            if run.directory.references.exists():
                references = References.read_json(run.directory.references)
                by_split.setdefault(get_split_key(run), []).insert(0, references)
    for index, run in enumerate(collected.runs):
        if by_split and (stored := by_split.get(get_split_key(run))):
            run = _attach_references(run, stored)
        with collected.record_read_errors():
            if run.metrics and run.directory.jackknife.exists():
                run = replace(run, jackknife=Jackknife.read_json(run.directory.jackknife))
            if run.metrics and run.result.extra_tests:
                jackknives = ExtraJackknives.read_json(run.directory.extra_jackknives).by_name
                run = replace(run, extra_jackknives=jackknives)
        collected.runs[index] = run


def _attach_references(run: RunRecord, stored: Sequence[References]) -> RunRecord:
    """Take the largest set of models, with their scores on the run's extra test sets."""
    largest = max(stored, key=lambda references: len(references.models))
    models = dict(largest.models)
    for references, (name, checksum) in product(stored, run.result.extra_tests.items()):
        if references.has_extra_test(name, checksum):
            extra_models = references.extra_tests[name].models
            for model in models.keys() & extra_models.keys():
                main, extra = models[model], extra_models[model]
                models[model] = Reference(
                    metrics=main.metrics | extra.metrics,
                    jackknife=main.jackknife,
                    extra_jackknives=main.extra_jackknives | {name: extra.jackknife},
                )
    return replace(run, references=models, missing_references=largest.left_out)


def _drop_conflicting_tests(collected: CollectedRuns) -> None:
    """Drop the scores of an extra test set whose name stands for different samples in some runs."""
    checksums: defaultdict[tuple[str, str], set[str]] = defaultdict(set)  # by data and name
    for run in collected.runs:
        for name, checksum in run.result.extra_tests.items():
            checksums[run.data_digest, name].add(checksum)
    for data_digest, name in (key for key in checksums if len(checksums[key]) > 1):
        collected.problems.append(
            f"test_{name} is omitted, as the runs were scored on different versions of it: repeat "
            "each run's command with the same data.extra_tests"
        )
        prefix = f"test_{name}/"
        for index, run in enumerate(collected.runs):
            if run.data_digest == data_digest:
                metrics = {k: x for k, x in run.metrics.items() if not k.startswith(prefix)}
                extra_tests = {k: x for k, x in run.result.extra_tests.items() if k != name}
                result = run.result.model_copy(update={"extra_tests": extra_tests})
                collected.runs[index] = replace(run, result=result, metrics=metrics)


def _normalize_data_roots(runs: Iterable[RunRecord]) -> Iterator[RunRecord]:
    """Give runs on identical data the same `data.root`, so that moved data is no new setting."""
    first_roots: dict[tuple[Any, str], Any] = {}
    for run in runs:
        checksum = run.data_digest or run.result.data_fingerprint
        if checksum and (root := run.options.get("data.root")):
            first_root = first_roots.setdefault((run.options.get("data"), checksum), root)
            if first_root != root:
                run = RunRecord.from_result(run.directory, run.result, root=first_root)
        yield run


def _disambiguate_settings(runs: Iterable[RunRecord]) -> list[RunRecord]:
    """Add the options `code` and `data.content` where equal options hide different code or data."""
    data_digests: defaultdict[str, set[str]] = defaultdict(set)  # by data options
    code_versions: defaultdict[str, list[directories.CodeDigests]] = defaultdict(list)  # by setting
    annotated_runs = []
    for run in runs:
        versions = code_versions[run.setting]
        matches = [not directories.has_code_changed(code, run.result.code) for code in versions]
        if not any(matches):
            versions.append({})
        index = [*matches, True].index(True)
        versions[index] |= run.result.code
        data_key = format_options(run.options, [k for k in run.options if k.startswith("data")])
        data_digests[data_key] |= {run.data_digest} - {""}
        annotated_runs.append((run, index + 1, data_key))

    records = []
    for run, version, data_key in annotated_runs:
        added: Options = {}
        if len(code_versions[run.setting]) > 1:
            added["code"] = f"version {version}"
        if len(data_digests[data_key]) > 1 and run.data_digest:
            added["data.content"] = run.data_digest
        setting = run.setting + format_options(added, added)
        records.append(replace(run, setting=setting, options=run.options | added))
    return records


def build_reference_settings(runs: Iterable[RunRecord]) -> dict[str, Setting]:
    """Represent each reference model as a `Setting`, with one record for each seed of `runs`."""
    models: dict[str, dict[int, RunRecord]] = {}
    for run in runs:
        result = run.result.model_copy(update={"status": "finished"})
        for name, reference in run.references.items():
            record = replace(run, result=result, options={"model": name}, **dict(reference))
            models.setdefault(name, {})[run.seed] = record
    return {name: Setting(list(by_seed.values())) for name, by_seed in models.items()}


def group_runs(
    runs: Iterable[RunRecord], get_key: Callable[[RunRecord], str]
) -> dict[str, list[RunRecord]]:
    """Group `runs` by `get_key(run)`, in the order of first occurrence."""
    groups: dict[str, list[RunRecord]] = {}
    for run in runs:
        groups.setdefault(get_key(run), []).append(run)
    return groups


def group_by_setting(runs: Iterable[RunRecord]) -> list[Setting]:
    """Group `runs` into settings, in the order of first occurrence."""
    return [Setting(group) for group in group_runs(runs, lambda run: run.setting).values()]


def find_varying_keys(runs: Sequence[RunRecord] | Sequence[Setting]) -> list[str]:
    """Return the options that differ between `runs`.

    An option that an older run lacks was disabled in it, so a missing value equals a false one.
    """
    keys = option_values.find_varying_options([run.options for run in runs])
    return [key for key in keys if any(run.options.get(key) for run in runs)]


def format_options(options: Options, keys: Iterable[str]) -> str:
    """Format the `keys` that `options` has, such as `dropout=0.2 l2=0.001`."""
    return " ".join(f"{key}={format_compact(options[key])}" for key in keys if key in options)


def is_number(value: Any) -> TypeGuard[float]:
    """Return whether `value` is an int or a float, but not a bool."""
    return isinstance(value, int | float) and not isinstance(value, bool)
