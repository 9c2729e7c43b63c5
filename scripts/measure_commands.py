"""Time the login-node commands on the paper's grid with ten times the seeds: 18,000 runs.

    python scripts/measure_commands.py

The jobs go to the throwaway cluster and never start. For the finished state, every task gets a copy of one real tiny
run's records. It writes results/commands.csv.
"""

import csv
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from local_cluster import PRELOWD, REPOSITORY, call, local_cluster

from prelowd_hpc.experiments.claims import Attempt, Cause, Outcome
from prelowd_hpc.experiments.study.tasks import Task
from prelowd_hpc.experiments.workspace import EXAMPLE, HISTORY, LOG, MODEL, RESULT, Workspace
from prelowd_hpc.io.records import read_record, seal

# A child's peak memory starts at its parent's size, so a small process stands between.
_MEASURE = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)
_COUNT = """
import atexit, os, sys
from prelowd_hpc.cli.main import main
seen, stat = [], os.stat
def note(path):
    if str(path).startswith(sys.argv[2]):
        seen.append(path)
sys.addaudithook(lambda event, given: event in ("open", "os.listdir", "os.scandir") and note(given[0]))
os.stat = lambda path, **options: note(path) or stat(path, **options)
atexit.register(lambda: print(len(seen)))
main()
"""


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
    Attempt(model / "attempt-001.json", ending=Outcome(Cause.DONE)).write()
    for task in tasks:
        (folder := workspace.folder(task)).mkdir(parents=True)
        (folder / RESULT).write_text(seal(result | {"id": task.id}))
        for name in ("attempt-001.json", HISTORY, EXAMPLE):
            os.link(model / name, folder / name)
        for name in (MODEL, LOG):
            (folder / name).touch()


def visits(*arguments: object) -> int:
    """The files and folders of the workspace that the command opens, lists or asks about."""
    return int(call(sys.executable, "-c", _COUNT, *arguments).split()[-1])


def rows(folder: Path) -> Iterator[list[object]]:
    tiny = ["run", REPOSITORY / "tests/data/tiny.yaml", "--only", "config=C1", "--out", folder / "tiny"]
    subprocess.run([*PRELOWD, *map(str, tiny)], check=True, capture_output=True)
    (folder / "site.yaml").write_text(json.dumps({"extends": "cpu", "sbatch": {"begin": "now+1day"}}))
    root, study, model = folder / "w", ["paper", "--set", f"grid.seeds={[*range(30)]}"], next(folder.glob("*/*/*C1*"))
    yield ["--help", *measure("--help")]
    yield ["plan", *measure("plan", *study, "--out", root)]
    with local_cluster():
        yield ["submit", *measure("submit", *study, "--out", root, "--site", folder / "site.yaml", repeats=1)]
        yield ["status, all queued", *measure("status", root), visits("status", root)]
        workspace = Workspace.open(root)
        pretend_to_finish(workspace, model, [task for task in workspace.tasks[:-10] if task.stage != "generate"])
        for command in ("status", "collate", "report"):
            shutil.rmtree(root / "cache", ignore_errors=True)
            yield [f"{command}, the first time", *measure(command, root, repeats=1)]
            yield [f"{command}, again", *measure(command, root), visits(command, root)]
        measure("collate", root, repeats=1)
        pretend_to_finish(workspace, model, workspace.tasks[-10:])
        for command in ("collate", "report"):
            yield [f"{command}, after ten more results", *measure(command, root, repeats=1)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        table: list[list[object]] = [["command", "seconds", "peak_mb", "file_operations"], *rows(Path(scratch))]
    with (REPOSITORY / "results" / "commands.csv").open("w") as file:
        for stream in (file, sys.stdout):
            csv.writer(stream, lineterminator="\n").writerows(table)
