"""A pool's handle on one worker process."""

import contextlib
import multiprocessing
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from prelowd_hpc.launch import environment, hardware
from prelowd_hpc.launch.failures import ending_of_process, oom_kills
from prelowd_hpc.launch.share import Share
from prelowd_hpc.launch.signals import deferring_signals
from prelowd_hpc.launch.worker import Message, Order
from prelowd_hpc.study.tasks import Task
from prelowd_hpc.version import PACKAGE
from prelowd_hpc.workspace.claims import Claim
from prelowd_hpc.workspace.layout import Workspace


class Slot:
    def __init__(self, workspace: Workspace, share: Share, gpu: str | None) -> None:
        self.workspace, self.gpu, self._needs_gpu = workspace, gpu, share.needs_gpu
        self.held: dict[str, tuple[Task, Claim]] = {}  # by id
        self.is_spoilt = False  # after a failure the process may be in any state
        self._oom_kills_before = 0
        self._scratch = tempfile.TemporaryDirectory(prefix="prelowd-", ignore_cleanup_errors=True)
        self.connection, theirs = multiprocessing.Pipe()
        variables = environment.for_training(share.threads, share.workers, Path(self._scratch.name))
        with deferring_signals():  # Slurm signals the worker too, which would die before it has its handlers
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", "prelowd_hpc.launch.worker", str(theirs.fileno()), str(share.threads)],
                cwd=PACKAGE.parent,  # `-m` looks here first, so the worker runs this very code
                env=variables | hardware.seeing([gpu] if gpu else []),
                stdin=subprocess.DEVNULL,
                stdout=2,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C goes to the pool alone
            )
        theirs.close()

    def start(self, claimed: Sequence[tuple[Task, Claim]]) -> None:
        self.held, self._oom_kills_before = {task.id: (task, claim) for task, claim in claimed}, oom_kills()
        tasks = [task for task, _ in claimed]
        self._send(Order(self.workspace.study, self.workspace.root, tasks, self.gpu is not None, self._needs_gpu))

    def ask_to_stop(self) -> None:
        self._send(None)

    def receive(self) -> list[Message]:
        messages: list[Message] = []
        try:
            while self.connection.poll():
                messages.append(self.connection.recv())
        except (EOFError, OSError):
            ending, self.is_spoilt = ending_of_process(self._process.wait(), self._oom_kills_before), True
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
