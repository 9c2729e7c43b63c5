"""How runs divide what a machine or a job has."""

import logging
import math
from collections.abc import Hashable
from dataclasses import dataclass, replace

from prelowd_hpc.launch import hardware
from prelowd_hpc.study.cost import memory_bytes
from prelowd_hpc.study.tasks import Run, Task

log = logging.getLogger(__name__)

_MOST_IN_A_STACK, _VALUES_OF_A_STACK = 16, 2**24  # in one layer, for all its batches


@dataclass(frozen=True)
class Share:
    workers: int
    threads: int
    stack: int | None = None  # runs that a worker trains together. By default small ones on a GPU, and one on a CPU
    needs_gpu: bool = False  # whether a run that can use none must fail

    def on(self, gpus: list[str]) -> "Share":
        """Workers that cannot share a GPU become one, which stacks their runs."""
        if not gpus or self.workers <= len(gpus) or not hardware.takes_one_process():
            return self
        each = math.ceil(self.workers / len(gpus))
        log.warning("The GPUs take one process each, so %d runs share that process.", each)
        threads = self.threads * self.workers // len(gpus)
        return replace(self, workers=len(gpus), threads=threads, stack=max(each, self.stack or 1))

    def room_for(self, run: Run, has_gpu: bool) -> int:
        """How many runs like this one a worker takes at once."""
        if self.stack or not has_gpu:
            return self.stack or 1
        values = run.training.batch_size * run.training.unroll * math.prod(run.data.grid) * run.model.shared["width"]
        by_memory = hardware.memory() // self.workers // memory_bytes(run)
        return max(1, min(_MOST_IN_A_STACK, _VALUES_OF_A_STACK // values, by_memory))


def stack_of(task: Task) -> Hashable | None:
    """Equal for runs that are worth giving to one worker, and None for a task that goes alone."""
    if not (isinstance(task, Run) and task.config.variant.steps):
        return None
    recipe = (getattr(task.training, key) for key in ("batch_size", "unroll", "loss", "precision"))
    return repr(task.model.identity), task.domain, *recipe


def share_cores(
    tasks: list[Task], workers: int | None = None, threads: int | None = None, stack: int | None = None
) -> Share:
    """By default one worker per GPU, or as many as there are cores, runs and memory for."""
    cores, runs, gpus = hardware.cores(), [task for task in tasks if isinstance(task, Run)], hardware.gpus()
    if workers is None:
        fit = hardware.memory() // max(map(memory_bytes, runs), default=1)
        useful = math.ceil(sum(run.stage == "finetune" for run in runs) / (stack or 1)) or len(tasks)
        workers = max(1, min(len(gpus) or cores, cores // (threads or 1), useful, fit))
    threads = threads or max(1, min(cores // workers, hardware.most_threads() or cores))
    if workers * threads > cores:
        log.warning("%d workers of %d threads exceed this machine's %d cores.", workers, threads, cores)
    return Share(workers, threads, stack, hardware.job_has_gpus())
