"""Proposing the next trial's values, from the seed and the earlier trials, with no other state."""

import itertools
import random
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.exceptions import ExperimentalWarning
from optuna.trial import FrozenTrial, TrialState

from reglab.search.tuning.ranges import Range, Values
from reglab.search.tuning.request import TuneOptions
from reglab.search.tuning.trials import OPTUNA_STATES, Trial, rank_trials, to_distribution
from reglab.seeds import derive_seed

MAX_TPE_DRAWS = 3  # in a small discrete space, TPE keeps drawing the same values
MAX_RANDOM_DRAWS = 2000  # after this many duplicates, the space counts as exhausted


@dataclass(frozen=True)
class TrialSampler:
    """Samples the search space with `tune.method`.

    Attributes:
        space: The ranges to search.
        tune: The options of the search.
        seed: The seed from which all draws are derived.
        sign: 1 if a higher score is better, -1 otherwise.
    """

    space: Sequence[Range]
    tune: TuneOptions
    seed: int
    sign: int

    def propose_values(self, trials: Sequence[Trial]) -> Values | None:
        """Return untried values, or None if there are none, or none until a running trial ends."""
        samplers = {
            "tpe": self._sample_tpe,
            "random": self._sample_random,
            "grid": self._sample_grid,
            "coordinate": self._sample_coordinate,
        }
        tried = {frozenset(trial.values.items()) for trial in trials}
        proposals = samplers[self.tune.method](trials)
        untried = (values for values in proposals if frozenset(values.items()) not in tried)
        return next(untried, None)

    def _sample_tpe(self, trials: Sequence[Trial]) -> Iterator[Values]:
        if len(trials) >= self.tune.startup:
            yield from self._draw_values(self._create_tpe_study(trials), MAX_TPE_DRAWS)
        yield from self._sample_random(trials)

    def _sample_random(self, trials: Sequence[Trial]) -> Iterator[Values]:
        sampler = optuna.samplers.RandomSampler(self._derive_seed(trials))
        return self._draw_values(optuna.create_study(sampler=sampler), MAX_RANDOM_DRAWS)

    def _sample_grid(self, trials: Sequence[Trial]) -> Iterator[Values]:
        """Shuffle the grid, so that a prefix of it is an unbiased sample.

        Optuna's `GridSampler` indexes by trial number, so it repeats points after another method.
        """
        axes = [[(r.key, value) for value in r.get_points(self.tune.points)] for r in self.space]
        grid = list(itertools.product(*axes))
        random.Random(derive_seed(self.seed, "grid")).shuffle(grid)
        return map(dict, grid)

    def _sample_coordinate(self, trials: Sequence[Trial]) -> Iterator[Values]:
        """Replay coordinate descent from its start, up to the first line with a running trial.

        It starts at each range's first choice, or at the midpoint of a span without choices.
        """
        axes = {r.key: r.get_points(self.tune.points) for r in self.space}
        center = {r.key: axes[r.key][0 if r.choices else len(axes[r.key]) // 2] for r in self.space}
        previous = None
        while center != previous:
            previous = center
            for key, points in axes.items():
                line = [center | {key: point} for point in points]
                yield from line
                on_line = [trial for trial in trials if trial.values in line]
                if any(trial.status == "running" for trial in on_line):
                    return
                center = next((best.values for best in rank_trials(on_line, self.sign)), center)

    def _derive_seed(self, trials: Sequence[Trial]) -> int:
        return derive_seed(self.seed, "trial", len(trials)) % 2**32

    def _create_tpe_study(self, trials: Sequence[Trial]) -> optuna.Study:
        with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
            sampler = optuna.samplers.TPESampler(
                seed=self._derive_seed(trials),
                n_startup_trials=0,
                multivariate=True,  # the best strength depends on the learning rate
                group=True,  # a span is modelled from the trials that enabled it
                constant_liar=True,  # avoids the values of running trials
            )
        study = optuna.create_study(sampler=sampler, direction="maximize")
        study.add_trials(map(self._to_optuna_trial, trials))
        return study

    def _build_distributions(self) -> dict[str, BaseDistribution]:
        """`KEY` is the index of a choice, with the span last; `KEY=` is a number in the span."""
        distributions: dict[str, BaseDistribution] = {}
        for range_ in self.space:
            count = len(range_.choices) + (1 if range_.span else 0)
            if range_.is_ordered:
                distributions[range_.key] = IntDistribution(0, count - 1)
            else:
                distributions[range_.key] = CategoricalDistribution(range(count))
            if range_.span:
                distributions[f"{range_.key}="] = to_distribution(range_.span)
        return distributions

    def _draw_values(self, study: optuna.Study, count: int) -> Iterator[Values]:
        """`study` is in memory, because the stored study would record duplicate draws."""
        distributions = self._build_distributions()
        for _ in range(count):
            params = study.ask(distributions).params
            yield {range_.key: _decode_value(range_, params) for range_ in self.space}

    def _to_optuna_trial(self, trial: Trial) -> FrozenTrial:
        """TPE ranks pruned trials below complete ones, and those without a score last."""
        params: dict[str, float] = {}
        for range_ in self.space:
            key, value = range_.key, trial.values[range_.key]
            if value in range_.choices:
                params[key] = range_.choices.index(value)
            else:
                params |= {key: len(range_.choices), f"{key}=": float(value)}
        score = None if trial.score is None else self.sign * trial.score
        return optuna.trial.create_trial(
            state=OPTUNA_STATES.get(trial.status, TrialState.PRUNED),
            value=score,
            intermediate_values={} if score is None else {0: score},
            params=params,
            distributions={k: x for k, x in self._build_distributions().items() if k in params},
        )


def _decode_value(range_: Range, params: dict[str, Any]) -> str:
    index: int = params[range_.key]
    if range_.span and index == len(range_.choices):
        return range_.span.format_value(params[f"{range_.key}="])
    return range_.choices[index]
