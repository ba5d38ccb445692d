"""Weight averaging. Under EMA and SWA, the average is what is validated and selected."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer

from reglab.networks.introspection import Weights
from reglab.regularizers.penalty import UpdateRule
from reglab.schedules import count_planned_epochs

if TYPE_CHECKING:
    from reglab.learner import Learner


class Averaging(Callback):
    """The base of `EMA` and `SWA`. Checkpoints have the average as their `state_dict`.

    That is the layout of Lightning's `WeightAveraging`, which is not used because it validates the
    initial weights until averaging starts, and waits for the GPU at every step.
    """

    def __init__(self) -> None:
        self.average: dict[str, Tensor] = {}
        self.update_count = 0
        self.latest_step = 0
        self._raw_weights: dict[str, Tensor] = {}  # the unaveraged ones, during a validation

    def get_update_weight(self) -> float:
        """The weight of the current parameters in the updated average."""
        raise NotImplementedError

    def on_train_start(self, trainer: Trainer, learner: LightningModule) -> None:
        self.average = {name: t.to(learner.device) for name, t in self.average.items()}

    def on_train_batch_end(self, trainer: Trainer, learner: LightningModule, *_: Any) -> None:
        if trainer.global_step == self.latest_step:  # gradients are still accumulating
            return
        self.update_count, self.latest_step = self.update_count + 1, trainer.global_step
        current = _filter_floats(learner.state_dict())
        if self.average:
            newest = [current[name] for name in self.average]
            torch._foreach_lerp_(list(self.average.values()), newest, self.get_update_weight())
        else:
            self.average = _clone_tensors(current)

    def on_validation_start(self, trainer: Trainer, learner: LightningModule) -> None:
        if self.average:
            self._raw_weights = _clone_tensors(_filter_floats(learner.state_dict()))
            learner.load_state_dict(self.average, strict=False)

    def on_validation_end(self, trainer: Trainer, learner: LightningModule) -> None:
        if self._raw_weights:
            learner.load_state_dict(self._raw_weights, strict=False)
            self._raw_weights = {}

    def on_train_end(self, trainer: Trainer, learner: LightningModule) -> None:
        learner.load_state_dict(self.average, strict=False)

    def state_dict(self) -> dict[str, Any]:
        return {"latest_update_step": self.latest_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.latest_step = state_dict["latest_update_step"]

    def on_save_checkpoint(
        self, trainer: Trainer, learner: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self.average:
            checkpoint["current_model_state"] = checkpoint["state_dict"]
            checkpoint["state_dict"] = checkpoint["state_dict"] | self.average
            checkpoint["averaging_state"] = {"n_averaged": torch.tensor(self.update_count)}

    def on_load_checkpoint(
        self, trainer: Trainer, learner: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if "averaging_state" in checkpoint:
            self.average = _clone_tensors(_filter_floats(checkpoint["state_dict"]))
            self.update_count = int(checkpoint["averaging_state"]["n_averaged"])
            learner.load_state_dict(checkpoint["current_model_state"])


def _filter_floats(state: dict[str, Any]) -> dict[str, Tensor]:
    """The parameters and float buffers: batch norm's statistics are averaged too."""
    return {name: t for name, t in state.items() if torch.is_tensor(t) and t.is_floating_point()}


def _clone_tensors(state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: t.clone() for name, t in state.items()}


class EMA(Averaging):
    """After each step: average ← decay·average + (1 − decay)·weights."""

    def __init__(self, decay: float) -> None:
        super().__init__()
        self.decay = decay

    def get_update_weight(self) -> float:
        return 1 - self.decay


class SWA(Averaging):
    """The mean of the weights at the end of each epoch, over the last `fraction` of the epochs."""

    def __init__(self, fraction: float) -> None:
        super().__init__()
        self.fraction = fraction

    def get_update_weight(self) -> float:
        return 1 / self.update_count

    def on_train_batch_end(self, trainer: Trainer, learner: LightningModule, *_: Any) -> None:
        # On the last batch, because the end of an epoch comes after its validation.
        epochs = count_planned_epochs(trainer)
        is_averaged = epochs - trainer.current_epoch <= max(round(self.fraction * epochs), 1)
        if is_averaged and (trainer.is_last_batch or trainer.global_step == trainer.max_steps):
            super().on_train_batch_end(trainer, learner)


class Lookahead(UpdateRule):
    """Every fifth step, move the weights `fraction` of the way back to those five steps ago."""

    SYNC_PERIOD = 5

    def __init__(self, fraction: float) -> None:
        super().__init__()
        self.fraction, self.steps = fraction, 0

    def setup(self, learner: "Learner") -> None:
        self._fast_weights = [w for w in learner.network.parameters() if w.requires_grad]
        self._count_optimizers: Callable[[], int] = lambda: len(learner.trainer.optimizers)
        for index, w in enumerate(self._fast_weights):
            self.register_buffer(f"slow{index}", w.detach().clone())

    def after_update(self, weights: Weights, optimizer: Optimizer) -> None:
        self.steps += 1
        if self.steps % (self.SYNC_PERIOD * self._count_optimizers()) == 0:
            for fast, slow in zip(self._fast_weights, self.buffers(), strict=True):
                slow.copy_(fast.lerp_(slow, self.fraction))
