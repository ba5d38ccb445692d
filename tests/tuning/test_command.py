import csv
import os
import shlex
import shutil
import signal

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage

from reglab.errors import Refusal
from reglab.search.tuning.plan import TuningPlan
from reglab.search.tuning.tune import run_tuning
from reglab.storage.directories import Manifest

from harness import CliProcess, read_results, run_cli, wait_until

RANGES = ["lr=1e-4..1:log", "l2=0,1e-4..1e-2:log", "tune.startup=2", "jobs=1", "logger=none"]


def read_csv_rows(file):
    with file.open(newline="") as lines:
        return list(csv.DictReader(lines))


def read_trials(out):
    return [row | {"seconds": None} for row in read_csv_rows(out / "trials.csv")]


@pytest.fixture(scope="module")
def search_directory(tiny, tmp_path_factory):
    """The output directory of an uninterrupted `reglab tune`."""
    out = tmp_path_factory.mktemp("tune")
    completed = run_cli("tune", *tiny, *RANGES, "tune.trials=8", "tune.seeds=2", f"out={out}")
    assert (completed.returncode, completed.stderr) == (0, "")
    assert "value tried" not in (out / "report.html").read_text()  # two finalists are no grid
    return out


def test_trials_skip_test_set_and_weak_ones_are_pruned(search_directory):
    rows, runs = read_trials(search_directory), read_results(search_directory / "trials")
    assert [float(row["val/acc"]) for row in rows] == [run.metrics["val/acc"] for run in runs]
    assert not [name for run in runs for name in run.metrics if name.startswith("test/")]
    assert [row["status"] == "pruned" for row in rows] == [run.epochs_run < 4 for run in runs]
    assert "pruned" in {row["status"] for row in rows[2:]} - {row["status"] for row in rows[:2]}


def test_final_comparison_runs_winner_and_baseline_on_new_seeds(search_directory):
    best = max(read_trials(search_directory), key=lambda row: float(row["val/acc"]))
    settings = [(0.1, 0), (float(best["lr"]), float(best["l2"])), (float(best["lr"]), 0)]
    settings = set(settings)  # the winner may have no penalty
    actual = [
        (run.config["lr"], run.config["l2"], run.config["seed"])
        for run in read_results(search_directory)
    ]
    assert sorted(actual) == sorted((*setting, seed) for setting in settings for seed in (1, 2))
    assert {run.config["seed"] for run in read_results(search_directory / "trials")} == {0}
    assert Manifest.from_directory(search_directory).baseline == {"lr": 0.1, "l2": 0}
    assert [row["n"] for row in read_csv_rows(search_directory / "summary.csv")] == ["2"] * len(
        settings
    )


@pytest.mark.parametrize(("overrides", "dropout"), [([], 0.4), (["baseline={dropout:0}"], 0)])
def test_final_configs_pair_winner_and_baseline_on_following_seeds(
    overrides, dropout, tiny, tmp_path
):
    options = ["dropout=0.4", "dropout=0.1..0.2", "seed=7", "tune.seeds=2", "tune.trials=1"]
    assert run_cli("tune", *tiny, *options, *overrides, f"out={tmp_path}").returncode == 0
    values = {dropout, float(read_trials(tmp_path)[0]["dropout"]), 0}
    actual = [(run.config["seed"], run.config["dropout"]) for run in read_results(tmp_path)]
    assert sorted(actual) == sorted((seed, value) for seed in (8, 9) for value in values)
    assert Manifest.from_directory(tmp_path).baseline == {"dropout": dropout}


def test_saved_experiment_matches_final_runs(search_directory, tmp_path):
    (tmp_path / "conf/experiment").mkdir(parents=True)
    shutil.copy(search_directory / "tuned.yaml", tmp_path / "conf/experiment")
    out = shutil.copytree(search_directory, tmp_path / "out")
    completed = run_cli("train", "experiment=tuned", f"out={out}", cwd=tmp_path)
    assert completed.returncode == 0
    assert "2 of 2 already done" in completed.stdout


@pytest.mark.parametrize(
    ("change", "message"), [("epochs=5", "epochs: 4, not 5"), ("lr=1e-4..2:log", "ranges")]
)
def test_different_search_in_same_directory_is_rejected(search_directory, tiny, change, message):
    with pytest.raises(Refusal, match=f"has other {message}"):
        run_tuning(TuningPlan([*tiny, *RANGES, change]), search_directory, "reglab tune")


def test_interrupted_killed_and_extended_search_matches_uninterrupted(
    search_directory, tiny, tmp_path
):
    def interrupt_at_trial(number, signal_number, arguments):
        command = CliProcess(*arguments, cwd=tmp_path)
        wait_until(lambda: any(tmp_path.glob(f"outputs/*/trials/trial-00{number}_*/result.json")))
        os.killpg(command.process.pid, signal_number)
        return command.wait_for_exit()

    first = interrupt_at_trial(2, signal.SIGINT, ["tune", *tiny, *RANGES, "tune.seeds=0"])
    assert first.returncode == 130
    _, *repeated = shlex.split(first.stderr.splitlines()[-1])
    interrupt_at_trial(4, signal.SIGKILL, [*repeated, "tune.trials=7"])
    assert run_cli(*repeated, "tune.trials=8").returncode == 0

    (out,) = tmp_path.glob("outputs/*")
    assert read_trials(out) == read_trials(search_directory)
    assert len(read_results(out / "trials")) == 8
    assert not read_results(out)  # tune.seeds=0


def test_failed_diverged_or_invalid_trial_does_not_affect_others(tiny, tmp_path):
    # Lightning detects only during training that 1% of four batches rounds to zero.
    ranges = ["lr=0.1,1e30", "swa=0,0.5", "ema=0,0.5", "+trainer.limit_train_batches=0.01,2"]
    options = ["tune=grid", "tune.seeds=0", "jobs=2", "epochs=2", "logger=none", f"out={tmp_path}"]
    completed = run_cli("tune", *tiny, *ranges, *options)

    def get_expected_status(row):
        if row["swa"] == row["ema"] == "0.5":
            return "invalid"
        if row["trainer.limit_train_batches"] == "0.01":
            return "failed"
        return "finished" if row["lr"] == "0.1" else "diverged"

    rows = read_trials(tmp_path)
    assert len(rows) == 16
    assert [row["status"] for row in rows] == [get_expected_status(row) for row in rows]
    assert completed.returncode == 1
    assert "Winner: lr=0.1" in completed.stdout


@pytest.mark.parametrize(("metric", "select_best"), [("val/auroc", max), ("val/ece", min)])
def test_search_follows_metric_direction(metric, select_best, tiny, tmp_path):
    options = ["tune=grid", "tune.seeds=0", "jobs=1", "logger=none", f"out={tmp_path}"]
    command = ["tune", *tiny, "lr=0.001,0.1,0.5", f"monitor={metric}", *options]
    first, rows = run_cli(*command), read_csv_rows(tmp_path / "trials.csv")
    repeated = run_cli(*command)

    assert [row["status"] for row in rows] == ["finished"] * 3
    assert len({row[metric] for row in rows}) == 3
    best = select_best(rows, key=lambda row: float(row[metric]))
    for completed in (first, repeated):
        assert (completed.returncode, completed.stderr) == (0, "")
        assert f"Winner: lr={best['lr']} (trial {best['trial']}, {metric} " in completed.stdout
    assert "3 of 3 trials already done" in repeated.stdout
    assert read_csv_rows(tmp_path / "trials.csv") == rows
    journal = JournalStorage(JournalFileBackend(str(tmp_path / "optuna.jsonl")))
    assert optuna.load_study(study_name="search", storage=journal).best_value == float(best[metric])


def test_trial_with_undefined_score_is_invalid(tiny, tmp_path):
    options = ["monitor=val/auroc", "data.val_size=1", "jobs=1", "logger=none", f"out={tmp_path}"]
    completed = run_cli("tune", *tiny, "lr=0.01,0.1", "tune=grid", *options)
    assert [row["status"] for row in read_trials(tmp_path)] == ["invalid"] * 2
    assert all("undefined" in row["message"] for row in read_trials(tmp_path))
    assert completed.returncode == 1
    assert "no winner" in completed.stderr


@pytest.mark.parametrize("losses", ["loss=auto,cross_entropy", "class_weight=null,balanced"])
def test_loss_range_is_rejected_under_val_loss(losses, tiny, tmp_path):
    completed = run_cli("tune", *tiny, losses, "monitor=val/loss", f"out={tmp_path}/out")
    assert completed.returncode == 2
    assert f"{losses}: different losses do not compare" in completed.stderr
    assert not (tmp_path / "out").exists()


def test_different_method_resumes_and_retries_failed_trials(tiny, tmp_path):
    ranges = ["lr=0.01,0.1,0.2", "+trainer.limit_train_batches=0.01,2"]
    command = ["tune", *tiny, *ranges, "tune.seeds=0", "jobs=1", "logger=none", f"out={tmp_path}"]
    run_cli(*command, "tune=random", "tune.trials=4")
    before = read_trials(tmp_path)
    completed = run_cli(*command, "tune=grid")

    assert (
        f"{sum(row['status'] != 'failed' for row in before)} of 6 trials already"
        in completed.stdout
    )
    assert "failed" in {row["status"] for row in before}
    rows = read_trials(tmp_path)
    assert rows[:4] == before
    assert len({(row["lr"], row["trainer.limit_train_batches"]) for row in rows}) == len(rows) == 6
