"""The normalisation of the inputs, fitted on the training split.

An `Encoder` holds only plain values, so that it can be fitted without torch and stored in a
checkpoint. `preprocessing.Normalize` applies it in training, `evaluate`, `predict` and ONNX.
"""

import warnings
from collections.abc import Sequence
from typing import Any, Literal, Self, cast

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from reglab.data.schema import Layout, Schema, compute_bin_edges
from reglab.data.whitening import apply_whitening, fit_whitening
from reglab.errors import Refusal

CHUNK_ELEMENTS = 2**16  # values converted to float64 at a time: few enough for the CPU cache
CLIP_BOUND = 3
OUTLIER_FACTOR = 10  # an input this many training ranges outside the range causes a warning


class ImageStep(BaseModel):
    """A call of a `function` of `torchvision.transforms.v2.functional`, with plain `arguments`."""

    function: Literal[
        "resize", "center_crop", "pad", "normalize", "rgb_to_grayscale", "grayscale_to_rgb"
    ]
    arguments: dict[str, Any]


class Encoder(BaseModel):
    """The parameters of `normalize_inputs`, which applies after uint8 has been divided by 255.

    Attributes:
        mean: The offset of each image channel, or else of each feature.
        std: The divisor, in the same shape. It is infinite for a feature that is to be ignored.
        takes_bytes: Whether the training inputs were uint8 images.
        takes_doubles: Whether they were float64, because float32 would lose significant digits.
        white: The pixel value of white, 1 or 255, if they were float images within [0, 255].
        low: Their minimum per channel or feature, unless they were uint8.
        high: Their maximum, likewise.
        table: The schema, if the inputs are a table.
        layout: The network's input layout, for a table and for any features under `robust`.
        clips: Whether `apply_soft_clip` follows the normalisation.
        components: The argument of `apply_whitening`, under `whiten`.
        image_steps: What precedes the normalisation in evaluation, where the augmentations do in
            training. `fit_image_steps` derives them.
        image_shape: The shape of one image after `image_steps`, if there are any.
    """

    mean: list[Any]
    std: list[Any]
    takes_bytes: bool
    takes_doubles: bool = False
    white: int | None = None
    low: list[Any] | None = None
    high: list[Any] | None = None
    table: Schema | None = None
    layout: Layout | None = None
    clips: bool = False
    components: list[list[float]] | None = None
    image_steps: list[ImageStep] = []
    image_shape: list[int] | None = None

    @property
    def has_unit_range(self) -> bool:
        """Whether the unnormalised inputs are pixels in [0, 1], or their range is unknown."""
        return self.white == 1 or self.low is None

    @property
    def is_identity(self) -> bool:
        """Whether the normalisation changes no value."""
        return bool(np.all(np.equal(self.mean, 0)) and np.all(np.equal(self.std, 1)))

    @classmethod
    def fit(
        cls, x: NDArray[Any], normalize: bool | str, adapt: bool = True, table: Schema | None = None
    ) -> Self:
        """Fit an encoder to the training inputs `x`.

        Args:
            normalize: True for mean 0 and standard deviation 1, "robust" to scale by quartiles,
                "symmetric" for pixels in [-1, 1], "whiten" for ZCA, or False for none.
            adapt: Whether to record the range of `x` and to ignore its constant features.
            table: The schema, if `x` is a table.
        """
        if table or normalize == "robust":
            return cls._fit_columns(x, normalize, table)
        is_image, is_uint8 = x.ndim == 4, x.dtype == np.uint8
        if normalize == "whiten":
            if not (is_image and is_uint8):
                raise Refusal("data.normalize=whiten needs uint8 images: choose true")
            means, stds, components = (array.tolist() for array in fit_whitening(x))
            return cls(mean=means, std=stds, components=components, takes_bytes=True)
        shape = (x.shape[1], 1, 1) if is_image else x.shape[1:]
        axes = (0, 2, 3) if is_image else (0,)
        fields: dict[str, Any] = {"takes_bytes": is_uint8, "takes_doubles": x.dtype == np.float64}
        is_varying = np.ones(shape, bool)
        if adapt and not is_uint8:
            low, high = x.min(axes).reshape(shape), x.max(axes).reshape(shape)
            fields |= {"low": low.tolist(), "high": high.tolist()}
            is_varying = high > low
            if is_image and low.min() >= 0 and high.max() <= 255:
                fields["white"] = 1 if high.max() <= 2 else 255

        if normalize is True:
            mean, std = _compute_moments(x, axes, shape)
            std[std == 0] = 1
            std[~is_varying] = np.inf  # its weights are untrained, so new values must not matter
        elif normalize == "symmetric":
            mean = std = np.full(shape, fields.get("white", 1) / 2)
        elif normalize is False:
            mean, std = np.zeros(shape), np.ones(shape)
        else:
            choices = "true, false, symmetric, robust, whiten"
            raise Refusal(f"data.normalize={normalize}: choose from {choices}")
        return cls(mean=mean.tolist(), std=std.tolist(), **fields)

    @classmethod
    def _fit_columns(cls, x: NDArray[Any], normalize: bool | str, table: Schema | None) -> Self:
        if x.ndim != 2 or normalize in ("symmetric", "whiten"):
            raise Refusal(f"data.normalize={normalize} does not apply to this data: choose true")
        layout, clips = Layout.fit(x, table), normalize == "robust"
        mean, std = np.zeros(x.shape[1]), np.ones(x.shape[1])
        low, high = np.zeros((2, x.shape[1]))
        for i in layout.numbers + layout.switches:
            values = x[:, i][~np.isnan(x[:, i])].astype(np.float64)
            low[i], q1, median, q3, high[i] = np.quantile(values, [0, 0.25, 0.5, 0.75, 1])
            if normalize is True:
                mean[i], std[i] = values.mean(), values.std()
            elif normalize and i in layout.switches:
                mean[i], std[i] = (low[i] + high[i]) / 2, (high[i] - low[i]) / 2
            elif normalize:  # the interquartile range is 0 if most values are equal
                mean[i], std[i] = median, q3 - q1 or values.std()
            if i in layout.numbers:
                edges: Any = np.array(compute_bin_edges(values, len(layout.numbers)))
                edges = normalize_inputs(edges, mean[i], std[i])
                layout.edges.append((apply_soft_clip(edges) if clips else edges).tolist())
        arrays = {"mean": mean, "std": std, "low": low, "high": high}
        fields: dict[str, Any] = {name: array.tolist() for name, array in arrays.items()}
        fields |= {"takes_bytes": False, "takes_doubles": x.dtype == np.float64}
        return cls(table=table, layout=layout, clips=clips, **fields)

    def scale_inputs(self, x: NDArray[Any]) -> NDArray[Any]:
        """Return the raw inputs `x` normalised, for code that runs without torch."""
        x = x / (255 if self.takes_bytes else 1)
        components = np.array(self.components) if self.components else None
        return normalize_inputs(x, np.array(self.mean), np.array(self.std), components)

    def get_network_shape(self, sample_shape: Sequence[int]) -> tuple[int, ...]:
        """Return the shape of one sample after one-hot encoding or `image_steps`."""
        return (self.layout.width,) if self.layout else tuple(self.image_shape or sample_shape)

    def to_training_units(self, x: NDArray[Any], name: str) -> NDArray[Any]:
        """Return new inputs on the pixel scale of the training inputs, or raise `Refusal`.

        Args:
            name: What errors, and the warning about outliers, call `x`.
        """
        if x.dtype == np.uint8:
            if self.white == 255:
                return x.astype(np.float32)
            has_pixel_mean = 0 <= np.min(self.mean) <= np.max(self.mean) <= 1
            if not (self.takes_bytes or self.white or (self.low is None and has_pixel_mean)):
                raise Refusal(
                    f"{name} holds pixels from 0 to 255, and this model was trained on floats of "
                    "another scale: give floats that are preprocessed as the training inputs were"
                )
            return x
        training_max = 1 if self.high is None else np.max(self.high)
        limit = OUTLIER_FACTOR if self.white == 1 else np.inf
        if x.max() > (2 if self.takes_bytes else limit):
            raise Refusal(f"{name} goes up to {x.max():g}: give uint8, or floats from 0 to 1")
        if self.white == 255 and x.max() <= 1 < training_max / OUTLIER_FACTOR and (x % 1).any():
            raise Refusal(f"{name} goes up to {x.max():g}: give uint8, or floats from 0 to 255")
        self._warn_about_outliers(x, name)
        return x

    def _warn_about_outliers(self, x: NDArray[Any], name: str) -> None:
        if self.low is None or self.high is None:
            return
        low, high = np.array(self.low), np.array(self.high)
        margin = np.where(high > low, OUTLIER_FACTOR * (high - low), np.inf)
        is_outlier = (x < low - margin) | (x > high + margin)
        if row_count := np.count_nonzero(is_outlier.reshape(len(x), -1).any(1)):
            index = np.unravel_index(is_outlier.argmax(), x.shape)
            low, high = (np.broadcast_to(bound, x.shape)[index] for bound in (low, high))
            location = f"at {[int(i) for i in index]}"
            if self.table:
                location = f"in row {index[0]} of {self.table.features[index[1]].column}"
            warnings.warn(
                f"{name} has {row_count:,} of {len(x):,} samples far outside the training data: "
                f"{x[index]:g} {location}, where the training range is {low:g} to {high:g}. "
                "Are they in the same units?",
                stacklevel=4,
            )


def normalize_inputs[T: Any](x: T, mean: T, std: T, components: T | None = None) -> T:
    """Return `(x - mean) / std`, or `x` whitened if there are `components`.

    The arguments are all NumPy arrays or all tensors. `x` is floating-point, and is not modified.
    """
    if components is not None:
        return apply_whitening(x, mean, std, components)
    x = x - mean
    x /= std  # in place, to save an allocation per batch
    return x


def apply_soft_clip[T: Any](x: T) -> T:
    """Squash an array or a tensor into ±`CLIP_BOUND`. Near 0, this is close to the identity."""
    x = x.clip(-1e6, 1e6)
    return cast(T, x * (1 + (x / CLIP_BOUND) ** 2) ** -0.5)


def _compute_moments(
    x: NDArray[Any], axes: tuple[int, ...], shape: tuple[int, ...]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the mean and standard deviation over `axes`, without a float64 copy of all of `x`."""
    mean = x.mean(axes, dtype=np.float64).reshape(shape)
    sum_of_squares = np.zeros(shape)
    step = max(1, CHUNK_ELEMENTS // x[0].size)
    for start in range(0, len(x), step):
        sum_of_squares += np.square(x[start : start + step] - mean).sum(axes).reshape(shape)
    scale = 255 if x.dtype == np.uint8 else 1
    dtype = np.promote_types(x.dtype, np.float32)
    std = np.sqrt(sum_of_squares / (x.size / mean.size))
    return (mean / scale).astype(dtype), (std / scale).astype(dtype)
