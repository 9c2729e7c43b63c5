"""Kill `prelowd run` and `prelowd generate` with SIGKILL at 100 random moments of their work.

    python scripts/kill_at_random.py

After each kill the same command is started again. It fails if a finished file changes or goes, or if a study that
finishes differs from an undisturbed one.
"""

import contextlib
import itertools
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from local_cluster import PRELOWD, REPOSITORY

KILLS = 50  # for each command
STUDY = [str(REPOSITORY / "tests/data/tiny.yaml"), "--set", "checkpoint_seconds=0.02"]
COMMANDS = {
    "run": [
        *STUDY,
        "--set",
        "grid={configs: [C0, C1, C8], sample_sizes: [1, 2, 4]}",
        "--workers",
        "1",
        "--threads",
        "1",
    ],
    "generate": [*STUDY, "--set", "data.samples=1500", "--ranks", "2"],
}


def finished_files(root: Path) -> dict[Path, int]:
    patterns = ("data/*/shard-*.h5", "tasks/*/model.safetensors", "tasks/*/result.json")
    return {path: path.stat().st_mtime_ns for pattern in patterns for path in root.glob(pattern)}


def outcome(root: Path) -> dict[Path, object]:
    shards: dict[Path, object] = {path.relative_to(root): path.read_bytes() for path in root.glob("data/*/*.h5")}
    return shards | {
        path.relative_to(root): json.loads(path.read_text())["errors"] for path in root.glob("tasks/*/result.json")
    }


def is_killed(command: list[str], root: Path, delay: float | None) -> bool:
    """The delay counts from the first file that the command writes for a task, so that no kill is spent on start-up."""

    def traces() -> set[Path]:
        return {*root.glob("*/*/*.h5"), *root.glob("*/*/*.safetensors"), *root.glob("*/*/result.json")}

    before = traces()
    process = psutil.Popen(
        [*PRELOWD, *command, "--out", str(root)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    if delay is not None:
        while process.poll() is None and traces() == before:
            time.sleep(0.02)
        time.sleep(delay)
    if delay is None or process.poll() is not None:
        if process.wait():
            sys.exit(f"{command[0]} failed by itself, in {root}.")
        return False
    family = [process, *process.children(recursive=True)]
    for member in family:
        with contextlib.suppress(psutil.Error):
            member.kill()
    psutil.wait_procs(family, timeout=0.3)
    return True


def main(folder: Path) -> None:
    rng = random.Random(0)
    for name, arguments in COMMANDS.items():
        command, kills = [name, *arguments], 0
        is_killed(command, folder / name, None)
        for study in itertools.count(1):
            root, killed = folder / f"{name}-{study}", True
            while killed:
                before = finished_files(root)
                killed = is_killed(command, root, rng.uniform(0, 0.4) if kills < KILLS else None)
                kills += killed
                if not before.items() <= finished_files(root).items():
                    sys.exit(f"A finished file in {root} was lost or written again.")
            if outcome(root) != outcome(folder / name):
                sys.exit(f"{root} differs from an undisturbed study.")
            if kills == KILLS:
                print(
                    f"{name}: {kills} kills over {study} studies, each equal to an undisturbed one, with nothing redone"
                )
                break


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
