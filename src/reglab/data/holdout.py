"""Selecting rows to hold out: at random, in whole groups, by time, or as one of several folds."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from reglab.data.source import Indices, Samples
from reglab.errors import Refusal

TIME_BLOCK_COUNT = 12  # periods in a chronological test set: few, since nearby errors correlate


@dataclass(frozen=True)
class Holdout:
    """The constraints on drawing rows from one set of samples.

    Attributes:
        labels: The class of each row, to stratify by.
        groups: The rank of each row's group ID, from 0.
        times: The rank of each row's time, from 0.
    """

    labels: NDArray[np.int64] | None
    groups: Indices | None = None
    times: Indices | None = None

    @classmethod
    def build(cls, samples: Samples, is_stratified: bool, *keys: NDArray[Any] | None) -> Self:
        """Build it from raw values. `keys` are the group IDs and, optionally, the times."""
        ranks = [None if values is None else compute_ranks(values) for values in keys]
        return cls(samples.y if is_stratified else None, *ranks)

    def shuffle_rows(self, rows: Indices, seed: int) -> Indices:
        """Return `rows` in a random order in which every prefix and suffix is stratified."""
        rows = np.random.default_rng(seed).permutation(rows)
        return rows if self.labels is None else rows[_compute_stratified_order(self.labels[rows])]

    def sample_rows(self, rows: Indices, count: int, seed: int) -> Indices:
        """Return a stratified sample of at most `count` of `rows`, sorted."""
        return np.sort(rows if count >= len(rows) else self.shuffle_rows(rows, seed)[:count])

    def split_rows(self, rows: Indices, count: int, seed: int) -> tuple[Indices, Indices]:
        """Return about `count` held-out rows and the rest. No group or time point is divided."""
        if self.times is not None:
            ranks = self.times[rows]
            if self.groups is not None:  # a group is ranked by its earliest row
                start_times = np.full(self.groups.max() + 1, ranks.max())
                np.minimum.at(start_times, self.groups[rows], ranks)
                ranks = start_times[self.groups[rows]]
        elif self.groups is not None:
            group_ids, labels, sizes = self._summarize_groups(rows)
            ranks = np.argsort(Holdout(labels).shuffle_rows(np.arange(len(sizes)), seed))[group_ids]
        else:
            rows = self.shuffle_rows(rows, seed)
            return rows[-count:], rows[:-count]
        distinct_ranks, sizes = np.unique(ranks, return_counts=True)
        if len(distinct_ranks) < 2:
            raise Refusal(self._format_split_error())
        threshold = distinct_ranks[1 + abs(len(rows) - sizes.cumsum()[:-1] - count).argmin()]
        held_out = rows[ranks >= threshold]
        return held_out, self.filter_training_rows(rows[ranks < threshold], held_out)

    def split_fold(
        self, rows: Indices, index: int, folds: int, seed: int
    ) -> tuple[Indices, Indices]:
        """Return fold `index` of `folds` stratified folds of `rows`, and the other rows."""
        group_ids, labels, sizes = self._summarize_groups(rows)
        if len(sizes) < folds:
            raise Refusal(f"data.folds={folds}: there are only {len(sizes):,} {self.unit}s")
        sort_keys = [np.random.default_rng(seed).random(len(sizes)), -sizes]
        order = np.lexsort(sort_keys if labels is None else [*sort_keys, labels])
        is_held_out = (np.argsort(order) % folds == index)[group_ids]
        return rows[is_held_out], rows[~is_held_out]

    def add_duplicates(self, rows: Indices, originals: Indices) -> Indices:
        """Return `rows` and those of their duplicates that have the same group and time."""
        is_included = np.isin(originals, rows)
        for ranks in (self.groups, self.times):
            if ranks is not None:
                is_included &= ranks == ranks[originals]
        return np.flatnonzero(is_included)

    def filter_training_rows(self, rows: Indices, held_out: Indices) -> Indices:
        """Return the `rows` that share no group with the `held_out` rows and precede them all."""
        if self.groups is not None:
            rows = rows[~np.isin(self.groups[rows], self.groups[held_out])]
        if self.times is not None and len(held_out):
            rows = rows[self.times[rows] < self.times[held_out].min()]
        return rows

    def compute_unit_ids(self, rows: Indices) -> Indices:
        """Return the ID of each row's independent sampling unit: its group, its period or itself.

        The IDs of groups and samples are shuffled, so that every nth ID gives an unbiased sample.
        """
        if self.groups is None and self.times is not None:
            earlier_counts = np.searchsorted(np.sort(self.times[rows]), self.times[rows])
            return compute_ranks(earlier_counts * TIME_BLOCK_COUNT // len(rows))
        ids = np.arange(len(rows)) if self.groups is None else compute_ranks(self.groups[rows])
        return np.random.default_rng(0).permutation(int(ids.max(initial=0)) + 1)[ids]

    @property
    def unit(self) -> str:
        """The name of the independent sampling unit."""
        if self.groups is not None:
            return "group"
        return "sample" if self.times is None else "period"

    def _summarize_groups(self, rows: Indices) -> tuple[Indices, NDArray[np.int64] | None, Indices]:
        """Return each row's group ID, each group's rarest class, and each group's size."""
        ids = np.arange(len(rows)) if self.groups is None else compute_ranks(self.groups[rows])
        group_labels = None
        if self.labels is not None:
            labels = self.labels[rows]
            rarest_first = np.argsort(np.bincount(labels)[labels], kind="stable")
            group_labels = labels[rarest_first][np.unique(ids[rarest_first], return_index=True)[1]]
        return ids, group_labels, np.bincount(ids)

    def _format_split_error(self) -> str:
        if self.times is None:
            return "too few groups: training, validation and test each need at least one"
        if self.groups is None:
            return "data.time has too few values: training, validation and test each need one"
        return (
            "data.group with data.time tests on the groups that start last, but the groups start "
            "at the same time: choose one of the two options"
        )


def compute_ranks(values: NDArray[Any]) -> Indices:
    """Return the index of each value among the sorted distinct values."""
    return np.unique(values, return_inverse=True)[1]


def _compute_stratified_order(labels: NDArray[np.int64]) -> Indices:
    """Return an order in which every prefix and every suffix has the classes in proportion.

    One sample of each class comes first. Training takes a prefix and a held-out set takes a suffix,
    so every class keeps a training sample.
    """
    counts = np.bincount(labels)
    by_class = np.argsort(labels.astype(np.min_scalar_type(len(counts))), kind="stable")
    ranks = np.empty_like(labels)
    ranks[by_class] = np.arange(len(labels)) - np.repeat(counts.cumsum() - counts, counts)
    sort_keys = np.where(ranks == 0, -counts[labels], (ranks + 0.5) / counts[labels])
    return np.argsort(sort_keys, kind="stable")
