"""torch's optimisers and schedulers from YAML files, against a plain PyTorch loop."""

import inspect
import shlex
from functools import partial

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler as lrs

import reglab
from reglab import Learner, Refusal
from reglab.config.compose import compose_configs
from reglab.config.overrides import create_parser, expand_sweep, normalize_override
from reglab.execution.stacking.planning import is_stackable
from reglab.optim.groups import GroupedOptimizer, ParameterGroup
from reglab.optim.muon import MuonWithAdamW, find_hidden_matrices
from reglab.sweeps.applicability import filter_applicable_configs
from reglab.sweeps.continuation import extend_shorter_runs
from reglab.sweeps.planning import Planner
from reglab.training.preflight import run_preflight

import stock
from harness import (
    interrupt_at_epoch,
    load_weights,
    plan_jobs,
    read_config,
    read_doc_examples,
    run_sweep,
    train_run,
)

EPOCHS, STEPS = 6, 24  # of `options`
PREFIX = "torch.optim.lr_scheduler."


@pytest.fixture
def options(tiny):
    return [*tiny, f"epochs={EPOCHS}", "select=last", "shrinkage=false", "logger=none"]


@pytest.fixture
def write_choice(tmp_path, monkeypatch):
    """Write `conf/GROUP/mine.yaml` in a project, and return the override that selects it."""
    monkeypatch.chdir(tmp_path)

    def write_choice(group, target, **arguments):
        file = tmp_path / "conf" / group / "mine.yaml"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(yaml.safe_dump({"_target_": target, **arguments}, sort_keys=False))
        return f"{group}=mine"

    return write_choice


def build_sgd(network):
    return [optim.SGD(network.parameters(), lr=0.1)]


def train_plain_loop(
    run, build_optimizers=build_sgd, build_scheduler=None, interval="step", **keys
):
    """Return the final weights, and the first group's lr after each epoch."""
    config = read_config(run)
    data = stock.build_data_module(config)
    network = stock.build_stock_network(config, data)
    optimizers = build_optimizers(network)
    schedulers = list(map(build_scheduler, optimizers)) if build_scheduler else []
    batches, lr_history = data.train_dataloader(), []

    def compute_loss(x, y):
        network.zero_grad()
        loss = cross_entropy(network(x), y)
        loss += keys.get("l2", 0) * sum(
            w.square().sum() for w in stock.get_weight_matrices(network)
        )
        loss.backward()
        if "max_norm" in keys:
            nn.utils.clip_grad_norm_(network.parameters(), keys["max_norm"])
        return loss

    for epoch in range(config.epochs):
        batches.get_epoch = lambda epoch=epoch: epoch
        for x, y in batches:
            optimizers[0].step(partial(compute_loss, x, y))
            for optimizer in optimizers[1:]:
                optimizer.step()
            for scheduler in schedulers * (interval == "step"):
                scheduler.step()
        for scheduler in schedulers * (interval == "epoch"):
            scheduler.step()
        if interval in ("loss", "acc") and (epoch + 1) % config.val_every == 0:
            schedulers[0].step(stock.score_split(network, data, "val")[interval == "acc"])
        lr_history.append(optimizers[0].param_groups[0]["lr"])
    return list(network.state_dict().values()), lr_history


def train_with_resume(out, *overrides):
    """Train a run, and assert that an interrupted copy of it ends the same, bit for bit."""
    whole = train_run(out / "whole", *overrides)
    assert whole.read_result().status == "finished", whole.read_result().message
    interrupt_at_epoch(4, out / "resumed", *overrides)
    resumed = train_run(out / "resumed", *overrides)
    assert resumed.read_history() == whole.read_history()
    torch.testing.assert_close(load_weights(resumed), load_weights(whole), rtol=0, atol=0)
    return whole


def assert_matches_loop(run, *arguments, tolerance=2e-5, **keys):
    weights, lr_history = train_plain_loop(run, *arguments, **keys)
    stock.assert_same_weights(load_weights(run), weights, tolerance)
    rows = run.read_history()
    expected = [lr_history[int(row["epoch"]) - 1] for row in rows]
    assert [row["lr"] for row in rows] == pytest.approx(expected, rel=1e-5)


def list_subclasses(module, base):
    return {n for n, c in vars(module).items() if inspect.isclass(c) and issubclass(c, base)}


OPTIMIZERS = list_subclasses(optim, optim.Optimizer) - {"Optimizer", "Muon", "SparseAdam", "LBFGS"}


@pytest.mark.parametrize("name", sorted(OPTIMIZERS))
def test_optimizer_matches_plain_loop(options, tmp_path, write_choice, name):
    choice = write_choice("optimizer", f"torch.optim.{name}", _partial_=True)
    run = train_with_resume(tmp_path, *options, choice, "lr=0.01")
    no_decay = {"weight_decay": 0} if name == "AdamW" else {}
    assert_matches_loop(run, lambda n: [getattr(optim, name)(n.parameters(), 0.01, **no_decay)])


@pytest.mark.parametrize("line_search", [None, "strong_wolfe"])
def test_lbfgs_minimizes_the_penalized_loss(options, tmp_path, write_choice, line_search):
    arguments = {"max_iter": 3, "line_search_fn": line_search}
    choice = write_choice("optimizer", "torch.optim.LBFGS", **arguments)
    overrides = ["hidden=[]", "batch_size=128", "l2=0.05", "lr=1"]
    run = train_with_resume(tmp_path, *options, choice, *overrides)
    assert_matches_loop(
        run, lambda n: [optim.LBFGS(n.parameters(), **arguments)], l2=0.05, tolerance=2e-4
    )


class SparseNetwork(nn.EmbeddingBag):
    def __init__(self, out_features):
        super().__init__(128, out_features, sparse=True)

    def forward(self, x):
        return super().forward(2 * torch.arange(64) + (x.flatten(1) > 0))


def test_sparse_adam_trains_sparse_embeddings(tiny, tmp_path, write_choice, monkeypatch):
    monkeypatch.setattr("harness.SparseNetwork", SparseNetwork, raising=False)
    choices = write_choice("optimizer", "torch.optim.SparseAdam")
    choices = choices, write_choice("model", "harness.SparseNetwork")
    overrides = [option for option in tiny if not option.startswith(("hidden", "dropout"))]
    rows = train_with_resume(tmp_path, *overrides, *choices, "epochs=6").read_history()
    assert rows[-1]["train/loss"] < rows[0]["train/loss"]


def build_muon_and_adamw(network, **shared):
    *hidden, _ = stock.get_weight_matrices(network)
    others = [p for p in network.parameters() if not any(p is w for w in hidden)]
    shared = {"lr": 0.01, "weight_decay": 0} | shared
    muon = optim.Muon(hidden, adjust_lr_fn="match_rms_adamw", **shared)
    return [muon, optim.AdamW(others, **shared)]


@pytest.mark.parametrize(
    ("overrides", "keys"),
    [
        ([], {}),
        (["+trainer.gradient_clip_val=0.05"], {"max_norm": 0.05}),
        (["scheduler=cosine"], {"build_scheduler": partial(lrs.CosineAnnealingLR, T_max=STEPS)}),
        (
            ["scheduler=onecycle", "scheduler.cycle_momentum=true"],
            {"build_scheduler": partial(lrs.OneCycleLR, max_lr=0.01, total_steps=STEPS)},
        ),
    ],
)
def test_muon_matches_two_stock_optimizers(options, tmp_path, overrides, keys):
    run = train_with_resume(tmp_path, *options, "optimizer=muon", "lr=0.01", *overrides)
    # Muon computes in bfloat16, which magnifies a difference in rounding.
    assert_matches_loop(run, build_muon_and_adamw, tolerance=2e-3 if overrides else 2e-5, **keys)


def test_muon_resumes_with_regularizers(options, tmp_path):
    overrides = ["ema=0.9", "sam=0.05", "weight_decay=0.1", "dropout=0.2", "beta2=0.9", "lr=auto"]
    config = read_config(train_with_resume(tmp_path, *options, "optimizer=muon", *overrides))
    assert (config.lr, config.momentum) == (0.003, 0.95)


def test_muon_on_two_ranks_matches_two_stock_optimizers(options, tmp_path):
    """One epoch, as bfloat16 magnifies the rounding of the all-reduce with every step."""
    (run,) = run_sweep(tmp_path, [*options, "optimizer=muon", "lr=0.01", "devices=2", "epochs=1"])
    assert_matches_loop(run, build_muon_and_adamw, tolerance=2e-4)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_muon_updates_a_kernel_as_a_matrix(memory_format):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Linear(4, 2)).to(memory_format=memory_format)
    kernel = network[0].weight
    matrix = kernel.detach().flatten(1).clone()
    optimizer = MuonWithAdamW(network.parameters(), network, 0.1)
    expected = optim.Muon([matrix], 0.1, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        kernel.grad = torch.randn_like(kernel)
        matrix.grad = kernel.grad.flatten(1)
        optimizer.step()
        expected.step()
    assert torch.equal(kernel.flatten(1), matrix)


def test_embeddings_and_the_output_layer_are_not_hidden_matrices():
    encoder = nn.TransformerEncoderLayer(4, 1, 8)
    network = nn.ModuleDict({"tokens": nn.Embedding(5, 4), "e": encoder, "head": nn.Linear(4, 2)})
    assert set(find_hidden_matrices(network)) == {p for p in encoder.parameters() if p.ndim == 2}


def halve_lr(epoch):
    return 0.5**epoch


def build_entry(name, **arguments):
    return {"_target_": PREFIX + name, **arguments}


HALVE_LR = {"_target_": "harness.halve_lr", "_partial_": True}
WARMUP = build_entry("LinearLR", start_factor=0.1, total_iters="25%")
# By class: the YAML file's keys, the arguments that a plain loop passes, and its interval.
SCHEDULERS = {
    "StepLR": ({"step_size": 2, "_partial_": True}, {"step_size": 2}, "epoch"),
    "MultiStepLR": ({"milestones": ["50%", 5]}, {"milestones": [3, 5]}, "epoch"),
    "ExponentialLR": ({"gamma": 0.9, "interval": "step"}, {"gamma": 0.9}, "step"),
    "ConstantLR": ({}, {}, "epoch"),
    "LinearLR": ({"total_iters": "100%", "interval": "step"}, {"total_iters": STEPS}, "step"),
    "PolynomialLR": ({"total_iters": "${epochs}"}, {"total_iters": EPOCHS}, "epoch"),
    "CosineAnnealingLR": ({}, {"T_max": EPOCHS}, "epoch"),
    "CosineAnnealingWarmRestarts": ({"T_0": 2, "T_mult": 2}, {"T_0": 2, "T_mult": 2}, "epoch"),
    "LambdaLR": ({"lr_lambda": HALVE_LR}, {"lr_lambda": halve_lr}, "epoch"),
    "MultiplicativeLR": ({"lr_lambda": HALVE_LR}, {"lr_lambda": halve_lr}, "epoch"),
    "OneCycleLR": ({"max_lr": 0.2}, {"max_lr": 0.2, "total_steps": STEPS}, "step"),
    "CyclicLR": (
        {"max_lr": 0.2, "step_size_up": 5},
        {"base_lr": 0.1, "max_lr": 0.2, "step_size_up": 5},
        "step",
    ),
    "ReduceLROnPlateau": (
        {"monitor": "val/loss", "mode": "min", "patience": 1, "threshold": 0.5},
        {"patience": 1, "threshold": 0.5},
        "loss",
    ),
    "SequentialLR": (
        {
            "schedulers": [WARMUP, build_entry("CosineAnnealingLR")],
            "milestones": ["25%"],
            "interval": "step",
        },
        lambda o: {
            "schedulers": [lrs.LinearLR(o, 0.1, total_iters=6), lrs.CosineAnnealingLR(o, 18)],
            "milestones": [6],
        },
        "step",
    ),
    "ChainedScheduler": (
        {"schedulers": [WARMUP, build_entry("ExponentialLR", gamma=0.8)]},
        lambda o: {"schedulers": [lrs.LinearLR(o, 0.1, total_iters=2), lrs.ExponentialLR(o, 0.8)]},
        "epoch",
    ),
}


def test_every_scheduler_class_has_a_case():
    classes = list_subclasses(lrs, lrs.LRScheduler) - {"LRScheduler", "_LRScheduler"}
    assert classes == SCHEDULERS.keys()


@pytest.fixture
def select_scheduler(write_choice, monkeypatch):
    """Return the override for a case of `SCHEDULERS`, and the arguments of `train_plain_loop`."""
    monkeypatch.setattr("harness.halve_lr", halve_lr, raising=False)

    def select_scheduler(name):
        keys, arguments, interval = SCHEDULERS[name]

        def build_scheduler(optimizer):
            values = arguments(optimizer) if callable(arguments) else arguments
            return getattr(lrs, name)(optimizer=optimizer, **values)

        choice = write_choice("scheduler", PREFIX + name, **keys)
        return choice, (build_sgd, build_scheduler, interval)

    return select_scheduler


@pytest.mark.parametrize("name", SCHEDULERS)
def test_scheduler_matches_plain_loop(options, tmp_path, select_scheduler, name):
    choice, arguments = select_scheduler(name)
    run = train_with_resume(tmp_path, *options, choice)
    assert_matches_loop(run, *arguments)
    assert len({row["lr"] for row in run.read_history()}) > 1


class ManualLearner(Learner):
    def __init__(self, **parts):
        super().__init__(**parts)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()


class SteppingLearner(ManualLearner):
    def on_train_epoch_end(self):
        self.lr_schedulers().step()


@pytest.mark.parametrize(
    ("module", "name"),
    [
        *((ManualLearner, name) for name in ("StepLR", "OneCycleLR", "ReduceLROnPlateau")),
        (SteppingLearner, "ChainedScheduler"),
    ],
)
def test_manual_optimization_steps_scheduler_once(
    options, tmp_path, select_scheduler, monkeypatch, module, name
):
    monkeypatch.setattr("harness.Module", module, raising=False)
    choice, arguments = select_scheduler(name)
    run = train_with_resume(tmp_path, *options, choice, "module._target_=harness.Module")
    stock.assert_same_weights(load_weights(run), train_plain_loop(run, *arguments)[0])


def test_onecycle_peaks_at_lr_and_keeps_momentum(options, tmp_path):
    run = train_with_resume(tmp_path, *options, "scheduler=onecycle", "momentum=0.5")
    scheduler = partial(lrs.OneCycleLR, max_lr=0.1, total_steps=STEPS, cycle_momentum=False)
    assert_matches_loop(run, lambda n: [optim.SGD(n.parameters(), 0.1, 0.5)], scheduler)


@pytest.mark.parametrize(("metric", "mode", "val_every"), [("loss", "min", 2), ("acc", "max", 1)])
def test_plateau_follows_monitor_and_val_every(options, tmp_path, metric, mode, val_every):
    overrides = ["scheduler=plateau", "scheduler.patience=0", "+scheduler.threshold=0.05"]
    overrides += [f"monitor=val/{metric}", f"val_every={val_every}", "epochs=12"]
    run = train_with_resume(tmp_path, *options, *overrides)
    scheduler = partial(lrs.ReduceLROnPlateau, mode=mode, factor=0.5, patience=0, threshold=0.05)
    assert_matches_loop(run, build_sgd, scheduler, metric)
    assert run.read_history()[-1]["lr"] < 0.1


@pytest.mark.parametrize(
    ("name", "is_continued"),
    [("StepLR", 1), ("ReduceLROnPlateau", 1), ("MultiStepLR", 0), ("CosineAnnealingLR", 0)],
)
def test_longer_run_continues_only_a_prefix(
    options, tmp_path, select_scheduler, name, is_continued
):
    choice, arguments = select_scheduler(name)
    train_run(tmp_path / "out", *options, choice, "epochs=3")
    jobs = plan_jobs(tmp_path / "out", [*options, choice])
    assert extend_shorter_runs(jobs, tmp_path / "out") == is_continued
    assert_matches_loop(train_run(tmp_path / "out", *options, choice), *arguments)


@pytest.mark.parametrize("name", ["OneCycleLR", "ReduceLROnPlateau"])
def test_two_ranks_match_plain_loop(options, tmp_path, select_scheduler, name):
    choice, arguments = select_scheduler(name)
    (run,) = run_sweep(tmp_path / "out", [*options, choice, "devices=2"])
    assert_matches_loop(run, *arguments)


GROUPS = [
    "optimizer.groups.head.params=output.*",
    "optimizer.groups.head.lr_factor=3",
    "optimizer.groups.biases.params=[hidden1.bias,*.bias]",
    "optimizer.groups.biases.lr=0.02",
    "optimizer.groups.biases.momentum=0.5",
]
GROUPS = list(map(normalize_override, GROUPS))


def build_grouped_sgd(network):
    first, second, head = (layer for layer in network if isinstance(layer, nn.Linear))
    groups = [
        {"params": [first.weight, second.weight]},
        {"params": head.parameters(), "lr": 0.3},
        {"params": [first.bias, second.bias], "lr": 0.02, "momentum": 0.5},
    ]
    return [optim.SGD(groups, lr=0.1)]


@pytest.mark.parametrize("max_lr", [None, 0.2])
def test_groups_keep_their_ratios_under_onecycle(options, tmp_path, max_lr):
    overrides = ["scheduler=onecycle", *([f"+scheduler.max_lr={max_lr}"] if max_lr else [])]
    run = train_with_resume(tmp_path, *options, *GROUPS, *overrides)
    peaks = [(max_lr or 0.1) * ratio for ratio in (1, 3, 0.2)]
    scheduler = partial(lrs.OneCycleLR, max_lr=peaks, total_steps=STEPS, cycle_momentum=False)
    assert_matches_loop(run, build_grouped_sgd, scheduler)
    row = run.read_history()[0]
    assert row["lr/head"] == pytest.approx(3 * row["lr"], rel=1e-5)


def test_groups_weight_decay_replaces_the_option(options, tmp_path, write_choice):
    groups = {"head": {"params": "output.*", "weight_decay": 0}}
    choice = write_choice("optimizer", "torch.optim.SGD", groups=groups)
    run = train_run(tmp_path / "out", *options, choice, "weight_decay=0.5", "penalize_bias=true")

    def build_optimizers(network):
        body = {"params": network[:-1].parameters(), "weight_decay": 0.5}
        return [optim.SGD([body, {"params": network[-1].parameters()}], lr=0.1)]

    assert_matches_loop(run, build_optimizers)


def test_groups_from_python_apply_inside_a_snapshot_ensemble(tmp_path):
    optimizer = {"name": "adam", "groups": {"head": {"params": "output.*", "lr": 0}}}
    options = {"data": "toy", "hidden": [4], "snapshot_ensemble": 2, "select": "last", "epochs": 4}
    run = reglab.train(options, optimizer=optimizer, out=tmp_path, quiet=True)
    weights = torch.load(run.folder / "best.ckpt")["state_dict"]
    assert torch.equal(
        weights["network.network.output.bias"], weights["network.snapshots.0.output.bias"]
    )
    assert not torch.equal(
        weights["network.network.hidden1.bias"], weights["network.snapshots.0.hidden1.bias"]
    )


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(st.sampled_from([None, 0, 0.1, 1, 2]), min_size=4, max_size=4))
def test_each_parameter_gets_the_product_of_its_factors(factors):
    network = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
    for module, factor in zip([network, *network], factors, strict=True):
        module.lr_factor = factor
    groups = {"biases": ParameterGroup(params="*.bias", lr_factor=5)}
    learner = Learner(network, "regression", (), GroupedOptimizer(partial(optim.SGD, lr=3), groups))
    optimizer = learner.make_optimizer(learner.parameters())
    actual = {p: group["lr"] for group in optimizer.param_groups for p in group["params"]}
    for layer, factor in zip(network, factors[1:], strict=True):
        lr = 3 * next(value for value in (factor, factors[0], 1) if value is not None)
        assert (actual[layer.weight], actual[layer.bias]) == pytest.approx((lr, 5 * lr))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optimizer._target_=torch.optim.Muon", "hidden1.bias is not one; set optimizer=muon"),
        ("optimizer._target_=torch.optim.SparseAdam", "does not support dense gradients"),
        ("optimizer._target_=torch.optim.LBFGS devices=2", "LBFGS needs devices=1"),
        ("optimizer._target_=torch.optim.LBFGS +trainer.accumulate_grad_batches=2", "batch_size"),
        ("optimizer._target_=torch.optim.RMSprop l1=0.1 l1_proximal=true", "l1_proximal=false"),
        ("optimizer=muon hidden=[]", "no trainable hidden matrix"),
        ("optimizer=muon optimizer.adjust_lr_fn=x", "x is not supported"),
        ("optimizer.groups.a.params=head.*", r"head\.\* matches no .* hidden1.weight"),
        ("optimizer.groups.a.lr=0.1", "optimizer.groups.a.params is missing"),
        ("optimizer.groups.a.params=* optimizer.groups.a.momentun=0", "did you mean momentum"),
        ("optimizer.groups.a.params=* optimizer.groups.a.lr=-1", "groups.a.lr=-1"),
        ("optimizer.groups.a.params=* optimizer.groups.b.params=*.bias", "put it first"),
        ("scheduler=onecycle snapshot_ensemble=2", "choose constant, cosine or warmup_linear"),
        ("scheduler=onecycle +scheduler.total_steps=5", "ends before the run does"),
        ("scheduler=onecycle +scheduler.interval=batch", "must be step or epoch, got batch"),
        ("scheduler=plateau +scheduler.mode=min monitor=val/acc", "val/acc needs max"),
        ("scheduler=plateau scheduler.monitor=val/los", "did you mean val/loss"),
        (f"scheduler._target_={PREFIX}StepLR", "step_size"),
    ],
)
def test_unsupported_options_are_refused_before_training(options, tmp_path, overrides, message):
    jobs = plan_jobs(tmp_path, [*options, *map(normalize_override, overrides.split())])
    with pytest.raises(Refusal, match=message):
        run_preflight(jobs, is_local=True)


@pytest.mark.parametrize(
    ("option", "override"),
    [("lr", "+scheduler.max_lr=0.1"), ("momentum", "scheduler.cycle_momentum=true")],
)
def test_sweep_over_overwritten_option_is_refused(options, tmp_path, option, override):
    shared = [*options, "scheduler=onecycle", override]
    jobs = plan_jobs(tmp_path, [*shared, f"{option}=0.3"], [*shared, f"{option}=0.5"])
    with pytest.raises(Refusal, match=f"{option} has several values"):
        run_preflight(jobs, is_local=True)


@pytest.mark.parametrize("overrides", [GROUPS, ["optimizer=muon"], ["scheduler=onecycle"]])
def test_stacks_decline_groups_muon_and_torch_schedulers(options, overrides):
    assert list(map(is_stackable, compose_configs([options, options + overrides]))) == [True, False]


def test_leaderboard_skips_snapshot_ensemble_under_a_torch_scheduler(options, tmp_path):
    shared = [*options, "scheduler=onecycle"]
    configs = compose_configs([shared, [*shared, "snapshot_ensemble=2"]])
    expected = configs[:1], ["snapshot_ensemble"]
    assert filter_applicable_configs(configs, Planner(tmp_path)) == expected


def test_documented_examples_train(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for block in read_doc_examples("optimizers.md", "yaml"):
        file = tmp_path / block.splitlines()[0].removeprefix("# ")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(block)
    for command in read_doc_examples("optimizers.md", "sh"):
        overrides = [normalize_override(word) for word in shlex.split(command) if "=" in word]
        for job in expand_sweep(create_parser(), overrides, {}, {}):
            assert train_run(tmp_path / "out", *options, *job).read_result().status == "finished"
    exec(*read_doc_examples("optimizers.md", "python"))
