"""Reading a table's targets: selecting the labelled rows, and inferring the task and classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from reglab.data.schema import Column
from reglab.data.tables.cells import Floats, Mask, fold_text, is_symbol
from reglab.data.tables.inference import ColumnInference
from reglab.data.tables.messages import format_examples, format_names, format_type_option
from reglab.data.tables.notation import LOW_CARDINALITY
from reglab.data.tables.reader import TableReader
from reglab.data.task_inference import infer_task
from reglab.errors import Refusal
from reglab.files import format_count
from reglab.processes import join_command
from reglab.tasks import is_binary

MAX_CLASSES = 1000
# By column type, the missing-value tokens that are also plausible class names.
CLASS_TOKENS = {"category": ("na", "n/a"), "number": ("none", "unknown", "missing")}
MAX_UNLABELED_FRACTION = 0.05  # of the rows; a more frequent token may be a class

type Targets = tuple[list[Column], NDArray[Any], tuple[str, ...] | None]


def infer_targets(inference: ColumnInference, names: list[str], task: str, strict: bool) -> Targets:
    """Read the target columns, and remove the rows without a target from `inference.reader`.

    Args:
        inference: The inference for the training table.
        names: The target columns.
        task: The value of `data.task`.
        strict: Whether to reject ambiguous targets. False folds labels as version 0.2.0 did.

    Returns:
        The target columns, with their types and notations; `y`, as class indices of shape (rows,)
        or values of shape (rows, outputs); and the class names, which are the column names in a
        multi-label task and None in regression.
    """
    reader, columns = inference.reader, list(map(inference.infer_type, names))
    column, name = columns[0], names[0]
    if column.type == "date":
        raise Refusal(f"has dates in {name}: the target must be a number or a class")
    may_be_classes = len(names) == 1 and task in ("auto", "classification")
    has_few_values = reader.get_cells(name).distinct_count <= LOW_CARDINALITY
    unit = column.notation.unit
    if may_be_classes and has_few_values and unit and not is_symbol(unit):
        column = Column(name=name, type="category", evidence="few values, with a unit")
    is_continuous = column.type == "number" and not has_few_values and task != "classification"
    if may_be_classes and strict and not is_continuous:
        _validate_labels(inference, column)

    if not may_be_classes or column.type == "number":
        columns = [_to_numeric_column(inference, column) for column in columns]
        if strict:
            for column in columns:
                _validate_numeric_target(inference, column)
        y = read_numeric_targets(reader, columns)
        if len(names) > 1:
            is_multilabel = task != "regression" and is_binary(y)
            return columns, y, tuple(names) if is_multilabel else None
        if task == "auto":
            task = infer_task(y[:, 0] if (y % 1).any() else y[:, 0].astype(np.int64), False, True)
        if task != "classification":
            return columns, y, None
        column = columns[0]
    elif strict:
        column = inference.resolve_notation(column)
    else:
        column = column.model_copy(update={"type": "category"})

    cells = reader.get_cells(name)
    exact_labels = cells.list_categories(column) if column.notation.is_exact else []
    _keep_labeled_rows(reader, name, exact_labels)
    classes = reader.get_cells(name).list_categories(column)
    classes.sort(key=lambda label: (len(label) if label.isdigit() else 0, fold_text(label), label))
    _require_plausible_classes(reader, column, classes, task)
    y = reader.get_cells(name).read_codes(classes).astype(np.int64)
    if not reader.has_header and len(y) > 100 and (y == y[0]).sum() == 1:
        raise Refusal(
            f"has the class {classes[y[0]]!r} only in its first row, which is probably a header: "
            "set data.header=true"
        )
    return [column], y, tuple(classes)


def _to_numeric_column(inference: ColumnInference, column: Column) -> Column:
    name, cells = column.name, inference.reader.get_cells(column.name)
    if column.type not in ("number", "boolean"):  # `read_values` will report the invalid cells
        column = Column(name=name, type="number")
    if column.notation.has_bounds and name not in inference.overrides:
        raise Refusal(
            f"has bounds such as {cells.quote_values(cells.quantities.is_bound)} in the target "
            f"{name}: to use them as values, set {format_type_option(name, 'number')}"
        )
    return inference.resolve_notation(column)


def _validate_numeric_target(inference: ColumnInference, column: Column) -> None:
    """Reject a target if parsing would drop several rows, or merge labels such as 1.1 and 1.10."""
    name, cells = column.name, inference.reader.get_cells(column.name)
    if name in inference.overrides or cells.is_number or column.type != "number":
        return
    numbers = np.fmax(*inference.reader.parse_alternatives(column).values())
    is_unparsed = cells.has_value & np.isnan(numbers)
    if 2 < (count := cells.counts[is_unparsed].sum()) < cells.value_count:
        raise Refusal(
            f"has {cells.quote_values(is_unparsed)} in {count:,} rows of the target {name}. Write "
            f"them as numbers, or to exclude those rows, set {format_type_option(name, 'number')}"
        )
    is_merged = np.asarray(pd.Index(numbers).duplicated(keep=False)) & (numbers % 1 > 0)
    if cells.distinct_count <= LOW_CARDINALITY and len(set(cells.texts[is_merged])) > 1:
        options = format_type_option(name, "number", "category")
        raise Refusal(f"has {cells.quote_values(is_merged)} in the target {name}: set {options}")


def _validate_labels(inference: ColumnInference, column: Column) -> None:
    """Reject a frequent missing-value token, or spelling variants, that may be classes."""
    name, cells = column.name, inference.reader.get_cells(column.name)
    if name in inference.overrides or cells.is_number:
        return
    is_token = np.asarray(cells.texts.str.casefold().isin(CLASS_TOKENS.get(column.type, ())))
    if (count := cells.counts[is_token].sum()) > max(MAX_UNLABELED_FRACTION * len(cells.codes), 2):
        token, other_labels = cells.list_examples(is_token)[0], cells.quote_values(~is_token)
        raise Refusal(
            f"has {token!r} in {count:,} rows of the target {name}, besides {other_labels}. "
            f"If it is a class, set {format_type_option(name, 'category')}; "
            f"if those rows have no label, {join_command([f'data.missing=[{token}]'])}"
        )
    if column.type == "category" and (codes := inference.find_spelling_variants(name)[1]):
        raise Refusal(
            f"has {format_examples(codes[0][:3])} in the target {name}. If those are distinct "
            f"classes, set {format_type_option(name, 'category')}; if not, use one spelling"
        )


def _require_plausible_classes(
    reader: TableReader, column: Column, classes: Sequence[str], task: str
) -> None:
    name = column.name
    if len(classes) > min(MAX_CLASSES, max(len(reader.frame) // 2, 100)):
        raise Refusal(f"has {len(classes):,} different values in {name}: too many for classes")
    is_inferred = task == "auto" and column.type != "number" and not column.notation.is_exact
    numeric_count = sum(label[0].isdigit() for label in classes)
    if is_inferred and numeric_count > max(LOW_CARDINALITY, 0.9 * len(classes)):
        raise Refusal(
            f"has values such as {classes[0]!r} in {name}: write the quantities in one unit, or "
            "set data.task=classification"
        )


def read_labels(reader: TableReader, name: str, classes: Sequence[str]) -> NDArray[np.int64]:
    """Return indices in the training `classes`, after removing unlabelled rows from `reader`."""
    _keep_labeled_rows(reader, name, classes)
    cells = reader.get_cells(name)
    y = cells.read_codes(classes)
    if np.isnan(y).any():
        label = cells.texts[cells.codes[np.isnan(y).argmax()]]
        raise Refusal(f"has the class {label!r}, and training had only {format_names(classes)}")
    return y.astype(np.int64)


def read_numeric_targets(reader: TableReader, columns: Sequence[Column]) -> Floats:
    """Return targets of shape (rows, outputs), and remove rows that lack any from `reader`."""
    y = np.column_stack(list(map(reader.read_values, columns)))
    _keep_rows(reader, has_target := np.asarray(~np.isnan(y).any(1)))
    return np.asarray(y[has_target])


def _keep_labeled_rows(reader: TableReader, name: str, classes: Sequence[str]) -> None:
    """Remove unlabelled rows. A missing-value token is a label only if it is in `classes`."""
    cells = reader.get_cells(name)
    is_label = (np.array(cells.keys) != "") | cells.texts.isin(set(classes) - {""})
    _keep_rows(reader, cells.to_rows(is_label))
    if tokens := cells.list_examples(~is_label, 1):
        option = format_type_option(name, "category")
        reader.exclusions[-1] += f" (if {tokens[0]!r} is a class, set {option})"


def _keep_rows(reader: TableReader, has_target: Mask) -> None:
    if not has_target.any():
        raise Refusal("has no row with a target")
    if count := int(np.count_nonzero(~has_target)):
        reader.keep_rows(has_target)
        reader.exclusions.append(f"{format_count(count, 'row')} without a target")
