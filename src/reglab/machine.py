"""The CPU cores and the memory available to this process, within cgroup and SLURM limits."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

CGROUP_ROOT, CGROUP_MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By controller, which is unnamed in cgroup v2: the limit file, the usage file, and the prefix of
# the page-cache counters in `memory.stat`.
CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def count_cores() -> int:
    """Return the number of physical cores that this process may use."""
    import joblib  # respects CPU affinity and container quotas, but not unenforced SLURM limits

    count = int(joblib.cpu_count(only_physical_cores=True))
    return min(count, _get_slurm_int("CPUS_PER_TASK") or _get_slurm_int("CPUS_ON_NODE") or count)


def get_available_memory() -> int:
    """Return the number of bytes that this process can still allocate."""
    return max(min(free for _, free in _iterate_memory_limits()), 0)


def get_memory_limit() -> int:
    """Return the number of bytes that this process could allocate if none were in use."""
    return min(limit for limit, _ in _iterate_memory_limits())


def _iterate_memory_limits() -> Iterator[tuple[int, int]]:
    """Yield the total and the free bytes of the machine, the SLURM job and each cgroup."""
    memory = psutil.virtual_memory()
    yield memory.total, memory.available
    cpu_megabytes = _get_slurm_int("MEM_PER_CPU") * _get_slurm_int("CPUS_ON_NODE")
    if limit := (_get_slurm_int("MEM_PER_NODE") or cpu_megabytes) * 2**20:
        yield limit, limit - psutil.Process().memory_info().rss
    yield from _iterate_cgroup_limits()


def _get_slurm_int(name: str) -> int:
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdigit() else 0


def _iterate_cgroup_limits() -> Iterator[tuple[int, int]]:
    """The same for this process's cgroup and its ancestors. The page cache counts as free."""
    membership = CGROUP_MEMBERSHIP.read_text("utf-8") if CGROUP_MEMBERSHIP.exists() else ""
    for line in membership.splitlines():
        _, controller, path = line.split(":", 2)
        if controller not in CGROUP_FILES:
            continue
        limit, usage, prefix = CGROUP_FILES[controller]
        cache_counters = f"{prefix}active_file", f"{prefix}inactive_file"
        leaf = Path(path.lstrip("/"))
        for group in (CGROUP_ROOT / controller / node for node in (leaf, *leaf.parents)):
            with suppress(OSError, ValueError):  # this group has no limit
                total, used = (int((group / name).read_bytes()) for name in (limit, usage))
                counters = map(str.split, (group / "memory.stat").read_text("utf-8").splitlines())
                cached = sum(int(size) for name, size in counters if name in cache_counters)
                yield total, total - used + cached
