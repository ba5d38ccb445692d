"""Expanding Hydra's `-m` into one config per job, and selecting the launcher."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from hydra.types import HydraContext
from omegaconf import DictConfig

from reglab.config.compose import ConfigCache, remove_inapplicable_arguments
from reglab.config.overrides import create_parser, expand_sweep
from reglab.config.schema import Config

if TYPE_CHECKING:
    from reglab.execution.executor import Executor


class Multirun(NamedTuple):
    """The runs that one `reglab train` command requests.

    Attributes:
        configs: One config per job.
        label: Part of the default output directory's name.
        launcher: Runs the jobs through a Hydra launcher. None selects the local process pool.
        is_one_at_a_time: Each config tries one regulariser, which may not apply to the data.
    """

    configs: Sequence[Config]
    label: str
    launcher: "Executor | None" = None
    is_one_at_a_time: bool = False


def read_multirun(
    context: HydraContext,
    master: DictConfig,
    arguments: Sequence[str],
    params: Mapping[str, str],
    one_at_a_time: Mapping[str, str],
) -> Multirun:
    """Compose the config of every job in a sweep.

    Args:
        context: The context that Hydra passes to its sweeper.
        master: The sweep's composed config, including the `hydra` node.
        arguments: The overrides on the command line.
        params: `hydra.sweeper.params`: options whose values are combined in a full grid.
        one_at_a_time: `hydra.sweeper.alone`: options of which each job varies only one.
    """
    parse = create_parser(context.config_loader)
    compose = partial(context.config_loader.load_sweep_config, master)
    grid = expand_sweep(parse, arguments, params, one_at_a_time)
    jobs = remove_inapplicable_arguments(grid, compose)
    configs = list(map(ConfigCache(parse, compose).get_config, jobs))
    choices, launcher = master.hydra.runtime.choices, None
    if choices["hydra/launcher"] != "basic":
        from reglab.execution.launchers import LauncherExecutor  # slow, so after validation

        launcher = LauncherExecutor(context, master, list(jobs[0]))
    return Multirun(configs, choices.experiment or "sweep", launcher, bool(one_at_a_time))
