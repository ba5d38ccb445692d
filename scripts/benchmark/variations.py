"""Epoch times for network shapes that reglab was not tuned for, and with each regulariser."""

from collections.abc import Iterator
from functools import partial

import epochs
from inputs import create_image_directory
from timing import Benchmark, Row, format_slowdown, format_speedup

SHAPES = [  # hidden, batch size, training samples
    ((256, 256), 32, 2_048),
    ((256, 256), 4096, 16_384),
    ((100, 100), 256, 10_240),
    ((2048, 2048), 256, 1_280),
    ((256,) * 12, 256, 2_560),
]
REGULARIZERS = [
    *("l1=1e-5", "l1=1e-5 l1_proximal=true", "l2=1e-4", "weight_decay=1e-3"),
    *("group_lasso=1e-4", "max_norm=1", "label_smoothing=0.1", "batch_norm=true"),
    *("input_gradient=1e-3", "fgsm=0.01", "input_dropout=0.1", "input_noise=0.1", "cutout=0.3"),
    *("mixup=1", "cutmix=1", "ema=0.99", "swa=1", "augment=crop", "augment=hflip"),
    *("augment=rotation", "precision=bf16-mixed"),
]
STRONG_DECAY = ["l2=1", "l2=1 momentum=0.5", "l2=1 optimizer=adam lr=0.001", "l1=0.1"]
SMALL = ["data.train_size=2560", "data.val_size=50", "data.test_size=50", "lr=0.1"]


def time_shapes(benchmark: Benchmark) -> Iterator[Row]:
    for hidden, batch_size, n in SHAPES:
        sizes = [f"data.train_size={n}", f"data.val_size={n // 10}", "data.test_size=50"]
        options = [f"hidden={list(hidden)}", f"batch_size={batch_size}", "lr=0.05", *sizes]
        baseline = partial(epochs.time_plain_epoch, benchmark.data, n, n // 10, hidden, batch_size)
        times = benchmark.time_interleaved(
            baseline, partial(epochs.time_epoch, *options, reduce=min), repeats=3, reduce=min
        )
        yield format_speedup(
            f"{len(hidden)}×{hidden[0]} units, batch {batch_size}, {n:,} samples", *times
        )

    root = create_image_directory(64)
    data = ["data=image_folder", f"data.root={root}", "data.size=64", "data.val_size=256"]
    candidate = partial(epochs.time_epoch, *SMALL, *data, "lr=0.01", reduce=min)
    baseline = partial(epochs.time_plain_image_epoch, root, 2560, 256)
    yield format_speedup(
        "64×64 RGB, 2,560 samples",
        *benchmark.time_interleaved(baseline, candidate, repeats=3, reduce=min),
    )


def time_regularizers(benchmark: Benchmark) -> Iterator[Row]:
    unregularized = partial(epochs.time_epoch, *SMALL, epochs=5, reduce=min)
    for options in REGULARIZERS:
        times = benchmark.time_interleaved(
            unregularized, partial(unregularized, *options.split()), repeats=4
        )
        yield format_slowdown(f"`{options}`", *times)


def time_denormals(benchmark: Benchmark) -> Iterator[Row]:
    """Compare late epochs with early ones, as weights take about 400 steps to fall below 1e-38."""
    for options in STRONG_DECAY:
        # One thread, because threads that are already running would not flush denormals.
        run = partial(epochs.time_run_epochs, *SMALL, *options.split(), epochs=100, threads=1)
        runs = [run() for _ in range(benchmark.rounds)]
        early = min(min(times[:20]) for times in runs)
        late = min(min(times[-20:]) for times in runs)
        yield format_slowdown(f"`{options}`, steps 800 to 1,000 against the first 200", early, late)


PARTS = {"shapes": time_shapes, "regularizers": time_regularizers, "denormals": time_denormals}
