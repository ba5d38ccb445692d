"""The examples of the pages on methods and on metrics, in a new project."""

import shlex

import numpy as np
import pytest
import torch
from sklearn.linear_model import PoissonRegressor
from torch.nn.functional import cross_entropy

import reglab
from reglab.config.overrides import normalize_override

import stock
from harness import interrupt_at_epoch, load_weights, read_config, read_doc_examples, train_run
from harness import run_cli as command

LINES = [line for page in ("methods.md", "metrics.md") for line in read_doc_examples(page, "sh")]


@pytest.mark.parametrize("line", LINES)
def test_example_has_an_effect_and_resumes_exactly(extended, tiny, tmp_path, line):
    base = [*tiny, "epochs=6", "lr=0.5", "momentum=0.5", "input_dropout=0.1"]
    options = [*base, *map(normalize_override, shlex.split(line)[2:])]
    plain, uninterrupted = (
        train_run(tmp_path / "plain", *base),
        train_run(tmp_path / "whole", *options),
    )
    interrupt_at_epoch(4, tmp_path / "cut", *options)
    epochs = []
    resumed = train_run(tmp_path / "cut", *options, on_row=lambda row: epochs.append(row["epoch"]))

    assert epochs == [4, 5, 6]
    assert (
        resumed.history.read_text()
        == uninterrupted.history.read_text()
        != plain.history.read_text()
    )
    assert resumed.read_result().metrics == uninterrupted.read_result().metrics
    for checkpoint in ("best", "last"):
        actual, expected = (
            load_weights(resumed, checkpoint),
            load_weights(uninterrupted, checkpoint),
        )
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    loss = uninterrupted.read_result().metrics["test/loss"]
    assert f"loss {loss:.4f}" in command("evaluate", uninterrupted.path, cwd=extended).stdout


def test_the_activation_penalty_warms_up(extended, tiny, tmp_path):
    run = train_run(tmp_path, *tiny, "select=last", "penalty=activation")
    strengths = iter(0.1 * np.minimum(np.linspace(0, 1, 16) / 0.25, 1))

    def loss(network, x, y):
        squares = network[:3](x).square().mean() + network[:5](x).square().mean()
        return cross_entropy(network(x), y) + next(strengths) * squares

    stock.assert_same_weights(
        load_weights(run), stock.ReferenceLoop(loss).train_network(read_config(run))
    )


def test_sam_uses_the_perturbed_gradient_and_decays_once(extended, tiny, tmp_path):
    run = train_run(tmp_path, *tiny, "select=last", "module=sam", "weight_decay=0.1")

    def loss(network, x, y):
        named = dict(network.named_parameters())
        gradients = torch.autograd.grad(cross_entropy(network(x), y), list(named.values()))
        norm = torch.cat([gradient.flatten() for gradient in gradients]).norm()
        moved = {k: named[k] + 0.05 * g / norm for k, g in zip(named, gradients, strict=True)}
        return cross_entropy(torch.func.functional_call(network, moved, x), y)

    expected = stock.ReferenceLoop(loss, before_step=lambda w: 0.99 * w).train_network(
        read_config(run)
    )
    stock.assert_same_weights(load_weights(run), expected)


def test_the_gradient_norm_is_the_length_of_a_step(extended, tiny, tmp_path):
    options = ["batch_size=97", "l2=0.1", "select=last", "callback=gradient_norm"]
    first, second = (train_run(tmp_path, *tiny, *options, f"epochs={epochs}") for epochs in (1, 2))
    step = torch.cat(
        [(w - load_weights(first)[name]).flatten() for name, w in load_weights(second).items()]
    )
    assert second.read_history()[1]["gradient_norm"] == pytest.approx(
        step.norm().item() / 0.1, rel=1e-4
    )


def test_count_task_matches_poisson_regression(extended, tmp_path):
    random = np.random.default_rng(0)
    x = random.normal(size=(300, 2))
    y = random.poisson(np.exp(x @ [0.5, -0.3] + 1))
    np.savez(tmp_path / "a.npz", x=x, y=y, x_val=x, y_val=y, x_test=x, y_test=y)
    data = {"name": "arrays", "root": tmp_path / "a.npz", "task": "counts", "adapt": False}
    options = {"hidden": [], "lr": 0.1, "batch_size": 300, "epochs": 100, "select": "last"}
    run = reglab.train(options, data=data, out=tmp_path / "out", quiet=True)
    rates = PoissonRegressor(alpha=0, tol=1e-9).fit(x, y).predict(x)
    np.testing.assert_allclose(
        reglab.load_model(run.folder).predict(x).mean[:, 0], rates, rtol=1e-3
    )
    assert (
        f"mae {abs(rates - y).mean():.3f}"[:-1]
        in command("evaluate", run.folder, cwd=extended).stdout
    )


def test_a_network_from_torchvisions_factory(extended, tmp_path):
    x = np.random.default_rng(0).integers(256, size=(24, 3, 8, 8), dtype=np.uint8)
    np.savez(tmp_path / "a.npz", x=x, y=np.arange(24) % 3)
    options = ["data=arrays", f"data.root='{tmp_path}/a.npz'", "model=resnet18", "epochs=1"]
    run = train_run(tmp_path / "out", *options, "lr=1e-4", "penalty=activation", "logger=none")
    assert run.read_result().metrics["penalty/activation"] == 0  # it warms up from the one step
    assert reglab.load_model(run.path).predict(x).mean.shape == (24, 3)


def test_scheduled_and_learned_values_score_as_in_evaluate(extended, tiny, tmp_path):
    (extended / "own.py").write_text("""
import torch
class Net(torch.nn.Linear):
    def __init__(self, in_features, out_features, scale):
        super().__init__(in_features, out_features)
        self.scale = scale
    def forward(self, x): return self.scale * super().forward(x.flatten(1))
class Loss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.heat = torch.nn.Parameter(torch.ones(()))
    def forward(self, outputs, y): return torch.nn.functional.cross_entropy(self.heat * outputs, y)
""")
    (extended / "conf/model/own.yaml").write_text("{_target_: own.Net, scale: 2.0}")
    (extended / "conf/loss/own.yaml").write_text("_target_: own.Loss")
    options = ["model=own", "loss=own", "hidden=null", "+schedule.model.scale=[1,0]"]
    run = train_run(tmp_path, *tiny, *options)
    for split in ("val", "test"):
        scored = command("evaluate", run.path, "--split", split, cwd=extended).stdout
        assert f"loss {run.read_result().metrics[f'{split}/loss']:.4f}" in scored
