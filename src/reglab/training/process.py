"""The process-wide settings of a run: environment variables, threads and log levels."""

import logging
import os
import random
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import lightning
import numpy as np
import torch
from lightning.fabric.utilities.warnings import PossibleUserWarning
from lightning.pytorch.utilities import rank_zero_only

import reglab
from reglab.config.schema import BUILT_IN_MLP
from reglab.data.lazy import Inputs, LazyArray
from reglab.training.job import Job, Placement

MAX_SMALL_WEIGHTS = 1_000_000
VERSIONS = {"reglab": reglab.__version__}
VERSIONS |= {library.__name__: str(library.__version__) for library in (torch, lightning)}


@contextmanager
def configure_process(placement: Placement) -> Iterator[None]:
    """Apply `placement` to this process, and restore its settings and random state afterwards.

    Denormal numbers are flushed to zero, because strong decay takes weights below 1e-38, where
    Intel's processors are very slow.
    """
    with _use_environment(placement), ExitStack() as undo, silence_lightning():
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.callback(torch.set_flush_denormal, False)
        torch.set_num_threads(placement.threads)
        torch.set_flush_denormal(True)
        yield
        if placement.environment and torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


@contextmanager
def _use_environment(placement: Placement) -> Iterator[None]:
    """Set the environment variables and Lightning's rank during the block.

    A cluster scheduler's task has a rank too, which Lightning read at import as the run's rank.
    Without `OMP_NUM_THREADS`, Lightning's DDP chooses the thread count. NVML's check for a GPU is
    disabled because it is slow, and Adam makes that check in every step.
    """
    rank_holder: Any = rank_zero_only  # Lightning stores the rank on this function
    previous_variables, previous_rank = os.environ.copy(), rank_holder.rank
    try:
        os.environ.update(OMP_NUM_THREADS=str(placement.threads), PYTORCH_NVML_BASED_CUDA_CHECK="0")
        os.environ.update(RANK=str(placement.rank), LOCAL_RANK="0", NODE_RANK="0")
        os.environ.update(placement.environment)
        os.environ["GROUP_RANK"] = os.environ["NODE_RANK"]
        rank_holder.rank = placement.rank
        yield
    finally:
        os.environ.clear()
        os.environ.update(previous_variables)
        rank_holder.rank = previous_rank


@contextmanager
def silence_lightning() -> Iterator[None]:
    """Hide the banners, the tips, and the warnings about Lightning's own use of torch."""
    with ExitStack() as undo, warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=PossibleUserWarning)
        warnings.filterwarnings("ignore", category=FutureWarning, module="lightning")
        warnings.filterwarnings("ignore", "GPU available but not used")
        warnings.filterwarnings("ignore", "Checkpoint directory .* is not empty")  # on resuming
        for logger in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric")):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        yield


def reserve_loader_cores(job: Job, train_inputs: Inputs) -> None:
    """Leave half of the run's cores to the loader's workers, if reading is most of a step's work.

    That holds for a small MLP, whose idle threads would spin on the cores that the workers need.
    The thread count affects rounding, so it does not depend on the option `loader_workers`.
    """
    is_small = job.config.model.target == BUILT_IN_MLP and job.weight_count < MAX_SMALL_WEIGHTS
    if is_small and isinstance(train_inputs, LazyArray) and train_inputs.reader.needs_workers:
        torch.set_num_threads(max(torch.get_num_threads() // 2, 1))
