"""Format predictions and scores as tables. User-supplied names are escaped."""

import math
import re
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from rich.cells import cell_len

from reglab.files import MISSING_CELL, Record, format_number, to_csv
from reglab.inference.model import Prediction
from reglab.tasks import Task

if TYPE_CHECKING:
    from reglab.inference.scoring import Scores  # torchmetrics is slow to import

# Terminal control characters, and the surrogates that stand for non-UTF-8 bytes in file names.
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
MAX_CLASSES_SHOWN = 20  # in a confusion matrix; a larger one would wrap


def build_prediction_rows(
    id_columns: Mapping[str, Sequence[str]], prediction: Prediction, task: Task, brief: bool
) -> list[Record]:
    """Build one output row per sample.

    Args:
        id_columns: Leading columns that identify the samples, by column name.
        prediction: The model's predictions for those samples.
        task: The model's task, which determines the other columns.
        brief: Whether to omit the per-class probability columns.
    """
    mean, std = prediction
    columns: dict[str, Any] = dict(id_columns)
    classes = task.classes
    if classes and task.single_label:
        labels = mean.argmax(1)
        columns |= {"class": [classes[label] for label in labels], "probability": mean.max(1)}
        if std is not None:
            entropy = torch.special.entr(torch.from_numpy(mean)).sum(1).numpy()
            columns |= {"std": std[np.arange(len(std)), labels], "entropy": entropy}
    elif classes:
        columns["classes"] = ["; ".join(compress(classes, row > 0.5)) for row in mean]
    if classes and not brief:
        columns |= {f"p({name})": mean[:, index] for index, name in enumerate(classes)}
    if classes and not task.single_label and std is not None:
        columns |= {f"std({name})": std[:, index] for index, name in enumerate(classes)}
    if not classes:
        for index in range(mean.shape[1]):
            suffix = f"_{index}" if mean.shape[1] > 1 else ""
            columns[f"value{suffix}"] = mean[:, index]
            if std is not None:
                columns[f"std{suffix}"] = std[:, index]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def build_score_rows(scores: "Scores") -> list[Record]:
    """Return the per-class rows, with the confusion matrix as additional columns."""
    if not scores.confusion:
        return scores.rows
    headings = [f"as {row['class']}" for row in scores.rows]
    return [
        row | dict(zip(headings, counts, strict=True))
        for row, counts in zip(scores.rows, scores.confusion, strict=True)
    ]


def format_scores(scores: "Scores", summary_line: str) -> str:
    """Format the overall metrics, `summary_line`, the per-class rows and the confusion matrix."""
    overall = "  ".join(f"{name} {_format_cell(value)}" for name, value in scores.overall.items())
    parts = [f"{overall}\n{summary_line}", format_table(scores.rows)]
    if len(scores.confusion) > MAX_CLASSES_SHOWN:
        parts.append("The confusion matrix is too wide to show; --out FILE.csv writes it.\n")
    elif scores.confusion:  # columns are numbered, because class names would be too wide
        matrix = [
            {"true class, predicted as": f"#{index} {scores.rows[index]['class']}"}
            | {f"#{column}": count for column, count in enumerate(counts)}
            for index, counts in enumerate(scores.confusion)
        ]
        parts.append(format_table(matrix))
    return "\n".join(parts)


def format_csv(rows: Sequence[Record]) -> str:
    """Format rows as CSV, with control characters escaped."""
    escape = _escape_unprintable
    return to_csv([{escape(key): escape(cell) for key, cell in row.items()} for row in rows])


def format_table(rows: Sequence[Record]) -> str:
    """Format rows as aligned plain text.

    Rich is not used: it takes seconds for ten thousand rows, and it wraps long paths.
    """
    columns = []
    for key, first_cell in rows[0].items():
        cells = [_escape_unprintable(key), *(_format_cell(row[key]) for row in rows)]
        width = max(map(cell_len, cells))
        pad = str.ljust if isinstance(first_cell, str) else str.rjust
        columns.append([pad(cell, width + len(cell) - cell_len(cell)) for cell in cells])
    return "".join("  ".join(line).rstrip() + "\n" for line in zip(*columns, strict=True))


def _format_cell(cell: Any) -> str:
    if isinstance(cell, str | int):
        return str(_escape_unprintable(cell))
    return MISSING_CELL if math.isnan(cell) else format_number(cell)


def _escape_unprintable(cell: Any) -> Any:
    if isinstance(cell, str):
        return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], cell)
    return cell
