"""Scores of a whole split with torchmetrics, and running sums for the training steps."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import zip_longest

import torch
from torch import Tensor, distributed
from torchmetrics import Metric, R2Score, classification

from reglab.errors import Refusal
from reglab.tasks import Task

Criterion = Callable[[Tensor, Tensor], Tensor]  # (outputs, targets) → their mean loss

# The bases of AUROC and average precision. For a single class, torchmetrics wrongly returns 0.
CURVE_METRICS = (
    classification.BinaryPrecisionRecallCurve,
    classification.MulticlassPrecisionRecallCurve,
    classification.MultilabelPrecisionRecallCurve,
)


@torch.no_grad()
def compute_scores(
    task: Task, criterion: Criterion, metrics: Mapping[str, Metric], outputs: Tensor, y: Tensor
) -> dict[str, float]:
    """Loss, accuracy and `metrics` for the `outputs` and targets `y`. NaN means undefined."""
    scores = {"loss": compute_loss(task, criterion, outputs, y)}
    if (correct := task.correct(outputs, y)) is not None:
        scores["acc"] = correct.item() / len(y)
    if metrics and math.isfinite(scores["loss"]):
        predictions, targets = task.metric_inputs(outputs.cpu(), y.cpu())
        for name, metric in metrics.items():
            scores[name] = compute_metric(metric, task, predictions, targets)
    return scores


def compute_loss(task: Task, criterion: Criterion, outputs: Tensor, y: Tensor) -> float:
    """The loss in the targets' original units."""
    loss = (
        task.scaling.compute_loss(criterion, outputs, y) if task.scaling else criterion(outputs, y)
    )
    return loss.item()


def compute_metric(metric: Metric, task: Task, predictions: Tensor, targets: Tensor) -> float:
    """One number. Values per class are averaged over the classes that can be scored."""
    scorable = task.scorable(targets)
    if isinstance(metric, CURVE_METRICS) and scorable is not None and not scorable.any():
        return math.nan
    if task.single_label and any(c.__name__.startswith("Binary") for c in type(metric).__mro__):
        if predictions.shape[1] != 2:
            raise ValueError(f"it needs two classes, and this data has {predictions.shape[1]}")
        predictions = predictions[:, 1]
    value = compute_raw_metric(metric, predictions, targets).double().flatten()
    if len(value) == 1:
        return value.item()
    if len(value) != predictions[0].numel():
        raise ValueError("it must give one number, or one for each class or output")
    return (value if scorable is None else value[scorable]).nanmean().item()


def compute_raw_metric(metric: Metric, predictions: Tensor, targets: Tensor) -> Tensor:
    """What `metric` computes from these samples alone, with no synchronisation of ranks."""
    for module in metric.modules():
        if isinstance(module, Metric):
            module.distributed_available_fn = bool  # false: every rank has the whole split
    if predictions.dtype == torch.float64:
        metric.set_dtype(torch.float64)
    metric.reset()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # of absent classes
        metric.update(predictions, targets)
        return torch.as_tensor(metric.compute())


def get_metric_directions(metrics: Mapping[str, Metric]) -> dict[str, bool]:
    """Whether higher is better, for each score that declares it."""
    declared = {name: metric.higher_is_better for name, metric in metrics.items()}
    return {"loss": False, "acc": True} | {k: v for k, v in declared.items() if v is not None}


def is_higher_better(monitor: str, metrics: Mapping[str, Metric]) -> bool:
    """The direction of the score `monitor`, such as `val/acc`."""
    name = monitor.removeprefix("val/")
    if (direction := get_metric_directions(metrics).get(name)) is None:
        raise Refusal(
            f"monitor={monitor}: the metric does not declare whether higher is better; "
            "add higher_is_better: true or false to its file"
        )
    return direction


class R2(R2Score):
    """R² on standardised values, for one `update`. torchmetrics' loses digits far from 0."""

    def __init__(self) -> None:
        super().__init__(multioutput="raw_values")

    def update(self, preds: Tensor, target: Tensor) -> None:
        target = target.double()
        mean, std = target.mean(0), target.std(0, correction=0)
        std = std.where(target.amax(0) > target.amin(0), torch.nan)  # a constant has no R²
        super().update((preds - mean) / std, (target - mean) / std)

    def compute(self) -> Tensor:
        return super().compute() if self.total > 1 else self.sum_error * torch.nan


def gather_outputs(
    batches: Sequence[tuple[Tensor, Tensor]], device: torch.device
) -> tuple[Tensor, Tensor]:
    """Concatenate the (outputs, targets) `batches` of all ranks, in the order of the split."""
    if _is_distributed():
        by_rank: list[list[tuple[Tensor, Tensor]]] = [[]] * distributed.get_world_size()
        distributed.all_gather_object(by_rank, [(outputs.cpu(), y.cpu()) for outputs, y in batches])
        batches = [_interleave_shards(filter(None, batch)) for batch in zip_longest(*by_rank)]
    outputs, y = (torch.cat(column).to(device) for column in zip(*batches, strict=True))
    return outputs.to(torch.promote_types(outputs.dtype, torch.float32)), y


def _interleave_shards(shards: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Rebuild a batch of which each rank had every nth sample."""
    outputs, y = zip(*shards, strict=True)
    order = torch.cat([torch.arange(len(shard)) for shard in y]).argsort(stable=True)
    return torch.cat(outputs)[order], torch.cat(y)[order]


class MetricAccumulator:
    """Sums that are updated in place, so a step neither waits for the GPU nor breaks its graph.

    Updating torchmetrics objects would take as long as a small network's whole step.
    """

    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}

    def add_batch(
        self, sample_count: int, means: Mapping[str, Tensor], correct: Tensor | None = None
    ) -> None:
        """Add a batch's `means` by metric name, and its number of `correct` samples."""
        for name, mean in means.items():
            self._get_sum(name, mean.device).add_(mean.detach(), alpha=sample_count)
        self._get_sum("n", mean.device).add_(sample_count)
        if correct is not None:
            self._get_sum("train/acc", correct.device).add_(correct, alpha=min(sample_count, 1))

    def reset_sums(self) -> None:
        """Zero the sums in place."""
        for total in self.sums.values():
            total.zero_()

    def compute_means(self) -> dict[str, float]:
        """The means over all samples on all ranks since the last reset."""
        if not self.sums:
            return {}
        totals = torch.stack(list(self.sums.values()))
        if _is_distributed():
            distributed.all_reduce(totals)
        sums = dict(zip(self.sums, totals.tolist(), strict=True))
        n = sums.pop("n")
        return {name: total / n for name, total in sums.items()} if n else {}

    def _get_sum(self, name: str, device: torch.device) -> Tensor:
        if name not in self.sums:
            dtype = torch.float32 if device.type == "mps" else torch.float64  # MPS has no float64
            self.sums[name] = torch.zeros((), dtype=dtype, device=device)
        return self.sums[name]


def _is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()
