"""Export a model to ONNX. The file is written only if an ONNX runtime agrees with PyTorch."""

import json
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reglab.errors import Refusal
from reglab.files import write_bytes
from reglab.inference.model import Model
from reglab.training.components import wrap_option_errors

TRACE_BATCH_SIZE = 3  # the exporter would treat a batch size of 1 as static
CHECK_BATCH_SIZES = (1, 32)
RELATIVE_TOLERANCE = 1e-4  # relative to the largest absolute output


class _PredictionModule(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model.predict_batch(x)


def export_onnx(model: Model, path: Path, uint8: bool = False) -> float:
    """Export `model` with its preprocessing and a dynamic batch size.

    Args:
        model: The model to export.
        path: The .onnx file to write.
        uint8: Whether the exported model takes images as uint8 instead of floats in [0, 1].

    Returns:
        The maximum difference between the ONNX runtime and PyTorch on random inputs, relative to
        the largest absolute output.
    """
    if uint8 and len(model.input_shape) != 3:
        raise Refusal(
            f"--uint8 requires an image model, but the input shape is {model.input_shape}"
        )
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # before anything imports onnxruntime
    with _suppress_logging(), wrap_option_errors(f"Cannot export model={model.config.model.name}"):
        try:
            content = _convert_to_onnx(model, _generate_inputs(model, TRACE_BATCH_SIZE, uint8))
        except torch.onnx.OnnxExporterError as error:  # its text is mostly bug-report advice
            while error.__cause__:
                error = error.__cause__  # type: ignore[assignment]
            raise error from None
        relative_error = _compute_relative_error(model, content, uint8)
    if not relative_error <= RELATIVE_TOLERANCE:  # also true for NaN
        raise Refusal(
            f"{get_runtime_name()} and PyTorch differ by {relative_error:.2g}; no file was written"
        )
    write_bytes(path, content)
    return relative_error


def _convert_to_onnx(model: Model, example: Tensor) -> bytes:
    program = torch.onnx.export(
        _PredictionModule(model).eval(),
        (example,),
        input_names=["input"],
        output_names=["probabilities" if model.classes else "values"],
        dynamic_shapes=({0: "batch"},),
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which contain local paths
    if model.classes:
        program.model.metadata_props["classes"] = json.dumps(model.classes)
    if table := model.encoder.table:
        features = [feature.model_dump(exclude_defaults=True) for feature in table.features]
        program.model.metadata_props["features"] = json.dumps(features)
    return bytes(program.model_proto.SerializeToString())


def get_runtime_name() -> str:
    """Return `onnxruntime` if it is installed, otherwise ONNX's reference implementation."""
    return "onnxruntime" if find_spec("onnxruntime") else "onnx.reference"


def create_session(content: bytes) -> Any:
    """Load a serialised ONNX model. The result has a method `run(output_names, inputs)`."""
    if get_runtime_name() == "onnx.reference":
        from onnx.reference import ReferenceEvaluator

        return ReferenceEvaluator(content)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # fatal only: errors are raised as exceptions anyway
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


def _compute_relative_error(model: Model, content: bytes, uint8: bool) -> float:
    session = create_session(content)
    batches = [_generate_inputs(model, size, uint8) for size in CHECK_BATCH_SIZES]
    actual = np.concatenate([session.run(None, {"input": x.numpy()})[0] for x in batches])
    with torch.no_grad():
        expected = torch.cat([model.predict_batch(x) for x in batches]).numpy()
    return float(np.abs(actual - expected).max() / (np.abs(expected).max() or 1))


def _generate_inputs(model: Model, batch_size: int, uint8: bool) -> Tensor:
    """Generate random inputs on the scale of the training data; tables get missing values."""
    shape = (batch_size, *model.input_shape)
    generator = torch.Generator().manual_seed(batch_size)
    if uint8:
        return torch.randint(256, shape, generator=generator, dtype=torch.uint8)
    noise = torch.randn(shape, generator=generator)
    x = model.normalize.mean + model.normalize.std.nan_to_num(posinf=1) * noise
    for index, feature in enumerate(model.encoder.table.features if model.encoder.table else ()):
        if feature.kind == "category":
            code_count = len(feature.categories) + 1
            x[:, index] = torch.randint(code_count, (batch_size,), generator=generator)
        x[index % 8 :: 8, index] = torch.nan
    return x


@contextmanager
def _suppress_logging() -> Iterator[None]:
    """Silence the exporter's log messages and warnings, which concern only its internals."""
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        yield
