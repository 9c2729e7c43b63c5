"""`init` and `plan`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from prelowd_hpc.cli import options, text
from prelowd_hpc.errors import InputError

if TYPE_CHECKING:
    from prelowd_hpc.experiments.workspace import Workspace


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
