"""Timing a sweep on the features of a frozen ResNet-18."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from inputs import create_image_directory, use_empty_cache
from processes import BENCHMARK_DIRECTORY, TRAIN, time_process
from timing import Benchmark, Row, format_speedup

INPUT_SIZE, EPOCHS = 64, 13  # the latter is `epochs=auto` for 500 images
RATES = [index / 10 for index in range(8)]
SPLIT_SIZES = {"train": 500, "val": 100, "test": 100}


def _create_splits() -> Path:
    directory, source = Path("fine_tuning").resolve(), create_image_directory(32) / "train"
    start = 0
    for split, count in SPLIT_SIZES.items():
        for index in range(start, start := start + count):
            name = f"{index % 3}/{index}.jpg"
            (directory / split / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source / name, directory / split / name)
    return directory


def time_frozen_sweep(benchmark: Benchmark) -> Iterator[Row]:
    import timm  # an extra, which the other parts do not need

    root = _create_splits()
    timm.create_model("resnet18.a1_in1k", pretrained=True)  # the download is not timed

    def time_stock() -> float:
        with TemporaryDirectory() as out:
            script = BENCHMARK_DIRECTORY / "stock_frozen.py"
            return time_process(script, root, out, INPUT_SIZE, EPOCHS, *RATES)

    def time_reglab() -> float:
        model = "model=timm", f"model.input_size={INPUT_SIZE}", "freeze=true", f"epochs={EPOCHS}"
        sweep = "-m", "data=image_folder", f"data.root={root}", *model
        with TemporaryDirectory() as out, use_empty_cache():  # so each round computes the features
            rates = f"dropout={','.join(map(str, RATES))}"
            return time_process(TRAIN[0], *sweep, *TRAIN[1:], rates, f"out={out}")

    label = f"8 runs on a frozen ResNet-18, 500 images at {INPUT_SIZE} px, against stock Lightning"
    yield format_speedup(label, *benchmark.time_interleaved(time_stock, time_reglab))


PARTS = {"frozen": time_frozen_sweep}
