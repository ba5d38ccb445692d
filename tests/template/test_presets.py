import os
import sys

import pandas as pd
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import reglab

from harness import train_run


@pytest.fixture(autouse=True)
def offline_loggers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))


@pytest.fixture
def run_preset(tiny, tmp_path):
    def run_preset(preset, *overrides):
        options = [line for line in tiny if not line.startswith(("epochs", "data.train_size"))]
        return train_run(tmp_path, *options, f"debug={preset}", *overrides)

    return run_preset


def test_one_batch_preset_trains_one_step(run_preset):
    run = run_preset("one_batch")
    assert run.read_result().status == "finished"
    assert torch.load(run.last, weights_only=True)["global_step"] == 1


def test_overfit_preset_reaches_near_zero_training_loss(run_preset):
    metrics = run_preset("overfit").read_result().metrics
    assert metrics["train/loss"] < 0.02 < 0.5 < metrics["val/loss"]


def test_profiler_preset_writes_a_profile(run_preset):
    assert "training_step" in (run_preset("profiler").path / "fit-profile.txt").read_text()


@pytest.mark.filterwarnings("ignore:Error detected in", "ignore:Anomaly Detection")
def test_anomaly_preset_names_the_failing_operation(run_preset, monkeypatch):
    monkeypatch.setattr(reglab.GroupLasso, "forward", lambda _, step: (0 * step.loss).sqrt())
    result = run_preset("anomaly", "group_lasso=1").read_result()
    assert result.status == "failed"
    assert "MulBackward0' returned nan" in result.message


def test_csv_and_tensorboard_log_each_epoch_once_after_resuming(tiny, tmp_path, monkeypatch):
    def fail_at_epoch_3(row):
        if row["epoch"] == 3:
            raise OSError("stopped")

    monkeypatch.setattr("reglab.training.saver.SAVE_INTERVAL", 0)
    run = train_run(tmp_path, *tiny, "logger=[tensorboard,csv]", on_row=fail_at_epoch_3)
    assert pd.read_csv(run.path / "csv/metrics.csv")["step"].tolist() == [1, 2]
    train_run(tmp_path, *tiny, "logger=[tensorboard,csv]")

    logged = pd.read_csv(run.path / "csv/metrics.csv")["val/loss"].dropna().tolist()
    assert logged == pytest.approx([row["val/loss"] for row in run.read_history()])
    events = EventAccumulator(str(run.path)).Reload().Scalars("val/loss")
    assert sorted(event.step for event in events) == [1, 2, 3, 4]


def test_wandb_separates_runs_of_one_process(tiny, tmp_path):
    wandb = pytest.importorskip("wandb")
    try:
        runs = [train_run(tmp_path, *tiny, "logger=wandb", f"seed={seed}") for seed in (0, 1)]
        logs = [next(run.path.glob("wandb/offline-run-*/*.wandb")).read_bytes() for run in runs]
    finally:
        wandb.teardown()
    for run, log, other_log in zip(runs, logs, reversed(logs), strict=True):
        for text in (run.path.name, str(run.read_result().metrics["test/loss"])):
            assert (text.encode() in log, text.encode() in other_log) == (True, False)


def test_mlflow_separates_runs_of_one_process(tiny, tmp_path):
    mlflow = pytest.importorskip("mlflow")
    before = mlflow.get_tracking_uri(), os.getenv("MLFLOW_TRACKING_URI")
    out = tmp_path / "an out"
    runs = [train_run(out, *tiny, "logger=mlflow", f"seed={seed}") for seed in (0, 1)]
    assert (mlflow.get_tracking_uri(), os.getenv("MLFLOW_TRACKING_URI")) == before
    assert list(tmp_path.iterdir()) == [out]

    client = mlflow.MlflowClient(f"sqlite:///{out / 'mlflow.db'}")
    experiment = client.get_experiment_by_name("reglab").experiment_id
    logged = client.search_runs([experiment], order_by=["params.seed"])
    for run, entry in zip(runs, logged, strict=True):
        assert (entry.info.run_name, entry.info.status) == (run.path.name, "FINISHED")
        history = client.get_metric_history(entry.info.run_id, "val/loss")
        assert [point.value for point in history] == [row["val/loss"] for row in run.read_history()]


def test_refusal_names_missing_logger_package(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(reglab.Refusal, match="logger=wandb needs its package"):
        train_run(tmp_path, *tiny, "logger=wandb")
