"""From an exception or a dead process to a cause."""

import contextlib
import logging
import re
import signal
import sys
from pathlib import Path

from prelowd_hpc.errors import DamagedError, DivergedError, PrelowdError, StopRequested
from prelowd_hpc.experiments.claims import Cause, Outcome

log = logging.getLogger(__name__)

ON_THE_GPU = r"(CUDA|HIP|Cuda|NCCL)\b[^\n]{0,40}out of memory|_STATUS_ALLOC_FAILED|CUFFT_ALLOC_FAILED"


def outcome_of(error: Exception) -> Outcome:
    """Classify a task's exception, and log it: with its traceback unless it explains itself."""
    message = (str(error).strip().splitlines() or [""])[0][:500]
    torch = sys.modules.get("torch")
    if isinstance(error, StopRequested):
        ending = Outcome(Cause.INTERRUPTED, message)
    elif isinstance(error, DivergedError):
        ending = Outcome(Cause.DIVERGED, message)
    elif isinstance(error, DamagedError):
        ending = Outcome(Cause.DAMAGED, message)
    elif isinstance(error, MemoryError) or "can't allocate memory" in message:
        ending = Outcome(Cause.OUT_OF_MEMORY, message)
    elif (torch and isinstance(error, torch.OutOfMemoryError)) or re.search(ON_THE_GPU, str(error)):
        cure = "the next attempt takes smaller pieces of each batch. Else lower runs_at_once, or use a larger GPU"
        ending = Outcome(Cause.GPU_OUT_OF_MEMORY, cure)
    elif isinstance(error, OSError):
        ending = Outcome(Cause.FILE_SYSTEM, message)
    else:
        ending = Outcome(
            Cause.EXCEPTION, message if isinstance(error, PrelowdError) else f"{type(error).__name__}: {message}"
        )
    explained = isinstance(error, PrelowdError | StopRequested) and error.__cause__ is None
    log.error("%s", ending, exc_info=None if explained else error)
    return ending


def oom_kills() -> int:
    """How many processes this machine's kernel has killed for memory, inside control groups too."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/vmstat").read_text().splitlines():
            if line.startswith("oom_kill "):
                return int(line.split()[1])
    return 0


def outcome_of_process(status: int, oom_kills_before: int) -> Outcome:
    """For a worker that died without a word."""
    if status == -signal.SIGKILL and oom_kills() > oom_kills_before:
        return Outcome(Cause.OUT_OF_MEMORY, "the kernel killed the process")
    if status < 0:
        return Outcome(Cause.KILLED, f"the process died of signal {-status} ({signal.strsignal(-status)})")
    return Outcome(Cause.EXCEPTION, f"the process exited with status {status}")
