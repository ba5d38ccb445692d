"""Comparisons of whole runs and epochs with stock Lightning and with hand-written loops."""

import re
import statistics
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import epochs
from floor import build_matmul_workload
from inputs import create_image_directory, use_empty_cache
from processes import BENCHMARK_DIRECTORY, TRAIN, measure_peak_memory, run_python, time_process
from timing import Benchmark, Row, format_slowdown, format_speedup, measure_seconds

from reglab.storage.directories import find_runs

STOCK = BENCHMARK_DIRECTORY / "stock_lightning.py"
LOOPS = BENCHMARK_DIRECTORY / "plain_loops.py"
SWEEP_OF_8 = ("-m", "dropout=0.2,0.5", "seed=range(4)")


def time_startup(benchmark: Benchmark) -> Iterator[Row]:
    import_time, help_time, refusal_time = benchmark.time_interleaved(
        partial(time_process, "-c", "import lightning"),
        partial(time_process, *TRAIN, "--help"),
        partial(time_process, *TRAIN, "lr=-1", exit_code=2),
    )
    yield format_slowdown("`--help`, against importing Lightning", import_time, help_time)
    yield format_slowdown("refusing a bad option", import_time, refusal_time)


def compare_memory(benchmark: Benchmark) -> Iterator[Row]:
    baseline = measure_peak_memory(STOCK, benchmark.data, "stock", "cpu", "0.2,0.5")
    candidate = measure_peak_memory(*TRAIN)
    difference = f"{candidate - baseline:+.0f} MB"
    yield "peak memory of the default run", f"{baseline:.0f} MB", f"{candidate:.0f} MB", difference


def time_default_run(benchmark: Benchmark) -> Iterator[Row]:
    yield format_speedup(
        "the default run, against stock Lightning", *_time_against_stock(benchmark, ["0.2,0.5"])
    )


def time_sweep_of_2(benchmark: Benchmark) -> Iterator[Row]:
    times = _time_against_stock(benchmark, ["0.2,0.2", "0.5,0.5"], "-m", "dropout=0.2,0.5")
    yield format_speedup("`-m dropout=0.2,0.5`", *times)


def time_sweep_of_8(benchmark: Benchmark) -> Iterator[Row]:
    rates = ["0.2,0.2", "0.5,0.5"] * 4
    yield format_speedup("a sweep of 8", *_time_against_stock(benchmark, rates, *SWEEP_OF_8))


def _time_against_stock(benchmark: Benchmark, rates: Sequence[str], *options: str) -> list[float]:
    baseline = partial(time_process, STOCK, benchmark.data, "stock", "cpu", *rates)
    return benchmark.time_interleaved(baseline, partial(time_process, *TRAIN, *options))


def compare_with_lower_bound(benchmark: Benchmark) -> Iterator[Row]:
    for label, run_count, options in [("the default run", 1, ()), ("a sweep of 8", 8, SWEEP_OF_8)]:
        floor = partial(time_process, BENCHMARK_DIRECTORY / "floor.py", run_count)
        times = benchmark.time_interleaved(floor, partial(time_process, *TRAIN, *options))
        yield format_slowdown(f"{label}, against imports and products alone", *times)


def time_short_epoch(benchmark: Benchmark) -> Iterator[Row]:
    # The fastest of many short epochs, as a shared host is seldom idle for a long one.
    plain_loop = partial(epochs.time_plain_epoch, benchmark.data, train_size=5632, val_size=512)
    sizes = ["data.train_size=5632", "data.val_size=512", "data.test_size=50"]
    reglab_epoch = partial(epochs.time_epoch, *sizes, reduce=min)
    baseline, fast_paths, candidate, with_penalties, floor = benchmark.time_interleaved(
        plain_loop,
        partial(plain_loop, fast_paths=True),
        reglab_epoch,
        partial(reglab_epoch, "l1=1e-5", "l2=1e-4"),
        lambda: min(measure_seconds(build_matmul_workload(22, 2)) for _ in range(3)),
        repeats=10,
        reduce=min,
    )
    yield format_speedup("an epoch of 22 steps, against a hand-written loop", baseline, candidate)
    yield format_slowdown("the same, against that loop with our layers", fast_paths, candidate)
    yield format_slowdown("the same, against its matrix products alone", floor, candidate)
    yield format_slowdown("the same with L1 and L2, against without", candidate, with_penalties)


def time_augmentation(benchmark: Benchmark) -> Iterator[Row]:
    times = benchmark.time_interleaved(
        partial(epochs.time_torchvision_epoch, benchmark.data),
        partial(epochs.time_epoch, "augment=[crop,hflip,rotation]"),
        repeats=2,
    )
    yield format_speedup("an epoch with crop, flip and rotation, against torchvision", *times)


def time_image_experiment(benchmark: Benchmark) -> Iterator[Row]:
    root = create_image_directory(32)
    candidate = use_empty_cache()(
        partial(time_process, *TRAIN, "experiment=l1_l2", f"data.root={root}")
    )
    times = benchmark.time_interleaved(partial(time_process, LOOPS, "l1_l2", root), candidate)
    yield format_speedup("`l1_l2`, against a loop over `ImageFolder`", *times)


def time_toy_experiment(benchmark: Benchmark) -> Iterator[Row]:
    candidate = partial(time_process, *TRAIN, "experiment=toy_overfit")
    times = benchmark.time_interleaved(partial(time_process, LOOPS, "toy_overfit"), candidate)
    yield format_speedup("`toy_overfit`, against a plain loop", *times)


def time_gpu_runs(benchmark: Benchmark) -> Iterator[Row]:
    train = TRAIN[0], "accelerator=gpu"
    started = time.perf_counter()
    stdout = run_python(STOCK, benchmark.data, "stock", "gpu", *["0.2,0.5"] * 3)
    three_jobs = time.perf_counter() - started
    first, *later = map(float, re.findall(r"^seconds (.+)", stdout, re.MULTILINE))
    process_time = statistics.median(time_process(*train, f"out={i}") for i in range(3))
    run_time = statistics.median(find_runs(Path(str(i)))[0].read_result().seconds for i in range(3))
    yield format_speedup(
        "the default run, without imports", statistics.median([first, *later]), run_time
    )
    yield format_speedup("the default run, whole process", three_jobs - sum(later), process_time)
    projected = three_jobs + 29 * statistics.mean(later)
    candidate = time_process(*train, "-m", "dropout=0.2,0.5", "seed=range(16)")
    yield format_speedup("a sweep of 32; stock projected from 3 jobs", projected, candidate)


PARTS = {
    "start": time_startup,
    "memory": compare_memory,
    "one": time_default_run,
    "two": time_sweep_of_2,
    "eight": time_sweep_of_8,
    "floors": compare_with_lower_bound,
    "epoch": time_short_epoch,
    "augmentation": time_augmentation,
    "pictures": time_image_experiment,
    "toy": time_toy_experiment,
}
