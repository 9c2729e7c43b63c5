"""`best` and `predict`."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING

import click

from prelowd_hpc.cli import options, text
from prelowd_hpc.errors import InputError

if TYPE_CHECKING:
    from prelowd_hpc.study.datasets import Files
    from prelowd_hpc.workspace.layout import Workspace

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@options.folder
@options.only
def best(workspace: Workspace, only: tuple[str, ...]) -> None:
    """Print the path of the model with the lowest next-step error.

    With several datasets, choose one: --only dataset=NAME.
    """
    from prelowd_hpc.report.answers import ranked
    from prelowd_hpc.report.frames import Results
    from prelowd_hpc.report.tables import percent
    from prelowd_hpc.study.selection import select
    from prelowd_hpc.workspace.layout import MODEL

    results = Results(workspace)
    runs = ranked(
        results.runs[results.runs["id"].isin({task.id for task in select(workspace.runs, only)})], results.case
    )
    if runs.empty:
        raise InputError(f"No such run has finished. See `prelowd status {text.argument(workspace.root)}`.")
    run = runs.iloc[0]
    path = results.stored[run["id"]].folder / MODEL
    if not path.exists():
        raise InputError(
            f"The best run is {run['id']}, but its weights were not kept. To train it again, delete {path.parent} "
            "and run the study with keep_weights: true."
        )
    click.echo(path)
    text.log.info(
        "%s with %d samples, seed %d: %s%% next-step error, the lowest of %d. It was chosen on the validation "
        "data, so that figure is optimistic: test it on other data.",
        *run[["config", "samples", "seed"]],
        percent(run["mean_error"]),
        len(runs),
    )


@click.command()
@click.argument("model", type=click.Path(path_type=Path))
@click.argument("paths", metavar="INPUT...", nargs=-1, required=True)
@click.option("--steps", type=click.IntRange(min=1), required=True, help="How many snapshots to predict.")
@click.option("--out", "-o", type=_FILE, required=True, help="A .npy or .h5 file: the start, then the predictions.")
@click.option("--start", default=0, show_default=True, help="The snapshot to start from; -1 is the last.")
@click.option(
    "--picture", type=_FILE, help="Draw the first trajectory's first channel: .png, .pdf, or .gif to animate."
)
@options.files
def predict(files: Files, model: Path, steps: int, out: Path, start: int, picture: Path | None) -> None:
    """Roll a saved model forward from each trajectory of INPUT. Where INPUT has later snapshots, print the errors."""
    _check_output(out, "-o", (".npy", ".h5", ".hdf5"), [model, *map(Path, files.path)])
    if picture:
        _check_output(picture, "--picture", (".png", ".pdf", ".gif"), [])
    from prelowd_hpc.data.outside.reader import Reader
    from prelowd_hpc.models.files import load_model
    from prelowd_hpc.training.prediction import predict

    operator = load_model(model)
    reader = Reader(files, (operator.arguments["dims"], operator.arguments["channels"]))
    for warning in reader.warnings:
        text.log.warning("%s", warning)
    forecast = predict(operator, reader, start, steps, out)
    if len(forecast.errors):
        rows = [*enumerate(forecast.errors, start=1), ("mean", forecast.errors.mean(axis=0))]
        shown = [[step, *(f"{e:.3f}" if math.isfinite(e) else "undefined" for e in pair)] for step, pair in rows]
        text.print_rows(["step", "error (%)", "no change (%)"], shown)
    if not forecast.finite:
        text.log.warning("The rollout overflowed: the file holds NaN or infinity. Take fewer steps.")
    text.log.info("Wrote %s, of shape %s.", text.argument(out), (reader.shape[0], *forecast.predictions.shape))
    if picture:
        from prelowd_hpc.report.fields import save_rollout

        save_rollout(picture, forecast.predictions[:, 0], forecast.truths[:, 0] if len(forecast.errors) else None)


def _check_output(path: Path, option: str, suffixes: tuple[str, ...], inputs: list[Path]) -> None:
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{option} is {path}. End its name in one of {', '.join(suffixes)}.")
    if any(path.resolve().is_relative_to(given.resolve()) for given in inputs):
        raise InputError(f"{option} is {path}, which would change an input. Give another path.")
