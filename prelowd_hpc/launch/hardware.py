"""What this process was given, by the machine, its control groups and its Slurm job. Found without importing torch."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

from prelowd_hpc import cards

_GROUPS, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_NVIDIA, _AMD, _HIP = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"


def _limits(*files: str) -> Iterator[list[int]]:
    """The numbers in these files, for each control group around this process that has them."""
    with contextlib.suppress(OSError):
        for line in _GROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            for level in (Path(path), *Path(path).parents):
                with contextlib.suppress(OSError, ValueError):
                    folder = _MOUNT / controllers / level.relative_to("/")
                    yield [int(word) for name in files for word in (folder / name).read_text().split()]


def _number_in(variable: str) -> int | None:
    first = os.environ.get(variable, "").partition(",")[0].strip()
    return int(first) or None if first.isdecimal() else None


def _cores_of_job() -> int | None:
    return _number_in("SLURM_CPUS_ON_NODE")


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [*_limits("cpu.max"), *_limits("cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([count, _cores_of_job() or count, *(math.ceil(quota / period) for quota, period in quotas if quota > 0)])


def most_threads() -> int | None:
    """The user's limit for each process."""
    return _number_in("OMP_NUM_THREADS")


def memory() -> int:
    """In bytes."""
    of_job = _number_in("SLURM_MEM_PER_NODE") or (_number_in("SLURM_MEM_PER_CPU") or 0) * (_cores_of_job() or 0)
    limits = [limit for name in ("memory.max", "memory.limit_in_bytes") for (limit,) in _limits(name)]
    return min([psutil.virtual_memory().total, *limits, *([of_job * 2**20] if of_job else [])])


def _listed(variable: str) -> list[str] | None:
    names = os.environ.get(variable)
    return None if names is None else [name for name in names.split(",") if name not in ("", "-1", "NoDevFiles")]


def gpus() -> list[str]:
    """A name for each. A job may see all of its node's, but has only those that Slurm lists."""
    for variable in (_AMD, _HIP, _NVIDIA):
        if (names := _listed(variable)) is not None:
            return [] if _listed(_NVIDIA) == [] else names
    if "SLURM_JOB_ID" in os.environ and not _number_in("SLURM_GPUS_ON_NODE"):
        return []
    return cards.ask("uuid")[: _number_in("SLURM_GPUS_ON_NODE")]


def job_has_gpus() -> bool:
    return "SLURM_JOB_ID" in os.environ and bool(gpus())


def seeing(gpu: str | None) -> dict[str, str]:
    """The variables with which a process sees this GPU alone, or in a job that has none, none."""
    if gpu is None:
        return dict.fromkeys((_NVIDIA, _HIP), "") if "SLURM_JOB_ID" in os.environ else {}
    if _listed(_AMD):  # the other two count among those that this one leaves
        return {_AMD: gpu, _HIP: "0", _NVIDIA: "0"}
    return {_NVIDIA: gpu} | ({_HIP: gpu} if _listed(_HIP) else {})


def takes_one_process() -> bool:
    """Whether the GPUs are in exclusive-process mode, without the server that lets processes share them even so."""
    return "CUDA_MPS_PIPE_DIRECTORY" not in os.environ and "Exclusive_Process" in cards.ask("compute_mode")
