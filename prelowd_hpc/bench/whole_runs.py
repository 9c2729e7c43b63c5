"""Measurements of real tasks in worker processes: memory, overhead, data generation and time to accuracy."""

import contextlib
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from prelowd_hpc.bench import workloads
from prelowd_hpc.errors import PrelowdError
from prelowd_hpc.experiments.claims import Cause, Outcome
from prelowd_hpc.experiments.local.pool import Pool, ProgressListener
from prelowd_hpc.experiments.local.resources import Resources
from prelowd_hpc.experiments.study.cases import cases_of
from prelowd_hpc.experiments.study.cost import disk_bytes
from prelowd_hpc.experiments.study.documents import dump
from prelowd_hpc.experiments.study.expansion import tasks_for
from prelowd_hpc.experiments.study.loading import load_study
from prelowd_hpc.experiments.study.schema import Study
from prelowd_hpc.experiments.study.tasks import Run, Task
from prelowd_hpc.experiments.task_state import read_state
from prelowd_hpc.experiments.workspace import MODEL, RESULT, Workspace


def _peak_bytes(parent: psutil.Process) -> int:
    """The largest resident size that any process under `parent`, or itself, has had so far."""
    peak = 0
    with contextlib.suppress(psutil.Error):
        for process in (parent, *parent.children(recursive=True)):
            with contextlib.suppress(OSError, IndexError):
                peak = max(peak, int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]))
    return peak * 1024


class _Observer(ProgressListener):
    """Records when each fine-tuning ends and the workers' peak memory, and stops the benchmark if a task fails."""

    def __init__(self) -> None:
        self.ends: list[float] = []
        self.peak = 0

    def ended(self, task: Task, outcome: Outcome) -> None:
        if outcome.cause is not Cause.DONE:
            raise PrelowdError(f"The benchmark's task {task.id} failed: {outcome}")
        if task.stage == "finetune":
            self.ends.append(time.perf_counter())
            self.peak = max(map(_peak_bytes, psutil.Process().children()), default=0)


@contextlib.contextmanager
def _scratch() -> Iterator[Path]:
    """Make a temporary folder in the current one. Timings depend on the file system, and /tmp may be in memory."""
    with tempfile.TemporaryDirectory(prefix="prelowd-bench-", dir=".") as folder:
        yield Path(folder)


def _observe(study: Study, threads: int, **changes: dict[str, Any]) -> tuple[_Observer, list[Task]]:
    """Run the study on one diffusion dataset, with `changes` to its sections. Returns the observer and the tasks."""
    values: dict[str, Any] = study.model_dump() | {"store": None}
    values |= {"datasets": {"pde": "diffusion", "coefficients": 0.004}, "sweep": {}}
    changed = Study.model_validate(values | {key: values[key] | change for key, change in changes.items()})
    with _scratch() as folder:
        workspace, observer = Workspace(changed, folder), _Observer()
        Pool(workspace, Resources(1, threads), observer, {}).run(workspace.tasks, [], 0)
        return observer, workspace.tasks


def run_to_completion(workspace: Workspace, runs: list[Run], threads: int) -> list[dict[str, Any]]:
    """Train and score the runs one after another in one worker, and return the contents of their result.json."""
    Pool(workspace, Resources(1, threads), _Observer(), {}).run(tasks_for(runs), [], 0)
    return [read_state(workspace, run).record or {} for run in runs]


def runs_per_hour(study: list[str], cores: int, code: Path) -> float:
    """Measure the throughput of `prelowd run`, start-up included.

    Args:
        study: The command's arguments: a study and its --set options.
        cores: The number of workers, each with one thread.
        code: The folder that holds the package to run.
    """
    with _scratch() as folder:
        out = ["--out", str(folder.resolve()), "--workers", str(cores), "--threads", "1"]
        started = time.perf_counter()
        done = subprocess.run([sys.executable, "-m", "prelowd_hpc", "run", *study, *out], cwd=code, capture_output=True)
        if done.returncode:
            raise PrelowdError(done.stderr.decode(errors="replace").strip().splitlines()[-1])
        return 3600 * len([*folder.glob(f"tasks/*/{RESULT}")]) / (time.perf_counter() - started)


def peak_memory(study: Study, threads: int) -> tuple[int, int]:
    """Measure a worker that takes three optimiser steps and scores two trajectories.

    Returns:
        Its peak resident memory, and the size of its training data, both in bytes.
    """
    observer, tasks = _observe(
        study,
        threads,
        data={"samples": 66, "validation": 2},
        training={"iterations": 3},
        grid={"configs": "C0", "sample_sizes": 64, "seeds": 0},
    )
    return observer.peak, disk_bytes(tasks[0]) * 64 // 66


def overhead_per_run(study: Study, threads: int) -> float:
    """Measure the median seconds between two results of one worker, for runs that do almost no arithmetic.

    They have the study's model, and train and score on one pair of snapshots each.
    """
    least, architecture = {"iterations": 1, "batch_size": 1, "unroll": 1}, next(cases_of(study)).model.architecture
    configs = ["C1", "C2", "C3", "C4", "C8"] if architecture.moves and architecture.defines("groups") else ["C0"]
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
    """Run `prelowd generate` on `ranks` MPI ranks. Returns its seconds, and the peak memory of a rank in bytes."""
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


ITERATIONS = (250, 500, 1000, 2000)
# The training settings that suit our models best also suit this one best.
NEURALOPERATOR_FNO = [f"model.file={Path(__file__).with_name('neuraloperator_fno.py')}"]

_PAPER_WORKSPACE = Path("runs", "bench-accuracy")  # kept, since these long runs are not timed
_PAPER_RECIPE = [
    "model={predicts: state, scale: none}",
    "training={iterations: 5000, batch_size: 64, schedule: plateau, learning_rate: 1e-3, precision: fp32}",
]


class AccuracyResult(NamedTuple):
    """One run's attempt to reach the error of the paper's recipe.

    Attributes:
        target_error: The next-step validation error of the paper's recipe with the same seed, in percent.
        error: The run's own, in percent.
        steps: Its optimiser steps.
        seconds: Its training time.
    """

    target_error: float
    error: float
    steps: int
    seconds: float


def _fast_study(*changes: str) -> Study:
    return load_study("fast", ["evaluation.stride=1", *changes])


def _error_percent(record: dict[str, Any], length: int = 1) -> float:
    return record["errors"][str(length)]["error_percent"] or float("inf")


class TimeToAccuracy:
    """Measures how soon the shipped study `fast` reaches the errors of the paper's training recipe.

    Creating it trains the paper's recipe, with `overrides`, unless runs/bench-accuracy holds those runs already.
    """

    def __init__(self, overrides: list[str], threads: int) -> None:
        self._overrides, self._threads = overrides, threads
        self.paper_recipe = Workspace(_fast_study(*_PAPER_RECIPE, *overrides), _PAPER_WORKSPACE)
        self._records = run_to_completion(self.paper_recipe, self.paper_recipe.runs, threads)

    def shortest_runs(self, *changes: str) -> dict[str, list[AccuracyResult]]:
        """Train anew for each of `ITERATIONS` in turn, until every run has reached its target error.

        Args:
            *changes: Further overrides of the study, as for --set.

        Returns:
            By dataset, each seed's shortest run that reached its target, or else its longest.
        """
        found: dict[int, AccuracyResult] = {}
        with tempfile.TemporaryDirectory() as folder:
            for steps in ITERATIONS:
                steps = min(steps, self.paper_recipe.study.training.iterations)
                own = [*self._overrides, *changes, f"training.iterations={steps}", f"store={self.paper_recipe.root}"]
                workspace = Workspace(_fast_study(*own), folder)
                left = [
                    i for i in range(len(self._records)) if i not in found or found[i].error > found[i].target_error
                ]
                records = run_to_completion(workspace, [workspace.runs[i] for i in left], self._threads)
                for i, record in zip(left, records, strict=True):
                    found[i] = AccuracyResult(
                        _error_percent(self._records[i]), _error_percent(record), steps, record["train_seconds"]
                    )
        by_dataset: dict[str, list[AccuracyResult]] = {}
        for i, run in enumerate(self.paper_recipe.runs):
            by_dataset.setdefault(run.labels["dataset"], []).append(found[i])
        return by_dataset

    def stride_sensitivity(self, stride: int) -> Iterator[float]:
        """Yield the relative change of each error of the paper's recipe if only every `stride`-th start is scored."""
        with tempfile.TemporaryDirectory() as folder:
            changes = [
                *_PAPER_RECIPE,
                *self._overrides,
                f"evaluation.stride={stride}",
                f"store={self.paper_recipe.root}",
            ]
            workspace = Workspace(_fast_study(*changes), folder)
            for run in workspace.runs:
                workspace.folder(run).mkdir(parents=True)
                shutil.copy(self.paper_recipe.folder(run) / MODEL, workspace.folder(run))
            records = run_to_completion(workspace, workspace.runs, self._threads)
        for run, full, strided in zip(workspace.runs, self._records, records, strict=True):
            yield from (
                abs(_error_percent(strided, length) / _error_percent(full, length) - 1) for length in (1, run.rollout)
            )


def baseline_seconds(run: Run) -> float:
    """Time the baseline over all the optimiser steps of a run, in this process."""
    step, started = workloads.baseline_step(run).call, time.perf_counter()
    for _ in range(run.training.iterations):
        step()
    return time.perf_counter() - started
