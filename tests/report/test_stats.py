"""The statistics, checked against SciPy and against simulations with known parameters."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from reglab.analysis.statistics import (
    JackknifeInfluence,
    Score,
    apply_holm_correction,
    compute_estimate,
    compute_paired_difference,
    find_sufficient_design,
    rank_on_validation,
)
from reglab.report.verdict import build_verdict


def make_scores(scores):
    return dict(enumerate(map(Score, scores)))


def make_jackknife_scores(values, test_set="", step=0):
    """Return scores by seed with their jackknife, from `values` of shape (seeds, samples)."""
    n = values.shape[1]
    leave_one_out = (values.sum(1, keepdims=True) - values) / (n - 1)
    return {
        seed: Score(row.mean(), JackknifeInfluence.from_scores(test_set, n, jackknife, step))
        for seed, (row, jackknife) in enumerate(zip(values, leave_one_out, strict=True))
    }


@given(n=st.integers(2, 30), seed=st.integers(0, 1000))
def test_intervals_and_p_values_match_scipy(n, seed):
    a, b = np.random.default_rng(seed).normal(0.8, 0.02, (2, n))
    low, high = stats.ttest_1samp(a, 0).confidence_interval()
    assert compute_estimate(make_scores(a).values()).mean == pytest.approx((low + high) / 2)
    assert compute_estimate(make_scores(a).values()).ci95 == pytest.approx((high - low) / 2)

    expected = stats.ttest_rel(a, b)
    difference = compute_paired_difference(make_scores(a), make_scores(b))
    assert difference.p == pytest.approx(expected.pvalue)
    assert (difference.mean - difference.ci95, difference.mean + difference.ci95) == pytest.approx(
        tuple(expected.confidence_interval())
    )


def test_one_seed_has_no_interval_or_p_value():
    assert compute_estimate([Score(0.5)]).ci95 is None
    difference = compute_paired_difference(make_scores([0.75]), make_scores([0.5]))
    assert (difference.mean, difference.ci95, difference.p) == (0.25, None, None)


def test_only_shared_seeds_are_paired():
    difference = compute_paired_difference(
        make_scores([9, 2, 5]), {1: Score(1), 2: Score(2), 3: Score(-9)}
    )
    assert (difference.n, difference.mean) == (2, 2)
    assert compute_paired_difference({0: Score(1)}, {1: Score(1)}) is None


@pytest.mark.parametrize("n", [2, 5, 8])
def test_zero_variance_difference_uses_sign_test(n):
    reference = np.float32(np.arange(50, 50 + n) / 100)
    scores = np.float32(np.arange(51, 51 + n) / 100)
    difference = compute_paired_difference(
        make_scores(scores.tolist()), make_scores(reference.tolist())
    )
    assert difference.p == pytest.approx(stats.binomtest(n, n).pvalue)


def test_identical_scores_do_not_differ():
    assert (
        compute_paired_difference(make_scores([0.5, 0.7] * 5), make_scores([0.5, 0.7] * 5)).p == 1
    )


def test_holm_matches_worked_example():
    assert apply_holm_correction([0.01, 0.04, 0.03, 0.005]) == pytest.approx(
        [0.03, 0.06, 0.06, 0.02]
    )


@given(st.lists(st.floats(0, 1), max_size=8))
def test_holm_is_the_closure_of_bonferroni(p_values):
    for p, corrected in zip(p_values, apply_holm_correction(p_values), strict=True):
        tails = [
            [q for q in p_values if q >= threshold] for threshold in p_values if threshold <= p
        ]
        assert corrected == pytest.approx(min(1, max(len(tail) * min(tail) for tail in tails)))


@given(st.integers(0, 1000))
def test_settings_with_same_seeds_rank_by_mean(seed):
    scores = np.random.default_rng(seed).normal(size=(6, 4))
    order = rank_on_validation([dict(enumerate(row)) for row in scores], [0] * 6)
    assert order == np.argsort(-scores.mean(axis=1)).tolist()


def test_ranking_adjusts_for_missing_seeds():
    complete, incomplete = {0: 0.9, 1: 0.5}, {0: 0.85}
    assert rank_on_validation([incomplete, complete], [0, 0]) == [1, 0]


def test_diverged_and_empty_settings_rank_last():
    scores = [{}, {0: 0.99}, {0: 0.9, 1: 0.9}, {0: 0.1, 1: 0.1, 2: 0.1}]
    assert rank_on_validation(scores, [0, 2, 1, 0]) == [3, 2, 1, 0]


def simulate_sweeps(means, seeds, count):
    """Yield validation and test scores. Settings share seed noise, and splits share run noise."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        shape = len(means), seeds
        runs = np.c_[means] + rng.normal(0, 0.01, seeds) + rng.normal(0, 0.01, shape)
        yield runs + rng.normal(0, 0.003, (2, *shape))


@pytest.mark.parametrize(("settings", "seeds"), [(2, 2), (2, 5), (10, 3)])
def test_false_winner_rate_is_at_most_alpha(build_comparison, settings, seeds):
    comparisons = (
        build_comparison(*scores) for scores in simulate_sweeps([0.8] * settings, seeds, 1000)
    )
    winners = ["beats the baseline" in build_verdict(c).headline for c in comparisons]
    assert 0 < np.mean(winners) <= 0.05


def test_seed_intervals_have_nominal_coverage(build_comparison):
    covered = []
    for scores in simulate_sweeps([0.8, 0.83], 5, 2000):
        comparison = build_comparison(*scores)
        other = next(s for s in comparison.ranked if s is not comparison.baseline)
        mean, difference = other.get_estimate("test/acc"), comparison.get_difference(other)
        covered.append(
            [abs(mean.mean - 0.83) <= mean.ci95, abs(difference.mean - 0.03) <= difference.ci95]
        )
    assert np.mean(covered, axis=0) == pytest.approx([0.95, 0.95], abs=0.015)


def test_true_gain_is_detected_without_false_lead_over_equal_settings(build_comparison):
    verdicts = [
        build_verdict(build_comparison(*scores))
        for scores in simulate_sweeps([0.8, 0.9, 0.9, 0.9], 5, 1000)
    ]
    assert np.mean(["beats the baseline" in verdict.headline for verdict in verdicts]) > 0.99
    assert np.mean(["also beats" in verdict.detail for verdict in verdicts]) <= 0.05


def test_identical_seeds_reduce_to_paired_t_test_over_samples():
    a, b = np.random.default_rng(0).normal(0.8, 0.1, (2, 400))
    difference = compute_paired_difference(
        *(make_jackknife_scores(np.tile(x, (3, 1))) for x in (a, b))
    )
    expected = stats.ttest_rel(a, b)
    assert difference.ci95 == pytest.approx(0)
    assert difference.ci95_full == pytest.approx(
        np.ptp(expected.confidence_interval()) / 2, rel=0.002
    )
    assert difference.p == pytest.approx(expected.pvalue, rel=0.01)


@given(seeds=st.integers(2, 8), n=st.integers(2, 40), seed=st.integers(0, 1000))
def test_full_interval_contains_seed_interval_and_agrees_with_p(seeds, n, seed):
    a, b = np.random.default_rng(seed).random((2, seeds, n)) < [[[0.9]], [[0.7]]]
    difference = compute_paired_difference(
        make_jackknife_scores(a, step=1 / n), make_jackknife_scores(b, step=1 / n)
    )
    assert difference.ci95_full >= difference.ci95
    assert (difference.p < 0.05) == (abs(difference.mean) > difference.ci95_full)


def test_perfect_score_interval_follows_rule_of_three():
    estimate = compute_estimate(make_jackknife_scores(np.ones((5, 60)), step=1 / 60).values())
    exact = stats.binomtest(60, 60).proportion_ci(0.9)  # so one-sided, at 5%
    assert estimate.ci95_full == pytest.approx(1 - exact.low, rel=0.03)


def simulate_crossed_design(rng, seeds, n, gain=0.0, folds=1):
    """Simulate the accuracies of two settings, with sample, seed and interaction noise."""
    margins = rng.normal(size=(2, 1, folds, n)) * 0.4 + rng.normal(size=(folds, n))
    margins = margins[:, 0, np.arange(seeds) % folds] + rng.normal(0, 0.05, (2, seeds, 1))
    is_correct = margins + rng.normal(0, 0.3, margins.shape) + [[[1]], [[1 + gain]]] > 0
    scores = [
        [make_jackknife_scores(row[None], str(s % folds), 1 / n)[0] for s, row in enumerate(h)]
        for h in is_correct
    ]
    return [dict(enumerate(runs)) for runs in scores]


def compute_true_accuracy(gain):
    return stats.norm.cdf((1 + gain) / np.linalg.norm([1, 0.4, 0.05, 0.3]))


@pytest.mark.parametrize(
    ("seeds", "n", "folds"), [(3, 60, 1), (30, 60, 1), (5, 1000, 1), (5, 30, 5), (15, 30, 5)]
)
def test_full_intervals_have_nominal_coverage(seeds, n, folds):
    rng, covered = np.random.default_rng(0), []
    for _ in range(1000):
        first, second = simulate_crossed_design(rng, seeds, n, 0.2, folds)
        mean = compute_estimate(second.values())
        difference = compute_paired_difference(second, first)
        errors = (
            mean.mean - compute_true_accuracy(0.2),
            difference.mean - compute_true_accuracy(0.2) + compute_true_accuracy(0),
        )
        covered.append(np.abs(errors) <= [mean.ci95_full, difference.ci95_full])
    assert np.mean(covered, 0) == pytest.approx([0.96, 0.96], abs=0.03)


def test_many_seeds_do_not_inflate_false_positive_rate():
    rng = np.random.default_rng(0)
    differences = [
        compute_paired_difference(*simulate_crossed_design(rng, 30, 60)) for _ in range(600)
    ]
    assert np.mean([abs(d.mean) > d.ci95 for d in differences]) > 0.4  # over seeds alone
    assert np.mean([d.p < 0.05 for d in differences]) <= 0.06


def test_recommended_sample_size_reaches_target_power():
    rng = np.random.default_rng(0)
    effect_size = compute_true_accuracy(0.2) - compute_true_accuracy(0)
    pilots = [
        compute_paired_difference(*simulate_crossed_design(rng, 5, 150, 0.2)).variance
        for _ in range(21)
    ]
    designs = sorted(
        (find_sufficient_design(variance, effect_size, 0.05, 100) for variance in pilots),
        key=lambda d: d.unit_count,
    )
    design = designs[10]
    is_significant = [
        compute_paired_difference(*simulate_crossed_design(rng, design.n, design.unit_count, 0.2)).p
        < 0.05
        for _ in range(200)
    ]
    assert design.unit_count > 150
    assert 0.7 <= np.mean(is_significant) <= 0.97
