"""`data.group=auto` and `data.time=auto`: detecting a column that makes rows dependent."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reglab.data.schema import Column
from reglab.data.tables import dependence
from reglab.data.tables.cells import Floats, Mask
from reglab.data.tables.inference import is_year_range
from reglab.data.tables.notation import LOW_CARDINALITY
from reglab.data.tables.reader import TableReader

MIN_ENTITIES = 10
MAX_ENTITY_FRACTION = 0.25  # of the rows, in the largest entity
SMALL_ENTITY_ROWS = 10  # the mean rows per entity, up to which unsorted values may be entities
# Fractions of the target's variance. The lower one applies if the name or values look like an ID.
MIN_EXPLAINED, MIN_EXPLAINED_BY_ID = 0.8, 0.5
MIN_AUTOCOVARIANCE = 0.1  # as a fraction of the target's variance
ENTITY_NAME = re.compile(
    r"(^|[\W_])(id|uuid|key|no|nr|number)$|#$|(?-i:[a-z]I[dD]$)"
    r"|^(subject|patient|participant|user|customer)[\W_]?(num)?$",
    re.IGNORECASE,
)
ENTITY_VALUE = r"[A-Za-z]+[-_ ]?\d\d+|[-0-9a-fA-F]{12,}"  # P001 or a hash, but not a range
TIME_NAME = re.compile(
    r"(^|[\W_])(time|timestamp|datetime|date|day|week|step|t|created)( ?\(.*\))?$", re.IGNORECASE
)


class HoldoutColumn(NamedTuple):
    """A candidate column to split by, and the fraction of the target's variance it explains."""

    column: Column
    explained: float


def find_group_column(
    reader: TableReader, columns: Sequence[Column], targets: Floats, is_distinct: Mask
) -> HoldoutColumn | None:
    """Return the column of repeated entities that best explains the target, preferring IDs.

    Args:
        reader: The training table.
        columns: The candidates.
        targets: The result of `dependence.standardize_targets`.
        is_distinct: Mask of the rows to use. Duplicate rows must be excluded, because they repeat
            every value together with its target.
    """
    scored = [_score_entities(reader, column, targets, is_distinct) for column in columns]
    ranked = sorted(filter(None, scored), key=lambda score: (score[0], score[1].explained))
    return ranked[-1][1] if ranked else None


def _score_entities(
    reader: TableReader, column: Column, targets: Floats, is_distinct: Mask
) -> tuple[bool, HoldoutColumn] | None:
    """Return whether the column looks like an ID, and its score; or None if it has no entities."""
    cells = reader.get_cells(column.name)
    if not MIN_ENTITIES <= cells.distinct_count <= 0.9 * cells.value_count:
        return None
    numbers = cells.quantities.magnitudes["."][cells.has_value]
    is_numeric = not np.isnan(numbers).any()
    if cells.is_date or column.type == "date" or (column.type == "number" and (numbers % 1).any()):
        return None
    rows = np.flatnonzero(cells.to_rows(cells.has_value) & is_distinct)
    levels = cells.to_rows(cells.quantities.magnitudes["."] if is_numeric else cells.keys)[rows]
    codes = np.unique(levels, return_inverse=True)[1]
    counts = np.bincount(codes)
    if len(counts) < MIN_ENTITIES or counts.max() > MAX_ENTITY_FRACTION * len(rows):
        return None

    has_id_name = bool(ENTITY_NAME.search(column.name))
    is_contiguous = bool(np.count_nonzero(np.diff(codes)) < 1.1 * len(counts))
    explained = dependence.compute_explained_variance(codes, targets[rows])
    if is_numeric:
        # Discount a smooth trend, which indicates a quantity, except for IDs in a sorted file.
        is_id = has_id_name and not is_year_range(numbers)
        if not (is_id and is_contiguous and explained > 0.99):
            explained -= dependence.compute_neighbor_covariance(codes, targets[rows])
    else:
        is_id = has_id_name or cells.get_fraction(cells.texts.str.fullmatch(ENTITY_VALUE)) == 1
    if is_id:
        is_entity = explained >= MIN_EXPLAINED_BY_ID
    else:  # stricter, as it may be a category that recurs in new data, such as a country
        is_plausible = is_contiguous or len(rows) <= SMALL_ENTITY_ROWS * len(counts)
        is_entity = explained >= MIN_EXPLAINED and len(counts) >= LOW_CARDINALITY and is_plausible
    return (is_id, HoldoutColumn(column, explained)) if is_entity else None


def find_time_column(
    reader: TableReader, columns: Sequence[Column], targets: Floats, is_distinct: Mask
) -> HoldoutColumn | None:
    """Return the time axis along which the target is most autocorrelated, or None.

    The arguments are those of `find_group_column`.
    """
    candidates = []
    for column in columns:
        if column.type == "date" or (column.type == "number" and TIME_NAME.search(column.name)):
            times = reader.read_values(column)
            rows = np.flatnonzero(~np.isnan(times) & is_distinct)
            if np.isnan(times).mean() <= 0.1 and dependence.is_time_axis(times[rows]):
                codes = np.unique(times[rows], return_inverse=True)[1]
                covariance = dependence.compute_neighbor_covariance(codes, targets[rows])
                if covariance >= MIN_AUTOCOVARIANCE:
                    candidates.append(HoldoutColumn(column, covariance))
    return max(candidates, key=lambda candidate: candidate.explained, default=None)


def read_groups(reader: TableReader, name: str, prefix: str = "") -> NDArray[np.str_]:
    """Return each row's group key.

    A row with a missing value gets a unique key, which starts with a space and contains `prefix`,
    so that such keys differ between files.
    """
    cells = reader.get_cells(name)
    groups = cells.to_rows(cells.keys).astype(object)
    is_missing = groups == ""
    groups[is_missing] = [f" {prefix} {row}" for row in reader.frame.index[is_missing]]
    return groups.astype(str)
