"""`data=table`: a data source from a file with one row per sample and a target column."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from reglab.data.schema import Notation, Schema
from reglab.data.source import Samples, Source
from reglab.data.tables.dependence import standardize_targets
from reglab.data.tables.file_options import FileOptions
from reglab.data.tables.files import read_table
from reglab.data.tables.format_2 import Format2Inference
from reglab.data.tables.holdout_columns import read_groups
from reglab.data.tables.inference import TYPE_OVERRIDES, ColumnInference
from reglab.data.tables.messages import format_names
from reglab.data.tables.reader import TableReader, find_column
from reglab.data.tables.schema_builder import SchemaBuilder
from reglab.data.tables.targets import infer_targets, read_labels, read_numeric_targets
from reglab.errors import Refusal, suggest_name

MIN_NUMERIC_NAME = 1000  # an integer target such as 2005 may be a column name, not an index
ColumnKey = str | int
ColumnKeys = ColumnKey | Sequence[ColumnKey] | None


def table(
    root: str | Path | None,
    target: ColumnKeys = None,
    drop: ColumnKeys = None,
    categorical: ColumnKeys = None,
    numeric: ColumnKeys = None,
    test: str | Path | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    day_first: bool | None = None,
    group: ColumnKey | None = "auto",
    time: ColumnKey | None = "auto",
    task: str = "auto",
    columns: Mapping[ColumnKey, str] | None = None,
    missing: ColumnKeys = None,
    last_year: int | None = None,
    sheet: ColumnKey | None = None,
    encoding: str | None = None,
    compatibility: str | None = None,
) -> Source:
    """Load a table, infer its schema, and return it as a data source.

    A column is given by its name or by its index, where -1 is the last.

    Args:
        root: Path of a delimited text, spreadsheet or Parquet file.
        target: The column to predict, or a list of columns.
        drop: Columns to exclude from the features.
        categorical: Columns that have the type `category`.
        numeric: Columns that have the type `number`.
        test: Path of a second file, which is the test set.
        header: Whether the file has a header row. None detects it.
        decimal: `point` or `comma`, for numbers such as `1,234` that the file leaves ambiguous.
        day_first: Whether the day is first, for dates such as `01/02/2024` that are ambiguous.
        group: A column whose values each stay within one split, such as a patient ID. `auto`
            detects one, and None or False disables grouping.
        time: A column whose latest values are held out. Takes `auto`, None and False like `group`.
        task: `classification`, `regression` or `multilabel`, or `auto` to infer it.
        columns: Types that override the inferred ones, by column: `number`, `duration`, `time`,
            `boolean`, `date`, `category`, `id`, `text` or `drop`.
        missing: Additional tokens that denote a missing value, such as `["ND", -999]`.
        last_year: The latest year that a two-digit year can denote. None infers it.
        sheet: The name of the sheet, in a workbook with several tables.
        encoding: The codec of a text file that is not UTF-8, UTF-16 or Windows-1252.
        compatibility: Set for runs stored by version 0.2.0, to apply that version's rules.

    Raises:
        Refusal: If the file cannot be parsed, or its values are ambiguous. The message names
            the option that resolves the ambiguity.
    """
    if root is None:
        raise Refusal("data=table needs data.root=FILE and data.target=COLUMN")
    notation = _validate_notation(decimal, day_first, last_year)
    options = FileOptions(header, sheet, encoding, is_format_2=bool(compatibility))
    group, time = (None if key is False else key for key in (group, time))

    with wrap_file_errors(root) as path:
        keys = to_list(target)
        expected = [str(key) for key in keys if isinstance(key, str) or key >= MIN_NUMERIC_NAME]
        frame = read_table(path, expected, options)
        names, reader = list(frame.columns), TableReader(frame, list(map(str, to_list(missing))))
        if not (targets := [find_column(key, names, "data.target") for key in keys]):
            raise Refusal(f"needs data.target=COLUMN, from {format_names(names, 60)}")
        overrides = collect_overrides(names, columns, numeric, categorical, drop)
        overrides = {k: v for k, v in overrides.items() if k not in targets or v != "drop"}
        inference_class = Format2Inference if compatibility else ColumnInference
        inference = inference_class(reader, overrides, notation)
        target_columns, y, classes = infer_targets(inference, targets, task, not compatibility)
        if task == "auto" and y.ndim > 1:
            task = "multilabel" if classes else "regression"
        builder = SchemaBuilder(inference, target_columns, standardize_targets(y))
        builder.assign_roles(group, time)
    test_reader = None
    if test is not None:
        with wrap_file_errors(test) as path:
            test_reader = open_table(builder.build_schema(encoding), path, is_labeled=True)
    with wrap_file_errors(root):
        if {group, time} <= {"auto", None}:
            builder.infer_roles(group is not None, time is not None, test_reader)
        schema = builder.build_schema(encoding)
        source = Source(
            Samples(reader.build_matrix(schema), y),
            classes=classes,
            task=task,
            schema=schema,
            row_numbers=reader.frame.index.to_numpy(),
            examples={name: reader.get_cells(name).list_examples() for name in names},
            split_reason=builder.split_reason,
            **builder.read_holdout_values(),
        )
    exclusions, notes = [*builder.describe_unused_columns(), *reader.exclusions], reader.notes
    if test is not None and test_reader:
        with wrap_file_errors(test):
            source = _add_test_set(source, schema, test_reader)
        exclusions += [f"in the test set, {message}" for message in test_reader.exclusions]
        notes += [f"in the test set, {message}" for message in test_reader.notes]
    return replace(source, left_out=tuple(exclusions), notes=tuple(notes))


def _validate_notation(decimal: Any, day_first: bool | None, last_year: Any) -> Notation:
    if decimal not in (None, "point", "comma"):
        raise Refusal(f"data.decimal={decimal}: must be point or comma")
    notation = Notation(decimal={"point": ".", "comma": ","}.get(decimal), day_first=day_first)
    if last_year is not None:
        if type(last_year) is not int or not 1800 <= last_year <= 2200:
            raise Refusal(f"data.last_year={last_year}: must be an integer from 1800 to 2200")
        notation.last_year = last_year
    return notation


def to_list(keys: Any) -> list[ColumnKey]:
    """Return an option that takes None, one value or several values as a list."""
    if keys is None:
        return []
    return list(keys) if isinstance(keys, list | tuple) else [keys]


def collect_overrides(
    names: list[str], columns: Any, numeric: ColumnKeys, categorical: ColumnKeys, drop: ColumnKeys
) -> dict[str, str]:
    """Merge the four type options into keys of `TYPE_OVERRIDES` by column name. Later ones win."""
    try:
        columns = dict(columns or {})
    except (TypeError, ValueError):
        example = "{age:number,zip:category}"
        raise Refusal(f"needs data.columns like {example}, not {columns}") from None
    overrides: dict[str, str] = {}
    for option, keys, column_type in (
        ("data.numeric", numeric, "number"),
        ("data.categorical", categorical, "category"),
        *(("data.columns", key, column_type) for key, column_type in columns.items()),
        ("data.drop", drop, "drop"),
    ):
        if column_type not in list(TYPE_OVERRIDES):  # a list, as the value may be unhashable
            hint = suggest_name(str(column_type), TYPE_OVERRIDES)
            raise Refusal(f"cannot have the type {column_type} for {keys} in data.columns: {hint}")
        overrides |= {find_column(key, names, option): column_type for key in to_list(keys)}
    return overrides


def _add_test_set(source: Source, schema: Schema, reader: TableReader) -> Source:
    test = read_samples(schema, reader, source.classes if source.train.y.ndim == 1 else None)
    group, groups = schema.find_role_column("group"), None
    if group and (reader.has_column(group) or not source.split_reason):
        find_column(group, list(reader.frame.columns), "data.group")
        groups = read_groups(reader, group, "test")
    row_numbers = reader.frame.index.to_numpy()
    return replace(source, test=test, test_groups=groups, test_row_numbers=row_numbers)


@contextmanager
def wrap_file_errors(file: str | Path) -> Iterator[Path]:
    """Yield the expanded path of `file`, and prefix it to the message of any `Refusal`."""
    path = Path(file).expanduser()
    try:
        yield path
    except Refusal as refusal:
        raise Refusal(f"{path} {refusal}") from None


def open_table(
    schema: Schema,
    table: Path | pd.DataFrame,
    is_labeled: bool,
    sheet: str | None = None,
    encoding: str | None = None,
) -> TableReader:
    """Return a reader for a new table that has the columns of the training table.

    Args:
        schema: The training table's schema. If it has no header, columns are matched by index.
        table: A file, or a DataFrame that has been through `normalize_frame`.
        is_labeled: Whether the header is expected to contain the targets.
        sheet: The name of a workbook's sheet.
        encoding: The codec of a text file.
    """
    names = [column.name for column in schema.columns]
    inputs = [name for name in names if name not in schema.targets]
    options = FileOptions(schema.has_header, sheet, encoding, schema.encoding, is_training=False)
    expected = names if is_labeled else inputs
    frame = read_table(table, expected, options) if isinstance(table, Path) else table
    if not schema.has_header:
        names_by_width = {len(inputs): inputs, len(names): names}
        if frame.shape[1] not in names_by_width:  # remove leading and trailing empty columns
            filled = np.flatnonzero((frame != "").any())
            frame = frame.iloc[:, filled.min(initial=frame.shape[1]) : filled.max(initial=0) + 1]
        if frame.shape[1] not in names_by_width:
            raise Refusal(
                f"has {frame.shape[1]} columns, but the training table had {len(names)} and no "
                "header: give the same columns, with or without the target"
            )
        frame = frame.set_axis(names_by_width[frame.shape[1]], axis=1)
    return TableReader(frame, schema.missing)


def read_samples(schema: Schema, reader: TableReader, classes: Sequence[str] | None) -> Samples:
    """Read the rows that have a target. If `classes` is given, `y` holds indices in it."""
    for name in schema.targets:
        find_column(name, list(reader.frame.columns), "the target")
    if classes:
        y: Any = read_labels(reader, schema.targets[0], classes)
    else:
        columns = {column.name: column for column in schema.columns}
        y = read_numeric_targets(reader, [columns[name] for name in schema.targets])
    return Samples(reader.build_matrix(schema), y)
