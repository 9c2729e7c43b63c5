"""A pool of worker processes that take tasks as their inputs become ready.

It serves `prelowd run`, and each element of a Slurm array.
"""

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

from prelowd_hpc.experiments.claims import (
    Allocation,
    Cause,
    Claim,
    Outcome,
    claim,
    oom_kills,
    outcome_of,
    outcome_of_process,
)
from prelowd_hpc.experiments.local.resources import (
    Resources,
    stacking_key,
    training_environment,
    visible_device_variables,
    visible_gpus,
)
from prelowd_hpc.experiments.local.signals import blocking_stop_signals
from prelowd_hpc.experiments.local.worker import Message, WorkOrder
from prelowd_hpc.experiments.study.tasks import Run, Task
from prelowd_hpc.experiments.task_state import TaskState, read_state
from prelowd_hpc.experiments.workspace import Workspace
from prelowd_hpc.version import PACKAGE

log = logging.getLogger(__name__)


class WorkerHandle:
    """Starts a worker process, on one `gpu` or none, and talks to it through a pipe."""

    def __init__(self, workspace: Workspace, resources: Resources, gpu: str | None) -> None:
        self.workspace, self.gpu, self._needs_gpu = workspace, gpu, resources.needs_gpu
        self.held: dict[str, tuple[Task, Claim]] = {}  # by id
        self.must_restart = False  # after a failure the process may be in any state
        self._oom_kills_before = 0
        self._scratch = tempfile.TemporaryDirectory(prefix="prelowd-", ignore_cleanup_errors=True)
        self.connection, theirs = multiprocessing.Pipe()
        variables = training_environment(resources.threads, resources.workers, Path(self._scratch.name))
        with blocking_stop_signals():  # Slurm signals the worker too, which would die before it has its handlers
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-u",
                    "-m",
                    "prelowd_hpc.experiments.local.worker",
                    str(theirs.fileno()),
                    str(resources.threads),
                ],
                cwd=PACKAGE.parent,  # `-m` looks here first, so the worker runs this very code
                env=variables | visible_device_variables([gpu] if gpu else []),
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C goes to the pool alone
            )
        theirs.close()

    def start(self, claimed: Sequence[tuple[Task, Claim]]) -> None:
        """Give the worker one task, or several runs to train together, each with the pool's claim on it."""
        self.held, self._oom_kills_before = {task.id: (task, claim) for task, claim in claimed}, oom_kills()
        tasks = [task for task, _ in claimed]
        self._send(WorkOrder(self.workspace.study, self.workspace.root, tasks, self.gpu is not None, self._needs_gpu))

    def ask_to_stop(self) -> None:
        self._send(None)

    def receive(self) -> list[Message]:
        """The messages that are waiting. If the worker has died, each of its tasks gets an outcome that says how."""
        messages: list[Message] = []
        try:
            while self.connection.poll():
                messages.append(self.connection.recv())
        except (EOFError, OSError):
            ending, self.must_restart = outcome_of_process(self._process.wait(), self._oom_kills_before), True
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


class ProgressListener:
    """Callbacks for a display of a pool's progress. These do nothing."""

    def advanced(self, task: Task, fraction: float) -> None:
        """This fraction of the task is done. It is 0 when the task starts."""

    def ended(self, task: Task, ending: Outcome) -> None:
        """The task has finished, failed or been interrupted."""

    def stopping(self, seconds: float) -> None:
        """The workers have been asked to save, and have this long."""


def claim_task(workspace: Workspace, task: Task, seen: int, allocation: Allocation | None) -> Claim | Outcome | None:
    """Try to claim a task.

    Args:
        workspace: Holds its folder.
        task: What to claim.
        seen: Its number of attempts when it was chosen. A later failure that needs the user is not repeated.
        allocation: The Slurm job that this process runs in, if any.

    Returns:
        The claim; or the task's outcome if it need not or must not run; or None while another process has it.
    """
    stored = read_state(workspace, task)
    if stored.usable:
        return Outcome(Cause.DONE)
    if (last := stored.last) and last.number > seen and last.ending and last.ending.cause.needs_user:
        return last.ending
    held = claim(stored.folder, allocation)
    if held and read_state(workspace, task).usable:  # finished between the look and the claim
        held.end(Outcome(Cause.DONE))
        return Outcome(Cause.DONE)
    return held


class Pool:
    """Runs tasks in worker processes, each task once its inputs are there.

    Args:
        workspace: The study and its folder.
        resources: The number of workers and their threads.
        listener: Is told of progress.
        seen: By task id, its number of attempts when it was chosen; see `claim_task`.
        allocation: The Slurm job that the pool runs in, if any.

    Attributes:
        endings: By id, the outcome of each task that has ended.
    """

    def __init__(
        self,
        workspace: Workspace,
        resources: Resources,
        listener: ProgressListener,
        seen: Mapping[str, int],
        allocation: Allocation | None = None,
    ) -> None:
        self.workspace, self._gpus = workspace, visible_gpus()
        self.resources = resources.for_gpus(self._gpus)
        self.listener, self.seen, self.allocation = listener, seen, allocation
        self.endings: dict[str, Outcome] = {}
        self.progressed = False  # whether any work was finished or saved
        self._workers: list[WorkerHandle] = []
        self._waiting: dict[str, Task] = {}

    def run(self, tasks: Sequence[Task], stops: list[int], grace_seconds: float) -> None:
        """Work until all tasks have ended, or until a signal is appended to `stops`.

        After a signal the workers get `grace_seconds` to save their checkpoints. A second Ctrl-C kills them at once.
        """
        self._waiting = {task.id: task for task in tasks}
        try:
            while (self._waiting or self._busy) and not stops:
                self._dispatch(stops)
                self._collect()
            deadline = time.monotonic() + grace_seconds
            if self._busy:
                self.listener.stopping(grace_seconds)
            for worker in self._busy:
                worker.ask_to_stop()
            while self._busy and time.monotonic() < deadline and stops.count(signal.SIGINT) < 2:
                self._collect()
        finally:
            for worker in self._workers:
                self._close(worker, Outcome(Cause.INTERRUPTED, "stopped before it could save"))

    @property
    def _busy(self) -> list[WorkerHandle]:
        return [worker for worker in self._workers if worker.held]

    def _dispatch(self, stops: list[int]) -> None:
        """Give each idle worker the next task that is ready."""
        parents = functools.cache(lambda parent: read_state(self.workspace, parent))
        for task in list(self._waiting.values()):
            if len(self._busy) == self.resources.workers or stops:
                return
            if task.id in self._waiting and (first := self._claimed(task, parents)):
                claimed = [(task, first), *self._stack_mates(task, parents)]
                self._idle_worker().start(claimed)
                for one, _ in claimed:
                    self.listener.advanced(one, 0)

    def _stack_mates(self, task: Task, parents: Callable[[Task], TaskState]) -> Iterator[tuple[Task, Claim]]:
        """Claim further runs to train together with `task`, leaving enough for the other idle workers."""
        room = self.resources.stack_size(task, bool(self._gpus)) if isinstance(task, Run) else 1
        if room == 1 or (kind := stacking_key(task)) is None:
            return
        alike = [other for other in self._waiting.values() if other.stage == task.stage and stacking_key(other) == kind]
        room = min(room, math.ceil((len(alike) + 1) / (self.resources.workers - len(self._busy))))
        for other in alike:
            if room > 1 and (held := self._claimed(other, parents)):
                room -= 1
                yield other, held

    def _claimed(self, task: Task, parents: Callable[[Task], TaskState]) -> Claim | None:
        """Claim the task, unless one of its inputs is still waiting or running in this pool."""
        if any(
            one.id in self._waiting or any(one.id in worker.held for worker in self._workers) for one in task.inputs
        ):
            return None
        try:
            return self._try_to_claim(task, parents)
        except OSError as error:
            self._end(task, outcome_of(error))
            return None

    def _try_to_claim(self, task: Task, parents: Callable[[Task], TaskState]) -> Claim | None:
        """Claim the task if its inputs are usable. If one is missing and nobody is making it, the task is blocked."""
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

    def _idle_worker(self) -> WorkerHandle:
        """A worker without a task. If there is none, one is started on the least used GPU."""
        for worker in [worker for worker in self._workers if not (worker.held or worker.is_alive())]:
            worker.close()
            self._workers.remove(worker)
        for worker in self._workers:
            if not worker.held:
                return worker
        gpu = min(self._gpus, key=[worker.gpu for worker in self._workers].count, default=None)
        self._workers.append(WorkerHandle(self.workspace, self.resources, gpu))
        return self._workers[-1]

    def _collect(self) -> None:
        """Wait briefly for the workers' messages, and handle them."""
        ready = wait([worker.connection for worker in self._busy], 0.25 if self._waiting or self._busy else 0)
        for worker in self._busy:
            for name, message in worker.receive() if worker.connection in ready else ():
                if isinstance(message, str):
                    log.warning("%s: %s", name, message)
                elif name in worker.held and isinstance(message, Outcome):
                    self._on_outcome(worker, name, message)
                elif name in worker.held and not isinstance(message, Outcome):
                    self.listener.advanced(worker.held[name][0], message)
            if any(claim.is_lost() for _, claim in worker.held.values()):
                self._close(worker, Outcome(Cause.INTERRUPTED, "another process took the task over"))

    def _on_outcome(self, worker: WorkerHandle, name: str, ending: Outcome) -> None:
        self.progressed |= ending.cause in (Cause.DONE, Cause.INTERRUPTED)
        worker.must_restart |= ending.cause not in (Cause.DONE, Cause.DIVERGED)
        if worker.must_restart and len(worker.held) == 1:
            worker.close()
        self._release(worker, name, ending)

    def _close(self, worker: WorkerHandle, ending: Outcome) -> None:
        worker.close()
        for name in list(worker.held):
            self._release(worker, name, ending)

    def _release(self, worker: WorkerHandle, name: str, ending: Outcome) -> None:
        task, claim = worker.held.pop(name)
        claim.end(ending)
        self._end(task, ending)

    def _end(self, task: Task, ending: Outcome) -> None:
        self._waiting.pop(task.id, None)
        self.endings[task.id] = ending
        self.listener.ended(task, ending)
