"""A worker process, and the functions that run in it. Those import torch on first use."""

import gc
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from joblib.externals.loky import ProcessPoolExecutor

from reglab import live_code
from reglab.config.targets import iterate_targets
from reglab.data.cache import get_cache_directory
from reglab.errors import Refusal
from reglab.execution.forkserver import CONTEXT, WorkerProcess
from reglab.processes import exit_with_parent, get_parent_sentinel
from reglab.storage.directories import Result, Row
from reglab.training.job import Job, Placement, PreflightResult

PROGRESS_INTERVAL = 0.1  # seconds between the history rows that a worker sends
KILLED_MESSAGE = "the process was killed, possibly for lack of memory"

# loky replaces a process whose memory has grown, as on initialising a GPU. No job is lost.
warnings.filterwarnings("ignore", "A worker stopped while some jobs were given to the executor")


class Worker:
    """A process that runs jobs one after another.

    Each has its own `ProcessPoolExecutor`, so that its death affects no other worker.
    """

    def __init__(self) -> None:
        self._start_executor()

    def _start_executor(self) -> None:
        self._receiver, sender = CONTEXT.Pipe(duplex=False)
        self._executor = ProcessPoolExecutor(
            max_workers=1,
            context=CONTEXT,
            initializer=_initialize_worker,
            initargs=(sender, get_parent_sentinel(), get_cache_directory()),
        )

    def check_jobs(self, jobs: Sequence[Job], is_local: bool) -> PreflightResult:
        """Run the preflight checks in the worker, and wait for their result."""
        try:
            return self._submit_call(check_jobs, jobs, is_local).result()
        except BrokenExecutor:
            raise Refusal(f"the jobs could not be checked: {KILLED_MESSAGE}") from None

    def submit_jobs(self, jobs: Sequence[Job], placement: Placement) -> Future[dict[str, Result]]:
        """Start one job or one stack. The future gives the results by job name."""
        try:
            return self._submit_call(_run_jobs, jobs, placement)
        except BrokenExecutor:  # the process was killed between two jobs
            self._start_executor()
            return self.submit_jobs(jobs, placement)

    def _submit_call[A, R](
        self, function: Callable[[Sequence[Job], A], R], jobs: Sequence[Job], argument: A
    ) -> Future[R]:
        """Submit `function(jobs, argument)`, with the jobs' targets from a skipped `__main__`."""
        configs = [] if WorkerProcess.imports_main else [job.config.to_dict() for job in jobs]
        targets = {target for config in configs for target in iterate_targets(config)}
        call = partial(function, jobs, argument)
        definitions = live_code.get_definitions(targets)
        future: Future[R] = self._executor.submit(_call_with_definitions, definitions, call)
        return future

    def poll_messages(self) -> Iterator[tuple[str, Row | Result]]:
        """Yield (job name, message) pairs: history rows, and the results of stacked jobs."""
        while self._receiver.poll():
            yield self._receiver.recv()

    def kill_process(self) -> None:
        """Kill the process. This is safe, as run files are atomic and at most seconds old."""
        self._executor.shutdown(kill_workers=True)


def _call_with_definitions(definitions: dict[str, Any], call: Callable[[], Any]) -> Any:
    vars(sys.modules[live_code.MAIN_MODULE]).update(definitions)
    return call()


def check_jobs(jobs: Sequence[Job], is_local: bool) -> PreflightResult:
    """Run the preflight checks in this process, with those of the devices if `is_local`."""
    from reglab.training import preflight

    return preflight.run_preflight(jobs, is_local)


def execute_job(job: Job, placement: Placement, on_row: Callable[[Row], Any]) -> Result:
    """Run one job in this process, and call `on_row` with each row of its history."""
    from reglab import run

    return run.run_job(job, placement, on_row)


_sender: Connection


def _initialize_worker(sender: Connection, sentinel: Connection, cache_directory: Path) -> None:
    global _sender
    _sender = sender
    os.environ["REGLAB_CACHE"] = str(cache_directory)  # the fork server's may be outdated
    exit_with_parent(sentinel)


def _run_jobs(jobs: Sequence[Job], placement: Placement) -> dict[str, Result]:
    from reglab.execution.stacking.runner import run_stack

    reported_at = 0.0

    def send_message(job: Job, message: Row | Result) -> None:
        nonlocal reported_at
        if isinstance(message, Result) or time.monotonic() - reported_at > PROGRESS_INTERVAL:
            reported_at = time.monotonic()
            _sender.send((job.name, message))

    gc.collect()  # the previous job's trainer is in a reference cycle that holds its data
    if jobs[0].stack:
        results = run_stack(jobs, placement, send_message)
        return {job.name: result for job, result in zip(jobs, results, strict=True)}
    return {job.name: execute_job(job, placement, partial(send_message, job)) for job in jobs}
