"""Read new tables for a tabular model. Imported lazily: no other input type needs pandas."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from reglab.data.schema import Schema
from reglab.data.source import GroupedSamples
from reglab.data.tables.frames import include_index
from reglab.data.tables.holdout_columns import read_groups
from reglab.data.tables.messages import format_names
from reglab.data.tables.reader import TableReader
from reglab.data.tables.source import open_table, read_samples, wrap_file_errors
from reglab.tasks import Task

type Table = str | Path | pd.DataFrame


class TableInputs(NamedTuple):
    """The rows of a table, as model inputs.

    Attributes:
        x: Feature matrix of shape (n, features).
        ids: The unparsed cells of each ID column, by column name.
        row_numbers: The zero-based index of each row in the file.
    """

    x: NDArray[Any]
    ids: dict[str, list[str]]
    row_numbers: list[int]


def read_table_inputs(schema: Schema, table: Table, **file_options: str | None) -> TableInputs:
    """Read a table's features and ID columns. The target column may be absent.

    Args:
        schema: The schema of the training table.
        table: A path or a DataFrame.
        **file_options: `sheet` and `encoding`.
    """
    is_frame = isinstance(table, pd.DataFrame)
    name = "the DataFrame" if is_frame else str(table)
    with wrap_file_errors(name) as path:
        source = include_index(table) if is_frame else path
        reader = open_table(schema, source, False, **file_options)
        x = reader.build_matrix(schema)
    _warn_about_inputs(schema, reader, x, name)
    id_columns = [reader.get_cells(column) for column in schema.ids if reader.has_column(column)]
    ids = {cells.name: cells.to_rows(cells.texts).tolist() for cells in id_columns}
    return TableInputs(x, ids, reader.frame.index.tolist())


def read_table_samples(
    schema: Schema, task: Task, file: Path, **file_options: str | None
) -> GroupedSamples:
    """Read a table's features, targets and groups. `file_options` are `sheet` and `encoding`."""
    with wrap_file_errors(file) as path:
        reader = open_table(schema, path, True, **file_options)
        x, y = read_samples(schema, reader, task.classes if task.single_label else None)
        if not task.single_label:
            y = task.encode(y, "the target")
    _warn_about_inputs(schema, reader, x, str(file))
    group = schema.find_role_column("group")
    groups = read_groups(reader, group, "new") if group and reader.has_column(group) else None
    return GroupedSamples(x, y, groups)


def _warn_about_inputs(schema: Schema, reader: TableReader, x: NDArray[Any], name: str) -> None:
    """Warn about ignored parts of the file, empty columns and mostly unknown categories."""
    if reader.exclusions:
        warnings.warn(f"ignored in {name}: {'; '.join(reader.exclusions)}", stacklevel=5)
    columns = dict.fromkeys(feature.column for feature in schema.features)
    if empty := [column for column in columns if reader.get_cells(column).is_empty]:
        warnings.warn(f"{name} has no value in the column {format_names(empty)}", stacklevel=5)
    for feature, codes in zip(schema.features, x.T, strict=True):
        unknown_count = np.count_nonzero(np.isnan(codes))
        is_category = feature.categories and not feature.part
        if is_category and 2 * unknown_count > len(x) and feature.column not in empty:
            warnings.warn(
                f"{name} has {unknown_count:,} of {len(x):,} rows whose {feature.column} was "
                f"rare or unseen in training; expected e.g. {feature.categories[0] or 'missing'!r}",
                stacklevel=5,
            )
