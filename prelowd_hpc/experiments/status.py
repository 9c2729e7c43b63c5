"""The state of every task of a study, from its files and from what Slurm says of its job."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from prelowd_hpc.experiments.claims import Allocation, Cause, Outcome, record_ending
from prelowd_hpc.experiments.slurm.cluster import QueueSnapshot
from prelowd_hpc.experiments.slurm.jobs import Job
from prelowd_hpc.experiments.slurm.stuck import StuckJob
from prelowd_hpc.experiments.study.tasks import Task
from prelowd_hpc.experiments.task_state import TaskState, read_state, read_states
from prelowd_hpc.experiments.workspace import Workspace

STATES = ("done", "running", "queued", "todo", "blocked", "stuck", "failed")


@dataclass
class TaskStatus:
    """One task's state.

    Attributes:
        stored: What its folder holds.
        state: One of `STATES`.
        ending: Why it failed or is blocked.
        note: An explanation of any other state.
        allocation: The Slurm job that has it, or had it last.
        inferred: Whether `ending` was deduced from Slurm or a dead process, and is not in the task's files yet.
        stuck: The job that cannot start: its own, or one that it waits for.
    """

    stored: TaskState
    state: str
    ending: Outcome | None = None
    note: str | None = None
    allocation: Allocation | None = None
    inferred: bool = False
    stuck: StuckJob | None = None

    @property
    def task(self) -> Task:
        return self.stored.task

    @property
    def alive(self) -> bool:
        """Whether a process or a job has the task. A stuck job may yet be released."""
        return self.state in ("running", "queued", "stuck")

    @property
    def reason(self) -> str | None:
        return str(self.ending) if self.ending else self.note

    def as_json(self) -> dict[str, Any]:
        """Its entry in `prelowd status --json`."""
        return {
            "id": self.task.id,
            "stage": self.task.stage,
            "state": self.state,
            "reason": self.reason,
            "cause": self.ending.cause.name.lower() if self.ending else None,
            "job_id": self.allocation.job_id if self.allocation else None,
            "attempts": self.stored.attempt_count,
            "dir": str(self.stored.folder),
            **self.task.coordinates,
        }


class StudyStatus:
    """The state of all of a study's tasks. Making one reads their folders and Slurm's queue, and writes nothing.

    Args:
        workspace: The study and its folder.
        known: What the tasks' folders hold, by id, in place of reading them. A cached view serves only for display.
        trust_silence: If Slurm cannot be asked, go by the files alone. Otherwise submitted tasks count as queued.

    Attributes:
        statuses: By task id, each after its inputs.
        cluster: The workspace's Slurm jobs.
    """

    def __init__(
        self, workspace: Workspace, known: dict[str, TaskState] | None = None, *, trust_silence: bool = False
    ) -> None:
        self.workspace = workspace
        self.cluster = QueueSnapshot(workspace.root)
        self._stored = known or read_states(workspace, workspace.tasks)
        if self.cluster.jobs and not all(stored.usable for stored in self._stored.values()):
            self.cluster.refresh()
            # A task whose job has just left the queue may have finished since the first look.
            self._stored |= read_states(workspace, [s.task for s in self._stored.values() if not s.usable])
        elif self._is_yet_to_collate():
            self.cluster.refresh()
            self.cluster.problem = None  # no task depends on the answer
        self._jobs = {job.name: job for job in self.cluster.jobs}
        self._elements = {} if trust_silence and self.cluster.problem else self._latest_elements()
        others = [*self.cluster.elsewhere, *(job for job in self.cluster.live_jobs() if job.is_stranded)]
        self._sent_from_elsewhere = {name for job in others for pack in job.batch.elements for name in pack}
        self._needed = self._needed_inputs()
        self.statuses: dict[str, TaskStatus] = {}
        for name, stored in self._stored.items():
            self.statuses[name] = self._with_parents(self._own_status(stored))

    def of(self, tasks: list[Task]) -> list[TaskStatus]:
        return [self.statuses[task.id] for task in tasks]

    def stuck_jobs(self) -> list[tuple[StuckJob, int]]:
        """Each job that cannot start and is still needed, with the number of tasks that it holds up."""
        counts = Counter(status.stuck.job.number for status in self.statuses.values() if status.stuck)
        found = {stuck.job.number: stuck for stuck in self.cluster.stuck.values()}
        return [(stuck, counts[number]) for number, stuck in found.items() if counts[number] or stuck.job.closes]

    def _is_yet_to_collate(self) -> bool:
        """Whether the latest closing job, which writes the tables, has not started."""
        closing_job = next((job for job in reversed(self.cluster.jobs) if job.closes), None)
        return bool(
            closing_job
            and closing_job.submitted_from_here
            and not (closing_job.cancelled or closing_job.log(0).exists())
        )

    def record_inferred_outcome(self, status: TaskStatus) -> None:
        """Store a deduced outcome in the task's folder before it runs again, since Slurm forgets old jobs."""
        if status.inferred and status.ending:
            record_ending(status.stored.folder, status.stored.last, status.allocation, status.ending)
            status.stored, status.inferred = read_state(self.workspace, status.task), False

    def _latest_elements(self) -> dict[str, tuple[Job, int]]:
        """By task id, the job and array index that it was last given to, or the closing job that holds it back."""
        elements: dict[str, tuple[Job, int]] = {}
        for job in self.cluster.jobs:
            if not job.submitted_from_here:  # it does nothing for this folder
                continue
            if job.job_id:
                elements |= {name: (job, i) for i, pack in enumerate(job.batch.elements) for name in pack}
            if job.job_id and not self.cluster.is_abandoned(job):
                elements |= {name: (job, 0) for batch in job.backlog for pack in batch.elements for name in pack}
        return elements

    def _needed_inputs(self) -> set[str]:
        """The ids of the fine-tunings without a result, and of the missing tasks that they depend on."""
        needed: set[str] = set()
        for name, stored in reversed(self._stored.items()):
            if not stored.usable and (name in needed or stored.task.stage == "finetune"):
                needed |= {name, *(parent.id for parent in stored.inputs)}
        return needed

    def _own_status(self, stored: TaskState) -> TaskStatus:
        """A task's state, whatever those of its inputs are."""
        if stored.usable:
            return TaskStatus(stored, "done", allocation=stored.allocation)
        last, element = stored.last, self._elements.get(stored.task.id)
        if last and last.is_alive() and (last.on_this_host or not self._has_ended(last.allocation)):
            return TaskStatus(stored, "running", allocation=last.allocation)
        if last and (now := read_state(self.workspace, stored.task)).usable:  # finished since its folder was listed
            return self._own_status(now)
        if stored.task.id not in self._needed:
            return TaskStatus(stored, "done", note="its files are gone, and no unfinished task needs them")
        if element:
            job, index = element
            tried_here = last is not None and last.allocation == job.allocation(index)
            # An attempt that is newer than the submission, and is not this job's, was made by another command.
            attempts_before = job.frozen.seen.get(stored.task.id, 0)
            tried_elsewhere = last is not None and not tried_here and last.number > attempts_before
            if stuck := self.cluster.stuck.get((job.number, index)):
                if not ((tried_here or tried_elsewhere) and last and last.ending and last.ending.cause.is_failure):
                    note = stuck.why if stuck.job is job else f"its job waits for another: {stuck.why}"
                    return TaskStatus(stored, "stuck", note=note, allocation=job.allocation(index), stuck=stuck)
            elif self.cluster.problem or self.cluster.entry(job, index):
                if not (tried_here and last and last.ending and last.ending.cause is not Cause.INTERRUPTED):
                    return self._queued(stored, job, index)
            elif tried_here:
                return self._ended_in(stored, job, index)
            elif not tried_elsewhere:
                return self._never_reached(stored, job, index)
        return self._from_files(stored)

    def _has_ended(self, allocation: Allocation | None) -> bool:
        if allocation is None or allocation.job_name not in self._jobs or self.cluster.problem:
            return False
        return not self.cluster.entry(self._jobs[allocation.job_name], allocation.element)

    def _queued(self, stored: TaskState, job: Job, index: int) -> TaskStatus:
        entry = self.cluster.entry(job, index)
        if entry is None:
            note = "it was submitted, and Slurm cannot be asked"
        elif job.closes:
            note = "waiting for room under the submit limit"
        else:
            note = "waiting for its turn in a running job" if entry.state == "RUNNING" else f"Slurm: {entry.reason}"
        return TaskStatus(stored, "queued", note=note, allocation=job.allocation(index))

    def _from_files(self, stored: TaskState) -> TaskStatus:
        last, allocation = stored.last, stored.allocation
        if last and last.ending is None:
            ending = Outcome(Cause.KILLED, "its process ended without recording an outcome")
            return TaskStatus(stored, "failed", ending, allocation=allocation, inferred=True)
        if last and last.ending and last.ending.cause.is_failure:
            return TaskStatus(stored, "failed", last.ending, allocation=allocation)
        if stored.damage:
            return TaskStatus(stored, "failed", Outcome(Cause.DAMAGED, stored.damage), allocation=allocation)
        if last and last.ending and last.ending.cause is Cause.INTERRUPTED:
            return TaskStatus(stored, "todo", note=str(last.ending), allocation=allocation)
        if stored.task.id in self._sent_from_elsewhere:
            return TaskStatus(stored, "todo", note="its job was submitted from another folder")
        if stored.record:
            note = "to be scored for this rollout" if stored.task.stage == "finetune" else "some of its files are gone"
            return TaskStatus(stored, "todo", note=note)
        return TaskStatus(stored, "todo")

    def _ended_in(self, stored: TaskState, job: Job, index: int) -> TaskStatus:
        """The state of a task that an ended job had begun. A killed process records no cause, so Slurm is asked."""
        own = stored.last.ending if stored.last else None
        unexplained = own is None or own.cause in (Cause.INTERRUPTED, Cause.KILLED)
        if unexplained and (imposed := self.cluster.outcome_from_slurm(job, index)):
            return TaskStatus(stored, "failed", imposed, allocation=job.allocation(index), inferred=True)
        return self._from_files(stored)

    def _never_reached(self, stored: TaskState, job: Job, index: int) -> TaskStatus:
        """The state of a task whose job ended without starting it."""
        allocation, imposed = job.allocation(index), self.cluster.outcome_from_slurm(job, index)
        if not (imposed and imposed.cause is Cause.CANCELLED):
            pack = (
                [] if job.closes else [self._stored[name] for name in job.batch.elements[index] if name in self._stored]
            )
            if job.closes or any(a.allocation == allocation for sibling in pack for a in sibling.attempts):
                return TaskStatus(stored, "todo", note="its job ended before its turn", allocation=allocation)
        ending = imposed or self.cluster.outcome_from_log(job, index)
        return TaskStatus(stored, "failed", ending, allocation=allocation, inferred=True)

    def _with_parents(self, status: TaskStatus) -> TaskStatus:
        """Mark a waiting task as blocked if one of its inputs has failed."""
        if status.state in ("todo", "queued"):
            for parent in status.stored.inputs:
                if self.statuses[parent.id].state in ("failed", "blocked"):
                    return TaskStatus(
                        status.stored, "blocked", Outcome(Cause.BLOCKED, parent.id), None, status.allocation
                    )
        return status
