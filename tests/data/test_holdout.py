"""Folds, groups and time."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reglab import Refusal, Samples, Source, arrays
from reglab.data.checksums import compute_fingerprint
from reglab.data.loading import load_source
from reglab.data.splits import split_source


def make_indexed_source(n, **fields):
    """Each sample's only feature is its row index."""
    return Source(Samples(np.arange(n, dtype=np.float32), np.arange(n) % 3), **fields)


def get_rows(splits):
    return [part.x[:, 0].astype(int) for part in (splits.train, splits.val, splits.test)]


@given(n=st.integers(30, 200), folds=st.integers(2, 7))
def test_folds_test_each_sample_once_and_are_stratified(n, folds):
    splits = [
        get_rows(split_source(make_indexed_source(n), seed, folds=folds))
        for seed in range(folds + 1)
    ]
    tests = [test for _, _, test in splits]
    assert sorted(np.concatenate(tests[:-1])) == list(range(n))
    assert np.array_equal(tests[0], tests[-1])
    assert np.ptp([np.bincount(test % 3) for test in tests], axis=0).max() <= 1
    assert all(sorted(np.concatenate(parts)) == list(range(n)) for parts in splits)


@given(seed=st.integers(0, 99), folds=st.sampled_from([None, 3]), count=st.integers(6, 40))
def test_group_stays_in_one_split(seed, folds, count):
    generator = np.random.default_rng(seed)
    groups = np.r_[np.arange(count), generator.zipf(1.5, 150) % count]
    source = make_indexed_source(len(groups), groups=np.char.add("patient ", groups.astype(str)))
    splits = split_source(source, seed, folds=folds)
    split_groups = [set(groups[part]) for part in get_rows(splits)]
    assert all(split_groups)
    assert sum(map(len, split_groups)) == count
    assert sum(map(len, get_rows(splits))) == len(groups)
    pairs = set(zip(groups[get_rows(splits)[2]], splits.test_origin.unit_ids, strict=True))
    assert len(pairs) == len(split_groups[2]) == splits.test_origin.unit_ids.max() + 1


def test_held_out_groups_are_seed_independent_and_stratified():
    groups = np.arange(600) // 6
    source = Source(Samples(np.arange(600.0), (groups < 20).astype(int)), groups=groups)
    first, second = (split_source(source, seed) for seed in (0, 1))
    assert np.array_equal(first.test.x, second.test.x)
    assert not np.array_equal(first.val.x, second.val.x)
    assert (len(first.test.y), first.test.y.sum()) == (90, 18)


def test_duplicates_do_not_leak_held_out_groups():
    x = np.random.default_rng(0).normal(size=(300, 4))
    source = Source(
        Samples(np.r_[x, x[:100]], np.arange(400) % 300 % 2), groups=np.arange(400) // 10
    )
    splits = split_source(source, 0)
    held_out_rows = np.r_[splits.val_origin.rows, splits.test_origin.rows]
    is_excluded = np.isin(source.groups, source.groups[held_out_rows])
    allowed = source.train.x[~is_excluded].astype(np.float32)[:, 0]
    assert not np.isin(splits.train.x[:, 0], np.r_[splits.val.x, splits.test.x][:, 0]).any()
    assert len(splits.train.y) <= len(allowed)
    assert np.isin(splits.train.x[:, 0], allowed).all()


@given(seed=st.integers(0, 99), as_dates=st.booleans())
def test_time_split_tests_on_latest_whole_days(seed, as_dates):
    days = np.random.default_rng(seed).integers(40, size=200)
    times = (np.datetime64("2023-12-20") + days).astype(str) if as_dates else days
    splits = split_source(make_indexed_source(200, times=times), seed)
    train, val, test = (days[part] for part in get_rows(splits))
    assert train.max() < val.min() <= val.max() < test.min()
    assert abs(len(test) - 30) <= np.bincount(days).max() / 2
    assert (np.diff(splits.test_origin.unit_ids[np.argsort(test, kind="stable")]) >= 0).all()


def test_grouped_time_split_leaks_neither_groups_nor_future():
    groups = np.arange(300) // 5
    times = groups + np.arange(300) % 5
    splits = split_source(make_indexed_source(300, groups=groups, times=times), 0)
    train, val, test = get_rows(splits)
    assert times[train].max() < times[val].min() <= times[val].max() < times[test].min()
    assert groups[train].max() < groups[val].min() <= groups[val].max() < groups[test].min()
    assert (
        f"{300 - len(train) - len(val) - len(test)} samples of earlier" in splits.format_summary()
    )


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"groups": np.arange(30) % 2}, {}, "too few groups"),
        ({"groups": np.arange(30) % 4}, {"folds": 5}, "only 4 groups"),
        ({"groups": np.arange(29)}, {}, "29 values for 30 samples"),
        ({"groups": np.r_[np.nan, 1:30]}, {}, "no value for sample 0"),
        ({"times": np.zeros(30)}, {}, "data.time has too few values"),
        ({"times": ["3/4/2020"] * 30}, {}, "times must be numbers, or dates"),
        ({"times": np.arange(30)}, {"folds": 3}, "the latest samples only"),
        (
            {"times": np.arange(30) // 5, "groups": np.arange(30) % 5},
            {},
            "choose one of the two|few",
        ),
        ({}, {"folds": 3, "test_size": 5}, "another size"),
        ({"test": Samples(np.r_[0.5], np.r_[0])}, {"folds": 3}, "a predefined test set"),
    ],
)
def test_impossible_split_is_refused(fields, options, message):
    with pytest.raises(Refusal, match=message):
        split_source(make_indexed_source(30, **fields), 0, **options)


def test_arrays_source_reads_groups_and_times(tmp_path):
    x, y, file = np.arange(60.0), np.arange(60) % 2, tmp_path / "a.npz"
    np.savez(file, x=x, y=y, groups=x // 3, Patient_ID=x // 6, day=-x)
    by_default, named = arrays(file), arrays(file, group="Patient_ID")
    assert np.array_equal(by_default.groups, x // 3)
    assert np.array_equal(named.groups, x // 6)
    assert compute_fingerprint(by_default) != compute_fingerprint(named)
    np.savez(file, x=x, y=y, day=-x)
    assert split_source(arrays(file, time="day"), 0).test.x.max() == 8
    with pytest.raises(Refusal, match="needs an array called patient"):
        arrays(file, group="patient")
    np.savez(file, x=x, y=y, groups=x // 3, x_test=x + 0.5, y_test=y, test_groups=x + 19)
    with pytest.raises(Refusal, match=r"group 19\.0 is in both groups and test_groups"):
        arrays(file)


def test_group_option_is_refused_by_source_without_groups():
    with pytest.raises(Refusal, match="has no groups"):
        load_source({"_target_": "reglab.data.toy.toy", "group": "patient"}, 0)
