"""The worker process of a pool. It runs tasks one after another, so they share start-up and compiled code.

It receives a `WorkOrder`, or None to stop the current one. For each task it sends back the fraction that is done,
warnings, and finally an `Outcome`.
"""

import contextlib
import functools
import gc
import logging
import os
import queue
import shutil
import socket
import sys
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from prelowd_hpc.errors import PrelowdError
from prelowd_hpc.experiments.claims import Cause, Outcome, outcome_of
from prelowd_hpc.experiments.local.signals import catching_stop_signals, unblock_stop_signals
from prelowd_hpc.experiments.study.schema import Study
from prelowd_hpc.experiments.study.tasks import DataTask, ModelImport, Run, Task
from prelowd_hpc.experiments.workspace import LOG, Workspace
from prelowd_hpc.training.checkpoints import KeepGoing

log = logging.getLogger("prelowd_hpc")


def log_with_times() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    log.setLevel(logging.INFO)


def open_log(workspace: Workspace, task: Task) -> int:
    """Redirect this process's output to the task's log.txt, and return that file's descriptor."""
    descriptor = os.open(workspace.folder(task) / LOG, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    redirect_output(descriptor)
    log.info("Starting %s in process %d on %s.", task.id, os.getpid(), socket.gethostname())
    return descriptor


def redirect_output(descriptor: int) -> None:
    """Send standard output and standard error, also of C libraries, to this file descriptor."""
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)


def prepare_to_train(threads: int, has_gpu: bool, needs_gpu: bool) -> None:
    """Import torch and set its threads. An unusable GPU is an error with `needs_gpu`, and otherwise a warning."""
    gc.set_threshold(50_000)  # at the default, a fifth of torch's import goes into looking for garbage
    from prelowd_hpc.hardware.devices import prepare_process, why_gpu_is_unusable

    prepare_process(threads)
    if (has_gpu or needs_gpu) and (reason := why_gpu_is_unusable()):
        if needs_gpu:
            raise PrelowdError(f"The job asked for a GPU, but {reason}")
        log.warning("The GPU cannot be used: %s", reason)


def run_task(workspace: Workspace, task: Task, keep_going: KeepGoing) -> None:
    """Do one task of any kind in this process. The caller holds its claim."""
    if isinstance(task, DataTask):
        from prelowd_hpc.experiments.stages.generate import generate
        from prelowd_hpc.experiments.stages.mpi import MPIWorld

        generate(task, workspace.folder(task), MPIWorld(), keep_going)
    elif isinstance(task, ModelImport):
        from prelowd_hpc.experiments.stages.run import import_model

        import_model(task, workspace.folder(task))
    else:
        from prelowd_hpc.experiments.stages.run import execute

        assert isinstance(task, Run)
        execute(workspace, task, keep_going)


Message = tuple[str, float | str | Outcome]  # a task's id, with the fraction done, a warning or its outcome


class WorkOrder(NamedTuple):
    """What the pool sends a worker to do."""

    study: Study
    root: Path
    tasks: list[Task]  # several only if they are runs that train together
    has_gpu: bool
    needs_gpu: bool


class _Worker(logging.Handler):
    """Carries out work orders. It is a logging handler too, in order to pass warnings on to the pool."""

    def __init__(self, connection: Connection, threads: int, stops: list[int]) -> None:
        super().__init__()
        self.connection, self.threads, self.stops = connection, threads, stops
        self.orders: queue.Queue[WorkOrder] = queue.Queue()
        self._logs: dict[str, int] = {}  # of the tasks that have not ended
        self._reported: dict[str, float] = {}
        self._current = ""
        self._is_prepared = False

    def listen(self) -> None:
        """Receive orders and requests to stop, in a thread. The process exits when the pool has gone."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                if (order := self.connection.recv()) is None:
                    self.stops.append(0)
                else:
                    self.stops.clear()
                    self.orders.put(order)
        if cache := os.environ.get("PRELOWD_CACHE"):
            shutil.rmtree(Path(cache).parent, ignore_errors=True)
        os._exit(0)  # the pool has gone, and its claims with it

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING:
            self.connection.send((self._current, record.getMessage()))

    def run_order(self, order: WorkOrder) -> None:
        workspace, self._reported = Workspace(order.study, order.root), {}
        for task in order.tasks:
            try:
                self._current = task.id
                self._logs[task.id] = open_log(workspace, task)
                if isinstance(task, Run) and not self._is_prepared:
                    prepare_to_train(self.threads, order.has_gpu, order.needs_gpu)
                    self._is_prepared = True
            except Exception as error:
                self._fail(task, error)
        if len(runs := [task for task in order.tasks if isinstance(task, Run) and task.id in self._logs]) > 1:
            from prelowd_hpc.experiments.stages.stacked import StackedTraining

            StackedTraining(workspace, self._keep_going, self._switch_log, self._fail).train(runs)
        for task in (task for task in order.tasks if task.id in self._logs):
            self._switch_log(task)
            try:
                run_task(workspace, task, functools.partial(self._keep_going, task))
            except Exception as error:
                self._fail(task, error)
            else:
                self._end(task, Outcome(Cause.DONE))

    def _switch_log(self, task: Task) -> None:
        if task.id != self._current:
            self._current = task.id
            redirect_output(self._logs[task.id])

    def _keep_going(self, task: Task, fraction: float) -> bool:
        if time.monotonic() - self._reported.get(task.id, 0) > 0.5:
            self.connection.send((task.id, fraction))
            self._reported[task.id] = time.monotonic()
        return not self.stops

    def _fail(self, task: Task, error: Exception) -> None:
        self._end(task, outcome_of(error))

    def _end(self, task: Task, ending: Outcome) -> None:
        if task.id in self._logs:
            os.close(self._logs.pop(task.id))
        self.connection.send((task.id, ending))


def main(descriptor: int, threads: int) -> None:
    """Carry out the pool's work orders, which arrive on the pipe `descriptor`, until the pool has gone."""
    log_with_times()
    with catching_stop_signals() as stops:
        unblock_stop_signals()
        process = _Worker(Connection(descriptor), threads, stops)
        log.addHandler(process)
        threading.Thread(target=process.listen, daemon=True).start()
        while True:
            process.run_order(process.orders.get())


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
