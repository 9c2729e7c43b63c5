"""Arguments that several commands share."""

import functools
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

import click

from prelowd_hpc.errors import InputError

Command = Callable[..., None]

only = click.option("--only", multiple=True, metavar="KEY=VALUES", help="A part of the grid, as in config=C0,C1.")
overrides = click.option(
    "--set", "overrides", multiple=True, metavar="KEY=VALUE", help="As in training.iterations=200."
)
replace = click.option("--replace", is_flag=True, help="Change the settings of the workspace's study; deletes nothing.")
overwrite = click.option(
    "--overwrite", is_flag=True, help="Replace files that prelowd did not write, or that you changed."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
workers = click.option("--workers", type=click.IntRange(min=1), help="Runs at once. [default: one per core or GPU]")
threads = click.option("--threads", type=click.IntRange(min=1), help="Threads per run. [default: cores / workers]")
stack = click.option(
    "--stack", type=click.IntRange(min=1), help="Runs that a worker trains together. [default: 1, or on a GPU up to 16]"
)
interval = click.option(
    "--interval", type=click.FloatRange(min=1), default=60, show_default=True, help="Seconds between polls of --watch."
)


def site(*, required: bool = False) -> Callable[[Command], Command]:
    """Make the option --site."""
    return click.option("--site", metavar="SITE", required=required, help="A site profile: a file or a shipped name.")


def study(command: Command) -> Command:
    """Add the argument STUDY with --out and --set to a command, which receives them as one `workspace`."""

    @click.argument("study")
    @click.option("--out", type=click.Path(path_type=Path), metavar="DIR", help="The workspace. [default: runs/<name>]")
    @overrides
    @functools.wraps(command)
    def with_workspace(study: str, out: Path | None, overrides: tuple[str, ...], **options: Any) -> None:
        from prelowd_hpc.experiments.study.loading import load_study
        from prelowd_hpc.experiments.workspace import Workspace

        workspace = Workspace.of(load_study(study, overrides), out)
        workspace.check_vacant()
        command(workspace, **options)

    return with_workspace


def files(command: Command) -> Command:
    """The argument `paths` with the options that say how to read them, passed on as `files`."""

    @click.option("--fields", multiple=True, metavar="NAMES", help="The arrays to read as channels, as in Vx,Vy.")
    @click.option("--axes", metavar="LETTERS", help="As in ntxyc: n trajectories, t time, c channels, x y z space.")
    @click.option("--space-stride", type=click.IntRange(min=1), default=1, help="Keep every k-th point on each axis.")
    @click.option("--time-stride", type=click.IntRange(min=1), default=1, help="Keep every k-th snapshot.")
    @click.option("--snapshots", metavar="START:STOP", help="Keep only these, as in :50.")
    @click.option(
        "--offset", default="", metavar="VALUES", help="Subtract it before rounding: one, or one per channel."
    )
    @click.option("--drop-end-point", is_flag=True, help="Leave out a last point that repeats the first.")
    @click.option("--uneven-times", is_flag=True, help="Take unequal time steps for equal.")
    @click.option("--file-per-snapshot", is_flag=True, help="Stack the files in time, by the numbers in their names.")
    @functools.wraps(command)
    def with_files(paths: tuple[str, ...], **options: Any) -> None:
        from prelowd_hpc.experiments.study.files import READING, Files
        from prelowd_hpc.io.read import matches
        from prelowd_hpc.settings.validation import validate
        from prelowd_hpc.settings.yaml_file import Document

        given = {key: options.pop(key) for key in READING}
        for key, listed in (("fields", ",".join(given["fields"])), ("offset", given["offset"])):
            given[key] = [word.strip() for word in listed.split(",") if word.strip()]
        places: dict[Any, str] = {(): "FILE"} | {(key,): f"--{key.replace('_', '-')}" for key in READING}
        found = [match for path in paths for match in matches(path)]
        command(files=validate(Files, Document({"path": found, **given}, places)), **options)

    return with_files


def grid(command: Command) -> Command:
    """What files may leave unsaid of their grid, passed on as `grid`: those keywords of `read` that were given."""

    @click.option("--spacing", metavar="DX", help="Between grid points: one, or one per axis as in 0.1,0.2.")
    @click.option("--dt", metavar="DT", help="The time between snapshots.")
    @click.option(
        "--boundaries",
        metavar="KINDS",
        help="periodic, wall, open, fixed or fixed=LOW:HIGH: one, or one per axis. [default: decided from the data]",
    )
    @click.option("--vectors", multiple=True, metavar="NAMES", help="A vector's components by axis, as in hu,hv.")
    @functools.wraps(command)
    def with_grid(
        spacing: str | None, dt: str | None, boundaries: str | None, vectors: tuple[str, ...], **options: Any
    ) -> None:
        given = {
            "spacing": spacing and [number(word, "--spacing") for word in spacing.replace(",", " ").split()],
            "dt": dt and number(dt, "--dt"),
            "boundaries": boundaries and [_boundary(word) for word in boundaries.replace(",", " ").split()],
            "vectors": ";".join(vectors) or None,
        }
        command(grid={key: value for key, value in given.items() if value is not None}, **options)

    return with_grid


def number(word: str, option: str) -> float:
    """A number as it was typed for this option: 0.25, 1e-3 or 1/64."""
    try:
        return float(Fraction(word.strip()))
    except (ValueError, ArithmeticError):
        raise InputError(f"{option}: expected a number with a point, as in 0.01 or 1/64, not {word!r}.") from None


def _boundary(word: str) -> str | dict[str, list[float]]:
    kind, _, values = word.partition("=")
    return {kind.lower(): [number(end, "--boundaries") for end in values.split(":")]} if values else word


def folder(command: Command) -> Command:
    """Add the argument DIR to a command, which receives it as the opened `workspace`."""

    @click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
    @functools.wraps(command)
    def with_workspace(folder: Path, **options: Any) -> None:
        from prelowd_hpc.experiments.workspace import Workspace

        workspace = Workspace.open(folder)
        workspace.check_vacant()
        command(workspace, **options)

    return with_workspace
