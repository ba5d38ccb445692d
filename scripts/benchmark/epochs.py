"""Timing one epoch, including its validation, inside this process."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from plain_loops import build_mlp, compute_accuracy, train_epoch
from timing import Reducer, measure_seconds
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset
from torchvision import transforms
from torchvision.datasets import FashionMNIST, ImageFolder

from reglab.config.compose import compose_configs
from reglab.networks.mlp import MLP
from reglab.run import run_job
from reglab.sweeps.planning import plan_sweep
from reglab.training.job import Placement


def time_epoch(*options: str, epochs: int = 4, reduce: Reducer = statistics.median) -> float:
    """Return the seconds per epoch of a reglab run with the overrides `options`."""
    return reduce(time_run_epochs(*options, epochs=epochs))


def time_run_epochs(*options: str, epochs: int, threads: int | None = None) -> list[float]:
    """Return the duration of each epoch but the first. They include a checkpoint every 3 s."""
    with tempfile.TemporaryDirectory() as out:
        configs = compose_configs([["accelerator=cpu", *options, f"epochs={epochs}"]])
        (job,) = plan_sweep(configs, Path(out))
        end_times: list[float] = []
        placement = Placement(threads or torch.get_num_threads())
        result = run_job(job, placement, lambda _: end_times.append(time.perf_counter()))
    assert result.status == "finished", result.message
    return [end - start for start, end in itertools.pairwise(end_times)]


def time_plain_epoch(
    root: Path,
    train_size: int,
    val_size: int,
    hidden: Sequence[int] = (256, 256),
    batch_size: int = 256,
    fast_paths: bool = False,
) -> float:
    """Return the fastest of three epochs of a plain loop. `fast_paths` uses reglab's layers."""
    data, rates = FashionMNIST(root), [0.2, *[0.5] * (len(hidden) - 1)]
    if fast_paths:
        network: nn.Module = MLP(784, 10, hidden, dropout=rates)
    else:
        network = build_mlp([784, *hidden, 10], nn.ReLU, rates)
    x, y = data.data[: train_size + val_size] / 255, data.targets[: train_size + val_size]
    return _time_plain_loop(network, x, y, train_size, batch_size, fused=fast_paths)


def time_plain_image_epoch(root: Path, train_size: int, val_size: int) -> float:
    """Like `time_plain_epoch`, but on the images under `root`, loaded into memory first."""
    dataset = ImageFolder(root / "train", transforms.ToTensor())
    x, y = next(iter(DataLoader(dataset, train_size + val_size, shuffle=True)))
    return _time_plain_loop(
        build_mlp([x[0].numel(), 256, 256, 3], nn.ReLU, [0.2, 0.5]), x, y, train_size, 256
    )


def _time_plain_loop(
    network: nn.Module, x: Tensor, y: Tensor, train_size: int, batch_size: int, fused: bool = False
) -> float:
    optimizer = torch.optim.SGD(network.parameters(), lr=0.01, fused=fused or None)

    def run_epoch() -> None:
        batches = ((x[rows], y[rows]) for rows in torch.randperm(train_size).split(batch_size))
        train_epoch(network, optimizer, batches)
        compute_accuracy(network, [(x[train_size:], y[train_size:])])

    run_epoch()
    return min(measure_seconds(run_epoch) for _ in range(3))


def time_torchvision_epoch(root: Path) -> float:
    """Return the duration of one epoch with torchvision's per-image augmentations."""
    steps = [transforms.RandomCrop(28, padding=4), transforms.RandomHorizontalFlip()]
    steps += [transforms.RandomRotation(15, transforms.InterpolationMode.BILINEAR)]
    augment = transforms.Compose([*steps, transforms.ToTensor()])
    train = Subset(FashionMNIST(root, transform=augment), range(55_000))
    val = Subset(FashionMNIST(root, transform=transforms.ToTensor()), range(55_000, 60_000))
    network = build_mlp([784, 256, 256, 10], nn.ReLU, [0.2, 0.5])
    optimizer = torch.optim.SGD(network.parameters(), lr=0.5)

    def run_epoch() -> None:
        train_epoch(network, optimizer, DataLoader(train, 256, shuffle=True))
        compute_accuracy(network, DataLoader(val, 256))

    return measure_seconds(run_epoch)
