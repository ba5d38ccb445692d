"""The batches and the dropout masks of a stack's members, stacked along a new first axis.

A mask is the output of the member's dropout layer on a tensor of ones, sampled in the order and
from the random stream of an unstacked run. So a run has the same masks in any stack, and in none.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reglab.data.batches import Batch, Batches
from reglab.execution.stacking.member import Member
from reglab.seeds import derive_mask_seed, seed_torch

MASK_CHUNK_ELEMENTS = 2**17  # the mask elements of one member that are sampled at a time


class SubBatch(NamedTuple):
    """The batches of one size in a step. The last batches of folds may differ in size."""

    member_indices: Tensor | None  # None is all members
    x: Tensor  # (members, n, ...)
    y: Tensor
    masks: list[Tensor]  # (members, n, width) for each dropout layer


@dataclass
class StackedBatches:
    """The training data loader of a stack. It yields a list of `SubBatch` for each step.

    Attributes:
        members: The runs. Those that share a data module share one loader.
        widths: The width of each dropout layer, by name.
        get_epoch: Returns the current epoch, which seeds the order and the masks.
    """

    members: Sequence[Member]
    widths: Mapping[str, int]
    get_epoch: Callable[[], int]

    def __post_init__(self) -> None:
        modules = list(dict.fromkeys(member.run.data for member in self.members))
        self._loaders = [data.train_dataloader() for data in modules]
        self._loader_indices = [modules.index(member.run.data) for member in self.members]
        for loader in self._loaders:
            loader.get_epoch = self.get_epoch
        self._device = device = self._loaders[0].device
        row_count = max(max(_get_batch_sizes(loader)) for loader in self._loaders)
        step_elements = row_count * sum(self.widths.values()) or 1
        self._chunk_steps = min(max(MASK_CHUNK_ELEMENTS // step_elements, 1), len(self))
        # The buffers are reused, because allocating takes longer than sampling.
        shape = len(self.members), self._chunk_steps, row_count
        self._buffers = {k: torch.ones(*shape, n, device=device) for k, n in self.widths.items()}
        self._ones = {name: buffer[0, 0].clone() for name, buffer in self._buffers.items()}

    def __len__(self) -> int:
        return len(self._loaders[0])

    def __iter__(self) -> Iterator[list[SubBatch]]:
        mask_iterator = self._iterate_masks() if self.widths else iter([])
        for by_loader in zip(*self._loaders, strict=True):
            batches, masks = [by_loader[i] for i in self._loader_indices], next(mask_iterator, ())
            sizes = sorted({len(batch.x) for batch in by_loader})
            yield [_build_sub_batch(batches, masks, size, len(sizes) == 1) for size in sizes]

    def _iterate_masks(self) -> Iterator[Sequence[Tensor]]:
        """Yield, for each step, the (members, rows, width) masks of each dropout layer."""
        groups: dict[tuple[Any, ...], list[int]] = {}  # members with identical masks
        for index, member in enumerate(self.members):
            if rates := tuple((name, x.p) for name, x in self._get_dropout_layers(index).items()):
                sample_count = len(self._loaders[self._loader_indices[index]].x)
                groups.setdefault((member.config.seed, rates, sample_count), []).append(index)
        rng: Any = torch if self._device.type == "cpu" else torch.get_device_module(self._device)
        rng_states: dict[int, Tensor] = {}
        for start in range(0, len(self), self._chunk_steps):
            stop = start + self._chunk_steps
            for (seed, *_), (first, *duplicates) in groups.items():
                if start:
                    rng.set_rng_state(rng_states[first])
                else:
                    seed_torch(derive_mask_seed(seed, self.get_epoch()), self._device)
                self._sample_masks(first, duplicates, slice(start, stop))
                if stop < len(self):
                    rng_states[first] = rng.get_rng_state()
            yield from zip(*(buffer.unbind(1) for buffer in self._buffers.values()), strict=True)

    def _sample_masks(self, index: int, duplicates: list[int], steps: slice) -> None:
        """Fill the buffers of the member `index` for `steps`, and copy them to `duplicates`."""
        layers = self._get_dropout_layers(index)
        slots = [(x.train(), self._ones[k], self._buffers[k][index]) for k, x in layers.items()]
        batch_sizes = _get_batch_sizes(self._loaders[self._loader_indices[index]])
        for step, size in enumerate(batch_sizes[steps]):
            for layer, ones, masks in slots:
                masks[step, :size] = layer.forward(ones[:size])
        for name, layer in layers.items():
            layer.eval()
            for duplicate in duplicates:
                self._buffers[name][duplicate] = self._buffers[name][index]

    def _get_dropout_layers(self, index: int) -> dict[str, Any]:
        layers = self.members[index].learner.network.named_children()
        return {name: layer for name, layer in layers if name in self.widths}


def _build_sub_batch(
    batches: list[Batch], masks: Sequence[Tensor], batch_size: int, has_all_members: bool
) -> SubBatch:
    """Stack the members' batches that have `batch_size` rows, with their masks."""
    members, masks = None, [mask[:, :batch_size] for mask in masks]
    if not has_all_members:
        indices = [index for index, batch in enumerate(batches) if len(batch.x) == batch_size]
        members = torch.tensor(indices, device=batches[0].x.device)
        batches, masks = [batches[i] for i in indices], [mask[members] for mask in masks]
    x, y = torch.stack([b.x for b in batches]), torch.stack([b.y for b in batches])
    return SubBatch(members, x, y, masks)


def _get_batch_sizes(loader: Batches) -> list[int]:
    """The row count of each batch in an epoch."""
    sizes = [loader.batch_size] * (len(loader) - 1)
    return [size * loader.member_count for size in (*sizes, len(loader.x) - sum(sizes))]
