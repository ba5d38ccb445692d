"""The files and targets of an image data set, before any file is decoded."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

SPLIT_ALIASES = {"train": "train", "val": "val", "test": "test"}
SPLIT_ALIASES |= {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")


class LabeledImages(NamedTuple):
    """One split: its files, their targets as in `Samples.y`, and optionally their group IDs."""

    paths: list[Path]
    y: NDArray[Any]
    groups: NDArray[Any] | None = None


@dataclass(frozen=True)
class ImageListing:
    """The `splits` by name (`train`, `val`, `test`). The other fields are those of `Source`."""

    splits: dict[str, LabeledImages]
    classes: tuple[str, ...] | None
    task: str = "auto"
    left_out: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class LabelOptions:
    """The arguments of `image_folder` that apply to label files."""

    labels: str | Path | Mapping[str, str | Path] | bool | None = None
    image_column: str | int | None = None
    target: Any = None
    group: str | int | None = None
    columns: Mapping[str | int, str] | None = None
    missing: Any = None
    encoding: str | None = None
    sheet: str | None = None


def find_split_name(text: str) -> str | None:
    """Return the split that a word of `text` names, as in `seg_train` or `TestSet`."""
    words = [text, *re.findall("[A-Z]?[a-z]+|[A-Z]+", text)]
    return next(filter(None, (SPLIT_ALIASES.get(word.lower()) for word in words)), None)


def find_tables(root: Path, pattern: str = "*") -> list[Path]:
    """Return the possible label files that match `pattern`: tables, except sample submissions."""
    return sorted(
        path
        for path in root.glob(pattern)
        if path.suffix.lower() in TABLE_SUFFIXES
        and "submission" not in path.name.lower()
        and not any(part.startswith((".", "~$", "__")) for part in path.relative_to(root).parts)
    )
