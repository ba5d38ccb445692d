"""The number of concurrent jobs, their thread counts, and the rendezvous of distributed ranks."""

import math
import os
import socket
from collections.abc import Sequence

from reglab.config.schema import Config
from reglab.errors import Refusal
from reglab.execution.executor import Allocation
from reglab.machine import count_cores, get_available_memory
from reglab.training.job import Job, Placement

JOBS_PER_GPU = 4  # a small network leaves most of a GPU idle while Python prepares its next step
MAX_THREADS = 8  # more threads slow these networks down
WORKER_MEMORY = {"cpu": 500 * 10**6, "gpu": 2 * 10**9}


def get_worker_memory(gpus: int) -> int:
    """Return the bytes that a worker needs for its libraries, given the number of GPUs in use."""
    return WORKER_MEMORY["gpu" if gpus else "cpu"]


def allocate_workers(
    jobs: Sequence[Job], gpus: int, job_count: int, threads: int | None
) -> Allocation:
    """Choose the concurrency and the thread count for `job_count` jobs like `jobs`.

    Args:
        jobs: Representative jobs.
        gpus: The number of GPUs that the jobs can use.
        job_count: The number of jobs to run.
        threads: The thread count of the study's earlier runs, or None to choose one.
    """
    concurrency = choose_concurrency(jobs, gpus, job_count)
    threads = threads or choose_thread_count(jobs, concurrency)
    if jobs[0].config.jobs == "auto" and threads > 1:  # oversubscribed threads are very slow
        concurrency = min(concurrency, max(count_cores() // threads, 1))
    return Allocation(concurrency, threads)


def choose_concurrency(jobs: Sequence[Job], gpus: int, job_count: int) -> int:
    """Return how many of `job_count` jobs like `jobs` the cores, memory and GPUs allow at once."""
    config, devices = jobs[0].config, max(job.config.devices for job in jobs)
    if any(job.config.num_nodes > 1 for job in jobs):
        return 1  # all nodes must run the jobs in the same order
    if config.jobs != "auto":
        return min(config.jobs, job_count)
    memory = max(job.memory_bytes for job in jobs) + devices * get_worker_memory(gpus)
    # Five jobs on two cores end sooner three at a time than with one job alone in a third round.
    round_count = max(job_count // count_cores(), 1)
    core_limit = math.ceil(job_count / round_count) if devices == 1 else count_cores() // devices
    limits = [job_count, core_limit, get_available_memory() // memory]
    if gpus:
        limits.append(gpus * JOBS_PER_GPU if devices == 1 else gpus // devices)
    return max(int(min(limits)), 1)


def choose_thread_count(jobs: Sequence[Job], concurrency: int) -> int:
    """Divide the cores among all processes, up to `OMP_NUM_THREADS` or else `MAX_THREADS` each."""
    process_count = concurrency * max(job.config.devices for job in jobs)
    requested = os.environ.get("OMP_NUM_THREADS", "")
    limit = int(requested) if requested.isdigit() else MAX_THREADS
    return max(min(count_cores() // process_count, limit), 1)


def get_node_rank(config: Config) -> int:
    """Return this node's rank, from `NODE_RANK` or from SLURM."""
    if config.num_nodes == 1:
        return 0
    nodes = os.environ.get("SLURM_STEP_NUM_NODES", str(config.num_nodes))
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS", nodes)
    if "NODE_RANK" not in os.environ and {nodes, tasks} != {str(config.num_nodes)}:
        raise Refusal(
            f"num_nodes={config.num_nodes} needs one task on each node, as reglab starts the ranks "
            f"itself: use srun --nodes={config.num_nodes} --ntasks-per-node=1"
        )
    return int(os.environ.get("NODE_RANK", os.environ.get("SLURM_NODEID", "0")))


def build_placements(config: Config, threads: int, slot: int, job_index: int) -> list[Placement]:
    """Return a placement for each of a job's processes on this node.

    Args:
        config: The job's config.
        threads: The thread count of each process.
        slot: The job's index among the concurrent jobs.
        job_index: The job's index in the starting order.
    """
    if config.world_size == 1:
        return [Placement(threads, slot)]
    address, port = _get_rendezvous_address(config, job_index)
    node = get_node_rank(config)
    shared = {"MASTER_ADDR": address, "MASTER_PORT": str(port), "NODE_RANK": str(node)}
    return [
        Placement(threads, slot, node * config.devices + rank, {**shared, "LOCAL_RANK": str(rank)})
        for rank in range(config.devices)
    ]


def _get_rendezvous_address(config: Config, job_index: int) -> tuple[str, int]:
    if config.num_nodes == 1:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            return "127.0.0.1", probe.getsockname()[1]
    environment = {**_read_slurm_environment(), **os.environ}
    if not {"MASTER_ADDR", "MASTER_PORT", "NODE_RANK"} <= environment.keys():
        raise Refusal("num_nodes needs SLURM, or MASTER_ADDR, MASTER_PORT and NODE_RANK set")
    # Jobs alternate between two ports, so that a fast node cannot join the previous job.
    return environment["MASTER_ADDR"], int(environment["MASTER_PORT"]) + job_index % 2


def _read_slurm_environment() -> dict[str, str]:
    """Derive the rendezvous variables. `SLURMEnvironment()` would require a task per device."""
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_NODELIST")
    if not (nodes and "SLURM_JOB_ID" in os.environ):
        return {}
    from lightning.fabric.plugins.environments.slurm import SLURMEnvironment

    return {
        "MASTER_ADDR": SLURMEnvironment.resolve_root_node_address(nodes),
        "MASTER_PORT": str(15_000 + 2 * (int(os.environ["SLURM_JOB_ID"]) % 5000)),
        "NODE_RANK": os.environ.get("SLURM_NODEID", "0"),
    }
