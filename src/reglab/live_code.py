"""Digests of code without a source file: the definitions in a notebook or in the main script.

Results store these digests, so the output of `to_primitive` must not change.
"""

import inspect
import math
import pickle
import re
import sys
import zlib
from argparse import Namespace
from collections.abc import Iterable
from types import CodeType, SimpleNamespace
from typing import Any

MAIN_MODULE = "__main__"


def get_definitions(targets: Iterable[str]) -> dict[str, Any]:
    """Return the objects in the main module that the import paths `targets` name, by name."""
    names = [path.split(".")[1] for path in targets if path.startswith(f"{MAIN_MODULE}.")]
    namespace = vars(sys.modules[MAIN_MODULE])
    return {name: namespace[name] for name in sorted(names) if name in namespace}


def hash_value(value: Any) -> str:
    """Return a checksum of `to_primitive(value)` as eight hexadecimal digits."""
    return f"{zlib.crc32(repr(to_primitive(value)).encode()):08x}"


def to_primitive(value: Any, ancestors: tuple[int, ...] = ()) -> Any:
    """Convert `value` to scalars and lists that identify it in a config.

    A function is identified by its bytecode and by the data and main-module definitions that it
    reads. A class of the main module is identified by its members and bases.

    Args:
        value: Any object.
        ancestors: The ids of the objects that contain `value`, to break reference cycles.
    """
    is_finite_float = type(value) is float and math.isfinite(value)
    if is_finite_float or type(value) in (bool, int, str, type(None)):
        return value
    if id(value) in ancestors:
        return None
    lineage = (*ancestors, id(value))
    if isinstance(value, list | tuple):
        return [to_primitive(item, lineage) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((to_primitive(item, ancestors) for item in value), key=repr)
    if _is_array(value):  # its repr omits all but a few values
        return f"array {zlib.crc32(pickle.dumps(value.tolist(), protocol=5)):08x}"
    if inspect.iscode(value):
        return to_primitive([value.co_code, value.co_names, value.co_consts], ancestors)
    if inspect.isfunction(value):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        global_values = [value.__globals__.get(name) for name in _collect_names(value.__code__)]
        inputs = list(filter(_is_dependency, [*cells, *(value.__defaults__ or ()), *global_values]))
        return f"{value.__name__} {hash_value(to_primitive([value.__code__, inputs], lineage))}"
    if inspect.isclass(value) and value.__module__ == MAIN_MODULE:
        members = [x for name, x in vars(value).items() if name == "__init__" or name[:2] != "__"]
        members = [getattr(member, "__func__", member) for member in members]
        return to_primitive([list(filter(_is_dependency, members)), value.__bases__], lineage)
    if isinstance(value, dict) or _is_record(value):
        items = value.items() if isinstance(value, dict) else vars(value).items()
        return to_primitive(list(items), lineage)
    return re.sub(r" at 0x\w+", "", repr(value))


def _collect_names(code: CodeType) -> list[str]:
    nested = filter(inspect.iscode, code.co_consts)
    return [*code.co_names, *(name for child in nested for name in _collect_names(child))]


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "tolist") and not inspect.isclass(value)


def _is_record(value: Any) -> bool:
    """Whether `value` holds settings: a namespace, or an instance of a main-module class."""
    is_from_main = type(value).__module__ == MAIN_MODULE and hasattr(value, "__dict__")
    return is_from_main or isinstance(value, SimpleNamespace | Namespace)


def _is_dependency(value: Any) -> bool:
    """Whether `value` is data or main-module code, and so enters the digest of its reader."""
    if inspect.isfunction(value) or inspect.isclass(value):
        return bool(value.__module__ == MAIN_MODULE)
    is_data = isinstance(value, int | float | str | list | tuple | set | frozenset | dict | range)
    return is_data or _is_array(value) or _is_record(value)
