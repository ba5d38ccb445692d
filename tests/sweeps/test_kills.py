"""The short version of `scripts/kills.py`."""

import os
import shlex
import signal
import subprocess
import sys

import joblib
import psutil
import pytest
from PIL import Image

from reglab.storage.directories import find_runs

from harness import CliProcess, read_results, run_cli, run_sweep, train_run, wait_until


@pytest.fixture(scope="module")
def options(tiny):
    """Saves after every epoch, so that most kills come in the middle of a save."""
    save_callback = "+trainer.callbacks=[{_target_:faults.DiesOnce,epoch:-1}]"
    return [
        *tiny,
        "dropout=0.2",
        "augment=crop",
        "optimizer=adam",
        "lr=0.01",
        "epochs=50",
        save_callback,
    ]


def count_epochs(out):
    return sum(result.epochs_run for result in read_results(out))


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_run_resumes_exactly_after_each_signal(options, tmp_path):
    out = tmp_path / "cut"
    for signal_number in [signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGKILL]:
        command, before = CliProcess("train", *options, f"out={out}"), count_epochs(out)
        wait_until(lambda before=before: count_epochs(out) > before + 2)
        os.killpg(command.process.pid, signal_number)
        completed = command.wait_for_exit()
        if signal_number != signal.SIGKILL:
            assert (completed.returncode, read_results(out)[0].status) == (
                128 + signal_number,
                "interrupted",
            )
            assert "Traceback" not in completed.stderr

    assert run_cli("train", *options, f"out={out}").returncode == 0
    (resumed,), uninterrupted = find_runs(out), train_run(tmp_path / "whole", *options)
    assert resumed.history.read_text() == uninterrupted.history.read_text()
    assert resumed.read_result().metrics == uninterrupted.read_result().metrics


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_interrupted_sweep_leaves_no_worker_and_resumes_to_same_summary(
    options, tmp_path, signal_number
):
    command = CliProcess("train", "-m", *options, "l2=0,0.01", "seed=0,1", "jobs=2", cwd=tmp_path)
    wait_until(lambda: list(tmp_path.glob("outputs/*")))
    (out,) = tmp_path.glob("outputs/*")
    wait_until(lambda: count_epochs(out) > 110)
    descendants = psutil.Process(command.process.pid).children(recursive=True)
    (os.killpg if signal_number == signal.SIGINT else os.kill)(command.process.pid, signal_number)
    completed = command.wait_for_exit()
    wait_until(lambda: all(map(has_exited, descendants)), timeout=20)
    assert len(descendants) > 2

    if signal_number != signal.SIGKILL:
        assert completed.returncode == 128 + signal_number
        assert {result.status for result in read_results(out)} == {"finished", "interrupted"}
        printed = shlex.split(completed.stderr.splitlines()[-1])
        assert printed == ["reglab", *command.arguments, f"out={out}"]
    jobs = [[*options, f"l2={l2}", f"seed={seed}"] for l2 in (0, 0.01) for seed in (0, 1)]
    for directory in (out, tmp_path / "whole"):
        run_sweep(directory, *jobs)
    assert (out / "summary.csv").read_text() == (tmp_path / "whole/summary.csv").read_text()


@pytest.mark.skipif(joblib.cpu_count() < 2, reason="one core decodes without workers")
def test_kill_during_image_decoding_leaves_no_worker(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    code = "from reglab.data.image_files import *; read_images([Path('a.png')] * 10**6, (8, 8), 1)"
    with psutil.Popen(
        [sys.executable, "-c", code], cwd=tmp_path, stderr=subprocess.DEVNULL
    ) as main:
        wait_until(lambda: sum(child.cpu_times().user > 0.8 for child in main.children()) > 1, 60)
        descendants = main.children()
        main.kill()
    wait_until(lambda: all(map(has_exited, descendants)), timeout=20)
