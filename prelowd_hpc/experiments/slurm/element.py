"""What a Slurm job runs: `python -m prelowd_hpc.experiments.slurm.element JOB_FOLDER`."""

import logging
import os
import signal
import sys
import time
from pathlib import Path

from prelowd_hpc.errors import PrelowdError, SchedulerError
from prelowd_hpc.experiments.claims import Cause, Outcome
from prelowd_hpc.experiments.local import distributed, resources
from prelowd_hpc.experiments.local.pool import Pool, ProgressListener
from prelowd_hpc.experiments.local.resources import Resources
from prelowd_hpc.experiments.local.signals import catching_stop_signals
from prelowd_hpc.experiments.local.worker import log_with_times
from prelowd_hpc.experiments.site import Site, Train
from prelowd_hpc.experiments.slurm import queries
from prelowd_hpc.experiments.slurm.cluster import OUT_OF_TIME
from prelowd_hpc.experiments.slurm.jobs import Job, read_job
from prelowd_hpc.experiments.slurm.sbatch import SubmitLimitError, warning_seconds
from prelowd_hpc.experiments.slurm.submit import submit_backlog
from prelowd_hpc.experiments.study.schema import Study
from prelowd_hpc.experiments.study.tasks import DataTask, Generation, Task
from prelowd_hpc.experiments.workspace import Workspace

log = logging.getLogger("prelowd_hpc")

_MAX_REQUEUES = 200
_RANK_VARIABLES = {
    "RANK": "PROCID",
    "LOCAL_RANK": "LOCALID",
    "WORLD_SIZE": "STEP_NUM_TASKS",
}  # torch's names, and srun's


class _LogListener(ProgressListener):
    def ended(self, task: Task, ending: Outcome) -> None:
        log.info("%s: %s", task.id, ending)


def main(folder: Path, stops: list[int]) -> int:
    """Do the work of this array element, or of a closing job, and return the exit status.

    Args:
        folder: The job's folder in the workspace.
        stops: The stop signals that have arrived. It grows while this runs.
    """
    job = read_job(folder)
    job_id = os.environ.get("SLURM_ARRAY_JOB_ID") or os.environ["SLURM_JOB_ID"]
    if job.job_id not in (None, job_id):
        raise SchedulerError(f"{folder} belongs to job {job.job_id}, not to this one, which does nothing.")
    job.job_id = job_id
    if job.closes:
        try:
            submit_backlog(job)
        except SubmitLimitError:  # not even for the next closing job, and a requeue needs no new place
            _requeue(job_id, "There is no room under the submit limit", stops)
        return 0
    index = int(os.environ["SLURM_ARRAY_TASK_ID"])
    workspace = Workspace(Study.model_validate(job.frozen.study), job.root)
    names = set(job.batch.elements[index])
    tasks = [task for task in workspace.tasks if task.id in names]
    if isinstance(tasks[0], DataTask):
        return _generate(workspace, tasks[0], job, index, stops)

    stage = Site.model_validate(job.frozen.site).stage(job.batch.stage)
    assert isinstance(stage, Train)
    if stage.wants_gpus:  # a site that hands out whole nodes may not say which GPUs a job has
        os.environ.setdefault("SLURM_GPUS_ON_NODE", str(stage.gpus or 1))
    else:  # a node's GPUs may be visible to a job that was not given them
        os.environ |= resources.visible_device_variables([])
    given, grace = (_LogListener(), job.frozen.seen, job.allocation(index)), 0.75 * warning_seconds(job.batch.minutes)
    pool: Pool | distributed.DistributedRunner
    if stage.ranks == 1:
        pool = Pool(workspace, Resources(stage.runs_at_once, stage.threads, stage.stack, stage.wants_gpus), *given)
        pool.run(tasks, stops, grace)
    else:
        os.environ |= {ours: os.environ[f"SLURM_{theirs}"] for ours, theirs in _RANK_VARIABLES.items()}
        os.environ["LOCAL_WORLD_SIZE"] = str(stage.ranks // stage.nodes)
        with distributed.join_process_group(stage.threads, stage.wants_gpus) as process_group:
            if not process_group.is_root:
                distributed.follow(process_group, stops)
                return 0
            pool = distributed.DistributedRunner(workspace, process_group, *given)
            pool.run(tasks, stops, grace)
    causes = [pool.endings[name].cause if name in pool.endings else None for name in names]
    if None in causes or Cause.INTERRUPTED in causes:
        _requeue_if_stopped(job.element_id(index), pool.progressed, stops)
    return int(any(cause and cause is not Cause.DONE for cause in causes))


def _generate(workspace: Workspace, task: DataTask, job: Job, index: int, stops: list[int]) -> int:
    """Make one dataset on all the MPI ranks of the job, and return this rank's exit status."""
    from prelowd_hpc.experiments.local.mpi_generation import generate_on_all_ranks
    from prelowd_hpc.experiments.stages.mpi import join_mpi_world

    world = join_mpi_world()
    ending = generate_on_all_ranks(
        workspace, task, world, stops, job.frozen.seen.get(task.id, 0), job.allocation(index)
    )
    if world.rank:
        return 0
    log.info("%s: %s", task.id, ending or "another process has it")
    if ending and ending.cause is Cause.INTERRUPTED:
        # A solving rank stops only after it has written a shard, while an import keeps nothing.
        _requeue_if_stopped(job.element_id(index), isinstance(task, Generation), stops)
    return int(ending is not None and ending.cause is not Cause.DONE)


def _requeue_if_stopped(job_id: str, progressed: bool, stops: list[int]) -> None:
    """Requeue an element with work left, if it was preempted, or saved progress before its time limit."""
    if signal.SIGTERM in stops:  # Slurm is ending the job, perhaps because the user cancelled it
        # Before 24.05, a job that exits in its grace time counts as failed, and is not requeued.
        if queries.is_being_preempted(job_id):
            stops.clear()
            _requeue(job_id, "Preempted", stops)
    elif signal.SIGUSR2 in stops and not progressed:
        log.error("%s: nothing was saved within the limit, so the job is not requeued.", OUT_OF_TIME)
    elif signal.SIGUSR2 in stops and not _requeue(job_id, "The time limit is near", stops):
        log.error(OUT_OF_TIME)


def _requeue(job_id: str, reason: str, stops: list[int]) -> bool:
    """Have Slurm put this job back into the queue, and return whether it did. The number of requeues is limited."""
    if int(os.environ.get("SLURM_RESTART_COUNT", "0")) >= _MAX_REQUEUES:
        log.error("%s, but the job has been requeued %d times.", reason, _MAX_REQUEUES)
        return False
    try:
        log.info("%s: requeueing.", reason)
        queries.call("scontrol", "requeue", job_id)
    except SchedulerError as error:
        if signal.SIGTERM not in stops:  # the requeue's own SIGTERM may reach scontrol before it has returned
            log.error("%s", error)
            return False
    deadline = time.monotonic() + 10
    while signal.SIGTERM not in stops and time.monotonic() < deadline:
        time.sleep(0.1)
    return True


if __name__ == "__main__":
    log_with_times()
    with catching_stop_signals() as received:
        try:
            sys.exit(main(Path(sys.argv[1]), received))
        except PrelowdError as problem:
            sys.exit(str(problem))
