"""Augmentations that blend samples, and their targets with them."""

import torch
from torch import Tensor

from reglab.regularizers.augmentation import Augmentation, sample_box_masks, sample_row_mask


def sample_symmetric_beta(alpha: float, like: Tensor, dtype: torch.dtype) -> Tensor:
    """Draw from Beta(alpha, alpha), in the shape and on the device of `like`."""
    if alpha == 1:
        return torch.rand_like(like, dtype=dtype)
    # G₁ / (G₁ + G₂), with Gamma(α) = Gamma(α + 1)·U^(1/α). In logarithms, as a small α underflows.
    ones = torch.ones(2, *like.shape, device=like.device if like.is_cuda else "cpu")
    log_gamma = torch.distributions.Gamma(ones + alpha, ones, validate_args=False).sample().log()
    log_uniform = -ones.exponential_()
    logit = log_gamma[0] - log_gamma[1] + (log_uniform[0] - log_uniform[1]) / alpha
    return logit.sigmoid().to(like.device, dtype)


class Mixing(Augmentation):
    """Blend each sample, with probability `p`, with its neighbour in the shuffled order.

    Args:
        p: The probability that a sample is blended.
        alpha: The neighbour's fraction is drawn from Beta(alpha, alpha). 1 is uniform, and a
            smaller value keeps most blends close to one of the two samples.
    """

    after_normalizing = True

    def __init__(self, p: float = 1.0, alpha: float = 1.0) -> None:
        super().__init__()
        self.p = p
        self.alpha = alpha

    def compute_mix_weight(self, x: Tensor, fraction: Tensor) -> Tensor:
        """The partner's weight in each element, given the target `fraction`, (n, 1, ...)."""
        raise NotImplementedError

    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """`y` is (n, outputs): class probabilities, or regression targets."""
        is_mixed = sample_row_mask(x, self.p)
        weight = self.compute_mix_weight(
            x, sample_symmetric_beta(self.alpha, is_mixed, x.dtype) * is_mixed
        )
        fraction = weight.flatten(1).mean(1, keepdim=True)
        return x.lerp(x.roll(1, 0), weight), y.lerp(y.roll(1, 0), fraction)


class Mixup(Mixing):
    """With probability `p`, a weighted mean of two samples. The weight is Beta(α, α)."""

    needs_pictures = False

    def compute_mix_weight(self, x: Tensor, fraction: Tensor) -> Tensor:
        return fraction


class CutMix(Mixing):
    """With probability `p`, paste a box of another image. Targets are mixed by the box's area."""

    def compute_mix_weight(self, x: Tensor, fraction: Tensor) -> Tensor:
        return sample_box_masks(x, fraction.view(-1, 1).sqrt()).to(x.dtype)
