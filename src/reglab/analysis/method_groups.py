"""Grouping the settings of each condition into methods.

A *method* is the set of changes that a setting makes to the baseline. An option such as `lr` is no
part of it if every method, the baseline included, has tried the same values: then it is *tuned*.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from reglab.analysis.baseline import get_regularization_key, get_strength, is_regularizer
from reglab.analysis.comparison import Comparison, drop_implied_keys
from reglab.analysis.records import Setting, format_options, is_number
from reglab.config.regularizers import REGULARIZERS
from reglab.storage.options import MULTIPLE_GROUPS, SINGLE_GROUPS, Options, format_compact

BASELINE = "baseline"
# For each further option of a regulariser, such as `mixup_alpha`, the regularisers that read it.
ARGUMENT_OWNERS = {
    key: [spec.option for spec in REGULARIZERS.values() if key in spec.argument_options.values()]
    for spec in REGULARIZERS.values()
    for key in spec.argument_options.values()
}
# A method's name omits these if it has the option that their `auto` follows.
IMPLIED_OPTIONS = {
    **dict.fromkeys(("lr", "momentum", "beta2"), ("optimizer",)),
    "shrinkage": ("select", "snapshot_ensemble", "model", "module", "loss", "class_weight"),
}


@dataclass(frozen=True)
class MethodGroup:
    """The settings of one method in one condition.

    Attributes:
        candidates: The settings, best on validation first.
        strength: The options in which the first differs from the baseline, other than tuned ones.
        tuned_options: The first one's values of the tuned options.
    """

    candidates: list[Setting]
    strength: Options
    tuned_options: Options


def get_method_name(key: str, options: Options) -> str:
    """Return the method that the option `key` configures in a setting with `options`.

    Examples: `mixup` for `mixup_alpha`, and `decov` for `penalty.decov.strength`.
    """
    group, _, path = key.partition(".")
    if group in MULTIPLE_GROUPS and path:
        return path.partition(".")[0]
    if group in SINGLE_GROUPS and group != "data":
        return str(options.get(group))
    owners = ARGUMENT_OWNERS.get(key, [])
    return owners[0] if len(owners) == 1 else key


def group_by_method(
    conditions: Sequence[Comparison], baseline: Mapping[str, Any]
) -> list[dict[str, MethodGroup]]:
    """Return the groups of each of `conditions` by method name, with `BASELINE` first.

    Args:
        conditions: One comparison per condition.
        baseline: The option `baseline`. An option that it names is not tuned.
    """
    keys = _find_primary_keys(conditions)
    for comparison in (c for c in conditions if not c.is_search):  # a search tunes all the others
        keys |= {key for key in comparison.varying_keys if key in baseline}
    keys |= {key for c in conditions if not c.is_search for key in _find_uncrossed_keys(c, keys)}
    groups = [_group_settings(comparison, keys) for comparison in conditions]
    if all(c.is_search for c in conditions) and all(len(by_name) <= 2 for by_name in groups):
        # One search per condition: its winner may have turned some of its regularisers off.
        parts = {part for by_name in groups for name in by_name for part in name.split("+")}
        name = "+".join(sorted(parts - {BASELINE}))
        return [dict(zip([BASELINE, name], by_name.values(), strict=False)) for by_name in groups]
    return groups


def _find_primary_keys(conditions: Sequence[Comparison]) -> set[str]:
    """Return the varying regularisers; if there are none, the varying choices; or else all."""
    values = {key: c.baseline.options.get(key) for c in conditions for key in c.varying_keys}
    choices = {key for key, value in values.items() if isinstance(value, str)}
    # Where `l1` varies, `l1_proximal` is no method of its own.
    is_argument = {
        key: not values.keys().isdisjoint(ARGUMENT_OWNERS.get(key, [])) for key in values
    }
    return {k for k in values if is_regularizer(k) and not is_argument[k]} or choices or set(values)


def _find_uncrossed_keys(comparison: Comparison, method_keys: Collection[str]) -> list[str]:
    """Return the other options whose values differ between the methods that `method_keys` give.

    Tuning such an option would credit its effect to the methods that tried its best value.
    """
    keys = [key for key in comparison.varying_keys if key not in method_keys]
    keys = [key for key in keys if key not in ARGUMENT_OWNERS]  # only their owners read them
    groups = _group_settings(comparison, method_keys).values()

    def collect_values(group: MethodGroup, key: str) -> frozenset[str]:
        return frozenset(format_options(setting.options, [key]) for setting in group.candidates)

    return [key for key in keys if len({collect_values(group, key) for group in groups}) > 1]


def _group_settings(comparison: Comparison, method_keys: Collection[str]) -> dict[str, MethodGroup]:
    keys = [key for key in comparison.varying_keys if key in method_keys]
    tuned_keys = [key for key in comparison.varying_keys if key not in method_keys]
    reference = _select_reference(comparison, keys)
    by_name: dict[str, list[Setting]] = {BASELINE: []}
    for setting in comparison.ranked:
        names = _list_method_names(setting, reference, keys)
        by_name.setdefault("+".join(names) or BASELINE, []).append(setting)
    return {
        name: MethodGroup(
            settings,
            _find_strength(settings[0], reference, keys, comparison.is_search),
            {key: settings[0].options[key] for key in tuned_keys if key in settings[0].options},
        )
        for name, settings in by_name.items()
    }


def _select_reference(comparison: Comparison, keys: Sequence[str]) -> Setting:
    """Return the setting that methods are changes to: the baseline that most settings have."""
    if comparison.is_search and any(map(is_regularizer, keys)):
        # A search's baseline may be untuned, so a method would get the gain of `lr` too.
        return min(comparison.ranked, key=lambda s: get_regularization_key(s.options, keys))
    others = [key for key in keys if not is_regularizer(key)]
    pairs = ((setting, comparison.get_baseline(setting)) for setting in comparison.ranked)
    counts = Counter(b for s, b in pairs if s is not b and not s.find_differing_keys(b, others))
    return max([comparison.baseline, *comparison.baselines], key=counts.__getitem__)


def _list_method_names(setting: Setting, reference: Setting, keys: Sequence[str]) -> list[str]:
    changed_keys, names = setting.find_differing_keys(reference, keys), []
    for key in changed_keys:
        value, group = setting.options[key], key.partition(".")[0]
        if not set(IMPLIED_OPTIONS.get(key, ())).isdisjoint(changed_keys):
            continue
        if key in MULTIPLE_GROUPS:
            enabled, before = (
                set(s.options[key].split("+")) - {"none"} for s in (setting, reference)
            )
            changes = [*(enabled - before), *(f"no {name}" for name in before - enabled)]
            names += changes or [f"{key}={value}"]  # the order has changed
        elif not is_regularizer(key) and (isinstance(value, str) or group in SINGLE_GROUPS):
            key = key if group == "data" else group
            names.append(f"{key}={format_compact(setting.options[key])}")
        else:
            is_switch = key in REGULARIZERS or key == "module"
            is_removed = is_switch and not get_strength(key, value)
            source = reference if is_removed else setting
            names.append("no " * is_removed + get_method_name(key, source.options))
    return sorted(set(names))


def _find_strength(
    setting: Setting, reference: Setting, keys: Sequence[str], is_search: bool
) -> Options:
    options, changed = setting.options, setting.find_differing_keys(reference, keys)
    if is_search:  # a component has one strength, which does not count as varying
        prefixes = tuple(f"{key}." for key in changed)
        arguments = [key for key, x in options.items() if key.startswith(prefixes) and is_number(x)]
        changed += setting.find_differing_keys(reference, arguments)
    return {key: options[key] for key in drop_implied_keys(changed)}
