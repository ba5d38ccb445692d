import json
import os
import sys

import numpy as np
import onnx
import pytest
import torch
from scipy.special import softmax

from reglab import load_model
from reglab.errors import Refusal
from reglab.inference.exporting import export_onnx
from reglab.networks.mlp import MLP

from harness import ROOT, open_onnx, run_cli


def test_copied_run_exports_one_file_without_warnings(copied_run, tiny_arrays, reference_logits):
    before = set(copied_run.path.iterdir())
    process = run_cli("export", copied_run.path)
    assert (process.returncode, process.stderr, process.stdout.count("\n")) == (0, "", 1)
    (file,) = set(copied_run.path.iterdir()) - before
    assert os.fsencode(ROOT) not in file.read_bytes()

    session = open_onnx(file)
    metadata = {entry.key: entry.value for entry in onnx.load(file).metadata_props}
    assert json.loads(metadata["classes"]) == ["0", "1", "2"]
    for x in (tiny_arrays["x"][:1], tiny_arrays["x"]):
        (actual,) = session.run(["probabilities"], {"input": x})
        np.testing.assert_allclose(actual, softmax(reference_logits(x), axis=1), atol=1e-5)


def test_uint8_export_matches_pytorch(run_command, color_run, tmp_path):
    run_command("export", color_run.path, "--uint8", "--out", tmp_path / "colors.onnx")
    x = np.random.default_rng(0).integers(256, size=(7, 3, 5, 6), dtype=np.uint8)
    (actual,) = open_onnx(tmp_path / "colors.onnx").run(None, {"input": x})
    np.testing.assert_allclose(actual, load_model(color_run.path).predict(x / 255).mean, atol=1e-5)


def test_regression_export_matches_fitted_function(run_command, toy_run, toy_function, tmp_path):
    run_command("export", toy_run.path, "--out", tmp_path / "line.onnx")
    x = np.float32([[0], [7]])
    (actual,) = open_onnx(tmp_path / "line.onnx").run(["values"], {"input": x})
    np.testing.assert_allclose(actual, toy_function(x), atol=1e-4)


def test_mismatching_export_does_not_overwrite_file(toy_run, tmp_path, monkeypatch):
    forward = MLP.forward
    monkeypatch.setattr(
        MLP, "forward", lambda *a: forward(*a) + 1.0 * torch.onnx.is_in_onnx_export()
    )
    file = tmp_path / "model.onnx"
    file.write_text("earlier")
    with pytest.raises(Refusal, match="and PyTorch differ"):
        export_onnx(load_model(toy_run.path), file)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_missing_extra_is_reported(run_command, toy_run, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(Refusal, match=r"reglab\[export\]: pip install onnxscript"):
        run_command("export", toy_run.path)


def test_export_without_onnxruntime_uses_reference_runtime(
    run_command, toy_run, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    output = run_command("export", toy_run.path, "--out", tmp_path / "line.onnx")
    assert "onnx.reference agrees with PyTorch" in output
