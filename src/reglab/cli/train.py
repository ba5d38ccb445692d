"""`reglab train` and `python train.py`: one run or a sweep, as a Hydra program."""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import NoReturn

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from reglab.cli.help import format_train_help
from reglab.cli.invocation import format_train_command, format_train_program, print_resume_hint
from reglab.config.compose import compose_config, register_project, validate_config
from reglab.config.hydra_errors import translate_hydra_errors
from reglab.config.overrides import defer_group_arguments, normalize_override
from reglab.config.schema import CONF_DIRECTORY, Config
from reglab.config.yaml_files import patch_config_source
from reglab.errors import Refusal, exit_on_errors
from reglab.execution import forkserver
from reglab.sweeps.multirun import Multirun


def main(arguments: list[str], project: Path | None = None) -> int:
    """Run the command, and return its exit code or exit with it.

    Args:
        arguments: Overrides and Hydra's flags.
        project: The directory whose `conf/` extends the built-in one; by default the working one.
    """
    project = project or Path.cwd()
    if {"-h", "--help"} & set(arguments):
        print(format_train_help(format_train_program(), project))
        return 0
    _reject_unsupported_arguments(arguments)

    # Hydra needs the overrides to be contiguous.
    flags = [argument for argument in arguments if "=" not in argument or argument.startswith("-")]
    overrides = [normalize_override(argument) for argument in arguments if argument not in flags]
    if not flags and any(override.startswith("experiment=") for override in overrides):
        flags = ["--multirun"]  # Hydra infers this too, but not if an option is mistyped
    search_path = register_project(project)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # otherwise Hydra prints errors itself and exits
    is_sweep = "-m" in flags or "--multirun" in flags
    with (
        forkserver.preload_forkserver() if is_sweep else nullcontext(),
        translate_hydra_errors(overrides, partial(compose_config, project=project), is_sweep),
        patch_config_source(project),
        _disable_help_validation(),
    ):
        deferred = defer_group_arguments(overrides) if is_sweep else overrides
        sys.argv[1:] = [*deferred, *search_path, *flags]
        hydra.main(str(CONF_DIRECTORY), "config", version_base="1.3")(_run_training)()
    return 0


@contextmanager
def _disable_help_validation() -> Iterator[None]:
    """Python 3.14's argparse raises on one of Hydra 1.3's help texts, which is not a `str`."""
    argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
    try:
        yield
    finally:
        del argparse.ArgumentParser._check_help  # type: ignore[attr-defined]


@exit_on_errors()  # before Hydra adds a line of its own
def _run_training(request: DictConfig | Multirun) -> NoReturn:
    """Run the sweep and exit. Hydra passes one config, or with -m, `ReglabSweeper` passes all."""
    multirun = request if isinstance(request, Multirun) else _build_single_run(request)
    configs, label, launcher, is_one_at_a_time = multirun

    from reglab.sweeps.applicability import filter_applicable_configs  # slow, so after validation
    from reglab.sweeps.planning import Planner
    from reglab.sweeps.sweep import Sweep, choose_output_directory

    out = choose_output_directory(configs, Path(label).name)
    planner = Planner(out)
    if is_one_at_a_time:
        configs, skipped = filter_applicable_configs(configs, planner)
        if skipped:
            print(f"Skipped, as they do not apply to this data: {', '.join(skipped)}")
    command = format_train_command()
    with print_resume_hint(command, out, has_out_option=bool(configs[0].out)):
        results = Sweep(configs, out, command, planner.data_store, launcher).run_jobs()
    has_result = any(result.status == "finished" for result in results.values())
    # Divergence is a valid result, unless no run has finished.
    sys.exit(0 if has_result and all(result.is_final for result in results.values()) else 1)


def _build_single_run(composed: DictConfig) -> Multirun:
    runtime = HydraConfig.get().runtime
    if runtime.choices["hydra/sweeper"] != "reglab":
        raise Refusal("hydra/sweeper cannot be replaced: `reglab tune` does searches")
    if runtime.choices["hydra/launcher"] != "basic":
        raise Refusal("hydra/launcher needs -m, even for one run")
    return Multirun([validate_config(composed, runtime)], runtime.choices["experiment"] or "run")


def _reject_unsupported_arguments(arguments: Sequence[str]) -> None:
    """Reject other tools' conventions, which Hydra would ignore or fail on with a traceback."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise Refusal("reglab starts its own ranks: omit torchrun, and set devices=N")
    keys = {argument.partition("=")[0] for argument in arguments}
    for key in keys:
        if key.startswith("--") and (option := key[2:].replace("-", "_")) in Config.model_fields:
            raise Refusal(f"{key}: options have no dashes, so write {option}=VALUE")
        if key.lstrip("+") in ("hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir"):
            raise Refusal(f"{key}: reglab names its own directories, under out=DIRECTORY")
        if (group := key.lstrip("+").partition(".")[0]) in ("tune", "advise"):
            raise Refusal(f"{key} is an option of `reglab {group}`")
    shows_config = keys & {"--cfg", "-c"}
    if (shows_config and keys & {"-m", "--multirun"}) or ("--resolve" in keys and not shows_config):
        raise Refusal("--cfg job shows one run's config: it takes --resolve, but no -m")
