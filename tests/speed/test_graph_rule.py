"""When a step is replayed as a graph. The graph itself needs a GPU, so a stub replaces it."""

import random

import pytest
import torch
from lightning import Callback

from reglab.config.regularizers import REGULARIZERS
from reglab.networks.mlp import MLP
from reglab.speed import graphs
from reglab.training import trainer

from formulas import REGULARIZER_CASES
from harness import train_run


@pytest.fixture
def count_replays(tiny, tmp_path, monkeypatch):
    """A function that trains with the given options, and counts the replays in its 24 steps."""
    calls = []

    class GraphStub:
        def __init__(self, step, batch, module):
            self.step = step

        def replay(self, batch):
            calls.append(1)
            self.loss = self.step(batch, 0)
            return self.loss

        def assign_gradients(self):
            self.loss.backward()

    monkeypatch.setattr(graphs, "_Graph", GraphStub)
    monkeypatch.setattr(trainer, "_select_strategy", lambda _, device: graphs.GraphStrategy(device))

    def count_replays(*options):
        result = train_run(
            tmp_path, *tiny, "data.train_size=96", "epochs=8", *options
        ).read_result()
        assert result.status == "finished", result.message
        return len(calls)

    return count_replays


@pytest.mark.parametrize("name", REGULARIZER_CASES)
def test_built_in_regularizer_is_replayed_if_graphable(count_replays, name):
    expected = 21 if name not in REGULARIZERS or REGULARIZERS[name].graphable else 0
    assert (
        count_replays(
            *REGULARIZER_CASES[name].enabled_overrides, "scheduler=cosine", "patience=null"
        )
        == expected
    )


@pytest.mark.parametrize("scheduler", ["onecycle", "plateau"])
def test_muon_and_torch_schedulers_are_replayed(count_replays, scheduler):
    assert count_replays("optimizer=muon", f"scheduler={scheduler}") == 21


def test_lbfgs_disables_replay(count_replays):
    assert count_replays("optimizer._target_=torch.optim.LBFGS", "+optimizer.max_iter=2") == 0


def test_built_in_loss_is_replayed(count_replays):
    assert count_replays("class_weight=balanced", "loss=cross_entropy", "patience=99") == 21


@pytest.mark.parametrize(
    "option",
    [
        "+penalty.own={_target_:faults.Memory}",
        "+callback.own={_target_:faults.DiesOnce,epoch:99}",
        "+trainer.accumulate_grad_batches=2",
        "+schedule.dropout=[1,0]",
    ],
)
def test_option_with_python_side_effects_disables_replay(count_replays, option, monkeypatch):
    monkeypatch.setattr("reglab.training.saver.SAVE_INTERVAL", 3)  # restores what `DiesOnce` sets
    assert count_replays("dropout=0.5", option) == 0


CALLS = []


def count_in_attribute(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return x if self.calls < 10 else 2 * x


def count_in_global(self, x):
    CALLS.append(1)
    return x * (1 + 1 / len(CALLS))


def update_running_mean(self, x):
    self.mean = getattr(self, "mean", 0) * 0.9 + x.detach().mean()
    return x


def sample_in_python(self, x):
    return 2 * x if random.random() < 1e-9 else x


def branch_on_value(self, x):
    return 2 * x if x.max() > 1e9 else x


@pytest.mark.parametrize(
    "edit",
    [
        *(count_in_attribute, count_in_global, update_running_mean),
        *(sample_in_python, branch_on_value),
    ],
)
def test_mlp_edited_to_keep_state_disables_replay(count_replays, monkeypatch, edit):
    forward = MLP.forward
    monkeypatch.setattr(MLP, "forward", lambda self, x: forward(self, edit(self, x)))
    assert count_replays() == 0


def test_replay_stops_when_built_in_callback_changes_module(count_replays, monkeypatch):
    class Freeze(Callback):
        __module__ = "reglab.freeze"

        def on_train_epoch_start(self, trainer, pl_module):
            with torch.no_grad():
                pl_module.network.hidden1.requires_grad_(trainer.current_epoch < 3)

    monkeypatch.setattr("harness.Freeze", Freeze, raising=False)
    assert count_replays("+callback.own={_target_:harness.Freeze}") == 6
