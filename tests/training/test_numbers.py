"""Checks against silent errors in a run's scores and weights."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from lightning import Callback, Trainer
from torch.nn.functional import cross_entropy
from torch.optim import SGD, Adam, AdamW
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR

from reglab import FGSM, Step
from reglab.learner import Learner
from reglab.networks.mlp import MLP
from reglab.seeds import seed_everything
from reglab.training.process import silence_lightning

import stock
from harness import load_weights, plan_jobs, read_config, train_run


def test_run_is_reproducible_and_depends_on_seed(tiny, tmp_path):
    options = [
        *tiny,
        "dropout=0.3",
        "augment=[crop,hflip]",
        "+penalty.own={_target_:faults.RandomPenalty}",
    ]
    runs = []
    for seed in (0, 0, 1):
        seed_everything(len(runs))
        runs.append(train_run(tmp_path / str(len(runs)), *options, f"seed={seed}"))
    stock.assert_same_weights(load_weights(runs[0]), load_weights(runs[1]), tolerance=0)
    assert runs[0].history.read_text() == runs[1].history.read_text() != runs[2].history.read_text()


def test_settings_with_same_seed_share_initial_weights(tiny, tmp_path):
    plain, other = (
        load_weights(train_run(tmp_path, *tiny, "lr=1e-30", "epochs=1", *options))
        for options in ([], ["dropout=0.5", "batch_norm=true", "augment=crop"])
    )
    assert all(torch.equal(value, other[name]) for name, value in plain.items())


def test_training_scores_weight_last_batch_by_size(tiny, tmp_path):
    run = train_run(tmp_path, *tiny, "lr=1e-30", "epochs=2")  # batches of 32, 32, 32 and 1
    metrics = run.read_result().metrics
    for row in run.read_history():
        assert row["train/loss"] == pytest.approx(metrics["train/loss"], rel=1e-6)
        assert row["train/acc"] == metrics["train/acc"]


def test_accuracy_is_micro_averaged_across_batches(tmp_path):
    y = (np.arange(4000) % 20 == 0).astype(int)
    np.savez(tmp_path / "uneven.npz", x=np.ones((4000, 3)), y=y)  # constant features, too
    options = ["data=arrays", f"data.root='{tmp_path}/uneven.npz'", "data.val_size=1100"]
    metrics = train_run(tmp_path, *options, "hidden=[]", "lr=1", "epochs=2").read_result().metrics
    assert metrics["val/acc"] == 0.95  # by class it would be 0.5


def test_logged_loss_excludes_penalties(tiny, tmp_path):
    run = train_run(
        tmp_path, *tiny, "lr=1e-30", "l1=0.5", "l2=2", "label_smoothing=0.5", "epochs=1"
    )
    (row,), metrics = run.read_history(), run.read_result().metrics
    flat = torch.cat([w.flatten() for w in load_weights(run).values() if w.ndim > 1])
    assert row["train/loss"] == pytest.approx(metrics["train/loss"], rel=1e-6)
    assert row["penalty/l1"] == pytest.approx(0.5 * flat.abs().sum().item(), rel=1e-5)
    assert row["penalty/l2"] == pytest.approx(2 * flat.square().sum().item(), rel=1e-5)


def test_training_enables_dropout_of_network_in_eval_mode(tiny, tmp_path):
    (job,) = plan_jobs(tmp_path, tiny)
    network, modes = MLP(64, 3, [8], dropout=0.5).eval(), set()
    network.dropout1.register_forward_hook(
        lambda layer, *_: modes.add((torch.is_grad_enabled(), layer.training))
    )
    with silence_lightning():
        trainer = Trainer(accelerator="cpu", max_epochs=2, logger=False, default_root_dir=tmp_path)
        trainer.fit(Learner(network, "classification"), stock.build_data_module(job.config))
    assert modes == {(True, True), (False, False)}


@pytest.mark.parametrize(
    ("options", "formula"),
    [
        ("optimizer=adam", {"optimizer": partial(Adam, lr=0.01)}),
        ("optimizer=adamw", {"optimizer": partial(AdamW, lr=0.01, weight_decay=0)}),
        ("optimizer=adam momentum=0.5", {"optimizer": partial(Adam, lr=0.01, betas=(0.5, 0.999))}),
        ("momentum=0.9", {"optimizer": partial(SGD, lr=0.01, momentum=0.9)}),
        ("l2=0.25 penalize_bias=true", {"optimizer": partial(SGD, lr=0.01, weight_decay=0.5)}),
        (
            "optimizer=adam weight_decay=0.5 penalize_bias=true",
            {"optimizer": partial(AdamW, lr=0.01, weight_decay=0.5)},
        ),
        ("lr=0.1 scheduler=cosine", {"scheduler": partial(CosineAnnealingLR, T_max=16)}),
        (
            "lr=0.1 scheduler=warmup_linear scheduler.warmup=0.25",
            {
                "scheduler": partial(
                    LambdaLR, lr_lambda=lambda s: np.interp(s, [-1, 4, 16], [0, 1, 0])
                )
            },
        ),
    ],
)
def test_fused_optimizers_and_schedules_match_torch(tiny, tmp_path, options, formula):
    run = train_run(tmp_path, *tiny, "select=last", "lr=0.01", *options.split())
    stock.assert_same_weights(
        load_weights(run), stock.ReferenceLoop(**formula).train_network(read_config(run))
    )


@pytest.mark.parametrize("options", [[], ["patience=2"], ["ema=0.5"]])
def test_divergence_reports_step_and_is_never_selected(tiny, tmp_path, options):
    run = train_run(tmp_path, *tiny, "l2=200", "epochs=20", *options)
    loop = stock.ReferenceLoop(
        penalty=lambda matrices: 200 * sum(w.square().sum() for w in matrices)
    )
    loop.train_network(read_config(run))
    first_nonfinite_step = next(
        i for i, loss in enumerate(loop.objectives, 1) if not math.isfinite(loss)
    )

    result = run.read_result()
    assert (result.status, result.metrics) == ("diverged", {})
    assert f"at step {first_nonfinite_step}, with lr=0.1." in result.message
    assert "or a weaker penalty" in result.message
    assert all(math.isfinite(value) for row in run.read_history() for value in row.values())
    assert all(w.isfinite().all() for w in load_weights(run).values())


@pytest.mark.parametrize("monitor", ["val/acc", "val/loss"])
def test_early_stopping_stops_on_time_and_keeps_best_weights(tiny, tmp_path, monitor):
    run = train_run(tmp_path, *tiny, "lr=0.5", "epochs=200", "patience=3", f"monitor={monitor}")
    result, scores = run.read_result(), [row[monitor] for row in run.read_history()]
    best = (max if monitor == "val/acc" else min)(scores)
    assert result.best_epoch == scores.index(best) + 1
    assert result.epochs_run == result.best_epoch + 3 == len(scores)

    data = stock.build_data_module(read_config(run))
    loss, accuracy = stock.score_split(
        stock.build_stock_network(read_config(run), data, load_weights(run)), data, "val"
    )
    assert {"val/acc": accuracy, "val/loss": loss}[monitor] == pytest.approx(best)
    assert result.metrics[monitor] == best


def test_last_epoch_is_always_validated(tiny, tmp_path):
    run = train_run(tmp_path, *tiny, "epochs=7", "val_every=3")
    assert [row["epoch"] for row in run.read_history()] == [3, 6, 7]


def test_trained_weights_are_validated_before_swa_starts(tiny, tmp_path):
    plain, averaged = (train_run(tmp_path, *tiny, f"swa={s}").read_history() for s in (0, 0.5))
    assert averaged[:3] == plain[:3]
    assert averaged[3] != plain[3]


def test_bf16_is_close_to_float32(tiny, tmp_path):
    full, half = (
        train_run(tmp_path, *tiny, "dropout=0.2", "l2=1e-3", f"precision={precision}").read_result()
        for precision in ("32", "bf16-mixed")
    )
    assert half.metrics["val/loss"] != full.metrics["val/loss"]
    assert half.metrics["val/loss"] == pytest.approx(full.metrics["val/loss"], rel=0.01)


def test_batch_size_above_sample_count_is_full_batch(tiny, tmp_path):
    exact, larger = (train_run(tmp_path, *tiny, f"batch_size={size}") for size in (97, 10**6))
    assert exact.history.read_text() == larger.history.read_text()


@pytest.mark.parametrize("steps", [3, 19])
def test_final_weights_at_max_steps_are_validated_and_averaged(tiny, tmp_path, steps):
    options = [*tiny, "epochs=100", "val_every=2", "select=last", f"+trainer.max_steps={steps}"]
    plain, averaged = train_run(tmp_path, *options), train_run(tmp_path, *options, "swa=0.5")
    loop = stock.ReferenceLoop()
    loop.train_network(read_config(plain).model_copy(update={"epochs": 5}))
    stock.assert_same_weights(load_weights(plain), loop.steps[steps - 1])
    assert plain.read_result().epochs_run == math.ceil(steps / 4)
    epoch_end_weights = [loop.steps[step - 1] for step in {3: [3], 19: [16, 19]}[steps]]
    mean = [
        sum(tensors) / len(epoch_end_weights) for tensors in zip(*epoch_end_weights, strict=True)
    ]
    stock.assert_same_weights(load_weights(averaged), mean)

    before = averaged.read_result().metrics
    averaged.result.unlink()
    assert train_run(tmp_path, *options, "swa=0.5").read_result().metrics == before


def test_stop_between_validations_validates_last_epoch(tiny, tmp_path, monkeypatch):
    def stop_after_epoch_3(self, trainer, learner):
        trainer.should_stop = trainer.current_epoch == 2

    cls = type("Stop", (Callback,), {"on_train_epoch_end": stop_after_epoch_3})
    monkeypatch.setattr("harness.Stop", cls, raising=False)
    options = [*tiny, "val_every=2", "select=last"]
    stopped = train_run(tmp_path, *options, "epochs=9", "+callback.own={_target_:harness.Stop}")
    assert stopped.read_history() == train_run(tmp_path, *options, "epochs=3").read_history()


def test_improvement_before_min_epochs_cancels_early_stop(tiny, tmp_path):
    options = [*tiny, "epochs=40", "lr=0.05"]
    scores = [row["val/acc"] for row in train_run(tmp_path, *options).read_history()]
    stalls = [e for e in range(2, 41) if scores[e - 1] <= max(scores[: e - 1])]
    recovery = next(e for e in range(stalls[0], 41) if e not in stalls)
    run = train_run(tmp_path, *options, "patience=1", f"+trainer.min_epochs={recovery}")
    assert run.read_result().epochs_run == min(e for e in stalls if e > recovery)


def test_fgsm_direction_in_float16_matches_float32():
    torch.manual_seed(0)
    network, x = torch.nn.Linear(20, 3), torch.randn(4096, 20).requires_grad_()
    network.weight.data *= 30  # so confident that the gradient is tiny
    y, directions = network(x).argmax(1), []
    network.register_forward_pre_hook(lambda _, inputs: directions.append((inputs[0] - x).sign()))
    for is_half in (False, True):
        with torch.autocast("cpu", torch.float16, enabled=is_half):
            outputs = network(x)
            loss = cross_entropy(outputs, y)
            FGSM(0.1)(Step(network, None, x, y, outputs, loss, cross_entropy))
    assert (directions[1] == directions[3]).float().mean() > 0.99
