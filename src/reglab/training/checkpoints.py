"""Checkpoint files. They hold only tensors and plain values, so loading one runs no code."""

import io
import pickle
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self
from zipfile import ZipFile

import torch

from reglab.config.schema import Config
from reglab.data.encoder import Encoder
from reglab.errors import Refusal, format_error
from reglab.files import open_atomic
from reglab.scaling import Scaling
from reglab.storage.formats import StoredWithConfig, check_format

if TYPE_CHECKING:
    from reglab.datamodule import DataModule


class ModelSpec(StoredWithConfig, Encoder):
    """All that is needed to rebuild a network and its preprocessing, under the key `reglab`.

    Attributes:
        input_shape: The shape of one stored sample, without the batch axis.
        n_outputs: The number of the network's outputs per sample.
        classes: The class names, or None for regression.
        task: The name of the `Task`.
        scaling: The standardisation of regression targets, if any.
        class_weights: The keyword arguments that weight the loss by class.
    """

    input_shape: list[int]
    n_outputs: int
    classes: list[str] | None
    task: str
    scaling: Scaling | None = None
    class_weights: dict[str, list[float]] = {}

    @classmethod
    def from_data(cls, config: Config, data: "DataModule") -> Self:
        """Describe the network that `config` builds for `data`."""
        splits = data.splits
        return cls(
            config=config.to_dict(),
            input_shape=list(splits.train.x.shape[1:]),
            **splits.encoder.model_dump(),
            n_outputs=data.n_outputs,
            classes=list(data.classes) if data.classes else None,
            scaling=data.task.scaling,
            task=data.task.name,
            class_weights=data.task.class_weights(splits.train.y) if config.class_weight else {},
        )


def save_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    """Write `checkpoint` to `path` atomically."""
    content = io.BytesIO()  # torch's file writer hides the `OSError` of a failed write
    torch.save(checkpoint, content)
    with open_atomic(path) as file:
        file.write(content.getbuffer())


def load_checkpoint(path: Path) -> dict[str, Any]:
    """Read a checkpoint onto the CPU, verify its CRCs, and migrate it to the current format."""
    content = io.BytesIO(path.read_bytes())
    try:
        if entry := ZipFile(content).testzip():  # torch writes CRCs, but never checks them
            raise Refusal(f"the CRC of its entry {entry} does not match")
        content.seek(0)
        checkpoint: dict[str, Any] = torch.load(content, map_location="cpu", weights_only=True)
        version = int(checkpoint["reglab"]["format"])
    except Exception as error:  # zipfile and torch raise many types
        reason = f"it is truncated, corrupt or not reglab's ({format_error(error)})"
        if isinstance(error, pickle.UnpicklingError):  # torch's message suggests an unsafe load
            reason = "it is corrupt or contains code, which reglab never loads"
        raise Refusal(f"Cannot parse {path} as a checkpoint: {reason}") from error
    check_format(version, path)
    if version == 1:
        spec = checkpoint["reglab"]
        spec["task"] = "classification" if spec.get("classes") else "regression"
        if "Photographer" in (states := checkpoint.get("callbacks", {})):
            states["SnapshotCallback"] = states.pop("Photographer")
    return checkpoint
