"""`generate`, and the `data` commands."""

from __future__ import annotations

import math
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from prelowd_hpc.cli import options, text
from prelowd_hpc.errors import DamagedError, InputError
from prelowd_hpc.experiments.local.signals import exiting_on_signals

if TYPE_CHECKING:
    from prelowd_hpc.experiments.study.contents import OpenFiles
    from prelowd_hpc.experiments.study.files import Files
    from prelowd_hpc.experiments.workspace import Workspace

_MOST_FILES, _MOST_ARRAYS = 3, 20  # that `inspect` lists


@click.command()
@options.study
@click.option("--ranks", type=click.IntRange(min=1), help="Start this many MPI ranks on this machine.")
@options.only
@options.replace
def generate(workspace: Workspace, ranks: int | None, only: tuple[str, ...], replace: bool) -> None:
    """Generate a study's data and nothing else. Also works under mpiexec and srun."""
    from prelowd_hpc.experiments.local.mpi_generation import generate_all, mpiexec, prepare_generation
    from prelowd_hpc.experiments.stages.mpi import join_mpi_world
    from prelowd_hpc.experiments.study.expansion import select
    from prelowd_hpc.experiments.study.tasks import DataTask

    tasks = [task for task in select(workspace.runs, only) if isinstance(task, DataTask)]
    world = join_mpi_world()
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


_inputs = click.option("--inputs", default="", metavar="NAMES", help="Parameters or static fields to add as channels.")


@click.group()
def data() -> None:
    """Look into data files, import them, and check datasets."""


@data.command()
@click.argument("paths", metavar="FILE...", nargs=-1, required=True)
@options.files
@options.grid
@_inputs
def inspect(files: Files, grid: dict[str, Any], inputs: str) -> None:
    """Say what files hold, and how they would be read. Only `import` and studies check all the values."""
    from prelowd_hpc.io.formats.containers import is_unnamed
    from prelowd_hpc.io.read import open_file

    for path in map(Path, files.path[:_MOST_FILES]):
        arrays = open_file(path).variables
        click.echo(f"{path} holds:")
        for name, array in list(arrays.items())[:_MOST_ARRAYS]:
            dims = ["?" if is_unnamed(dim) else str(dim) for dim in array.dims]
            named = f" ({', '.join(dims)})" if set(dims) - {"?"} else ""
            click.echo(f"  {name}: {array.shape}, {array.dtype}{named}")
        if len(arrays) > _MOST_ARRAYS:
            click.echo(f"  and {len(arrays) - _MOST_ARRAYS:,} more")
    _opened(files, grid | {"inputs": inputs})


@data.command("import")
@click.argument("paths", metavar="FILE...", nargs=-1, required=True)
@click.option("--out", "-o", metavar="DIR", required=True, type=click.Path(path_type=Path), help="A new folder.")
@options.files
@options.grid
@_inputs
@options.overwrite
@exiting_on_signals()
def import_(files: Files, out: Path, overwrite: bool, grid: dict[str, Any], inputs: str) -> None:
    """Check files, and stream them into one dataset of shards, which a study can name.

    An earlier import in DIR is replaced, unless the files that it was made from have gone.
    """
    from prelowd_hpc.experiments.stages.importing import import_to

    import_to(files, _opened(files, grid | {"inputs": inputs}), out, overwrite)
    click.echo(f"Imported to {text.argument(out)}.")


def _opened(files: Files, stated: dict[str, Any]) -> OpenFiles:
    """Open the files, and print how they are read."""
    from prelowd_hpc.experiments.study.contents import OpenFiles

    opened = OpenFiles(files, **stated)
    data = opened.trajectories
    click.echo(f"{data.dataset.attrs['layout']}.")
    for line in data.summary():
        click.echo(f"  {line}")
    vectors = tuple(f"[{', '.join(vector)}]" for vector in data.domain.vectors)
    words = {"channels": data.domain.channels, "vectors": vectors, "boundaries": opened.supplied.boundaries}
    listed = ", ".join(f"{key}: [{', '.join(values)}]" for key, values in words.items() if values)
    click.echo(f"As float32: {text.size(4 * math.prod(opened.shape) / 1e9)}.")
    click.echo(f"Unless a study says otherwise, it has {listed}.")
    for warning in data.warnings:
        text.log.warning("%s", warning)
    return opened


@data.command()
@click.argument("folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path))
def verify(folder: Path) -> None:
    """Compare every shard with its checksum.

    DIR is a dataset, a workspace or a store. A study's damaged shard is renamed, so that `resume` makes it again.
    """
    from prelowd_hpc.experiments.clean import is_task_folder
    from prelowd_hpc.experiments.workspace import Workspace
    from prelowd_hpc.io.files import set_aside
    from prelowd_hpc.io.records import MANIFEST
    from prelowd_hpc.io.shards import ShardedDataset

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
            problems = list(ShardedDataset(path).problems())
        except DamagedError:
            problems = [(path / MANIFEST, "damaged")]
        for file, problem in problems:
            click.echo(f"{text.argument(file)}: {problem}")
            if is_task_folder(path.resolve()):  # any other folder is the user's, and nothing would make it again
                set_aside(file)
        if not problems:
            click.echo(f"{text.argument(path)}: ok")
        bad += len(problems)
    if bad:
        raise DamagedError(f"{bad} files are damaged or missing. `prelowd generate` makes those of a study again.")
