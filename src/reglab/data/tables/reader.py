"""Applying a schema to a table: from its cells to the feature matrix."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from reglab.data.schema import Column, Notation, Schema
from reglab.data.tables.cells import Cells, Floats, Mask, fold_text, get_calendar_part
from reglab.data.tables.messages import format_names, format_type_option
from reglab.errors import Refusal, suggest_name
from reglab.files import format_count

MIN_PARSED_FRACTION = 0.9  # of a column's values; the others are treated as typos, and are missing


class Ambiguity(NamedTuple):
    """A field of `Notation` whose two `choices` may both fit the values, as for `1,234`."""

    field: str
    choices: tuple[Any, Any]
    unambiguous_example: str
    option_values: str


AMBIGUITIES = {  # by column type
    "number": Ambiguity("decimal", (".", ","), "1234 or 1.2340", "point or comma"),
    "date": Ambiguity("day_first", (False, True), "2024-03-31", "true or false"),
}


def find_column(name: str | int, columns: Sequence[str], option: str) -> str:
    """Return the column that `name` denotes: by exact name, by folded name, or by index.

    `option` is the source of `name`, for the error message.
    """
    if str(name) in columns:
        return str(name)
    for column in columns:
        if fold_text(column) == fold_text(str(name)):
            return column
    if isinstance(name, int) and -len(columns) <= name < len(columns):
        return columns[name]
    hint = suggest_name(str(name), columns)
    hint = f" ({hint})" if hint.startswith("did you") else ""
    raise Refusal(
        f"has no column {name!r} for {option}{hint}. Its columns are {format_names(columns, 60)}"
    )


class TableReader:
    """Parses the columns of one table, and collects messages about them for the user.

    Attributes:
        frame: The cells. Its index holds the row numbers in the file.
        missing: Additional tokens that denote a missing value.
        has_header: Whether the file has a header row.
        exclusions: Descriptions of the rows and cells that were not used.
        notes: Other remarks on how the table was read.
    """

    def __init__(self, frame: pd.DataFrame, missing: Sequence[str] = ()) -> None:
        self.frame, self.missing = frame, missing
        self.has_header: bool = frame.attrs.get("has_header", True)
        self.exclusions: list[str] = list(frame.attrs.get("exclusions", ()))
        self.notes: list[str] = list(frame.attrs.get("notes", ()))
        self._names: dict[str, str] = {}  # by folded name, which is numbered if it collides
        for name in frame.columns:
            keys = (fold_text(f"{name} ({n})" if n > 1 else name) for n in itertools.count(1))
            self._names[next(key for key in keys if key not in self._names)] = name
        self._cells: dict[str, Cells] = {}
        self._changed_notation: dict[str, Any] = {}

    def keep_rows(self, mask: Mask) -> None:
        """Remove the rows outside `mask`, and clear the cache of parsed columns."""
        self.frame, self._cells = self.frame[mask], {}

    def has_column(self, name: str) -> bool:
        """Return whether a column has this name, ignoring case and spacing."""
        return fold_text(name) in self._names

    def get_cells(self, name: str) -> Cells:
        """Return the cached `Cells` of a column, with the tokens in `missing` masked."""
        name = name if name in self.frame.columns else self._names[fold_text(name)]
        if name not in self._cells:
            cells = Cells(self.frame[name])
            if self.missing:
                keys = set(map(fold_text, self.missing))
                is_missing = cells.to_rows([fold_text(text) in keys for text in cells.texts])
                cells = Cells(self.frame[name].mask(is_missing))
            self._cells[name] = cells
        return self._cells[name]

    def parse_alternatives(self, column: Column) -> dict[Any, Floats]:
        """Parse the distinct values of a number or date column under both `Ambiguity.choices`."""
        cells, (field, choices, *_) = self.get_cells(column.name), AMBIGUITIES[column.type]
        return {
            choice: cells.parse_as(column.type, column.notation.model_copy(update={field: choice}))
            for choice in choices
        }

    def find_required_choice(self, column: Column) -> Any:
        """Return the choice under which more cells parse, or None if tied or if too few parse."""
        cells, alternatives = self.get_cells(column.name), self.parse_alternatives(column)
        (lower, _), (higher, choice) = sorted(
            (cells.get_parsed_fraction(parsed), choice) for choice, parsed in alternatives.items()
        )
        return choice if higher > lower and higher >= MIN_PARSED_FRACTION else None

    def find_ambiguous_values(self, column: Column) -> Mask:
        """Return a mask of the distinct values that depend on a choice that no value requires."""
        first, second = self.parse_alternatives(column).values()
        is_different = (first != second) & ~(np.isnan(first) & np.isnan(second))
        return np.asarray(is_different & (self.find_required_choice(column) is None))

    def build_ambiguity_error(self, column: Column) -> Refusal:
        """Return the error that quotes the column's ambiguous values and names the option."""
        examples = self.get_cells(column.name).quote_values(self.find_ambiguous_values(column))
        field, _, unambiguous_example, option_values = AMBIGUITIES[column.type]
        return Refusal(
            f"has {examples} in the column {column.name}, whose notation is ambiguous: write it "
            f"like {unambiguous_example}, or train with data.{field}={option_values}"
        )

    def read_values(self, column: Column) -> Floats:
        """Parse a number, boolean or date column, with one value per row.

        Cells that do not parse become NaN and are listed in `exclusions`, unless there are more
        than `MIN_PARSED_FRACTION` allows, which raises `Refusal`.
        """
        cells, notation = self.get_cells(column.name), column.notation
        may_be_boolean = column.type == "number" and cells.distinct_count < 20
        if column.type == "boolean" or (may_be_boolean and cells.is_parsable_as("boolean")):
            parsed = cells.parse_as("boolean", notation)
        else:
            parsed = cells.parse_as(column.type, self._resolve_notation(column))
        is_invalid = is_unparsed = cells.has_value & np.isnan(parsed)
        if word := notation.missing_word:
            is_invalid = is_unparsed & (cells.texts.str.casefold() != word.casefold())
        invalid_count = cells.counts[is_invalid].sum()
        limit = max(1, (1 - MIN_PARSED_FRACTION) * len(cells.codes))
        if invalid_count > limit or (invalid_count and np.isnan(parsed).all()):
            unit = f" in {notation.unit}" if notation.unit else ""
            raise Refusal(
                f"has {cells.quote_values(is_invalid)} in the column {column.name}, "
                f"which must contain {column.type}s{unit}"
            )
        if count := int(cells.counts[is_unparsed].sum()):
            message = (
                f"{format_count(count, 'cell')} of {column.name} with no {column.type}, "
                f"such as {cells.quote_values(is_unparsed)}"
            )
            if message not in self.exclusions:
                self.exclusions.append(message)
        return cells.to_rows(parsed)

    def _resolve_notation(self, column: Column) -> Notation:
        """Return the schema's notation, unless this file's values require a different one."""
        field, notation = AMBIGUITIES[column.type].field, column.notation
        cells = self.get_cells(column.name)
        choice = self.find_required_choice(column)
        if choice is None:
            choice = self._changed_notation.get(field, getattr(notation, field))
        if choice is None:  # a point, unlike a comma, defaults to being the decimal mark
            texts = cells.values[self.find_ambiguous_values(column)]
            if len(texts) and (field != "decimal" or texts.astype(str).str.contains(",").any()):
                raise self.build_ambiguity_error(column)
        if notation.clock in ("a:bb", "h:mm:ss"):
            first, _, seconds = cells.clock_fields.T
            is_mismatch = seconds > 0 if notation.clock == "a:bb" else np.isnan(seconds)
            if (is_mismatch := is_mismatch & ~np.isnan(first)).any():
                raise Refusal(
                    f"has {cells.quote_values(is_mismatch)} in the column {column.name}, but "
                    f"training had only the format {notation.clock}: use that, or train with "
                    f"{format_type_option(column.name, 'time', 'duration')} for h:mm or m:ss"
                )
        return notation.model_copy(update={field: choice})

    def build_matrix(self, schema: Schema) -> Floats:
        """Return the feature matrix, of shape (rows, features), with NaN for missing values.

        Booleans are 0 or 1, dates are days since 1970, and categories are indices.
        """
        names = dict.fromkeys(feature.column for feature in schema.features)
        if absent := [name for name in names if not self.has_column(name)]:
            available = format_names(self.frame.columns, 60)
            raise Refusal(f"lacks the column {format_names(absent)}; it has {available}")
        columns = {column.name: column for column in schema.columns}
        self._detect_changed_notation([columns[name] for name in names])
        self._require_same_locale(schema, [columns[name] for name in names])
        matrix = []
        for feature in schema.features:
            if feature.part:
                parts = get_calendar_part(self.read_values(columns[feature.column]), feature.part)
                codes = pd.Index(map(float, feature.categories)).get_indexer(parts)
                matrix.append(np.where(codes < 0, np.nan, codes))
            elif feature.kind == "category":
                matrix.append(self.get_cells(feature.column).read_codes(feature.categories))
            else:
                matrix.append(self.read_values(columns[feature.column]))
        return np.column_stack(matrix).astype(np.float64, copy=False)

    def _detect_changed_notation(self, columns: Iterable[Column]) -> None:
        """If a feature contradicts its stored notation, assume the whole file's locale changed."""
        for column in columns:
            if column.type in AMBIGUITIES:
                field, choice = AMBIGUITIES[column.type].field, self.find_required_choice(column)
                if choice is not None and getattr(column.notation, field) not in (None, choice):
                    self._changed_notation[field] = choice

    def _require_same_locale(self, schema: Schema, columns: Iterable[Column]) -> None:
        """Reject ambiguous numbers if a changed delimiter suggests a changed decimal mark."""
        delimiter = self.frame.attrs.get("delimiter")
        if {delimiter, schema.delimiter} != {",", ";"} or "decimal" in self._changed_notation:
            return
        implied_decimal = "." if delimiter == "," else ","
        for column in columns:
            if column.type == "number" and column.notation.decimal not in (None, implied_decimal):
                texts = self.get_cells(column.name).texts[self.find_ambiguous_values(column)]
                if texts.str.contains(implied_decimal, regex=False).any():
                    raise self.build_ambiguity_error(column)
