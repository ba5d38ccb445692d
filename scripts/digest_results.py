"""Print a digest of the results of about 50 commands, to check that a refactoring changes none.

    python scripts/digest_results.py > before.txt
    python scripts/digest_results.py | diff before.txt -

The digests cover run names, weights, histories, scores, predictions and summary statistics. They
depend on the CPU and on the library versions, so compare them on one machine.
"""

import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import pandas as pd
import torch

import reglab

IMAGES = {"data": "arrays", "data.root": "images.npz", "hidden": [48, 48], "epochs": 3, "lr": 0.05}
TABLE = {"data": "table", "data.root": "table.csv", "data.drop": "value", "data.target": "label"}
REGRESSION = TABLE | {"data.drop": "label", "data.target": "value"}
IMAGE_VARIATIONS = [
    *({option: 1e-3} for option in ("l1", "l2", "group_lasso", "input_gradient", "fgsm")),
    *({option: 0.3} for option in ("dropout", "input_dropout", "gaussian_dropout", "dropconnect")),
    *({option: 0.3} for option in ("stochastic_depth", "label_smoothing", "r_drop", "sam", "ema")),
    *({option: 0.5} for option in ("weight_decay", "max_norm", "spectral_norm", "swa", "cutout")),
    *({option: 0.5} for option in ("activation_penalty", "mixup", "cutmix", "lookahead")),
    {"l1": 1e-3, "l1_proximal": True, "momentum": 0.9, "penalize_bias": True},
    {"l2": 1e-2, "schedule.l2": [0, 1], "schedule.dropout": [1, 0]},
    {"batch_norm": True, "sam": 0.05, "fgsm": 0.01, "label_smoothing": 0.1},
    {"layer_norm": True, "skip": True, "input_noise": 0.1, "activation": "gelu"},
    {"augment": ["crop", "hflip", "rotation"], "data.normalize": True},
    {"optimizer": "adamw", "lr": 1e-3, "scheduler": "cosine", "select": "last"},
    {"patience": 1, "epochs": 30, "data.label_noise": 0.5, "metrics": ["auroc", "ece"]},
    {"snapshot_ensemble": 2, "epochs": 4, "val_every": 3},
    {"model": "cnn", "batch_norm": True, "class_weight": "balanced", "seed": 3},
    {"precision": "bf16-mixed", "trainer.accumulate_grad_batches": 2, "l2": 1e-3},
    {"devices": 2, "batch_norm": True, "l2": 1e-3},
    {"lr": 1e9},
]
RUNS = [
    {"epochs": 1},
    {"epochs": 1, "l2": 1e-4, "batch_size": 64, "data.train_size": 3000},
    {"epochs": 1, "data.normalize": "whiten", "data.train_size": 3000, "seed": 2},
    {"data": "toy", "epochs": 20},
    *(IMAGES | variation for variation in IMAGE_VARIATIONS),
    TABLE,
    TABLE | {"members": 4, "swap_noise": 0.1, "data.folds": 3, "seed": 1},
    REGRESSION,
    REGRESSION | {"loss": "huber", "embedding": "piecewise_linear"},
]
SMALL = IMAGES | {"hidden": [[16, 16]], "batch_size": 32, "epochs": 5, "jobs": 1}
SWEEPS = [  # all but the first are stacked
    IMAGES | {"hidden": [[48]], "dropout": [0, 0.5], "seed": [0, 1], "stack": False, "jobs": 2},
    SMALL | {"dropout": [0, 0.3], "l2": [0, 1e-3], "seed": [0, 1]},
    SMALL | {"l1": [0, 1e-3], "group_lasso": [0, 1e-3], "ema": [0, 0.9], "patience": 2},
    REGRESSION | {"hidden": [[16]], "weight_decay": [0, 1], "seed": [0, 1], "jobs": 1},
]
SEARCH = "tune data=toy epochs=5 jobs=1 dropout=0..0.5 lr=0.001..0.1:log tune.trials=6 out=search"


def write_data() -> None:
    generator = np.random.default_rng(0)
    y = np.arange(900) % 3
    x = 0.2 * generator.normal(size=(3, 1, 8, 8))[y] + generator.normal(size=(900, 1, 8, 8))
    np.savez("images.npz", x=x.astype(np.float32), y=y)
    table = pd.DataFrame(generator.normal(size=(600, 4)), columns=list("abcd"))
    table["city"] = generator.choice(list("pqrst"), len(table))
    table["value"] = 100 * (table.a * table.b + (table.city == "p") + table.c) + 1000
    table["label"] = np.where(table.value + 50 * table.d > 1000, "yes", "no")
    table.loc[::17, "c"] = np.nan
    table.to_csv("table.csv", index=False)


def iterate_numbers(directory: Path) -> Iterator[bytes]:
    for file in sorted(directory.rglob("*")):
        if file.name == "result.json":
            result = json.loads(file.read_bytes())
            keys = ("status", "metrics", "best_epoch", "epochs_run", "shrinkage", "stack")
            name = "" if result["config"]["data"].get("root") else file.parent.name  # has a path
            yield repr([name, *(result[key] for key in keys)]).encode()
        elif file.name in ("best.ckpt", "last.ckpt"):
            for name, tensor in torch.load(file)["state_dict"].items():
                yield name.encode() + tensor.numpy().tobytes()
        elif file.name == "predictions.npz":
            yield from (array.tobytes() for array in np.load(file).values())
        elif file.name in ("history.csv", "jackknife.json", "snapshots.json"):
            yield file.read_bytes()
        elif (
            file.name in ("summary.csv", "references.csv", "trials.csv") and file.stat().st_size > 2
        ):
            numbers = pd.read_csv(file).select_dtypes("number")
            yield numbers.loc[:, ~numbers.columns.str.contains("seconds")].to_csv().encode()


def print_digest(directory: str, label: object) -> None:
    digest = hashlib.sha256(b"".join(iterate_numbers(Path(directory))))
    print(digest.hexdigest()[:16], label, flush=True)


def main() -> None:
    write_data()
    calls = [*((reglab.train, run) for run in RUNS), *((reglab.sweep, sweep) for sweep in SWEEPS)]
    for index, (function, options) in enumerate(calls):
        function(options, out=str(index), accelerator="cpu", quiet=True)
        print_digest(str(index), options)
    command = [sys.executable, "-m", "reglab", *SEARCH.split(), "accelerator=cpu"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    print_digest("search", SEARCH)


if __name__ == "__main__":
    with TemporaryDirectory() as directory, chdir(directory):
        main()
