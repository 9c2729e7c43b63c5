"""Claims, which give each task to one process without file locks, and the outcome of each attempt at a task.

A task's folder holds one file per attempt. To claim the task is to create the next attempt's file, which only one
process can do, and may be tried only when the last attempt is over. An owner that finds a later file has lost the task.
"""

import contextlib
import functools
import logging
import os
import re
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from enum import Enum
from pathlib import Path
from typing import NamedTuple

import psutil

from prelowd_hpc.errors import DamagedError, DivergedError, PrelowdError, StopRequested
from prelowd_hpc.io.files import names_in
from prelowd_hpc.io.records import read_record, write_record

log = logging.getLogger(__name__)


class Cause(str, Enum):
    """Why an attempt ended. The values are stored, and shown to the user."""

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
    def needs_user(self) -> bool:
        """Whether an unattended retry would fail the same way, or undo what the user did."""
        return self in (Cause.DIVERGED, Cause.EXCEPTION, Cause.CANCELLED)


class Outcome(NamedTuple):
    """How an attempt ended, with one line of detail."""

    cause: Cause
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.cause.value}: {self.detail}" if self.detail else self.cause.value


GPU_OUT_OF_MEMORY_PATTERN = r"(CUDA|HIP|Cuda|NCCL)\b[^\n]{0,40}out of memory|_STATUS_ALLOC_FAILED|CUFFT_ALLOC_FAILED"


def outcome_of(error: Exception) -> Outcome:
    """Classify the exception that ended a task, and log it. An unexpected one is logged with its traceback."""
    message = (str(error).strip().splitlines() or [""])[0][:500]
    torch = sys.modules.get("torch")
    if isinstance(error, StopRequested):
        outcome = Outcome(Cause.INTERRUPTED, message)
    elif isinstance(error, DivergedError):
        outcome = Outcome(Cause.DIVERGED, message)
    elif isinstance(error, DamagedError):
        outcome = Outcome(Cause.DAMAGED, message)
    elif isinstance(error, MemoryError) or "can't allocate memory" in message:
        outcome = Outcome(Cause.OUT_OF_MEMORY, message)
    elif (torch and isinstance(error, torch.OutOfMemoryError)) or re.search(GPU_OUT_OF_MEMORY_PATTERN, str(error)):
        cure = "the next attempt uses smaller micro-batches. Otherwise lower runs_at_once, or use a larger GPU"
        outcome = Outcome(Cause.GPU_OUT_OF_MEMORY, cure)
    elif isinstance(error, OSError):
        outcome = Outcome(Cause.FILE_SYSTEM, message)
    else:
        outcome = Outcome(
            Cause.EXCEPTION, message if isinstance(error, PrelowdError) else f"{type(error).__name__}: {message}"
        )
    explained = isinstance(error, PrelowdError | StopRequested) and error.__cause__ is None
    log.error("%s", outcome, exc_info=None if explained else error)
    return outcome


def oom_kills() -> int:
    """How many processes this machine's kernel has killed for lack of memory since it started."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/vmstat").read_text().splitlines():
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0


def outcome_of_process(status: int, oom_kills_before: int) -> Outcome:
    """Classify the death of a worker that reported nothing.

    Args:
        status: Its exit status, or minus the signal that killed it.
        oom_kills_before: `oom_kills()` when its task began.
    """
    if status == -signal.SIGKILL and oom_kills() > oom_kills_before:
        return Outcome(Cause.OUT_OF_MEMORY, "the kernel killed the process")
    if status < 0:
        return Outcome(Cause.KILLED, f"the process died of signal {-status} ({signal.strsignal(-status)})")
    return Outcome(Cause.EXCEPTION, f"the process exited with status {status}")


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
        """Its index in the job array, or 0 for a plain job."""
        return int(self.job_id.partition("_")[2] or 0)


@dataclass(frozen=True)
class Attempt:
    """One try at a task: the content of `attempt-N.json`.

    Attributes:
        path: That file.
        host: Where the process runs.
        pid: Its process id there.
        process_start: When the process began, in seconds since the epoch, since process ids are reused.
        started: When the attempt began, likewise.
        allocation: Its Slurm job, if any.
        ending: Its outcome, or None while it runs and after a sudden death.
    """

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
        """Whether its process still works on the task. On another host, that is whether its file was touched lately."""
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
    """The attempts in a task's folder, oldest first. `names` is the folder's listing, if the caller has it."""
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
    """An attempt that this process is making. A thread touches its file as a heartbeat for other hosts."""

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
        """Whether another process has taken the task over."""
        return _path(self.attempt.path.parent, self.attempt.number + 1).exists()

    def end(self, ending: Outcome) -> None:
        """Record the outcome, which frees the task."""
        self._over.set()
        # On a full disk the attempt stays open, and is found to be over once this process has gone.
        with contextlib.suppress(OSError):
            replace(self.attempt, ending=ending).write()
        _held.discard(self.attempt.path)


def claim(folder: Path, allocation: Allocation | None = None) -> Claim | None:
    """Begin the next attempt at the task in `folder`, or return None if another process has it."""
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
    """Record an outcome on behalf of a dead process.

    It goes into the `last` attempt if that ran in `allocation`. A job that never reached the task gets a new attempt.
    """
    if last and last.allocation == allocation:
        replace(last, ending=ending).write()
        return
    with contextlib.suppress(FileExistsError):
        path = _path(folder, last.number + 1 if last else 1)
        Attempt(path, started=time.time(), allocation=allocation, ending=ending).write(exclusive=True)


@contextlib.contextmanager
def exclusively(folder: Path, what: str, patience: float = 600) -> Iterator[None]:
    """A lock across processes and hosts, made of claims on `folder`.

    Args:
        folder: Stands for the lock.
        what: What its holder does, for the error message.
        patience: The seconds to wait for it.
    """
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
