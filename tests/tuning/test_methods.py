import itertools
import math
from statistics import median

import pytest

from reglab.search.tuning.ranges import Range, Span
from reglab.search.tuning.request import TuneOptions
from reglab.search.tuning.samplers import TrialSampler
from reglab.search.tuning.trials import Trial, rank_trials

LR = Range("lr", (), Span(1e-4, 1, log=True))
L2 = Range("l2", ("0",), Span(1e-6, 1e-2, log=True))
DROPOUT = Range("dropout", (), Span(0, 0.8))
OPTIMIZER = Range("optimizer", ("sgd", "adam"))
LAYERS = Range("layers", (), Span(1, 3, is_integer=True))


def build_sampler(name, space, seed=0, sign=-1):
    options = {"trials": None, "seeds": 0, "prune": False, "warmup": 0, "space": {}}
    return TrialSampler(space, TuneOptions(method=name, startup=8, points=5, **options), seed, sign)


def run_search(sampler, score, budget):
    """Run up to `budget` trials. `score` returns None for values that diverge."""
    trials = []
    while len(trials) < budget and (values := sampler.propose_values(trials)):
        value = score(values)
        status = "diverged" if value is None else "finished"
        trials.append(Trial(number=len(trials) + 1, values=values, status=status, score=value))
    return trials


def compute_quadratic(values):
    """A quadratic with its minimum at lr=0.001 and dropout=0.6."""
    return (math.log10(float(values["lr"])) + 3) ** 2 + 25 * (float(values["dropout"]) - 0.6) ** 2


@pytest.mark.parametrize("name", ["tpe", "random", "grid"])
def test_seed_determines_trials(name):
    first, repeated, other = (
        run_search(build_sampler(name, [LR, DROPOUT], s), compute_quadratic, 10) for s in (0, 0, 1)
    )
    assert first == repeated != other


def test_random_search_is_log_uniform_and_disables_option_half_the_time():
    trials = run_search(build_sampler("random", [LR, L2, LAYERS]), lambda _: 0, 200)
    learning_rates = [float(trial.values["lr"]) for trial in trials]
    assert 1e-4 <= min(learning_rates) <= max(learning_rates) <= 1
    assert 80 < sum(lr < 0.01 for lr in learning_rates) < 120
    assert 80 < sum(trial.values["l2"] == "0" for trial in trials) < 120
    assert {trial.values["layers"] for trial in trials} == {"1", "2", "3"}


@pytest.mark.parametrize("sign", [1, -1])
def test_tpe_concentrates_near_optimum(sign):
    tpe = run_search(
        build_sampler("tpe", [LR, DROPOUT], sign=sign), lambda v: -sign * compute_quadratic(v), 40
    )
    random_trials = run_search(build_sampler("random", [LR, DROPOUT]), compute_quadratic, 40)
    assert (
        median(compute_quadratic(t.values) for t in tpe[20:])
        < median(compute_quadratic(t.values) for t in random_trials) / 3
    )


def test_tpe_avoids_diverging_region():
    trials = run_search(
        build_sampler("tpe", [LR, L2]), lambda v: None if float(v["lr"]) > 0.01 else 1, 40
    )
    assert sum(trial.status == "diverged" for trial in trials[20:]) <= 4  # random search expects 10


def test_tpe_learns_whether_to_disable_option():
    def count_disabled(sign):
        tpe = build_sampler("tpe", [LR, DROPOUT, L2])
        trials = run_search(tpe, lambda v: compute_quadratic(v) + sign * 10 * (v["l2"] == "0"), 30)
        return sum(trial.values["l2"] == "0" for trial in trials[10:])

    assert count_disabled(-1) >= 15
    assert count_disabled(+1) <= 5


@pytest.mark.parametrize("name", ["tpe", "random", "grid"])
def test_small_space_is_exhausted_without_duplicates(name):
    space = [OPTIMIZER, LAYERS, Range("batch_size", ("8", "16"))]
    tried = [
        tuple(t.values.values()) for t in run_search(build_sampler(name, space), lambda _: 0, 99)
    ]
    assert sorted(tried) == sorted(itertools.product(["sgd", "adam"], "123", ["8", "16"]))


def test_coordinate_search_cycles_until_no_improvement():
    def compute_coupled_quadratic(values):
        x, y = int(values["x"]), int(values["y"])
        return (x - y) ** 2 + 1.5 * (y - 4) ** 2

    space = [Range(key, tuple("01234")) for key in "xy"]
    trials = run_search(build_sampler("coordinate", space), compute_coupled_quadratic, 99)
    assert [trial.values for trial in trials[:5]] == [{"x": x, "y": "0"} for x in "01234"]
    # The first cycle ends at x=0, y=2.
    assert rank_trials(trials, -1)[0].values == {"x": "4", "y": "4"}
    assert len(trials) < 25


def test_coordinate_search_proposes_one_axis_then_waits_for_its_results():
    coordinate, trials = build_sampler("coordinate", [OPTIMIZER, DROPOUT]), []
    while values := coordinate.propose_values(trials):
        trials.append(Trial(number=len(trials) + 1, values=values))
    assert [trial.values["optimizer"] for trial in trials] == ["sgd", "adam"]
    trials[0].status, trials[1].status, trials[1].score = "diverged", "finished", 9
    assert coordinate.propose_values(trials) == {"optimizer": "adam", "dropout": "0"}
