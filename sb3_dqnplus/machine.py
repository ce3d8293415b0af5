"""The cores and memory that this process may really use, which a container or a scheduler can set below the host's."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIPS = Path("/proc/self/cgroup")


def _limits(*names: str) -> Iterator[list[int]]:
    """The numbers in the files `names`, for each control group that binds this process and sets them."""
    for line in MEMBERSHIPS.read_text().splitlines() if MEMBERSHIPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and names[0].partition(".")[0] not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # No such file, or "max".
                yield [
                    int(word) for name in names for word in (CGROUPS / controllers / folder / name).read_text().split()
                ]


def usable_cores() -> int:
    quotas = [*_limits("cpu.max"), *_limits("cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([os.process_cpu_count() or 1, *(math.ceil(quota / period) for quota, period in quotas if quota > 0)])


def usable_memory() -> int:
    """In bytes."""
    limits = [*_limits("memory.max"), *_limits("memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(limit for (limit,) in limits)])


def idle_seconds() -> float:
    """How long the cores that this process may run on have been idle, in all."""
    cores = psutil.cpu_times(percpu=True)
    if hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
        cores = [core for number, core in enumerate(cores) if number in allowed] or cores
    return sum(core.idle + getattr(core, "iowait", 0) for core in cores)
