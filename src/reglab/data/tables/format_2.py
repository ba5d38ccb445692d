"""The column inference of version 0.2.0, which its stored runs need to reproduce their splits."""

from typing import Any

from reglab.data.schema import Column, Notation
from reglab.data.tables.cells import Cells, Floats
from reglab.data.tables.inference import ID_NAME, ROW_COUNTER, ColumnInference, detect_text_id
from reglab.data.tables.notation import LOW_CARDINALITY

UNPARSED_DATE_PATTERN = r"\d\d?[-/.]\w+[-/.]\d\d \d+:.*|\d{4}-.* [AP]M"  # text in 0.2.0


class Format2Inference(ColumnInference):
    """Replaces each rule that has changed since 0.2.0. Stored runs depend on exactly these."""

    def _infer_number_notation(self, cells: Cells) -> Notation:
        clock = r"\d{1,3}:\d\d(:\d\d)?"
        has_clock = not cells.is_number and cells.texts.str.fullmatch(clock).mean() > 0.5
        return Notation(clock="h:mm" if has_clock else None)

    def _infer_date_notation(self, cells: Cells) -> Notation:
        return Notation()

    def _has_codes(self, cells: Cells) -> bool:
        return False

    def _choose_from_file(self, column: Column, field: str) -> Any:
        return self._file_notation.get(field)

    def find_spelling_variants(self, name: str) -> tuple[list[list[str]], list[list[str]]]:
        """Return no variants, because 0.2.0 always merged spellings with the same key."""
        return [], []

    def _detect_type(self, cells: Cells) -> Column:
        column = super()._detect_type(cells)
        if column.type != "date" or cells.is_date:
            return column
        is_unparsed = cells.texts.str.fullmatch(UNPARSED_DATE_PATTERN) | cells.needs_date_rewrite
        return Column(name=cells.name, type="category") if is_unparsed.any() else column

    def _has_compact_dates(self, cells: Cells) -> bool:
        return False

    def _is_constant(self, cells: Cells) -> bool:
        return len(cells.values) == 1

    def _require_no_quantity(self, cells: Cells, targets: Floats) -> None:
        pass

    def _reinterpret_integers(self, column: Column, cells: Cells, targets: Floats) -> Column | None:
        numbers, row_count = cells.parse_as("number", column.notation), len(cells.codes)
        if (numbers[cells.has_value] % 1 != 0).any():
            return None
        is_distinct = cells.distinct_count == row_count >= LOW_CARDINALITY
        if is_distinct and numbers.min() >= 0 and numbers.max() < 1.1 * row_count:
            return Column(name=column.name, type="id", evidence=ROW_COUNTER)
        if ID_NAME.search(column.name) and cells.distinct_count > 2:
            return detect_text_id(cells) or Column(name=column.name, type="category")
        return None
