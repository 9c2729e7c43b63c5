"""The equation in weak form (Messenger and Bortz, 2021).

Both sides are integrated against smooth test functions of compact support, and derivatives are moved onto these by
parts. So noise is averaged and not differentiated, shocks do no harm, and no boundary condition is needed.
A test function is a product of Kaiser windows, each as wide as passes the band in which the data exceeds its noise.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from prelowd_hpc.discovery.equation import Equation
from prelowd_hpc.discovery.right_hand_side import Calculus, derivative_symbol
from prelowd_hpc.discovery.statistics import Array, Statistics
from prelowd_hpc.discovery.terms import Derivative, Monomial, Term, Variable, monomial_of
from prelowd_hpc.numerics.boundaries import BoundaryPadding
from prelowd_hpc.numerics.spectral import SpectralGrid

_CORNER = 2.5  # a test function's spectrum has the data's corner this many standard deviations out
_DECAY_IN_TIME, _DECAY_IN_SPACE = 14.0, 24.0  # a window falls to about exp(-decay) at its ends
_NARROWEST = 6  # points on either side of the centre
_MOST_ROWS = 2**13


class Windows:
    """Test functions along one axis, and their derivatives.

    Args:
        points: The number of points along the axis.
        corner: The highest wavenumber of the signal, in radians per point.
        decay: How smoothly a window ends. Higher derivatives need more.
        periodic: Whether a window may wrap around. Otherwise all lie inside.
    """

    def __init__(self, points: int, corner: float, decay: float, periodic: bool) -> None:
        widest = points * 3 // 4 if periodic else min(max(points // 3, _NARROWEST), (points - 1) // 2)
        self.half = min(max(round(_CORNER / corner * math.sqrt(decay)), _NARROWEST), widest)
        self.points, self.periodic, self._beta = points, periodic, min(decay, math.pi * (self.half + 1))
        self.deviation = (self.half + 1) / math.sqrt(self._beta)
        self.stride = 1.5 * self.deviation

    @property
    def centres(self) -> list[int]:
        if self.half < 3 and not self.periodic:
            return list(range(self.points - 1))
        span = self.points if self.periodic else self.points - 1 - 2 * self.half
        count = max(round(span / self.stride), 1) + (not self.periodic and span >= self.stride / 2)
        first = 0 if self.periodic else self.half + span / 2 * (count == 1)
        return [round(first + one) for one in np.linspace(0, span, count, endpoint=not self.periodic)]

    @property
    def independent(self) -> float:
        """The effective number of windows: how many of their integrals of white noise are independent."""
        span = self.points if self.periodic else self.points - 1 - 2 * self.half
        return min(len(self.centres), span / (2.5 * self.deviation) + (not self.periodic))

    def matrix(self, order: int, stencil: float = 0.0) -> Tensor:
        """The quadrature matrix, (windows, points), from a function's values to each window's integral of its
        derivative.

        Args:
            order: The order of the derivative, which is taken per point and moved onto the window by parts.
            stencil: The spacing of central differences in points, or 0 for the exact derivative.
        """
        centres = torch.tensor(self.centres)[:, None]
        if self.half < 3 and not self.periodic:  # too few points for a window: the trapezoidal rule
            offsets = torch.arange(self.points) - centres
            left, right = (offsets == 0).double(), (offsets == 1).double()
            return [(left + right) / 2, right - left, 0 * left][min(order, 2)]
        length = self.points if self.periodic else 4 * self.points
        offsets = torch.arange(-self.half, self.half + 1)
        shape = torch.special.i0(self._beta * (1 - (offsets.double() / (self.half + 1)) ** 2).sqrt()) - 1
        window = torch.zeros(length, dtype=torch.float64).index_add(0, offsets % length, shape / shape.sum())
        symbol = derivative_symbol(2 * math.pi * torch.fft.rfftfreq(length, dtype=torch.float64), order, stencil)
        kernel = torch.fft.irfft(torch.fft.rfft(window) * symbol.conj(), length)
        rows = kernel[(torch.arange(self.points) - centres) % length]
        # Cutting off the kernel's tails must not give a constant a derivative.
        return rows - rows.sum(1, keepdim=True) * self.matrix(0) if order else rows


class WeakForm:
    """The integrals of terms against all test functions.

    Args:
        u: Trajectories, (samples, snapshots, channels, *grid).
        equation: Supplies the domain and the discretization. Its terms are not used.
        statistics: The noise and the spectra of `u`.
        spacing: The cell width along each axis, in the equation's unit of length.
        dt: The time between snapshots, in its unit of time.
        noise_factor: The noise in `u` over that which `statistics` states.
        widening: Factors on the widths of the test functions, in time and in space.
    """

    def __init__(
        self,
        u: Array,
        equation: Equation,
        statistics: Statistics,
        spacing: Sequence[float],
        dt: float,
        *,
        noise_factor: float = 1.0,
        widening: tuple[float, float] = (1, 1),
    ) -> None:
        self.domain, self._equation, self._dt, self._shape = equation.domain, equation, dt, u.shape[:2]
        self._u = torch.from_numpy(u).flatten(0, 1)
        self._calculus = Calculus(equation, SpectralGrid(BoundaryPadding(self.domain, mirrors=True), self._u), spacing)
        self._noise = {name: noise_factor * level for name, level in statistics.noise.items()}
        self._smoothing = self._calculus.lowpass([1.2 * band for band in statistics.bands])
        self.windows = [Windows(u.shape[1], statistics.corners[0] / widening[0], _DECAY_IN_TIME, periodic=False)] + [
            Windows(points, corner / widening[1], _DECAY_IN_SPACE, kind == "periodic")
            for points, corner, kind in zip(u.shape[3:], statistics.corners[1:], self.domain.boundaries, strict=True)
        ]
        while len(u) * math.prod(counts := [len(one.centres) for one in self.windows]) > _MOST_ROWS and max(counts) > 2:
            self.windows[int(np.argmax(counts))].stride *= 1.2
        self.independent_rows = len(u) * math.prod(one.independent for one in self.windows)
        self._matrix = functools.cache(self._matrix_of)
        self._powers: dict[tuple[Variable, int], Tensor] = {}
        self._integrals: dict[tuple[Monomial, Derivative, bool], Tensor] = {}

    def system(self, fields: Sequence[str], terms: Sequence[Term]) -> tuple[Array, Array]:
        """The columns (rows, terms) and the target (rows,) of the equations of these fields, one vector or scalar.

        An incompressible vector is tested against curls, which no pressure gradient can affect.
        """
        tests: list[list[tuple[str, Derivative, int]]] = [[(field, (), 1)] for field in fields]
        for vector in (vector for vector in self._equation.solenoidal if vector[0] in fields):
            tests = [test for test in tests if test[0][0] not in vector]
            tests += [[(vector[b], (a,), 1), (vector[a], (b,), -1)] for a, b in combinations(range(len(vector)), 2)]
        pieces = [
            (row, column, sign * part.weight, (part.monomial, tuple(sorted(part.derivative + extra)), term.centred))
            for row, test in enumerate(tests)
            for field, extra, sign in test
            for column, term in enumerate(terms)
            for part in term.parts
            if part.field == field
        ]
        self._integrate({key for *_, key in pieces})
        rates = [[sign * self._rate(field, extra) for field, extra, sign in test] for test in tests]
        target = torch.stack([torch.stack(each).sum(0) for each in rates], 1)
        columns, sizes = torch.zeros(len(terms), *target.shape, dtype=torch.float64), np.zeros(len(terms))
        for row, column, weight, key in pieces:
            columns[column, :, row] += weight * self._integrals[key]
            sizes[column] += abs(weight) * self._integrals[key].norm().item()
        matrix = columns.flatten(1).nan_to_num(0, 0, 0).numpy().T
        return matrix * (np.linalg.norm(matrix, axis=0) > 1e-9 * sizes), target.flatten().numpy()

    def _matrix_of(self, axis: int, order: int) -> Tensor:
        """Axis -1 is time."""
        if axis < 0:
            return self.windows[0].matrix(order) / self._dt**order
        stencil = self._equation.discretization.stencil
        return self.windows[axis + 1].matrix(order, stencil) / self._calculus.spacing[axis] ** order

    def _in_time(self, monomial: Monomial, order: int) -> Tensor:
        values = functools.reduce(torch.mul, [self._power(*one) for one in monomial] or [self._u.new_ones(())])
        values = values.expand_as(self._u[:, 0]).reshape(*self._shape, -1)
        unit = math.prod(self._calculus.unit(variable) ** power for variable, power in monomial)
        return (unit * self._matrix(-1, order) @ values).view(-1, *self._u.shape[2:])

    def _in_space(self, values: Tensor, derivative: Derivative) -> Tensor:
        for axis in reversed(range(self.domain.dims)):
            values = (values @ self._matrix(axis, derivative.count(axis)).T).movedim(-1, 1)
        return values.flatten()

    def _rate(self, field: str, derivative: Derivative) -> Tensor:
        return self._in_space(self._in_time(monomial_of(field), 1), derivative)

    def _integrate(self, keys: set[tuple[Monomial, Derivative, bool]]) -> None:
        wanted = defaultdict(list)
        for monomial, derivative, centred in keys - self._integrals.keys():
            wanted[monomial].append((derivative, centred))
        for monomial, each in wanted.items():
            values = self._in_time(monomial, 0)
            for derivative, centred in each:
                mean = values.mean(tuple(range(1, values.ndim)), keepdim=True) if centred else None
                integral = self._in_space(values if mean is None else values - mean, derivative)
                self._integrals[monomial, derivative, centred] = integral

    def _power(self, variable: Variable, power: int) -> Tensor:
        """An estimate of the clean variable's power, in its unit. Hermite's recurrence takes out the noise's bias."""
        if variable.arguments:
            return self._calculus.function(variable, lambda channel: self._power(channel, 1)) ** power
        if (variable, power) not in self._powers:
            if power == 1:
                value = self._variable(variable)
            elif power < 0:
                value = self._power(variable, 1) ** power
            else:
                gain = self._calculus.unit(variable) ** -2
                if variable != Variable(variable.name):
                    gain = (self._calculus.multiplier(variable) * self._smoothing).abs().square().mean().item()
                lower = self._power(variable, power - 2) if power > 2 else 1.0
                bias = (power - 1) * gain * self._noise[variable.name] ** 2 * lower
                value = self._power(variable, 1) * self._power(variable, power - 1) - bias
            self._powers[variable, power] = value
        return self._powers[variable, power]

    @functools.cached_property
    def _smooth_modes(self) -> Tensor:
        return self._calculus.grid.modes(self._u - self._calculus.grid.ramp) * self._smoothing

    def _variable(self, variable: Variable) -> Tensor:
        """A derivative within a product cannot be moved onto the test function. It is taken of the smoothed field."""
        calculus, place = self._calculus, self.domain.channels.index(variable.name)
        if variable == Variable(variable.name):
            return self._u[:, place] / calculus.unit(variable)
        values = calculus.grid.values(self._smooth_modes[:, place, None] * calculus.multiplier(variable))[:, 0]
        return values if (share := calculus.boundary_share(variable, self._u)) is None else values + share
