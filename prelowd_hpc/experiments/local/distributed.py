"""Doing tasks one after another with several ranks on each run. The first rank claims them, and tells the others."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from prelowd_hpc.errors import DivergedError, StopRequested
from prelowd_hpc.experiments.claims import Allocation, Cause, Claim, Outcome, read_attempts, record_ending
from prelowd_hpc.experiments.local import resources
from prelowd_hpc.experiments.local.failures import outcome_of
from prelowd_hpc.experiments.local.pool import Listener, claim_task
from prelowd_hpc.experiments.local.worker import open_log, prepare_to_train, run_task, write_to
from prelowd_hpc.experiments.study.tasks import Run, Task
from prelowd_hpc.experiments.task_state import read_state
from prelowd_hpc.experiments.workspace import Workspace
from prelowd_hpc.hardware import host

if TYPE_CHECKING:
    from prelowd_hpc.hardware.process_group import ProcessGroup

log = logging.getLogger("prelowd_hpc")


def is_launched() -> bool:
    """Whether this is one of several processes that torchrun has started."""
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1


def threads_of_each() -> int:
    cores = max(1, host.available_cores() // int(os.environ["LOCAL_WORLD_SIZE"]))
    return min(cores, host.most_threads() or cores)


@contextlib.contextmanager
def joined(threads: int, needs_gpu: bool) -> Iterator["ProcessGroup"]:
    """Entered by every rank, before torch is imported. Ranks that still wait at the end are sent home."""
    with tempfile.TemporaryDirectory(prefix="prelowd-", ignore_cleanup_errors=True) as scratch:
        os.environ |= resources.training_environment(threads, int(os.environ["LOCAL_WORLD_SIZE"]), Path(scratch))
        os.environ |= resources.visible_device_variables(resources.visible_gpus())
        prepare_to_train(threads, bool(resources.visible_gpus()), needs_gpu)
        from prelowd_hpc.hardware.process_group import init_process_group

        team = init_process_group()
        try:
            yield team
        finally:
            if team.is_root:
                team.broadcast(None)


def follow(team: "ProcessGroup", stops: list[int]) -> None:
    log.setLevel(logging.WARNING)
    while order := team.broadcast(None):
        study, root, run = order
        _attempt(Workspace(study, root), run, team, lambda share: not stops)


class DistributedRunner:
    """Like a Pool, on the first rank."""

    def __init__(
        self,
        workspace: Workspace,
        team: "ProcessGroup",
        listener: Listener,
        seen: Mapping[str, int],
        allocation: Allocation | None = None,
    ) -> None:
        self.workspace, self.team, self.listener = workspace, team, listener
        self.seen, self.allocation = seen, allocation
        self.endings: dict[str, Outcome] = {}
        self.progressed = False

    def run(self, tasks: Sequence[Task], stops: list[int], grace_seconds: float) -> None:
        """Tasks come after their inputs. One that another process has, or waits for, is left out."""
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
                ending = Outcome(Cause.BLOCKED, missing[0].task.id) if missing else self._do(task, taken, stops)
                taken.end(ending)
            if isinstance(ending, Outcome):
                self.endings[task.id] = ending
                self.listener.ended(task, ending)

    def _do(self, task: Task, claim: Claim, stops: list[int]) -> Outcome:
        def keep_going(share: float) -> bool:
            if claim.is_lost():
                os._exit(1)  # the launcher ends the other ranks
            return not stops

        from prelowd_hpc.hardware.process_group import SINGLE_PROCESS

        self.listener.advanced(task, 0)
        team = self.team if isinstance(task, Run) and task.config.variant.steps else SINGLE_PROCESS
        with _logging_to(self.workspace, task):
            team.broadcast((self.workspace.study, self.workspace.root, task))
            ending = _attempt(self.workspace, task, team, keep_going)
        self.progressed |= ending.cause in (Cause.DONE, Cause.INTERRUPTED)
        return ending


@contextlib.contextmanager
def _logging_to(workspace: Workspace, task: Task) -> Iterator[None]:
    output, errors = os.dup(1), os.dup(2)
    try:
        os.close(open_log(workspace, task))
        yield
    finally:
        write_to(errors)
        os.dup2(output, 1)
        os.close(output)
        os.close(errors)


def _attempt(workspace: Workspace, task: Task, team: "ProcessGroup", keep_going: Callable[[float], bool]) -> Outcome:
    """All ranks stop or diverge together. Any other failure leaves them out of step, and so ends them all."""
    from prelowd_hpc.experiments.stages.run import execute

    try:
        execute(workspace, task, keep_going, team) if isinstance(task, Run) else run_task(workspace, task, keep_going)
    except (StopRequested, DivergedError) as error:
        return outcome_of(error) if team.is_root else Outcome(Cause.INTERRUPTED)
    except Exception as error:
        ending = outcome_of(error)
        if team.size == 1:
            return ending
        try:
            last = read_attempts(folder := workspace.folder(task))[-1]
            if last.ending is None:
                detail = f"rank {team.rank}: {ending.detail}"
                record_ending(folder, last, last.allocation, Outcome(ending.cause, detail))
        finally:
            os._exit(1)
    return Outcome(Cause.DONE)
