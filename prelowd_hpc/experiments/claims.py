"""One worker per task, without locks, and how each attempt ended.

A task's folder holds one file per attempt. To claim the task is to create the next attempt's file, which only one
process can do, and may be tried only when the last attempt is over. An owner that finds a later file has lost the task.
"""

import contextlib
import functools
import os
import re
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from enum import Enum
from pathlib import Path
from typing import NamedTuple

import psutil

from prelowd_hpc.errors import DamagedError, PrelowdError
from prelowd_hpc.io.files import names_in
from prelowd_hpc.io.records import read_record, write_record


class Cause(str, Enum):
    DONE = "done"
    INTERRUPTED = "interrupted"
    BLOCKED = "blocked by a parent"
    OUT_OF_MEMORY = "out of memory (host)"
    GPU_OUT_OF_MEMORY = "out of memory (GPU)"
    TIME_LIMIT = "time limit"
    NODE_FAILURE = "node failure"
    PREEMPTED = "preempted"
    CANCELLED = "cancelled"
    KILLED = "killed"
    DIVERGED = "diverged"
    DAMAGED = "damaged file"
    FILE_SYSTEM = "file system error"
    EXCEPTION = "exception"

    @property
    def is_failure(self) -> bool:
        return self not in (Cause.DONE, Cause.INTERRUPTED, Cause.BLOCKED)

    @property
    def uses_an_attempt(self) -> bool:
        """Whether it counts towards a profile's limits.attempts."""
        return self.is_failure and self is not Cause.CANCELLED

    @property
    def needs_a_person(self) -> bool:
        """Whether an unattended retry would fail the same way, or undo what the user did."""
        return self in (Cause.DIVERGED, Cause.EXCEPTION, Cause.CANCELLED)


class Outcome(NamedTuple):
    cause: Cause
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.cause.value}: {self.detail}" if self.detail else self.cause.value


HEARTBEAT_SECONDS = 15
SILENCE_SECONDS = 180  # covers NFS attribute caches, which last up to a minute

_held: set[Path] = set()  # the attempts that this process is making


@dataclass(frozen=True)
class Allocation:
    """The Slurm job that an attempt ran in."""

    job_name: str
    job_id: str
    minutes: int
    memory_gb: float

    @property
    def element(self) -> int:
        return int(self.job_id.partition("_")[2] or 0)


@dataclass(frozen=True)
class Attempt:
    path: Path
    host: str = ""
    pid: int = 0
    process_start: float = 0
    started: float = 0
    allocation: Allocation | None = None
    ending: Outcome | None = None

    @property
    def number(self) -> int:
        return int(self.path.stem.rpartition("-")[2])

    @property
    def on_this_host(self) -> bool:
        return self.host == _host()

    def is_alive(self) -> bool:
        if self.ending:
            return False
        if not self.on_this_host:
            return time.time() - self.path.stat().st_mtime < SILENCE_SECONDS
        if self.pid == os.getpid():  # on a full disk this process may have failed to write the ending
            return self.path in _held
        try:
            process = psutil.Process(self.pid)
            return abs(process.create_time() - self.process_start) < 5 and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    def write(self, *, exclusive: bool = False) -> None:
        values = asdict(self)
        del values["path"]
        write_record(self.path, values, exclusive=exclusive)


def read_attempts(folder: Path, names: Iterable[str] | None = None) -> list[Attempt]:
    """Oldest first. `names` saves listing the folder again."""
    listed = names_in(folder) if names is None else names
    attempts = [_read(folder / name) for name in listed if re.fullmatch(r"attempt-\d+\.json", name)]
    return sorted(attempts, key=lambda attempt: attempt.number)


def _read(path: Path) -> Attempt:
    try:
        values = read_record(path)
    except DamagedError as error:
        return Attempt(path, ending=Outcome(Cause.DAMAGED, str(error)))
    if allocation := values["allocation"]:
        values["allocation"] = Allocation(**allocation)
    if ending := values["ending"]:
        values["ending"] = Outcome(Cause(ending[0]), ending[1])
    return Attempt(path, **values)


class Claim:
    """A held attempt. A thread touches its file, to tell other hosts that the owner lives."""

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self._over = threading.Event()
        _held.add(attempt.path)
        threading.Thread(target=self._beat, daemon=True).start()

    def _beat(self) -> None:
        while not self._over.wait(HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(self.attempt.path)

    def is_lost(self) -> bool:
        return _path(self.attempt.path.parent, self.attempt.number + 1).exists()

    def end(self, ending: Outcome) -> None:
        self._over.set()
        # On a full disk the attempt stays open, and is found to be over once this process has gone.
        with contextlib.suppress(OSError):
            replace(self.attempt, ending=ending).write()
        _held.discard(self.attempt.path)


def claim(folder: Path, allocation: Allocation | None = None) -> Claim | None:
    """Take the task, or return None if another process has it."""
    attempts = read_attempts(folder)
    if attempts and attempts[-1].is_alive():
        # A requeued job takes over from its earlier self, which may live on in a node that Slurm has given up.
        requeued = allocation is not None and attempts[-1].allocation == allocation
        if not requeued:
            return None
    path = _path(folder, attempts[-1].number + 1 if attempts else 1)
    attempt = Attempt(path, _host(), os.getpid(), psutil.Process().create_time(), time.time(), allocation)
    try:
        attempt.write(exclusive=True)
    except FileExistsError:
        return None
    except FileNotFoundError:
        if path.exists():  # the winner has finished, and removed the folder's temporary files
            return None
        raise
    return Claim(attempt)


def record_ending(folder: Path, last: Attempt | None, allocation: Allocation | None, ending: Outcome) -> None:
    """Write down how a dead attempt ended, or how a job ended that never reached the task."""
    if last and last.allocation == allocation:
        replace(last, ending=ending).write()
        return
    with contextlib.suppress(FileExistsError):
        path = _path(folder, last.number + 1 if last else 1)
        Attempt(path, started=time.time(), allocation=allocation, ending=ending).write(exclusive=True)


@contextlib.contextmanager
def exclusively(folder: Path, what: str, patience: float = 600) -> Iterator[None]:
    """Wait until no other process is inside a block like this one on `folder`."""
    deadline = time.monotonic() + patience
    while not (held := claim(folder)):
        if time.monotonic() > deadline:
            owner = read_attempts(folder)[-1]
            raise PrelowdError(f"Process {owner.pid} on {owner.host} is still {what}. Try again when it has ended.")
        time.sleep(0.2)
    try:
        yield
    finally:
        held.end(Outcome(Cause.DONE))


def _path(folder: Path, number: int) -> Path:
    return folder / f"attempt-{number:03}.json"


@functools.cache
def _host() -> str:
    """A name under which process ids compare. Containers may share a host name and not their process ids."""
    try:
        return f"{socket.gethostname()}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return socket.gethostname()
