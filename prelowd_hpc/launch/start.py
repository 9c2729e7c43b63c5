"""From a request to running or queued work: the steps that `run`, `submit` and `resume` share."""

import logging
import shlex
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from prelowd_hpc.config.site import Site
from prelowd_hpc.errors import SchedulerError
from prelowd_hpc.launch.local import run_here
from prelowd_hpc.launch.policy import Choice, Retries, choose
from prelowd_hpc.launch.pool import Listener
from prelowd_hpc.launch.refusals import check_disk, check_no_retraining
from prelowd_hpc.launch.share import Share
from prelowd_hpc.launch.status import Survey
from prelowd_hpc.study.omissions import omissions
from prelowd_hpc.study.tasks import Task
from prelowd_hpc.workspace.causes import Ending
from prelowd_hpc.workspace.finished import strike_off
from prelowd_hpc.workspace.layout import Workspace

if TYPE_CHECKING:
    from prelowd_hpc.models.team import Team

log = logging.getLogger(__name__)

Display = Callable[[Survey, Choice], AbstractContextManager[Listener]]


@dataclass(frozen=True)
class Request:
    workspace: Workspace
    tasks: list[Task]
    retries: Retries = field(default_factory=Retries)
    replace: bool = False

    def consider(self, site: Site | None = None, *, trust_silence: bool = False) -> tuple[Survey, Choice]:
        """Decide what would run, or refuse. Nothing is written."""
        self.workspace.check_compatible(replace=self.replace)
        survey = Survey(self.workspace, trust_silence=trust_silence)
        choice = choose(survey, self.tasks, self.retries, site)
        if not self.replace:
            check_no_retraining(choice.chosen)
        check_disk([status.stored for status in choice.chosen])
        return survey, choice

    def note(self, survey: Survey) -> None:
        self.workspace.remember(self.tasks)
        strike_off(self.workspace, (name for name, status in survey.statuses.items() if not status.stored.usable))


def start_here(
    request: Request,
    share: Share,
    display: Display = lambda survey, choice: nullcontext(Listener()),
    team: "Team | None" = None,
) -> tuple[Choice, dict[str, Ending]]:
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
    from prelowd_hpc.launch.slurm import queries, sbatch, submit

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
    for note in omissions(workspace.study) if choice.chosen else ():
        log.warning("%s", note)
    if choice.alive:
        log.info("Left alone: %d tasks that are queued or running.", choice.alive)
    for reason, count in choice.held_back.items():
        log.warning("Not started: %d tasks, %s.", count, reason)
