"""Loading a table's file, in any supported format, as a DataFrame of its data cells."""

import itertools
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd

from reglab.data.limits import require_memory
from reglab.data.tables.cells import fold_text
from reglab.data.tables.delimited import MEMORY_PER_BYTE, read_delimited
from reglab.data.tables.file_options import FileOptions
from reglab.data.tables.frames import PARQUET_SUFFIXES, normalize_frame, read_parquet
from reglab.data.tables.header import Row, count_footer_rows, find_header_rows
from reglab.data.tables.spreadsheets import read_spreadsheet
from reglab.errors import Refusal, format_error
from reglab.files import format_count

SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def read_table(path: Path, names: Collection[str], options: FileOptions) -> pd.DataFrame:
    """Load a table, choosing the format by the suffix of `path`.

    Args:
        path: A text file, a workbook, a Parquet file or a directory of Parquet files.
        names: Expected column names. The header is the row that contains the most of them.
            Without a header, columns are numbered.
        options: Overrides for what is otherwise detected.

    Returns:
        The data cells. The index counts the file's rows from the first one below the header.
        `attrs` may hold `has_header`, `delimiter`, and `exclusions` and `notes` for the user.
    """
    suffix = path.suffix.lower()
    try:
        require_memory(MEMORY_PER_BYTE * path.stat().st_size, "reading it")
        if suffix in PARQUET_SUFFIXES or path.is_dir():
            return read_parquet(path)
        read_cells = read_spreadsheet if suffix in SPREADSHEET_SUFFIXES else read_delimited
        cells, header = read_cells(path, set(map(fold_text, names)), options)
    except Refusal:
        raise
    except OSError as error:
        raise Refusal(f"cannot be read ({error.strerror or error})") from error
    except Exception as error:  # each parser library has its own exception types
        raise Refusal(f"cannot be parsed as a table ({format_error(error)})") from error
    return _extract_data(cells.reset_index(drop=True), header, options)


def _extract_data(cells: pd.DataFrame, header: Row | None, options: FileOptions) -> pd.DataFrame:
    """Remove empty rows, empty unnamed columns, extra header rows and the footer."""
    attrs = {"exclusions": [], "has_header": header is not None} | cells.attrs
    cells.attrs = {}
    if cells.empty:
        raise Refusal("has no rows of data")
    is_filled = np.column_stack([column.str.strip() != "" for _, column in cells.items()])
    is_used = np.logical_or(is_filled.any(0), [bool(name.strip()) for name in header or [""]])
    if not (header or options.is_training):  # `open_table` selects the columns, by the schema
        is_used[:] = True
    elif not header:  # columns are identified by index, so remove only leading and trailing ones
        is_used = np.maximum.accumulate(is_used) & np.maximum.accumulate(is_used[::-1])[::-1]
    cells, is_filled = cells[is_filled.any(1)], is_filled[is_filled.any(1)]

    def quote_first_cell(index: int) -> str:
        return repr(next(cell.strip() for cell in cells.iloc[index] if cell.strip())[:40])

    end = len(cells) - count_footer_rows(cells, is_filled)
    for index in range(end, len(cells)):
        attrs["exclusions"].append(f"the row {quote_first_cell(index)} below the data")
    cells = cells[:end]
    if header and end and not options.is_format_2:
        is_header = find_header_rows(cells, header)
        if count := int(is_header.sum()):
            example = quote_first_cell(int(is_header.argmax()))
            attrs["exclusions"].append(f"{format_count(count, 'extra header row')} ({example})")
            cells = cells[~is_header]
    names = list(itertools.compress(header or [""] * len(is_used), is_used))
    frame = cells.iloc[:, is_used].set_axis(names, axis=1)
    frame = normalize_frame(frame, fold_text if options.is_format_2 else str).set_axis(cells.index)
    frame.attrs = attrs
    return frame
