"""From an exception or a dead process to a cause."""

import contextlib
import logging
import re
import signal
import sys
from pathlib import Path

from prelowd_hpc.errors import DamagedError, DivergedError, PrelowdError, StopRequested
from prelowd_hpc.workspace.causes import Cause, Ending

log = logging.getLogger(__name__)

ON_THE_GPU = r"(CUDA|HIP|Cuda|NCCL)\b[^\n]{0,40}out of memory|_STATUS_ALLOC_FAILED|CUFFT_ALLOC_FAILED"


def ending_of(error: Exception) -> Ending:
    """Classify a task's exception, and log it: with its traceback unless it explains itself."""
    message = (str(error).strip().splitlines() or [""])[0][:500]
    torch = sys.modules.get("torch")
    if isinstance(error, StopRequested):
        ending = Ending(Cause.INTERRUPTED, message)
    elif isinstance(error, DivergedError):
        ending = Ending(Cause.DIVERGED, message)
    elif isinstance(error, DamagedError):
        ending = Ending(Cause.DAMAGED, message)
    elif isinstance(error, MemoryError) or "can't allocate memory" in message:
        ending = Ending(Cause.OUT_OF_MEMORY, message)
    elif (torch and isinstance(error, torch.OutOfMemoryError)) or re.search(ON_THE_GPU, str(error)):
        cure = "the next attempt takes smaller pieces of each batch. Else lower runs_at_once, or use a larger GPU"
        ending = Ending(Cause.GPU_OUT_OF_MEMORY, cure)
    elif isinstance(error, OSError):
        ending = Ending(Cause.FILE_SYSTEM, message)
    else:
        ending = Ending(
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


def ending_of_process(status: int, oom_kills_before: int) -> Ending:
    """For a worker that died without a word."""
    if status == -signal.SIGKILL and oom_kills() > oom_kills_before:
        return Ending(Cause.OUT_OF_MEMORY, "the kernel killed the process")
    if status < 0:
        return Ending(Cause.KILLED, f"the process died of signal {-status} ({signal.strsignal(-status)})")
    return Ending(Cause.EXCEPTION, f"the process exited with status {status}")
