"""Loading the cells of a delimited text file (CSV, TSV, ARFF): its encoding and its dialect."""

import csv
import io
import re
from pathlib import Path
from typing import Any

import pandas as pd
from pandas.io.common import get_handle

from reglab.data.limits import require_memory
from reglab.data.tables.cells import fold_text
from reglab.data.tables.file_options import FileOptions
from reglab.data.tables.frames import require_size
from reglab.data.tables.header import SAMPLE_ROWS, RawTable, Row, find_header
from reglab.errors import Refusal
from reglab.files import detect_encoding
from reglab.machine import get_available_memory

MEMORY_PER_BYTE = 12  # peak bytes of memory per byte of the file, while it is loaded
NON_WESTERN_BYTES = re.compile(  # valid in Windows-1252, but implausible in Western text
    rb"[\xc2\xc3\xc5][\x80-\xbf]|\xe2\x80"  # a UTF-8 sequence
    rb"|[\x80-\xff]{4}"
    rb"|(?<![A-Za-z\x80-\xff])[\xb0-\xff][\xa1-\xff]+(?![A-Za-z\x80-\xff])"  # a word without ASCII
)


def read_delimited(path: Path, expected: set[str], options: FileOptions) -> RawTable:
    """Load a text file whose header has the `expected` (folded) column names, if it has one."""
    text, notes = _decode_file(path, options)
    text = re.sub("\r\n?", "\n", text.replace("\0", ""))
    header, text = _split_arff(text) if ".arff" in path.name.lower() else (None, text)
    lines = text.split("\n", SAMPLE_ROWS)[:SAMPLE_ROWS]
    dialect = _detect_dialect(lines, expected, is_arff=bool(header))
    first_rows = list(csv.reader(lines, **dialect))
    start, header = (0, header) if header else find_header(first_rows, expected, options)
    rows = [row for row in first_rows[start:-1] if row]
    has_row_names = len({row[0] for row in rows}) == len(rows) > 0
    if header and has_row_names and all(len(r) == len(header) + 1 and r[-1].strip() for r in rows):
        header = ["", *header]  # R writes no header cell above its row names

    width, delimiter = len(header or first_rows[start]), dialect["delimiter"]
    require_size(column_count=width)
    cells = pd.read_csv(
        io.BytesIO(text.encode()),
        names=range(width + 1),  # many programs end each row with a delimiter
        skiprows=start,
        dtype=str,
        na_filter=False,
        skip_blank_lines=False,
        **dialect,
    )
    is_too_long = (cells.pop(width).str.strip() != "").to_numpy()
    if is_too_long.any() or not isinstance(cells.index, pd.RangeIndex):
        raise Refusal(
            f"has more than {width} cells in row {start + is_too_long.argmax() + 1}: "
            f"quote any value that contains {delimiter!r}"
        )
    if text.count("\n") > start + len(cells) and not options.is_format_2:
        _require_closed_quotes(cells, delimiter)
    cells.attrs = {"delimiter": delimiter, "notes": notes}
    return cells, header


def _decode_file(path: Path, options: FileOptions) -> tuple[str, list[str]]:
    """Return the decompressed, decoded text, and a note for the user if the codec is a guess."""
    with get_handle(path, "rb", compression="infer", is_text=False) as handles:
        content: bytes = handles.handle.read(get_available_memory() // MEMORY_PER_BYTE + 1)
    require_memory(MEMORY_PER_BYTE * len(content), "reading it")
    require_size(row_count=content.count(b"\n") - SAMPLE_ROWS)
    option = "data.encoding" if options.is_training else "--encoding, or in training data.encoding,"
    remedy = f"save it as CSV UTF-8, or set {option} to its encoding, such as gbk or cp1251"
    encoding, notes = options.encoding or detect_encoding(content), []
    if encoding in ("cp1252", None) and not options.encoding:
        if options.training_encoding:
            encoding = options.training_encoding
        elif encoding and NON_WESTERN_BYTES.search(content) and not options.is_format_2:
            encoding = "utf-8"  # fails below, with the line of the first invalid byte
        elif options.is_training:
            notes = ["the text is decoded as Windows-1252 (see data.encoding)"]
    if encoding is None:
        raise Refusal(f"is not text in UTF-8, UTF-16 or Windows-1252: {remedy}")
    try:
        return content.decode(encoding).lstrip("\ufeff"), notes
    except LookupError:
        raise Refusal(f"cannot be decoded with the unknown encoding {encoding}: {remedy}") from None
    except UnicodeDecodeError as error:
        line_number = content.count(b"\n", 0, error.start) + 1
        raise Refusal(f"is not valid {encoding} in line {line_number:,}: {remedy}") from None


def _detect_dialect(lines: list[str], expected: set[str], is_arff: bool) -> dict[str, Any]:
    """Return the dialect arguments of `csv.reader` and `pd.read_csv`.

    Detection is slow on wide lines, so it uses only their first characters. A file with a single
    column has no delimiter, and is given the tab.
    """
    import clevercsv

    sample = "\n".join(line[:2000] for line in lines)
    detected = clevercsv.Detector().detect(sample, delimiters=list(",;\t| "))
    dialect: dict[str, Any] = {
        "delimiter": (detected and detected.delimiter) or "\t",
        "quotechar": "'" if detected and detected.quotechar == "'" else '"',
        "escapechar": "\\" if detected and detected.escapechar == "\\" else None,
        "skipinitialspace": True,
    }
    if is_arff:
        dialect |= {"delimiter": ",", "quotechar": '"' if '"' in sample else "'"}
    elif fold_text(lines[0].strip('"')) in expected:
        dialect["delimiter"] = "\t"
    return dialect


def _require_closed_quotes(cells: pd.DataFrame, delimiter: str) -> None:
    """Reject a multi-line cell whose lines are complete rows, as it began at a stray quote."""
    for _, column in cells.items():
        for cell in column[column.str.contains("\n", regex=False)]:
            counts = [line.count(delimiter) for line in cell.split("\n")]
            if {counts[0] + counts[-1], *counts[1:-1]} == {cells.shape[1] - 1} != {0}:
                raise Refusal(
                    f"has an unclosed quote before {cell[:40]!r}, which would merge "
                    f'{len(counts)} rows: remove it, or quote the cell and escape it as ""'
                )


def _split_arff(text: str) -> tuple[Row, str]:
    """Return the attribute names of a Weka ARFF file, and its data section, which is CSV."""
    parts = re.split(r"(?im)^\s*@data\s*$", re.sub(r"(?m)^%.*\n", "", text), maxsplit=1)
    if len(parts) < 2 or parts[1].lstrip().startswith("{"):
        raise Refusal("is not dense ARFF: it needs a line @data, and all the values in each row")
    names = re.findall(r"""(?im)^\s*@attribute\s+('[^']*'|"[^"]*"|[^\s{]+)""", parts[0])
    return [name.strip("'\"") for name in names], parts[1].lstrip()
