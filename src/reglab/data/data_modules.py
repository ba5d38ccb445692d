"""Taking the data set of each split out of a `LightningDataModule`, a dict or a `DataLoader`.

reglab makes the batches itself, so whatever else would shape them is refused, not skipped.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset, Subset

from reglab.errors import Refusal, format_error

SPLIT_ALIASES = {"valid": "val", "validation": "val"}
BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
ORDERING_SAMPLERS = ("SequentialSampler", "RandomSampler", "DistributedSampler")
BATCH_REMEDY = "move its work to the data set's transform, or to conf/augment"


def iterate_parts(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the name and the data set or loader of each split that `value` has, `train` first."""
    if hasattr(value, "train_dataloader"):
        yield from _iterate_loaders(value)
    elif isinstance(value, Mapping):
        parts = {SPLIT_ALIASES.get(k, k): part for k, part in value.items() if part is not None}
        if "train" not in parts or parts.keys() - {"train", "val", "test"}:
            raise Refusal(f"the dict must have train, and may have val and test: {list(value)}")
        yield from ((name, parts[name]) for name in ("train", "val", "test") if name in parts)
    else:
        yield "train", value


def _iterate_loaders(module: Any) -> Iterator[tuple[str, Any]]:
    """Call the hooks of a `LightningDataModule` in the order that a `Trainer` would."""
    class_name = type(module).__name__
    if hooks := [hook for hook in BATCH_HOOKS if _is_overridden(module, hook)]:
        raise Refusal(f"{class_name}.{hooks[0]} would not run: {BATCH_REMEDY}")
    if not _is_overridden(module, "train_dataloader"):
        raise Refusal(f"{class_name} must define train_dataloader")

    def call_hook(hook: str, **arguments: str) -> Any:
        method: Callable[..., Any] = getattr(module, hook)
        try:
            return method(**arguments)
        except Exception as error:  # from the user's code
            if isinstance(error, NotImplementedError) and hook.startswith(("val", "test")):
                return None
            hint = "reglab calls it with no trainer and no process group, and shards the batches"
            needs_trainer = "'NoneType' object has" in str(error) or "process group" in str(error)
            message = f"{class_name}.{hook}: {format_error(error)}"
            raise Refusal(f"{message} ({hint})" if needs_trainer else message) from error

    call_hook("prepare_data")
    for stage, names in ("fit", ["train", "val"]), ("test", ["test"]):
        defined = [name for name in names if _is_overridden(module, f"{name}_dataloader")]
        if defined:
            call_hook("setup", stage=stage)
        for name in defined:
            if (loader := call_hook(f"{name}_dataloader")) not in (None, []) or name == "train":
                yield name, loader


def _is_overridden(module: Any, hook: str) -> bool:
    owner = getattr(getattr(module, hook, None), "__qualname__", "DataHooks.")
    return not owner.startswith("DataHooks.")


def get_dataset(part: Any, name: str) -> Any:
    """Return the map-style data set of the split `name`, given as a data set or a loader."""
    if isinstance(part, list | tuple) and part and isinstance(part[0], DataLoader):
        if len(part) > 1:
            raise Refusal(f"{name} has {len(part)} loaders: give one, as of a ConcatDataset")
        part = part[0]
    if isinstance(getattr(part, "dataset", None), IterableDataset) or isinstance(
        part, IterableDataset
    ):
        raise Refusal(
            f"{name} is an IterableDataset, and splitting and resuming need indices: "
            "give it __len__ and __getitem__, as a Dataset"
        )
    if isinstance(part, DataLoader):
        return _get_loader_dataset(part, name)
    is_indexable = hasattr(part, "__len__") and hasattr(part, "__getitem__")
    if not is_indexable or isinstance(part, Mapping | str | tuple | np.ndarray | Tensor):
        raise Refusal(
            "expected a Source, a Dataset with __len__ and __getitem__, a dict of Datasets or a "
            f"LightningDataModule, but {name} is of type {type(part).__name__}"
        )
    return part


def _get_loader_dataset(loader: Any, name: str) -> Any:
    has_own_batches = loader.batch_size is None or type(loader).__iter__ is not DataLoader.__iter__
    if has_own_batches or loader.collate_fn is not torch_data.default_collate:
        raise Refusal(
            f"the collate_fn, batch_sampler or __iter__ of {name} would not run: {BATCH_REMEDY}"
        )
    sampler, dataset = loader.sampler, loader.dataset
    indices = sampler.indices if isinstance(sampler, torch_data.SubsetRandomSampler) else sampler
    if isinstance(indices, list | tuple | range | np.ndarray | Tensor):
        return Subset(dataset, [int(index) for index in indices])
    if type(sampler).__name__ not in ORDERING_SAMPLERS or len(sampler) != len(dataset):
        raise Refusal(
            f"reglab orders the samples itself, so the {type(sampler).__name__} of {name} would "
            "not run: remove it, and use class_weight=balanced or data.train_size"
        )
    return dataset
