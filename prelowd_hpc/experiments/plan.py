"""What a study will cost in time, disk and memory, before anything is spent."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from prelowd_hpc.errors import DamagedError, InputError, SchedulerError
from prelowd_hpc.experiments.policy import RetryPolicy, check_disk, choose
from prelowd_hpc.experiments.site import Site, Train, parse_minutes
from prelowd_hpc.experiments.slurm import queries
from prelowd_hpc.experiments.slurm.arrays import pack, waves
from prelowd_hpc.experiments.status import StudyStatus, TaskStatus
from prelowd_hpc.experiments.study.checks import limitations
from prelowd_hpc.experiments.study.cost import disk_bytes, memory_bytes, work
from prelowd_hpc.experiments.study.schema import Study
from prelowd_hpc.experiments.study.tasks import STAGES, ModelImport, Run, Task, short_hash
from prelowd_hpc.experiments.workspace import Workspace
from prelowd_hpc.hardware import host
from prelowd_hpc.io.files import cache_folder
from prelowd_hpc.io.records import read_record


def probe_path(site: Site, study: Study) -> Path:
    """The cache file for the speed that `doctor --probe` measured for this model on this site's nodes."""
    sizes = study.model_dump(mode="json", include={"model", "source", "target"})
    hardware = site.stage("finetune").model_dump(mode="json", exclude={"minutes", "memory_gb"})
    return cache_folder() / f"probe-{short_hash([hardware, sizes])}.json"


class Estimator:
    """Predicts a task's wall time as its `cost.work` times the seconds per unit that its stage has taken so far.

    Args:
        study_status: Its finished tasks give the speed, with any early stopping.
        site: For a stage without finished tasks, the speed that `doctor --probe` measured there is used.
    """

    def __init__(self, study_status: StudyStatus, site: Site | None = None) -> None:
        self._seconds: dict[str, float] = defaultdict(float)
        self._work: dict[str, float] = defaultdict(float)
        self._probed: dict[str, float] = {}
        for status in study_status.statuses.values():
            if status.stored.finished and status.stored.record:
                self.add(status.task, status.stored.record["wall_seconds"])
        if site:
            with contextlib.suppress(FileNotFoundError, DamagedError):
                self._probed = read_record(probe_path(site, study_status.workspace.study))["seconds_per_work"]

    def add(self, task: Task, seconds: float, fraction: float = 1) -> None:
        """Count that a task took these seconds for this fraction of its work."""
        if not isinstance(task, ModelImport):
            self._seconds[task.stage] += seconds
            self._work[task.stage] += work(task) * fraction

    def source(self, stage: str) -> str | None:
        """Where the stage's speed comes from, in words, or None if it is unknown."""
        return self._rate(stage)[1]

    def seconds(self, task: Task) -> float | None:
        """The task's expected wall time, or None if nothing has been measured."""
        rate = self._rate(task.stage)[0]
        return None if rate is None else rate * work(task)

    def total(self, tasks: Iterable[Task]) -> float | None:
        """The expected seconds of all these tasks, or None if a run's are unknown. Unknown datasets count as 0."""
        estimates = [self.seconds(task) or (None if isinstance(task, Run) else 0.0) for task in tasks]
        return None if None in estimates else sum(filter(None, estimates))

    def _rate(self, stage: str) -> tuple[float | None, str | None]:
        if self._work[stage]:
            return self._seconds[stage] / self._work[stage], "finished tasks"
        if stage in self._probed:
            return self._probed[stage], "the probe, for all iterations"
        other = {"pretrain": "finetune", "finetune": "pretrain"}.get(stage, stage)
        if self._work[other]:
            return self._seconds[other] / self._work[other], f"finished {other} tasks"
        return None, None


def plan(workspace: Workspace, tasks: list[Task], site: Site | None) -> dict[str, Any]:
    """Estimate what these tasks need, as the content of `prelowd plan --json`.

    Hours are summed over the unfinished tasks. With a `site`, the job arrays that `submit` would send are listed too.
    """
    study_status = StudyStatus(workspace)
    chosen = choose(study_status, tasks, RetryPolicy()).chosen
    estimator = Estimator(study_status, site)
    remaining = {stage: [status.task for status in chosen if status.task.stage == stage] for stage in STAGES}
    kept = [task for task in tasks if task.stage != "finetune" or workspace.study.keep_weights]
    hours = {
        stage: estimator.total(left) if estimator.source(stage) or not left else None
        for stage, left in remaining.items()
    }
    summary: dict[str, Any] = {
        "format_version": 1,
        "name": workspace.study.name,
        "workspace": str(workspace.root),
        "tasks": {stage: sum(task.stage == stage for task in tasks) for stage in STAGES},
        "remaining": {stage: len(left) for stage, left in remaining.items()},
        "disk_gb": {stage: sum(disk_bytes(task) for task in kept if task.stage == stage) / 1e9 for stage in STAGES},
        "memory_gb": {stage: _memory(task for task in tasks if task.stage == stage) for stage in STAGES},
        "hours": {stage: None if seconds is None else seconds / 3600 for stage, seconds in hours.items()},
        "estimated_from": {stage: estimator.source(stage) for stage in STAGES},
        "warnings": limitations(workspace.study),
    }
    try:
        check_disk([status.stored for status in chosen], weights=workspace.study.keep_weights)
    except InputError as error:
        summary["warnings"].append(" ".join(str(error).splitlines()))
    summary["warnings"] += _short_of_memory(summary["memory_gb"], site)
    if site:
        summary["arrays"] = _arrays(chosen, site, estimator, summary["warnings"])
    return summary


def _memory(tasks: Iterable[Task]) -> float | None:
    """The peak memory in GB of the largest run among these tasks."""
    alike = {(id(run.model), run.config, run.samples): run for run in tasks if isinstance(run, Run)}
    return max(map(memory_bytes, alike.values())) / 1e9 if alike else None


def _short_of_memory(needs: dict[str, float | None], site: Site | None) -> Iterator[str]:
    """A warning for each stage whose largest run needs more GB than the machine or the profile has."""
    for name, need in needs.items():
        stage = site.stage(name) if site else None
        if isinstance(stage, Train) and (stage.wants_gpus or not stage.gigabytes):
            continue
        has = stage.gigabytes * 2**30 / stage.runs_at_once if isinstance(stage, Train) else host.available_memory()
        if need and need * 1e9 > has:
            yield (
                f"The largest {name} run takes about {need:,.1f} GB of memory on a CPU, and "
                f"{'the profile gives it' if site else 'this machine has'} {has / 1e9:,.1f} GB. Samples that do not "
                f"fit are read from disk. If that is not enough, {'raise memory_gb' if site else 'use a larger one'}."
            )


def max_array_size(warnings: list[str]) -> int:
    """The cluster's MaxArraySize. If Slurm cannot be asked, its default, with a line added to `warnings`."""
    try:
        return queries.max_array_size()
    except SchedulerError as error:
        warnings.append(f"{error} Assuming Slurm's default MaxArraySize, {queries.DEFAULT_ARRAY_SIZE}.")
        return queries.DEFAULT_ARRAY_SIZE


def _arrays(chosen: list[TaskStatus], site: Site, estimator: Estimator, warnings: list[str]) -> list[dict[str, Any]]:
    """Describe the job arrays for these tasks, and warn of an element that would exceed its time limit."""
    batches = pack(chosen, site)
    seconds = {status.task.id: estimator.seconds(status.task) or 0 for status in chosen}
    for batch in batches:
        stage = site.stage(batch.stage)
        at_once = stage.runs_at_once if isinstance(stage, Train) else 1
        packs = [[seconds[name] for name in names] for names in batch.elements]
        longest = max(max(sum(times) / at_once, *times) for times in packs) / 60
        if longest > parse_minutes(stage.minutes):
            warnings.append(
                f"A pack of {batch.stage} tasks needs about {longest:,.0f} min, and its time limit is {batch.minutes}. "
                "It would finish only through requeues: lower pack or raise minutes."
            )
    return [
        {
            "wave": number,
            "stage": batch.stage,
            "elements": len(batch.elements),
            "tasks": sum(map(len, batch.elements)),
            "at_once": throttle,
            "minutes": batch.minutes,
            "memory_gb": batch.memory_gb,
        }
        for number, wave in enumerate(waves(batches, max_array_size(warnings), site.max_parallel), start=1)
        for batch, throttle in wave
    ]
