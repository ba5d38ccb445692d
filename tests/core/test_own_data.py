"""Training with default options on user data in arbitrary units and conventions."""

import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn import datasets
from sklearn import metrics as sk
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.preprocessing import StandardScaler

import reglab
from reglab.data.splits import split_source

import stock
from harness import open_onnx, plan_jobs, read_config, run_cli, run_sweep, train_run

GENERATOR = np.random.default_rng(0)
X = GENERATOR.normal(size=(400, 4))
Y = 2 * X[:, 0] - X[:, 1] + 0.3 * GENERATOR.normal(size=400)
FAST_OPTIONS = ["hidden=[16]", "dropout=0", "epochs=30", "logger=none"]


@pytest.fixture(scope="module")
def save_arrays(tmp_path_factory):
    """Save arrays as a.npz, and return an output directory followed by the data options."""

    def save_arrays(**arrays):
        directory = tmp_path_factory.mktemp("own")
        np.savez(directory / "a.npz", **arrays)
        return [
            directory / "out",
            "data=arrays",
            f"data.root='{directory}/a.npz'",
            "accelerator=cpu",
        ]

    return save_arrays


@pytest.fixture(scope="module")
def reference_metrics(save_arrays):
    return (
        train_run(*save_arrays(x=X, y=Y), *FAST_OPTIONS, "l2=1e-3", "batch_size=64")
        .read_result()
        .metrics
    )


SCALES = st.integers(-6, 9).map(lambda power: 10.0**power)


@settings(max_examples=12, suppress_health_check=list(HealthCheck))
@given(SCALES, SCALES, SCALES, SCALES)
def test_results_are_invariant_to_feature_and_target_units(
    save_arrays, reference_metrics, a, b, c, d
):
    b, d = min(b, 1e12 * a), min(d, 1e12 * c)  # beyond that, float64 itself loses the data
    run = train_run(
        *save_arrays(x=a * X + b, y=c * Y - d), *FAST_OPTIONS, "l2=1e-3", "batch_size=64"
    )
    metrics = run.read_result().metrics
    assert reference_metrics["test/r2"] > 0.95
    assert metrics["test/r2"] == pytest.approx(reference_metrics["test/r2"], abs=2e-3)
    assert metrics["test/loss"] == pytest.approx(
        c**2 * reference_metrics["test/loss"], rel=0.03, abs=0
    )
    assert metrics["test/rmse"] ** 2 == pytest.approx(metrics["test/loss"], rel=1e-3, abs=0)


@pytest.mark.parametrize("offset", [0, 1e12])
def test_metrics_and_predictions_are_in_target_units(save_arrays, offset):
    x, y = X + np.array([offset, 0, 0, 0]), np.c_[1e4 * Y + offset, X[:, 2] / 100]
    out, *options = save_arrays(x=x, y=y)
    run = train_run(out, *options, *FAST_OPTIONS, "dropout=0.1")
    test = stock.build_data_module(read_config(run)).splits.test
    model, metrics = reglab.load_model(run.path), run.read_result().metrics
    values = model.predict(test.x).mean
    assert sk.r2_score(test.y, values) == pytest.approx(metrics["test/r2"], abs=1e-5)
    assert sk.mean_squared_error(test.y, values) == pytest.approx(metrics["test/loss"], rel=1e-4)
    untrained_run = train_run(
        out, *options, *FAST_OPTIONS, "epochs=1", "lr=1e-30", "shrinkage=false"
    )
    final = untrained_run.read_result().metrics["train/loss"]
    assert untrained_run.read_history()[0]["train/loss"] == pytest.approx(final, rel=1e-5)
    assert f"r2 {metrics['test/r2']:.4f}" in run_cli("evaluate", run.path).stdout
    assert 100 < np.median(model.predict(test.x, samples=20).std[:, 0]) < 1e4

    assert run_cli("export", run.path).returncode == 0
    session = open_onnx(run.path / "model.onnx")
    np.testing.assert_allclose(session.run(None, {"input": test.x})[0][:, 0], values[:, 0], atol=1)


@pytest.mark.parametrize(
    ("y", "task"),
    [
        (X[:, :3].argmax(1).astype(float), "classification"),
        (np.eye(3)[X[:, :3].argmax(1)], "classification"),
        (np.sign(Y), "classification"),
        (np.arange(400) % 50, "classification"),
        (np.array([3, 5, 8])[np.arange(400) % 3], "classification"),
        ((X > 0).astype(float), "multilabel"),
        (GENERATOR.poisson(np.exp(2.5 + 0.6 * X[:, 0])), "regression"),
        (GENERATOR.integers(18, 90, 400), "regression"),
        ((1000 * Y).astype(int), "regression"),
        (np.round(6 + X[:, 0]), "regression"),
        (GENERATOR.integers(9, size=(400, 2)), "regression"),
        (np.repeat(range(6), [150, 140, 70, 30, 8, 2]), None),
        (np.repeat([1.0, 2, 3, 4, 5], [30, 40, 80, 150, 100]), None),
        (np.arange(400) % 40 * 7, None),
        (np.r_[0:101, GENERATOR.integers(101, size=299)], None),
    ],
)
def test_task_is_inferred_or_refused_as_ambiguous(save_arrays, y, task):
    out, *options = save_arrays(x=X, y=y)
    if task is None:
        with pytest.raises(reglab.Refusal, match=r"set data\.task="):
            plan_jobs(out, options)
    else:
        assert plan_jobs(out, options)[0].data_summary.startswith(task)


@pytest.mark.parametrize("name", ["breast_cancer", "wine", "diabetes"])
def test_defaults_match_linear_model(save_arrays, name):
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    run = train_run(*save_arrays(x=x, y=y), "logger=none")
    splits, metrics = stock.build_data_module(read_config(run)).splits, run.read_result().metrics
    scaler = StandardScaler().fit(splits.train.x)
    model = LinearRegression() if name == "diabetes" else LogisticRegression()
    model.fit(scaler.transform(splits.train.x), splits.train.y)
    linear = model.score(scaler.transform(splits.test.x), splits.test.y)
    assert metrics.get("test/r2", metrics.get("test/acc")) > linear - 0.05


def test_default_learning_rate_suits_correlated_features(save_arrays):
    x = X[:, :1] + 0.3 * np.random.default_rng(0).normal(size=(400, 64))
    run = train_run(*save_arrays(x=x, y=X[:, 0]), "hidden=[]", "logger=none")
    assert run.read_result().metrics["test/r2"] > 0.95


def test_rare_class_is_learned(save_arrays):
    x = np.random.default_rng(0).normal(size=(1500, 4))
    result = train_run(*save_arrays(x=x, y=x[:, 0] > 2), "hidden=[32]", "logger=none").read_result()
    assert result.config["monitor"] == "val/loss"
    assert result.metrics["test/balanced_acc"] > 0.85


def test_sweep_shares_auto_options_and_keeps_explicit_ones(save_arrays):
    out, *options = save_arrays(x=X[:, [0] * 40] + X[:, [1]] * np.arange(40) / 400, y=Y)
    variants = [[], ["seed=1"], ["batch_size=8"], ["dropout=0"], ["data.train_size=50"]]
    jobs = plan_jobs(out, *([*options, *overrides] for overrides in variants))
    assert {(job.config.lr, job.config.epochs) for job in jobs} == {(0.02, 200)}  # 0.9 / 40
    (job,) = plan_jobs(out, [*options, "lr=0.3", "epochs=10"])
    assert (job.config.lr, job.config.epochs, job.config.optimizer.name) == (0.3, 10, "sgd")
    (job,) = plan_jobs(out, [*options, "data.adapt=false"])
    assert job.config.epochs == 10


def get_row_bytes(samples):
    return {row.tobytes() for row in samples.x}


@given(st.integers(0, 99), st.lists(st.integers(1, 5), min_size=30, max_size=60))
def test_duplicates_stay_in_one_split(seed, repeats):
    x = X[: len(repeats)].repeat(repeats, axis=0)
    splits = split_source(reglab.Source(reglab.Samples(x, x[:, 0] > 0)), seed)
    sets = [get_row_bytes(part) for part in (splits.train, splits.val, splits.test)]
    assert sum(map(len, sets)) == len(set().union(*sets)) == len(repeats)
    assert sum(len(part.y) for part in (splits.train, splits.val, splits.test)) == len(x)


DISCRETE = np.random.default_rng(0).integers(3, size=(500, 4))
LIKERT = np.random.default_rng(0).integers(5, size=(300, 7))


@pytest.mark.parametrize(
    ("x", "y", "are_duplicates"),
    [
        (DISCRETE, DISCRETE[:, 0], False),
        (np.eye(3)[DISCRETE].reshape(500, 12), DISCRETE[:, 0], False),
        ((np.arange(400.0) % 50)[:, None] ** [1, 2, 3], Y, False),
        ((np.arange(400.0) % 8)[:, None] ** [1, 2, 3], np.arange(400) % 2, False),
        (np.tile(LIKERT, (3, 1)), np.tile(Y[:300] > 0, 3), True),
        (np.tile(X[:, :1], (4, 1)), np.tile(Y > 0, 4), True),
        (np.r_[X, X[:40]], np.r_[Y > 0, Y[:40] < 0], True),
    ],
    ids=["discrete", "one-hot", "replicates", "few designs", "ratings", "one column", "relabelled"],
)
def test_natural_repeats_are_not_duplicates(x, y, are_duplicates):
    splits = split_source(reglab.Source(reglab.Samples(x, y)), 0)
    assert (
        get_row_bytes(splits.train).isdisjoint(get_row_bytes(splits.test))
        == are_duplicates
        == bool(splits.method_description)
    )


def test_predefined_splits_are_used_and_checked_for_overlap(save_arrays):
    arrays = {"train_x": X[:300], "train_y": Y[:300], "testX": X[290:], "test_labels": Y[290:]}
    out, *options = save_arrays(**arrays, weights=Y)
    process = run_cli("train", *options, *FAST_OPTIONS, f"out={out}")
    summary = (
        "regression of 1 value from inputs of shape 4; 255 training, 45 validation and 100 test "
        "samples. Excluded: the array 'weights'; 10 test samples that are also training samples."
    )
    assert process.stdout.startswith(f"Data: {summary}\nChosen for it: lr=0.05 monitor=val/loss\n")
    for name in ("report", "evaluate"):
        assert summary in run_cli(name, out).stdout
    assert summary.replace("'", "&#39;") in (out / "report.html").read_text("utf-8")

    out, *options = save_arrays(
        x=X[:300], y=Y[:300], x_val=X[300:], y_val=Y[300:], x_test=X[300:], y_test=Y[300:]
    )
    with pytest.raises(reglab.Refusal, match="the test set is identical to the validation set"):
        plan_jobs(out, options)


@pytest.mark.parametrize("normalize", ["true", "symmetric"])
@pytest.mark.parametrize("white", [None, 1, 255], ids=["bytes", "floats to 1", "floats to 255"])
def test_pixel_representations_score_equally_or_are_refused(
    save_arrays, tmp_path, white, normalize
):
    y = np.arange(120) % 2
    pixels = np.random.default_rng(0).integers(100, size=(120, 1, 6, 6), dtype=np.uint8)
    pixels[y == 1, :, 2] += 100
    representations = {None: pixels, 1: pixels / 255, 255: pixels.astype(np.float32)}
    options = [*FAST_OPTIONS, f"data.normalize={normalize}", "select=last", "lr=0.1"]
    run, uint8_run = (
        train_run(*save_arrays(x=x, y=y), *options) for x in (representations[white], pixels)
    )
    assert run.read_result().metrics == pytest.approx(uint8_run.read_result().metrics, rel=1e-3)

    model = reglab.load_model(run.path)
    expected = model.predict(representations[white]).mean
    np.testing.assert_allclose(model.predict(pixels).mean, expected, atol=1e-5)
    Image.fromarray(pixels[1, 0]).save(tmp_path / "a.png")
    np.save(tmp_path / "b.npy", representations[white][:1])
    run_cli("predict", run.path, tmp_path / "a.png", tmp_path / "b.npy", "-o", tmp_path / "p.csv")
    np.testing.assert_allclose(
        pd.read_csv(tmp_path / "p.csv")["p(1)"], expected[1::-1, 1], atol=1e-5
    )
    with pytest.raises(reglab.Refusal, match="give uint8, or floats from 0 to"):
        model.predict(representations[1 if white == 255 else 255])


def test_outlier_inputs_cause_warning(save_arrays, tmp_path):
    run = train_run(*save_arrays(x=np.c_[X, np.zeros(400)], y=Y), *FAST_OPTIONS, "epochs=1")
    model, x = reglab.load_model(run.path), np.c_[X[:3], np.zeros(3)]
    with warnings.catch_warnings(action="error"):
        # The last feature was constant in training, so its value is ignored.
        ignored = model.predict(x + np.array([0, 0, 0, 0, 1e9])).mean
        np.testing.assert_array_equal(ignored, model.predict(x).mean)
    x[2, 1] = 5000
    np.save(tmp_path / "x.npy", x)
    assert (
        "1 of 3 samples far outside the training data: 5000 at [2, 1]"
        in run_cli("predict", run.path, tmp_path / "x.npy").stderr
    )


def test_uint8_is_refused_by_model_with_other_float_scale(tiny, tmp_path):
    model = reglab.load_model(train_run(tmp_path, *tiny).path)
    with pytest.raises(reglab.Refusal, match="floats of another scale"):
        model.predict(np.zeros((1, 1, 8, 8), np.uint8))


def test_float_images_without_channel_axis_are_refused(save_arrays):
    with pytest.raises(reglab.Refusal, match="need a channel axis"):
        train_run(
            *save_arrays(x=GENERATOR.random((20, 6, 6)), y=np.arange(20) % 2), "augment=hflip"
        )


def test_scaled_targets_train_identically_on_two_ranks(save_arrays):
    out, *options = save_arrays(x=X, y=1e6 * Y)
    (distributed_run,) = run_sweep(out, [*options, *FAST_OPTIONS, "devices=2", "epochs=3"])
    single_run = train_run(out, *options, *FAST_OPTIONS, "epochs=3")
    assert distributed_run.read_history() == [
        pytest.approx(row, rel=1e-4) for row in single_run.read_history()
    ]
