"""File utilities: encoding detection, atomic writes, CSV output and number formatting."""

import csv
import io
import os
import re
import secrets
import sysconfig
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

Record = dict[str, Any]  # a row of any table
MISSING_CELL = "–"  # in human-readable tables
# Detection is limited to these: a table has too little text to distinguish all encodings.
ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
REPLACE_RETRY_DELAYS = (0.01, 0.03, 0.1, 0.3, 0.6)  # seconds


def detect_encoding(content: bytes) -> str | None:
    """Return the encoding of `content`, or None if it is not text in any of `ENCODINGS`."""
    from chardet import detect

    options: dict[str, Any] = {"include_encodings": ENCODINGS, "no_match_encoding": None}
    return detect(content, max_bytes=len(content) + 1, compat_names=False, **options)["encoding"]


def is_library_path(path: str | Path) -> bool:
    """Return whether `path` is in the standard library, or in the packages of any environment."""
    resolved = Path(path).resolve()
    is_installed = "site-packages" in resolved.parts or "dist-packages" in resolved.parts
    return is_installed or resolved.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` when the block succeeds.

    A killed process or a full disk therefore never leaves `path` partly written. An `OSError` about
    the temporary file is raised with the name of `path`.
    """
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with temporary_path.open("wb") as file:
            yield file
        _replace_file(temporary_path, path)
    except OSError as error:
        if error.errno is None or error.filename not in (None, os.fspath(temporary_path)):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        if temporary_path.exists():
            temporary_path.unlink()


def _replace_file(temporary_path: Path, path: Path) -> None:
    """Rename with retries, as Windows cannot replace a file that a virus scanner has open."""
    for seconds in REPLACE_RETRY_DELAYS:
        with suppress(PermissionError):
            temporary_path.replace(path)
            return
        time.sleep(seconds)
    try:
        temporary_path.replace(path)
    except PermissionError as error:
        message = f"{error.strerror}; close it in any program that has it open"
        raise PermissionError(error.errno, message) from error


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically."""
    with open_atomic(path) as file:
        file.write(content)


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    write_bytes(path, text.encode())


def to_csv(rows: Sequence[Record]) -> str:
    """Return `rows` as CSV, with the union of their keys as columns and with formulas escaped."""
    text = io.StringIO()
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, *(map(row.get, columns) for row in rows)]
    csv.writer(text).writerows(map(_escape_csv_formula, line) for line in lines)
    return text.getvalue()


def _escape_csv_formula(cell: Any) -> Any:
    """Quote text that a spreadsheet would evaluate, except class labels such as -1 or +."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula and not re.fullmatch(r"[-+](\d*\.?\d+)?", cell) else cell


def format_number(value: float) -> str:
    """Format a score or a prediction, in scientific notation if it is very small or large."""
    if value == 0 or 1e-3 <= abs(value) < 1e15:
        return f"{value:.{4 if abs(value) < 1e7 else 1}f}"
    return f"{value:.3e}"


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun, such as `1 run` or `1,200 runs`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
