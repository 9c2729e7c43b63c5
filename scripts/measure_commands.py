"""Time the login-node commands on the paper's grid, and on one with ten times the seeds.

    python scripts/measure_commands.py

The jobs go to the throwaway cluster and never start. For the finished state, every task gets a copy of one real tiny
run's records. It writes results/commands.csv.
"""

import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from local_cluster import PRELOWD, REPOSITORY, call, local_cluster

from prelowd_hpc.storage.records import read_record, seal
from prelowd_hpc.study.tasks import Task
from prelowd_hpc.workspace.causes import Cause, Ending
from prelowd_hpc.workspace.claims import Attempt
from prelowd_hpc.workspace.layout import EXAMPLE, HISTORY, LOG, MODEL, RESULT, Workspace

# A child's peak memory starts at its parent's size, so a small process stands between.
_MEASURE = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def measure(*arguments: object, repeats: int = 3) -> tuple[float, int]:
    """The median seconds, and the peak megabytes."""
    times, peaks = [], []
    for _ in range(repeats):
        started = time.perf_counter()
        peaks.append(int(call(sys.executable, "-S", "-c", _MEASURE, *PRELOWD, *arguments)))
        times.append(time.perf_counter() - started)
    return round(statistics.median(times), 2), round(max(peaks) * 1024 / 1e6)


def pretend_to_finish(workspace: Workspace, model: Path, tasks: list[Task]) -> None:
    result = read_record(model / RESULT)
    Attempt(model / "attempt-001.json", ending=Ending(Cause.DONE)).write()
    for task in tasks:
        (folder := workspace.folder(task)).mkdir(parents=True)
        (folder / RESULT).write_text(seal(result | {"id": task.id}))
        for name in ("attempt-001.json", HISTORY, EXAMPLE):
            os.link(model / name, folder / name)
        for name in (MODEL, LOG):
            (folder / name).touch()


def rows(folder: Path) -> Iterator[list[object]]:
    tiny = ["run", REPOSITORY / "tests/data/tiny.yaml", "--only", "config=C0", "--out", folder / "tiny"]
    subprocess.run([*PRELOWD, *map(str, tiny)], check=True, capture_output=True)
    (folder / "site.yaml").write_text(json.dumps({"extends": "cpu", "sbatch": {"begin": "now+1day"}}))
    yield ["--help", 0, *measure("--help")]
    for seeds in (3, 30):
        root, study = folder / str(seeds), ["paper", "--set", f"grid.seeds={list(range(seeds))}"]
        runs = seeds * 6 * (1 + 9 * 11)
        yield ["plan", runs, *measure("plan", *study, "--out", root)]
        with local_cluster():
            yield ["submit", runs, *measure("submit", *study, "--out", root, "--site", folder / "site.yaml", repeats=1)]
            yield ["status, all queued", runs, *measure("status", root)]
            pretend_to_finish(Workspace.open(root), next(folder.glob("tiny/tasks/*")))
            yield ["status, all done", runs, *measure("status", root)]
            yield ["collate", runs, *measure("collate", root)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        table: list[list[object]] = [["command", "runs", "seconds", "peak_mb"], *rows(Path(scratch))]
    with (REPOSITORY / "results" / "commands.csv").open("w") as file:
        for stream in (file, sys.stdout):
            csv.writer(stream, lineterminator="\n").writerows(table)
