"""Run the paper's whole grid with a tiny model on a strict throwaway cluster, under blows at random moments.

    python scripts/chaos.py WORK_DIR

The cluster has three nodes, and an ordinary user with limits, for whom WORK_DIR is made. It fails unless all 1,782
results are there, each written once, and each run that was hit has the numbers of an undisturbed one.
The figures go to results/chaos/summary.json.
"""

import contextlib
import json
import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
from local_cluster import PRELOWD, REPOSITORY, SCRIPT, call, local_cluster

from prelowd_hpc.experiments.claims import Attempt
from prelowd_hpc.experiments.stages.run import execute
from prelowd_hpc.experiments.study.tasks import Run
from prelowd_hpc.experiments.task_state import TaskState, read_state
from prelowd_hpc.experiments.workspace import LOG, RESULT, Workspace
from prelowd_hpc.hardware.devices import prepare_process

RESULTS = REPOSITORY / "results" / "chaos"
KILLS, USER = 42, "daemon"
BLOWS = (
    "kill -9 of the worker",
    "node lost",
    "kill -9 of the job",
    "scancel",
    "preemption",
    "scontrol requeue",
    "controller restarted",
)
SETTINGS = [
    *["SlurmdTimeout=15", "PreemptType=preempt/partition_prio", "PreemptMode=REQUEUE"],
    "PartitionName=main Nodes=ALL Default=YES State=UP PriorityTier=1 GraceTime=10",
    "PartitionName=urgent Nodes=ALL State=UP PriorityTier=2",
]


def daemon(cluster: Path, name: str) -> psutil.Process:
    return psutil.Process(int((cluster / "run" / f"{name}.pid").read_text()))


def lose(cluster: Path, node: str, job: psutil.Process) -> None:
    """Its daemon and the job's step die at once. It comes back once the controller has given it up."""
    for process in (daemon(cluster, node), *job.parents()[:1], job, *job.children()):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    while "down" not in call("sinfo", "--noheader", f"--nodes={node}", "--format=%T", check=False):
        time.sleep(1)
    call(SCRIPT, "revive", cluster, node)


def strike(cluster: Path, attempt: Attempt, blow: str) -> bool:
    """The attempt names a process of one of this cluster's jobs."""
    assert attempt.allocation
    with contextlib.suppress(psutil.Error, IndexError):
        job = psutil.Process(attempt.pid)
        node = job.environ()["SLURMD_NODENAME"]
        if blow.startswith("kill"):
            (job.children()[0] if blow.endswith("worker") else job).kill()
        elif blow == "node lost":
            lose(cluster, node, job)
        elif blow == "controller restarted":
            daemon(cluster, "slurmctld").terminate()
            call(SCRIPT, "revive", cluster, "slurmctld")
        elif blow == "preemption":
            call("sbatch", "--partition=urgent", f"--nodelist={node}", "--output=/dev/null", "--wrap=true", check=False)
        else:
            call(*blow.split(), attempt.allocation.job_id, check=False)
        return True
    return False


def prelowd(cluster: Path, *arguments: object) -> str:
    return call(SCRIPT, "as", cluster, USER, *PRELOWD, *arguments)


def live_attempts(workspace: Workspace, written: dict[str, int]) -> list[Attempt]:
    """Also notes when each new result was written."""
    live = []
    for task in workspace.tasks:
        if task.id not in written and (stored := read_state(workspace, task)).names:
            if RESULT in stored.names:
                written[task.id] = (stored.folder / RESULT).stat().st_mtime_ns
            elif stored.last and stored.last.is_alive():
                live.append(stored.last)
    return live


def disturb(cluster: Path, workspace: Workspace, written: dict[str, int]) -> tuple[Counter[str], int]:
    """Strike at random moments until the study is done, and resume whenever the queue is empty."""
    rng, blows, resumes = random.Random(0), Counter[str](), 0
    while True:
        time.sleep(rng.uniform(4, 14))
        live = live_attempts(workspace, written)
        if live and blows.total() < KILLS:
            blow = BLOWS[blows.total() % len(BLOWS)]
            blows[blow] += strike(cluster, rng.choice(live), blow)
        elif not call("squeue", "--noheader"):
            if "Nothing to submit" in prelowd(cluster, "resume", workspace.root):
                return blows, resumes
            resumes += 1
        print(f"{len(written)} results, {blows.total()} kills, {resumes} resumes", file=sys.stderr)


def equals_an_undisturbed_run(workspace: Workspace, stored: TaskState) -> bool:
    assert isinstance(stored.task, Run)
    with tempfile.TemporaryDirectory() as folder:
        calm = Workspace(workspace.study.model_copy(update={"store": str(workspace.root)}), folder)
        execute(calm, stored.task)
        again = read_state(calm, stored.task).record
    return bool(again and stored.record and all(again[key] == stored.record[key] for key in ("errors", "final_loss")))


def main(root: Path) -> None:
    started, written = time.monotonic(), dict[str, int]()
    root.mkdir(exist_ok=True)
    shutil.chown(root, USER)
    os.chdir(root)
    options = ["--nodes", 3, "--cpus", 1, "--max-array-size", 20, "--user", USER, 3, 30]
    options += [word for path in (sys.base_prefix, sys.prefix, REPOSITORY, root) for word in ("--reveal", path)]
    with local_cluster(*options, *(word for line in SETTINGS for word in ("--set", line))) as cluster:
        prelowd(cluster, "submit", RESULTS / "study.yaml", "--site", RESULTS / "site.yaml")
        workspace = Workspace.open("runs/chaos")
        blows, resumes = disturb(cluster, workspace, written)
    minutes = (time.monotonic() - started) / 60
    prepare_process(threads=1)
    runs = [stored for run in workspace.runs if (stored := read_state(workspace, run)).finished]
    hit = [stored for stored in runs if stored.attempt_count > 1]
    logs = {stored.task.id: (stored.folder / LOG).read_text() for stored in runs}
    summary = {
        "results": len(runs),
        "written_twice": sum(
            logs[s.task.id].count("Wrote the result") > 1
            or (s.folder / RESULT).stat().st_mtime_ns != written[s.task.id]
            for s in runs
        ),
        "kills": dict(blows),
        "resumes": resumes,
        "runs_with_several_attempts": len(hit),
        "of_those_unlike_an_undisturbed_run": sum(not equals_an_undisturbed_run(workspace, stored) for stored in hit),
        "minutes": round(minutes, 1),
    }
    (RESULTS / "summary.json").write_text(json.dumps(summary, indent=1) + "\n")
    print(json.dumps(summary, indent=1))
    if (
        len(runs) != 1782
        or blows.total() < 30
        or summary["written_twice"]
        or summary["of_those_unlike_an_undisturbed_run"]
    ):
        sys.exit("The study did not survive, or was not hit often enough.")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
