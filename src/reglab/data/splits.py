"""Splitting a source into test, validation and training sets. Start at `split_source`."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reglab.data.canonical import canonicalize_source, fit_task
from reglab.data.checksums import hash_inputs
from reglab.data.duplicates import find_duplicates
from reglab.data.encoder import Encoder
from reglab.data.holdout import Holdout
from reglab.data.lazy import LazyArray, sample_inputs, select_inputs
from reglab.data.limits import require_memory
from reglab.data.source import Indices, Samples, Source
from reglab.errors import Refusal
from reglab.seeds import derive_seed
from reglab.tasks import Task

HOLDOUT_FRACTION = 0.15
MAX_DEFAULT_SIZES = {"val": 5_000, "test": 10_000}
STREAMED_FIT_SIZE = 2_000  # samples on which the normalisation of streamed inputs is fitted
SPLIT_LABELS = {"train": "training", "val": "validation", "test": "test"}


@dataclass(frozen=True)
class HoldoutOrigin:
    """Where the samples of a validation or test set come from.

    Attributes:
        rows: Indices into the source's predefined set if it has one, otherwise into its `train`.
        unit: The independent sampling unit: "sample", "group" or "period".
        unit_ids: The unit of each sample, numbered from 0.
        row_numbers: `rows` as row numbers of the source's file.
    """

    rows: Indices
    unit: str
    unit_ids: Indices
    row_numbers: Indices


@dataclass(frozen=True)
class Splits:
    """The three splits, not yet normalised, and everything that was fitted on the training split.

    Attributes:
        task: The task, with its scaling of the targets.
        encoder: The normalisation of the inputs.
        exclusions: A phrase for each thing that was excluded, such as duplicates.
        method_description: The summary's clause on how the data was split. Empty if at random.
        notes: The source's remarks on how the data was read.
    """

    train: Samples
    val: Samples
    test: Samples
    task: Task
    encoder: Encoder
    exclusions: tuple[str, ...]
    val_origin: HoldoutOrigin
    test_origin: HoldoutOrigin
    method_description: str = ""
    notes: tuple[str, ...] = ()

    def format_summary(self) -> str:
        """Return the text of the "Data: ..." line with which a command begins."""
        task, table = self.task, self.encoder.table
        inputs = f"inputs of shape {'×'.join(map(str, self.train.x.shape[1:]))}"
        inputs = f"streamed {inputs}" if isinstance(self.train.x, LazyArray) else inputs
        targets = f"{task.n_outputs} value{'s' if task.n_outputs > 1 else ''}"
        if task.classes:
            names = [name if name.isprintable() else ascii(name)[1:-1] for name in task.classes]
            shown_names = names if len(names) <= 5 else [*names[:5], "…"]
            targets = f"{len(names)} classes ({', '.join(shown_names)})"
        if table:
            targets = ", ".join(table.targets) + (f": {targets}," if task.classes else "")
            inputs = table.describe_features() + ("" if table.has_header else " (no header)")
        exclusions = f" Excluded: {'; '.join(self.exclusions)}." if self.exclusions else ""
        notes = f" Note: {'; '.join(self.notes)}." if self.notes else ""
        return (
            f"{task.name} of {targets} from {inputs}; {len(self.train.y):,} training, "
            f"{len(self.val.y):,} validation and {len(self.test.y):,} test samples"
            f"{self.method_description}.{exclusions}{notes}"
        )


def split_source(
    source: Source,
    seed: int,
    train_size: float | None = None,
    val_size: float | None = None,
    test_size: float | None = None,
    label_noise: float = 0.0,
    normalize: bool | str = False,
    folds: int | None = None,
) -> Splits:
    """Select the test, validation and training sets, then fit the normalisation on the last.

    In this order, changing the size of one set never changes a set that was selected before it.
    A size is a count, or a fraction of the source's set that the samples are drawn from.

    Args:
        source: The data set.
        seed: The seed of the validation set, the training set and the label noise.
        train_size: None uses all remaining samples.
        val_size: None uses the source's validation set, or else 15%, up to 5,000 samples.
        test_size: None uses the source's test set, or else 15%, up to 10,000. False selects none.
        label_noise: The fraction of training labels to redraw uniformly over all classes.
        normalize: The input normalisation; see `Encoder.fit`.
        folds: The number of cross-validation folds. Fold `seed % folds` is the test set.
    """
    if source.duplicates is None:  # otherwise `load_source` has canonicalised it
        source = canonicalize_source(source)
    task = fit_task(source)
    if task.classes and len(task.classes) < 2:
        raise Refusal(f"data has only the class {task.classes[0]!r}: give at least two")
    if folds:
        _validate_folds(source, folds, test_size)
        test_size = 1 / folds
    splitter = _Splitter(source, is_stratified=task.single_label)
    train_count, val_count, test_count = splitter.resolve_sizes(train_size, val_size, test_size)

    # 1. Test set. Its seed is fixed, so that all runs are scored on the same samples or folds.
    fold = (seed % folds, folds) if folds else None
    test, test_origin = splitter.hold_out("test", test_count, derive_seed(0, "split", "test"), fold)

    # 2. Validation set.
    val, val_origin = splitter.hold_out("val", val_count, derive_seed(seed, "split", "val"))

    # 3. Training set, from the rows that share no group, time or duplicate with those two.
    train = splitter.select_training_set(train_count, derive_seed(seed, "split", "train"))
    _apply_label_noise(train.y, label_noise, task, derive_seed(seed, "label noise"))

    # 4. Target scaling, category codes and input normalisation, fitted on the training set only.
    if source.adapt and normalize:
        task.fit_scaling(train.y)
    schema = None
    if source.schema:
        schema = source.schema.fit_categories(train.x)
        for samples in (train, test, val):
            schema.recode_categories(samples.x, source.schema)
    x, adapt = train.x, source.adapt
    if isinstance(x, LazyArray):  # a rare feature may look constant in a sample
        x = sample_inputs(x, STREAMED_FIT_SIZE)
        adapt &= x.ndim == 4 or len(x) == len(train.y)
    encoder = Encoder.fit(x, normalize, adapt, schema)

    exclusions, method = tuple(splitter.exclusions), splitter.describe_method(folds)
    return Splits(
        train, val, test, task, encoder, exclusions, val_origin, test_origin, method, source.notes
    )


class _Splitter:
    """Draws sets from a canonical source one after another, and tracks the rows that remain.

    Only distinct rows are drawn. A duplicate then goes to the same split as its original.

    Attributes:
        holdout: The rules for drawing rows of `source.train`.
        originals: For each row of `source.train`, the first row that it duplicates, or itself.
        predefined_rows: For each predefined set, the rows that duplicate none of an earlier set.
        remaining_rows: The distinct rows of `source.train` that can still be drawn.
        held_out_rows: The rows of `source.train` in the validation and test sets so far.
        exclusions: The phrases for `Splits.exclusions`.
    """

    def __init__(self, source: Source, is_stratified: bool) -> None:
        self.source, self.is_stratified = source, is_stratified
        self.holdout = Holdout.build(source.train, is_stratified, source.groups, source.times)
        self.exclusions = list(source.left_out)
        self.predefined_rows: dict[str, Indices] = {}
        duplicates = find_duplicates(source) if source.duplicates is None else source.duplicates
        self._filter_predefined_sets(duplicates)
        self.originals = duplicates[: len(source.train.y)]
        self.remaining_rows = np.flatnonzero(self.originals == np.arange(len(self.originals)))
        self.held_out_rows: Indices = np.empty(0, np.intp)
        self.distinct_count = len(self.remaining_rows)
        self.duplicate_count = len(self.originals) - self.distinct_count

    def resolve_sizes(
        self, train_size: float | None, val_size: float | None, test_size: float | None
    ) -> tuple[int | None, int, int]:
        """Convert the sizes to sample counts. A training count of None means all remaining rows."""
        total = available_count = self.distinct_count
        counts, deductions = {}, []
        for name, size in ("val", val_size), ("test", test_size):
            counts[name] = 0 if size is False else self._resolve_holdout_size(name, size)
            if counts[name] and name not in self.predefined_rows:
                available_count -= counts[name]
                deductions.append(f"data.{name}_size={counts[name]}")
        if available_count < 1:
            raise Refusal(
                f"none of the {total:,} samples remains for training after "
                f"{' and '.join(deductions)}: hold out fewer, or add samples"
            )
        train_count = None if train_size is None else _to_count("train_size", train_size, total)
        if train_count and train_count > available_count:
            raise Refusal(
                f"data.train_size={train_size}: only {available_count:,} samples are available"
                + (f", of {total:,}, after {' and '.join(deductions)}" if deductions else "")
            )
        n = (train_count or available_count) + sum(counts.values())
        sample_bytes = sum(array.nbytes // len(array) for array in self.source.train)
        require_memory(n * sample_bytes, f"a split of {n:,} samples (see data.train_size)")
        return train_count, counts["val"], counts["test"]

    def hold_out(
        self, name: str, count: int, seed: int, fold: tuple[int, int] | None = None
    ) -> tuple[Samples, HoldoutOrigin]:
        """Draw about `count` samples from the predefined set `name`, or else from `source.train`.

        Args:
            name: "val" or "test".
            fold: (index, number of folds), to hold out that fold instead of `count` samples.
        """
        source, predefined = self.source, getattr(self.source, name)
        if predefined and count:
            groups = getattr(source, f"{name}_groups")
            holdout = Holdout.build(predefined, self.is_stratified, groups)
            rows = holdout.sample_rows(self.predefined_rows[name], count, seed)
            unit_ids = holdout.compute_unit_ids(rows)
            row_numbers = source.test_row_numbers if name == "test" else None
        else:
            holdout, row_numbers = self.holdout, source.row_numbers
            rows, unit_ids = self._draw_remaining_rows(count, seed, fold)
        row_numbers = rows if row_numbers is None else row_numbers[rows]
        origin = HoldoutOrigin(rows, holdout.unit, unit_ids, row_numbers)
        return _select_rows(predefined or source.train, rows), origin

    def select_training_set(self, count: int | None, seed: int) -> Samples:
        """Draw `count` of the remaining rows and their duplicates, or all if `count` is None."""
        rows, held_out, originals = self.remaining_rows, self.held_out_rows, self.originals
        held_out_count = np.count_nonzero(originals[held_out] == held_out)
        if late_count := self.distinct_count - len(rows) - held_out_count:
            self.exclusions.append(f"{late_count:,} samples of earlier groups at held-out times")
        if self.duplicate_count:
            rows = np.flatnonzero(np.isin(originals, rows))
            rows = self.holdout.filter_training_rows(rows, held_out)
            if n := int(len(originals) - len(rows) - len(held_out) - late_count):
                self.exclusions.append(f"{n:,} duplicate{'s' if n > 1 else ''} of held-out samples")
        if not len(rows):
            raise Refusal("no sample remains for training: hold out fewer, or add samples")
        rows = self.holdout.sample_rows(rows, count or len(rows), seed)
        return _select_rows(self.source.train, rows)

    def describe_method(self, folds: int | None) -> str:
        """Return the text of `Splits.method_description`."""
        source, schema = self.source, self.source.schema
        phrases = [f"in each of {folds} folds"] if folds else []
        if self.holdout.groups is not None:
            column = schema and schema.find_role_column("group")
            noun = f"values of {column}" if column else "groups"
            phrases.append(f"with each of {self.holdout.groups.max() + 1:,} {noun} in one split")
        if self.holdout.times is not None:
            column = schema and schema.find_role_column("time")
            phrases.append(f"in the order of {column or 'time'}")
        if source.split_reason:
            phrases.append(source.split_reason)
        if source.compatibility:
            phrases.append(f"by the rules of version {source.compatibility} (data.compatibility)")
        elif self.duplicate_count:
            noun = "duplicates" + (" or near-duplicates" if source.groups_near_duplicates else "")
            phrases.append(f"with {self.duplicate_count:,} {noun} in the split of their originals")
        return "".join(f", {phrase}" for phrase in phrases)

    def _draw_remaining_rows(
        self, count: int, seed: int, fold: tuple[int, int] | None
    ) -> tuple[Indices, Indices]:
        """Move rows from `remaining_rows` to `held_out_rows`, and return them with unit IDs."""
        rows = self.remaining_rows[:0]
        if fold:
            rows, self.remaining_rows = self.holdout.split_fold(self.remaining_rows, *fold, seed)
        elif count:
            rows, self.remaining_rows = self.holdout.split_rows(self.remaining_rows, count, seed)
        rows = np.sort(rows)
        unit_ids = self.holdout.compute_unit_ids(rows)
        if self.duplicate_count and not self.source.compatibility:
            distinct_rows, rows = rows, self.holdout.add_duplicates(rows, self.originals)
            unit_ids = unit_ids[np.searchsorted(distinct_rows, self.originals[rows])]
        self.held_out_rows = np.r_[self.held_out_rows, rows]
        return rows, unit_ids

    def _resolve_holdout_size(self, name: str, size: float | None) -> int:
        option, rows = f"{name}_size", self.predefined_rows.get(name)
        if rows is None and size is None:
            count = _to_count(option, HOLDOUT_FRACTION, self.distinct_count)
            return min(count, MAX_DEFAULT_SIZES[name])
        total = self.distinct_count if rows is None else len(rows)
        count = total if size is None else _to_count(option, size, total)
        if rows is not None and count > total:
            raise Refusal(f"data.{option}={size}: the source's set has only {total:,} samples")
        return count

    def _filter_predefined_sets(self, duplicates: Indices) -> None:
        """Fill `predefined_rows`, excluding the samples that duplicate one of an earlier set."""
        sets = self.source.get_sets()
        for first, second in itertools.combinations(sets, 2):
            if self.source.adapt and _are_identical(sets[first], sets[second]):
                raise Refusal(
                    f"the {SPLIT_LABELS[second]} set is identical to the {SPLIT_LABELS[first]} "
                    "set: give different samples"
                )
        start, earlier = len(sets.pop("train").y), "training"
        for name, (_, y) in sets.items():
            label, rows = SPLIT_LABELS[name], np.flatnonzero(duplicates[start:][: len(y)] >= start)
            if not len(rows):
                raise Refusal(f"every {label} sample is also a {earlier} sample: give other ones")
            if n := len(y) - len(rows):
                self.exclusions.append(f"{n:,} {label} samples that are also {earlier} samples")
            self.predefined_rows[name] = rows
            start, earlier = start + len(y), f"{earlier} or {label}"


def _validate_folds(source: Source, folds: int, test_size: float | None) -> None:
    prefix = f"data.folds={folds} tests on every sample in turn, but"
    if source.test is not None:
        raise Refusal(f"{prefix} this data has a predefined test set")
    if test_size is not None:
        raise Refusal(f"{prefix} data.test_size={test_size} gives the test set another size")
    if source.times is not None:
        conflict = f"data.time tests on the latest samples only {source.split_reason}"
        raise Refusal(f"{prefix} {conflict.strip()}")


def _select_rows(samples: Samples, rows: Indices) -> Samples:
    return Samples(select_inputs(samples.x, rows), np.ascontiguousarray(samples.y[rows]))


def _are_identical(first: Samples, second: Samples) -> bool:
    if not np.array_equal(first.y, second.y):
        return False
    return np.array_equal(hash_inputs(first.x), hash_inputs(second.x))


def _to_count(option: str, size: float, total: int) -> int:
    """Convert a count, or a fraction of `total`, to a count."""
    if isinstance(size, int | float) and not isinstance(size, bool):
        if 0 < size < 1:
            return max(1, math.floor(round(size * total, 6)))  # 0.29 × 100 is 28.999...
        if size >= 1 and size % 1 == 0 and (isinstance(size, int) or size > 1):  # 1e3, but not 1.0
            return int(size)
    raise Refusal(
        f"data.{option}={size}: give a count of 1 or more, a fraction between 0 and 1, or null"
    )


def _apply_label_noise(labels: NDArray[Any], fraction: float, task: Task, seed: int) -> None:
    """Redraw `fraction` of `labels` in place. A larger fraction includes a smaller one's draws."""
    if not isinstance(fraction, int | float) or not 0 <= fraction <= 1:
        raise Refusal(f"data.label_noise={fraction}: give a fraction from 0 to 1")
    if fraction == 0:
        return
    if not task.single_label:
        raise Refusal(f"data.label_noise={fraction} needs classes, one per sample: set it to 0")
    generator = np.random.default_rng(seed)
    rows = generator.permutation(len(labels))[: round(fraction * len(labels))]
    labels[rows] = generator.integers(task.n_outputs, size=len(labels))[rows]
