"""From a request to running or queued work: the steps that `run`, `submit` and `resume` share."""

import contextlib
import logging
import shlex
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from prelowd_hpc.errors import DamagedError, SchedulerError
from prelowd_hpc.experiments.claims import Outcome
from prelowd_hpc.experiments.local import resources
from prelowd_hpc.experiments.local.distributed import DistributedRunner
from prelowd_hpc.experiments.local.pool import Listener, Pool
from prelowd_hpc.experiments.local.resources import Resources
from prelowd_hpc.experiments.local.signals import noting_signals
from prelowd_hpc.experiments.policy import Choice, Retries, check_disk, check_no_retraining, choose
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


_GRACE_SECONDS = 60


def remembered_resources(workspace: Workspace) -> Resources | None:
    """The last local run's, if it fits this machine: equal numbers need equal threads."""
    with contextlib.suppress(FileNotFoundError, DamagedError):
        share = Resources(**read_record(workspace.root / "local.json"))
        if share.threads <= min(host.available_cores() // share.workers, host.most_threads() or share.threads):
            return replace(share, needs_gpu=resources.job_has_gpus())
    return None


def run_here(
    survey: StudyStatus,
    chosen: list[TaskStatus],
    share: Resources,
    listener: Listener,
    team: "ProcessGroup | None" = None,
) -> dict[str, Outcome]:
    """Run the tasks, and return how each ended. After a signal the workers save, and KeyboardInterrupt is raised."""
    workspace = survey.workspace
    write_record(workspace.root / "local.json", {key: getattr(share, key) for key in ("workers", "threads", "stack")})
    for status in chosen:
        survey.settle(status)
    seen = {status.task.id: status.stored.attempt_count for status in chosen}
    pool = DistributedRunner(workspace, team, listener, seen) if team else Pool(workspace, share, listener, seen)
    with noting_signals() as stops:
        pool.run([status.task for status in chosen], stops, _GRACE_SECONDS)
    if stops:
        raise KeyboardInterrupt
    return pool.endings


Display = Callable[[StudyStatus, Choice], AbstractContextManager[Listener]]


@dataclass(frozen=True)
class Request:
    workspace: Workspace
    tasks: list[Task]
    retries: Retries = field(default_factory=Retries)
    replace: bool = False

    def consider(self, site: Site | None = None, *, trust_silence: bool = False) -> tuple[StudyStatus, Choice]:
        """Decide what would run, or refuse. Nothing is written."""
        self.workspace.check_compatible(replace=self.replace)
        survey = StudyStatus(self.workspace, trust_silence=trust_silence)
        choice = choose(survey, self.tasks, self.retries, site)
        if not self.replace:
            check_no_retraining(choice.chosen)
        check_disk([status.stored for status in choice.chosen])
        return survey, choice

    def note(self, survey: StudyStatus) -> None:
        self.workspace.remember(self.tasks)
        forget_finished(self.workspace, (name for name, status in survey.statuses.items() if not status.stored.usable))


def start_here(
    request: Request,
    share: Resources,
    display: Display = lambda survey, choice: nullcontext(Listener()),
    team: "ProcessGroup | None" = None,
) -> tuple[Choice, dict[str, Outcome]]:
    """Run on this machine, and return when that is done."""
    survey, choice = request.consider(trust_silence=True)
    if survey.cluster.problem:
        log.warning("%s Going by the workspace's files alone; no task can run twice.", survey.cluster.problem)
    request.note(survey)
    _mention(request.workspace, choice)
    if not choice.chosen:
        return choice, {}
    with display(survey, choice) as listener:
        return choice, run_here(survey, choice.chosen, share, listener, team)


def start_on_slurm(request: Request, site: Site) -> Choice:
    """Submit, and return at once."""
    from prelowd_hpc.experiments.slurm import queries, sbatch, submit

    workspace = request.workspace
    sbatch.check_path(workspace.root)
    if not workspace.root.is_dir():  # refuse bad input before the lock makes the folder
        request.consider()
    try:
        max_array_size = queries.max_array_size()
    except SchedulerError as error:
        raise SchedulerError(f"Slurm cannot be asked, so nothing was submitted. {error}") from error
    with submit.alone(workspace.root):
        survey, choice = request.consider(site)
        survey.cluster.require_queue()
        if survey.cluster.elsewhere:
            log.warning("%s", [*survey.cluster.whereabouts()][-1])
        request.note(survey)
        workspace.remember_site(site)
        _mention(workspace, choice)
        helped = False
        for stuck, _ in survey.stuck_jobs():
            if stuck.is_helped_by(site):
                helped = True
            else:
                log.warning("Stuck: %s. %s", stuck.why, stuck.way_out(shlex.quote(str(workspace.root))))
        if choice.chosen or helped:
            submit.submit(survey, choice.chosen, site, max_array_size)
    return choice


def _mention(workspace: Workspace, choice: Choice) -> None:
    for note in limitations(workspace.study) if choice.chosen else ():
        log.warning("%s", note)
    if choice.alive:
        log.info("Left alone: %d tasks that are queued or running.", choice.alive)
    for reason, count in choice.held_back.items():
        log.warning("Not started: %d tasks, %s.", count, reason)
