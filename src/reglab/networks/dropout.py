"""Inverted dropout from scratch, and its variants: Gaussian, DropConnect, stochastic depth."""

import torch
from torch import Tensor, nn

from reglab.speed.linear import Linear
from reglab.speed.masks import sample_keep_mask


class Dropout(nn.Dropout):
    """In training, zero each element with probability `p` and divide the rest by 1 − p.

    The mean is unchanged, so in evaluation it is the identity (Srivastava et al., 2014).

    Args:
        p: The probability of dropping an element, from 0 to 1.
    """

    def __init__(self, p: float) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"p={p}: a dropout probability must be between 0 and 1")
        super().__init__(p)  # as an `nn.Dropout`, code that looks for dropout layers finds it

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return x
        if self.p == 1:
            return x.masked_fill(x.new_ones((), dtype=torch.bool), 0)
        keep, p = sample_keep_mask(x, self.p)  # 0 with probability p (rounded), else 1
        mask = keep.div_(1 - p)  # the rescaling, which keeps the mean of each element
        return (x * mask).to(x.dtype)


class GaussianDropout(nn.Dropout):
    """Multiply by normal noise, with the mean and the variance of a dropout mask at `p`."""

    option = "gaussian_dropout"

    def forward(self, x: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return x
        return x * torch.empty_like(x).normal_(1, (self.p / (1 - self.p)) ** 0.5)


class WeightDropout(Dropout):
    """`DropConnect`'s mask, as a class that `schedule.dropconnect` can tell from `Dropout`."""

    option = "dropconnect"


class DropConnect(Linear):
    """A layer that drops each weight with probability `p`, with one mask per batch."""

    def __init__(self, p: float, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features)
        self.mask = WeightDropout(p)

    def forward(self, input: Tensor) -> Tensor:
        return self.apply_linear(input, self.mask(self.weight))


class Skip(nn.Module):
    """Adds a layer's input to its output. In training, a sample skips it with probability `p`."""

    def __init__(self, p: float = 0.0) -> None:
        super().__init__()
        self.p = p

    def forward(self, outputs: Tensor, inputs: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return inputs + outputs
        is_kept = torch.rand(len(outputs), 1, device=outputs.device) >= self.p
        return inputs + outputs * is_kept / (1 - self.p)
