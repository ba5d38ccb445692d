import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from reglab.data.source import Samples, Source
from reglab.data.splits import split_source
from reglab.errors import Refusal


def make_indexed_source(*counts):
    """A source with these class sizes, whose only feature is the sample's index."""
    y = np.repeat(np.arange(len(counts)), counts)
    x = np.arange(len(y), dtype=np.float32)[:, None]
    return Source(Samples(x, y), classes=tuple(map(str, range(len(counts)))))


def make_regression_source(x):
    return Source(Samples(x, np.zeros((len(x), 1), np.float32)))


def get_indices(samples):
    return set(samples.x[:, 0].tolist())


def get_sizes(splits):
    return len(splits.train.y), len(splits.val.y), len(splits.test.y)


@given(st.lists(st.integers(1, 60), min_size=2, max_size=6), st.integers(0, 99), st.data())
def test_splits_are_exact_disjoint_and_train_on_every_class(counts, seed, data):
    total, source = sum(counts), make_indexed_source(*counts)
    assume(total >= 3)
    n_test = data.draw(st.integers(1, total - 2))
    n_val = data.draw(st.integers(1, total - n_test - 1))
    n_train = data.draw(st.integers(1, total - n_test - n_val))
    splits = split_source(source, seed, n_train, n_val, n_test)

    parts = (splits.train, splits.val, splits.test)
    assert get_sizes(splits) == (n_train, n_val, n_test)
    assert len(set().union(*map(get_indices, parts))) == n_train + n_val + n_test
    assert len(set(splits.train.y)) == min(n_train, len(counts))
    for x, y in parts:
        np.testing.assert_array_equal(y, source.train.y[x[:, 0].astype(int)])


@given(st.lists(st.integers(100, 2000), min_size=2, max_size=4), st.integers(0, 99))
def test_splits_are_stratified(counts, seed):
    splits = split_source(make_indexed_source(*counts), seed, train_size=100)
    for _, y in (splits.train, splits.val, splits.test):
        np.testing.assert_allclose(
            np.bincount(y), np.divide(counts, sum(counts)) * len(y), atol=1.5
        )


def test_singleton_class_is_in_training_set():
    assert np.bincount(
        split_source(make_indexed_source(5000, 1), 0, train_size=10).train.y
    ).tolist() == [9, 1]


@pytest.mark.parametrize(
    ("total", "sizes", "expected"),
    [
        (3, (), (1, 1, 1)),
        (100, (), (70, 15, 15)),
        (80_000, (), (65_000, 5_000, 10_000)),
        (100, (0.29, 0.001, 0.5), (29, 1, 50)),
        (10, (0.7, 0.15, 0.15), (7, 1, 1)),
        (100, (1e1, 1, 2), (10, 1, 2)),
    ],
)
def test_sizes_resolve_to_counts(total, sizes, expected):
    assert get_sizes(split_source(make_regression_source(np.zeros(total)), 0, *sizes)) == expected


@pytest.mark.parametrize(
    "source", [make_indexed_source(120, 80), make_regression_source(np.arange(200))]
)
def test_seed_and_size_change_only_later_splits(source):
    first, smaller, other = (
        split_source(source, 0),
        split_source(source, 0, train_size=20),
        split_source(source, 1),
    )
    np.testing.assert_array_equal(first.train.x, split_source(source, 0).train.x)
    assert (
        get_indices(first.test)
        == get_indices(other.test)
        == get_indices(split_source(source, 2, val_size=3).test)
    )
    assert get_indices(first.val) == get_indices(smaller.val) != get_indices(other.val)
    assert get_indices(smaller.train) < get_indices(split_source(source, 0, train_size=40).train)


def test_predefined_sets_are_kept_or_subsampled():
    predefined = make_indexed_source(30, 10).train
    source = replace(make_indexed_source(5, 5), val=predefined, test=predefined, adapt=False)
    full = split_source(source, 0)
    assert get_sizes(full) == (10, 40, 40)
    assert get_sizes(split_source(source, 0, test_size=False)) == (10, 40, 0)
    np.testing.assert_array_equal(full.val.x, predefined.x)
    first, second = (split_source(source, seed, val_size=8, test_size=0.5) for seed in (0, 1))
    assert np.bincount(first.val.y).tolist() == [6, 2]
    assert np.bincount(first.test.y).tolist() == [15, 5]
    assert get_indices(first.test) == get_indices(second.test)


def test_splits_are_contiguous_writable_copies():
    x = np.zeros((9, 5, 5, 3), np.uint8).transpose(0, 3, 1, 2)
    x.flags.writeable = False
    predefined = Samples(x, np.arange(9) % 2)
    splits = split_source(Source(predefined, predefined, predefined, ("a", "b"), adapt=False), 0)
    assert splits.train.x.dtype == np.uint8
    for array in (*splits.train, *splits.val, *splits.test):
        assert array.flags.c_contiguous
        assert array.flags.writeable
        assert not any(np.shares_memory(array, original) for original in predefined)


@pytest.mark.parametrize("fraction", [0.15, 1])
def test_label_noise_redraws_training_labels_over_all_classes(fraction):
    source = make_indexed_source(*[5000] * 4)
    clean, noisy = split_source(source, 0), split_source(source, 0, label_noise=fraction)
    np.testing.assert_array_equal(noisy.train.x, clean.train.x)
    np.testing.assert_array_equal([noisy.val.y, noisy.test.y], [clean.val.y, clean.test.y])
    transitions = np.bincount(4 * clean.train.y + noisy.train.y).reshape(4, 4) / 3500
    np.testing.assert_allclose(transitions, (1 - fraction) * np.eye(4) + fraction / 4, atol=0.025)


@pytest.mark.parametrize(
    ("shape", "dtype", "axes"),
    [((300, 3, 16, 16), "u1", (0, 2, 3)), ((50, 3, 2, 2), "f4", (0, 2, 3)), ((50, 2, 5), "f4", 0)],
)
def test_normalized_training_inputs_have_mean_0_and_std_1(shape, dtype, axes):
    x = np.random.default_rng(0).uniform(0, 80, shape)
    x[:, 1] *= 3
    splits = split_source(
        make_regression_source(x.astype(dtype)), 0, train_size=0.5, normalize=True
    )
    inputs = (
        splits.train.x / (255 if dtype == "u1" else 1.0) - splits.encoder.mean
    ) / splits.encoder.std
    np.testing.assert_allclose(inputs.mean(axes), 0, atol=1e-5)
    np.testing.assert_allclose(inputs.std(axes), 1, atol=1e-5)


def test_constant_and_offset_features_are_normalized_safely():
    x = np.stack([np.full(1000, 0.1), 1e7 + np.arange(1000) % 2 * 4], axis=1)
    splits = split_source(make_regression_source(x), 0, normalize=True)
    np.testing.assert_allclose(splits.encoder.std, [np.inf, 2], rtol=0.01)
    assert splits.train.x[:, 0] == pytest.approx(splits.encoder.mean[0])


@pytest.mark.parametrize(("normalize", "bounds"), [(False, [0, 1]), ("symmetric", [-1, 1])])
def test_fixed_normalization_maps_pixel_range(normalize, bounds):
    splits = split_source(
        make_regression_source(np.zeros((9, 1, 2, 2), np.uint8)), 0, normalize=normalize
    )
    assert ((np.array([0, 1]) - splits.encoder.mean) / splits.encoder.std).tolist() == [[bounds]]


def test_images_are_never_fully_copied_as_floats():
    source = make_regression_source(np.zeros((2000, 3, 32, 32), np.uint8))
    tracemalloc.start()
    split_source(source, 0, normalize=True)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.5 * source.train.x.nbytes


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (make_indexed_source(50, 50), {"train_size": 71}, "train_size=71: only 70 .*val_size=15"),
        (
            make_indexed_source(50, 50),
            {"val_size": 85},
            "100 samples.*val_size=85 and data.test_size=15",
        ),
        (
            replace(make_indexed_source(9, 9), test=make_indexed_source(2, 2).train, adapt=False),
            {"test_size": 5},
            "test_size=5.* 4 ",
        ),
        (make_indexed_source(1, 1), {}, "none of the 2 samples"),
        (make_indexed_source(50), {}, "only the class '0'"),
        (
            make_regression_source(np.zeros(9)),
            {"label_noise": 0.1},
            "label_noise=0.1 needs classes",
        ),
        (make_indexed_source(9, 9), {"label_noise": 15}, "label_noise=15"),
        (make_indexed_source(9, 9), {"normalize": "yes"}, "normalize=yes"),
        *(
            (make_indexed_source(9, 9), {"val_size": size}, f"val_size={size}: give a count")
            for size in (0, -1, 1.0, 2.5, True, "all", float("nan"), float("inf"))
        ),
    ],
)
def test_error_names_invalid_split_option(source, options, message):
    with pytest.raises(Refusal, match=message):
        split_source(source, 0, **options)


def test_split_over_free_memory_is_refused(set_free_memory):
    source = make_regression_source(np.zeros((1000, 3, 32, 32), np.uint8))
    set_free_memory(2 * 10**6)
    with pytest.raises(Refusal, match=r"data\.train_size.* needs 3\.1 MB"):
        split_source(source, 0)
    assert get_sizes(split_source(source, 0, train_size=100)) == (100, 150, 150)
