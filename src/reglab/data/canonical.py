"""Validating a source's arrays, and converting them to the shapes and dtypes of `Samples`."""

import itertools
import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from reglab.data.lazy import LazyArray, to_channels_first
from reglab.data.source import Samples, Source
from reglab.data.task_inference import infer_task
from reglab.errors import Refusal
from reglab.tasks import Task, make_task

MAX_OFFSET_STDS = 1000  # beyond this |mean| / std, float32 keeps under four digits of the std


def canonicalize_source(source: Source) -> Source:
    """Return `source` with converted, validated arrays, and with its task and classes resolved.

    Error messages call the arrays x, y, x_val, y_val, x_test and y_test.
    """
    task = fit_task(source)
    x_dtype, y_dtype = (select_float_dtype(values, source.adapt) for values in source.train)

    def convert_samples(samples: Samples, suffix: str) -> Samples:
        x, y = samples
        x_name, y_name = f"x{suffix}", f"y{suffix}"
        if not isinstance(x, LazyArray):  # whose scan checks its values
            x = to_inputs(x, x_name, x_dtype, allow_missing=bool(source.schema))
        y = task.encode(_to_array(y, y_name), y_name)
        y = y.astype(np.int64, copy=False) if task.single_label else _to_floats(y, y_name, y_dtype)
        if len(x) != len(y):
            lengths = f"{x_name} has {len(x):,} samples and {y_name} has {len(y):,}"
            raise Refusal(f"{lengths}: their lengths must be equal")
        return Samples(x, y)

    def convert_holdout(samples: Samples | None, suffix: str) -> Samples | None:
        if samples is None:
            return None
        samples = convert_samples(samples, suffix)
        for name, actual, expected in zip("xy", samples, train, strict=True):
            if (actual.shape[1:], actual.dtype) != (expected.shape[1:], expected.dtype):
                raise Refusal(
                    f"a sample of {name}{suffix} is {actual.dtype} {actual.shape[1:]} and one of "
                    f"{name} is {expected.dtype} {expected.shape[1:]}: dtype and shape must match"
                )
        return samples

    train = convert_samples(source.train, "")
    val, test = convert_holdout(source.val, "_val"), convert_holdout(source.test, "_test")
    source = replace(source, train=train, val=val, test=test, classes=task.classes, task=task.name)
    return replace(source, **_convert_groups_and_times(source))


def _convert_groups_and_times(source: Source) -> dict[str, Any]:
    """Return the source's group and time fields that are set, as validated 1-D arrays."""
    sets = {"groups": source.train, "val_groups": source.val, "test_groups": source.test}
    fields = {}
    for name, samples in (sets | {"times": source.train}).items():
        if (values := getattr(source, name)) is None:
            continue
        values = _to_times(values) if name == "times" else _to_array(values, name)
        if not samples or values.size != len(samples.y):
            count = len(samples.y) if samples else 0
            raise Refusal(f"{name} has {values.size:,} values for {count:,} samples: give one each")
        if (is_missing := values != values).any():
            raise Refusal(f"{name} has no value for sample {is_missing.argmax()}: give one each")
        fields[name] = values.ravel()
    for first, second in itertools.combinations([name for name in sets if name in fields], 2):
        if len(shared := np.intersect1d(fields[first], fields[second])):
            raise Refusal(f"group {shared[0]} is in both {first} and {second}: keep it in one set")
    return fields


def _to_times(values: ArrayLike) -> NDArray[Any]:
    if (times := np.asarray(values)).dtype.kind in "iufMm":
        return times
    try:
        return times.astype("datetime64[us]")
    except (TypeError, ValueError) as error:
        raise Refusal(f"times must be numbers, or dates such as 2024-03-31: {error}") from error


def fit_task(source: Source) -> Task:
    """Return a new `Task` for `source`, fitted to the targets of `source.train`."""
    y = _to_array(source.train[1], "y")
    if y.dtype.kind == "f":
        _to_floats(y, "y")  # rejects NaN before it can become a class
    classes = None if source.classes is None else tuple(map(str, source.classes))
    name = infer_task(y, bool(classes), source.adapt) if source.task == "auto" else source.task
    task = make_task(name, classes=classes)
    task.fit(y)
    return task


def to_inputs(
    values: ArrayLike,
    name: str,
    dtype: DTypeLike = np.float32,
    allow_missing: bool = False,
    first_row: int = 0,
) -> NDArray[Any]:
    """Convert `values` to `Samples.x`. Images become channels-first, and stay uint8 if they are.

    Args:
        name: The array's name in error messages.
        dtype: The float type of everything but uint8 images.
        allow_missing: Whether a float matrix may contain NaN, as a table's may.
        first_row: The index of the first sample, for error messages.
    """
    x = _to_array(values, name)
    if allow_missing and x.dtype.kind == "f" and x.ndim == 2:
        return x.astype(dtype, copy=False)
    x = to_channels_first(x)
    return x if x.ndim == 4 and x.dtype == np.uint8 else _to_floats(x, name, dtype, first_row)


def select_float_dtype(values: Any, adapt: bool) -> DTypeLike:
    """Return float32, or float64 if a feature such as a timestamp must be centred first."""
    if isinstance(values, LazyArray):
        return values.dtype
    with suppress(TypeError, ValueError, RuntimeError):  # the later conversion reports the error
        array = np.asarray(values)
        if adapt and 0 < array.ndim < 4 and array.size and array.dtype != np.float32:
            sample = array[:: len(array) // 10_000 + 1].astype(np.float64)
            with warnings.catch_warnings(action="ignore"):  # about all-NaN columns of a table
                is_offset = abs(np.nanmean(sample, 0)) > MAX_OFFSET_STDS * np.nanstd(sample, 0)
                if (is_offset & (np.nanmax(sample, 0) > np.nanmin(sample, 0))).any():
                    return np.float64
    return np.float32


def _to_floats(
    array: NDArray[Any], name: str, dtype: DTypeLike = np.float32, first_row: int = 0
) -> NDArray[Any]:
    if array.dtype.kind not in "biuf":
        raise Refusal(f"{name} holds text: give numbers")
    with np.errstate(over="ignore"):
        floats = array.astype(np.float32, copy=False)
    if not np.isfinite([floats.min(), floats.max()]).all():  # both propagate NaN, without a copy
        index = np.unravel_index(np.isfinite(floats).argmin(), floats.shape)
        raise Refusal(
            f"{name} has {array[index]} in sample {first_row + index[0]}: "
            "replace or remove values that are NaN, infinite or too large for float32"
        )
    return floats if dtype == np.float32 else array.astype(dtype, copy=False)


def _to_array(values: ArrayLike, name: str) -> NDArray[Any]:
    try:
        array = np.asarray(values)
        if array.dtype.kind == "O":  # pandas uses this dtype for strings and mixed columns
            array = np.asarray(array.tolist())
        if array.dtype.kind == "S":
            array = np.strings.decode(array, "utf-8")
    except (TypeError, ValueError, RuntimeError) as error:
        raise Refusal(f"{name} is not an array: {error}") from error
    if array.dtype.kind not in "biufU":
        raise Refusal(f"{name} holds values of type {array.dtype}: give real numbers")
    if array.ndim == 0 or array.size == 0:
        raise Refusal(f"{name} has shape {array.shape}: give at least one sample, with values")
    return array
