"""Writing a run's progress to its directory and its loggers at a fixed time interval."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import lightning
from lightning import LightningModule, Trainer

from reglab.learner import Learner
from reglab.storage.directories import Result, Row, RunDirectory
from reglab.training import checkpoints
from reglab.training.history import History, HistoryAwareCallback
from reglab.training.tensorboard import TensorBoard

SAVE_INTERVAL = 3.0  # seconds; per million weights in a larger network, which is slower to save
MAX_INTERVAL_FACTOR = 100


@dataclass(eq=False)
class SaveCallback(HistoryAwareCallback):
    """Saves `last.ckpt` every `SAVE_INTERVAL` seconds, and when training ends.

    It saves only between epochs, where the seed alone determines the random state that follows.
    """

    directory: RunDirectory
    result: Result
    history: History
    spec: checkpoints.ModelSpec

    def __post_init__(self) -> None:
        self._saved_at, self._size_factor = time.monotonic(), 1.0
        self._logged_row_count = 0  # a resumed run logs its whole history again
        self._saved_row: Row = {}  # the history row of the weights in `best.ckpt`

    def on_fit_start(self, trainer: Trainer, learner: LightningModule) -> None:
        millions = sum(w.numel() for w in learner.parameters()) / 1e6
        self._size_factor = min(max(millions, 1), MAX_INTERVAL_FACTOR)

    def on_train_epoch_end(self, trainer: Trainer, learner: LightningModule) -> None:
        is_last = trainer.should_stop or trainer.current_epoch + 1 == trainer.max_epochs
        is_last |= trainer.global_step == trainer.max_steps
        is_due = time.monotonic() - self._saved_at >= SAVE_INTERVAL * self._size_factor
        if is_last or trainer.strategy.broadcast(is_due):
            trainer.save_checkpoint(self.directory.last)
            self.publish_progress(trainer)

    def on_save_checkpoint(
        self, trainer: Trainer, learner: Learner, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint["reglab"] = self.spec.model_dump()
        # After `save_hyperparameters` these hold the network as code, which is never loaded.
        checkpoint.pop(learner.CHECKPOINT_HYPER_PARAMS_KEY, None)

    def publish_progress(self, trainer: Trainer) -> None:
        """Update `best.ckpt`, `history.csv`, `result.json` and the loggers to match `history`."""
        if trainer.is_global_zero and len(self.history.rows) > self._logged_row_count:
            if self.history.selected is not self._saved_row:
                self.save_best_weights(self.history.selected_weights)
            self.directory.write_history(self.history.rows)
            self._log_new_rows(trainer)
            self.result.best_epoch = int(self.history.best["epoch"])
            self.result.epochs_run = int(self.history.rows[-1]["epoch"])
            self.result.write_json(self.directory.result)
        self._saved_at = time.monotonic()

    def publish_scores(self, trainer: Trainer, scores: Row) -> None:
        """Store the finite final `scores` in `result`, and log them under `final/`."""
        defined = {name: score for name, score in sorted(scores.items()) if math.isfinite(score)}
        self.result.metrics = defined
        if undefined := sorted(scores.keys() - defined.keys()):
            self.result.message = f"undefined on this data: {', '.join(undefined)}"
            if self.spec.config["monitor"] in undefined:
                self.result.message += "; so the last epoch was selected"
        for logger in trainer.loggers:
            final = {f"final/{name}": score for name, score in defined.items()}
            logger.log_metrics(final, step=self.result.epochs_run)

    def save_best_weights(self, weights: Mapping[str, Any]) -> None:
        """Write `best.ckpt`, for the selected epoch."""
        self._saved_row = self.history.selected
        checkpoint = {
            # A stack member's tensors are views, and saving a view saves the whole stack.
            "state_dict": {name: tensor.cpu().clone() for name, tensor in weights.items()},
            "epoch": self._saved_row["epoch"] - 1,  # Lightning counts from 0
            "pytorch-lightning_version": lightning.__version__,
            "reglab": self.spec.model_dump(),
        }
        checkpoints.save_checkpoint(checkpoint, self.directory.best)

    def _log_new_rows(self, trainer: Trainer) -> None:
        skipped = {"epoch", *self.history.logged_names}  # Lightning has logged these by step
        for logger in trainer.loggers:
            for row in self.history.rows[self._logged_row_count :]:
                scores = {k: x for k, x in row.items() if k not in skipped and not math.isnan(x)}
                epoch = int(row["epoch"])
                if isinstance(logger, TensorBoard):
                    logger.log_metrics(scores, epoch, self.history.wall_times.get(epoch))
                else:
                    logger.log_metrics(scores, step=epoch)
            if isinstance(logger, TensorBoard):
                logger.log_histograms(self.history.histograms, self.history.wall_times)
            logger.save()
        self._logged_row_count = len(self.history.rows)
