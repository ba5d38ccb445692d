"""The hash that identifies a run, and the name of its directory."""

import json
import re
from collections.abc import Mapping, Sequence
from hashlib import sha256
from statistics import mode
from typing import Any

from reglab.storage import options
from reglab.storage.formats import ADDED_OPTIONS, to_format_1
from reglab.storage.options import Options, format_compact, format_value

SPLIT_DIGEST_OPTIONS = ("data", "seed", "loss", "class_weight", "metrics", "monitor")


def hash_config(config: Mapping[str, Any]) -> str:
    """Return the hash that identifies the run with the stored config `config`.

    Options at 0 or false are excluded, so that adding such an option keeps existing hashes.
    """
    items = to_format_1(config).items()
    enabled = {key: x for key, x in items if x or x is None or ADDED_OPTIONS.get(key)}
    order = list(config["augment"])  # augmentations do not commute
    return sha256(json.dumps([enabled, order], sort_keys=True).encode()).hexdigest()[:10]


def hash_split(config: Mapping[str, Any]) -> str:
    """Return a hash shared by runs with the same splits and metrics, and so the same references."""
    return hash_config({key: config.get(key) for key in SPLIT_DIGEST_OPTIONS} | {"augment": {}})


def select_name_options(runs: Sequence[Options]) -> list[list[str]]:
    """Return, for each run, the options to include in its directory name.

    These are the options that vary. If more than four do, only those whose value in that run
    differs from the most common value are included.
    """
    keys = options.find_varying_options(runs)
    if len(keys) <= 4:
        return [keys] * len(runs)
    modes = {key: mode(format_value(run.get(key)) for run in runs) for key in keys}
    return [[key for key in keys if format_value(run.get(key)) != modes[key]] for run in runs]


def format_run_name(config: Mapping[str, Any], keys: Sequence[str]) -> str:
    """Return a unique, shell-safe directory name, such as `dropout-0.2_seed-0_3fa85f6457`.

    Args:
        config: The run's stored config.
        keys: The options to include before the seed and the hash.
    """
    values = options.flatten_config(config)

    def format_option(key: str) -> str:
        text = f"{key.split('.', 1)[-1]} {format_compact(values[key])}"
        return re.sub(r"[^A-Za-z0-9_.]+", "-", text).strip("-")

    setting = "_".join(format_option(key) for key in keys if key != "seed" and key in values)[:48]
    return "_".join(filter(None, [setting, format_option("seed"), hash_config(config)]))
