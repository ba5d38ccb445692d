"""Shell quoting, and making a worker exit when its parent process ends or is killed."""

import os
import re
import shlex
import signal
import sys
import threading
from collections.abc import Iterable
from functools import cache
from multiprocessing.connection import Connection, Pipe, wait


def join_command(arguments: Iterable[str]) -> str:
    """Join `arguments` into a command line, quoted for this platform's shell."""
    if sys.platform != "win32":
        return shlex.join(arguments)
    # cmd.exe does not support single quotes. Double quotes work in PowerShell too.
    is_safe = re.compile(r"[\w.:=/\\+-]+").fullmatch
    escaped = (argument.replace('"', '""') for argument in arguments)
    return " ".join(argument if is_safe(argument) else f'"{argument}"' for argument in escaped)


def split_command(command: str) -> list[str]:
    """Split a command line from `join_command` into its arguments. If it is malformed, none."""
    if sys.platform != "win32":
        try:
            return shlex.split(command)
        except ValueError:
            return []
    words = re.findall(r'"((?:[^"]|"")*)"|(\S+)', command)
    return [bare or quoted.replace('""', '"') for quoted, bare in words]


def get_parent_sentinel() -> Connection:
    """Return a pipe for `exit_with_parent`. It carries no data, and closes with this process."""
    return _get_pipe()[0]


@cache
def _get_pipe() -> tuple[Connection, Connection]:
    return Pipe(duplex=False)


def exit_with_parent(sentinel: Connection) -> None:
    """Make this worker ignore SIGINT, and exit when `sentinel` closes."""

    def wait_for_parent() -> None:
        wait([sentinel])
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the main process handles Ctrl-C
    threading.Thread(target=wait_for_parent, daemon=True).start()
