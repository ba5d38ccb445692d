"""Stacking through the command line: in a sweep, after a kill, and in a search."""

import os

import pandas as pd
import pytest

from reglab.storage.directories import find_runs

import stock
from faults import KILL
from harness import CliProcess, read_results, run_cli, wait_until

GRID = ["l2=0,0.01", "seed=range(4)", "jobs=2"]


def test_stacked_sweep_matches_unstacked_files_and_results(tiny, tmp_path):
    for stack in ("auto", "false"):
        completed = run_cli(
            "train", "-m", *tiny, *GRID, "epochs=15", f"stack={stack}", f"out={tmp_path / stack}"
        )
        assert (
            completed.returncode,
            completed.stderr,
            completed.stdout.count("finished: val/acc"),
        ) == (0, "", 8)
    assert {result.stack for result in read_results(tmp_path / "auto")} == {4}
    for stacked, unstacked in zip(
        *(find_runs(tmp_path / name) for name in ("auto", "false")), strict=True
    ):
        stock.assert_same_run(stacked, unstacked)
        assert len(list(stacked.path.iterdir())) == len(list(unstacked.path.iterdir()))

    completed = run_cli("train", "-m", *tiny, *GRID, "epochs=20", f"out={tmp_path / 'auto'}")
    assert "8 of 8 resume from a shorter run" in completed.stdout


def test_killed_stack_resumes_bit_for_bit(tiny, tmp_path):
    arguments = ["train", "-m", *tiny, *GRID, "dropout=0.2", "epochs=900", "val_every=30"]
    command = CliProcess(*arguments, f"out={tmp_path / 'cut'}")
    wait_until(lambda: any(tmp_path.glob("cut/*/history.csv")))
    os.kill(command.process.pid, KILL)
    command.wait_for_exit()
    assert "running" in {result.status for result in read_results(tmp_path / "cut")}
    for name in ("cut", "whole"):
        assert run_cli(*arguments, f"out={tmp_path / name}").returncode == 0
    resumed, uninterrupted = (
        [r.history.read_text() for r in find_runs(tmp_path / name)] for name in ("cut", "whole")
    )
    assert resumed == uninterrupted


def test_search_stacks_independent_trials(tiny, tmp_path):
    pytest.importorskip("optuna")
    search = [
        *tiny,
        "epochs=15",
        "lr=0.01..0.3:log",
        "l2=0..0.01",
        "tune.trials=10",
        "tune.seeds=0",
        "jobs=1",
    ]
    for stack in ("auto", "false"):
        assert run_cli("tune", *search, f"stack={stack}", f"out={tmp_path / stack}").returncode == 0
    assert [result.stack for result in read_results(tmp_path / "auto/trials")] == [8] * 8 + [1] * 2
    stacked, unstacked = (pd.read_csv(tmp_path / name / "trials.csv") for name in ("auto", "false"))
    pd.testing.assert_frame_equal(
        *(table.drop(columns="seconds") for table in (stacked, unstacked))
    )
