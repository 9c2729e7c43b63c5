"""A pseudo-spectral solver for u_t = L u + N(u) on the unit cube, with ETDRK4 in time and dealiased products.

u has any number of channels, and L is diagonal in Fourier space, so it sets no limit on the time step.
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
    """The periodic grid on which the solver works.

    It is `refinement` times finer than the stored grid, and holds its points. An axis with walls has a period of 2,
    whose second half mirrors the first.

    Attributes:
        shape: The points along each axis.
        whole: The integer wavenumbers of each axis, shaped to broadcast in the layout of `rfftn`.
        k: The angular wavenumbers, likewise.
        k_squared: The square of their norm: minus the Laplacian's symbol.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, self.dims = problem, len(problem.grid)
        self.walls = [axis for axis, kind in enumerate(problem.boundaries) if kind == "wall"]
        self._periods = [2 if axis in self.walls else 1 for axis in range(self.dims)]
        self.shape = [n * period * problem.refinement for n, period in zip(problem.grid, self._periods, strict=True)]
        self.whole = wavenumbers(self.shape)
        self.k = [2 * np.pi * k / period for k, period in zip(self.whole, self._periods, strict=True)]  # angular
        self.k_squared: Modes = np.asarray(sum(k**2 for k in self.k))

    def modes(self, values: Doubles) -> Modes:
        """The Fourier coefficients of (..., *shape)."""
        return scipy.fft.rfftn(values, s=self.shape)

    def values(self, modes: Modes) -> Doubles:
        """The inverse of `modes`."""
        return scipy.fft.irfftn(modes, s=self.shape)

    def gradient(self, scalar: Modes) -> Modes:
        """From a scalar's coefficients to those of its gradient, with the components first."""
        return np.stack([1j * k * scalar for k in self.k])

    def divergence(self, vector: Modes) -> Modes:
        """The divergence in Fourier space, sum_a i k_a v_a: from (components, ..., *modes) to (..., *modes).

        Components beyond the grid's number of axes are ignored.
        """
        return np.asarray(sum(1j * k * component for k, component in zip(self.k, vector, strict=False)))

    def sample(self, state: SpatialFunction) -> Doubles:
        """Evaluate a function on the unit cube at this grid's points, mirrored beyond walls: (channels, *shape)."""
        sizes = zip(self.problem.grid, self.shape, self._periods, strict=True)
        axes = [(0.5 / stored + np.arange(n) / (n // period)) % period for stored, n, period in sizes]
        values = state([np.where(x > 1, 2 - x, x) for x in axes])
        beyond = np.meshgrid(*[x > 1 for x in axes], indexing="ij", sparse=True)
        for axis in self.walls:
            values = values * np.where(beyond[axis], self._signs(axis), 1)
        return values

    def symmetric(self, values: Doubles) -> Doubles:
        """Project (channels, *shape) onto the fields that are even or odd across the walls, as each channel must be."""
        for axis in self.walls:
            # Point j lies at (j + refinement / 2) cells, so its image is point -j - refinement.
            image = np.roll(np.flip(values, axis + 1), 1 - self.problem.refinement, axis + 1)
            values = (values + self._signs(axis) * image) / 2
        return values

    def stored(self, values: Doubles) -> Doubles:
        """Take the stored grid's points from (channels, *shape)."""
        step = self.problem.refinement
        return values[(slice(None), *[slice(0, n * step, step) for n in self.problem.grid])].copy()

    def _signs(self, axis: int) -> NDArray[np.int64]:
        return np.reshape(self.problem.domain.reflection_signs(axis), (-1, *[1] * self.dims))


Parameters = Mapping[str, float]
Factor = Callable[[FourierGrid, Parameters], Any]  # of each mode, and perhaps of each channel


class SemilinearTerms(NamedTuple):
    """The terms of v_t = linear * v + forcing * nonlinear(v), for Fourier coefficients v, (channels, *modes).

    Attributes:
        linear: Gives the real symbol of L, from the grid and the parameters.
        nonlinear: From v, the grid and the parameters to Fourier coefficients. The solver dealiases it.
        degree: The polynomial degree p of `nonlinear`. Of n points, only the modes |k| < n / (p + 1) enter and leave
            it, which for p = 2 is the 2/3 rule (Orszag, 1971).
        forcing: Gives a multiplier of `nonlinear`, such as -i k / 2 in Burgers' equation. It is not a source term.
    """

    linear: Factor  # real
    nonlinear: Callable[[Modes, FourierGrid, Parameters], Modes]
    degree: int  # of `nonlinear` as a polynomial, for dealiasing
    forcing: Factor = lambda grid, parameters: 1.0


def integrate(state: SpatialFunction, problem: Problem, terms: SemilinearTerms) -> Doubles:
    """Solve one trajectory with ETDRK4 (Cox and Matthews, 2002).

    Args:
        state: The initial condition, from each axis's coordinates to (channels, *points).
        problem: The grid, the boundaries, the parameters and the times.
        terms: L and N.

    Returns:
        (snapshots, channels, *grid), the first at time 0. An unstable step leaves NaN or infinity.
    """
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
    """L u + N(u) of a field (channels, *grid), on a periodic grid that is not refined and without dealiasing."""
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
