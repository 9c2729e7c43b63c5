"""Queries to nvidia-smi about this machine's GPUs. They need no torch, and occupy no GPU."""

import contextlib
import subprocess


def ask(field: str, gpu: str | None = None) -> list[str]:
    """Query a property such as "uuid", of the GPU with the index or UUID `gpu`, or of all.

    Returns:
        A line for each GPU, or an empty list if nvidia-smi is missing or fails.
    """
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader", *([f"--id={gpu}"] if gpu else [])]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout.splitlines()
    return []


def driver() -> str | None:
    """The version of NVIDIA's driver, or None if there is none."""
    return next(iter(ask("driver_version")), None)
