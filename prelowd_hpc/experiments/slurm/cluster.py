"""The state of a workspace's Slurm jobs, from one `squeue`, and one `sacct` if a job has ended with work left."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from prelowd_hpc.errors import SchedulerError
from prelowd_hpc.experiments.claims import GPU_OUT_OF_MEMORY_PATTERN, Cause, Outcome
from prelowd_hpc.experiments.site import Site
from prelowd_hpc.experiments.slurm import queries
from prelowd_hpc.experiments.slurm.jobs import Job, read_jobs
from prelowd_hpc.experiments.slurm.queries import QueueEntry
from prelowd_hpc.experiments.slurm.stuck import StuckJob, StuckJobDetector
from prelowd_hpc.io.files import tail

# Lines that an element writes to its log.
STARTED = "prelowd: element started"
OUT_OF_TIME = "prelowd: out of time"

# In order of precedence: a cause, the job states that mean it, and a pattern for what Slurm writes to the log.
_CAUSES = [
    (Cause.GPU_OUT_OF_MEMORY, set[str](), GPU_OUT_OF_MEMORY_PATTERN),
    (
        Cause.OUT_OF_MEMORY,
        {"OUT_OF_MEMORY"},
        r"oom[-_]kill|exceeded (job |step |step/job )?memory limit|: task \S+: Out Of Memory",
    ),
    (Cause.TIME_LIMIT, {"TIMEOUT", "DEADLINE"}, rf"DUE TO TIME LIMIT|{OUT_OF_TIME}"),
    (Cause.NODE_FAILURE, {"NODE_FAIL", "BOOT_FAIL"}, r"DUE TO NODE FAILURE"),
    (Cause.PREEMPTED, {"PREEMPTED"}, r"DUE TO PREEMPTION"),
    (Cause.CANCELLED, {"CANCELLED"}, r"\*\*\* JOB \S+ ON \S+ CANCELLED AT"),
]
_IMPOSED = {state for _, states, _ in _CAUSES for state in states}
_STOPPED = "CANCELLED AT"
_FROM_LAUNCHERS = r"srun:|Abort\(|.*\*\*\* STEP "


class QueueSnapshot:
    """A workspace's job records and, after `refresh`, their places in Slurm's queue.

    The records are read before the queue, so a job that has an id and is not in the queue has ended.
    """

    def __init__(self, root: Path) -> None:
        self.jobs = read_jobs(root)
        self.problem: str | None = None  # why the queue is unknown
        self.duplicates: list[Job] = []  # live, and sent twice because the controller's answer was lost
        self.elsewhere: list[Job] = []  # live, and those of the workspace that this is a copy of
        self._entries: dict[int, dict[int, QueueEntry]] = defaultdict(dict)  # by job number and element
        self.stuck: dict[tuple[int, int], StuckJob] = {}  # likewise: what each element that cannot start waits for
        self._outcomes: dict[tuple[int, int], Outcome | None] = {}

    def refresh(self) -> None:
        """Ask Slurm for the queue. If it does not answer, `problem` says why."""
        self._entries.clear()
        self.duplicates, self.elsewhere, self.stuck = [], [], {}
        try:
            for cluster, jobs in self._by_cluster(self.jobs).items():
                named = {job.name: job for job in jobs}
                entries = queries.queue(named, {job.origin.user for job in jobs}, cluster)
                for entry in sorted(entries, key=lambda entry: (not entry.alive, int(entry.job_id))):
                    if job := named.get(entry.name):
                        self._add_entry(job, entry)
        except SchedulerError as error:
            self.problem = str(error)
        else:
            self._find_stuck()

    def _find_stuck(self) -> None:
        """Fill `stuck` with the elements that cannot start, and with those that depend on them.

        A job depends only on earlier ones, except for a closing job, which is submitted before its arrays.
        """
        by_id: dict[str, StuckJob] = {}
        diagnoses = {cluster: StuckJobDetector(cluster) for cluster in self._by_cluster(self.jobs)}
        for job in sorted(self.live_jobs(), key=lambda job: (job.frozen.number, job.closes, job.number)):
            if not job.submitted_from_here or self.is_abandoned(job):
                continue
            for index, entry in self._entries[job.number].items():
                ahead = next((by_id[name] for name in entry.after if name in by_id), None)
                own = diagnoses[job.origin.cluster].of(entry, job.batch.minutes)
                if entry.alive and (stuck := StuckJob(job, *own) if own else ahead):
                    self.stuck[job.number, index] = stuck
                    by_id.setdefault(entry.job_id, stuck)

    def cancel_stuck(self, site: Site) -> int:
        """Cancel the pending stuck jobs that this profile may get going, and return their number."""
        helped = {stuck.job.number: stuck for stuck in self.stuck.values()}
        helped = {number: stuck for number, stuck in helped.items() if stuck.is_helped_by(site)}
        numbers = {number for (number, _), stuck in self.stuck.items() if stuck.job.number in helped}
        # Last first, or the end of one would release the next.
        jobs = sorted(
            (job for job in self.jobs if job.number in numbers), key=lambda job: (not job.closes, -job.number)
        )
        for job in jobs:
            queries.call("scancel", "--state=PENDING", str(job.job_id), cluster=job.origin.cluster)
        if jobs:
            self.refresh()
        return len(jobs)

    def _add_entry(self, job: Job, entry: QueueEntry) -> None:
        job.job_id = job.job_id or entry.job_id  # its submitter died before it could note the id
        if not (job.submitted_from_here or job.is_stranded):
            self.elsewhere += [job] * (entry.alive and all(job is not other for other in self.elsewhere))
        elif job.job_id == entry.job_id:
            self._entries[job.number].setdefault(entry.element, entry)
        elif entry.alive and all(entry.job_id != duplicate.job_id for duplicate in self.duplicates):
            self.duplicates.append(replace(job, job_id=entry.job_id))

    @staticmethod
    def _by_cluster(jobs: Iterable[Job]) -> dict[str, list[Job]]:
        groups = defaultdict(list)
        for job in jobs:
            groups[job.origin.cluster].append(job)
        return groups

    def cancel(self, jobs: Iterable[Job]) -> None:
        for cluster, own in self._by_cluster(jobs).items():
            queries.call("scancel", *(str(job.job_id) for job in own), cluster=cluster)

    def relocation_warnings(self) -> Iterator[str]:
        """Warn of live jobs that were submitted before the workspace was moved or copied."""
        if stranded := [job for job in self.live_jobs() if job.is_stranded]:
            yield (
                f"This workspace was moved from {stranded[0].origin.root}, where its waiting jobs "
                f"({_ids(stranded)}) will look for it. Move it back, or let `prelowd resume` replace them."
            )
        if self.elsewhere:
            root = self.elsewhere[0].origin.root or "the folder that it was copied or moved from"
            yield (
                f"This workspace is a copy. Its live jobs ({_ids(self.elsewhere)}) belong to {root}, and write "
                "there. Follow or cancel them there, or their runs will be paid for twice."
            )

    def require_queue(self) -> None:
        """Raise a SchedulerError if Slurm could not be asked."""
        if self.problem:
            raise SchedulerError(f"Slurm cannot be asked what is running, so nothing was changed. {self.problem}")

    def entry(self, job: Job, index: int) -> QueueEntry | None:
        """The queue's entry for an array element, or None if that has ended."""
        entry = self._entries[job.number].get(index)
        return entry if entry and entry.alive else None

    def live_jobs(self) -> list[Job]:
        return [job for job in self.jobs if any(entry.alive for entry in self._entries[job.number].values())]

    def is_abandoned(self, job: Job) -> bool:
        """Whether this is a closing job that is still on hold, because its submitter died before releasing it."""
        entry = self.entry(job, 0)
        return job.closes and entry is not None and entry.reason == "JobHeldUser"

    @cached_property
    def _history(self) -> dict[tuple[str, int], set[str]]:
        """The states that sacct has recorded, by job id and array index."""
        names = {job.job_id: job.name for job in self.jobs if job.job_id}
        entries = [
            entry
            for cluster, jobs in self._by_cluster(self.jobs).items()
            for entry in queries.history([job.job_id for job in jobs if job.job_id], cluster)
        ]
        ours = {entry.job_id for entry in entries if names.get(entry.job_id) == entry.name}  # ids are reused
        states = defaultdict(set)
        for entry in entries:
            if entry.job_id in ours:
                states[entry.job_id, entry.element].add(entry.state)
        return states

    def outcome_from_slurm(self, job: Job, index: int) -> Outcome | None:
        """Why Slurm ended an array element, such as its time limit. None if it exited by itself."""
        if (job.number, index) not in self._outcomes:
            self._outcomes[job.number, index] = self._infer_outcome(job, index)
        return self._outcomes[job.number, index]

    def _infer_outcome(self, job: Job, index: int) -> Outcome | None:
        states = set(self._history.get((str(job.job_id), index), ()))
        if entry := self._entries[job.number].get(index):
            states.add(entry.state)
        log = tail(job.log(index)).rpartition(STARTED)[2]  # a requeued element appends to its log
        if job.cancelled and "CANCELLED" in states:
            return Outcome(Cause.CANCELLED)
        if "CANCELLED" in states or (job.cancelled and not states):  # perhaps while it waited after such a requeue
            log = re.sub("DUE TO (PREEMPTION|NODE FAILURE)", "", log)
        for cause, meaning, words in _CAUSES:
            is_outranked = cause is Cause.GPU_OUT_OF_MEMORY and (job.cancelled or states & _IMPOSED or _STOPPED in log)
            if (states & meaning or re.search(words, log, flags=re.IGNORECASE)) and not is_outranked:
                limit = {
                    Cause.OUT_OF_MEMORY: f"{job.batch.memory_gb:g} GB" if job.batch.memory_gb else "the site's default",
                    Cause.TIME_LIMIT: f"{job.batch.minutes} min",
                }
                return Outcome(cause, f"the job had {limit[cause]}" if cause in limit else "")
        if job.cancelled or ("FAILED" not in states and not job.log(index).exists()):
            return Outcome(Cause.CANCELLED)
        return None

    def outcome_from_log(self, job: Job, index: int) -> Outcome:
        """Why an element exited before it began any task: it was killed, or its `setup` or start-up failed."""
        log = tail(job.log(index)).rpartition(STARTED)[2]
        lines = [line.strip() for line in log.splitlines() if line.strip() and not re.match(_FROM_LAUNCHERS, line)]
        rank_failed = "Exited with exit code" in log  # srun then kills the other ranks
        if not lines or (re.search(r"\b(Killed|Terminated)\b", log) and not rank_failed):
            return Outcome(Cause.KILLED, "the job ended before it started a task")
        return Outcome(Cause.EXCEPTION, f"the job ended before it started a task: {lines[-1][:500]}")


def _ids(jobs: list[Job]) -> str:
    return ", ".join(str(job.job_id) for job in jobs)
