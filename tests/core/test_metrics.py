"""Metrics, held to scikit-learn's."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk

import reglab
from reglab.config.compose import compose_configs
from reglab.metrics import compute_scores
from reglab.tasks import make_task
from reglab.training import components

import stock
from harness import interrupt_at_epoch, read_config, run_sweep, train_run
from harness import run_cli as command

CLASSIFICATION_METRICS = "metrics=[auroc,average_precision,f1,ece]"


@pytest.fixture(scope="module")
def score_outputs():
    asked = {"classification": CLASSIFICATION_METRICS, "multilabel": "metrics=average_precision"}
    configs = {name: compose_configs([[line]])[0] for name, line in asked.items()}
    (plain,) = compose_configs([[]])

    def score_outputs(name, outputs, y):
        task = make_task(name, outputs.shape[1])
        metrics = components.build_metrics(configs.get(name, plain), task)
        return compute_scores(task, task.loss, metrics, torch.tensor(outputs), torch.tensor(y))

    return score_outputs


def compute_calibration_error(p, y):
    confidence, right = p.max(1), p.argmax(1) == y
    bins = (confidence * 15).astype(int)
    return sum(abs((right - confidence)[bins == b].sum()) for b in set(bins)) / len(y)


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@given(st.integers(2, 5), st.integers(12, 80), st.booleans(), st.integers(0, 99))
def test_classification_metrics_match_sklearn(score_outputs, n_classes, n, one_is_absent, seed):
    random = np.random.default_rng(seed)
    present = max(n_classes - one_is_absent, 2)
    y = np.r_[np.arange(present), random.integers(present, size=n) // random.integers(1, 3, n)]
    logits = (random.normal(size=(len(y), n_classes)) + np.eye(n_classes)[y]).astype(np.float32)
    p, guesses = torch.tensor(logits).softmax(1).numpy(), logits.argmax(1)
    scored = [1] if n_classes == 2 else range(present)
    expected = {
        "loss": -np.log(p[np.arange(len(y)), y]).mean(),
        "acc": sk.accuracy_score(y, guesses),
        "balanced_acc": sk.balanced_accuracy_score(y, guesses),
        "auroc": np.mean([sk.roc_auc_score(y == c, p[:, c]) for c in scored]),
        "average_precision": np.mean([sk.average_precision_score(y == c, p[:, c]) for c in scored]),
        "f1": sk.f1_score(y, guesses, average="macro"),
        "ece": compute_calibration_error(p, y),
    }
    assert score_outputs("classification", logits, y) == pytest.approx(expected, abs=1e-5)


@given(st.integers(1, 3), st.sampled_from([1e-6, 1, 1e6]), st.sampled_from([0, 1e3]))
def test_regression_at_any_scale(score_outputs, width, scale, offset):
    random = np.random.default_rng(width)
    y = random.normal(size=(50, width)) + offset
    values, y = ((scale * a).astype(np.float32) for a in (y + random.normal(0, 0.5, y.shape), y))
    measures = {
        "loss": sk.mean_squared_error,
        "rmse": sk.root_mean_squared_error,
        "mae": sk.mean_absolute_error,
        "r2": sk.r2_score,
    }
    expected = {name: f(y.astype(float), values.astype(float)) for name, f in measures.items()}
    assert score_outputs("regression", values, y) == pytest.approx(expected, rel=1e-4, abs=0)


def test_multilabel_metrics_match_sklearn(score_outputs):
    random = np.random.default_rng(0)
    y = (random.random((90, 3)) < [0.1, 0.5, 0.8]).astype(np.float32)
    logits = (y - 0.5 + random.normal(size=y.shape)).astype(np.float32)
    expected = {
        "loss": sk.log_loss(y.ravel(), 1 / (1 + np.exp(-logits.ravel()))),
        "acc": 1 - sk.hamming_loss(y, logits > 0),
        "f1": sk.f1_score(y, logits > 0, average="macro"),
        "auroc": sk.roc_auc_score(y, logits),
        "average_precision": sk.average_precision_score(y, logits),
    }
    assert score_outputs("multilabel", logits, y) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("n", [1, 9])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_metrics_are_undefined_for_one_class_or_a_constant(score_outputs, n, n_classes):
    outputs = np.random.default_rng(0).normal(size=(n, n_classes)).astype(np.float32)
    of_classes = score_outputs("classification", outputs, np.ones(n, int))
    of_values = score_outputs("regression", outputs, np.full(outputs.shape, 0.1, np.float32))
    undefined = {name for name, value in (of_classes | of_values).items() if math.isnan(value)}
    assert undefined == {"balanced_acc", "auroc", "average_precision", "r2"}


@pytest.mark.parametrize(("name", "best"), [("auroc", max), ("ece", min)])
def test_any_metric_selects_stops_and_is_repeated_by_evaluate(tiny, tmp_path, name, best):
    run = train_run(tmp_path, *tiny, "lr=0.5", "epochs=200", "patience=3", f"monitor=val/{name}")
    result, curve = run.read_result(), [row[f"val/{name}"] for row in run.read_history()]
    assert result.best_epoch == curve.index(best(curve)) + 1 == len(curve) - 3
    assert result.metrics[f"val/{name}"] == best(curve)

    x, y = stock.build_data_module(read_config(run)).splits.test
    p = reglab.load_model(run.path).predict(x).mean
    expected = {
        "auroc": sk.roc_auc_score(y, p, multi_class="ovr"),
        "ece": compute_calibration_error(p, y),
    }
    assert result.metrics[f"test/{name}"] == pytest.approx(expected[name], abs=1e-5)
    assert f"{name} {expected[name]:.4f}" in command("evaluate", run.path).stdout


@pytest.mark.parametrize(("name", "best"), [("f1", "idxmax"), ("ece", "idxmin")])
def test_sweep_is_ranked_on_the_monitored_metric(tiny, tmp_path, name, best):
    options = [*tiny, f"monitor=val/{name}", "metrics=auroc", "jobs=1"]
    run_sweep(tmp_path, *([*options, f"lr={lr}"] for lr in (1e-4, 0.02, 0.5)))
    summary = pd.read_csv(tmp_path / "summary.csv")
    assert getattr(summary[f"val/{name}_mean"], best)() == 0
    assert set(summary["judged_on"]) == {f"test/{name}"}
    assert pd.read_csv(tmp_path / "results.csv")["test/auroc"].between(0.3, 1).all()
    assert "AUROC" in (tmp_path / "report.html").read_text("utf-8")


def test_metrics_are_exact_under_two_ranks(tiny, tmp_path):
    custom = "+metrics.own={_target_:faults.CountsSamples}"  # whose state no rank could add up
    (distributed,) = run_sweep(tmp_path, [*tiny, CLASSIFICATION_METRICS, custom, "devices=2"])
    lone = train_run(tmp_path, *tiny, CLASSIFICATION_METRICS, custom).read_result().metrics
    assert distributed.read_result().metrics == pytest.approx(lone, abs=1e-5)
    assert (lone["train/own"], lone["test/own"]) == (97, 101)


def test_an_undefined_metric_is_no_divergence(tmp_path):
    x, y = np.random.default_rng(0).normal(size=(40, 3)), np.arange(40) % 2
    np.savez(tmp_path / "a.npz", x=x, y=y, x_val=x[::2] + 1, y_val=y[::2], x_test=-x, y_test=y)
    options = ["data=arrays", f"data.root='{tmp_path}/a.npz'", "hidden=[4]", "epochs=4"]
    interrupt_at_epoch(3, tmp_path / "out", *options, "metrics=auroc")
    run = train_run(tmp_path / "out", *options, "metrics=auroc")
    result = run.read_result()
    assert (result.status, "test/auroc" in result.metrics) == ("finished", True)
    assert "undefined on this data: val/auroc" in result.message
    assert pd.read_csv(run.history)["val/auroc"].isna().all()

    done = command("train", *options, "monitor=val/auroc", f"out={tmp_path}/monitored")
    assert done.returncode == 0
    assert "No answer: val/auroc is undefined" in done.stdout


def test_a_metric_added_later_makes_no_new_setting(tmp_path):
    options = {"data": "toy", "hidden": [2], "epochs": 1, "out": tmp_path, "quiet": True}
    reglab.train(**options)
    reglab.train(**options, metrics="mae", seed=1)
    assert pd.read_csv(tmp_path / "summary.csv")["n"].tolist() == [2]


def test_a_direction_may_be_given_in_the_file(tmp_path):
    options = ["data=toy", "hidden=[4]", "+metrics.r={_target_:torchmetrics.PearsonCorrCoef}"]
    with pytest.raises(reglab.Refusal, match="add higher_is_better"):
        train_run(tmp_path, *options, "monitor=val/r")
    run = train_run(tmp_path, *options, "monitor=val/r", "+metrics.r.higher_is_better=true")
    assert run.read_result().higher_is_better["r"] is True


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("monitor=val/aurc", "did you mean val/auroc"),
        ("metrics=rmse", "metrics=rmse cannot score this data"),
        ("data=toy metrics=auroc", "metrics=auroc cannot score this data"),
        ("+metrics.m={_target_:torchmetrics.classification.BinaryAUROC}", "needs two classes"),
        ("+metrics.m={_target_:torchmetrics.ConfusionMatrix}", "must give one number"),
        ("+metrics.m={_target_:torch.nn.ReLU}", "must be a torchmetrics Metric"),
    ],
)
def test_incompatible_metric_is_refused(tiny, tmp_path, options, message):
    with pytest.raises(reglab.Refusal, match=message):
        train_run(tmp_path, *([] if "toy" in options else tiny), *options.split())
