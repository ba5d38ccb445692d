"""Evaluating candidates on validation within a time budget, in a way that can be resumed.

Every decision follows from the runs' scores and from the clock. So the stored runs and a log of the
clock readings suffice to replay the same decisions after a kill.
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from typing import Any

from reglab.analysis.statistics import rank_on_validation
from reglab.errors import Refusal
from reglab.execution.executor import Allocation
from reglab.execution.runner import JobRunner
from reglab.search.advising.candidates import Candidate, SearchSpace
from reglab.storage.directories import CodeDigests, Result, has_code_changed
from reglab.storage.formats import VersionedModel
from reglab.storage.identity import format_run_name, hash_config
from reglab.storage.options import get_crossfit_name
from reglab.sweeps.planning import Planner
from reglab.training.job import Job

SCREENING_DIRECTORY = "screening"
DEFAULT_COST_FACTOR = 1.2  # of a method that has not been timed, relative to a run without it


class ReplayLog(VersionedModel):
    """The content of `advise.json`.

    Attributes:
        subject: The digests of the options and of the data.
        code: The digests of the code.
        seconds: The time budget.
        spent: The seconds used so far, over all invocations.
        entries: The values that `Evaluator.replay_or_record` has computed, in order.
    """

    subject: str
    code: CodeDigests
    seconds: float
    spent: float = 0
    entries: list[Any] = []


class Evaluator:
    """Runs candidates, and keeps their scores and costs.

    A `deadline` parameter is the fraction of `time_budget` by which a stage should end.

    Args:
        space: The fixed options and the methods to try.
        out: The output directory, which the caller has locked.
        runner: Runs the jobs.
        time_budget: The seconds that the whole command may take.
        start_time: The value of `time.monotonic()` when the command started.
    """

    def __init__(
        self,
        space: SearchSpace,
        out: Path,
        runner: JobRunner,
        time_budget: float,
        start_time: float,
    ) -> None:
        self.space, self.out, self.runner, self.time_budget = space, out, runner, time_budget
        self.planner = Planner(out)
        (self.base_job,) = self.planner.plan_jobs([space.base_config])
        self.log = self._read_log()
        self._start_time, self._log_index = start_time - self.log.spent, 0
        runner.allocate_workers([self.base_job], job_count=1000, threads=None)
        runner.allocation = Allocation(*self.replay_or_record(lambda: list(runner.allocation)))
        self.workers = runner.allocation.concurrency
        self.sign = 1 if runner.preflight.maximize else -1
        self.monitor = self.base_job.config.monitor
        self.results: dict[Candidate, dict[int, Result]] = {}  # the inner keys are seeds
        self.seeds = range(space.base_config.seed, space.base_config.seed + 1000)

    def _read_log(self) -> ReplayLog:
        """Return the log to replay. Another time budget starts a new log, but reuses the runs."""
        job, file = self.base_job, self.out / "advise.json"
        subject = f"{hash_config(job.config.to_dict())} {job.data_fingerprint}"
        new_log = ReplayLog(subject=subject, code=job.code, seconds=self.time_budget)
        log = ReplayLog.read_json(file) if file.exists() else new_log
        if log.subject != subject or has_code_changed(log.code, job.code):
            raise Refusal(f"{self.out} has advice for other options, data or code: use a new out")
        log.code |= job.code
        return log if log.seconds == self.time_budget else new_log

    def replay_or_record[T](self, compute: Callable[[], T]) -> T:
        """Return the log's next entry. At the end of the log, call `compute` and append that."""
        if self._log_index == len(self.log.entries):
            self.log.entries.append(compute())
            self._save_log()
        self._log_index += 1
        entry: T = self.log.entries[self._log_index - 1]
        return entry

    def _save_log(self) -> None:
        self.log.spent = self.elapsed
        self.log.write_json(self.out / "advise.json", None)

    @property
    def elapsed(self) -> float:
        """The seconds used so far, including those of interrupted invocations."""
        return time.monotonic() - self._start_time

    def get_remaining_time(self, deadline: float) -> float:
        """Return the seconds until `deadline`, summed over all workers."""
        end_time = deadline * self.time_budget
        return self.replay_or_record(lambda: (end_time - self.elapsed) * self.workers)

    def build_job(self, candidate: Candidate, seed: int, **changes: Any) -> Job:
        """Return a job that never scores the test set. `changes` replace options of its config."""
        config = self.planner.resolve_config(self.space.build_config(candidate, seed))
        config = config.model_copy(update={"monitor": self.monitor, "logger": {}, **changes})
        name = format_run_name(config.to_dict(), [option for option, _ in candidate.overrides])
        job = self.planner.build_job(config, self.out / SCREENING_DIRECTORY / name)
        return replace(job, score_test=False)

    def get_validation_error(self, candidate: Candidate, preflight: bool = False) -> str:
        """Return why the candidate cannot run, or "". `preflight` also builds its components."""
        try:
            job = self.build_job(candidate, self.seeds[0])
            if preflight:
                self.runner.check_jobs([job])
        except Refusal as refusal:
            return str(refusal)
        return ""

    def run_candidates(
        self, candidates: Sequence[Candidate], seed_count: int, deadline: float
    ) -> bool:
        """Run the candidates on `seed_count` seeds until `deadline`. Return whether all ran."""
        missing = [
            (candidate, seed)
            for seed in self.seeds[:seed_count]
            for candidate in candidates
            if seed not in self.results.get(candidate, ())
        ]
        min_job_count = 0 if self.results else self.workers  # later stages need some results
        remaining, jobs = self.get_remaining_time(deadline), dict[tuple[Candidate, int], Job]()
        for candidate, seed in missing:
            remaining -= self.estimate_cost(candidate)
            if remaining < 0 and len(jobs) >= min_job_count:
                break
            jobs[candidate, seed] = self.build_job(candidate, seed)
        ended = set(self.replay_or_record(lambda: self.run_jobs(list(jobs.values()), deadline)))
        for (candidate, seed), job in jobs.items():
            if job.name in ended:
                self.results.setdefault(candidate, {})[seed] = job.directory.read_result()
        return len(ended) == len(missing)

    def run_jobs(self, jobs: Sequence[Job], deadline: float) -> list[str]:
        """Run the jobs that can start before `deadline`. Return the names of all that ended."""
        ended_names, end_time = [], deadline * self.time_budget

        def record_result(job: Job, _: Result) -> None:
            ended_names.append(job.name)
            self._save_log()

        (self.out / SCREENING_DIRECTORY).mkdir(exist_ok=True)
        with self.runner.show_progress(max(len(jobs), 2)):  # a single job would print its epochs
            self.runner.run_batch(jobs, record_result, has_time=lambda: self.elapsed < end_time)
        return ended_names

    def estimate_cost(self, candidate: Candidate) -> float:
        """Return the seconds of one run: measured, or else extrapolated from other candidates."""
        if results := self.results.get(candidate):
            return _compute_median_duration(results)
        epoch_costs: dict[tuple[str, ...], list[float]] = {}  # by the overridden options
        for timed, results in self.results.items():
            cost = _compute_median_duration(results) / timed.epochs
            epoch_costs.setdefault(tuple(dict(timed.overrides)), []).append(cost)
        base_cost = median(epoch_costs.get((), [0]))
        default = [DEFAULT_COST_FACTOR * base_cost]
        costs = (median(epoch_costs.get((option,), default)) for option, _ in candidate.overrides)
        return candidate.epochs * (base_cost + sum(max(cost - base_cost, 0) for cost in costs))

    def get_scores(self, candidate: Candidate) -> dict[int, float]:
        """Return the validation scores by seed, signed so that higher is better.

        They are cross-fitted where possible, so that having more epochs to select from is no gain.
        """
        crossfit_name = get_crossfit_name(self.monitor)
        return {
            seed: self.sign * result.metrics.get(crossfit_name, result.metrics[self.monitor])
            for seed, result in self.results.get(candidate, {}).items()
            if self.monitor in result.metrics
        }

    def rank_candidates(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Return the distinct candidates that have a score, best first."""
        scored = list(filter(self.get_scores, dict.fromkeys(candidates)))
        scores = list(map(self.get_scores, scored))
        failure_counts = [len(self.results[c]) - len(self.get_scores(c)) for c in scored]
        return [scored[i] for i in rank_on_validation(scores, failure_counts)] if scored else []

    def compute_gain(self, candidate: Candidate, reference: Candidate) -> float:
        """Return the mean score difference over the common seeds, or -inf if there are none."""
        scores, reference_scores = self.get_scores(candidate), self.get_scores(reference)
        seeds = [seed for seed in scores if seed in reference_scores]
        return fmean([scores[seed] - reference_scores[seed] for seed in seeds] or [-math.inf])

    def read_history(self, candidate: Candidate) -> list[dict[str, float]]:
        """Return the history of the candidate's first seed that has a score."""
        return self.build_job(candidate, min(self.get_scores(candidate))).directory.read_history()


def _compute_median_duration(results: dict[int, Result]) -> float:
    """Return the seconds of a complete run. Diverged runs are shorter, so are only a fallback."""
    finished = [result for result in results.values() if result.status == "finished"]
    return median(result.seconds / result.stack for result in finished or results.values())
