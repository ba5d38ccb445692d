"""The data for the report's figures of the network: norms, weights, features and the fit."""

import math
from typing import Any

import torch
from lightning import Callback, Trainer

from reglab.data.preprocessing import Normalize
from reglab.datamodule import DataModule
from reglab.files import write_bytes
from reglab.learner import Learner
from reglab.storage.directories import FittedCurve, RunDirectory, Snapshots
from reglab.training.image_grids import TILE_COUNT, downsample_tiles, encode_grid

HISTOGRAM_BINS = 81  # odd, so that zero lies in the middle of a bin
FIT_CURVE_COUNT = 20
FIT_POINTS = 120
MAX_TRAINING_POINTS = 500
MAX_FEATURE_SIZE = 48  # pixels


class SnapshotCallback(Callback):
    """Records the initial weights and, for a function of one variable, the fitted curve by epoch.

    Only the curves need hooks, so the trainer gets this callback only if `records_fit` is true.
    """

    def __init__(self, learner: Learner, data: DataModule) -> None:
        self.initial_norms = learner.weights.compute_layer_norms()
        self.initial_features = learner.weights.matrices[0][:TILE_COUNT].detach().clone()
        self.splits = splits = data.splits
        self.y_by_epoch: dict[int, list[float]] = {}
        self.latest: dict[int, list[float]] = {}  # the latest curve, which may be the final one
        is_univariate = data.input_shape == (1,) and data.n_outputs == 1
        self.records_fit = is_univariate and not splits.encoder.table
        if self.records_fit:
            x = torch.cat([torch.from_numpy(splits.train.x[:]), torch.from_numpy(splits.val.x[:])])
            self.x = torch.linspace(x.min(), x.max(), FIT_POINTS, dtype=x.dtype)

    def on_validation_epoch_end(self, trainer: Trainer, learner: Learner) -> None:
        epoch, epochs = trainer.current_epoch + 1, trainer.max_epochs or 1
        is_due = (epoch - max(self.y_by_epoch, default=0)) * FIT_CURVE_COUNT >= epochs
        inputs = Normalize.from_encoder(self.splits.encoder)(self.x[:, None]).to(learner.device)
        y = learner.task.predictions(learner(inputs).view(-1, 1)).flatten().tolist()
        self.latest = {epoch: y}
        if is_due:
            self.y_by_epoch |= self.latest

    def state_dict(self) -> dict[str, Any]:
        return {"y_by_epoch": self.y_by_epoch, "latest": self.latest}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)

    def build_snapshots(self, learner: Learner) -> Snapshots:
        """Return the data for the figures. `learner` must hold the selected weights."""
        weights = torch.cat([w.detach().cpu().flatten() for w in learner.weights.matrices])
        limit = weights.abs().max().item() or 1.0
        counts, edges = weights.histogram(HISTOGRAM_BINS, range=(-limit, limit))
        return Snapshots(
            initial_norms=self.initial_norms,
            selected_norms=learner.weights.compute_layer_norms(),
            histogram_edges=edges.tolist(),
            histogram_counts=counts.long().tolist(),
            fit=self._build_fit() if self.records_fit else None,
            classes=list(learner.task.classes or ()) or None,
        )

    def write_snapshots(self, directory: RunDirectory, learner: Learner) -> None:
        """Write the snapshots and, for image inputs, an image of the first layer's features."""
        self.build_snapshots(learner).write_json(directory.snapshots)
        initial = self.initial_features
        shape = self.splits.encoder.get_network_shape(self.splits.train.x.shape[1:])
        final = learner.weights.matrices[0][:TILE_COUNT].detach().cpu()
        # Project out the random initialisation, which would hide the features. Decay has scaled it.
        units = final - initial * (final * initial).sum() / initial.square().sum().clamp(1e-30)
        if len(shape) == 3 and units[0].numel() == math.prod(shape):
            units = units.view(-1, *shape)
        if units.ndim == 4 and units.shape[1] in (1, 3):
            units = downsample_tiles(units.float(), MAX_FEATURE_SIZE)
            peaks = units.abs().amax((1, 2, 3), keepdim=True).clamp(1e-30)
            write_bytes(directory.features, encode_grid(0.5 + units / (2 * peaks)))

    def _build_fit(self) -> FittedCurve:
        x, y = (values[:MAX_TRAINING_POINTS][:, 0].tolist() for values in self.splits.train)
        y_by_epoch = self.y_by_epoch | self.latest
        return FittedCurve(train_x=x, train_y=y, x=self.x.tolist(), y_by_epoch=y_by_epoch)
