"""The time in which a recipe reaches the error of the paper's, at the size of the study `fast`."""

import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from prelowd_hpc.bench import workloads
from prelowd_hpc.bench.whole_runs import finish
from prelowd_hpc.experiments.study.loading import load_study
from prelowd_hpc.experiments.study.schema import Study
from prelowd_hpc.experiments.study.tasks import Run
from prelowd_hpc.experiments.workspace import MODEL, Workspace

ITERATIONS = (250, 500, 1000, 2000)
THEIRS = [f"model.file={Path(__file__).with_name('their_fno.py')}"]  # the same settings suit it best

_KEPT = Path("runs", "bench-accuracy")  # the runs of the paper's recipe, which are not timed
_PAPERS = [
    "model={predicts: state, scale: none}",
    "training={iterations: 5000, batch_size: 64, schedule: plateau, learning_rate: 1e-3, precision: fp32}",
]


class Reached(NamedTuple):
    goal: float
    error: float
    steps: int
    seconds: float


def _study(*changes: str) -> Study:
    return load_study("fast", ["evaluation.stride=1", *changes])


def _error(record: dict[str, Any], length: int = 1) -> float:
    return record["errors"][str(length)]["error_percent"] or float("inf")


class Accuracy:
    def __init__(self, overrides: list[str], threads: int) -> None:
        self._overrides, self._threads = overrides, threads
        self.papers = Workspace(_study(*_PAPERS, *overrides), _KEPT)
        self._records = finish(self.papers, self.papers.runs, threads)

    def reached(self, *changes: str) -> dict[str, list[Reached]]:
        """By dataset and seed, the shortest of some whole runs that ends at or below the goal, or else the longest."""
        found: dict[int, Reached] = {}
        with tempfile.TemporaryDirectory() as folder:
            for steps in ITERATIONS:
                steps = min(steps, self.papers.study.training.iterations)
                own = [*self._overrides, *changes, f"training.iterations={steps}", f"store={self.papers.root}"]
                workspace = Workspace(_study(*own), folder)
                left = [i for i in range(len(self._records)) if i not in found or found[i].error > found[i].goal]
                records = finish(workspace, [workspace.runs[i] for i in left], self._threads)
                for i, record in zip(left, records, strict=True):
                    found[i] = Reached(_error(self._records[i]), _error(record), steps, record["train_seconds"])
        by_dataset: dict[str, list[Reached]] = {}
        for i, run in enumerate(self.papers.runs):
            by_dataset.setdefault(run.labels["dataset"], []).append(found[i])
        return by_dataset

    def thinned(self, stride: int) -> Iterator[float]:
        """How far the errors of the paper's recipe move, as shares of themselves, if fewer starts are scored."""
        with tempfile.TemporaryDirectory() as folder:
            changes = [*_PAPERS, *self._overrides, f"evaluation.stride={stride}", f"store={self.papers.root}"]
            workspace = Workspace(_study(*changes), folder)
            for run in workspace.runs:
                workspace.folder(run).mkdir(parents=True)
                shutil.copy(self.papers.folder(run) / MODEL, workspace.folder(run))
            records = finish(workspace, workspace.runs, self._threads)
        for run, whole, part in zip(workspace.runs, self._records, records, strict=True):
            yield from (abs(_error(part, length) / _error(whole, length) - 1) for length in (1, run.rollout))


def baselines_seconds(run: Run) -> float:
    """Of all its steps, in the process that calls it."""
    step, started = workloads.baseline_step(run).call, time.perf_counter()
    for _ in range(run.training.iterations):
        step()
    return time.perf_counter() - started
