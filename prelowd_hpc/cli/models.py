"""`fit`, `predict`, `score` and `export`: the commands on one model, which need no study."""

from __future__ import annotations

import dataclasses
import logging
import math
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from prelowd_hpc.cli import options, text
from prelowd_hpc.errors import DivergedError, InputError
from prelowd_hpc.experiments.local.signals import exiting_on_signals
from prelowd_hpc.io.outputs import OutputFile

if TYPE_CHECKING:
    from prelowd_hpc.api.forecast import Forecast, ForecastResult, Values
    from prelowd_hpc.evaluation.errors import ErrorAccumulator
    from prelowd_hpc.experiments.study.files import Files
    from prelowd_hpc.operators.operator import Operator

_FILE = click.Path(dir_okay=False, path_type=Path)
_DISCOVER = "discover"

_code = click.option("--code", multiple=True, type=_FILE, help="The Python file of a model that is not built in.")


def _data(command: options.Command) -> options.Command:
    """The options that say how to read the data, all of which `_data_options` takes."""
    for decorate in (
        exiting_on_signals(),
        options.grid,
        options.files,
        options.overwrite,
        _code,
        click.option("--parameter", "parameters", multiple=True, metavar="NAME=VALUE", help="If the data lacks it."),
        click.option("--map", "mapping", metavar="PAIRS", help="The model's fields in the data: p=pressure, or order."),
    ):
        command = decorate(command)
    return command


def _model_and_input(command: options.Command) -> options.Command:
    for decorate in (
        _data,
        click.option("--start", default=0, show_default=True, help="The snapshot to start from; -1 is the last."),
        click.argument("paths", metavar="INPUT...", nargs=-1, required=True),
        click.argument("model", type=click.Path(path_type=Path)),
    ):
        command = decorate(command)
    return command


@click.command()
@click.argument("paths", metavar="FILE...", nargs=-1, required=True)
@click.option("--out", "-o", type=_FILE, required=True, help="The model, a .safetensors file.")
@click.option(
    "--method",
    metavar="NAME",
    help="discover for an equation; ffno, fno, attention, resnet or a .py file for a network. [default: discover]",
)
@click.option("--dims", type=click.IntRange(1, 3), help="Train the FFNO for this dimension, on plane waves of 1D data.")
@click.option("--isotropic", is_flag=True, help="For --dims: the equation is the same in every direction.")
@click.option("--from", "source", type=_FILE, metavar="MODEL", help="A model to fine-tune or refine on this data.")
@click.option("--validation", metavar="N|FILE", help="Trajectories to hold out, or a file of them. [default: a fifth]")
@click.option("--inputs", default="", metavar="NAMES", help="Parameters or static fields to read too.")
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True)
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    help="An option of pl.discover or pl.train: iterations=200.",
)
@_data
def fit(
    files: Files,
    out: Path,
    method: str | None,
    dims: int | None,
    isotropic: bool,
    source: Path | None,
    validation: str | None,
    inputs: str,
    seed: int,
    settings: tuple[str, ...],
    code: tuple[Path, ...],
    overwrite: bool,
    **given: Any,
) -> None:
    """Discover an equation from FILE, or train a neural operator on it. Print its error on held-out data.

    A fifth of the trajectories is held out, or the last fifth of the time if there are fewer than five.
    """
    held_out = int(validation) if validation and validation.isdecimal() else validation
    sources = [*files.path, *filter(None, [source]), *[held_out] * isinstance(held_out, str)]
    output = _output(out, "-o", (".safetensors",), overwrite, sources)
    from prelowd_hpc.api.discover import discover
    from prelowd_hpc.api.inputs import DATA_OPTIONS, Options
    from prelowd_hpc.api.train import train
    from prelowd_hpc.operators.building import spec_of
    from prelowd_hpc.operators.model_files import check_storable, load_model, save_with_history

    start = load_model(source, code) if source else None
    discovers = (method or (_DISCOVER if start is None or spec_of(start) is None else "")).lower() == _DISCOVER
    if discovers and (dims or isotropic):
        raise InputError(
            "--dims and --isotropic are for --method ffno. Add that, or leave them out: an equation is lifted to the "
            "dimension of the data that it is used on."
        )
    arguments: dict[str, Any] = {"model": start, "validation": held_out, "seed": seed, "inputs": inputs}
    arguments |= _data_options(files, start, **given) | _settings(settings)
    reading = {key: value for key, value in arguments.items() if key in DATA_OPTIONS}
    data = Options("prelowd fit", reading).trajectories(files.path, start, quiet=True, centre=discovers)
    click.echo("\n  ".join([f"Read {data.name}{' and others' * (len(files.path) > 1)}:", *data.summary()]))
    if sys.stderr.isatty():  # the bar says as much as these lines
        logging.getLogger("prelowd_hpc.training").setLevel(logging.WARNING)
    if discovers:
        model = discover(data, **arguments)
    else:
        arguments = {"dims": dims, "isotropic": isotropic, "method": method or "ffno", **arguments}
        model = train(data, **arguments)
    with output.writing() as temporary:
        save_with_history(check_storable(model), temporary, None)
    click.echo(f"Wrote {text.argument(out)}: {model!r}")
    if not model.held_out:
        text.log.warning("No data was held out, so the model's error is not known. Try it with `prelowd score`.")
    elif not model.held_out["error"] < model.held_out["persistence"]:
        text.log.warning(
            "On the held-out data the model is no better than persistence, so do not trust its forecasts. Check what "
            "was read above, or try another --method or more data."
        )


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
@click.option(
    "--tolerance", type=float, help="For an equation: the error of a step, as a share of its change. 0.1 is fast."
)
@_model_and_input
def predict(
    files: Files,
    model: Path,
    steps: int,
    out: Path,
    start: int,
    trajectory: int | None,
    picture: Path | None,
    channel: str | None,
    tolerance: float | None,
    code: tuple[Path, ...],
    overwrite: bool,
    **given: Any,
) -> None:
    """Roll a saved model forward from each trajectory of INPUT, which may be a single snapshot.

    A 1D model is lifted to INPUT in 2D or 3D. A step is --dt, or else INPUT's time step, or else the model's. Where
    INPUT has later snapshots, the errors are printed.
    """
    inputs = [model, *files.path]
    output = _output(out, "-o", (".nc", ".npy", ".h5", ".hdf5"), overwrite, inputs)
    drawing = _output(picture, "--picture", (".png", ".pdf", ".gif"), overwrite, inputs) if picture else None
    from prelowd_hpc.api.forecast import Forecast
    from prelowd_hpc.discovery.model import EquationModel
    from prelowd_hpc.operators.model_files import load_model
    from prelowd_hpc.plugins.metric import Metric

    operator = load_model(model, code)
    if tolerance is not None:
        if not isinstance(operator, EquationModel):
            raise InputError(f"--tolerance is for a discovered equation, and {model} takes fixed steps. Leave it out.")
        operator = operator.with_tolerance(tolerance)
    reading = _data_options(files, operator, **given)
    forecast = Forecast(operator, files.path, steps, from_snapshot=start, trajectory=trajectory, **reading)
    forecast.check_room(out)
    frames = _Frames(forecast, channel, is_wanted=bool(drawing))
    with output.writing() as temporary, forecast.writer(temporary, output.suffix) as write:

        def on_block(rows: range, numbers: range, values: Values) -> None:
            write(rows, numbers, values)
            frames.add(rows, values)

        outcome = forecast.run(on_block, [Metric.find("nrmse")])
    if outcome.errors:
        _print_by_step(outcome.errors, forecast.fields)
    names = ", ".join(forecast.array_channels)
    text.log.info("Wrote %s: the start and %s steps of %s.", text.argument(out), f"{steps:,}", names)
    if drawing:
        frames.draw(drawing)
    _check_held(outcome)


@click.command()
@click.option("--steps", type=click.IntRange(min=1), help="How many to roll forward. [default: all that INPUT has]")
@click.option("--metrics", metavar="NAMES", help="As in nrmse,vrmse,mine.py. [default: all that are built in]")
@click.option("--out", "-o", type=_FILE, help="A .csv file with every channel, step and metric.")
@_model_and_input
def score(
    files: Files,
    model: Path,
    steps: int | None,
    metrics: str | None,
    out: Path | None,
    start: int,
    code: tuple[Path, ...],
    overwrite: bool,
    **given: Any,
) -> None:
    """Score a saved model channel by channel, on each trajectory of INPUT that it has not trained on."""
    output = _output(out, "-o", (".csv",), overwrite, [model, *files.path]) if out else None
    from prelowd_hpc.api.forecast import Forecast
    from prelowd_hpc.experiments.study.loading import load_metrics
    from prelowd_hpc.operators.model_files import load_model
    from prelowd_hpc.report.collate import score_table

    chosen, operator = load_metrics(metrics.split(",") if metrics else []), load_model(model, code)
    reading = _data_options(files, operator, **given)
    forecast = Forecast.of_truth(operator, files.path, steps, from_snapshot=start, **reading)
    outcome = forecast.run(metrics=chosen)
    assert outcome.errors
    text.print_rows(*score_table(outcome.errors.entry(), forecast.data.domain.predicted, output))
    _check_held(outcome)


@click.command()
@click.argument("model", type=click.Path(path_type=Path))
@click.option("--out", "-o", type=_FILE, required=True, help="A .pt2 file, for torch.export.load.")
@click.option("--grid", metavar="SIZES", help="The cells of each axis, as in 64,64. [default: those it trained on]")
@click.option("--spacing", metavar="DX", help="The width of a cell: one, or one per axis. [default: the model's]")
@click.option("--dt", metavar="DT", help="The time of one step. [default: the model's]")
@_code
@options.overwrite
@exiting_on_signals()
def export(
    model: Path,
    out: Path,
    grid: str | None,
    spacing: str | None,
    dt: str | None,
    code: tuple[Path, ...],
    overwrite: bool,
) -> None:
    """Write a saved model as a program that needs torch alone, for one grid, any batch and any device.

    A 1D model is lifted to a --grid of more axes. --spacing and --dt are in the model's units.
    """
    output = _output(out, "-o", (".pt2",), overwrite, [model])
    from prelowd_hpc.hardware.host import check_memory
    from prelowd_hpc.operators.export import export
    from prelowd_hpc.operators.model_files import load_model

    operator = load_model(model, code)
    sizes = _grid(grid, operator)
    step = _stepping(operator, sizes, spacing, dt)
    # The trial holds a layer's input and output for three samples, in float32.
    check_memory(24 * step.footprint(sizes, False), "Trying the program on this grid", "Give a smaller --grid.")
    difference = export(step, sizes, output)
    shape = ", ".join(map(str, ("batch", len(step.domain.channels), *sizes)))
    click.echo(
        f"Wrote {text.argument(out)}. It maps ({shape}) to the next snapshot, with the channels "
        f"{', '.join(step.domain.channels)}. Without this package it differs from the model by {difference:.1g}."
    )
    if step.data_info:
        click.echo(f"It holds only for {_steps_in_words(step, len(sizes))}, with values at the centres of the cells.")


def _grid(given: str | None, model: Operator) -> list[int]:
    dims, words = model.domain.dims, re.split(r"[,x\s]+", given.strip()) if given else model.domain.grid
    words = [*words] * (dims if len(words) == 1 else 1)
    is_lifted = dims == 1 and len(words) in (2, 3)
    if not (len(words) == dims or is_lifted) or not all(str(word).isdecimal() and int(word) > 1 for word in words):
        raise InputError(f"The model is {dims}D. Give the points of each axis, as in --grid {','.join(['64'] * dims)}.")
    return [int(word) for word in words]


def _stepping(model: Operator, sizes: list[int], spacing: str | None, dt: str | None) -> Operator:
    """The model for this grid, and for the spacing and the time step that were typed."""
    from prelowd_hpc.numerics.data_info import DataInfo

    own, domain = model.data_info or DataInfo(), model.domain.extended(sizes)
    widths = [options.number(word, "--spacing") for word in (spacing or "").replace(",", " ").split()]
    step = options.number(dt, "--dt") if dt else None
    if len(widths) not in (0, 1, len(sizes)) or min(*widths, 1.0, 1.0 if step is None else step) <= 0:
        raise InputError(f"Give --dt a number above 0, and --spacing one, or one for each of the {len(sizes)} axes.")
    if (widths and not all(own.spacing or [None])) or (step and not own.dt):
        raise InputError(
            "The model does not know the spacing or the time step that it was fitted to, so it can take no other. "
            "Leave out --spacing and --dt, or fit it to data that states them."
        )
    info = dataclasses.replace(
        own,
        spacing=tuple(widths * (len(sizes) if len(widths) == 1 else 1)),
        length_units=tuple(own.spacing_of(axis)[1] for axis in range(len(sizes))),
        dt=step,
    )
    return model.adapted_to(domain, info)


def _steps_in_words(model: Operator, dims: int) -> str:
    from prelowd_hpc.numerics.data_info import quantity

    info = model.data_info
    assert info
    widths = [quantity(width, units) for width, units in map(info.spacing_of, range(dims)) if width]
    cells = f"cells of {' x '.join(widths)}" if widths else "the cells of its training data"
    return f"{cells} and {f'a step of {quantity(info.dt, info.time_units)}' if info.dt else 'its own time step'}"


def _data_options(
    files: Files, model: Operator | None, grid: dict[str, Any], parameters: tuple[str, ...], mapping: str | None
) -> dict[str, Any]:
    """The flags on the data as keywords of the Python interface."""
    from prelowd_hpc.experiments.study.files import READING

    given = {key: getattr(files, key) for key in READING} | grid | {"offset": files.offset or None}
    given["parameters"] = dict(_parameter(one, model) for one in parameters)
    if mapping and mapping.strip() != "order":
        pairs = [[name.strip() for name in pair.split("=")] for pair in mapping.split(",")]
        if any(len(pair) != 2 for pair in pairs):
            raise InputError(f"--map is {mapping!r}. Give the model's name first, as in p=pressure,u=Vx, or `order`.")
        return given | {"mapping": dict(pairs)}
    return given | {"mapping": mapping and "order"}


def _parameter(given: str, model: Operator | None) -> tuple[str, float]:
    name, _, value = (part.strip() for part in given.partition("="))
    if model and name not in (names := model.domain.parameters):
        raise InputError(f"--parameter {given}: the model's parameters are: {', '.join(names) or 'none'}.")
    return name, options.number(value, f"--parameter {given}")


def _settings(given: tuple[str, ...]) -> dict[str, Any]:
    """Each `--set` as a keyword. A value is read as YAML, as in a study."""
    import yaml

    found = {}
    for one in given:
        key, equals, value = (part.strip() for part in one.partition("="))
        try:
            found[key.replace("-", "_")] = yaml.safe_load(value)
        except yaml.YAMLError:
            equals = ""
        if not equals or key in ("data", "model"):
            raise InputError(f"--set is {one!r}. Give KEY=VALUE, as in iterations=200.")
    return found


class _Frames:
    """One channel of the first trajectory, kept for a picture if one `is_wanted`."""

    def __init__(self, forecast: Forecast, channel: str | None, is_wanted: bool) -> None:
        from prelowd_hpc.hardware.host import check_memory
        from prelowd_hpc.settings.validation import did_you_mean

        variables = forecast.data.variables
        places = {name: place for names in (variables, variables.values()) for place, name in enumerate(names)}
        if (channel := channel or forecast.fields[0]) not in places:
            raise InputError(f"--channel is {channel!r}. {did_you_mean(channel, places)}")
        if is_wanted:  # the predictions and the truths, as lists and again as arrays
            size = 16 * (forecast.steps + 1) * math.prod(forecast.shape[3:])
            check_memory(size, "The picture", "Take fewer --steps.")
        self._forecast, self._place, self._is_wanted = forecast, places[channel], is_wanted
        self._blocks: list[Values] = []

    def add(self, rows: range, values: Values) -> None:
        if self._is_wanted and rows.start == self._forecast.rows.start:
            self._blocks.append(values[0, :, self._place].copy())

    def draw(self, out: OutputFile) -> None:
        import numpy as np

        from prelowd_hpc.report.drawing import save_rollout

        forecast, offset = self._forecast, np.float64(self._forecast.data.info.offset_of(self._place))
        times = range(forecast.first, forecast.first + forecast.compared + 1)
        truths = [forecast.data.read(forecast.rows[:1], range(t, t + 1))[0, :, self._place].copy() for t in times]
        save_rollout(out, np.concatenate(self._blocks) + offset, np.concatenate(truths) + offset if times[1:] else None)


def _print_by_step(errors: ErrorAccumulator, fields: list[str]) -> None:
    header, columns = ["step", "error (%)", "persistence (%)"], [*100 * errors.means("/whole")]
    for name, pair in zip(fields, 100 * errors.means("nrmse").permute(2, 0, 1), strict=True):
        header += [f"{name} (%)", "persistence (%)"] if len(fields) > 1 else []
        columns += [*pair] if len(fields) > 1 else []
    lines = [[*column.tolist(), column.nanmean().item()] for column in columns]
    labels = [*range(1, errors.steps + 1), "mean"]
    text.print_rows(header, [[label, *map(_shown, row)] for label, *row in zip(labels, *lines, strict=True)])


def _shown(percent: float) -> str:
    if math.isnan(percent):
        return "undefined"
    return f"{percent:.3f}" if 0.01 <= percent < 1e6 or percent == 0 else f"{percent:.2g}"


def _check_held(outcome: ForecastResult) -> None:
    if outcome.exploded:
        raise DivergedError(outcome.explosion())


def _output(path: Path, option: str, suffixes: tuple[str, ...], overwrite: bool, inputs: list[Any]) -> OutputFile:
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{option} is {path}. End its name in one of {', '.join(suffixes)}.")
    return OutputFile(path, overwrite, inputs)
