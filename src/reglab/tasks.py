"""Tasks: what a network is to predict.

A task owns the encoding of its targets, its loss, the link from outputs to predictions, and its
default metrics. A new one is a subclass. Data is loaded and checked before torch is, so this file
imports torch only inside the losses.
"""

import pkgutil
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from reglab.errors import Refusal, suggest_name
from reglab.scaling import Scaling

if TYPE_CHECKING:
    from torch import Tensor

Array = NDArray[Any]


class Task:
    """The base class of tasks. Its method names are public, for subclasses to override.

    Args:
        name: A key of `TASKS`, or the import path of the class.
        n_outputs: The network's outputs per sample. `fit` sets it.
        classes: A name for each output, if the outputs are classes.

    Attributes:
        losses: The built-in choices of `loss` that apply.
        metrics: The metrics that are always computed, as named in conf/metrics.
        monitor: The value of `monitor=auto`.
        single_label: Each sample is in exactly one class.
        scaling: The standardisation of the targets, if the network learns them standardised.
    """

    losses: ClassVar[tuple[str, ...]] = ()
    metrics: ClassVar[tuple[str, ...]] = ()
    monitor: ClassVar[str] = "val/loss"
    single_label: ClassVar[bool] = False

    def __init__(
        self, name: str = "", n_outputs: int = 0, classes: Sequence[str] | None = None
    ) -> None:
        self.name = name
        self.n_outputs = n_outputs
        self.classes = tuple(classes) if classes else None
        self.scaling: Scaling | None = None

    def fit(self, y: Array) -> None:
        """Set `n_outputs`, and any classes, from the raw training targets `y`."""
        self.n_outputs = y[0].size

    def encode(self, y: Array, name: str) -> Array:
        """`y` in canonical form. It must be idempotent. `name` labels `y` in error messages."""
        return y.reshape(len(y), -1)

    def fit_scaling(self, y: Array) -> None:
        """Fit `scaling` to the training split's targets. Called if inputs are normalised."""

    def for_loss(self, y: Array) -> Array:
        """The encoded targets `y` as the loss takes them."""
        if self.scaling:
            return self.scaling.scale_targets(y)
        return y if self.single_label else y.astype(np.float32, copy=False)

    def loss(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        """The data term under `loss=auto`: a mean over the samples."""
        raise NotImplementedError

    def class_weights(self, y: Array) -> dict[str, list[float]]:
        """The keyword argument of the loss that gives all classes in `y` equal weight."""
        raise Refusal("class_weight=balanced needs classes, and this data has none")

    def align(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        """The network's outputs, in the shape that the loss takes."""
        return outputs

    def predictions(self, outputs: "Tensor") -> "Tensor":
        """(n, outputs) probabilities or values: what metrics, `predict` and ONNX all get."""
        return self.in_own_units(outputs)

    def in_own_units(self, values: "Tensor") -> "Tensor":
        """`values` converted from standardised to original units."""
        return self.scaling.unscale_values(values) if self.scaling else values

    def correct(self, outputs: "Tensor", targets: "Tensor") -> "Tensor | None":
        """The number of correct samples, or None if the task has no accuracy."""
        return None

    def metric_arguments(self) -> dict[str, Any]:
        """Constructor arguments for metrics. Each metric gets those in its signature."""
        return {"num_outputs": self.n_outputs}

    def metric_inputs(self, outputs: "Tensor", targets: "Tensor") -> tuple["Tensor", "Tensor"]:
        """The predictions and the targets as torchmetrics takes them."""
        return self.predictions(outputs).squeeze(1), self.in_own_units(targets).squeeze(1)

    def scorable(self, targets: "Tensor") -> "Tensor | None":
        """A mask of the classes that have positive and negative samples, if any."""
        return None


class Regression(Task):
    """Targets are (n, outputs) values. It takes the arguments of `Task`."""

    losses = ("squared", "absolute", "huber")
    metrics = ("rmse", "mae", "r2")

    def fit(self, y: Array) -> None:
        if self.classes:
            raise Refusal("data.task=regression needs values, and this data has named classes")
        super().fit(y)

    def fit_scaling(self, y: Array) -> None:
        if type(self).predictions is Task.predictions:  # a custom link needs raw targets
            self.scaling = Scaling.from_targets(y)

    def loss(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        from torch.nn import functional

        return functional.mse_loss(outputs, targets)

    def align(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        return outputs.view_as(targets)  # (n,) against (n, 1) would broadcast to (n, n)


class Classification(Task):
    """Targets are (n,) indices into `classes`; under mixup, (n, classes) probabilities."""

    losses = ("cross_entropy",)
    metrics = ("balanced_acc",)
    monitor = "val/acc"
    single_label = True

    def fit(self, y: Array) -> None:
        """Labels are indices into `classes` if those are given, and otherwise are the classes."""
        if self.classes:
            self.labels: Sequence[Any] = range(len(self.classes))
        else:
            self.labels = range(y.shape[1]) if is_one_hot(y) else np.unique(y).tolist()
            self.classes = tuple(
                str(label).removesuffix(".0" * isinstance(label, float)) for label in self.labels
            )
            if len(self.labels) > max(100, len(y) // 2):
                raise Refusal(
                    f"y would make {len(self.labels):,} classes of {len(y):,} samples: "
                    "for regression, set data.task=regression"
                )
        self.n_outputs = len(self.classes)

    def encode(self, y: Array, name: str) -> Array:
        if is_one_hot(y) and y.shape[1] == self.n_outputs:
            return np.asarray(y.argmax(1))
        if y.size != len(y):
            raise Refusal(
                f"{name} has shape {y.shape}: give one label for each sample, or set data.task to "
                "regression or multilabel"
            )
        label_index = {label: index for index, label in enumerate(self.labels)}
        present = np.unique(y)
        if unknown := [label for label in present.tolist() if label not in label_index]:
            raise Refusal(
                f"{name} has the label {unknown[0]!r}, which is not among the {len(label_index)} "
                "training classes: correct it, or leave those samples out"
            )
        indices = np.array([label_index[label] for label in present.tolist()], np.int64)
        return indices[np.searchsorted(present, y.ravel())]

    @staticmethod
    def loss(outputs: "Tensor", targets: "Tensor", weight: "Tensor | None" = None) -> "Tensor":
        """Cross-entropy of the logits `outputs`. `weight` has one value per class."""
        from torch.nn import functional

        if weight is None:
            return functional.cross_entropy(outputs, targets)
        # PyTorch's mean divides by the batch's sum of weights, which differs between batches.
        return functional.cross_entropy(outputs, targets, weight, reduction="sum") / len(targets)

    def class_weights(self, y: Array) -> dict[str, list[float]]:
        counts = np.bincount(y, minlength=self.n_outputs)
        balanced = len(y) / (np.count_nonzero(counts) * counts.clip(min=1))
        return {"weight": np.where(counts, balanced, 1).tolist()}

    def predictions(self, outputs: "Tensor") -> "Tensor":
        return outputs.softmax(1)

    def correct(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        labels = targets if targets.ndim == 1 else targets.argmax(1)  # mixed: the likelier
        return (outputs.argmax(1) == labels).sum()

    def metric_arguments(self) -> dict[str, Any]:
        mode = "binary" if self.n_outputs == 2 else "multiclass"
        return {"task": mode, "num_classes": self.n_outputs}

    def metric_inputs(self, outputs: "Tensor", targets: "Tensor") -> tuple["Tensor", "Tensor"]:
        return self.predictions(outputs), targets

    def scorable(self, targets: "Tensor") -> "Tensor":
        counts = targets.bincount(minlength=self.n_outputs)
        return (counts > 0) & (counts < len(targets))


class MultiLabel(Task):
    """Targets are (n, classes) of 0 and 1: a sample may be in any number of classes."""

    losses = ("binary_cross_entropy",)
    metrics = ("f1", "auroc")

    def fit(self, y: Array) -> None:
        self.classes = self.classes or tuple(map(str, range(y[0].size)))
        self.n_outputs = len(self.classes)

    def encode(self, y: Array, name: str) -> Array:
        if self.n_outputs < 2 or y.shape[1:] != (self.n_outputs,) or not is_binary(y):
            raise Refusal(
                f"data.task=multilabel: {name} must have a column of 0 and 1 for each of "
                "two classes or more"
            )
        return y

    @staticmethod
    def loss(outputs: "Tensor", targets: "Tensor", pos_weight: "Tensor | None" = None) -> "Tensor":
        """Binary cross-entropy of the logits `outputs`. `pos_weight` has one value per class."""
        from torch.nn import functional

        return functional.binary_cross_entropy_with_logits(outputs, targets, pos_weight=pos_weight)

    def class_weights(self, y: Array) -> dict[str, list[float]]:
        counts = np.count_nonzero(y, axis=0)
        balanced = (len(y) - counts) / counts.clip(min=1)
        return {"pos_weight": np.where((counts > 0) & (counts < len(y)), balanced, 1).tolist()}

    def predictions(self, outputs: "Tensor") -> "Tensor":
        return outputs.sigmoid()

    def correct(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        """Each sample counts as the fraction of its labels that are correct."""
        return ((outputs > 0) == (targets > 0.5)).sum() / targets.shape[1]

    def metric_arguments(self) -> dict[str, Any]:
        return {"task": "multilabel", "num_labels": self.n_outputs}

    def metric_inputs(self, outputs: "Tensor", targets: "Tensor") -> tuple["Tensor", "Tensor"]:
        return self.predictions(outputs), targets.long()

    def scorable(self, targets: "Tensor") -> "Tensor":
        return targets.amax(0) > targets.amin(0)


TASKS: dict[str, type[Task]] = {  # every subclass above, by its name in lower case
    name.lower(): task_class
    for name, task_class in list(globals().items())
    if isinstance(task_class, type) and Task in task_class.__mro__[1:]
}


def make_task(name: str, n_outputs: int = 0, classes: Sequence[str] | None = None) -> Task:
    """`name` is one of `TASKS`, or the import path of a subclass of `Task`."""
    if repeated := [label for label, count in Counter(classes or ()).items() if count > 1]:
        raise Refusal(f"classes has {repeated[0]!r} more than once: give each its own name")
    if name not in TASKS and "." not in name:
        raise Refusal(f"data.task={name}: {suggest_name(name, ['auto', *TASKS])}")
    try:
        task_class = TASKS.get(name) or pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise Refusal(f"data.task={name}: {error}") from error
    if not (isinstance(task_class, type) and issubclass(task_class, Task)):
        raise Refusal(f"data.task={name} is not a subclass of reglab.Task")
    return task_class(name, n_outputs, classes)


def is_binary(y: Array) -> bool:
    """Whether `y` holds only 0 and 1."""
    return y.dtype.kind in "biuf" and bool(((y == 0) | (y == 1)).all())


def is_one_hot(y: Array) -> bool:
    """Whether each row of `y` has exactly one 1 among zeros."""
    return y.ndim == 2 and y.shape[1] > 1 and is_binary(y) and bool((y.sum(1) == 1).all())
