"""Lightning's `Trainer`, configured from a run's options."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hydra
import torch
from lightning import Callback, Trainer
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import Strategy

from reglab.config.schema import BUILT_IN_MLP, Config
from reglab.errors import Refusal
from reglab.speed.graphs import GraphStrategy
from reglab.speed.lean import LeanStrategy, NullProfiler
from reglab.training import checkpoints

LOG_INTERVAL_STEPS = 50  # Lightning's default


class CheckpointIO(TorchCheckpointIO):
    """Routes Lightning's checkpoints through `checkpoints.py`.

    The default class stages a file in the temporary directory, and ignores a `PermissionError`.
    """

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, *_: Any, **__: Any) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        checkpoints.save_checkpoint(checkpoint, Path(path))

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        return checkpoints.load_checkpoint(Path(path))


def resolve_accelerator(config: Config) -> str:
    """Return `cpu`, `cuda` or `mps` for the option `accelerator`. Refuse an unavailable device."""
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    gpu = next((name for name in available if available[name]), None)
    if config.accelerator == "cpu" or (config.accelerator == "auto" and not gpu):
        return "cpu"
    if not gpu or config.accelerator not in ("auto", "gpu", gpu):
        raise Refusal(f"accelerator={config.accelerator}: PyTorch finds no such device here")
    return gpu


def build_trainer(
    config: Config,
    directory: Path,
    callbacks: Sequence[Callback] = (),
    loggers: Sequence[Logger] = (),
    train_size: int = 0,
    slot: int = 0,
) -> Trainer:
    """Return the `Trainer` of a run.

    Args:
        config: The run's options. Those under `trainer` are passed to Lightning.
        directory: The trainer's `default_root_dir`.
        callbacks: All callbacks. Lightning adds no checkpointing or progress bar of its own.
        loggers: All loggers.
        train_size: The number of training samples, which bounds the logging interval.
        slot: The index among concurrent jobs, which are assigned to the GPUs round-robin.
    """
    accelerator = resolve_accelerator(config)
    devices: int | list[int] = config.devices
    device = torch.device("cpu")
    if accelerator != "cpu":
        gpu_count = torch.get_device_module(accelerator).device_count()
        if config.devices > gpu_count:
            raise Refusal(f"devices={devices}: only {gpu_count} visible; or set accelerator=cpu")
        devices = [(slot * config.devices + rank) % gpu_count for rank in range(config.devices)]
        device = torch.device(accelerator, devices[0])

    options = {name: value for name, value in config.trainer.items() if name != "callbacks"}
    arguments: dict[str, Any] = {
        "profiler": NullProfiler(),
        # At most one epoch, or the per-step values of a short run would never be logged.
        "log_every_n_steps": min(max(train_size // config.batch_size, 1), LOG_INTERVAL_STEPS),
        **hydra.utils.instantiate(options, _convert_="all"),
    }
    return Trainer(
        accelerator=accelerator,
        devices=devices,
        num_nodes=config.num_nodes,
        strategy=_select_strategy(config, device),
        sync_batchnorm=config.world_size > 1 and config.model.target != BUILT_IN_MLP,
        precision=config.precision,
        max_epochs=config.epochs,
        check_val_every_n_epoch=config.val_every,
        callbacks=list(callbacks),
        logger=list(loggers),
        plugins=[CheckpointIO(), LightningEnvironment()],  # reglab starts the ranks, even in SLURM
        default_root_dir=directory,
        num_sanity_val_steps=0,
        enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
        enable_progress_bar=any(isinstance(callback, ProgressBar) for callback in callbacks),
        enable_model_summary=False,
        **arguments,
    )


def _select_strategy(config: Config, device: torch.device) -> str | Strategy:
    """DDP, or a faster single-device strategy that still calls every overridden hook."""
    if config.world_size > 1:
        return "ddp"
    return GraphStrategy(device) if device.type == "cuda" else LeanStrategy(device)


def get_device_name(trainer: Trainer) -> str:
    """Return the model name of the CUDA GPU, or else the device type, such as `cpu`."""
    device = trainer.strategy.root_device
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
