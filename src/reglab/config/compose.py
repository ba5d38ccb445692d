"""Composing overrides and YAML files into a validated `Config`, with or without `hydra.main`."""

import sys
from collections.abc import Callable, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

from reglab.config import yaml_files
from reglab.config.hydra_errors import iterate_keys, translate_hydra_errors
from reglab.config.overrides import OverrideParser, create_parser, is_group_argument, quote_string
from reglab.config.regularizers import REGULARIZERS
from reglab.config.schema import CONF_DIRECTORY, TABLE_TARGET, Config, format_validation_error
from reglab.errors import Refusal, suggest_name
from reglab.storage.options import GROUPS, SINGLE_GROUPS, format_value


def _select_if_table(table_value: Any, other_value: Any, *, _root_: DictConfig) -> Any:
    return table_value if _root_.data._target_ == TABLE_TARGET else other_value


def format_sweep_values() -> dict[str, str]:
    """Return the `sweep_values` of each regulariser that has any, as a sweep such as `0.1,0.3`."""
    specs = [spec for spec in REGULARIZERS.values() if spec.sweep_values]
    return {spec.option: ",".join(map(format_value, spec.sweep_values)) for spec in specs}


OmegaConf.register_new_resolver("values_to_try", format_sweep_values, replace=True)
OmegaConf.register_new_resolver("on_a_table", _select_if_table, replace=True)
OmegaConf.register_new_resolver("unless", lambda other, value: 0 if other else value, replace=True)
OmegaConf.register_new_resolver("if", lambda other, value: value if other else 0, replace=True)


def register_project(project: Path) -> list[str]:
    """Make the modules in `project` importable, and return the overrides that add its `conf/`."""
    if str(project) not in sys.path:
        sys.path.append(str(project))
    conf = project / "conf"
    return [f"hydra.searchpath=[{quote_string(f'file://{conf}')}]"] if conf.is_dir() else []


def compose_config(overrides: Sequence[str], project: Path | None = None) -> DictConfig:
    """Return the unvalidated config, including its `hydra` node.

    Args:
        overrides: Overrides in Hydra's grammar, without sweeps.
        project: The directory with the user's `conf/` and modules. Default: the working directory.
    """
    project = project or Path.cwd()
    search_path = register_project(project)
    previous_hydra, GlobalHydra.instance().hydra = GlobalHydra.instance().hydra, None
    try:
        with (
            yaml_files.patch_config_source(project),
            hydra.initialize_config_dir(str(CONF_DIRECTORY), version_base="1.3"),
        ):
            return hydra.compose("config", [*overrides, *search_path], return_hydra_config=True)
    finally:
        GlobalHydra.instance().hydra = previous_hydra


def compose_configs(jobs: Sequence[Sequence[str]]) -> list[Config]:
    """Return the validated config of each job in `jobs`, where a job is a list of overrides."""
    with translate_hydra_errors(jobs[0] if jobs else [], compose_config):
        jobs = remove_inapplicable_arguments(jobs, compose_config)
        return list(map(ConfigCache(create_parser(), compose_config).get_config, jobs))


def remove_inapplicable_arguments(
    jobs: Sequence[Sequence[str]], compose: Callable[[list[str]], DictConfig]
) -> Sequence[Sequence[str]]:
    """Remove from each job the group arguments, such as `module.alpha=2`, that its choice lacks.

    Jobs that become equal are later planned as one run.

    Args:
        jobs: The overrides of each job of a sweep.
        compose: A function from overrides to a config.

    Raises:
        Refusal: No job's choice has such an argument.
    """
    selections = [tuple(line for line in job if _is_selection(line)) for job in jobs]
    arguments = {
        line: line.partition("=")[0] for job in jobs for line in job if is_group_argument(line)
    }
    if len(set(selections)) < 2 or not arguments:
        return jobs
    keys = {
        selection: set(iterate_keys(OmegaConf.to_container(compose(list(selection)))))
        for selection in dict.fromkeys(selections)
    }
    known_keys = set().union(*keys.values())
    for key in arguments.values():
        if key not in known_keys:
            raise Refusal(f"no option is called {key}: {_suggest_argument(key, known_keys)}")
    return [
        [line for line in job if line not in arguments or arguments[line] in keys[selection]]
        for job, selection in zip(jobs, selections, strict=True)
    ]


def _is_selection(override: str) -> bool:
    """Return whether `override` selects a YAML file that may define a group's arguments."""
    return override.partition("=")[0] in (*SINGLE_GROUPS, "experiment", "debug")


def _suggest_argument(key: str, known_keys: set[str]) -> str:
    group = key.partition(".")[0]
    names = [name for name in known_keys if name.startswith(f"{group}.") and "_target_" not in name]
    return suggest_name(key, names) if names else f"no swept {group} has arguments"


def validate_config(composed: DictConfig, runtime: Any) -> Config:
    """Resolve the interpolations of a composed config, and validate it against the schema.

    Args:
        composed: The config without its `hydra` node.
        runtime: The node `hydra.runtime`, with the search path and the choice in each group.

    Raises:
        Refusal: An option is unknown, or its value is invalid.
    """
    try:
        resolved = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise Refusal(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    options = cast(dict[str, Any], resolved)
    for name in options.keys() - Config.model_fields.keys():
        if f"${{{name}" not in str(composed):  # a custom option must be interpolated somewhere
            raise Refusal(f"no option is called {name}: {suggest_name(name, Config.model_fields)}")
    for group in SINGLE_GROUPS:
        if isinstance(options.get(group), dict):
            options[group]["name"] = runtime.choices.get(group)
    try:
        config = Config.model_validate(options)
        # `monitor` and `data.task` can name a YAML file, although they are not config groups.
        metric = config.monitor.removeprefix("val/")
        if metric not in ("auto", "loss", "acc", *config.metrics):
            options["metrics"] |= {metric: _load_monitored_metric(metric, runtime)}
        elif config.data.task == "auto":
            return config
        if file := _find_group_files(runtime, "task").get(config.data.task):
            options["data"]["task"] = read_yaml(file).get("_target_")
        return Config.model_validate(options)
    except ValidationError as error:
        raise Refusal(format_validation_error(error)) from None


def _load_monitored_metric(name: str, runtime: Any) -> Any:
    files = _find_group_files(runtime, "metrics")
    if name not in files:
        choices = [f"val/{metric}" for metric in ("loss", "acc", *files) if metric != "none"]
        raise Refusal(
            f"monitor=val/{name}: only a metric with a file in conf/metrics can be monitored; "
            + suggest_name(f"val/{name}", choices)
        )
    if not isinstance(component := read_yaml(files[name]).get(name), dict):
        raise Refusal(f"monitor=val/{name}: {files[name]} must hold {name}: {{_target_: ...}}")
    return component


def _find_group_files(runtime: Any, group: str) -> dict[str, Path]:
    roots = [source.path for source in runtime.config_sources if source.schema == "file"]
    return {file.stem: file for root in roots for file in Path(root, group).glob("*.yaml")}


def read_yaml(file: Path) -> dict[str, Any]:
    """Return the content of one YAML file, without composing it or resolving interpolations."""
    with translate_hydra_errors([], compose_config):
        content = OmegaConf.to_container(yaml_files.parse_yaml(yaml_files.read_text(file), file))
    return cast(dict[str, Any], content) if isinstance(content, dict) else {}


class ConfigCache:
    """Composes once for all jobs that differ only in option values, because composing is slow.

    Args:
        parse: The result of `create_parser`.
        compose: A function from overrides to the config with its `hydra` node.
    """

    def __init__(self, parse: OverrideParser, compose: Callable[[list[str]], DictConfig]) -> None:
        self._parse = parse
        self._compose = compose
        self._templates: dict[tuple[str, ...], tuple[DictConfig, Any]] = {}

    def get_config(self, job: Sequence[str]) -> Config:
        """Return the validated config for the overrides in `job`."""
        value_overrides = list(filter(_is_value_override, map(self._parse, job)))
        keys = {override.input_line: override.key_or_group for override in value_overrides}
        cache_key = tuple(keys.get(line, line) for line in job)
        if cache_key not in self._templates:
            composed = self._compose(list(job))
            options = OmegaConf.masked_copy(composed, [str(k) for k in composed if k != "hydra"])
            self._templates[cache_key] = options, composed.hydra.runtime
        template, runtime = self._templates[cache_key]
        config = deepcopy(template)
        for override in value_overrides:
            OmegaConf.update(config, override.key_or_group, override.value())
        return validate_config(config, runtime)


def _is_value_override(override: Override) -> bool:
    """Return whether `override` only sets a value, and leaves the config's structure unchanged."""
    key = override.key_or_group
    is_group = key in GROUPS or key not in Config.model_fields
    is_argument = key.partition(".")[0] in GROUPS and "." in key
    return (
        override.get_key_element() == key  # no +, ~ or @
        and (is_argument or not is_group)
        and not isinstance(override.value(), dict)
    )
