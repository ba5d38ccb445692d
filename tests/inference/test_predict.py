import os
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.special import softmax
from scipy.stats import entropy

import reglab
from reglab.errors import Refusal

from harness import train_run


def parse_probabilities(rows):
    return np.array([[float(v) for k, v in row.items() if k.startswith("p(")] for row in rows])


def test_arrays_get_training_time_preprocessing(
    run_predict, copied_run, tiny_arrays, reference_logits, tmp_path
):
    x = np.tile(tiny_arrays["x"], (4, 1, 1, 1))  # more than one batch
    np.savez(tmp_path / "new.npz", x=x[:, 0])
    rows = run_predict(copied_run.path, tmp_path / "new.npz")

    expected = softmax(reference_logits(x), axis=1)
    np.testing.assert_allclose(parse_probabilities(rows), expected, atol=1e-5)
    assert [int(row["class"]) for row in rows] == expected.argmax(1).tolist()
    assert rows[-1]["input"] == f"{tmp_path / 'new.npz'}[1199]"


def test_input_order_is_preserved_across_files_directories_and_arrays(
    run_predict, color_run, write_images, tmp_path
):
    red = tmp_path / "red.png"
    Image.new("RGB", (50, 30), (220, 30, 30)).save(red)
    np.save(tmp_path / "red.npy", np.full((1, 5, 6, 3), (220, 30, 30)) / 255)
    write_images(tmp_path / "images/deep", "blue", 2)
    rows = run_predict(color_run.path, red, tmp_path / "red.npy", tmp_path / "images")

    assert [row["class"] for row in rows] == ["red", "red", "blue", "blue"]
    assert rows[3]["input"] == str(tmp_path / "images/deep/1.png")
    np.testing.assert_allclose(*parse_probabilities(rows[:2]), rtol=1e-3)


def test_regression_outputs_values(run_command, toy_run, toy_function, tmp_path):
    np.savez(tmp_path / "new.npz", x=[0.25, 30])
    header, *lines = run_command("predict", toy_run.path, tmp_path / "new.npz").splitlines()
    assert header.split() == ["input", "value"]
    values = [float(line.split()[-1]) for line in lines]
    assert values == pytest.approx([toy_function(0.25), toy_function(30)], abs=1e-4)


def test_file_names_are_escaped(run_command, color_run, write_images, tmp_path, monkeypatch):
    monkeypatch.chdir(write_images(tmp_path, "red"))
    names = ["=1+1.png", "[bold]\x1b[2J\n.png", os.fsdecode(b"\xff.png")]
    for name in names:
        shutil.copy("0.png", name)
    escaped = [r"[bold]\x1b[2J\n.png", r"\udcff.png"]

    table = run_command("predict", color_run.path, *names)
    assert [line.split()[0] for line in table.splitlines()] == ["input", "=1+1.png", *escaped]
    assert run_command("predict", color_run.path, *names, "--out", "predictions.csv") == ""
    lines = (tmp_path / "predictions.csv").read_text().splitlines()
    assert [line.split(",")[0] for line in lines] == ["input", "'=1+1.png", *escaped]


@pytest.mark.parametrize(
    ("run", "arguments", "message"),
    [
        ("color_run", ["nowhere.png"], "nowhere.png does not exist"),
        ("color_run", ["empty"], "empty contains no images"),
        ("color_run", ["broken.png"], "broken.png is corrupt"),
        ("color_run", ["0.png", "--out", "0.png"], r"expected the name of a \.csv file"),
        ("color_run", ["0.png", "--out", "no/a.csv"], "directory no does not exist"),
        ("color_run", ["0.png", "--samples", "1"], "must be at least 2"),
        ("color_run", ["0.png", "--samples", "9"], "--samples needs dropout"),
        ("toy_run", ["0.png"], r"takes arrays of shape \(1,\)"),
    ],
)
def test_invalid_arguments_are_rejected(
    run_command, write_images, request, tmp_path, monkeypatch, run, arguments, message
):
    monkeypatch.chdir(write_images(tmp_path, "red"))
    (tmp_path / "empty").mkdir()
    (tmp_path / "broken.png").write_text("not an image")
    with pytest.raises(Refusal, match=message):
        run_command("predict", request.getfixturevalue(run).path, *arguments)


@pytest.mark.parametrize("layer", ["scratch", "torch"])
def test_monte_carlo_dropout_matches_theoretical_moments(tmp_path, layer):
    """Input dropout p on w·x + b preserves the mean, and gives the variance (wx)²·p/(1 − p)."""
    options = ["data=toy", "hidden=[]", "input_dropout=0.2", f"dropout_layer={layer}"]
    model = reglab.load_model(train_run(tmp_path, *options, "accelerator=cpu").path)
    w, b = model.network.output.weight.item(), model.network.output.bias.item()

    mean, std = model.predict(np.full(500, 3.0), samples=5)
    assert mean.mean() - b == pytest.approx(3 * w, rel=0.04)
    assert np.square(std).mean() == pytest.approx((3 * w) ** 2 * 0.2 / 0.8, rel=0.12)


def test_monte_carlo_dropout_is_seeded(run_predict, array_run, tiny_arrays, tmp_path):
    np.save(tmp_path / "one.npy", tiny_arrays["x"][:1])  # batch norm cannot train on one sample
    first, repeated, other = (
        run_predict(array_run.path, tmp_path / "one.npy", "--samples", 20, "--seed", seed)
        for seed in (0, 0, 1)
    )
    assert first == repeated != other
    assert 0 < float(first[0]["std"]) < 0.5
    assert float(first[0]["entropy"]) == pytest.approx(
        entropy(parse_probabilities(first)[0]), rel=1e-4
    )


def test_sampling_preserves_model_and_rng_state(array_run, tiny_arrays):
    model, x = reglab.load_model(array_run.path), tiny_arrays["x"]
    before, state = model.predict(x).mean, torch.get_rng_state()
    model.predict(x, samples=3)
    assert torch.equal(torch.get_rng_state(), state)
    np.testing.assert_array_equal(model.predict(x).mean, before)


@pytest.mark.parametrize("extra_args", [[], ["--samples", "2"]])
def test_non_finite_output_row_is_reported(run_command, array_run, tmp_path, extra_args):
    x = np.zeros((3, 1, 8, 8), np.float32)
    x[1] = 3e38
    np.savez(tmp_path / "x.npz", x=x, y=[0, 1, 2])
    with pytest.raises(Refusal, match=r"not finite for .*x\.npz\[1\]:"):
        run_command("predict", array_run.path, tmp_path / "x.npz", *extra_args)
    with pytest.raises(Refusal, match="not finite for row 1:"):
        run_command("evaluate", array_run.path, tmp_path / "x.npz")
