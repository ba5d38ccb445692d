"""Inferring the task from the targets, for `data.task=auto`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from reglab.errors import Refusal
from reglab.tasks import is_binary, is_one_hot

MAX_INFERRED_CLASSES = 20  # distinct integers


def infer_task(y: NDArray[Any], has_classes: bool, adapt: bool) -> str:
    """Return the task's name, or raise `Refusal` if the targets are ambiguous.

    Args:
        y: The training targets, as the source gave them.
        has_classes: Whether the source names its classes.
        adapt: If false, floats mean regression and integers classification, whatever their values.
    """
    is_float = y.dtype.kind == "f"
    if is_float and not (has_classes or adapt):
        return "regression"
    if y[0].size > 1 and y.dtype.kind != "U":
        if is_binary(y):
            return "classification" if is_one_hot(y) else "multilabel"
        return "regression" if adapt and not has_classes else "classification"
    if has_classes or not adapt or y.dtype.kind in "bU":
        return "classification"
    if (y % 1).any():
        return "regression"
    values, counts = np.unique(y, return_counts=True)
    if task := _infer_integer_task(values, counts, is_float):
        return task
    raise Refusal(
        f"y has {len(values):,} distinct integers from {values[0]:g} to {values[-1]:g}, which "
        "could be classes or quantities: set data.task=classification or data.task=regression"
    )


def _infer_integer_task(values: NDArray[Any], counts: NDArray[Any], is_float: bool) -> str | None:
    """Infer the task from the distinct integer `values` and their `counts`. None if ambiguous.

    Quantities tend to have a thin upper tail, or to repeat rarely. Classes are often balanced.
    """
    if len(values) <= 2:
        return "classification" if len(values) == 2 or not is_float else "regression"
    is_consecutive = values[-1] - values[0] == len(values) - 1
    has_tail = len(values) >= 5 and max(10 * counts[-1], 3 * counts[-2]) < counts.max()
    is_balanced = counts.min() >= 5 and counts.max() <= 1.5 * counts.min()
    is_diverse = len(values) > MAX_INFERRED_CLASSES or (len(values) >= 10 and counts.mean() < 2)
    if is_consecutive and values[0] in (0, 1):
        may_be_quantity = is_diverse or (is_float and values[0] == 1)
        return None if has_tail or (may_be_quantity and not is_balanced) else "classification"
    peak = counts.argmax()
    is_unimodal = (np.diff(counts[: peak + 1]) > 0).all() and (np.diff(counts[peak:]) < 0).all()
    if has_tail and peak > 0 and is_unimodal and is_consecutive:
        return "regression"  # such as ratings from 3 to 9
    if is_diverse or is_float:
        return None if is_balanced else "regression"
    return None if has_tail else "classification"
