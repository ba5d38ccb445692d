"""Reconstructing the command line, for the help text, the manifest and the resume hint."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from reglab.errors import Interrupted
from reglab.processes import join_command

_SCRIPT, *_ARGUMENTS = sys.argv  # copied before `cli.train` rewrites `sys.argv` for Hydra
_IS_TRAIN_PY = _SCRIPT.endswith(".py") and not _SCRIPT.endswith("__main__.py")


def format_train_program() -> str:
    """Return how training was invoked, such as `reglab train` or `python train.py`."""
    if not _IS_TRAIN_PY:
        return "reglab train"
    is_on_path = Path(shutil.which("python") or "").parent == Path(sys.executable).parent
    python = "python" if is_on_path else _to_relative_path(sys.executable)  # as in scripts/run
    return join_command([python, _to_relative_path(_SCRIPT)])


def _to_relative_path(path: str) -> str:
    try:
        return os.path.relpath(path)
    except ValueError:  # `path` is on another Windows drive
        return path


def format_train_command() -> str:
    """Return the whole training command, quoted for the shell."""
    arguments = _ARGUMENTS if _IS_TRAIN_PY else _ARGUMENTS[1:]
    return f"{format_train_program()} {join_command(arguments)}".strip()


@contextmanager
def print_resume_hint(command: str, out: Path, has_out_option: bool) -> Iterator[None]:
    """If the block is interrupted, print the command that resumes it.

    Args:
        command: The command as it was typed.
        out: The output directory.
        has_out_option: Whether the config sets `out`. If not, it is appended to `command`.
    """
    try:
        yield
    except Interrupted:
        hint = command if has_out_option else f"{command} {join_command([f'out={out}'])}"
        print(f"\nInterrupted. To resume, run:\n  {hint}", file=sys.stderr)
        raise
