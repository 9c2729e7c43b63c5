"""`generate`, and the `data` commands."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from prelowd_hpc.cli import options, text
from prelowd_hpc.errors import DamagedError, InputError

if TYPE_CHECKING:
    from prelowd_hpc.workspace.layout import Workspace


@click.command()
@options.study
@click.option("--ranks", type=click.IntRange(min=1), help="Start this many MPI ranks on this machine.")
@options.only
@options.replace
def generate(workspace: Workspace, ranks: int | None, only: tuple[str, ...], replace: bool) -> None:
    """Generate a study's data and nothing else. Also works under mpiexec and srun."""
    from prelowd_hpc.data.world import join
    from prelowd_hpc.launch.ranks import generate_all, mpiexec, prepare_generation
    from prelowd_hpc.study.selection import select
    from prelowd_hpc.study.tasks import Generation

    tasks = [task for task in select(workspace.tasks, only) if isinstance(task, Generation)]
    world = join()
    if ranks and ranks > 1 and world.size == 1:
        if os.environ.get("PRELOWD_RANKS_STARTED"):
            raise InputError(
                "mpiexec started ranks that do not see each other: it does not belong to mpi4py's library."
            )
        command = [*mpiexec(ranks), sys.executable, "-m", "prelowd_hpc", *sys.argv[1:]]
        prepare_generation(workspace, tasks, replace)
        os.execve(command[0], command, os.environ | {"PRELOWD_RANKS_STARTED": "1"})
    if not generate_all(workspace, tasks, world, replace):
        raise click.exceptions.Exit(1)


@click.group()
def data() -> None:
    """Check datasets."""


@data.command()
@click.argument("folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path))
def verify(folder: Path) -> None:
    """Compare every shard with its checksum.

    DIR is a dataset, a workspace or a store. A damaged shard is renamed, so that `generate` or `resume` makes it again.
    """
    from prelowd_hpc.data.dataset import Dataset
    from prelowd_hpc.workspace.files import set_aside
    from prelowd_hpc.workspace.layout import MANIFEST, Workspace

    folders = [
        path.parent
        for path in (*folder.glob(MANIFEST), *folder.glob(f"*/{MANIFEST}"), *folder.glob(f"data/*/{MANIFEST}"))
    ]
    if (folder / "study.yaml").exists():
        workspace = Workspace.open(folder)
        folders = [workspace.folder(task) for task in workspace.tasks if task.stage == "generate"]
    folders = [path for path in folders if (path / MANIFEST).exists()]
    if not folders:
        raise InputError(f"There is no finished dataset in {folder}. Give a workspace, or a folder with a {MANIFEST}.")
    bad = 0
    for path in folders:
        try:
            problems = list(Dataset(path).problems())
        except DamagedError:
            problems = [(path / MANIFEST, "damaged")]
        for file, problem in problems:
            click.echo(f"{text.argument(file)}: {problem}")
            set_aside(file)
        if not problems:
            click.echo(f"{text.argument(path)}: ok")
        bad += len(problems)
    if bad:
        raise DamagedError(f"{bad} files are damaged or missing. `prelowd generate` makes those of a study again.")
