"""A snapshot ensemble: cyclic learning rates, with a copy of the network after each cycle."""

import math
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import torch
from lightning import Callback, Trainer
from torch import Tensor, nn

from reglab.schedules import Schedule, constant, cosine

if TYPE_CHECKING:
    from reglab.learner import Learner


class Ensemble(nn.Module):
    """`network` in training. In evaluation, its mean with the up to `size` − 1 snapshots."""

    taken: Tensor

    def __init__(self, network: nn.Module, size: int) -> None:
        super().__init__()
        self.network = network
        self.snapshots = nn.ModuleList(
            deepcopy(network).requires_grad_(False) for _ in range(size - 1)
        )
        self.register_buffer("taken", torch.zeros(size - 1, dtype=torch.int64))  # 1 once stored

    def forward(self, x: Tensor) -> Tensor:
        outputs: Tensor = self.network(x)
        if self.training:
            return outputs
        for index, snapshot in enumerate(self.snapshots):
            outputs = outputs + self.taken[index] * snapshot(x)
        return outputs / (1 + self.taken.sum())


class SnapshotEnsemble(Callback):
    """Fills an `Ensemble`, whose last member is the network at the end of the run."""

    def __init__(self, size: int) -> None:
        self.size = size

    def on_train_batch_end(self, trainer: Trainer, learner: "Learner", *_: Any) -> None:
        steps, ensemble = int(learner.training_state.planned_steps), learner.network
        assert isinstance(ensemble, Ensemble)
        cycle = _get_cycle_index(trainer.global_step - 1, steps, self.size)
        if cycle < min(_get_cycle_index(trainer.global_step, steps, self.size), self.size - 1):
            ensemble.snapshots[cycle].load_state_dict(ensemble.network.state_dict())
            ensemble.taken[cycle] = 1


def build_ensemble(network: nn.Module, size: int) -> nn.Module:
    """The spec's `network_wrapper`."""
    return Ensemble(network, size) if size > 1 else network


def unwrap_ensemble(network: nn.Module) -> nn.Module:
    """The network that is trained: the inverse of `build_ensemble`."""
    return network.network if isinstance(network, Ensemble) else network


def add_warm_restarts(schedule: Schedule, cycles: int) -> Schedule:
    """`schedule` repeated in each of `cycles` cycles. A constant one becomes a cosine."""

    def compute_factor(step: int, steps: int) -> float:
        cycle = _get_cycle_index(step, steps, cycles)
        start, end = (math.ceil(index * steps / cycles) for index in (cycle, cycle + 1))
        return (cosine if schedule is constant else schedule)(step - start, end - start)

    return compute_factor


def _get_cycle_index(step: int, steps: int, cycles: int) -> int:
    return step * cycles // steps
