"""The commands as functions, for scripts and notebooks."""

import inspect
import signal
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reglab import live_code
from reglab.config import overrides
from reglab.config.compose import compose_config, compose_configs
from reglab.config.hydra_errors import translate_hydra_errors
from reglab.config.overrides import COLUMN_OPTIONS, MAX_JOBS, expand_sweep, to_hydra
from reglab.config.schema import Component
from reglab.data.objects import is_data_object, store_object
from reglab.errors import Interrupted, Refusal, raise_on_signals
from reglab.execution import forkserver
from reglab.inference.run_lookup import find_run
from reglab.processes import join_command
from reglab.report.report_data import load_runs
from reglab.report.tables import build_result_rows
from reglab.storage.options import SINGLE_GROUPS
from reglab.study import Run, Study, to_dataframe
from reglab.sweeps.applicability import filter_applicable_configs
from reglab.sweeps.planning import Planner
from reglab.sweeps.sweep import Sweep, choose_output_directory

if TYPE_CHECKING:
    import pandas
    from lightning import Callback

    from reglab.inference.model import Model

# Lists that do not affect a run's identity.
UNSWEPT_OPTIONS = ("metrics", "logger", "conditions", "shift")


class _Pairs(list[list[Any]]):
    """A mapping whose keys Hydra could not parse. It is one value rather than values to sweep."""


def train(
    options: Mapping[str, Any] | None = None,
    /,
    *,
    callbacks: Sequence["Callback"] = (),
    quiet: bool = False,
    **kwargs: Any,
) -> Run:
    """Train and test one run.

    Args:
        options: Options of `reglab train`, with dotted keys or nested. `data` may be a DataFrame,
            which is then saved in the output directory as a Parquet file. It may also be a
            `Dataset`, a dict of them (`train`, `val`, `test`) or a `LightningDataModule`.
        callbacks: Lightning callback objects, in addition to those of the option `callback`.
        quiet: Print nothing.
        **kwargs: Further options, which take precedence over `options`.

    Returns:
        The run, whose status is "finished" or "diverged".

    Raises:
        Refusal: An option or the data is invalid.
        RuntimeError: The run failed.
    """
    planned = _build_sweep(_merge_options(options, kwargs), callbacks, quiet, is_sweep=False)
    with preserve_process_state():
        ((directory, result),) = planned.run_jobs().items()
    if result.status == "failed":
        raise RuntimeError(f"{directory} failed: {result.message}")
    return Run(**dict(result), folder=directory)


def sweep(
    options: Mapping[str, Any] | None = None,
    /,
    *,
    callbacks: Sequence["Callback"] = (),
    quiet: bool = False,
    **kwargs: Any,
) -> Study:
    """Train a grid of runs in parallel. The same call with the same `out` resumes it.

    Args:
        options: As for `train`, but a list, a range or an array gives the values to sweep. A value
            that is itself a list is nested: `hidden=[[64], [64, 64]]`.
        callbacks: Lightning callback objects for every run.
        quiet: Print nothing.
        **kwargs: Further options, which take precedence over `options`.

    Raises:
        Refusal: An option or the data is invalid.
        RuntimeError: All runs failed. If only some did, a warning is issued instead.
    """
    planned = _build_sweep(_merge_options(options, kwargs), callbacks, quiet, is_sweep=True)
    with preserve_process_state():
        results = planned.run_jobs()
    if failed := [path for path, result in results.items() if result.status == "failed"]:
        example = f"{failed[0]}: {results[failed[0]].message}"
        message = f"{len(failed)} of {len(results)} runs failed, among them {example}"
        if len(failed) == len(results):
            raise RuntimeError(message)
        warnings.warn(message, stacklevel=2)
    return Study([planned.out], planned.report_data)


def load_model(run: str | Path, project: str | Path | None = None) -> "Model":
    """Load a finished run's selected weights, with its preprocessing, in evaluation mode.

    Args:
        run: A run directory, or an output directory, whose best run is loaded.
        project: The directory whose `conf/model/` names a custom network. By default, the working
            directory.
    """
    stored_run = find_run(run, project)
    from reglab.inference.model import load_run_model  # imports torch, which is slow

    return load_run_model(stored_run)


def load_sweep(*directories: str | Path) -> "pandas.DataFrame":
    """Return a row per run, as in `results.csv`. An unreadable run is named in a warning.

    Args:
        *directories: Output directories or run directories.
    """
    collected = load_runs(list(map(Path, directories)), with_test_statistics=False)
    for problem in collected.problems:
        warnings.warn(problem, stacklevel=2)
    return to_dataframe(build_result_rows(collected.runs))


def load_study(folder: str | Path, *others: str | Path) -> Study:
    """Load stored runs as the `Study` that `sweep` returns. Nothing is written.

    Args:
        folder: An output directory.
        *others: Further output directories, whose runs are pooled with it.
    """
    return Study([Path(directory) for directory in (folder, *others)])


def _build_sweep(
    options: dict[str, Any], callbacks: Sequence["Callback"], quiet: bool, is_sweep: bool
) -> Sweep:
    if _is_dataframe(options.get("data")):
        options = {"data": "table", "data.root": options.pop("data")} | options
    elif is_data_object(options.get("data")):
        options = {"data": "object", "data.root": str(store_object(options.pop("data")))} | options
    frame_keys = [key for key in ("data.root", "data.test") if _is_dataframe(options.get(key))]
    frames = {key: options.pop(key) for key in frame_keys}
    arguments = list(to_overrides(options, is_sweep))
    jobs, is_one_at_a_time = _expand_sweep(arguments) if is_sweep else ([arguments], False)
    configs = compose_configs(jobs)
    out = choose_output_directory(configs, "sweep" if is_sweep else "run")
    if frames:
        from reglab.data.tables.frames import store_frame

        out.mkdir(parents=True, exist_ok=True)
        files = list(to_overrides({key: store_frame(frame, out) for key, frame in frames.items()}))
        arguments, configs = arguments + files, compose_configs([job + files for job in jobs])
    planner = Planner(out)
    if is_one_at_a_time:
        configs = filter_applicable_configs(configs, planner)[0]
    named = {f"{type(callback).__name__}_{i}": callback for i, callback in enumerate(callbacks, 1)}
    components = {name: _to_component(callback) for name, callback in named.items()}
    for config in configs:
        config.callback |= components
    command = join_command(["reglab", "train", *(["-m"] if is_sweep else []), *arguments])
    return Sweep(configs, out, command, planner.data_store, quiet=quiet, callbacks=named)


def _expand_sweep(arguments: list[str]) -> tuple[list[list[str]], bool]:
    """Expand the arguments and the experiment's sweep into each job's overrides.

    Also returns whether the experiment tries regularisers one at a time.
    """
    parse = overrides.create_parser()
    with translate_hydra_errors([], compose_config):
        first_job = expand_sweep(parse, arguments, {}, {})[0]
    # The first job's choices may lack an argument that other swept choices have.
    first_job = [line for line in first_job if not overrides.is_group_argument(line)]
    with translate_hydra_errors(first_job, compose_config):
        sweeper = compose_config(first_job).hydra.sweeper
        return expand_sweep(parse, arguments, sweeper.params, sweeper.alone), bool(sweeper.alone)


def _merge_options(options: Mapping[str, Any] | None, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return dict(_iterate_options(options or {})) | dict(_iterate_options(kwargs))


def to_overrides(options: Mapping[str, Any], is_sweep: bool = False) -> Iterator[str]:
    """Yield a command-line override per option. With `is_sweep`, a list gives values to sweep."""
    for key, value in _iterate_options(options):
        if any(map(_is_callback, value if isinstance(value, list | tuple) else [value])):
            raise Refusal(f"{key} takes names: give objects as callbacks=[...]")
        if _holds_data(key, value):
            raise Refusal(
                f"{key}: give one Dataset, a dict of them with the keys train, val and test, or a "
                "LightningDataModule as `data`; wrap arrays in a TensorDataset"
            )
        prefix = "++" if key.startswith(("trainer.", "schedule.")) else ""  # empty by default
        values = _get_sweep_values(key, value) if is_sweep else [value]
        lines = [overrides.normalize_override(f"{prefix}{key}={to_hydra(item)}") for item in values]
        yield ",".join([lines[0], *(line.partition("=")[2] for line in lines[1:])])


def _get_sweep_values(key: str, value: Any) -> list[Any]:
    if isinstance(value, _Pairs):
        return [value]
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple | range) or key in UNSWEPT_OPTIONS:
        return [value]
    takes_list = key in COLUMN_OPTIONS or key.startswith("schedule.")
    if takes_list and not any(isinstance(item, list | tuple) for item in value):
        return [value]  # if swept, data.drop=[a, b] would keep a column in each run
    if not 0 < len(value) <= MAX_JOBS:
        raise Refusal(f"{key} has {len(value):,} values to try: give from 1 to {MAX_JOBS:,}")
    if len(set(map(to_hydra, value))) < len(value):
        raise Refusal(f"{key} has duplicate values to try; for one list value, write [{value}]")
    return list(value)


def _iterate_options(options: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flatten nested options to (dotted key, value) pairs."""
    for name, value in options.items():
        key = prefix if name == "name" and prefix in SINGLE_GROUPS else f"{prefix}.{name}"
        key = key.removeprefix(".")
        if key == "data.extra_tests" and isinstance(value, Mapping):
            _require_test_paths(value)
        if key in ("data.columns", "data.extra_tests") and isinstance(value, Mapping):
            value = _Pairs(map(list, value.items()))
        if (
            isinstance(value, Mapping)
            and key not in ("baseline", "shift")
            and not (key == "data" and _has_splits(value))
        ):
            yield from _iterate_options(value, key)
        else:
            yield key, value


def _require_test_paths(paths: Mapping[str, Any]) -> None:
    for name, path in paths.items():
        if not isinstance(path, str | Path):
            raise Refusal(
                f"data.extra_tests.{name} must be a path, got {type(path).__name__}: save it as a "
                "table or an .npz file"
            )


def _holds_data(key: str, value: Any) -> bool:
    """Whether the option `key` has samples as its value, which no override can express."""
    items = value if isinstance(value, list | tuple) else [value]
    if key == "data":
        return any(is_data_object(item) or getattr(item, "ndim", 0) > 1 for item in items)
    return (
        key.startswith("data.")
        and is_data_object(value)
        and not isinstance(value, list)
        and not hasattr(value, "tolist")
    )


def _has_splits(value: Mapping[str, Any]) -> bool:
    return "train" in value and not isinstance(value["train"], str | Mapping)


def _is_dataframe(value: object) -> bool:
    return hasattr(value, "to_parquet")


def _is_callback(value: object) -> bool:
    return hasattr(value, "on_train_start")


def _to_component(callback: Any) -> Component:
    """Describe a callback object for the config: it may change results, so it identifies a run."""
    cls = type(callback)
    if "log" in vars(callback) and callback.state_dict():  # a trainer has attached `log`
        raise Refusal(f"this {cls.__name__} holds the state of an earlier run: make a new one")
    attributes = {name.lstrip("_"): value for name, value in vars(callback).items()}
    parameters = inspect.signature(cls).parameters.keys()
    # If every parameter is stored, the other attributes are state, which changes during training.
    names = parameters if parameters <= attributes.keys() else attributes.keys()
    argument_names = [name for name in names if name not in ("log", "log_dict")]
    arguments = {name: live_code.to_primitive(attributes[name]) for name in argument_names}
    # The code fingerprint covers a module's attributes, and cannot reach a local class.
    if getattr(sys.modules.get(cls.__module__), cls.__name__, None) is not cls:
        methods = [method for method in vars(cls).values() if inspect.isfunction(method)]
        arguments["code"] = live_code.hash_value(methods)
    return Component.model_validate(arguments | {"_target_": f"{cls.__module__}.{cls.__name__}"})


@contextmanager
def preserve_process_state() -> Iterator[None]:
    """Restore the caller's GPU random state, and raise Python's usual exceptions on signals."""
    try:
        with ExitStack() as stack, raise_on_signals(), forkserver.skip_main_import():
            if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
                stack.enter_context(torch.random.fork_rng(range(torch.cuda.device_count())))
            yield
    except Interrupted as interruption:
        if interruption.exit_code == 128 + signal.SIGINT:
            raise KeyboardInterrupt from None
        raise SystemExit(interruption.exit_code) from None
