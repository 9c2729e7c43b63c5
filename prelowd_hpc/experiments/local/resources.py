"""The GPUs that this process was given, and how workers divide them and the cores. Nothing here imports torch."""

import functools
import importlib.util
import logging
import math
import os
import runpy
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from prelowd_hpc.experiments.study.cost import memory_bytes
from prelowd_hpc.experiments.study.tasks import Run, Task
from prelowd_hpc.hardware import gpu_info
from prelowd_hpc.hardware.host import available_cores, available_memory, most_threads, number_in

log = logging.getLogger(__name__)


_CUDA, _ROCR, _HIP = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"


def _listed(variable: str) -> list[str] | None:
    """The GPUs in a variable such as CUDA_VISIBLE_DEVICES, or None if it is not set."""
    names = os.environ.get(variable)
    return None if names is None else [name for name in names.split(",") if name not in ("", "-1", "NoDevFiles")]


@functools.cache
def _torch_is_for_rocm() -> bool:
    """`torch.version.hip`, read without the seconds that importing torch takes."""
    spec = importlib.util.find_spec("torch")
    return bool(spec and spec.origin and runpy.run_path(str(Path(spec.origin).with_name("version.py"))).get("hip"))


def _named_for_rocm() -> list[str] | None:
    """The AMD GPUs that the environment allows, or None if it does not say.

    ROCR_VISIBLE_DEVICES picks among the node's GPUs. HIP_VISIBLE_DEVICES, or else CUDA's variable, picks among those.
    """
    outer, inner = _listed(_ROCR), _listed(_HIP) or _listed(_CUDA)
    if outer is None or inner is None or inner == outer:  # Slurm writes one list into all of them
        return inner if outer is None else outer
    return [name for place, name in enumerate(outer) if str(place) in inner]


def visible_gpus() -> list[str]:
    """The index or UUID of each GPU that this process may use. In a Slurm job, only those that it was allocated.

    Unless gres.conf says otherwise Slurm sets every vendor's variable, so torch's build decides which one counts.
    """
    in_job = "SLURM_JOB_ID" in os.environ
    if _listed(_CUDA) == []:
        return []
    if (names := _named_for_rocm() if _torch_is_for_rocm() else _listed(_CUDA)) is not None:
        return names
    if in_job and (names := _listed(_ROCR)):  # given, though this torch cannot use them, which the run will report
        return names
    if in_job and not number_in("SLURM_GPUS_ON_NODE"):
        return []
    return gpu_info.ask("uuid")[: number_in("SLURM_GPUS_ON_NODE")]


def job_has_gpus() -> bool:
    """Whether this is a Slurm job that was allocated a GPU."""
    return "SLURM_JOB_ID" in os.environ and bool(visible_gpus())


def visible_device_variables(names: Sequence[str]) -> dict[str, str]:
    """The environment variables under which a process sees only these of `visible_gpus()`.

    With no names, a process in a Slurm job sees none, and any other is left as it is.
    """
    in_job, listed = "SLURM_JOB_ID" in os.environ, ",".join(names)
    if not names:
        return dict.fromkeys((_CUDA, _HIP), "") if in_job else {}
    if not _torch_is_for_rocm():
        # Slurm numbers GPUs by their bus, and CUDA by default puts the fastest first.
        order = {"CUDA_DEVICE_ORDER": os.environ.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID")} if in_job else {}
        return {_CUDA: listed} | order
    if _listed(_ROCR):
        return {_ROCR: listed} | dict.fromkeys((_HIP, _CUDA), ",".join(map(str, range(len(names)))))
    return dict.fromkeys((_HIP, _CUDA), listed)


def gpus_are_exclusive() -> bool:
    """Whether a GPU accepts only one process: it is in exclusive-process mode, and NVIDIA's MPS is not in use."""
    return "CUDA_MPS_PIPE_DIRECTORY" not in os.environ and "Exclusive_Process" in gpu_info.ask("compute_mode")


_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS")
# By default a thread that waits for another spins for milliseconds, on the core that the other may need.
_SHORT_SPINNING = {"GOMP_SPINCOUNT": "2000", "KMP_BLOCKTIME": "0"}


def training_environment(threads: int, processes: int, scratch: Path) -> dict[str, str]:
    """The environment of a training process. Apart from thread counts, what the user has set is kept.

    Args:
        threads: For the numerical libraries.
        processes: How many share this node's memory.
        scratch: A local folder of its own, for compiled code.
    """
    defaults = {"PRELOWD_MEMORY_GB": f"{available_memory() / processes / 2**30:.3f}"}
    defaults |= {"TRITON_CACHE_DIR": str(scratch / "triton")} | (
        {} if "OMP_WAIT_POLICY" in os.environ else _SHORT_SPINNING
    )
    if "TORCHINDUCTOR_CACHE_DIR" not in os.environ:
        defaults |= dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "PRELOWD_CACHE"), str(scratch / "inductor"))
    return defaults | dict(os.environ) | dict.fromkeys(_THREADS, str(threads))


_MAX_STACK, _MAX_STACK_VALUES = 16, 2**24  # in one layer, for all its batches


@dataclass(frozen=True)
class Resources:
    """How a machine is divided among runs.

    Attributes:
        workers: The processes that take tasks.
        threads: Those of each worker.
        stack: How many runs a worker trains together. None means several small ones on a GPU, and one on a CPU.
        needs_gpu: Whether a run fails if it cannot use a GPU, rather than falling back to the CPU.
    """

    workers: int
    threads: int
    stack: int | None = None
    needs_gpu: bool = False

    def for_gpus(self, gpus: list[str]) -> "Resources":
        """Adapt to GPUs that accept one process each: there is then one worker per GPU, which stacks its runs."""
        if not gpus or self.workers <= len(gpus) or not gpus_are_exclusive():
            return self
        each = math.ceil(self.workers / len(gpus))
        log.warning("The GPUs take one process each, so %d runs share that process.", each)
        threads = self.threads * self.workers // len(gpus)
        return replace(self, workers=len(gpus), threads=threads, stack=max(each, self.stack or 1))

    def stack_size(self, run: Run, has_gpu: bool) -> int:
        """How many runs like this one a worker trains together."""
        if self.stack or not has_gpu:
            return self.stack or 1
        values = run.training.batch_size * run.training.unroll * math.prod(run.data.grid) * run.model.shared["width"]
        by_memory = available_memory() // self.workers // memory_bytes(run)
        return max(1, min(_MAX_STACK, _MAX_STACK_VALUES // values, by_memory))


def stacking_key(task: Task) -> Hashable | None:
    """A key that is equal for runs that can be trained together, or None for a task that runs alone."""
    if not (isinstance(task, Run) and task.config.variant.steps):
        return None
    recipe = (getattr(task.training, key) for key in ("batch_size", "unroll", "loss", "precision"))
    return repr(task.model.identity), task.domain, *recipe


def divide_resources(
    tasks: list[Task], workers: int | None = None, threads: int | None = None, stack: int | None = None
) -> Resources:
    """Choose the workers and threads that the user has not set.

    There is one worker per GPU, or without a GPU as many as there are cores, runs and memory for. They share the cores.
    """
    cores, runs, gpus = available_cores(), [task for task in tasks if isinstance(task, Run)], visible_gpus()
    if workers is None:
        fit = available_memory() // max(map(memory_bytes, runs), default=1)
        useful = math.ceil(sum(run.stage == "finetune" for run in runs) / (stack or 1)) or len(tasks)
        workers = max(1, min(len(gpus) or cores, cores // (threads or 1), useful, fit))
    threads = threads or max(1, min(cores // workers, most_threads() or cores))
    if workers * threads > cores:
        log.warning("%d workers of %d threads exceed this machine's %d cores.", workers, threads, cores)
    return Resources(workers, threads, stack, job_has_gpus())
