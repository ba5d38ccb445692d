"""Independent random streams from one seed. Planning needs them too, so torch is imported late."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def derive_seed(seed: int, *purpose: str | int) -> int:
    """The seed for one purpose, such as `("order", epoch)`.

    Draws for one purpose never shift another's, so settings compare as pairs. And as each epoch
    has its own seeds, a resumed run needs no saved random state.
    """
    digest = blake2b(repr((seed, *purpose)).encode(), digest_size=7).digest()
    return int.from_bytes(digest)


def derive_mask_seed(seed: int, epoch: int, rank: int = 0) -> int:
    """The seed for dropout masks and all other random numbers in an epoch's steps."""
    return derive_seed(seed, "masks", epoch, rank)


def seed_torch(seed: int, device: "torch.device | None" = None) -> None:
    """`torch.manual_seed` for the CPU and `device` only, which is much faster."""
    import torch

    torch.default_generator.manual_seed(seed)
    if device and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def seed_everything(seed: int, device: "torch.device | None" = None) -> None:
    """Seed torch, and Python's and NumPy's global generators, which users' code may use."""
    import numpy as np

    seed_torch(seed, device)
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextmanager
def use_seed(seed: int, device: "torch.device | None" = None) -> Iterator[None]:
    """Seed torch for the CPU and `device` within the block, then restore its generators."""
    import torch

    device_type = device.type if device else "cpu"
    with torch.random.fork_rng([] if device_type == "cpu" else [device], device_type=device_type):
        seed_torch(seed, device)
        yield
