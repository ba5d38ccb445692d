"""Batching by tensor indexing, which avoids the per-sample overhead of a `DataLoader`.

Several batches are preprocessed together as one chunk: on a CPU as many as fit in its cache, and
on a GPU, where each operation costs a kernel launch, far more. Streamed inputs are read
by the chunk, in the workers of a `DataLoader`.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from reglab.data.lazy import LazyArray
from reglab.data.preprocessing import Preprocessing
from reglab.data.streaming import map_in_workers
from reglab.seeds import derive_seed, use_seed

CHUNK_ELEMENTS_CPU = 2**18
CHUNK_ELEMENTS_GPU = 2**24


@dataclass
class Batch:
    """One rank's shard of a batch. It unpacks as `x, y = batch`, like a `DataLoader`'s.

    Attributes:
        weight: The shard's weight in the mean over ranks. It is 0 for a padding sample.
    """

    x: Tensor
    y: Tensor
    weight: float = 1.0

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.x, self.y))

    def __getitem__(self, index: int) -> Tensor:
        return (self.x, self.y)[index]

    def to(self, device: torch.device, **options: Any) -> "Batch":
        """Return the batch on `device`, as `Tensor.to` does."""
        return Batch(self.x.to(device, **options), self.y.to(device, **options), self.weight)


def get_batch_weight(batch: Any) -> float:
    """Return `batch.weight`, or 1 for a batch from any other loader."""
    return batch.weight if isinstance(batch, Batch) else 1.0


@dataclass
class Batches:
    """Iterates over one rank's shard of each batch. The batches don't depend on `world_size`.

    Attributes:
        x: The inputs, either on `device` or on the host, from where chunks are copied, or lazy.
        y: The targets, on the same device as `x`, or on the host.
        batch_size: The number of samples in a batch, over all ranks.
        seed: The seed of the order and the augmentations. None disables shuffling.
        min_batch_size: A smaller last batch is merged into the previous one.
        get_epoch: Returns the current epoch, on which the order and the augmentations depend.
        member_count: The number of ensemble members. Each has a separate order, and a batch
            interleaves their samples.
        is_chunked: Whether batches may be preprocessed together, and thus before their step.
        worker_count: The number of processes that read lazy inputs.
    """

    x: Tensor | LazyArray
    y: Tensor
    preprocessing: Preprocessing
    batch_size: int
    device: torch.device
    seed: int | None = None
    min_batch_size: int = 1
    rank: int = 0
    world_size: int = 1
    get_epoch: Callable[[], int] = lambda: 0
    member_count: int = 1
    is_chunked: bool = True
    worker_count: int = 0

    def __len__(self) -> int:
        full_count, remainder = divmod(len(self.x), self.batch_size)
        return max(full_count + (remainder >= self.min_batch_size), 1)

    def __iter__(self) -> Iterator[Batch]:
        order, size, count = self._sample_order(), self.batch_size, len(self)
        starts = list(range(size, count * size, size))
        batch_rows = order.tensor_split(starts) if starts else [order]
        shards = [self._get_rank_shard(rows) for rows in batch_rows]
        max_elements = CHUNK_ELEMENTS_CPU if self.device.type == "cpu" else CHUNK_ELEMENTS_GPU
        layout = self.preprocessing.layout
        width = self.member_count * (layout.width if layout else math.prod(self.x.shape[1:]))
        batches_per_chunk = max(max_elements // (size * width), 1) if self.is_chunked else 1
        chunks = list(itertools.batched(shards, batches_per_chunk))
        chunk_rows = [_concatenate_rows([rows for rows, _ in chunk]) for chunk in chunks]
        for index, x in enumerate(self._iterate_inputs(chunk_rows)):
            x, y = self._preprocess_chunk(x, chunk_rows[index], index * batches_per_chunk)
            rows, weights = zip(*chunks[index], strict=True)
            if len(rows) == 1:  # `split` would take as long as the preprocessing
                yield Batch(x, y, *weights)
            else:
                sizes = [len(shard) for shard in rows]
                yield from map(Batch, x.split(sizes), y.split(sizes), weights)

    def _sample_order(self) -> Tensor:
        """Return this epoch's row order. It is drawn on the host, so it is device-independent."""
        n = len(self.x)
        if self.seed is None:
            return torch.arange(n, device=self.y.device)
        generator = torch.Generator().manual_seed(derive_seed(self.seed, "order", self.get_epoch()))
        orders = [torch.randperm(n, generator=generator) for _ in range(self.member_count)]
        order = torch.stack(orders, 1) if self.member_count > 1 else orders[0]
        return _move_to_device(order, self.y.device)

    def _get_rank_shard(self, rows: Tensor) -> tuple[Tensor, float]:
        """Return this rank's rows of a batch, and their weight.

        An empty shard gets a padding sample, or the other ranks would wait for this one's step.
        """
        if self.world_size == 1:
            return rows.flatten(), 1.0
        shard = rows[self.rank :: self.world_size]
        weight = len(shard) * self.world_size / len(rows)
        return (shard if len(shard) else rows[:1]).flatten(), weight

    def _iterate_inputs(self, chunk_rows: list[Tensor]) -> Iterator[Tensor]:
        if isinstance(x := self.x, Tensor):
            return (x.index_select(0, rows) for rows in chunk_rows)
        seed = None if self.seed is None else derive_seed(self.seed, "dataset", self.get_epoch())
        calls = [(x.rows[rows.numpy()], seed) for rows in chunk_rows]
        chunks = map_in_workers(x.reader.read_rows, calls, self.worker_count)
        return (torch.from_numpy(x.reader.to_canonical(chunk)) for chunk in chunks)

    def _preprocess_chunk(self, x: Tensor, rows: Tensor, first_batch: int) -> tuple[Tensor, Tensor]:
        x, y = (_move_to_device(t, self.device) for t in (x, self.y.index_select(0, rows)))
        if not self.preprocessing.is_random:
            return self.preprocessing.forward(x, y)
        seed = derive_seed(self.seed or 0, "augment", self.get_epoch(), first_batch, self.rank)
        with use_seed(seed, self.device):
            return self.preprocessing.forward(x, y)


def _concatenate_rows(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _move_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy asynchronously only to CUDA: MPS may read a temporary tensor after it has been freed."""
    return tensor.to(device, non_blocking=device.type == "cuda")
