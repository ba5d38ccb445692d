"""Grouping jobs into stacks. It uses only options and shapes, so a command repeats exactly."""

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from reglab.config.regularizers import REGULARIZERS
from reglab.config.schema import BUILT_IN_MLP, BUILT_IN_OPTIMIZERS, Config
from reglab.errors import Refusal
from reglab.execution.executor import Stack
from reglab.storage.formats import VersionedModel
from reglab.training.job import Job

STACKS_DIRECTORY = ".stacks"
MIN_STACK_SIZE, MAX_STACK_SIZE, MAX_GPU_STACK_SIZE = 3, 64, 16  # in jobs
MIN_STEPS = 50  # of a run, to amortise the set-up of a stack
MAX_STACK_WEIGHTS = 650_000  # of a whole stack on a CPU, where it should fit in the cache
# On a CPU, a stack saves per-step overhead but computes a little slower. It is faster from this
# many runs on, up to this many weights per run and this many weights × samples per step.
STACKING_THRESHOLDS = ((4, 80_000, 3_000_000), (8, 32_000, 8_000_000))

# The options that may differ within a stack. A regulariser that is a switch changes the network.
PER_MEMBER_OPTIONS = {
    *("seed", "lr", "momentum", "beta2", "monitor", "shrinkage", "metrics", "augment", "logger"),
    *(spec.option for spec in REGULARIZERS.values() if spec.off is not False),
    *(key for spec in REGULARIZERS.values() for key in spec.argument_options.values()),
}


class StackAssignments(VersionedModel):
    """The job names of each stack. They are persisted because membership affects rounding."""

    stacks: list[list[str]] = []


def get_checkpoint_path(job: Job) -> Path:
    """Return the path of the checkpoint that the job's stack shares."""
    return job.directory.path.parent / STACKS_DIRECTORY / f"{job.stack}.ckpt"


def plan_stacks(
    jobs: Sequence[Job], worker_count: int, worker_memory: int, on_gpus: bool
) -> list[Stack]:
    """Partition jobs into stacks, largest first, followed by the jobs that run alone.

    A job that an earlier command assigned to a stack stays in that stack.

    Args:
        jobs: Pending jobs of one output directory.
        worker_count: The number of stacks that can run at a time.
        worker_memory: The bytes that one stack may use.
        on_gpus: The jobs run on GPUs.
    """
    file = jobs[0].directory.path.parent / STACKS_DIRECTORY / "roster.json"
    assignments = StackAssignments()
    with suppress(OSError, Refusal):
        assignments = StackAssignments.read_json(file)
    stackable = {job.name: job for job in jobs if is_stackable(job.config) and not job.is_streamed}
    stackable = {name: job for name, job in stackable.items() if not job.needs_only_scores()}
    assigned_names = set(itertools.chain(*assignments.stacks))

    jobs_by_shape: dict[str, list[Job]] = {}
    for name, job in stackable.items():
        # A job that has started alone continues alone.
        if name not in assigned_names and not job.directory.result.exists():
            jobs_by_shape.setdefault(_get_shape_key(job.config), []).append(job)
    jobs_per_worker = math.ceil(len(jobs) / worker_count)  # larger stacks would leave workers idle
    for group in jobs_by_shape.values():
        memory_limit = worker_memory // max(job.memory_bytes for job in group)
        cpu_limit = min(MAX_STACK_WEIGHTS // group[0].weight_count, MAX_STACK_SIZE)
        max_size = min(MAX_GPU_STACK_SIZE if on_gpus else cpu_limit, jobs_per_worker, memory_limit)
        min_size = get_min_stack_size(group[0], on_gpus)
        if max_size >= min_size:
            parts = _partition_jobs(group, max_size, worker_count)
            assignments.stacks += [names for names in parts if len(names) >= min_size]

    stacks: list[Stack] = []
    for names in assignments.stacks:
        if members := [stackable.pop(name) for name in names if name in stackable]:
            stack_name = sha256(json.dumps(names).encode()).hexdigest()[:10]
            stacks.append([replace(job, stack=stack_name) for job in members])
    if stacks:
        file.parent.mkdir(parents=True, exist_ok=True)
        assignments.write_json(file, None)
    stacks.sort(key=len, reverse=True)
    stacked_names = {job.name for stack in stacks for job in stack}
    return [*stacks, *([job] for job in jobs if job.name not in stacked_names)]


def is_stackable(config: Config) -> bool:
    """Return whether the run uses only built-in code, and schedules only its learning rate."""
    return (
        config.stack == "auto"
        and (config.model.target, config.model.arguments) == (BUILT_IN_MLP, {})
        and config.module.target == "reglab.learner.Learner"
        and config.optimizer.target in BUILT_IN_OPTIMIZERS
        and "groups" not in config.optimizer.arguments
        and config.scheduler.target.startswith("reglab.schedules.")
        and (config.loss.target or "reglab.").startswith(("reglab.", "torch.nn.functional."))
        and "." not in config.data.task
        and all(component.target.startswith("reglab.") for component in config.augment.values())
        and all(spec.stackable for spec, _ in config.get_enabled_regularizers())
        and config.logger.keys() <= {"tensorboard"}
        and not (config.penalty or config.callback or config.schedule or config.trainer)
        and (config.world_size, config.precision) == (1, "32-true")
    )


def get_min_stack_size(job: Job, on_gpus: bool) -> float:
    """Return the number of jobs like `job` from which a stack is faster, or infinity."""
    if not is_stackable(job.config) or job.steps_per_epoch * job.config.epochs < MIN_STEPS:
        return math.inf
    if on_gpus:
        return MIN_STACK_SIZE
    for size, max_weights, max_products in STACKING_THRESHOLDS:
        if job.weight_count <= max_weights and job.weight_count * job.rows_per_step <= max_products:
            return size
    return math.inf


def _get_shape_key(config: Config) -> str:
    """Return a key that is equal for runs that may share a stack."""
    options = config.to_dict()
    options["data"]["label_noise"] = 0
    blends_targets = any(spec.blends_targets for spec, _ in config.get_enabled_regularizers())
    shared = {name: value for name, value in options.items() if name not in PER_MEMBER_OPTIONS}
    return json.dumps([shared, blends_targets])


def _partition_jobs(jobs: Sequence[Job], max_size: int, worker_count: int) -> Iterator[list[str]]:
    """Split the job names evenly, in order of seed, as runs with one seed share their data."""
    part_count = math.ceil(len(jobs) / max_size)
    if part_count > worker_count:
        part_count = math.ceil(part_count / worker_count) * worker_count
    names = [job.name for job in sorted(jobs, key=lambda job: job.config.seed)]
    bounds = [len(jobs) * index // part_count for index in range(part_count + 1)]
    return (names[start:end] for start, end in itertools.pairwise(bounds))
