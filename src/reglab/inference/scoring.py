"""Score a model on labelled samples: overall, as in training, and per class or output."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchmetrics import MeanAbsoluteError, MeanSquaredError, functional

from reglab import metrics
from reglab.data.lazy import LazyArray
from reglab.data.source import Samples
from reglab.data.streaming import count_workers, iterate_chunks
from reglab.files import Record
from reglab.inference.model import Model, require_finite
from reglab.inference.run_lookup import FinishedRun
from reglab.inference.trust import authorize_component
from reglab.machine import count_cores
from reglab.training import components


@dataclass(frozen=True)
class Scores:
    """The result of `score_samples`.

    Attributes:
        overall: Metrics over all samples, named as in `result.json`.
        rows: One row of metrics per class, or per output in regression.
        confusion: Counts indexed by [true class][predicted class]. Empty unless single-label.
    """

    overall: dict[str, float]
    rows: list[Record]
    confusion: list[list[int]]


@torch.no_grad()
def score_samples(run: FinishedRun, model: Model, samples: Samples) -> Scores:
    """Score `model` with the loss and metrics that `run` was configured with."""
    config, task = model.config, model.task
    if config.loss.target:
        authorize_component(run, "loss", config.loss)
    for component in config.metrics.values():
        authorize_component(run, "metrics", component)
    criterion = components.build_criterion(config, task, model.class_weights)
    if isinstance(criterion, torch.nn.Module):
        with components.wrap_option_errors(f"loss={config.loss.name}"):
            criterion.eval().load_state_dict(model.loss_state)

    parts: Iterable[Any] = [samples.x]
    if isinstance(x := samples.x, LazyArray):
        parts = iterate_chunks(x, count_workers("auto", x.reader, count_cores()))
    parts = (model.encoder.to_training_units(part, "the data") for part in parts)
    y = torch.from_numpy(task.for_loss(samples.y))
    batch_outputs = [
        model.compute_outputs(b) for part in parts for b in model.iterate_batches(part)
    ]
    outputs = task.align(require_finite(torch.cat(batch_outputs).cpu()), y)
    run_metrics = components.build_metrics(config, task)
    overall = metrics.compute_scores(task, criterion, run_metrics, outputs, y)
    overall = dict(sorted(overall.items(), key=lambda item: item[0] != "acc"))  # accuracy first
    predictions = task.predictions(outputs)
    if not task.classes:
        return Scores(overall, _score_by_output(predictions, task.in_own_units(y)), [])

    n = len(task.classes)
    if task.single_label:
        labels = outputs.argmax(1)
        confusion = functional.confusion_matrix(labels, y, "multiclass", num_classes=n).tolist()
        counts = functional.stat_scores(labels, y, "multiclass", num_classes=n, average=None)
        return Scores(overall, _score_by_class(task.classes, counts), confusion)
    counts = functional.stat_scores(predictions, y.long(), "multilabel", num_labels=n, average=None)
    return Scores(overall, _score_by_class(task.classes, counts), [])


def _score_by_class(classes: Sequence[str], counts: Tensor) -> list[Record]:
    """`counts` has shape (classes, 5), with the columns TP, FP, TN, FN and support."""
    tp, fp, _, fn, _ = counts.double().T
    # 0/0 is NaN, which is shown as missing: the recall of a class with no samples is undefined.
    columns = {
        "samples": counts[:, -1],
        "precision": tp / (tp + fp),
        "recall": tp / (tp + fn),
        "f1": 2 * tp / (2 * tp + fp + fn),
    }
    return _build_rows("class", classes, columns)


def _score_by_output(predictions: Tensor, y: Tensor) -> list[Record]:
    n = y.shape[1]
    by_name = {
        "rmse": MeanSquaredError(squared=False, num_outputs=n),
        "mae": MeanAbsoluteError(num_outputs=n),
        "r2": metrics.R2(),
    }
    columns = {k: metrics.compute_raw_metric(m, predictions, y).view(n) for k, m in by_name.items()}
    return _build_rows("output", range(n), columns)


def _build_rows(key: str, names: Sequence[str | int], columns: dict[str, Tensor]) -> list[Record]:
    return [
        {key: name} | {column: values[index].item() for column, values in columns.items()}
        for index, name in enumerate(names)
    ]
