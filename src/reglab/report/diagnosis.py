"""Diagnoses of the best network, from comparisons with the reference models on the same splits.

They are claims about the trained networks, not about their setting, so they account only for the
sampling error of the test set.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from statistics import fmean

from reglab.analysis.baseline import is_regularizer
from reglab.analysis.comparison import Comparison
from reglab.analysis.records import Setting
from reglab.analysis.statistics import compute_paired_difference
from reglab.errors import Refusal
from reglab.report.formatting import capitalize_first, format_score, get_compared_name

REFERENCE_NAMES = {"linear": "a linear model", "boosting": "gradient boosting"}
FALLBACK_METRICS = {"loss": -1, "balanced_acc": 1}  # with the sign of an improvement
LEAKAGE_ERROR_RATIO = 0.01  # relative to the constant model's error
OVERFIT_LOSS_RATIO = 3  # test loss relative to training loss
MIN_LEAD_FRACTION = 0.1  # of a reference's gain over the constant; a larger lead is not "as good"
SIMILAR_LOSS_RATIO = 0.95  # a loss of at least this fraction of another is not meaningfully lower


def diagnose_no_learning(comparison: Comparison) -> tuple[str, str] | None:
    """Return a headline and a detail if the best setting is not shown to beat a constant model."""
    best, measure, metric = comparison.best, comparison.measure, comparison.test_metric
    if _has_learned(comparison, best):
        return None
    score, constant = (s.get_estimate(metric) for s in (best, comparison.references["constant"]))
    is_ahead = score and constant and comparison.sign * (score.mean - constant.mean) > 0
    label = comparison.get_label(best)
    subject = f"{label} ranks first, with test" if comparison.varying_keys else "Test"
    return (
        f"Nothing was learned{', as far as this test set can show' if is_ahead else ''}.",
        f"{subject} {get_compared_name(comparison)} {format_score(score, measure)}; a constant "
        f"that ignores the inputs has {format_score(constant, measure, interval=False)}. "
        f"{_explain_no_learning(comparison)}",
    )


def _explain_no_learning(comparison: Comparison) -> str:
    train, test = (comparison.best.get_estimate(f"{split}/loss") for split in ("train", "test"))
    if train and test and test.mean > OVERFIT_LOSS_RATIO * train.mean:
        return "It does fit its training samples, so regularise more, stop sooner, or add samples."
    for name, label in REFERENCE_NAMES.items():
        if name in comparison.references and _has_learned(comparison, comparison.references[name]):
            return f"{capitalize_first(label)} does learn, so check lr, epochs and hidden."
    if REFERENCE_NAMES.keys() & comparison.references.keys():
        return "No reference does better: check the inputs and the targets, or add samples."
    return "Check the targets, lr and epochs, or add samples."


def _has_learned(comparison: Comparison, setting: Setting) -> bool:
    """Also test `FALLBACK_METRICS`: with a rare class, accuracy may not show what was learned."""
    if _beats_constant(comparison, setting, comparison.measure) is not False:
        return True
    return any(_beats_constant(comparison, setting, measure) for measure in FALLBACK_METRICS)


def _beats_constant(comparison: Comparison, setting: Setting, measure: str) -> bool | None:
    """Return whether the gain on test is significant, or None if it cannot be tested."""
    constant, metric = comparison.references.get("constant"), f"test/{measure}"
    constant_scores = constant.get_scores(metric) if constant else {}
    if not (difference := compute_paired_difference(setting.get_scores(metric), constant_scores)):
        return None
    sign = comparison.sign if measure == comparison.measure else FALLBACK_METRICS[measure]
    if sign * difference.mean > 0 and not difference.variance.unit_count:
        return None
    return sign * difference.mean > difference.variance.condition_on_seeds().compute_half_width()


def iterate_diagnoses(comparison: Comparison) -> Iterator[str]:
    """Yield notes on target leakage, underfitting, the best reference and missing references."""
    best, references, measure = comparison.best, comparison.references, comparison.measure
    names = [name for name in REFERENCE_NAMES if name in references]
    estimates = {name: references[name].get_estimate(comparison.val_metric) for name in names}
    val_scores = {name: comparison.sign * val.mean for name, val in estimates.items() if val}
    best_reference = max(val_scores, key=val_scores.__getitem__, default=None)

    if near_perfect := [name for name in names if _is_near_perfect(comparison, references[name])]:
        yield (
            f"{capitalize_first(REFERENCE_NAMES[near_perfect[0]])} is almost perfect. Unless the "
            "task is that easy, the target has leaked into the inputs: look for a feature that is "
            "derived from it."
        )
    yield from _diagnose_underfitting(comparison, best_reference)
    if _has_learned(comparison, best):
        if _beats_constant(comparison, best, measure) is False:
            measure_name = get_compared_name(comparison)
            yield f"Its {measure_name} is not shown to beat a constant's, but it has learned."
        elif best_reference:
            yield from _compare_with_reference(comparison, best_reference)
    missing = {name: reason for run in best.runs for name, reason in run.missing_references.items()}
    for reason in dict.fromkeys(missing.values()):
        yield f"No {' or '.join(k for k in missing if missing[k] == reason)} reference: {reason}."


def _compare_with_reference(comparison: Comparison, name: str) -> Iterator[str]:
    """Yield how the reference model `name` compares with the best setting on test."""
    measure, model = comparison.measure, comparison.references[name]
    difference = comparison.get_difference(model, comparison.best)
    if not difference or not difference.variance.unit_count:
        return
    estimates = (s.get_estimate(comparison.test_metric) for s in (model, comparison.best))
    scores = ", against ".join(format_score(score, measure, interval=False) for score in estimates)
    evidence = f"{REFERENCE_NAMES[name]} has a test {get_compared_name(comparison)} of {scores}"
    network_lead = -comparison.sign * difference.mean
    model_gain = comparison.get_difference(model, comparison.references["constant"])
    half_width = difference.variance.condition_on_seeds().compute_half_width()
    inconclusive = abs(network_lead) <= half_width
    if inconclusive and model_gain and network_lead > MIN_LEAD_FRACTION * abs(model_gain.mean):
        yield f"The network is ahead, but this test set is too small to be sure: {evidence}."
    elif inconclusive:
        yield f"A simple model is as good, as far as this test set can show: {evidence}."
    elif network_lead < 0:
        yield f"A simple model is better: {evidence}."
    else:
        yield f"The network beats the best simple model: {evidence}."


def _is_near_perfect(comparison: Comparison, model: Setting) -> bool:
    """Return whether the error of `model` on validation and test suggests target leakage."""

    def get_error(setting: Setting, split: str) -> float | None:
        if accuracy := setting.get_estimate(f"{split}/acc"):
            return 1 - accuracy.mean
        rmse = setting.get_estimate(f"{split}/rmse")
        return rmse.mean**2 if rmse else None

    constant = comparison.references.get("constant")
    for split in ("val", "test"):
        error, constant_error = get_error(model, split), constant and get_error(constant, split)
        if error is None or not constant_error or error > LEAKAGE_ERROR_RATIO * constant_error:
            return False
    return True


def _diagnose_underfitting(comparison: Comparison, best_reference: str | None) -> Iterator[str]:
    """Yield a note if the best setting's baseline underfits and no regulariser is shown to help."""
    setting, measure = comparison.get_baseline(comparison.best), comparison.measure
    compared = [s for s in comparison.p_holm if comparison.get_baseline(s) is setting]
    if "better" in map(comparison.classify_effect, compared):
        return
    if not any(map(is_regularizer, comparison.varying_keys)):
        setting = comparison.best
    loss, *held_out = (setting.get_estimate(f"{split}/loss") for split in ("train", "val", "test"))
    if not loss or _reduce_curves(setting, min, "train/loss") < SIMILAR_LOSS_RATIO**2 * loss.mean:
        return  # later epochs fitted the training data better than the selected one

    if best_reference and (train := setting.get_estimate(f"train/{measure}")):
        test = comparison.references[best_reference].get_estimate(comparison.test_metric)
        if test and comparison.sign * (test.mean - train.mean) > (test.interval or 0):
            yield (
                "The network underfits, so no regulariser can help: even on its training samples, "
                f"its {get_compared_name(comparison)} is "
                f"{format_score(train, measure, interval=False)}, worse than that of "
                f"{REFERENCE_NAMES[best_reference]} on test. Try more epochs, another lr or a "
                "larger network."
            )
            return
    if all(other and loss.mean >= SIMILAR_LOSS_RATIO * other.mean for other in held_out):
        if _reduce_curves(setting, lambda curve: curve[-1] / min(curve), "val/loss") > 1.01:
            return  # later epochs overfitted
        yield (
            "The network does no better on its training samples than on new ones, so no "
            "regulariser can help. If it underfits, try more epochs, another lr or more units."
        )


def _reduce_curves(setting: Setting, reduce: Callable[[list[float]], float], metric: str) -> float:
    """Return the mean over runs of `reduce(curve)` for `metric`. NaN if no history is readable."""
    values = []
    for run in setting.finished:
        with suppress(OSError, Refusal, ArithmeticError, LookupError, ValueError):
            values.append(reduce([row[metric] for row in run.directory.read_history()]))
    return fmean(values) if values else math.nan
