"""Measurements of real tasks in real worker processes: memory, the fixed cost of a run, and generation."""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from prelowd_hpc.errors import PrelowdError
from prelowd_hpc.experiments.claims import Cause, Outcome
from prelowd_hpc.experiments.local.pool import Listener, Pool
from prelowd_hpc.experiments.local.resources import Resources
from prelowd_hpc.experiments.study.cases import cases_of
from prelowd_hpc.experiments.study.cost import disk_bytes
from prelowd_hpc.experiments.study.documents import dump
from prelowd_hpc.experiments.study.expansion import tasks_for
from prelowd_hpc.experiments.study.schema import Study
from prelowd_hpc.experiments.study.tasks import Run, Task
from prelowd_hpc.experiments.task_state import read_state
from prelowd_hpc.experiments.workspace import RESULT, Workspace


def _peak_bytes(parent: psutil.Process) -> int:
    """The largest resident size that any process under `parent`, or itself, has had so far."""
    peak = 0
    with contextlib.suppress(psutil.Error):
        for process in (parent, *parent.children(recursive=True)):
            with contextlib.suppress(OSError, IndexError):
                peak = max(peak, int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]))
    return peak * 1024


class _Observer(Listener):
    def __init__(self) -> None:
        self.ends: list[float] = []
        self.peak = 0

    def ended(self, task: Task, ending: Outcome) -> None:
        if ending.cause is not Cause.DONE:
            raise PrelowdError(f"The benchmark's task {task.id} failed: {ending}")
        if task.stage == "finetune":
            self.ends.append(time.perf_counter())
            self.peak = max(map(_peak_bytes, psutil.Process().children()), default=0)


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    """On the user's file system, which the figures depend on, rather than in a /tmp that may be memory."""
    with tempfile.TemporaryDirectory(prefix="prelowd-bench-", dir=".") as folder:
        yield Path(folder)


def _observe(study: Study, threads: int, **changes: dict[str, Any]) -> tuple[_Observer, list[Task]]:
    values: dict[str, Any] = study.model_dump() | {"store": None}
    values |= {"datasets": {"pde": "diffusion", "coefficients": 0.004}, "sweep": {}}
    changed = Study.model_validate(values | {key: values[key] | change for key, change in changes.items()})
    with _scratch() as folder:
        workspace, observer = Workspace(changed, folder), _Observer()
        Pool(workspace, Resources(1, threads), observer, {}).run(workspace.tasks, [], 0)
        return observer, workspace.tasks


def finish(workspace: Workspace, runs: list[Run], threads: int) -> list[dict[str, Any]]:
    """Their results. One worker does them in turn."""
    Pool(workspace, Resources(1, threads), _Observer(), {}).run(tasks_for(runs), [], 0)
    return [read_state(workspace, run).record or {} for run in runs]


def runs_per_hour(study: list[str], cores: int, code: Path) -> float:
    """Of `prelowd run` from start to end, with the package that lies in the folder `code`."""
    with _scratch() as folder:
        out = ["--out", str(folder.resolve()), "--workers", str(cores), "--threads", "1"]
        started = time.perf_counter()
        done = subprocess.run([sys.executable, "-m", "prelowd_hpc", "run", *study, *out], cwd=code, capture_output=True)
        if done.returncode:
            raise PrelowdError(done.stderr.decode(errors="replace").strip().splitlines()[-1])
        return 3600 * len([*folder.glob(f"tasks/*/{RESULT}")]) / (time.perf_counter() - started)


def peak_memory(study: Study, threads: int) -> tuple[int, int]:
    """Bytes of a worker that takes three steps and scores two trajectories, and those of its training data."""
    observer, tasks = _observe(
        study,
        threads,
        data={"samples": 66, "validation": 2},
        training={"iterations": 3},
        grid={"configs": "C0", "sample_sizes": 64, "seeds": 0},
    )
    return observer.peak, disk_bytes(tasks[0]) * 64 // 66


def fixed_cost(study: Study, threads: int) -> float:
    """Seconds from one result to the next, for runs with the study's model that train on and score one pair each."""
    least, part = {"iterations": 1, "batch_size": 1, "unroll": 1}, next(cases_of(study)).model.architecture
    configs = ["C1", "C2", "C3", "C4", "C8"] if part.moves and part.defines("groups") else ["C0"]
    observer, _ = _observe(
        study,
        threads,
        data={"samples": 3, "validation": 1, "snapshots": 2},
        training=least,
        pretraining=least,
        evaluation={"rollout": 1},
        grid={"configs": configs, "sample_sizes": [1, 2], "seeds": [*range(5 // len(configs))]},
    )
    return statistics.median(after - before for before, after in zip(observer.ends, observer.ends[1:], strict=False))


def generation(study: Study, ranks: int) -> tuple[float, int]:
    """Seconds that `prelowd generate` takes for all datasets, and the peak bytes of a rank."""
    with _scratch() as folder:
        (folder / "bench.yaml").write_text(dump(study.model_copy(update={"store": None})))
        command = ["generate", str(folder / "bench.yaml"), "--out", str(folder / "out"), "--ranks", str(ranks)]
        started, peak = time.perf_counter(), 0
        with (folder / "log").open("w") as log:
            process = psutil.Popen(
                [sys.executable, "-m", "prelowd_hpc", *command], stdin=subprocess.DEVNULL, stderr=log
            )
        while process.poll() is None:
            peak = max(peak, _peak_bytes(process))
            time.sleep(0.25)
        if process.returncode:
            raise PrelowdError((folder / "log").read_text().strip().removeprefix("Error: "))
        return time.perf_counter() - started, peak
