"""Worker processes that take tasks as their inputs become ready. It serves `run`, and each element of a Slurm array."""

import contextlib
import functools
import logging
import math
import multiprocessing
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import wait
from pathlib import Path

from prelowd_hpc.experiments.claims import Allocation, Cause, Claim, Outcome, claim
from prelowd_hpc.experiments.local import resources
from prelowd_hpc.experiments.local.failures import oom_kills, outcome_of, outcome_of_process
from prelowd_hpc.experiments.local.resources import Resources, stack_of
from prelowd_hpc.experiments.local.signals import deferring_signals
from prelowd_hpc.experiments.local.worker import Message, WorkOrder
from prelowd_hpc.experiments.study.tasks import Run, Task
from prelowd_hpc.experiments.task_state import TaskState, read_state
from prelowd_hpc.experiments.workspace import Workspace
from prelowd_hpc.version import PACKAGE

log = logging.getLogger(__name__)


class WorkerHandle:
    def __init__(self, workspace: Workspace, share: Resources, gpu: str | None) -> None:
        self.workspace, self.gpu, self._needs_gpu = workspace, gpu, share.needs_gpu
        self.held: dict[str, tuple[Task, Claim]] = {}  # by id
        self.is_spoilt = False  # after a failure the process may be in any state
        self._oom_kills_before = 0
        self._scratch = tempfile.TemporaryDirectory(prefix="prelowd-", ignore_cleanup_errors=True)
        self.connection, theirs = multiprocessing.Pipe()
        variables = resources.training_environment(share.threads, share.workers, Path(self._scratch.name))
        with deferring_signals():  # Slurm signals the worker too, which would die before it has its handlers
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-u",
                    "-m",
                    "prelowd_hpc.experiments.local.worker",
                    str(theirs.fileno()),
                    str(share.threads),
                ],
                cwd=PACKAGE.parent,  # `-m` looks here first, so the worker runs this very code
                env=variables | resources.visible_device_variables([gpu] if gpu else []),
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C goes to the pool alone
            )
        theirs.close()

    def start(self, claimed: Sequence[tuple[Task, Claim]]) -> None:
        self.held, self._oom_kills_before = {task.id: (task, claim) for task, claim in claimed}, oom_kills()
        tasks = [task for task, _ in claimed]
        self._send(WorkOrder(self.workspace.study, self.workspace.root, tasks, self.gpu is not None, self._needs_gpu))

    def ask_to_stop(self) -> None:
        self._send(None)

    def receive(self) -> list[Message]:
        messages: list[Message] = []
        try:
            while self.connection.poll():
                messages.append(self.connection.recv())
        except (EOFError, OSError):
            ending, self.is_spoilt = outcome_of_process(self._process.wait(), self._oom_kills_before), True
            messages += [(name, ending) for name in self.held]
        return messages

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self.connection.close()
        self._scratch.cleanup()

    def _send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # a dead worker shows at the next receive
            self.connection.send(message)


class Listener:
    """Hears of a pool's progress."""

    def advanced(self, task: Task, share: float) -> None:
        """The task has started, with share 0, or has got further."""

    def ended(self, task: Task, ending: Outcome) -> None:
        """The pool is through with the task."""

    def stopping(self, seconds: float) -> None:
        """The workers have been asked to save, and have this long."""


def claim_task(workspace: Workspace, task: Task, seen: int, allocation: Allocation | None) -> Claim | Outcome | None:
    """A claim on the task; or how it ended after its first `seen` attempts; or None while another process has it."""
    stored = read_state(workspace, task)
    if stored.usable:
        return Outcome(Cause.DONE)
    if (last := stored.last) and last.number > seen and last.ending and last.ending.cause.needs_a_person:
        return last.ending
    held = claim(stored.folder, allocation)
    if held and read_state(workspace, task).usable:  # finished between the look and the claim
        held.end(Outcome(Cause.DONE))
        return Outcome(Cause.DONE)
    return held


class Pool:
    """`seen` holds each task's number of attempts when it was chosen: a failure after those is not repeated here."""

    def __init__(
        self,
        workspace: Workspace,
        share: Resources,
        listener: Listener,
        seen: Mapping[str, int],
        allocation: Allocation | None = None,
    ) -> None:
        self.workspace, self._gpus = workspace, resources.visible_gpus()
        self.share = share.on(self._gpus)
        self.listener, self.seen, self.allocation = listener, seen, allocation
        self.endings: dict[str, Outcome] = {}
        self.progressed = False  # whether any work was finished or saved
        self._slots: list[WorkerHandle] = []
        self._waiting: dict[str, Task] = {}

    def run(self, tasks: Sequence[Task], stops: list[int], grace_seconds: float) -> None:
        """Work until all tasks have ended or `stops` fills. Then workers may save, up to a second Ctrl-C."""
        self._waiting = {task.id: task for task in tasks}
        try:
            while (self._waiting or self._busy) and not stops:
                self._dispatch(stops)
                self._collect()
            deadline = time.monotonic() + grace_seconds
            if self._busy:
                self.listener.stopping(grace_seconds)
            for slot in self._busy:
                slot.ask_to_stop()
            while self._busy and time.monotonic() < deadline and stops.count(signal.SIGINT) < 2:
                self._collect()
        finally:
            for slot in self._slots:
                self._close(slot, Outcome(Cause.INTERRUPTED, "stopped before it could save"))

    @property
    def _busy(self) -> list[WorkerHandle]:
        return [slot for slot in self._slots if slot.held]

    def _dispatch(self, stops: list[int]) -> None:
        parents = functools.cache(lambda parent: read_state(self.workspace, parent))
        for task in list(self._waiting.values()):
            if len(self._busy) == self.share.workers or stops:
                return
            if task.id in self._waiting and (first := self._claimed(task, parents)):
                claimed = [(task, first), *self._companions(task, parents)]
                self._idle_slot().start(claimed)
                for one, _ in claimed:
                    self.listener.advanced(one, 0)

    def _companions(self, task: Task, parents: Callable[[Task], TaskState]) -> Iterator[tuple[Task, Claim]]:
        """Runs to train with it, but not so many that other workers would be left without."""
        room = self.share.room_for(task, bool(self._gpus)) if isinstance(task, Run) else 1
        if room == 1 or (kind := stack_of(task)) is None:
            return
        alike = [other for other in self._waiting.values() if other.stage == task.stage and stack_of(other) == kind]
        room = min(room, math.ceil((len(alike) + 1) / (self.share.workers - len(self._busy))))
        for other in alike:
            if room > 1 and (held := self._claimed(other, parents)):
                room -= 1
                yield other, held

    def _claimed(self, task: Task, parents: Callable[[Task], TaskState]) -> Claim | None:
        if any(one.id in self._waiting or any(one.id in slot.held for slot in self._slots) for one in task.inputs):
            return None
        try:
            return self._try_to_claim(task, parents)
        except OSError as error:
            self._end(task, outcome_of(error))
            return None

    def _try_to_claim(self, task: Task, parents: Callable[[Task], TaskState]) -> Claim | None:
        missing = [parents(parent) for parent in task.inputs if not parents(parent).usable]
        if missing:
            needed = {parent.id for parent in read_state(self.workspace, task).inputs}
            missing = [parent for parent in missing if parent.task.id in needed]
        if any(parent.last and parent.last.is_alive() for parent in missing):
            return None
        # A parent whose attempt is over may have finished since its folder was listed.
        missing = [parent for parent in missing if not read_state(self.workspace, parent.task).usable]
        taken = claim_task(self.workspace, task, self.seen.get(task.id, 0), self.allocation)
        if isinstance(taken, Outcome):
            self._end(task, taken)
        elif taken and missing:
            blocked = Outcome(Cause.BLOCKED, missing[0].task.id)
            taken.end(blocked)
            self._end(task, blocked)
        elif taken or self.allocation:  # an allocation is not spent on waiting for what another process is doing
            del self._waiting[task.id]
            return taken
        return None

    def _idle_slot(self) -> WorkerHandle:
        for slot in [slot for slot in self._slots if not (slot.held or slot.is_alive())]:
            slot.close()
            self._slots.remove(slot)
        for slot in self._slots:
            if not slot.held:
                return slot
        gpu = min(self._gpus, key=[slot.gpu for slot in self._slots].count, default=None)
        self._slots.append(WorkerHandle(self.workspace, self.share, gpu))
        return self._slots[-1]

    def _collect(self) -> None:
        ready = wait([slot.connection for slot in self._busy], 0.25 if self._waiting or self._busy else 0)
        for slot in self._busy:
            for name, message in slot.receive() if slot.connection in ready else ():
                if isinstance(message, str):
                    log.warning("%s: %s", name, message)
                elif name in slot.held and isinstance(message, Outcome):
                    self._hear(slot, name, message)
                elif name in slot.held and not isinstance(message, Outcome):
                    self.listener.advanced(slot.held[name][0], message)
            if any(claim.is_lost() for _, claim in slot.held.values()):
                self._close(slot, Outcome(Cause.INTERRUPTED, "another process took the task over"))

    def _hear(self, slot: WorkerHandle, name: str, ending: Outcome) -> None:
        self.progressed |= ending.cause in (Cause.DONE, Cause.INTERRUPTED)
        slot.is_spoilt |= ending.cause not in (Cause.DONE, Cause.DIVERGED)
        if slot.is_spoilt and len(slot.held) == 1:
            slot.close()
        self._release(slot, name, ending)

    def _close(self, slot: WorkerHandle, ending: Outcome) -> None:
        slot.close()
        for name in list(slot.held):
            self._release(slot, name, ending)

    def _release(self, slot: WorkerHandle, name: str, ending: Outcome) -> None:
        task, claim = slot.held.pop(name)
        claim.end(ending)
        self._end(task, ending)

    def _end(self, task: Task, ending: Outcome) -> None:
        self._waiting.pop(task.id, None)
        self.endings[task.id] = ending
        self.listener.ended(task, ending)
