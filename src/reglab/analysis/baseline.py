"""The ordering that selects the baseline: the least regularised setting. It uses no scores."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from reglab.config.regularizers import REGULARIZERS
from reglab.storage.options import MULTIPLE_GROUPS, Options, format_value

# Config groups whose choices and arguments count as regularisers.
REGULARIZER_GROUPS = ("augment", "penalty", "module", "schedule")
DISABLED_CHOICES = {"augment": "none", "penalty": "none", "module": "learner"}
DEFAULT_CHOICES = (None, "none", "auto", "squared", "cross_entropy")
_SPECS = REGULARIZERS.values()
REGULARIZER_OPTIONS = {
    *REGULARIZERS,
    *(key for spec in _SPECS for key in spec.argument_options.values()),
}
# A smaller value regularises more strongly, and the disabled value means no limit.
UPPER_BOUND_OPTIONS = [spec.option for spec in _SPECS if spec.is_limit]
DISABLED_VALUES = (None, "constant", *DISABLED_CHOICES.values(), *{spec.off for spec in _SPECS})


def has_option_values(options: Options, baseline: Mapping[str, Any]) -> bool:
    """Return whether the flattened `options` contain every value of the nested `baseline`.

    Values are compared after parsing, so that `"1e-4"` matches `0.0001`.
    """
    for key, value in baseline.items():
        if isinstance(value, Mapping):
            if not has_option_values(options, {f"{key}.{k}": v for k, v in value.items()}):
                return False
        elif key not in options or _tokenize(key, options[key]) != _tokenize(key, value):
            return False
    return True


def _tokenize(key: str, value: Any) -> list[float | str]:
    def parse_token(token: str) -> float | str:
        try:
            return float(token)
        except ValueError:
            return "null" if token.lower() in ("~", "none") else token.lower()

    text = format_value(value).replace("+", ",") if key in MULTIPLE_GROUPS else format_value(value)
    return [parse_token(token) for token in re.findall(r"[^\[\],\s]+", text) or ["none"]]


def is_regularizer(key: str) -> bool:
    """Return whether the flattened option `key` configures a regulariser."""
    return key in REGULARIZER_OPTIONS or key.partition(".")[0] in REGULARIZER_GROUPS


def find_enabled_regularizers(options: Options) -> Options:
    """Return the options that enable a regulariser. A component's first number is its strength."""
    enabled = {k: x for k, x in options.items() if k in REGULARIZERS and get_strength(k, x)}
    for group, disabled_choice in DISABLED_CHOICES.items():
        for name in set(str(options.get(group, disabled_choice)).split("+")) - {disabled_choice}:
            prefix = f"{group}.{name}." if group in MULTIPLE_GROUPS else f"{group}."
            numbers = (key for key, x in options.items() if type(x) in (int, float))
            key = next((key for key in numbers if key.startswith(prefix)), group)
            if options[key]:
                enabled[key] = options[key]
    return enabled | {key: x for key, x in options.items() if key.startswith("schedule.")}


def get_disabled_value(key: str) -> str | None:
    """Return the command-line value that disables the regulariser `key`, or None if it has none."""
    return format_value(REGULARIZERS[key].off) if key in REGULARIZERS else DISABLED_CHOICES.get(key)


def get_regularization_key(options: Options, keys: Sequence[str]) -> tuple[Any, ...]:
    """Return a sort key that puts the least regularised setting first.

    Settings are ordered by the number of enabled regularisers, then by their strengths, and then
    by `get_magnitude_key` of each option.

    Args:
        options: The flattened options of one setting.
        keys: The options that vary between the settings being sorted.
    """
    regularizers = [key for key in keys if is_regularizer(key) or key == "data.label_noise"]
    strengths = [get_strength(key, options.get(key)) for key in regularizers]
    magnitudes = [get_magnitude_key(options.get(key)) for key in keys]
    return sum(map(bool, strengths)), strengths, magnitudes


def get_strength(key: str, value: Any) -> float:
    """Return a number that grows with the strength of the regulariser `key`, and is 0 if it is off.

    For a config group, such as `augment=crop+hflip`, it is the number of choices.
    """
    if value in DISABLED_VALUES:
        return 0
    if isinstance(value, str):
        return 1 + value.count("+")
    magnitude = get_magnitude_key(value)[0]
    return 1 / magnitude if key in UPPER_BOUND_OPTIONS and value else magnitude


def get_magnitude_key(value: Any) -> tuple[float, str]:
    """Return a sort key for the values of one option.

    Numbers sort by size, lists by their mean, and names alphabetically, `DEFAULT_CHOICES` first.
    """
    if isinstance(value, list) and value:
        return sum(get_magnitude_key(item)[0] for item in value) / len(value), format_value(value)
    if isinstance(value, int | float):
        return value, ""
    return 0, "" if value in DEFAULT_CHOICES else format_value(value)
