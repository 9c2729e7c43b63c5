"""Which tasks to start, how much time and memory to ask for, and what to refuse before anything is spent."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from prelowd_hpc.errors import InputError
from prelowd_hpc.experiments.claims import Cause
from prelowd_hpc.experiments.site import Limits, Site, parse_minutes
from prelowd_hpc.experiments.status import StudyStatus, TaskStatus
from prelowd_hpc.experiments.study.cost import disk_bytes
from prelowd_hpc.experiments.study.tasks import Task
from prelowd_hpc.experiments.task_state import TaskState
from prelowd_hpc.experiments.workspace import MODEL
from prelowd_hpc.io.files import check_room, nearest_existing


@dataclass(frozen=True)
class RetryPolicy:
    """Which failed tasks run again. By default all do.

    Attributes:
        limits: The site profile's caps on attempts, time and memory, if they apply.
        unattended: Whether this is `resume --watch`, which skips failures that a plain retry would repeat.
    """

    limits: Limits | None = None
    unattended: bool = False

    def reason_not_to_retry(self, status: TaskStatus) -> str | None:
        """Why a failed task must not run again, as a phrase for the user. None if it may."""
        if status.ending is None or not status.ending.cause.is_failure:
            return None
        cause, had = status.ending.cause, status.allocation
        if self.unattended and cause.needs_user:
            return f"{cause.value}, which --watch does not retry. See `prelowd logs --failed`, then use plain `resume`"
        if self.limits is None:
            return None
        endings = [attempt.ending for attempt in status.stored.attempts]
        if status.inferred:
            last = status.stored.last
            endings = [*(endings[:-1] if last and last.allocation == had else endings), status.ending]
        if sum(ending is None or ending.cause.uses_an_attempt for ending in endings) >= self.limits.attempts:
            return f"failed {self.limits.attempts} times, the limit. Raise limits.attempts, or use `submit` or `run`"
        if self.unattended and had:
            if cause is Cause.OUT_OF_MEMORY and had.memory_gb >= self.limits.memory_gb:
                return "out of memory at the profile's cap. Raise limits.memory_gb"
            if cause is Cause.OUT_OF_MEMORY and not had.memory_gb:
                return "out of memory, which the profile leaves to the site. Ask for more cores or larger nodes"
            if cause is Cause.TIME_LIMIT and had.minutes >= parse_minutes(self.limits.minutes):
                return "out of time at the profile's cap. Raise limits.minutes"
        return None


@dataclass
class Selection:
    """The result of `choose`.

    Attributes:
        chosen: The tasks to start, each after its inputs.
        alive: How many were left alone because they are queued or running.
        held_back: How many cannot start, by reason.
    """

    chosen: list[TaskStatus] = field(default_factory=list)
    alive: int = 0
    held_back: Counter[str] = field(default_factory=Counter)


def choose(study_status: StudyStatus, tasks: list[Task], retries: RetryPolicy, site: Site | None = None) -> Selection:
    """Pick from `tasks` those that are not done, queued or running, and whose inputs exist or will be made.

    A task whose Slurm job is stuck is picked too, unless it would be submitted with a `site` that changes nothing.
    """
    selection = Selection()
    chosen: set[str] = set()
    lacking: set[str] = set()
    statuses = study_status.of(tasks)
    unwanted = _unwanted_inputs(statuses)
    is_helped = {stuck.job.number: site and stuck.is_helped_by(site) for stuck, _ in study_status.stuck_jobs()}
    for status in statuses:
        name, parents = status.task.id, {parent.id for parent in status.stored.inputs}
        if status.state == "done" or name in unwanted:
            continue
        if status.stuck and site and not is_helped[status.stuck.job.number]:
            selection.held_back["whose jobs are stuck"] += 1
            lacking.add(name)
        # A queued child would reach the front before a parent that is only sent now.
        elif status.alive and not (status.stuck or (status.state == "queued" and parents & chosen)):
            selection.alive += 1
        elif reason := Cause.BLOCKED.value if parents & lacking else retries.reason_not_to_retry(status):
            selection.held_back[reason] += 1
            lacking.add(name)
        else:
            selection.chosen.append(status)
            chosen.add(name)
    return selection


def _unwanted_inputs(statuses: list[TaskStatus]) -> set[str]:
    """The ids of datasets and pretrainings that no unfinished task among these still needs."""
    inputs = {parent.id for status in statuses for parent in status.task.inputs}
    for status in reversed(statuses):
        if status.state != "done" and status.task.id not in inputs:
            inputs -= {parent.id for parent in status.stored.inputs}
    return inputs


def resources(status: TaskStatus, site: Site) -> tuple[int, float]:
    """The minutes and GB to request for a task.

    They are the profile's. After the task ran out of time or memory, that is doubled, up to the profile's limits.
    """
    stage = site.stage(status.task.stage)
    minutes, memory = parse_minutes(stage.minutes), stage.gigabytes
    past = [(attempt.ending, attempt.allocation) for attempt in status.stored.attempts]
    for ending, had in [*past, (status.ending, status.allocation)]:
        if ending and had and ending.cause is Cause.TIME_LIMIT:
            minutes = max(minutes, min(2 * had.minutes, parse_minutes(site.limits.minutes)))
        if ending and had and ending.cause is Cause.OUT_OF_MEMORY and memory:
            memory = max(memory, min(2 * had.memory_gb, site.limits.memory_gb))
    return minutes, memory


def check_no_retraining(chosen: list[TaskStatus]) -> None:
    """Refuse to score finished runs in a new way if their weights are gone, since that would train them again."""
    lost = [s for s in chosen if s.task.stage == "finetune" and s.stored.record and MODEL not in s.stored.names]
    if lost:
        scored = " or ".join(filter(str.isdecimal, lost[0].stored.record["errors"])) if lost[0].stored.record else ""
        raise InputError(
            f"{len(lost)} finished runs kept no weights, so they cannot be scored in another way.\n"
            f"Set evaluation.rollout to {scored or 'what it was'} and leave their metrics and test set as they were, "
            "or pass --replace to train them again."
        )


def check_disk(unfinished: list[TaskState], *, weights: bool = False) -> None:
    """Refuse tasks whose datasets, and with `weights` whose models, would not fit on the disk."""
    sizes: Counter[Path] = Counter()
    for stored in unfinished:
        if stored.task.stage == "generate":
            there = sum(path.stat().st_size for path in stored.folder.glob("shard-*.h5"))
            sizes[stored.folder] += disk_bytes(stored.task) - there
        elif weights:
            sizes[stored.folder.parent] += disk_bytes(stored.task)
    needs: dict[int, tuple[Path, int]] = {}
    for folder, size in sizes.items():
        place = nearest_existing(folder)
        device = place.stat().st_dev
        needs[device] = place, needs.get(device, (place, 0))[1] + size
    less = "Lower data.samples or the resolution" + ", set keep_weights to false" * weights
    for place, size in needs.values():
        what = "The study needs" if weights else "The data needs"
        check_room(place, size, f"{less}, or point `store` or --out at a larger disk.", what)
