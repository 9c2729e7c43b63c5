"""`status` and `logs`."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

import click

from prelowd_hpc.cli import options, text
from prelowd_hpc.errors import InputError

if TYPE_CHECKING:
    from prelowd_hpc.experiments.workspace import Workspace


@click.command()
@options.folder
@options.as_json
@click.option("--watch", is_flag=True, help="Refresh until nothing is queued or running.")
@options.interval
def status(workspace: Workspace, as_json: bool, watch: bool, interval: float) -> None:
    """Show what is done, running, waiting, stuck and failed, and why."""
    from prelowd_hpc.cli import status_view
    from prelowd_hpc.experiments.status import StudyStatus
    from prelowd_hpc.experiments.task_state import cached_states

    while True:
        study_status = StudyStatus(workspace, cached_states(workspace))
        if watch and not as_json:
            click.clear()
        (status_view.print_json if as_json else status_view.print_overview)(study_status)
        for message in study_status.cluster.relocation_warnings():
            text.log.warning("%s", message)
        if study_status.cluster.problem:
            text.log.warning(
                "Slurm cannot be asked, so submitted tasks show as queued. %s", study_status.cluster.problem
            )
        if not (watch and any(status.alive and not status.stuck for status in study_status.statuses.values())):
            break
        time.sleep(interval)
    if study_status.stuck_jobs() or any(status.state == "failed" for status in study_status.statuses.values()):
        raise click.exceptions.Exit(1)


@click.command()
@options.folder
@click.argument("task", required=False)
@click.option("--failed", is_flag=True, help="Group the failures by cause. [default without TASK]")
def logs(workspace: Workspace, task: str | None, failed: bool) -> None:
    """Show a task's log, or the failures grouped by cause.

    TASK is a task's id, or any part of it that no other has.
    """
    from prelowd_hpc.cli import status_view
    from prelowd_hpc.experiments.status import StudyStatus
    from prelowd_hpc.experiments.task_state import cached_states

    study_status = StudyStatus(workspace, cached_states(workspace))
    wanted = (task or "").rstrip("/").rpartition("/")[2].lower()
    matches = [status for name, status in study_status.statuses.items() if wanted in name.lower()]
    if not matches:
        raise InputError(f"No task's id contains {task!r}. `prelowd status --json` lists them.")
    if failed or not task:
        status_view.print_failures(study_status, matches)
        status_view.print_stuck_jobs(study_status)
    elif len(matches) > 1:
        listed = "\n  ".join(status.task.id for status in matches[:10])
        raise InputError(f"{len(matches)} tasks match {task!r}. Give more of the id:\n  {listed}")
    else:
        status_view.print_logs(study_status, matches[0], size=2**24)
