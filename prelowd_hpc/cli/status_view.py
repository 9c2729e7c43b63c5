"""The state of a study, its failures and its logs, as text."""

import re
import textwrap
from collections import Counter, defaultdict

import click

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
    "todo": (".", None),
    "done": ("#", "green"),
}


def print_json(survey: StudyStatus) -> None:
    counts = Counter(status.state for status in survey.statuses.values())
    asked = {task.id for task in survey.workspace.asked()}
    text.print_json(
        {
            "format_version": 1,
            "name": survey.workspace.study.name,
            "counts": {state: counts[state] for state in STATES},
            "seconds_remaining": _seconds_remaining(survey),
            "scheduler_problem": survey.cluster.problem,
            "stuck_jobs": [
                stuck.as_json(text.argument(survey.workspace.root)) | {"tasks": count}
                for stuck, count in survey.stuck_jobs()
            ],
            "tasks": [status.as_json() | {"asked": name in asked} for name, status in survey.statuses.items()],
        }
    )


def print_overview(survey: StudyStatus) -> None:
    statuses, where = list(survey.statuses.values()), text.argument(survey.workspace.root)
    click.echo(f"Study {survey.workspace.study.name}, in {where}\n")
    counts = Counter((status.task.stage, status.state) for status in statuses)
    text.print_rows(["", *STATES], [[stage, *(counts[stage, state] for state in STATES)] for stage in STAGES])
    _print_grid(survey)
    groups = failures(statuses)
    for group in groups[:10]:
        click.echo(f"{len(group):>5}  {group[0].reason}")
    if len(groups) > 10:
        click.echo(f"       and {len(groups) - 10} more causes")

    print_stuck_jobs(survey)
    waits = Counter(status.reason for status in statuses if status.state == "queued")
    if waits:
        click.echo("Queued: " + ", ".join(f"{count:,} ({reason})" for reason, count in waits.most_common(5)) + ".")

    asked = survey.of(survey.workspace.asked())
    if any(status.alive and not status.stuck for status in statuses):
        seconds = _seconds_remaining(survey)
        click.echo(
            f"About {text.duration(seconds)} left, not counting waits in the queue."
            if seconds
            else "Time left: unknown until a run has finished."
        )
    if groups:
        click.echo(f"`prelowd logs {where} --failed` says more, and `prelowd resume {where}` tries again.")
    elif any(status.state == "todo" for status in asked):
        click.echo(f"`prelowd resume {where}` starts what is left to do.")
    elif all(status.state == "done" for status in asked) and not survey.stuck_jobs():
        rest = any(status.state != "done" for status in statuses)
        click.echo(
            f"All that was asked for is done. `prelowd resume {where} --all` starts the rest." if rest else "All done."
        )


def print_stuck_jobs(survey: StudyStatus) -> None:
    """Say of each job that can never start why not, and what to change."""
    for stuck, count in survey.stuck_jobs():
        held_up = counted(count, "task") if count else "the tables"
        click.secho(f"Stuck, holding up {held_up}: {stuck.why}.", bold=True)
        click.echo(stuck.way_out(text.argument(survey.workspace.root)))


def _print_grid(survey: StudyStatus) -> None:
    cells: dict[str, dict[str, dict[int, set[str]]]] = defaultdict(lambda: defaultdict(lambda: defaultdict(set)))
    for run in survey.workspace.runs:
        cells[run.labels["dataset"]][run.config.name][run.samples].add(survey.statuses[run.id].state)
    configs = dict.fromkeys(config for row in cells.values() for config in row)
    widths = {config: max(len(config), *(len(row[config]) for row in cells.values())) for config in configs}
    margin = max(map(len, cells))
    click.echo()
    click.echo(" " * margin + "".join(f" {config:<{width}}" for config, width in widths.items()).rstrip())
    for name, row in cells.items():
        marks = [_marks(row[config]) + " " * (width - len(row[config])) for config, width in widths.items()]
        click.echo(f"{name:<{margin}} " + " ".join(marks).rstrip())
    legend = ", ".join(f"{mark} {state}" for state, (mark, _) in reversed(_MARKS.items()))
    click.echo(f"One mark per sample size, for the worst of its runs: {legend}\n")


def _marks(sizes: dict[int, set[str]]) -> str:
    worst = [next(look for state, look in _MARKS.items() if state in states) for states in sizes.values()]
    return "".join(click.style(mark, fg=colour) for mark, colour in worst)


def _seconds_remaining(survey: StudyStatus) -> float | None:
    """At the present number of running tasks, or failing that the profile's."""
    statuses, site = survey.statuses.values(), survey.workspace.site()
    running = [status for status in statuses if status.state == "running"]
    local = any(status.allocation is None for status in running)
    coming = ("running", "queued", "todo") if local else ("running", "queued")
    left = [status.task for status in survey.of(survey.workspace.asked()) if status.state in coming]
    if not left and survey.stuck_jobs():
        return None
    seconds = Estimator(survey, site).total(left)
    allowed = (site.max_parallel or len(left)) * site.train.runs_at_once if site else 1
    at_once = sum(status.task.stage == "finetune" for status in running) or (len(running) if local else allowed)
    return None if seconds is None else seconds / max(1, min(at_once, len(left)))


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
