"""Output of earlier versions. Every later version must read it, so never regenerate a fixture."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from reglab import Refusal, load_model
from reglab.config.compose import compose_configs
from reglab.storage.directories import Manifest, RunDirectory, find_runs
from reglab.storage.identity import hash_config

from harness import plan_jobs, run_cli

STORED = Path(__file__).with_name("stored")
FINISHED = ["format_1", "format_1_sweep", "format_2"]


@pytest.fixture
def out(request, tmp_path):
    return shutil.copytree(STORED / request.param, tmp_path / "out")


def rerun_training(out, *overrides):
    command = Manifest.from_directory(out).commands[0]
    process = run_cli("train", *shlex.split(command)[2:], *overrides, f"out={out}")
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout


@pytest.mark.parametrize("out", [*FINISHED, "format_1_search"], indirect=True)
def test_stored_run_supports_report_evaluate_predict_and_export(out):
    report = run_cli("report", out)
    assert (report.returncode, report.stderr) == (0, "")
    run = find_runs(out)[0]
    stored = run.read_result().metrics
    row = pd.read_csv(out / "results.csv").set_index("run").loc[run.path.name]
    assert row[list(stored)].to_dict() == pytest.approx(stored)
    assert f"loss {stored['test/loss']:.4f}" in run_cli("evaluate", run.path).stdout

    np.save(out / "x.npy", np.zeros((2, *load_model(run.path).input_shape)))
    assert run_cli("predict", run.path, out / "x.npy").stdout.count("x.npy[") == 2
    assert "agrees with PyTorch" in run_cli("export", run.path).stdout


@pytest.mark.parametrize("out", FINISHED, indirect=True)
def test_stored_command_skips_finished_runs_and_resumes_from_checkpoint(out):
    runs = find_runs(out)
    assert rerun_training(out).startswith(f"{len(runs)} of {len(runs)} already done")

    before, checkpoint = runs[0].read_result().metrics, runs[0].last.read_bytes()
    runs[0].result.unlink()
    rerun_training(out)
    assert (find_runs(out), runs[0].last.read_bytes()) == (runs, checkpoint)
    after = runs[0].read_result().metrics
    assert {name: after[name] for name in before} == pytest.approx(before, rel=1e-4)


@pytest.mark.parametrize("out", ["format_1", "format_2"], indirect=True)
def test_stored_run_is_scored_on_a_shift_from_its_checkpoint(out):
    (run,) = find_runs(out)
    before = run.read_result()
    assert "already trained" in rerun_training(out, "shift=[noise:1e-9]")
    after = run.read_result()
    assert (after.config, after.metrics) == (before.config, after.metrics | before.metrics)
    expected = pytest.approx(before.metrics["test/loss"], rel=1e-4)
    assert after.metrics["test_noise_1e-09/loss"] == expected


@pytest.mark.parametrize("out", ["format_1_sweep"], indirect=True)
def test_new_seeds_are_grouped_with_stored_settings(out):
    assert rerun_training(out, "seed=0,1,2").startswith("4 of 6 already done")
    summary = pd.read_csv(out / "summary.csv")
    assert (list(summary)[:2], summary["n"].tolist()) == (["l2", "n"], [3, 3])


@pytest.mark.parametrize(
    "out", ["format_1_interrupted_ema", "format_1_interrupted_swa"], indirect=True
)
def test_resumed_format_1_run_matches_uninterrupted_history(out):
    assert rerun_training(out).splitlines()[1].startswith("epoch 5/8")
    (run,), expected = find_runs(out), pd.read_csv(out / "undisturbed.csv")
    pd.testing.assert_frame_equal(pd.read_csv(run.history)[list(expected)], expected, rtol=1e-4)
    if run.read_result().config["logger"]:
        events = EventAccumulator(str(run.path)).Reload().Scalars("val/loss")
        assert sorted(event.step for event in events) == list(range(1, 9))


def test_default_run_hash_is_unchanged(tmp_path):
    (job,) = plan_jobs(tmp_path, ["dropout=0.2"])
    assert hash_config(job.config.to_dict()) == "399fa49bb3"  # in format 1


def test_moved_target_path_is_migrated():
    old, new = (
        compose_configs([["scheduler=cosine", *overrides]])[0]
        for overrides in (["scheduler._target_=reglab.training.schedules.cosine"], [])
    )
    assert old == new


def test_format_1_directory_keeps_its_original_defaults(tmp_path):
    out = shutil.copytree(STORED / "format_1", tmp_path / "out")
    np.savez(tmp_path / "a.npz", x=np.arange(40.0), y=np.arange(40) % 2 * 1.0)
    options = ["data=arrays", f"data.root='{tmp_path}/a.npz'"]
    rerun_training(out, "seed=1")  # rewrites study.json
    (old,), (new,) = plan_jobs(out, options), plan_jobs(tmp_path / "new", options)
    assert (old.config.lr, old.config.epochs, old.data_summary[:10]) == (0.02, 10, "regression")
    assert (new.config.lr, new.config.epochs, new.data_summary[:5]) == (0.25, 200, "class")


def test_non_default_zero_changes_the_run_hash():
    configs = compose_configs([["optimizer=adam"], ["optimizer=adam", "beta2=0"]])
    assert len({hash_config(config.to_dict()) for config in configs}) == 2


@pytest.fixture
def project(tmp_path):
    """Written by 0.2.0 under Python 3.13, with a penalty whose source has an f-string."""
    return shutil.copytree(STORED / "format_2_project", tmp_path / "project")


def repeat_command(project, name, *overrides):
    command = shlex.split(Manifest.from_directory(project / name).commands[0])[1:]
    return run_cli(*command, *overrides, cwd=project)


def read_checkpoints(directory):
    return {file: file.read_bytes() for file in directory.rglob("*.ckpt")}


def edit_penalty(project):
    file = project / "penalties.py"
    file.write_text(file.read_text().replace("pow(4)", "pow(6)"))


@pytest.mark.parametrize(
    ("name", "overrides", "expected"),
    [
        ("run", [], "1 of 1 already done"),
        ("sweep", [], "4 of 4 already done"),
        ("search", [], "3 of 3 trials already done"),
        ("table", ["data.root=visits.csv"], "1 of 1 already done"),
        ("arrays", ["data.root=repeats.npz"], "1 of 1 already done"),
    ],
)
def test_format_2_output_is_not_retrained(project, name, overrides, expected):
    before = read_checkpoints(project)
    process = repeat_command(project, name, *overrides)
    assert (process.returncode, process.stderr) == (0, "")
    assert expected in process.stdout
    assert read_checkpoints(project) == before


def test_format_2_sweep_resumes_and_detects_later_edits(project):
    assert "4 of 6 already done" in repeat_command(project, "sweep", "seed=0,1,2").stdout
    assert pd.read_csv(project / "sweep/summary.csv")["n"].tolist() == [3, 3]
    edit_penalty(project)
    assert "2 of 4 already done" in repeat_command(project, "sweep").stdout
    assert len(find_runs(project / "sweep/superseded")) == 3


@pytest.mark.parametrize("trial_count", [3, 4])
def test_format_2_search_resumes_and_detects_later_edits(project, trial_count):
    process = repeat_command(project, "search", f"tune.trials={trial_count}")
    assert (process.returncode, f"3 of {trial_count} trials already done" in process.stdout) == (
        0,
        True,
    )
    edit_penalty(project)
    assert "code has been edited" in repeat_command(project, "search").stderr


@pytest.mark.parametrize(("name", "data"), [("table", "visits.csv"), ("arrays", "repeats.npz")])
def test_format_2_run_redraws_its_split(project, name, data):
    (run,) = find_runs(project / name)
    process = run_cli("evaluate", name, "--root", data, cwd=project)
    assert f"loss {run.read_result().metrics['test/loss']:.4f}" in process.stdout, process.stderr


def test_format_2_table_model_predicts_and_exports(project):
    assert (
        run_cli("predict", "table", "visits.csv", "--out", "new.csv", cwd=project).returncode == 0
    )
    actual, expected = (pd.read_csv(project / name) for name in ("new.csv", "predictions.csv"))
    pd.testing.assert_frame_equal(actual, expected, atol=1e-5)
    assert "agrees with PyTorch" in run_cli("export", "table", cwd=project).stdout


def test_new_seeds_of_a_format_2_table_keep_its_rules(project):
    process = repeat_command(project, "table", "data.root=visits.csv", "-m", "seed=0,1")
    assert "by the rules of version 0.2.0" in process.stdout, process.stderr
    assert pd.read_csv(project / "table/summary.csv")["n"].tolist() == [2]
    first, second = (run.read_result().data_content for run in find_runs(project / "table"))
    assert first == second


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ('{"format": 3, "sta', "JSONDecodeError: Unterminated string"),
        ("{}", "KeyError: 'format'"),
        ("[]", "TypeError"),
        ('{"format": 3, "config": {}}', "'status': Field required"),
    ],
)
def test_invalid_json_is_refused_in_one_line_with_the_reason(tmp_path, content, reason):
    run = RunDirectory(tmp_path)
    run.result.write_text(content)
    with pytest.raises(Refusal) as refusal:
        run.read_result()
    (line,) = str(refusal.value).splitlines()
    assert line.startswith(f"Cannot parse {run.result} as Result: {reason}")
