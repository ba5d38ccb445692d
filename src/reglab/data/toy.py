"""A few noisy points of the line y = 2x: the smallest data set that a network can overfit."""

import math

import numpy as np
from numpy.typing import NDArray

from reglab.data.limits import require_capacity
from reglab.data.source import Samples, Source
from reglab.errors import Refusal
from reglab.seeds import derive_seed

SLOPE = 2


def toy(seed: int, train_size: int = 10, noise: float = 2.0) -> Source:
    """Return noisy training points with x in [0, 1), and noiseless validation and test points.

    Args:
        seed: The seed of the training points. The other points are fixed.
        train_size: The number of training points. A larger set starts with a smaller one's points,
            since the inputs and the noise have separate random streams.
        noise: The standard deviation of the Gaussian noise on the training targets.
    """
    if type(train_size) not in (int, float) or not (train_size >= 1 and train_size % 1 == 0):
        raise Refusal(f"data.train_size={train_size}: give a number of points, such as 10")
    if type(noise) not in (int, float) or not 0 <= noise < math.inf:
        raise Refusal(f"data.noise={noise}: give a standard deviation of 0 or more")
    n = int(train_size)
    require_capacity(n, 32 * n, f"data.train_size={n}")

    x = np.random.default_rng(derive_seed(seed, "toy", "x")).random(n)
    errors = np.random.default_rng(derive_seed(seed, "toy", "noise")).normal(0, noise, n)
    x_val = np.linspace(0, 1, 40)
    x_test = np.random.default_rng(derive_seed(0, "toy", "test")).random(1000)
    return Source(_make_samples(x, errors), _make_samples(x_val), _make_samples(x_test))


def _make_samples(x: NDArray[np.float64], errors: NDArray[np.float64] | float = 0) -> Samples:
    y = SLOPE * x + errors
    return Samples(x.astype(np.float32)[:, None], y.astype(np.float32)[:, None])
