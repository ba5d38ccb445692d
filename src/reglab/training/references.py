"""Reference models for the report: a constant, a linear model and gradient boosting.

They are fitted on a run's splits and scored like its network, to show whether it is competitive.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from reglab.config.schema import Config
from reglab.data.encoder import Encoder
from reglab.data.lazy import LazyArray
from reglab.data.preprocessing import Normalize
from reglab.data.source import Samples
from reglab.data.splits import Splits
from reglab.errors import format_error
from reglab.learner import Learner
from reglab.metrics import Criterion, compute_scores, is_higher_better
from reglab.storage.directories import ExtraReferences, Reference, References, Row
from reglab.tasks import TASKS, MultiLabel, Task
from reglab.training.job import Job
from reglab.training.resampling import SplitOutputs, compute_jackknife
from reglab.training.shrinkage import MIN_PROBABILITY, compute_constant_outputs

if TYPE_CHECKING:
    from reglab.data.extra_tests import ExtraTest

MAX_AUTO_COST = 3e7  # under `references=auto`; about ten seconds on one core
HISTOGRAM_COST = 10_000  # boosting's histograms of one feature cost as much as this many samples
MAX_CATEGORIES = 255  # scikit-learn's limit for a categorical feature in boosting
L2_STRENGTHS = (100, 3, 0.3, 0.03, 3e-3, 3e-4, 1e-5)  # of the linear model, per sample

Array = NDArray[Any]
Sets = dict[str, Samples]  # the held-out samples by split, starting with `val`
Outputs = dict[str, Tensor]  # by split, (n, outputs) in the form that a network gives


def save_references(job: Job, learner: Learner, splits: Splits, threads: int) -> None:
    """Write `references.json`. The scores that only an earlier command asked for are kept."""
    extra_tests = list(job.iterate_extra_tests(splits, job.extra_tests))
    references = fit_references(job.config, learner, splits, threads, extra_tests)
    if job.needs_only_scores() and job.directory.references.exists():
        stored = References.read_json(job.directory.references)
        scores = stored.extra_tests | references.extra_tests
        references = max(stored, references, key=lambda fitted: len(fitted.models))
        references.extra_tests = scores
    references.write_json(job.directory.references, None)


@torch.no_grad()
def fit_references(
    config: Config,
    learner: Learner,
    splits: Splits,
    threads: int,
    extra_tests: Sequence["ExtraTest"] = (),
) -> References:
    """Fit and score the reference models. One that fails or is too slow is listed with the reason.

    Args:
        config: The option `references` sets the cost limit. The constant is always fitted.
        learner: Gives the task, the loss and the metrics.
        splits: The run's data.
        threads: The thread limit for scikit-learn.
        extra_tests: Further sets to score them on.
    """
    task, criterion = learner.task, deepcopy(learner.criterion)  # a loss may be stateful
    sign = 1 if is_higher_better(config.monitor, learner.metrics) else -1

    held_out = {"val": splits.val, "test": splits.test}
    held_out |= {f"test_{test.name}": test.splits.test for test in extra_tests}

    def score_outputs(outputs: Outputs, split: str) -> tuple[Row, SplitOutputs]:
        y = torch.from_numpy(task.for_loss(held_out[split].y))
        scored = SplitOutputs(task, criterion, learner.metrics, task.align(outputs[split], y), y)
        scores = compute_scores(*scored)
        return {f"{split}/{name}": x for name, x in scores.items() if math.isfinite(x)}, scored

    def build_reference(outputs: Outputs, split: str, test_splits: Splits) -> Reference:
        metrics, scored = score_outputs(outputs, split)
        return Reference(metrics=metrics, jackknife=compute_jackknife(scored, test_splits))

    def fit_reference(name: str) -> Outputs:
        if name != "constant":
            return _fit_sklearn_model(name, task, splits, held_out, config, threads)
        # The task's loss gives the mean or the class frequencies. The run's may score better.
        has_custom_loss = config.loss.target or config.class_weight
        losses = [task.loss, criterion] if has_custom_loss else [task.loss]
        candidates = [_fit_constant(task, loss, splits, held_out) for loss in losses]
        scores = [score_outputs(outputs, "val")[0].get(config.monitor, 0) for outputs in candidates]
        return candidates[np.argmax(sign * np.array(scores))]

    costs = _estimate_costs(task, splits)
    limit = {True: math.inf, "auto": MAX_AUTO_COST, False: 0}[config.references]
    slow = [name for name in costs if costs[name] > limit]
    result = References(in_full=not slow)
    for test in extra_tests:
        result.extra_tests[test.name] = ExtraReferences(checksum=test.checksum)
    if config.references:
        result.left_out = dict.fromkeys(slow, "it is slow on so much data; references=true fits it")
    for name in ["constant", *(name for name in costs if name not in slow)]:
        try:
            outputs = fit_reference(name)
            result.models[name] = build_reference(outputs, "test", splits)
            result.models[name].metrics |= score_outputs(outputs, "val")[0]
            for test in extra_tests:
                reference = build_reference(outputs, f"test_{test.name}", test.splits)
                result.extra_tests[test.name].models[name] = reference
        except Exception as error:  # a reference model must never fail the run
            result.left_out[name] = format_error(error)
    return result


def _estimate_costs(task: Task, splits: Splits) -> dict[str, float]:
    """The cost of each scikit-learn model. They need 2-D inputs and a built-in link function."""
    x = splits.train.x
    if isinstance(x, LazyArray):
        return {}
    if x.ndim != 2 or type(task).predictions not in [cls.predictions for cls in TASKS.values()]:
        return {}
    n, feature_count = x.shape
    (input_count,) = splits.encoder.get_network_shape(x.shape[1:])
    output_count = 1 if task.single_label and task.n_outputs == 2 else task.n_outputs
    boosting_cost = feature_count * output_count * (n + HISTOGRAM_COST)
    return {"linear": input_count * output_count * n / 3, "boosting": boosting_cost}


def _fit_constant(task: Task, loss: Criterion, splits: Splits, held_out: Sets) -> Outputs:
    """The constant outputs that minimise `loss` on the training set.

    A built-in task's default loss has a closed form. For any other, L-BFGS starts from that.
    """
    y = torch.from_numpy(task.for_loss(splits.train.y))
    bias = torch.zeros(task.n_outputs, requires_grad=True)
    if task.single_label or type(task).predictions in (Task.predictions, MultiLabel.predictions):
        bias.data = compute_constant_outputs(task, y)

    def closure() -> Tensor:
        bias.grad = None
        value = loss(task.align(bias.repeat(len(y), 1), y), y)
        value.backward(inputs=[bias])
        return value

    if getattr(loss, "__func__", loss) not in [cls.loss for cls in TASKS.values()]:
        torch.optim.LBFGS([bias], max_iter=50, line_search_fn="strong_wolfe").step(closure)
    return {name: bias.detach().repeat(len(samples.y), 1) for name, samples in held_out.items()}


def _fit_sklearn_model(
    name: str, task: Task, splits: Splits, sets: Sets, config: Config, threads: int
) -> Outputs:
    """Fit the model `linear` or `boosting` on the training set, and predict `sets`.

    Each fit gives a regularisation path: predictions for every L2 strength or boosting iteration,
    from the strongest regularisation to the weakest. The validation loss selects one of them.
    """
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
    from sklearn.linear_model import LogisticRegression, Ridge
    from sklearn.preprocessing import StandardScaler
    from sklearn.utils.class_weight import compute_sample_weight
    from threadpoolctl import threadpool_limits

    all_samples = splits.train, *sets.values()
    x, *parts = (_prepare_inputs(name, splits.encoder, samples.x) for samples in all_samples)
    held_out, val_count = np.concatenate(parts), len(splits.val.y)
    boosting: dict[str, Any] = {"early_stopping": False, "random_state": config.seed % 2**32}
    if name == "linear":
        scaler = StandardScaler().fit(x)
        x, held_out = scaler.transform(x), scaler.transform(held_out)
    elif layout := splits.encoder.layout:
        boosting["categorical_features"] = np.arange(x.shape[1]) < len(layout.categorical)

    def fit_regression(y: Array, y_val: Array) -> Array:
        if name == "linear":  # a single fit, with one output per strength
            model = Ridge(len(y) * np.array(L2_STRENGTHS))
            model.fit(x.astype(float), np.tile(y[:, None], len(L2_STRENGTHS)))
            path = model.predict(held_out).T
        else:
            path = HistGradientBoostingRegressor(**boosting).fit(x, y).staged_predict(held_out)
        return np.asarray(min(path, key=lambda y_hat: np.square(y_hat[:val_count] - y_val).mean()))

    def iterate_probabilities(y: Array) -> Iterator[Array]:
        weighting = {"class_weight": config.class_weight}
        if name == "linear":
            model = LogisticRegression(max_iter=300, warm_start=True, **weighting)
            for strength in L2_STRENGTHS:
                yield model.set_params(alpha=len(y) * strength).fit(x, y).predict_proba(held_out)
        else:
            model = HistGradientBoostingClassifier(l2_regularization=1, **weighting, **boosting)
            yield from model.fit(x, y).staged_predict_proba(held_out)

    def fit_logits(y: Array, y_val: Array, class_count: int) -> Array:
        classes, y_val = np.unique(y).astype(int), y_val.astype(int)
        weights = compute_sample_weight(config.class_weight, y_val)

        def to_logits(probabilities: Array) -> Array:
            padded = np.zeros((len(held_out), class_count))  # `y` may lack some classes
            padded[:, classes] = probabilities
            return np.asarray(np.log(padded.clip(MIN_PROBABILITY)))

        path = map(to_logits, iterate_probabilities(y) if len(classes) > 1 else [np.ones(1)])
        return max(path, key=lambda logits: weights @ logits[np.arange(val_count), y_val])

    y, y_val = task.for_loss(splits.train.y), task.for_loss(splits.val.y)
    with threadpool_limits(threads), warnings.catch_warnings(action="ignore"):
        if task.single_label:
            outputs = fit_logits(y, y_val, task.n_outputs)
        elif task.classes:  # multi-label: a binary model for each label
            columns = zip(y.T, y_val.T, strict=True)
            outputs = np.hstack([np.diff(fit_logits(*pair, class_count=2)) for pair in columns])
        else:
            outputs = np.column_stack(list(map(fit_regression, y.T, y_val.T)))
    by_set = torch.from_numpy(outputs).float().split([len(part) for part in parts])
    return dict(zip(sets, by_set, strict=True))


def _prepare_inputs(name: str, encoder: Encoder, x: Array) -> Array:
    """The network's inputs, except that boosting gets a table's raw category codes and NaNs."""
    if name == "linear" or not (layout := encoder.layout):
        return np.asarray(Normalize.from_encoder(encoder)(torch.from_numpy(x)))
    codes = x[:, layout.categorical]
    codes[codes >= MAX_CATEGORIES] = np.nan
    return np.hstack([codes, x[:, layout.numbers + layout.switches]])
