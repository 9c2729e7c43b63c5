"""`predict`, `score` and `export`: what is done with a saved model."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from prelowd_hpc.cli import options, text
from prelowd_hpc.errors import DivergedError, InputError, counted
from prelowd_hpc.experiments.local.signals import exiting_on_signals
from prelowd_hpc.io.files import check_room_for_file
from prelowd_hpc.io.outputs import OutputFile

if TYPE_CHECKING:
    from prelowd_hpc.experiments.forecast import Forecast
    from prelowd_hpc.experiments.outside.reader import Reader
    from prelowd_hpc.experiments.study.files import Files
    from prelowd_hpc.operators.operator import Operator

_FILE = click.Path(dir_okay=False, path_type=Path)


def _model_and_input(command: options.Command) -> options.Command:
    for decorate in (
        exiting_on_signals(),
        options.files,
        options.overwrite,
        click.option("--code", multiple=True, type=_FILE, help="The Python file of a model that is not built in."),
        click.option("--parameter", "parameters", multiple=True, metavar="NAME=VALUE", help="If INPUT lacks it."),
        click.option("--start", default=0, show_default=True, help="The snapshot to start from; -1 is the last."),
        click.argument("paths", metavar="INPUT...", nargs=-1, required=True),
        click.argument("model", type=click.Path(path_type=Path)),
    ):
        command = decorate(command)
    return command


@click.command()
@click.option("--steps", type=click.IntRange(min=1), required=True, help="How many snapshots to predict.")
@click.option(
    "--out", "-o", type=_FILE, required=True, help="A .nc, .npy or .h5 file: the start, then the predictions."
)
@click.option(
    "--trajectory", type=click.IntRange(min=0), help="Only this one, from 0. ParaView needs that for a .nc file."
)
@click.option("--picture", type=_FILE, help="Draw the first trajectory: .png, .pdf, or .gif to animate.")
@click.option("--channel", metavar="NAME", help="The one to draw. [default: the first]")
@_model_and_input
def predict(
    files: Files,
    model: Path,
    steps: int,
    out: Path,
    trajectory: int | None,
    picture: Path | None,
    channel: str | None,
    overwrite: bool,
    **given: Any,
) -> None:
    """Roll a saved model forward from each trajectory of INPUT. Where INPUT has later snapshots, print the errors."""
    inputs = [model, *map(Path, files.path)]
    output = _output(out, "-o", (".nc", ".npy", ".h5", ".hdf5"), overwrite, inputs)
    drawing = _output(picture, "--picture", (".png", ".pdf", ".gif"), overwrite, inputs) if picture else None
    from prelowd_hpc.experiments.forecast import forecast
    from prelowd_hpc.experiments.trained import trained_rows
    from prelowd_hpc.plugins.metric import Metric
    from prelowd_hpc.settings.validation import did_you_mean

    operator, training, reader, start = _open(model, files, **given)
    names = operator.domain.channels
    if (channel := channel or operator.domain.predicted[0]) not in names:
        raise InputError(f"--channel is {channel!r}. {did_you_mean(channel, names)}")
    if (trajectory or 0) >= reader.shape[0]:
        raise InputError(f"--trajectory is {trajectory}, but the input has trajectories 0 to {reader.shape[0] - 1}.")
    count = reader.shape[0] if trajectory is None else 1
    size = (8 if files.offset else 4) * count * (steps + 1) * math.prod(reader.shape[2:])
    check_room_for_file(out, size, "Take fewer --steps or one --trajectory, or write to a larger disk.")
    if picture:  # one channel of the predictions and the truths, as lists and again as arrays
        _check_memory(16 * (steps + 1) * math.prod(reader.shape[3:]), "The picture", "Take fewer --steps.")
    times, drawn = range(start, start + steps + 1), names.index(channel) if picture else None
    if trained := [row for row in trained_rows(operator, reader, times) if trajectory in (None, row)]:
        text.log.warning("%s Errors on training data are too low; `score` leaves it out.", _trained_on(trained, count))
    found = forecast(operator, training, reader, times, [Metric.find("nrmse")], output, drawn, trajectory)
    if found.tally.steps:
        _print_by_step(found)
    text.log.info("Wrote %s, of shape %s.", text.argument(out), (count, steps + 1, *reader.shape[2:]))
    if drawing:
        import numpy as np

        from prelowd_hpc.report.drawing import save_rollout

        save_rollout(drawing, np.stack(found.predictions), np.stack(found.truths) if found.tally.steps else None)
    _check_held(found, count)


@click.command()
@click.option("--steps", type=click.IntRange(min=1), help="How many to roll forward. [default: all that INPUT has]")
@click.option("--metrics", metavar="NAMES", help="As in nrmse,vrmse,mine.py. [default: all that are built in]")
@click.option("--out", "-o", type=_FILE, help="A .csv file with every channel, step and metric.")
@_model_and_input
def score(
    files: Files, model: Path, steps: int | None, metrics: str | None, out: Path | None, overwrite: bool, **given: Any
) -> None:
    """Score a saved model channel by channel, on each trajectory of INPUT that it has not trained on."""
    output = _output(out, "-o", (".csv",), overwrite, [model, *map(Path, files.path)]) if out else None
    from prelowd_hpc.experiments.forecast import forecast
    from prelowd_hpc.experiments.study.loading import load_metrics
    from prelowd_hpc.experiments.trained import trained_rows
    from prelowd_hpc.report.collate import score_table

    chosen = load_metrics(metrics.split(",") if metrics else [])
    operator, training, reader, start = _open(model, files, **given)
    most = reader.shape[1] - 1 - start
    if not 1 <= (steps := steps or most) <= most:
        raise InputError(f"{files.path[0]} has {counted(most, 'snapshot')} after the start. Lower --steps or --start.")
    times, count = range(start, start + steps + 1), reader.shape[0]
    if len(trained := trained_rows(operator, reader, times)) == count:
        raise InputError(
            f"{_trained_on(trained, count)} None is left to score. Give held-out data, or see the errors on training "
            "data with `prelowd predict`."
        )
    if trained:
        text.log.warning("%s The errors are those of the other %d.", _trained_on(trained, count), count - len(trained))
    found = forecast(operator, training, reader, times, chosen, skipped=set(trained))
    text.print_rows(*score_table(found.tally.entry(), operator.domain.predicted, output))
    _check_held(found, count - len(trained))


@click.command()
@click.argument("model", type=click.Path(path_type=Path))
@click.option("--out", "-o", type=_FILE, required=True, help="A .pt2 file, for torch.export.load.")
@click.option("--grid", metavar="SIZES", help="The points of each axis, as in 64,64. [default: those it trained on]")
@click.option("--code", multiple=True, type=_FILE, help="The Python file of a model that is not built in.")
@options.overwrite
@exiting_on_signals()
def export(model: Path, out: Path, grid: str | None, code: tuple[Path, ...], overwrite: bool) -> None:
    """Write a saved model as a program that needs torch alone, for one grid, any batch and any device."""
    output = _output(out, "-o", (".pt2",), overwrite, [model])
    from prelowd_hpc.operators.export import export
    from prelowd_hpc.operators.model_files import open_model

    operator = open_model(model, code)[0]
    dims, words = operator.domain.dims, re.split(r"[,x\s]+", grid.strip()) if grid else operator.domain.grid
    if len(words) not in (1, dims) or not all(str(word).isdecimal() and int(word) > 1 for word in words):
        raise InputError(f"The model is {dims}D. Give the points of each axis, as in --grid {','.join(['64'] * dims)}.")
    sizes = [int(word) for word in words] * (dims // len(words))
    # The trial holds a layer's input and output for three samples, in float32.
    _check_memory(24 * operator.footprint(sizes, False), "Trying the program on this grid", "Give a smaller --grid.")
    difference = export(operator, sizes, output)
    shape = ", ".join(map(str, ("batch", len(operator.domain.channels), *sizes)))
    click.echo(
        f"Wrote {text.argument(out)}. It maps ({shape}) to the next snapshot, with the channels "
        f"{', '.join(operator.domain.channels)}. Without this package it differs from the model by {difference:.1g}."
    )


def _open(
    path: Path, files: Files, code: tuple[Path, ...], parameters: tuple[str, ...], start: int
) -> tuple[Operator, dict[str, Any], Reader, int]:
    from prelowd_hpc.experiments.outside.reader import Reader
    from prelowd_hpc.operators.model_files import open_model

    operator, training = open_model(path, code)
    domain = operator.domain
    values = dict(_parameter(one, domain.parameters) for one in parameters)
    try:
        reader = Reader(files, domain, values)
    except InputError as error:
        if not operator.has_inputs:
            raise
        raise InputError(
            f"{error}\nThe model's channels are {', '.join(domain.channels)}. Those that it does not predict may also "
            "be arrays of their own, and --parameter gives a parameter that INPUT lacks."
        ) from error
    for name, value in values.items():
        if training.get("largest") and abs(value) > (largest := training["largest"][domain.channels.index(name)]):
            text.log.warning("%s is %g, and the model was trained on values up to %g in size.", name, value, largest)
    for warning in reader.warnings():
        text.log.warning("%s", warning)
    if not -(snapshots := reader.shape[1]) <= start < snapshots:
        raise InputError(f"--start is {start}, but the input has snapshots 0 to {snapshots - 1}.")
    return operator, training, reader, start % snapshots


def _parameter(given: str, names: tuple[str, ...]) -> tuple[str, float]:
    name, _, value = (part.strip() for part in given.partition("="))
    if name not in names:
        raise InputError(f"--parameter {given}: the model's parameters are: {', '.join(names) or 'none'}.")
    try:
        return name, float(value)
    except ValueError:
        raise InputError(f"--parameter {given}: expected a number with a point, as in {name}=0.01.") from None


def _trained_on(rows: list[int], count: int) -> str:
    listed = ", ".join(map(str, rows[:10])) + ", ..." * (len(rows) > 10)
    return f"The model or its source has trained on {len(rows)} of the {count} trajectories: number {listed}."


def _print_by_step(found: Forecast) -> None:
    names, columns = found.tally.domain.predicted, [*100 * found.tally.means("/whole")]
    header = ["step", "error (%)", "no change (%)"]
    for name, pair in zip(names, 100 * found.tally.means("nrmse").permute(2, 0, 1), strict=True):
        header += [f"{name} (%)", "no change (%)"] if len(names) > 1 else []
        columns += [*pair] if len(names) > 1 else []
    lines = [[*column.tolist(), column.nanmean().item()] for column in columns]
    labels = [*range(1, found.tally.steps + 1), "mean"]
    text.print_rows(header, [[label, *map(_shown, row)] for label, *row in zip(labels, *lines, strict=True)])


def _shown(percent: float) -> str:
    return "undefined" if math.isnan(percent) else f"{percent:.3f}" if percent < 1e6 else f"{percent:.2g}"


def _check_held(found: Forecast, count: int) -> None:
    if found.exploded:
        row = min(found.exploded, key=found.exploded.__getitem__)
        raise DivergedError(
            f"The rollout exploded in {len(found.exploded)} of {count} trajectories, first at step "
            f"{found.exploded[row]} of trajectory {row}: values left all bounds of the data. Take fewer steps, or "
            "train a network with training.unroll or training.noise."
        )


def _check_memory(size: int, what: str, way_out: str) -> None:
    from prelowd_hpc.experiments.local.resources import available_memory

    if size > (there := available_memory()):
        raise InputError(
            f"{what} needs at least {size // 10**9:,} GB of memory, and there are {there / 1e9:,.1f} GB. {way_out}"
        )


def _output(path: Path, option: str, suffixes: tuple[str, ...], overwrite: bool, inputs: list[Path]) -> OutputFile:
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{option} is {path}. End its name in one of {', '.join(suffixes)}.")
    return OutputFile(path, overwrite, inputs)
