"""Submitting tasks to Slurm: as many job arrays as the submit limit allows, and a closing job.

The closing job runs when those arrays have ended. It submits the arrays that did not fit, with a closing job of their
own, and writes the tables. So a study of any size finishes without a process on the login node.
"""

import contextlib
import itertools
import logging
import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from prelowd_hpc.errors import SchedulerError, counted
from prelowd_hpc.experiments.claims import exclusively
from prelowd_hpc.experiments.site import Site, parse_minutes
from prelowd_hpc.experiments.slurm import queries
from prelowd_hpc.experiments.slurm.arrays import ThrottledArray, pack, waves
from prelowd_hpc.experiments.slurm.cluster import QueueSnapshot
from prelowd_hpc.experiments.slurm.jobs import (
    CLOSING,
    ArrayRequest,
    Job,
    Submission,
    code_digest,
    freeze_code,
    next_number,
)
from prelowd_hpc.experiments.slurm.sbatch import (
    BatchScript,
    ClusterFullError,
    SubmitLimitError,
    python_module,
    submit_script,
)
from prelowd_hpc.experiments.status import StudyStatus, TaskStatus
from prelowd_hpc.experiments.study.tasks import STAGES

log = logging.getLogger(__name__)

_WAIT_MINUTES = 5  # between two tries, while other jobs of the user take up the whole submit limit
_MAX_WAITS = 12 * 24 * 7
_RETRY_SECONDS = 10  # while the cluster has no room even for one job


def submission_lock(root: Path) -> contextlib.AbstractContextManager[None]:
    """A lock to hold from reading the queue until changing it, so that two commands cannot submit the same task."""
    return exclusively(root / "slurm" / "lock", "submitting or cancelling jobs of this study")


def submit_tasks(study_status: StudyStatus, chosen: list[TaskStatus], site: Site, max_array_size: int) -> None:
    """Submit tasks to Slurm, in place of any stuck jobs that held them. Call it inside `submission_lock`.

    Args:
        study_status: The state of the study, read while the lock was held.
        chosen: The tasks to submit.
        site: What to ask for.
        max_array_size: The cluster's limit on the elements of an array.
    """
    root = study_status.workspace.root
    for status in chosen:
        study_status.record_inferred_outcome(status)
    freeze_code(root)
    if count := study_status.cluster.cancel_stuck(site):
        log.info("Cancelled %s that could not start.", counted(count, "job"))
    _submit_requests(
        root, study_status.cluster, _freeze(study_status, chosen, site), pack(chosen, site), max_array_size, waits=0
    )


def submit_backlog(closing_job: Job) -> None:
    """From within a closing job, submit the arrays that did not fit earlier and that no later job has taken."""
    with submission_lock(closing_job.root):
        cluster = QueueSnapshot(closing_job.root)
        cluster.refresh()
        this_job = next(job for job in cluster.jobs if job.number == closing_job.number)
        sent = {
            name
            for job in cluster.jobs
            if job.number > this_job.number and job.job_id
            for name in _tasks_in([job.batch, *job.backlog])
        }
        backlog = [replace(b, elements=[p for p in b.elements if not sent.issuperset(p)]) for b in this_job.backlog]
        backlog = [batch for batch in backlog if batch.elements]
        if backlog and not this_job.cancelled:
            _submit_requests(this_job.root, cluster, this_job.frozen, backlog, queries.max_array_size(), this_job.waits)


def preview_scripts(
    study_status: StudyStatus, chosen: list[TaskStatus], site: Site, max_array_size: int
) -> Iterator[str]:
    """The batch scripts that `submit_tasks` would send if all fit. Job ids to come appear as <job name>."""
    root, frozen = study_status.workspace.root, _freeze(study_status, chosen, site)
    yield _script(_new_closing_job(root, frozen, site, frozen.number), site).text
    number = frozen.number
    previous: list[Job] = []
    for wave in waves(pack(chosen, site), max_array_size, site.max_parallel):
        after, previous = _ids_to_wait_for(wave[0].batch, previous, study_status.cluster, site), []
        for batch, throttle in wave:
            job = Job.new(root, number := number + 1, batch, frozen)
            job.job_id = f"<{job.name}>"
            previous.append(job)
            yield _script(job, site).as_array(len(batch.elements), throttle, after).text


def cancel(root: Path) -> int:
    """Cancel the live jobs of this workspace, and return their number."""
    with submission_lock(root):
        cluster = QueueSnapshot(root)
        cluster.refresh()
        cluster.require_queue()
        jobs = cluster.live_jobs()[::-1]  # last first, or the end of one would release the next
        for job in jobs:
            job.cancelled = True
            job.save()
        cluster.cancel([*jobs, *cluster.duplicates])
        if cluster.elsewhere:
            log.warning("%s", [*cluster.relocation_warnings()][-1])
        return len(jobs) + len(cluster.duplicates)


def _freeze(study_status: StudyStatus, chosen: list[TaskStatus], site: Site) -> Submission:
    """Record the study, the profile and the code that this submission's jobs will run with."""
    workspace = study_status.workspace
    seen = {status.task.id: status.stored.attempt_count for status in chosen if status.stored.attempt_count}
    study = workspace.study.model_dump(mode="json")
    return Submission(next_number(workspace.root), study, site.model_dump(mode="json"), code_digest(), seen)


def _submit_requests(
    root: Path, cluster: QueueSnapshot, frozen: Submission, batches: list[ArrayRequest], max_array_size: int, waits: int
) -> None:
    """Submit a closing job and the arrays that fit. The others become its backlog.

    If Slurm refuses an array, all that this call submitted is cancelled. `waits` counts the closing jobs in a row that
    have found no room.
    """
    cluster.require_queue()
    site, live = Site.model_validate(frozen.site), [job for job in cluster.live_jobs() if not job.is_stranded]
    if other := next((job for job in live if job.origin.cluster != queries.chosen_cluster()), None):
        raise SchedulerError(
            f"Job {other.job_id} of this study is alive on another cluster. Set SLURM_CLUSTERS to "
            f"{other.origin.cluster!r}, or use `prelowd cancel` first."
        )
    useless = [job for job in cluster.live_jobs() if job.is_stranded or cluster.is_abandoned(job)]
    cluster.cancel([*useless[::-1], *cluster.duplicates])
    # An earlier submission may hold parents of these tasks in its backlog, so it goes first.
    ahead = [job for job in live if job.backlog and job.frozen.number < frozen.number and not cluster.is_abandoned(job)]

    # The closing job goes first, on hold, so that it has a place under a submit limit.
    closing_job = _new_closing_job(root, frozen, site, next_number(root))
    _submit_closing_job(closing_job, _script(closing_job, site))
    arrays: list[Job] = []
    try:
        for job in (
            ()
            if ahead
            else _submit_arrays(closing_job, cluster, site, waves(batches, max_array_size, site.max_parallel))
        ):
            arrays.append(job)
    except SchedulerError as error:
        raise SchedulerError(f"{error}\n{_roll_back(root, closing_job.number)}") from error
    except BaseException:
        with contextlib.suppress(SchedulerError):
            queries.call("scancel", str(closing_job.job_id))
        raise

    sent = set(_tasks_in([job.batch for job in arrays]))
    rest = [replace(batch, elements=[p for p in batch.elements if p[0] not in sent]) for batch in batches]
    closing_job.backlog = [batch for batch in rest if batch.elements]
    before = [*ahead, *(job for job in live if not job.closes), *arrays]
    closing_job.waits = 0 if before else waits + 1
    closing_job.save()
    if closing_job.waits > _MAX_WAITS:
        queries.call("scancel", str(closing_job.job_id))
        raise SchedulerError("There was no room under the submit limit for a week. Use `prelowd resume` when there is.")
    when = "Dependency=afterany:" + ":".join(str(job.job_id) for job in before)
    if before or closing_job.backlog:
        when = when if before else f"StartTime=now+{_WAIT_MINUTES}minutes"
        queries.call("scontrol", "update", f"JobId={closing_job.job_id}", when)
    queries.call("scontrol", "release", str(closing_job.job_id))
    with contextlib.suppress(SchedulerError):
        (cluster := QueueSnapshot(root)).refresh()
        cluster.cancel(cluster.duplicates)
    if closing_job.backlog:
        log.info(
            "Job %s will send %d more tasks as the submit limit allows.",
            closing_job.job_id,
            len(_tasks_in(closing_job.backlog)),
        )
    else:
        log.info("Job %s will collate the results.", closing_job.job_id)


def _submit_closing_job(closing_job: Job, script: BatchScript) -> None:
    """Submit the closing job. On a full cluster a command waits for room, while a job raises and requeues itself."""
    for attempt in itertools.count():
        try:
            return _record_and_submit(closing_job, script)
        except ClusterFullError as error:
            if "SLURM_JOB_ID" in os.environ:
                raise
            if not attempt:
                log.warning("%s Waiting for room; Ctrl-C gives up, with nothing submitted.", error)
            time.sleep(_RETRY_SECONDS)


def _roll_back(root: Path, first: int) -> str:
    """Cancel and forget the jobs from number `first` on. Returns a sentence for the user on how that went."""
    cluster = QueueSnapshot(root)
    cluster.refresh()
    try:
        cluster.require_queue()
        cluster.cancel([job for job in (*cluster.live_jobs()[::-1], *cluster.duplicates) if job.number >= first])
    except SchedulerError:
        return "Some jobs were submitted before that. Use `prelowd resume` or `prelowd cancel` when Slurm answers."
    for job in cluster.jobs:
        if job.number >= first:
            job.forget()
    return "The submission was taken back. `prelowd doctor --site SITE` checks every stage of a profile."


def _submit_arrays(
    closing_job: Job, cluster: QueueSnapshot, site: Site, plan: list[list[ThrottledArray]]
) -> Iterator[Job]:
    """Submit wave after wave, and yield each job. The first array that does not fit is shortened, and is the last."""
    root, frozen = closing_job.root, closing_job.frozen
    previous: list[Job] = []
    for wave in plan:
        after, previous = _ids_to_wait_for(wave[0].batch, previous, cluster, site), []
        for batch, throttle in wave:
            size = len(batch.elements)
            while size:
                job = Job.new(root, next_number(root), replace(batch, elements=batch.elements[:size]), frozen)
                try:
                    _record_and_submit(job, _script(job, site).as_array(size, throttle, after))
                except SubmitLimitError as error:
                    if isinstance(error, ClusterFullError) and size == len(batch.elements):
                        log.warning("%s What does not fit is sent as room appears.", error)
                    size = size * 3 // 4
                else:
                    previous.append(job)
                    log.info(
                        "Job %s: %d to %s, in an array of %d.",
                        job.job_id,
                        len(_tasks_in([job.batch])),
                        batch.stage,
                        size,
                    )
                    yield job
                    break
            if size < len(batch.elements):
                return


def _ids_to_wait_for(batch: ArrayRequest, previous: list[Job], cluster: QueueSnapshot, site: Site) -> list[str]:
    """The jobs that an array must follow: the live ones of earlier stages, or under `max_parallel` all live ones."""
    arrays = [job for job in [*cluster.live_jobs(), *previous] if not (job.closes or job.is_stranded)]
    stage = STAGES.index(batch.stage)
    return [str(job.job_id) for job in arrays if site.max_parallel or STAGES.index(job.batch.stage) < stage]


def _record_and_submit(job: Job, script: BatchScript) -> None:
    job.save()
    try:
        job.job_id = submit_script(script)
    except SubmitLimitError:
        shutil.rmtree(job.folder)
        raise
    job.save()


def _new_closing_job(root: Path, frozen: Submission, site: Site, number: int) -> Job:
    stage = site.stage(CLOSING)
    return Job.new(root, number, ArrayRequest(CLOSING, parse_minutes(stage.minutes), stage.gigabytes, []), frozen)


def _script(job: Job, site: Site) -> BatchScript:
    command = python_module("prelowd_hpc.experiments.slurm.element", job.folder)
    if job.closes:
        command += "\n" + python_module("prelowd_hpc", "collate", job.root)
    script = BatchScript(
        job.folder, job.name, site.stage(job.batch.stage), command, job.root / "code" / job.frozen.code
    )
    if job.closes:
        script.options["hold"] = True
    return script.ask_for(job.batch.minutes, job.batch.memory_gb)


def _tasks_in(batches: list[ArrayRequest]) -> list[str]:
    return [name for batch in batches for names in batch.elements for name in names]
