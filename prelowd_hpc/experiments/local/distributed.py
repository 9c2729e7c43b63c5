"""Data-parallel training: tasks run one after another, with all ranks on each run.

The first rank claims the tasks and broadcasts each run to the others.
"""

import contextlib
import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from prelowd_hpc.errors import DivergedError, StopRequested
from prelowd_hpc.experiments.claims import Allocation, Cause, Claim, Outcome, outcome_of, read_attempts, record_ending
from prelowd_hpc.experiments.local import resources
from prelowd_hpc.experiments.local.pool import ProgressListener, claim_task
from prelowd_hpc.experiments.local.worker import open_log, prepare_to_train, redirect_output, run_task
from prelowd_hpc.experiments.study.tasks import Run, Task
from prelowd_hpc.experiments.task_state import read_state
from prelowd_hpc.experiments.workspace import Workspace
from prelowd_hpc.hardware import host

if TYPE_CHECKING:
    from prelowd_hpc.hardware.process_group import ProcessGroup

log = logging.getLogger("prelowd_hpc")


def is_under_torchrun() -> bool:
    """Whether this is one of several processes that torchrun has started."""
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1


def threads_per_rank() -> int:
    """This node's cores, divided among its ranks."""
    cores = max(1, host.available_cores() // int(os.environ["LOCAL_WORLD_SIZE"]))
    return min(cores, host.most_threads() or cores)


@contextlib.contextmanager
def join_process_group(threads: int, needs_gpu: bool) -> Iterator["ProcessGroup"]:
    """Set up this rank and yield the process group. Every rank enters it, before torch is imported.

    When the first rank leaves, it tells the others to return from `follow`.
    """
    with tempfile.TemporaryDirectory(prefix="prelowd-", ignore_cleanup_errors=True) as scratch:
        os.environ |= resources.training_environment(threads, int(os.environ["LOCAL_WORLD_SIZE"]), Path(scratch))
        os.environ |= resources.visible_device_variables(resources.visible_gpus())
        prepare_to_train(threads, bool(resources.visible_gpus()), needs_gpu)
        from prelowd_hpc.hardware.process_group import init_process_group

        process_group = init_process_group()
        try:
            yield process_group
        finally:
            if process_group.is_root:
                process_group.broadcast(None)


def follow(process_group: "ProcessGroup", stops: list[int]) -> None:
    """On every rank but the first: help to train each run that the first rank broadcasts, until it sends None."""
    log.setLevel(logging.WARNING)
    while order := process_group.broadcast(None):
        study, root, run = order
        _attempt(Workspace(study, root), run, process_group, lambda fraction: not stops)


class DistributedRunner:
    """Takes the place of a `Pool` on the first rank, with the same arguments but for the process group."""

    def __init__(
        self,
        workspace: Workspace,
        process_group: "ProcessGroup",
        listener: ProgressListener,
        seen: Mapping[str, int],
        allocation: Allocation | None = None,
    ) -> None:
        self.workspace, self.process_group, self.listener = workspace, process_group, listener
        self.seen, self.allocation = seen, allocation
        self.endings: dict[str, Outcome] = {}
        self.progressed = False

    def run(self, tasks: Sequence[Task], stops: list[int], grace_seconds: float) -> None:
        """Run the tasks in order. One is skipped if another process is working on it or on one of its inputs."""
        for task in tasks:
            if stops:
                return
            missing = [
                one
                for parent in read_state(self.workspace, task).inputs
                if not (one := read_state(self.workspace, parent)).usable
            ]
            if any(parent.last and parent.last.is_alive() for parent in missing):
                continue
            ending = taken = claim_task(self.workspace, task, self.seen.get(task.id, 0), self.allocation)
            if isinstance(taken, Claim):
                ending = (
                    Outcome(Cause.BLOCKED, missing[0].task.id) if missing else self._run_claimed(task, taken, stops)
                )
                taken.end(ending)
            if isinstance(ending, Outcome):
                self.endings[task.id] = ending
                self.listener.ended(task, ending)

    def _run_claimed(self, task: Task, claim: Claim, stops: list[int]) -> Outcome:
        def keep_going(fraction: float) -> bool:
            if claim.is_lost():
                os._exit(1)  # the launcher ends the other ranks
            return not stops

        from prelowd_hpc.hardware.process_group import SINGLE_PROCESS

        self.listener.advanced(task, 0)
        process_group = self.process_group if isinstance(task, Run) and task.config.variant.steps else SINGLE_PROCESS
        with _logging_to(self.workspace, task):
            process_group.broadcast((self.workspace.study, self.workspace.root, task))
            ending = _attempt(self.workspace, task, process_group, keep_going)
        self.progressed |= ending.cause in (Cause.DONE, Cause.INTERRUPTED)
        return ending


@contextlib.contextmanager
def _logging_to(workspace: Workspace, task: Task) -> Iterator[None]:
    output, errors = os.dup(1), os.dup(2)
    try:
        os.close(open_log(workspace, task))
        yield
    finally:
        redirect_output(errors)
        os.dup2(output, 1)
        os.close(output)
        os.close(errors)


def _attempt(
    workspace: Workspace, task: Task, process_group: "ProcessGroup", keep_going: Callable[[float], bool]
) -> Outcome:
    """Do this rank's part of a task, and return the outcome.

    All ranks stop or diverge together. Any other failure would leave the rest waiting, so it ends the process.
    """
    from prelowd_hpc.experiments.stages.run import execute

    try:
        execute(workspace, task, keep_going, process_group) if isinstance(task, Run) else run_task(
            workspace, task, keep_going
        )
    except (StopRequested, DivergedError) as error:
        return outcome_of(error) if process_group.is_root else Outcome(Cause.INTERRUPTED)
    except Exception as error:
        ending = outcome_of(error)
        if process_group.size == 1:
            return ending
        try:
            last = read_attempts(folder := workspace.folder(task))[-1]
            if last.ending is None:
                detail = f"rank {process_group.rank}: {ending.detail}"
                record_ending(folder, last, last.allocation, Outcome(ending.cause, detail))
        finally:
            os._exit(1)
    return Outcome(Cause.DONE)
