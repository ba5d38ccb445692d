"""The corruptions of the option `shift`. They act on raw inputs, before any normalisation.

A sample's random numbers depend only on the corruption and on its row in the source. So all runs
get the same inputs, whatever their seed, splits, batch size or device.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from reglab.config.extra_tests import Shift
from reglab.data.lazy import SAMPLE_BYTES, Inputs, LazyArray, RowReader, sample_inputs
from reglab.data.schema import Schema
from reglab.data.source import Indices, Source
from reglab.seeds import derive_seed

IMAGE_SEVERITIES = {"noise": 0.2, "blur": 0.05, "contrast": 0.5, "rotation": 15.0}
FEATURE_SEVERITIES = {"noise": 0.5, "missing": 0.2}
STATISTICS_SAMPLE_SIZE = 5000
NORMAL_IQR = 1.349  # the interquartile range of a standard normal distribution

Array = NDArray[Any]


class ImageCorruptions:
    """Each method corrupts one float image of shape (channels, height, width).

    Attributes:
        black: The lowest pixel value. For float images, that of each channel in the data.
        white: The highest, likewise.
    """

    severities = IMAGE_SEVERITIES

    def __init__(self, x: Inputs) -> None:
        self.black: Any = 0
        self.white: Any = 255
        if x.dtype != np.uint8:
            sample = _sample_rows(x)
            self.black, self.white = (f(sample, (0, 2, 3))[:, None, None] for f in (np.min, np.max))

    def apply_noise(self, image: Array, std: float, generator: Generator) -> Array:
        """Add Gaussian noise, with `std` as a fraction of the pixel range, and clip to it."""
        noisy = image + std * (self.white - self.black) * generator.standard_normal(image.shape)
        return np.asarray(noisy.clip(np.minimum(image, self.black), np.maximum(image, self.white)))

    def apply_blur(self, image: Array, std: float, generator: Generator) -> Array:
        """Convolve with a Gaussian, with `std` as a fraction of the shorter side."""
        from scipy.ndimage import gaussian_filter

        return np.asarray(gaussian_filter(image, std * min(image.shape[1:]), axes=(1, 2)))

    def apply_contrast(self, image: Array, fraction: float, generator: Generator) -> Array:
        """Remove `fraction` of each pixel's difference from the mean of its channel."""
        return np.asarray(image - fraction * (image - image.mean((1, 2), keepdims=True)))

    def apply_rotation(self, image: Array, degrees: float, generator: Generator) -> Array:
        """Rotate by `degrees` in a random direction. The nearest edge pixel fills the corners."""
        from scipy.ndimage import rotate

        angle = degrees if generator.random() < 0.5 else -degrees
        return np.asarray(rotate(image, angle, (1, 2), reshape=False, order=1, mode="nearest"))


class FeatureCorruptions:
    """Each method corrupts one row of a table, or one sample of any array but images.

    Attributes:
        severities: The defaults of the corruptions that apply to this data.
        scales: A robust standard deviation of each numeric feature with more than two values, and
            0 for any other.
        missing_values: What replaces each feature when it is missing. In a table, that is the
            encoding of an empty cell. Arrays have no such encoding, so the median is imputed.
        column_indices: The column of each feature. A date gives several features.
    """

    def __init__(self, x: Inputs, schema: Schema | None) -> None:
        sample = _sample_rows(x).astype(np.float64)
        with warnings.catch_warnings(action="ignore"):  # about all-NaN columns
            low, q1, median, q3, high = np.nanquantile(sample, [0, 0.25, 0.5, 0.75, 1], axis=0)
            scales = np.where(q3 > q1, (q3 - q1) / NORMAL_IQR, np.nanstd(sample, 0))
        is_numeric = ((sample > low) & (sample < high)).any(0)
        self.missing_values = median
        self.column_indices = np.arange(median.size).reshape(median.shape)
        if schema:
            features = schema.features
            is_numeric &= [feature.kind == "number" for feature in features]
            codes = [f.categories.index("") if "" in f.categories else np.nan for f in features]
            columns = [feature.column for feature in features]
            self.missing_values = np.array(codes)
            self.column_indices = np.unique(columns, return_inverse=True)[1]
        self.scales = np.where(is_numeric, scales, 0)
        self.severities = dict(FEATURE_SEVERITIES)
        if not is_numeric.any():
            del self.severities["noise"]

    def apply_noise(self, row: Array, std: float, generator: Generator) -> Array:
        """Add Gaussian noise, with `std` as a multiple of `scales`."""
        return np.asarray(row + std * self.scales * generator.standard_normal(row.shape))

    def apply_missing(self, row: Array, probability: float, generator: Generator) -> Array:
        """Remove the value of each column with `probability`."""
        is_missing = generator.random(row.size)[self.column_indices] < probability
        return np.where(is_missing, self.missing_values, row)


def _sample_rows(x: Inputs) -> Array:
    """The same rows whether `x` is loaded or streamed."""
    return sample_inputs(x, min(STATISTICS_SAMPLE_SIZE, max(SAMPLE_BYTES // x[0].nbytes, 2)))


@dataclass
class Corrupter:
    """Corrupts rows of `x`, the inputs that a source's test set is drawn from."""

    x: Inputs
    schema: Schema | None = None

    @classmethod
    def from_source(cls, source: Source) -> Self:
        """Return the corrupter of a canonical source."""
        return cls((source.test or source.train).x, source.schema)

    @cached_property
    def corruptions(self) -> ImageCorruptions | FeatureCorruptions:
        is_image = self.x.ndim == 4
        return ImageCorruptions(self.x) if is_image else FeatureCorruptions(self.x, self.schema)

    def get_severity(self, shift: Shift) -> float | None:
        """Return the given or the default severity, or None if `shift` does not apply to `x`."""
        default = self.corruptions.severities.get(shift.corruption)
        return default and (shift.severity or default)

    def corrupt_rows(self, shift: Shift, rows: Indices) -> Inputs:
        """Return a corrupted copy of `x[rows]`, which is lazy if `x` is."""
        severity = self.get_severity(shift)
        assert severity, shift
        function = getattr(self.corruptions, f"apply_{shift.corruption}")
        transform = _RowTransform(function, severity, derive_seed(0, "shift", shift.corruption))
        if isinstance(self.x, LazyArray):
            return LazyArray(_TransformedReader(self.x, transform), rows)
        return transform(self.x[rows], rows)


@dataclass(frozen=True)
class _RowTransform:
    function: Callable[[Array, float, Generator], Array]
    severity: float
    seed: int

    def __call__(self, x: Array, rows: Indices) -> Array:
        """Corrupt `x`, the samples at `rows`, in place. uint8 pixels are rounded."""
        for index, row in enumerate(rows.tolist()):
            generator = np.random.default_rng([self.seed, row])
            sample = self.function(x[index].astype(np.float64), self.severity, generator)
            x[index] = sample.round() if x.dtype == np.uint8 else sample
        return x


class _TransformedReader(RowReader):
    def __init__(self, x: LazyArray, transform: _RowTransform) -> None:
        self.x, self.transform = x, transform
        self.row_count, self.sample_shape, self.dtype = len(x), x.shape[1:], x.dtype

    def read_rows(self, rows: Indices, seed: int | None = None) -> Array:
        return self.transform(self.x[rows], rows)
