"""Stacked runs compared with the same runs trained separately."""

import signal
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from reglab import load_model
from reglab.errors import Interrupted
from reglab.execution.stacking import planning
from reglab.execution.stacking.member import Member
from reglab.networks.dropout import Dropout
from reglab.regularizers.weight_penalties import L2

import stock
from harness import plan_jobs, train_run, train_stack

pytestmark = pytest.mark.filterwarnings("error:stacking failed")
SEEDS = [[f"seed={seed}"] for seed in range(3)]


@pytest.fixture(scope="module")
def table_options(tmp_path_factory):
    rng, directory = np.random.default_rng(0), tmp_path_factory.mktemp("tables")
    x, category = rng.normal(size=(203, 3)), rng.integers(3, size=203)
    columns = np.c_[x, x[:, 0] > 0.8, x[:, 1] > 0, 1000 * (x[:, 0] * x[:, 1] + category)].round(3)
    rows = [
        f"{'abc'[k]},{','.join(map(str, row))}" for k, row in zip(category, columns, strict=True)
    ]
    (directory / "t.csv").write_text("\n".join(["kind,a,b,c,rare,even,price", *rows]))
    return [
        "data=table",
        f"data.root='{directory}/t.csv'",
        "hidden=[8]",
        "dropout=0",
        "epochs=4",
        "batch_size=32",
    ]


def assert_matches_unstacked(out, common, jobs, stack_sizes=None):
    runs = train_stack(out / "stack", *([*common, *overrides] for overrides in jobs))
    assert [run.read_result().stack for run in runs] == (stack_sizes or [len(jobs)] * len(jobs))
    for run, overrides in zip(runs, jobs, strict=True):
        stock.assert_same_run(run, train_run(out / "unstacked", *common, *overrides))
    return runs


@pytest.mark.parametrize(
    ("common", "jobs"),
    [
        (
            ["scheduler=cosine"],
            [["lr=0.05"], ["momentum=0.9"], ["seed=1"], ["l2=0.01", "max_norm=0.5"]],
        ),
        (
            ["optimizer=adam", "lr=0.01", "val_every=3", "select=last", "activation=gelu"],
            [
                ["beta2=0.9"],
                ["l1=0.01", "l1_proximal=true"],
                ["ema=0.8", "penalize_bias=true", "l2=0.1"],
            ],
        ),
        (
            ["data.test_size=null", "data.train_size=null", "data.folds=7", "batch_norm=true"],
            [[f"seed={s}"] for s in (0, 1, 6, 13)],
        ),
        (["members=3", "embedding=periodic", "class_weight=balanced", "metrics=auroc"], SEEDS),
    ],
    ids=["rates", "adam", "folds", "ensemble"],
)
def test_members_with_different_options_match_unstacked_runs(tiny, tmp_path, common, jobs):
    assert_matches_unstacked(tmp_path, [*tiny, *common], jobs)


@pytest.mark.parametrize("target", ["price", "even", "[rare,even]"])
def test_members_on_table_keep_separate_scaling(table_options, tmp_path, target):
    assert_matches_unstacked(tmp_path, [*table_options, f"data.target={target}"], SEEDS)


def test_member_records_fitted_curve(tmp_path):
    runs = assert_matches_unstacked(
        tmp_path, ["data=toy", "hidden=[8]", "dropout=0", "epochs=9"], SEEDS
    )
    assert '"y_by_epoch"' in runs[0].snapshots.read_text()


def test_members_stop_and_diverge_independently(tiny, tmp_path):
    jobs = [
        ["patience=1"],
        ["lr=1e20"],
        ["patience=3", "seed=1"],
        ["seed=2"],
        ["seed=3"],
        ["patience=6"],
    ]
    runs = assert_matches_unstacked(tmp_path, [*tiny, "epochs=25", "lr=0.3"], jobs)
    assert len({run.read_result().epochs_run for run in runs}) >= 4
    assert runs[1].read_result().status == "diverged"


def test_member_loads_and_resumes_outside_stack(tiny, tmp_path):
    options = [*tiny, "optimizer=adam", "lr=0.01", "ema=0.5", "scheduler=cosine", "epochs=6"]
    jobs = [[*options, *seed] for seed in SEEDS]
    interrupt_stack(4, tmp_path / "resumed", jobs)
    epochs = []
    resumed = train_run(
        tmp_path / "resumed", *jobs[1], on_row=lambda row: epochs.append(row["epoch"])
    )
    assert epochs == [4, 5, 6]
    stock.assert_same_run(resumed, train_run(tmp_path / "unstacked", *jobs[1]))
    (run, *_) = train_stack(tmp_path / "uninterrupted", *jobs)
    assert run.best.stat().st_size < 1.1 * resumed.best.stat().st_size
    assert load_model(run.path).predict(np.zeros((1, 1, 8, 8))).mean.sum() == pytest.approx(1)


def interrupt_stack(epoch, out, jobs):
    def raise_at_epoch(job, message):
        if isinstance(message, dict) and message["epoch"] == epoch:
            raise Interrupted(signal.SIGTERM)

    with mock.patch("reglab.training.saver.SAVE_INTERVAL", 0), pytest.raises(Interrupted):
        train_stack(out, *jobs, report=raise_at_epoch)


@pytest.mark.parametrize("between_member_saves", [False, True])
def test_stack_resumes_exactly(tiny, tmp_path, between_member_saves):
    common = [
        *tiny,
        "epochs=12",
        "activation=silu",
        "momentum=0.5",
        "augment=crop",
        "hidden=[13,7]",
    ]
    overrides = [
        ["patience=1"],
        ["dropout=0.3"],
        ["dropout=0.1", "seed=1"],
        ["ema=0.9"],
        ["lr=1e20"],
    ]
    jobs = [[*common, *options] for options in overrides]
    uninterrupted = train_stack(tmp_path / "uninterrupted", *jobs)
    if between_member_saves:
        calls, publish = [], Member.publish_checkpoint

        def publish_then_interrupt(member, checkpoint):
            calls.append(publish(member, checkpoint))
            if len(calls) == 22:
                raise Interrupted(signal.SIGTERM)

        with mock.patch.object(Member, "publish_checkpoint", publish_then_interrupt):
            interrupt_stack(None, tmp_path / "resumed", jobs)
    else:
        interrupt_stack(9, tmp_path / "resumed", jobs)
    epochs = []
    resumed = train_stack(
        tmp_path / "resumed", *jobs, report=lambda _, message: epochs.append(message)
    )
    assert min(row["epoch"] for row in epochs if isinstance(row, dict)) > 5
    for actual, expected in zip(resumed, uninterrupted, strict=True):
        assert actual.read_history() == expected.read_history()
        assert actual.read_result().metrics == expected.read_result().metrics
    assert not list((tmp_path / "resumed").glob(".stacks/*.ckpt"))


@pytest.mark.parametrize("elements", [2**17, 3000], ids=["at once", "in parts"])
def test_dropout_masks_match_unstacked_runs(tiny, tmp_path, monkeypatch, elements):
    monkeypatch.setattr("reglab.execution.stacking.batches.MASK_CHUNK_ELEMENTS", elements)
    overrides = [
        [],
        ["l2=0.01"],
        ["seed=1", "patience=1"],
        ["dropout=[0,0.2]", "gaussian_dropout=0.1"],
        ["dropout=0", "input_dropout=0"],
    ]
    common = [*tiny, "dropout=0.4", "input_dropout=0.1", "batch_norm=true", "epochs=6"]
    assert_matches_unstacked(tmp_path, common, overrides)


def add_normalized_weights(self, weights):
    for w in weights.matrices:
        w.grad.add_(w / w.norm(), alpha=self.strength)


@pytest.mark.filterwarnings("default:stacking failed")
@pytest.mark.parametrize(
    ("owner", "method", "edit"),
    [
        (L2, "add_gradient", add_normalized_weights),
        (Dropout, "forward", lambda self, x: x + self.p),
    ],
)
def test_unstackable_edit_falls_back_to_separate_runs(
    tiny, tmp_path, monkeypatch, owner, method, edit
):
    monkeypatch.setattr(owner, method, edit)
    with pytest.warns(UserWarning, match="stacking failed, so the runs resume one by one"):
        assert_matches_unstacked(
            tmp_path,
            [*tiny, "l2=0.1", "dropout=0.2" if owner is Dropout else "l1=0"],
            SEEDS,
            [1] * 3,
        )


def plan_stack_sizes(jobs, workers=2, memory=10**10, on_gpus=False):
    return [len(stack) for stack in planning.plan_stacks(jobs, workers, memory, on_gpus)]


@pytest.mark.parametrize(
    "option",
    [
        *("stack=false", "fgsm=0.1", "input_gradient=0.1", "precision=bf16-mixed", "epochs=2"),
        "+penalty.own._target_=faults.RandomPenalty",
        "+callback.own._target_=lightning.Callback",
        *("augment=jitter", "++schedule.l2=[0,1]", "+trainer.gradient_clip_val=1", "logger=csv"),
        *("hidden=[512,512]", "model._target_=faults.SkipsALayer", "devices=2"),
    ],
)
def test_unsafe_or_unprofitable_option_is_not_stacked(tiny, tmp_path, option):
    jobs = plan_jobs(tmp_path, *([*tiny, "epochs=20", option, f"seed={seed}"] for seed in range(8)))
    assert plan_stack_sizes(jobs) == [1] * 8


def test_plan_fills_workers_fits_memory_and_persists(tiny, tmp_path):
    def plan_grid(name):
        settings = [[f"seed={seed}", f"l2={l2}"] for l2 in (0, 1, 2) for seed in range(8)]
        return [
            replace(job, memory_bytes=100)
            for job in plan_jobs(tmp_path / name, *([*tiny, "epochs=20", *s] for s in settings))
        ]

    assert plan_stack_sizes(plan_grid("a")) == [12, 12]
    assert plan_stack_sizes(plan_grid("b"), workers=16) == [1] * 24
    assert plan_stack_sizes(plan_grid("c"), memory=799) == [6] * 4
    assert plan_stack_sizes(plan_grid("d"), memory=399) == [1] * 24
    assert plan_stack_sizes(plan_grid("a"), workers=16) == [12, 12]
    assert [
        {job.config.seed for job in stack}
        for stack in planning.plan_stacks(plan_grid("a"), 2, 10**10, False)
    ] == [{0, 1, 2, 3}, {4, 5, 6, 7}]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize(
    ("common", "jobs"),
    [
        (["batch_norm=true"], [["l2=0.01"], ["seed=1", "ema=0.9"], ["label_smoothing=0.1"]]),
        (["dropout=0.4", "input_dropout=0.1", "epochs=8"], [[], ["seed=1"], ["dropout=0.2"]]),
        (["augment=crop", "mixup=0.4", "optimizer=adam", "lr=0.01", "epochs=8"], SEEDS),
        (["data.test_size=null", "data.train_size=null", "data.folds=7"], SEEDS),
        (["members=3", "embedding=periodic", "class_weight=balanced"], SEEDS),
    ],
    ids=["penalties", "dropout", "augmentation", "folds", "ensemble"],
)
def test_gpu_stack_matches_unstacked_runs(tiny, tmp_path, common, jobs):
    assert_matches_unstacked(tmp_path, [*tiny, "accelerator=auto", *common], jobs)
