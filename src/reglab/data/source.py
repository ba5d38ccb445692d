"""The types that a data source function returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reglab.data.schema import Schema

Indices = NDArray[np.intp]


class Samples(NamedTuple):
    """Inputs and targets of equal length. Lists and CPU tensors are converted to these forms.

    Attributes:
        x: Floats of shape (n, ...). Images are (n, channels, height, width), and may be uint8.
            It is an array, or a `LazyArray` if the data is streamed.
        y: In classification, int64 indices into `Source.classes`, of shape (n,). In other tasks,
            floats of shape (n, outputs).
    """

    x: Any
    y: NDArray[Any]


class GroupedSamples(NamedTuple):
    """`x` and `y` as in `Samples`, with the group ID of each sample if the data has them."""

    x: NDArray[Any]
    y: NDArray[Any]
    groups: NDArray[Any] | None = None


@dataclass(frozen=True)
class Source:
    """A data set before splitting.

    Attributes:
        train: The training samples, and the pool for any validation or test set that is missing.
        val: A predefined validation set.
        test: A predefined test set.
        classes: The class names. None in regression, or to take them from the labels.
        task: The task's name, or "auto" to infer it. The option `data.task` overrides it.
        adapt: Whether to apply the data-dependent rules, as the option `data.adapt`, which
            overrides it.
        left_out: A phrase for each thing that the source excluded, for the data summary.
        groups: A group ID, such as the patient, for each sample of `train`. All samples of a group
            go to the same split.
        val_groups: A group ID for each sample of `val`.
        test_groups: A group ID for each sample of `test`.
        times: A number or a date for each sample of `train`. The latest samples are held out.
        schema: The columns of a table, whose `x` may contain NaN and category codes.
        notes: Further remarks on how the data was read, for the data summary.
        examples: Example cells of each column of a table, for `reglab inspect`. Never stored.
        split_reason: Why `groups` or `times` were inferred, for the data summary.
        row_numbers: The row of each sample of `train` in its file, if some rows were excluded.
        test_row_numbers: The same for `test`.
        compatibility: The version whose splitting rules apply. Set from `data.compatibility`.
        groups_near_duplicates: Whether near-duplicates go to the same split. Set from `data.group`.
        transform_checksum: Identifies the random transforms, if `train.x` is scored without them.
        duplicates: The result of `find_duplicates`, which all seeds share. `load_source` sets it
            after canonicalisation, and `split_source` then repeats neither step.
    """

    train: Samples
    val: Samples | None = None
    test: Samples | None = None
    classes: tuple[str, ...] | None = None
    task: str = "auto"
    adapt: bool = True
    left_out: tuple[str, ...] = ()
    groups: NDArray[Any] | None = None
    val_groups: NDArray[Any] | None = None
    test_groups: NDArray[Any] | None = None
    times: NDArray[Any] | None = None
    schema: Schema | None = None
    notes: tuple[str, ...] = ()
    examples: Mapping[str, list[str]] = field(default_factory=dict)
    split_reason: str = ""
    row_numbers: NDArray[Any] | None = None
    test_row_numbers: NDArray[Any] | None = None
    compatibility: str | None = None
    groups_near_duplicates: bool = True
    transform_checksum: str = ""
    duplicates: Indices | None = None

    def get_sets(self) -> dict[str, Samples]:
        """Return those of `train`, `val` and `test` that are given, by name."""
        sets = {"train": self.train, "val": self.val, "test": self.test}
        return {name: samples for name, samples in sets.items() if samples is not None}
