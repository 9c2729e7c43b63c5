"""Failures and logs as text."""

import re
import textwrap
from collections import defaultdict

import click

from prelowd_hpc.errors import counted
from prelowd_hpc.experiments.status import StudyStatus, TaskStatus
from prelowd_hpc.experiments.workspace import LOG
from prelowd_hpc.io.files import tail


def failures(statuses: list[TaskStatus]) -> list[list[TaskStatus]]:
    """Failed and blocked tasks whose reasons differ only in numbers and paths: failures first, largest group first."""
    groups = defaultdict(list)
    for status in statuses:
        if status.state in ("failed", "blocked"):
            reason = str(status.reason)
            groups[
                reason if status.state == "blocked" else re.sub(r"/\S+|\d+(\.\d+)?|\b(nan|inf)\b", "#", reason)
            ].append(status)
    return sorted(groups.values(), key=lambda group: (group[0].state == "blocked", -len(group)))


def print_failures(survey: StudyStatus, statuses: list[TaskStatus]) -> None:
    groups = failures(statuses)
    if not groups:
        click.echo("No task has failed.")
    for group in groups:
        click.secho(f"{counted(len(group), 'task')}: {group[0].reason}", bold=True)
        for status in group[:5]:
            click.echo(f"  {status.task.id}")
        if len(group) > 5:
            click.echo(f"  and {len(group) - 5} more")
        if group[0].state == "failed":
            print_logs(survey, group[0], size=1500, indent="    ")
        click.echo()


def print_logs(survey: StudyStatus, status: TaskStatus, size: int, indent: str = "") -> None:
    """The last `size` bytes of the task's own log, and of its last Slurm job's."""
    paths = [status.stored.folder / LOG]
    if had := status.allocation:
        paths += [job.log(had.element) for job in survey.cluster.jobs if job.name == had.job_name]
    logs = {path: tail(path, size) for path in paths if path.exists()}
    for path, content in logs.items():
        whole_lines = content.partition("\n")[2] if path.stat().st_size > size else content
        click.echo(textwrap.indent(f"==> {path}\n{whole_lines.rstrip()}", indent))
    if not logs:
        click.echo(f"{indent}{status.task.id} has no log: it is {status.state}.")
