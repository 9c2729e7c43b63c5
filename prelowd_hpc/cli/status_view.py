"""The state of a study, its failures and its logs, as text."""

import re
import textwrap
from collections import Counter, defaultdict

import click
from rich.text import Text

from prelowd_hpc.cli import text
from prelowd_hpc.errors import counted
from prelowd_hpc.experiments.plan import Estimator
from prelowd_hpc.experiments.status import STATES, StudyStatus, TaskStatus
from prelowd_hpc.experiments.study.tasks import STAGES
from prelowd_hpc.experiments.workspace import LOG
from prelowd_hpc.io.files import tail

# Worst first: a cell of the grid shows the worst state among its seeds.
_MARKS = {
    "failed": ("F", "red"),
    "stuck": ("S", "magenta"),
    "blocked": ("b", "yellow"),
    "running": ("R", "cyan"),
    "queued": ("q", "blue"),
    "todo": (".", ""),
    "done": ("#", "green"),
}


def print_json(study_status: StudyStatus) -> None:
    """Print the state of every task as one JSON object, for `status --json`."""
    counts = Counter(status.state for status in study_status.statuses.values())
    asked = {task.id for task in study_status.workspace.asked()}
    text.print_json(
        {
            "format_version": 1,
            "name": study_status.workspace.study.name,
            "counts": {state: counts[state] for state in STATES},
            "seconds_remaining": _seconds_remaining(study_status),
            "scheduler_problem": study_status.cluster.problem,
            "stuck_jobs": [
                stuck.as_json(text.argument(study_status.workspace.root)) | {"tasks": count}
                for stuck, count in study_status.stuck_jobs()
            ],
            "tasks": [status.as_json() | {"asked": name in asked} for name, status in study_status.statuses.items()],
        }
    )


def print_overview(study_status: StudyStatus) -> None:
    """Print the counts by stage and state, the grid of runs, the causes of failures, and what to do next."""
    statuses, where = list(study_status.statuses.values()), text.argument(study_status.workspace.root)
    click.echo(f"Study {study_status.workspace.study.name}, in {where}\n")
    counts = Counter((status.task.stage, status.state) for status in statuses)
    text.print_rows(["", *STATES], [[stage, *(counts[stage, state] for state in STATES)] for stage in STAGES])
    _print_grid(study_status)
    groups = failures(statuses)
    for group in groups[:10]:
        click.echo(f"{len(group):>5}  {group[0].reason}")
    if len(groups) > 10:
        click.echo(f"       and {len(groups) - 10} more causes")

    print_stuck_jobs(study_status)
    waits = Counter(status.reason for status in statuses if status.state == "queued")
    if waits:
        click.echo("Queued: " + ", ".join(f"{count:,} ({reason})" for reason, count in waits.most_common(5)) + ".")

    asked = study_status.of(study_status.workspace.asked())
    if any(status.alive and not status.stuck for status in statuses):
        seconds = _seconds_remaining(study_status)
        click.echo(
            f"About {text.duration(seconds)} left, not counting waits in the queue."
            if seconds
            else "Time left: unknown until a run has finished."
        )
    if groups:
        click.echo(f"`prelowd logs {where} --failed` says more, and `prelowd resume {where}` tries again.")
    elif any(status.state == "todo" for status in asked):
        click.echo(f"`prelowd resume {where}` starts what is left to do.")
    elif all(status.state == "done" for status in asked) and not study_status.stuck_jobs():
        rest = any(status.state != "done" for status in statuses)
        click.echo(
            f"All that was asked for is done. `prelowd resume {where} --all` starts the rest." if rest else "All done."
        )


def print_stuck_jobs(study_status: StudyStatus) -> None:
    """Say of each job that can never start why not, and what to change."""
    for stuck, count in study_status.stuck_jobs():
        held_up = counted(count, "task") if count else "the tables"
        click.secho(f"Stuck, holding up {held_up}: {stuck.why}.", bold=True)
        click.echo(stuck.way_out(text.argument(study_status.workspace.root)))


def _print_grid(study_status: StudyStatus) -> None:
    """Print a row for each dataset and a column for each configuration, with one mark for each sample size."""
    cells: dict[str, dict[str, dict[int, set[str]]]] = defaultdict(lambda: defaultdict(lambda: defaultdict(set)))
    for run in study_status.workspace.runs:
        cells[run.labels["dataset"]][run.config.name][run.samples].add(study_status.statuses[run.id].state)
    configs = dict.fromkeys(config for row in cells.values() for config in row)
    rows = [[name, *(_marks(row[config]) for config in configs)] for name, row in cells.items()]
    click.echo()
    text.print_rows(["", *configs], rows, left=len(configs) + 1, gap=1)
    legend = ", ".join(f"{mark} {state}" for state, (mark, _) in reversed(_MARKS.items()))
    click.echo(f"One mark per sample size, for the worst state of its runs: {legend}\n")


def _marks(sizes: dict[int, set[str]]) -> Text:
    worst = [next(mark for state, mark in _MARKS.items() if state in states) for states in sizes.values()]
    return Text.assemble(*worst)


def _seconds_remaining(study_status: StudyStatus) -> float | None:
    """Estimate the wall time left, without waits in the queue, or None if nothing has been timed yet.

    It assumes as many tasks at once as are running now, or else as the site profile allows.
    """
    statuses, site = study_status.statuses.values(), study_status.workspace.site()
    running = [status for status in statuses if status.state == "running"]
    local = any(status.allocation is None for status in running)
    coming = ("running", "queued", "todo") if local else ("running", "queued")
    left = [status.task for status in study_status.of(study_status.workspace.asked()) if status.state in coming]
    if not left and study_status.stuck_jobs():
        return None
    seconds = Estimator(study_status, site).total(left)
    allowed = (site.max_parallel or len(left)) * site.train.runs_at_once if site else 1
    at_once = sum(status.task.stage == "finetune" for status in running) or (len(running) if local else allowed)
    return None if seconds is None else seconds / max(1, min(at_once, len(left)))


def failures(statuses: list[TaskStatus]) -> list[list[TaskStatus]]:
    """Group the failed and blocked tasks whose reasons differ only in numbers and paths.

    Failures come before blocked tasks, and larger groups first.
    """
    groups = defaultdict(list)
    for status in statuses:
        if status.state in ("failed", "blocked"):
            reason = str(status.reason)
            groups[
                reason if status.state == "blocked" else re.sub(r"/\S+|\d+(\.\d+)?|\b(nan|inf)\b", "#", reason)
            ].append(status)
    return sorted(groups.values(), key=lambda group: (group[0].state == "blocked", -len(group)))


def print_failures(study_status: StudyStatus, statuses: list[TaskStatus]) -> None:
    """Print each cause of failure among `statuses`, with a few task ids and the end of one log."""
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
            print_logs(study_status, group[0], size=1500, indent="    ")
        click.echo()


def print_logs(study_status: StudyStatus, status: TaskStatus, size: int, indent: str = "") -> None:
    """Print the last `size` bytes of the task's own log, and of its last Slurm job's log."""
    paths = [status.stored.folder / LOG]
    if allocation := status.allocation:
        paths += [job.log(allocation.element) for job in study_status.cluster.jobs if job.name == allocation.job_name]
    logs = {path: tail(path, size) for path in paths if path.exists()}
    for path, content in logs.items():
        whole_lines = content.partition("\n")[2] if path.stat().st_size > size else content
        click.echo(textwrap.indent(f"==> {path}\n{whole_lines.rstrip()}", indent))
    if not logs:
        click.echo(f"{indent}{status.task.id} has no log: it is {status.state}.")
