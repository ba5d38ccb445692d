"""The sampling error of a run's scores: a jackknife of the test set, and cross-fitting.

The run computes and stores these, so that the report needs no torch.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from lightning import Trainer
from torch import Tensor
from torchmetrics import Metric

from reglab.data.checksums import compute_checksum
from reglab.data.splits import Splits
from reglab.files import open_atomic
from reglab.learner import Learner
from reglab.metrics import CURVE_METRICS, Criterion, compute_loss, compute_metric
from reglab.storage.directories import Jackknife, Row, RunDirectory
from reglab.storage.options import get_crossfit_name
from reglab.tasks import Task
from reglab.training.history import HistoryAwareCallback
from reglab.training.selection import SelectionCallback

# Jackknife blocks. A per-sample mean needs one pass in all, and any other score one per block.
MEAN_BLOCK_COUNT, BLOCK_COUNT = 200, 50

Scorer = Callable[[Tensor | slice], float]  # row indices → the score of those rows


class SplitOutputs(NamedTuple):
    """A model's (n, outputs) `outputs` on one split, the targets `y`, and what scores them."""

    task: Task
    criterion: Criterion
    metrics: Mapping[str, Metric]
    outputs: Tensor
    y: Tensor

    @classmethod
    def from_learner(cls, learner: Learner) -> Self:
        """Return the outputs on the split that `learner` scored last."""
        state = learner.training_state
        return cls(learner.task, learner.criterion, learner.metrics, state.outputs, state.targets)

    def build_scorer(self, name: str) -> Scorer:
        """Return a function that computes `loss`, `acc` or the metric `name` on given rows."""
        task, criterion, metrics, outputs, y = self
        if name == "loss":
            return lambda rows: compute_loss(task, criterion, outputs[rows], y[rows])
        if name == "acc":
            correct: Any = task.correct
            return lambda rows: float(correct(outputs[rows], y[rows])) / len(y[rows])
        predictions, targets = task.metric_inputs(outputs.cpu(), y.cpu())
        return lambda rows: compute_metric(metrics[name], task, predictions[rows], targets[rows])


def save_test_predictions(directory: RunDirectory, learner: Learner, splits: Splits) -> None:
    """Write the test predictions and their jackknife. Call it directly after `trainer.test`."""
    task, _, _, outputs, y = test = SplitOutputs.from_learner(learner)
    n, predictions = len(y), task.predictions(outputs).cpu()  # `limit_test_batches` may reduce n
    arrays: dict[str, Any]
    arrays = {"rows": splits.test_origin.row_numbers[:n], "targets": splits.test.y[:n]}
    if task.single_label:  # half precision could tie the two likeliest classes
        arrays["predicted"] = outputs.argmax(1).cpu().numpy()
    for name, values in arrays.items():
        if values.dtype.kind == "i":  # the smallest integer type that holds the values
            arrays[name] = values.astype(np.min_scalar_type(values.max()))
    arrays["predictions"] = (predictions.half() if task.classes else predictions).numpy()
    with open_atomic(directory.predictions) as file:
        np.savez(file, **arrays)
    compute_jackknife(test, splits).write_json(directory.jackknife, None)


@torch.no_grad()
def compute_jackknife(test: SplitOutputs, splits: Splits) -> Jackknife:
    """Recompute each score without each block of test units in turn.

    A unit is a sample, or a set of dependent samples such as a group. A score is omitted if it is
    undefined without some block.
    """
    origin, n = splits.test_origin, len(test.y)
    units = torch.from_numpy(np.unique(origin.unit_ids[:n], return_inverse=True)[1])
    scores, steps = {}, {}
    for name in ("loss", "acc", *test.metrics):
        with suppress(Exception):  # a custom loss or metric may reject a subset of the test set
            scorer = test.build_scorer(name)
            values = None if name in test.metrics else _jackknife_mean(scorer, units)
            if values is None:
                blocks = units % BLOCK_COUNT
                values = [scorer((blocks != block).nonzero()[:, 0]) for block in blocks.unique()]
            if len(values) > 1 and all(map(math.isfinite, values)):
                scores[name] = values
                steps[name] = _compute_resolution(test, name, is_perfect=min(values) == 1)
    return Jackknife(
        test_set=compute_checksum(None, splits.test.y[:n], origin.rows[:n], origin.unit_ids[:n]),
        samples=n,
        unit=origin.unit,
        units=int(units.max()) + 1,
        scores=scores,
        steps={name: step for name, step in steps.items() if step},
    )


def _jackknife_mean(scorer: Scorer, units: Tensor) -> list[float] | None:
    """Leave-one-block-out scores from per-block sums. None if not additive, as a ranking loss."""
    with suppress(Exception):
        blocks = units % MEAN_BLOCK_COUNT
        sizes = blocks.bincount()
        rows_by_block = blocks.argsort().split(sizes.tolist())
        sums = np.array([scorer(rows) * len(rows) for rows in rows_by_block])
        mean = sums.sum() / len(units)
        if len(sums) > 1 and math.isclose(mean, scorer(slice(None)), rel_tol=1e-4):
            return list((sums.sum() - sums) / (len(units) - sizes.numpy()))
    return None


def _compute_resolution(test: SplitOutputs, name: str, is_perfect: bool) -> float:
    """The change that one sample makes to a count-based score, or 0 for any other score.

    Such a score is uncertain by this much even if every prediction is correct.
    """
    task, y, metric = test.task, test.y, test.metrics.get(name)
    if name == "acc":
        return 1 / y.numel()
    counts_samples = hasattr(metric, "tp") or (is_perfect and isinstance(metric, CURVE_METRICS))
    if not (counts_samples and task.classes):
        return 0
    counts = y.bincount() if task.single_label else y.sum(0)
    counts = counts[counts > 0]
    return float(counts.reciprocal().square().mean().sqrt()) / len(counts)


class CrossFit(HistoryAwareCallback):
    """Estimates the monitored score without the optimism of selecting the best epoch by it.

    Each half of the validation set is scored at the epoch that the other half selects.
    """

    def __init__(self, selection: SelectionCallback, splits: Splits) -> None:
        super().__init__(selection.history)
        self.selection = selection
        is_odd = torch.from_numpy(splits.val_origin.unit_ids % 2 == 1)
        self.halves = [is_odd.nonzero()[:, 0], (~is_odd).nonzero()[:, 0]]
        self.scores: list[list[float]] = []  # (history rows, 2 halves)

    def on_validation_epoch_end(self, trainer: Trainer, learner: Learner) -> None:
        if self.selection.select == "best":
            name = self.selection.monitor.removeprefix("val/")
            with suppress(Exception):  # a custom loss or metric may reject a subset
                scorer = SplitOutputs.from_learner(learner).build_scorer(name)
                self.scores.append([scorer(rows) for rows in self.halves])

    def compute_score(self) -> Row:
        """Return the estimate under a name such as `crossfit/acc`, or {} if it is undefined."""
        history, scores, optimism = self.history, np.array(self.scores), 0.0
        if self.selection.select == "best":
            if len(scores) != len(history.rows):
                return {}
            selected = [row["epoch"] for row in history.rows].index(history.selected["epoch"])
            best_of_other_half = (self.selection.sign * scores).argmax(0)[::-1]
            gains = scores[selected] - scores[best_of_other_half, [0, 1]]
            optimism = np.average(gains, weights=list(map(len, self.halves)))
        score = float(history.selected[self.selection.monitor] - optimism)
        return {get_crossfit_name(self.selection.monitor): score} if math.isfinite(score) else {}

    def state_dict(self) -> dict[str, Any]:
        return {"scores": self.scores}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.scores = state_dict["scores"]
