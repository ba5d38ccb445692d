"""End-to-end tests: the statistics that real runs record, and the verdict built from them."""

import csv

import numpy as np
import pytest
from PIL import Image
from sklearn import dummy, ensemble, linear_model, metrics
from sklearn.calibration import calibration_curve
from sklearn.preprocessing import StandardScaler

from reglab import arrays, load_model, load_study
from reglab.data.splits import split_source
from reglab.report.build import write_report
from reglab.report.verdict import build_verdict
from reglab.storage.directories import Jackknife, References
from reglab.training.references import L2_STRENGTHS

from harness import interrupt_at_epoch, run_cli, run_sweep, train_run

FAST_OPTIONS = ["hidden=[16]", "dropout=0", "logger=none", "epochs=8"]
X = np.random.default_rng(0).normal(size=(600, 5))
NOISE = np.random.default_rng(1).normal(size=600)
LABELS = (X[:, 0] + X[:, 1] + NOISE > 0).astype(int)


@pytest.fixture
def write_data(tmp_path):
    def write(x=X, y=LABELS, **extra_arrays):
        np.savez(tmp_path / "data.npz", x=x, y=y, **extra_arrays)
        return [*FAST_OPTIONS, "data=arrays", f"data.root={tmp_path / 'data.npz'}"]

    return write


def get_verdict_text(out, *jobs):
    run_sweep(out, *jobs)
    verdict = build_verdict(*write_report([out], out).comparisons)
    return " ".join([verdict.headline, verdict.detail, *verdict.notes])


def read_csv(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("groups", [{}, {"groups": np.arange(600) // 8}], ids=["samples", "groups"])
def test_jackknife_matches_stored_predictions(tmp_path, write_data, groups):
    run = train_run(tmp_path, *write_data(**groups), "metrics=auroc", "data.test_size=48")
    stored, jackknife = np.load(run.predictions), Jackknife.read_json(run.jackknife)
    y, exact = LABELS[stored["rows"]], load_model(run.path).predict(X[stored["rows"]]).mean
    assert np.array_equal(stored["targets"], y)
    assert stored["predictions"] == pytest.approx(exact, abs=1e-3)
    assert (stored["predicted"] == y).mean() == run.read_result().metrics["test/acc"]

    units = groups.get("groups", np.arange(600))[stored["rows"]]
    assert jackknife.units == len(set(units))
    sklearn_scorers = {
        "acc": lambda rows: metrics.accuracy_score(y[rows], exact[rows].argmax(1)),
        "loss": lambda rows: metrics.log_loss(y[rows], exact[rows]),
        "auroc": lambda rows: metrics.roc_auc_score(y[rows], exact[rows, 1]),
    }
    for name, score in sklearn_scorers.items():
        expected = sorted(score(units != unit) for unit in set(units))
        assert sorted(jackknife.scores[name]) == pytest.approx(expected, abs=1e-5)


def test_two_ranks_preserve_prediction_order(tmp_path, write_data):
    (run,) = run_sweep(
        tmp_path / "out", [*write_data(), "devices=2", "accelerator=cpu", "data.test_size=33"]
    )
    stored = np.load(run.predictions)
    exact = load_model(run.path).predict(X[stored["rows"]]).mean
    assert stored["predictions"] == pytest.approx(exact, abs=1e-3)


@pytest.mark.parametrize("task", ["classification", "regression", "multilabel"])
def test_references_match_sklearn_and_are_fitted_once_per_split(tmp_path, write_data, task):
    y = {"classification": X[:, :3].argmax(1), "regression": 1e4 * (X[:, 0] ** 2 + NOISE)}
    options = write_data(y=y.get(task, X[:, :2] + NOISE[:, None] > 0))
    jobs = [[*options, f"l2={l2}", f"seed={seed}"] for l2 in (0, 0.1) for seed in (0, 1)]
    assert sum(run.references.exists() for run in run_sweep(tmp_path / "out", *jobs[:3])) == 2
    assert sum(run.references.exists() for run in run_sweep(tmp_path / "out", *jobs)) == 2

    models = ("constant", "linear", "boosting")
    is_regression = task == "regression"
    compute_loss = metrics.mean_squared_error if is_regression else metrics.log_loss

    def list_predictions(name, x, y, held_out):
        """Return the held-out predictions of each candidate model."""
        if name == "boosting" and is_regression:
            return list(ensemble.HistGradientBoostingRegressor().fit(x, y).staged_predict(held_out))
        if name == "boosting":
            model = ensemble.HistGradientBoostingClassifier(l2_regularization=1)
            return list(model.fit(x, y).staged_predict_proba(held_out))
        model_class = linear_model.Ridge if is_regression else linear_model.LogisticRegression
        candidates = [model_class(alpha=len(y) * strength, tol=1e-8) for strength in L2_STRENGTHS]
        if name == "constant":
            candidates = [dummy.DummyRegressor() if is_regression else dummy.DummyClassifier()]
        method = "predict" if is_regression else "predict_proba"
        return [getattr(model.fit(x, y), method)(held_out) for model in candidates]

    def compute_expected_losses(name, seed):
        splits = split_source(arrays(tmp_path / "data.npz"), seed)
        parts, n = (splits.train, splits.val, splits.test), len(splits.val.y)
        standardize = StandardScaler().fit(splits.train.x).transform
        x, held_out = standardize(splits.train.x), standardize(np.r_[splits.val.x, splits.test.x])
        for y, y_val, y_test in zip(*(np.c_[part.y].T for part in parts), strict=True):
            candidates = list_predictions(name, x, y, held_out)
            best = min(candidates, key=lambda output: compute_loss(y_val, output[:n]))
            yield compute_loss(y_test, best[n:])

    rows = read_csv(tmp_path / "out/references.csv")
    assert [(row["model"], row["n"]) for row in rows] == [(name, "2") for name in models]
    for row in rows:
        losses = [loss for seed in (0, 1) for loss in compute_expected_losses(row["model"], seed)]
        tolerance = {"boosting": 0.03, "linear": 0.01}.get(row["model"], 1e-3)  # bins; solver
        assert float(row["test/loss"]) == pytest.approx(np.mean(losses), rel=tolerance)


def test_constant_reference_minimizes_configured_loss(tmp_path, write_data):
    y = np.exp(2 * NOISE)
    (run,) = run_sweep(tmp_path / "out", [*write_data(y=y), "loss=absolute", "references=false"])
    splits = split_source(arrays(tmp_path / "data.npz"), 0)
    (constant,) = References.read_json(run.references).models.values()
    median = np.abs(splits.test.y - np.median(splits.train.y)).mean()
    assert constant.metrics["test/mae"] == pytest.approx(median, rel=0.01)


@pytest.mark.parametrize(
    ("arrays", "options", "phrase"),
    [
        ({"y": np.arange(600) % 2}, [], "Nothing was learned"),
        ({"y": X[:, 0] + 0.5 * NOISE}, ["lr=1e-7"], "A linear model does learn"),
        ({"y": X[:, 0] ** 2 + X[:, 1] + 0.3 * NOISE}, ["hidden=[]"], "The network underfits"),
        ({}, [], "A simple model is as good"),
        ({"y": X[:, 0] + X[:, 1]}, [], "the target has leaked"),
        (
            {"y": X[:, 0] * X[:, 1] + 0.1 * NOISE},
            ["epochs=100", "batch_size=32", "hidden=[64]", "data.test_size=300"],
            "The network beats",
        ),
        (
            {"y": X[:, 0] * X[:, 1] + 0.1 * NOISE},
            ["epochs=100", "batch_size=32", "hidden=[64]"],
            "too small to be sure",
        ),
        ({}, ["data.folds=3"], "Tested on 2 of the 3 folds"),
    ],
)
def test_verdict_includes_expected_diagnosis(tmp_path, write_data, arrays, options, phrase):
    jobs = [
        [*write_data(**arrays), *options, f"l2={l2}", f"seed={s}"]
        for l2 in (0, 1e-4)
        for s in (0, 1)
    ]
    text = get_verdict_text(tmp_path / "out", *jobs)
    assert phrase in text
    assert ("leaked" in text) == ("leaked" in phrase)
    assert ("Nothing" in text) == ("learn" in phrase)


def test_overfitted_network_is_not_diagnosed_as_underfitting(tmp_path, write_data):
    options = [*write_data(), "hidden=[128,128]", "epochs=100", "data.train_size=100"]
    assert "no regulariser" not in get_verdict_text(tmp_path / "out", options)


def test_crossfit_removes_epoch_selection_bias(tmp_path, write_data):
    options = [
        *write_data(y=np.arange(600) % 2),
        "epochs=30",
        "lr=1",
        "batch_size=64",
        "references=false",
    ]
    jobs = [[*options, f"select={s}", f"seed={n}"] for s in ("best", "last") for n in range(12)]
    run_sweep(tmp_path / "out", *jobs)
    (comparison,) = write_report([tmp_path / "out"], tmp_path / "out").comparisons
    (best,) = (s for s in comparison.ranked if s.options["select"] == "best")
    assert comparison.ranking_metric == "crossfit/acc"
    assert best.get_estimate("val/acc").mean > 0.54
    assert best.get_estimate("crossfit/acc").mean == pytest.approx(0.5, abs=0.03)


def test_resumed_run_records_identical_statistics(tmp_path, write_data):
    uninterrupted = train_run(tmp_path / "uninterrupted", *write_data())
    interrupt_at_epoch(4, tmp_path / "resumed", *write_data())
    resumed = train_run(tmp_path / "resumed", *write_data())
    assert "crossfit/acc" in uninterrupted.read_result().metrics
    assert resumed.read_result().metrics == uninterrupted.read_result().metrics
    assert resumed.jackknife.read_bytes() == uninterrupted.jackknife.read_bytes()


def test_sweep_directory_resolves_to_best_run(tmp_path, write_data):
    out = tmp_path / "out"
    process = run_cli(
        "train", "-m", *write_data(), "lr=1e-4,0.2", "seed=0,1,2", "data.folds=3", f"out={out}"
    )
    rows = [row for row in read_csv(out / "results.csv") if row["lr"] == "0.2"]
    best = max(rows, key=lambda row: float(row["val/acc"]))
    assert f"Run to use: {best['folder']}\n" in process.stdout
    assert "3 paired seeds on 600 test samples" in " ".join(process.stdout.split())
    assert best["folder"] in run_cli("evaluate", out).stderr
    assert f"acc {float(best['test/acc']):.4f}" in run_cli("evaluate", out).stdout
    assert np.array_equal(*(load_model(path).predict(X).mean for path in (out, best["folder"])))
    first = read_csv(out / "summary.csv")[0]
    assert float(first["test/acc_ci95_full"]) >= float(first["test/acc_ci95"]) > 0


def test_runs_without_predictions_report_seed_only_intervals(tmp_path, write_data):
    for run in run_sweep(tmp_path / "out", *([*write_data(), f"seed={seed}"] for seed in (0, 1))):
        for file in (run.predictions, run.jackknife, run.references):
            file.unlink()
    assert "over seeds alone" in " ".join(run_cli("report", tmp_path / "out").stdout.split())
    assert read_csv(tmp_path / "out/summary.csv")[0]["test/acc_ci95_full"] == ""


def test_prediction_charts_match_sklearn(tmp_path, write_data):
    (run,) = run_sweep(tmp_path / "out", [*write_data(), "data.test_size=400"])
    stored, figures = np.load(run.predictions), load_study(tmp_path / "out").figures
    percentages = figures["confusion"].axes[0].images[0].get_array().data ** 2
    expected = metrics.confusion_matrix(stored["targets"], stored["predicted"], normalize="true")
    assert percentages == pytest.approx(100 * expected)
    is_correct, confidence = stored["targets"] == stored["predicted"], stored["predictions"].max(1)
    expected = calibration_curve(is_correct, confidence.astype(float) + 1e-9, n_bins=10)[::-1]
    for point in figures["reliability"].axes[0].lines[0].get_xydata():
        assert np.isclose(100 * np.transpose(expected), point, atol=0.01).all(1).any()


def test_feature_image_highlights_informative_pixel(tmp_path, write_data):
    x = np.random.default_rng(0).normal(size=(600, 1, 6, 6))
    run = train_run(
        tmp_path, *write_data(x=x, y=(x[:, 0, 1, 4] > 0).astype(int)), "hidden=[7]", "epochs=30"
    )
    pixels = np.asarray(Image.open(run.features))[..., 0].reshape(7, 7, 7)[:6, :, :6]
    strength = np.abs(pixels - 127.5).mean(1)
    assert np.unravel_index(strength.argmax(), (6, 6)) == (1, 4)
