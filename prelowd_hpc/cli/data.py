"""`generate`, and the `data` commands."""

from __future__ import annotations

import math
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from prelowd_hpc.cli import options, text
from prelowd_hpc.errors import DamagedError, InputError
from prelowd_hpc.experiments.local.signals import exiting_on_signals

if TYPE_CHECKING:
    from prelowd_hpc.experiments.outside.reader import Reader
    from prelowd_hpc.experiments.study.files import Files
    from prelowd_hpc.experiments.workspace import Workspace

_MEANINGS = {"n": "trajectories", "t": "time", "c": "channels"}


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


@click.group()
def data() -> None:
    """Look into data files, import them, and check datasets."""


@data.command()
@click.argument("paths", metavar="FILE...", nargs=-1, required=True)
@options.files
def inspect(files: Files) -> None:
    """Say what files hold, and how they would be read. Only `import` and studies check all the values."""
    from prelowd_hpc.experiments.outside.opening import opened
    from prelowd_hpc.experiments.outside.reader import Reader, is_imported

    for path in filter(lambda path: not is_imported(path), map(Path, files.path[:3])):
        with opened(path) as file:
            click.echo(f"{path} holds:")
            for name, array in list(file.arrays.items())[:20]:
                named = f" ({', '.join(file.dimensions[name])})" if name in file.dimensions else ""
                click.echo(f"  {name or 'one array'}: {array.shape}, {array.dtype}{named}")
            if len(file.arrays) > 20:
                click.echo(f"  and {len(file.arrays) - 20:,} more")
    _print_reading(Reader(files))


@data.command("import")
@click.argument("paths", metavar="FILE...", nargs=-1, required=True)
@click.option("--out", "-o", metavar="DIR", required=True, type=click.Path(path_type=Path), help="A new folder.")
@click.option("--inputs", default="", metavar="NAMES", help="Parameters or static fields to add as channels.")
@options.files
@exiting_on_signals()
def import_(files: Files, out: Path, inputs: str) -> None:
    """Check files, and stream them into one dataset of shards, which a study can name."""
    from prelowd_hpc.experiments.outside.importing import import_to
    from prelowd_hpc.experiments.outside.reader import Reader

    names = tuple(name.strip() for name in inputs.split(",") if name.strip())
    reader = Reader(files.model_copy(update={"inputs": names}))
    for name in set(names) - set(reader.supplied.channels):
        raise InputError(
            f"{files.path[0]} has no array or attribute {name!r}. `prelowd data inspect` lists its arrays."
        )
    _print_reading(reader)
    import_to(reader, out)
    click.echo(f"Imported to {text.argument(out)}.")


def _print_reading(reader: Reader) -> None:
    count, snapshots, channels, *grid = reader.shape
    fields, main = reader.first.fields, reader.first.fields[0]
    listed = ", ".join(f"{field.name or 'the array'} as {field.axes}" for field in fields)
    click.echo(f"Layout: {reader.layout}. Reading {listed}, because {reader.reason}:")
    for place, (letter, size) in enumerate(zip(main.axes, main.array.shape, strict=True)):
        called = f" ({main.labels[place]})" if main.labels else ""
        click.echo(f"  axis {place}{called}, of {size:,}: {_MEANINGS.get(letter, f'space, as {letter}')}")
    click.echo(
        f"{count:,} trajectories of {snapshots:,} snapshots on a grid of {' x '.join(map(str, grid))}, with "
        f"{channels} channel(s): {', '.join(reader.channels)}. "
        f"As float32: {text.size(4 * math.prod(reader.shape) / 1e9)}."
    )
    names, boundaries = reader.supplied.channels, reader.supplied.boundaries
    vectors = [f"[{', '.join(names[place] for place in vector)}]" for vector in reader.supplied.vectors]
    stated = {"channels": names, "vectors": vectors, "boundaries": boundaries}
    listed = ", ".join(f"{key}: [{', '.join(values)}]" for key, values in stated.items() if values)
    click.echo(f"Unless a study says otherwise, it has {listed}.")
    for warning in reader.warnings():
        text.log.warning("%s", warning)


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
