"""A Dataset as the float32 arrays that models work on, and the way back."""

import dataclasses
import functools
import json
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Protocol

import numpy as np
import xarray as xr
from numpy.typing import DTypeLike, NDArray
from threadpoolctl import ThreadpoolController

from prelowd_hpc.errors import InputError, counted
from prelowd_hpc.io.axes import AXES_OPTION, BY_DEFAULT
from prelowd_hpc.io.boundary_inference import (
    FEWEST_POINTS,
    TOLERANCE,
    Boundary,
    BoundaryTest,
    UnclearBoundary,
    Values,
    infer_boundary,
)
from prelowd_hpc.io.grid import Axis, Coordinate
from prelowd_hpc.io.matching import FieldMapping, Match, match_fields
from prelowd_hpc.io.stored import Channel, StoredFields, as_slice
from prelowd_hpc.numerics.data_info import DataInfo, quantity, unit_conversion
from prelowd_hpc.numerics.domain import Domain

log = logging.getLogger(__name__)

_thread_pools = functools.cache(ThreadpoolController)

Indices = slice | range
Offsets = Literal["auto", "centre"] | float | Sequence[float]

_BLOCK_VALUES = 2**21
# Of a field's variation, how far two values of float32 may lie apart: before an offset helps, and before it is needed.
_COARSE, _TOO_COARSE = 1e-4, 1e-2
# A field's range over its mean, below which its powers are nearly collinear. A system's quotients need the whole value.
_NARROW, _NARROW_IN_A_SYSTEM = 0.2, 0.05
_MOST_LOST = 0.01  # of a field's variation, in going from a stretched grid to a uniform one and back
_STATE_THEM = "State them with --boundaries (`boundaries`): periodic, wall, fixed or open."


class Described(Protocol):
    """Anything that has a domain and a `DataInfo`: a model, or other trajectories."""

    @property
    def domain(self) -> Domain: ...

    @property
    def data_info(self) -> DataInfo | None: ...


class Trajectories:
    """Data on an ascending, uniform, cell-centred grid, read lazily. Make it with `Trajectories.of`.

    Attributes:
        dataset: The source.
        name: The data's name in messages.
        domain: Its channels and boundaries. Fixed values are less the offsets.
        info: Its spacing, time step, units and offsets, and the range of a sample of its values.
        variables: The Dataset's name for each channel.
        decisions: Sentences on what was decided or resampled.
        undecided: The axes whose boundaries are left for later, whatever `domain` has there.
        warnings: Sentences on stated boundaries that the data does not fit.
    """

    domain: Domain
    info: DataInfo
    _stored: StoredFields

    def __init__(self, dataset: xr.Dataset, name: str, training: bool, regrid: bool) -> None:
        self.dataset, self.name, self._training = dataset, name, training
        self.decisions: list[str] = []
        self.warnings: list[str] = []
        self.undecided: list[int] = []
        self.variables: dict[str, str] = {}
        self._space = [dim for dim in "xyz" if dim in dataset.dims]
        self._count, self._time = int(dataset.sizes.get("sample", 1)), Coordinate.of(dataset, "time")
        if not self._space or not dataset.data_vars:
            raise InputError(f"{name} has no field that varies in space. Name its axes with --axes (`axes`).")
        coordinates = [Coordinate.of(dataset, dim) for dim in self._space]
        if not regrid:
            self._time = (
                self._time if self._time.is_monotonic and not self._time.descends else Coordinate(self._time.size)
            )
            is_plain = [one.is_monotonic and one.is_uniform and not one.descends for one in coordinates]
            coordinates = [one if ok else Coordinate(one.size) for one, ok in zip(coordinates, is_plain, strict=True)]
        self._axes = [
            Axis(one, f"{name}: {self._label(dim)}") for one, dim in zip(coordinates, self._space, strict=True)
        ]

    @classmethod
    def of(
        cls,
        dataset: xr.Dataset,
        *,
        like: Described | None = None,
        mapping: FieldMapping | None = None,
        static: Sequence[str] = (),
        parameters: Sequence[str] = (),
        offsets: Offsets = "auto",
        regrid: bool = True,
        training: bool = True,
        may_postpone: bool = False,
        warns: bool = True,
        name: str | None = None,
    ) -> "Trajectories":
        """Put a Dataset on the models' grid. Values that need no change come out as their float32, bit for bit.

        Args:
            dataset: As `read` returns it.
            like: A model or other trajectories, whose channels, units and offsets these are to have. Its boundaries
                are taken where the data fits them.
            mapping: The Dataset's name for some of the fields of `like`, or "order" to match them by order.
            static: Variables that have a time and yet are static fields.
            parameters: Variables that have a time or a grid and yet are parameters.
            offsets: Constants to subtract: one, or one for each field. "auto" subtracts the mean of a field if float32
                would resolve its variation to less than four digits. "centre" also subtracts it from a field that
                stays far from zero, as polynomials in it need. An empty sequence subtracts nothing, and refuses a field
                of which rounding would leave less than two.
            regrid: If false, the values stay as they are stored and nothing is decided from them.
            training: Whether it needs two snapshots, and is refused if it ends in snapshots that are zero.
            may_postpone: Whether an axis whose boundaries are unclear is listed in `undecided`, and not refused.
            warns: Whether to log its `warnings`.
            name: The data's name in messages. By default that of its first file.

        Raises:
            InputError: If times are uneven, fields do not match, boundaries are unclear, or a stretched grid cannot be
                made uniform.
        """
        name = name or next((str(file) for file, _ in dataset.encoding.get("parts", ())), "The data")
        self = cls(dataset, name, training, regrid)
        if training and self._time.size < 2:
            raise InputError(
                f"{name}, trajectory 0: there is one snapshot, and training needs at least two. Check the order of "
                "the axes and the time stride. For a file per snapshot, add --file-per-snapshot."
            )
        self._choose_channels(like, mapping, static, parameters)
        self._choose_units(like, offsets, regrid)
        if regrid:
            self._stored.check_times()
            if self.times is not None and not self._time.is_uniform:
                steps = np.diff(self.times)
                self.decisions.append(f"Time steps from {steps.min():.4g} to {steps.max():.4g} are taken for equal.")
        self._choose_boundaries(like, regrid, may_postpone)
        for warning in self.warnings if warns else ():
            log.warning("%s", warning)
        return self

    @property
    def data_info(self) -> DataInfo:
        return self.info

    @property
    def shape(self) -> tuple[int, ...]:
        """(samples, snapshots, channels, *grid)."""
        return self._count, self._time.size, len(self.variables), *(axis.cells for axis in self._axes)

    @property
    def times(self) -> Values | None:
        """The snapshots' times in ascending order and in the source's units, or None if it states none."""
        return self._time.values

    def __repr__(self) -> str:
        return "\n  ".join(["Trajectories:", *self.summary()])

    def summary(self) -> list[str]:
        """What was read and decided, in lines."""
        (count, snapshots, *_), info = self.shape, self.info
        step = f", {quantity(info.dt, info.time_units)} apart" if info.dt else ""
        lines = [f"{count} {'trajectory' if count == 1 else 'trajectories'} of {counted(snapshots, 'snapshot')}{step}"]
        for dim, axis, kind in zip(self._space, self._axes, self.domain.boundaries, strict=True):
            width = f" of {quantity(axis.spacing, axis.coordinate.units)}" if axis.spacing else ""
            kind = "boundaries unknown" if self._space.index(dim) in self.undecided else kind
            lines.append(f"{self._label(dim)}: {axis.cells} cells{width}, {kind}")
        for place, (name, (low, high)) in enumerate(zip(self.variables, info.value_range, strict=True)):
            role = (
                "" if name in self.domain.predicted else " (static)" if name in self.domain.static else " (parameter)"
            )
            lines.append(f"{name}{role}: from {low:.6g} to {quantity(high, info.units_of(place))}")
        return [*lines, *self.decisions]

    # Reading

    def read(
        self, samples: Indices = slice(None), times: Indices = slice(None), dtype: DTypeLike = np.float32
    ) -> NDArray[Any]:
        """Read a block, less the offsets.

        Args:
            samples: Ascending indices of trajectories.
            times: Ascending indices of snapshots.
            dtype: The floating-point type of the result.

        Returns:
            (samples, times, channels, *grid).

        Raises:
            InputError: If a snapshot is not finite, too large, or was never written.
        """
        rows, steps = _as_range(samples, self._count), _as_range(times, self._time.size)
        values = self._stored.read(rows, steps, np.float64 if any(axis.interpolates for axis in self._axes) else dtype)
        self._stored.check_values(values, rows, steps, may_be_zero=not self._training)
        for place, axis in enumerate(self._axes):
            values = axis.to_cells(values, place + 3, *self._symmetry(place))
        return np.ascontiguousarray(values, dtype)

    def blocks(self, times: Indices = slice(None)) -> Iterator[Iterator[NDArray[np.float32]]]:
        """For each trajectory, these snapshots in blocks of (times, channels, *grid) that take little memory."""
        room, steps = max(1, _BLOCK_VALUES // math.prod(self.shape[2:])), _as_range(times, self._time.size)
        for rows in cut(range(self._count), max(1, room // len(steps))):
            if room >= len(steps):
                yield from (iter([one]) for one in self.read(rows, steps))
            else:
                yield self._long_trajectory(rows, cut(steps, room))

    def _long_trajectory(self, row: range, parts: list[range]) -> Iterator[NDArray[np.float32]]:
        return (self.read(row, steps)[0] for steps in parts)

    def _channel(self, name: str) -> Channel:
        return self._stored.channels[self.domain.channels.index(name)]

    def _label(self, dim: str) -> str:
        return self.source_dims.get(dim, dim)

    @property
    def source_dims(self) -> dict[str, str]:
        """The file's own names of dimensions, where they differ."""
        return dict(pair.split("=", 1) for pair in self.dataset.attrs.get("source_dims", "").split() if "=" in pair)

    # Decisions

    def _choose_channels(
        self, like: Described | None, mapping: FieldMapping | None, static: Sequence[str], parameters: Sequence[str]
    ) -> None:
        dims = {str(name): set(variable.dims) for name, variable in self.dataset.data_vars.items()}
        for name, own in dims.items():
            if stray := own - {"sample", "time", *self._space}:
                raise InputError(f"{self.name}: {name} has the dimension {stray.pop()}. Name it with --axes (`axes`).")
        scalars = tuple(name for name in dims if name in parameters or not dims[name] & set(self._space))
        frozen = [name for name in dims if name in static or ("time" not in dims[name] and "time" in self.dataset.dims)]
        stated = (tuple(part.split()) for part in self.dataset.attrs.get("vectors", "").split(";"))
        vectors = tuple(vector for vector in stated if vector and set(vector) <= set(dims))
        still = tuple(name for name in frozen if name not in scalars)
        own_domain = Domain(("periodic",) * len(self._space), tuple(dims), (), vectors, scalars, still)
        match = Match({name: name for name in dims}, vectors)
        if like:
            match = match_fields(own_domain, like.domain, mapping, self.name)
            first = {name: vector[0] for vector in match.vectors for name in vector}
            scalars, still = (
                tuple(name for name in match.variables if first.get(name, name) in role)
                for role in (like.domain.parameters, like.domain.static)
            )
        self.variables = match.variables
        self.decisions += match.notes
        self.domain = Domain(own_domain.boundaries, tuple(match.variables), (), match.vectors, scalars, still)
        if not self.domain.predicted:
            raise InputError(f"{self.name} has no field that changes in time. Check --axes and --fields.")
        for vector in match.vectors:
            if len(vector) < len(self._space):
                raise InputError(
                    f"{self.name} is {len(self._space)}D, and its vector {', '.join(vector)} has too few components. "
                    "Name one for each axis."
                )
            if len(self._space) > 1 and self.source_dims.keys() & set(self._space):
                pairs = zip(vector, self._space, strict=False)
                self.decisions.append(
                    ", ".join(f"{self.variables[name]} points along {self._label(dim)}" for name, dim in pairs) + "."
                )

    def _choose_units(self, like: Described | None, offsets: Offsets, regrid: bool) -> None:
        known, names = like.data_info if like else None, self.domain.channels
        own = {name: self.dataset[source].attrs.get("units") or None for name, source in self.variables.items()}
        units, inherited, channels = [], [], []
        for name, source in self.variables.items():
            first = self.domain.vector_of(name)[0]  # a vector's components share its units
            wanted, offset = own[first], 0.0
            if like and known and first in like.domain.channels:
                wanted = known.units_of(like.domain.channels.index(first)) or wanted
                offset = known.offset_of(like.domain.channels.index(name)) if name in like.domain.channels else 0.0
            conversion = unit_conversion(own[name], wanted, f"{self.name}: {source}")
            if conversion != (1, 0):
                self.decisions.append(f"{source} is converted from {own[name]} to {wanted}.")
            channels.append(Channel(source, name in self.domain.predicted, *conversion))
            units.append(wanted and str(wanted))
            inherited.append(offset)
        space = {dim: axis.coordinate for dim, axis in zip(self._space, self._axes, strict=True)}
        stored = StoredFields(self.dataset, self.name, self._time, space, channels)
        sample = stored.sample()
        if not isinstance(offsets, str):
            shifts = self._given_offsets(np.ravel(offsets).tolist())
            if any(inherited) and shifts != inherited:
                raise InputError(
                    f"{self.name}: the offsets {shifts} are not the {inherited} that it has to match. Leave --offset "
                    "(`offset`) out."
                )
            if regrid and not np.size(offsets):
                self._check_resolved(sample)
        else:
            shifts = inherited if like else [self._offset_for(name, sample, offsets == "centre") for name in names]
        channels = [dataclasses.replace(one, shift=one.shift - by) for one, by in zip(channels, shifts, strict=True)]
        self._stored = dataclasses.replace(stored, channels=channels)
        dt = self._time.step if self._time.is_monotonic else None
        spacing, lengths = zip(*((axis.spacing, axis.coordinate.units) for axis in self._axes), strict=True)
        if len(stated := set(filter(None, lengths))) == 1 and (common := stated.pop()):
            bare = [
                self._label(dim)
                for dim, step, unit in zip(self._space, spacing, lengths, strict=True)
                if step and not unit
            ]
            self.decisions += [f"{label} states no unit, and is taken to be in {common} too." for label in bare]
            lengths = tuple(common if step else None for step in spacing)
        info = DataInfo(spacing, dt, lengths, self._time.units, tuple(units)).with_range_of(sample)
        self.info = dataclasses.replace(info, offsets=tuple(shifts))

    def _given_offsets(self, given: list[float]) -> list[float]:
        """Turn the user's offsets, which are in the source's order of channels, into one for each of `domain`'s."""
        stored = [name for name, _ in self._in_source_order()]
        fields = [name for name in stored if name in self.domain.predicted]
        if len(given) not in (0, 1, len(fields), len(stored)):
            raise InputError(
                f"{self.name} has {len(fields)} channel(s), and {len(given)} offsets. Give one, or one each."
            )
        names = stored if len(given) == len(stored) else fields
        found = dict(zip(names, given * len(names) if len(given) == 1 else given, strict=False))
        return [float(found.get(name, 0.0)) for name in self.domain.channels]

    def _variation(self, name: str, sample: Values) -> tuple[float, float, float]:
        """A channel's rounded mean, its standard deviation, and float32's spacing at that mean over the deviation."""
        values = sample[:, :, self.domain.channels.index(name)]
        mean, variation = float(values.mean()), float(values.reshape(len(values), -1).std(axis=1).max())
        if variation <= 1e-13 * abs(mean):
            return mean, variation, 0.0
        coarseness = float(np.spacing(np.float32(abs(mean)))) / variation
        return round(mean, -math.ceil(math.log10(variation))), variation, coarseness

    def _is_lost(self, name: str, sample: Values) -> bool:
        values = sample[:, :, self.domain.channels.index(name)]
        return self._variation(name, sample)[2] > _TOO_COARSE and bool((values != values.astype(np.float32)).any())

    def _offset_for(self, name: str, sample: Values, centres: bool) -> float:
        mean, variation, coarseness = self._variation(name, sample)
        is_component = any(name in vector for vector in self.domain.vectors)  # those trade places, and change sign
        if is_component and self._is_lost(name, sample):
            raise InputError(f"{self._loss_of(name, sample)} Subtract the mean flow from the vector.")
        narrow = _NARROW if len(self.domain.channels) == 1 else _NARROW_IN_A_SYSTEM
        width = np.ptp(sample[:, :, self.domain.channels.index(name)])
        is_far = centres and name in self.domain.predicted and coarseness > 0 and width < narrow * abs(mean)
        if is_component or (coarseness <= _COARSE and not is_far):
            return 0.0
        self.decisions.append(f"{name} varies by only {variation:.2g}, so {mean:.15g} is subtracted before rounding.")
        return mean

    def _check_resolved(self, sample: Values) -> None:
        names = [name for name, _ in self._in_source_order()]
        if lost := [name for name in names if self._is_lost(name, sample)]:
            offsets = [f"{self._variation(name, sample)[0] * (name in lost):.15g}" for name in names]
            raise InputError(
                f"{self._loss_of(lost[0], sample)} Keep the variation by subtracting a constant first: --offset "
                f"{','.join(offsets)} (in a study: `offset: [{', '.join(offsets)}]`). Give every file the same."
            )

    def _loss_of(self, name: str, sample: Values) -> str:
        mean, variation, coarseness = self._variation(name, sample)
        return (
            f"{self.name}: {name} is about {mean:.9g} and varies by {variation:.2g}, while float32 has steps of "
            f"{coarseness * variation:.2g} there."
        )

    def _choose_boundaries(self, like: Described | None, regrid: bool, may_postpone: bool) -> None:
        dims, words = len(self._axes), self.dataset.attrs.get("boundaries", "").split() or ["unknown"]
        if len(words) not in (1, dims) or not set(words) <= {*TOLERANCE, "unknown"}:
            raise InputError(f"{self.name} has {dims} axes, and the boundaries {' '.join(words)!r}. {_STATE_THEM}")
        for place, (axis, word) in enumerate(zip(self._axes, words * (dims // len(words)), strict=True)):
            prior = self._boundary_of(like, place) if like else None
            stated = None if word == "unknown" else self._stated_boundary(word, place, prior)
            axis.boundary = stated or prior or Boundary("periodic")
            if axis.coordinate.size >= FEWEST_POINTS:
                try:
                    # Its products are small, and NumPy's threads would go on spinning against those of torch.
                    with _thread_pools().limit(limits=1, user_api="blas"):
                        self._test_boundary(place, stated if regrid else axis.boundary, prior, regrid)
                except UnclearBoundary as why:
                    unclear = f"along {self._label(self._space[place])} are unclear: {why}."
                    if not may_postpone:
                        raise InputError(f"{self.name}: the boundaries {unclear} {_STATE_THEM}") from None
                    axis.boundary = Boundary("open")
                    self.undecided.append(place)
                    self.decisions.append(f"The boundaries {unclear} They are left to be stated.")
            elif may_postpone and not stated:
                self.undecided.append(place)
            elif regrid and not stated:
                self.decisions.append(
                    f"{self._label(self._space[place])} is taken as {axis.boundary.kind}: it has too few points."
                )
        values = tuple(
            (place, name, *ends)
            for place, axis in enumerate(self._axes)
            for name, ends in zip(self.domain.predicted, axis.boundary.values or (), strict=False)
            if any(ends)
        )
        kinds = tuple(axis.boundary.kind for axis in self._axes)
        self.domain = dataclasses.replace(self.domain, boundaries=kinds, grid=self.shape[3:], fixed_values=values)
        self.info = dataclasses.replace(self.info, origin=tuple(axis.origin for axis in self._axes))
        for place, axis in enumerate(self._axes):
            if axis.stretching:
                self._check_resampling(place)

    def _boundary_of(self, like: Described, place: int) -> Boundary:
        """The boundary condition that `like` has along an axis. For an axis that it lacks, that of its first."""
        its, seen = (place, {}) if place < like.domain.dims else (0, self.domain.components_along(place))
        values = {name: (low, high) for axis, name, low, high in like.domain.fixed_values if axis == its}
        ends = tuple(values.get(seen.get(name, name), (0.0, 0.0)) for name in self.domain.predicted)
        return Boundary(kind := like.domain.boundaries[its], False, ends if kind == "fixed" else None)

    def _stated_boundary(self, kind: str, place: int, prior: Boundary | None) -> Boundary:
        """The boundary of this kind with its stated Dirichlet values, or else with the prior's, or else with zeros."""
        if kind != "fixed":
            return Boundary(kind)
        stated = json.loads(self.dataset.attrs.get("fixed_values", "{}")).get(self._space[place], {})
        if not stated and prior and prior.kind == kind:
            return prior
        ends = []
        for name in self.domain.predicted:
            channel = self._channel(name)
            given = stated.get(channel.variable, stated.get(name))
            low, high = (0.0, 0.0) if given is None else np.broadcast_to(given, 2) * channel.scale + channel.shift
            ends.append((float(low), float(high)))
        return Boundary(kind, False, tuple(ends))

    def _test_boundary(self, place: int, stated: Boundary | None, prior: Boundary | None, regrid: bool) -> None:
        """Decide an axis's boundary from its values, or else check the stated one and find its centring."""
        axis, label, fields = self._axes[place], self._label(self._space[place]), self.domain.predicted
        lines = axis.to_uniform(self._stored.sample(place)[:, :, self.domain.indices(fields)], place + 3)
        lines = np.moveaxis(lines, (2, place + 3), (0, -1)).reshape(len(fields), -1, axis.coordinate.size)
        normal = {vector[place] for vector in self.domain.vectors}
        test = BoundaryTest(lines, [name in normal for name in fields], axis.suggests_interior_nodes)
        if stated:
            on_nodes = axis.suggests_nodes and stated.kind in ("wall", "fixed")
            found, misfits = test.fit(dataclasses.replace(stated, on_nodes=on_nodes))
            if (worst := max(misfits)) > 2 * TOLERANCE[stated.kind] and self._time.size > 1 - (
                stated.kind == "periodic"
            ):
                self.warnings.append(self._misfit(stated, label, fields[misfits.index(worst)]))
                found = dataclasses.replace(stated, on_nodes=on_nodes)
            elif not regrid and found.on_nodes and found.kind == "periodic":
                self.warnings.append(
                    f"{self.name} repeats its first point at the end of {label}, so the period would be one point too "
                    "long. Leave that point out with --drop-end-point (`drop_end_point`)."
                )
            axis.boundary = found if regrid else stated
        else:
            axis.boundary, reason = infer_boundary(test, prior, axis.suggests_nodes, self._time.size == 1)
            if axis.boundary.kind == "open" and not (prior and prior.kind == "open"):
                self._check_is_space(label)
            self.decisions.append(f"{label} is {self._in_words(axis.boundary)}: {reason}.")
        if axis.boundary.on_nodes and axis.boundary.kind == "periodic":
            self.decisions.append(f"The last point of {label} repeats the first, and is left out.")
        elif axis.boundary.on_nodes:
            self.decisions.append(f"The points of {label} lie on its boundaries, and are moved to the cell centres.")
        elif axis.boundary.omits_ends:
            self.decisions.append(f"The points of {label} are interior nodes, and are moved to the cell centres.")

    def _check_is_space(self, label: str) -> None:
        """Refuse an axis that fits no boundary condition if only the default order made it one of space.

        An axis of time or of trajectories fits none either, so only the user can tell them apart.
        """
        if (layout := self.dataset.attrs.get("layout", "")).endswith(BY_DEFAULT):
            raise InputError(
                f"{self.name}: {layout}. But {label} is then neither periodic, nor mirrored, nor fixed at its ends. If "
                f"it is no axis of space, give the order with {AXES_OPTION}. If it is, say so with --boundaries open "
                "(`boundaries`)."
            )

    def _in_words(self, boundary: Boundary) -> str:
        if boundary.kind != "fixed":
            return {"wall": "between reflecting walls (Neumann)"}.get(boundary.kind, boundary.kind)
        offsets = [self.info.offset_of(place) for place in self.domain.indices(self.domain.predicted)]
        each = zip(self.domain.predicted, boundary.values or (), offsets, strict=True)
        values = "; ".join(f"{name} at {low + by:.9g} and {high + by:.9g}" for name, (low, high), by in each)
        return f"fixed at its ends (Dirichlet, {values})"

    def _misfit(self, stated: Boundary, label: str, field: str) -> str:
        if stated.kind == "periodic":
            return (
                f"{self.name} does not look periodic along {label}: its ends do not meet. Taken as periodic, it will "
                "have large errors at the edges. Say what is there with `boundaries`: wall, fixed or open."
            )
        way_out = {
            "fixed": "Give the values, as in `boundaries: {fixed: [0, 1]}`, or use `open` if they differ between runs.",
            "wall": "Check the order of `vectors`, or use `open`.",
        }
        return (
            f"{self.name} does not fit the boundary `{stated.kind}` along {label}, in {field}. {way_out[stated.kind]}"
        )

    def _check_resampling(self, place: int) -> None:
        axis, label, values = self._axes[place], self._label(self._space[place]), self._stored.sample(place)
        symmetry, over = self._symmetry(place), (0, 1, *range(3, values.ndim))
        lost = (axis.from_cells(axis.to_cells(values, place + 3, *symmetry), place + 3, *symmetry) - values).std(over)
        share = float(np.max(lost / np.maximum(values.std(over), 1e-6 * np.abs(values).max(over) + 1e-300)))
        problem = f"As many uniform points would lose {share:.1%} of a field" if share > _MOST_LOST else ""
        if not (axis.boundary.on_nodes or axis.boundary.kind == "open"):
            problem = "They do not reach its boundaries, so the size of the box is unknown"
        if problem:
            raise InputError(
                f"{self.name}: {label} has {axis.stretching} nodes, and models need uniform ones. {problem}. "
                "Interpolate the data to a uniform grid that is fine enough (xarray's `interp`)."
            )
        self.decisions.append(
            f"The {axis.stretching} nodes of {label} are interpolated to uniform ones, which loses {100 * share:.2g}%."
        )

    def _symmetry(self, place: int) -> tuple[tuple[int, ...], Values]:
        """Each channel's sign in the mirror at the ends of an axis, and the values about which it is mirrored."""
        values = {name: (low, high) for axis, name, low, high in self.domain.fixed_values if axis == place}
        return self.domain.reflection_signs(place), np.array(
            [values.get(name, (0.0, 0.0)) for name in self.domain.channels]
        )

    # The way back

    def _in_source_order(self) -> list[tuple[str, str]]:
        order = list(self.dataset.data_vars)
        return sorted(self.variables.items(), key=lambda pair: order.index(pair[1]))

    def to_dataset(
        self, values: NDArray[Any], times: xr.Variable | None = None, samples: Indices = slice(None)
    ) -> xr.Dataset:
        """Give arrays on the models' grid the source's variables, order, direction, points, units and offsets.

        Args:
            values: (samples, times, channels, *grid), less the offsets.
            times: Their time coordinate, if they have one.
            samples: The source's trajectories that they belong to.

        Returns:
            A Dataset with the dimensions' names that `read` gives. It has `time` even if the source has none. It is
            in double precision where float32 would lose what was kept by an offset.
        """
        single = values.dtype == np.float32 and not any(channel.shift for channel in self._stored.channels)
        with np.errstate(all="ignore"):  # a rollout may have exploded
            for place, axis in enumerate(self._axes):
                values = axis.from_cells(
                    values.astype(float) if axis.interpolates else values, place + 3, *self._symmetry(place)
                )
                values = np.flip(values, place + 3) if axis.coordinate.descends else values
        rows = _as_range(samples, self._count)
        source = self.dataset.isel(sample=as_slice(rows), missing_dims="ignore")
        variables, canonical = {}, ["sample", "time", *self._space]
        for name, own in self._in_source_order():
            stored = source.variables[own]
            dims = list(map(str, stored.dims))
            if name not in self.domain.predicted and "time" not in dims:
                variables[own] = xr.Variable(dims, stored.values, stored.attrs)
                continue
            if name in self.domain.predicted:
                dims = [*["sample"] * ("sample" in source.dims and "sample" not in dims), *dims]
                if "time" not in dims:
                    dims.insert(dims[0] == "sample", "time")
                dims += [dim for dim in self._space if dim not in dims]
            field = values[:, :, self.domain.channels.index(name)]
            field = field[tuple(slice(None) if dim in dims else 0 for dim in canonical)]
            with np.errstate(all="ignore"):
                field = self._channel(name).to_source(field).astype(np.float32 if single else np.float64, copy=False)
            order = [dim for dim in canonical if dim in dims]
            attrs = {key: value for key, value in stored.attrs.items() if not key.startswith(("valid_", "actual_"))}
            variables[own] = xr.Variable(dims, field.transpose([order.index(dim) for dim in dims]), attrs)
        kept = {name: one.variable for name, one in source.coords.items() if "time" not in (name, *one.dims)}
        coords = {name: xr.Variable(one.dims, one.values, one.attrs) for name, one in kept.items()}
        return xr.Dataset(variables, coords | ({} if times is None else {"time": times}), self._stated_attributes())

    def _stated_attributes(self) -> dict[str, str]:
        """What was decided, so that reading the result decides nothing anew."""
        attrs = {"boundaries": " ".join(self.domain.boundaries)}
        if self.domain.vectors:
            attrs["vectors"] = "; ".join(" ".join(map(self.variables.__getitem__, one)) for one in self.domain.vectors)
        fixed: dict[str, dict[str, list[float]]] = {}
        for place, axis in enumerate(self._axes):
            for name, ends in zip(self.domain.predicted, axis.boundary.values or (), strict=False):
                own = self._channel(name).to_source(np.array(ends)).tolist()
                fixed.setdefault(self._space[place], {})[self.variables[name]] = own
        attrs |= {"fixed_values": json.dumps(fixed)} if fixed else {}
        return attrs | ({"source_dims": self.dataset.attrs["source_dims"]} if self.source_dims else {})


def _as_range(indices: Indices, size: int) -> range:
    return range(size)[indices] if isinstance(indices, slice) else indices


def cut(indices: range, size: int) -> list[range]:
    """Consecutive pieces of at most this size."""
    return [indices[start : start + size] for start in range(0, len(indices), size)]
