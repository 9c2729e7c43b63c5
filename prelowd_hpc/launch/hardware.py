"""What this process was given, by the machine, its control groups and its Slurm job. Found without importing torch."""

import contextlib
import functools
import importlib.util
import math
import os
import runpy
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from prelowd_hpc import cards

_GROUPS, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_CUDA, _ROCR, _HIP = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"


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


@functools.cache
def _torch_is_for_rocm() -> bool:
    """`torch.version.hip`, read without the seconds that importing torch takes."""
    spec = importlib.util.find_spec("torch")
    return bool(spec and spec.origin and runpy.run_path(str(Path(spec.origin).with_name("version.py"))).get("hip"))


def _named_for_rocm() -> list[str] | None:
    """ROCR_VISIBLE_DEVICES picks among the node's GPUs, and HIP's variable, or else CUDA's, among those."""
    outer, inner = _listed(_ROCR), _listed(_HIP) or _listed(_CUDA)
    if outer is None or inner is None or inner == outer:  # Slurm writes one list into all of them
        return inner if outer is None else outer
    return [name for place, name in enumerate(outer) if str(place) in inner]


def gpus() -> list[str]:
    """A name for each GPU that this process was given. A job may see all of its node's, but has only Slurm's.

    Unless gres.conf says otherwise Slurm sets every vendor's variable, so torch's build decides which one counts.
    """
    in_job = "SLURM_JOB_ID" in os.environ
    if _listed(_CUDA) == []:
        return []
    if (names := _named_for_rocm() if _torch_is_for_rocm() else _listed(_CUDA)) is not None:
        return names
    if in_job and (names := _listed(_ROCR)):  # given, though this torch cannot use them, which the run will report
        return names
    if in_job and not _number_in("SLURM_GPUS_ON_NODE"):
        return []
    return cards.ask("uuid")[: _number_in("SLURM_GPUS_ON_NODE")]


def job_has_gpus() -> bool:
    return "SLURM_JOB_ID" in os.environ and bool(gpus())


def seeing(names: Sequence[str]) -> dict[str, str]:
    """The variables with which a process sees just these of `gpus()`. Outside a job, no names leave it to torch."""
    in_job, listed = "SLURM_JOB_ID" in os.environ, ",".join(names)
    if not names:
        return dict.fromkeys((_CUDA, _HIP), "") if in_job else {}
    if not _torch_is_for_rocm():
        # Slurm numbers cards by their bus, and CUDA by default puts the fastest first.
        order = {"CUDA_DEVICE_ORDER": os.environ.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID")} if in_job else {}
        return {_CUDA: listed} | order
    if _listed(_ROCR):
        return {_ROCR: listed} | dict.fromkeys((_HIP, _CUDA), ",".join(map(str, range(len(names)))))
    return dict.fromkeys((_HIP, _CUDA), listed)


def takes_one_process() -> bool:
    """Whether the GPUs are in exclusive-process mode, without the server that lets processes share them even so."""
    return "CUDA_MPS_PIPE_DIRECTORY" not in os.environ and "Exclusive_Process" in cards.ask("compute_mode")
