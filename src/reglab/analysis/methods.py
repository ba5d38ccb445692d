"""Methods against conditions: each method at its best strength, and its record over conditions."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from reglab.analysis.comparison import Comparison
from reglab.analysis.method_groups import BASELINE, MethodGroup, group_by_method
from reglab.analysis.records import Setting
from reglab.analysis.statistics import (
    ALPHA,
    ROUNDING_TOLERANCE,
    Difference,
    Estimate,
    Score,
    apply_holm_correction,
    compute_estimate,
)

OUTCOMES = ("win", "tie", "loss")


class MeanRank(Estimate):
    """A method's mean rank over `n` conditions."""

    @property
    def ci95(self) -> float | None:
        """The half-width of the t interval.

        Equal ranks would give 0. Then it is the upper 95% bound on the fraction of conditions with
        another rank, given that none of `n` had one.
        """
        half_width = super().ci95
        return 1 - ALPHA ** (1 / self.n) if half_width == 0 else half_width


@dataclass(frozen=True, eq=False)
class MethodResult:
    """One method in one condition.

    Attributes:
        method: Its name, such as `dropout` or `dropout+l2`.
        comparison: The condition.
        group: Its settings.
        baseline: The baseline's best setting on validation.
    """

    method: str
    comparison: Comparison
    group: MethodGroup
    baseline: Setting

    @property
    def setting(self) -> Setting:
        """The setting that validation selected."""
        return self.group.candidates[0]

    def get_difference(self, split: str = "test") -> Difference | None:
        """Return the score on `split` minus the baseline's, or None if they do not compare.

        The finished runs of a setting that also diverged are a biased sample, so it has none.
        """
        if self.comparison.data_changed or not (self.setting.is_stable and self.baseline.is_stable):
            return None
        return self.comparison.get_difference(self.setting, self.baseline, split)

    def get_outcome(self, split: str = "test") -> str:
        """Return one of `OUTCOMES`: whether the 95% interval of the difference excludes 0.

        Divergence where the baseline is stable is a loss. The result is empty without an interval.
        """
        if self.setting.count_runs("diverged") and self.baseline.is_stable:
            return "loss"
        difference = self.get_difference(split)
        if not difference or difference.p is None:
            return ""
        if difference.p >= ALPHA:
            return "tie"
        return "win" if self.comparison.sign * difference.mean > 0 else "loss"

    def get_gain(self, split: str = "test") -> float | None:
        """Return the mean improvement on the baseline; −∞ after divergence, None if unknown."""
        if not self.baseline.is_stable:
            return None
        if self.setting.count_runs("diverged"):
            return -math.inf
        if self.setting is self.baseline:
            return 0 if self.setting.get_scores(f"{split}/{self.comparison.measure}") else None
        if not (difference := self.get_difference(split)):
            return None
        return self.comparison.sign * difference.mean


class MethodComparison:
    """All methods in all conditions, scored on one test split.

    Args:
        conditions: One comparison per condition.
        baseline: The option `baseline`.
        split: `test`, or one of `Comparison.extra_tests`. It never affects selection.

    Attributes:
        results: For each condition, the result of each method that it has.
        ranks: The rank of each result within its condition, by its mean test score. Equal scores
            share the mean of their ranks.
        ranked_conditions: The conditions in which every method has a rank. Mean ranks use only
            these, as a rank among fewer methods is smaller.
        methods: All methods, by mean rank.
    """

    def __init__(
        self, conditions: Sequence[Comparison], baseline: Mapping[str, Any], split: str = "test"
    ) -> None:
        self.conditions, self.split = conditions, split
        self.results: dict[Comparison, dict[str, MethodResult]] = {}
        for condition, groups in zip(
            conditions, group_by_method(conditions, baseline), strict=True
        ):
            best_baseline = groups[BASELINE].candidates[0]
            self.results[condition] = {
                method: MethodResult(method, condition, group, best_baseline)
                for method, group in groups.items()
            }
        self.ranks: dict[MethodResult, float] = {}
        for results in self.results.values():
            self.ranks |= _rank_results(list(results.values()), split)
        methods = sorted({method for results in self.results.values() for method in results})
        self.ranked_conditions = [
            condition
            for condition, results in self.results.items()
            if all(results.get(method) in self.ranks for method in methods)
        ]
        ranks = {method: self.get_mean_rank(method) for method in methods}
        self.methods = sorted(methods, key=lambda m: rank.mean if (rank := ranks[m]) else 0)

    def get_results(self, method: str) -> list[MethodResult]:
        """Return the results of `method`, in the conditions that have it."""
        return [results[method] for results in self.results.values() if method in results]

    def get_mean_rank(self, method: str) -> MeanRank | None:
        """Return the mean rank of `method`, with the t interval over `ranked_conditions`."""
        if not self.get_results(method):
            return None
        results = (self.results[condition][method] for condition in self.ranked_conditions)
        estimate = compute_estimate([Score(self.ranks[result]) for result in results])
        return MeanRank(estimate.mean, estimate.variance) if estimate else None

    def count_outcomes(self, method: str) -> Counter[str]:
        """Count the conditions in which `method` has each of `OUTCOMES`."""
        return Counter(filter(None, (r.get_outcome(self.split) for r in self.get_results(method))))

    @cached_property
    def p_holm(self) -> dict[MethodResult, float]:
        """The p value of each difference that has one, Holm-corrected for `test_count` tests."""
        differences = {r: r.get_difference(self.split) for r in self._list_tested_results()}
        p_values = {r: d.p for r, d in differences.items() if d and d.p is not None}
        padding = [1.0] * (self.test_count - len(p_values))
        corrected = apply_holm_correction([*p_values.values(), *padding])
        return dict(zip(p_values, corrected, strict=False))

    @property
    def test_count(self) -> int:
        """The number of all methods' settings, in all conditions.

        Those that validation rejected count too: a run's validation and test errors are correlated.
        """
        return sum(len(result.group.candidates) for result in self._list_tested_results())

    def _list_tested_results(self) -> list[MethodResult]:
        return [
            r for method in self.methods if method != BASELINE for r in self.get_results(method)
        ]


def _rank_results(results: Sequence[MethodResult], split: str) -> dict[MethodResult, float]:
    gains = {result: gain for result in results if (gain := result.get_gain(split)) is not None}
    ranks = {}
    for result, gain in gains.items():
        estimate = result.baseline.get_estimate(f"{split}/{result.comparison.measure}")
        tolerance = ROUNDING_TOLERANCE * abs(estimate.mean) if estimate else 0
        better_count = sum(other > gain + tolerance for other in gains.values())
        worse_count = sum(other < gain - tolerance for other in gains.values())
        ranks[result] = (1 + better_count + len(gains) - worse_count) / 2
    return ranks
