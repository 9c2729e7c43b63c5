"""Sending work to Slurm: as many arrays as fit, and a closing job that sends the rest and collates."""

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
from prelowd_hpc.experiments.slurm.arrays import Array, pack, waves
from prelowd_hpc.experiments.slurm.cluster import Cluster
from prelowd_hpc.experiments.slurm.jobs import CLOSING, Batch, Frozen, Job, code_digest, freeze_code, next_number
from prelowd_hpc.experiments.slurm.sbatch import ClusterFull, NoRoom, Script, python_module, send
from prelowd_hpc.experiments.status import StudyStatus, TaskStatus
from prelowd_hpc.experiments.study.tasks import STAGES

log = logging.getLogger(__name__)

_WAIT_MINUTES = 5  # between two tries, while other jobs of the user take up the whole submit limit
_MAX_WAITS = 12 * 24 * 7
_SECONDS_BETWEEN_KNOCKS = 10  # while the cluster has no room even for one job


def alone(root: Path) -> contextlib.AbstractContextManager[None]:
    """Whoever looks at the queue in order to change it does so inside this block."""
    return exclusively(root / "slurm" / "lock", "submitting or cancelling jobs of this study")


def submit(survey: StudyStatus, chosen: list[TaskStatus], site: Site, max_array_size: int) -> None:
    """Call inside `alone`, with a survey that was made inside it."""
    root = survey.workspace.root
    for status in chosen:
        survey.settle(status)
    freeze_code(root)
    if count := survey.cluster.cancel_stuck(site):
        log.info("Cancelled %s that could not start.", counted(count, "job"))
    _send(root, survey.cluster, _freeze(survey, chosen, site), pack(chosen, site), max_array_size, waits=0)


def feed(closer: Job) -> None:
    """From a closing job: send its backlog."""
    with alone(closer.root):
        cluster = Cluster(closer.root)
        cluster.ask()
        me = next(job for job in cluster.jobs if job.number == closer.number)
        sent = {
            name
            for job in cluster.jobs
            if job.number > me.number and job.job_id
            for name in _tasks_in([job.batch, *job.backlog])
        }
        backlog = [replace(b, elements=[p for p in b.elements if not sent.issuperset(p)]) for b in me.backlog]
        backlog = [batch for batch in backlog if batch.elements]
        if backlog and not me.cancelled:
            _send(me.root, cluster, me.frozen, backlog, queries.max_array_size(), me.waits)


def scripts(survey: StudyStatus, chosen: list[TaskStatus], site: Site, max_array_size: int) -> Iterator[str]:
    """What `submit` would send if it all fits. Ids that Slurm has yet to give appear as <job name>."""
    root, frozen = survey.workspace.root, _freeze(survey, chosen, site)
    yield _script(_closer(root, frozen, site, frozen.number), site).text
    number = frozen.number
    previous: list[Job] = []
    for wave in waves(pack(chosen, site), max_array_size, site.max_parallel):
        after, previous = _ids_to_wait_for(wave[0].batch, previous, survey.cluster, site), []
        for batch, throttle in wave:
            job = Job.new(root, number := number + 1, batch, frozen)
            job.job_id = f"<{job.name}>"
            previous.append(job)
            yield _script(job, site).as_array(len(batch.elements), throttle, after).text


def cancel(root: Path) -> int:
    """Cancel the live jobs of this workspace, and return their number."""
    with alone(root):
        cluster = Cluster(root)
        cluster.ask()
        cluster.require_queue()
        jobs = cluster.live_jobs()[::-1]  # last first, or the end of one would release the next
        for job in jobs:
            job.cancelled = True
            job.save()
        cluster.cancel([*jobs, *cluster.twins])
        if cluster.elsewhere:
            log.warning("%s", [*cluster.whereabouts()][-1])
        return len(jobs) + len(cluster.twins)


def _freeze(survey: StudyStatus, chosen: list[TaskStatus], site: Site) -> Frozen:
    workspace = survey.workspace
    seen = {status.task.id: status.stored.attempt_count for status in chosen if status.stored.attempt_count}
    study = workspace.study.model_dump(mode="json")
    return Frozen(next_number(workspace.root), study, site.model_dump(mode="json"), code_digest(), seen)


def _send(root: Path, cluster: Cluster, frozen: Frozen, batches: list[Batch], max_array_size: int, waits: int) -> None:
    cluster.require_queue()
    site, live = Site.model_validate(frozen.site), [job for job in cluster.live_jobs() if not job.is_stranded]
    if other := next((job for job in live if job.origin.cluster != queries.chosen_cluster()), None):
        raise SchedulerError(
            f"Job {other.job_id} of this study is alive on another cluster. Set SLURM_CLUSTERS to "
            f"{other.origin.cluster!r}, or use `prelowd cancel` first."
        )
    useless = [job for job in cluster.live_jobs() if job.is_stranded or cluster.is_abandoned(job)]
    cluster.cancel([*useless[::-1], *cluster.twins])
    # An earlier submission may hold parents of these tasks in its backlog, so it goes first.
    ahead = [job for job in live if job.backlog and job.frozen.number < frozen.number and not cluster.is_abandoned(job)]

    # The closing job goes first, on hold, so that it has a place under a submit limit.
    closer = _closer(root, frozen, site, next_number(root))
    _send_closer(closer, _script(closer, site))
    arrays: list[Job] = []
    try:
        for job in (
            () if ahead else _send_arrays(closer, cluster, site, waves(batches, max_array_size, site.max_parallel))
        ):
            arrays.append(job)
    except SchedulerError as error:
        raise SchedulerError(f"{error}\n{_take_back(root, closer.number)}") from error
    except BaseException:
        with contextlib.suppress(SchedulerError):
            queries.call("scancel", str(closer.job_id))
        raise

    sent = set(_tasks_in([job.batch for job in arrays]))
    rest = [replace(batch, elements=[p for p in batch.elements if p[0] not in sent]) for batch in batches]
    closer.backlog = [batch for batch in rest if batch.elements]
    before = [*ahead, *(job for job in live if not job.closes), *arrays]
    closer.waits = 0 if before else waits + 1
    closer.save()
    if closer.waits > _MAX_WAITS:
        queries.call("scancel", str(closer.job_id))
        raise SchedulerError("There was no room under the submit limit for a week. Use `prelowd resume` when there is.")
    when = "Dependency=afterany:" + ":".join(str(job.job_id) for job in before)
    if before or closer.backlog:
        when = when if before else f"StartTime=now+{_WAIT_MINUTES}minutes"
        queries.call("scontrol", "update", f"JobId={closer.job_id}", when)
    queries.call("scontrol", "release", str(closer.job_id))
    with contextlib.suppress(SchedulerError):
        (cluster := Cluster(root)).ask()
        cluster.cancel(cluster.twins)
    if closer.backlog:
        log.info(
            "Job %s will send %d more tasks as the submit limit allows.", closer.job_id, len(_tasks_in(closer.backlog))
        )
    else:
        log.info("Job %s will collate the results.", closer.job_id)


def _send_closer(closer: Job, script: Script) -> None:
    """Without it nothing could send the rest, so on a full cluster the command waits. A job requeues itself instead."""
    for knock in itertools.count():
        try:
            return _record_and_send(closer, script)
        except ClusterFull as error:
            if "SLURM_JOB_ID" in os.environ:
                raise
            if not knock:
                log.warning("%s Waiting for room; Ctrl-C gives up, with nothing submitted.", error)
            time.sleep(_SECONDS_BETWEEN_KNOCKS)


def _take_back(root: Path, first: int) -> str:
    """Cancel the jobs from this number on, and say how that went."""
    cluster = Cluster(root)
    cluster.ask()
    try:
        cluster.require_queue()
        cluster.cancel([job for job in (*cluster.live_jobs()[::-1], *cluster.twins) if job.number >= first])
    except SchedulerError:
        return "Some jobs were submitted before that. Use `prelowd resume` or `prelowd cancel` when Slurm answers."
    for job in cluster.jobs:
        if job.number >= first:
            job.forget()
    return "The submission was taken back. `prelowd doctor --site SITE` checks every stage of a profile."


def _send_arrays(closer: Job, cluster: Cluster, site: Site, plan: list[list[Array]]) -> Iterator[Job]:
    """Send wave after wave. The first array that does not fit is cut down until it does, and is the last."""
    root, frozen = closer.root, closer.frozen
    previous: list[Job] = []
    for wave in plan:
        after, previous = _ids_to_wait_for(wave[0].batch, previous, cluster, site), []
        for batch, throttle in wave:
            size = len(batch.elements)
            while size:
                job = Job.new(root, next_number(root), replace(batch, elements=batch.elements[:size]), frozen)
                try:
                    _record_and_send(job, _script(job, site).as_array(size, throttle, after))
                except NoRoom as error:
                    if isinstance(error, ClusterFull) and size == len(batch.elements):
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


def _ids_to_wait_for(batch: Batch, previous: list[Job], cluster: Cluster, site: Site) -> list[str]:
    """The wave before; and live arrays of earlier submissions, which hold inputs or count towards max_parallel."""
    arrays = [job for job in [*cluster.live_jobs(), *previous] if not (job.closes or job.is_stranded)]
    stage = STAGES.index(batch.stage)
    return [str(job.job_id) for job in arrays if site.max_parallel or STAGES.index(job.batch.stage) < stage]


def _record_and_send(job: Job, script: Script) -> None:
    job.save()
    try:
        job.job_id = send(script)
    except NoRoom:
        shutil.rmtree(job.folder)
        raise
    job.save()


def _closer(root: Path, frozen: Frozen, site: Site, number: int) -> Job:
    stage = site.stage(CLOSING)
    return Job.new(root, number, Batch(CLOSING, parse_minutes(stage.minutes), stage.gigabytes, []), frozen)


def _script(job: Job, site: Site) -> Script:
    command = python_module("prelowd_hpc.experiments.slurm.element", job.folder)
    if job.closes:
        command += "\n" + python_module("prelowd_hpc", "collate", job.root)
    script = Script(job.folder, job.name, site.stage(job.batch.stage), command, job.root / "code" / job.frozen.code)
    if job.closes:
        script.options["hold"] = True
    return script.ask_for(job.batch.minutes, job.batch.memory_gb)


def _tasks_in(batches: list[Batch]) -> list[str]:
    return [name for batch in batches for names in batch.elements for name in names]
