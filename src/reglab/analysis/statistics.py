"""Confidence intervals, hypothesis tests and ranking, as pure functions of scores by seed.

Seeds and test samples are crossed: every seed is scored on the same samples, so the sampling error
of the test set does not average out over seeds. The spread between seeds estimates the training
variance, and a block jackknife over the test set estimates the sampling variance.
docs/statistics.md gives the formula and its measured coverage.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from statistics import fmean, median
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtrit  # scipy.stats takes several times as long to import

ALPHA = 0.05
POWER = 0.8
ROUNDING_TOLERANCE = 1e-6  # scores are float32, so a smaller relative spread is rounding error
# Folds train on each other's test samples, which multiplies the variance by between 1 and 2. One
# partition cannot estimate the factor, so it was chosen with `scripts/intervals.py`.
FOLD_VARIANCE_INFLATION = 1.4
RULE_OF_THREE_COUNT = 3  # an event with a smaller expected count may be absent from a test set


@dataclass(frozen=True)
class JackknifeInfluence:
    """Jackknife influence of each test block on one run's score.

    Attributes:
        test_set: Identifies the test set.
        unit_count: The number of independent samples, groups or periods in the test set.
        values: Shape (blocks,), scaled so that the dot product of two is their scores' covariance.
        step: How much one sample changes a count-based score, such as accuracy; otherwise 0.
    """

    test_set: str
    unit_count: int
    values: NDArray[np.float64]
    step: float = 0

    @classmethod
    def from_scores(
        cls, test_set: str, unit_count: int, jackknife_scores: Sequence[float], step: float = 0
    ) -> Self:
        """Compute the influence from the leave-one-block-out scores, `jackknife_scores`."""
        scores = np.array(jackknife_scores)
        values = (scores.mean() - scores) * math.sqrt(1 - 1 / len(scores))
        return cls(test_set, unit_count, values, step)

    @property
    def block_key(self) -> tuple[str, int]:
        """Equal for influences that refer to the same blocks, and can therefore be paired."""
        return self.test_set, len(self.values)


@dataclass(frozen=True)
class Score:
    """One run's value of a metric, with its jackknife influence if that was recorded."""

    value: float
    influence: JackknifeInfluence | None = None

    def __sub__(self, other: "Score") -> "Score":
        left, right, influence = self.influence, other.influence, None
        if left and right and left.block_key == right.block_key:
            influence = replace(left, values=left.values - right.values)
        return Score(self.value - other.value, influence)


ScoresBySeed = Mapping[int, Score]


@dataclass(frozen=True)
class VarianceComponents:
    """The variance of a mean over seeds, decomposed by source.

    Attributes:
        n: The number of seeds.
        seed_var: The variance estimated from the spread between seeds.
        sample_var: The variance estimated by the jackknife over the test set.
        interaction_var: The seed × sample interaction, which both of the above include.
        unit_count: The number of independent test units, or 0 if a run has no jackknife.
        df: The degrees of freedom of `sample_var`.
        skew: The absolute skewness of the sampling distribution.
        min_half_width: The lower bound on the half-width of a 95% interval.
    """

    n: int
    seed_var: float
    sample_var: float = 0
    interaction_var: float = 0
    unit_count: int = 0
    df: float = math.inf
    skew: float = 0
    min_half_width: float = 0

    @classmethod
    def from_scores(cls, scores: Collection[Score], is_difference: bool) -> Self:
        """Estimate the components from one score per seed.

        Args:
            scores: The scores. The sampling terms are 0 unless all of them have an influence.
            is_difference: The scores are paired differences. They get no skewness correction, and
                a `min_half_width` only if no test sample shows a difference.
        """
        n, mean = len(scores), fmean(score.value for score in scores)
        seed_var = math.fsum((score.value - mean) ** 2 for score in scores) / max(n * (n - 1), 1)
        influences = [score.influence for score in scores if score.influence]
        if len(influences) < n:
            return cls(n, seed_var)
        by_test_set: dict[tuple[str, int], list[JackknifeInfluence]] = {}
        for influence in influences:
            by_test_set.setdefault(influence.block_key, []).append(influence)
        folds = list(by_test_set.values())
        pooled = np.concatenate([np.sum([x.values for x in fold], 0) for fold in folds]) / n
        sample_var = float(pooled @ pooled)
        single_run_var = fmean(x.values @ x.values for x in influences)
        interaction_var = (single_run_var - sample_var) / (n - 1) if n > 1 else 0
        min_half_width = RULE_OF_THREE_COUNT * fmean(x.step for x in influences) / len(folds)
        unit_count = sum(fold[0].unit_count for fold in folds)
        if sample_var <= (ROUNDING_TOLERANCE * min_half_width) ** 2:
            return cls(n, seed_var, unit_count=unit_count, min_half_width=min_half_width)

        # If a few blocks contribute most of the variance, it has fewer degrees of freedom.
        z = pooled / math.sqrt(sample_var)
        df = min(len(z) - len(folds), 2 / max((z**4).sum() - 1 / len(z), 1e-9))
        sample_var *= FOLD_VARIANCE_INFLATION if len(folds) > 1 else 1
        skew, min_half_width = (0, 0) if is_difference else (abs((z**3).sum()), min_half_width)
        return cls(n, seed_var, sample_var, interaction_var, unit_count, df, skew, min_half_width)

    def compute_half_width(self, alpha: float = ALPHA) -> float:
        """Return the half-width of the two-sided confidence interval at the level `alpha`.

        Each source has its own t quantile, which keeps the coverage even with three seeds. The
        sampling quantile is widened to the longer side by a Cornish-Fisher term. At least half of
        the jackknife variance always counts, because a few seeds may agree by chance, and
        stratified folds do so by design.
        """
        seed_term = _compute_t_quantile(self.n - 1, alpha) ** 2 * self.seed_var if self.n > 1 else 0
        z = _compute_t_quantile(math.inf, alpha)
        t = _compute_t_quantile(self.df, alpha) + self.skew * (2 * z**2 + 1) / 6
        sample_term = t**2 * max(self.sample_var - self.interaction_var, 0)
        half_width = math.sqrt(max(seed_term + sample_term, t**2 * self.sample_var / 2))
        return max(half_width, self.min_half_width * math.log(alpha) / math.log(ALPHA))

    def compute_p_value(self, effect_size: float) -> float:
        """Return the `alpha` at which the half-width is `effect_size`, by bisection on its log."""
        low, high = -60.0, 0.0
        for _ in range(36):
            middle = (low + high) / 2
            includes_zero = self.compute_half_width(math.exp(middle)) > effect_size
            low, high = (middle, high) if includes_zero else (low, middle)
        return math.exp(high) if effect_size else 1.0

    def condition_on_seeds(self) -> Self:
        """Drop the seed terms, for a claim about the trained networks, not about their setting."""
        return replace(self, seed_var=0, interaction_var=0)

    def extrapolate_design(self, n: int, factor: float) -> Self:
        """Return the expected components for `n` seeds and `factor` times as many test units.

        The variance that all seeds share is taken to be at least its own standard error.
        Otherwise, the benefit of more seeds would be overestimated.
        """
        standard_error = self.sample_var * min(math.sqrt(2 / self.df), 1)
        shared_var = max(self.sample_var - self.interaction_var, standard_error)
        interaction_var = self.sample_var - shared_var
        pure_seed_var = max(self.seed_var - interaction_var, 0)
        interaction_var *= self.n / n / factor
        seed_var = pure_seed_var * self.n / n + interaction_var
        sample_var = shared_var / factor + interaction_var
        unit_count, df = round(self.unit_count * factor), self.df * factor
        design = type(self)(n, seed_var, sample_var, interaction_var, unit_count, df)
        return replace(design, min_half_width=self.min_half_width / factor)


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds, with its confidence intervals.

    Attributes:
        mean: The mean score.
        variance: The variance of `mean`.
        tolerance: The largest absolute value that counts as rounding error.
    """

    mean: float
    variance: VarianceComponents
    tolerance: float = 0

    @property
    def n(self) -> int:
        """The number of seeds."""
        return self.variance.n

    @property
    def ci95(self) -> float | None:
        """The half-width of the t interval over seeds. None for one seed."""
        seeds_only = VarianceComponents(self.n, self.variance.seed_var)
        return seeds_only.compute_half_width() if self.n > 1 else None

    @cached_property
    def ci95_full(self) -> float | None:
        """The half-width over seeds and test samples; for one seed, over the samples alone."""
        return self.variance.compute_half_width() if self.variance.unit_count else None

    @property
    def interval(self) -> float | None:
        """The half-width to display: `ci95_full` if available, otherwise `ci95`."""
        return self.ci95 if self.ci95_full is None else self.ci95_full


class Difference(Estimate):
    """A mean paired difference between two settings."""

    @cached_property
    def ci95_full(self) -> float | None:
        """None for one seed, whose interval would be mistaken for one about the settings."""
        return super().ci95_full if self.n > 1 else None

    @cached_property
    def p(self) -> float | None:
        """The two-sided p value, not corrected for multiple comparisons. None for one seed.

        Accuracies are discrete, so a few seeds can agree exactly by chance. The t test would then
        give p = 0, so the sign test is used if there is no variance.
        """
        if self.n == 1:
            return None
        standard_error = math.sqrt(self.variance.seed_var + self.variance.sample_var)
        if standard_error + self.variance.min_half_width > self.tolerance:
            return self.variance.compute_p_value(abs(self.mean))
        return 0.5 ** (self.n - 1) if abs(self.mean) > self.tolerance else 1.0


def compute_estimate(scores: Collection[Score]) -> Estimate | None:
    """Return the mean of one score per seed, or None if `scores` is empty."""
    if not scores:
        return None
    variance = VarianceComponents.from_scores(scores, is_difference=False)
    return Estimate(fmean(score.value for score in scores), variance)


def subtract_scores(scores: ScoresBySeed, reference: ScoresBySeed) -> dict[int, Score]:
    """Return `scores` minus `reference`, for each seed that both have."""
    return {seed: score - reference[seed] for seed, score in scores.items() if seed in reference}


def compute_paired_difference(scores: ScoresBySeed, reference: ScoresBySeed) -> Difference | None:
    """Estimate `scores` minus `reference`, paired by seed and sample. None if no seed is shared."""
    if not (differences := subtract_scores(scores, reference)):
        return None
    variance = VarianceComponents.from_scores(differences.values(), is_difference=True)
    tolerance = ROUNDING_TOLERANCE * max(abs(reference[seed].value) for seed in differences)
    return Difference(fmean(score.value for score in differences.values()), variance, tolerance)


def find_sufficient_design(
    variance: VarianceComponents, effect_size: float, alpha: float, max_seeds: int
) -> VarianceComponents | None:
    """Find seed and test unit counts that detect `effect_size` with probability `POWER`.

    More seeds alone are preferred. Otherwise the result has the fewest test units that suffice
    with a third of `max_seeds`, or failing that with `max_seeds`.

    Args:
        variance: The components observed so far.
        effect_size: The true absolute difference to detect.
        alpha: The significance level, after any correction for multiple comparisons.
        max_seeds: The largest seed count to consider.

    Returns:
        The expected components, whose `n` and `unit_count` are the design; None if none suffices.
    """
    seed_counts = [n for n in _list_round_numbers(max_seeds) if n > variance.n]
    factors = _list_round_numbers(10_000)[1:] if variance.unit_count else []
    candidates = [(1, n) for n in seed_counts]
    for seed_limit in (max(variance.n, max_seeds / 3), max_seeds):
        candidates += product(factors, [n for n in [variance.n, *seed_counts] if n <= seed_limit])
    for factor, n in candidates:
        design = variance.extrapolate_design(n, factor)
        standard_error = math.sqrt(design.seed_var + design.sample_var - design.interaction_var)
        if design.compute_half_width(alpha) + ndtri(POWER) * standard_error <= effect_size:
            return design
    return None


def _list_round_numbers(maximum: int) -> list[int]:
    numbers = (round(digits * 10**power) for power in range(5) for digits in (1, 1.5, 2, 3, 5, 7))
    return sorted({number for number in numbers if number <= maximum})


def _compute_t_quantile(df: float, alpha: float) -> float:
    return -float(stdtrit(df, alpha / 2))


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return the Holm-corrected `p_values`, which control the family-wise error rate."""
    corrected, running_max = [0.0] * len(p_values), 0.0
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        running_max = max(running_max, min(1.0, (len(p_values) - rank) * p_values[index]))
        corrected[index] = running_max
    return corrected


def rank_on_validation(
    scores: Sequence[Mapping[int, float]], diverged_counts: Sequence[int]
) -> list[int]:
    """Return the indices of the settings, best first, from their validation scores alone.

    A higher mean is better, and ties keep their order. Settings are first ordered by the fraction
    of their runs that diverged, which prevents survivorship bias.

    Args:
        scores: For each setting, its validation score by seed.
        diverged_counts: For each setting, the number of its runs that diverged.
    """
    effects = _estimate_seed_effects(scores)

    def get_sort_key(index: int) -> tuple[float, float]:
        if not (by_seed := scores[index]):
            return math.inf, 0
        adjusted_mean = fmean(by_seed.values()) - fmean([effects.get(seed, 0) for seed in by_seed])
        return diverged_counts[index] / (diverged_counts[index] + len(by_seed)), -adjusted_mean

    return sorted(range(len(scores)), key=get_sort_key)


def _estimate_seed_effects(scores: Sequence[Mapping[int, float]]) -> dict[int, float]:
    """Estimate each seed's offset, so that a setting gains nothing by lacking a difficult seed."""
    max_seed_count = max(map(len, scores))
    residuals: dict[int, list[float]] = {}
    for by_seed in scores:
        if by_seed and len(by_seed) == max_seed_count:
            mean = fmean(by_seed.values())
            for seed, score in by_seed.items():
                residuals.setdefault(seed, []).append(score - mean)
    return {seed: median(values) for seed, values in residuals.items()}
