"""The executor that groups jobs into stacks, and runs those in the process pool."""

import sys
from collections.abc import Sequence

from reglab.execution import resources
from reglab.execution.executor import Stack
from reglab.execution.pool import PoolExecutor
from reglab.execution.stacking.planning import plan_stacks
from reglab.machine import count_cores, get_available_memory
from reglab.training.job import Job


class StackingExecutor(PoolExecutor):
    """A process pool in which similar small jobs train together, as one batched network."""

    def group_jobs(self, jobs: Sequence[Job], gpu_count: int) -> list[Stack]:
        """Plan stacks that keep every worker busy and fit in its part of the memory."""
        worker_count = jobs[0].config.jobs
        if worker_count == "auto":
            worker_count = gpu_count or count_cores()
        memory = get_available_memory() // worker_count - resources.get_worker_memory(gpu_count)
        if gpu_count and sys.platform == "darwin":
            memory = 0  # no new stacks: their metric accumulators need float64, which MPS lacks
        return plan_stacks(jobs, worker_count, memory, on_gpus=gpu_count > 0)
