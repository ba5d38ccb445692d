"""The description of a run to execute. It imports no torch, so that planning starts at once."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from reglab.config.schema import Config
from reglab.data.checksums import ORDER_HINT
from reglab.data.splits import Splits
from reglab.data.store import DataStore
from reglab.errors import Refusal, format_error
from reglab.storage import directories
from reglab.storage.directories import CodeDigests, DataChecksums, Result, Row, RunDirectory, Status

if TYPE_CHECKING:
    from reglab.data.extra_tests import ExtraTest


@dataclass(frozen=True)
class Job:
    """A planned run.

    Attributes:
        config: The resolved options.
        directory: Where the run writes its files.
        data_fingerprint: The fingerprint of the data at the time of planning.
        data_store: Loads, splits and caches the data.
        data_summary: A description of the splits, for `result.json`.
        data_content: Checksums of the data, for `result.json`.
        code: Digests of the source code that the config refers to.
        memory_bytes: An estimate of the memory that the run needs.
        weight_count: The number of weights, if the network is the built-in MLP.
        rows_per_step: The rows that pass through the network in one step.
        steps_per_epoch: The optimiser steps in one epoch.
        is_streamed: Whether the training inputs are read on demand.
        stack: The name of the stack that the run is assigned to. Empty if it trains alone.
        score_test: Whether to score the test set. False for the trials of a search.
        extra_tests: The checksum of each set of `shift` and `data.extra_tests`, by name.
        data_columns: The inferred schema of a table, one dict per column.
        data_exclusions: Notes on the parts of the data that were excluded.
        fits_references: Whether this run also fits the reference models.
        should_stop: Called with the scores of each validation. True stops the run.
        callbacks: Callback objects that were given in Python, by name.
    """

    config: Config
    directory: RunDirectory
    data_fingerprint: str
    data_store: DataStore
    data_summary: str = ""
    data_content: DataChecksums | None = None
    code: CodeDigests = field(default_factory=dict)
    memory_bytes: int = 0
    weight_count: int = 1
    rows_per_step: int = 1
    steps_per_epoch: int = 1
    is_streamed: bool = False
    stack: str = ""
    score_test: bool = True
    extra_tests: Mapping[str, str] = field(default_factory=dict)
    data_columns: list[dict[str, str]] = field(default_factory=list)
    data_exclusions: tuple[str, ...] = ()
    fits_references: bool = False
    should_stop: Callable[[Row], bool] | None = None
    callbacks: Mapping[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.directory.path.name

    def is_trained(self) -> bool:
        """Whether the run directory has a final result of the current code."""
        if not self.directory.result.exists():
            return False
        result = self.directory.read_result()
        return result.is_final and not directories.has_code_changed(result.code, self.code)

    def is_done(self) -> bool:
        """Whether the run is trained, and lacks no score on an extra test set."""
        return self.is_trained() and not self.needs_only_scores()

    def needs_only_scores(self) -> bool:
        """Whether the run has finished, but under a command with other extra test sets."""
        if not (self.extra_tests and self.is_trained()):
            return False
        result = self.directory.read_result()
        return result.status == "finished" and bool(self.find_unscored_tests(result))

    def find_unscored_tests(self, result: Result) -> list[str]:
        """Return the extra test sets that `result` lacks, or that have changed since."""
        checksums = self.extra_tests if self.score_test else {}
        return [name for name in checksums if result.extra_tests.get(name) != checksums[name]]

    def iterate_extra_tests(self, splits: Splits, names: Iterable[str]) -> Iterator["ExtraTest"]:
        """Yield the extra test sets `names`, for the run's `splits`."""
        for name in names:
            builder = self.data_store.get_extra_test_builder(self.config)
            yield builder.build_test(self.config, splits, name)

    def remove_last_checkpoint(self) -> None:
        """Under `keep_last=false`, delete `last.ckpt` if the run is trained."""
        if not self.config.keep_last and self.is_trained():
            self.directory.last.unlink(missing_ok=True)

    def check_data(self) -> None:
        """Refuse data that has changed since planning."""
        if self.data_store.get_source(self.config).fingerprint != self.data_fingerprint:
            name = self.config.data.name
            raise Refusal(f"data={name} has changed since this run was planned{ORDER_HINT}")

    def build_result(self, status: Status, message: str = "") -> Result:
        """Return a `Result` with this job's config and fingerprints, and no scores yet."""
        return Result(
            status=status,
            message=message,
            config=self.config.to_dict(),
            data_fingerprint=self.data_fingerprint,
            data_summary=self.data_summary,
            data_content=self.data_content,
            code=self.code,
        )

    @contextmanager
    def record_result(self, result: Result, placement: "Placement") -> Iterator[None]:
        """Lock the run directory during the block, and write `result` before and after it.

        An `Exception` is recorded as the status `failed`, and suppressed. An interruption is
        recorded and re-raised.
        """
        if placement.rank:  # only rank 0 writes
            yield
            return
        start_time = time.monotonic()
        with directories.lock_directory(self.directory.path):
            self.directory.remove_stale_files()
            try:
                result.write_json(self.directory.result)
                yield
            except Exception as error:
                result.status, result.message = "failed", format_error(error)
                self.directory.write_traceback(error)
            except BaseException:
                result.status = "interrupted"
                raise
            finally:
                result.seconds = round(time.monotonic() - start_time, 3)
                result.write_json(self.directory.result)
                self.remove_last_checkpoint()


@dataclass(frozen=True)
class PreflightResult:
    """The facts about some jobs that only a process with torch can determine.

    Attributes:
        gpu_count: The number of GPUs that the jobs can use.
        maximize: Whether a higher value of the first job's monitored score is better.
        metric_names: The metrics of all the jobs, starting with that monitored one.
    """

    gpu_count: int
    maximize: bool
    metric_names: list[str]


@dataclass(frozen=True)
class Placement:
    """The resources of the process that executes a job.

    Attributes:
        threads: The number of CPU threads.
        slot: The index among the jobs that run concurrently. It selects the GPU.
        rank: The DDP rank among the processes of one run, over all nodes.
        environment: The environment variables by which those processes connect.
    """

    threads: int
    slot: int = 0
    rank: int = 0
    environment: dict[str, str] = field(default_factory=dict)
