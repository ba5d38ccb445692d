"""One suite over every case in `formulas.REGULARIZER_CASES`."""

import pytest
import torch

from reglab.execution.stacking.planning import is_stackable

import stock
from formulas import DETERMINISTIC_CASES, REGULARIZER_CASES
from harness import interrupt_at_epoch, load_weights, read_config, run_sweep, train_run, train_stack


@pytest.fixture(scope="module", params=REGULARIZER_CASES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def options(name, tiny):
    return [*tiny, "select=last", *REGULARIZER_CASES[name].enabled_overrides]


@pytest.fixture(scope="module")
def run(options, tmp_path_factory):
    return train_run(tmp_path_factory.mktemp("run"), *options)


def test_regularizer_matches_its_formula(name, run):
    torch.manual_seed(0)
    REGULARIZER_CASES[name].check(read_config(run), load_weights(run))


@pytest.fixture(scope="module")
def disabled_run(name, tiny, tmp_path_factory):
    case = REGULARIZER_CASES[name]
    return train_run(
        tmp_path_factory.mktemp("off"), *tiny, "select=last", *case.format_overrides(case.zero)
    )


def load_output_layer(run):
    return next(
        w for name, w in load_weights(run).items() if name.endswith("network.output.weight")
    )


def compute_distance(run, other):
    return (load_output_layer(run) - load_output_layer(other)).norm().item()


def test_formula_check_fails_when_disabled(name, disabled_run):
    torch.manual_seed(0)
    with pytest.raises((AssertionError, AttributeError, KeyError, ValueError)):
        REGULARIZER_CASES[name].check(read_config(disabled_run), load_weights(disabled_run))


def test_only_zero_strength_equals_the_baseline(name, run, disabled_run):
    config = read_config(disabled_run)
    if not config.dropout:  # which R-Drop needs, and whose masks a stock loop draws otherwise
        baseline = stock.ReferenceLoop(optimizer=lambda p: torch.optim.SGD(p, 0.1, config.momentum))
        stock.assert_same_weights(load_weights(disabled_run), baseline.train_network(config), 1e-6)
    assert compute_distance(run, disabled_run) > 1e-4


def test_evaluation_is_unaffected(run):
    config, metrics = read_config(run), run.read_result().metrics
    data, state = stock.build_data_module(config), load_weights(run)
    snapshots = {name: w for name, w in state.items() if ".snapshots." in name}
    networks = [
        stock.build_stock_network(config, data, tensors)
        for tensors in (state, snapshots)
        if tensors
    ]
    for split in ("train", "val", "test"):
        loss, accuracy = stock.score_split(networks, data, split)
        assert metrics[f"{split}/loss"] == pytest.approx(loss, rel=1e-5)
        assert metrics[f"{split}/acc"] == accuracy


def test_resume_is_exact(options, run, tmp_path):
    assert interrupt_at_epoch(4, tmp_path, *options).read_result().epochs_run == 3
    epochs = []
    resumed = train_run(tmp_path, *options, on_row=lambda row: epochs.append(row["epoch"]))
    assert epochs == [4]
    assert resumed.history.read_text() == run.history.read_text()
    stock.assert_same_weights(load_weights(resumed), load_weights(run), tolerance=0)


def test_two_ranks_match_one(name, options, run, disabled_run, tmp_path):
    (distributed,) = run_sweep(tmp_path, [*options, "devices=2"])
    result = distributed.read_result()
    assert result.status == "finished", result.message
    if name in DETERMINISTIC_CASES:
        stock.assert_same_weights(load_weights(distributed), load_weights(run))
        for actual, lone_row in zip(distributed.read_history(), run.read_history(), strict=True):
            assert actual == pytest.approx(lone_row, rel=1e-4, abs=1e-6)
    else:  # other draws, which take it about as far from the run without the method
        assert (
            1 / 3
            < compute_distance(distributed, disabled_run) / compute_distance(run, disabled_run)
            < 3
        )


@pytest.mark.filterwarnings("error:stacking failed")
def test_stacked_run_matches_lone_run_and_is_reproducible(name, options, run, tmp_path):
    if not is_stackable(read_config(run)):
        pytest.skip("it is declared to run alone")
    case = REGULARIZER_CASES[name]
    # Stacks keep apart what differs in its layers, or in the shape of its targets.
    other = (
        ["seed=2"]
        if name in ("batch_norm", "layer_norm", "skip", "mixup", "cutmix")
        else case.format_overrides(case.zero)
    )
    jobs = [[*options, "seed=1"], options, [*options, *other]]
    (_, actual, last), (_, repeated, _) = (
        train_stack(tmp_path / directory, *jobs) for directory in "ab"
    )
    assert (actual.read_result().stack, actual.history.read_text()) == (
        3,
        repeated.history.read_text(),
    )
    stock.assert_same_run(last, train_run(tmp_path / "alone", *jobs[2]))
    stock.assert_same_run(actual, run)
