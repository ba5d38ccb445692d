"""Data-dependent values for the options left at `auto`, such as `lr`, `epochs` and `monitor`.

They are computed from the whole source under seed 0, so that all seeds of a sweep share them.
"""

import inspect
import math
import pkgutil
from dataclasses import dataclass
from decimal import ROUND_DOWN, Context
from typing import Any, Self

import numpy as np

from reglab.config.schema import BUILT_IN_OPTIMIZERS, Config
from reglab.data.canonical import fit_task
from reglab.data.encoder import Encoder, apply_soft_clip
from reglab.data.lazy import sample_inputs
from reglab.data.source import Source
from reglab.data.splits import HOLDOUT_FRACTION

SAMPLE_BUDGET = 1_000_000  # about 4,000 steps at the default batch size
MIN_EPOCHS, MAX_EPOCHS = 10, 200
RARE_CLASS_RATIO = 0.25  # of the mean class size; with a smaller class, accuracy is uninformative
CLASSIFICATION_LR_LIMITS = (0.25, 50.0)  # on lr, and on lr × curvature
REGRESSION_LR_LIMITS = (0.05, 0.9)  # lr=0.1 can fail on outliers
CURVATURE_SAMPLE_SIZE = 1000

STEPS_PER_SQRT_ROW = 14  # this and the following apply to tables
TABLE_LEARNING_RATE = 0.012  # for Adam
TRAIN_FRACTION = 1 - 2 * HOLDOUT_FRACTION
VALIDATION_COUNT = 25  # per run; on a small table, a validation takes longer than an epoch
PATIENCE_FRACTION = 0.4  # of the epochs
MAX_EMA, EMA_WINDOW = 0.99, 0.1  # the average spans at most this fraction of the steps


@dataclass(frozen=True)
class DataDependentDefaults:
    """The properties of a data source from which the defaults follow.

    Attributes:
        sgd_learning_rate: The learning rate for SGD without momentum.
        sample_count: The size of the source's training set, before splitting.
        has_rare_class: A class is smaller than `RARE_CLASS_RATIO` times the mean class size.
        is_table: The source has a table schema.
        has_features: The inputs are feature vectors, not images.
    """

    sgd_learning_rate: float
    sample_count: int
    has_rare_class: bool
    is_table: bool
    has_features: bool

    @classmethod
    def from_source(cls, source: Source, normalize: bool | str, fits_lr: bool = True) -> Self:
        """Measure `source`, with its inputs scaled as `data.normalize=normalize` scales them.

        The learning rate is limited by the curvature of the inputs. Under squared error, a linear
        model diverges from lr × curvature = 1 on. Cross-entropy saturates, and tolerates far more.
        `fits_lr=False` skips that estimate, which takes gigabytes for large images.
        """
        x, y, task = source.train.x, source.train.y, fit_task(source)
        max_lr, max_product = CLASSIFICATION_LR_LIMITS if task.classes else REGRESSION_LR_LIMITS
        round_down = Context(prec=1, rounding=ROUND_DOWN).create_decimal_from_float
        curvature = _estimate_curvature(source, normalize) if fits_lr else 1
        lr = min(max_lr, float(round_down(max_product / curvature)))
        counts = np.bincount(y) if task.single_label else np.ones(1)
        counts = counts[counts > 0]
        has_rare_class = bool(counts.min() < RARE_CLASS_RATIO * counts.mean())
        return cls(lr, len(y), has_rare_class, bool(source.schema), has_features=x.ndim == 2)

    def resolve_options(self, config: Config) -> dict[str, Any]:
        """Return the data-dependent values of the options that `config` leaves at `auto`."""
        is_current, size = not config.data.compatibility, config.data.train_size
        if size and size < 1:
            size = max(size * self.sample_count, 1)
        epoch_size = min(size, self.sample_count) if size and is_current else self.sample_count
        epochs = min(max(math.ceil(SAMPLE_BUDGET / epoch_size), MIN_EPOCHS), MAX_EPOCHS)
        options: dict[str, Any] = {"epochs": epochs}
        if self.is_table:  # a small subset of a large table gets the defaults of a small table
            row_count = min(self.sample_count, round((size or self.sample_count) / TRAIN_FRACTION))
            options |= _get_table_defaults(row_count, config)
        options["shrinkage"] = is_current and self.has_features and config.can_shrink
        if config.optimizer.name == "sgd":  # momentum scales the steps by 1 / (1 - momentum)
            options["lr"] = float(f"{self.sgd_learning_rate * (1 - config.momentum):.2g}")
        if self.has_rare_class:  # accuracy ignores it, and it makes balanced accuracy noisy
            options["monitor"] = "val/loss" if is_current else "val/balanced_acc"
        return {name: value for name, value in options.items() if name in config.auto_options}


def _get_table_defaults(row_count: int, config: Config) -> dict[str, Any]:
    steps_per_epoch = math.ceil(TRAIN_FRACTION * row_count / config.batch_size)
    epochs = config.epochs
    if "epochs" in config.auto_options:
        epochs = max(math.ceil(STEPS_PER_SQRT_ROW * math.sqrt(row_count) / steps_per_epoch), 3)
    # The window is short enough for the average to forget the initial weights.
    ema = round(max(1 - 1 / (EMA_WINDOW * (epochs * steps_per_epoch)), 0.5), 3)
    excluded = {option for spec, _ in config.get_enabled_regularizers() for option in spec.excludes}
    return {
        "epochs": epochs,
        "lr": TABLE_LEARNING_RATE,
        "ema": MAX_EMA if config.data.compatibility else min(MAX_EMA, ema),
        "val_every": math.ceil(epochs / VALIDATION_COUNT),
        "patience": None if "patience" in excluded else math.ceil(epochs * PATIENCE_FRACTION),
        "monitor": "val/loss",
    }


def read_optimizer_defaults(config: Config) -> dict[str, Any]:
    """Return a custom optimiser's defaults for `lr`, `momentum` and `beta2`, if they are `auto`."""
    if config.optimizer.target in BUILT_IN_OPTIMIZERS:
        return {}
    try:
        parameters = inspect.signature(pkgutil.resolve_name(config.optimizer.target)).parameters
    except Exception:  # the preflight check reports the error
        return {}
    values = {name: p.default for name, p in parameters.items()} | config.optimizer.arguments
    if isinstance(betas := values.get("betas"), tuple | list):
        values |= {"momentum": betas[0], "beta2": betas[1]}
    keys = config.auto_options & {"lr", "momentum", "beta2"}
    return {key: float(values[key]) for key in keys if isinstance(values.get(key), int | float)}


def _estimate_curvature(source: Source, normalize: bool | str) -> float:
    """The largest eigenvalue of E[xxᵀ], where x is an encoded input with a 1 for the bias."""
    x = sample_inputs(source.train.x, CURVATURE_SAMPLE_SIZE)
    encoder = Encoder.fit(x, normalize, table=source.schema and source.schema.fit_categories(x))
    inputs = encoder.scale_inputs(x)
    if layout := encoder.layout:  # a constant 1 is an upper bound for a category's one-hot vector
        values = np.nan_to_num(inputs[:, layout.numbers + layout.switches])
        ones = np.ones((len(x), len(layout.sizes)))
        inputs = np.c_[apply_soft_clip(values) if encoder.clips else values, ones]
    inputs = np.c_[inputs.reshape(len(x), -1), np.ones(len(x))]
    direction = np.random.default_rng(0).random(inputs.shape[1])
    for _ in range(20):  # power iteration
        direction = inputs.T @ (inputs @ (direction / np.linalg.norm(direction))) / len(x)
    return float(np.linalg.norm(direction))
