"""A pseudo-spectral solver for u_t = L u + N(u), where u has any number of channels and L is diagonal in Fourier space.

It is `refinement` times finer than the stored one, and holds its points. An axis with walls has a period of 2, whose
second half mirrors the first.

Time steps are fourth-order exponential Runge-Kutta (Cox and Matthews), so L sets no limit on them.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.fft
from numpy.typing import NDArray

from prelowd_hpc.equations.problem import Doubles, Problem, SpatialFunction
from prelowd_hpc.numerics.etdrk import etdrk_stepper

Modes = NDArray[Any]  # Fourier coefficients or factors of them, with the axes of `rfftn` last


def wavenumbers(grid: Sequence[int]) -> list[Doubles]:
    """Whole wavenumbers per axis in the layout of `rfftn`, shaped to broadcast against each other."""
    axes = [np.fft.fftfreq(points, 1 / points) for points in grid[:-1]] + [np.fft.rfftfreq(grid[-1], 1 / grid[-1])]
    return list(np.meshgrid(*[np.rint(axis) for axis in axes], indexing="ij", sparse=True))


class FourierGrid:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.dims = problem, len(problem.grid)
        self.walls = [axis for axis, kind in enumerate(problem.boundaries) if kind == "wall"]
        self._periods = [2 if axis in self.walls else 1 for axis in range(self.dims)]
        self.shape = [n * period * problem.refinement for n, period in zip(problem.grid, self._periods, strict=True)]
        self.whole = wavenumbers(self.shape)
        self.k = [2 * np.pi * k / period for k, period in zip(self.whole, self._periods, strict=True)]  # angular
        self.k_squared: Modes = np.asarray(sum(k**2 for k in self.k))

    def modes(self, values: Doubles) -> Modes:
        return scipy.fft.rfftn(values, s=self.shape)

    def values(self, modes: Modes) -> Doubles:
        return scipy.fft.irfftn(modes, s=self.shape)

    def gradient(self, scalar: Modes) -> Modes:
        return np.stack([1j * k * scalar for k in self.k])

    def divergence(self, vector: Modes) -> Modes:
        """Over the first index. Nothing varies along the components that have no axis."""
        return np.asarray(sum(1j * k * component for k, component in zip(self.k, vector, strict=False)))

    def sample(self, state: SpatialFunction) -> Doubles:
        """Of a function that gives (channels, *points) within the unit cube."""
        sizes = zip(self.problem.grid, self.shape, self._periods, strict=True)
        axes = [(0.5 / stored + np.arange(n) / (n // period)) % period for stored, n, period in sizes]
        values = state([np.where(x > 1, 2 - x, x) for x in axes])
        beyond = np.meshgrid(*[x > 1 for x in axes], indexing="ij", sparse=True)
        for axis in self.walls:
            values = values * np.where(beyond[axis], self._signs(axis), 1)
        return values

    def symmetric(self, values: Doubles) -> Doubles:
        """Without the part that breaks the walls' symmetry."""
        for axis in self.walls:
            # Point j lies at (j + refinement / 2) cells, so its image is point -j - refinement.
            image = np.roll(np.flip(values, axis + 1), 1 - self.problem.refinement, axis + 1)
            values = (values + self._signs(axis) * image) / 2
        return values

    def stored(self, values: Doubles) -> Doubles:
        step = self.problem.refinement
        return values[(slice(None), *[slice(0, n * step, step) for n in self.problem.grid])].copy()

    def _signs(self, axis: int) -> NDArray[np.int64]:
        return np.reshape(self.problem.domain.reflection_signs(axis), (-1, *[1] * self.dims))


Parameters = Mapping[str, float]
Factor = Callable[[FourierGrid, Parameters], Any]  # of each mode, and perhaps of each channel


class SemilinearTerms(NamedTuple):
    """The modes v, (channels, *modes), follow v_t = linear * v + forcing * nonlinear(v)."""

    linear: Factor  # real
    nonlinear: Callable[[Modes, FourierGrid, Parameters], Modes]
    degree: int  # of `nonlinear` as a polynomial, for dealiasing
    forcing: Factor = lambda grid, parameters: 1.0


def integrate(state: SpatialFunction, problem: Problem, terms: SemilinearTerms) -> Doubles:
    """From the state at time 0, (channels, *points), to (snapshots, channels, *grid)."""
    grid, step = _discretised(problem, terms)
    u = grid.sample(state)
    snapshots, v = [grid.stored(u)], grid.modes(u)
    with np.errstate(all="ignore"):  # the caller reports a solution that is not finite
        for _ in range(problem.snapshots - 1):
            if grid.walls:  # an unstable flow would grow its rounding errors until it passed through them
                v = grid.modes(grid.symmetric(u))
            for _ in range(problem.steps_per_snapshot):
                v = step(v)
            u = grid.values(v)
            snapshots.append(grid.stored(u))
    return np.stack(snapshots)


def right_hand_side(u: Doubles, problem: Problem, terms: SemilinearTerms) -> Doubles:
    """du/dt on a periodic grid that is not refined."""
    grid, parameters = FourierGrid(problem), problem.parameters
    v = grid.modes(u)
    forced = terms.forcing(grid, parameters) * terms.nonlinear(v, grid, parameters)
    return grid.values(terms.linear(grid, parameters) * v + forced)


@functools.lru_cache(maxsize=1)
def _discretised(problem: Problem, terms: SemilinearTerms) -> tuple[FourierGrid, Callable[[Modes], Modes]]:
    """The solver's grid and its ETDRK4 step, which consecutive trajectories with equal parameters share."""
    grid, values = FourierGrid(problem), problem.parameters
    # Dealiasing: a product of p modes below n / (p + 1) has no alias below that bound.
    below = [abs(k) * (terms.degree + 1) < n for k, n in zip(grid.whole, grid.shape, strict=True)]
    kept = functools.reduce(np.multiply, below).astype(float)
    forcing = kept * terms.forcing(grid, values)

    def nonlinear(modes: Modes) -> Modes:
        return forcing * terms.nonlinear(modes * kept, grid, values)

    return grid, etdrk_stepper(np.asarray(terms.linear(grid, values)), nonlinear, 4, problem.solver_dt, np)
