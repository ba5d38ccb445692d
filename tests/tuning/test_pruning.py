import pytest

from reglab.search.tuning.pruning import Pruner

FAST_CURVE = [0.7, 0.8, 0.8, 0.8, 0.8]
SLOW_CURVE = [0.2, 0.3, 0.4, 0.7, 0.9]


def get_pruning_epoch(scores, top_scores, warmup=0.4, sign=1):
    curves = [[(i / len(history), x) for i, x in enumerate(history, 1)] for history in top_scores]
    pruner = Pruner(curves, warmup, len(scores), "score", sign)
    rows = ({"epoch": epoch, "score": sign * x} for epoch, x in enumerate(scores, 1))
    return next((row["epoch"] for row in rows if pruner(row)), None)


@pytest.mark.parametrize("sign", [1, -1])
def test_weak_trial_is_pruned_after_warmup(sign):
    assert get_pruning_epoch([0.5] * 5, [FAST_CURVE], sign=sign) == 2
    assert get_pruning_epoch([0.5] * 5, [FAST_CURVE], warmup=0.7, sign=sign) == 4
    assert get_pruning_epoch([0.85] * 5, [FAST_CURVE], sign=sign) is None


def test_one_slow_top_trial_prevents_pruning_of_slow_trials():
    assert get_pruning_epoch(SLOW_CURVE, [FAST_CURVE] * 4) == 2
    assert get_pruning_epoch(SLOW_CURVE, [FAST_CURVE] * 4 + [SLOW_CURVE]) is None


def test_one_bad_validation_does_not_prune():
    assert get_pruning_epoch([0.7, 0.82, 0.1, 0.8, 0.8], [FAST_CURVE]) is None


def test_trial_is_not_pruned_at_last_epoch():
    assert get_pruning_epoch([0.2, 0.3, 0.4, 0.7, 0.7], [SLOW_CURVE]) is None


def test_trials_of_different_lengths_are_compared_at_same_progress():
    assert get_pruning_epoch([0.35] * 20, [SLOW_CURVE]) == 12


def test_nothing_is_pruned_without_top_trials():
    assert get_pruning_epoch([0.1] * 5, []) is None
