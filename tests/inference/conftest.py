import csv
import importlib
import io
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from reglab.storage.directories import RunDirectory

from harness import train_run

COLORS = {"blue": (30, 30, 220), "green": (30, 220, 30), "red": (220, 30, 30)}


@pytest.fixture
def run_command(capsys):
    """Run a command in this process and return its stdout. A `Refusal` propagates."""

    def run_command(name, *arguments):
        capsys.readouterr()
        assert importlib.import_module(f"reglab.cli.{name}").main(list(map(str, arguments))) == 0
        return capsys.readouterr().out

    return run_command


@pytest.fixture
def run_predict(run_command):
    def run_predict(*arguments):
        text = run_command("predict", *arguments, "--format", "csv")
        return list(csv.DictReader(io.StringIO(text)))

    return run_predict


@pytest.fixture(scope="session")
def write_images():
    def write_images(directory, color, count=1):
        rng = np.random.default_rng(count)
        directory.mkdir(parents=True, exist_ok=True)
        for index in range(count):
            pixels = COLORS[color] + rng.integers(-30, 30, (12, 20, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{index}.png")
        return directory

    return write_images


@pytest.fixture(scope="session")
def color_run(tmp_path_factory, write_images):
    """A run that classifies blue, green and red images with 100% accuracy."""
    root = tmp_path_factory.mktemp("colors")
    for color in COLORS:
        write_images(root / "images" / color, color, 20)
    data = ["data=image_folder", f"data.root='{root / 'images'}'", "data.size=[5,6]"]
    options = ["data.normalize=true", "hidden=[8]", "dropout=0", "lr=0.2", "select=last"]
    return train_run(root / "out", *data, *options, "accelerator=cpu")


@pytest.fixture(scope="session")
def array_run(tmp_path_factory, tiny):
    options = ["dropout=0.3", "batch_norm=true", "data.label_noise=0.2", "seed=3"]
    return train_run(tmp_path_factory.mktemp("out"), *tiny, *options)


@pytest.fixture(scope="session")
def tiny_arrays(array_run):
    return dict(np.load(array_run.read_result().config["data"]["root"]))


@pytest.fixture(scope="session")
def toy_run(tmp_path_factory):
    options = ["data=toy", "hidden=[]", "data.normalize=true", "accelerator=cpu"]
    return train_run(tmp_path_factory.mktemp("out"), *options)


@pytest.fixture(scope="session")
def toy_function(toy_run):
    """The toy run's function, computed from its checkpoint."""
    checkpoint = torch.load(toy_run.best, weights_only=True)
    (mean,), (std,) = checkpoint["reglab"]["mean"], checkpoint["reglab"]["std"]
    slope, bias = (
        checkpoint["state_dict"][f"network.output.{p}"].item() for p in ("weight", "bias")
    )
    return lambda x: slope * (x - mean) / std + bias


@pytest.fixture(scope="session")
def reference_logits(array_run):
    """The array run's logits, computed from its checkpoint with NumPy."""
    checkpoint = torch.load(array_run.best, weights_only=True)
    w = {
        k.removeprefix("network."): v.double().numpy() for k, v in checkpoint["state_dict"].items()
    }

    def compute_logits(x):
        x = ((x - checkpoint["reglab"]["mean"]) / checkpoint["reglab"]["std"]).reshape(len(x), -1)
        for n in (1, 2):
            x = x @ w[f"hidden{n}.weight"].T + w[f"hidden{n}.bias"]
            x -= w[f"batch_norm{n}.running_mean"]
            x /= np.sqrt(w[f"batch_norm{n}.running_var"] + 1e-5)
            x = np.maximum(x * w[f"batch_norm{n}.weight"] + w[f"batch_norm{n}.bias"], 0)
        return x @ w["output.weight"].T + w["output.bias"]

    return compute_logits


@pytest.fixture
def copied_run(array_run, tmp_path):
    """A copy of `array_run` that a test may modify."""
    return RunDirectory(shutil.copytree(array_run.path, tmp_path / "sent to mé"))
