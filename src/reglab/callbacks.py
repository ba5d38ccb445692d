"""The callbacks that every `Learner` brings to its `Trainer`.

This work is in callbacks and not in the module's hooks, so that a subclass may override any hook
without `super()` and disable neither a penalty nor the scores.
"""

import math
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch import Tensor
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from reglab.data.batches import get_batch_weight
from reglab.metrics import MetricAccumulator, compute_scores, gather_outputs
from reglab.networks.introspection import Weights
from reglab.optim.schedulers import TorchScheduler, count_scheduler_steps
from reglab.regularizers.penalty import UpdateRule
from reglab.schedules import constant
from reglab.seeds import derive_mask_seed, derive_seed, seed_everything, use_seed
from reglab.speed.lean import LeanCallback

if TYPE_CHECKING:
    from reglab.learner import Learner


class SetupCallback(LeanCallback):
    """Prepares the learner and its penalties for training."""

    _is_set_up = False

    def setup(self, trainer: Trainer, learner: "Learner", stage: str) -> None:
        if not self._is_set_up:
            self._is_set_up = True
            with use_seed(derive_seed(learner.seed or 0, "setup")):
                for penalty in learner.penalties.values():
                    penalty.setup(learner)  # type: ignore[operator]

    def on_train_start(self, trainer: Trainer, learner: "Learner") -> None:
        learner.train()  # Lightning leaves a network in evaluation mode, which disables dropout
        learner.training_state.planned_steps = count_planned_steps(trainer)


class SeedCallback(LeanCallback):
    """Reseeds the global generators in each epoch, so that resuming needs no saved random state."""

    def on_train_epoch_start(self, trainer: Trainer, learner: "Learner") -> None:
        if learner.seed is not None:
            seed = derive_mask_seed(learner.seed, trainer.current_epoch, trainer.global_rank)
            seed_everything(seed, learner.device)


class LRSchedulerCallback(LeanCallback):
    """Steps the learning-rate scheduler where Lightning does not.

    That is under manual optimisation, unless the module has stepped it, and after each validation
    for `ReduceLROnPlateau`.
    """

    def on_train_epoch_start(self, trainer: Trainer, learner: "Learner") -> None:
        if not learner.automatic_optimization and self._get_interval(learner) == "epoch":
            self._advance_scheduler(learner, trainer.current_epoch)

    def on_train_batch_end(self, trainer: Trainer, learner: "Learner", *_: Any) -> None:
        if not learner.automatic_optimization and self._get_interval(learner) == "step":
            self._advance_scheduler(learner, trainer.global_step)

    def _get_interval(self, learner: "Learner") -> str | None:
        return (
            None if learner.schedule is constant else getattr(learner.schedule, "interval", "step")
        )

    def _advance_scheduler(self, learner: "Learner", expected_count: int) -> None:
        scheduler = learner.lr_schedulers()
        if isinstance(scheduler, ReduceLROnPlateau):
            return
        if isinstance(scheduler, LRScheduler) and count_scheduler_steps(scheduler) < expected_count:
            scheduler.step()

    def on_validation_epoch_end(self, trainer: Trainer, learner: "Learner") -> None:
        if not isinstance(schedule := learner.schedule, TorchScheduler):
            return
        is_fitting = trainer.state.fn == "fit" and not trainer.sanity_checking
        if is_fitting and isinstance(scheduler := learner.lr_schedulers(), ReduceLROnPlateau):
            learner.lr_scheduler_step(scheduler, learner.training_state.scores[schedule.monitor])


class UpdateRuleCallback(LeanCallback):
    """Applies L1, L2, weight decay and the other `UpdateRule`s around each optimiser step."""

    def on_train_start(self, trainer: Trainer, learner: "Learner") -> None:
        hook = partial(self._apply_after_update, learner)
        self._hooks = [optimizer.register_step_post_hook(hook) for optimizer in trainer.optimizers]
        for optimizer in trainer.optimizers:
            if isinstance(optimizer, LBFGS):
                pre_hook = partial(self._add_penalties_to_loss, learner)
                self._hooks.append(optimizer.register_step_pre_hook(pre_hook))

    def _add_penalties_to_loss(
        self, learner: "Learner", _: Optimizer, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        """L-BFGS also reads the closure's loss, which must be the function that it minimises."""
        rules = learner.rules.values()
        penalties = [r for r in rules if type(r).add_gradient is not UpdateRule.add_gradient]

        def compute_objective() -> Any:
            loss = kwargs["closure"]()
            with torch.no_grad():
                values = [rule.value(learner.weights) for rule in penalties]
            return sum((value for value in values if value is not None), start=loss)

        return args, kwargs | {"closure": compute_objective}

    def on_train_batch_start(self, *_: Any) -> None:
        self._weights: dict[Optimizer, Weights] = {}  # of the optimisers that are stepping

    @torch.no_grad()
    def on_before_optimizer_step(self, _: Trainer, learner: "Learner", optimizer: Any) -> None:
        is_first_gradient = optimizer not in self._weights  # L-BFGS and SAM take several per step
        weights = learner.weights.filter_by_groups(optimizer.param_groups)
        self._weights[optimizer] = weights
        for rule in learner.rules.values():
            rule.add_gradient(weights)
            if is_first_gradient:
                rule.before_update(weights, optimizer)

    @torch.no_grad()
    def _apply_after_update(self, learner: "Learner", optimizer: Optimizer, *_: Any) -> None:
        if weights := self._weights.pop(optimizer, None):
            for rule in learner.rules.values():
                rule.after_update(weights, optimizer)

    def on_train_end(self, *_: Any) -> None:
        for hook in self._hooks:
            hook.remove()


class MetricsCallback(LeanCallback):
    """Computes `TrainingState.scores` at the end of each validation and test."""

    def __init__(self) -> None:
        self._batches: list[tuple[Tensor, Tensor]] = []  # outputs and targets

    def setup(self, trainer: Trainer, learner: "Learner", stage: str) -> None:
        self._batches = []
        if stage == "fit":
            learner.training_state.accumulator = MetricAccumulator()

    def on_train_epoch_start(self, trainer: Trainer, learner: "Learner") -> None:
        learner.training_state.accumulator.reset_sums()

    def on_train_batch_end(
        self, trainer: Trainer, learner: "Learner", outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        state = learner.training_state
        state.uses_base_step |= state.pass_count > 0
        state.pass_count = 0
        # A custom step gives only its loss, which for scaled targets is in the wrong units.
        if not state.uses_base_step and outputs and "loss" in outputs and not learner.task.scaling:
            sample_count = len(batch[0]) if get_batch_weight(batch) else 0
            loss = outputs["loss"] * trainer.accumulate_grad_batches
            state.accumulator.add_batch(sample_count, {"train/loss": loss})

    def on_validation_batch_end(
        self, trainer: Trainer, learner: "Learner", result: Any, batch: Any, *_: Any
    ) -> None:
        outputs = result.get("outputs") if isinstance(result, dict) else None
        self._batches += _collect_outputs(trainer, learner, batch, outputs)

    def on_test_batch_end(self, *args: Any) -> None:
        self.on_validation_batch_end(*args)

    def on_validation_epoch_end(self, trainer: Trainer, learner: "Learner") -> None:
        train_scores = learner.training_state.accumulator.compute_means()
        self._publish_scores(trainer, learner, "val", train_scores)

    def on_test_epoch_end(self, trainer: Trainer, learner: "Learner") -> None:
        self._publish_scores(trainer, learner, "test", {})

    def _publish_scores(
        self, trainer: Trainer, learner: "Learner", split: str, scores: dict[str, float]
    ) -> None:
        batches, self._batches = self._batches, []
        scores |= _score_outputs(learner, batches, split) | learner.weights.compute_statistics()
        for name, rule in learner.rules.items():
            if (value := rule.value(learner.weights)) is not None:
                scores[f"penalty/{name}"] = value.item()
        learner.training_state.scores = scores
        if learner.training_state.logs_scores:
            learner.log_dict(scores)
        else:  # `EarlyStopping` and `ModelCheckpoint` read them there
            values = torch.tensor(list(scores.values()))
            trainer.callback_metrics.update(zip(scores, values, strict=True))


def score_split(
    trainer: Trainer, learner: "Learner", batches: Iterable[Any], split: str
) -> dict[str, float]:
    """Score `batches` in evaluation mode, with no hook called, under the prefix `split`."""
    learner.to(trainer.strategy.root_device).eval()
    outputs = [pair for batch in batches for pair in _collect_outputs(trainer, learner, batch)]
    return _score_outputs(learner, outputs, split)


def _collect_outputs(
    trainer: Trainer, learner: "Learner", batch: Any, outputs: Tensor | None = None
) -> list[tuple[Tensor, Tensor]]:
    """[(outputs, targets)], or [] for DDP's padding. Missing `outputs` are computed."""
    x, y = batch
    if outputs is None:
        with torch.no_grad(), trainer.precision_plugin.forward_context():
            outputs = learner.network(x)
    return [(learner.task.align(outputs, y), y)] if get_batch_weight(batch) else []


def _score_outputs(
    learner: "Learner", batches: list[tuple[Tensor, Tensor]], split: str
) -> dict[str, float]:
    outputs, y = gather_outputs(batches, learner.device)
    learner.training_state.outputs, learner.training_state.targets = outputs, y
    scores = compute_scores(learner.task, learner.criterion, learner.metrics, outputs, y)
    return {f"{split}/{name}": value for name, value in scores.items()}


def count_planned_steps(trainer: Any) -> float:
    """The optimiser steps that `trainer` will take unless it stops early."""
    steps: float = trainer.estimated_stepping_batches
    for callback in trainer.callbacks:
        if isinstance(callback, GradientAccumulationScheduler):  # that estimate ignores it
            factors = map(callback.get_accumulate_grad_batches, range(trainer.max_epochs))
            steps = sum(math.ceil(trainer.num_training_batches / factor) for factor in factors)
    return min((limit for limit in (steps, trainer.max_steps) if limit > 0), default=math.inf)
