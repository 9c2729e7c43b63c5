"""`pl.rollout` and `pl.evaluate`."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from prelowd_hpc.api.forecast import Forecast, TimeStep, Values
from prelowd_hpc.errors import InputError
from prelowd_hpc.hardware.host import check_memory
from prelowd_hpc.io.outputs import OutputFile
from prelowd_hpc.io.read import paths_in
from prelowd_hpc.io.write import with_source_names
from prelowd_hpc.operators.operator import Operator
from prelowd_hpc.plugins.code import Code
from prelowd_hpc.plugins.metric import Metric
from prelowd_hpc.settings.validation import did_you_mean

log = logging.getLogger(__name__)


def rollout(
    model: Operator | str | Path,
    start: Any,
    steps: int,
    *,
    dt: TimeStep | None = None,
    from_snapshot: int = 0,
    out: str | Path | None = None,
    overwrite: bool = False,
    **options: Any,
) -> xr.Dataset:
    """Forecast from each trajectory of `start`.

    An equation is solved on the start's grid and boundaries, in steps of any length. A neural operator takes another
    resolution only of its own box, and whole steps of its own. A 1D model is lifted to a start in 2D or 3D. A start
    far outside the range of the training data, and a forecast that explodes, are logged as warnings.

    Args:
        model: From `pl.discover`, `pl.train` or `pl.load_model`, or the path of a saved one.
        start: One snapshot, or trajectories: anything that `pl.read` takes, in 1D, 2D or 3D.
        steps: How many snapshots to predict.
        dt: The time between them, in the start's unit of time, or the model's if the start has dates or no unit. By
            default it is the start's own time step, or else the model's. If the start has no times, it also says
            how far apart its snapshots are, as in `pl.read`. A `timedelta` will do too.
        from_snapshot: The snapshot to start from. -1 is the last.
        out: A .nc file to stream the forecast to, for one that is too large for the memory.
        overwrite: Whether `out` may replace a file that this package did not write.
        **options: Those of `pl.read`, such as `axes`, `spacing` and `boundaries`. Also `mapping`, the start's name for
            each of the model's fields if they differ, as in {"p": "pressure"}, or "order".

    Returns:
        The start and `steps` further snapshots, with the start's variables, dimensions, coordinates and units. With
        `out` it is read lazily from there. Its attribute `comment` says what was decided or assumed.

    Raises:
        PrelowdError: If the model cannot step this data. The message has the model's value and the data's.
    """
    if out is not None and Path(out).suffix.lower() != ".nc":
        raise InputError(f"pl.rollout: out is {out}. End its name in .nc.")
    _check_steps(steps, "pl.rollout")
    output = None if out is None else OutputFile(Path(out), overwrite, paths_in(start))
    forecast = Forecast(model, start, steps, dt=dt, from_snapshot=from_snapshot, **options)
    if output:
        forecast.check_room(output.path)
        with output.writing() as temporary, forecast.writer(temporary, output.suffix) as write:
            outcome = forecast.run(write)
        dataset = xr.open_dataset(output.path, engine="h5netcdf")
    else:
        check_memory(3 * forecast.size, "The forecast", "Take fewer steps, or stream it to a file with out='NAME.nc'.")
        values = np.empty(forecast.shape, np.float32)

        def keep(rows: range, numbers: range, block: Values) -> None:
            values[rows.start : rows.stop, numbers.start : numbers.stop] = block

        outcome = forecast.run(keep, gathers=False)
        dataset = forecast.as_dataset(forecast.rows, range(steps + 1), values)
        has_durations = isinstance(start, xr.Dataset | xr.DataArray) and any(
            one.dtype.kind == "m" for one in start.coords.values()
        )
        if has_durations or " since " in dataset["time"].attrs.get("units", ""):
            times = xr.decode_cf(dataset[["time"]], decode_timedelta=has_durations)
            dataset = dataset.assign_coords(time=times["time"].variable)
        dataset = with_source_names(dataset)
    if outcome.exploded:
        log.warning("%s", outcome.explosion())
    return dataset


def evaluate(
    model: Operator | str | Path,
    truth: Any,
    steps: int | None = None,
    *,
    from_snapshot: int = 0,
    metrics: str | Sequence[str | Path] = (),
    **options: Any,
) -> pd.DataFrame:
    """Roll a model out from each trajectory of `truth`, and measure its error beside that of persistence.

    Trajectories that the model or its source has trained on are left out, with a warning.

    Args:
        model: From `pl.discover`, `pl.train` or `pl.load_model`, or the path of a saved one.
        truth: Trajectories: anything that `pl.read` takes, in 1D, 2D or 3D.
        steps: How many steps to score. By default all that `truth` has.
        from_snapshot: The snapshot to start from.
        metrics: Further ones: "vrmse", "max", "drift", "spectral", or the path of your own Python file.
        **options: Those of `pl.read`, such as `axes`, `spacing` and `dt`, and `mapping` as in `pl.rollout`.

    Returns:
        A row for each field and step, with the columns `field`, `step`, `time`, `error` and `persistence`. `error` is
        |forecast - truth| / |truth| in the L2 norm, as a fraction, averaged over the trajectories. `persistence` is
        the same for a forecast that stays at the start. A further metric adds `NAME` and `NAME_persistence`, in the
        model's units. `attrs["left_out"]` lists the trajectories that were trained on.

    Raises:
        PrelowdError: If the model cannot step this data, or has trained on all of it.
    """
    if steps is not None:
        _check_steps(steps, "pl.evaluate")
    names = metrics.split(",") if isinstance(metrics, str) else metrics
    chosen = dict.fromkeys(map(_metric, ("nrmse", *names)))
    forecast = Forecast.of_truth(model, truth, steps, from_snapshot=from_snapshot, **options)
    outcome = forecast.run(metrics=list(chosen))
    if outcome.exploded:
        log.warning("%s", outcome.explosion())
    assert outcome.errors
    numbers, fields = range(1, forecast.steps + 1), forecast.fields
    columns = {
        "field": np.repeat(fields, len(numbers)),
        "step": np.tile(numbers, len(fields)),
        "time": np.tile(forecast.times(numbers).values, len(fields)),
    }
    for name in (name for name in outcome.errors.sums if not name.startswith("/")):
        means = outcome.errors.means(name).reshape(2, len(numbers), -1).expand(-1, -1, len(fields))
        labels = ("error", "persistence") if name == "nrmse" else (name, f"{name}_persistence")
        columns |= dict(zip(labels, means.mT.flatten(1).numpy(), strict=True))
    frame = pd.DataFrame(columns)
    frame.attrs["left_out"] = forecast.trained_rows
    return frame


def _check_steps(value: Any, function: str) -> None:
    if not isinstance(value, int | np.integer) or value < 1:
        raise InputError(f"{function}: steps is {value!r}. Give a whole number from 1.")


def _metric(given: str | Path) -> Metric:
    name, built_in = os.fspath(given).strip(), Metric.built_in()
    if name in built_in:
        return built_in[name]
    if not (code := Code.read(name) if name.endswith(".py") else Metric.installed(name)):
        raise InputError(
            f"pl.evaluate: there is no metric {name!r}. {did_you_mean(name, built_in)} Or give a .py file."
        )
    metric = Metric(Path(name).stem, code)
    metric.check_text()
    return metric
