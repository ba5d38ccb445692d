"""Deriving, from the training augmentations, what evaluation must do to an image as well.

A transform that resizes, crops or normalises changes what the network expects. Its deterministic
counterpart is stored in the `Encoder`, and so reaches validation, test, `predict` and ONNX.
"""

import statistics
import warnings
from collections.abc import Iterable, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from reglab.config.regularizers import get_spec
from reglab.data.encoder import Encoder, ImageStep
from reglab.data.preprocessing import apply_image_steps
from reglab.errors import Refusal
from reglab.regularizers.mixing import Mixing
from reglab.regularizers.transforms import (
    ImagePipeline,
    Transform,
    flatten_compose,
    get_torchvision_name,
    iterate_nested,
    needs_bytes,
    to_augmentations,
)
from reglab.seeds import use_seed

PROBE_SIZE = 15  # random images, on which the output sizes are measured
CLIPPING_TRANSFORMS = {  # they assume that a float image is in [0, 1]
    *("AugMix", "AutoAugment", "RandAugment", "TrivialAugmentWide", "ColorJitter"),
    *("RandomAdjustSharpness", "RandomAutocontrast", "RandomEqualize", "RandomInvert"),
    *("RandomPhotometricDistort", "RandomPosterize", "RandomSolarize"),
}


def fit_image_steps(
    encoder: Encoder, sample_shape: Sequence[int], augment: Iterable[Transform]
) -> Encoder:
    """Return `encoder` with the `image_steps` that match training under `augment`.

    Args:
        encoder: The normalisation, which follows the steps.
        sample_shape: The shape of one stored sample.
        augment: The training augmentations, in order.
    """
    custom = [transform for transform in augment if not get_spec(transform)]
    if len(sample_shape) != 3 or not (custom or encoder.image_steps):
        return encoder
    _check_transforms(list(flatten_compose(custom)), encoder)
    with use_seed(0), torch.no_grad():
        image = torch.rand(*sample_shape)
        shape = _measure_output_shape(deepcopy(custom), image, encoder.has_unit_range)
        steps = _derive_steps(custom, image, encoder.has_unit_range)
        output = apply_image_steps(image, steps)
        if output.shape[1:] != shape[1:]:  # a custom transform changed the size
            steps += _build_cover_steps(output, shape[1:])
            output = apply_image_steps(image, steps)
    if len(output) != shape[0]:
        raise Refusal(
            f"augment turns {len(output)} channels into {shape[0]}, which evaluation cannot "
            "repeat: use torchvision's Grayscale or RGB, or make that change in the network"
        )
    if torch.equal(output, image):  # such as `Pad`, then `RandomCrop` to the original size
        return encoder.model_copy(update={"image_steps": [], "image_shape": None})
    is_whitened = encoder.components is not None
    has_other_channels = len(encoder.mean) not in (1, shape[0]) and not encoder.is_identity
    if has_other_channels or (is_whitened and output.shape != image.shape):
        raise Refusal(
            f"augment changes the image shape from {tuple(sample_shape)} to {shape}, but "
            "data.normalize is fitted to the former: set data.normalize=false, or load the images "
            "in that shape with data.size and data.channels"
        )
    return encoder.model_copy(update={"image_steps": steps, "image_shape": list(shape)})


def _check_transforms(transforms: Sequence[Any], encoder: Encoder) -> None:
    """Reject transforms that would silently corrupt the inputs, or apply in training only."""
    has_unit_range, is_uint8 = encoder.has_unit_range, False
    for transform in (nested for outer in transforms for nested in iterate_nested(outer)):
        name = get_torchvision_name(transform)
        if name == "LinearTransformation":
            raise Refusal(f"augment: {name} would skip evaluation; use data.normalize=whiten")
        is_uint8 |= name == "ToPILImage" or getattr(transform, "dtype", None) is torch.uint8
        if name == "ToDtype" and is_uint8 and has_unit_range and not transform.scale:
            raise Refusal(f"augment: {name} needs scale: true, as its input is in [0, 1]")
        if name == "JPEG" and not has_unit_range:
            raise Refusal(
                f"augment: {name} needs pixels in [0, 1]: give uint8 images or such floats, and "
                "put it before any Normalize"
            )
        if name in CLIPPING_TRANSFORMS and not encoder.has_unit_range:
            warnings.warn(
                f"augment: {name} assumes pixels in [0, 1], and this data exceeds that range: "
                "give uint8 images or such floats, and set data.normalize",
                stacklevel=1,
            )
        if name == "Normalize":
            has_unit_range = False
            if not encoder.is_identity:
                raise Refusal(
                    f"augment: {name} and data.normalize would both normalise the images: "
                    f"remove {name}, or set data.normalize=false"
                )


def _measure_output_shape(
    transforms: Sequence[Transform], image: Tensor, has_unit_range: bool
) -> tuple[int, ...]:
    x = image.repeat(PROBE_SIZE, 1, 1, 1)
    for step in to_augmentations(transforms, has_unit_range):
        if not (step.after_normalizing or isinstance(step, Mixing)):
            x = step(x)
    if x.ndim != 4:
        raise Refusal(f"augment must give images, but gives the shape {tuple(x.shape[1:])}")
    return tuple(x.shape[1:])


def _derive_steps(
    transforms: Iterable[Any], image: Tensor, has_unit_range: bool
) -> list[ImageStep]:
    """Return the counterparts of `transforms`, except those that leave `image` unchanged."""
    steps = []
    for transform in flatten_compose(transforms):
        for step in _derive_counterpart(transform, image, has_unit_range):
            if not torch.equal(output := apply_image_steps(image, [step]), image):
                steps.append(step)
                has_unit_range &= step.function != "normalize"
            image = output
    return steps


def _derive_counterpart(transform: Any, image: Tensor, has_unit_range: bool) -> list[ImageStep]:
    """Return what evaluation does instead of `transform`. For most augmentations, nothing."""
    name = get_torchvision_name(transform)

    def measure_size() -> list[int]:
        """The median (height, width) of the outputs."""
        pipeline = ImagePipeline([transform], has_unit_range)
        sizes = [pipeline(image).shape[1:] for _ in range(PROBE_SIZE)]
        return [statistics.median_low(sides) for sides in zip(*sizes, strict=True)]

    def build_padding() -> list[ImageStep]:
        if transform.padding is None:
            return []
        scale = 255 if needs_bytes(transform, has_unit_range) else 1
        fill = (torch.tensor(transform.fill or 0) / scale).tolist()
        padding = torch.tensor(transform.padding).flatten().tolist()
        return [_build_step("pad", padding=padding, fill=fill, padding_mode=transform.padding_mode)]

    match name:
        case "Resize" | "RandomResize" | "RandomShortestSize" | "ScaleJitter":
            return [_build_resize_step(measure_size(), transform)]
        case "RandomResizedCrop":
            return _build_cover_steps(image, measure_size(), transform)
        case "CenterCrop":
            return [_build_step("center_crop", output_size=measure_size())]
        case "RandomCrop":
            size = list(transform.size)
            is_larger = size[0] > image.shape[1] or size[1] > image.shape[2]
            padding = build_padding() if is_larger else []
            return [*padding, _build_step("center_crop", output_size=size)]
        case "Pad":
            return build_padding()
        case "Normalize":
            mean, std = ([float(x) for x in values] for values in (transform.mean, transform.std))
            return [_build_step("normalize", mean=mean, std=std)]
        case "Grayscale":
            count = transform.num_output_channels
            return [_build_step("rgb_to_grayscale", num_output_channels=count)]
        case "RGB":
            return [_build_step("grayscale_to_rgb")]
        case "RandomOrder":
            return _derive_steps(transform.transforms, image, has_unit_range)
        case "RandomChoice":
            first, *others = (
                _derive_steps([x], image, has_unit_range) for x in transform.transforms
            )
            return first if all(steps == first for steps in others) else []
    return []


def _build_cover_steps(
    image: Tensor, size: Sequence[int], transform: Any = None
) -> list[ImageStep]:
    """Crop the centre of `image` to the aspect ratio of `size`, then resize it to `size`."""
    scale = min(image.shape[1] / size[0], image.shape[2] / size[1])
    crop = _build_step("center_crop", output_size=[round(scale * side) for side in size])
    return [crop, _build_resize_step(size, transform)]


def _build_resize_step(size: Sequence[int], transform: Any) -> ImageStep:
    mode = getattr(transform, "interpolation", "bilinear")
    antialias = bool(getattr(transform, "antialias", True))
    mode = getattr(mode, "value", mode)  # an `InterpolationMode`, its name, or Pillow's integer
    return _build_step("resize", size=list(size), interpolation=mode, antialias=antialias)


def _build_step(function: Any, **arguments: Any) -> ImageStep:
    return ImageStep(function=function, arguments=arguments)
