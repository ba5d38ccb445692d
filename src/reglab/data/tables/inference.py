"""Inferring each column's type from its values.

If the values allow two types that would give different models, the table is rejected with a
message that names the option to set. A column's name is at most supporting evidence.
"""

import re
from typing import Any

import numpy as np

from reglab.data.schema import Column, ColumnType, Notation
from reglab.data.tables import dependence
from reglab.data.tables.cells import BOOLEANS, Cells, Floats
from reglab.data.tables.messages import format_examples, format_type_option
from reglab.data.tables.notation import LOW_CARDINALITY, NotationInference
from reglab.data.tables.reader import MIN_PARSED_FRACTION
from reglab.errors import Refusal

ID_NAME = re.compile(
    r"(^|[\W_])(id|uuid|key|zip|no|nr|number)$|code$|#$|^(unnamed|index$|idx$)|(?-i:[a-z]I[dD]$)",
    re.IGNORECASE,
)
ROW_NAMES_HEADER = re.compile(r"column 0|unnamed: \d+|row\.?names|\.\.\.1", re.IGNORECASE)
# The values of `data.columns`, with the column type and the notation fields that each sets.
TYPE_OVERRIDES: dict[str, tuple[ColumnType, dict[str, Any]]] = {
    "number": ("number", {}),
    "duration": ("number", {"clock": "m:ss"}),
    "time": ("number", {"clock": "h:mm"}),
    "boolean": ("boolean", {}),
    "date": ("date", {}),
    "category": ("category", {"is_exact": True}),
    "id": ("id", {}),
    "text": ("text", {}),
    "drop": ("drop", {}),
}
ROW_COUNTER = "a row counter"


class ColumnInference(NotationInference):
    """Infers the type of a table's columns, and whether each is usable as a feature."""

    def infer_type(self, name: str) -> Column:
        """Return the column as a number, boolean, date or category, unless its type is overridden.

        Its notation is complete only after `resolve_notation`.
        """
        cells = self.reader.get_cells(name)
        if name not in self.overrides:
            return self._detect_type(cells)
        column_type, fields = TYPE_OVERRIDES[self.overrides[name]]
        notation = Notation()
        if column_type == "number":
            notation = self._infer_number_notation(cells)
        elif column_type == "date":
            notation = self._infer_date_notation(cells)
        notation = notation.model_copy(update=fields)
        return Column(name=name, type=column_type, notation=notation, evidence="set by an option")

    def _detect_type(self, cells: Cells) -> Column:
        name = cells.name
        if cells.is_date or cells.is_category:
            column_type: ColumnType = "date" if cells.is_date else "category"
            return Column(name=name, type=column_type, evidence="the file's own type")
        number = Column(name=name, type="number", notation=self._infer_number_notation(cells))
        fraction = self._get_parsed_fraction(number)
        if self._is_numeric(cells, number, fraction) and not self._has_compact_dates(cells):
            return number.model_copy(update={"evidence": f"{fraction:.0%} are numbers"})
        if (
            cells.distinct_count <= 2 * len(BOOLEANS)
            and cells.is_parsable_as("boolean")
            and not any(letters <= set(cells.keys) for letters in ({"n", "f"}, {"y", "t"}))
        ):
            return Column(name=name, type="boolean", evidence="words for true and false")
        date = Column(name=name, type="date", notation=self._infer_date_notation(cells))
        if (fraction := self._get_parsed_fraction(date)) >= MIN_PARSED_FRACTION:
            return date.model_copy(update={"evidence": f"{fraction:.0%} are dates"})
        evidence = f"{cells.distinct_count:,} distinct values"
        return Column(name=name, type="category", evidence=evidence)

    def _is_numeric(self, cells: Cells, column: Column, parsed_fraction: float) -> bool:
        if cells.is_number or not parsed_fraction:
            return bool(parsed_fraction)
        if self._has_codes(cells):
            return False
        if word := column.notation.missing_word:
            parsed_fraction += cells.get_fraction(cells.texts.str.casefold() == word.casefold())
        if parsed_fraction == 1:
            return True
        numbers = np.fmax(*self.reader.parse_alternatives(column).values())
        is_label = cells.has_value & np.isnan(numbers) & (cells.counts > 2)
        has_labels = len(cells.values) <= LOW_CARDINALITY and is_label.any()  # 0, 1, 2 and "3+"
        return parsed_fraction >= MIN_PARSED_FRACTION and not has_labels

    def _has_codes(self, cells: Cells) -> bool:
        """Detect codes that parse as numbers: zero-padded ones (02134), or grades (2- and 2)."""
        pattern = r"0\d+|\d-" if cells.distinct_count <= LOW_CARDINALITY else r"0\d+"
        return cells.get_fraction(cells.texts.str.fullmatch(pattern)) > 0.01

    def _has_compact_dates(self, cells: Cells) -> bool:
        """Detect dates that parse as numbers, such as 20140502."""
        numbers = cells.quantities.magnitudes["."][cells.has_value]
        return bool(numbers.min() > 19e6 and numbers.max() < 21e6) and cells.is_parsable_as("date")

    def infer_feature(self, name: str, targets: Floats) -> Column:
        """Like `infer_type`, but also detect empty and constant columns, IDs, text and codes.

        Args:
            name: The column's name.
            targets: The result of `dependence.standardize_targets`.
        """
        column, cells = self.infer_type(name), self.reader.get_cells(name)
        if name in self.overrides:
            return column
        if cells.is_empty:
            return Column(name=name, type="empty", evidence="no value")
        if self._is_constant(cells):
            return Column(name=name, type="constant", evidence="one value")
        if column.type == "number":
            return self._reinterpret_integers(column, cells, targets) or column
        if column.type != "category":
            return column
        self._require_no_quantity(cells, targets)
        return detect_text_id(cells) or column

    def _is_constant(self, cells: Cells) -> bool:
        if len(cells.values) > LOW_CARDINALITY or self.find_spelling_variants(cells.name)[1]:
            return False
        return len(set(cells.keys)) == 1

    def _reinterpret_integers(self, column: Column, cells: Cells, targets: Floats) -> Column | None:
        """Return an integer column as an ID or a category, or None if it is a quantity."""
        numbers = cells.parse_as("number", Notation())
        if (numbers[cells.has_value] % 1 != 0).any():
            return None
        if id_column := self._detect_numeric_id(cells, targets):
            return id_column
        if not ID_NAME.search(column.name) or cells.distinct_count <= 2:
            return None
        rows = cells.to_rows(cells.has_value)
        codes = np.unique(cells.to_rows(numbers)[rows], return_inverse=True)[1]
        explained = dependence.compute_explained_variance(codes, targets[rows])
        covariance = dependence.compute_neighbor_covariance(codes, targets[rows])
        if covariance >= explained / 2 or not explained:
            return None
        evidence = "named like a code, and consecutive values have unrelated targets"
        return detect_text_id(cells) or Column(name=column.name, type="category", evidence=evidence)

    def _detect_numeric_id(self, cells: Cells, targets: Floats) -> Column | None:
        """Return the column as an ID if its integers repeat far less than measurements would.

        Raises:
            Refusal: If there is only one sign of an ID, and the integers predict the target.
        """
        name, parsed = cells.name, cells.parse_as("number", Notation())
        numbers = parsed[cells.has_value]
        if len(numbers) < LOW_CARDINALITY:
            return None
        if self.reader.has_header and ROW_NAMES_HEADER.fullmatch(name) and (numbers >= 0).all():
            return Column(name=name, type="id", evidence="integers under an empty header")
        repeat_count = cells.value_count - len(numbers)
        if repeat_count > 0.2 * len(numbers) or is_year_range(numbers):
            return None
        # The expected number of repeats among measurements with the same spacing.
        expected_repeats = (0.5 / np.diff(np.sort(numbers)).clip(min=1)).sum()
        is_dense = expected_repeats > 7 + 4 * repeat_count
        has_id_name = bool(ID_NAME.search(name)) and repeat_count < 0.1 * len(numbers)
        if not (is_dense or has_id_name):
            return None
        minimum, maximum = numbers.min(), numbers.max()
        is_offset = 5 < minimum < 1000  # typical of a grid of ages or doses
        is_counter = is_dense and not is_offset and abs(np.sign(np.diff(numbers)).mean()) > 0.9
        has_fixed_width = minimum >= 10_000 and len(f"{minimum:.0f}") == len(f"{maximum:.0f}")
        sign_count = sum(map(bool, (is_dense, has_id_name, is_counter, has_fixed_width)))
        if sign_count == 1 and dependence.is_predictive(cells.to_rows(parsed), targets):
            raise Refusal(
                f"has {cells.quote_values()} in the column {name}: integers that are unique, like "
                f"an ID, but predict the target. Set {format_type_option(name, 'id', 'number')}"
            )
        evidence = ROW_COUNTER if is_counter else "integers that do not repeat"
        return Column(name=name, type="id", evidence=evidence)

    def _require_no_quantity(self, cells: Cells, targets: Floats) -> None:
        """Reject text whose leading number predicts the target, such as `5 ft 11 in`."""
        if cells.distinct_count <= max(LOW_CARDINALITY, cells.value_count / 10):
            return
        if cells.get_fraction(cells.texts.str.fullmatch(r"\d{5,}")) == 1:  # zero-padded codes
            return
        pattern = r"^[<>≤≥=~≈$€£ ]*(-?\d+(?:\.\d+)?).{0,20}$"
        has_number = np.asarray(cells.texts.str.match(pattern))
        if has_number[cells.has_value].mean() < MIN_PARSED_FRACTION:
            return
        prefixes = cells.texts.where(has_number, "nan").str.replace(pattern, r"\1", regex=True)
        if dependence.is_predictive(cells.to_rows(prefixes.astype(float)), targets):
            is_parsed = ~np.isnan(cells.parse_as("number", Notation()))
            is_unparsed = cells.has_value & ~is_parsed
            examples = cells.list_examples(is_parsed, 1) + cells.list_examples(is_unparsed)
            raise Refusal(
                f"has {format_examples(examples)} in the column {cells.name}, which predicts the "
                "target but is not numeric with a single unit. Convert it to one unit, and list "
                "any tokens for a missing value in data.missing; or set "
                f"{format_type_option(cells.name, 'number')}, or the type category or drop"
            )


def detect_text_id(cells: Cells) -> Column | None:
    """Return the column as an ID or as free text if its values are too varied to learn from."""
    distinct, total = cells.distinct_count, cells.value_count
    word_count = np.average(cells.texts.str.count(" ")[cells.has_value] + 1) if distinct else 0
    is_unique = distinct > max(0.4 * total, LOW_CARDINALITY) or distinct == len(cells.codes)
    if not (is_unique or (word_count >= 5 and distinct > max(0.1 * total, 5))):
        return None
    evidence = f"{distinct:,} distinct values in {total:,} cells"
    return Column(name=cells.name, type="text" if word_count >= 4 else "id", evidence=evidence)


def is_year_range(numbers: Floats) -> bool:
    """Return whether all of `numbers` are plausible calendar years."""
    return bool(numbers.min() >= 1600 and numbers.max() <= 2100)
