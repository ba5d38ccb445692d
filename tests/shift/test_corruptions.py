"""Each corruption against an independent computation, and the parsing of the options."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms.v2 import InterpolationMode, functional

from reglab.config.compose import compose_configs
from reglab.config.extra_tests import Shift
from reglab.config.overrides import normalize_override
from reglab.data.corruptions import Corrupter
from reglab.data.lazy import LazyArray, RowReader
from reglab.errors import Refusal

IMAGES = np.random.default_rng(0).random((12, 3, 20, 24), np.float32)


class ArrayReader(RowReader):
    def __init__(self, x):
        self.x, self.row_count, self.sample_shape, self.dtype = x, len(x), x.shape[1:], x.dtype

    def read_rows(self, rows, seed=None):
        return self.x[rows]


def corrupt_all(x, corruption, severity=None):
    return Corrupter(x).corrupt_rows(Shift(corruption, severity), np.arange(len(x)))


def compose_arguments(*arguments):
    return compose_configs([list(map(normalize_override, arguments))])[0]


def test_blur_equals_torchvision_away_from_the_border():
    expected = functional.gaussian_blur(torch.tensor(IMAGES), [9, 9], [1.0, 1.0]).numpy()
    interior = np.s_[..., 4:-4, 4:-4]
    np.testing.assert_allclose(corrupt_all(IMAGES, "blur")[interior], expected[interior], atol=1e-5)


def test_contrast_equals_torchvision_on_greyscale_images():
    expected = functional.adjust_contrast(torch.tensor(IMAGES[:, :1]), 0.25).numpy()
    np.testing.assert_allclose(corrupt_all(IMAGES[:, :1], "contrast", 0.75), expected, atol=1e-5)


def test_rotation_equals_torchvision_in_both_directions():
    interior, matches = np.s_[..., 5:-5, 5:-5], []
    for angle in (15, -15):
        expected = functional.rotate(torch.tensor(IMAGES), angle, InterpolationMode.BILINEAR)
        errors = abs(corrupt_all(IMAGES, "rotation") - expected.numpy())[interior]
        matches.append(errors.max((1, 2, 3)) < 1e-4)
    assert (matches[0] ^ matches[1]).all()
    assert matches[0].any()
    assert matches[1].any()


def test_image_noise_is_a_fraction_of_the_pixel_range_in_any_units():
    pixels = np.full((20, 1, 16, 16), 128, np.uint8)
    pixels[:, :, 0, :2] = 0, 255
    noisy = corrupt_all(pixels, "noise", 0.1)
    assert (noisy.dtype, noisy[:, :, 1:].std()) == (np.uint8, pytest.approx(25.5, rel=0.03))
    standardized = corrupt_all((pixels / np.float32(255) - 0.3) / 0.2, "noise", 0.1)
    np.testing.assert_allclose((standardized * 0.2 + 0.3) * 255, noisy, atol=0.51)


def test_feature_noise_ignores_outliers_and_skips_binary_features():
    x = np.random.default_rng(0).normal(size=(4000, 4)) * [1, 100, 1, 0]
    x[:, 2] = x[:, 2] > 0
    x[0, 0] = 1e9
    noise = corrupt_all(x, "noise") - x
    assert noise.std(0) == pytest.approx([0.5, 50, 0, 0], rel=0.07)


def test_a_missing_value_of_an_array_is_the_median():
    x = np.random.default_rng(0).exponential(size=(2000, 5))
    is_missing = (corrupted := corrupt_all(x, "missing")) != x
    assert is_missing.mean() == pytest.approx(0.2, abs=0.015)
    np.testing.assert_allclose(corrupted, np.where(is_missing, np.median(x, 0), x))


@given(
    st.sampled_from(["noise", "blur", "contrast", "rotation"]),
    st.lists(st.integers(0, len(IMAGES) - 1), min_size=1),
)
def test_a_row_is_corrupted_alike_in_any_subset_and_when_streamed(corruption, rows):
    original, expected = IMAGES.copy(), corrupt_all(IMAGES, corruption)[rows]
    for x in (IMAGES, LazyArray.from_reader(ArrayReader(IMAGES))):
        actual = Corrupter(x).corrupt_rows(Shift(corruption), np.array(rows))
        np.testing.assert_array_equal(actual[:], expected)
    np.testing.assert_array_equal(IMAGES, original)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("blur", ["blur"]),
        ("[noise,noise:0.30,noise,rotation:90]", ["noise", "noise_0.3", "rotation_90"]),
        ("{noise:0.3}", ["noise_0.3"]),
        ("none", []),
        ("null", []),
    ],
)
def test_shift_names(value, expected):
    assert [shift.name for shift in compose_arguments(f"shift={value}").shift] == expected


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("={a:~/é (1).csv, été:b,c.npz}", {"a": "~/é (1).csv", "été": "b,c.npz"}),
        ("={2024:'x,y:z.csv',b:\"it's\"}", {"2024": "x,y:z.csv", "b": "it's"}),
        (".site=~/a b.csv", {"site": "~/a b.csv"}),
        ("={}", {}),
    ],
)
def test_extra_test_paths(argument, expected):
    expected = {name: str(Path(path).expanduser().resolve()) for name, path in expected.items()}
    assert compose_arguments(f"data.extra_tests{argument}").data.extra_tests == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["shift=[nois]"], "did you mean noise"),
        (["shift=[missing:2]"], "at most 1"),
        (["shift=[noise:0]"], "above 0"),
        (["shift=noise,blur"], r"write shift=\[noise,blur\]"),
        (["shift=noise", "data.test_size=false"], "needs a test set"),
        (["shift=noise", "data.extra_tests={noise:a.npz}"], "both give test_noise"),
        (["data.extra_tests={a:x,a:y}"], "used twice"),
        (["data.extra_tests={a/b:x}"], "may contain only"),
        (["data.extra_tests={a:}"], "must have a path"),
        (["data.extra_tests=a.csv"], "NAME:PATH"),
        (["data.extra_tests={a.csv}"], "NAME:PATH"),
        (["data.extra_tests={a:x},{a:y}"], "cannot be swept"),
    ],
)
def test_invalid_options_are_refused(arguments, message):
    with pytest.raises(Refusal, match=message):
        compose_arguments(*arguments)
