"""Tables whose columns are already typed: DataFrames given in Python, and Parquet files."""

import itertools
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path

import pandas as pd

from reglab.data.limits import MAX_COLUMNS, MAX_ROWS, require_memory
from reglab.errors import Refusal
from reglab.files import write_bytes

PARQUET_SUFFIXES = (".parquet", ".pq")


def require_size(row_count: int = 0, column_count: int = 0) -> None:
    """Raise `Refusal` if a table exceeds `MAX_ROWS` or `MAX_COLUMNS`."""
    for count, limit, noun in (row_count, MAX_ROWS, "rows"), (column_count, MAX_COLUMNS, "columns"):
        if count > limit:
            raise Refusal(f"has {count:,} {noun}, and the limit is {limit:,}: remove some {noun}")


def normalize_frame(frame: pd.DataFrame, fold: Callable[[str], str] = str) -> pd.DataFrame:
    """Return `frame` with unique string column names and dense, NumPy-backed columns.

    Two names collide if `fold` maps them to the same string. The later one becomes `name (2)`.
    """
    require_size(*frame.shape)
    if frame.empty:
        raise Refusal("has no rows of data")
    names: dict[str, str] = {}
    for index, label in enumerate(frame.columns):
        stem = " ".join(str(label).split()) or f"column {index}"
        candidates = itertools.chain([stem], (f"{stem} ({n})" for n in itertools.count(2)))
        name = next(name for name in candidates if fold(name) not in names)
        names[fold(name)] = name
    frame = frame.set_axis(list(names.values()), axis=1).reset_index(drop=True)
    for name, dtype in frame.dtypes.items():
        if isinstance(dtype, pd.SparseDtype):
            frame[name] = frame[name].sparse.to_dense()
        elif isinstance(dtype, pd.ArrowDtype):
            frame[name] = frame[name].array.__arrow_array__().to_pandas()
        if frame[name].dtype == object:
            frame[name] = frame[name].map(_decode_bytes).infer_objects()
    return frame


def _decode_bytes(cell: object) -> object:
    return cell.decode(errors="backslashreplace") if isinstance(cell, bytes) else cell


def include_index(frame: pd.DataFrame) -> pd.DataFrame:
    """Convert the named levels of the index to columns, then apply `normalize_frame`."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return normalize_frame(frame.reset_index(levels) if levels else frame)


def store_frame(frame: pd.DataFrame, directory: Path) -> Path:
    """Write `frame` to a Parquet file in `directory`, named by its hash, and return the path."""
    frame = include_index(frame)
    for name, dtype in frame.dtypes.items():
        if pd.api.types.is_object_dtype(dtype):  # Parquet requires a single type per column
            frame[name] = frame[name].astype("string")
        elif isinstance(dtype, pd.CategoricalDtype):  # Parquet preserves only string categories
            frame[name] = frame[name].astype("string").astype("category")
    content = frame.to_parquet()
    path = directory / f"table-{sha256(content).hexdigest()[:10]}.parquet"
    write_bytes(path, content)
    return path


def read_parquet(path: Path) -> pd.DataFrame:
    """Load a Parquet file, or a directory of them, after checking its size from the metadata."""
    from pyarrow.dataset import dataset

    if path.is_dir() and not any(p.suffix in PARQUET_SUFFIXES for p in (path, *path.rglob("*"))):
        raise Refusal("is a directory with no Parquet file: give the path of the table's file")
    parts = dataset(path, partitioning="hive")
    row_count, column_count = parts.count_rows(), len(parts.schema)
    require_size(row_count, column_count)
    require_memory(32 * row_count * column_count, "reading it")
    return include_index(pd.read_parquet(path))
