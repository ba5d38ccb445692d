"""Building a `torch.optim.lr_scheduler` class for a run, whose length it may need."""

import inspect
import itertools
import math
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from reglab.errors import Refusal

LENGTH_ARGUMENTS = ("total_steps", "T_max", "num_training_steps")
LR_ARGUMENTS = ("max_lr", "base_lr")
PERCENTAGE = re.compile(r"\d+(\.\d+)?%")


@dataclass
class TorchScheduler:
    """One of torch's schedulers, for the argument `schedule` of a `Learner`.

    Attributes:
        factory: The class, with its arguments other than `optimizer`. Those in `LENGTH_ARGUMENTS`
            default to the run's length, and a string such as `10%` is that fraction of it. Each
            item of `schedulers` is such a partial too.
        interval: Whether it steps after each optimiser step or after each epoch. The run's length
            is in this unit. `ReduceLROnPlateau` steps after each validation instead.
        monitor: The score that `ReduceLROnPlateau` follows.
    """

    factory: partial[LRScheduler]
    interval: Literal["step", "epoch"] = "epoch"
    monitor: str = "val/loss"

    def build_scheduler(
        self, optimizer: Optimizer, step_count: int, epoch_count: int
    ) -> LRScheduler:
        """Build it for a run of `step_count` optimiser steps in `epoch_count` epochs."""
        length = step_count if self.interval == "step" else epoch_count
        lrs = [group["lr"] for group in optimizer.param_groups]
        return _Builder(optimizer, lrs, length, epoch_count).build_scheduler(self.factory, length)

    def build_lightning_config(
        self, optimizer: Optimizer, step_count: int, epoch_count: int
    ) -> dict[str, Any]:
        """Build the scheduler, as the entry `lr_scheduler` for `configure_optimizers`."""
        scheduler = self.build_scheduler(optimizer, step_count, epoch_count)
        if isinstance(scheduler, ReduceLROnPlateau):
            # Lightning would step it after the epoch's row and checkpoint, so a callback does.
            return {"scheduler": scheduler, "monitor": self.monitor, "frequency": sys.maxsize}
        return {"scheduler": scheduler, "interval": self.interval}


@dataclass(frozen=True)
class _Builder:
    """Fills in the arguments that depend on the run. `run_length` is in steps or in epochs."""

    optimizer: Optimizer
    initial_lrs: list[float]  # of each parameter group
    run_length: int
    epoch_count: int

    def build_scheduler(self, factory: partial[LRScheduler], length: int) -> LRScheduler:
        """`length` is that of the run, or of this scheduler's phase in a `SequentialLR`."""
        given = {name: self._resolve_percentages(x) for name, x in factory.keywords.items()}
        arguments = self._get_defaults(factory, given, length) | given
        for name in LR_ARGUMENTS:
            if isinstance(given.get(name), int | float):
                arguments[name] = self._scale_by_group(given[name])
        if "schedulers" in given:
            bounds = [0, *given.get("milestones", []), length]
            lengths = [max(end - start, 1) for start, end in itertools.pairwise(bounds)]
            phases = zip(
                given["schedulers"],
                itertools.chain(lengths, itertools.repeat(length)),
                strict=False,
            )
            arguments["schedulers"] = list(itertools.starmap(self.build_scheduler, phases))
        scheduler = factory(optimizer=self.optimizer, **arguments)
        if (total_steps := getattr(scheduler, "total_steps", length)) < length:
            raise Refusal(
                f"scheduler: total_steps={total_steps} ends before the run does; "
                "omit total_steps, epochs and steps_per_epoch, which then follow from the run"
            )
        return scheduler

    def _get_defaults(
        self, factory: partial[LRScheduler], given: Mapping[str, Any], length: int
    ) -> dict[str, Any]:
        defaults: dict[str, Any] = dict.fromkeys(LENGTH_ARGUMENTS, length)
        if given.keys() & {"epochs", "steps_per_epoch"}:  # `total_steps` would override them
            steps_per_epoch = math.ceil(self.run_length / self.epoch_count)
            defaults = {"epochs": self.epoch_count, "steps_per_epoch": steps_per_epoch}
        parameters = inspect.signature(factory.func).parameters
        lr_name = "base_lr" if "base_lr" in parameters else "max_lr"
        defaults[lr_name] = list(self.initial_lrs)
        return {name: value for name, value in defaults.items() if name in parameters}

    def _scale_by_group(self, lr: float) -> float | list[float]:
        """torch would give every group the same `lr`, and so undo each `lr_factor`."""
        ratios = [group_lr / self.optimizer.defaults["lr"] for group_lr in self.initial_lrs]
        return lr if set(ratios) == {1} else [lr * ratio for ratio in ratios]

    def _resolve_percentages(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._resolve_percentages, value))
        if isinstance(value, str) and PERCENTAGE.fullmatch(value):
            return max(round(float(value[:-1]) / 100 * self.run_length), 1)
        return value


def count_scheduler_steps(scheduler: Any) -> int:
    """Return how often `scheduler` has stepped. A `ChainedScheduler` does not count itself."""
    if hasattr(scheduler, "last_epoch"):
        return int(scheduler.last_epoch)
    return count_scheduler_steps(scheduler._schedulers[0])
