"""`JobRunner`, through which sweeps, searches and the estimators run their jobs."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Self

from reglab.execution import resources
from reglab.execution.executor import Allocation, Executor, Stack
from reglab.execution.pool import PoolExecutor
from reglab.execution.progress import ProgressDisplay, create_console
from reglab.execution.stacking.executor import StackingExecutor
from reglab.execution.stacking.planning import get_min_stack_size
from reglab.storage.directories import Result
from reglab.training.job import Job, PreflightResult

Results = dict[Path, Result]  # by run directory
ResultCallback = Callable[[Job, Result], object]


class JobRunner:
    """Checks jobs, allocates workers and threads, skips finished jobs and shows progress.

    Use it as a context manager. If all jobs are known in advance, call `select_pending_jobs` and
    `run_jobs`. A search calls `allocate_workers` once, then `run_batch` and `run_stream` inside
    `show_progress`.

    Args:
        executor: Runs the jobs. By default, a process pool that stacks jobs where that is faster.
        quiet: Print nothing.
    """

    preflight: PreflightResult  # both are set by `run_jobs` or `allocate_workers`
    allocation: Allocation
    display: ProgressDisplay  # set by `show_progress`

    def __init__(self, executor: Executor | None = None, quiet: bool = False) -> None:
        self.executor = executor or StackingExecutor()
        self.console = create_console(quiet)

    def __enter__(self) -> Self:
        self.executor.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.executor.close()

    def check_jobs(self, jobs: Sequence[Job], check_devices: bool = True) -> PreflightResult:
        """Build each job's components once, and raise `Refusal` for the first that cannot run."""
        return self.executor.check_jobs(jobs, check_devices and self.executor.is_local)

    def select_pending_jobs(self, jobs: Sequence[Job]) -> list[Job]:
        """Return the jobs that are not done, and print how many need no training."""
        pending = [job for job in jobs if not job.is_done()]
        if len(pending) < len(jobs):
            self.console.print(f"{len(jobs) - len(pending)} of {len(jobs)} already done")
        if count := sum(job.needs_only_scores() for job in pending):
            self.console.print(f"{count} of {len(jobs)} already trained: scoring the new test sets")
        return pending

    def run_jobs(
        self,
        jobs: Sequence[Job],
        threads: int | None = None,
        on_start: Callable[[Sequence[Job]], object] | None = None,
    ) -> Results:
        """Check, stack and run pending jobs, and return their results.

        Args:
            jobs: At least one job. All have the same output directory.
            threads: The thread count of the directory's earlier runs, or None to choose one.
            on_start: Called with the jobs in starting order, after the checks and the allocation.
        """
        self.preflight = self.check_jobs(jobs)
        gpu_count = self.preflight.gpu_count
        stacks = self.executor.group_jobs(jobs, gpu_count)
        totals = [  # each stack as one job with the memory of all its members
            replace(stack[0], memory_bytes=sum(job.memory_bytes for job in stack))
            for stack in stacks
        ]
        self.allocation = resources.allocate_workers(totals, gpu_count, len(stacks), threads)
        if on_start:
            on_start([job for stack in stacks for job in stack])
        with self.show_progress(len(jobs), prints_results=True):
            ended = self.executor.run_stacks(stacks, self.allocation, self.display)
            return {job.directory.path: result for job, result in ended}

    def allocate_workers(self, probes: Sequence[Job], job_count: int, threads: int | None) -> None:
        """Check `probes`, and allocate for `job_count` jobs like them.

        `threads` is the thread count of the search's earlier runs, or None to choose one.
        """
        self.preflight = self.check_jobs(probes)
        gpu_count = self.preflight.gpu_count
        self.allocation = resources.allocate_workers(probes, gpu_count, job_count, threads)

    def can_stack(self, job: Job) -> bool:
        """Return whether enough jobs like `job` would train faster as a stack."""
        return math.isfinite(get_min_stack_size(job, on_gpus=self.preflight.gpu_count > 0))

    @contextmanager
    def show_progress(self, job_count: int, prints_results: bool = False) -> Iterator[None]:
        """Show the progress of `job_count` jobs, with a line per result if `prints_results`."""
        self.display = ProgressDisplay(self.console, job_count, prints_results)
        with self.display if self.executor.is_local else nullcontext():
            yield

    def run_batch(
        self,
        jobs: Iterable[Job],
        on_result: ResultCallback,
        has_time: Callable[[], bool] = lambda: True,
    ) -> None:
        """Run independent jobs, stacked where that is faster.

        Args:
            jobs: Drawn all at once.
            on_result: Called for each job that ends or was already done.
            has_time: Called before a stack starts; if false, the stack is dropped. Each worker's
                first stack always starts.
        """
        if pending := list(self._skip_done_jobs(jobs, on_result)):
            stacks = self.executor.group_jobs(pending, self.preflight.gpu_count)
            concurrency = self.allocation.concurrency
            timely = (stack for i, stack in enumerate(stacks) if i < concurrency or has_time())
            self._run_stacks(timely, on_result)

    def run_stream(self, jobs: Iterable[Job], on_result: ResultCallback) -> None:
        """Run jobs unstacked, drawing each only when a worker is free for it.

        So a job may depend on the results that `on_result` has received by then.
        """
        self._run_stacks(([job] for job in self._skip_done_jobs(jobs, on_result)), on_result)

    def _skip_done_jobs(self, jobs: Iterable[Job], on_result: ResultCallback) -> Iterator[Job]:
        for job in jobs:
            if job.is_done():
                self.display.advance_total()
                on_result(job, job.directory.read_result())
            else:
                yield job

    def _run_stacks(self, stacks: Iterable[Stack], on_result: ResultCallback) -> None:
        for job, result in self.executor.run_stacks(stacks, self.allocation, self.display):
            on_result(job, result)


def run_managed_jobs(
    jobs: Sequence[Job], is_cancelled: Callable[[], bool] | None = None
) -> Results:
    """Run the pending jobs of a sweep that another process checks and displays, one at a time.

    A launcher's tasks call this, and so does every node of a multi-node run but the first.
    """
    results: Results = {}
    runner = JobRunner(PoolExecutor(is_cancelled), quiet=True)
    if pending := runner.select_pending_jobs(jobs):
        runner.allocation = Allocation(1, resources.choose_thread_count(pending, concurrency=1))
        with runner, runner.show_progress(len(pending)):
            runner.run_stream(pending, lambda job, end: results.update({job.directory.path: end}))
    return results
