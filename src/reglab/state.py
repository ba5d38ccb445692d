"""The state that a `Learner` shares with its callbacks."""

import math
from dataclasses import dataclass, field

from torch import Tensor

from reglab.metrics import MetricAccumulator


@dataclass
class TrainingState:
    """Values that change during a run. None is saved: a resumed run recomputes them.

    Attributes:
        accumulator: The sums of the training metrics in the current epoch.
        pass_count: Calls of `Learner.training_step` for the current batch.
        uses_base_step: Whether any batch has gone through `Learner.training_step`.
        planned_steps: The optimiser steps of the whole run.
        step_losses: The loss of each step since the last validation.
        scores: The scores of the latest validation or test.
        outputs: (n, outputs), the network's outputs on the split that was scored last.
        targets: The targets of that split.
        logs_scores: Send `scores` through `log_dict`. `run.py` logs them by epoch, which is faster.
    """

    accumulator: MetricAccumulator = field(default_factory=MetricAccumulator)
    pass_count: int = 0
    uses_base_step: bool = False
    planned_steps: float = math.inf
    step_losses: list[Tensor] = field(default_factory=list)
    scores: dict[str, float] = field(default_factory=dict)
    outputs: Tensor = field(default_factory=Tensor)
    targets: Tensor = field(default_factory=Tensor)
    logs_scores: bool = True
