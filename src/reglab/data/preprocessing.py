"""The torch modules that turn stored samples into network inputs."""

from collections.abc import Sequence
from typing import Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from reglab.config.regularizers import get_spec
from reglab.data.encoder import Encoder, ImageStep, apply_soft_clip, normalize_inputs
from reglab.data.schema import Layout
from reglab.regularizers.augmentation import Noise
from reglab.regularizers.augmentation import to_float as to_float
from reglab.regularizers.mixing import Mixing
from reglab.regularizers.transforms import Transform as Transform
from reglab.regularizers.transforms import to_augmentations


def apply_image_steps(x: Tensor, steps: Sequence[ImageStep]) -> Tensor:
    """Apply `Encoder.image_steps` to a float image, or to a batch of them."""
    for step in steps:
        from torchvision.transforms import v2  # slow to import, and most runs have no step

        arguments = dict(step.arguments)
        if isinstance(mode := arguments.get("interpolation"), str):
            arguments["interpolation"] = v2.InterpolationMode(mode)
        x = getattr(v2.functional, step.function)(x, **arguments)
    return x


class TableExpansion(nn.Module):
    """Expands a normalised table of shape (n, features) to (n, `layout.width`), without NaN.

    The output has the numeric and binary features, then the missing-value indicators, then the
    one-hot categories. With `clips`, the first of these parts is soft-clipped.
    """

    value_features: Tensor
    nullable_features: Tensor
    one_hot_features: Tensor
    one_hot_codes: Tensor

    def __init__(self, layout: Layout, clips: bool) -> None:
        super().__init__()
        self.layout, self.clips = layout, clips
        categorical = list(zip(layout.categorical, layout.sizes, strict=True))
        buffers = {
            "value_features": layout.numbers + layout.switches,
            "nullable_features": layout.flagged,
            "one_hot_features": [feature for feature, size in categorical for _ in range(size)],
            "one_hot_codes": [code for _, size in categorical for code in range(size)],
        }
        for name, indices in buffers.items():
            self.register_buffer(name, torch.tensor(indices, dtype=torch.int64), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        values = x.index_select(1, self.value_features).nan_to_num(0)
        parts = [apply_soft_clip(values) if self.clips else values]
        if self.layout.flagged:
            parts.append(x.index_select(1, self.nullable_features).isnan().float())
        if self.layout.sizes:
            parts.append((x.index_select(1, self.one_hot_features) == self.one_hot_codes).float())
        return torch.cat(parts, 1)


class Normalize(nn.Module):
    """Applies a fitted `Encoder` to a batch of floats, and returns float32.

    Args:
        mean: As `Encoder.mean`.
        std: As `Encoder.std`.
        use_float64: Whether to normalise in float64, as `Encoder.takes_doubles`.
        expand: The step that follows the normalisation, for a table.
        components: As `Encoder.components`.
        image_steps: As `Encoder.image_steps`.
        has_unit_range: As `Encoder.has_unit_range`.
    """

    mean: Tensor
    std: Tensor
    components: Tensor | None

    def __init__(
        self,
        mean: ArrayLike,
        std: ArrayLike,
        use_float64: bool = False,
        expand: TableExpansion | None = None,
        components: ArrayLike | None = None,
        image_steps: Sequence[ImageStep] = (),
        has_unit_range: bool = True,
    ) -> None:
        super().__init__()
        dtype = torch.float64 if use_float64 else torch.float32
        self.register_buffer("mean", torch.tensor(mean, dtype=dtype))
        self.register_buffer("std", torch.tensor(std, dtype=dtype))
        self.register_buffer("components", None if components is None else torch.tensor(components))
        self.is_identity = bool((self.mean == 0).all() and (self.std == 1).all())
        self.expand = expand
        self.image_steps, self.has_unit_range = image_steps, has_unit_range

    @classmethod
    def from_encoder(cls, encoder: Encoder) -> Self:
        """Build the module from the fields of `encoder`."""
        expand = TableExpansion(encoder.layout, encoder.clips) if encoder.layout else None
        scaling = encoder.mean, encoder.std, encoder.takes_doubles, expand, encoder.components
        return cls(*scaling, encoder.image_steps, encoder.has_unit_range)

    def scale_inputs(self, x: Tensor) -> Tensor:
        """Normalise `x` without expanding a table."""
        if (components := self.components) is not None:
            x = x.to(self.mean.dtype)  # matrix products do not promote dtypes
        elif self.is_identity:
            return x.float()
        return normalize_inputs(x, self.mean, self.std, components).float()

    def forward(self, x: Tensor, is_augmented: bool = False) -> Tensor:
        """The augmentations replace `image_steps`, so those are skipped if `is_augmented`."""
        if self.image_steps and not is_augmented:
            x = apply_image_steps(x, self.image_steps)
        return self.expand.forward(self.scale_inputs(x)) if self.expand else self.scale_inputs(x)


class Preprocessing(nn.Module):
    """Converts a batch to floats, augments it and normalises it.

    Args:
        normalize: The normalisation.
        augment: The augmentations, in order. Those with `after_normalizing` follow `normalize`.
            A plain callable is applied to each sample separately.
        class_count: The width of the soft targets of mixup and CutMix.
    """

    def __init__(
        self, normalize: Normalize, augment: Sequence[Transform] = (), class_count: int = 0
    ) -> None:
        super().__init__()
        steps = to_augmentations(augment, normalize.has_unit_range)
        before = [step for step in steps if not step.after_normalizing]
        after = [step for step in steps if step.after_normalizing]
        self.steps = nn.ModuleList([*before, normalize, *after])
        self.is_random = bool(steps)
        self.is_chunkable = all(spec and spec.chunkable for spec in map(get_spec, steps))
        self.class_count = class_count
        self.layout = normalize.expand.layout if normalize.expand else None

    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        x = to_float(x)
        for step in self.steps:
            if isinstance(step, Normalize):
                x = step(x, self.is_random)
            elif isinstance(step, Mixing):
                x, y = step(x, self._to_soft_targets(y))
            elif self.layout and isinstance(step, Noise):  # discrete features get no noise
                numeric, discrete = x.tensor_split([len(self.layout.numbers)], 1)
                x = torch.cat([step(numeric), discrete], 1)
            else:
                x = step(x)
        return x, y

    def _to_soft_targets(self, y: Tensor) -> Tensor:
        if y.is_floating_point():
            return y
        return torch.zeros(len(y), self.class_count, device=y.device).scatter_(1, y[:, None], 1)
