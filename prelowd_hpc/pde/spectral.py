"""A pseudo-spectral solver for u_t = L u + N(u), where L is diagonal in Fourier space and N a polynomial in u.

Time steps are fourth-order exponential Runge-Kutta (Cox and Matthews), so L sets no limit on them. The solver's grid is
`refinement` times finer than the stored one, and holds its points.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.fft
from numpy.typing import NDArray

from prelowd_hpc.pde.problem import Array, Field, Problem, wavenumbers

Factor = Callable[[list[Array], float], Any]  # of each mode, from the angular wavenumbers and the coefficient


class Terms(NamedTuple):
    """u_t = linear * u + forcing * u^power, with both factors applied to Fourier modes."""

    linear: Factor
    forcing: Factor
    power: int


def integrate(initial: Field, problem: Problem, terms: Terms) -> Array:
    fine = [points * problem.refinement for points in problem.grid]
    stored = (slice(None, None, problem.refinement),) * len(fine)
    kept, whole, half, to_half, first, middle, last = _factors(problem, terms)

    def power(spectrum: NDArray[Any]) -> NDArray[Any]:
        u = scipy.fft.irfftn(spectrum * kept, s=fine, overwrite_x=True)
        return scipy.fft.rfftn(functools.reduce(np.multiply, [u] * terms.power), overwrite_x=True)

    u = initial([(0.5 / points + np.arange(n) / n) % 1 for points, n in zip(problem.grid, fine, strict=True)])
    snapshots, v = [u[stored]], scipy.fft.rfftn(u)
    with np.errstate(over="ignore", invalid="ignore"):  # the caller reports a solution that is not finite
        for _ in range(problem.snapshots - 1):
            for _ in range(problem.steps_per_snapshot):
                at_v, decayed = power(v), half * v
                a = decayed + to_half * at_v
                at_a = power(a)
                at_b = power(decayed + to_half * at_a)
                at_c = power(half * a + to_half * (2 * at_b - at_v))
                v = whole * v + first * at_v + middle * (at_a + at_b) + last * at_c
            snapshots.append(scipy.fft.irfftn(v, s=fine)[stored])
    return np.stack(snapshots)


@functools.lru_cache(maxsize=1)
def _factors(problem: Problem, terms: Terms) -> tuple[NDArray[Any], ...]:
    fine, h = [points * problem.refinement for points in problem.grid], problem.solver_dt
    whole = wavenumbers(fine)
    # A product of p modes below n / (p + 1) has no alias below that bound.
    kept = functools.reduce(np.multiply, [abs(k) * (terms.power + 1) < n for k, n in zip(whole, fine, strict=True)])
    angular = [2 * np.pi * k for k in whole]
    z, forcing = h * terms.linear(angular, problem.coefficient), h * kept * terms.forcing(angular, problem.coefficient)

    def at_z(function: Callable[[NDArray[Any]], NDArray[Any]]) -> NDArray[Any]:
        """The mean over a circle around z, since these formulas cancel near 0 (Kassam and Trefethen)."""
        circle = np.exp(1j * np.pi * (np.arange(16) + 0.5) / 16)
        return forcing * sum(function(z + point).real for point in circle) / len(circle)

    return (
        kept.astype(float),
        np.exp(z),
        np.exp(z / 2),
        at_z(lambda r: (np.exp(r / 2) - 1) / r),
        at_z(lambda r: (-4 - r + np.exp(r) * (4 - 3 * r + r**2)) / r**3),
        at_z(lambda r: 2 * (2 + r + np.exp(r) * (r - 2)) / r**3),
        at_z(lambda r: (-4 - 3 * r - r**2 + np.exp(r) * (4 - r)) / r**3),
    )
