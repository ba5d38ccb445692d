"""Loading and splitting data once for planning, the preflight checks and training."""

import shutil
import weakref
from collections.abc import Callable
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from uuid import uuid4

from reglab.config.schema import Config
from reglab.data.cache import get_cache_directory
from reglab.data.checksums import compute_fingerprint
from reglab.data.loading import load_source, resolve_source_call
from reglab.data.scanning import Scanner
from reglab.data.source import Source
from reglab.data.splits import Splits, split_source

if TYPE_CHECKING:
    from reglab.data.extra_tests import ExtraTestBuilder


class LoadedSource(NamedTuple):
    """A canonical source, and the result of `compute_fingerprint` for it."""

    source: Source
    fingerprint: str


class DataStore:
    """Caches the most recent source and its most recent splits.

    Pickling sends no data: in a worker process, every job gets that process's one store.

    Args:
        scan_directory: Where the stores of one command share their scans of data sets. By default
            a new directory, which is removed with this store.
    """

    def __init__(self, scan_directory: Path | None = None) -> None:
        self._scan_directory = scan_directory or get_cache_directory() / "scans" / uuid4().hex
        if scan_directory is None:
            weakref.finalize(self, shutil.rmtree, self._scan_directory, ignore_errors=True)
        self._sources: dict[str, LoadedSource] = {}
        self._splits: dict[str, Splits] = {}
        self._extra_tests: ExtraTestBuilder | None = None

    def get_source(self, config: Config) -> LoadedSource:
        """Return the canonical source that `config.data` names."""
        options = config.to_dict()["data"]
        arguments = resolve_source_call(options, config.seed)[1]
        key = repr((config.data.target, arguments, config.data.loading_options))
        if key not in self._sources:
            self._sources, self._splits, self._extra_tests = {}, {}, None  # frees their memory
            prefix = self._scan_directory / sha256(key.encode()).hexdigest()[:16]
            source = load_source(options, config.seed, Scanner(config.loader_workers, prefix))
            self._sources[key] = LoadedSource(source, compute_fingerprint(source))
        return self._sources[key]

    def get_splits(self, config: Config) -> Splits:
        """Return the splits for `config.seed`. They are shared, so do not modify them."""
        source, options = self.get_source(config).source, config.data.split_options
        if (key := repr((config.seed, options))) not in self._splits:
            self._splits.clear()
            self._splits[key] = split_source(source, config.seed, **options)
        return self._splits[key]

    def pop_splits(self, config: Config) -> Splits:
        """Return the splits and evict them from the cache, so that a run may modify them."""
        self.get_splits(config)
        return self._splits.popitem()[1]

    def get_extra_test_builder(self, config: Config) -> "ExtraTestBuilder":
        """Return the builder of the extra test sets for the source of `config`."""
        from reglab.data.extra_tests import ExtraTestBuilder  # few commands need its readers

        source = self.get_source(config).source
        self._extra_tests = self._extra_tests or ExtraTestBuilder(source)
        return self._extra_tests

    def __reduce__(self) -> tuple[Callable[[Path], "DataStore"], tuple[Any, ...]]:
        return _get_process_store, (self._scan_directory,)


@lru_cache(1)
def _get_process_store(scan_directory: Path) -> DataStore:
    return DataStore(scan_directory)
