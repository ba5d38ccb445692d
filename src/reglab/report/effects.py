"""Notes on a sweep over several options: the effect of each option, and their interactions."""

from collections.abc import Iterator, Mapping
from itertools import combinations, product
from typing import Any

from reglab.analysis import statistics
from reglab.analysis.baseline import get_strength, is_regularizer
from reglab.analysis.comparison import Comparison
from reglab.analysis.records import Setting, format_options
from reglab.analysis.statistics import ALPHA, Difference, subtract_scores
from reglab.report.formatting import format_difference, format_p_clause, get_compared_name

MAX_GRID_OPTIONS = 4


def describe_effects(comparison: Comparison) -> Iterator[str]:
    """Yield notes on each option's effect, on interactions and on confounded differences."""
    if comparison.data_changed or comparison.by_option:
        return
    if 1 < len(comparison.varying_keys) <= MAX_GRID_OPTIONS and not comparison.is_search:
        grid = _Grid(comparison)
        yield from grid.describe_contributions()
        yield from grid.describe_interactions()
    yield from _compare_with_unregularized(comparison)
    yield from _describe_confounding(comparison)


class _Grid:
    """Comparisons between settings that differ from the best one in only one or two options.

    Attributes:
        settings: The settings with a finished run and no diverged one, by their formatted options.
        baseline_values: The baseline's value of each varying option.
        values: The other values of each varying option, best first.
    """

    def __init__(self, comparison: Comparison) -> None:
        self.comparison, self.keys = comparison, comparison.varying_keys
        stable = [setting for setting in comparison.ranked if setting.is_stable]
        self.settings = {format_options(setting.options, self.keys): setting for setting in stable}
        self.baseline_values = {key: comparison.baseline.options.get(key) for key in self.keys}
        self.values: dict[str, list[Any]] = {key: [] for key in self.keys}
        for setting in stable:
            for key in setting.find_differing_keys(comparison.baseline, self.keys):
                if setting.options[key] not in self.values[key]:
                    self.values[key].append(setting.options[key])

    def find_setting(self, changes: Mapping[str, Any]) -> Setting | None:
        """Return the setting that has the best one's options, updated with `changes`."""
        options = {**self.comparison.best.options, **changes}
        return self.settings.get(format_options(options, self.keys))

    def describe_contributions(self) -> Iterator[str]:
        """Yield the effect of each option's best value, with the other options held at theirs."""
        for key in self.keys:
            on = self.find_setting({key: self.values[key][0]}) if self.values[key] else None
            off = self.find_setting({key: self.baseline_values[key]})
            if on and off and (effect := self.comparison.get_difference(on, off)):
                fixed = format_options(on.options, (other for other in self.keys if other != key))
                contrast = " against ".join(format_options(s.options, [key]) for s in (on, off))
                yield f"{contrast} {_describe_change(self.comparison, effect)}, at {fixed}."

    def describe_interactions(self) -> Iterator[str]:
        """Test every 2 × 2 subgrid that includes the baseline's values, with Holm's correction.

        Yield the most significant interaction of each pair of options, or that none is shown.
        """
        tests, p_values = [], []
        for key_a, key_b in combinations(self.keys, 2):
            for a, b in product(self.values[key_a], self.values[key_b]):
                effect = self._estimate_interaction(key_a, a, key_b, b)
                if effect and effect.p is not None:
                    tests.append((key_a, key_b, {key_a: a, key_b: b}, effect))
                    p_values.append(effect.p)
        corrected = statistics.apply_holm_correction(p_values)
        reported_pairs = set()
        for index in sorted(range(len(tests)), key=corrected.__getitem__):
            key_a, key_b, values, effect = tests[index]
            if corrected[index] < ALPHA and (key_a, key_b) not in reported_pairs:
                reported_pairs.add((key_a, key_b))
                yield (
                    f"{key_a} and {key_b} interact: the effect of {format_options(values, [key_a])}"
                    f" differs by {format_difference(effect, self.comparison.measure)} between "
                    f"{format_options(self.baseline_values, [key_b])} and "
                    f"{format_options(values, [key_b])} ({format_p_clause(corrected[index])})."
                )
        if tests and not reported_pairs:
            *others, last = dict.fromkeys(key for test in tests for key in test[:2])
            evidence = format_p_clause(min(corrected))
            yield f"No interaction is shown between {', '.join(others)} and {last} ({evidence})."

    def _estimate_interaction(self, key_a: str, a: Any, key_b: str, b: Any) -> Difference | None:
        """Return the effect of `key_a=a` at `key_b=b`, minus that at the baseline's `key_b`."""
        scores = []
        for y, x in product((b, self.baseline_values[key_b]), (a, self.baseline_values[key_a])):
            setting = self.find_setting({key_a: x, key_b: y})
            scores.append(setting.get_scores(self.comparison.test_metric) if setting else {})
        effect_at_b, effect_at_baseline = subtract_scores(*scores[:2]), subtract_scores(*scores[2:])
        return statistics.compute_paired_difference(effect_at_b, effect_at_baseline)


def _describe_change(comparison: Comparison, difference: Difference) -> str:
    amount = format_difference(difference, comparison.measure)
    return f"changes the test {get_compared_name(comparison)} by {amount}"


def _compare_with_unregularized(comparison: Comparison) -> Iterator[str]:
    """Yield the top regularised setting's gain over no regulariser, unless that is its baseline."""
    keys, ranked = list(filter(is_regularizer, comparison.varying_keys)), comparison.ranked
    other_keys = [key for key in comparison.varying_keys if key not in keys]
    controls = [s for s in ranked if not any(get_strength(k, s.options.get(k)) for k in keys)]
    top = next((s for s in ranked if s not in controls and not comparison.is_baseline(s)), None)
    if not top:
        return
    for control in controls:
        is_matched = not top.find_differing_keys(control, other_keys)
        difference = comparison.get_difference(top, control)
        if is_matched and difference and control is not comparison.get_baseline(top):
            change = f"{comparison.get_label(top)} {_describe_change(comparison, difference)}"
            yield f"Against no regulariser ({format_options(control.options, keys)}), {change}."
            return


def _describe_confounding(comparison: Comparison) -> Iterator[str]:
    best = comparison.best
    keys = best.find_differing_keys(comparison.get_baseline(best), comparison.varying_keys)
    confounders = [key for key in keys if not is_regularizer(key)]
    if 0 < len(confounders) < len(keys):
        yield (
            f"It also differs from the baseline in {', '.join(confounders)}, so that difference is "
            "not the regulariser's alone."
        )
