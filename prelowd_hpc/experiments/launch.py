"""Starting a study's tasks, on this machine (`run_locally`) or on a cluster (`submit_to_slurm`).

The commands `run`, `submit` and `resume` all come here.
"""

import contextlib
import logging
import shlex
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from prelowd_hpc.errors import DamagedError, SchedulerError
from prelowd_hpc.experiments.claims import Outcome
from prelowd_hpc.experiments.local.distributed import DistributedRunner
from prelowd_hpc.experiments.local.pool import Pool, ProgressListener
from prelowd_hpc.experiments.local.resources import Resources, job_has_gpus
from prelowd_hpc.experiments.local.signals import catching_stop_signals
from prelowd_hpc.experiments.policy import RetryPolicy, Selection, check_disk, check_no_retraining, choose
from prelowd_hpc.experiments.site import Site
from prelowd_hpc.experiments.status import StudyStatus, TaskStatus
from prelowd_hpc.experiments.study.checks import limitations
from prelowd_hpc.experiments.study.tasks import Task
from prelowd_hpc.experiments.task_state import forget_finished
from prelowd_hpc.experiments.workspace import Workspace
from prelowd_hpc.hardware import host
from prelowd_hpc.io.records import read_record, write_record

if TYPE_CHECKING:
    from prelowd_hpc.hardware.process_group import ProcessGroup

log = logging.getLogger(__name__)


_GRACE_SECONDS = 60  # that workers get to save a checkpoint after Ctrl-C


def remembered_resources(workspace: Workspace) -> Resources | None:
    """The workers and threads of the workspace's last local run, or None if they do not fit here.

    Results repeat to the bit only with the same number of threads, so `resume` keeps them.
    """
    with contextlib.suppress(FileNotFoundError, DamagedError):
        resources = Resources(**read_record(workspace.root / "local.json"))
        if resources.threads <= min(
            host.available_cores() // resources.workers, host.most_threads() or resources.threads
        ):
            return replace(resources, needs_gpu=job_has_gpus())
    return None


def _run_chosen(
    study_status: StudyStatus,
    chosen: list[TaskStatus],
    resources: Resources,
    listener: ProgressListener,
    process_group: "ProcessGroup | None" = None,
) -> dict[str, Outcome]:
    """Run the tasks, and return their outcomes by id. After a signal, workers save and KeyboardInterrupt follows."""
    workspace = study_status.workspace
    write_record(
        workspace.root / "local.json", {key: getattr(resources, key) for key in ("workers", "threads", "stack")}
    )
    for status in chosen:
        study_status.record_inferred_outcome(status)
    seen = {status.task.id: status.stored.attempt_count for status in chosen}
    pool = (
        DistributedRunner(workspace, process_group, listener, seen)
        if process_group
        else Pool(workspace, resources, listener, seen)
    )
    with catching_stop_signals() as stops:
        pool.run([status.task for status in chosen], stops, _GRACE_SECONDS)
    if stops:
        raise KeyboardInterrupt
    return pool.endings


Display = Callable[[StudyStatus, Selection], AbstractContextManager[ProgressListener]]


@dataclass(frozen=True)
class LaunchRequest:
    """What a command asks to have done.

    Attributes:
        workspace: The study and its folder.
        tasks: The tasks that are wanted, each after its inputs.
        retries: Which failed tasks run again.
        replace: Whether the folder may hold a study with other settings, and finished runs may be trained again.
    """

    workspace: Workspace
    tasks: list[Task]
    retries: RetryPolicy = field(default_factory=RetryPolicy)
    replace: bool = False

    def decide(self, site: Site | None = None, *, trust_silence: bool = False) -> tuple[StudyStatus, Selection]:
        """Choose the tasks to start, or raise an InputError if the request must be refused. Writes nothing.

        Args:
            site: The profile that they would be submitted with, if any.
            trust_silence: If Slurm cannot be asked, go by the tasks' files alone.
        """
        self.workspace.check_compatible(replace=self.replace)
        study_status = StudyStatus(self.workspace, trust_silence=trust_silence)
        selection = choose(study_status, self.tasks, self.retries, site)
        if not self.replace:
            check_no_retraining(selection.chosen)
        check_disk([status.stored for status in selection.chosen])
        return study_status, selection

    def record(self, study_status: StudyStatus) -> None:
        """Store the study and the request in the workspace, so that `resume` can finish it."""
        self.workspace.remember(self.tasks)
        forget_finished(
            self.workspace, (name for name, status in study_status.statuses.items() if not status.stored.usable)
        )


def run_locally(
    request: LaunchRequest,
    resources: Resources,
    display: Display = lambda study_status, selection: nullcontext(ProgressListener()),
    process_group: "ProcessGroup | None" = None,
) -> tuple[Selection, dict[str, Outcome]]:
    """Run the requested tasks on this machine, and return when they have ended.

    Args:
        request: What to run.
        resources: The number of workers and their threads.
        display: Opens a progress display for the chosen tasks.
        process_group: Under torchrun, the ranks that train each run together.

    Returns:
        Which tasks were started or held back, and the outcome of each started one by id.
    """
    study_status, selection = request.decide(trust_silence=True)
    if study_status.cluster.problem:
        log.warning("%s Going by the workspace's files alone; no task can run twice.", study_status.cluster.problem)
    request.record(study_status)
    _log_selection(request.workspace, selection)
    if not selection.chosen:
        return selection, {}
    with display(study_status, selection) as listener:
        return selection, _run_chosen(study_status, selection.chosen, resources, listener, process_group)


def submit_to_slurm(request: LaunchRequest, site: Site) -> Selection:
    """Submit the requested tasks to Slurm as job arrays, and return without waiting for them.

    Tasks that are done, queued or running are left out, so submitting twice costs nothing.

    Args:
        request: What to run.
        site: What to ask Slurm for, stage by stage.

    Returns:
        Which tasks were submitted or held back.
    """
    from prelowd_hpc.experiments.slurm import queries, sbatch, submit

    workspace = request.workspace
    sbatch.check_path(workspace.root)
    if not workspace.root.is_dir():  # refuse bad input before the lock makes the folder
        request.decide()
    try:
        max_array_size = queries.max_array_size()
    except SchedulerError as error:
        raise SchedulerError(f"Slurm cannot be asked, so nothing was submitted. {error}") from error
    with submit.submission_lock(workspace.root):
        study_status, selection = request.decide(site)
        study_status.cluster.require_queue()
        if study_status.cluster.elsewhere:
            log.warning("%s", [*study_status.cluster.relocation_warnings()][-1])
        request.record(study_status)
        workspace.remember_site(site)
        _log_selection(workspace, selection)
        helped = False
        for stuck, _ in study_status.stuck_jobs():
            if stuck.is_helped_by(site):
                helped = True
            else:
                log.warning("Stuck: %s. %s", stuck.why, stuck.way_out(shlex.quote(str(workspace.root))))
        if selection.chosen or helped:
            submit.submit_tasks(study_status, selection.chosen, site, max_array_size)
    return selection


def _log_selection(workspace: Workspace, selection: Selection) -> None:
    for warning in limitations(workspace.study) if selection.chosen else ():
        log.warning("%s", warning)
    if selection.alive:
        log.info("Left alone: %d tasks that are queued or running.", selection.alive)
    for reason, count in selection.held_back.items():
        log.warning("Not started: %d tasks, %s.", count, reason)
