"""Images whose targets are in a table: finding the label files, their columns and their splits."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from reglab.data.image_files import IMAGE_SUFFIXES
from reglab.data.image_index import ImageIndex
from reglab.data.image_listing import (
    SPLIT_ALIASES,
    ImageListing,
    LabeledImages,
    LabelOptions,
    find_split_name,
    find_tables,
)
from reglab.data.schema import Notation
from reglab.data.tables.cells import fold_text
from reglab.data.tables.file_options import FileOptions
from reglab.data.tables.files import read_table
from reglab.data.tables.holdout_columns import read_groups
from reglab.data.tables.inference import ROW_NAMES_HEADER, ColumnInference
from reglab.data.tables.messages import format_names
from reglab.data.tables.reader import TableReader, find_column
from reglab.data.tables.source import collect_overrides, to_list, wrap_file_errors
from reglab.data.tables.targets import infer_targets, read_labels
from reglab.errors import Refusal
from reglab.files import format_count

TARGET_NAMES = ("label", "class", "target", "category")
IMAGE_NAMES = ("id", "image", "image_id", "file", "filename", "file_name", "path")
MIN_PLACEHOLDER_ROWS = 10  # so many rows with one label, in a test file, are taken as unlabelled


@dataclass
class LabelFile:
    """A table that names images.

    Attributes:
        name: Its path for messages, relative to the root if it is inside it.
        split_name: The split that its path or `data.labels` gives, if any.
    """

    path: Path
    name: str
    split_name: str | None
    reader: TableReader
    image_column: str


def list_labeled_images(
    root: Path, options: LabelOptions, task: str, classes: Sequence[str] | None = None
) -> ImageListing | None:
    """Return the images under `root` with the targets that its label files give.

    Args:
        root: The directory with the images, at any depth.
        options: The label files and their columns. What is None is detected.
        task: The value of `data.task`.
        classes: The classes of a trained single-label model, or None to infer the targets.

    Returns:
        None if `options` names no file, and no table under `root` names any of its images.
    """
    index, exclusions, notes = ImageIndex(root), list[str](), list[str]()
    if not (files := _open_label_files(index, options, exclusions)):
        return None
    with wrap_file_errors(files[0].path):
        targets = _select_targets(files[0], options)
    rows: list[pd.DataFrame] = []
    for file in files:
        is_detected = options.labels in (None, True)
        if rows and is_detected and (reason := _explain_missing_labels(file, targets)):
            exclusions.append(f"{file.name}, which {reason}")
            continue
        with wrap_file_errors(file.path):
            reader = file.reader
            names = [find_column(name, list(reader.frame), "data.target") for name in targets]
            if classes and len(names) == 1:
                y: Any = read_labels(reader, names[0], classes)
            else:
                overrides = collect_overrides(list(reader.frame), options.columns, None, None, None)
                inference = ColumnInference(reader, overrides, Notation())
                _, y, classes = infer_targets(inference, names, task, strict=True)
                if y.ndim > 1 and task == "auto":
                    task = "multilabel" if classes else "regression"
            rows.append(_resolve_rows(file, index, options).assign(y=_to_hashable(y)))
        exclusions += [f"in {file.name}, {message}" for message in reader.exclusions]
        notes += [_describe_columns(file, names, options), *reader.notes]

    table = _remove_repeated_rows(pd.concat(rows), exclusions)
    if unlisted := index.splits.keys() - set(table["path"]):
        example = min(unlisted).relative_to(root)
        exclusions.append(f"{format_count(len(unlisted), 'image')} without a label ({example})")
    splits = {
        name: LabeledImages(
            list(part["path"]),
            np.array(list(part["y"])),
            part["group"].to_numpy(str) if "group" in part else None,
        )
        for name in ("train", "val", "test")
        if len(part := table[table["split"] == name])
    }
    class_names = tuple(classes) if classes else None
    return ImageListing(splits, class_names, task, tuple(exclusions), tuple(notes))


def _to_hashable(y: Any) -> list[Any]:
    return list(map(tuple, y) if y.ndim > 1 else y)


def _open_label_files(
    index: ImageIndex, options: LabelOptions, exclusions: list[str]
) -> list[LabelFile]:
    """Return at most one file per split, the training file first."""
    root, labels = index.root, options.labels
    named: list[tuple[str | None, Path]]
    if is_detected := labels in (None, True):
        named = [(None, path) for path in (*find_tables(root), *find_tables(root, "*/*"))]
    elif isinstance(labels, Mapping) and set(labels) <= set(SPLIT_ALIASES):
        named = [(SPLIT_ALIASES[key], Path(str(path))) for key, path in labels.items()]
    elif isinstance(labels, str | Path):
        named = [(None, Path(labels))]
    else:
        raise Refusal(f"data.labels={labels}: give a file, true, or {{train:FILE,test:FILE}}")

    by_split: dict[str | None, list[LabelFile]] = defaultdict(list)
    for split_name, path in named:
        if not (path := root / path.expanduser()).exists():
            raise Refusal(f"data.labels: there is no file {path}; give a path relative to {root}")
        name = str(path.relative_to(root)) if path.is_relative_to(root) else path.name
        split_name = split_name or find_split_name(name)
        with wrap_file_errors(path):
            reader = _open_reader(path, index, options)
            if column := _find_image_column(reader, path, index, options):
                by_split[split_name].append(LabelFile(path, name, split_name, reader, column))
            elif not is_detected or _has_file_names(reader):
                first_row = format_names(reader.frame.iloc[0].astype(str))
                raise Refusal(f"names no image under {root}: its first row is {first_row}")
            else:
                exclusions.append(f"{name}, which names no image")
    if "train" in by_split:
        unused = by_split.pop(None, [])
        exclusions += [f"{file.name}, whose name gives no split" for file in unused]
    for files in by_split.values():
        if len(files) > 1:
            raise Refusal(
                f"data.root: {files[0].name} and {files[1].name} both name images in {root}: "
                "choose with data.labels=FILE, or data.labels={train:FILE,test:FILE}"
            )
    return [by_split[name][0] for name in ("train", None, "val", "test") if name in by_split]


def _has_file_names(reader: TableReader) -> bool:
    return any(str(cell).lower().endswith(IMAGE_SUFFIXES) for cell in reader.frame.iloc[0])


def _open_reader(path: Path, index: ImageIndex, options: LabelOptions) -> TableReader:
    """Read a table. Its first row is a header unless it names an image."""
    keys = [key for key in (options.image_column, *to_list(options.target)) if isinstance(key, str)]
    expected = keys or [*TARGET_NAMES, *IMAGE_NAMES]
    file_options = FileOptions(True, options.sheet, options.encoding)
    frame = read_table(path, expected, file_options)
    has_image = any(index.find_matches(name, path.parent, None) for name in frame.columns)
    if has_image and set(map(fold_text, expected)).isdisjoint(map(fold_text, frame.columns)):
        frame = read_table(path, [], replace(file_options, has_header=False))
    return TableReader(frame, list(map(str, to_list(options.missing))))


def _find_image_column(
    reader: TableReader, path: Path, index: ImageIndex, options: LabelOptions
) -> str | None:
    """Return the column whose values name the most images. File names take precedence over IDs."""
    names: list[str] = list(reader.frame.columns)
    if options.image_column is not None:
        names = [find_column(options.image_column, names, "data.image_column")]
    cells = {name: reader.get_cells(name) for name in names}
    counts = {
        name: sum(bool(index.find_matches(text, path.parent, None)) for text in column.texts)
        for name, column in cells.items()
        if len(names) == 1 or not ROW_NAMES_HEADER.fullmatch(name) or not reader.has_header
    }
    with_suffix = [
        n for n in counts if cells[n].texts.str.lower().str.endswith(IMAGE_SUFFIXES).any()
    ]
    candidates = sorted(with_suffix or counts, key=lambda name: -counts[name])
    best = candidates[0]
    if not counts[best] or not (with_suffix or 2 * counts[best] > len(cells[best].texts)):
        return None
    for other in candidates[1:]:
        is_unique = len(cells[other].texts) >= 0.9 * len(cells[best].texts)
        if is_unique and 2 * counts[other] > counts[best]:
            first, second = (reader.frame[name].astype(str) for name in (best, other))
            if any(
                set(index.find_matches(a, path.parent, None)).isdisjoint(
                    index.find_matches(b, path.parent, None)
                )
                for a, b in zip(first, second, strict=True)
            ):
                raise Refusal(
                    f"names images in both {best} and {other}: set data.image_column to one of them"
                )
    return best


def _find_split_column(file: LabelFile) -> str | None:
    """Return the first column whose values are all split names, with at least two splits."""
    for name in file.reader.frame.columns:
        split_names = {SPLIT_ALIASES.get(key) for key in file.reader.get_cells(name).keys}
        if len(split_names) > 1 and None not in split_names:
            return str(name)
    return None


def _list_other_columns(file: LabelFile, options: LabelOptions) -> list[str]:
    """Return the columns that give neither the image, the split nor the group."""
    names = list(file.reader.frame.columns)
    group = None if options.group is None else find_column(options.group, names, "data.group")
    return [
        name for name in names if name not in (file.image_column, _find_split_column(file), group)
    ]


def _select_targets(file: LabelFile, options: LabelOptions) -> list[str]:
    """Return `data.target`, or else the only other column, or the only one named like a target."""
    if keys := to_list(options.target):
        return [find_column(key, list(file.reader.frame.columns), "data.target") for key in keys]
    names = _list_other_columns(file, options)
    if file.reader.has_header:
        names = [name for name in names if not ROW_NAMES_HEADER.fullmatch(name)]
    if not names:
        raise Refusal(f"has no label column beside {file.image_column}: set data.labels=FILE")
    candidates = [name for name in names if fold_text(name) in TARGET_NAMES] or names
    if len(candidates) > 1:
        raise Refusal(
            f"needs data.target=COLUMN, or a list of columns, from {format_names(names, 60)}"
        )
    return candidates


def _explain_missing_labels(file: LabelFile, targets: list[str]) -> str | None:
    """Return why a validation or test file is unlabelled, or None if it has labels."""
    if not all(map(file.reader.has_column, targets)):
        return f"has no column {format_names(targets)}"
    columns = list(map(file.reader.get_cells, targets))
    if all(cells.is_empty for cells in columns):
        return "has no labels"
    is_constant = all(len(cells.values) == 1 for cells in columns)
    if is_constant and len(file.reader.frame) >= MIN_PLACEHOLDER_ROWS:
        return f"has the label {columns[0].texts[0]!r} in every row (to use it, set data.labels)"
    return None


def _resolve_rows(file: LabelFile, index: ImageIndex, options: LabelOptions) -> pd.DataFrame:
    """Return each row's `path`, `split` and, with `data.group`, `group`.

    The split is given by a column, or else by the file's name, or else by the image's directory.
    """
    reader, directory = file.reader, file.path.parent
    cells = reader.get_cells(file.image_column)
    texts, split_names = cells.to_rows(cells.texts).tolist(), [file.split_name] * len(reader.frame)
    if split_column := _find_split_column(file):
        split_cells = reader.get_cells(split_column)
        split_names = [SPLIT_ALIASES[key] for key in split_cells.to_rows(split_cells.keys)]
    matches = [index.find_matches(t, directory, s) for t, s in zip(texts, split_names, strict=True)]
    if None in split_names and any(len(paths) > 1 for paths in matches):
        return _resolve_rows(replace(file, split_name="train"), index, options)

    if missing := [text for text, paths in zip(texts, matches, strict=True) if not paths]:
        raise Refusal(
            f"has {format_count(len(missing), 'row')} of {len(texts):,} whose {file.image_column} "
            f"matches no image under {index.root}, such as {missing[0]!r}: add the images, or "
            "remove those rows"
        )
    for text, paths in zip(texts, matches, strict=True):
        if len(paths) > 1:
            raise Refusal(
                f"has {text!r} in {file.image_column}, which matches both {paths[0]} and "
                f"{paths[1]}: write its directory and extension, or narrow data.root"
            )
    rows = pd.DataFrame({"path": [paths[0] for paths in matches]})
    pairs = zip(split_names, rows["path"], strict=True)
    rows["split"] = [name or index.splits[path] or "train" for name, path in pairs]
    if options.group is not None:
        group = find_column(options.group, list(reader.frame.columns), "data.group")
        rows["group"] = read_groups(reader, group, file.name)
    return rows


def _remove_repeated_rows(table: pd.DataFrame, exclusions: list[str]) -> pd.DataFrame:
    """Keep one of the rows that agree about an image. Raise `Refusal` if any disagree."""
    unique = table.drop_duplicates(["path", "split", "y"])
    if len(conflicts := unique["path"][unique["path"].duplicated()]):
        raise Refusal(
            f"data.labels: {conflicts.iloc[0]} is listed with different labels, or in different "
            "splits: keep one row per image. For several labels, use a 0/1 column for each"
        )
    if count := len(table) - len(unique):
        exclusions.append(format_count(count, "repeated row"))
    return unique


def _describe_columns(file: LabelFile, targets: list[str], options: LabelOptions) -> str:
    roles = [f"images in {file.image_column}", f"targets in {format_names(targets)}"]
    if split_column := _find_split_column(file):
        roles.append(f"splits in {split_column}")
    if unused := [name for name in _list_other_columns(file, options) if name not in targets]:
        roles.append(f"not used: {format_names(unused)}")
    return f"labels from {file.name} ({', '.join(roles)})"
