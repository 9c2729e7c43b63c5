"""The throwaway Slurm cluster, for the scripts beside this file. It needs root; see docs/contributing.md."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
SCRIPT = REPOSITORY / "slurm" / "local-slurm"
PRELOWD = [sys.executable, "-m", "prelowd_hpc"]


def call(*command: object, check: bool = True) -> str:
    return subprocess.run(list(map(str, command)), check=check, stdout=subprocess.PIPE, text=True).stdout


@contextlib.contextmanager
def local_cluster(*options: object) -> Iterator[Path]:
    """Inside the block, Slurm's commands go to a cluster of our own."""
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as folder:  # socket paths must be short
        call(SCRIPT, "up", folder, *options)
        os.environ["SLURM_CONF"] = f"{folder}/etc/slurm.conf"
        try:
            yield Path(folder)
        finally:
            call(SCRIPT, "down", folder)
