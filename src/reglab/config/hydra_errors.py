"""Translating Hydra's exceptions into one-line refusals that state the remedy."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import yaml
from hydra import errors
from hydra.core.override_parser.types import Override, OverrideType, ValueType
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from reglab.config.overrides import create_parser
from reglab.errors import Refusal, suggest_name
from reglab.storage.options import GROUPS, MULTIPLE_GROUPS

ConfigComposer = Callable[[list[str]], DictConfig]

LAUNCHER_REQUIREMENTS = {
    "ray": "the extra reglab[ray], under Python 3.14 while Ray has no build for 3.15: "
    "pip install hydra-ray-launcher",
    "submitit_slurm": "the extra reglab[slurm]: pip install hydra-submitit-launcher",
    "submitit_local": "the extra reglab[slurm]: pip install hydra-submitit-launcher",
}


@contextmanager
def translate_hydra_errors(
    overrides: Sequence[str], compose: ConfigComposer, is_sweep: bool = False
) -> Iterator[None]:
    """Raise the block's Hydra, OmegaConf and YAML errors as a `Refusal`.

    Args:
        overrides: The overrides that the block composes, to identify the invalid one.
        compose: A function from overrides to a config, to list the valid option names.
        is_sweep: Whether Hydra runs with `-m`, which allows several values in an override.
    """
    try:
        yield
    except (errors.HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise Refusal(_format_hydra_error(error, overrides, compose, is_sweep)) from error


def _format_hydra_error(
    error: Exception, overrides: Sequence[str], compose: ConfigComposer, is_sweep: bool
) -> str:
    if isinstance(error, errors.OverrideParseException):
        return f"cannot parse {error.override}: write option=value, with no space inside a list"
    if isinstance(error, errors.MissingConfigException) and error.missing_cfg_file:
        group, _, choice = error.missing_cfg_file.rpartition("/")
        if group == "hydra/launcher" and choice in LAUNCHER_REQUIREMENTS:
            return f"this launcher needs {LAUNCHER_REQUIREMENTS[choice]}"
        suggestion = f": {suggest_name(choice, error.options)}" if error.options else ""
        return f"{group} has no choice called {choice}{suggestion}"
    if isinstance(error, errors.ConfigCompositionException):
        parsed = list(map(create_parser(), overrides))
        for override in parsed:
            is_ambiguous = override.value_type is ValueType.SIMPLE_CHOICE_SWEEP and not is_sweep
            if is_ambiguous and not override.is_hydra_override():
                return _format_sweep_hint(str(override.input_line))
        choices = [line for line in overrides if line.partition("=")[0] in GROUPS]
        if key := _find_unknown_key(error, parsed, choices, compose):
            suggestion = suggest_name(key, _collect_option_names(choices, compose))
            return f"no option is called {key}: {suggestion}"
    return " ".join(f"{error} {error.__cause__ or ''}".split())


def _format_sweep_hint(override: str) -> str:
    key, _, values = override.partition("=")
    hint = f"{override} has several values: add -m to sweep over them"
    if key in ("dropout", "hidden"):
        return f"{hint}, or write {key}=[{values}] for one per layer"
    is_list = key in (*MULTIPLE_GROUPS, "shift")
    return f"{hint}, or write {key}=[{values}] for all" if is_list else hint


def _find_unknown_key(
    error: Exception, overrides: Sequence[Override], choices: list[str], compose: ConfigComposer
) -> str | None:
    """Return an overridden key that is missing from the config of the group `choices`, if any."""
    keys = [item.key_or_group for item in overrides if item.type is OverrideType.CHANGE]
    if isinstance(cause := error.__cause__, ConfigAttributeError | ConfigKeyError):
        # `full_key` ends at the first missing component: it is `dta` for `dta.noise=1`.
        return next((key for key in keys if key.startswith(f"{cause.full_key}.")), cause.full_key)
    # The error has no cause if the key is a directory in `conf/` that no defaults list uses.
    with suppress(errors.HydraException):
        config = compose(choices)
        known_keys = {*config, *config.hydra.runtime.choices}
        return next((key for key in keys if key.isidentifier() and key not in known_keys), None)
    return None


def _collect_option_names(choices: list[str], compose: ConfigComposer) -> set[str]:
    """Return the option names of the default config and of the config of the group `choices`."""
    names = set(GROUPS)
    for overrides in ([], choices):
        with suppress(errors.HydraException):  # a sweep over a group has no single config
            names.update(iterate_keys(OmegaConf.to_container(compose(overrides))))
    return {name for name in names if not (name.startswith("hydra") or name.endswith("_target_"))}


def iterate_keys(node: Any) -> Iterator[str]:
    """Yield the dotted key of every item in nested dicts and lists."""
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        yield str(key)
        if isinstance(value, dict | list):
            yield from (f"{key}.{inner}" for inner in iterate_keys(value))
