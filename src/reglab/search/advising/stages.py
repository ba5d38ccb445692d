"""The validation stages of `reglab advise`: tune a baseline, screen each method, combine the best.

A deadline is the fraction of the time budget by which a stage must end; the time after the last
one is for the final comparison. A cost limit is the fraction of all workers' time that one run may
take, where the number of epochs is free.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from reglab.config.schema import TABLE_TARGET
from reglab.errors import Refusal
from reglab.search.advising.candidates import Candidate, format_overrides
from reglab.search.advising.evaluator import Evaluator
from reglab.sweeps.applicability import find_inapplicable_options

BASELINE_DEADLINE, SCREEN_DEADLINE, PAIR_DEADLINE, COMBINE_DEADLINE = 0.12, 0.3, 0.55, 0.76
MAX_BASELINE_COST, MAX_COMBINATION_COST, MAX_DEFAULT_COST = 1 / 220, 1 / 80, 1 / 40
EPOCH_FACTORS = (4, 2, 1)  # a combination's epochs, relative to those without regularisers
INITIAL_STEPS, PROBE_STEPS, ADAM_LEARNING_RATE = 400, 20, 0.003
MAX_SEEDS_PER_ROUND, MAX_REGULARIZERS, MAX_SHORTLIST_SIZE = 4, 5, 12
OVERFIT_LOSS_RATIO = 0.9  # training loss / validation loss


@dataclass
class Advisor:
    """Runs `tune_baseline`, `screen_methods` and `combine_methods`, in that order.

    Attributes:
        evaluator: Trains and scores candidates, and tracks the time.
        log: Prints a progress message.
        baseline: The best candidate without regularisers.
        unregularized: `baseline` with at least the initial epochs, as regularisers slow learning.
        default: The default regularisers of `reglab train`, which the advice must beat.
        overfits: The baseline's training loss is clearly below its validation loss.
        screened: The options of the methods that got a score.
        shortlist: The best value of each method that beat `unregularized`, best method first.
        unscreened: The options of the methods for which no time remained.
        errors: The error message of each method that failed, by option.
    """

    evaluator: Evaluator
    log: Callable[[str], None]
    baseline: Candidate = field(init=False)
    unregularized: Candidate = field(init=False)
    default: Candidate = field(init=False)
    overfits: bool = True
    screened: list[str] = field(default_factory=list)
    shortlist: dict[str, str] = field(default_factory=dict)
    unscreened: list[str] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)

    @property
    def _worker_seconds(self) -> float:
        return self.evaluator.time_budget * self.evaluator.workers

    def _is_fixed(self, option: str) -> bool:
        return option in self.evaluator.space.fixed_options

    def tune_baseline(self) -> None:
        """Select the baseline's `lr`, then its `epochs`."""
        evaluator, initial = self.evaluator, self._build_initial_candidate()
        factors = [1] if self._is_fixed("lr") else [1, 1 / 3, 3, 1 / 10]
        candidates = [replace(initial, lr=float(f"{initial.lr * f:.2g}")) for f in factors]
        if not (ranked := self._run_halving(candidates, BASELINE_DEADLINE / 2)):
            messages = [r.message for seeds in evaluator.results.values() for r in seeds.values()]
            raise Refusal(f"no run without regularisers has a score: {messages[-1]}")
        best = self.baseline = ranked[0]
        if not self._is_fixed("epochs"):
            candidates, max_cost = [best], MAX_BASELINE_COST * self._worker_seconds
            for factor in (2, 1 / 2, 4):
                candidate = replace(best, epochs=math.ceil(best.epochs * factor))
                if candidate.epochs < best.epochs or evaluator.estimate_cost(candidate) < max_cost:
                    candidates.append(candidate)
            self.baseline = self._run_halving(candidates, BASELINE_DEADLINE)[0]
        self.unregularized = max(best, self.baseline, key=lambda candidate: candidate.epochs)
        last_row = evaluator.read_history(self.baseline)[-1]
        self.overfits = last_row.get("train/loss", 0) < OVERFIT_LOSS_RATIO * last_row["val/loss"]
        fit = "overfits" if self.overfits else "does not overfit"
        options = f"lr={best.lr:g} and epochs={self.baseline.epochs}"
        self.log(f"Without regularisers, {options} are best, and the network {fit}.")

    def _build_initial_candidate(self) -> Candidate:
        """The default `lr` and `epochs`, within the cost limit. It also sets `self.default`."""
        space, job = self.evaluator.space, self.evaluator.base_job
        lr, epochs = job.config.lr, job.config.epochs
        if job.config.data.target != TABLE_TARGET and not job.config.has_library_model:
            is_sgd = space.build_config(Candidate(1, 1), 0).optimizer.name == "sgd"
            if not is_sgd and "lr" in job.config.auto_options:
                lr = ADAM_LEARNING_RATE
            if not self._is_fixed("epochs"):
                epochs = math.ceil(INITIAL_STEPS / job.steps_per_epoch)
        initial = Candidate(float(lr), epochs)
        epoch_seconds = self._measure_epoch_seconds(initial)
        min_seconds = epoch_seconds * (epochs if self._is_fixed("epochs") else 1)
        if min_seconds > self._worker_seconds / 20:
            minutes = math.ceil(min_seconds * 40 / self.evaluator.workers / 60)
            raise Refusal(
                f"one run takes about {min_seconds:.0f} s here: set advise.minutes to "
                f"{minutes} or more, or lower data.train_size"
            )

        def limit_epochs(max_cost: float) -> Candidate:
            # The factor 3 compensates for the probe, whose time is mostly overhead.
            limit = max(int(3 * max_cost * self._worker_seconds / epoch_seconds), 1)
            is_limited = limit < epochs and not self._is_fixed("epochs")
            is_limited &= not self._can_cache_features(initial)
            return replace(initial, epochs=limit) if is_limited else initial

        overrides = space.get_default_overrides()
        self.default = replace(limit_epochs(MAX_DEFAULT_COST), overrides=overrides)
        return limit_epochs(MAX_BASELINE_COST)

    def _measure_epoch_seconds(self, candidate: Candidate) -> float:
        """Time `PROBE_STEPS` steps twice per worker, because its first run includes the set-up."""
        evaluator, job = self.evaluator, self.evaluator.base_job
        trainer = job.config.trainer | {"max_steps": PROBE_STEPS}
        options = {"trainer": trainer, "epochs": PROBE_STEPS, "val_every": PROBE_STEPS}
        seeds = evaluator.seeds[: 2 * evaluator.workers]
        probes = [evaluator.build_job(candidate, seed, **options) for seed in seeds]
        evaluator.replay_or_record(lambda: evaluator.run_jobs(probes, math.inf))
        seconds = min(probe.directory.read_result().seconds for probe in probes)
        return seconds * job.steps_per_epoch / PROBE_STEPS

    def screen_methods(self) -> None:
        """Try each method alone at its second value, then the best ones at the adjacent values."""
        evaluator, reference = self.evaluator, self.unregularized
        methods = self._find_applicable_methods()

        def build_candidates(options: Iterable[str], *indices: int) -> list[Candidate]:
            pairs = ((k, methods[k][min(i, len(methods[k]) - 1)]) for i in indices for k in options)
            return self._filter_valid(reference.add_option(*pair) for pair in pairs)

        initial = build_candidates(methods, 1)
        best = self._run_round(initial, SCREEN_DEADLINE, 0.6, reference)[:MAX_SHORTLIST_SIZE]
        adjacent = build_candidates([candidate.overrides[0][0] for candidate in best], 0, 2)
        for candidate in self._run_round([*best, *adjacent], SCREEN_DEADLINE, 1, reference):
            if evaluator.compute_gain(candidate, reference) > 0:
                self.shortlist.setdefault(*candidate.overrides[0])

        tried = {c.overrides[0][0]: c for c in initial if c in evaluator.results}
        if initial and not tried:
            raise Refusal(
                f"advise.minutes={evaluator.time_budget / 60:g} is too small a budget: it ran out "
                "before any regulariser was screened. Raise it; the same out reuses finished runs"
            )
        self.screened = [option for option, c in tried.items() if evaluator.get_scores(c)]
        self.unscreened = [option for option in methods if option not in tried]
        for option, candidate in tried.items():
            if option not in self.screened:
                self.errors[option] = next(iter(evaluator.results[candidate].values())).message
        names = format_overrides(self.shortlist, ", ") or "none"
        self.log(f"Of {len(self.screened)} methods, these look promising: {names}.")

    def _find_applicable_methods(self) -> dict[str, tuple[str, ...]]:
        evaluator, methods = self.evaluator, {}
        config = evaluator.base_job.config
        inapplicable = find_inapplicable_options(evaluator.planner.get_source(config), config)
        caches_features, uncached = self._can_cache_features(self.baseline), []
        for option, values in evaluator.space.methods.items():
            if option in inapplicable:
                continue
            candidate = self.baseline.add_option(option, values[0])
            if caches_features and not self._can_cache_features(candidate):
                uncached.append(option)
            elif not (error := evaluator.get_validation_error(candidate, preflight=True)):
                methods[option] = values
            elif option.startswith(("penalty.", "module")):  # any other is merely inapplicable
                self.errors[option] = error
        if uncached:
            names = ", ".join(uncached)
            self.log(f"Skipping methods that would run the frozen backbone in each step: {names}.")
        return methods

    def _can_cache_features(self, candidate: Candidate) -> bool:
        """If so, an epoch is cheaper by orders of magnitude, which no cost estimate anticipates."""
        if not self.evaluator.base_job.config.freeze:
            return False
        from reglab.training.features import can_cache_features  # it imports torch

        with suppress(Refusal):
            return can_cache_features(self.evaluator.build_job(candidate, 0).config)
        return True  # the caller's validation rejects it

    def combine_methods(self) -> Candidate:
        """Return the best combination of shortlisted methods, or the baseline if none beats it.

        It starts from the best pair, and moves to a better neighbour while time remains.
        """
        evaluator = self.evaluator
        initial = self._filter_feasible([self.default, *self._build_pairs()])
        best, *_ = self._run_halving(initial, PAIR_DEADLINE) or [self.baseline]
        while best.overrides:
            if evaluator.get_remaining_time(COMBINE_DEADLINE) <= 4 * evaluator.estimate_cost(best):
                break
            untried = [c for c in self._iterate_neighbors(best) if c not in evaluator.results]
            ranked = self._run_halving(self._filter_feasible(untried), COMBINE_DEADLINE, best)
            is_replicated = ranked and len(evaluator.get_scores(ranked[0])) >= 2
            if not is_replicated or evaluator.compute_gain(ranked[0], best) <= 0:
                break
            best = ranked[0]
        evaluator.run_candidates([self.baseline], len(evaluator.get_scores(best)), 1)
        return best if evaluator.compute_gain(best, self.baseline) > 0 else self.baseline

    def _build_pairs(self) -> list[Candidate]:
        """Combine one leading method with each shortlisted one, and with the default regularisers.

        A method's gain alone is a poor predictor of its gain in a combination. The leader has the
        highest gain per second, because a slow method would reduce the epochs of every pair.
        """
        if not self.shortlist:
            return []
        evaluator, base = self.evaluator, self.unregularized
        alone = [base.add_option(*pair) for pair in reversed(self.shortlist.items())]
        rates = [evaluator.compute_gain(c, base) / evaluator.estimate_cost(c) for c in alone]
        leader = alone[rates.index(max(rates))]
        pairs = [leader.add_option(*pair) for pair in self.shortlist.items()]
        pairs.insert(1, self.default.add_option(*leader.overrides[0]))
        return list(map(self._extend_epochs, pairs))

    def _extend_epochs(self, candidate: Candidate) -> Candidate:
        """Set the most epochs within the cost limit, as regularisers gain from longer training."""
        for factor in () if self._is_fixed("epochs") else EPOCH_FACTORS:
            longer = replace(candidate, epochs=factor * self.unregularized.epochs)
            if self.evaluator.estimate_cost(longer) < MAX_COMBINATION_COST * self._worker_seconds:
                return longer
        return replace(candidate, epochs=self.unregularized.epochs)

    def _iterate_neighbors(self, candidate: Candidate) -> Iterator[Candidate]:
        """Yield `candidate` with one change each, the most promising change first."""
        for option, value in self.shortlist.items():
            if option not in candidate and len(candidate.overrides) < MAX_REGULARIZERS:
                yield self._extend_epochs(candidate.add_option(option, value))
        for factor in () if self._is_fixed("epochs") else (2, 1 / 2):
            yield replace(candidate, epochs=math.ceil(factor * candidate.epochs))
        for option, value in candidate.overrides:
            if value in (values := self.evaluator.space.methods[option]):
                index = values.index(value)
                for adjacent in values[max(index - 1, 0) : index + 2]:
                    yield candidate.add_option(option, adjacent)
        yield from (candidate.drop_option(option) for option, _ in candidate.overrides)

    def _filter_valid(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        return [c for c in dict.fromkeys(candidates) if not self.evaluator.get_validation_error(c)]

    def _filter_feasible(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Keep the valid regularised candidates whose final comparison has time for three seeds."""
        max_cost = (1 - COMBINE_DEADLINE) * self._worker_seconds / 3
        valid = self._filter_valid(candidate for candidate in candidates if candidate.overrides)
        return [c for c in valid if self._sum_costs(self.get_final_candidates(c)) < max_cost]

    def _sum_costs(self, candidates: Iterable[Candidate]) -> float:
        return sum(map(self.evaluator.estimate_cost, candidates))

    def get_final_candidates(self, candidate: Candidate) -> list[Candidate]:
        """Return the baseline, `candidate`, each of its one-method ablations, and the default."""
        ablations = (candidate.drop_option(option) for option, _ in candidate.overrides)
        return list(dict.fromkeys([self.baseline, candidate, *ablations, self.default]))

    def _run_halving(
        self, candidates: Sequence[Candidate], deadline: float, reference: Candidate | None = None
    ) -> list[Candidate]:
        """Run successive halving in rounds of equal time. Return the survivors, best first."""
        round_count = math.ceil(math.log2(max(len(candidates), 2))) + (1 if reference else 0)
        for remaining_rounds in range(round_count, 0, -1):
            ranked = self._run_round(candidates, deadline, 1 / remaining_rounds, reference)
            candidates = ranked[: math.ceil(len(ranked) / 2)]
        return list(candidates)

    def _run_round(
        self,
        candidates: Sequence[Candidate],
        deadline: float,
        fraction: float,
        reference: Candidate | None = None,
    ) -> list[Candidate]:
        """Train `candidates` on further seeds, and return those with a score, best first.

        Args:
            candidates: The candidates to rank.
            deadline: The deadline of the stage.
            fraction: The fraction of the time until `deadline` that this round may use.
            reference: A candidate that runs on the same seeds for comparison, but is not ranked.
        """
        evaluator = self.evaluator
        if candidates:
            entrants = [reference, *candidates] if reference else candidates
            seconds = fraction * evaluator.get_remaining_time(deadline)
            affordable_seeds = int(seconds / (self._sum_costs(entrants) or math.inf))
            seed_count = min(len(evaluator.results.get(c, ())) for c in candidates)
            seed_count += min(max(affordable_seeds, 1), MAX_SEEDS_PER_ROUND)
            evaluator.run_candidates(entrants, seed_count, deadline)
        return evaluator.rank_candidates(candidates)
