"""The random bits of dropout. The formula that uses them is in `networks/dropout.py`."""

import torch
from torch import Tensor

LEVELS = 2**16  # a packed mask rounds `p` to a multiple of 1 / LEVELS
MAX_UNPACKED_ELEMENTS = 2**13  # up to this size, packing costs more time than it saves


def sample_keep_mask(x: Tensor, p: float) -> tuple[Tensor, float]:
    """A mask shaped like `x` that is 0 with probability `p` and else 1, and the exact `p` used.

    A CPU generates one random number at a time, so a large mask takes four 16-bit decisions from
    each. The mask is at least float32, because 16 bits would round dropout's scale.
    """
    dtype = torch.promote_types(x.dtype, torch.float32)
    if not x.is_cpu or x.numel() <= MAX_UNPACKED_ELEMENTS:
        return torch.rand_like(x, dtype=dtype).ge_(p), p
    words = torch.empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    draws = words.view(torch.int16).resize_(x.shape)
    threshold = min(round(p * LEVELS), LEVELS - 1)
    return draws.to(dtype).ge_(threshold - LEVELS // 2), threshold / LEVELS
