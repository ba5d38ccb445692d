"""The state of one search: proposing its trials, building their jobs and recording their scores."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from reglab.errors import Refusal
from reglab.search.tuning.pruning import Curve, Pruner, select_top_trials
from reglab.search.tuning.ranges import Values
from reglab.search.tuning.request import SearchRequest
from reglab.search.tuning.samplers import TrialSampler
from reglab.search.tuning.trials import Trial, TrialStorage, rank_trials
from reglab.storage.directories import Result, RunDirectory
from reglab.storage.formats import to_format_1
from reglab.storage.identity import hash_config
from reglab.storage.options import EPOCH_SELECTION_OPTIONS, flatten_config, get_crossfit_name
from reglab.sweeps.planning import Planner
from reglab.training.job import Job

SEARCHES_DIRECTORY = "searches"


def get_search_directory(request: SearchRequest, out: Path) -> Path:
    """Return the directory with the files of one search. For a plain search, that is `out`."""
    return out / SEARCHES_DIRECTORY / request.name if request.name else out


class Search:
    """The trials of one search. The caller must hold the lock on the planner's output directory.

    Attributes:
        directory: Where the search is stored.
        probes: Jobs for the preflight checks: the fixed options alone, then with each range at each
            of its extremes.
        metric: The validation metric to optimise.
        trials: All trials, including those of earlier commands.
        queue: The trials that have yet to start.
    """

    def __init__(self, request: SearchRequest, planner: Planner) -> None:
        self.request, self.planner, self.out = request, planner, planner.out
        self.directory = get_search_directory(request, self.out)
        self.probes = planner.plan_jobs(
            [request.config, *map(request.build_config, request.extremes)], checks_shifts=False
        )
        self.metric = self.probes[0].config.monitor
        if self.metric == "val/loss":
            request.require_one_loss()
        self.storage = TrialStorage(self.directory, request.space, self._build_settings())
        self.storage.require_same_code([job.code for job in self.probes])
        self.trials = self.storage.trials
        self.queue: list[Trial] = []

    @property
    def sign(self) -> int:
        """1 if a higher score is better, otherwise -1."""
        return 1 if self.storage.file.maximize else -1

    @property
    def best_trial(self) -> Trial | None:
        return next(iter(rank_trials(self.trials, self.sign)), None)

    @property
    def winner(self) -> Values | None:
        """The best trial's values; none if there is no range; None if no trial has finished."""
        if best := self.best_trial:
            return self.request.filter_values(best.values)
        return None if self.request.space else {}

    @property
    def running_count(self) -> int:
        """The number of trials that have started and not ended."""
        return sum(trial.status == "running" for trial in self.trials) - len(self.queue)

    @property
    def pending_count(self) -> int:
        """The maximum number of trials that have yet to start."""
        return len(self.queue) + max(self.request.budget - len(self.trials), 0)

    def requeue_trials(self) -> None:
        """Queue the interrupted and the failed trials."""
        self.queue = [trial for trial in self.trials if trial.status in ("running", "failed")]
        for trial in self.queue:
            trial.status, trial.score = "running", None

    def _build_settings(self) -> dict[str, Any]:
        """Return what a later command must match to resume this search. The keys are stored."""
        identities = [self.planner.get_identity(job.config) for job in self.probes]
        digests = sorted(map(hash_config, identities))
        return {
            "ranges": " ".join(sorted(map(str, self.request.space))),
            **flatten_config(to_format_1(identities[0])),
            "samples": self.probes[0].data_fingerprint,
            "contents in the files of its choices": hash_config({"augment": digests}),
        }

    def _enqueue_trial(self) -> bool:
        """Queue a new trial if the budget and the sampler allow one. Return whether they did."""
        request = self.request
        sampler = TrialSampler(request.space, request.tune, request.config.seed, self.sign)
        values = len(self.trials) < request.budget and sampler.propose_values(self.trials)
        if not values:
            return False
        trial = Trial(number=len(self.trials) + 1, values=values)
        finished = rank_trials(self.trials, self.sign)
        if request.tune.prune and len(finished) >= request.tune.startup:
            trial.leaders = select_top_trials([other.number for other in finished])
        self.trials.append(trial)
        self.queue.append(trial)
        return True

    def dequeue_independent_trials(self) -> list[Trial]:
        """Draw all the trials that depend on no other trial's result, so that they can stack."""
        tune = self.request.tune
        count = 0 if tune.method == "coordinate" else tune.startup
        if tune.method in ("grid", "random") and not tune.prune:
            count = self.request.budget
        while len(self.trials) < count and self._enqueue_trial():
            pass
        independent = [trial for trial in self.queue if trial.number <= count]
        self.queue = [trial for trial in self.queue if trial.number > count]
        return independent

    def dequeue_trial(self) -> Trial | None:
        """Return a queued trial, or else a new one if the budget and the sampler allow it."""
        return self.queue.pop(0) if self.queue or self._enqueue_trial() else None

    def start_trial(self, trial: Trial) -> Job | None:
        """Save `trial` as running and return its job, or save it as invalid and return None."""
        job = None
        try:
            job = self._build_job(trial)
        except Refusal as refusal:
            trial.status, trial.message = "invalid", str(refusal)
        self.storage.save_trial(trial)
        return job

    def _build_job(self, trial: Trial) -> Job:
        config = self.planner.resolve_config(self.request.build_config(trial.values))
        config = config.model_copy(update={"monitor": self.metric})
        digest = hash_config(self.planner.get_identity(config))
        # All searches share one directory, as the runs of a stack must.
        prefix = f"{self.request.name}_" if self.request.name else ""
        trial.folder = f"trials/{prefix}trial-{trial.number:03}_{digest}"
        job = self.planner.build_job(config, self.out / trial.folder)
        pruner = self._build_pruner(trial, config.epochs)
        pruner.replay_history(job.directory.read_history())
        return replace(job, score_test=False, should_stop=pruner)

    def _build_pruner(self, trial: Trial, epochs: int) -> Pruner:
        curves = [self._read_curve(self.trials[number - 1]) for number in trial.leaders]
        return Pruner(curves, self.request.tune.warmup, epochs, self.metric, self.sign)

    def _read_curve(self, trial: Trial) -> Curve:
        """Return the trial's scores. A deleted directory gives none, and so prunes no trial."""
        history = RunDirectory(self.out / trial.folder).read_history()
        rows = [row for row in history if self.metric in row]
        return [(row["epoch"] / trial.epochs, self.sign * row[self.metric]) for row in rows]

    def record_result(self, trial: Trial, job: Job, result: Result) -> None:
        """Set the score and the status of `trial` from the result of its job, and save it."""
        trial.score, trial.message = result.metrics.get(self.metric), result.message
        trial.epochs, trial.epochs_run = job.config.epochs, result.epochs_run
        trial.seconds = result.seconds
        # A trial must not win merely by having more epochs to select the best from.
        if any(range_.option in EPOCH_SELECTION_OPTIONS for range_ in self.request.space):
            trial.score = result.metrics.get(get_crossfit_name(self.metric), trial.score)
        if result.status != "finished":
            trial.status = "diverged" if result.status == "diverged" else "failed"
        elif trial.score is None:
            trial.status = "invalid"  # its score is undefined
        elif self._build_pruner(trial, trial.epochs).replay_history(job.directory.read_history()):
            trial.status, trial.message = "pruned", f"pruned after epoch {trial.epochs_run}"
        else:
            trial.status = "finished"
        self.storage.save_trial(trial)
