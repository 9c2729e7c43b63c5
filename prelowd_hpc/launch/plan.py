"""What a study would cost, before anything is spent."""

from collections.abc import Iterable, Iterator
from typing import Any

from prelowd_hpc.config.site import Site, Train, parse_minutes
from prelowd_hpc.errors import InputError, SchedulerError
from prelowd_hpc.launch import hardware
from prelowd_hpc.launch.estimate import Estimator
from prelowd_hpc.launch.policy import Retries, choose
from prelowd_hpc.launch.refusals import check_disk
from prelowd_hpc.launch.slurm import queries
from prelowd_hpc.launch.slurm.arrays import pack, waves
from prelowd_hpc.launch.status import Status, Survey
from prelowd_hpc.study.cost import disk_bytes, memory_bytes
from prelowd_hpc.study.omissions import omissions
from prelowd_hpc.study.tasks import STAGES, Run, Task
from prelowd_hpc.workspace.layout import Workspace


def plan(workspace: Workspace, tasks: list[Task], site: Site | None) -> dict[str, Any]:
    """The content of `plan --json`. Hours are summed over the tasks that remain."""
    survey = Survey(workspace)
    chosen = choose(survey, tasks, Retries()).chosen
    estimator = Estimator(survey, site)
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
        "warnings": omissions(workspace.study),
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
    """Of the largest run. Those of other seeds are alike."""
    alike = {(id(run.model), run.config, run.samples): run for run in tasks if isinstance(run, Run)}
    return max(map(memory_bytes, alike.values())) / 1e9 if alike else None


def _short_of_memory(needs: dict[str, float | None], site: Site | None) -> Iterator[str]:
    for name, need in needs.items():
        stage = site.stage(name) if site else None
        if isinstance(stage, Train) and (stage.wants_gpus or not stage.gigabytes):
            continue
        has = stage.gigabytes * 2**30 / stage.runs_at_once if isinstance(stage, Train) else hardware.memory()
        if need and need * 1e9 > has:
            yield (
                f"The largest {name} run takes about {need:,.1f} GB of memory on a CPU, and "
                f"{'the profile gives it' if site else 'this machine has'} {has / 1e9:,.1f} GB. Samples that do not "
                f"fit are read from disk. If that is not enough, {'raise memory_gb' if site else 'use a larger one'}."
            )


def max_array_size(warnings: list[str]) -> int:
    """The cluster's, or Slurm's default with a warning."""
    try:
        return queries.max_array_size()
    except SchedulerError as error:
        warnings.append(f"{error} Assuming Slurm's default MaxArraySize, {queries.DEFAULT_ARRAY_SIZE}.")
        return queries.DEFAULT_ARRAY_SIZE


def _arrays(chosen: list[Status], site: Site, estimator: Estimator, warnings: list[str]) -> list[dict[str, Any]]:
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
