"""Turning a torch `Dataset`, a dict of them or a `LightningDataModule` into a `Source`."""

from collections.abc import Mapping
from copy import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils import data as torch_data
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset

from reglab.data.checksums import compute_checksum
from reglab.data.dataset_reader import DatasetReader
from reglab.data.lazy import LazyArray, should_stream
from reglab.data.limits import require_capacity
from reglab.data.scanning import Scanner
from reglab.data.source import Samples, Source
from reglab.errors import Refusal, format_error

SPLIT_ALIASES = {"valid": "val", "validation": "val"}
BATCH_HOOKS = ("on_before_batch_transfer", "on_after_batch_transfer")
ORDERING_SAMPLERS = ("SequentialSampler", "RandomSampler", "DistributedSampler")


def convert_datasets(value: Any, scanner: Scanner, stream: bool | str, adapt: bool) -> Source:
    """Read each sample once. Keep the inputs in memory, unless they are random or too large.

    Args:
        value: A data set or a `DataLoader`, a dict of them by split, or a `LightningDataModule`.
        scanner: Makes that pass.
        stream: The option `data.stream`.
        adapt: The option `data.adapt`.
    """
    parts = _get_parts(value)
    datasets = {name: _get_dataset(part, name) for name, part in parts.items()}
    readers = {name: DatasetReader(dataset, name, adapt) for name, dataset in datasets.items()}
    train = readers["train"]
    if train.is_random:
        train.evaluation_reader = _find_evaluation_reader(readers, adapt)
    byte_count = sum(reader.row_count * reader.row_bytes for reader in readers.values())
    is_large = should_stream(stream, byte_count, is_fast_to_read=True)
    require_capacity(train.row_count, 0 if is_large else byte_count, "loading it")

    sets = {}
    for name, reader in readers.items():
        if reader.is_random and stream is False:
            raise Refusal(f"data.stream=false would freeze the random transforms of {name}")
        reader.scan = scan = scanner.scan_reader(reader, name, not (is_large or reader.is_random))
        sets[name] = Samples(LazyArray.from_reader(reader) if scan.x is None else scan.x, scan.y)
    transform_checksum = ""
    if train.evaluation_reader and train.is_reproducible:  # the scan has not seen them
        transform_checksum = compute_checksum(None, train.probe[0].numpy())
    return Source(
        sets["train"],
        sets.get("val"),
        sets.get("test"),
        classes=_find_classes(datasets, sets["train"].y),
        notes=tuple(_list_notes(readers, parts["train"])),
        transform_checksum=transform_checksum,
    )


def _get_parts(value: Any) -> dict[str, Any]:
    """Return the data set or the loader of each split that `value` has."""
    if hasattr(value, "train_dataloader"):
        return _get_loaders(value)
    if not isinstance(value, Mapping):
        return {"train": value}
    parts = {SPLIT_ALIASES.get(name, name): part for name, part in value.items()}
    if "train" not in parts or parts.keys() - {"train", "val", "test"}:
        raise Refusal(f"the dict must have train, and may have val and test, but has {list(value)}")
    return {name: parts[name] for name in ("train", "val", "test") if parts.get(name) is not None}


def _get_loaders(module: Any) -> dict[str, Any]:
    """Call the hooks of a `LightningDataModule` in the order that a `Trainer` would."""

    def is_overridden(hook: str) -> bool:
        owner = getattr(getattr(module, hook, None), "__qualname__", "DataHooks.")
        return not owner.startswith("DataHooks.")

    for hook in filter(is_overridden, BATCH_HOOKS):
        raise Refusal(
            f"reglab makes the batches itself, so {type(module).__name__}.{hook} would not run: "
            "move its work to the data set's transform, or to conf/augment"
        )
    loaders: dict[str, Any] = {}
    try:
        module.prepare_data()
        for stage, names in ("fit", ["train", "val"]), ("test", ["test"]):
            hooks = {name: f"{name}_dataloader" for name in names}
            if hooks := {name: hook for name, hook in hooks.items() if is_overridden(hook)}:
                module.setup(stage=stage)
                loaders |= {name: getattr(module, hook)() for name, hook in hooks.items()}
    except Exception as error:  # from the user's code
        raise Refusal(f"{type(module).__name__}: {format_error(error)}") from error
    return _get_parts({name: loader for name, loader in loaders.items() if loader != []})


def _get_dataset(part: Any, name: str) -> Any:
    """Return the map-style data set of a split. Of a loader, only the samples are kept."""
    if isinstance(part, list | tuple) and len(part) == 1 and isinstance(part[0], DataLoader):
        part = part[0]
    if isinstance(part, DataLoader) and not isinstance(part.dataset, IterableDataset):
        return _get_loader_dataset(part, name)
    if isinstance(part, DataLoader | IterableDataset):
        raise Refusal(
            f"{name} is an IterableDataset, and splitting and resuming need indices: "
            "give it __len__ and __getitem__, as a Dataset"
        )
    is_indexable = hasattr(part, "__len__") and hasattr(part, "__getitem__")
    if not is_indexable or isinstance(part, Mapping | str | tuple) or hasattr(part, "ndim"):
        raise Refusal(
            "expected a Source, a Dataset with __len__ and __getitem__, a dict of Datasets or a "
            f"LightningDataModule, but {name} is of type {type(part).__name__}"
        )
    return part


def _get_loader_dataset(loader: DataLoader[Any], name: str) -> Any:
    if loader.collate_fn is not torch_data.default_collate or loader.batch_size is None:
        raise Refusal(
            f"reglab makes the batches itself, so the collate_fn or batch_sampler of {name} would "
            "not run: move its work to the data set's transform, or to conf/augment"
        )
    sampler, dataset = loader.sampler, loader.dataset
    if isinstance(sampler, torch_data.SubsetRandomSampler):
        return Subset(dataset, [int(index) for index in sampler.indices])
    if type(sampler).__name__ not in ORDERING_SAMPLERS or len(sampler) != len(dataset):  # type: ignore[arg-type]
        raise Refusal(
            f"reglab orders the samples itself, so the {type(sampler).__name__} of {name} would "
            "not run: remove it, and use a Subset, data.train_size or class_weight=balanced"
        )
    return dataset


def _find_evaluation_reader(readers: dict[str, DatasetReader], adapt: bool) -> DatasetReader | None:
    """The training samples under the `transform` of a held-out set of the same class, if any."""
    train = readers["train"]
    for reader in readers.values():
        base = _get_base(reader.dataset)
        is_same_class = type(base) is type(_get_base(train.dataset))
        if is_same_class and not reader.is_random and "transform" in getattr(base, "__dict__", ()):
            result = DatasetReader(_replace_transform(train.dataset, base), "train", adapt)
            has_same_form = (result.sample_shape, result.dtype) == (train.sample_shape, train.dtype)
            if has_same_form and not result.is_random:
                return result
    return None


def _get_base(dataset: Any) -> Any:
    return _get_base(dataset.dataset) if type(dataset) is Subset else dataset


def _replace_transform(dataset: Any, other: Any) -> Any:
    if type(dataset) is Subset:
        return Subset(_replace_transform(dataset.dataset, other), dataset.indices)
    dataset = copy(dataset)
    for name in vars(other).keys() & {"transform", "transforms"}:
        setattr(dataset, name, getattr(other, name))
    return dataset


def _find_classes(datasets: dict[str, Any], y: NDArray[Any]) -> tuple[str, ...] | None:
    """The attribute `classes`, as torchvision's data sets have, if the labels `y` index it."""
    by_split = {name: _get_classes(dataset) for name, dataset in datasets.items()}
    names = by_split["train"]
    for split_name, others in by_split.items():  # `ImageFolder` numbers each directory separately
        for index, (expected, actual) in enumerate(zip(names, others, strict=False)):
            if expected != actual and actual in names:
                raise Refusal(
                    f"label {index} means {expected!r} in train and {actual!r} in {split_name}: "
                    "give them the same classes, or use data=image_folder"
                )
    are_indices = y.dtype.kind in "iu" and np.array_equal(np.unique(y), range(len(names)))
    return names if are_indices and y.ndim == 1 and len(set(names)) == len(names) else None


def _get_classes(dataset: Any) -> tuple[str, ...]:
    base = _get_base(dataset.datasets[0] if type(dataset) is ConcatDataset else dataset)
    classes = None if getattr(base, "target_transform", None) else getattr(base, "classes", None)
    return tuple(map(str, classes)) if isinstance(classes, list | tuple) else ()


def _list_notes(readers: dict[str, DatasetReader], train_part: Any) -> list[str]:
    train, notes = readers["train"], []
    if isinstance(train_part, DataLoader):
        size = train_part.batch_size
        notes.append(f"the option batch_size applies, not the loader's batch size of {size}")
    if train.is_random:
        notes.append("the training set's random transforms are drawn anew in each epoch")
    is_scored_randomly = any(reader.is_random for reader in list(readers.values())[1:])
    if train.evaluation_reader and len(readers) < 3:
        notes.append("samples that are held out from it get the other set's transform")
    if is_scored_randomly or (train.is_random and len(readers) < 3 and not train.evaluation_reader):
        notes.append("held-out samples are scored under one fixed draw of the random transforms")
    if not all(reader.is_reproducible for reader in readers.values()):
        notes[-1:] = [
            "the data set draws random numbers that reglab cannot seed, so runs do not repeat "
            "exactly and changed inputs go unnoticed (use a global generator, or an attribute)"
        ]
    return notes
