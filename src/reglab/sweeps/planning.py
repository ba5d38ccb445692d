"""Turning configs into jobs: each is resolved, checked against its data, and given a directory."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from reglab.config.overrides import SWEPT_TESTS_MESSAGE
from reglab.config.schema import BUILT_IN_MLP, Config, DataConfig
from reglab.data.checksums import compute_checksum
from reglab.data.lazy import LazyArray
from reglab.data.limits import EVAL_BATCH_SIZE, require_memory
from reglab.data.loading import resolve_source_call
from reglab.data.source import Source
from reglab.data.splits import Splits
from reglab.data.store import DataStore
from reglab.errors import Refusal
from reglab.storage import directories
from reglab.storage.directories import DataChecksums, Manifest, References, RunDirectory
from reglab.storage.formats import ADDED_SOURCE_OPTIONS, get_format_2_compatibility
from reglab.storage.identity import format_run_name, hash_config, hash_split, select_name_options
from reglab.storage.options import Options, flatten_config, format_value
from reglab.sweeps import fine_tuning
from reglab.sweeps.data_defaults import DataDependentDefaults, read_optimizer_defaults
from reglab.sweeps.fingerprint import CodeReader
from reglab.sweeps.unused_parameters import reset_unused_parameters
from reglab.tasks import Task
from reglab.training.job import Job

WEIGHT_MEMORY_FACTOR = 8  # with gradients, Adam's state, the best epoch, an average, a checkpoint
ACTIVATION_MEMORY_FACTOR = 4


@dataclass(frozen=True)
class DataInfo:
    """What planning needs from a split data set, without its arrays.

    Attributes:
        summary: The one-line description of the splits.
        checksums: Of the source, the test inputs and the test targets.
        task: The task fitted to the targets.
        train_count: The number of training samples.
        in_features: The number of network inputs per sample.
        numeric_count: How many of those inputs are numeric columns.
        byte_count: The total size of the splits' inputs in memory.
        is_streamed: Whether the training inputs are read on demand.
        columns: A table's schema, with one row per column.
        exclusions: Descriptions of what was removed from the data.
    """

    summary: str
    checksums: DataChecksums
    task: Task
    train_count: int
    in_features: int
    numeric_count: int
    byte_count: int
    is_streamed: bool
    columns: list[dict[str, str]]
    exclusions: tuple[str, ...]


class Planner:
    """Plans the jobs of one output directory. It reads and splits each data set once.

    Args:
        out: The output directory.
        first_roots: The `data.root` under which each data set was first used in `out`, by data
            fingerprint, in addition to those in `study.json`. Moved data keeps its runs this way.
        data_store: Holds any data that the command has already loaded. By default, a new store.
    """

    def __init__(
        self,
        out: Path,
        first_roots: Mapping[str, str] | None = None,
        data_store: DataStore | None = None,
    ) -> None:
        self.out = out
        self.code_reader = CodeReader()
        self.data_store = data_store or DataStore()
        self._first_roots = {**_read_first_roots(out), **(first_roots or {})}
        self._first_format = directories.read_first_format(out)
        self._image_sides: dict[str, float] = {}
        self._data_info: dict[tuple[str, str, int], DataInfo] = {}
        self._extra_tests: dict[str, dict[str, str]] = {}
        self._defaults: dict[tuple[str, bool | str, bool], DataDependentDefaults] = {}

    def plan_jobs(self, configs: Sequence[Config], checks_shifts: bool = True) -> list[Job]:
        """Return one job per distinct config, in its existing run directory if it has one.

        Args:
            checks_shifts: Call `require_applicable_shifts`. False if the command has further jobs.
        """
        self.unload_edited_code(configs)
        resolved = [(config, self.get_identity(config)) for config in self.resolve_configs(configs)]
        distinct = {hash_config(identity): (config, identity) for config, identity in resolved}
        if len({(hash_config(i), repr(c.data.extra_tests)) for c, i in resolved}) > len(distinct):
            raise Refusal(SWEPT_TESTS_MESSAGE)
        existing = {path.name.rpartition("_")[2]: path for path in self.out.glob("*_*/")}
        options = [flatten_config(identity) for _, identity in distinct.values()]
        if distinct.keys() - existing.keys():  # a new name also distinguishes the earlier runs
            options += read_run_options(self.out)
        name_options = dict(zip(distinct, select_name_options(options), strict=False))
        jobs = []
        for key, (config, identity) in distinct.items():
            path = existing.get(key) or self.out / format_run_name(identity, name_options[key])
            jobs.append(self.build_job(config, path))
        if checks_shifts:
            require_applicable_shifts(jobs)
        return jobs

    def unload_edited_code(self, configs: Sequence[Config]) -> None:
        """Unload the user's modules if any was edited. Call it before loading a data source."""
        for config in configs:
            self.code_reader.get_fingerprint(config.to_dict())
        self.code_reader.unload_edited_modules()

    def get_source(self, config: Config) -> Source:
        """Return the source that a run with `config` loads. `config` may be unresolved."""
        return self.data_store.get_source(self._resolve_inputs(config)).source

    def resolve_configs(self, configs: Sequence[Config]) -> list[Config]:
        """Resolve each config. To be no confounder, `shrinkage=auto` is on for all or for none."""
        resolved = list(map(self.resolve_config, configs))
        if all(config.can_shrink for config in resolved):
            return resolved
        off = {"shrinkage": False}
        return [c.model_copy(update=off) if "shrinkage" in c.auto_options else c for c in resolved]

    def resolve_config(self, config: Config) -> Config:
        """Return `config` with every data-dependent `auto` replaced by its value."""
        config = self._resolve_inputs(config)
        options = self._get_defaults(config).resolve_options(config) if config.data.adapt else {}
        if config.has_library_model:
            train_count = self._get_data_info(config.model_copy(update={"seed": 0})).train_count
            options |= fine_tuning.get_training_defaults(config, train_count)
        if self._first_format > 2:
            options |= read_optimizer_defaults(config)
        task = self._get_data_info(config).task
        if config.monitor == "auto":
            # Plain accuracy would select the epoch in which class weights had the least effect.
            is_weighted = config.class_weight and task.single_label
            options.setdefault("monitor", "val/balanced_acc" if is_weighted else task.monitor)
        return config.model_copy(update=options | reset_unused_parameters(config))

    def _resolve_inputs(self, config: Config) -> Config:
        """Resolve the options on which loading the data depends."""
        config = fine_tuning.resolve_image_size(
            fine_tuning.resolve_model(config), self._image_sides
        )
        return config.model_copy(update={"data": self._resolve_data(config.data)})

    def _resolve_data(self, data: DataConfig) -> DataConfig:
        """An output directory keeps the data defaults of the format in which it was created."""
        options = data.model_dump(by_alias=True)
        if data.adapt == "auto":
            options["adapt"] = self._first_format > 1
        if data.compatibility == "auto":
            is_old = self._first_format <= 2
            options["compatibility"] = get_format_2_compatibility(options) if is_old else None
        for name in ("group", "time"):
            if options[name] == "auto" and (options["compatibility"] or not options["adapt"]):
                options[name] = None
        names = "adapt", "compatibility", "group", "time"
        return data.model_copy(update={name: options[name] for name in names})

    def build_job(self, config: Config, directory: Path) -> Job:
        """Build the job for a resolved config, or raise `Refusal` if it cannot run on its data."""
        info = self._get_data_info(config)
        seed_0_info = self._get_data_info(config.model_copy(update={"seed": 0}))
        batch_size, minimum = min(config.batch_size, info.train_count), max(2, config.world_size)
        if config.batch_norm and batch_size < minimum:
            raise Refusal(
                f"batch_norm needs a batch_size and a training set size of at least {minimum}, "
                f"got {config.batch_size} and {info.train_count}"
            )
        widths = _get_layer_widths(config, info)
        weight_count = sum(fan_in * fan_out for fan_in, fan_out in pairwise(widths))
        return Job(
            config,
            RunDirectory(directory),
            data_fingerprint=info.checksums.source,
            data_store=self.data_store,
            data_summary=seed_0_info.summary,
            data_content=seed_0_info.checksums,
            code=self.code_reader.get_fingerprint(config.to_dict()),
            memory_bytes=_estimate_memory(config, info, widths, weight_count),
            weight_count=weight_count,
            rows_per_step=batch_size * (config.members or 1),
            steps_per_epoch=math.ceil(info.train_count / config.batch_size),
            is_streamed=info.is_streamed,
            score_test=config.data.test_size is not False,
            extra_tests=self._get_extra_tests(config),
            data_columns=seed_0_info.columns,
            data_exclusions=seed_0_info.exclusions,
        )

    def get_identity(self, config: Config) -> dict[str, Any]:
        """Return the options that identify a run: its config, with the data's first `root`."""
        identity = config.to_dict()
        if config.data.root:
            fingerprint = self._get_data_info(config).checksums.source
            identity["data"]["root"] = self._first_roots.get(fingerprint, config.data.root)
        return identity

    def _get_defaults(self, config: Config) -> DataDependentDefaults:
        config = config.model_copy(update={"seed": 0})
        fits_lr = "lr" in config.auto_options and not config.has_library_model
        key = get_source_key(config), config.data.normalize, fits_lr
        if key not in self._defaults:
            source = self.data_store.get_source(config).source
            self._defaults[key] = DataDependentDefaults.from_source(source, *key[1:])
        return self._defaults[key]

    def _get_extra_tests(self, config: Config) -> dict[str, str]:
        """Return `Job.extra_tests`. Every file is read, so an invalid one stops the command now."""
        if not (config.shift or config.data.extra_tests):
            return {}
        config = config.model_copy(update={"seed": 0})
        key = repr((config.data.model_dump_json(), config.data.extra_tests, config.shift))
        if key not in self._extra_tests:
            splits = _get_unwhitened_splits(self.data_store, config)
            builder = self.data_store.get_extra_test_builder(config)
            self._extra_tests[key] = builder.compute_checksums(config, splits)
        return self._extra_tests[key]

    def _get_data_info(self, config: Config) -> DataInfo:
        fold = config.seed % (config.data.folds or 1)
        key = get_source_key(config), config.data.model_dump_json(), fold
        if key not in self._data_info:
            self._data_info[key] = _read_data_info(self.data_store, config)
        return self._data_info[key]


def plan_sweep(configs: Sequence[Config], out: Path) -> list[Job]:
    """Return one job per distinct config, with its run directory in `out`."""
    return Planner(out).plan_jobs(configs)


def read_run_options(out: Path) -> list[Options]:
    """Return the flattened config of each readable run in `out`."""
    options = []
    for run in directories.find_runs(out):
        with suppress(Refusal, LookupError, TypeError):  # the report lists unreadable runs
            options.append(flatten_config(run.read_result().config))
    return options


def assign_references(pending: Sequence[Job], out: Path) -> list[Job]:
    """Set `fits_references` on the first job of each split that lacks some reference scores."""
    stored: dict[str, list[References]] = {}  # by split
    requires_full_fit = any(job.config.references is True for job in pending)
    for run in directories.find_runs(out):
        with suppress(OSError, Refusal):
            references = References.read_json(run.references)
            if references.in_full or not requires_full_fit:
                stored.setdefault(hash_split(run.read_result().config), []).append(references)
    jobs, assigned = [], set()
    for job in pending:
        key = hash_split(job.config.to_dict())
        is_complete = key in stored and all(
            any(references.has_extra_test(*test) for references in stored[key])
            for test in job.extra_tests.items()
        )
        is_needed = job.score_test and not is_complete and key not in assigned
        jobs.append(replace(job, fits_references=is_needed))
        assigned.add(key)
    return jobs


def get_source_key(config: Config) -> str:
    """Return a key that is equal for all configs that call a source with the same arguments."""
    options = config.data.model_dump(by_alias=True, exclude_unset=True)
    _, arguments = resolve_source_call(options, config.seed)
    for name in ("group", "time", *ADDED_SOURCE_OPTIONS.get(config.data.target, ())):
        if arguments.get(name) is None:  # absent from the keys of earlier formats
            arguments.pop(name, None)
    arguments.pop("compatibility", None)
    arguments.pop("adapt", None)
    if config.data.adapt:
        arguments["adapt"] = True
    if config.data.task != "auto":
        arguments["task"] = config.data.task
    return encode_source_key(config.data.target, arguments)


def encode_source_key(target: str, arguments: Mapping[str, Any]) -> str:
    """Serialise a source call as `TARGET(ARGUMENTS)`, such as `my.load({"root": "a.csv"})`.

    TARGET is an import path, so it contains no parenthesis. ARGUMENTS is a JSON object with sorted
    keys. The format must not change: `study.json` stores data fingerprints under these keys.
    """
    return f"{target}({json.dumps(arguments, sort_keys=True)})"


def decode_source_key(key: str) -> tuple[str, dict[str, Any]]:
    """Return the target and the arguments that `encode_source_key` serialised."""
    target, _, arguments = key.removesuffix(")").partition("(")
    return target, json.loads(arguments)


def _read_first_roots(out: Path) -> dict[str, str]:
    roots: dict[str, str | None] = {}
    for key, fingerprint in Manifest.from_directory(out).fingerprints.items():
        roots.setdefault(fingerprint, decode_source_key(key)[1].get("root"))
    return {fingerprint: root for fingerprint, root in roots.items() if root}


def require_applicable_shifts(jobs: Sequence[Job]) -> None:
    """Each item of `shift` is skipped on data that it does not apply to, but must apply to some."""
    for shift in jobs[0].config.shift if jobs else ():
        if not any(shift.name in job.extra_tests for job in jobs):
            config = jobs[0].config
            choices = jobs[0].data_store.get_extra_test_builder(config).corrupter.corruptions
            raise Refusal(
                f"shift={shift.corruption} does not apply to data={config.data.name}: "
                f"choose from {', '.join(choices.severities)}"
            )


def _get_unwhitened_splits(store: DataStore, config: Config) -> Splits:
    """Whitening changes no shape. Its rounding depends on the run's denormal mode."""
    if config.data.normalize == "whiten":
        data = config.data.replace_options({"normalize": False})
        config = config.model_copy(update={"data": data})
    return store.get_splits(config)


def _read_data_info(store: DataStore, config: Config) -> DataInfo:
    source, fingerprint = store.get_source(config)
    splits = _get_unwhitened_splits(store, config)
    x, test_x, layout = splits.train.x, splits.test.x, splits.encoder.layout
    if source.schema:  # the rows as read, before they are encoded
        test_x = (source.test or source.train).x[splits.test_origin.rows]
    checksums = DataChecksums(
        source=fingerprint,
        test_inputs=compute_checksum(None, test_x),
        test_targets=compute_checksum(splits.task.classes, splits.test.y),
    )
    return DataInfo(
        summary=splits.format_summary(),
        checksums=checksums,
        task=splits.task,
        train_count=len(x),
        in_features=math.prod(splits.encoder.get_network_shape(x.shape[1:])),
        numeric_count=len(layout.numbers) if layout else math.prod(x.shape[1:]),
        byte_count=x.nbytes + splits.val.x.nbytes + splits.test.x.nbytes,
        is_streamed=isinstance(x, LazyArray),
        columns=source.schema.tabulate_columns() if source.schema else [],
        exclusions=splits.exclusions,
    )


def _get_layer_widths(config: Config, info: DataInfo) -> list[int]:
    """From the input to the output. Only the built-in MLP's hidden widths are known."""
    if config.model.target != BUILT_IN_MLP:
        return [info.in_features, info.task.n_outputs]
    embedding_size = 0 if config.embedding == "none" else config.embedding_size or 0
    input_width = info.in_features + info.numeric_count * embedding_size
    return [input_width, *(config.hidden or []), info.task.n_outputs]


def _estimate_memory(config: Config, info: DataInfo, widths: list[int], weight_count: int) -> int:
    """The bytes that a job needs, excluding libraries. Raises `Refusal` if they are not free."""
    rows = min(max(config.batch_size, EVAL_BATCH_SIZE), info.train_count) * (config.members or 1)
    floats = WEIGHT_MEMORY_FACTOR * weight_count + ACTIVATION_MEMORY_FACTOR * rows * sum(widths)
    network = f"hidden={format_value(widths[1:-1])}"
    if config.has_library_model:
        floats = fine_tuning.count_model_floats(config, info.train_count)
        network = f"model={config.model.name}"
    byte_count = (4 * floats + info.byte_count) * config.devices
    require_memory(byte_count, f"{network} with batch_size={config.batch_size}")
    return byte_count
