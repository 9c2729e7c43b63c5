"""Between the points of a file and the grid that models work on: ascending, uniform, and at cell centres.

An axis is first made uniform, by interpolation if it is stretched. If its points then lie on the boundaries, they are
moved to the cell centres by the field's own cosine or sine series, which is exact for every wave that the cells hold.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.fft
import xarray as xr
from numpy.polynomial.chebyshev import chebvander
from numpy.typing import NDArray

from prelowd_hpc.errors import InputError
from prelowd_hpc.io.boundary_inference import Boundary, Values

_SPLINE_DEGREE = 5
_DISPLACEMENT = 1e-3  # of a cell, by which a point may be off and count as in its place


@dataclass(frozen=True, eq=False)
class Coordinate:
    """The positions along one dimension of a Dataset, in space or in time.

    Attributes:
        size: The number of points.
        values: In ascending order, or None if they are not stated or merely count the points.
        units: The physical units of the values, if they are stated.
        descends: Whether the data is stored in the opposite order.
        rounding: How far a value may be off for the precision in which it was written.
    """

    size: int
    values: Values | None = None
    units: str | None = None
    descends: bool = False
    rounding: float = 0.0

    @classmethod
    def of(cls, dataset: xr.Dataset, dim: str) -> "Coordinate":
        """The coordinate of the dimension `dim`. A dimension that the Dataset lacks has one point."""
        size = int(dataset.sizes.get(dim, 1))
        if dim not in dataset.coords or dataset[dim].dtype.kind not in "fiu" or dataset[dim].size != size:
            return cls(size)
        stored, units = np.ravel(dataset[dim].values), dataset[dim].attrs.get("units") or None
        descends = bool(stored[-1] < stored[0])
        values = stored.astype(float)[:: -1 if descends else 1]
        if stored.dtype.kind != "f" and not units and values[0] in (0, 1) and (np.diff(values) == 1).all():
            return cls(size, descends=descends)
        return cls(size, values, units and str(units).partition(" since ")[0], descends, _rounding(stored))

    @property
    def is_monotonic(self) -> bool:
        return self.values is None or bool(np.isfinite(self.values).all() and (np.diff(self.values) > 0).all())

    @property
    def step(self) -> float | None:
        """The mean step, with no more digits than the values justify."""
        if self.values is None or self.size < 2:
            return None
        exact = float(self.values[-1] - self.values[0]) / (self.size - 1)
        if self.matches(np.arange(self.size), 0.0):  # a straight line through all points averages their rounding
            exact = float(np.polyfit(np.arange(self.size), self.values - self.values[0], 1)[0])
        room = 2 * self.rounding / (self.size - 1) * (not self._is_even_to_the_last_bit())
        short = (float(f"{exact:.{digits}g}") for digits in range(1, 13))
        return next((one for one in short if abs(one - exact) <= max(room / 4, 1e-12 * exact)), exact)

    def _is_even_to_the_last_bit(self) -> bool:
        assert self.values is not None
        return bool(np.ptp(np.diff(self.values)) <= 1e-12 * np.abs(self.values).max())

    @property
    def is_uniform(self) -> bool:
        return self.values is None or self.matches(np.arange(self.size), _DISPLACEMENT)

    def matches(self, pattern: NDArray[Any], displacement: float) -> bool:
        """Whether the values are a shifted and scaled `pattern`, to within rounding and this share of a mean step."""
        assert self.values is not None
        if self.size < 3:
            return True
        span = self.values[-1] - self.values[0]
        expected = self.values[0] + span * (pattern - pattern[0]) / (pattern[-1] - pattern[0])
        return bool(np.abs(self.values - expected).max() <= 2 * self.rounding + displacement * span / (self.size - 1))


def _rounding(stored: NDArray[Any]) -> float:
    """Estimate the rounding error of stored coordinates.

    It is their floating-point spacing, plus half the last decimal if they were written with few decimals.
    """
    if stored.dtype.kind != "f" or stored.size < 2 or not np.isfinite(stored).all():
        return 0.0
    values, step = stored.astype(float), abs(float(stored[-1] - stored[0])) / (stored.size - 1)
    is_single = stored.dtype.itemsize <= 4 or (values == values.astype(np.float32)).all()
    binary = float(np.spacing(np.abs(values).max().astype(np.float32 if is_single else np.float64)))
    decimals = (d for d in range(13) if 10.0**-d < step / 4 and np.abs(values.round(d) - values).max() <= binary)
    return min(binary, step / 8) + 10.0 ** -next(decimals, math.inf) / 2


class Axis:
    """One axis of space.

    Args:
        coordinate: Its points in the source.
        where: The data and the axis, for messages.

    Attributes:
        boundary: It is decided later, from values that `to_uniform` gives.
        stretching: "Chebyshev" or "stretched" if the source's points are not uniform.
    """

    def __init__(self, coordinate: Coordinate, where: str) -> None:
        self.coordinate, self.boundary, self.stretching = coordinate, Boundary("periodic"), ""
        self._chebyshev: Values | None = None  # the source's points, on [-1, 1]
        self._step, points = coordinate.step if coordinate.is_monotonic else None, coordinate.values
        if coordinate.size < 2:
            raise InputError(f"{where} has one point. Leave that axis out, or check the order of the axes.")
        if not coordinate.is_monotonic:
            raise InputError(f"{where} has coordinates that neither ascend nor descend. Sort the data along it.")
        if points is None or coordinate.is_uniform:
            return
        self.stretching, self._ends, count = "stretched", (points[0], points[-1]), coordinate.size
        for angles in (np.linspace(0, 1, count), (np.arange(count) + 0.5) / count):  # Gauss-Lobatto, and Gauss
            if coordinate.matches(pattern := -np.cos(np.pi * angles), _DISPLACEMENT):
                middle, half = (points[0] + points[-1]) / 2, (points[-1] - points[0]) / 2 / pattern[-1]
                self.stretching, self._ends, self._chebyshev = "Chebyshev", (middle - half, middle + half), pattern
        self._step = float(self._ends[1] - self._ends[0]) / (count - 1)

    @property
    def cells(self) -> int:
        """The number of cells: one less than the source's points if those include both ends."""
        return self.coordinate.size - self.boundary.shared_points

    @property
    def spacing(self) -> float | None:
        """The width of a cell in the coordinate's units, or None if it is not stated."""
        return self._step

    @property
    def origin(self) -> float | None:
        """The coordinate of the first cell's centre in cell widths, or None if the coordinates are not stated."""
        if self.coordinate.values is None or not self._step:
            return None
        first = self._ends[0] if self.stretching else self.coordinate.values[0]
        return float(first / self._step + self.boundary.shared_points / 2 * (self.boundary.kind != "periodic"))

    @property
    def suggests_nodes(self) -> bool:
        """Whether the coordinates suggest a vertex-centred grid: they start at zero, or they are stretched."""
        return bool(self.stretching or (self.coordinate.values is not None and self.coordinate.values[0] == 0))

    @property
    def suggests_interior_nodes(self) -> bool:
        """Whether the coordinates begin a whole cell from zero, as nodes do whose boundary point is left out."""
        values = self.coordinate.values
        return values is not None and bool(np.isclose(2 * min(values), sorted(values)[1], rtol=1e-3, atol=0))

    @property
    def interpolates(self) -> bool:
        """Whether the values at the cell centres are interpolated, and so differ from the stored ones."""
        return bool(self.stretching) or (self.boundary.shared_points != 0 and self.boundary.kind != "periodic")

    def to_uniform(self, values: NDArray[Any], dim: int) -> NDArray[Any]:
        """Put values that ascend along `dim` on as many uniform points, from one end of the box to the other."""
        if not self.stretching:
            return values
        count = self.coordinate.size
        if self._chebyshev is None:
            return _spline(self.coordinate.values, values, np.linspace(*self._ends, count), dim)
        at_source, at_uniform = (chebvander(x, count - 1) for x in (self._chebyshev, np.linspace(-1, 1, count)))
        return np.moveaxis(np.moveaxis(values, dim, -1) @ np.linalg.solve(at_source.T, at_uniform.T), -1, dim)

    def to_cells(self, values: NDArray[Any], dim: int, signs: Sequence[int], ends: Values) -> NDArray[Any]:
        """Move ascending values from the source's points to the cell centres.

        Args:
            values: (samples, snapshots, channels, *grid).
            dim: The place of this axis among those.
            signs: For each channel, 1 if it is even about the boundary and -1 if it is odd.
            ends: (channels, 2): the values at the low and the high end about which a channel is odd.
        """
        values = self.to_uniform(values, dim)
        if self.boundary.omits_ends:
            edge = np.ones_like(values.take([0], dim))
            low, high = (edge * end.reshape(-1, *[1] * (values.ndim - 3)) for end in ends.T)
            values = np.concatenate([low, values, high], dim)
        elif not self.boundary.on_nodes:
            return values
        if self.boundary.kind == "periodic":
            return values[(slice(None),) * dim + (slice(-1),)]
        each = zip(np.moveaxis(values, (2, dim), (0, -1)), signs, ends, strict=True)
        return np.moveaxis(np.stack([nodes_to_cells(*one) for one in each]), (0, -1), (2, dim))

    def from_cells(self, values: NDArray[Any], dim: int, signs: Sequence[int], ends: Values) -> NDArray[Any]:
        """The inverse of `to_cells`, with the same arguments."""
        if self.boundary.on_nodes and self.boundary.kind == "periodic":
            values = np.concatenate([values, values.take([0], dim)], dim)
        elif self.boundary.shared_points:
            each = zip(np.moveaxis(values, (2, dim), (0, -1)), signs, ends, strict=True)
            values = np.moveaxis(np.stack([cells_to_nodes(*one) for one in each]), (0, -1), (2, dim))
        if self.boundary.omits_ends:
            values = values[(slice(None),) * dim + (slice(1, -1),)]
        if not self.stretching:
            return values
        return _spline(np.linspace(*self._ends, self.coordinate.size), values, self.coordinate.values, dim)


def nodes_to_cells(nodes: Values, sign: int, ends: Sequence[float] | Values = (0.0, 0.0)) -> Values:
    """Evaluate the cosine or sine series through n + 1 uniform nodes at the n cell centres between them.

    Args:
        nodes: (..., n + 1), the first and the last on the boundary.
        sign: 1 for a field that is even about both ends (Neumann), -1 for one that is odd (Dirichlet).
        ends: The values of an odd field there. The straight line between them is carried over as it is.

    Returns:
        (..., n).
    """
    n = nodes.shape[-1] - 1
    if sign > 0:
        return scipy.fft.idct(scipy.fft.dct(nodes, 1)[..., :n], 2)
    inner = (nodes - _line(ends, np.arange(n + 1) / n))[..., 1:-1]
    return scipy.fft.idst(scipy.fft.dst(inner, 1), 2, n) + _line(ends, (np.arange(n) + 0.5) / n)


def cells_to_nodes(cells: Values, sign: int, ends: Sequence[float] | Values = (0.0, 0.0)) -> Values:
    """The inverse of `nodes_to_cells`: from (..., n) to (..., n + 1)."""
    n = cells.shape[-1]
    if sign > 0:
        return scipy.fft.idct(scipy.fft.dct(cells, 2), 1, n + 1)
    inner = scipy.fft.idst(scipy.fft.dst(cells - _line(ends, (np.arange(n) + 0.5) / n), 2)[..., :-1], 1)
    return np.pad(inner, [(0, 0)] * (cells.ndim - 1) + [(1, 1)]) + _line(ends, np.arange(n + 1) / n)


def _line(ends: Sequence[float] | Values, positions: Values) -> Values:
    return ends[0] + (ends[1] - ends[0]) * positions


def _spline(points: Any, values: NDArray[Any], wanted: Any, dim: int) -> NDArray[Any]:
    from scipy.interpolate import make_interp_spline  # half a second, which uniform grids do not pay

    return make_interp_spline(points, values, min(_SPLINE_DEGREE, len(points) - 1), axis=dim, check_finite=False)(
        wanted
    )
