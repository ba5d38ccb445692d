"""The server process that workers are forked from. It imports torch once for all of them."""

import multiprocessing
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import forkserver
from types import ModuleType
from typing import Any

import psutil

# Outside Linux forking is unsafe, and each worker imports torch for itself.
START_METHOD = "forkserver" if sys.platform == "linux" else "spawn"
_BASE_CONTEXT: Any = multiprocessing.get_context(START_METHOD)


class WorkerProcess(_BASE_CONTEXT.Process):  # type: ignore[misc]
    """A process that can start without importing the parent's `__main__` module.

    Attributes:
        imports_main: True by default, since a `train.py` has a `__name__` guard and may do set-up
            that a run needs.
    """

    imports_main = True

    def start(self) -> None:
        """Start the process, hiding `__main__` from it unless `imports_main` is set."""
        main = sys.modules["__main__"]
        sys.modules["__main__"] = main if self.imports_main else ModuleType("__main__")
        try:
            super().start()
        finally:
            sys.modules["__main__"] = main


class _Context(type(_BASE_CONTEXT)):  # type: ignore[misc]
    Process = WorkerProcess


CONTEXT = _Context()


@contextmanager
def skip_main_import() -> Iterator[None]:
    """Keep new workers from importing `__main__`, which would rerun an unguarded script."""
    previous, WorkerProcess.imports_main = WorkerProcess.imports_main, False
    try:
        yield
    finally:
        WorkerProcess.imports_main = previous


def start_forkserver() -> None:
    """Start the fork server without waiting for its imports."""
    if START_METHOD == "forkserver":
        CONTEXT.set_forkserver_preload(["reglab.execution.preload"])
        forkserver.ensure_running()


@contextmanager
def preload_forkserver() -> Iterator[None]:
    """Start the fork server while a command validates its options, and stop it on exit."""
    existing = set(psutil.Process().children())
    start_forkserver()
    started = set(psutil.Process().children()) - existing
    try:
        yield
    finally:
        for process in started:
            process.terminate()  # the other child, Python's resource tracker, ignores this
