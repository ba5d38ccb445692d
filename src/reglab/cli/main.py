"""The `reglab` command: dispatch to a subcommand, process set-up and exit."""

import atexit
import gc
import importlib
import io
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from reglab import __version__
from reglab.errors import Refusal, exit_on_errors, raise_on_signals, suggest_name

COMMANDS = {
    "advise": "find out which regularisers to use, within a time budget",
    "train": "train one run, or with -m a sweep, and report on it",
    "tune": "search for the best options, then test the winner on new seeds",
    "inspect": "show how the data is read and split, and train nothing",
    "report": "rebuild the tables and the HTML report from run directories",
    "evaluate": "score a run, class by class",
    "predict": "apply a run to a table, images or arrays",
    "export": "write a run as ONNX, with its preprocessing",
    "new": "create a project of your own",
}


def main() -> NoReturn:
    """Run the subcommand that `sys.argv` names, and exit with its code."""
    _run_and_exit(lambda: _dispatch_command(sys.argv[1:]))


def train(project: Path) -> NoReturn:
    """Run `reglab train` with the `conf/` and the modules of the directory `project`, and exit."""
    command = importlib.import_module("reglab.cli.train")
    _run_and_exit(lambda: command.main(sys.argv[1:], project.resolve()))


def _dispatch_command(arguments: list[str]) -> int:
    name = arguments[0] if arguments else "--help"
    if name in ("-h", "--help"):
        print("usage: reglab COMMAND ...    (reglab COMMAND --help for details)\n")
        print(*(f"  {command:10}{summary}" for command, summary in COMMANDS.items()), sep="\n")
        return 0
    if name == "--version":
        print(f"reglab {__version__}")
        return 0
    if name not in COMMANDS:
        raise Refusal(f"no command is called {name}: {suggest_name(name, COMMANDS)}")
    return int(importlib.import_module(f"reglab.cli.{name}").main(arguments[1:]))


def _run_and_exit(command: Callable[[], int]) -> NoReturn:
    gc.set_threshold(1_000_000)  # importing torch allocates many objects, but no garbage
    atexit.register(_skip_final_collection)
    for stream in (sys.stdout, sys.stderr):  # on Windows, a pipe's encoding may lack λ or ±
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
            stream.reconfigure(encoding="utf-8", errors=stream.errors, newline="\n")
        elif isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    warnings.formatwarning = lambda message, *_: f"warning: {message}\n"
    with exit_on_errors(), raise_on_signals():
        sys.exit(command())


def _skip_final_collection() -> None:
    """Exempt all objects from the garbage collection at exit, which takes over a second.

    Triton's native code would report those objects as leaks on file descriptor 2, so only Python's
    own `sys.stderr` stays connected. Open files are still flushed, unlike with `os._exit`.
    """
    gc.freeze()
    if "triton" in sys.modules:
        sys.stderr.flush()
        sys.stderr = os.fdopen(os.dup(2), "w", encoding=sys.stderr.encoding)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
