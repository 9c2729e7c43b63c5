"""The worker process of a pool. It takes orders one after another, so they share start-up and compiled code.

It receives an Order, or None to stop the present one. Of each task it sends shares of progress, warnings and an Ending.
"""

import contextlib
import functools
import logging
import os
import queue
import shutil
import sys
import threading
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from prelowd_hpc.launch.attempt import do, log_with_times, open_log, prepare_to_train, write_to
from prelowd_hpc.launch.failures import ending_of
from prelowd_hpc.launch.signals import admit_signals, noting_signals
from prelowd_hpc.study.schema import Study
from prelowd_hpc.study.tasks import Run, Task
from prelowd_hpc.workspace.causes import Cause, Ending
from prelowd_hpc.workspace.layout import Workspace

log = logging.getLogger("prelowd_hpc")

Message = tuple[str, float | str | Ending]  # with the id of its task


class Order(NamedTuple):
    study: Study
    root: Path
    tasks: list[Task]  # several only if they are runs that train together
    has_gpu: bool
    needs_gpu: bool


class _Process(logging.Handler):
    def __init__(self, connection: Connection, threads: int, stops: list[int]) -> None:
        super().__init__()
        self.connection, self.threads, self.stops = connection, threads, stops
        self.orders: queue.Queue[Order] = queue.Queue()
        self._logs: dict[str, int] = {}  # of the tasks that have not ended
        self._reported: dict[str, float] = {}
        self._present = ""
        self._is_prepared = False

    def listen(self) -> None:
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
            self.connection.send((self._present, record.getMessage()))

    def obey(self, order: Order) -> None:
        workspace, self._reported = Workspace(order.study, order.root), {}
        for task in order.tasks:
            try:
                self._present = task.id
                self._logs[task.id] = open_log(workspace, task)
                if isinstance(task, Run) and not self._is_prepared:
                    prepare_to_train(self.threads, order.has_gpu, order.needs_gpu)
                    self._is_prepared = True
            except Exception as error:
                self._fail(task, error)
        if len(runs := [task for task in order.tasks if isinstance(task, Run) and task.id in self._logs]) > 1:
            from prelowd_hpc.training.together import Together

            Together(workspace, self._keep_going, self._attend, self._fail).train(runs)
        for task in (task for task in order.tasks if task.id in self._logs):
            self._attend(task)
            try:
                do(workspace, task, functools.partial(self._keep_going, task))
            except Exception as error:
                self._fail(task, error)
            else:
                self._end(task, Ending(Cause.DONE))

    def _attend(self, task: Task) -> None:
        if task.id != self._present:
            self._present = task.id
            write_to(self._logs[task.id])

    def _keep_going(self, task: Task, share: float) -> bool:
        if time.monotonic() - self._reported.get(task.id, 0) > 0.5:
            self.connection.send((task.id, share))
            self._reported[task.id] = time.monotonic()
        return not self.stops

    def _fail(self, task: Task, error: Exception) -> None:
        self._end(task, ending_of(error))

    def _end(self, task: Task, ending: Ending) -> None:
        if task.id in self._logs:
            os.close(self._logs.pop(task.id))
        self.connection.send((task.id, ending))


def main(descriptor: int, threads: int) -> None:
    log_with_times()
    with noting_signals() as stops:
        admit_signals()
        process = _Process(Connection(descriptor), threads, stops)
        log.addHandler(process)
        threading.Thread(target=process.listen, daemon=True).start()
        while True:
            process.obey(process.orders.get())


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
