"""The LightningDataModule: batches of the splits that `data/splits.py` makes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from lightning import LightningDataModule
from torch import nn

from reglab.data.batches import Batches
from reglab.data.evaluation_steps import fit_image_steps
from reglab.data.lazy import LazyArray, select_inputs
from reglab.data.limits import EVAL_BATCH_SIZE
from reglab.data.preprocessing import Normalize, Preprocessing, Transform
from reglab.data.source import Samples, Source
from reglab.data.splits import Splits, split_source
from reglab.data.streaming import count_workers, iterate_chunks

MAX_LOADED_VAL_BYTES = 2**28
MAX_SCORED_STREAMED_ROWS = 2_000


class DataModule(LightningDataModule):
    """Keeps the splits on the device, and normalises and augments each batch there.

    Args:
        source: The data, which `split_source` splits, or finished `Splits`.
        batch_size: Samples per training step, over all ranks together.
        augment: `Augmentation`s, or transforms of one sample. Only training batches get them.
        seed: Determines the split, the batch order and the augmentations' random numbers.
        split_options: Arguments of `split_source`, such as `train_size`, `folds` and `normalize`.
    """

    def __init__(
        self,
        source: Source | Splits,
        batch_size: int = 256,
        augment: Sequence[Transform] = (),
        seed: int = 0,
        **split_options: Any,
    ) -> None:
        super().__init__()
        if isinstance(source, Source):
            source = split_source(source, seed, **split_options)
        sample_shape = source.train.x.shape[1:]
        source = replace(source, encoder=fit_image_steps(source.encoder, sample_shape, augment))
        self.splits = source
        self.batch_size = batch_size
        self.augment = augment
        self.seed = seed
        self.eval_batch_size = EVAL_BATCH_SIZE
        self.member_count = 1  # each member of an ensemble gets its own batch order
        self.is_augment_fixed = True  # false if an augmentation follows a schedule
        self.loader_workers: int | str = "auto"  # the processes that read streamed data
        self._core_count = torch.get_num_threads()
        self.task = source.task
        self.classes, self.n_outputs = self.task.classes, self.task.n_outputs
        self.input_shape: tuple[int, ...] = source.encoder.get_network_shape(sample_shape)

    def train_dataloader(self) -> Batches:
        batches = self.build_batches(self.splits.train, self.batch_size, self.augment)
        batches.seed, batches.member_count = self.seed, self.member_count
        batches.is_chunked = self.is_augment_fixed and batches.preprocessing.is_chunkable
        if trainer := self.trainer:
            batches.get_epoch = lambda: trainer.current_epoch
            if _has_batch_norm(trainer.lightning_module):
                batches.min_batch_size = max(2, trainer.world_size)
        return batches

    def val_dataloader(self) -> Batches:
        x, y = self.splits.val
        if isinstance(x, LazyArray) and len(x) * x.reader.row_bytes <= MAX_LOADED_VAL_BYTES:
            x = x.join_chunks(iterate_chunks(x, self._count_workers(x)), len(x))  # read it once
        return self.build_batches(Samples(x, y))

    def test_dataloader(self) -> Batches:
        return self.build_batches(self.splits.test)

    def build_scored_train_batches(self) -> Batches:
        """The training set, for its final score. Of streamed data, a sample of it."""
        x, y = self.splits.train
        if isinstance(x, LazyArray) and len(x) > MAX_SCORED_STREAMED_ROWS:
            rows = np.random.default_rng(0).permutation(len(x))[:MAX_SCORED_STREAMED_ROWS]
            x, y = select_inputs(x, rows), y[rows]
        return self.build_batches(Samples(x, y))

    def build_batches(
        self, samples: Samples, batch_size: int | None = None, augment: Sequence[Transform] = ()
    ) -> Batches:
        """Normalised batches of `samples`, unshuffled, on the trainer's device."""
        device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
        x, y = samples.x, torch.from_numpy(self.task.for_loss(samples.y))
        normalize = Normalize.from_encoder(self.splits.encoder)
        eval_size, worker_count = self.eval_batch_size, 0
        if isinstance(x, LazyArray):
            eval_size, worker_count = min(eval_size, x.reader.chunk_size), self._count_workers(x)
        else:
            storage = device if _can_fit_on_device(samples, device) else "cpu"
            x = torch.from_numpy(x)
            if self.splits.encoder.takes_doubles:  # once, and here: not every GPU has float64
                x, normalize = normalize.scale_inputs(x), Normalize(0, 1, expand=normalize.expand)
            x, y = x.to(storage), y.to(storage)
        preprocessing = Preprocessing(normalize, augment, self.n_outputs).to(device)
        batches = Batches(x, y, preprocessing, batch_size or eval_size, device)
        batches.worker_count = worker_count
        if self.trainer:
            batches.rank, batches.world_size = self.trainer.global_rank, self.trainer.world_size
        return batches

    def _count_workers(self, x: LazyArray) -> int:
        return count_workers(self.loader_workers, x.reader, self._core_count)


def _can_fit_on_device(samples: Samples, device: torch.device) -> bool:
    """Most of a GPU's memory is left for the network, and for the other jobs of a sweep."""
    return device.type != "cuda" or samples.x.nbytes < torch.cuda.mem_get_info(device)[0] / 4


def _has_batch_norm(module: nn.Module) -> bool:
    classes = nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm
    return any(isinstance(layer, classes) for layer in module.modules())
