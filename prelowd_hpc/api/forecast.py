"""`Forecast`: a model matched to a start, stepped and scored in constant memory, and returned on the start's grid."""

import contextlib
import copy
import dataclasses
import datetime
import functools
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr
from numpy.typing import NDArray
from torch import Tensor

from prelowd_hpc.api.inputs import Options, as_operator
from prelowd_hpc.errors import InputError, counted
from prelowd_hpc.evaluation.errors import ErrorAccumulator, max_magnitudes
from prelowd_hpc.evaluation.rollouts import predictor, roll
from prelowd_hpc.evaluation.trained_on import trained_rows
from prelowd_hpc.hardware.devices import default_device, exact_float32
from prelowd_hpc.io.axes import SPACE, BareArrayError
from prelowd_hpc.io.files import check_room_for_file
from prelowd_hpc.io.read import read
from prelowd_hpc.io.trajectories import Trajectories, cut
from prelowd_hpc.io.write import forecast_writer
from prelowd_hpc.numerics.data_info import DataInfo, quantity, unit_conversion
from prelowd_hpc.numerics.domain import default_names
from prelowd_hpc.operators.operator import Operator
from prelowd_hpc.operators.scaling import max_over_components
from prelowd_hpc.plugins.metric import Metric
from prelowd_hpc.progress import progress_bar

log = logging.getLogger(__name__)

Values = NDArray[np.float32]
TimeStep = float | datetime.timedelta | np.timedelta64
# Takes some trajectories, some steps, and their states: (trajectories, steps, channels, *grid), less the offsets.
OnBlock = Callable[[range, range, Values], None]

_BLOCK_VALUES = 2**20  # that are read, or handed on, at once
_ROOM_TO_GROW = 10  # on top of the usual bound, where neither a truth nor the training data gives a size
_FAR = 0.5  # of the width of a field's training range, by which a start may lie outside it without a warning


@dataclass
class ForecastResult:
    """What `Forecast.run` found.

    Attributes:
        errors: Over the steps and trajectories that were scored, if there were any.
        count: How many trajectories were rolled out.
        exploded: For each trajectory that blew up, the step at which it did.
    """

    errors: ErrorAccumulator | None
    count: int
    exploded: dict[int, int] = field(default_factory=dict)

    def explosion(self) -> str:
        """The message on the trajectories that exploded."""
        row = min(self.exploded, key=self.exploded.__getitem__)
        return (
            f"The rollout exploded in {len(self.exploded)} of {self.count} trajectories, first at step "
            f"{self.exploded[row]} of trajectory {row}: values grew far beyond the data's. Take fewer steps, or "
            "fit to data like this start. A network may also be trained with `unroll` or `noise`."
        )


class Forecast:
    """A model matched to a start. Making it checks that the two fit, and `run` then steps in constant memory.

    Args:
        model: A model, or its path. It is left as it is.
        start: Anything that `read` takes.
        steps: How many to take. None takes as many as the data has after the start.
        dt: The time between the forecast's snapshots, as in `rollout`.
        from_snapshot: The snapshot to start from.
        trajectory: The only one to start from.
        **options: Those of `read`, `mapping` and `offset`.

    Attributes:
        data: The start's trajectories, in the model's channels and units.
        rows: The indices of the trajectories that are forecast.
        compared: How many of the steps the data has a truth for.
        notes: Sentences on what was decided or assumed.
    """

    def __init__(
        self,
        model: Operator | str | Path,
        start: Any,
        steps: int | None,
        *,
        dt: TimeStep | None = None,
        from_snapshot: int = 0,
        trajectory: int | None = None,
        **options: Any,
    ) -> None:
        self.model = as_operator(model, "The forecast")
        self.data, self._source = _read_start(start, self.model, options), (start, options)
        self.notes, (count, snapshots) = list(self.data.decisions), self.data.shape[:2]
        if not isinstance(from_snapshot, int | np.integer) or not -snapshots <= from_snapshot < snapshots:
            raise InputError(
                f"--start (`from_snapshot`) is {from_snapshot!r}, but the input has snapshots 0 to {snapshots - 1}."
            )
        if (trajectory or 0) >= count:
            raise InputError(f"--trajectory is {trajectory}, but the input has trajectories 0 to {count - 1}.")
        self.first, self._is_one = int(from_snapshot) % snapshots, trajectory is not None
        self.rows = range(count) if trajectory is None else range(trajectory, trajectory + 1)
        self.steps = snapshots - 1 - self.first if steps is None else int(steps)
        info = self._with_time_step(dt, 1 if self.data.info.dt else options.get("time_stride", 1))
        self._is_dt_given = dt is not None
        self._has_own_times = info.dt == self.data.info.dt or self.data.info.dt is None
        self.compared = min(self.steps, snapshots - 1 - self.first) if self._has_own_times else 0
        self._stepper = self.model.without_offsets().adapted_to(self.data.domain, info)
        self._check_assumptions(info)

    @classmethod
    def of_truth(
        cls, model: Operator | str | Path, truth: Any, steps: int | None, *, from_snapshot: int = 0, **options: Any
    ) -> "Forecast":
        """A forecast that is only scored: each step needs its truth, and `dt` is that of `read`."""
        model = as_operator(model, "pl.evaluate")
        data = Options("pl.evaluate", options).trajectories(truth, model, training=False)
        self = cls(model, data, steps, from_snapshot=from_snapshot)
        self._source = truth, options
        if not 1 <= self.steps <= self.compared:
            raise InputError(
                f"{data.name} has {counted(self.compared, 'snapshot')} after the start. Lower --steps or --start "
                "(`steps`, `from_snapshot`)."
            )
        if len(self.trained_rows) == len(self.rows):
            raise InputError(f"{self._trained_on()} None is left to score. Give data that was held out.")
        return self

    @property
    def shape(self) -> tuple[int, ...]:
        """(trajectories, steps + 1, channels, *grid), on the models' grid."""
        return len(self.rows), self.steps + 1, *self.data.shape[2:]

    @property
    def size(self) -> int:
        """The size of the whole forecast in bytes: in float64 if any field has an offset, and otherwise in float32."""
        return (8 if any(self.data.info.offsets) else 4) * math.prod(self.shape)

    @property
    def fields(self) -> list[str]:
        """The data's names for the predicted channels."""
        return [self.data.variables[name] for name in self.data.domain.predicted]

    # Matching the model to the data

    def _with_time_step(self, dt: TimeStep | None, stride: int) -> DataInfo:
        """The data's description, with a time step of `stride` times `dt` if that is given."""
        info, own = self.data.info, self.model.data_info or DataInfo()
        if dt is None:
            return info
        units: str | None
        if isinstance(dt, datetime.timedelta | np.timedelta64):
            dt, units = float(np.timedelta64(dt) / np.timedelta64(1, "s")), "s"
            if not (info.time_units or own.time_units):
                raise InputError(
                    "dt is a duration, and neither the data nor the model has a unit of time. Give a number."
                )
        else:
            units = own.time_units if " since " in self._time_attributes.get("units", "") else None
        if not (isinstance(dt, int | float | np.number) and 0 < dt < math.inf):
            raise InputError(f"dt is {dt!r}. Give a number above 0.")
        dt *= stride * unit_conversion(units, info.time_units or own.time_units, "dt")[0]
        if info.dt and math.isclose(dt, info.dt, rel_tol=1e-6):
            return info
        if info.dt and not own.dt:
            raise InputError(
                f"dt is {dt:g}, and the data's time step {quantity(info.dt, info.time_units)}. The model does not know "
                "its own, so it can take no other. Leave dt out, or fit the model to data that states its times."
            )
        return dataclasses.replace(info, dt=float(dt))

    def _check_assumptions(self, info: DataInfo) -> None:
        """Note each spacing or time step that only the model or only the data states, and that is assumed for both.

        Raises:
            InputError: If the data states no spacing, and has another number of cells than an equation was fitted on.
        """
        own, ours, data = self.model.data_info or DataInfo(), self.model.domain, self.data
        used = self._stepper.data_info or DataInfo()
        for axis, cells in enumerate(data.domain.grid):
            spacing, our_cells = own.spacing_of(axis)[0], ours.grid[axis if axis < ours.dims else 0] if ours.grid else 0
            if (
                spacing
                and not info.spacing_of(axis)[0]
                and used.spacing[axis] == spacing
                and our_cells not in (0, cells)
            ):
                raise InputError(
                    f"{data.name} has {cells} cells along {'xyz'[axis]} and states no spacing, and the equation was "
                    f"fitted on {our_cells}. Give --spacing (`spacing`): {spacing * our_cells / cells:.9g} for the "
                    f"same box, or {spacing:.9g} for cells of the same size."
                )
        for what, models, theirs in (
            ("spacing", any(own.spacing), any(info.spacing)),
            ("time step", own.dt, info.dt),
        ):
            if theirs and not models:
                self._note(
                    f"The model does not know the {what} that it was fitted to, and takes the data's for it.", True
                )
        if any(own.spacing) and not all(info.spacing):
            self._note(f"{data.name} states no spacing, so it is taken to have the model's box.")
        if own.dt and not info.dt:
            self._note(f"{data.name} states no time step, so a step is the model's {quantity(own.dt, own.time_units)}.")

    def _note(self, sentence: str, is_warning: bool = False) -> None:
        self.notes.append(sentence)
        log.log(logging.WARNING if is_warning else logging.INFO, "%s", sentence)

    def _check_range(self, start: Tensor, flagged: set[str]) -> None:
        """Warn once of each field that lies far outside its training range, and of each parameter that lies outside."""
        domain, info, ranges = self.data.domain, self.data.info, self.model.trained_range()
        for place, name in enumerate(domain.channels):
            known = [ranges[one] for one in domain.vector_of(name) if one in ranges]
            if name in flagged or not known:
                continue
            low, high = min(pair[0] for pair in known), max(pair[1] for pair in known)
            margin = _FAR * (high - low) * (name not in domain.parameters) + 1e-6 * max(abs(low), abs(high))
            least, most = (float(end) for end in start[:, place].aminmax())
            if least < low - margin or most > high + margin:
                flagged.add(name)
                by, units = info.offset_of(place), info.units_of(place)
                self._note(
                    f"The start has {self.data.variables[name]} from {least + by:.6g} to {quantity(most + by, units)}, "
                    f"and the model was trained on values from {low + by:.6g} to {quantity(high + by, units)}. The "
                    "forecast extrapolates. Check the units, or fit the model to data of this size.",
                    True,
                )

    # Training data

    @functools.cached_property
    def trained_rows(self) -> list[int]:
        """Those of `rows` that the model or a source has trained on. Finding them reads all the data once."""
        data, (source, options) = self.data, self._source
        if options.get("space_stride", 1) > 1 and data.domain.grid != self.model.domain.grid:
            whole = Options("pl.evaluate", options | {"space_stride": 1})  # the model may have seen other points of it
            data = whole.trajectories(source, self.model, training=False, quiet=True)
        return trained_rows(self.model, data, self.rows, range(self.first, self.first + self.compared + 1))

    def _trained_on(self) -> str:
        rows = self.trained_rows
        listed = ", ".join(map(str, rows[:10])) + " and others" * (len(rows) > 10)
        return (
            f"The model or its source has trained on {len(rows)} of the {len(self.rows)} trajectories: number {listed}."
        )

    # Stepping

    def run(
        self, on_block: OnBlock | None = None, metrics: Sequence[Metric] = (), *, gathers: bool = True
    ) -> ForecastResult:
        """Take all the steps, under a progress bar.

        Args:
            on_block: Is given all the states, from the start on. Without it, only what is scored is rolled out.
            metrics: With any, the steps that have a truth are scored, on the trajectories that were not trained on.
            gathers: Whether a block has many steps, as suits a file, or only one, which saves a copy.
        """
        trained = set(self.trained_rows) if metrics else set(self.rows)
        if metrics and trained:
            log.warning("%s They count in no error.", self._trained_on())
        is_scored = bool(self.compared) and len(trained) < len(self.rows)
        errors = ErrorAccumulator(self.compared, self.data.domain, metrics) if is_scored else None
        outcome = ForecastResult(errors, len(self.rows) - (0 if on_block else len(trained)))
        domain, device, flagged, done = self.data.domain, default_device(), set[str](), 0
        sizes = {name: max(-low, high) for name, (low, high) in self.model.trained_range().items()}
        known = torch.tensor(
            [sizes.get(domain.vector_of(name)[0] if name not in sizes else name, 0.0) for name in domain.channels]
        )
        with exact_float32(), progress_bar("Forecasting", outcome.count * self.steps) as update:
            predict = predictor(copy.deepcopy(self._stepper).float().to(device), domain.grid)
            for rows, is_trained in self._batches(trained):
                if is_trained and not on_block:
                    continue
                start = torch.from_numpy(self.data.read(rows, range(self.first, self.first + 1))[:, 0]).to(device)
                self._check_range(start, flagged)
                length = max(1, _BLOCK_VALUES // start.numel())  # steps in a block
                truths = self._truths(rows, 0 if is_trained else self.compared, length, device)
                largest = torch.maximum(max_magnitudes(start, domain), max_over_components(known, domain).to(device))
                states = [start]
                steps = roll(predict, start, truths, largest, domain, 1 if sizes else _ROOM_TO_GROW)
                for number, step in enumerate(steps, start=1):
                    for row in itertools.compress(rows, step.exploded.tolist()):
                        outcome.exploded.setdefault(row, number)
                    if errors and step.truth is not None:
                        errors.add(number, step.state, step.truth, start, step.exploded)
                    states += [step.state] if on_block else []
                    if on_block and (len(states) >= length * gathers or number == self.steps):
                        block = torch.stack(states, 1) if len(states) > 1 else step.state.unsqueeze(1)
                        on_block(rows, range(number + 1 - len(states), number + 1), block.cpu().numpy())
                        states = []
                    update(done := done + len(rows))
        return outcome

    def _batches(self, trained: set[int]) -> Iterator[tuple[range, bool]]:
        """Trajectories that are stepped together, and whether they are among the `trained`."""
        size = max(1, _BLOCK_VALUES // 4 // math.prod(self.shape[2:]))
        for is_trained, alike in itertools.groupby(self.rows, trained.__contains__):
            rows = list(alike)
            yield from ((batch, is_trained) for batch in cut(range(rows[0], rows[-1] + 1), size))

    def _truths(self, rows: range, count: int, length: int, device: torch.device) -> Iterator[Tensor | None]:
        """Yield for each forecast step the true snapshot of `rows`, (len(rows), channels, *grid), or None.

        Only the first `count` steps have one. They are read `length` snapshots at a time.
        """
        for times in cut(range(self.first + 1, self.first + count + 1), length):
            yield from torch.from_numpy(self.data.read(rows, times)).to(device).unbind(1)
        yield from itertools.repeat(None, self.steps - count)

    # Output

    @property
    def _time_attributes(self) -> dict[str, Any]:
        return dict(self.data.dataset["time"].attrs) if "time" in self.data.dataset.coords else {}

    def times(self, numbers: range) -> xr.Variable:
        """The time coordinate of these steps, where 0 is the start. It goes on from the data's, if that has one."""
        info, dataset, steps = self._stepper.data_info or DataInfo(), self.data.dataset, np.array(numbers)
        attrs, known = {"axis": "T"} | self._time_attributes, self.data.times
        if known is not None and info.dt:
            own_units = self.data.info.time_units
            dt = info.dt * unit_conversion(info.time_units, own_units, "The time step")[0]
            if self.data.info.dt is None or not self._has_own_times:
                known = known[: self.first + 1]
            stated = np.minimum(self.first + steps, len(known) - 1)
            values = known[stated] + dt * (self.first + steps - stated)
            is_whole = dataset["time"].dtype.kind in "iu" and float(dt).is_integer()
            units = {"units": info.time_units} if info.time_units and not own_units else {}
            return xr.Variable("time", values.astype(np.int64) if is_whole else values, attrs | units)
        counts_snapshots = "time" in dataset.dims and "time" in dataset.coords and dataset["time"].dtype.kind in "iu"
        if counts_snapshots and not self._is_dt_given:
            return xr.Variable("time", int(dataset["time"].min()) + self.first + steps, attrs)
        if info.dt:
            units = {"units": info.time_units} if info.time_units else {}
            return xr.Variable("time", info.dt * (self.first + steps), {"axis": "T"} | units)
        return xr.Variable("time", steps, {"axis": "T", "long_name": "steps since the start"})

    def as_dataset(self, rows: range, numbers: range, values: Values) -> xr.Dataset:
        """A block from `run` in the data's own variables, points and units, with the dimensions' names of `read`."""
        dataset = self.data.to_dataset(values, self.times(numbers), rows)
        for axis, (dim, cells) in enumerate(zip("xyz", self.data.domain.grid, strict=False)):
            spacing, units = (self._stepper.data_info or DataInfo()).spacing_of(axis)
            if spacing and dim not in dataset.coords:  # the model's, at the centres of cells or else on nodes
                points = spacing * (np.arange(dataset.sizes[dim]) + 0.5 * (dataset.sizes[dim] == cells))
                dataset = dataset.assign_coords({dim: (dim, points, {"units": units} if units else {})})
        return dataset.assign_attrs(comment=" ".join(self.notes)) if self.notes else dataset

    @property
    def array_channels(self) -> list[str]:
        """The order of the fields in one array: the data's if it has them in one, and otherwise the model's."""
        dataset, names = self.data.dataset, list(self.data.variables.values())
        fields = tuple(name for name in map(str, dataset) if name in self.fields)
        if fields == default_names(len(fields)) or all("component_of" in dataset[name].attrs for name in fields):
            in_order = iter(fields)
            return [next(in_order) if name in fields else name for name in names]
        return names

    def check_room(self, path: Path) -> None:
        """Refuse a file that the disk has no room for."""
        check_room_for_file(path, self.size, "Take fewer --steps or one --trajectory, or write to a larger disk.")

    @contextlib.contextmanager
    def writer(self, path: Path, suffix: str) -> Iterator[OnBlock]:
        """Open a new file of one of `io.write.SUFFIXES`, and yield the `on_block` that fills it."""
        order = self.array_channels
        with forecast_writer(path, suffix, len(self.rows), self.steps + 1, for_paraview=self._is_one) as write:

            def on_block(rows: range, numbers: range, values: Values) -> None:
                block = self.as_dataset(rows, numbers, values)
                write(block if suffix == ".nc" else block[order], rows.start - self.rows.start, numbers.start)

            yield on_block


def _read_start(start: Any, model: Operator, options: dict[str, Any]) -> Trajectories:
    """Read a start. Unlike training data, a bare array of two or three axes may be a single snapshot."""
    try:
        return Options("pl.rollout", options).trajectories(start, model, training=False)
    except BareArrayError as error:
        dims, is_square = len(error.shape), len(set(error.shape)) == 1
        if dims not in (2, 3) or not is_square or len(model.domain.predicted) > 1:
            raise
        fields = read(start, axes=SPACE[:dims], fields=options.get("fields") or ()).values()
        if not all(_is_one_field(field.values.astype(float)) for field in fields):
            raise
    log.info("The start is taken for one %dD snapshot, with the axes %s.", dims, SPACE[:dims])
    return Options("pl.rollout", options | {"axes": SPACE[:dims]}).trajectories(start, model, training=False)


def _is_one_field(values: NDArray[np.float64]) -> bool:
    """Whether an array can be one 2D or 3D field, and is not a batch of independent initial conditions.

    Along each axis the mean squared difference of neighbours must be at most the variance: a lag-1 autocorrelation of
    about 0.5 or more.
    """
    return all(np.square(np.diff(values, axis=axis)).mean() <= values.var() for axis in range(values.ndim))
