"""The values of `shift` and `data.extra_tests`, each of which adds a test set `test_NAME`."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from pydantic import PlainValidator

from reglab.config.field_types import resolve_path
from reglab.errors import suggest_name

MAX_SEVERITIES = {"noise": 10, "blur": 1, "contrast": 1, "rotation": 180, "missing": 1}
NAME_PATTERN = r"\w[\w.-]*"


class Shift(NamedTuple):
    """One item of the option `shift`. A `severity` of None selects the default for the data."""

    corruption: str
    severity: float | None = None

    @property
    def name(self) -> str:
        """The name of its test set, such as `noise` or `noise_0.3`."""
        return self.corruption + ("" if self.severity is None else f"_{self.severity:g}")


def parse_shifts(value: Any) -> list[Shift]:
    """Parse one item or a list of them, each `CORRUPTION` or `CORRUPTION:SEVERITY`."""
    if value in (None, False, "none"):
        return []
    if isinstance(value, Mapping):
        value = [f"{corruption}:{severity}" for corruption, severity in value.items()]
    shifts = [_parse_shift(str(item)) for item in (value if isinstance(value, list) else [value])]
    return list({shift.name: shift for shift in shifts}.values())


def _parse_shift(text: str) -> Shift:
    corruption, has_severity, severity = text.partition(":")
    if not (limit := MAX_SEVERITIES.get(corruption)):
        hint = suggest_name(corruption, MAX_SEVERITIES)
        raise ValueError(f"no corruption is called {corruption}: {hint}")
    if not has_severity:
        return Shift(corruption)
    if not (re.fullmatch(r"\d*\.?\d+(e-?\d+)?", severity) and 0 < float(severity) <= limit):
        raise ValueError(f"the severity of {corruption} must be above 0 and at most {limit}")
    return Shift(corruption, float(severity))


def parse_test_paths(value: Any) -> dict[str, str]:
    """Return absolute paths by name, from a mapping or from a list of [name, path] pairs."""
    pairs = list(map(list, value.items())) if isinstance(value, Mapping) else value or []
    if not (isinstance(pairs, list) and all(isinstance(p, list) and len(p) == 2 for p in pairs)):
        raise ValueError("must be a mapping such as {NAME:PATH}")
    paths: dict[str, str] = {}
    for key, path in pairs:
        if not re.fullmatch(NAME_PATTERN, name := str(key)):
            raise ValueError(f"the name {name!r} may contain only letters, digits, _, . and -")
        if name in paths:
            raise ValueError(f"the name {name} is used twice")
        if type(path) not in (str, int) or path == "":
            raise ValueError(f"{name} must have a path")
        paths[name] = str(resolve_path(path))
    return paths


Shifts = Annotated[list[Shift], PlainValidator(parse_shifts)]
TestPaths = Annotated[dict[str, str], PlainValidator(parse_test_paths)]
