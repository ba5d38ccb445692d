import re

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn import metrics

from reglab.errors import Refusal

from harness import run_cli, train_run


def parse_metric(text, name):
    return float(re.search(rf"  {name} (\S+)", text)[1])


@pytest.mark.parametrize("split", ["train", "val", "test"])
def test_copied_run_reproduces_stored_metrics(run_command, copied_run, split):
    text = run_command("evaluate", copied_run.path, "--split", split)
    stored = copied_run.read_result().metrics
    for name in ("acc", "loss"):
        assert parse_metric(text, name) == pytest.approx(stored[f"{split}/{name}"], abs=6e-5)


def test_cli_scores_test_split_of_single_run(toy_run):
    process = run_cli("evaluate", toy_run.path.parent)
    assert (process.returncode, process.stderr) == (0, "")
    assert process.stdout.startswith("test: 1,000 samples")
    stored = toy_run.read_result().metrics["test/loss"]
    assert parse_metric(process.stdout, "loss") == pytest.approx(stored, abs=6e-5)


def test_metrics_match_scikit_learn(
    run_command, array_run, tiny_arrays, reference_logits, tmp_path
):
    x, y = tiny_arrays["x"], tiny_arrays["y"]
    np.savez(tmp_path / "all.npz", x=x[:200], y=y[:200], x_test=x[200:], y_test=y[200:])
    text = run_command("evaluate", array_run.path, tmp_path / "all.npz", "-o", tmp_path / "t.csv")

    predicted, table = reference_logits(x).argmax(1), pd.read_csv(tmp_path / "t.csv")
    expected = np.transpose(metrics.precision_recall_fscore_support(y, predicted))
    np.testing.assert_allclose(table[["precision", "recall", "f1", "samples"]], expected)
    confusion = metrics.confusion_matrix(y, predicted).tolist()
    assert table[["as 0", "as 1", "as 2"]].to_numpy().tolist() == confusion
    assert [list(map(int, line.split()[2:])) for line in text.splitlines()[-3:]] == confusion
    loss = metrics.log_loss(y, softmax(reference_logits(x), axis=1))
    assert parse_metric(text, "loss") == pytest.approx(loss, abs=6e-5)

    text = run_command("evaluate", array_run.path, "--split", "test", tmp_path / "all.npz")
    assert parse_metric(text, "acc") == pytest.approx((predicted == y)[200:].mean())


def test_absent_class_does_not_shift_labels(
    run_command, array_run, tiny_arrays, reference_logits, tmp_path
):
    x, y = (tiny_arrays[name][tiny_arrays["y"] > 0] for name in "xy")
    np.savez(tmp_path / "some.npz", x=x, y=y)
    text = run_command("evaluate", array_run.path, tmp_path / "some.npz")
    assert parse_metric(text, "acc") == pytest.approx((reference_logits(x).argmax(1) == y).mean())


def test_class_directories_are_matched_by_name(run_command, color_run, write_images, tmp_path):
    write_images(tmp_path / "new/red", "red", 3)
    write_images(tmp_path / "new/red/mislabelled", "green")
    text = run_command("evaluate", color_run.path, tmp_path / "new")
    lines = [line.split() for line in text.splitlines()]
    assert parse_metric(text, "acc") == 0.75
    assert ["blue", "0", "–", "–", "–"] in lines
    assert ["#2", "red", "0", "1", "3"] in lines

    write_images(tmp_path / "new/grean", "green")
    with pytest.raises(Refusal, match=r"grean is not one of the training classes: .* green"):
        run_command("evaluate", color_run.path, tmp_path / "new")


def test_regression_metrics_match_scikit_learn(run_command, toy_run, toy_function, tmp_path):
    x = np.linspace(0, 1, 9)
    np.savez(tmp_path / "new.npz", x=x, y=x**2)
    run_command("evaluate", toy_run.path, tmp_path / "new.npz", "--out", tmp_path / "t.csv")
    metric_functions = (
        metrics.root_mean_squared_error,
        metrics.mean_absolute_error,
        metrics.r2_score,
    )
    expected = [metric(x**2, toy_function(x)) for metric in metric_functions]
    actual = pd.read_csv(tmp_path / "t.csv")[["rmse", "mae", "r2"]].iloc[0]
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("run", "shape", "y", "message"),
    [
        ("array_run", (2, 1, 8, 8), [0, 7], "'7' is not one of the training classes"),
        ("array_run", (2, 1, 8, 8), [0.5, 1.0], "'0.5' is not one of the training classes"),
        ("array_run", (2, 1, 4, 16), [0, 1], r"shape \(1, 8, 8\), got \(1, 4, 16\)"),
        ("toy_run", (2, 1), ["a", "b"], "y holds text"),
        ("toy_run", (2, 1), np.eye(2), "y has 2 values per sample, expected 1"),
    ],
)
def test_incompatible_data_is_rejected(run_command, request, tmp_path, run, shape, y, message):
    np.savez(tmp_path / "invalid.npz", x=np.zeros(shape), y=y)
    with pytest.raises(Refusal, match=message):
        run_command("evaluate", request.getfixturevalue(run).path, tmp_path / "invalid.npz")


def test_moved_data_needs_root_and_changed_data_is_rejected(
    run_command, tiny, tiny_arrays, tmp_path
):
    file = tmp_path / "data.npz"
    np.savez(file, **tiny_arrays)
    run = train_run(tmp_path / "out", *tiny, f"data.root='{file}'")
    before = run_command("evaluate", run.path)

    new_path = file.rename(tmp_path / "new_path.npz")
    with pytest.raises(Refusal, match=r"data\.npz.*pass --root"):
        run_command("evaluate", run.path)
    assert run_command("evaluate", run.path, "--root", new_path) == before

    np.savez(file, x=tiny_arrays["x"], y=np.r_[1, tiny_arrays["y"][1:]])
    with pytest.raises(Refusal, match="the data has changed"):
        run_command("evaluate", run.path)
