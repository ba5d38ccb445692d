"""Writing the result of a search as a self-contained file for `conf/experiment/`."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf

from reglab.config.compose import compose_config
from reglab.config.hydra_errors import translate_hydra_errors
from reglab.config.schema import COMMAND_OPTIONS, Config
from reglab.errors import Refusal
from reglab.files import write_text
from reglab.storage.formats import to_format_1
from reglab.storage.options import MULTIPLE_GROUPS, SINGLE_GROUPS, format_value
from reglab.sweeps.unused_parameters import reset_unused_parameters


def format_experiment(
    config: Config, overrides: Sequence[str], seeds: range, summary: str, command: str
) -> str:
    """Return YAML that selects every config group, then sets what differs from their defaults.

    Args:
        config: The config that the file must reproduce.
        overrides: The overrides from which `config` was composed.
        seeds: The seeds that the experiment sweeps. If empty, it is a single run.
        summary: One line for the header comment.
        command: The search command, for the header comment.
    """
    groups = {group: getattr(config, group).name for group in SINGLE_GROUPS}
    for group in MULTIPLE_GROUPS:
        groups[group] = _find_group_files(group, list(getattr(config, group)))
    defaults = _compose_options([f"{group}={format_value(name)}" for group, name in groups.items()])
    stored = to_format_1(config.to_dict())  # so that a search of any format gives the same text
    content = {
        "defaults": [{f"override /{group}": groups[group]} for group in groups if group in stored],
        **_diff_options(defaults, _compose_options(overrides) | reset_unused_parameters(config)),
    }
    if seeds:
        sweep = {"seed": f"range({seeds.start},{seeds.stop})"}
        content["hydra"] = {"mode": "MULTIRUN", "sweeper": {"params": sweep}}
    lines = ["@package _global_", summary, *f"Found by: {command}".splitlines()]
    return "".join(f"# {line}\n" for line in lines) + OmegaConf.to_yaml(content)


def save_experiment(out: Path, text: str, stem: str = "tuned") -> Path:
    """Write `text` to `out/STEM.yaml`, and return the path.

    A file with other contents may have been edited, so it is kept, and the name gets a number.
    """
    names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    paths = (out / f"{name}.yaml" for name in names)
    path = next(path for path in paths if not path.exists() or path.read_bytes() == text.encode())
    write_text(path, text)
    return path


def _find_group_files(group: str, components: list[str]) -> list[str] | str:
    """The group's files that yield `components`, or `none` if they must be written out in full."""
    if components:
        with suppress(Refusal), translate_hydra_errors([], compose_config):
            if list(compose_config([f"{group}={format_value(components)}"])[group]) == components:
                return components
    return "none"


def _compose_options(overrides: Sequence[str]) -> dict[str, Any]:
    """Unresolved, so that `auto` and `${...}` keep following the options that they depend on."""
    options = cast(dict[str, Any], OmegaConf.to_container(compose_config(overrides)))
    return {key: value for key, value in options.items() if key not in ("hydra", *COMMAND_OPTIONS)}


def _diff_options(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of `after` that are new or changed, recursively."""
    changes = {}
    for key, value in after.items():
        if key not in before or before[key] != value:
            is_nested = isinstance(value, dict) and isinstance(before.get(key), dict)
            changes[key] = _diff_options(before[key], value) if is_nested else value
    return changes
