"""Simulate the coverage of the report's confidence intervals, and its rate of significant results.

    python scripts/intervals.py draws OUT     resample small test sets and seeds from a finished
                                              two-setting sweep with a large test set
    python scripts/intervals.py folds FILE    resample small data sets from an .npz file, and train
                                              on their folds
    python scripts/intervals.py flips         train on random labels, with and without folds

The last two need thousands of networks, so they train small ones as one batch, on reglab's splits.
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
import torch
from scipy.stats import rankdata
from torch.nn import functional

from reglab import Samples, Source
from reglab.analysis.records import collect_runs, group_by_setting
from reglab.analysis.statistics import (
    ALPHA,
    JackknifeInfluence,
    Score,
    compute_estimate,
    compute_paired_difference,
)
from reglab.data.splits import split_source
from reglab.training.resampling import BLOCK_COUNT, MEAN_BLOCK_COUNT

FOLD_COUNT = 5
generator = np.random.default_rng(0)


def compute_scores(metric, values, labels, test_set):
    """Return a `Score` for each row of `values`: hits, squared errors or probabilities."""
    n = values.shape[1]
    block_count = min(n, MEAN_BLOCK_COUNT if metric == "acc" else BLOCK_COUNT)
    masks = np.arange(n) % block_count != np.arange(block_count)[:, None]
    if metric == "auroc":
        left_out = np.stack(
            [compute_metric(metric, values[:, rows], labels[rows]) for rows in masks], 1
        )
    else:
        left_out = (values @ masks.T / masks.sum(1)) ** (0.5 if metric == "rmse" else 1)
    scores = compute_metric(metric, values, labels)
    step = 1 / n if metric == "acc" else 0
    return [
        Score(x, JackknifeInfluence.from_scores(test_set, n, block_scores, step))
        for x, block_scores in zip(scores, left_out, strict=True)
    ]


def compute_metric(metric, values, labels):
    """Return `metric` over all samples, for each row of `values`."""
    if metric == "auroc":
        positives, negatives = labels.sum(), (1 - labels).sum()
        u_statistic = rankdata(values, axis=1) @ labels - positives * (positives + 1) / 2
        return u_statistic / max(positives * negatives, 1)
    return values.mean(1, dtype=np.float64) ** (0.5 if metric == "rmse" else 1)


def check_intervals(first, second, true_scores):
    """Return whether each interval covers the true value, and the difference is significant."""
    mean, difference = compute_estimate(second.values()), compute_paired_difference(second, first)
    errors = abs(mean.mean - true_scores[1]), abs(difference.mean - true_scores[1] + true_scores[0])
    is_significant = (
        difference.p < ALPHA and difference.mean * (true_scores[1] - true_scores[0]) >= 0
    )
    is_covered = [errors[0] <= mean.ci95_full, errors[1] <= difference.ci95_full]
    return [*is_covered, is_significant, errors[0] <= mean.ci95, errors[1] <= difference.ci95]


def print_row(metric, n, folds, seeds, outcomes):
    percentages = " | ".join(f"{percentage:.1f}" for percentage in 100 * np.mean(outcomes, 0))
    print(f"| {metric} | {n:,} | {folds} | {seeds} | {percentages} |", flush=True)


def simulate_draws(out, metric, repeats):
    """Resample with replacement, so that the scores on the whole pool are the true values."""
    pool = []
    for setting in group_by_setting(collect_runs([out]).runs):
        files = [np.load(run.directory.predictions) for run in setting.finished]
        labels = files[0]["targets"].astype(np.int64 if metric != "rmse" else np.float64).ravel()
        columns = {
            "acc": lambda file, y=labels: file["predicted"] == y,
            "rmse": lambda file, y=labels: (file["predictions"][:, 0] - y) ** 2,
            "auroc": lambda file: file["predictions"][:, 1],
        }
        pool.append(np.array([columns[metric](file) for file in files], np.float32))
    true_scores = [compute_metric(metric, values, labels).mean() for values in pool]
    print(f"True scores: {true_scores[0]:.4f} and {true_scores[1]:.4f}")
    for folds, n in itertools.product((1, FOLD_COUNT), (60, 150, 1000, 10_000)):
        counts = (3, 10, 30) if folds == 1 else (5, 10, 30)
        outcomes = {count: [] for count in counts}
        for _ in range(repeats):
            seeds, scores = generator.integers(len(pool[0]), size=30), [{}, {}]
            for fold, rows in enumerate(generator.integers(len(labels), size=(folds, n // folds))):
                for values, by_seed in zip(pool, scores, strict=True):
                    sampled = values[np.ix_(seeds[fold::folds], rows)]
                    fold_scores = compute_scores(metric, sampled, labels[rows], str(fold))
                    by_seed.update(zip(range(fold, 30, folds), fold_scores, strict=True))
            for count in counts:
                first, second = ({s: by_seed[s] for s in range(count)} for by_seed in scores)
                outcomes[count].append(check_intervals(first, second, true_scores))
        for count in counts:
            print_row(metric, n, folds, count, outcomes[count])


def train_networks(splits, l2, epochs=20, width=32):
    """Train one network per split with Adam, and return their batched forward function."""
    n, task = min(len(split.train.y) for split in splits), splits[0].task
    mean, std = (
        torch.tensor([getattr(s.encoder, k) for s in splits])[:, None] for k in ("mean", "std")
    )
    x = torch.tensor(np.array([split.train.x[:n] for split in splits]))
    y = torch.tensor(np.array([split.task.for_loss(split.train.y[:n]) for split in splits]))
    shapes = [(x.shape[2], width), (1, width), (width, task.n_outputs), (1, task.n_outputs)]
    weights = [
        (torch.rand(len(splits), *s) * 2 - 1).div(width**0.5).requires_grad_() for s in shapes
    ]

    def forward(inputs):
        hidden = torch.baddbmm(weights[1], (inputs - mean) / std, weights[0])
        return torch.baddbmm(weights[3], functional.relu(hidden), weights[2])

    optimizer = torch.optim.Adam(weights, lr=0.01, weight_decay=2 * l2)
    for _ in range(epochs):
        for rows in torch.randperm(n).split(256):
            optimizer.zero_grad()
            loss = task.loss(forward(x[:, rows]).flatten(0, 1), y[:, rows].flatten(0, 1))
            (loss * len(splits)).backward()
            optimizer.step()
    return torch.no_grad()(forward)


def simulate_retraining(draw_samples, pool, sizes, fold_counts, repeats):
    """Train on `draw_samples(n)`. The true score is that on `pool`, or 0.5 without one."""
    for folds, n in itertools.product(fold_counts, sizes):
        counts = (3, 10, 30) if folds == 1 else (5, 10, 30)
        outcomes = {count: [] for count in counts}
        for _ in range(repeats):
            source = Source(draw_samples(n), adapt=False)
            options = {"normalize": True, "folds": folds if folds > 1 else None}
            splits = [split_source(source, seed, **options) for seed in range(30)]
            metric = "acc" if splits[0].task.classes else "rmse"

            def compute_values(network, samples, metric=metric):
                x, y = (torch.tensor(np.array(column)) for column in zip(*samples, strict=True))
                if metric == "acc":
                    return (network(x).argmax(2) == y).float().numpy()
                return ((network(x) - y)[..., 0] ** 2).float().numpy()

            scores, true_scores, state = [], [], torch.get_rng_state()
            for l2 in (0, 0.03):
                torch.set_rng_state(state)  # both settings get the same weights and batches
                network = train_networks(splits, l2)
                on_test = compute_values(network, [split.test for split in splits])
                scores.append(
                    [
                        compute_scores(metric, row[None], None, str(seed % folds))[0]
                        for seed, row in enumerate(on_test)
                    ]
                )
                true_scores.append(
                    compute_metric(metric, compute_values(network, [pool]), None).mean()
                    if pool
                    else 0.5
                )
            for count in counts:
                first, second = (dict(enumerate(by_seed[:count])) for by_seed in scores)
                outcomes[count].append(check_intervals(first, second, true_scores))
        for count in counts:
            print_row(metric, n, folds, count, outcomes[count])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("mode", choices=["draws", "folds", "flips"])
    parser.add_argument("path", nargs="?", type=Path)
    parser.add_argument("--metric", choices=["acc", "rmse", "auroc"], default="acc")
    parser.add_argument("--repeats", type=int, default=2000)
    args = parser.parse_args()
    torch.manual_seed(0)
    print("In per cent: coverage of the mean, coverage of the difference, significant differences,")
    print("and both coverages for the intervals over seeds only.")
    print(
        "| score | samples | folds | seeds | mean | difference | significant | mean | difference |"
    )
    if args.mode == "draws":
        simulate_draws(args.path, args.metric, args.repeats)
    elif args.mode == "flips":

        def draw_random_labels(n):
            return Samples(generator.normal(size=(n, 20)), generator.integers(2, size=n))

        simulate_retraining(draw_random_labels, None, (400,), (1, FOLD_COUNT), args.repeats)
    else:
        file = np.load(args.path)
        subset = generator.permutation(len(file["y"]))[:10_000]
        x, y = file["x"][subset].astype(np.float32), file["y"][subset]
        y = y[:, None].astype(np.float32) if y.dtype.kind == "f" else y

        def draw_samples(n):
            rows = generator.integers(len(y), size=n)
            return Samples(x[rows], y[rows])

        pool = Samples(x, y)
        simulate_retraining(draw_samples, pool, (60, 150, 1000), (FOLD_COUNT,), args.repeats)


if __name__ == "__main__":
    main()
