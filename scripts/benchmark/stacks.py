"""Sweeps of small networks, stacked and not."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from processes import TRAIN, time_process
from timing import Benchmark, Row, format_speedup

ARRAYS = ("-m", "data=arrays", "data.root=table.npz", "lr=0.05")
SHAPES = {
    "8 runs, 2×64, batch 32": "hidden=[64,64] batch_size=32 epochs=40 seed=range(8)",
    "24 runs, 1×200, batch 100, early stops": "hidden=[200] batch_size=100 epochs=150 patience=10 "
    "optimizer=adam lr=0.003 dropout=0,0.3 seed=range(12)",
    "20 runs, 3×48, batch norm, 5 folds": "hidden=[48,48,48] batch_size=50 epochs=30 "
    "batch_norm=true data.folds=5 mixup=0.2,1 seed=range(10)",
    "8 runs, 2×256, batch 40": "hidden=[256,256] batch_size=40 epochs=30 seed=range(8)",
}


def write_table() -> None:
    generator = np.random.default_rng(0)
    x = generator.normal(size=(1000, 20)).astype(np.float32)
    signal = x[:, 0] * x[:, 1] + x[:, 2] + generator.normal(0, 0.5, 1000)
    np.savez("table.npz", x=x, y=(signal > 0).astype(int))


def compare_with_unstacked(benchmark: Benchmark) -> Iterator[Row]:
    write_table()
    for name, options in SHAPES.items():
        sweep = partial(time_process, *TRAIN, *ARRAYS, *options.split())
        yield format_speedup(
            f"{name}, against `stack=false`",
            *benchmark.time_interleaved(partial(sweep, "stack=false"), sweep),
        )


PARTS = {"stacks": compare_with_unstacked}
