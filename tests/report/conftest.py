"""Run directories in the stored format, filled with synthetic scores."""

import csv
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from reglab.analysis.comparison import Comparison
from reglab.analysis.records import RunRecord, collect_runs
from reglab.storage.directories import FittedCurve, Result, RunDirectory, Snapshots
from reglab.storage.identity import format_run_name

DEFAULTS = {
    "data": {"name": "fashion_mnist", "_target_": "a.b", "root": None, "label_noise": 0.0},
    "augment": {},
    "penalty": {},
    "logger": {"tensorboard": {"_target_": "a.b"}},
    "hidden": [256, 256],
    "activation": "relu",
    "dropout": 0.0,
    "l1": 0.0,
    "l2": 0.0,
    "max_norm": 0.0,
    "mixup": 0.0,
    "lr": 0.5,
    "epochs": 10,
    "patience": None,
    "monitor": "val/acc",
    "select": "best",
}
LAYERS = ("layers.0", "layers.3", "layers.6")


def make_result(val, test=None, *, seed=0, status="finished", result=None, **options):
    """`val` and `test` are accuracies, or losses on the toy data, which has no classes."""
    config = DEFAULTS | options | {"seed": seed}
    scores = {"train": val + 0.05, "val": val, "test": val if test is None else test}
    if config["data"]["name"] == "toy":
        metrics = {f"{split}/loss": score for split, score in scores.items()}
    else:
        metrics = {f"{split}/acc": score for split, score in scores.items()}
        metrics |= {f"{split}/loss": 3 * (1.1 - score) for split, score in scores.items()}
    fields = {
        "metrics": metrics | {"weights/norm": 20.0 + seed} if status == "finished" else {},
        "best_epoch": config["epochs"] * 7 // 10,
        "epochs_run": config["epochs"],
        "data_fingerprint": f"split-{seed}",
        "device": "cpu",
        "versions": {"torch": "2.11.0"},
    }
    return Result(status=status, config=config, **fields | (result or {}))


@dataclass
class Study:
    """An output directory to which tests add synthetic runs."""

    out: Path

    def run(self, val=0.8, test=None, **arguments):
        result = make_result(val, test, **arguments)
        directory = RunDirectory(self.out / format_run_name(result.config, list(arguments)))
        directory.path.mkdir(parents=True)
        result.write_json(directory.result)
        is_toy = result.config["data"]["name"] == "toy"
        directory.write_history(list(generate_history(val, result, is_toy)))
        if result.status == "finished":
            make_snapshots(val, is_toy).write_json(directory.snapshots)
        return directory

    def setting(self, val, test=None, **options):
        """Add one run per score, with seeds 0, 1, 2 and so on. None adds a diverged run."""
        return [
            self.run(v or 0, t, seed=seed, status="finished" if v else "diverged", **options)
            for seed, (v, t) in enumerate(zip(val, test or val, strict=True))
        ]

    def compare(self, **baseline):
        return Comparison(collect_runs([self.out]).runs, baseline)

    def read(self, name):
        with (self.out / name).open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))


def generate_history(val, result, is_toy):
    for epoch in range(1, result.epochs_run + 1):
        decay = 0.6**epoch
        row = {"epoch": epoch, "train/loss": 0.1 + decay, "val/loss": val + decay}
        if not is_toy:
            row |= {"train/acc": val + 0.05 - decay / 2, "val/acc": val - decay / 3}
        yield row | {"weights/norm": 13 + val * epoch}


def make_snapshots(val, is_toy):
    edges = np.linspace(-val, val, 41)
    x = np.linspace(0, 1, 30)
    curves = {epoch: (2 * x + epoch / 10 * np.sin(9 * x)).tolist() for epoch in (1, 5, 10)}
    fit = FittedCurve(train_x=[0.1, 0.5, 0.9], train_y=[1, 0, 3], x=x.tolist(), y_by_epoch=curves)
    return Snapshots(
        initial_norms=dict(zip(LAYERS, (9.2, 9.2, 1.8), strict=True)),
        selected_norms=dict(zip(LAYERS, (16 * val, 13 * val, 7 * val), strict=True)),
        histogram_edges=edges.tolist(),
        histogram_counts=[int(1e4 * 0.6 ** abs(index - 19.5)) for index in range(40)],
        fit=fit if is_toy else None,
    )


@pytest.fixture(scope="session")
def new_study(tmp_path_factory):
    return lambda: Study(tmp_path_factory.mktemp("study"))


@pytest.fixture
def study(tmp_path):
    return Study(tmp_path / "study")


@pytest.fixture
def other_study(tmp_path):
    return Study(tmp_path / "other")


@pytest.fixture(scope="session")
def build_comparison():
    """A function that builds an in-memory `Comparison` from scores of shape (settings, seeds)."""

    def build(val, test):
        runs = []
        for (index, seed), score in np.ndenumerate(val):
            result = Result.model_construct(status="finished", config={}, metrics={}, versions={})
            metrics = {"val/acc": score, "test/acc": test[index, seed]}
            options = {"l2": index, "monitor": "val/acc"}
            runs.append(RunRecord(RunDirectory(Path()), result, seed, str(index), options, metrics))
        return Comparison(runs, {})

    return build
