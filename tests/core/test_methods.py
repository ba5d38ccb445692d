"""The `Step` that a custom penalty gets, and scheduled strengths."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import reglab
from reglab.config.regularizers import REGULARIZERS
from reglab.networks.introspection import HiddenLayers

import stock
from formulas import REGULARIZER_CASES
from harness import interrupt_at_epoch, load_weights, read_config, train_run

SCHEDULABLE = [
    name for name in REGULARIZER_CASES if name in REGULARIZERS and REGULARIZERS[name].schedulable
]


@pytest.fixture
def record_steps(tiny, tmp_path, monkeypatch):
    """Trains with a penalty that records `inspect_step(step)` for each step."""

    def record_steps(inspect_step, *options):
        values = []
        penalty_class = type(
            "Spy", (reglab.Penalty,), {"forward": lambda _, s: values.append(inspect_step(s)) or 0}
        )
        monkeypatch.setattr("harness.Spy", penalty_class, raising=False)
        result = train_run(
            tmp_path, *tiny, "+penalty.spy={_target_:harness.Spy}", *options
        ).read_result()
        assert result.status == "finished", result.message
        return values

    return record_steps


def test_step_has_epoch_and_progress(record_steps):
    epochs, progress = zip(*record_steps(lambda step: (step.epoch, step.progress)), strict=True)
    assert epochs == tuple(np.repeat([1, 2, 3, 4], 4))
    assert progress == pytest.approx(np.linspace(0, 1, 16))


def test_activations_come_before_dropout(record_steps):
    def inspect_step(step):
        expected = step.network.hidden1(step.inputs.flatten(1)).relu()
        first, second = step.activations
        return torch.equal(first, expected), second.shape[1], second.requires_grad

    assert set(record_steps(inspect_step, "dropout=0.5")) == {(True, 12, True)}


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.first, self.squash = nn.Linear(3, 2), nn.Linear(4, 3), nn.Sigmoid()

    def forward(self, x):
        return self.squash(self.last(functional.relu(self.first(x))))


def test_activations_are_found_in_custom_networks():
    x, custom = torch.randn(5, 4), Functional()
    stack = nn.Sequential(custom.first, nn.ReLU(), nn.Dropout(), custom.last, nn.Tanh())
    for network in (custom, stack):
        with HiddenLayers(network).record_activations() as activations:
            network(x)
        torch.testing.assert_close(activations, [custom.first(x).relu()])


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [
        ("[1,0]", np.linspace(1, 0, 16)),
        ("[0,1,1,1]", np.minimum(np.arange(16) / 5, 1)),
        ("cosine", (1 + np.cos(np.pi * np.arange(16) / 16)) / 2),
    ],
)
def test_dropout_follows_its_schedule_in_every_layer(record_steps, schedule, factors):
    def get_probabilities(step):
        return step.network.dropout1.p, step.network.dropout2.p, step.network.input_dropout.p

    values = record_steps(
        get_probabilities, "dropout=[0.2,0.5]", "input_dropout=0.1", f"+schedule.dropout={schedule}"
    )
    np.testing.assert_allclose(values, np.c_[0.2 * factors, 0.5 * factors, np.full(16, 0.1)])


def test_a_scheduled_penalty_trains_like_a_plain_loop(tiny, tmp_path):
    run = train_run(tmp_path, *tiny, "select=last", "l2=0.05", "+schedule.l2=[0,1]")
    strengths = iter(np.linspace(0, 0.05, 16))
    loop = stock.ReferenceLoop(
        penalty=lambda ws: next(strengths) * sum(w.square().sum() for w in ws)
    )
    stock.assert_same_weights(load_weights(run), loop.train_network(read_config(run)))
    assert [row["schedule/l2"] for row in run.read_history()] == pytest.approx(
        [4 / 15, 8 / 15, 12 / 15, 1]
    )


@pytest.mark.parametrize(
    ("options", "option"),
    [
        *((REGULARIZER_CASES[name].enabled_overrides, name) for name in SCHEDULABLE),
        (REGULARIZER_CASES["crop"].enabled_overrides, "augment.crop.padding"),
    ],
    ids=[*SCHEDULABLE, "crop"],
)
def test_schedule_factor_0_disables_the_regularizer(tiny, tmp_path, options, option):
    base = [*tiny, "select=last", *(word for word in options if not word.startswith(f"{option}="))]
    disabled = train_run(tmp_path, *base, f"{option}=0")
    run = train_run(tmp_path, *base, *options, f"+schedule.{option}=[0,0]")
    networks = {name: w for name, w in load_weights(run).items() if name.startswith("network.")}
    stock.assert_same_weights(networks, load_weights(disabled), 1e-6)


def test_a_scheduled_augmentation_changes_at_every_step_and_resumes(tiny, tmp_path, record_steps):
    options = ["input_noise=100", "+schedule.input_noise=[0,1]", "data.train_size=96", "lr=1e-9"]
    stds = record_steps(lambda step: step.inputs.std().item(), *options)
    np.testing.assert_allclose(stds, np.hypot(1, np.linspace(0, 100, 12)), rtol=0.08)
    interrupt_at_epoch(3, tmp_path / "cut", *tiny, *options)
    resumed, uninterrupted = (
        train_run(tmp_path / name, *tiny, *options) for name in ("cut", "whole")
    )
    assert resumed.history.read_text() == uninterrupted.history.read_text()


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("+schedule.lr=[1,0]", "use the option `scheduler` for lr"),
        ("+schedule.batch_norm=[1,0]", "is not a schedulable strength"),
        ("+schedule.l2=[0,2]", "factors from 0 to 1"),
        ("+schedule.l2=cosin", "schedule.l2: .*cosin"),
        ("+schedule.penalty.mine.strength=[0,1]", "penalty.mine is not in this run"),
        ("+schedule.module.rho=[0,1]", "has no numeric attribute rho"),
    ],
)
def test_invalid_schedule_is_refused(tiny, tmp_path, option, message):
    with pytest.raises(reglab.Refusal, match=message):
        train_run(tmp_path, *tiny, option)


@pytest.mark.parametrize("base", [reglab.Augmentation, reglab.Noise])
def test_custom_augmentation_gets_one_batch_per_call(base):
    sizes = []
    custom = type("Own", (base,), {"forward": lambda _, x: sizes.append(len(x)) or x})
    source = reglab.Source(reglab.Samples(np.zeros((100, 2)), np.zeros(100)))
    batches = reglab.DataModule(source, 32, [custom()]).train_dataloader()
    assert [len(sizes) for _ in itertools.islice(batches, 3)] == [1, 2, 3]
    assert sizes == [32, 32, 6]


@pytest.mark.parametrize(("accumulate", "expected_step"), [(1, 6), (2, 3), (4, 2)])
def test_divergence_message_counts_optimizer_steps(
    tiny, tmp_path, monkeypatch, accumulate, expected_step
):
    batch_numbers = itertools.count(1)
    methods = {"forward": lambda *_: float("nan") if next(batch_numbers) >= 6 else 0.0}
    monkeypatch.setattr("harness.Fault", type("Fault", (reglab.Penalty,), methods), raising=False)
    options = ["+penalty.fault={_target_:harness.Fault}", "val_every=4"]
    run = train_run(tmp_path, *tiny, *options, f"+trainer.accumulate_grad_batches={accumulate}")
    assert f"at step {expected_step}," in run.read_result().message
