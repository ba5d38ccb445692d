"""The interface between `JobRunner` and the ways of running jobs."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

from reglab.execution.progress import ProgressDisplay
from reglab.storage.directories import Result
from reglab.training.job import Job, PreflightResult

Stack = Sequence[Job]  # jobs that train as one batched network, or a single ordinary job


class Allocation(NamedTuple):
    """The number of stacks that run at a time, and the number of threads for each."""

    concurrency: int
    threads: int


class Executor(Protocol):
    """Checks and runs jobs. Subclass it to inherit the default methods.

    Attributes:
        is_local: The jobs run on this machine, so it can check their devices and show their epochs.
    """

    is_local: bool = True

    def start(self) -> None:
        """Begin any slow set-up in the background."""
        return

    def close(self) -> None:
        """Stop the jobs that are still running, and release the executor's processes."""
        return

    def check_jobs(self, jobs: Sequence[Job], is_local: bool) -> PreflightResult:
        """Run the preflight checks, with those of the devices if `is_local`."""

    def group_jobs(self, jobs: Sequence[Job], gpu_count: int) -> list[Stack]:
        """Partition `jobs` into stacks, in starting order. By default, each job runs alone."""
        return [[job] for job in jobs]

    def run_stacks(
        self, stacks: Iterable[Stack], allocation: Allocation, display: ProgressDisplay
    ) -> Iterator[tuple[Job, Result]]:
        """Run the stacks, and yield each job with its result when it ends."""


def read_stored_result(job: Job) -> Result:
    """Return the result in the job's directory, or a failed one if there is none."""
    if job.directory.result.exists():
        return job.directory.read_result()
    return job.build_result("failed", "the job never started")
