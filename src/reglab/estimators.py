"""scikit-learn estimators that train with `data=table`."""

import warnings
from collections.abc import Mapping, Sequence
from functools import lru_cache
from numbers import Integral
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_random_state, validation
from sklearn.utils.multiclass import check_classification_targets

from reglab.api import preserve_process_state, to_overrides
from reglab.config.compose import compose_configs
from reglab.config.schema import Config
from reglab.data.tables.frames import normalize_frame, store_frame
from reglab.data.tables.inference import ID_NAME
from reglab.errors import Refusal
from reglab.execution.pool import InProcessExecutor
from reglab.execution.runner import JobRunner
from reglab.inference.model import load_run_model
from reglab.inference.run_lookup import find_run
from reglab.sweeps.planning import plan_sweep

ESTIMATOR_OPTIONS = ("hidden", "dropout", "weight_decay", "lr", "epochs", "members")


class _Estimator(BaseEstimator):  # type: ignore[misc]
    """A regularised MLP for tables, with the defaults of `data=table`.

    Some samples are held out to select the epoch, and none for a test. An argument that is None
    takes its default, which may depend on the data.

    Args:
        hidden: The width of each hidden layer.
        dropout: The dropout probability, for all hidden layers or for each.
        weight_decay: The strength of decoupled weight decay.
        lr: The learning rate.
        epochs: The maximum number of epochs.
        members: The number of members in the ensemble.
        options: Any other options of `reglab train`, as for `reglab.train`.
        random_state: The seed: an integer, or a `RandomState` or None to draw one.

    Attributes:
        model_: The fitted `Model`.
        history_: The metrics of each validated epoch.
        n_iter_: The number of epochs run.
    """

    def __init__(
        self,
        hidden: Sequence[int] | None = None,
        dropout: float | Sequence[float] | None = None,
        weight_decay: float | None = None,
        lr: float | None = None,
        epochs: int | None = None,
        members: int | None = None,
        options: Mapping[str, Any] | None = None,
        random_state: Any = 0,
    ) -> None:
        self.hidden = hidden
        self.dropout = dropout
        self.weight_decay = weight_decay
        self.lr = lr
        self.epochs = epochs
        self.members = members
        self.options = options
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _to_frame(self, X: ArrayLike, is_fitting: bool) -> pd.DataFrame:
        """Validate `X`. Columns are matched by name if `fit` got a DataFrame, else by position."""
        if hasattr(X, "to_pandas"):  # an Arrow table or a Polars frame
            X = X.to_pandas()
        if is_fitting:
            self._has_column_names = isinstance(X, pd.DataFrame)
        if isinstance(X, pd.DataFrame) and self._has_column_names and not X.empty:
            if is_fitting:
                validation.validate_data(self, X, skip_check_array=True)
            return normalize_frame(X)
        checks: dict[str, Any] = {"dtype": np.float64, "ensure_all_finite": "allow-nan"}
        if _has_text(X):
            X, checks = np.asarray(X, object), {"dtype": object, "ensure_all_finite": False}
        checks["ensure_min_samples"] = 2 if is_fitting else 1
        frame = pd.DataFrame(validation.validate_data(self, X, reset=is_fitting, **checks))
        return normalize_frame(frame if is_fitting else frame.set_axis(self._columns, axis=1))

    def _fit_model(self, X: ArrayLike, y: NDArray[Any], task: str) -> Self:
        frame = self._to_frame(X, is_fitting=True)
        validation.check_consistent_length(frame, y)
        self._columns = list(frame.columns)
        table = normalize_frame(pd.concat([frame, pd.DataFrame(y).add_prefix("target ")], axis=1))
        data: dict[str, Any] = {"target": list(table.columns[frame.shape[1] :])}
        numeric = frame.select_dtypes("number", exclude="timedelta").dropna(axis=1, how="all")
        data["numeric"] = [name for name in numeric.columns if not ID_NAME.search(name)]

        options = {"data": "table", "data.task": task, "data.test_size": False, "logger": "none"}
        options |= {"data.group": False, "data.time": False}  # left to the caller's splitter
        arguments = {name: getattr(self, name) for name in ESTIMATOR_OPTIONS}
        options |= {name: value for name, value in arguments.items() if value is not None}
        config = _compose_cached(*to_overrides(options), *to_overrides(self.options or {}))
        seed = self.random_state
        seed = int(seed if isinstance(seed, Integral) else check_random_state(seed).randint(2**31))
        with TemporaryDirectory() as directory, preserve_process_state():
            data["numeric"] = config.data.arguments["numeric"] or data["numeric"]
            data["root"] = str(store_frame(table, Path(directory)))
            update = {"data": config.data.replace_options(data), "seed": seed}
            (job,) = plan_sweep([config.model_copy(update=update)], Path(directory))
            if job.data_exclusions:
                warnings.warn(f"Excluded: {'; '.join(job.data_exclusions)}.", stacklevel=3)
            with JobRunner(InProcessExecutor(), quiet=True) as runner:
                (result,) = runner.run_jobs([job]).values()
            if result.status != "finished":
                raise Refusal(f"training {result.status}: {result.message}")
            self.history_, self.n_iter_ = job.directory.read_history(), result.epochs_run
            # In float32, a prediction's last digit would depend on the other rows in its batch.
            self.model_ = load_run_model(find_run(job.directory.path)).double()
        return self

    def _predict_mean(self, X: ArrayLike) -> NDArray[Any]:
        validation.check_is_fitted(self)
        return self.model_.predict(self._to_frame(X, is_fitting=False)).mean.astype(np.float64)


def _has_text(X: Any) -> bool:
    if not isinstance(X, list | np.ndarray | pd.DataFrame):
        return False
    array = np.asarray(X, object if isinstance(X, list) else None)
    return array.dtype.kind in "OU" and any(isinstance(cell, str) for cell in array.flat)


@lru_cache(maxsize=32)
def _compose_cached(*overrides: str) -> Config:
    return compose_configs([overrides])[0]


class Classifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    __doc__ = _Estimator.__doc__

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Train on the table `X` and the class label `y` of each row."""
        y = validation.column_or_1d(_check_targets(y, dtype=None), warn=True)
        check_classification_targets(y)
        self.classes_, class_indices = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise Refusal("y has only one class: give at least two")
        return self._fit_model(X, class_indices, "classification")

    def predict_proba(self, X: ArrayLike) -> NDArray[Any]:
        """Return probabilities of shape (rows, classes), in the order of `classes_`."""
        return self._predict_mean(X)

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Return the most probable class of each row."""
        class_indices = self._predict_mean(X).argmax(1)
        return np.asarray(self.classes_[class_indices])


class Regressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    __doc__ = _Estimator.__doc__

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Train on the table `X` and targets `y` of shape (rows,) or (rows, outputs)."""
        y = _check_targets(y, dtype=np.float64)
        self._is_target_1d = y.ndim == 1
        return self._fit_model(X, y, "regression")

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Return the predicted targets, with as many dimensions as `y` had in `fit`."""
        values = self._predict_mean(X)
        return values[:, 0] if self._is_target_1d else values


def _check_targets(y: ArrayLike | None, dtype: Any) -> NDArray[Any]:
    if y is None:
        raise Refusal("fit requires y to be passed, but the target y is None")
    return np.asarray(validation.check_array(y, ensure_2d=False, dtype=dtype, input_name="y"))
