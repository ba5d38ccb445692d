"""Building a table's schema: the type and role of each column, and the list of features."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from reglab.data.schema import FEATURE_TYPES, Column, Feature, Notation, Schema
from reglab.data.tables.cells import Floats, get_calendar_part
from reglab.data.tables.holdout_columns import find_group_column, find_time_column, read_groups
from reglab.data.tables.inference import ID_NAME, ROW_COUNTER, ColumnInference, detect_text_id
from reglab.data.tables.messages import format_names
from reglab.data.tables.notation import UNUSED_TYPES
from reglab.data.tables.reader import TableReader, find_column
from reglab.errors import Refusal

CALENDAR_PERIODS = {"month": 365, "day_of_week": 7, "hour": 1}  # in days
EXCLUSION_REASONS = {"id": "an ID", "text": "free text", "drop": "dropped"}
SPLIT_REASONS = {
    "group": "as it determines the target",
    "time": "as the target is autocorrelated in it",
}


class SchemaBuilder:
    """Builds a `Schema`. Call `assign_roles`, optionally `infer_roles`, then `build_schema`.

    Args:
        inference: The inference for the training table.
        targets: The target columns.
        y: The result of `dependence.standardize_targets`.
    """

    def __init__(self, inference: ColumnInference, targets: list[Column], y: Floats) -> None:
        self.inference, self.reader, self.y = inference, inference.reader, y
        self.targets = {column.name: column for column in targets}
        self.columns: dict[str, Column] = {}
        self.split_reason = ""  # for the user; set only if `infer_roles` assigns a role

    def assign_roles(self, group: str | int | None, time: str | int | None) -> None:
        """Infer the non-target columns. `group` and `time` are each a column, `auto` or None."""
        names, inference = list(self.reader.frame.columns), self.inference
        roles = {
            find_column(name, names, f"data.{role}"): role
            for role, name in {"group": group, "time": time}.items()
            if name not in (None, "auto")
        }
        for name in names:
            if name in self.targets:
                column = self.targets[name].model_copy(update={"role": "target"})
            elif roles.get(name) == "group":
                column = Column(name=name, type="id", role="group", evidence="set by an option")
            elif name in roles:
                column = self._infer_underlying_column(name)
                if column.type not in ("number", "date"):  # `read_values` reports invalid cells
                    column = Column(name=name, type="date")
                column.role = "time"
            else:
                column = inference.resolve_notation(inference.infer_feature(name, self.y))
                column.role = "feature" if column.type in FEATURE_TYPES else "unused"
            cells = self.reader.get_cells(name)
            has_value = np.array(cells.keys) != "" if column.type == "category" else cells.has_value
            column.missing_fraction = float(cells.to_rows(~has_value).mean())
            self.columns[name] = column

    def _infer_underlying_column(self, name: str) -> Column:
        """Infer a column's type and notation, ignoring an override that excludes it."""
        inference = self.inference
        if inference.overrides.get(name) in UNUSED_TYPES:
            inference = type(inference)(self.reader, {}, inference.options)
        return inference.resolve_notation(inference.infer_type(name))

    def _list_candidates(self) -> Iterator[Column]:
        """Yield the non-target columns, including dropped ones, on which rows may still depend."""
        for name, column in self.columns.items():
            if column.type == "drop":
                with suppress(Refusal):
                    underlying = self._infer_underlying_column(name)
                    if underlying.type == "date":
                        self.reader.read_values(underlying)  # raises if the dates are ambiguous
                    yield underlying
            elif column.role != "target":
                yield column

    def infer_roles(self, infer_group: bool, infer_time: bool, test: TableReader | None) -> None:
        """Give the role `group` or `time` to the column that the target depends on most, if any.

        Args:
            infer_group: Whether `data.group` is `auto`.
            infer_time: Whether `data.time` is `auto`.
            test: The user's test set. No role is assigned if this set is not held out by it.
        """
        if not (infer_group or infer_time):
            return
        reader, y, candidates = self.reader, self.y, list(self._list_candidates())
        used = [name for name, column in self.columns.items() if column.role != "unused"]
        codes = pd.DataFrame({name: reader.get_cells(name).codes for name in used})
        is_distinct = ~codes.duplicated().to_numpy()
        group = find_group_column(reader, candidates, y, is_distinct) if infer_group else None
        time = find_time_column(reader, candidates, y, is_distinct) if infer_time else None
        best = max(filter(None, (group, time)), key=lambda result: result.explained, default=None)
        if best is None:
            return
        column, role = best.column, "time" if best is time else "group"
        name = column.name
        if group and time:  # panel data cannot be split by both at once
            weaker = f"group={group.column.name}" if best is time else f"time={time.column.name}"
            reader.notes.append(f"data.{weaker} is also a candidate, with a weaker dependence")
        if test and not self._is_split_by(column, role, test):
            reader.notes.append(
                f"the target depends on {name}, and data.test is not held out by it"
            )
            return
        previous_role, column.role = column.role, role  # type: ignore[assignment]
        if not self._list_features():
            column.role = previous_role
            reader.notes.append(f"the only feature is {name}, so its values are not held out")
            return
        column.evidence += f"; explains {min(best.explained, 1):.0%} of the target's variance"
        self.columns[name] = column
        self.split_reason = f"{SPLIT_REASONS[role]} (data.{role}=false turns that off)"

    def _is_split_by(self, column: Column, role: str, test: TableReader) -> bool:
        """Return whether the user's test set has only later times, or only other groups."""
        if not test.has_column(column.name):
            return True
        if role == "time":
            latest = np.nanmax(self.reader.read_values(column))
            return not (test.read_values(column) < latest).any()
        groups = read_groups(self.reader, column.name)
        return not np.isin(read_groups(test, column.name, "test"), groups).any()

    def _list_features(self) -> list[Feature]:
        """List the features in column order.

        A date with the role `time` contributes only its calendar parts: a network cannot
        extrapolate to later dates, but weekdays and months recur.
        """
        features = []
        for name, column in self.columns.items():
            if column.role == "feature" and column.type == "category":
                categories = self.reader.get_cells(name).list_categories(column)
                features.append(Feature(column=name, kind="category", categories=categories))
            elif column.role == "feature":
                features.append(Feature(column=name, kind=column.type))  # type: ignore[arg-type]
            is_dropped = self.inference.overrides.get(name) == "drop"
            if column.type == "date" and not is_dropped:
                features += _list_calendar_features(name, self.reader.read_values(column))
        return features

    def build_schema(self, encoding: str | None) -> Schema:
        """Return the schema for the current roles. `encoding` is the value of `data.encoding`."""
        if not (features := self._list_features()):
            unused = "; ".join(self.describe_unused_columns()) or "none"
            raise Refusal(f"has no feature column. Excluded: {unused}. Set types with data.columns")
        return Schema(
            columns=list(self.columns.values()),
            features=features,
            targets=list(self.targets),
            ids=[name for name, column in self.columns.items() if self._is_row_identifier(column)],
            has_header=self.reader.has_header,
            missing=list(self.reader.missing),
            encoding=encoding,
            delimiter=self.reader.frame.attrs.get("delimiter"),
        )

    def _is_row_identifier(self, column: Column) -> bool:
        """Return whether `reglab predict` should copy the column to its output."""
        if column.type == "id" or column.role in ("group", "time"):
            return True
        if column.type != "drop":
            return column.role == "feature" and bool(ID_NAME.search(column.name))
        cells = self.reader.get_cells(column.name)
        is_text = not cells.is_number and np.isnan(cells.parse_as("number", Notation())).all()
        text_id = detect_text_id(cells) if is_text else None
        return bool(ID_NAME.search(column.name) or (text_id and text_id.type == "id"))

    def describe_unused_columns(self) -> list[str]:
        """Return one phrase per exclusion reason, such as `customer, order_id (an ID)`."""
        by_reason = defaultdict(list)
        for name, column in self.columns.items():
            if column.role == "group":
                by_reason["the group"].append(name)
            elif column.role == "unused":
                reason = EXCLUSION_REASONS.get(column.type, column.type)
                by_reason[ROW_COUNTER if column.evidence == ROW_COUNTER else reason].append(name)
        return [f"{format_names(names)} ({reason})" for reason, names in by_reason.items()]

    def read_holdout_values(self) -> dict[str, Any]:
        """Return `groups` and `times` for `Source`. Only an inferred column may lack values."""
        values: dict[str, Any] = {}
        for name, column in self.columns.items():
            if column.role == "group":
                values["groups"] = read_groups(self.reader, name)
                is_missing = np.strings.startswith(values["groups"], " ")
            elif column.role == "time":
                times = self.reader.read_values(column)
                is_missing = np.isnan(times)
                values["times"] = np.where(is_missing, -np.inf, times)  # never held out
            else:
                continue
            if is_missing.any() and not self.split_reason:
                raise Refusal(
                    f"has {is_missing.sum():,} rows without a {column.role} in {name}: "
                    "fill in the values, or remove the rows"
                )
        return values


def _list_calendar_features(name: str, days: Floats) -> Iterator[Feature]:
    """Yield a categorical feature for each calendar part whose period `days` spans 1.5 times."""
    days = days[~np.isnan(days)]
    for part, period in CALENDAR_PERIODS.items():
        levels = np.unique(get_calendar_part(days, part)).astype(int).astype(str).tolist()
        if len(levels) > 1 and np.ptp(days) > 1.5 * period:
            yield Feature(column=name, kind="category", part=part, categories=levels)
