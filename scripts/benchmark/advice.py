"""Evaluate `reglab advise`: against the default and a search on tables, and on random labels.

    python scripts/benchmark/advice.py OUT --tables DIRECTORY
    python scripts/benchmark/advice.py OUT --coin-flips 20

DIRECTORY holds the tables as they are published. Results that are already in OUT are reused.
"""

import argparse
import contextlib
import csv
import subprocess
import sys
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from processes import REGLAB, run_python

from reglab.analysis.statistics import compute_paired_difference
from reglab.config.regularizers import REGULARIZERS
from reglab.report.formatting import format_difference, format_score
from reglab.report.report_data import load_report_data
from reglab.search.advising.candidates import SearchSpace
from reglab.storage.directories import Manifest

TABLES = {
    "German credit": ("german.data", "-1"),
    "concrete": ("Concrete_Data.xls", "-1"),
    "Telco": ("Telco-Customer-Churn.csv", "Churn"),
    "wine": ("winequality-white.csv", "quality"),
    "California": ("housing.csv", "median_house_value"),
    "Adult": ("adult.data", "-1"),
}
LARGE = ("California", "Adult")  # these get twice the time budget


def load_comparison(*directories):
    (comparison,) = load_report_data(directories, directories[0]).comparisons
    return comparison


def run_advise(data, minutes, out):
    if not (out / "advice.yaml").exists():
        run_python(*REGLAB, "advise", *data, f"advise.minutes={minutes}", f"out={out}")


def run_search(data, has_classes, minutes, out):
    """Tune the advice's options, each off in half the trials. Return the trials and options."""
    unmet_needs = ("images",) if has_classes else ("images", "classes")
    ranges = {"lr": "3e-4..3e-2:log", "members": "1,4,8"}
    for option, values in SearchSpace(data).methods.items():
        if (spec := REGULARIZERS.get(option)) and spec.needs not in unmet_needs:
            span = f"0,{min(values, key=float)}..{max(values, key=float)}:log" if values[1:] else ""
            ranges[option] = span or "false,true"
    if not out.exists():
        overrides = [f"{option}={values}" for option, values in ranges.items()]
        overrides += ["tune.trials=9999", f"out={out}"]
        command = [sys.executable, *REGLAB, "tune", *data, *overrides]
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(60 * minutes)
            process.terminate()
    table = "".join(file.read_text("utf-8-sig") for file in out.glob("trials.csv"))
    trials = [row for row in csv.DictReader(table.splitlines()) if row["status"] == "finished"]
    return trials, list(ranges)


def evaluate_table(data, minutes, out):
    """Run the advice, the default and the search's winner on the same new seeds."""
    run_advise(data, minutes, out / "advice")
    advised = load_comparison(out / "advice")
    trials, options = run_search(data, advised.sign > 0, 2 * minutes, out / "search")
    seeds = ",".join(str(run.seed) for run in advised.best.runs)
    runs = {out / "default": []}
    if trials:
        best = max(trials, key=lambda row: advised.sign * float(row[advised.val_metric]))
        runs[out / "winner"] = [f"{option}={best[option]}" for option in options]
    for directory, overrides in runs.items():
        run_python(*REGLAB, "train", "-m", *data, *overrides, f"seed={seeds}", f"out={directory}")
    # As in the search's final comparison, the default wins if it scores better on validation.
    competitors = load_comparison(out / "default"), load_comparison(*runs)
    return advised, [competitor.best for competitor in competitors], len(trials)


def evaluate_tables(directory, minutes, out):
    print("| table | advice | minus the default | minus the search | search trials |")
    print("| --- " * 5 + "|")
    ratios = []
    for name, (file, target) in TABLES.items():
        budget = minutes * (2 if name in LARGE else 1)
        data = ["data=table", f"data.root={directory / file}", f"data.target={target}"]
        advised, competitors, trials = evaluate_table(data, budget, out / name.split()[0])
        test, measure, advice = advised.test_metric, advised.measure, advised.best
        differences = [
            format_difference(
                compute_paired_difference(advice.get_scores(test), competitor.get_scores(test)),
                measure,
            )
            for competitor in competitors
        ]
        score = f"{measure} {format_score(advice.get_estimate(test), measure, interval=False)}"
        print(f"| {name} | {score} | {' | '.join(differences)} | {trials} |", flush=True)
        means = np.array([setting.get_estimate(test).mean for setting in (advice, *competitors)])
        errors = 1 - means if advised.sign > 0 else means
        ratios.append(errors[0] / errors[1:])
    means = " | ".join(f"{geometric_mean(column):.3f}" for column in np.transpose(ratios))
    print(f"| error ratio of the advice | | {means} | |")


def evaluate_random_labels(count, minutes, out):
    out.mkdir(parents=True, exist_ok=True)
    no_advice_count = 0
    for seed in range(count):
        generator, file = np.random.default_rng(seed), out / f"coins_{seed}.npz"
        row_count = (200, 500, 1000, 2000)[seed % 4]
        np.savez(
            file, x=generator.normal(size=(row_count, 10)), y=generator.integers(2, size=row_count)
        )
        run_advise(["data=arrays", f"data.root={file}"], minutes, file.with_suffix(""))
        headline = Manifest.from_directory(file.with_suffix("")).advice[0]
        no_advice_count += headline.startswith("Nothing helps")
        print(f"{row_count:,} rows: {headline}", flush=True)
    print(f"Nothing was recommended {no_advice_count} times in {count}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--tables", type=Path, metavar="DIRECTORY")
    parser.add_argument("--coin-flips", type=int, metavar="N")
    parser.add_argument("--minutes", type=float, default=5, help="per advice (default: 5)")
    args = parser.parse_args()
    if args.tables:
        evaluate_tables(args.tables, args.minutes, args.out)
    if args.coin_flips:
        evaluate_random_labels(args.coin_flips, args.minutes, args.out)


main()
