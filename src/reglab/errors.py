"""Errors that are reported in one line, without a traceback, and their exit codes."""

import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from difflib import get_close_matches

SHOW_TRACEBACKS = os.environ.get("HYDRA_FULL_ERROR") == "1"


class Refusal(ValueError):
    """An option, a file or a directory is invalid.

    The only argument is a one-line message that names the invalid input and the remedy.
    """


class Interrupted(BaseException):
    """The process received SIGINT (Ctrl-C) or SIGTERM.

    Lightning's own handling would exit with code 1 on SIGINT, and with code 0 on SIGTERM.
    """

    def __init__(self, signal_number: int) -> None:
        self.exit_code = 128 + signal_number


@contextmanager
def raise_on_signals() -> Iterator[None]:
    """Raise `Interrupted` on SIGINT and SIGTERM within the block."""

    def raise_interrupted(signal_number: int, frame: object) -> None:
        raise Interrupted(signal_number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # only it receives signals
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, raise_interrupted))
        yield


def format_error(error: BaseException) -> str:
    """Return `error` as one line, prefixed by its type unless it is a refusal or an OS error."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    text = " ".join(str(error).split())
    return text if isinstance(error, Refusal) else f"{type(error).__name__}: {text}"


def suggest_name(name: str, choices: Iterable[str]) -> str:
    """Return a hint with the choice closest to the mistyped `name`, or else with all choices."""
    choices = sorted(choices)
    nearest = get_close_matches(name, choices, n=1)
    return f"did you mean {nearest[0]}?" if nearest else f"choose from {', '.join(choices)}"


@contextmanager
def exit_on_errors() -> Iterator[None]:
    """Exit without a traceback: with code 2 on `Refusal`, 1 on `OSError`, 128 + N on signal N."""
    try:
        yield
    except (Refusal, OSError) as error:
        if SHOW_TRACEBACKS:
            raise
        print(f"error: {format_error(error)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, Refusal) else 1)
    except Interrupted as interruption:
        sys.exit(interruption.exit_code)
