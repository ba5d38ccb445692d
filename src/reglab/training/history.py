"""A run's history, with a row of scores per validation, and the callbacks that fill it."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint

from reglab.learner import Learner
from reglab.networks.introspection import Histogram
from reglab.speed.lean import LeanCallback
from reglab.storage.directories import Row
from reglab.storage.options import format_compact

FINITE_PREFIXES = ("train/loss", "val/loss", "weights/", "penalty/")  # a metric may be undefined
HISTOGRAM_SPACING = 1.2  # the least ratio between the epochs of successive histograms


@dataclass
class History:
    """What a run has recorded. The field names are keys in `last.ckpt`.

    It stays in memory between saves: on small data, writing takes longer than an epoch.

    Attributes:
        rows: The scores of each validation, as in `history.csv`.
        best: The row with the best monitored score.
        selected: The row whose weights are tested: `best`, or the last under `select=last`.
        selected_weights: The `state_dict` of that row.
        stopped: Whether the run has stopped early.
        validated_step: The optimiser step of the last row. Format 1 did not store it.
        logged: Values that the user's code has logged since the last row.
        logged_names: All columns that came from such values.
        histograms: Weight histograms, by epoch and by layer.
        wall_times: The Unix time of each row, by epoch. Checkpoints of 0.2.0 lack it.
    """

    rows: list[Row] = field(default_factory=list)
    best: Row = field(default_factory=dict)
    selected: Row = field(default_factory=dict)
    selected_weights: dict[str, Any] = field(default_factory=dict)
    stopped: bool = False
    validated_step: int | None = None
    logged: Row = field(default_factory=dict)
    logged_names: list[str] = field(default_factory=list)
    histograms: dict[int, dict[str, Histogram]] = field(default_factory=dict)
    wall_times: dict[int, float] = field(default_factory=dict)


class DivergenceError(Exception):
    """A loss or a weight is no longer finite."""


class HistoryAwareCallback(LeanCallback, Checkpoint):
    """Subclasses `Checkpoint`, so that it runs after the module and all other callbacks."""

    def __init__(self, history: History) -> None:
        self.history = history


class DivergenceCallback(HistoryAwareCallback):
    """Raises `DivergenceError` at a validation, so that no step has to wait for the GPU."""

    def on_train_batch_end(self, trainer: Trainer, learner: Learner, outputs: Any, *_: Any) -> None:
        if outputs and "loss" in outputs:
            learner.training_state.step_losses.append(outputs["loss"])

    def on_validation_epoch_end(self, trainer: Trainer, learner: Learner) -> None:
        scores, losses = learner.training_state.scores, learner.training_state.step_losses
        if all(math.isfinite(scores[name]) for name in scores if name.startswith(FINITE_PREFIXES)):
            losses.clear()
            return
        finite_count = int(torch.stack(losses).isfinite().cumprod(0).sum()) if losses else 0
        later_steps = (len(losses) - finite_count - 1) // trainer.accumulate_grad_batches
        step = trainer.global_step - max(later_steps, 0)
        group = trainer.optimizers[0].param_groups[0]
        # A schedule may have reached 0, and `OneCycleLR` starts below its peak.
        lr = float(group.get("max_lr", group.get("initial_lr", group["lr"])))
        lr = float(f"{lr:g}")  # a float32 tensor has spurious digits
        raise DivergenceError(
            f"the loss was no longer finite at step {step}, with lr={format_compact(lr)}"
        )


class HistoryCallback(HistoryAwareCallback):
    """Appends a row for each validation, and stores the history in checkpoints."""

    state_key = "History"

    def on_train_epoch_start(self, trainer: Trainer, learner: Learner) -> None:
        if trainer.current_epoch + 1 == trainer.max_epochs:
            trainer.check_val_every_n_epoch = 1  # the last epoch always gets a row

    def on_validation_epoch_end(self, trainer: Trainer, learner: Learner) -> None:
        first_group, *groups = trainer.optimizers[0].param_groups
        lrs = {"lr": float(first_group["lr"])}
        lrs |= {f"lr/{group['name']}": float(group["lr"]) for group in groups if "name" in group}
        epoch = trainer.current_epoch + (trainer.state.fn == "fit")  # incremented when a fit ends
        self.history.rows.append({"epoch": epoch, **learner.training_state.scores, **lrs})
        self.history.validated_step = trainer.global_step
        self.history.wall_times[epoch] = time.time()
        if epoch >= HISTOGRAM_SPACING * max(self.history.histograms, default=0):
            self.history.histograms[epoch] = learner.weights.compute_histograms()

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self.history))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        fields = vars(self.history)
        fields.update({name: state_dict[name] for name in fields if name in state_dict})


class LoggedValuesCallback(HistoryAwareCallback):
    """Adds to each row the latest value of all that the user's code has logged."""

    def on_fit_start(self, trainer: Trainer, learner: Learner) -> None:
        """Wrap `log_metrics`, because `trainer.logger` must stay the object that users expect."""
        logger: Any = trainer.logger
        log_metrics = logger.log_metrics
        self._metrics: dict[str, Any] = {}  # sent to the logger in this epoch
        self._ended_epoch = -1

        def record_metrics(metrics: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
            if trainer.current_epoch != self._ended_epoch:  # later calls come from `SaveCallback`
                self._metrics.update(metrics)
            log_metrics(metrics, *args, **kwargs)

        logger.log_metrics = record_metrics

    def on_train_epoch_start(self, trainer: Trainer, learner: Learner) -> None:
        trainer.logged_metrics.clear()  # stale values would persist, though not across a resume

    def on_train_epoch_end(self, trainer: Trainer, learner: Learner) -> None:
        history = self.history
        for name, value in {**self._metrics, **trainer.logged_metrics}.items():
            with suppress(TypeError, ValueError):  # not a number
                history.logged[name] = float(value)
        self._metrics, self._ended_epoch = {}, trainer.current_epoch
        if history.rows and (row := history.rows[-1])["epoch"] == trainer.current_epoch + 1:
            added = {name: value for name, value in history.logged.items() if name not in row}
            row |= added
            history.logged = {}
            history.logged_names = list(dict.fromkeys([*history.logged_names, *added]))


class ResumeCallback(HistoryAwareCallback):
    """Restores what Lightning's checkpoints lack: an early stop, and a plateau scheduler's step."""

    def on_train_epoch_end(self, trainer: Trainer, learner: Learner) -> None:
        self.history.stopped = trainer.should_stop

    def on_fit_start(self, trainer: Trainer, learner: Learner) -> None:
        trainer.should_stop |= self.history.stopped

    def on_train_start(self, trainer: Trainer, learner: Learner) -> None:
        if not self.history.rows:
            return
        row, metrics = self.history.rows[-1], trainer.callback_metrics
        for name, value in row.items():
            metrics.setdefault(name, torch.tensor(value))
        for config in trainer.lr_scheduler_configs:  # Lightning steps these after the save
            is_due = config.interval == "epoch" and trainer.current_epoch % config.frequency == 0
            if config.reduce_on_plateau and is_due and config.monitor in row:
                learner.lr_scheduler_step(config.scheduler, metrics[config.monitor])


@dataclass(eq=False)
class ProgressCallback(HistoryAwareCallback):
    """Passes each new row to the progress display, and to a search's pruner."""

    history: History
    on_row: Callable[[Row], None]
    should_stop: Callable[[Row], bool] | None

    def on_validation_epoch_end(self, trainer: Trainer, learner: Learner) -> None:
        row = self.history.rows[-1]
        if trainer.is_global_zero:
            self.on_row(row)
        if self.should_stop and self.should_stop(row):  # every rank has the same row
            trainer.should_stop = True


def build_history_callbacks(
    history: History, on_row: Callable[[Row], None], should_stop: Callable[[Row], bool] | None
) -> list[Callback]:
    """The callbacks of this module, in the order in which they must run."""
    classes = DivergenceCallback, HistoryCallback, LoggedValuesCallback, ResumeCallback
    return [*(cls(history) for cls in classes), ProgressCallback(history, on_row, should_stop)]
