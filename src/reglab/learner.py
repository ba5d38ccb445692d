"""The LightningModule. `training_step` is the forward pass, the loss and the penalties."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from lightning import Callback
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import LambdaLR
from torchmetrics import Metric

from reglab import callbacks
from reglab.data.batches import get_batch_weight
from reglab.errors import Refusal
from reglab.metrics import Criterion
from reglab.networks.introspection import HiddenLayers, Weights, preserve_buffers
from reglab.optim.groups import OptimizerFactory, build_optimizer
from reglab.optim.schedulers import TorchScheduler
from reglab.regularizers.penalty import Penalty, Step, UpdateRule
from reglab.regularizers.snapshot_ensemble import unwrap_ensemble
from reglab.schedules import Schedule, constant, count_planned_epochs
from reglab.speed.lean import LeanModule
from reglab.state import TrainingState
from reglab.tasks import Task, make_task

DEFAULT_OPTIMIZER = partial(SGD, lr=0.1)  # for direct use: a run takes `lr` from its config


class Learner(LeanModule):
    """Trains any network on a loss plus penalties. It knows no regulariser by name.

    Args:
        network: Maps (n, ...) inputs to (n, outputs). Dropout is a layer of it.
        task: A `Task`, or `classification`, `regression` or `multilabel`.
        penalties: A list, or a dict by the names to log them under. A `Penalty` is added to the
            loss in `training_step`. An `UpdateRule`, such as `L2`, acts at the optimiser step.
        optimizer: Builds the optimiser from the parameters. A `GroupedOptimizer` adds groups.
        schedule: The factor on the learning rate, as a function of (step, step count). Or a
            `TorchScheduler`.
        seed: Seeds the dropout masks in each epoch. None leaves the global generators alone.
        loss: (outputs, targets) → the mean loss. None is the task's default.
        metrics: torchmetrics objects by name. They stay on the CPU, and out of checkpoints.
    """

    def __init__(
        self,
        network: nn.Module,
        task: Task | str,
        penalties: Sequence[Penalty] | Mapping[str, Penalty] = (),
        optimizer: OptimizerFactory = DEFAULT_OPTIMIZER,
        schedule: Schedule | TorchScheduler = constant,
        seed: int | None = None,
        loss: Criterion | None = None,
        metrics: Mapping[str, Metric] | None = None,
    ) -> None:
        super().__init__()
        self.network = network
        self.weights = Weights(network)
        self.hidden_layers = HiddenLayers(network)
        self.task = make_task(task) if isinstance(task, str) else task
        self.criterion: Criterion = self.task.loss if loss is None else loss
        self.metrics = dict(metrics or {})
        self.optimizer_factory = optimizer
        self.schedule = schedule
        self.seed = seed
        self.training_state = TrainingState()

        named = _name_penalties(penalties)
        self.penalties = nn.ModuleDict(named)
        self.rules = {name: p for name, p in named.items() if isinstance(p, UpdateRule)}
        self.terms = {name: p for name, p in named.items() if name not in self.rules}
        self.needs_input_gradient = any(term.needs_input_gradient for term in self.terms.values())
        for name, penalty in named.items():
            if penalty.needs_classes and not self.task.single_label:
                raise Refusal(f"{name} needs classes, one for each sample, and this data has none")

        self.required_callbacks: list[Callback] = [
            callbacks.SetupCallback(),
            callbacks.SeedCallback(),
            callbacks.MetricsCallback(),
            callbacks.LRSchedulerCallback(),
        ]
        if self.rules:
            self.required_callbacks.append(callbacks.UpdateRuleCallback())

    def forward(self, x: Tensor) -> Tensor:
        """The network's outputs. Edit the network and not this, as only the network is saved."""
        outputs: Tensor = self.network(x)
        return outputs

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        """The loss plus the penalties.

        `self.rules` (L1, L2, weight decay) need only the weights, so `UpdateRuleCallback` applies
        them after the backward pass. Their formulas are in `regularizers/weight_penalties.py`.
        """
        x, y = batch
        if self.needs_input_gradient:
            x = x.detach().requires_grad_()

        with self._track_forward_pass() as activations:
            outputs = self.task.align(self.network(x), y)
        loss = self.criterion(outputs, y)
        penalties = self._compute_penalties(x, y, outputs, loss, activations)
        total = sum(penalties.values(), start=loss)

        self._record_metrics(batch, outputs, loss, penalties)
        weight = get_batch_weight(batch)  # 1, unless DDP's ranks have unequal parts of the batch
        return total if weight == 1 else total * weight

    def validation_step(self, batch: Any, batch_idx: int) -> dict[str, Tensor]:
        """The outputs, which `MetricsCallback` scores over the whole split."""
        return {"outputs": self.network(batch[0])}

    test_step = validation_step

    def make_optimizer(self, parameters: Iterable[Any]) -> Optimizer:
        """The configured optimiser for `parameters`, with its parameter groups."""
        network = unwrap_ensemble(self.network)
        return build_optimizer(self.optimizer_factory, self, network, parameters)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = self.make_optimizer(self.parameters())
        if (schedule := self.schedule) is constant:
            return optimizer
        steps = int(callbacks.count_planned_steps(self.trainer))
        config: Any
        if isinstance(schedule, TorchScheduler):
            epochs = count_planned_epochs(self.trainer)
            config = schedule.build_lightning_config(optimizer, steps, epochs)
            if not self.automatic_optimization:
                config.pop("monitor", None)  # Lightning would warn that nothing steps it
        else:
            scheduler = LambdaLR(optimizer, lambda step: schedule(step, steps))
            config = {"scheduler": scheduler, "interval": "step"}
        return {"optimizer": optimizer, "lr_scheduler": config}

    def configure_callbacks(self) -> list[Callback]:
        present = self.trainer.callbacks  # type: ignore[attr-defined]
        return [callback for callback in self.required_callbacks if callback not in present]

    @property
    def progress(self) -> float:
        """0 in the first step of the run, and 1 in the last that is planned."""
        return min(self.global_step / max(self.training_state.planned_steps - 1, 1), 1)

    @contextmanager
    def _track_forward_pass(self) -> Iterator[list[Tensor]]:
        """Count the pass, and yield the hidden activations if a penalty may read them.

        A subclass may call `training_step` several times for one batch. Only the first pass updates
        batch norm's running statistics and the training metrics.
        """
        self.training_state.pass_count += 1
        is_first = self.training_state.pass_count == 1
        with (
            nullcontext() if is_first else preserve_buffers(self.network),
            self.hidden_layers.record_activations(enabled=bool(self.terms)) as activations,
        ):
            yield activations

    def _compute_penalties(
        self, x: Tensor, y: Tensor, outputs: Tensor, loss: Tensor, activations: list[Tensor]
    ) -> dict[str, Tensor]:
        if not self.terms:
            return {}
        batch = x, y, outputs, loss, self.criterion
        epoch = self.current_epoch + 1
        step = Step(self.network, self.weights, *batch, epoch, self.progress, activations)
        penalties, nested_step = {}, step  # the latter includes the replaced data terms so far
        for name, term in self.terms.items():
            value = term(nested_step if term.replaces_data_term else step)
            penalties[f"penalty/{name}"] = value = torch.as_tensor(value, device=loss.device)
            if term.replaces_data_term:
                nested_step = nested_step.add_data_term(term, value)
        return penalties

    def _record_metrics(
        self, batch: Any, outputs: Tensor, loss: Tensor, penalties: dict[str, Tensor]
    ) -> None:
        if self.training_state.pass_count > 1:
            return
        x, y = batch
        if self.task.scaling:  # the logged loss is in the targets' original units
            loss = self.task.scaling.compute_loss(self.criterion, outputs, y)
        sample_count = len(x) if get_batch_weight(batch) else 0
        means, correct = {"train/loss": loss} | penalties, self.task.correct(outputs, y)
        self.training_state.accumulator.add_batch(sample_count, means, correct)


def _name_penalties(penalties: Sequence[Penalty] | Mapping[str, Penalty]) -> dict[str, Penalty]:
    if isinstance(penalties, Mapping):
        return dict(penalties)
    names = [type(penalty).__name__.lower() for penalty in penalties]
    return {
        f"{name}_{index}" if names.count(name) > 1 else name: penalty
        for index, (name, penalty) in enumerate(zip(names, penalties, strict=True))
    }
