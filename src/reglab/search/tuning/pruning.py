"""Stopping a trial that is unlikely to win.

The usual median rule favours trials that improve early, but strong regularisers and decaying
learning rates improve late. So a trial is pruned only if it is behind every one of the trials with
the best *final* scores, at the same fraction of training.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from reglab.storage.directories import Row

MAX_TOP_TRIALS = 5

Curve = Sequence[tuple[float, float]]  # (fraction of the epochs, score); a higher score is better


def select_top_trials(ranked: list[int]) -> list[int]:
    """Return the first `MAX_TOP_TRIALS` trial numbers of the better half of `ranked`."""
    return ranked[: min(math.ceil(len(ranked) / 2), MAX_TOP_TRIALS)]


@dataclass
class Pruner:
    """A job's `should_stop`. It holds copies of the curves, so workers share no storage.

    Attributes:
        top_curves: The validation curves of the top trials.
        warmup: The fraction of the epochs before which nothing is pruned.
        epochs: The trial's planned number of epochs.
        metric: The name of the validation metric.
        sign: 1 if a higher `metric` is better, -1 otherwise.
        best_score: The trial's best signed score so far, so that one bad epoch does not prune it.
    """

    top_curves: Sequence[Curve]
    warmup: float
    epochs: int
    metric: str
    sign: int
    best_score: float = -math.inf

    def __call__(self, row: Row) -> bool:
        """Record one row of the history, and return whether to prune the trial."""
        self.best_score = max(self.best_score, self.sign * row.get(self.metric, math.nan))
        progress = row["epoch"] / self.epochs
        top_scores = (_get_score_at(curve, progress) for curve in self.top_curves)
        return self.warmup <= progress < 1 and self.best_score < min(top_scores, default=-math.inf)

    def replay_history(self, history: Sequence[Row]) -> bool:
        """Record a trial's earlier rows, and return whether one of them prunes it."""
        return any(map(self, history))


def _get_score_at(curve: Curve, progress: float) -> float:
    return next((score for fraction, score in reversed(curve) if fraction <= progress), -math.inf)
