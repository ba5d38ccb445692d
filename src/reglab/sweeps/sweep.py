"""Running a set of configs in one output directory, from planning to the report."""

import importlib
import itertools
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reglab.analysis.baseline import has_option_values
from reglab.analysis.conditions import require_known_conditions
from reglab.config.schema import COMMAND_OPTIONS, Config
from reglab.data.store import DataStore
from reglab.errors import Refusal
from reglab.execution.executor import Executor, read_stored_result
from reglab.execution.pool import InProcessExecutor
from reglab.execution.progress import is_in_notebook, print_data_summary
from reglab.execution.resources import get_node_rank
from reglab.execution.runner import JobRunner, Results, run_managed_jobs
from reglab.storage import directories
from reglab.storage.directories import Manifest, Result
from reglab.storage.options import flatten_config, format_value
from reglab.sweeps.continuation import extend_shorter_runs
from reglab.sweeps.fingerprint import CodeReader
from reglab.sweeps.hparam_columns import declare_columns
from reglab.sweeps.planning import Planner, assign_references, get_source_key
from reglab.sweeps.unused_parameters import require_used_parameters
from reglab.training.job import Job

if TYPE_CHECKING:
    from reglab.report.report_data import ReportData

SUPERSEDED_DIRECTORY = "superseded"


@dataclass
class Sweep:
    """A set of runs in one output directory. A single run is a sweep of one.

    Attributes:
        configs: One config per run. Duplicates run once.
        out: The output directory.
        command: The command line to record in the manifest.
        data_store: Holds any data that the command has already loaded.
        launcher: The executor of a Hydra launcher, or None to run on this machine.
        quiet: Print nothing.
        is_search: The configs are the finalists of a search, rather than a grid.
        writes_report: Write and print the report after the runs.
        callbacks: Callback objects from the Python API, by their keys in `config.callback`.
        report_data: Set by `run_jobs` if `writes_report`.
    """

    configs: Sequence[Config]
    out: Path
    command: str
    data_store: DataStore = field(default_factory=DataStore)
    launcher: Executor | None = None
    quiet: bool = False
    is_search: bool = False
    writes_report: bool = True
    callbacks: Mapping[str, Any] = field(default_factory=dict)
    report_data: "ReportData" = field(init=False)

    def run_jobs(self) -> Results:
        """Run the pending jobs, report on the whole directory, and return every job's result."""
        if get_node_rank(self.configs[0]):  # only the first node writes
            return run_managed_jobs(self._plan_jobs())

        with lock_output_directory(self.out):
            jobs = self._plan_jobs()
            stale_count = self._archive_stale_runs(jobs)
            manifest, runner = self._build_manifest(jobs), self._create_runner(jobs)
            if stale_count:
                message = f"Runs whose code has changed, moved to {SUPERSEDED_DIRECTORY}/"
                runner.console.print(f"{message}: {stale_count}")
            for job in jobs:  # of an earlier command
                job.remove_last_checkpoint()
            ended: Results = {}
            if pending := runner.select_pending_jobs(jobs):
                pending = assign_references(pending, self.out)
                with runner:
                    importlib.import_module("reglab.report.build")  # while the workers import torch
                    importlib.import_module("reglab.storage.hparams")
                    on_start = partial(self._prepare_output, runner, manifest)
                    ended = runner.run_jobs(pending, manifest.threads, on_start)
            manifest.to_directory(self.out)
            if self.writes_report:
                self._write_report()
        by_path = {job.directory.path: job for job in jobs}
        return {path: ended.get(path) or read_stored_result(job) for path, job in by_path.items()}

    def _plan_jobs(self) -> list[Job]:
        if not self.is_search:  # a search may find that a regulariser is best left off
            require_used_parameters(self.configs)
        planner = Planner(self.out, data_store=self.data_store)
        return [replace(job, callbacks=self.callbacks) for job in planner.plan_jobs(self.configs)]

    def _create_runner(self, jobs: Sequence[Job]) -> JobRunner:
        if not self.launcher and len(jobs) == 1 and jobs[0].config.world_size == 1:
            return JobRunner(InProcessExecutor(), self.quiet)
        return JobRunner(self.launcher, self.quiet)

    def _build_manifest(self, jobs: Sequence[Job]) -> Manifest:
        """Return the directory's manifest with this command added. Nothing is written."""
        manifest = Manifest.from_directory(self.out)
        manifest.commands = list(dict.fromkeys([*manifest.commands, self.command]))
        manifest.planned = sorted({*manifest.planned, *(job.name for job in jobs)})
        manifest.searched |= self.is_search
        manifest.advice = []  # it described the earlier set of runs
        for job in jobs:
            source_key, fingerprint = get_source_key(job.config), job.data_fingerprint
            if job.data_columns:
                manifest.columns[fingerprint] = job.data_columns
            if manifest.fingerprints.setdefault(source_key, fingerprint) != fingerprint:
                raise Refusal(f"the data has changed since {self.out} was begun: choose a new out")
        if baseline := self.configs[0].baseline:
            settings = (flatten_config(job.config.to_dict()) for job in jobs)
            if not any(has_option_values(options, baseline) for options in settings):
                value = format_value(baseline)
                raise Refusal(f"baseline={value} is none of this command's settings")
            manifest.baseline = baseline
        if conditions := self.configs[0].conditions:
            require_known_conditions(conditions, [flatten_config(j.config.to_dict()) for j in jobs])
            manifest.conditions = conditions
        return manifest

    def _archive_stale_runs(self, jobs: Sequence[Job]) -> int:
        """Move the runs whose code has changed to `superseded/`, and return their number.

        This covers the whole directory, or the report would pool the results of old and new code.
        """
        manifest, reader = Manifest.from_directory(self.out), CodeReader()
        stale: dict[Path, Result] = {}
        data_in_use = set()
        for run in directories.find_runs(self.out):
            with suppress(Refusal):  # an unreadable result is reported when it is needed
                result = run.read_result()
                current = reader.get_fingerprint(result.config)
                recorded = current | manifest.code.get(run.path.name, {}) | result.code
                if directories.has_code_changed(recorded, current):
                    stale[run.path] = result
                    continue
                data_in_use.add(result.data_fingerprint)
                if added := {part: recorded[part] for part in recorded if part not in result.code}:
                    manifest.code[run.path.name] = added
        archive = self.out / SUPERSEDED_DIRECTORY
        if stale:
            with self._create_runner(jobs) as runner:  # a faulty edit must not archive any run
                runner.check_jobs(jobs, check_devices=False)
            archive.mkdir(exist_ok=True)
        for path in stale:
            targets = (archive / f"{path.name}.{number}" for number in itertools.count(1))
            path.rename(next(target for target in targets if not target.exists()))
        if stale or manifest.code:
            unused_data = {result.data_fingerprint for result in stale.values()} - data_in_use
            manifest.remove_entries({path.name for path in stale}, unused_data)
            manifest.to_directory(self.out)
        return len(stale)

    def _prepare_output(self, runner: JobRunner, manifest: Manifest, jobs: Sequence[Job]) -> None:
        """Write the manifest and print the data summary, once the jobs have passed their checks."""
        # A single run takes every core. Recording that would make later sweeps serial.
        if not (self.launcher or isinstance(runner.executor, InProcessExecutor)):
            manifest.threads = runner.allocation.threads
        manifest.to_directory(self.out)
        declare_columns(self.out, jobs, runner.preflight.metric_names)
        print_data_summary(runner.console, jobs)
        if extended_count := extend_shorter_runs(jobs, self.out):
            runner.console.print(f"{extended_count} of {len(jobs)} resume from a shorter run")

    def _write_report(self) -> None:
        from reglab.report.build import write_report
        from reglab.report.terminal import print_report

        self.report_data = write_report([self.out], self.out)
        if not (self.quiet or is_in_notebook()):  # a notebook displays the returned object
            print_report(self.report_data)


def choose_output_directory(configs: Sequence[Config], label: str) -> Path:
    """Return the option `out`, or else a unique new path that includes `label`."""
    config = configs[0]
    for option in COMMAND_OPTIONS:
        if any(getattr(other, option) != getattr(config, option) for other in configs):
            raise Refusal(f"{option} belongs to the whole command, and cannot be swept")
    if config.out is not None:
        return Path(str(config.out))
    if config.num_nodes > 1:
        raise Refusal(f"num_nodes={config.num_nodes} needs out=DIRECTORY, shared by all nodes")
    name = f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{label}_{secrets.token_hex(3)}"
    return Path("outputs", name).resolve()


@contextmanager
def lock_output_directory(out: Path) -> Iterator[None]:
    """Lock `out` against other processes. If it is new and stays empty, remove it on exit."""
    is_new = not out.exists()
    directories.require_no_foreign_files(out)
    try:
        with directories.lock_directory(out):
            yield
    finally:
        if is_new and out.exists() and [path.name for path in out.glob("*")] in ([], [".lock"]):
            (out / ".lock").unlink(missing_ok=True)  # on Windows, releasing the lock removed it
            out.rmdir()
