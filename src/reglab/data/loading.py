"""Calling the source function that the `data` options name, and validating its result."""

import inspect
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import hydra

from reglab.config.schema import SPLIT_OPTIONS
from reglab.config.targets import has_nested_target
from reglab.data.canonical import canonicalize_source
from reglab.data.duplicates import find_duplicates
from reglab.data.generators import find_generators, preserve_states, seed_generators
from reglab.data.lazy import LazyArray
from reglab.data.memory_maps import stream_arrays
from reglab.data.scanning import Scanner
from reglab.data.source import Source
from reglab.errors import Refusal, format_error

SHARED_OPTIONS = ("task", "adapt", "group", "time", "compatibility", "stream")
RESERVED_KEYS = ("name", "_target_", "extra_tests", *SHARED_OPTIONS, *SPLIT_OPTIONS)
CANONICAL_TARGETS = ("reglab.data.arrays.arrays",)  # they call `canonicalize_source` themselves


def load_source(options: Mapping[str, Any], seed: int, scanner: Scanner | None = None) -> Source:
    """Call `options["_target_"]`, and return its source in canonical form, with `duplicates` set.

    Args:
        options: The `data` section of a config.
        seed: The run's seed, for a source function that has a `seed` parameter.
        scanner: Reads data sets and streamed inputs once.
    """
    function, arguments = resolve_source_call(options, seed)
    target, scanner = options["_target_"], scanner or Scanner()
    name, stream = options.get("name", target), options.get("stream", "auto")
    source = _create_source(function, arguments, options, scanner)
    if (task := options.get("task", "auto")) != "auto":
        source = replace(source, task=task)
    if (group := options.get("group", "auto")) is False:
        source = replace(source, groups=None, val_groups=None, test_groups=None)
    source = replace(
        source,
        adapt=bool(options.get("adapt", True)),
        times=None if options.get("time") is False else source.times,
        compatibility=options.get("compatibility"),
        groups_near_duplicates=group is not None and group is not False,
    )
    with _prefix_refusals(name):
        source = stream_arrays(source, stream)
        if target not in CANONICAL_TARGETS:
            source = canonicalize_source(source)
        for split_name, (x, _) in source.get_sets().items():
            if isinstance(x, LazyArray) and x.reader.scan.hashes is None:
                x.reader.scan = scanner.scan_reader(x.reader, split_name)
    return replace(source, duplicates=find_duplicates(source))


def _create_source(
    function: Callable[..., Any],
    arguments: dict[str, Any],
    options: Mapping[str, Any],
    scanner: Scanner,
) -> Source:
    """Call `function`, and convert its result unless that is a `Source`.

    Torch data sets are created under a fixed seed, and without the run's, so that their own random
    split is the same in every run. That takes a second call if the first depended on either.
    """
    name, generators = options.get("name", options["_target_"]), find_generators()
    with preserve_states(generators) as find_advanced:
        value = _call_function(function, arguments, name)
        if isinstance(value, Source):
            return value
        may_be_random = find_advanced() or len(find_generators()) > len(generators)

    from reglab.data.datasets import convert_datasets  # imports torch, which is slow

    specific = {
        k: x for k, x in arguments.items() if not _is_replaced_default(function, k, options)
    }
    stream, adapt = options.get("stream", "auto"), bool(options.get("adapt", True))
    with preserve_states(generators := find_generators()):
        if may_be_random or len(specific) < len(arguments):
            seed_generators(generators, "source")
            del value  # frees its memory first
            value = _call_function(function, specific, name)
        seed_generators(generators, "setup")
        with _prefix_refusals(name):
            return convert_datasets(value, scanner, stream, adapt)


def _is_replaced_default(
    function: Callable[..., Any], key: str, options: Mapping[str, Any]
) -> bool:
    """Whether `key` is an optional argument that reglab gave, and not the source's YAML file."""
    if key in options and key not in RESERVED_KEYS:
        return False
    return inspect.signature(function).parameters[key].default is not inspect.Parameter.empty


def _call_function(function: Callable[..., Any], arguments: dict[str, Any], name: str) -> Any:
    """Nested `_target_`s, such as a data set's transforms, are instantiated first."""
    if not (isinstance(function, type) or has_nested_target(arguments)):
        return function(**arguments)
    try:
        return function(**hydra.utils.instantiate(arguments, _convert_="all"))
    except Exception as error:  # from a constructor
        raise Refusal(f"data={name}: {format_error(error.__cause__ or error)}") from error


@contextmanager
def _prefix_refusals(name: str) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise Refusal(f"data={name}: {refusal}") from refusal.__cause__


def resolve_source_call(
    options: Mapping[str, Any], seed: int
) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Return the function that `options["_target_"]` names, and its keyword arguments.

    These are the source's specific options, plus any of `seed`, `train_size` and `SHARED_OPTIONS`
    that are set and that the function has a parameter for.
    """
    target = options.get("_target_")
    name = options.get("name", target)
    try:
        function = pkgutil.resolve_name(str(target))
        signature = inspect.signature(_accept_keywords if function is dict else function)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise Refusal(f"data._target_={target} must name a function or a class: {error}") from error

    arguments = {key: value for key, value in options.items() if key not in RESERVED_KEYS}
    optional = {"seed": seed} | {key: options.get(key) for key in ("train_size", *SHARED_OPTIONS)}
    for key, value in optional.items():
        parameter, is_column = signature.parameters.get(key), key in ("group", "time")
        if parameter and isinstance(function, type) and parameter.default is not parameter.empty:
            parameter = None  # a data set's argument has a meaning of its own
        is_set = value not in (None, "auto") and not (is_column and value is False)
        if parameter and is_column and parameter.default == "auto":  # the source can infer it
            arguments[key] = None if value is False else value
        elif parameter and is_set:
            arguments.setdefault(key, value)
        elif is_column and is_set:
            raise Refusal(f"data.{key}={value}: data={name} has no {key}s to split by")
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise Refusal(f"data={name}: {error}; it takes {', '.join(signature.parameters)}") from None
    return function, arguments


def _accept_keywords(**keywords: Any) -> None:
    """The signature of `dict`, which has none that `inspect` can read."""
