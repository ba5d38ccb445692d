"""Augmentations. Each transforms a whole batch, with independent random numbers per sample."""

import math
from collections.abc import Callable
from functools import cache
from typing import Annotated, ClassVar

import torch
from pydantic import Field, NonNegativeInt, validate_call
from torch import Tensor, nn

Probability = Annotated[float, Field(ge=0, le=1)]
Magnitude = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Augmentation(nn.Module):
    """The base class: write `forward`, (n, ...) → (n, ...). Torch's generator is seeded for it.

    Attributes:
        needs_pictures: It takes only images, as (n, channels, height, width).
        after_normalizing: It runs after normalisation. Before that, pixels lie in [0, 1].
    """

    needs_pictures: ClassVar[bool] = True
    after_normalizing: ClassVar[bool] = False


def to_float(x: Tensor) -> Tensor:
    """Scale uint8 images, stored at a quarter of the memory, to [0, 1]. Floats pass unchanged."""
    return x.float().mul_(1 / 255) if x.dtype == torch.uint8 else x


def sample_row_mask(x: Tensor, p: float) -> Tensor:
    """(n, 1, ...): true for each sample with probability `p`."""
    return torch.rand(len(x), *[1] * (x.ndim - 1), device=x.device) < p


def sample_box_masks(x: Tensor, side: Tensor | float) -> Tensor:
    """(n, 1, height, width): true in a box around a random centre, cut off at the edges.

    `side` is a fraction of the image's height and width: one for all, or (n, 1).
    """

    def sample_axis_mask(length: int) -> Tensor:
        positions = (torch.arange(length, device=x.device) + 0.5) / length
        return (positions - torch.rand(len(x), 1, device=x.device)).abs() < side / 2

    rows, columns = sample_axis_mask(x.shape[2]), sample_axis_mask(x.shape[3])
    return rows[:, None, :, None] & columns[:, None, None, :]


class Flip(Augmentation):
    """Mirror an image with probability `p`: left to right, or top to bottom if `vertical`."""

    @validate_call
    def __init__(self, p: Probability = 0.5, vertical: bool = False) -> None:
        super().__init__()
        self.p = p
        self.axis = 2 if vertical else 3

    def forward(self, x: Tensor) -> Tensor:
        # With weights of 0 and 1, `lerp` is exact, and three times as fast as `where`.
        return x.lerp(x.flip(self.axis), sample_row_mask(x, self.p).to(x.dtype))


class Crop(Augmentation):
    """With probability `p`, pad by `padding` black pixels and crop to the original size."""

    @validate_call
    def __init__(
        self, padding: Annotated[NonNegativeInt, Field(le=256)] = 4, p: Probability = 1
    ) -> None:
        super().__init__()
        self.padding = padding
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        n, _, height, width = x.shape
        corners = torch.randint(2 * self.padding + 1, (2, n), device=x.device)
        top, left = corners.where(sample_row_mask(x, self.p).view(n), self.padding)
        windows = nn.functional.pad(x, [self.padding] * 4).unfold(2, height, 1).unfold(3, width, 1)
        return windows[torch.arange(n, device=x.device), :, top, left]


class Rotation(Augmentation):
    """Rotate by up to ±`degrees`, with bilinear interpolation and black corners."""

    @validate_call
    def __init__(self, degrees: Magnitude = 15) -> None:
        super().__init__()
        self.degrees = degrees

    def forward(self, x: Tensor) -> Tensor:
        if self.degrees == 0:  # interpolation would round
            return x
        limit = math.radians(self.degrees)
        return rotate_images(x, x.new_empty(len(x)).uniform_(-limit, limit))


def rotate_images(x: Tensor, angles: Tensor) -> Tensor:
    """Rotate each image anticlockwise by its angle, in radians."""
    identity, rotated = _build_rotation_grids(*x.shape[2:], x.device)
    angles = angles.view(-1, 1, 1, 1)
    grid = (angles.cos() * identity).addcmul_(angles.sin(), rotated)
    return nn.functional.grid_sample(x, grid, align_corners=False)


@cache
def _build_rotation_grids(height: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The sampling grids at 0° and 90°. Combining them is faster than `affine_grid`."""
    down, across = torch.meshgrid(
        torch.linspace(1 / height - 1, 1 - 1 / height, height, device=device),
        torch.linspace(1 / width - 1, 1 - 1 / width, width, device=device),
        indexing="ij",
    )
    # Coordinates run from −1 to 1 along both sides, hence the aspect ratios.
    rotated = [-down * height / width, across * width / height]
    return torch.stack([across, down], 2), torch.stack(rotated, 2)


class Noise(Augmentation):
    """Add Gaussian noise with the standard deviation `std` to the normalised inputs."""

    needs_pictures = False
    after_normalizing = True

    @validate_call
    def __init__(self, std: Magnitude = 0.1) -> None:
        super().__init__()
        self.std = std

    def forward(self, x: Tensor) -> Tensor:
        return x.add(torch.randn_like(x), alpha=self.std)


class SwapNoise(Augmentation):
    """Replace each feature, with probability `p`, by the same feature of a random other sample."""

    needs_pictures = False

    def __init__(self, p: float = 0.1) -> None:
        super().__init__()
        self.p = p

    def forward(self, x: Tensor) -> Tensor:
        source_rows = torch.randint(len(x), x.shape, device=x.device)
        return x.gather(0, source_rows).where(torch.rand(x.shape, device=x.device) < self.p, x)


class Cutout(Augmentation):
    """Set a random square to zero. `side` is its side, as a fraction of the image's."""

    after_normalizing = True

    def __init__(self, side: float = 0.5) -> None:
        super().__init__()
        self.side = side

    def forward(self, x: Tensor) -> Tensor:
        return x.masked_fill(sample_box_masks(x, self.side), 0)


class PerSample(Augmentation):
    """Calls `transform` per sample, as torchvision's draw their parameters once per call."""

    def __init__(self, transform: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.transform = transform

    def forward(self, x: Tensor) -> Tensor:
        outputs = [self.transform(sample) for sample in x]
        if len(shapes := sorted({tuple(output.shape) for output in outputs})) > 1:
            raise ValueError(
                f"it gives images of different shapes, such as {shapes[0]} and {shapes[-1]}: "
                "put it in a Compose that ends with Resize or a crop"
            )
        return torch.stack(outputs)
