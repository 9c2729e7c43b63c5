"""What runs now, and with which resources."""

from collections import Counter
from dataclasses import dataclass, field

from prelowd_hpc.config.site import Limits, Site, parse_minutes
from prelowd_hpc.launch.status import Status, Survey
from prelowd_hpc.study.tasks import Task
from prelowd_hpc.workspace.causes import Cause


@dataclass(frozen=True)
class Retries:
    """Which failed tasks run again. By default, all."""

    limits: Limits | None = None
    unattended: bool = False

    def objection(self, status: Status) -> str | None:
        if status.ending is None or not status.ending.cause.is_failure:
            return None
        cause, had = status.ending.cause, status.allocation
        if self.unattended and cause.needs_a_person:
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
class Choice:
    chosen: list[Status] = field(default_factory=list)
    alive: int = 0
    held_back: Counter[str] = field(default_factory=Counter)  # by reason


def choose(survey: Survey, tasks: list[Task], retries: Retries, site: Site | None = None) -> Choice:
    """Of `tasks`, those that are neither done, queued nor running, and whose inputs will be there.

    Stuck tasks are among them, unless they would go to a `site` that cannot help.
    """
    choice = Choice()
    chosen: set[str] = set()
    lacking: set[str] = set()
    statuses = survey.of(tasks)
    unwanted = _unwanted_inputs(statuses)
    is_helped = {stuck.job.number: site and stuck.is_helped_by(site) for stuck, _ in survey.stuck_jobs()}
    for status in statuses:
        name, parents = status.task.id, {parent.id for parent in status.stored.inputs}
        if status.state == "done" or name in unwanted:
            continue
        if status.stuck and site and not is_helped[status.stuck.job.number]:
            choice.held_back["whose jobs are stuck"] += 1
            lacking.add(name)
        # A queued child would reach the front before a parent that is only sent now.
        elif status.alive and not (status.stuck or (status.state == "queued" and parents & chosen)):
            choice.alive += 1
        elif objection := Cause.BLOCKED.value if parents & lacking else retries.objection(status):
            choice.held_back[objection] += 1
            lacking.add(name)
        else:
            choice.chosen.append(status)
            chosen.add(name)
    return choice


def _unwanted_inputs(statuses: list[Status]) -> set[str]:
    """Missing data and pretrainings whose dependants among these tasks can all do without them."""
    inputs = {parent.id for status in statuses for parent in status.task.inputs}
    for status in reversed(statuses):
        if status.state != "done" and status.task.id not in inputs:
            inputs -= {parent.id for parent in status.stored.inputs}
    return inputs


def resources(status: Status, site: Site) -> tuple[int, float]:
    """Minutes and GB: the profile's, or twice what the task has run out of, up to the profile's limits."""
    stage = site.stage(status.task.stage)
    minutes, memory = parse_minutes(stage.minutes), stage.gigabytes
    past = [(attempt.ending, attempt.allocation) for attempt in status.stored.attempts]
    for ending, had in [*past, (status.ending, status.allocation)]:
        if ending and had and ending.cause is Cause.TIME_LIMIT:
            minutes = max(minutes, min(2 * had.minutes, parse_minutes(site.limits.minutes)))
        if ending and had and ending.cause is Cause.OUT_OF_MEMORY and memory:
            memory = max(memory, min(2 * had.memory_gb, site.limits.memory_gb))
    return minutes, memory
