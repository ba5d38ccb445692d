"""Selecting the epoch whose weights are tested and saved as `best.ckpt`."""

import math
from copy import deepcopy
from typing import Any

import torch
from lightning import LightningModule, Trainer
from torch import Tensor

from reglab.storage.directories import Row
from reglab.training.history import History, HistoryAwareCallback

RESULT_PREFIXES = ("train/", "val/", "weights/", "penalty/")


class SelectionCallback(HistoryAwareCallback):
    """Keeps the selected epoch's row and a copy of its weights in `history`.

    Args:
        history: Its last row is that of the current validation.
        monitor: The validation score to select by, such as `val/acc`.
        maximize: Whether a higher score is better.
        select: `best` selects by `monitor`, and a tie keeps the earlier epoch. `last` ignores it.

    Attributes:
        constant_names: Keys of the `state_dict` whose tensors never change, and so need no copy.
    """

    def __init__(self, history: History, monitor: str, maximize: bool, select: str) -> None:
        super().__init__(history)
        self.monitor = monitor
        self.sign = 1 if maximize else -1
        self.select = select
        self.constant_names: set[str] = set()
        self._validated_weights: dict[str, Any] = {}

    def on_validation_batch_start(
        self, trainer: Trainer, learner: LightningModule, batch: Any, batch_idx: int, *_: Any
    ) -> None:
        if batch_idx == 0:  # EMA and SWA have loaded their average now, and unload it at the end
            self._validated_weights = {
                name: value if name in self.constant_names else _copy_value(value)
                for name, value in learner.state_dict().items()
            }

    def on_validation_epoch_end(self, *_: Any) -> None:
        history, row = self.history, self.history.rows[-1]
        # Until the monitored score is first defined, the latest epoch counts as the best.
        best_score = history.best.get(self.monitor, math.nan)
        if math.isnan(best_score) or self.sign * row[self.monitor] > self.sign * best_score:
            history.best = row
        if self.select == "last" or history.best is row:
            history.selected, history.selected_weights = row, self._validated_weights

    def has_validated(self, trainer: Trainer) -> bool:
        """Whether the current weights have been validated.

        `max_steps` or a callback may stop a run between validations, or change them at its end.
        """
        if not self.history.rows or self.history.validated_step not in (None, trainer.global_step):
            return False
        current = trainer.lightning_module.state_dict()
        return all(
            torch.equal(value.cpu(), current[name].cpu())
            for name, value in self._validated_weights.items()
            if name.startswith("network.") and torch.is_tensor(value) and value.is_floating_point()
        )

    def get_selected_scores(self) -> Row:
        """The scores of the selected row that belong in `result.json`."""
        return {
            name: value
            for name, value in self.history.selected.items()
            if name.startswith(RESULT_PREFIXES) and not name.startswith("weights/norm/")
        }


def _copy_value(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else deepcopy(value)
