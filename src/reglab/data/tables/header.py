"""Locating the rows of a table that are not data: titles, headers, units, totals and notes."""

import csv
import io
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from reglab.data.schema import Notation
from reglab.data.tables.cells import Cells, Mask, fold_text
from reglab.data.tables.file_options import FileOptions
from reglab.errors import Refusal

SAMPLE_ROWS = 50  # the dialect and the header are detected in this many leading rows
MAX_EXTRA_HEADER_ROWS = 3
TOTAL_PATTERN = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt):?( \(.*\))?")
NUMBER_PATTERN = re.compile(r"[-+]?[\d.,]*\d(e[-+]?\d+)?")

Row = Sequence[str]
type RawTable = tuple[pd.DataFrame, Row | None]  # the cells below the header, and the header


def count_matches(row: Row, expected: set[str]) -> int:
    """Count the `expected` (folded) column names that occur in `row`."""
    return len(expected.intersection(map(fold_text, row)))


def find_header(
    rows: Sequence[Row], expected: set[str], options: FileOptions
) -> tuple[int, Row | None]:
    """Return the index of the first data row, and the header row if there is one.

    Args:
        rows: The first `SAMPLE_ROWS` rows of the file.
        expected: Folded column names. The header is the row that contains the most of them.
        options: Its `has_header`, unless None, decides whether that row is a header.
    """
    import clevercsv

    widths = [sum(bool(cell.strip()) for cell in row) for row in rows]
    if not any(widths):
        raise Refusal("is empty")
    median_width = np.median([width for width in widths if width])
    wide_rows = [index for index, width in enumerate(widths) if 2 * width > median_width]
    first = max(range(len(rows)), key=lambda i: (count_matches(rows[i], expected), i in wide_rows))
    has_header = options.has_header
    if has_header is None:
        has_names = count_matches(rows[first], expected) > 0
        if not options.is_format_2:
            above = [i for i in wide_rows if i < first and widths[i] >= widths[first]]
            if has_names and _is_data_row(rows, first, expected, bool(above)):
                first, has_names = min(above, default=first), False
            has_names |= _has_consecutive_numbers(rows[first])
        sample = io.StringIO()
        csv.writer(sample).writerows(rows[index] for index in wide_rows if index >= first)
        has_header = has_names or clevercsv.Detector().has_header(sample.getvalue())
    return (first + 1, rows[first]) if has_header else (first, None)


def _has_consecutive_numbers(row: Row) -> bool:
    """Return whether `row` holds consecutive integers, such as years or pandas' column labels."""
    numbers = [int(cell) for cell in row if cell.strip().isdecimal()]
    return len(numbers) >= max(len(row) - 2, 4) and set(np.diff(numbers)) == {1}


def _is_data_row(rows: Sequence[Row], index: int, expected: set[str], has_row_above: bool) -> bool:
    """Return whether an `expected` name occurs in `rows[index]` as a value, such as a class."""
    keys = list(map(fold_text, rows[index]))
    later_rows = [list(map(fold_text, row)) for row in rows[index + 1 :]]
    is_repeated = any(
        key in expected and key == later_key
        for row in later_rows
        if row != keys
        for key, later_key in zip(keys, row, strict=False)
    )
    has_number = any(NUMBER_PATTERN.fullmatch(key) for key in keys)
    return is_repeated + has_number + has_row_above >= 2


def find_header_rows(cells: pd.DataFrame, header: Row) -> Mask:
    """Return a mask of the rows that repeat the header (concatenated files) or extend it (units).

    A leading row extends the header if its cells are atypical of their columns and none is
    typical. Only columns with a clear pattern count: mostly numbers, or mostly repeated values.
    """
    is_header = np.ones(len(cells), bool)
    for (_, column), name in zip(cells.items(), header, strict=True):
        texts = column[is_header].str.replace("\ufeff", "").str.strip()
        is_header[is_header] = texts == name.strip()

    sample = cells.iloc[: 4 * SAMPLE_ROWS, :SAMPLE_ROWS]
    max_word_count = MAX_EXTRA_HEADER_ROWS + is_header[: len(sample)].sum()
    is_typical, is_atypical, is_unit = np.zeros((3, *sample.shape), bool)
    for index, (_, values) in enumerate(sample.items()):
        column = Cells(values)
        numbers = np.fmax(*(column.parse_as("number", Notation(decimal=mark)) for mark in ".,"))
        is_number = ~np.isnan(numbers)
        is_word = column.has_value & ~is_number
        if column.counts[is_word].sum() <= max_word_count and column.get_fraction(is_number) > 0.5:
            fits_pattern = is_number
            is_unit[:, index] = column.to_rows(is_word)
        elif column.get_fraction(column.counts > 2) > 0.9:
            fits_pattern = column.counts > 1
        else:
            continue
        is_typical[:, index] = column.to_rows(fits_pattern & column.has_value)
        is_atypical[:, index] = column.to_rows(~fits_pattern & column.has_value)
    for row in range(min(MAX_EXTRA_HEADER_ROWS, len(cells) - 1)):
        filled_count = sum(bool(cell.strip()) for cell in sample.iloc[row])
        if all(cell.strip() in ("", "-") for cell in cells.iloc[row]):  # a units row with no units
            is_extra = filled_count > 2
        elif is_unit[row].any():
            is_extra = is_atypical[row].sum() >= min(2, filled_count)
        else:
            is_extra = is_atypical[row].sum() >= max(2, sample.shape[1] - 1)
        if not is_extra or is_typical[row].any():
            break
        is_header[row] = True
    return is_header


def count_footer_rows(cells: pd.DataFrame, is_filled: Mask) -> int:
    """Count the trailing rows that are a note or a total.

    Args:
        cells: The table, without empty rows.
        is_filled: Mask of its non-empty cells, of shape (rows, columns).
    """
    end = len(cells)
    while end > 1:
        keys = [fold_text(cell) for cell in cells.iloc[end - 1] if cell.strip()]
        is_note = len(keys) == 1 and is_filled[end - 1, 0] and is_filled[:end].sum() > 3 * end
        is_note = is_note and not re.fullmatch(r"[-\d.,]+", keys[0])
        column = is_filled[end - 1].argmax()
        above = Cells(cells.iloc[max(end - 1 - SAMPLE_ROWS, 0) : end - 1, column])
        is_total = end > 3 and TOTAL_PATTERN.fullmatch(keys[0]) and keys[0] not in above.keys
        if not (is_note or is_total):
            break
        end -= 1
    return len(cells) - end
