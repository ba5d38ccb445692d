"""Kill a command at random times, and check that resuming gives the uninterrupted results.

python scripts/kills.py --kills 30 -- -m dropout=0.2,0.5 seed=0,1,2 epochs=30
"""

import argparse
import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from reglab.storage.directories import find_runs

TRAIN = Path(__file__).parents[1] / "train.py"
EXIT_CODES = {"SIGTERM": 143, "Ctrl-C": 130}
KILL_METHODS = ["SIGKILL all", "SIGKILL main", "SIGKILL worker", "SIGKILL mid-save", *EXIT_CODES]


def start_training(arguments: list[str], out: Path) -> psutil.Popen:
    command = [sys.executable, str(TRAIN), *arguments, f"out={out}"]
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    return psutil.Popen(command, start_new_session=True, text=True, **streams)


def wait_for_kill_time(process: psutil.Popen, out: Path, method: str, max_delay: float) -> None:
    """Wait until a random time during training, or until a checkpoint is partly written."""
    start_time = time.time()
    while process.poll() is None:
        with contextlib.suppress(FileNotFoundError):
            if any(path.stat().st_mtime > start_time for path in out.glob("*/result.json")):
                break
        time.sleep(0.02)
    if method != "SIGKILL mid-save":
        time.sleep(random.uniform(0, max_delay))
    while method == "SIGKILL mid-save" and process.poll() is None:
        if any(out.glob("*/.*.ckpt.*.partial")):
            return


def stop_process(process: psutil.Popen, method: str) -> None:
    descendants = process.children(recursive=True)
    workers = [child for child in descendants if child.ppid() != process.pid]
    if method == "SIGKILL worker" and workers:
        random.choice(workers).kill()
        time.sleep(1)
    if method == "SIGTERM":
        process.terminate()
    elif method == "SIGKILL main":
        process.kill()
    else:
        os.killpg(process.pid, signal.SIGINT if method == "Ctrl-C" else signal.SIGKILL)
    stderr = process.communicate(timeout=60)[1]

    if method in EXIT_CODES:
        assert process.returncode == EXIT_CODES[method], (method, process.returncode, stderr)
        assert "To resume" in stderr, stderr
        assert "Traceback" not in stderr, stderr
    deadline = time.monotonic() + 10
    while alive := [child for child in descendants if _is_alive(child)]:
        assert time.monotonic() < deadline, f"{method} left {alive} running"
        time.sleep(0.1)


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False


def read_results(out: Path) -> object:
    runs = {
        run.path.name: (run.read_result().metrics, run.history.read_text())
        for run in find_runs(out)
    }
    return runs, (out / "summary.csv").read_text()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--ways", nargs="+", choices=KILL_METHODS, default=KILL_METHODS)
    parser.add_argument("--within", type=float, default=6, help="seconds of training before a kill")
    parser.add_argument("arguments", nargs="+", help="arguments for train.py")
    options = parser.parse_args()
    random.seed(0)

    def run_to_completion(out: Path) -> object:
        process = start_training(options.arguments, out)
        stderr = process.communicate()[1]
        assert process.returncode == 0, stderr
        return read_results(out)

    kill_counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as directory:
        expected = run_to_completion(Path(directory, "uninterrupted"))
        while kill_counts.total() < options.kills:
            out, previous_count = Path(tempfile.mkdtemp(dir=directory)), kill_counts.total()
            while kill_counts.total() < options.kills:
                method = options.ways[kill_counts.total() % len(options.ways)]
                process = start_training(options.arguments, out)
                wait_for_kill_time(process, out, method, options.within)
                if process.poll() is not None or (out / "summary.csv").exists():
                    process.communicate()
                    break
                stop_process(process, method)
                statuses = {run.read_result().status for run in find_runs(out)}
                assert (
                    method not in EXIT_CODES
                    or "interrupted" in statuses
                    or statuses == {"finished"}
                )
                kill_counts[method] += 1
            assert run_to_completion(out) == expected, (
                f"the results differ after {kill_counts.total()} kills"
            )
            assert kill_counts.total() > previous_count, (
                "the command ends before the first kill: raise epochs"
            )
    print(f"{kill_counts.total()} kills survived: {dict(kill_counts)}")


if __name__ == "__main__":
    main()
