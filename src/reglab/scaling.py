"""Standardising regression targets, and converting back to their original units."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

if TYPE_CHECKING:
    from torch import Tensor


class Scaling(BaseModel):
    """The standardisation of the training targets. Checkpoints store its fields.

    Attributes:
        mean: One per output.
        std: One per output; 1 for a constant.
        gives_doubles: Predict in float64, as float32 cannot resolve the targets.
    """

    mean: list[float]
    std: list[float]
    gives_doubles: bool

    @cached_property
    def std_by_device(self) -> dict[Any, "Tensor"]:
        """A cache of `std` as a tensor, so that no step waits for a copy to the GPU."""
        return {}

    @classmethod
    def from_targets(cls, y: NDArray[Any]) -> Self:
        """Fit to the targets `y`, (n, outputs)."""
        std = np.where(np.ptp(y, axis=0) > 0, y.std(0, dtype=np.float64), 1)
        mean = y.mean(0, dtype=np.float64)
        return cls(mean=mean.tolist(), std=std.tolist(), gives_doubles=y.dtype == np.float64)

    def scale_targets(self, y: NDArray[Any]) -> NDArray[np.float32]:
        """Original units → standardised."""
        return np.asarray((y - np.array(self.mean)) / self.std, np.float32)

    def unscale_values(self, values: "Tensor") -> "Tensor":
        """Standardised → original units."""
        values = values.cpu().double() if self.gives_doubles else values.float()
        return values * values.new_tensor(self.std) + values.new_tensor(self.mean)

    def compute_loss(
        self, criterion: Callable[["Tensor", "Tensor"], "Tensor"], outputs: "Tensor", y: "Tensor"
    ) -> "Tensor":
        """The loss in the targets' original units, given scaled outputs and targets."""
        from torch.nn.functional import huber_loss

        if y.device not in self.std_by_device:
            self.std_by_device[y.device] = y.new_tensor(self.std)
        std = self.std_by_device[y.device]
        if getattr(criterion, "func", None) is huber_loss:
            return criterion(outputs, y) * std.square().mean()  # delta is in standard deviations
        return criterion(outputs.detach() * std, y * std)
