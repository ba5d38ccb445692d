"""The local executors: in this process, or in a pool of worker processes."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial

from reglab.errors import Refusal, format_error
from reglab.execution import forkserver, worker
from reglab.execution.executor import Allocation, Executor, Stack
from reglab.execution.progress import ProgressDisplay
from reglab.execution.resources import build_placements
from reglab.storage.directories import Result, Status, lock_directory
from reglab.training.job import Job, Placement, PreflightResult

POLL_INTERVAL = 0.1  # seconds


class InProcessExecutor(Executor):
    """Runs jobs one at a time in the calling process, where a debugger can reach them."""

    def check_jobs(self, jobs: Sequence[Job], is_local: bool) -> PreflightResult:
        """Run the preflight checks in this process."""
        return worker.check_jobs(jobs, is_local)

    def run_stacks(
        self, stacks: Iterable[Stack], allocation: Allocation, display: ProgressDisplay
    ) -> Iterator[tuple[Job, Result]]:
        """Run each job by itself, and yield it with its result."""
        for job in itertools.chain.from_iterable(stacks):
            display.start_jobs([job])
            placement = Placement(_get_thread_count(job, allocation.threads))
            result = worker.execute_job(job, placement, partial(display.update_job, job))
            display.finish_job(job, result)
            yield job, result


@dataclass
class _WorkerGroup:
    """The workers that run one stack, one per device. The first is the node's lowest rank."""

    slot: int
    workers: list[worker.Worker] = field(default_factory=list)
    running_jobs: dict[str, Job] = field(default_factory=dict)
    futures: list[Future[dict[str, Result]]] = field(default_factory=list)

    def submit_stack(self, stack: Stack, placements: Sequence[Placement]) -> None:
        """Start `stack` on one worker per placement."""
        self.workers += [worker.Worker() for _ in range(len(placements) - len(self.workers))]
        self.running_jobs = {job.name: job for job in stack}
        pairs = zip(self.workers, placements, strict=False)
        self.futures = [process.submit_jobs(stack, placement) for process, placement in pairs]

    def poll_results(self, display: ProgressDisplay) -> Iterator[tuple[Job, Result]]:
        """Pass new history rows to `display`, and yield the jobs that have ended."""
        for name, message in [*self.workers[0].poll_messages(), *self._collect_results().items()]:
            if name not in self.running_jobs:
                continue
            if isinstance(message, Result):
                job = self.running_jobs.pop(name)
                display.finish_job(job, message)
                yield job, message
            else:
                display.update_job(self.running_jobs[name], message)

    def _collect_results(self) -> dict[str, Result]:
        """Return the results by job name, or nothing until all workers end or one fails."""
        done = [future for future in self.futures if future.done()]
        error = next(filter(None, (future.exception() for future in done)), None)
        leader = self.futures[0]
        results = leader.result() if leader in done and not leader.exception() else {}
        if any(result.status == "failed" for result in results.values()):
            self._kill_workers()  # the other ranks wait for it, and a GPU may be in a bad state
        elif error:
            self._kill_workers()
            jobs = self.running_jobs
            results = {name: _record_status(job, "failed", error) for name, job in jobs.items()}
        elif len(done) < len(self.futures):
            return {}
        self.futures = []
        return results

    def _kill_workers(self) -> None:
        while self.workers:
            self.workers.pop().kill_process()


class PoolExecutor(Executor):
    """Runs stacks in parallel processes, so a job that fails or is killed affects no other.

    Args:
        is_cancelled: Polled while jobs run. Once it is true, `run_stacks` returns.
    """

    def __init__(self, is_cancelled: Callable[[], bool] | None = None) -> None:
        self._is_cancelled = is_cancelled or (lambda: False)
        self._groups = [_WorkerGroup(slot=0)]

    def start(self) -> None:
        """Start the fork server, which imports torch in the background."""
        forkserver.start_forkserver()

    def close(self) -> None:
        """Kill the workers, then mark the jobs that were running as interrupted."""
        with ExitStack() as cleanup:  # runs in reverse, and to the end even after a second Ctrl-C
            for group in self._groups:
                for job in group.running_jobs.values():
                    cleanup.callback(_record_status, job, "interrupted")
            for group in self._groups:
                for process in group.workers:
                    cleanup.callback(process.kill_process)

    def check_jobs(self, jobs: Sequence[Job], is_local: bool) -> PreflightResult:
        """Run the preflight checks in the first worker, which keeps the data that it loads."""
        group = self._groups[0]
        group.workers = group.workers or [worker.Worker()]
        return group.workers[0].check_jobs(jobs, is_local)

    def run_stacks(
        self, stacks: Iterable[Stack], allocation: Allocation, display: ProgressDisplay
    ) -> Iterator[tuple[Job, Result]]:
        """Yield each job when it ends. A stack is drawn from `stacks` only when it can start."""
        concurrency = allocation.concurrency
        self._groups += [_WorkerGroup(slot) for slot in range(len(self._groups), concurrency)]
        waiting = enumerate(stacks)
        while not self._is_cancelled():
            idle = (group for group in self._groups[:concurrency] if not group.futures)
            for group, (index, stack) in zip(idle, waiting, strict=False):
                threads = _get_thread_count(stack[0], allocation.threads)
                placements = build_placements(stack[0].config, threads, group.slot, index)
                group.submit_stack(stack, placements)
                display.start_jobs(stack)
            busy = [group for group in self._groups if group.futures]
            if not busy:
                return
            running = [[future for future in group.futures if not future.done()] for group in busy]
            if all(running):
                wait(itertools.chain(*running), POLL_INTERVAL, FIRST_COMPLETED)
            for group in busy:
                yield from group.poll_results(display)


def _get_thread_count(job: Job, default: int) -> int:
    """Return the thread count that the job began with, if any: it affects rounding."""
    return (job.directory.result.exists() and job.directory.read_result().threads) or default


def _record_status(job: Job, status: Status, error: BaseException | None = None) -> Result:
    """Write the result of a job whose worker could not, unless it has a final one."""
    message = format_error(error) if error else ""
    if isinstance(error, BrokenExecutor):  # its traceback says nothing about the job
        message, error = worker.KILLED_MESSAGE, None
    result = job.build_result(status, message)
    with suppress(OSError, Refusal), lock_directory(job.directory.path, timeout=2):
        if job.directory.result.exists():
            result = job.directory.read_result()
        if not result.is_final:
            result.status, result.message = status, message
            result.write_json(job.directory.result)
            if error:
                job.directory.write_traceback(error)
    return result
