from pathlib import Path

import pytest
import torch

import reglab


def test_orthogonality_makes_the_units_orthonormal(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.chdir(Path(__file__).parents[1])  # the project is the working directory
    options = {"data": "toy", "hidden": [4, 3], "dropout": 0, "epochs": 50, "out": tmp_path}

    def compute_error(strength: float) -> float:
        penalty = {"penalty": "orthogonality", "penalty.orthogonality.strength": strength}
        run = reglab.train(options | penalty, quiet=True)
        weight = reglab.load_model(run.folder).network.get_parameter("hidden2.weight")
        return torch.dist(weight @ weight.T, torch.eye(3)).item()

    assert compute_error(strength=2) < compute_error(strength=0) / 5
