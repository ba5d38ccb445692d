"""The comparison on the test set with which `reglab tune` and `reglab advise` end."""

from collections.abc import Iterable, Sequence
from typing import Any

from reglab.config.overrides import normalize_override
from reglab.config.schema import Config
from reglab.execution.runner import Results
from reglab.processes import split_command
from reglab.storage.identity import hash_config
from reglab.storage.options import find_varying_options, flatten_config
from reglab.sweeps.planning import Planner
from reglab.sweeps.sweep import Sweep
from reglab.sweeps.unused_parameters import reset_unused_parameters

SEARCH_OPTIONS = ("tune", "advise", "out", "baseline", "conditions")  # not for a single run


def identify_baseline(settings: Sequence[Config], searched: Sequence[str] = ()) -> dict[str, Any]:
    """Return the value of the option `baseline` that selects the first of `settings`.

    Args:
        settings: Resolved configs: the baseline, then those to tell it from.
        searched: Options to include even where the settings agree, because the output directory
            may also hold the finalists of an earlier search.
    """
    options = [flatten_config(config.to_dict()) for config in settings]
    keys = [*searched, *find_varying_options(options)]
    return {key: options[0][key] for key in keys if key in options[0]}


def list_run_digests(config: Config, seeds: Iterable[int], planner: Planner) -> list[str]:
    """Return the hash of the run of the resolved `config` under each of `seeds`."""
    configs = (config.model_copy(update={"seed": seed}) for seed in seeds)
    return [hash_config(planner.get_identity(seeded)) for seeded in configs]


def build_train_arguments(
    config: Config, overrides: Sequence[str], command: str
) -> list[str] | None:
    """Return the arguments of `reglab train` for one run of `config`, from its `overrides`.

    They are written as in `command`, the search's command line. The result is None if they name an
    experiment, as `reglab train` would also run its sweep.
    """
    typed = {normalize_override(argument): argument for argument in split_command(command)}
    by_key = {line.partition("=")[0]: typed.get(line, line) for line in overrides}
    groups = {key: key.lstrip("+~").partition(".")[0] for key in by_key}
    if "experiment" in groups.values():
        return None
    omitted = {*SEARCH_OPTIONS, *reset_unused_parameters(config)}
    return [line for key, line in by_key.items() if groups[key] not in omitted]


def run_final_comparison(
    configs: Sequence[Config],
    baseline: dict[str, Any],
    planner: Planner,
    command: str,
    writes_report: bool = True,
) -> Results:
    """Train and test a search's finalists, as a sweep in the search's output directory.

    Args:
        configs: Each finalist under each test seed. The search must not have used these seeds.
        baseline: From `identify_baseline`.
        planner: The search's planner, whose output directory and loaded data are reused.
        command: The command line to record in the manifest.
        writes_report: Write and print the report.
    """
    configs = [config.model_copy(update={"baseline": baseline or None}) for config in configs]
    out, store = planner.out, planner.data_store
    sweep = Sweep(configs, out, command, store, is_search=True, writes_report=writes_report)
    return sweep.run_jobs()
