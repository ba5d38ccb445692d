"""`data=arrays`: arrays from an .npz file or from .npy files. Nothing is ever unpickled."""

import math
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from reglab.data.array_files import open_array_files
from reglab.data.canonical import canonicalize_source, to_inputs
from reglab.data.lazy import should_stream
from reglab.data.limits import require_capacity
from reglab.data.memory_maps import stream_arrays
from reglab.data.source import Samples, Source
from reglab.errors import Refusal

ARRAY_NAME_SYNONYMS = {"x": "images|features|inputs", "y": "labels|targets"}
SYNONYM_PATTERN = "|".join(ARRAY_NAME_SYNONYMS.values())
SUFFIX_PATTERNS = {"": "|train|training", "_val": "val|valid|validation|dev", "_test": "test(ing)?"}


def arrays(
    root: str | Path | None,
    task: str = "auto",
    adapt: bool = True,
    group: str | None = None,
    time: str | None = None,
    stream: bool | str = "auto",
) -> Source:
    """Read an .npz file or a directory of .npy files, and return a source in canonical form.

    Args:
        root: The file. It has `x` and `y`, and may have `x_val` and `y_val`, `x_test` and `y_test`.
        task: The task's name, or "auto" to infer it from the values of `y`.
        adapt: Whether to apply the data-dependent rules, which also accept names such as
            `test_images` and use an array called `groups`.
        group: The name of the array that has each sample's group ID.
        time: The name of the array that has each sample's time.
        stream: The option `data.stream`.
    """
    if root is None:
        raise Refusal("data=arrays needs data.root=FILE, an .npz file with the arrays x and y")
    explicit_names = [str(name) for name in (group, time) if name is not None]
    key_names = {}  # the name of the array for each field of `Source`
    if adapt or group:
        stem = "groups" if group is None else str(group)
        key_names = {"groups": stem, "val_groups": f"{stem}_val", "test_groups": f"{stem}_test"}
    if time is not None:
        key_names["times"] = str(time)
    required = ["x", "y", *explicit_names]
    optional = ["x_val", "y_val", "x_test", "y_test", *key_names.values()]
    with _wrap_read_errors(root) as path:
        loaded, unused_names = _load_arrays(path, required, optional, adapt, explicit_names, stream)
        fields: dict[str, Any] = {field: loaded.get(name) for field, name in key_names.items()}
        for field, x, y in ("val", "x_val", "y_val"), ("test", "x_test", "y_test"):
            if (x in loaded) != (y in loaded):
                raise Refusal(f"it has only one of {x} and {y}: give both or neither")
            fields[field] = Samples(loaded[x], loaded[y]) if x in loaded else None
        fields["left_out"] = tuple(f"the array {name!r}" for name in unused_names)
        source = Source(Samples(loaded["x"], loaded["y"]), task=task, adapt=adapt, **fields)
        if isinstance(source.train.x, np.memmap):
            source = stream_arrays(source, True, sorted(path.glob("*.npy")) or [path])
        return canonicalize_source(source)


def read_inputs(path: str | Path) -> NDArray[Any]:
    """Read the `x` of an .npz file, or the array of an .npy file, converted as for training."""
    with _wrap_read_errors(path) as file:
        if file.suffix.lower() == ".npy":
            x: NDArray[Any] = npy.open_memmap(file, mode="r")
            require_capacity(len(np.atleast_1d(x)), _estimate_bytes(x.shape, x.dtype), "loading it")
        else:
            x = _load_arrays(file, required=["x"])[0]["x"]
        x = to_inputs(x, "x", np.promote_types(x.dtype, np.float32))
        return np.require(x, requirements=["C", "W"])


@contextmanager
def _wrap_read_errors(file: str | Path) -> Iterator[Path]:
    """Yield the expanded path, and convert read errors to a `Refusal` that names it."""
    path = Path(file).expanduser()
    try:
        yield path
    except Refusal as refusal:
        raise Refusal(f"{path}: {refusal}") from None
    except OSError as error:
        raise Refusal(f"cannot read {path} ({error.strerror}): give an .npz file") from error
    except (BadZipFile, EOFError, RuntimeError, ValueError, zlib.error) as error:
        reason, remedy = str(error).partition("\n")[0], "write it with numpy.savez(file, x=x, y=y)"
        raise Refusal(f"cannot read {path} ({reason}): {remedy}") from error


def _load_arrays(
    path: Path,
    required: Sequence[str],
    optional: Sequence[str] = (),
    adapt: bool = True,
    explicit_names: Sequence[str] = (),
    stream: bool | str = False,
) -> tuple[dict[str, NDArray[Any]], list[str]]:
    """Return the requested arrays by canonical name, and the stored names of all other arrays.

    The inputs are memory maps if they are to be streamed, and can be.
    """
    with open_array_files(path) as files:
        stored = list(files)
        names = _map_names(stored, adapt, explicit_names)
        members = dict(zip(map(names.get, stored), files.values(), strict=True))
        for name in required:
            if name not in members:
                raise Refusal(f"it needs an array called {name}, and has only {stored}")
        selected = {name: members[name] for name in (*required, *optional) if name in members}
        for name in selected:
            if len(candidates := [other for other in stored if names.get(other) == name]) > 1:
                raise Refusal(f"each of {candidates} could be {name}: keep one of them")

        headers = {name: file.read_header() for name, file in selected.items()}
        sample_count = max(math.prod(shape[:1]) for shape, _ in headers.values())
        sizes = {name: _estimate_bytes(*header) for name, header in headers.items()}
        byte_count = sum(sizes.values())
        inputs = {key: file for key, file in selected.items() if key in ("x", "x_val", "x_test")}
        is_mappable = all(file.offset is not None for file in inputs.values())
        if is_mappable and should_stream(stream, byte_count, is_fast_to_read=path.is_dir()):
            require_capacity(sample_count, byte_count - sum(sizes[k] for k in inputs), "loading y")
            loaded = {name: file.map_array() for name, file in inputs.items()}
        elif stream is True:
            raise Refusal("data.stream=true needs uncompressed arrays: write them with numpy.savez")
        else:
            require_capacity(sample_count, byte_count, "loading it")
            loaded = {}
        loaded |= {name: file.read_array() for name, file in selected.items() if name not in loaded}
        return loaded, [name for name in stored if names.get(name) not in loaded]


def _map_names(stored: list[str], adapt: bool, explicit_names: Sequence[str]) -> dict[str, str]:
    """Map each stored array name to its canonical name.

    A synonym is omitted if the file also has the plain name: beside `y`, an array called `labels`
    holds something else, such as the class names.
    """
    patterns = ARRAY_NAME_SYNONYMS | {"groups": "group"}
    patterns |= {name: re.escape(_fold_name(name)) for name in explicit_names}
    names = {name: _canonicalize_name(name, adapt, patterns) for name in stored}
    plain = {name: names[name] for name in stored if not re.search(SYNONYM_PATTERN, name.lower())}
    return {name: names[name] for name in stored if names[name] not in plain.values()} | plain


def _canonicalize_name(name: str, adapt: bool, patterns: Mapping[str, str]) -> str:
    """Convert other tools' names, such as `X_train` and `test_images`, to `x` and `x_test`."""
    if name in patterns:
        return name
    if not adapt:
        return re.sub("_valid(ation)?$", "_val", name.lower().removesuffix("_train"))
    for stem, synonyms in patterns.items():
        role = f"({re.escape(stem)}|{synonyms})"
        for suffix, split in SUFFIX_PATTERNS.items():
            if re.fullmatch(f"{role}({split})|({split}){role}", _fold_name(name)):
                return stem + suffix
    return name


def _fold_name(name: str) -> str:
    return re.sub("[-_ .]", "", name.lower())


def _estimate_bytes(shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
    """Return the size of an array, plus that of its float32 copy if it needs one."""
    is_canonical = dtype == np.float32 or (dtype == np.uint8 and len(shape) in (3, 4))
    return math.prod(shape) * (dtype.itemsize + (0 if is_canonical else 4))
