"""Restrict the code that a stored run can import to what trusted YAML files already name.

The trusted files are those in reglab's `conf/` and in the `conf/` of the user's project.
"""

import inspect
import pkgutil
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from reglab.config.compose import read_yaml, register_project
from reglab.config.schema import CONF_DIRECTORY, Component
from reglab.config.targets import has_nested_target
from reglab.errors import Refusal
from reglab.files import is_library_path
from reglab.inference.run_lookup import FinishedRun
from reglab.storage.options import MULTIPLE_GROUPS
from reglab.training.components import wrap_option_errors


def authorize_target(run: FinishedRun, group: str, target: str) -> list[dict[str, Any]]:
    """Make `target` importable, or raise `Refusal` if it is not trusted.

    Call this before importing `target`, because an import executes the module.

    Args:
        run: The run whose stored config names `target`.
        group: The config group, such as `model` or `data`.
        target: The value of `_target_`.

    Returns:
        The entries in `conf/GROUP` that name `target`.
    """
    # A project inside the run's directory came with the run, so it is not trusted.
    has_project = not run.project.is_relative_to(run.requested_path)
    entries = list(_iterate_entries(CONF_DIRECTORY, group))
    if has_project:
        entries += _iterate_entries(run.project / "conf", group)
    entries = [entry for entry in entries if entry.get("_target_") == target]
    if not entries:
        raise Refusal(
            f"{run.directory.path} requires {target!r}, which no file in conf/{group} names: "
            "run the command in the project that trained it, or pass that directory as --project"
        )
    if target.startswith("reglab."):
        return entries
    if has_project:
        register_project(run.project)
    for file in _iterate_module_files(target):
        if file.is_relative_to(run.requested_path):
            raise Refusal(f"{file} is inside the run directory, from which reglab imports no code")
    return entries


def authorize_component(run: FinishedRun, group: str, component: Component) -> None:
    """Authorise a component's target, and each of its arguments that could name more code.

    Such an argument must have the same value in a trusted file. It is either a nested `_target_`
    or a string passed to a library function: those of `torch.hub.load` select code to download
    and run.
    """
    entries = authorize_target(run, group, component.target)
    with wrap_option_errors(group):
        factory = pkgutil.resolve_name(component.target)
    is_loader = inspect.isfunction(factory) and is_library_path(factory.__code__.co_filename)
    for name, value in component.arguments.items():
        can_name_code = has_nested_target({name: value}) or (is_loader and isinstance(value, str))
        if can_name_code and all(entry.get(name) != value for entry in entries):
            raise Refusal(
                f"{run.directory.path} calls {component.target} with {name}={value!r}, "
                f"which no file in conf/{group} sets: add such a file if you trust that value"
            )


def _iterate_entries(conf_directory: Path, group: str) -> Iterator[dict[str, Any]]:
    for content in map(read_yaml, (conf_directory / group).rglob("*.yaml")):
        members = content.values() if group in MULTIPLE_GROUPS else [content, content.get(group)]
        yield from (member for member in members if isinstance(member, dict))


def _iterate_module_files(target: str) -> Iterator[Path]:
    """Yield the file of each package and module in `target`, outermost first.

    `find_spec` imports a submodule's parent, so each file is yielded before the next look-up.
    """
    names = re.split("[.:]", target)
    for depth in range(1, len(names)):
        spec = find_spec(".".join(names[:depth]))
        if spec and spec.has_location:
            yield Path(str(spec.origin)).resolve()
        if not (spec and spec.submodule_search_locations):
            return
