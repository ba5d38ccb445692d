"""The test sets that `shift` and `data.extra_tests` add to a run's splits."""

import warnings
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reglab.config.extra_tests import Shift
from reglab.config.schema import Config
from reglab.data.checksums import compute_checksum
from reglab.data.corruptions import Corrupter
from reglab.data.duplicates import find_duplicates
from reglab.data.external import ExternalReader
from reglab.data.holdout import Holdout
from reglab.data.lazy import Inputs
from reglab.data.source import GroupedSamples, Indices, Samples, Source
from reglab.data.splits import HoldoutOrigin, Splits
from reglab.errors import Refusal


class ExtraTest(NamedTuple):
    """An additional test set.

    Attributes:
        name: Its scores are called `test_NAME/METRIC`.
        checksum: Identifies the corruption and its severity, or the content of the file.
        splits: The run's splits, with this set as `test`.
    """

    name: str
    checksum: str
    splits: Splits


class _LoadedFile(NamedTuple):
    samples: GroupedSamples
    checksum: str
    originals: Indices  # see `ExtraTestBuilder._find_originals`


class ExtraTestBuilder:
    """Builds the extra test sets of one canonical source, and caches them for its other runs."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._files: dict[str, _LoadedFile] = {}  # by path
        self._corrupted: dict[Shift, tuple[Indices, Inputs]] = {}  # with the latest test rows

    @cached_property
    def corrupter(self) -> Corrupter:
        return Corrupter.from_source(self.source)

    def compute_checksums(self, config: Config, splits: Splits) -> dict[str, str]:
        """Return each `ExtraTest.checksum` by name, except for shifts that do not apply.

        Raises:
            Refusal: A file of `data.extra_tests` cannot be scored.
        """
        severities = {shift.name: self.corrupter.get_severity(shift) for shift in config.shift}
        checksums = {name: compute_checksum(x) for name, x in severities.items() if x}
        for name in config.data.extra_tests:
            checksums[name] = self._build_file_test(config, splits, name).checksum
        return checksums

    def build_test(self, config: Config, splits: Splits, name: str) -> ExtraTest:
        """Return the test set `name`, without the warnings that `compute_checksums` issues."""
        if shift := next((shift for shift in config.shift if shift.name == name), None):
            return self._build_shifted_test(shift, splits)
        with warnings.catch_warnings(action="ignore"):
            return self._build_file_test(config, splits, name)

    def _build_shifted_test(self, shift: Shift, splits: Splits) -> ExtraTest:
        rows = splits.test_origin.rows
        if shift not in self._corrupted or not np.array_equal(self._corrupted[shift][0], rows):
            self._corrupted[shift] = rows, self.corrupter.corrupt_rows(shift, rows)
        test = Samples(self._recode_categories(self._corrupted[shift][1], splits), splits.test.y)
        checksum = compute_checksum(self.corrupter.get_severity(shift))
        return ExtraTest(shift.name, checksum, replace(splits, test=test))

    def _build_file_test(self, config: Config, splits: Splits, name: str) -> ExtraTest:
        option, path = f"data.extra_tests.{name}", config.data.extra_tests[name]
        try:
            if path not in self._files:
                self._files[path] = self._load_file(config, splits, Path(path))
            (x, y, groups), checksum, originals = self._files[path]
            x = splits.encoder.to_training_units(x, path)
        except Refusal as refusal:
            raise Refusal(f"{option}: {refusal}") from None

        # A row that any seed may train or validate on is excluded for all, to keep scores paired.
        has_fixed_test_rows = self.source.test is None and not config.data.folds
        test_rows = splits.test_origin.rows if has_fixed_test_rows else np.empty(0, np.intp)
        is_leaked = (originals >= 0) & ~np.isin(originals, test_rows)
        rows, reason = np.flatnonzero(~is_leaked), "also a training or validation sample"
        if not len(rows):
            raise Refusal(f"{option}: every sample of {path} is {reason}: give other ones")
        if leaked_count := len(y) - len(rows):
            message = f"excluded {leaked_count:,} of {len(y):,} samples, as each is {reason}"
            warnings.warn(f"{option}: {message}", stacklevel=1)
        if groups is not None and (count := self._count_shared_groups(groups[rows], test_rows)):
            message = f"{count:,} of its groups also have training or validation samples"
            warnings.warn(f"{option}: {message}, so its scores may be optimistic", stacklevel=1)

        holdout = Holdout.build(Samples(x, y), False, groups)
        origin = HoldoutOrigin(rows, holdout.unit, holdout.compute_unit_ids(rows), rows)
        test = Samples(self._recode_categories(x[rows], splits), y[rows])
        return ExtraTest(name, checksum, replace(splits, test=test, test_origin=origin))

    def _load_file(self, config: Config, splits: Splits, path: Path) -> _LoadedFile:
        if not path.exists():
            raise Refusal(f"{path} does not exist")
        source, encoder, has_groups = self.source, splits.encoder, self.source.groups is not None
        shape = source.train.x.shape[1:]
        reader = ExternalReader(
            config.data, splits.task, shape, source.schema, encoder.takes_doubles, has_groups
        )
        x, y, groups = reader.read_samples(path)
        if encoder.white == 1 and x.dtype == np.uint8:  # as `ToTensor` does
            x = x / np.float32(255)
        with warnings.catch_warnings(action="ignore"):
            x = encoder.to_training_units(x, str(path))
        samples = GroupedSamples(x, y.astype(source.train.y.dtype), groups if has_groups else None)
        checksum = compute_checksum(None, samples.x, samples.y)
        return _LoadedFile(samples, checksum, self._find_originals(samples.x, samples.y))

    def _find_originals(self, x: NDArray[Any], y: NDArray[Any]) -> Indices:
        """The row of `source.train`, then `source.val`, that each sample duplicates, or -1."""
        if self.source.train.x.dtype == np.uint8 and x.dtype != np.uint8:
            x = (x * 255).round().clip(0, 255).astype(np.uint8)
        originals = find_duplicates(replace(self.source, test=Samples(x, y)))
        start = len(originals) - len(y)
        return np.where(originals[start:] < start, originals[start:], -1)

    def _count_shared_groups(self, groups: NDArray[Any], test_rows: Indices) -> int:
        """The number of distinct `groups` that occur in `source.train` outside `test_rows`."""
        known_groups = np.delete(np.asarray(self.source.groups), test_rows)
        return len(np.intersect1d(groups.astype(str), known_groups.astype(str)))

    def _recode_categories(self, x: Inputs, splits: Splits) -> Inputs:
        """Return `x` with the category codes of the run, which depend on its training set."""
        if self.source.schema and splits.encoder.table:
            x = np.array(x)
            splits.encoder.table.recode_categories(x, self.source.schema)
        return x
