"""Extending a finished run to more epochs from its checkpoint."""

import pytest
import torch

from reglab.sweeps.continuation import extend_shorter_runs

from harness import load_weights, plan_jobs, read_results, run_cli, train_run

PENALTY = "+penalty.own._target_={}"


@pytest.mark.parametrize(
    "options",
    [
        ["dropout=0.2", "momentum=0.5", "augment=crop"],
        ["optimizer=adam", "lr=0.01", "ema=0.9", "batch_norm=true", "val_every=2", "select=last"],
        ["patience=1", "lr=2"],
        ["patience=3", "l1=1e-3", "l1_proximal=true"],
    ],
)
def test_extended_run_equals_run_trained_from_scratch(tiny, tmp_path, options):
    options = [*tiny, *options]
    shorter = train_run(tmp_path, *options)
    checkpoint = shorter.last.read_bytes()
    assert extend_shorter_runs(plan_jobs(tmp_path, [*options, "epochs=9"]), tmp_path) == 1
    epochs = []
    longer = train_run(
        tmp_path, *options, "epochs=9", on_row=lambda row: epochs.append(row["epoch"])
    )
    from_scratch = train_run(tmp_path / "from_scratch", *options, "epochs=9")
    assert min(epochs, default=5) > shorter.read_result().epochs_run - 1
    assert longer.history.read_text() == from_scratch.history.read_text()
    assert longer.read_result().metrics == from_scratch.read_result().metrics
    torch.testing.assert_close(load_weights(longer), load_weights(from_scratch), rtol=0, atol=0)
    assert shorter.last.read_bytes() == checkpoint


@pytest.mark.parametrize(
    "option",
    [
        *("scheduler=cosine", "swa=0.5", "val_every=3", "+trainer.min_epochs=2"),
        *("++schedule.l2=[0,1]", PENALTY.format("faults.Growing")),
        PENALTY.format("faults.RandomPenalty"),  # it ignores the progress, but that is not known
        "snapshot_ensemble=2",
        "+callback.own._target_=lightning.Callback",
    ],
)
def test_length_dependent_run_is_not_extended(tiny, tmp_path, option):
    assert train_run(tmp_path, *tiny, option).read_result().status == "finished"
    assert extend_shorter_runs(plan_jobs(tmp_path, [*tiny, option, "epochs=9"]), tmp_path) == 0


def test_command_reports_extended_runs_and_keeps_shorter_runs(tiny, tmp_path):
    run_cli("train", "-m", *tiny, "seed=0,1", f"out={tmp_path}")
    process = run_cli("train", "-m", *tiny, "seed=0,1,2", "epochs=6", f"out={tmp_path}")
    assert "2 of 3 resume from a shorter run" in process.stdout
    assert sorted(result.epochs_run for result in read_results(tmp_path)) == [4, 4, 6, 6, 6]


def test_truncated_checkpoint_is_not_copied(tiny, tmp_path):
    shorter = train_run(tmp_path, *tiny)
    shorter.last.write_bytes(shorter.last.read_bytes()[:999])
    assert extend_shorter_runs(plan_jobs(tmp_path, [*tiny, "epochs=9"]), tmp_path) == 0
