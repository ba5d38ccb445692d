"""Real DDP: two processes on the CPU, with gloo on loopback."""

import os
import socket
import subprocess
import sys

import pytest

from reglab.execution import resources
from reglab.storage.directories import find_runs

import stock
from harness import CliProcess, load_weights, plan_jobs, run_cli, run_sweep, train_run
from stock import assert_same_run


def test_two_ranks_match_one_including_early_stopping(tiny, tmp_path):
    # Batches of 32, 32, 32 and 1, so one rank gets an empty batch; and 101 samples to score.
    options = [*tiny, "l1=1e-3", "l2=1e-3", "lr=0.3", "epochs=100", "patience=2"]
    completed = run_cli("train", *options, "devices=2", f"out={tmp_path}/two")
    assert (completed.returncode, completed.stderr) == (0, "")
    (distributed,) = find_runs(tmp_path / "two")
    assert len(list(distributed.path.glob("events.*"))) == 1
    assert distributed.read_result().epochs_run < 100
    assert_same_run(distributed, train_run(tmp_path / "one", *options))


def test_distributed_sweep_creates_one_directory_per_job(tiny, tmp_path):
    completed = run_cli("train", "-m", *tiny, "devices=2", "batch_size=7,33", f"out={tmp_path}/two")
    assert completed.returncode == 0, completed.stdout + completed.stderr
    assert len(list((tmp_path / "two").glob("*/"))) == 2
    for distributed in find_runs(tmp_path / "two"):
        size = distributed.read_result().config["batch_size"]
        assert_same_run(distributed, train_run(tmp_path / "one", *tiny, f"batch_size={size}"))


def build_manual_environment(node):
    return {"MASTER_ADDR": "127.0.0.1", "NODE_RANK": node}


def build_srun_environment(node, tasks="2"):
    """The variables that `srun -N2` sets, which include no task count per node."""
    names = {"JOB_ID": "4711", "NODELIST": "localhost,other", "NNODES": "2", "NTASKS": tasks}
    names |= {"STEP_NUM_NODES": "2", "STEP_NUM_TASKS": tasks, "LOCALID": "0"}
    return {f"SLURM_{k}": v for k, v in (names | {"NODEID": node, "PROCID": node}).items()}


def test_slurm_rendezvous_is_first_node_and_extra_tasks_are_rejected(tiny, tmp_path, monkeypatch):
    (job,) = plan_jobs(tmp_path, [*tiny, "num_nodes=2", "devices=2"])
    for name, value in (build_srun_environment("1") | {"SLURM_NODELIST": "gpu[07-08]"}).items():
        monkeypatch.setenv(name, value)
    placements = resources.build_placements(job.config, threads=1, slot=0, job_index=0)
    assert [(p.rank, p.environment["MASTER_ADDR"]) for p in placements] == [
        (2, "gpu07"),
        (3, "gpu07"),
    ]
    completed = run_cli(
        "train", *tiny, "num_nodes=2", f"out={tmp_path}", env=build_srun_environment("0", tasks="8")
    )
    assert "--ntasks-per-node=1" in completed.stderr


def test_single_device_run_ignores_scheduler_rank_variables(tiny, tmp_path):
    ranks = dict.fromkeys(["SLURM_PROCID", "RANK", "LOCAL_RANK", "GROUP_RANK", "NODE_RANK"], "1")
    command = [sys.executable, "-m", "reglab", "train", *tiny, f"out={tmp_path}/task"]
    subprocess.run(command, env=os.environ | build_srun_environment("1") | ranks, check=True)
    (task,) = find_runs(tmp_path / "task")
    assert_same_run(task, train_run(tmp_path / "alone", *tiny))
    assert task.last.exists()
    assert any(task.path.glob("events.*"))


def test_ranks_keep_thread_count():
    """Without `OMP_NUM_THREADS`, Lightning would divide all the machine's cores among the ranks."""
    script = """
import os, sys
del os.environ["OMP_NUM_THREADS"]
os.sched_getaffinity, os.cpu_count = lambda _: range(64), lambda: 64
import torch
from lightning.fabric.utilities.distributed import _set_num_threads_if_needed
from reglab.training.job import Placement
from reglab.training.process import configure_process
with configure_process(Placement(threads=1)):
    _set_num_threads_if_needed(num_processes=2)
    sys.exit(torch.get_num_threads() != 1)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("build_environment", [build_manual_environment, build_srun_environment])
def test_two_nodes_match_one(tiny, tmp_path, build_environment):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = {"MASTER_PORT": str(probe.getsockname()[1])}
    arguments = ["train", *tiny, "num_nodes=2", f"out={tmp_path}/two"]
    nodes = [CliProcess(*arguments, env=port | build_environment(node)) for node in "01"]
    first, second = (node.wait_for_exit() for node in nodes)
    assert (first.returncode, second.returncode, second.stdout) == (0, 0, "")
    (distributed,) = find_runs(tmp_path / "two")
    assert_same_run(distributed, train_run(tmp_path / "one", *tiny))


def test_rank_without_evaluation_samples_matches_single_process(tiny, tmp_path):
    options = [*tiny, "data.val_size=1", "data.test_size=1", "select=last"]
    (distributed,) = run_sweep(tmp_path / "two", [*options, "devices=2"])
    assert_same_run(distributed, train_run(tmp_path / "one", *options))


def test_masks_differ_by_rank_reproducibly(tiny, tmp_path):
    masks = []
    for directory in (tmp_path / "a", tmp_path / "b"):
        directory.mkdir()
        spy = f"+penalty.spy={{_target_:faults.MaskRecorder,directory:'{directory}'}}"
        run_sweep(directory, [*tiny, "dropout=0.5", "devices=2", "epochs=1", spy])
        masks.append([(directory / f"rank{rank}").read_text() for rank in (0, 1)])
    assert masks[0] == masks[1]
    assert masks[0][0] != masks[0][1]


def test_rank_failure_ends_only_its_job_and_divergence_ends_all_ranks(tiny, tmp_path):
    fault = "+penalty.fault={_target_:faults.Fault,kind:rank1,unless:nowhere}"
    distributed = [*tiny, "devices=2", "jobs=1"]
    runs = run_sweep(tmp_path, [*distributed, fault], [*distributed, "lr=1e20"], distributed)
    assert [run.read_result().status for run in runs] == ["failed", "diverged", "finished"]
    assert "injected fault" in runs[0].read_result().message
    assert "faults.py" in runs[0].traceback.read_text()


def test_two_ranks_resume_exactly(tiny, tmp_path):
    options = [*tiny, "devices=2", "dropout=0.2", "augment=crop", "momentum=0.5", "epochs=6"]
    options += ["+trainer.callbacks=[{_target_:faults.DiesOnce,epoch:4}]"]
    (interrupted,) = run_sweep(tmp_path / "cut", options)
    assert (interrupted.read_result().status, interrupted.read_result().epochs_run) == ("failed", 4)
    (resumed,) = run_sweep(tmp_path / "cut", options)

    uninterrupted = tmp_path / "whole" / interrupted.path.name
    uninterrupted.mkdir(parents=True)
    (uninterrupted / "died").touch()
    (uninterrupted,) = run_sweep(uninterrupted.parent, options)
    assert resumed.history.read_text() == uninterrupted.history.read_text()
    stock.assert_same_weights(load_weights(resumed), load_weights(uninterrupted), tolerance=0)
