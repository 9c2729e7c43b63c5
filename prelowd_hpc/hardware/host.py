"""The cores and memory that this process may use, within its Slurm job and its control groups."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from prelowd_hpc.errors import InputError

_GROUPS, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _limits(*files: str) -> Iterator[list[int]]:
    """The numbers in these files, for each control group around this process that has them."""
    with contextlib.suppress(OSError):
        for line in _GROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            for level in (Path(path), *Path(path).parents):
                with contextlib.suppress(OSError, ValueError):
                    folder = _MOUNT / controllers / level.relative_to("/")
                    yield [int(word) for name in files for word in (folder / name).read_text().split()]


def number_in(variable: str) -> int | None:
    """The first whole number in an environment variable, or None if there is none or it is zero."""
    first = os.environ.get(variable, "").partition(",")[0].strip()
    return int(first) or None if first.isdecimal() else None


def _cores_of_job() -> int | None:
    return number_in("SLURM_CPUS_ON_NODE")


def available_cores() -> int:
    """The cores that this process may use: the least of its affinity, its Slurm job's and its cgroups' quotas."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [*_limits("cpu.max"), *_limits("cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([count, _cores_of_job() or count, *(math.ceil(quota / period) for quota, period in quotas if quota > 0)])


def most_threads() -> int | None:
    """The user's limit on the threads of each process, OMP_NUM_THREADS, or None if it is not set."""
    return number_in("OMP_NUM_THREADS")


def available_memory() -> int:
    """The bytes that this process may use: the least of the machine's, its Slurm job's and its cgroups' limits."""
    of_job = number_in("SLURM_MEM_PER_NODE") or (number_in("SLURM_MEM_PER_CPU") or 0) * (_cores_of_job() or 0)
    limits = [limit for name in ("memory.max", "memory.limit_in_bytes") for (limit,) in _limits(name)]
    return min([psutil.virtual_memory().total, *limits, *([of_job * 2**20] if of_job else [])])


def check_memory(size: int, what: str, way_out: str) -> None:
    """Refuse work, named `what`, that needs more than all the memory. `size` is in bytes."""
    if size > (there := available_memory()):
        raise InputError(
            f"{what} needs at least {size // 10**9:,} GB of memory, and there are {there / 1e9:,.1f} GB. {way_out}"
        )
