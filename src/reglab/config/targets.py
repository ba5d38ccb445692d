"""Listing the import paths that a config refers to."""

from collections.abc import Iterator, Mapping
from typing import Any

from reglab.config.regularizers import REGULARIZERS


def iterate_targets(config: Mapping[str, Any]) -> Iterator[str]:
    """Yield the import path of every class and function that affects a run's result.

    These are the `_target_`s at any depth, a custom task, custom schedule functions and the
    enabled regularisers. Loggers are excluded.

    Args:
        config: The output of `Config.to_dict`, or a subset of its keys.
    """
    yield from _walk_targets({key: value for key, value in config.items() if key != "logger"})
    paths = [config.get("data", {}).get("task"), *config.get("schedule", {}).values()]
    yield from (path for path in paths if isinstance(path, str) and "." in path)
    for option, spec in REGULARIZERS.items():
        if config.get(option):
            yield from filter(None, [spec.target, spec.network_wrapper, spec.schedule_wrapper])


def _walk_targets(node: Any) -> Iterator[str]:
    if isinstance(node, Mapping) and isinstance(node.get("_target_"), str):
        yield node["_target_"]
    if isinstance(node, Mapping | list):
        for child in node.values() if isinstance(node, Mapping) else node:
            yield from _walk_targets(child)


def has_nested_target(node: Any) -> bool:
    """Whether a config node has the key `_target_` at any depth."""
    if isinstance(node, Mapping):
        return "_target_" in node or any(map(has_nested_target, node.values()))
    return isinstance(node, list | tuple) and any(map(has_nested_target, node))
