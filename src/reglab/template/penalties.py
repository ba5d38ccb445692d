"""Custom penalties. Each needs a file in `conf/penalty/`."""

import torch
from torch import Tensor

from reglab import Penalty, Step


class Orthogonality(Penalty):
    """λ·Σ‖WWᵀ − I‖², which penalises correlated weight vectors within a layer.

    Args:
        strength: The coefficient λ.
    """

    def __init__(self, strength: float) -> None:
        super().__init__()
        self.strength = strength

    def forward(self, step: Step) -> Tensor:
        """Return the scalar that is added to the loss in this training step."""
        terms = []
        for weight in step.weights.matrices:
            units = weight.flatten(1)  # (units, inputs), for a convolution too
            identity = torch.eye(len(units), device=units.device)
            terms.append((units @ units.T - identity).square().sum())
        return self.strength * torch.stack(terms).sum()
