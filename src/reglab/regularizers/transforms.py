"""Running torchvision's transforms, and other functions of one image, as `Augmentation`s.

Transforms are recognised by their class names, so that a run without one imports no torchvision.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from reglab.regularizers.augmentation import Augmentation, PerSample, to_float
from reglab.regularizers.mixing import Mixing

Transform = Augmentation | Callable[..., Any]


def get_torchvision_name(transform: object) -> str:
    """Return the class name of one of torchvision's own transforms, and otherwise `""`."""
    return type(transform).__name__ if type(transform).__module__.startswith("torchvision.") else ""


def flatten_compose(transforms: Iterable[Any]) -> Iterator[Any]:
    """Yield `transforms` in order, with each `Compose` replaced by its contents."""
    for transform in transforms:
        if get_torchvision_name(transform) == "Compose":
            yield from flatten_compose(transform.transforms)
        else:
            yield transform


def iterate_nested(transform: Any) -> Iterator[Any]:
    """Yield `transform` and, if it is a container such as `RandomChoice`, all transforms in it."""
    yield transform
    if get_torchvision_name(transform):
        for child in getattr(transform, "transforms", ()):
            yield from iterate_nested(child)


def takes_labels(transform: Any) -> bool:
    """Return whether `transform` is, or contains, torchvision's `MixUp` or `CutMix`."""
    return any(
        cls.__name__ in ("MixUp", "CutMix") and cls.__module__.startswith("torchvision.")
        for nested in iterate_nested(transform)
        for cls in type(nested).__mro__
    )


def needs_bytes(transform: Any, has_unit_range: bool) -> bool:
    """Return whether `transform` has a `JPEG`, or a pixel value such as `fill=128` that is a byte.

    Args:
        has_unit_range: Whether its input is in [0, 1]. If not, pixel values are taken literally.
    """
    for nested in filter(get_torchvision_name, iterate_nested(transform)):
        values = [getattr(nested, name, None) for name in ("fill", "threshold", "value")]
        numbers = itertools.chain(*(x if isinstance(x, Sequence) else [x] for x in values))
        has_byte_value = any(isinstance(x, int | float) and x > 1 for x in numbers)
        if get_torchvision_name(nested) == "JPEG" or (has_byte_value and has_unit_range):
            return True
    return False


class ImagePipeline(nn.Module):
    """Applies `transforms` in order to one float image, and returns one of the same dtype.

    Args:
        transforms: Those for which `needs_bytes` is true get uint8, on the CPU.
        has_unit_range: Whether the image is in [0, 1].
    """

    def __init__(self, transforms: Sequence[Any], has_unit_range: bool) -> None:
        super().__init__()
        self.registered = nn.ModuleList(x for x in transforms if isinstance(x, nn.Module))
        self.stages = []
        for transform in transforms:
            self.stages.append((transform, needs_bytes(transform, has_unit_range)))
            has_unit_range &= get_torchvision_name(transform) != "Normalize"

    def forward(self, image: Tensor) -> Tensor:
        x: Any = image
        for transform, is_uint8 in self.stages:
            if is_uint8 and isinstance(x, Tensor) and x.is_floating_point():
                pixels = x.mul(255).round().clamp(0, 255).to("cpu", torch.uint8)
                x = to_float(transform(pixels)).to(image.device)
            else:
                x = transform(x)
        if hasattr(x, "getbands"):  # a PIL image
            from torchvision.transforms.functional import pil_to_tensor

            x = pil_to_tensor(x)
        if not isinstance(x, Tensor):  # such as the tuple of `FiveCrop`
            raise TypeError(f"a transform must return one image, not a {type(x).__name__}")
        return to_float(x.as_subclass(Tensor)).to(image)


class PerPair(Mixing):
    """Calls a transform of (images, targets), such as `MixUp`, once for each sample.

    Each call gets the sample and its neighbour, so each sample has separate random parameters.
    The targets are class probabilities, so the transform needs no `num_classes`.
    """

    after_normalizing = False

    def __init__(self, transform: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self.transform = transform

    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        x, y = (torch.stack([values.roll(1, 0), values], 1) for values in (x, y))
        images, targets = zip(*map(self.transform, x, y), strict=True)
        return torch.stack(images)[:, 1], torch.stack(targets)[:, 1]


def to_augmentations(transforms: Iterable[Transform], has_unit_range: bool) -> list[Augmentation]:
    """Return `transforms` as steps that take whole batches.

    Args:
        transforms: `Augmentation`s, which are returned as they are, and functions of one image.
        has_unit_range: Whether the inputs are in [0, 1].
    """

    def takes_batch(transform: Transform) -> bool:
        return isinstance(transform, Augmentation) or takes_labels(transform)

    steps: list[Augmentation] = []
    for transform in transforms:
        for is_batched, group in itertools.groupby(flatten_compose([transform]), takes_batch):
            parts = list(group)
            if is_batched:
                steps += [x if isinstance(x, Augmentation) else PerPair(x) for x in parts]
            else:
                steps.append(PerSample(ImagePipeline(parts, has_unit_range)))
                has_unit_range &= "Normalize" not in map(get_torchvision_name, parts)
    return steps
