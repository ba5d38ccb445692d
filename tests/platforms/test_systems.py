"""Windows, macOS and container behaviour, simulated on any platform."""

import errno
import importlib.util
import ntpath
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode

from reglab import files, machine
from reglab.cli import invocation
from reglab.data.batches import Batches
from reglab.data.preprocessing import Normalize, Preprocessing
from reglab.errors import Refusal
from reglab.execution import resources
from reglab.processes import join_command
from reglab.report.build import write_report

from harness import ROOT, plan_jobs, read_results, run_sweep, train_run

GIGABYTE = 2**30


def run_python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, env=os.environ | environment, check=True)


def test_transfers_to_non_cuda_devices_are_blocking():
    is_blocking = []

    class Spy(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            if function is torch.Tensor.to:
                is_blocking.append(not (keywords or {}).get("non_blocking"))
            return function(*arguments, **keywords or {})

    x, device = torch.rand(10, 2), torch.device("meta")
    with Spy():
        list(Batches(x, x, Preprocessing(Normalize(0, 1)), 4, device, seed=0))
    assert is_blocking == [True] * 3  # the order, the inputs and the targets


def test_spawned_and_forked_workers_give_equal_metrics(tiny, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import multiprocessing, pathlib\n"
        "spawn, stock = multiprocessing.get_context('spawn'), multiprocessing.get_context\n"
        "multiprocessing.get_context = lambda _: spawn\n"
        "from reglab.execution import forkserver\n"
        "multiprocessing.get_context = stock\n"
        "assert forkserver.CONTEXT.get_start_method() == 'spawn'\n"
        "from reglab.cli.main import train\n"
        "if __name__ == '__main__': train(pathlib.Path(__file__).parent)\n"
    )
    options = [*tiny, "dropout=0.2", "jobs=1"]
    run_python(script, "-m", *options, "seed=0,1", f"out={tmp_path / 'spawned'}")
    run_sweep(tmp_path / "forked", [*options, "seed=0"], [*options, "seed=1"])
    spawned, forked = (
        [r.metrics for r in read_results(tmp_path / d)] for d in ("spawned", "forked")
    )
    assert spawned == forked
    assert len(forked) == 2


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_piped_help_and_report_are_utf_8_in_any_locale(tiny, tmp_path, encoding):
    assert (
        "λ·Σw²"
        in run_python(ROOT / "train.py", "--help", PYTHONIOENCODING=encoding).stdout.decode()
    )
    train_run(tmp_path, *tiny)
    assert (
        "±"
        in run_python("-m", "reglab", "report", tmp_path, PYTHONIOENCODING=encoding).stdout.decode()
    )


def test_no_text_file_is_opened_with_the_default_encoding(tiny, tmp_path):
    strict = ["-X", "warn_default_encoding", "-W", "always::EncodingWarning"]
    script = "import sys, warnings, reglab.cli.main as m\n"
    script += "warnings.showwarning = lambda _, category, file, *a: print(category, file)\n"
    script += "m.main()"
    stdout = run_python(*strict, "-c", script, "train", *tiny, f"out={tmp_path}").stdout.decode()
    assert [line for line in stdout.splitlines() if str(ROOT / "src") in line] == []


def test_script_on_another_drive_keeps_its_absolute_path(monkeypatch):
    monkeypatch.setattr(invocation, "_IS_TRAIN_PY", True)
    monkeypatch.setattr(invocation, "_SCRIPT", r"D:\my study\train.py")
    monkeypatch.setattr(sys, "executable", r"C:\Python\python.exe")
    monkeypatch.setattr(os.path, "relpath", lambda path: ntpath.relpath(path, r"E:\work"))
    monkeypatch.setattr(invocation.shutil, "which", lambda _: "/another/python")
    monkeypatch.setattr(sys, "platform", "win32")
    assert invocation.format_train_program() == r'C:\Python\python.exe "D:\my study\train.py"'
    assert join_command(["seed=range(5)", "lr=1e-3"]) == '"seed=range(5)" lr=1e-3'


@pytest.fixture
def locked_files(monkeypatch):
    """By file name, the number of remaining times that replacing it raises `PermissionError`."""
    failure_counts, replace = {}, Path.replace

    def replace_unless_locked(self, target):
        if failure_counts.get(target.name):
            failure_counts[target.name] -= 1
            raise PermissionError(errno.EACCES, "Access is denied", str(self))
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", replace_unless_locked)
    monkeypatch.setattr(files.time, "sleep", lambda _: None)
    return failure_counts


def test_locked_file_fails_neither_the_run_nor_the_report(tiny, tmp_path, locked_files):
    locked_files |= {"summary.csv": 99, "result.json": 2}
    assert train_run(tmp_path, *tiny).read_result().status == "finished"
    report = write_report([tmp_path], tmp_path)
    (warning,) = report.warnings
    assert "summary.csv: Access is denied; close it" in warning
    assert {path.name for path in tmp_path.glob("*.*") if path.is_file()} == {
        *("results.csv", "comparison.csv", "report.html")
    }


@pytest.mark.parametrize(
    ("membership", "group", "names"),
    [
        ("0::/job/step", "job", ["memory.max", "memory.current", "inactive_file"]),
        ("0::/", "", ["memory.max", "memory.current", "active_file"]),
        (
            "5:cpu:/\n4:memory:/docker/abc",
            "memory",
            ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"],
        ),
    ],
)
def test_cgroup_memory_limit_bounds_concurrency(
    tiny, tmp_path, monkeypatch, membership, group, names
):
    (job,) = plan_jobs(tmp_path, tiny)
    (tmp_path / group / "step").mkdir(parents=True)
    (tmp_path / group / "step" / names[0]).write_text("max\n")
    (tmp_path / group / names[0]).write_text(f"{2 * GIGABYTE}\n")
    (tmp_path / group / names[1]).write_text(f"{2 * GIGABYTE}\n")
    (tmp_path / group / "memory.stat").write_text(f"anon 7\n{names[2]} {GIGABYTE}\n")
    (tmp_path / "cgroup").write_text(membership)
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "CGROUP_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(resources, "count_cores", lambda: 64)
    assert machine.get_available_memory() == GIGABYTE
    assert resources.choose_concurrency([job], gpus=0, job_count=100) == 2
    with pytest.raises(Refusal, match=r"and 1\.1 GB is free"):
        plan_jobs(tmp_path, [*tiny, "hidden=[8000,8000]"])


def test_unenforced_slurm_allocation_is_respected(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda **_: 128)
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "4")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "512")
    assert machine.count_cores() == 4
    assert machine.get_available_memory() < 2 * GIGABYTE
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "3")
    assert machine.count_cores() == 3


@pytest.fixture(scope="module")
def install():
    spec = importlib.util.spec_from_file_location("install", ROOT / "scripts/install.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_setup_reuses_torch_of_the_base_interpreter(install, tmp_path):
    install.create_environment(tmp_path / "venv")
    (interpreter,) = (tmp_path / "venv").glob("*/python" + ".exe" * (os.name == "nt"))
    script = "import importlib.util as u; print(u.find_spec('torch').origin)"
    process = subprocess.run(
        [interpreter, "-c", script], capture_output=True, text=True, check=True
    )
    assert Path(process.stdout.strip()) == Path(torch.__file__)


def test_setup_installs_the_pinned_versions(install):
    assert install.build_pip_arguments("tune", None, "cpu") == [
        [
            *("--extra-index-url", install.TORCH_INDEX + "cpu"),
            *("--constraint", "constraints.txt", "--editable", ".[tune]"),
        ]
    ]


def test_setup_keeps_an_installed_torch_and_its_build(install):
    first, _ = install.build_pip_arguments("dev", "2.12.0+cpu", "cu128")
    assert first == [
        *("torch==2.12.0+cpu", "--extra-index-url", install.TORCH_INDEX + "cpu"),
        *("--editable", ".", "--group", "dev"),
    ]


def test_unpinned_extra_is_installed_without_constraints(install):
    assert install.build_pip_arguments("mlflow", None, "") == [["--editable", ".[mlflow]"]]


def test_a_run_started_by_a_relative_path_prints_nothing_to_stderr(tiny, tmp_path):
    interpreter = os.path.relpath(sys.executable, tmp_path)
    script = "import atexit, sys, reglab.cli.main as m\n"
    script += "atexit.register(lambda: print('last handler', file=sys.stderr))\n"
    script += "log = open('unclosed', 'w'); log.write('flushed'); m.main()"
    command = [interpreter, "-c", script, "train", *tiny]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    # Python itself warns of a `..` in its path.
    lines = [line for line in process.stderr.splitlines() if not line.startswith("<frozen site>")]
    assert (process.returncode, lines) == (0, ["last handler"])
    assert (tmp_path / "unclosed").read_text() == "flushed"
