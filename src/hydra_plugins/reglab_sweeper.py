"""reglab's Hydra sweeper. Hydra discovers plugins only in this namespace package."""

from collections.abc import Mapping
from typing import Any

from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class ReglabSweeper(Sweeper):
    """Passes all jobs to the task function at once.

    Hydra's basic sweeper validates a job only when it starts, and cannot skip a finished one.

    Args:
        params: Values to sweep by option, in override syntax. They form a grid.
        alone: Values to sweep by option, one option at a time.
    """

    def __init__(self, params: Mapping[str, str], alone: Mapping[str, str]) -> None:
        self.params = params
        self.alone = alone

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        """Keep what Hydra provides for `sweep`."""
        self.context, self.task_function, self.master = hydra_context, task_function, config

    def sweep(self, arguments: list[str]) -> Any:
        """Expand the overrides in `arguments`, and call the task function with a `Multirun`."""
        from reglab.sweeps.multirun import read_multirun  # every Hydra program imports this file

        multirun = read_multirun(self.context, self.master, arguments, self.params, self.alone)
        return self.task_function(multirun)
