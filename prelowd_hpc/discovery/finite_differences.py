"""An equation by central differences, as one compiled stencil with explicit time steps.

That takes no FFT and no mirror image of the grid, so it is many times cheaper than the spectral scheme unless the
equation is stiff. It stands in for that scheme on the states for which the two agree within the tolerance.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prelowd_hpc.discovery.equation import Equation
from prelowd_hpc.discovery.expressions import evaluate
from prelowd_hpc.discovery.right_hand_side import Calculus, RightHandSide, has_mirror_images
from prelowd_hpc.discovery.terms import AXES, Derivative, Monomial, Part, Variable
from prelowd_hpc.kernels.compiler import vectorizes
from prelowd_hpc.kernels.stencil import StencilKernel
from prelowd_hpc.numerics.boundaries import BoundaryPadding, per_channel
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.numerics.spectral import SpectralGrid
from prelowd_hpc.numerics.stencils import Offset, central_weights, difference, half_width, largest_gain
from prelowd_hpc.numerics.step_control import Array, State, error_ratios, integrate
from prelowd_hpc.numerics.tracing import TRACED, Number, Program, trace

_ORDER = 8  # of accuracy. The difference from the stencils of two orders less is the estimate of the error
_STABILITY_LIMIT = 2.7  # of step times rate of decay, for fourth-order Runge-Kutta
# Of a stencil, which take about as long as one transform with its share of a spectral stage: in torch, and compiled.
_FFT_INSTRUCTIONS = (450, 40)

_Shape = tuple[str, Derivative, Monomial]  # a part without its weight

_kernel = functools.cache(StencilKernel)


@dataclasses.dataclass
class FiniteDifferences:
    """Made by `finite_differences`."""

    kernel: StencilKernel
    weights: Tensor  # of each part, for lengths in cells, times in snapshots, and fields in their units
    units: Tensor  # (channels, 1, ...)
    substeps: int
    tolerance: float
    caution: float  # the factor on the estimated truncation error; 0 if the stencils are those of the data's solver

    def advance(self, u: Tensor, fallback: Callable[[Tensor], Tensor]) -> Tensor:
        """The next snapshot of (batch, channels, *grid). `fallback` takes the samples that are too rough for stencils.

        Those are the ones whose truncation error exceeds the tolerance, before the step or after it.
        """
        state = self.kernel.begin(u, 1 / self.units, self.weights)
        rows = np.flatnonzero(self._is_resolved(state))
        if not len(rows):
            return fallback(u)
        state = integrate(self._step, state if len(rows) == len(u) else (state[0][rows], state[1][rows]), self.substeps)
        new, kept = self.kernel.interior(state[0]) * self.units, self._is_resolved(state)
        if kept.sum() == len(u):
            return new
        result, others = torch.empty_like(u), np.setdiff1d(np.arange(len(u)), rows[kept])
        result[rows], result[others] = new, fallback(u[others])
        return result

    def _step(self, state: State, share: float) -> tuple[State, Array]:
        new, (error, change, size) = self.kernel.step(state, share, self.weights)
        return new, error_ratios(error, change, size, self.tolerance, self.weights.dtype)

    def _is_resolved(self, state: State) -> NDArray[np.bool_]:
        if not self.caution:
            return np.ones(len(state[0]), bool)
        error, change, size = self.kernel.truncation(state, 1 / self.substeps, self.weights)
        return np.asarray(error_ratios(self.caution * error, change, size, self.tolerance, self.weights.dtype) <= 1)


def finite_differences(
    equation: Equation, spacing: Sequence[float], dt: float, substeps: int, like: Tensor, is_fused: bool
) -> FiniteDifferences | None:
    """The solver for such fields. None if stencils cannot state the equation, cost more, or cannot be compiled.

    Args:
        equation: On a 2D or 3D domain.
        spacing: Of each axis.
        dt: The time between snapshots.
        substeps: Those of the spectral scheme, which integrates the linear terms exactly.
        like: (batch, channels, *grid).
        is_fused: Whether the spectral scheme is compiled too.
    """
    domain, (stencil, dealias, _, whole_reaction) = equation.domain, equation.discretization
    grid = tuple(like.shape[2:])
    if not _is_local(equation) or (stencil and (stencil, dealias) != (1, 1)) or (whole_reaction and dealias < 1):
        return None
    if (side := _small_side(equation, spacing)).is_linear:
        return None
    order, unit = 2 if stencil else _ORDER, side.calculus.unit
    units, weights, decay = tuple(unit(Variable(name)) for name in domain.channels), [], dict[str, float]()
    for term, coefficient, *_ in equation.estimates:
        for part in term.parts:
            scale = math.prod(unit(Variable(one.name)) ** power for one, power in part.monomial if not one.arguments)
            cells = math.prod(spacing[axis] for axis in part.axes)
            weights.append(coefficient * part.weight * dt * scale / unit(Variable(part.field)) / cells)
            if [one for one in part.monomial if one[0].name not in domain.parameters] == [(Variable(part.field), 1)]:
                gain = math.prod(largest_gain(part.derivative.count(axis), order) for axis in range(domain.dims))
                decay[part.field] = decay.get(part.field, 0) + abs(weights[-1]) * gain
    count = max(substeps, math.ceil(max(decay.values(), default=0) / _STABILITY_LIMIT))
    ghosts = max(_reach(part, axis, order) for part in equation.parts for axis in range(domain.dims))
    if ghosts > min(grid):
        return None
    rate, truncation = _programs(tuple(part[:3] for part in equation.parts), domain, units, order, ghosts)
    images = math.prod(domain.padded_shape(grid)) / math.prod(grid)
    spectral_cost = _FFT_INSTRUCTIONS[is_fused] * side.transforms * images
    if count * (len(rate.instructions) + 20 * len(units)) > (substeps + 0.5) * spectral_cost or not vectorizes(rate):
        return None
    if not torch.equal(side.linear, _small_side(dataclasses.replace(equation, band=math.inf), spacing).linear):
        return None  # the growth of short waves is capped, which no stencil does
    if (kernel := _kernel(rate, truncation, ghosts, domain, grid, like.dtype)).stages is None:
        return None
    caution = 0.0 if stencil else 1.0 if dealias == 1 else 1 / _estimate_for_a_wave(math.pi * dealias)
    units_tensor = per_channel(like.new_tensor(units), like)
    return FiniteDifferences(kernel, like.new_tensor(weights), units_tensor, count, equation.step_tolerance, caution)


def _is_local(equation: Equation) -> bool:
    """Whether a point's rate depends only on its neighbours' values, and a ghost cell only copies a cell."""
    variables = [one for part in equation.parts for one, _ in part.monomial]
    return has_mirror_images(equation.parts, equation.domain) and not (
        equation.incompressible
        or any(term.centred for term in equation.terms)
        or any(one.potential or set(one.arguments) & set(AXES) for one in variables)
    )


def _small_side(equation: Equation, spacing: Sequence[float]) -> RightHandSide:
    """The spectral right-hand side on a few points, which shows what it is made of."""
    u = torch.ones(1, len(equation.domain.channels), *[8] * equation.domain.dims, dtype=torch.float64, device="cpu")
    calculus = Calculus(equation, SpectralGrid(BoundaryPadding(equation.domain, mirrors=True), u), spacing)
    return RightHandSide(calculus, equation.terms, u.new_tensor(equation.coefficients), u)


def _reach(part: Part, axis: int, order: int) -> int:
    inner = max((half_width(one.derivative.count(axis), order) for one, _ in part.monomial), default=0)
    return half_width(part.derivative.count(axis), order) + inner


def _estimate_for_a_wave(k: float) -> float:
    """The estimated error of its second derivative, as a share of that. Dealiasing removes such a wave whole."""
    high, low = (
        sum(weight * (2 - 2 * math.cos(j * k)) for j, weight in enumerate(central_weights(2, order), start=1))
        for order in (_ORDER, _ORDER - 2)
    )
    return (high - low) / k**2


@functools.cache
def _programs(
    parts: tuple[_Shape, ...], domain: Domain, units: tuple[float, ...], order: int, ghosts: int
) -> tuple[Program, Program]:
    """The rate of each channel and its truncation error, as `StencilKernel` takes them. Fluxes stay conservative."""
    width = 2 * ghosts + 1

    def rates(weights: Sequence[Number], values: Sequence[Number], order: int) -> list[Number]:
        def channel(name: str, at: Offset) -> Number:
            return values[
                functools.reduce(lambda n, cells: n * width + cells + ghosts, at, domain.channels.index(name))
            ]

        def variable(one: Variable, at: Offset) -> Number:
            if not one.arguments:
                return difference(functools.partial(channel, one.name), one.derivative, at, order)
            arguments = [channel(name, at) * units[domain.channels.index(name)] for name in one.arguments]
            return evaluate(one.name, arguments, TRACED)

        @functools.cache
        def product(monomial: Monomial, at: Offset) -> Number:
            return math.prod((variable(one, at) ** power for one, power in monomial), start=1.0)

        sums: dict[str, Number] = dict.fromkeys(domain.channels, 0.0)
        for weight, (field, derivative, monomial) in zip(weights, parts, strict=True):
            sums[field] += weight * difference(
                functools.partial(product, monomial), derivative, (0,) * domain.dims, order
            )
        return list(sums.values())

    def truncation(weights: Sequence[Number], values: Sequence[Number]) -> list[Number]:
        if order == 2:
            return [0.0] * len(units)
        return [a - b for a, b in zip(rates(weights, values, order), rates(weights, values, order - 2), strict=True)]

    sizes = [len(units) * width**domain.dims], len(parts)
    return trace(functools.partial(rates, order=order), *sizes), trace(truncation, *sizes)
