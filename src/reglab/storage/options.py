"""Flattening a stored config into command-line options, and comparing and formatting those."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Options = dict[str, Any]

# Groups with one choice, stored as {name, _target_, arguments...}.
SINGLE_GROUPS = ("data", "model", "optimizer", "scheduler", "loss", "module")
# Groups with any number of choices, stored as {name: {_target_, arguments...}, ...}.
MULTIPLE_GROUPS = ("augment", "penalty", "metrics", "callback", "logger")
GROUPS = (*SINGLE_GROUPS, *MULTIPLE_GROUPS, "tune", "experiment", "debug")
LOSS_OPTIONS = ("loss", "class_weight")  # losses are comparable only if these are equal
# These determine how many epochs validation selects from.
EPOCH_SELECTION_OPTIONS = {"select", "epochs", "val_every", "patience"}
# Any other `data` option may change the held-out samples, which makes scores incomparable.
SPLIT_PRESERVING_OPTIONS = ("train_size", "label_noise", "noise", "normalize", "size", "channels")


def flatten_config(config: Mapping[str, Any]) -> Options:
    """Return e.g. `{"lr": 0.5, "data": "toy", "data.noise": 2, "augment": "crop+hflip"}`."""
    options = {}
    for key, value in config.items():
        if key in SINGLE_GROUPS:
            options[key] = value["name"]
        elif key in MULTIPLE_GROUPS:
            options[key] = "+".join(value) or "none"
        options.update(_iterate_leaves(key, value))
    return options


def _iterate_leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            if name != "_target_" and not (name == "name" and key in SINGLE_GROUPS):
                yield from _iterate_leaves(f"{key}.{name}", inner)
    else:
        yield key, value


def find_varying_options(runs: Sequence[Options]) -> list[str]:
    """Return the options that differ between `runs`, except those implied by a group's choice."""

    def is_varying(key: str) -> bool:
        first = runs[0].get(key)  # most options are constant, and formatting is slow
        if all(type(value := run.get(key)) is type(first) and value == first for run in runs):
            return False
        group = key.partition(".")[0] if "." in key else None
        by_choice: dict[str, set[str]] = {}
        for run in runs:
            by_choice.setdefault(run.get(group or "", ""), set()).add(format_value(run.get(key)))
        return any(len(values) > 1 for values in by_choice.values())

    return [key for key in dict.fromkeys(key for run in runs for key in run) if is_varying(key)]


def format_value(value: Any) -> str:
    """Format `value` as it is typed on the command line."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return f"[{','.join(map(format_value, value))}]"
    return json.dumps(value).removesuffix(".0")


def format_compact(value: Any) -> str:
    """Like `format_value`, but write large round numbers in scientific notation, such as 1e9."""
    is_large = type(value) in (int, float) and 1e6 <= abs(value) < math.inf
    if is_large and float(f"{value:.2e}") == value:
        return re.sub(r"\.?0*e\+0?", "e", f"{value:.2e}")
    return format_value(value)


def get_crossfit_name(monitor: str) -> str:
    """Return the name of the cross-fitted `monitor`, which epoch selection does not bias."""
    return monitor.replace("val/", "crossfit/")
