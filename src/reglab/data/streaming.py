"""Reading chunks of rows in the worker processes of torch's `DataLoader`."""

import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from numpy.typing import NDArray

from reglab.data.lazy import LazyArray, RowReader
from reglab.errors import Refusal

MAX_WORKERS = 8
CAN_FORK = sys.platform == "linux"  # a spawned worker would import torch again in each epoch


def count_workers(option: int | str, reader: RowReader, core_count: int) -> int:
    """Resolve the option `loader_workers` for a process that may use `core_count` cores."""
    if isinstance(option, int):
        return option
    return min(core_count, MAX_WORKERS) if CAN_FORK and reader.needs_workers else 0


def iterate_chunks(x: LazyArray, worker_count: int) -> Iterator[NDArray[Any]]:
    """Yield the inputs for evaluation of all rows of `x`, a chunk at a time."""
    calls = [(rows,) for rows in x.reader.split_chunks(x.rows)]
    return map(x.reader.to_canonical, map_in_workers(x.reader.read_rows, calls, worker_count))


def map_in_workers[T](
    function: Callable[..., T], calls: Sequence[tuple[Any, ...]], worker_count: int
) -> Iterator[T]:
    """Yield `function(*arguments)` for each of `calls`, in order. Workers compute a few ahead.

    Args:
        worker_count: The number of processes. With 0, or with a single call, none is started.
    """
    if not worker_count or len(calls) < 2:
        yield from (function(*arguments) for arguments in calls)
        return
    import torch  # slow to import, and planning needs it only here

    loader: Any = torch.utils.data.DataLoader
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* is multi-threaded, use of fork")
        warnings.filterwarnings("ignore", "This DataLoader will create")
        results = iter(
            loader(
                _Calls(function, calls),
                batch_size=None,
                collate_fn=_keep_result,
                num_workers=min(worker_count, len(calls)),
                worker_init_fn=_initialize_worker,
                multiprocessing_context="fork" if CAN_FORK else None,
                generator=torch.Generator(),  # the global one would shift the dropout masks
            )
        )
    for result in results:
        if isinstance(result, Refusal):
            raise result
        yield result


@dataclass
class _Calls:
    """A map-style data set of a function's results."""

    function: Callable[..., Any]
    calls: Sequence[tuple[Any, ...]]

    def __len__(self) -> int:
        return len(self.calls)

    def __getitem__(self, index: int) -> Any:
        try:
            return self.function(*self.calls[index])
        except Refusal as refusal:  # `DataLoader` would replace its message by a traceback
            return refusal


def _keep_result(result: Any) -> Any:
    return result


def _initialize_worker(worker_index: int) -> None:
    """Leave Ctrl-C to the main process, and give a forked worker its own file offsets.

    A data set may hold an open file or archive. With a shared offset, one worker's `seek` would
    make another read the wrong sample.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for file in psutil.Process().open_files() if CAN_FORK else ():
        if file.mode == "r":
            with suppress(OSError), Path(f"/proc/self/fd/{file.fd}").open("rb", 0) as copy:
                copy.seek(file.position)
                os.dup2(copy.fileno(), file.fd)
