"""Running the trials of all searches of a command on one pool of workers."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from reglab.execution.progress import print_data_summary
from reglab.execution.runner import JobRunner
from reglab.files import format_number
from reglab.search.tuning.ranges import to_overrides
from reglab.search.tuning.search import Search
from reglab.search.tuning.trials import Trial
from reglab.storage.directories import Result
from reglab.sweeps.hparam_columns import declare_columns
from reglab.training.job import Job

STATUS_STYLES = {"pruned": "dim", "diverged": "dim", "invalid": "dim", "failed": "red"}


class TrialScheduler:
    """Gives each free worker a trial of one of `searches`, and prints the trials as they end."""

    def __init__(self, searches: Sequence[Search]) -> None:
        self.searches = searches
        self._runner = JobRunner()
        self._running: dict[Path, tuple[Search, Trial]] = {}  # by run directory
        self._has_columns = False

    def run_trials(self) -> None:
        """Resume the interrupted trials, retry the failed ones, and add trials up to the budget."""
        for search in self.searches:
            search.requeue_trials()
        pending_count = sum(search.pending_count for search in self.searches)
        if done_count := sum(len(search.trials) - len(search.queue) for search in self.searches):
            print(f"{done_count} of {done_count + pending_count} trials already done", flush=True)
        if not pending_count:
            return

        with self._runner as runner:
            self._allocate_workers(pending_count)
            print_data_summary(runner.console, [search.probes[0] for search in self.searches])
            with runner.show_progress(pending_count):
                stackable = [s for s in self.searches if all(map(runner.can_stack, s.probes))]
                trials = [(s, trial) for s in stackable for trial in s.dequeue_independent_trials()]
                runner.run_batch(self._start_trials(trials), self._record_result)
                # A sampler may have to wait for the running trials before it proposes more.
                while first := next(self._dequeue_trials(), None):
                    jobs = self._start_trials(itertools.chain([first], self._dequeue_trials()))
                    runner.run_stream(jobs, self._record_result)

    def _allocate_workers(self, pending_count: int) -> None:
        """Check the probes of all searches, and store each search's threads and direction."""
        runner, files = self._runner, [search.storage.file for search in self.searches]
        threads = next((file.threads for file in files if file.threads), None)
        probes = [job for search in self.searches for job in search.probes]
        runner.allocate_workers(probes, pending_count, threads)
        directions = {probes[0].config.monitor: runner.preflight.maximize}
        for search, file in zip(self.searches, files, strict=True):
            if search.metric not in directions:
                directions[search.metric] = runner.check_jobs(search.probes[:1]).maximize
            file.threads, file.maximize = runner.allocation.threads, directions[search.metric]
            search.storage.save_settings()

    def _dequeue_trials(self) -> Iterator[tuple[Search, Trial]]:
        """Yield trials on demand, each from the first search with the fewest running trials.

        So a sampler knows as many results as possible, and a worker rarely changes its data set.
        """
        while True:
            searches = sorted(self.searches, key=lambda search: search.running_count)
            proposals = ((s, trial) for s in searches if (trial := s.dequeue_trial()))
            if not (proposal := next(proposals, None)):
                return
            yield proposal

    def _start_trials(self, trials: Iterable[tuple[Search, Trial]]) -> Iterator[Job]:
        for search, trial in trials:
            if job := search.start_trial(trial):
                self._running[job.directory.path] = search, trial
                self._declare_columns(search.out, job)
                yield job
            else:
                self._runner.display.advance_total()
                self._print_trial(search, trial)

    def _declare_columns(self, out: Path, job: Job) -> None:
        """Declare TensorBoard's HParams columns once, in the first `job` that is about to run."""
        if not (self._has_columns or job.is_done()):
            probes = [probe for search in self.searches for probe in search.probes]
            declare_columns(out, [job, *probes], self._runner.preflight.metric_names)
            self._has_columns = True

    def _record_result(self, job: Job, result: Result) -> None:
        search, trial = self._running.pop(job.directory.path)
        search.record_result(trial, job, result)
        self._print_trial(search, trial)

    def _print_trial(self, search: Search, trial: Trial) -> None:
        """The runner cannot print it, because a result does not show pruning."""
        outcome: str = trial.status
        if trial.score is not None:
            outcome = f"{search.metric} {format_number(trial.score)}"
        note, style = trial.message, STATUS_STYLES.get(trial.status)
        if trial is search.best_trial:
            note, style = "best so far", "bold"
        width = max(len(other.request.label) for other in self.searches)
        prefix = f"{search.request.label:{width}}  " if width else ""
        values = " ".join(to_overrides(search.request.filter_values(trial.values)))
        line = f"{prefix}trial {trial.number:<3}  {outcome:14}  {values}"
        self._runner.console.print(f"{line}  ({note})" if note else line, style=style)
