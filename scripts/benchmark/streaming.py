"""Streamed data sets against stock Lightning, and the memory that a 6 GB data set needs."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from processes import BENCHMARK_DIRECTORY, REGLAB, measure_peak_memory, time_process
from timing import Benchmark, Row, format_speedup

STOCK = BENCHMARK_DIRECTORY / "stock_streaming.py"
RECORD_SHAPE = 30_000, 3, 128, 128  # float32: 5.9 GB


def write_project(name: str, root: Path) -> list[str]:
    """Write the config of the data sets `name` in stock_streaming.py, and return the command."""
    Path("conf/data").mkdir(parents=True, exist_ok=True)
    Path("stock_streaming.py").write_bytes(STOCK.read_bytes())
    Path(f"conf/data/{name}.yaml").write_text(f"_target_: stock_streaming.{name}\nroot: {root}\n")
    return [*REGLAB, "train", f"data={name}", "accelerator=cpu", "lr=0.01"]


def write_records() -> Path:
    directory = Path("records").resolve()
    if not directory.exists():
        directory.mkdir()
        generator = np.random.default_rng(0)
        np.save(directory / "y.npy", y := np.arange(RECORD_SHAPE[0]) % 10)
        x = np.lib.format.open_memmap(directory / "x.npy", "w+", np.float32, RECORD_SHAPE)
        centers = 0.02 * generator.standard_normal((10, *x.shape[1:]), np.float32)
        for index, label in enumerate(y):
            x[index] = generator.random(x.shape[1:], np.float32) - 0.5 + centers[label]
    return directory


def compare_streaming(benchmark: Benchmark) -> Iterator[Row]:
    workloads = {"augmented_images": (benchmark.data, 5), "large_records": (write_records(), 3)}
    for name, (root, epochs) in workloads.items():
        command = write_project(name, root)
        stock_timers = [
            partial(time_process, STOCK, name, root, epochs, worker_count)
            for worker_count in (0, min(os.cpu_count() or 1, 8))
        ]
        ours, *stock = benchmark.time_interleaved(
            partial(time_process, *command, f"epochs={epochs}"), *stock_timers
        )
        for label, seconds in zip(("without", "with"), stock, strict=True):
            yield format_speedup(f"{name}, {epochs} epochs, stock {label} workers", seconds, ours)


def measure_streaming_memory(benchmark: Benchmark) -> Iterator[Row]:
    root = write_records()
    commands = {
        "a Dataset": write_project("large_records", root),
        ".npy files": [*REGLAB, "train", "data=arrays", f"data.root={root}", "accelerator=cpu"],
    }
    for name, command in commands.items():
        megabytes = measure_peak_memory(*command, "epochs=1")
        yield f"peak memory on 5.9 GB in {name}", "", f"{megabytes:.0f} MB", ""


PARTS = {"streaming": compare_streaming, "streaming-memory": measure_streaming_memory}
