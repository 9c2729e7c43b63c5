"""`collate`, `report`, `best` and `clean`."""

from __future__ import annotations

import shutil
import sys
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from prelowd_hpc.cli import options, text
from prelowd_hpc.errors import InputError, counted
from prelowd_hpc.experiments.local.signals import exiting_on_signals
from prelowd_hpc.io.files import why_closed
from prelowd_hpc.io.outputs import InTheWayError

if TYPE_CHECKING:
    from prelowd_hpc.experiments.workspace import Workspace


def _out(default: str) -> Callable[[options.Command], options.Command]:
    return click.option(
        "--out", type=click.Path(path_type=Path), metavar="FOLDER", help=f"Where to write. [default: DIR/{default}]"
    )


@click.command()
@options.folder
@click.option(
    "--format", "style", type=click.Choice(["text", "markdown", "latex"]), default="text", help="What to print."
)
@_out("tables")
@options.overwrite
@exiting_on_signals()
def collate(workspace: Workspace, style: str, out: Path | None, overwrite: bool) -> None:
    """Print the tables, and write them with tidy CSV and JSON to DIR/tables/."""
    print_tables(workspace, style, out, overwrite)


def print_tables(
    workspace: Workspace, style: str = "text", out: Path | None = None, overwrite: bool = False, *, asked: bool = True
) -> None:
    """Print a workspace's tables and warnings, and write the table files.

    Args:
        workspace: The study's workspace.
        style: What to print: "text", "markdown" or "latex".
        out: The folder for the files. By default tables/ in the workspace.
        overwrite: Also replace files that prelowd did not write.
        asked: Whether the user asked for the files. If not, as after `run`, a file in their way gives a warning instead
            of an error.
    """
    from prelowd_hpc.report import formats, tables
    from prelowd_hpc.report.collate import tables_folder, write_tables
    from prelowd_hpc.report.results import Results

    folder, failure = out or workspace.root / "tables", None
    if (closed := why_closed(folder)) and out:
        raise InputError(f"--out {out}: {closed} Give another folder.")
    results, width = Results(workspace), shutil.get_terminal_size((100, 24)).columns
    try:
        if not closed:
            write_tables(results, tables_folder(workspace, out, overwrite))
    except InTheWayError:
        if asked:
            raise
        closed = f"a file of yours is in the way, which `prelowd collate {text.argument(workspace.root)}` names."
    except OSError as error:  # on a full disk they are still printed
        failure = error
    if style == "text":
        for table in tables.all_tables(results, spread=False):
            text.print_table(table, width)
        click.echo(textwrap.fill(tables.legend(spread=False), width))
    else:
        convert = formats.to_markdown if style == "markdown" else formats.to_latex
        click.echo(convert(workspace.study.name, tables.legend(), list(tables.all_tables(results))), nl=False)
    for note in results.notes():
        text.log.info("%s", note)
    for warning in results.warnings():
        text.log.warning("%s", warning)
    if failure:
        raise failure
    if closed:
        text.log.warning("No file was written: %s To have the tables as files, give `collate` --out FOLDER.", closed)
    else:
        text.log.info("The tables are in %s.", text.argument(folder))
    if results.damaged:
        raise click.exceptions.Exit(1)


@click.command()
@options.folder
@click.option(
    "--compare-paper", is_flag=True, help="Set each cell beside the published one, and test the paper's claims."
)
@click.option(
    "--style", "styles", multiple=True, metavar="STYLE", help="A Matplotlib style's name, or a .mplstyle file."
)
@_out("report")
@options.overwrite
@exiting_on_signals()
def report(
    workspace: Workspace, compare_paper: bool, styles: tuple[str, ...], out: Path | None, overwrite: bool
) -> None:
    """Write figures, and one HTML page that opens offline, to DIR/report/."""
    from prelowd_hpc.report.collate import report_folder
    from prelowd_hpc.report.page import write_report
    from prelowd_hpc.report.results import Results

    if closed := why_closed(out or workspace.root / "report"):
        raise InputError(f"The report cannot be written: {closed} Name another folder with --out.")
    folder = report_folder(workspace, out, overwrite)
    results = Results(workspace)
    page, comparisons = write_report(results, folder, compare_paper, styles)
    for comparison in comparisons:
        if comparison.title:
            click.echo(comparison.title)
        for verdict in comparison.verdicts:
            click.echo(f"{verdict.number}. {verdict.outcome}: {verdict.claim}\n   {verdict.evidence}")
    for warning in results.warnings():
        text.log.warning("%s", warning)
    click.echo(text.argument(page))
    if results.damaged:
        raise click.exceptions.Exit(1)


@click.command()
@options.folder
@options.only
@click.option("--metric", metavar="NAME", help="A stored metric, as in vrmse. [default: the relative L2 error]")
@click.option(
    "--horizon",
    type=click.IntRange(min=1),
    metavar="N",
    help="Take the mean over steps 1 to N of the rollout. [default: the next step]",
)
@click.option("--channel", metavar="NAME", help="Rank by this field's error. [default: each run's worst field]")
def best(workspace: Workspace, only: tuple[str, ...], **criterion: Any) -> None:
    """Print the path of the model with the lowest validation error.

    Without options that is the next-step error, and runs whose rollout exploded or went above 100% come last.
    With several datasets, choose one: --only dataset=NAME.
    """
    from prelowd_hpc.experiments.study.expansion import select
    from prelowd_hpc.experiments.workspace import MODEL
    from prelowd_hpc.report.ranking import Criterion, Ranking
    from prelowd_hpc.report.results import Results

    results, ids = Results(workspace), {task.id for task in select(workspace.runs, only)}
    leak = results.leak_warning(ids)
    if not results.scores["id"].isin(ids).any():
        raise InputError(leak or f"No such run has finished. See `prelowd status {text.argument(workspace.root)}`.")
    ranking = Ranking(results, ids, Criterion(**criterion))
    run = ranking.winner
    path = results.reader.state(run["id"]).folder / MODEL
    if not path.exists():
        raise InputError(
            f"The best run is {run['id']}, but its weights were not kept. To train it again, delete {path.parent} "
            "and run the study with keep_weights: true."
        )
    click.echo(path)
    for line in ranking.explain():
        text.log.info("%s", line)
    for warning in filter(None, [leak, *results.misread.values(), *ranking.warnings()]):
        text.log.warning("%s", warning)


@click.command()
@options.folder
@click.option(
    "--weights", is_flag=True, help="Fine-tuned models. They are needed to predict, or to score another rollout."
)
@click.option("--data", is_flag=True, help="Datasets. They are made again if a task needs them.")
@click.option("--stale", is_flag=True, help="Large files of tasks that are no longer in the study.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@click.option("--overwrite", is_flag=True, help="Also delete what cannot be made again, such as the last copy of data.")
def clean(workspace: Workspace, yes: bool, overwrite: bool, **kinds: bool) -> None:
    """Free disk, after showing what would go. Results always stay."""
    from prelowd_hpc.experiments.clean import KINDS, removable
    from prelowd_hpc.experiments.status import StudyStatus

    shown = [kind for kind in KINDS if kinds[kind]] or list(KINDS)

    def find_removable() -> tuple[dict[str, list[Path]], set[Path]]:
        """Return the files to delete by kind, and the folders of those that cannot be made again."""
        files = removable(StudyStatus(workspace), shown)
        going = {kind: [one.path for one in files[kind] if overwrite or one.can_be_made_again] for kind in shown}
        return going, {one.path.parent for kind in shown for one in files[kind] if not one.can_be_made_again}

    found, last_copies = find_removable()
    for kind in shown:
        size = text.size(sum(path.stat().st_size for path in found[kind]) / 1e9)
        click.echo(f"--{kind:<8}{size:>11} in {counted(len(found[kind]), 'file')}: {KINDS[kind]}")
    if last_copies:
        click.echo(
            "These cannot be made again, because the files that they came from are gone, changed or no longer in the "
            f"study. {'With --overwrite they go too' if overwrite else 'They are kept, unless you add --overwrite'}:"
        )
        for folder in sorted(last_copies):
            click.echo(f"  {text.argument(folder)}")
    if workspace.study.store:
        click.echo(f"The store, {workspace.study.store}, may serve other studies and is left alone.")
    if not any(kinds.values()):
        click.echo("Nothing was deleted. Name what should go with these options.")
        return
    paths = {path for kind in shown for path in found[kind]}
    if paths and not yes:
        if not sys.stdin.isatty():
            raise InputError("Nothing was deleted, because there is no terminal to ask on. Add --yes.")
        click.confirm("Delete these?", abort=True, err=True)
        again = find_removable()[0]  # work may have started while the question stood
        paths &= {path for kind in shown for path in again[kind]}
    for path in sorted(paths):
        path.unlink(missing_ok=True)
    click.echo(f"Deleted {counted(len(paths), 'file')}.")
