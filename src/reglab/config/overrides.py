"""Command-line overrides: quoting them for Hydra's grammar, and expanding sweeps into jobs."""

import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString

from reglab.errors import Refusal
from reglab.storage.options import MULTIPLE_GROUPS, SINGLE_GROUPS

COLUMN_OPTIONS = [
    f"data.{name}"
    for name in ("target", "drop", "categorical", "numeric", "group", "time", "missing", "sheet")
] + ["data.image_column"]
MAX_JOBS = 10_000
SWEPT_TESTS_MESSAGE = "data.extra_tests cannot be swept: give all sets as {NAME:PATH,NAME:PATH}"
OverrideParser = Callable[[str], Override]


def create_parser(loader: ConfigLoader | None = None) -> OverrideParser:
    """Return a cached function that parses one override. `glob(*)` requires `loader`."""
    grammar = OverridesParser.create(loader)
    # Unlike `parse_override`, `parse_overrides` names the invalid override in its errors.
    return cache(lambda line: grammar.parse_overrides([line])[0])


def expand_sweep(
    parse: OverrideParser,
    arguments: Sequence[str],
    grid: Mapping[str, str],
    ablations: Mapping[str, str],
) -> list[list[str]]:
    """Return the overrides of each job of a sweep.

    Args:
        parse: The result of `create_parser`.
        arguments: The command's overrides. They replace the values of the same keys in `grid` and
            in `ablations`.
        grid: Sweep expressions by option (`hydra.sweeper.params`), whose Cartesian product is run.
        ablations: Sweep expressions by option (`hydra.sweeper.alone`). Each grid point runs once
            with none of them, and once with each single value.
    """
    lines = [f"{key}={values}" for key, values in {**grid, **ablations}.items()]
    overrides = map(parse, [*lines, *arguments])
    axes = {item.get_key_element().lstrip("+"): _expand_override(item) for item in overrides}
    if len(axes.get("experiment", [])) > 1:
        raise Refusal("experiment cannot be swept, as each has its own sweep: run them in turn")
    variants = [[], *([value] for key in ablations for value in axes.pop(key.lstrip("+")))]

    job_count = len(variants) * math.prod(map(len, axes.values()))
    if not 0 < job_count <= MAX_JOBS:
        raise Refusal(f"this sweep has {job_count:,} jobs; it may have from 1 to {MAX_JOBS:,}")
    return [[*job, *variant] for variant in variants for job in itertools.product(*axes.values())]


def _expand_override(override: Override) -> list[str]:
    if not override.is_sweep_override():
        return [str(override.input_line)]
    if not override.is_discrete_sweep():
        raise Refusal(f"{override.input_line}: a sweep takes lists; `reglab tune` takes intervals")
    values = list(itertools.islice(override.sweep_string_iterator(), MAX_JOBS + 1))
    if len(values) > MAX_JOBS:
        raise Refusal(f"{override.input_line} has more than {MAX_JOBS:,} values, the limit")
    return [f"{override.get_key_element()}={value}" for value in values]


def is_group_argument(override: str) -> bool:
    """Return whether `override` changes an argument of a single-choice group: `module.alpha=1`."""
    group, dot, _ = override.partition("=")[0].partition(".")
    return bool(dot) and group in SINGLE_GROUPS


def defer_group_arguments(overrides: Sequence[str]) -> list[str]:
    """Rewrite each fixed argument of a group that may be swept as a sweep with one value.

    Hydra applies a fixed override to the group's default choice before it expands a sweep, and
    fails if that choice lacks the argument.
    """
    parse = create_parser()
    parsed = {line: parse(line) for line in overrides}
    swept = {item.key_or_group for item in parsed.values() if item.is_sweep_override()}
    if any(item.key_or_group == "experiment" for item in parsed.values()):
        swept |= set(SINGLE_GROUPS) - {item.key_or_group for item in parsed.values()}

    def defer_override(line: str) -> str:
        key, _, value = line.partition("=")
        is_deferred = is_group_argument(line) and key.partition(".")[0] in swept
        return (
            f"{key}=choice({value})"
            if is_deferred and value and not parsed[line].is_sweep_override()
            else line
        )

    return list(map(defer_override, overrides))


def quote_string(text: str) -> str:
    """Return `text` as a quoted string in Hydra's grammar."""
    return QuotedString(text, Quote.single).with_quotes()


def normalize_override(argument: str) -> str:
    """Rewrite a command-line argument so that Hydra parses it as the user means it.

    Paths and column names are quoted, because they may contain `~`, accents or brackets, which
    Hydra rejects in unquoted values. `~` and `None` become null.
    """
    key, equals, value = argument.partition("=")
    if key.startswith("optimizer.groups"):  # no built-in optimiser has the key, so it must be added
        return f"++{argument}"
    if key.lstrip("+").startswith("data.extra_tests."):  # likewise
        path = value if value.startswith(("'", '"')) else quote_string(value)
        return f"++{key.lstrip('+')}={path}"
    if key.startswith("-") or not equals or value == "null" or value.startswith(("'", '"')):
        return argument
    if key == "out" or (key == "experiment" and value.endswith(".yaml")):
        return f"{key}={quote_string(value)}"
    if key.lstrip("+") in COLUMN_OPTIONS and value not in ("~", "None"):
        return f"{key}={_quote_columns(value)}"
    if key.lstrip("+") == "data.columns" and re.fullmatch(r"\{.*\}", value):
        return f"{key}={_quote_column_types(value)}"
    if key.lstrip("+") == "data.extra_tests" and re.fullmatch(r"\{.*\}", value):
        return f"{key}={_quote_test_paths(value)}"
    if key.lstrip("+") in ("data.root", "data.test"):
        paths = [value] if Path(value).expanduser().exists() else value.split(",")
        return f"{key}={','.join(map(quote_string, paths))}"
    if key.startswith("schedule."):  # `schedule` is empty by default, so the key must be added
        return f"++{argument}"
    if key in MULTIPLE_GROUPS and value in ("[]", "~"):
        return f"{key}=none"
    return f"{key}=null" if value in ("~", "None") else argument


def _quote_columns(text: str) -> str:
    """Quote each column name in `text`. Commas and square brackets keep their meaning."""
    if ("'" in text and re.search(r"[\[,]\s*'", text)) or '"' in text or text.startswith("choice("):
        return text
    is_list = text.startswith("[")

    def quote_name(match: re.Match[str]) -> str:
        name = match[0].strip()
        return name if re.fullmatch(r"-?\d+|null|true|false|False|", name) else quote_string(name)

    return re.sub(r"[^\[\],]+" if is_list else r"([^,(]|\([^)]*\)?)+", quote_name, text)


def _quote_column_types(text: str) -> str:
    """Rewrite `{Body Mass (g):number}` as a list of pairs, as Hydra cannot quote mapping keys."""

    def quote_mapping(mapping: re.Match[str]) -> str:
        entries = re.findall(r"\s*(.+?)\s*:\s*([^,:]*?)\s*(?:,|$)", mapping[1])
        pairs = [list(map(_strip_quotes, entry)) for entry in entries]
        items = [[int(key) if re.fullmatch(r"-?\d+", key) else key, value] for key, value in pairs]
        return to_hydra(items) if items or not mapping[1].strip() else quote_string(mapping[0])

    return re.sub(r"\{(.*?)\}(?=,\{|$)", quote_mapping, text)


def _quote_test_paths(text: str) -> str:
    """Rewrite `{site:~/é, 2.csv}` as a list of pairs. Only a comma before `NAME:` ends a path."""
    if "},{" in text:
        raise Refusal(SWEPT_TESTS_MESSAGE)
    pattern = r"""\s*([^:]*?)\s*:\s*('[^']*'|"[^"]*"|.*?)\s*(?:,(?=[^,:/\\]*:)|$)"""
    if not (entries := re.findall(pattern, text[1:-1])) and text[1:-1].strip():
        return quote_string(text)
    return to_hydra([list(map(_strip_quotes, entry)) for entry in entries])


def _strip_quotes(text: str) -> str:
    return re.sub(r"^(['\"])(.*)\1$", r"\2", text)


def to_hydra(value: Any) -> str:
    """Serialise a Python value in Hydra's override grammar."""
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{to_hydra(inner)}" for key, inner in value.items()) + "}"
    if hasattr(value, "tolist"):  # NumPy values and pandas series
        value = value.tolist()
    if isinstance(value, list | tuple):
        return f"[{','.join(map(to_hydra, value))}]"
    if isinstance(value, str | Path):
        return quote_string(str(value))
    return "null" if value is None else str(value)
