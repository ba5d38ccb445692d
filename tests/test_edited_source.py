"""An edit to a formula changes training on every path: lone, stacked and graphed."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import reglab
from reglab.networks.mlp import MLP
from reglab.regularizers import gradients
from reglab.regularizers.weight_penalties import L1, L2, ProximalL1
from reglab.storage.directories import RunDirectory

import stock
from harness import ROOT, load_weights, read_config, train_run, train_stack

PENALTIES = "src/reglab/regularizers/weight_penalties.py"
DROPOUT = "src/reglab/networks/dropout.py"
EDITS = [
    (PENALTIES, "w.square().sum()", "w.pow(4).sum()"),
    (PENALTIES, "w.abs().sum()", "(w.abs() - 0.1).relu().sum()"),
    (PENALTIES, "step.weights.matrices[:-1]", "list(step.weights.by_layer.values())[1:]"),
    (DROPOUT, "keep.div_(1 - p)", "torch.full_like(keep, 1 - p)"),
    ("src/reglab/networks/mlp.py", "= x.flatten(1)", "= x.flatten(1).tanh()"),
]
# Options, the factor on each hidden layer, and the penalty of a plain loop with those edits.
CASES = {
    "mlp": ("", 1, lambda weights: 0),
    "l2": ("l2=0.3", 1, lambda weights: 0.3 * sum(w.pow(4).sum() for w in weights)),
    "l1": ("l1=0.01", 1, lambda weights: 0.01 * sum((w.abs() - 0.1).relu().sum() for w in weights)),
    "group_lasso": (
        "group_lasso=0.01",
        1,
        lambda weights: 0.01 * sum(w.norm(dim=1).sum() for w in weights[1:]),
    ),
    "small_masks": ("dropout=0.25", 0.75, lambda weights: 0),
    "packed_masks": ("dropout=0.25 hidden=[96] batch_size=97", 0.75, lambda weights: 0),
}
TRAIN_CASES = """
import json, sys
from reglab.speed import graphs
from harness import train_run, train_stack

replays, replay = [], graphs._Graph.replay
graphs._Graph.replay = lambda *args: replays.append(1) or replay(*args)
directories = {}
for name, options in json.loads(sys.argv[1]).items():
    stack = train_stack("stacked", *([*options, f"seed={seed}"] for seed in range(3)))
    runs = {"lone": train_run("lone", *options), "stacked": stack[0]}
    if sys.argv[2] == "cuda":
        runs["graphed"] = train_run("graphed", *options, "accelerator=cuda", "epochs=8")
        assert replays, name
        replays.clear()
    directories[name] = {path: str(run.path.resolve()) for path, run in runs.items()}
print(json.dumps(directories))
"""
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def train_edited_copy(directory, edits, options_by_case):
    for name in ("src", "conf"):
        shutil.copytree(ROOT / name, directory / name)
    for name, old, new in edits:
        text = (directory / name).read_text("utf-8")
        assert text.count(old) == 1
        (directory / name).write_text(text.replace(old, new), "utf-8")
    paths = [str(directory / "src"), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    output = subprocess.check_output(
        [sys.executable, "-c", TRAIN_CASES, json.dumps(options_by_case), device],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
    )
    return {
        (case, path): RunDirectory(Path(run))
        for case, runs in json.loads(output).items()
        for path, run in runs.items()
    }


@pytest.fixture(scope="module")
def edited_runs(tiny, tmp_path_factory):
    options = {name: [*tiny, "select=last", *case[0].split()] for name, case in CASES.items()}
    return train_edited_copy(tmp_path_factory.mktemp("edited"), EDITS, options)


@pytest.mark.parametrize("path", ["lone", "stacked", pytest.param("graphed", marks=needs_gpu)])
def test_edited_formulas_train_like_a_plain_loop(edited_runs, path):
    for case, (_, factor, penalty) in CASES.items():

        def compute_loss(network, x, y, factor=factor):
            x = x.tanh()
            for layer in network:
                x = layer(x) * (factor if isinstance(layer, nn.ReLU) else 1)
            return cross_entropy(x, y)

        run = edited_runs[case, path]
        assert run.read_result().stack == (3 if path == "stacked" else 1)
        expected = stock.ReferenceLoop(compute_loss, penalty).train_network(read_config(run))
        stock.assert_same_weights(load_weights(run), expected, 1e-4)


def test_deleting_the_rescaling_of_dropout_changes_training(tiny, tmp_path):
    options = [*tiny, "select=last", "dropout=0.5", "hidden=[96]", "batch_size=97"]
    edit = DROPOUT, "keep.div_(1 - p)", "keep"
    runs = train_edited_copy(tmp_path, [edit], {"dropout": options})
    stock.assert_same_run(runs["dropout", "stacked"], runs["dropout", "lone"])
    original = load_weights(train_run(tmp_path / "original", *options))
    with pytest.raises(AssertionError):
        stock.assert_same_weights(load_weights(runs["dropout", "lone"]), original, 1e-3)


def test_overriding_value_changes_training(tiny, tmp_path, monkeypatch):
    class Annealed(L2):
        """Equal to L2 during set-up, and not afterwards."""

        def value(self, weights):
            return super().value(weights) * (1 if weights.matrices[0].max() > 100 else 5)

    monkeypatch.setattr("reglab.regularizers.weight_penalties.Annealed", Annealed, raising=False)
    target = "reglab.regularizers.weight_penalties.Annealed"
    options = [*tiny, "select=last", f"+penalty.own={{_target_:{target},strength:0.01}}"]
    run = train_run(tmp_path, *options)
    loop = stock.ReferenceLoop(penalty=lambda ws: 0.05 * sum(w.square().sum() for w in ws))
    stock.assert_same_weights(load_weights(run), loop.train_network(read_config(run)))


@pytest.mark.parametrize("bias", [False, True])
def test_unedited_penalties_use_their_closed_forms(bias):
    weights = reglab.Weights(MLP(4, 1, [3]))
    assert gradients.find_closed_form(L2(0, bias), weights) is gradients.add_l2_gradient
    assert gradients.find_closed_form(L1(1e9, bias), weights) is gradients.add_l1_gradient


@pytest.mark.parametrize(
    "value",
    [
        lambda self, ws: self.strength / 2 * sum(w.square().sum() for w in ws.matrices),
        lambda self, ws: self.strength**2 * sum(w.square().sum() for w in ws.matrices),
        lambda self, ws: self.strength * sum(w.square().sum() for w in ws.matrices[:-1]),
        lambda self, ws: self.strength * sum(w.square().sum() for w in ws.select(True)),
        lambda self, ws: self.strength * sum(w.clamp(-5, 5).square().sum() for w in ws.matrices),
        lambda self, ws: self.strength * sum(w.relu().square().sum() for w in ws.matrices),
    ],
    ids=["half", "strength", "layers", "biases", "clamp", "sign"],
)
def test_no_closed_form_matches_a_variant_of_l2(monkeypatch, value):
    monkeypatch.setattr(L2, "value", value)
    assert gradients.find_closed_form(L2(1), reglab.Weights(MLP(4, 2, [3]))) is None


def test_proximal_l1_refuses_an_edited_formula(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(ProximalL1, "value", L2.value)
    result = train_run(tmp_path, *tiny, "l1=0.01", "l1_proximal=true").read_result()
    assert (result.status, "l1_proximal=false" in result.message) == ("failed", True)


def test_forward_of_an_update_rule_is_refused():
    with pytest.raises(TypeError, match=r"Custom\.forward would never be called"):
        type("Custom", (L2,), {"forward": lambda self, step: 0})


def test_editing_learner_forward_is_refused(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(reglab.Learner, "forward", lambda self, x: 2 * self.network(x))
    with pytest.raises(reglab.Refusal, match="forward"):
        train_run(tmp_path, *tiny)


def call_dropout_twice(self, x):
    return self.output(self.dropout1(self.dropout1(self.hidden1(x.flatten(1)).relu())))


def couple_layers(self, weights):
    return self.strength * torch.stack([w.square().sum() for w in weights.matrices]).prod()


@pytest.mark.parametrize(
    "edit", [(MLP, "forward", call_dropout_twice), (L2, "value", couple_layers)], ids=["mlp", "l2"]
)
def test_an_edit_that_cannot_be_stacked_trains_alone(tiny, tmp_path, monkeypatch, edit):
    monkeypatch.setattr(*edit)
    options = [*tiny, "hidden=[8]", "dropout=0.3", "l2=0.01"]
    with pytest.warns(UserWarning, match="twice|unit"):
        runs = train_stack(tmp_path / "stack", *([*options, f"seed={seed}"] for seed in range(3)))
    stock.assert_same_run(runs[0], train_run(tmp_path / "lone", *options))
