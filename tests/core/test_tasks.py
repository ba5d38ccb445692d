import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics as sk
from sklearn.linear_model import LinearRegression, LogisticRegression, QuantileRegressor
from torch.nn import functional

import reglab

from harness import load_weights, run_sweep, train_run
from harness import run_cli as run_command

N = 200
X = np.random.default_rng(0).normal(size=(N, 3))
NOISE = np.random.default_rng(1).normal(size=(N, 3))
LINEAR = [
    "hidden=[]",
    "data.adapt=false",
    "data.normalize=false",
    "select=last",
    "val_every=1000",
    "epochs=300",
]


@pytest.fixture
def save_targets(tmp_path):
    """Options for a linear model on these targets. All three splits are the same samples."""

    def save_targets(y):
        np.savez(tmp_path / "a.npz", x=X, y=y, x_val=X, y_val=y, x_test=X, y_test=y)
        return ["data=arrays", f"data.root='{tmp_path}/a.npz'", *LINEAR]

    return save_targets


def load_coefficients(run):
    return np.c_[tuple(w.numpy() for w in load_weights(run).values())]


@pytest.mark.parametrize(
    ("loss", "reference"),
    [
        (["loss=squared"], LinearRegression()),
        (["loss=absolute"], QuantileRegressor(alpha=0)),
        (["loss=huber", "loss.delta=1000"], LinearRegression()),
    ],
)
def test_each_loss_matches_its_sklearn_solution(save_targets, tmp_path, loss, reference):
    y = X @ [1, -2, 0] + np.exp(NOISE[:, 0])  # skewed, so that the median is not the mean
    run = train_run(tmp_path, *save_targets(y), "lr=0.3", "scheduler=cosine", *loss)
    reference.fit(X, y)
    np.testing.assert_allclose(
        load_coefficients(run)[0], [*reference.coef_, reference.intercept_], atol=0.03
    )


def test_configured_loss_is_logged_and_not_compared_across_losses(save_targets, tmp_path):
    y = X @ [1, -2, 0] + np.exp(NOISE[:, 0])
    options = [*save_targets(y), "lr=0.1", "epochs=60", "jobs=1"]
    _, huber = run_sweep(tmp_path / "out", [*options, "loss=squared"], [*options, "loss=huber"])
    values = reglab.load_model(huber.path).predict(X).mean[:, 0]
    expected = functional.huber_loss(torch.tensor(values).double(), torch.tensor(y)).item()
    assert huber.read_result().metrics["test/loss"] == pytest.approx(expected, rel=1e-5)
    summary = pd.read_csv(tmp_path / "out/summary.csv")
    assert summary["loss"].tolist() == ["squared", "huber"]  # though Huber's loss is the lower
    assert summary["judged_on"][0] == "test/rmse"


def test_balanced_class_weights_match_sklearn(save_targets, tmp_path):
    y = (X[:, 0] + NOISE[:, 0] > 1.8).astype(int)
    run = train_run(tmp_path, *save_targets(y), "lr=1", "class_weight=balanced")
    reference = LogisticRegression(C=1e9, class_weight="balanced", tol=1e-9).fit(X, y)
    expected = [*reference.coef_[0], *reference.intercept_]
    np.testing.assert_allclose(
        load_coefficients(run)[1] - load_coefficients(run)[0], expected, atol=1e-3
    )
    result = run.read_result()
    assert result.config["monitor"] == "val/balanced_acc"
    assert f"loss {result.metrics['test/loss']:.4f}" in run_command("evaluate", run.path).stdout


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_multilabel_is_a_logistic_regression_for_each_class(save_targets, tmp_path, class_weight):
    y = (X + NOISE > [1, 0, -1]).astype(int)
    run = train_run(tmp_path, *save_targets(y), "lr=4", f"class_weight={class_weight or 'null'}")
    model = LogisticRegression(C=1e9, class_weight=class_weight, tol=1e-9)
    p = np.transpose([model.fit(X, column).predict_proba(X)[:, 1] for column in y.T])

    run_command("predict", run.path, tmp_path / "a.npz", "--out", tmp_path / "p.csv")
    table = pd.read_csv(tmp_path / "p.csv", dtype={"classes": str}, keep_default_na=False)
    actual = table[["p(0)", "p(1)", "p(2)"]].to_numpy()
    np.testing.assert_allclose(actual, p, atol=2e-3)
    assert table["classes"].tolist() == [
        "; ".join(map(str, np.flatnonzero(r > 0.5))) for r in actual
    ]
    run_command("evaluate", run.path, tmp_path / "a.npz", "--out", tmp_path / "e.csv")
    expected = sk.f1_score(y, actual > 0.5, average=None)
    np.testing.assert_allclose(pd.read_csv(tmp_path / "e.csv")["f1"], expected)


@pytest.mark.parametrize(
    ("y", "task", "classes"),
    [
        (np.arange(N) % 2 + 1.0, "classification", ("1", "2")),
        (np.eye(2)[np.arange(N) % 2], "classification", ("0", "1")),
        (np.eye(2)[np.arange(N) % 2], "multilabel", ("0", "1")),
        (np.arange(N), "regression", None),
    ],
)
def test_task_option_overrides_inference(save_targets, tmp_path, y, task, classes):
    run = train_run(tmp_path, *save_targets(y), f"data.task={task}", "epochs=1")
    model = reglab.load_model(run.path)
    assert (model.task.name, model.classes) == (task, classes)
    loss = f"loss {run.read_result().metrics['test/loss']:.4f}"
    assert loss[:9] in run_command("evaluate", run.path).stdout


@pytest.mark.parametrize(
    ("y", "option", "message"),
    [
        (X[:, 0], "data.task=regresion", "did you mean regression"),
        (X, "data.task=multilabel", "must have a column of 0 and 1"),
        (X[:, 0], "data.task=classification", "200 classes"),
        (X[:, 0], "loss=cross_entropy", "choose from squared, absolute, huber"),
        (X[:, 0] > 0, "loss=huber", "choose from cross_entropy"),
        (X[:, 0], "class_weight=balanced", "needs classes"),
        (X > 0, "label_smoothing=0.1", "label_smoothing needs classes, one for each sample"),
    ],
)
def test_option_incompatible_with_task_is_refused(save_targets, tmp_path, y, option, message):
    with pytest.raises(reglab.Refusal, match=message):
        train_run(tmp_path, *save_targets(y), option)
