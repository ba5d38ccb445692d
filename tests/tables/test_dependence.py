"""Splits respect groups, time and near-duplicates; independent data is split at random."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from reglab import Refusal, Samples, Source, image_folder
from reglab.data.splits import split_source

from harness import plan_jobs, train_run


@pytest.fixture
def split_table(tmp_path):
    def split_table(frame, *overrides):
        frame.to_csv(tmp_path / "table.csv", index=False)
        options = ["data=table", f"data.root={tmp_path}/table.csv", "data.target=y", *overrides]
        (job,) = plan_jobs(tmp_path / "out", options)
        return job.data_store.get_splits(job.config)

    return split_table


def count_leaked_entities(splits, entities):
    """Count the entities that have rows in more than one split."""
    split_indices = np.zeros(len(entities), int)
    split_indices[splits.val_origin.rows], split_indices[splits.test_origin.rows] = 1, 2
    return int((pd.Series(split_indices).groupby(np.asarray(entities)).nunique() > 1).sum())


def make_noise(row_count, width=2, seed=0):
    values = np.random.default_rng(seed).normal(size=(row_count, width)).round(2)
    return pd.DataFrame(values).add_prefix("x")


PATIENTS = np.repeat(np.arange(60), 8)
OUTCOMES = np.random.default_rng(0).permutation(["ill", "well"] * 30)


@pytest.mark.parametrize("is_shuffled", [False, True])
@pytest.mark.parametrize(
    ("name", "ids"),
    [
        ("who", [f"P{n:03}" for n in range(60)]),
        ("subject", range(100, 160)),
        ("name", [f"{a}{b}" for a in "abcdef" for b in "ghijklmnop"]),
    ],
    ids=["codes", "integers", "names"],
)
def test_entities_that_determine_the_target_are_grouped(split_table, name, ids, is_shuffled):
    frame = make_noise(480).assign(**{name: np.array(ids)[PATIENTS]}, y=OUTCOMES[PATIENTS])
    frame = frame.sample(frac=1, random_state=0) if is_shuffled else frame
    splits = split_table(frame)
    assert count_leaked_entities(splits, frame[name]) == 0
    assert f"60 values of {name} in one split" in splits.format_summary()
    assert count_leaked_entities(split_table(frame, f"data.drop={name}"), frame[name]) == 0
    assert count_leaked_entities(split_table(frame, "data.group=false"), frame[name]) > 30


def test_entity_overlap_with_test_file_is_reported(split_table, tmp_path):
    frame = make_noise(480).assign(patient_id=PATIENTS, y=OUTCOMES[PATIENTS])
    frame[::4].assign(x0=9).to_csv(tmp_path / "test.csv", index=False)
    splits = split_table(frame, f"data.test={tmp_path}/test.csv")
    assert "depends on patient_id, and data.test is not held out by it" in splits.format_summary()


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_autocorrelated_target_is_split_by_time(split_table, is_shuffled):
    frame = make_noise(500).assign(date=pd.bdate_range("2022-01-01", periods=500))
    frame["y"] = make_noise(500, seed=1).x0.cumsum().round(2)
    frame = frame.sample(frac=1, random_state=0) if is_shuffled else frame
    inferred, explicit = split_table(frame), split_table(frame, "data.time=date")
    assert "in the order of date, as the target is autocorrelated" in inferred.format_summary()
    assert np.array_equal(inferred.test.x, explicit.test.x, equal_nan=True)
    assert set(frame.date.iloc[inferred.test_origin.rows]) == set(frame.date.nlargest(75))
    assert split_table(frame, "data.drop=date").method_description == inferred.method_description
    assert split_table(frame, "data.time=false").method_description == ""
    with pytest.raises(Refusal, match=r"data\.folds=5.*data\.time=false"):
        split_table(frame, "data.folds=5")


@pytest.mark.parametrize("seed", range(6))
def test_ordinary_predictors_keep_the_random_split(split_table, seed):
    generator, row_count = np.random.default_rng(seed), (60, 400, 2000)[seed % 3]
    born = pd.Timestamp("1950-01-01") + pd.to_timedelta(
        generator.integers(18_000, size=row_count), "D"
    )
    country = generator.integers(25, size=row_count)
    frame = make_noise(row_count, seed=seed).assign(
        born=born,
        entered=pd.date_range("2020-01-01", periods=row_count),
        store_id=generator.integers(30, size=row_count),
        country=np.array([*"abcdefghijklmnopqrstuvwxy"])[country],
        age=2026 - born.year,
    )
    targets = [frame.age + 0.5, np.where(generator.random(row_count) < 0.05, "yes", "no")]
    targets += [np.where(country % 2, "odd", "even")] * (row_count > 60)
    assert [split_table(frame.assign(y=y)).method_description for y in targets] == [""] * len(
        targets
    )


@pytest.mark.parametrize("perturbation", ["a column", "two columns", "noise", "rounding"])
def test_near_duplicate_rows_share_a_split(split_table, perturbation):
    base = make_noise(150, 8).assign(y=np.random.default_rng(1).permutation(["a", "b"] * 75))
    duplicates = {
        "a column": [base.assign(exported=f"2024-01-0{n + 1}") for n in range(3)],
        "two columns": [base.assign(batch="uvw"[n], exported=7 * n) for n in range(3)],
        "noise": [
            (base.iloc[:, :8] + make_noise(150, 8, n + 1) / 50).assign(y=base.y) for n in range(3)
        ],
        "rounding": [base, base.round(1)],
    }[perturbation]
    frame = pd.concat(duplicates)
    splits = split_table(frame)
    assert count_leaked_entities(splits, frame.index) == 0
    assert "near-duplicates in the split of their originals" in splits.format_summary()
    assert count_leaked_entities(split_table(frame, "data.group=false"), frame.index) > 30


def test_reencoded_images_share_a_split(tmp_path, monkeypatch):
    monkeypatch.setenv("REGLAB_CACHE", str(tmp_path / "cache"))
    for index, pixels in enumerate(np.random.default_rng(0).integers(256, size=(100, 8, 8, 3))):
        (directory := tmp_path / "images" / "ab"[index // 50]).mkdir(parents=True, exist_ok=True)
        for quality in (95, 90, 85):
            image = Image.fromarray(pixels.astype(np.uint8)).resize((32, 32))
            image.save(directory / f"{index:03}_{quality}.jpg", quality=quality)
    assert (
        count_leaked_entities(
            split_source(image_folder(tmp_path / "images"), 0), np.arange(300) // 3
        )
        == 0
    )


@given(st.integers(0, 99), st.integers(3, 12), st.integers(40, 600))
def test_independent_samples_are_not_near_duplicates(seed, width, row_count):
    x = make_noise(row_count, width, seed).to_numpy() + 1e-4 * np.arange(row_count)[:, None]
    assert split_source(Source(Samples(x, x[:, 0] > 0)), 0).method_description == ""


@pytest.mark.parametrize("seed", [0, 12])
def test_frequent_row_has_the_same_fraction_in_every_split(split_table, seed):
    frame = make_noise(1000, 4).abs().assign(y=np.random.default_rng(0).choice(["a", "b"], 1000))
    frame.iloc[:400, :4] = 0
    splits = split_table(frame, f"seed={seed}")
    for part in (splits.train, splits.val, splits.test):
        assert (part.x == 0).all(1).mean() == pytest.approx(0.4, abs=0.1)
    assert splits.exclusions == ()


def test_oversampled_rows_share_a_split(split_table):
    frame = make_noise(400, 5).assign(y=["rare"] * 20 + ["common"] * 380)
    frame = pd.concat([frame, *[frame[:20]] * 18])
    assert count_leaked_entities(split_table(frame), frame.index) == 0


def test_predictions_store_file_row_numbers(tmp_path):
    frame = make_noise(150).assign(y=np.arange(150) + 0.5)
    frame.assign(y=frame.y.mask(frame.index < 10)).to_csv(tmp_path / "a.csv", index=False)
    run = train_run(
        tmp_path, "data=table", f"data.root={tmp_path}/a.csv", "data.target=y", "epochs=1"
    )
    with np.load(run.predictions) as stored:
        assert np.array_equal(stored["rows"] + 0.5, stored["targets"][:, 0])


def test_directories_with_identical_subdirectories_are_rejected_as_classes(tmp_path, monkeypatch):
    monkeypatch.setenv("REGLAB_CACHE", str(tmp_path / "cache"))
    for path in ("learn/dark", "learn/light", "unseen/dark", "unseen/light"):
        (tmp_path / "images" / path).mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(tmp_path / "images" / path / "1.png")
    with pytest.raises(Refusal, match=r"both hold the directories dark and light"):
        image_folder(tmp_path / "images")
    assert image_folder(tmp_path / "images", subdirectories="classes").classes == (
        "learn",
        "unseen",
    )


def test_ranges_and_postcodes_are_not_groups(split_table):
    level = np.random.default_rng(0).integers(12, size=600)
    y = np.random.default_rng(1).normal(size=12)[level] + make_noise(600).x0 / 10
    for column in (
        {"band": [f"{5 * n + 20}-{5 * n + 24}" for n in level]},
        {"zipcode": 98000 + level},
    ):
        assert split_table(make_noise(600, seed=1).assign(**column, y=y)).method_description == ""


def test_ids_sorted_by_target_are_grouped(split_table):
    frame = make_noise(480).assign(subject=PATIENTS + 1, y=PATIENTS < 30)
    assert count_leaked_entities(split_table(frame), PATIENTS) == 0


def test_equal_features_at_different_times_are_not_duplicates(split_table):
    frame = make_noise(600, 1).assign(date=pd.date_range("2022-01-01", periods=600, freq="min"))
    splits = split_table(frame.assign(y=make_noise(600, seed=1).x0.cumsum()))
    assert (len(splits.test.y), splits.exclusions) == (90, ())
