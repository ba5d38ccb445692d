"""Schedules: the factor on the learning rate or on a strength.

Each takes `step`, counted from 0, and `steps`, the number of optimiser steps in the whole run.
"""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field, validate_call

Schedule = Callable[[int, int], float]


def constant(step: int, steps: int) -> float:
    """1 throughout."""
    return 1.0


def cosine(step: int, steps: int) -> float:
    """Half a cosine wave, from 1 to 0."""
    return (1 + math.cos(math.pi * step / steps)) / 2


@validate_call
def warmup_linear(
    step: int, steps: int, warmup: Annotated[float, Field(ge=0, lt=1)] = 0.1
) -> float:
    """Linear from 0 to 1 over the fraction `warmup` of the steps, then linear to 0."""
    peak = int(warmup * steps)
    return (step + 1) / (peak + 1) if step < peak else (steps - step) / (steps - peak)


def piecewise_linear(step: int, steps: int, factors: Sequence[float]) -> float:
    """Interpolates `factors`, which are evenly spaced from the first step to the last."""
    return float(np.interp(step / max(steps - 1, 1), np.linspace(0, 1, len(factors)), factors))


def count_planned_epochs(trainer: Any) -> int:
    """The epochs that a Lightning `trainer` will start unless it stops early."""
    epochs = trainer.max_epochs if (trainer.max_epochs or 0) > 0 else math.inf
    if trainer.max_steps > 0:
        epoch_steps = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        epochs = min(epochs, math.ceil(trainer.max_steps / epoch_steps))
    return int(epochs)
