"""Measuring the time and the memory of a whole Python process."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import psutil
from timing import measure_seconds

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
TRAIN = (BENCHMARK_DIRECTORY.parents[1] / "train.py", "accelerator=cpu")
REGLAB = ("-m", "reglab")


def run_python(*arguments: object, exit_code: int = 0) -> str:
    """Run Python with `arguments`, check its exit code, and return its standard output."""
    process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if process.returncode != exit_code:
        raise subprocess.SubprocessError(process.stdout + process.stderr)
    return process.stdout


def time_process(*arguments: object, exit_code: int = 0) -> float:
    """Return the wall time of `run_python`, in seconds."""
    return measure_seconds(lambda: run_python(*arguments, exit_code=exit_code))


def measure_peak_memory(*arguments: object) -> float:
    """Return the process tree's peak PSS in MB. Polling uses CPU, so time it separately."""
    command, peak = [sys.executable, *map(str, arguments)], 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                tree = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_full_info().pss for member in tree))
            time.sleep(0.1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return peak / 1e6
