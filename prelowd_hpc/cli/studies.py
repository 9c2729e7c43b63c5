"""The commands that start and stop a study: `init`, `plan`, `run`, `submit`, `resume` and `cancel`."""

from __future__ import annotations

import functools
import re
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from prelowd_hpc.cli import options, text
from prelowd_hpc.cli.results import print_tables
from prelowd_hpc.errors import InputError, SchedulerError, counted

if TYPE_CHECKING:
    from prelowd_hpc.experiments.launch import LaunchRequest
    from prelowd_hpc.experiments.local.resources import Resources
    from prelowd_hpc.experiments.policy import Selection
    from prelowd_hpc.experiments.site import Site
    from prelowd_hpc.experiments.workspace import Workspace
    from prelowd_hpc.hardware.process_group import ProcessGroup


@click.command()
@click.argument("study")
@click.argument("file", type=click.Path(path_type=Path), required=False)
@click.option("--overwrite", is_flag=True, help="Replace FILE even if it is yours, or you have edited it.")
def init(study: str, file: Path | None, overwrite: bool) -> None:
    """Write a commented copy of a shipped study or site profile to edit."""
    import yaml

    from prelowd_hpc.experiments.site import PROFILE
    from prelowd_hpc.experiments.study.documents import STUDY
    from prelowd_hpc.io.outputs import OutputFile
    from prelowd_hpc.settings.validation import did_you_mean

    known = STUDY.shipped() | PROFILE.shipped()
    if study not in known:
        raise InputError(f"{study!r} is not a shipped study or site profile. {did_you_mean(study, known)}")
    file = file or Path(f"{study}.yaml")
    name = yaml.safe_dump({"name": file.stem}, allow_unicode=True).strip()
    with OutputFile(file, overwrite).writing() as temporary:
        temporary.write_text(re.sub(r"(?m)^name: .*$", lambda _: name, known[study].read_text()), encoding="utf-8")
    click.echo(file)


@click.command()
@options.study
@options.only
@options.site()
@options.as_json
def plan(workspace: Workspace, only: tuple[str, ...], site: str | None, as_json: bool) -> None:
    """Show a study's tasks, disk, memory, arrays and hours. Changes nothing."""
    from prelowd_hpc.experiments.plan import plan
    from prelowd_hpc.experiments.site import load_site
    from prelowd_hpc.experiments.study.expansion import select

    summary = plan(workspace, select(workspace.runs, only), load_site(site) if site else None)
    try:
        workspace.check_compatible()
    except InputError as error:
        summary["warnings"].append(str(error))
    if as_json:
        text.print_json(summary)
    else:
        click.echo(f"Study {workspace.study.name}, in {text.argument(workspace.root)}\n")
        _print_plan(summary)
    for warning in summary["warnings"]:
        text.log.warning("%s", warning)


def _print_plan(summary: dict[str, Any]) -> None:
    rows = []
    for stage, label in (("generate", "datasets"), ("pretrain", "pretrainings"), ("finetune", "fine-tunings")):
        hours, source = summary["hours"][stage], summary["estimated_from"][stage]
        time = "unknown" if hours is None else f"{text.duration(3600 * hours)}, from {source}" if hours else "-"
        sizes = [text.size(size) if size else "-" for size in (summary["disk_gb"][stage], summary["memory_gb"][stage])]
        rows.append([label, summary["tasks"][stage], summary["remaining"][stage], *sizes, time])
    text.print_rows(["", "tasks", "to do", "disk", "memory on a CPU", "time, summed over tasks"], rows)
    if summary["hours"]["finetune"] is None:
        click.echo(
            "\nFor times, finish a few runs with --only, or use `prelowd doctor --site SITE --study STUDY --probe`."
        )
    if summary.get("arrays"):
        keys = ["stage", "wave", "tasks", "elements", "at_once", "minutes", "memory_gb"]
        click.echo()
        text.print_rows(["array", *keys[1:]], [[array[key] for key in keys] for array in summary["arrays"]])


@click.command()
@options.study
@options.only
@options.workers
@options.threads
@options.stack
@options.replace
def run(
    workspace: Workspace,
    only: tuple[str, ...],
    workers: int | None,
    threads: int | None,
    stack: int | None,
    replace: bool,
) -> None:
    """Run a study on this machine, and print its tables. Skips what is done.

    Started by torchrun, all its processes train each run together.
    """
    from prelowd_hpc.experiments.launch import LaunchRequest
    from prelowd_hpc.experiments.local import distributed, resources
    from prelowd_hpc.experiments.local.resources import Resources, divide_resources
    from prelowd_hpc.experiments.local.signals import catching_stop_signals
    from prelowd_hpc.experiments.study.expansion import select

    request = LaunchRequest(workspace, select(workspace.runs, only), replace=replace)
    if not distributed.is_under_torchrun():
        _finish(workspace, _run_here(request, divide_resources(request.tasks, workers, threads, stack))[1])
        return
    if workers or stack:
        raise InputError("Under torchrun all processes train one run at a time. Drop --workers and --stack.")
    allocation = Resources(1, threads or distributed.threads_per_rank())
    with distributed.join_process_group(allocation.threads, resources.job_has_gpus()) as group:
        if not group.is_root:
            with catching_stop_signals() as stops:
                distributed.follow(group, stops)
            return
        failed = _run_here(request, allocation, group)[1]
    _finish(workspace, failed)


@click.command()
@options.study
@options.site(required=True)
@options.only
@options.replace
@click.option("--dry-run", is_flag=True, help="Print the batch scripts, and submit nothing.")
def submit(workspace: Workspace, site: str, only: tuple[str, ...], replace: bool, dry_run: bool) -> None:
    """Send a study to Slurm, and return at once."""
    from prelowd_hpc.experiments.launch import LaunchRequest
    from prelowd_hpc.experiments.site import load_site
    from prelowd_hpc.experiments.study.expansion import select

    request = LaunchRequest(workspace, select(workspace.runs, only), replace=replace)
    (_print_scripts if dry_run else _submit)(request, load_site(site))


@click.command()
@options.folder
@options.site()
@click.option("--local", is_flag=True, help="Run on this machine, even if the study was submitted to Slurm.")
@click.option("--all", "everything", is_flag=True, help="Also start what has not been asked for yet.")
@options.only
@options.workers
@options.threads
@options.stack
@click.option("--watch", is_flag=True, help="Keep running, and retry transient failures, until nothing is left.")
@options.interval
def resume(
    workspace: Workspace,
    site: str | None,
    local: bool,
    everything: bool,
    only: tuple[str, ...],
    workers: int | None,
    threads: int | None,
    stack: int | None,
    watch: bool,
    interval: float,
) -> None:
    """Run again what was asked for and is neither done nor alive."""
    from prelowd_hpc.experiments.launch import LaunchRequest, remembered_resources
    from prelowd_hpc.experiments.local.resources import divide_resources
    from prelowd_hpc.experiments.policy import RetryPolicy
    from prelowd_hpc.experiments.site import Limits, load_site
    from prelowd_hpc.experiments.study.expansion import select

    if site and local:
        raise InputError("--site and --local exclude each other. Drop one.")
    profile = load_site(site) if site else None if local else workspace.site()
    if profile and (workers or threads or stack):
        raise InputError(
            "--workers and --threads are for this machine, like --stack. Add --local, or change the profile."
        )
    tasks = select(workspace.runs, only)
    if not everything:
        tasks = workspace.asked(among=tasks if only else None)
        if not tasks:
            raise InputError("None of these runs has been asked for. Add --all to start them.")
    # Whether a finished run may be trained again was settled when the study was stored.
    request = LaunchRequest(
        workspace, tasks, RetryPolicy(profile.limits if profile else Limits() if watch else None, watch), True
    )
    if profile and not watch:
        selection = _submit(request, profile)
        raise click.exceptions.Exit(1 if selection.held_back else 0)
    if profile:
        _finish(workspace, _watch_slurm(request, profile, interval))
        return
    remembered = None if workers or threads or stack else remembered_resources(workspace)
    allocation = remembered or divide_resources(tasks, workers, threads, stack)
    selection, failed = _run_here(request, allocation)
    while watch and (selection.alive or (selection.chosen and failed)):
        time.sleep(0 if selection.chosen else interval)
        selection, failed = _run_here(request, allocation)
    _finish(workspace, failed)


@click.command()
@options.folder
def cancel(workspace: Workspace) -> None:
    """Cancel this study's Slurm jobs, and no others."""
    from prelowd_hpc.experiments.slurm.submit import cancel

    count = cancel(workspace.root)
    click.echo(f"Cancelled {counted(count, 'job')}. `prelowd resume` continues." if count else "No job to cancel.")


def _run_here(
    request: LaunchRequest, allocation: Resources, group: ProcessGroup | None = None
) -> tuple[Selection, int]:
    """Run the requested tasks on this machine. Returns which were started, and how many are failed or blocked."""
    from prelowd_hpc.cli.progress import show_progress
    from prelowd_hpc.experiments.claims import Cause
    from prelowd_hpc.experiments.launch import run_locally

    selection, endings = run_locally(request, allocation, functools.partial(show_progress, allocation), group)
    if not (selection.chosen or selection.alive or selection.held_back):
        text.log.info("Everything that was asked for is done.")
    return selection, selection.held_back.total() + sum(ending.cause is not Cause.DONE for ending in endings.values())


def _finish(workspace: Workspace, failed: int) -> None:
    """Print the tables, and exit with status 1 if any task failed."""
    from prelowd_hpc.experiments.workspace import FORECAST

    print_tables(workspace, asked=False)
    forecasts = [path for run in workspace.runs if run.start and (path := workspace.folder(run) / FORECAST).exists()]
    if len(forecasts) == 1:
        text.log.info("The forecast is %s.", text.argument(forecasts[0]))
    elif forecasts:
        text.log.info("Each run's forecast is the %s beside its model, which `prelowd best` finds.", FORECAST)
    if failed:
        where = text.argument(workspace.root)
        text.log.error(
            "%s did not finish. See `prelowd logs %s --failed`, then `prelowd resume %s`.",
            counted(failed, "task"),
            where,
            where,
        )
        raise click.exceptions.Exit(1)


def _submit(request: LaunchRequest, site: Site) -> Selection:
    from prelowd_hpc.experiments.launch import submit_to_slurm

    selection = submit_to_slurm(request, site)
    follow = f"Follow them with `prelowd status {text.argument(request.workspace.root)}`."
    click.echo(
        f"Submitted {counted(len(selection.chosen), 'task')}. {follow}" if selection.chosen else "Nothing to submit."
    )
    return selection


def _watch_slurm(request: LaunchRequest, site: Site, interval: float) -> int:
    """Resubmit failed tasks until none is queued or running. Returns how many tasks were given up."""
    from prelowd_hpc.experiments.launch import submit_to_slurm
    from prelowd_hpc.experiments.workspace import Workspace

    selection = submit_to_slurm(request, site)
    while selection.chosen or selection.alive:
        time.sleep(interval)
        try:
            study_status, selection = request.decide()
            if Workspace.open(request.workspace.root).study != request.workspace.study:
                raise InputError("The workspace's study has changed, so this watch ends. Start it again.")
            if not study_status.cluster.problem and (selection.chosen or not selection.alive):
                selection = submit_to_slurm(request, site)
        except SchedulerError as error:
            text.log.warning("%s", error)
    return selection.held_back.total()


def _print_scripts(request: LaunchRequest, site: Site) -> None:
    """Print the batch scripts that `submit` would send."""
    from prelowd_hpc.experiments.plan import max_array_size
    from prelowd_hpc.experiments.slurm.sbatch import check_path
    from prelowd_hpc.experiments.slurm.submit import preview_scripts

    check_path(request.workspace.root)
    study_status, selection = request.decide()
    if not selection.chosen:
        text.log.info("Nothing to submit.")
        return
    warnings: list[str] = []
    for script in preview_scripts(study_status, selection.chosen, site, max_array_size(warnings)):
        click.echo(script)
    for warning in warnings:
        text.log.warning("%s", warning)
    text.log.info("Nothing was submitted. The first job is held until it has been made to wait for all the others.")
