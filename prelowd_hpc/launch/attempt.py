"""Doing a task in this process, with all its output in the task's log."""

import gc
import logging
import os
import socket

from prelowd_hpc.errors import PrelowdError
from prelowd_hpc.study.tasks import Adoption, DataTask, Run, Task
from prelowd_hpc.workspace.layout import LOG, Workspace
from prelowd_hpc.workspace.pace import KeepGoing

log = logging.getLogger("prelowd_hpc")


def log_with_times() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    log.setLevel(logging.INFO)


def open_log(workspace: Workspace, task: Task) -> int:
    """A descriptor, to which all output goes from now on."""
    descriptor = os.open(workspace.folder(task) / LOG, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    write_to(descriptor)
    log.info("Starting %s in process %d on %s.", task.id, os.getpid(), socket.gethostname())
    return descriptor


def write_to(descriptor: int) -> None:
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)


def prepare_to_train(threads: int, has_gpu: bool, needs_gpu: bool) -> None:
    gc.set_threshold(50_000)  # at the default, a fifth of torch's import goes into looking for garbage
    from prelowd_hpc.models.gpus import obstacle
    from prelowd_hpc.models.machine import prepare_process

    prepare_process(threads)
    if (has_gpu or needs_gpu) and (reason := obstacle()):
        if needs_gpu:
            raise PrelowdError(f"The job asked for a GPU, but {reason}")
        log.warning("The GPU is of no use: %s", reason)


def do(workspace: Workspace, task: Task, keep_going: KeepGoing) -> None:
    if isinstance(task, DataTask):
        from prelowd_hpc.data.generate import generate
        from prelowd_hpc.data.world import World

        generate(task, workspace.folder(task), World(), keep_going)
    elif isinstance(task, Adoption):
        from prelowd_hpc.training.adopt import adopt

        adopt(task, workspace.folder(task))
    else:
        from prelowd_hpc.training.run import execute

        assert isinstance(task, Run)
        execute(workspace, task, keep_going)
