"""Timing data loading, the other commands and the Python API."""

from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
from inputs import create_image_directory, use_empty_cache
from processes import REGLAB, TRAIN, run_python, time_process
from timing import Benchmark, Row, format_single, format_slowdown, format_speedup, measure_seconds
from torchvision.datasets import ImageFolder
from torchvision.transforms import PILToTensor

import reglab

TINY = ("data=toy", "hidden=[16]", "epochs=5", "lr=0.01")


@cache
def _train_on_images() -> Path:
    data = "data=image_folder", f"data.root={create_image_directory(32)}"
    run_python(*TRAIN, *data, "epochs=1", "out=on_images")
    return Path("on_images")


@cache
def _train_500_runs() -> Path:
    grid = "dropout=range(0,0.5,0.05)", "l2=range(0,0.01,0.001)", "seed=range(5)"
    run_python(*TRAIN, "-m", *TINY, *grid, "out=many")
    return Path("many")


def _time_loading(root: Path, side: int) -> float:
    """Time `image_folder` in a new process, so that no decoder workers are reused."""
    call = f"lambda: image_folder({str(root)!r}, {side})"
    code = f"import timeit; from reglab import image_folder; print(timeit.timeit({call}, number=1))"
    return float(run_python("-c", code))


def time_image_loading(benchmark: Benchmark) -> Iterator[Row]:
    for side in (32, 64):
        root = create_image_directory(side) / "train"
        candidate = partial(_time_loading, root, side)
        baseline = partial(
            measure_seconds, lambda root: list(ImageFolder(root, PILToTensor())), root
        )
        stock, first = benchmark.time_interleaved(baseline, use_empty_cache()(candidate))
        with use_empty_cache():
            candidate()
            (second,) = benchmark.time_interleaved(candidate)
        yield format_speedup(f"15,000 images of {side}×{side}, against `ImageFolder`", stock, first)
        yield format_speedup("the same again", stock, second)


def time_commands(benchmark: Benchmark) -> Iterator[Row]:
    run, train = _train_on_images(), create_image_directory(32) / "train"
    floor, *times = benchmark.time_interleaved(
        partial(time_process, "-c", "import torch"),
        partial(time_process, *REGLAB, "predict", run, train / "0/0.jpg"),
        partial(time_process, *REGLAB, "predict", run, train / "0", train / "1"),
        partial(time_process, *REGLAB, "evaluate", run),
    )
    labels = "`predict` on 1 file, against importing torch", "on 10,000 files", "`evaluate`"
    yield from (
        format_slowdown(label, floor, candidate)
        for label, candidate in zip(labels, times, strict=True)
    )

    report = partial(time_process, *REGLAB, "report")
    one, many = benchmark.time_interleaved(partial(report, run), partial(report, _train_500_runs()))
    yield format_single("`report` on 1 run", one)
    yield format_single("`report` on 500 runs", many)

    tune = partial(time_process, *REGLAB, "tune", *TINY, "dropout=0..0.5", "l2=1e-5..1e-2:log")
    sweep = partial(time_process, *TRAIN, "-m", *TINY)
    few_trials, more_trials, few_jobs, more_jobs = benchmark.time_interleaved(
        *(partial(tune, "tune.seeds=0", f"tune.trials={n}") for n in (10, 110)),
        *(partial(sweep, f"seed=range({n})") for n in (10, 110)),
    )
    yield format_single(
        "`tune`, each further trial of a tiny network", (more_trials - few_trials) / 100
    )
    yield format_single("a sweep, each further job of it", (more_jobs - few_jobs) / 100)


def time_api(benchmark: Benchmark) -> Iterator[Row]:
    call = "import reglab; reglab.train(accelerator='cpu')"
    times = benchmark.time_interleaved(
        partial(time_process, *TRAIN), partial(time_process, "-c", call)
    )
    yield format_slowdown("`reglab.train()`, whole process, against `train.py`", *times)

    tiny = {"data": "toy", "hidden": [16], "epochs": 5, "accelerator": "cpu"}
    model, x = reglab.load_model(_train_on_images()), np.zeros((10_000, 3, 32, 32), np.uint8)
    calls = {
        "`reglab.train` again, on a tiny network": partial(reglab.train, tiny, quiet=True),
        "`load_model`": partial(reglab.load_model, _train_on_images()),
        "`model.predict` on 1 image": partial(model.predict, x[:1]),
        "`model.predict` on 10,000": partial(model.predict, x),
        "the same with `samples=20`": partial(model.predict, x, 20),
        "`load_sweep` on 500 runs": partial(reglab.load_sweep, _train_500_runs()),
    }
    for label, function in calls.items():
        function()  # a warm-up, which excludes imports from the time
        yield format_single(label, *benchmark.time_interleaved(partial(measure_seconds, function)))


PARTS = {"loading": time_image_loading, "commands": time_commands, "api": time_api}
