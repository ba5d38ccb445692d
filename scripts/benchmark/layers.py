"""Each fast path against the stock PyTorch that it replaces, forward and backward."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from timing import Benchmark, Row, format_speedup, measure_seconds
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms import InterpolationMode, v2

import reglab
from reglab.regularizers import gradients
from reglab.regularizers.augmentation import PerSample
from reglab.speed.linear import Linear

SIZES = [(rows, width) for rows in (32, 256, 4096) for width in (100, 256, 2048)]
IMAGE_SHAPES = [(32, 1, 28, 28), (256, 1, 28, 28), (32, 3, 64, 64), (256, 3, 64, 64)]

Workload = Callable[[], object]
Pair = tuple[str, Workload, Workload]  # the size, stock PyTorch, reglab


def _iterate_dropout_pairs() -> Iterator[Pair]:
    for size in SIZES:
        yield str(size), *_build_workloads(size, nn.Dropout(0.3), reglab.Dropout(0.3))


def _iterate_linear_pairs() -> Iterator[Pair]:
    for size in SIZES:
        yield (
            str(size),
            *_build_workloads(size, nn.Linear(size[1], size[1]), Linear(size[1], size[1])),
        )


def _build_workloads(
    size: tuple[int, int], baseline: nn.Module, candidate: nn.Module
) -> tuple[Workload, Workload]:
    x, upstream = torch.randn(size, requires_grad=True), torch.randn(size)

    def run_forward_backward(layer: nn.Module) -> object:
        return torch.autograd.grad(layer(x), [x, *layer.parameters()], upstream)

    return partial(run_forward_backward, baseline), partial(run_forward_backward, candidate)


def _iterate_penalty_pairs() -> Iterator[Pair]:
    def apply_autograd(w: Tensor) -> None:
        (1e-4 * w.abs().sum() + 1e-4 * w.square().sum()).backward()

    def apply_closed_form(w: Tensor) -> None:
        with torch.no_grad():
            gradients.add_l1_gradient(w.grad, w, 1e-4)
            gradients.add_l2_gradient(w.grad, w, 1e-4)

    for width in (100, 256, 2048):
        w = nn.Linear(width, width).weight
        w.grad = torch.zeros_like(w)
        yield str((width, width)), partial(apply_autograd, w), partial(apply_closed_form, w)


def _iterate_optimizer_pairs(optimizer: Callable[..., torch.optim.Optimizer]) -> Iterator[Pair]:
    for hidden in ([100] * 2, [256] * 2, [2048] * 2, [256] * 12):
        parameters = list(reglab.MLP(784, 10, hidden).parameters())
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        baseline, candidate = optimizer(parameters), optimizer(parameters, fused=True)
        yield f"{len(hidden)} × {hidden[0]}", baseline.step, candidate.step


def _iterate_loader_pairs() -> Iterator[Pair]:
    source = reglab.fashion_mnist()
    for size in (32, 256, 4096):
        data = reglab.DataModule(source, size, train_size=4096)
        x, y = map(torch.from_numpy, data.splits.train)
        baseline = DataLoader(TensorDataset(x / 255, y), size, shuffle=True)
        yield f"batch {size}", partial(list, baseline), partial(list, data.train_dataloader())


def _iterate_augmentation_pairs(
    candidate: nn.Module, build_baseline: Callable[[int], nn.Module]
) -> Iterator[Pair]:
    """torchvision samples its parameters once per call, so it gets one image at a time."""
    for shape in IMAGE_SHAPES:
        x = torch.rand(shape)
        yield str(shape), partial(PerSample(build_baseline(shape[-1])), x), partial(candidate, x)


def time_layers(benchmark: Benchmark) -> Iterator[Row]:
    rotation = v2.RandomRotation(15, InterpolationMode.BILINEAR)
    paths = {
        "dropout": _iterate_dropout_pairs(),
        "linear": _iterate_linear_pairs(),
        "L1 and L2": _iterate_penalty_pairs(),
        "SGD": _iterate_optimizer_pairs(torch.optim.SGD),
        "SGD with momentum": _iterate_optimizer_pairs(partial(torch.optim.SGD, momentum=0.9)),
        "Adam": _iterate_optimizer_pairs(torch.optim.Adam),
        "batches": _iterate_loader_pairs(),
        "flip": _iterate_augmentation_pairs(reglab.Flip(), lambda _: v2.RandomHorizontalFlip()),
        "crop": _iterate_augmentation_pairs(
            reglab.Crop(), lambda side: v2.RandomCrop(side, padding=4)
        ),
        "rotation": _iterate_augmentation_pairs(reglab.Rotation(), lambda _: rotation),
    }
    for name, pairs in paths.items():
        for size, *workloads in pairs:
            timers = [partial(measure_seconds, workload) for workload in workloads]
            yield format_speedup(
                f"{name}, {size}", *benchmark.time_interleaved(*timers, repeats=10)
            )


PARTS = {"layers": time_layers}
