"""The variables of a process that trains."""

import os
from pathlib import Path

from prelowd_hpc.launch import hardware

_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS")
# By default a thread that waits for another spins for milliseconds, on the core that the other may need.
_CIVIL = {"GOMP_SPINCOUNT": "2000", "KMP_BLOCKTIME": "0"}


def for_training(threads: int, sharers: int, scratch: Path) -> dict[str, str]:
    """For one of `sharers` processes on this node, with a folder of its own there. What the user has set stays."""
    defaults = {"PRELOWD_MEMORY_GB": f"{hardware.memory() / sharers / 2**30:.3f}"}
    defaults |= {"TRITON_CACHE_DIR": str(scratch / "triton")} | ({} if "OMP_WAIT_POLICY" in os.environ else _CIVIL)
    if "TORCHINDUCTOR_CACHE_DIR" not in os.environ:
        defaults |= dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "PRELOWD_CACHE"), str(scratch / "inductor"))
    return defaults | dict(os.environ) | dict.fromkeys(_THREADS, str(threads))
