"""Worker processes that take tasks as their inputs become ready. It serves `run`, and each element of a Slurm array."""

import functools
import logging
import math
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import wait

from prelowd_hpc.launch import hardware
from prelowd_hpc.launch.failures import ending_of
from prelowd_hpc.launch.share import Share, stack_of
from prelowd_hpc.launch.slot import Slot
from prelowd_hpc.study.tasks import Run, Task
from prelowd_hpc.workspace.causes import Cause, Ending
from prelowd_hpc.workspace.claims import Allocation, Claim, claim
from prelowd_hpc.workspace.layout import Workspace
from prelowd_hpc.workspace.state import Stored, look

log = logging.getLogger(__name__)


class Listener:
    """Hears of a pool's progress."""

    def advanced(self, task: Task, share: float) -> None:
        """The task has started, with share 0, or has got further."""

    def ended(self, task: Task, ending: Ending) -> None:
        """The pool is through with the task."""

    def stopping(self, seconds: float) -> None:
        """The workers have been asked to save, and have this long."""


def take(workspace: Workspace, task: Task, seen: int, allocation: Allocation | None) -> Claim | Ending | None:
    """A claim on the task; or how it ended after its first `seen` attempts; or None while another process has it."""
    stored = look(workspace, task)
    if stored.usable:
        return Ending(Cause.DONE)
    if (last := stored.last) and last.number > seen and last.ending and last.ending.cause.needs_a_person:
        return last.ending
    held = claim(stored.folder, allocation)
    if held and look(workspace, task).usable:  # finished between the look and the claim
        held.end(Ending(Cause.DONE))
        return Ending(Cause.DONE)
    return held


class Pool:
    """`seen` holds each task's number of attempts when it was chosen: a failure after those is not repeated here."""

    def __init__(
        self,
        workspace: Workspace,
        share: Share,
        listener: Listener,
        seen: Mapping[str, int],
        allocation: Allocation | None = None,
    ) -> None:
        self.workspace, self._gpus = workspace, hardware.gpus()
        self.share = share.on(self._gpus)
        self.listener, self.seen, self.allocation = listener, seen, allocation
        self.endings: dict[str, Ending] = {}
        self.progressed = False  # whether any work was finished or saved
        self._slots: list[Slot] = []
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
                self._close(slot, Ending(Cause.INTERRUPTED, "stopped before it could save"))

    @property
    def _busy(self) -> list[Slot]:
        return [slot for slot in self._slots if slot.held]

    def _dispatch(self, stops: list[int]) -> None:
        parents = functools.cache(lambda parent: look(self.workspace, parent))
        for task in list(self._waiting.values()):
            if len(self._busy) == self.share.workers or stops:
                return
            if task.id in self._waiting and (first := self._claimed(task, parents)):
                claimed = [(task, first), *self._companions(task, parents)]
                self._idle_slot().start(claimed)
                for one, _ in claimed:
                    self.listener.advanced(one, 0)

    def _companions(self, task: Task, parents: Callable[[Task], Stored]) -> Iterator[tuple[Task, Claim]]:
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

    def _claimed(self, task: Task, parents: Callable[[Task], Stored]) -> Claim | None:
        if any(one.id in self._waiting or any(one.id in slot.held for slot in self._slots) for one in task.inputs):
            return None
        try:
            return self._try_to_claim(task, parents)
        except OSError as error:
            self._end(task, ending_of(error))
            return None

    def _try_to_claim(self, task: Task, parents: Callable[[Task], Stored]) -> Claim | None:
        missing = [parents(parent) for parent in task.inputs if not parents(parent).usable]
        if missing:
            needed = {parent.id for parent in look(self.workspace, task).inputs}
            missing = [parent for parent in missing if parent.task.id in needed]
        if any(parent.last and parent.last.is_alive() for parent in missing):
            return None
        # A parent whose attempt is over may have finished since its folder was listed.
        missing = [parent for parent in missing if not look(self.workspace, parent.task).usable]
        taken = take(self.workspace, task, self.seen.get(task.id, 0), self.allocation)
        if isinstance(taken, Ending):
            self._end(task, taken)
        elif taken and missing:
            blocked = Ending(Cause.BLOCKED, missing[0].task.id)
            taken.end(blocked)
            self._end(task, blocked)
        elif taken or self.allocation:  # an allocation is not spent on waiting for what another process is doing
            del self._waiting[task.id]
            return taken
        return None

    def _idle_slot(self) -> Slot:
        for slot in [slot for slot in self._slots if not (slot.held or slot.is_alive())]:
            slot.close()
            self._slots.remove(slot)
        for slot in self._slots:
            if not slot.held:
                return slot
        gpu = min(self._gpus, key=[slot.gpu for slot in self._slots].count, default=None)
        self._slots.append(Slot(self.workspace, self.share, gpu))
        return self._slots[-1]

    def _collect(self) -> None:
        ready = wait([slot.connection for slot in self._busy], 0.25 if self._waiting or self._busy else 0)
        for slot in self._busy:
            for name, message in slot.receive() if slot.connection in ready else ():
                if isinstance(message, str):
                    log.warning("%s: %s", name, message)
                elif name in slot.held and isinstance(message, Ending):
                    self._hear(slot, name, message)
                elif name in slot.held and not isinstance(message, Ending):
                    self.listener.advanced(slot.held[name][0], message)
            if any(claim.is_lost() for _, claim in slot.held.values()):
                self._close(slot, Ending(Cause.INTERRUPTED, "another process took the task over"))

    def _hear(self, slot: Slot, name: str, ending: Ending) -> None:
        self.progressed |= ending.cause in (Cause.DONE, Cause.INTERRUPTED)
        slot.is_spoilt |= ending.cause not in (Cause.DONE, Cause.DIVERGED)
        if slot.is_spoilt and len(slot.held) == 1:
            slot.close()
        self._release(slot, name, ending)

    def _close(self, slot: Slot, ending: Ending) -> None:
        slot.close()
        for name in list(slot.held):
            self._release(slot, name, ending)

    def _release(self, slot: Slot, name: str, ending: Ending) -> None:
        task, claim = slot.held.pop(name)
        claim.end(ending)
        self._end(task, ending)

    def _end(self, task: Task, ending: Ending) -> None:
        self._waiting.pop(task.id, None)
        self.endings[task.id] = ending
        self.listener.ended(task, ending)
