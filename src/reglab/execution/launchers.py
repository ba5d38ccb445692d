"""The executor that hands jobs to a Hydra launcher, such as submitit or Ray.

A launcher sends the same function to every task, and reports nothing until all tasks have ended.
So the jobs, their completion and their cancellation are communicated through files on the shared
disk.
"""

import pickle
import secrets
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig, read_write

from reglab.config.overrides import quote_string
from reglab.errors import Refusal, format_error
from reglab.execution.executor import Allocation, Executor, Stack, read_stored_result
from reglab.execution.pool import PoolExecutor
from reglab.execution.progress import ProgressDisplay
from reglab.execution.runner import run_managed_jobs
from reglab.storage.directories import Result
from reglab.training.job import Job, PreflightResult

POLL_INTERVAL = 0.5  # seconds


@dataclass(frozen=True)
class Mailbox:
    """The directory through which one command and its tasks communicate."""

    directory: Path

    def write_jobs(self, jobs: Sequence[Job]) -> None:
        """Pickle each job under the index of its task."""
        (self.directory / "jobs").mkdir(parents=True)
        for index, job in enumerate(jobs):
            (self.directory / f"jobs/{index}.pickle").write_bytes(pickle.dumps(job))

    def read_job(self, index: int) -> Job:
        """Return the job of task `index`."""
        job: Job = pickle.loads((self.directory / f"jobs/{index}.pickle").read_bytes())
        return job

    def mark_ended(self, index: int) -> None:
        """Record that task `index` has ended."""
        (self.directory / f"jobs/{index}.ended").touch()

    def get_ended_indices(self) -> set[int]:
        """Return the indices of the tasks that have ended."""
        return {int(file.stem) for file in self.directory.glob("jobs/*.ended")}

    def cancel_jobs(self) -> None:
        """Tell the running tasks to stop, and remove the waiting ones from SLURM's queue."""
        (self.directory / "cancelled").touch()
        # submitit creates a directory per task, such as 4711_3 for a task of the job array 4711.
        arrays = {path.name.partition("_")[0] for path in self.directory.glob(".submitit/[0-9]*/")}
        is_slurm = any(self.directory.glob(".submitit/*/*_submission.sh"))
        if arrays and is_slurm and shutil.which("scancel"):
            subprocess.run(["scancel", *sorted(arrays)], check=False)

    def is_cancelled(self) -> bool:
        """Return whether `cancel_jobs` has been called."""
        return (self.directory / "cancelled").exists()


@dataclass
class LauncherExecutor(Executor):
    """Runs each job as one task of the launcher that `hydra/launcher` names.

    Attributes:
        context: The context that Hydra gave to the sweeper.
        config: The master config of the multirun.
        overrides: Any job's overrides. The launcher needs a config to compose, but the tasks ignore
            it and read their jobs from the mailbox.
    """

    context: HydraContext
    config: DictConfig
    overrides: list[str]
    is_local = False

    def check_jobs(self, jobs: Sequence[Job], is_local: bool) -> PreflightResult:
        """Run the preflight checks in a temporary worker on this machine."""
        with closing(PoolExecutor()) as pool:
            pool.start()
            return pool.check_jobs(jobs, is_local)

    def run_stacks(
        self, stacks: Iterable[Stack], allocation: Allocation, display: ProgressDisplay
    ) -> Iterator[tuple[Job, Result]]:
        """Launch all jobs and wait for them. The launcher allocates their resources itself."""
        jobs = [job for stack in stacks for job in stack]
        mailbox = Mailbox(jobs[0].directory.path.parent / ".launcher" / secrets.token_hex(4))
        mailbox.write_jobs(jobs)
        with read_write(self.config.hydra):
            self.config.hydra.sweep.dir = str(mailbox.directory)
        task = partial(_run_task, mailbox, sys.path)
        launcher = Plugins.instance().instantiate_launcher(self.context, task, self.config)
        sweep_directory = quote_string(self.config.hydra.sweep.dir)
        overrides = [*self.overrides, f"hydra.sweep.dir={sweep_directory}"]
        try:
            with _monitor_jobs(mailbox, jobs, display):
                for outcome in launcher.launch([overrides] * len(jobs), initial_job_idx=0):
                    _ = outcome.return_value  # re-raises the task's exception
        except Exception as error:
            message = f"the launcher stopped; the same out resumes the sweep: {format_error(error)}"
            raise Refusal(message) from error
        except BaseException:
            mailbox.cancel_jobs()
            print("The jobs are cancelled.", file=sys.stderr)
            raise
        shutil.rmtree(mailbox.directory / "jobs", ignore_errors=True)
        return ((job, read_stored_result(job)) for job in jobs)


@contextmanager
def _monitor_jobs(
    mailbox: Mailbox, jobs: Sequence[Job], display: ProgressDisplay
) -> Iterator[None]:
    """Print each job's result when its task ends, from a background thread."""
    stopped, printed = threading.Event(), set[int]()

    def poll_results() -> None:
        is_last_poll = False
        while not is_last_poll:
            is_last_poll = stopped.wait(POLL_INTERVAL)
            for index in sorted(mailbox.get_ended_indices() - printed):
                with suppress(OSError, Refusal):  # on a network disk, the file may appear later
                    display.print_result(jobs[index], jobs[index].directory.read_result())
                    printed.add(index)

    thread = threading.Thread(target=poll_results, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


def _run_task(mailbox: Mailbox, python_path: list[str], _: DictConfig) -> None:
    """Run this task's job. A task that was requeued at its very end finds the job done."""
    sys.path += [directory for directory in python_path if directory not in sys.path]
    index = HydraConfig.get().job.num
    if not mailbox.is_cancelled():
        run_managed_jobs([mailbox.read_job(index)], mailbox.is_cancelled)
    mailbox.mark_ended(index)
