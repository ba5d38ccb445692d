"""`data.normalize=whiten`: ZCA whitening of the leading principal components of images.

Neighbouring pixels are strongly correlated, so a few low-frequency components hold most of the
variance, and a network learns the high-frequency ones late. Whitening damps the former. It is
applied to the square roots of the pixels, which have more contrast in dark regions.
"""

from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

MAX_COMPONENTS = 64  # the rest would hardly be damped, and would cost as much as a layer
VARIANCE_FLOOR = 1 / 150  # fraction of the total variance; far smaller components are not damped
MAX_FIT_ELEMENTS = 2**22  # pixel values in the subsample that is fitted


def fit_whitening(pixels: NDArray[np.uint8]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Return the `mean`, `std` and `components` that whiten `pixels` to a mean square of 1."""
    from scipy.sparse.linalg import svds

    count = max(MAX_FIT_ELEMENTS // pixels[0].size, 4 * MAX_COMPONENTS)
    x = pixels[np.random.default_rng(0).permutation(len(pixels))[:count]] / np.float32(255)
    mean, std = (f(np.sqrt(x), axis=(0, 2, 3))[:, None, None] for f in (np.mean, np.std))
    std[std == 0] = 1
    rows = ((np.sqrt(x) - mean) / std).reshape(len(x), -1)
    if not (k := min(MAX_COMPONENTS, min(rows.shape) - 1)) or not rows.any():
        return mean, std, np.zeros_like(rows[:1])
    _, singular, directions = svds(rows, k, v0=np.random.default_rng(0).random(min(rows.shape)))
    gains = (1 + singular**2 / (VARIANCE_FLOOR * np.square(rows).sum())) ** -0.5
    components = directions * np.sqrt(1 - gains)[:, None]
    output_rms = np.sqrt(np.square(apply_whitening(x, mean, std, components)).mean())
    return mean, std * output_rms, components


def apply_whitening[T: Any](x: T, mean: T, std: T, components: T) -> T:
    """Whiten images. The arguments are all NumPy arrays or all tensors.

    Args:
        x: Images of shape (n, channels, height, width), in [0, 1].
        mean: The offset of the pixels' square roots, of shape (channels, 1, 1).
        std: Their divisor, in the same shape.
        components: Scaled principal directions, of shape (k, channels × height × width).
    """
    roots = x.clip(1e-16) ** 0.5  # on a CPU, the square root of 0 takes four times as long
    rows = ((roots - mean) / std).reshape(-1, components.shape[1])
    return cast(T, (rows - rows @ components.T @ components).reshape(x.shape))
