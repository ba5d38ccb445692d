"""Sweeps through Hydra's cluster launchers, on this machine."""

import os
import signal
from importlib.util import find_spec

import pytest

from reglab.config.compose import compose_config
from reglab.storage.directories import find_runs

from harness import CliProcess, read_results, run_cli, run_sweep, wait_until

SUBMITIT = ["hydra/launcher=submitit_local"]
RAY = ["hydra/launcher=ray_cluster"]
RECORD_ENVIRONMENT = "+trainer.callbacks=[{_target_:faults.ResourceRecorder}]"
ENDLESS = ["epochs=1000000", "val_every=100"]


@pytest.mark.parametrize(("package", "launcher"), [("submitit", SUBMITIT), ("ray", RAY)])
def test_launcher_matches_local_directories_and_summary(tiny, tmp_path, package, launcher):
    pytest.importorskip(package)
    remote_out, local_out = tmp_path / "là-bas", tmp_path / "here"
    # Ray stays on loopback. Without this file it would ask cloud providers where it is running.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    offline = {"HOME": str(tmp_path), "RAY_ADDRESS": "local", "RAY_USAGE_STATS_ENABLED": "0"}
    offline["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    offline["CUDA_VISIBLE_DEVICES"] = "7"
    tiny = [*tiny, RECORD_ENVIRONMENT]
    completed = run_cli(
        "train", "-m", *tiny, "l2=0,0.1", *launcher, f"out={remote_out}", env=offline
    )
    assert completed.returncode == 0, completed.stdout + completed.stderr
    runs = run_sweep(local_out, [*tiny, "l2=0"], [*tiny, "l2=0.1"])
    assert {run.path.name for run in find_runs(remote_out)} == {run.path.name for run in runs}
    assert (remote_out / "summary.csv").read_text() == (local_out / "summary.csv").read_text()
    visible = (find_runs(remote_out)[0].path / "rank0").read_text().split()[1]
    assert visible == "[]"  # neither was asked for a GPU


def test_requeued_job_resumes(tiny, tmp_path):
    pytest.importorskip("submitit")
    preemption = (
        f"+trainer.callbacks=[{{_target_:faults.DiesOnce,epoch:2,number:{signal.SIGUSR2:d}}}]"
    )
    completed = run_cli("train", "-m", *tiny, preemption, *SUBMITIT, f"out={tmp_path}/there")
    assert completed.returncode == 0, completed.stdout + completed.stderr
    (requeued,) = find_runs(tmp_path / "there")
    assert (requeued.path / "died").exists()
    assert requeued.history.read_text() == run_sweep(tmp_path / "here", tiny)[0].history.read_text()


def test_slurm_preset_requests_one_task_per_node():
    pytest.importorskip("submitit")
    launcher = compose_config(["hydra/launcher=slurm", "num_nodes=3"]).hydra.launcher
    assert (launcher.nodes, launcher.tasks_per_node) == (3, 1)
    assert launcher.max_num_timeout > 0


def test_failure_prints_immediately_and_sigint_stops_running_jobs(tiny, tmp_path):
    pytest.importorskip("submitit")
    fault = [
        "+penalty.fault={_target_:faults.Fault,unless:nowhere}",
        "+penalty.fault.kind=raise,no",
    ]
    command = CliProcess("train", "-m", *tiny, *ENDLESS, *fault, *SUBMITIT, f"out={tmp_path}")
    wait_until(lambda: "failed: RuntimeError: injected fault" in command.output)
    wait_until(lambda: "running" in {result.status for result in read_results(tmp_path)})
    os.kill(command.process.pid, signal.SIGINT)
    assert command.wait_for_exit().returncode == 130
    wait_until(
        lambda: {result.status for result in read_results(tmp_path)} == {"failed", "interrupted"}
    )


def test_slurm_task_size_is_constant_and_sigint_cancels_queue(tiny, tmp_path):
    pytest.importorskip("submitit")
    scripts = {"sbatch": "echo Submitted batch job 4711", "srun": "", "sacct": ""}
    for name, script in (scripts | {"scancel": f"echo $@ > {tmp_path}/cancelled"}).items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    def measure_task_size(jobs):
        options = [*tiny, f"seed=range({jobs})", "hydra/launcher=slurm", f"out={tmp_path}/{jobs}"]
        command = CliProcess("train", "-m", *options, env={"PATH": f"{tmp_path}:/bin:/usr/bin"})
        pattern = f"{jobs}/.launcher/*/.submitit/4711_*/*_submitted.pkl"
        wait_until(lambda: len(list(tmp_path.glob(pattern))) == jobs)
        os.kill(command.process.pid, signal.SIGINT)
        assert command.wait_for_exit().returncode == 130
        return next(tmp_path.glob(pattern)).stat().st_size

    assert measure_task_size(40) < 1.02 * measure_task_size(2)
    assert (tmp_path / "cancelled").read_text() == "4711\n"


@pytest.mark.skipif(bool(find_spec("ray")), reason="Ray is installed")
def test_missing_ray_launcher_names_its_requirements(tiny, tmp_path):
    completed = run_cli("train", "-m", *tiny, *RAY, f"out={tmp_path}")
    assert (completed.returncode, "reglab[ray], under Python 3.14" in completed.stderr) == (2, True)
