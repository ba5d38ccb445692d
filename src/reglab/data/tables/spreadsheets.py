"""Loading the cells of an Excel or OpenDocument workbook."""

from datetime import timedelta
from pathlib import Path

import pandas as pd

from reglab.data.tables.cells import fold_text
from reglab.data.tables.file_options import FileOptions
from reglab.data.tables.header import SAMPLE_ROWS, RawTable, count_matches, find_header
from reglab.data.tables.messages import format_names
from reglab.errors import Refusal
from reglab.processes import join_command


def read_spreadsheet(path: Path, expected: set[str], options: FileOptions) -> RawTable:
    """Load the sheet whose header has the most of the `expected` (folded) column names."""
    with pd.ExcelFile(path, engine="calamine") as workbook:
        sheets = _list_sheets(workbook, options)
        if len(sheets) > 1:
            samples = {name: _read_cells(workbook, name, options, SAMPLE_ROWS) for name in sheets}
            sheets = _select_sheets(samples, expected)
        if len(sheets) > 1 and options.is_training and not options.is_format_2:
            raise Refusal(
                f"has a table on each of the sheets {format_names(sheets)}: "
                f"choose one, as in {join_command([f'data.sheet={sheets[0]}'])}"
            )
        cells = _read_cells(workbook, sheets[0], options)
        sheet_count = len(workbook.book.sheets_metadata)
    start, header = find_header(cells[:SAMPLE_ROWS].to_numpy().tolist(), expected, options)
    cells = cells[start:].astype(str)
    if len(sheets) > 1:
        cells.attrs["exclusions"] = [f"the sheets after {sheets[0]!r}: {format_names(sheets[1:])}"]
    elif sheet_count > 1 and options.is_training:
        cells.attrs["notes"] = [f"the data is on the sheet {sheets[0]!r}"]
    return cells, header


def _list_sheets(workbook: pd.ExcelFile, options: FileOptions) -> list[str]:
    """Return the sheet that `options.sheet` names, or else all visible sheets."""
    from python_calamine import SheetVisibleEnum

    names: list[str] = workbook.sheet_names
    if options.sheet is None:
        metadata = workbook.book.sheets_metadata
        visible = {sheet.name for sheet in metadata if sheet.visible == SheetVisibleEnum.Visible}
        return [name for name in names if name in visible or options.is_format_2]
    for name in names:
        if fold_text(name) == fold_text(str(options.sheet)):
            return [name]
    raise Refusal(f"has no sheet {options.sheet!r}. Its sheets are {format_names(names, 60)}")


def _select_sheets(samples: dict[str, pd.DataFrame], expected: set[str]) -> list[str]:
    """Return the sheets that best match `expected`; if none does, those as wide as the first."""
    scores = {
        name: max((count_matches(row, expected) for row in sample.to_numpy()), default=-1)
        for name, sample in samples.items()
    }
    best_score = max(scores.values())
    widths = {name: samples[name].shape[1] for name in samples if scores[name] == best_score}
    first_width = next(iter(widths.values()))
    return [name for name, width in widths.items() if best_score != 0 or width == first_width]


def _read_cells(
    workbook: pd.ExcelFile, sheet: str, options: FileOptions, row_count: int | None = None
) -> pd.DataFrame:
    """Return a sheet's cells as strings. A vertically merged cell is repeated in each row."""
    cells = workbook.parse(sheet, header=None, dtype=object, na_filter=False, nrows=row_count)
    if not options.is_format_2:
        ranges = workbook.book.get_sheet_by_name(sheet, load_merged_cells=True).merged_cell_ranges
        for (top, left), (bottom, _) in ranges or ():
            if top < len(cells) and left < cells.shape[1]:
                cells.iloc[top : bottom + 1, left] = cells.iat[top, left]
    return cells.map(_format_cell, is_format_2=options.is_format_2)


def _format_cell(cell: object, is_format_2: bool) -> str:
    """Format a cell unambiguously: 1.234 becomes `1.2340`, which cannot be parsed as 1234."""
    if isinstance(cell, timedelta) and not is_format_2:
        minutes, seconds = divmod(cell.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:06.3f}"
    text = str(cell)
    return f"{text}0" if isinstance(cell, float) and text[-4:-3] == "." else text
