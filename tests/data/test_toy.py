import numpy as np
import pytest

from reglab.data.toy import toy
from reglab.errors import Refusal


def test_training_points_are_uniform_with_gaussian_noise():
    x, y = toy(seed=0, train_size=100_000, noise=3).train
    np.testing.assert_allclose(np.quantile(x, [0, 0.25, 0.5, 1]), [0, 0.25, 0.5, 1], atol=0.01)
    np.testing.assert_allclose(np.quantile(y - 2 * x, [0.1587, 0.5, 0.8413]), [-3, 0, 3], atol=0.05)


def test_only_training_points_depend_on_seed():
    first, second = toy(0), toy(1)
    assert first.train.x.shape == first.train.y.shape == (10, 1)
    assert not np.isin(first.train.x, second.train.x).any()
    np.testing.assert_array_equal(first.test, second.test)
    np.testing.assert_allclose(first.val.x[:, 0], np.arange(40) / 39, atol=1e-7)
    for x, y in (first.val, first.test):
        np.testing.assert_array_equal(y, 2 * x)


def test_smaller_set_is_prefix_of_larger_set():
    np.testing.assert_array_equal(np.array(toy(0, 30).train)[:, :10], toy(0, 10).train)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        *(("noise", value) for value in (-1, float("nan"), "loud")),
        *(("train_size", value) for value in (0, 0.5, True, 10**12)),
    ],
)
def test_error_names_invalid_option(option, value):
    with pytest.raises(Refusal, match=f"data.{option}="):
        toy(0, **{option: value})
