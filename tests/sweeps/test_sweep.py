import csv
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reglab.config.compose import compose_configs
from reglab.errors import Refusal
from reglab.execution import resources
from reglab.storage.directories import Manifest, find_runs, lock_directory
from reglab.storage.identity import format_run_name, hash_config
from reglab.sweeps.sweep import choose_output_directory

from harness import ROOT, interrupt_at_epoch, plan_jobs, read_results, run_cli, run_sweep


def build_fault_overrides(kind, tmp_path):
    """Overrides that inject a fault until the file `fixed` exists."""
    node = f"{{_target_:faults.Fault,kind:fine,unless:'{tmp_path}/fixed'}}"
    return [f"+penalty.fault={node}", f"penalty.fault.kind={kind}"]


def test_readme_command_runs_on_real_data(tmp_path):
    command = [sys.executable, ROOT / "train.py", "-m", "dropout=0.2,0.5", "epochs=1"]
    completed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (completed.returncode, completed.stderr) == (0, "")
    assert "\x1b" not in completed.stdout
    assert completed.stdout.splitlines()[1].startswith("[1/2] dropout-0.")

    (out,) = (tmp_path / "outputs").iterdir()
    assert [path.name for path in tmp_path.iterdir()] == ["outputs"]
    assert {"results.csv", "summary.csv", "report.html"} < {path.name for path in out.iterdir()}
    assert [result.config["dropout"] for result in read_results(out)] == [0.2, 0.5]
    assert all(result.metrics["test/acc"] > 0.7 for result in read_results(out))


def test_single_run_prints_epochs_and_no_warnings(tmp_path):
    completed = run_cli("train", "epochs=2", "data.train_size=2000", "lr=0.1", f"out={tmp_path}")
    assert (completed.returncode, completed.stderr) == (0, "")
    data, epoch, *_ = completed.stdout.splitlines()
    assert data.endswith("1×28×28; 2,000 training, 5,000 validation and 10,000 test samples.")
    assert epoch.startswith("epoch 1/2  train/loss")
    assert f"{100 * read_results(tmp_path)[0].metrics['test/acc']:.2f}" in completed.stdout


def test_extended_grid_runs_only_new_jobs(tiny, tmp_path):
    (first,) = run_sweep(tmp_path, [*tiny, "l2=0.1"])
    mtime = first.result.stat().st_mtime_ns
    runs = run_sweep(tmp_path, [*tiny, "l2=1e-1"], [*tiny, "l2=0.2"], [*tiny, "l2=.2"])
    assert len(runs) == len(find_runs(tmp_path)) == 2
    assert runs[0] == first
    assert first.result.stat().st_mtime_ns == mtime
    with (tmp_path / "summary.csv").open(encoding="utf-8-sig") as file:
        assert sorted(row["l2"] for row in csv.DictReader(file)) == ["0.1", "0.2"]


def test_failed_diverged_or_killed_job_does_not_affect_others(tiny, tmp_path):
    kinds, out = ["raise", "die", "diverge", "fine"], tmp_path / "out"
    arguments = [
        "train",
        "-m",
        *tiny,
        *build_fault_overrides(",".join(kinds), tmp_path),
        "jobs=2",
        f"out={out}",
    ]
    completed = run_cli(*arguments, env={"COLUMNS": "300"})
    statuses = {r.config["penalty"]["fault"]["kind"]: r.status for r in read_results(out)}
    assert [statuses[kind] for kind in kinds] == ["failed", "failed", "diverged", "finished"]
    assert completed.returncode == 1
    for message in ("injected fault", "was killed", "no longer finite"):
        assert re.search(
            rf"^\[\d/4\] .*{message}", completed.stdout, re.MULTILINE
        )  # when the job ends
        assert re.search(rf"^! .*{message}", completed.stdout, re.MULTILINE)  # in the report
    assert "faults.py" in next(out.glob("*/traceback.txt")).read_text()

    (tmp_path / "fixed").touch()
    retried = run_sweep(out, *([*tiny, *build_fault_overrides(kind, tmp_path)] for kind in kinds))
    assert [run.read_result().status for run in retried] == [
        *["finished"] * 2,
        "diverged",
        "finished",
    ]
    assert not list(out.glob("*/traceback.txt"))
    assert run_cli(*arguments).returncode == 0  # divergence is no error if a run finished


def test_command_without_finished_run_exits_with_1(tiny, tmp_path):
    completed = run_cli("train", *tiny, "lr=1e20", f"out={tmp_path}")
    assert (completed.returncode, read_results(tmp_path)[0].status) == (1, "diverged")


def test_invalid_last_job_is_rejected_before_first_starts(tiny, tmp_path):
    jobs = [[*tiny, "augment=crop", f"augment.crop.padding={padding}"] for padding in (1, -1)]
    with pytest.raises(Refusal, match=r"augment\.crop\.padding=-1"):
        run_sweep(tmp_path / "out", *jobs)
    assert not (tmp_path / "out").exists()


def test_later_jobs_keep_initial_thread_count(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "count_cores", lambda: 2)
    monkeypatch.delenv("OMP_NUM_THREADS")
    run_sweep(tmp_path / "sweep", *([*tiny, f"seed={seed}"] for seed in (0, 1)))
    (late,) = run_sweep(tmp_path / "sweep", [*tiny, "seed=2"])
    assert late.read_result().threads == 1

    interrupt_at_epoch(2, tmp_path / "lone", *tiny)
    (resumed,) = run_sweep(tmp_path / "lone", tiny)
    (fresh,) = run_sweep(tmp_path / "lone", [*tiny, "seed=1"])
    assert (resumed.read_result().threads, fresh.read_result().threads) == (1, 2)
    assert Manifest.from_directory(tmp_path / "lone").threads is None


def test_locked_output_directory_is_named_in_error(tiny, tmp_path):
    with lock_directory(tmp_path):
        completed = run_cli("train", *tiny, f"out={tmp_path}")
    assert (completed.returncode, completed.stderr) == (
        2,
        f"error: {tmp_path} is in use by another process\n",
    )


def test_simultaneous_launches_get_distinct_directories():
    configs = compose_configs([[]])
    assert len({choose_output_directory(configs, "run") for _ in range(20)}) == 20


def test_results_are_not_reused_when_the_data_has_changed(tmp_path):
    options = ["data=arrays", f"data.root='{tmp_path}/data.npz'", "epochs=1", "accelerator=cpu"]
    np.savez(tmp_path / "data.npz", x=np.arange(40.0), y=np.arange(40) % 2)
    run_sweep(tmp_path / "out", options)
    np.savez(tmp_path / "data.npz", x=np.arange(40.0), y=np.arange(40) // 20)
    for other in ([], ["seed=1", "data.train_size=9"]):
        with pytest.raises(Refusal, match="the data has changed"):
            run_sweep(tmp_path / "out", [*options, *other])


@pytest.fixture(scope="module")
def stored_config():
    return compose_configs([["data=arrays"]])[0].to_dict()


@given(st.lists(st.text(), min_size=2, max_size=2, unique=True))
def test_run_names_are_short_safe_and_unique(stored_config, roots):
    configs = [
        stored_config | {"data": stored_config["data"] | {"root": 9 * root}} for root in roots
    ]
    names = {format_run_name(config, ["data.root", "hidden"]) for config in configs}
    assert len(names) == 2
    for name in names:
        assert re.fullmatch(r"[A-Za-z0-9][\w.-]{,79}", name, re.ASCII)
        assert shlex.quote(name) == name


def test_null_and_zero_options_hash_differently(stored_config):
    assert hash_config(stored_config | {"dropout": None}) != hash_config(
        stored_config | {"dropout": 0}
    )


def test_augmentation_order_distinguishes_runs(tiny, tmp_path):
    orders = ["augment=[crop,rotation]", "augment=[rotation,crop]"]
    assert len(plan_jobs(tmp_path, *([*tiny, order] for order in orders))) == 2


def test_memory_stays_flat_over_50_jobs(tmp_path):
    np.savez(tmp_path / "wide.npz", x=np.ones((2500, 1000), np.float32), y=np.arange(2500) % 2)
    options = ["data=arrays", f"data.root='{tmp_path}/wide.npz'", "data.normalize=false", "jobs=1"]
    options += ["hidden=[]", "epochs=1", "accelerator=cpu", "+penalty.rss={_target_:faults.Memory}"]
    runs = run_sweep(tmp_path / "out", *([*options, f"seed={seed}"] for seed in range(50)))
    megabytes = [run.read_result().metrics["penalty/rss"] for run in runs]
    assert max(megabytes[40:]) < max(megabytes[:10]) + 30  # each job holds 10 MB of data


@pytest.mark.parametrize(
    ("gpus", "devices", "expected"), [(0, 1, 16), (0, 2, 8), (1, 1, 4), (2, 1, 8), (4, 2, 2)]
)
def test_jobs_are_spread_over_cores_and_gpus(tiny, tmp_path, monkeypatch, gpus, devices, expected):
    monkeypatch.setattr(resources, "count_cores", lambda: 16)
    monkeypatch.setattr(resources, "WORKER_MEMORY", {"cpu": 1, "gpu": 1})
    jobs = plan_jobs(tmp_path, [*tiny, f"devices={devices}"])
    assert resources.choose_concurrency(jobs, gpus, job_count=96) == expected
    assert resources.choose_concurrency(jobs, 0, job_count=17) == (17 if devices == 1 else 8)
    assert resources.choose_concurrency(jobs, gpus, job_count=1) == 1
    assert resources.allocate_workers(jobs, gpus, job_count=96, threads=8) == (min(expected, 2), 8)
    monkeypatch.setattr(resources, "WORKER_MEMORY", {"cpu": 10**15, "gpu": 10**15})
    assert resources.choose_concurrency(jobs, gpus, job_count=100) == 1
