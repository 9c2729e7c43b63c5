"""What NVIDIA's own tool says of this machine's GPUs. It needs no torch, and takes no GPU."""

import contextlib
import subprocess


def ask(fact: str, card: str | None = None) -> list[str]:
    """One answer for each card, and none without the tool."""
    query = ["nvidia-smi", f"--query-gpu={fact}", "--format=csv,noheader", *([f"--id={card}"] if card else [])]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout.splitlines()
    return []


def driver() -> str | None:
    return next(iter(ask("driver_version")), None)
