"""Compare the default model's test loss with a constant predictor's, on synthetic tables.

python scripts/small_tables.py [OPTION=VALUE ...]     such as shrinkage=false
"""

import itertools
import os
import sys
import warnings
from tempfile import TemporaryDirectory

os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy import stats

import reglab

ROW_COUNTS = (50, 150, 500, 5000)
# The number of classes, or 0 for regression, and the fraction of the rows in the first class.
TARGETS = ((0, 0), (2, 0.5), (2, 0.8), (2, 0.95), (5, 0.84), (10, 0.1))
SIGNALS = (0, 0.6, 3)  # the scale of the signal, relative to the noise
WIDTHS = (4, 12, 40)
NEW_ROW_COUNT = 2000


def create_table(row_count, class_count, majority, signal, seed):
    generator = np.random.default_rng(seed)
    x = generator.normal(size=(row_count, generator.choice(WIDTHS))).round(3)
    y = signal * (x[:, 0] + 0.7 * x[:, 1] * x[:, 2]) + generator.normal(size=row_count)
    if class_count:
        bounds = np.quantile(y, np.linspace(majority, 1, class_count)[:-1])
        y = np.char.add("class ", np.searchsorted(bounds, y).astype(str))
    site = generator.choice(list("abcd"), row_count)
    return pd.DataFrame(x).add_prefix("x").assign(site=site, y=y)


def compute_losses(model, train_y, frame):
    """Return the per-row losses of `model` and of the constant fitted to `train_y`."""
    predictions = model.predict(frame).mean
    if not model.classes:
        return np.square(predictions[:, 0] - frame.y), np.square(train_y.mean() - frame.y)
    probabilities = predictions[np.arange(len(frame)), frame.y.map(model.classes.index)]
    return -np.log(probabilities.clip(1e-30)), -np.log(
        frame.y.map(train_y.value_counts(normalize=True))
    )


def run_case(seed, row_count, target, signal, options):
    frame = create_table(row_count + NEW_ROW_COUNT, *target, signal, seed)
    known, new = frame[:row_count], frame[row_count:]
    if known.y.nunique() < 2:
        return None
    with TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
        options = {"data.target": "y", "references": False, "logger": "none", **options}
        run = reglab.train(options, data=known, out=directory, quiet=True)
        model = reglab.load_model(run.folder)
        splits = reglab.DataModule(reglab.table(run.config["data"]["root"], "y")).splits
        test = known.iloc[splits.test_origin.rows]
        train_y = known.y.drop([*splits.val_origin.rows, *splits.test_origin.rows])
        row = {"rows": row_count, "target": target, "signal": signal, "factor": run.shrinkage}
        new = new[new.y.isin(known.y)] if model.classes else new
        for name, samples in {"test": test, "new": new}.items():
            losses, constant = compute_losses(model, train_y, samples)
            row[f"{name} ratio"] = losses.mean() / constant.mean()
            row[f"{name} p"] = stats.ttest_rel(losses, constant, alternative="greater").pvalue
    return row


def main():
    options = dict(argument.split("=", 1) for argument in sys.argv[1:])
    options = {key: {"true": True, "false": False}.get(x, x) for key, x in options.items()}
    cases = enumerate(itertools.product(ROW_COUNTS, TARGETS, SIGNALS))
    rows = Parallel(2)(delayed(run_case)(seed, *case, options) for seed, case in cases)
    results = pd.DataFrame(filter(None, rows))
    print("Ratio of the model's loss to the constant's, on new rows:")
    print(results.groupby(["rows", "signal"])["new ratio"].agg(["mean", "max"]).round(3).unstack())
    print(results[(results["test p"] < 0.05) | (results["new p"] < 0.05)].round(4).to_string())
    for name in ("test", "new"):
        p = results[f"{name} p"].fillna(1)
        print(
            f"Worse on the {name} rows, of {len(p)} tables: {(p < 0.05).sum()} at p < 0.05, "
            f"{(p < 0.05 / len(p)).sum()} after Bonferroni's correction"
        )


if __name__ == "__main__":
    main()
