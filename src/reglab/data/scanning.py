"""The one pass over streamed data that finds its labels, its duplicates and any change to it."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reglab.data.cache import load_cached_array, remove_old_entries
from reglab.data.canonical import to_inputs
from reglab.data.checksums import hash_inputs
from reglab.data.lazy import RowReader, Scan
from reglab.data.near_duplicates import project_rows
from reglab.data.streaming import count_workers, map_in_workers
from reglab.errors import Refusal
from reglab.files import open_atomic
from reglab.machine import count_cores

MAX_COMMAND_DAYS = 7


@dataclass(frozen=True)
class Scanner:
    """Scans the sets of one source.

    Attributes:
        workers: The option `loader_workers`.
        prefix: The start of the paths at which the processes of one command share the scans.
            None shares nothing.
    """

    workers: int | str = "auto"
    prefix: Path | None = None

    def scan_reader(self, reader: RowReader, name: str, keeps_inputs: bool = False) -> Scan:
        """Return the scan of the set `name`, from a cache if possible.

        Args:
            keeps_inputs: Whether to load the inputs, rather than to record their hashes.
        """
        if reader.files:
            compute = partial(self._compute_records, reader, name)
            records = load_cached_array((reader.cache_key, name), reader.files, compute)
            return Scan(records["hash"], records["projection"])
        if self.prefix is None:
            return self._compute_scan(reader, name, keeps_inputs)
        import joblib

        # Loaded inputs stay with their targets. Lazy ones must be the samples that were scanned.
        version = "loaded" if keeps_inputs else reader.probe_checksum
        file = Path(f"{self.prefix}_{name}_{version}.joblib")
        if not file.exists():
            scan = self._compute_scan(reader, name, keeps_inputs)
            with suppress(OSError):  # without a writable cache, each process scans for itself
                file.parent.mkdir(parents=True, exist_ok=True)
                remove_old_entries(file.parents[1], MAX_COMMAND_DAYS)  # of killed commands
                with open_atomic(file) as stream:
                    joblib.dump(scan, stream)
            return scan
        return Scan(*(x if x is None else np.asarray(x) for x in joblib.load(file, mmap_mode="r")))

    def _compute_records(self, reader: RowReader, name: str) -> NDArray[Any]:
        hashes, projections, *_ = self._compute_scan(reader, name, keeps_inputs=False)
        fields = [("hash", hashes.dtype), ("projection", projections.dtype, projections.shape[1:])]
        return np.rec.fromarrays([hashes, projections], np.dtype(fields))

    def _compute_scan(self, reader: RowReader, name: str, keeps_inputs: bool) -> Scan:
        from rich.console import Console
        from rich.progress import track
        from threadpoolctl import threadpool_limits

        calls = [(rows,) for rows in reader.split_chunks(np.arange(reader.row_count))]
        worker_count = count_workers(self.workers, reader, count_cores())
        scans = map_in_workers(
            partial(_scan_chunk, reader, name, keeps_inputs), calls, worker_count
        )
        console, label = Console(stderr=True), f"Reading {reader.row_count:,} samples"
        if console.is_terminal:  # no refresh thread: the workers are forked
            scans = iter(track(scans, label, len(calls), False, console=console, transient=True))
        with threadpool_limits(1 if worker_count else None):  # each worker would use all cores
            columns = list(zip(*scans, strict=True))
        try:
            return Scan(*(None if x[0] is None else np.concatenate(x) for x in columns))
        except ValueError as error:
            raise Refusal(f"the targets must have one shape: {error}") from error


def _scan_chunk(reader: RowReader, name: str, keeps_inputs: bool, rows: NDArray[np.intp]) -> Scan:
    values, y = reader.read_samples(rows)
    x = np.ascontiguousarray(to_inputs(values, name, reader.dtype, first_row=int(rows[0])))
    if keeps_inputs:
        return Scan(y=y, x=x)
    return Scan(hash_inputs(x), project_rows(x).astype(np.float32), y)
