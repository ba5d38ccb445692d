"""Recommendations for the next sweep: more seeds, test data or epochs, and new option values."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from reglab.analysis.baseline import UPPER_BOUND_OPTIONS, get_magnitude_key
from reglab.analysis.comparison import Comparison
from reglab.analysis.records import Setting, format_options, is_number
from reglab.analysis.statistics import ALPHA, Estimate, VarianceComponents, find_sufficient_design
from reglab.config.regularizers import PARAMETER_OWNERS, REGULARIZERS
from reglab.files import format_count
from reglab.report.formatting import format_difference
from reglab.storage.formats import TABLE_TARGET
from reglab.storage.options import format_compact

FRACTION_OPTIONS = {
    s.option for s in REGULARIZERS.values() if s.domain in ("fraction", "below_one")
}
FRACTION_OPTIONS |= {"dropout", "augment.hflip.p", "augment.vflip.p", "momentum", "beta2"}
MIN_SEEDS, MAX_SEEDS = 5, 100
FOLD_COUNT = 5
# From this ratio to the nearest value on, filling that gap is preferred to extending the grid.
WIDE_GAP_RATIO, DIVERGED_GAP_RATIO = 1000, 2
GAP_FACTORS = (3, 10, 30)  # from the best value into such a gap
MAX_STEP_RATIO = 10  # by which a grid is extended


@dataclass(frozen=True)
class Recommendation:
    """A change to the command that produced the runs.

    Attributes:
        note: The finding that calls for it, as a sentence. May be empty.
        purpose: What the changed command does, in a few words.
        overrides: Sweep expressions by option. Empty if no command can do it.
        seed_count: The number of seeds in `overrides`, or 0 if it leaves them unchanged.
        is_new_study: The runs would not compare with the existing ones, so they need a new `out`.
    """

    note: str
    purpose: str = ""
    overrides: Mapping[str, str] = field(default_factory=dict)
    seed_count: int = 0
    is_new_study: bool = False


def recommend_seeds(seed_count: int, note: str = "") -> Recommendation:
    """Return the recommendation to run the seeds from 0 to `seed_count` − 1."""
    overrides = {"seed": f"range({seed_count})"}
    return Recommendation(
        note, f"Run {seed_count} seeds, keeping finished runs", overrides, seed_count
    )


def recommend_sample_size(comparison: Comparison) -> Iterator[Recommendation]:
    """Yield the seeds or test data needed to separate the top tested setting from its baseline.

    Nothing is yielded if the difference is already significant. The effect size is at least a
    quarter of the interval's half-width, as no design can detect a zero effect.
    """
    top = next(iter(comparison.p_holm), None)
    difference = comparison.get_difference(top) if top else None
    if not top or not difference:
        if len(comparison.best.runs) < MIN_SEEDS and not comparison.best.options.get("data.folds"):
            yield recommend_seeds(MIN_SEEDS)
        return
    current, unit = difference.variance, comparison.sampling_unit or "sample"
    if comparison.classify_effect(top) or not (current.seed_var or current.sample_var):
        return
    effect_size = max(abs(difference.mean), (difference.interval or 0) / 4)
    design = find_sufficient_design(current, effect_size, ALPHA / len(comparison.p_holm), MAX_SEEDS)
    effect = Estimate(effect_size, VarianceComponents(1, 0))
    size = format_difference(effect, comparison.measure, sign="")
    prefix = f"Detecting a difference of {size} takes more"
    if design is None:
        yield Recommendation(f"{prefix} than {MAX_SEEDS} seeds.")
    elif design.unit_count == current.unit_count:
        yield recommend_seeds(design.n, f"{prefix} seeds: about {design.n}.")
    else:
        units = format_count(int(float(f"{design.unit_count:.2g}")), unit)
        seeds = f", and {design.n} seeds" if design.n > current.n else ""
        yield Recommendation(
            f"{prefix} test data: about {units} in place of {current.unit_count:,}{seeds}."
        )
    yield from _recommend_folds(comparison)


def _recommend_folds(comparison: Comparison) -> Iterator[Recommendation]:
    """Yield cross-validation, if the test set is known to be a random part of one table."""
    data = comparison.best.runs[0].result.config.get("data", {})
    has_fixed_split = any(data.get(key) for key in ("test", "folds", "test_size", "train_size"))
    is_random = comparison.sampling_unit != "period" and not has_fixed_split
    if data.get("_target_") == TABLE_TARGET and is_random and not comparison.is_search:
        overrides = {"data.folds": str(FOLD_COUNT), "seed": f"range({FOLD_COUNT})"}
        purpose = "Test on every row, by cross-validation"
        yield Recommendation("", purpose, overrides, is_new_study=True)


def recommend_folds_and_epochs(comparison: Comparison) -> Iterator[Recommendation]:
    """Yield the untested folds of the best setting, and more epochs if its best was the last."""
    best, results = comparison.best, [run.result for run in comparison.best.finished]
    folds = best.options.get("data.folds")
    if folds and (tested := len({run.seed % folds for run in best.runs})) < folds:
        yield recommend_seeds(folds, f"Tested on {tested} of the {folds} folds: each takes a seed.")
    best_is_last_count = sum(result.best_epoch == result.epochs_run for result in results)
    if 2 * best_is_last_count >= len(results):
        label = f" of {comparison.get_label(best)}" if comparison.varying_keys else ""
        counts = f" in {best_is_last_count} of {format_count(len(results), 'run')}{label}"
        scope = counts if len(comparison.runs) > 1 else ""
        epochs = 2 * max(result.epochs_run for result in results)
        note = f"The best epoch was the last{scope}: more epochs may do better."
        yield Recommendation(note, f"Train for {epochs} epochs", {"epochs": str(epochs)})


def recommend_lower_rates(comparison: Comparison) -> Recommendation:
    """Return learning rates to try after every run has diverged."""
    min_lr = min(10, *(run.options["lr"] for run in comparison.runs))
    rates = ",".join(format_compact(float(f"{min_lr / n:.1g}")) for n in (1000, 100, 10))
    return Recommendation("", "Try lower learning rates", {"lr": rates})


def recommend_grid_values(
    comparison: Comparison, conditions: Sequence[Comparison] = ()
) -> Iterator[Recommendation]:
    """Yield values to try for each option whose best value is at a boundary of the grid.

    Args:
        comparison: The condition whose best setting is examined.
        conditions: All conditions, whose values the sweep keeps. By default, only `comparison`.
    """
    conditions = conditions or [comparison]
    best, keys = comparison.best, [] if comparison.is_search else comparison.varying_keys
    if comparison.by_option:
        keys = best.find_differing_keys(comparison.baseline, keys)
    for key in keys:
        if not (boundary := get_grid_boundary(comparison, best, key)):
            continue
        best_value = format_options(best.options, [key])
        if neighbor := _find_distant_neighbor(comparison, key):
            reason = (
                "diverged" if neighbor.count_runs("diverged") else "is orders of magnitude away"
            )
            note = f"{format_options(neighbor.options, [key])} {reason}: try a value between it "
            values = _fill_gap(key, best.options[key], neighbor.options[key])
            yield recommend_values(conditions, key, values, f"{note}and {best_value}.")
        else:
            direction = "larger" if boundary == "largest" else "smaller"
            note = f"{best_value} is the {boundary} value tried: try a {direction} one."
            yield recommend_values(conditions, key, [extend_grid(comparison, best, key)], note)


def recommend_values(
    comparisons: Sequence[Comparison], key: str, new_values: Sequence[float], note: str
) -> Recommendation:
    """Return a sweep of `key` over `new_values`, and its values that did not always diverge."""
    settings = [s for c in comparisons for s in c.ranked if s.finished or s is c.baseline]
    values = sorted(
        [*(s.options[key] for s in settings if key in s.options), *new_values],
        key=get_magnitude_key,
    )
    sweep = ",".join(dict.fromkeys(map(format_compact, values)))
    tried = {format_compact(s.options.get(key)) for c in comparisons for s in c.ranked}
    if not (added := [text for text in map(format_compact, new_values) if text not in tried]):
        return Recommendation(note)
    return Recommendation(note, f"Add {key}={','.join(dict.fromkeys(added))}", {key: sweep})


def extend_grid(comparison: Comparison, setting: Setting, key: str) -> float:
    """Return a value beyond that of `setting`, which is at a boundary of the grid of `key`."""
    value = setting.options[key]
    others = [x for s in comparison.ranked if is_number(x := s.options.get(key)) and x != value]
    nearest = min(filter(None, others), key=lambda x: abs(x - value), default=0)
    is_largest = get_grid_boundary(comparison, setting, key) == "largest"
    ratio = abs(value / nearest) if nearest else 2 if is_largest else 0.5
    return _round_value(key, value, value * min(max(ratio, 1 / MAX_STEP_RATIO), MAX_STEP_RATIO))


def _fill_gap(key: str, best: float, neighbor: float) -> list[float]:
    """Return values from `best` toward `neighbor`, on a logarithmic scale."""
    ratio = abs(neighbor / best)
    factors = [f if ratio > 1 else 1 / f for f in GAP_FACTORS if f < max(ratio, 1 / ratio)]
    return [_round_value(key, best, best * factor) for factor in factors or [math.sqrt(ratio)]]


def _round_value(key: str, current: float, proposed: float) -> float:
    """Round `proposed` to a valid value of `key`: a fraction stays below 1, and a count above 0."""
    if key in FRACTION_OPTIONS and proposed > (1 + current) / 2:
        return round(1 - float(f"{(1 - current) / 2:.1g}"), 12)
    if isinstance(current, int):
        return max(math.ceil(proposed) if proposed > current else math.floor(proposed), 1)
    coarse, fine = (float(f"{proposed:.{digits}g}") for digits in (1, 2))
    return fine if 0.5 < proposed / current < 2 else coarse


def _find_distant_neighbor(comparison: Comparison, key: str) -> Setting | None:
    """Return the setting whose value of `key` is nearest to the best one, if the ratio is large."""
    best = comparison.best.options[key]
    values = {s: x for s in comparison.ranked if is_number(x := s.options.get(key))}
    ratios = {s: max(x / best, best / x) for s, x in values.items() if x not in (0, best)}
    if not ratios:
        return None
    nearest = min(ratios, key=ratios.__getitem__)
    threshold = DIVERGED_GAP_RATIO if nearest.count_runs("diverged") else WIDE_GAP_RATIO
    return nearest if ratios[nearest] >= threshold else None


def get_grid_boundary(comparison: Comparison, setting: Setting, key: str) -> str:
    """Return `largest` or `smallest` if the grid can be extended past the value of `key`, or ""."""
    value = setting.options.get(key)
    is_unused = key in PARAMETER_OWNERS and not setting.options.get(PARAMETER_OWNERS[key])
    if not is_number(value) or value == 0 or is_unused:
        return ""
    peers = comparison.ranked
    if key in ("lr", "momentum", "beta2"):  # each optimiser has its own default and scale
        peers = [s for s in peers if s.options.get("optimizer") == setting.options.get("optimizer")]
    others = [other.options[key] for other in peers if key in other.options]
    if key in UPPER_BOUND_OPTIONS:
        others = [limit or float("inf") for limit in others]
    others = [other for other in others if is_number(other) and other != value]
    if others and value > max(others) and not (key in FRACTION_OPTIONS and value == 1):
        return "largest"
    return "smallest" if others and value < min(others) else ""
