"""The scores of `shift` and `data.extra_tests`, in runs, stacks and finished sweeps."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Callback
from PIL import Image

import reglab
from reglab.analysis.records import build_reference_settings, collect_runs, group_by_setting
from reglab.config.extra_tests import Shift
from reglab.data.corruptions import Corrupter
from reglab.data.image_files import read_images
from reglab.errors import Refusal
from reglab.execution import worker
from reglab.training.job import Placement

from harness import load_weights, plan_jobs, read_results, run_cli, train_run, train_stack

ALL_SHIFTS = "shift=[noise,blur,contrast,rotation]"
TABLE_OPTIONS = {"data.target": "y", "hidden": [8], "epochs": 3, "references": False}


def make_table(row_count, seed):
    generator = np.random.default_rng(seed)
    a, b, errors = generator.normal(size=(3, row_count))
    colour = generator.choice(["red", "green", "blue", "grey", ""], row_count)
    dates = np.datetime64("2020-01-01") + generator.integers(700, size=row_count).astype("m8[D]")
    y = np.where(a + (colour == "red") + 0.5 * errors > 0, "yes", "no")
    b = np.where(generator.random(row_count) < 0.1, np.nan, 100 * b)
    return pd.DataFrame({"a": a, "b": b, "colour": colour, "born": dates.astype(str), "y": y})


@pytest.fixture
def table(tmp_path):
    make_table(300, 0).to_csv(tmp_path / "train.csv", index=False)
    return {"data": "table", "data.root": tmp_path / "train.csv", **TABLE_OPTIONS}


def select_scores(metrics, split):
    return {k.partition("/")[2]: x for k, x in metrics.items() if k.startswith(f"{split}/")}


def compute_loss(model, x, y):
    return -np.log(model.predict(x).mean[np.arange(len(y)), y]).mean()


def compute_table_loss(model, frame):
    return compute_loss(model, frame, [model.classes.index(label) for label in frame.y])


def test_extra_tests_change_no_weight_score_or_identity(tiny, tmp_path):
    options = [*tiny, "dropout=0.3", "input_noise=0.1", "ema=0.9"]
    np.savez(tmp_path / "a.npz", x=np.random.default_rng(1).normal(size=(9, 1, 8, 8)), y=[0] * 9)
    plain = train_run(tmp_path / "plain", *options)
    extra = f"data.extra_tests={{a:'{tmp_path / 'a.npz'}'}}"
    shifted = train_run(tmp_path / "shifted", *options, ALL_SHIFTS, extra)
    assert plain.path.name == shifted.path.name
    for checkpoint in ("best", "last"):
        weights = load_weights(plain, checkpoint), load_weights(shifted, checkpoint)
        torch.testing.assert_close(*weights, rtol=0, atol=0)
    for name in ("history", "jackknife", "predictions"):
        assert getattr(plain, name).read_bytes() == getattr(shifted, name).read_bytes()
    expected, actual = plain.read_result(), shifted.read_result()
    assert expected.config == actual.config
    assert expected.metrics == {k: x for k, x in actual.metrics.items() if "test_" not in k}
    assert list(actual.extra_tests) == ["noise", "blur", "contrast", "rotation", "a"]


@pytest.mark.parametrize(
    "options",
    [
        ["data.normalize=whiten", "seed=3"],
        ["data.normalize=false", "batch_size=7", "data.train_size=50"],
        ["data.stream=true", "loader_workers=1"],
        ["data.folds=3", "seed=1", "augment=crop"],
    ],
)
def test_every_run_scores_the_same_corrupted_raw_images(options, tmp_path):
    x = np.random.default_rng(0).integers(256, size=(200, 1, 8, 8), dtype=np.uint8)
    np.savez(tmp_path / "x.npz", x=x, y=(y := np.arange(200) % 2))
    data = ["data=arrays", f"data.root='{tmp_path / 'x.npz'}'", "hidden=[8]", "epochs=1"]
    run = train_run(tmp_path / "out", *data, ALL_SHIFTS, *options)
    model, rows = reglab.load_model(run.path), np.load(run.predictions)["rows"]
    for name in ("noise", "blur", "contrast", "rotation"):
        corrupted = Corrupter(x).corrupt_rows(Shift(name), np.arange(len(x)))
        expected = compute_loss(model, corrupted[rows], y[rows])
        assert run.read_result().metrics[f"test_{name}/loss"] == pytest.approx(expected, rel=1e-5)


def test_missing_values_score_as_empty_cells_of_the_file(table, tmp_path):
    run = reglab.train(table, shift=["missing", "missing:1"], seed=2, out=tmp_path / "out")
    frame = make_table(300, 0)
    rows = np.load(run.folder / "predictions.npz")["rows"]
    (job,) = plan_jobs(
        tmp_path, ["data=table", f"data.root='{table['data.root']}'", "data.target=y"]
    )
    source = job.data_store.get_source(job.config).source
    x = Corrupter.from_source(source).corrupt_rows(Shift("missing"), np.arange(len(frame)))
    for index, feature in enumerate(source.schema.features):
        if not feature.part:
            is_changed = x[:, index] != source.train.x[:, index]
            frame[feature.column] = frame[feature.column].mask(is_changed)
    assert 0.1 < frame.a.isna().mean() < 0.3  # this column has no missing value in training
    expected = compute_table_loss(reglab.load_model(run.folder), frame.iloc[rows])
    assert run.metrics["test_missing/loss"] == pytest.approx(expected, rel=1e-5)
    assert run.metrics["test_missing_1/balanced_acc"] == 0.5


def test_a_table_is_scored_as_by_predict_with_the_jackknife_of_its_rows(table, tmp_path):
    frame, path = make_table(80, 1), tmp_path / "hôpital b, 2.csv"
    frame.loc[:5, "colour"] = "unseen"
    frame.iloc[:, ::-1].to_csv(path, index=False)
    extra = {"data.extra_tests": {"hôpital": path}, "data.train_size": 60}
    run = reglab.train(table | extra, seed=1, out=tmp_path / "out")
    expected = compute_table_loss(reglab.load_model(run.folder), frame)
    assert run.metrics["test_hôpital/loss"] == pytest.approx(expected, rel=1e-5)
    (record,) = collect_runs([run.folder]).runs
    score = record.get_score("test_hôpital/acc")
    variance = score.influence.values @ score.influence.values
    assert variance == pytest.approx(score.value * (1 - score.value) / 79)
    assert not any("extra_tests" in key or key == "shift" for key in record.options)


def test_groups_are_the_units_of_an_extra_set(table, tmp_path):
    for name, seed in ("train", 0), ("other", 1):
        frame = make_table(300, seed).assign(patient=[f"P{seed}{i // 10}" for i in range(300)])
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
    extra = {"data.extra_tests": {"other": tmp_path / "other.csv"}, "data.group": "patient"}
    run = reglab.train(table | extra, shift=["noise"], out=tmp_path / "out")
    (record,) = collect_runs([run.folder]).runs
    other, noise = record.get_jackknife("test_other"), record.get_jackknife("test_noise")
    assert (other.unit, other.units) == ("group", 30)
    assert (noise.unit, noise.units) == ("group", record.jackknife.units)

    frame.assign(patient=[f"P0{i // 10}" for i in range(300)]).to_csv(tmp_path / "other.csv")
    shared_count = 30 - record.jackknife.units
    with pytest.warns(UserWarning, match=f"{shared_count} of its groups also have training"):
        reglab.train(table | extra, out=tmp_path / "out")


def test_rows_that_a_run_may_train_on_are_excluded(table, tmp_path):
    extra = {"data.extra_tests": {"all": table["data.root"]}, "data.train_size": 50}
    with pytest.warns(UserWarning, match="excluded 255 of 300 samples"):
        run = reglab.train(table | extra, out=tmp_path / "out")
    assert select_scores(run.metrics, "test_all") == select_scores(run.metrics, "test")
    with pytest.raises(Refusal, match=r"every sample of .* is also a training"):
        reglab.train(table | extra | {"data.folds": 3}, out=tmp_path / "folds")


def test_an_image_directory_is_decoded_as_in_training(tmp_path):
    generator, names = np.random.default_rng(0), ["cat", "dog", "frog"]
    for root, classes in ("main", names), ("other site", names[1:]):
        for index in range(45):
            (directory := tmp_path / root / classes[index % len(classes)]).mkdir(0o755, True, True)
            pixels = generator.integers(256, size=(12, 10, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(directory / f"{index}.png")
    data = ["data=image_folder", f"data.root={tmp_path / 'main'}", "data.size=8", "epochs=1"]
    extra = f"data.extra_tests={{other:{tmp_path / 'other site'}}}"
    assert run_cli("train", *data, extra, f"out={tmp_path / 'out'}").returncode == 0
    files = sorted((tmp_path / "other site").glob("*/*.png"))
    x, y = read_images(files, (8, 8), 3), [names.index(file.parent.name) for file in files]
    (result,) = read_results(tmp_path / "out")
    expected = compute_loss(reglab.load_model(tmp_path / "out"), x, y)
    assert result.metrics["test_other/loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda frame: frame.assign(y="maybe"), "extra_tests.b: .*maybe"),
        (lambda frame: frame.drop(columns="a"), "extra_tests.b: .*lacks the column"),
        (None, "extra_tests.b: .*does not exist"),
    ],
)
def test_an_invalid_file_is_refused_before_training(edit, message, table, tmp_path):
    if edit:
        edit(make_table(20, 1)).to_csv(tmp_path / "b.csv", index=False)
    with pytest.raises(Refusal, match=message):
        reglab.train(table | {"data.extra_tests.b": tmp_path / "b.csv"}, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_each_corruption_applies_where_it_fits(tiny, tmp_path):
    shift = "shift=[noise,blur,missing]"
    jobs = plan_jobs(tmp_path, [*tiny, shift], ["data=toy", shift])
    assert [list(job.extra_tests) for job in jobs] == [["noise", "blur"], ["noise", "missing"]]
    with pytest.raises(
        Refusal, match="blur does not apply to data=toy: choose from noise, missing"
    ):
        plan_jobs(tmp_path, ["data=toy", shift])


def test_extra_tests_cannot_be_swept(table, tmp_path):
    values = [{name: table["data.root"]} for name in "ab"]
    with pytest.raises(Refusal, match="cannot be swept"):
        reglab.sweep(table | {"data.extra_tests": values}, out=tmp_path / "out")


def test_a_trial_scores_no_extra_set(tiny, tmp_path):
    (job,) = plan_jobs(tmp_path, [*tiny, ALL_SHIFTS])
    trial = replace(job, score_test=False)
    result = worker.execute_job(trial, Placement(threads=1), lambda row: None)
    assert trial.is_done()
    assert not any(name.startswith("test") for name in result.metrics)


def test_stacked_runs_score_their_own_weights(tiny, tmp_path):
    jobs = [[*tiny, "shift=blur", f"seed={seed}"] for seed in range(3)]
    runs = train_stack(tmp_path / "stack", *jobs)
    for run, overrides in zip(runs, jobs, strict=True):
        result, alone = run.read_result(), train_run(tmp_path / "alone", *overrides).read_result()
        assert result.stack == 3
        assert result.metrics == pytest.approx(alone.metrics, rel=1e-3)


def test_a_finished_run_is_scored_without_training(table, tmp_path):
    make_table(50, 1).to_csv(tmp_path / "b.csv", index=False)
    options = table | {"keep_last": False, "references": True, "shrinkage": True}
    extra = {"data.extra_tests": {"b": tmp_path / "b.csv"}}
    expected = reglab.train(options | extra, shift=["noise"], out=tmp_path / "fresh")
    assert expected.shrinkage < 1
    first = reglab.train(options, out=tmp_path / "out")
    modified_at = (first.folder / "best.ckpt").stat().st_mtime_ns
    reglab.train(options, shift=["noise"], out=tmp_path / "out")
    actual = reglab.train(options | extra, out=tmp_path / "out")
    assert (actual.metrics, actual.seconds) == (expected.metrics, first.seconds)
    assert (actual.folder / "best.ckpt").stat().st_mtime_ns == modified_at
    (fresh,), (later,) = (collect_runs([run.folder]).runs for run in (expected, actual))
    assert later.extra_jackknives == fresh.extra_jackknives
    for name, reference in fresh.references.items():
        assert later.references[name].metrics == pytest.approx(reference.metrics)


def test_references_are_scored_on_the_extra_sets(table, tmp_path):
    frame = make_table(300, 0)
    frame[:200].to_csv(tmp_path / "train.csv", index=False)
    frame[200:].to_csv(test := tmp_path / "test.csv", index=False)
    options = {"data.test": test, "data.extra_tests": {"same": test}, "references": True}
    run = reglab.train(table | options, shift=["missing:1"], out=tmp_path / "out")
    settings = build_reference_settings(collect_runs([run.folder]).runs)
    assert list(settings) == ["constant", "linear", "boosting"]
    for (record,) in (setting.runs for setting in settings.values()):
        same, main = record.get_score("test_same/loss"), record.get_score("test/loss")
        assert same.value == pytest.approx(main.value)
        np.testing.assert_allclose(same.influence.values, main.influence.values, atol=1e-6)
        assert record.metrics["test_missing_1/balanced_acc"] == 0.5


def test_scores_on_two_versions_of_a_file_are_never_pooled(table, tmp_path):
    options = table | {"data.extra_tests": {"b": tmp_path / "b.csv"}, "out": tmp_path / "out"}
    losses = []
    for file_seed, seed in (1, 0), (2, 1), (2, 0):
        make_table(50, file_seed).to_csv(tmp_path / "b.csv", index=False)
        losses.append(reglab.train(options, seed=seed).metrics["test_b/loss"])
        collected = collect_runs([tmp_path / "out"])
        is_mixed = seed == 1
        assert any("different versions" in text for text in collected.problems) == is_mixed
        assert all(("test_b/loss" in run.metrics) != is_mixed for run in collected.runs)
    assert losses[0] != losses[2]


def test_a_lost_checkpoint_leaves_the_stored_result_intact(table, tmp_path):
    run = reglab.train(table, out=tmp_path / "out")
    content = (run.folder / "result.json").read_bytes()
    (run.folder / "best.ckpt").unlink()
    with pytest.raises(RuntimeError, match=r"cannot score the extra test sets: .*best.ckpt"):
        reglab.train(table, shift="noise", out=tmp_path / "out")
    assert (run.folder / "result.json").read_bytes() == content


class HookCounter(Callback):
    call_count = 0

    def on_test_end(self, trainer, learner):
        HookCounter.call_count += 1


def test_a_callback_sees_only_the_main_test_set(tmp_path):
    options = {"data": "toy", "epochs": 1, "shift": "noise", "out": tmp_path}
    run = reglab.train(options, callbacks=[HookCounter()], quiet=True)
    assert ("test_noise/loss" in run.metrics, HookCounter.call_count) == (True, 1)


class NegatingLearner(reglab.Learner):
    def test_step(self, batch, batch_idx):
        self.log("test/mean_input", batch[0].mean(), batch_size=len(batch[0]))
        return {"outputs": -self.network(batch[0])}


def test_a_custom_test_step_scores_every_set(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(reglab, "NegatingLearner", NegatingLearner, raising=False)
    options = [*tiny, "module._target_=reglab.NegatingLearner", "shift=[noise:1e-9]"]
    metrics = train_run(tmp_path, *options).read_result().metrics
    assert metrics["test/acc"] < 1 / 3 < metrics["val/acc"]
    assert "test/mean_input" in metrics
    expected = pytest.approx(select_scores(metrics, "test"), abs=1e-5)
    assert select_scores(metrics, "test_noise_1e-09") == expected


def test_a_stacked_sweep_gains_scores_and_no_settings(tmp_path):
    options = {"data": "toy", "hidden": [[4]], "epochs": 50, "val_every": 25, "jobs": 1}
    options |= {"l2": [0, 0.1], "seed": [0, 1], "out": tmp_path}
    reglab.sweep(options)
    reglab.sweep(options, shift=["noise", "missing"], conditions=["hidden"])
    runs = collect_runs([tmp_path]).runs
    assert [run.result.stack for run in runs] == [4] * 4
    assert [len(s.get_scores("test_missing/loss")) for s in group_by_setting(runs)] == [2, 2]


def test_two_ranks_give_the_scores_of_the_saved_model(tiny, tmp_path):
    for shift in ("noise", "blur"):  # the second command scores the finished run
        process = run_cli("train", *tiny, "devices=2", f"shift={shift}", f"out={tmp_path}")
        assert process.returncode == 0, process.stderr
    (record,) = collect_runs([tmp_path]).runs
    data, rows = np.load(record.options["data.root"]), np.load(record.directory.predictions)["rows"]
    for name in ("noise", "blur"):
        x = Corrupter(data["x"]).corrupt_rows(Shift(name), rows)
        expected = compute_loss(reglab.load_model(tmp_path), x, data["y"][rows])
        assert record.metrics[f"test_{name}/loss"] == pytest.approx(expected, rel=1e-5)
        assert record.get_jackknife(f"test_{name}").samples == len(rows)
