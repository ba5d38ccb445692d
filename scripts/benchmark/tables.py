"""reglab's table defaults against pytabkit's tuned defaults, on the same splits and on one thread.

    pip install pytabkit lightgbm
    python scripts/benchmark/tables.py DIRECTORY

DIRECTORY holds the tables as they are published. Each split tests on a fifth of the rows. Times
cover fitting and predicting, without imports, and two fits run concurrently.
"""

import argparse
import os
import time
from pathlib import Path
from statistics import fmean, geometric_mean

os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

HEADERLESS = {"header": None, "skipinitialspace": True}
TABLES = {  # file, options for pandas, target, whether the task is classification
    "Adult": ("adult.data", HEADERLESS, "14", True),
    "California": ("housing.csv", {}, "median_house_value", False),
    "Telco": ("Telco-Customer-Churn.csv", {"index_col": 0, "na_values": " "}, "Churn", True),
    "wine": ("winequality-white.csv", {"sep": ";"}, "quality", False),
    "concrete": ("Concrete_Data.xls", {"engine": "calamine"}, -1, False),
    "German": ("german.data", HEADERLESS | {"sep": " "}, "20", True),
}
MODELS = ("RealMLP", "LightGBM", "default", "members=8")


def load_table(directory, name):
    file, options, target, _ = TABLES[name]
    frame = (pd.read_excel if "engine" in options else pd.read_csv)(directory / file, **options)
    frame = frame.drop_duplicates() if name == "wine" else frame
    frame = frame.rename(columns=str).reset_index(drop=True)
    y = frame.pop(frame.columns[-1] if target == -1 else target)
    text_columns = frame.columns.difference(frame.select_dtypes("number").columns)
    frame = frame.astype(dict.fromkeys(text_columns, object))
    return frame.astype(dict.fromkeys(text_columns, "category")), y


def build_estimator(model, has_classes, seed):
    if model in ("RealMLP", "LightGBM"):
        import pytabkit

        family = {"RealMLP": "RealMLP_TD", "LightGBM": "LGBM_TD"}[model]
        estimator_class = getattr(
            pytabkit, f"{family}_{'Classifier' if has_classes else 'Regressor'}"
        )
        return estimator_class(random_state=seed, n_threads=1, device="cpu", verbosity=0)
    import reglab

    estimator_class = reglab.Classifier if has_classes else reglab.Regressor
    return estimator_class(members=8 if model == "members=8" else None, random_state=seed)


warmed_up = set()


def measure_model(directory, name, model, seed):
    """Return the error rate or the RMSE, and the seconds to fit and predict."""
    (x, y), has_classes = load_table(directory, name), TABLES[name][3]
    y = y.to_numpy(object if y.dtype.kind not in "if" else None)
    test, train = np.split(np.random.RandomState(seed).permutation(len(y)), [len(y) // 5])
    if model in ("RealMLP", "LightGBM"):  # they do not accept missing numbers
        x = x.fillna(x.iloc[train].median(numeric_only=True))
    if model not in warmed_up:  # a warm-up, which excludes imports from the time
        warmed_up.add(model)
        build_estimator(model, has_classes, seed).fit(x.iloc[train[:40]], y[train[:40]])
    started = time.perf_counter()
    estimator = build_estimator(model, has_classes, seed).fit(x.iloc[train], y[train])
    predictions = estimator.predict(x.iloc[test])
    seconds = time.perf_counter() - started
    errors = predictions != y[test] if has_classes else (predictions - y[test]) ** 2
    return errors.mean() ** (1 if has_classes else 0.5), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--splits", type=int, default=3, help="per table of up to 10,000 rows")
    parser.add_argument("--large-splits", type=int, default=2, help="per larger table")
    args = parser.parse_args()
    split_counts = {
        n: args.large_splits if len(load_table(args.directory, n)[1]) > 10_000 else args.splits
        for n in TABLES
    }
    jobs = [
        (name, model, s) for model in MODELS for name in TABLES for s in range(split_counts[name])
    ]
    calls = (delayed(measure_model)(args.directory, *job) for job in jobs)
    results = dict(zip(jobs, Parallel(2, batch_size=1)(calls), strict=True))

    def compute_mean(name, model, index):
        return fmean(results[name, model, seed][index] for seed in range(split_counts[name]))

    print(f"| table | splits | {' | '.join(MODELS)} |\n|{' --- |' * (len(MODELS) + 2)}")
    for name in TABLES:
        cells = [
            f"{compute_mean(name, m, 0):,.5g} in {compute_mean(name, m, 1):.3g} s" for m in MODELS
        ]
        print(f"| {name} | {split_counts[name]} | {' | '.join(cells)} |")
    for title, index, peer in (
        ("error", 0, "RealMLP"),
        ("error", 0, "LightGBM"),
        ("time", 1, "RealMLP"),
    ):
        ratios = [
            geometric_mean(compute_mean(n, m, index) / compute_mean(n, peer, index) for n in TABLES)
            for m in MODELS
        ]
        print(f"| {title} over {peer}'s | | {' | '.join(f'{ratio:.3f}' for ratio in ratios)} |")


if __name__ == "__main__":
    main()
