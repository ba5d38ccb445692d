"""Reading samples from outside a run's data, in the same way as its training samples."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from reglab.config.schema import DataConfig
from reglab.data.arrays import arrays
from reglab.data.canonical import fit_task, to_inputs
from reglab.data.image_files import read_images
from reglab.data.image_folder import list_images
from reglab.data.image_listing import TABLE_SUFFIXES, LabelOptions, find_tables
from reglab.data.schema import Schema
from reglab.data.source import GroupedSamples
from reglab.errors import Refusal, suggest_name
from reglab.tasks import Task


@dataclass(frozen=True)
class ExternalReader:
    """Reads files into the form of a run's raw samples.

    Attributes:
        data: The run's `data` options.
        task: Gives the classes and the number of outputs.
        input_shape: The shape of one sample.
        schema: The schema, if the run's data is a table.
        takes_doubles: Whether float inputs are float64.
        reads_groups: Whether to read the column that groups the run's samples.
    """

    data: DataConfig
    task: Task
    input_shape: tuple[int, ...]
    schema: Schema | None
    takes_doubles: bool
    reads_groups: bool = False

    def convert_inputs(self, values: ArrayLike, name: str = "x") -> NDArray[Any]:
        """Validate `values`, and return them as (n, *input_shape). Errors call them `name`."""
        dtype = np.float64 if self.takes_doubles else np.float32
        x = to_inputs(values, name, dtype, allow_missing=bool(self.schema))
        shape = x.shape[1:]
        if self.input_shape not in (shape, (1, *shape)):
            raise Refusal(f"{name}: expected samples of shape {self.input_shape}, got {shape}")
        return x.reshape(-1, *self.input_shape)

    def read_images(self, files: Sequence[Path]) -> NDArray[np.uint8]:
        """Decode `files` at the size of `input_shape`."""
        if not self.data.target.startswith("reglab.") or self.data.name == "object":
            warnings.warn(
                f"the model was trained on the outputs of data={self.data.name}, whose transforms "
                "are not applied to image files: they are only scaled and cropped to its input "
                "size",
                stacklevel=2,
            )
        channels, height, width = self._require_image_shape(files[0])
        return read_images(files, (height, width), channels)

    def read_samples(
        self, path: Path, split_name: str | None = None, **options: str | None
    ) -> GroupedSamples:
        """Read labelled samples.

        Args:
            path: A table, an .npz file or images: their directory or their label file.
            split_name: A split that `path` defines, or None for all of its samples.
            **options: `sheet` and `encoding`, for tables.
        """
        no_split_message = f"{path} has no {split_name} split: omit --split to score all of it"
        if self.schema:
            from reglab.data.tables.external import read_table_samples

            if split_name:
                raise Refusal(no_split_message)
            x, y, groups = read_table_samples(self.schema, self.task, path, **options)
            return GroupedSamples(self.convert_inputs(x), y, groups)
        if (path.is_dir() and not any(path.glob("*.npy"))) or path.suffix.lower() in TABLE_SUFFIXES:
            self._require_image_shape(path)
            splits = self._read_image_splits(path, **options)
        else:
            splits = self._read_array_splits(path)
        if split_name is None:
            xs, ys, ids = zip(*splits.values(), strict=True)
            groups = None if any(part is None for part in ids) else np.concatenate(ids)
            return GroupedSamples(np.concatenate(xs), np.concatenate(ys), groups)
        if split_name not in splits:
            raise Refusal(no_split_message)
        return splits[split_name]

    def _require_image_shape(self, path: Path) -> tuple[int, int, int]:
        match self.input_shape:
            case (1 | 3 as channels, height, width):
                return channels, height, width
        raise Refusal(f"{path}: this model takes arrays of shape {self.input_shape}, in an .npz")

    def _read_image_splits(self, root: Path, **options: str | None) -> dict[str, GroupedSamples]:
        """A label file is read with the column options of the run."""
        task, data = self.task, self.data.arguments
        has_table = root.is_file() or bool(find_tables(root) or find_tables(root, "*/*"))
        if not (has_table or (task.single_label and task.classes)):
            raise Refusal(
                f"{root} has no label file, and the task is {task.name}: pass one, or an .npz"
            )
        names = ("image_column", "target", "columns", "missing") if has_table else ()
        label_options: dict[str, Any] = {name: data.get(name) for name in names} | options
        if data.get("labels") is not None and has_table and root.is_dir():
            label_options["labels"] = True
        if has_table:
            label_options["group"] = self._get_group_name()
        classes = task.classes if task.single_label else None
        listing = list_images(root.resolve(), LabelOptions(**label_options), task.name, classes)
        if listing.left_out:
            warnings.warn(f"ignored in {root}: {'; '.join(listing.left_out)}", stacklevel=2)
        return {
            name: GroupedSamples(
                self.read_images(paths), y if classes else task.encode(y, "the target"), groups
            )
            for name, (paths, y, groups) in listing.splits.items()
        }

    def _read_array_splits(self, file: Path) -> dict[str, GroupedSamples]:
        task = self.task
        source = arrays(file, task.name, group=self._get_group_name(), stream=False)
        label_map = None  # from the file's class indices to the model's
        if task.single_label and task.classes:
            indices = {name: index for index, name in enumerate(task.classes)}
            if not any(name.lstrip("-").isdigit() for name in indices):  # integers are indices
                indices |= {str(index): index for index in range(len(indices))}
            for name in source.classes or ():
                if name not in indices:
                    hint = suggest_name(name, task.classes)
                    raise Refusal(f"{file}: {name!r} is not one of the training classes: {hint}")
            label_map = np.array([indices[name] for name in source.classes or ()])
        elif (width := fit_task(source).n_outputs) != task.n_outputs:
            raise Refusal(f"{file}: y has {width} values per sample, expected {task.n_outputs}")

        groups = {"train": source.groups, "val": source.val_groups, "test": source.test_groups}
        return {
            name: GroupedSamples(
                self.convert_inputs(x, str(file)),
                y if label_map is None else label_map[y],
                groups[name],
            )
            for name, (x, y) in source.get_sets().items()
        }

    def _get_group_name(self) -> Any:
        """The value of `data.group`, if it names a column or an array that is to be read."""
        is_named = self.data.group is not False and self.data.group != "auto"
        return self.data.group if self.reads_groups and is_named else None
