"""Helpers that run reglab from a test."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from reglab.config.compose import compose_configs
from reglab.config.schema import Config
from reglab.errors import Interrupted
from reglab.execution import forkserver, worker
from reglab.storage.directories import RunDirectory, find_runs
from reglab.sweeps.planning import plan_sweep
from reglab.sweeps.sweep import Sweep
from reglab.training.job import Placement

ROOT = Path(__file__).parents[1]


def plan_jobs(out, *overrides):
    """Plan one job per list of overrides."""
    return plan_sweep(compose_configs(overrides), Path(out))


def train_run(out, *overrides, on_row=lambda row: None) -> RunDirectory:
    """Train one run in this process, with no report."""
    (job,) = plan_jobs(out, overrides)
    worker.check_jobs([job], is_local=True)
    worker.execute_job(job, Placement(threads=1), on_row)
    return job.directory


def train_stack(out, *overrides, report=lambda job, message: None) -> list[RunDirectory]:
    """Train the jobs as one stack in this process, even where that is slower."""
    from reglab.execution.stacking.runner import run_stack

    jobs = [replace(job, stack="test") for job in plan_jobs(out, *overrides)]
    Path(out, ".stacks").mkdir(parents=True, exist_ok=True)
    run_stack([job for job in jobs if not job.is_done()], Placement(threads=1), report)
    return [job.directory for job in jobs]


def load_weights(run, checkpoint="best"):
    import torch

    return torch.load(getattr(run, checkpoint), weights_only=True)["state_dict"]


def read_results(out):
    return [run.read_result() for run in find_runs(Path(out))]


def _run_cli_main(arguments, directory, environment, log_directory):
    from reglab.cli.main import main

    if hasattr(os, "setsid"):
        os.setsid()
    os.chdir(directory)
    os.environ.update(environment)
    for stream, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(Path(log_directory, name), os.O_WRONLY), stream)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv = ["reglab", *arguments]
    main()


class CliProcess:
    """`reglab ...` in a separate process, forked from one that has already imported torch."""

    def __init__(self, *arguments, cwd=ROOT, env=None):
        forkserver.start_forkserver()
        self.arguments = [str(argument) for argument in arguments]
        self._log_directory = tempfile.TemporaryDirectory()
        for name in ("out", "err"):
            Path(self._log_directory.name, name).touch()
        self.process = forkserver.CONTEXT.Process(
            target=_run_cli_main, args=(self.arguments, cwd, env or {}, self._log_directory.name)
        )
        self.process.start()

    @property
    def output(self) -> str:
        """The standard output so far."""
        return Path(self._log_directory.name, "out").read_text("utf-8")

    def wait_for_exit(self, timeout=600) -> subprocess.CompletedProcess:
        self.process.join(timeout)
        self.process.kill()
        self.process.join()
        out, err = (
            Path(self._log_directory.name, name).read_text("utf-8") for name in ("out", "err")
        )
        self._log_directory.cleanup()
        return subprocess.CompletedProcess(self.arguments, self.process.exitcode, out, err)


def run_cli(*arguments, **options) -> subprocess.CompletedProcess:
    return CliProcess(*arguments, **options).wait_for_exit()


def wait_until(condition, timeout=300):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def read_config(run) -> Config:
    return Config.model_validate(run.read_result().config)


def run_sweep(out, *jobs) -> list[RunDirectory]:
    """Run a sweep and write its report. Each of `jobs` is a list of overrides."""
    return [
        RunDirectory(path)
        for path in Sweep(compose_configs(jobs), out, "test", quiet=True).run_jobs()
    ]


def interrupt_at_epoch(epoch, out, *overrides) -> RunDirectory:
    """Train a run that saves after every epoch, and interrupt it at `epoch`."""

    def raise_at_epoch(row):
        if row["epoch"] == epoch:
            raise Interrupted(signal.SIGTERM)

    with mock.patch("reglab.training.saver.SAVE_INTERVAL", 0), pytest.raises(Interrupted):
        train_run(out, *overrides, on_row=raise_at_epoch)
    return find_runs(out)[0]


def read_doc_examples(page, languages) -> list[str]:
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return re.findall(rf"^```(?:{languages})\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def open_onnx(file):
    from reglab.inference.exporting import create_session

    return create_session(Path(file).read_bytes())
