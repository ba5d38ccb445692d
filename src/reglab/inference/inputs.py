"""Read samples for `predict` and `evaluate` in the same way as for training."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from reglab.config.schema import Component
from reglab.config.targets import has_nested_target
from reglab.data.arrays import read_inputs
from reglab.data.checksums import ORDER_HINT, compute_fingerprint
from reglab.data.image_files import find_images
from reglab.data.loading import load_source
from reglab.data.schema import Schema
from reglab.data.source import Samples
from reglab.data.splits import split_source
from reglab.errors import Refusal
from reglab.inference.model import Model
from reglab.inference.run_lookup import FinishedRun
from reglab.inference.trust import authorize_component

# Output columns of `predict`. An ID column with one of these names gets the suffix " (ID)".
RESERVED_COLUMNS = ("input", "class", "classes", "probability", "value", "std", "entropy")
ARRAY_SUFFIXES = (".npz", ".npy")

type NamedInputs = tuple[dict[str, list[str]], NDArray[Any]]


def read_input_files(model: Model, paths: Sequence[Path], **options: str | None) -> NamedInputs:
    """Read unlabelled samples, in the order of `paths`.

    Args:
        model: The model whose input format is required.
        paths: Tables, array files, images or directories of images.
        **options: `sheet` and `encoding`, for tables.

    Returns:
        The columns that identify each sample (`input`, and a table's ID columns), and the inputs.
    """
    if model.encoder.table:
        return _read_tables(model.encoder.table, paths, **options)
    names, parts = [], []
    groups = groupby(_iterate_files(paths), lambda file: file.suffix.lower() in ARRAY_SUFFIXES)
    for is_array, group in groups:
        files = list(group)
        if is_array:
            for file in files:
                parts.append(model.checked(read_inputs(file), str(file)))
                names += [f"{file}[{row}]" for row in range(len(parts[-1]))]
        else:
            parts.append(model.reader.read_images(files))
            names += map(str, files)
    if len({part.dtype for part in parts}) > 1:  # concatenation would cast uint8 without scaling
        scale = np.float32((model.encoder.white or 1) / 255)
        parts = [part * scale if part.dtype == np.uint8 else part for part in parts]
    return {"input": names}, parts[0] if len(parts) == 1 else np.concatenate(parts)


def _read_tables(schema: Schema, files: Sequence[Path], **options: str | None) -> NamedInputs:
    from reglab.data.tables.external import read_table_inputs

    tables = [read_table_inputs(schema, file, **options) for file in files]
    id_columns: dict[str, list[str]] = {"input": []}
    for file, table in zip(files, tables, strict=True):
        id_columns["input"] += [f"{file}[{row}]" for row in table.row_numbers]
    for column in dict.fromkeys(column for table in tables for column in table.ids):
        cells = [cell for table in tables for cell in table.ids.get(column, [""] * len(table.x))]
        id_columns[f"{column} (ID)" if column in RESERVED_COLUMNS else column] = cells
    return id_columns, np.concatenate([table.x for table in tables])


def _iterate_files(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        files = find_images(path) if path.is_dir() else [path]
        if not files:
            raise Refusal(f"{path} contains no images")
        yield from files


def load_run_samples(model: Model, run: FinishedRun, split_name: str, root: Path | None) -> Samples:
    """Reproduce one split of the run's original data.

    Args:
        model: The run's model, which holds its config.
        run: The run, whose data fingerprint must still match.
        split_name: `train`, `val` or `test`.
        root: A replacement for `data.root` if the data has moved, otherwise None.
    """
    config = model.config
    options = config.to_dict()["data"] | ({"root": str(root)} if root else {})
    nested = {key: value for key, value in options.items() if has_nested_target(value)}
    authorize_component(run, "data", Component(_target_=options["_target_"], **nested))
    if config.data.task != "auto":
        options["task"] = model.task.name  # authorised by `load_run_model`
    try:
        source = load_source(options, config.seed)
    except Refusal as refusal:
        has_root = config.data.root and config.data.name != "object"
        remedy = "pass --root" if has_root else "restore it, or run this where it was trained"
        raise Refusal(f"{refusal}. If the run's data has moved, {remedy}") from refusal
    if compute_fingerprint(source) != run.result.data_fingerprint:
        raise Refusal(
            f"the data has changed since {run.directory.path} was trained{ORDER_HINT}, so its "
            f"{split_name} split cannot be reproduced: pass the original data as --root, or new "
            "samples as DATA"
        )
    splits = split_source(source, config.seed, **config.data.split_options)
    return cast(Samples, getattr(splits, split_name))


def load_external_samples(
    model: Model, path: Path, split_name: str | None, **options: str | None
) -> Samples:
    """Read labelled samples from data other than the run's; see `ExternalReader.read_samples`."""
    x, y, _ = model.reader.read_samples(path, split_name, **options)
    return Samples(x, y)
