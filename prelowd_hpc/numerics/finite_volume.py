"""A finite-volume scheme for u_t + div f(u) = s(u), which knows of f only its values and its Jacobian A.

It is MUSCL-Hancock (van Leer, 1984) with dimensional splitting, and of second order where the solution is smooth.
The formulas of a sweep along one axis are traced, so that torch and the compiled kernel run the same programs.
Lengths are in cells, times in snapshots, and fields in units near their size.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from prelowd_hpc.numerics.tracing import Number, Program, computed, trace

Vector = Sequence[Number]

GHOSTS = 2  # cells beyond each end of a line
VACUUM = 1e-12  # a positive field counts as at least this where it divides

_COURANT = 0.9  # that steps aim at. A sweep that would exceed 1 is taken in parts
_BLOWN_UP = 1e3  # times the fastest wave at the start, or one cell per snapshot
_TOO_FAST = 1e6  # cells per snapshot
_TINY = 1e-12

minimum, maximum = functools.partial(computed, "minimum"), functools.partial(computed, "maximum")
if_positive, sqrt = functools.partial(computed, "if_positive"), functools.partial(computed, "sqrt")
absolute = functools.partial(computed, "abs")


class Flux(Protocol):
    """The flux along one axis."""

    def __hash__(self) -> int:
        """Equal fluxes share their programs."""

    @property
    def size(self) -> int:
        """The number of fields."""

    @property
    def weights(self) -> int:
        """The number of coefficients."""

    @property
    def positive(self) -> tuple[int, ...]:
        """The fields that must not become negative."""

    def values(self, weights: Vector, u: Vector) -> list[Number]:
        """f(u)."""

    def jacobian(self, weights: Vector, u: Vector) -> list[list[Number]]:
        """The derivative of f_i with respect to u_j, at [i][j]."""


class Stages(NamedTuple):
    """The programs of a sweep, which `_Formulas` documents. Their parameters are the weights, and then the step."""

    speeds: Program
    bounds: Program
    reconstruct: Program
    riemann: Program
    update: Program
    fallback: Program


@functools.cache
def stages_of(flux: Flux) -> Stages:
    formulas, n = _Formulas(flux), flux.size
    inputs = {
        "speeds": (n,),
        "bounds": (n, n, 4, 4),
        "reconstruct": (n, n, n, 4),
        "riemann": (n, n, 4),
        "update": (n, n, n, 4, 4, 1),
        "fallback": (n, n, n, 4, 1, 1),
    }
    return Stages(**{name: trace(getattr(formulas, name), sizes, flux.weights + 1) for name, sizes in inputs.items()})


class _Formulas:
    """The stages at one cell or face. Speeds are four numbers: the lowest, middle and highest, and a bound on all."""

    def __init__(self, flux: Flux) -> None:
        self.flux, self.n = flux, flux.size

    def speeds(self, p: Vector, u: Vector) -> Vector:
        """Of a cell. The middle one is the mean of the inner eigenvalues of A.

        With real eigenvalues, their mean and variance bound them (Laguerre and Samuelson). One step of Laguerre's
        method on the characteristic polynomial then comes within about 0.1% of the outer ones, from outside.
        """
        n, (mean, centred, squares, tolerance) = self.n, self._moments(p, u)
        low = middle = high = mean
        if n > 1:
            width = sqrt(absolute(squares) + tolerance)
            below = above = math.sqrt((n - 1) / n)
            ends: Vector = [below, above]
            if n > 2:
                inverse = 1 / width
                polynomial = _characteristic([[entry * inverse for entry in row] for row in centred])
                ends = [_largest_root([c * sign**k for k, c in enumerate(polynomial)]) for sign in (-1, 1)]
            low, high = mean - width * ends[0], mean + width * ends[1]
            middle = mean + width * (ends[0] - ends[1]) / max(n - 2, 1)
            middle = minimum(maximum(middle, 0.9 * low + 0.1 * high), 0.1 * low + 0.9 * high)
        # The first-order scheme keeps a field positive if the bound covers the speed at which that is carried.
        return [low, middle, high, functools.reduce(maximum, [-low, high, *self._transport(p, u)])]

    def bounds(self, p: Vector, left: Vector, right: Vector, of_left: Vector, of_right: Vector) -> Vector:
        """The speeds of a face. If f is not convex, states between its two cells have the fastest waves.

        Those are sampled where that is cheap, which is for one or two fields.
        """
        shares = (0.25, 0.5, 0.75) if self.n <= 2 else ()
        between = [self.speeds(p, _sum((1 - share, left), (share, right))) for share in shares]
        lows, _, highs, fastest = zip(of_left, of_right, *between, strict=True)
        low, high = functools.reduce(minimum, lows), functools.reduce(maximum, highs)
        return [low, (of_left[1] + of_right[1]) / 2, high, functools.reduce(maximum, fastest)]

    def reconstruct(self, p: Vector, before: Vector, u: Vector, after: Vector, speeds: Vector) -> Vector:
        """A cell's values at its left and its right face, half a step later.

        Slopes are limited for the slowest, the inner and the fastest waves apart. Lagrange's polynomials of A project
        onto those, so no eigenvector is needed.
        """
        matrix, (low, middle, high, _) = self.flux.jacobian(p, u), speeds

        def waves(jump: Vector) -> Sequence[Vector]:
            if self.n == 1:
                return [jump]
            inner = jump if self.n == 2 else _shifted(matrix, middle, jump)
            gaps = (1.0, 1.0) if self.n == 2 else (low - middle, high - middle)
            product = _shifted(matrix, high, inner)
            slowest = _sum((1 / ((low - high) * gaps[0]), product))
            fastest = _sum((1 / ((high - low) * gaps[1]), _sum((1, product), (high - low, inner))))
            return [slowest, fastest, _sum((1, jump), (-1, slowest), (-1, fastest))][: self.n]

        pairs = zip(waves(_difference(u, before)), waves(_difference(after, u)), strict=True)
        slope = _sum(*((1, list(map(_monotonized_central, *pair))) for pair in pairs))
        centre = _sum((1, u), (-0.5 * p[-1], _shifted(matrix, 0, slope)))
        faces = [*_sum((1, centre), (-0.5, slope)), *_sum((1, centre), (0.5, slope))]
        margins = [faces[side + field] - 0.1 * u[field] for field in self.flux.positive for side in (0, self.n)]
        margin = functools.reduce(minimum, margins) if margins else None
        return faces if margin is None else [if_positive(margin, *pair) for pair in zip(faces, [*u, *u], strict=True)]

    def riemann(self, p: Vector, left: Vector, right: Vector, speeds: Vector) -> Vector:
        """The flux through a face, with the parabola that equals |A| at the three speeds as its viscosity.

        That is PVM-IFCP (Fernandez-Nieto, Castro and Pares, 2011). It keeps contact and shear waves as sharp as Roe's
        solver does. For one or two fields the parabola is a line, and the flux is HLL.
        """
        low, middle, high, _ = speeds
        of_left, of_right = self.flux.values(p, left), self.flux.values(p, right)
        jump, flux_jump = _difference(right, left), _difference(of_right, of_left)

        def secant(a: Number, b: Number) -> Number:
            """(|b| - |a|) / (b - a), in a form that holds for a = b."""
            return (a + b) / (absolute(a) + absolute(b) + _TINY)

        viscous = _sum((absolute(high) - high * secant(low, high), jump), (secant(low, high), flux_jump))
        if self.n > 2:
            curvature = (secant(middle, high) - secant(low, middle)) / (high - low)
            matrix = self.flux.jacobian(p, _sum((0.5, left), (0.5, right)))
            # (A - low)(A - high) jump, with the flux's jump for A jump throughout. So nothing passes a wall.
            product = _sum((1, _shifted(matrix, low + high, flux_jump)), (low * high, jump))
            viscous = _sum((1, viscous), (curvature, product))
        return _sum((0.5, _sum((1, of_left), (1, of_right), (-1, viscous))))

    def update(
        self, p: Vector, u: Vector, entering: Vector, leaving: Vector, left: Vector, right: Vector, troubled: Vector
    ) -> Vector:
        """A cell's new values, and then 1 if it is or was troubled, and else 0.

        A cell is troubled if a positive field is negative or is carried at over twice its faces' speeds, or if its
        wave speeds are not real, as with a negative pressure.
        """
        new = _sum((1, u), (p[-1], _difference(entering, leaving)))
        margins = [new[field] + 1e-30 for field in self.flux.positive]
        margins += [2 * maximum(left[3], right[3]) + _TINY - speed for speed in self._transport(p, new)]
        margins += [sum(self._moments(p, new)[2:])] * (self.n > 1)
        return [*new, functools.reduce(lambda flag, margin: if_positive(margin, flag, 1.0), margins, troubled[0])]

    def fallback(
        self, p: Vector, left: Vector, right: Vector, flux: Vector, speeds: Vector, of_left: Vector, of_right: Vector
    ) -> Vector:
        """The flux again, which beside a troubled cell becomes Rusanov's of first order (Clain et al., 2011).

        With that at both faces, a step within the CFL limit keeps a cell's positive fields positive.
        """
        central = _sum((0.5, self.flux.values(p, left)), (0.5, self.flux.values(p, right)))
        safe = _sum((1, central), (0.5 * speeds[3], _difference(left, right)))
        return [if_positive(of_left[0] + of_right[0], *pair) for pair in zip(safe, flux, strict=True)]

    def _transport(self, p: Vector, u: Vector) -> list[Number]:
        values = self.flux.values(p, u)
        return [absolute(values[field]) * (1 / maximum(absolute(u[field]), VACUUM)) for field in self.flux.positive]

    def _moments(self, p: Vector, u: Vector) -> tuple[Number, list[list[Number]], Number, Number]:
        """The mean eigenvalue, A less that, the sum of the squares of its eigenvalues, and that sum's rounding."""
        matrix = self.flux.jacobian(p, u)
        mean = sum(row[i] for i, row in enumerate(matrix)) / self.n
        centred = [[entry - mean * (i == j) for j, entry in enumerate(row)] for i, row in enumerate(matrix)]
        return mean, centred, _trace_of_product(centred, centred), 1e-5 * mean * mean + _TINY


def _sum(*terms: tuple[Number, Vector]) -> list[Number]:
    """A linear combination of vectors."""
    return [sum(factor * vector[i] for factor, vector in terms) for i in range(len(terms[0][1]))]


def _difference(a: Vector, b: Vector) -> list[Number]:
    return [x - y for x, y in zip(a, b, strict=True)]


def _dot(a: Vector, b: Vector) -> Number:
    return sum(x * y for x, y in zip(a, b, strict=True))


def _shifted(matrix: Sequence[Vector], shift: Number, vector: Vector) -> list[Number]:
    """(matrix - shift) @ vector."""
    return [_dot(row, vector) - shift * own for row, own in zip(matrix, vector, strict=True)]


def _trace_of_product(a: Sequence[Vector], b: Sequence[Vector]) -> Number:
    return sum(map(_dot, a, zip(*b, strict=True)))


def _characteristic(matrix: Sequence[Vector]) -> list[Number]:
    """The characteristic polynomial of a matrix without trace, highest power first, by Newton's identities."""
    n, powers = len(matrix), {1: matrix}
    for k in range(2, (n + 1) // 2 + 1):
        powers[k] = [[_dot(row, column) for column in zip(*matrix, strict=True)] for row in powers[k - 1]]
    sums = [0.0, *(_trace_of_product(powers[k // 2], powers[k - k // 2]) for k in range(2, n + 1))]
    coefficients: list[Number] = [1.0]
    for k in range(1, n + 1):
        coefficients.append(_dot(coefficients[::-1], sums[:k]) / -k)
    return coefficients


def _largest_root(polynomial: Vector) -> Number:
    """An upper bound on it, if the roots are real, add up to 0, and have squares that add up to at most 1."""
    n = len(polynomial) - 1
    x = math.sqrt((n - 1) / n)
    value, slope, bend = (
        _dot(polynomial, [math.perm(n - k, order) * x ** (n - k - order) for k in range(n + 1)]) for order in range(3)
    )
    root = sqrt(absolute((n - 1) * ((n - 1) * slope * slope - n * value * bend)) + _TINY)
    return minimum(maximum(x - n * value / (absolute(slope) + root), x / (n - 1)), x)


def _monotonized_central(a: Number, b: Number) -> Number:
    """The limited slope of a cell with these differences to its neighbours (van Leer, 1977)."""
    lowest, highest = 2 * minimum(maximum(a, b), 0.0), 2 * maximum(minimum(a, b), 0.0)
    return minimum(maximum((a + b) / 2, lowest), highest)


class Axis(NamedTuple):
    """All that a sweep along one axis needs. A ghost cell is `signs` times one of the line's cells, plus `values`."""

    dim: int  # of the state, (batch, fields, *grid)
    flux: Flux
    order: tuple[int, ...]  # the state's fields, in the flux's order
    weights: Tensor  # (batch, flux.weights)
    ghosts: tuple[int, ...]  # the cells that the two low and the two high ghost cells copy
    signs: Tensor  # (fields,), in the flux's order
    values: Tensor  # (2, fields), at the low and the high end


# Takes an axis, the state, and each sample's step. Returns the state after it, and each sample's fastest wave before
# it. Without steps it only measures those waves.
Sweep = Callable[[Axis, Tensor, Sequence[float] | None], tuple[Tensor, list[float]]]


def ghost_cells(kind: str, cells: int) -> tuple[int, ...]:
    """`Axis.ghosts` for a kind of boundary: the other end if periodic, the mirror image at a wall, or the last cell."""
    copied = {"periodic": (-2, -1, 0, 1), "wall": (1, 0, -1, -2)}.get(kind, (0, 0, -1, -1))
    return tuple(cell % cells for cell in copied)


def sweep_in_torch(axis: Axis, state: Tensor, steps: Sequence[float] | None) -> tuple[Tensor, list[float]]:
    """A `Sweep` that is differentiable, and runs on any device."""
    stages, inner = stages_of(axis.flux), [1] * (state.ndim - 2)
    lines = state[:, list(axis.order)].movedim(axis.dim, -1).transpose(0, 1)  # (fields, batch, ..., cells)
    ends = lines[..., list(axis.ghosts)] * axis.signs.view(-1, 1, *inner)
    low, high = axis.values.view(2, -1, 1, *inner)
    u = torch.cat([ends[..., :GHOSTS] + low, lines, ends[..., GHOSTS:] + high], -1)
    parameters = [one.view(-1, *inner) for one in (*axis.weights.T, state.new_tensor(steps or [0.0]))]

    def run(program: Program, *groups: Tensor) -> Tensor:
        return program([field for group in groups for field in group], parameters)

    def sides(values: Tensor) -> tuple[Tensor, Tensor]:
        return values[..., :-1], values[..., 1:]

    cells = u[..., 1:-1]
    speeds = run(stages.speeds, cells)
    bounds = run(stages.bounds, *sides(cells), *sides(speeds))
    fastest = bounds[3].detach().flatten(1).amax(1).tolist()
    if steps is None:
        return state, fastest
    left, right = run(stages.reconstruct, u[..., :-2], cells, u[..., 2:], speeds).chunk(2)
    flux, troubled = run(stages.riemann, right[..., :-1], left[..., 1:], bounds), torch.zeros_like(lines[:1])
    while True:
        new, now = run(stages.update, lines, *sides(flux), *sides(bounds), troubled).split(len(lines))
        if torch.equal(now, troubled):
            break
        troubled = now.detach()
        flags = troubled[..., [axis.ghosts[1], *range(lines.shape[-1]), axis.ghosts[2]]]
        flux = run(stages.fallback, *sides(cells), flux, bounds, *sides(flags))
    places = [axis.order.index(field) for field in range(len(lines))]
    return new[places].transpose(0, 1).movedim(-1, axis.dim), fastest


def advance(
    state: Tensor,
    axes: Sequence[Axis],
    sweep: Sweep,
    source: Callable[[Tensor], tuple[Tensor, list[float]]] | None = None,
) -> Tensor:
    """Integrate over one unit of time. Each sample takes its own steps, so none depends on the others.

    Args:
        state: Cell averages, (batch, fields, *grid).
        axes: They are swept in turn, and in reverse at every other step (Strang, 1968).
        sweep: In torch, or compiled.
        source: Returns s(u), and for each sample a bound on its Jacobian. Heun's method takes it, as one more sweep.

    Returns:
        The new state. A sample whose speeds grow without bound is NaN.
    """

    def react(u: Tensor, steps: Sequence[float] | None) -> tuple[Tensor, list[float]]:
        assert source
        rate, stiffness = source(u)
        if steps is not None:
            step = u.new_tensor(steps).view(-1, *[1] * (u.ndim - 1))
            u = u + step / 2 * (rate + source(u + step * rate)[0])
        return u, [4 * one for one in stiffness]  # for accuracy, a quarter of the step that is stable

    moves: list[Callable[..., tuple[Tensor, list[float]]]] = [functools.partial(sweep, axis) for axis in axes]
    moves += [react] if source else []
    speeds = np.max([move(state, None)[1] for move in moves], 0).tolist()
    limits = [min(_BLOWN_UP * max(speed, 1), _TOO_FAST) for speed in speeds]
    failed = [not speed < _TOO_FAST for speed in speeds]
    remaining = [float(not one) for one in failed]
    while any(remaining):
        steps = [
            left and left / max(math.ceil(left * speed / _COURANT), 1)
            for left, speed in zip(remaining, speeds, strict=True)
        ]
        speeds = [0.0] * len(steps)
        for move in moves:
            due, parts = list(steps), list(steps)
            while any(parts):
                new, seen = move(state, parts)
                failed = [one or not speed < limit for one, speed, limit in zip(failed, seen, limits, strict=True)]
                seen = [0.0 if one else speed for one, speed in zip(failed, seen, strict=True)]
                speeds = list(map(max, speeds, seen))
                if any(part * speed > 1 for part, speed in zip(parts, seen, strict=True)):
                    parts = [part / 2 if part * speed > 1 else part for part, speed in zip(parts, seen, strict=True)]
                    continue
                state, due = new, [0.0 if one else a - b for one, a, b in zip(failed, due, parts, strict=True)]
                parts = [part if left > part / 2 else 0.0 for part, left in zip(parts, due, strict=True)]
        remaining = [0.0 if one else left - step for one, left, step in zip(failed, remaining, steps, strict=True)]
        moves.reverse()
    if any(failed):
        state = state.masked_fill(torch.tensor(failed, device=state.device).view(-1, *[1] * (state.ndim - 1)), math.nan)
    return state
