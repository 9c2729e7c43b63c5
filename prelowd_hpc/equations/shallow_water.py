"""Viscous shallow water over a flat bed, for the depth h and the discharge q = h u:

    h_t + div(q) = 0
    q_t + div(q (x) q / h) + gravity * grad(h^2) / 2 = nu * laplace(q)

The depth starts at 1 plus a smooth field whose peak is `amplitude`, which must stay well below 1, and q as smooth
fields of the size that such a wave has. With n points per axis of the solver's grid, it is stable for solver_dt below
about 1.3 / (sqrt(dims) * n * (max|u| + sqrt(gravity * max h))), and viscosity allows more.
"""

from collections.abc import Sequence

import numpy as np

from prelowd_hpc.equations.problem import Doubles, Initial, Problem
from prelowd_hpc.equations.pseudospectral import (
    FourierGrid,
    Modes,
    Parameters,
    SemilinearTerms,
    integrate,
    right_hand_side,
)

PRELOWD = {
    "channels": ["h", "hu", "hv", "hw"],
    "vectors": [["hu", "hv", "hw"]],
    "parameters": {"coefficient": 0.003, "gravity": 0.25, "amplitude": 0.2},
    "boundaries": ["periodic", "wall"],
    "isotropic": True,
    "signed": False,
    "refined": True,
    "rank": 5,
}


def _viscosity(grid: FourierGrid, parameters: Parameters) -> Modes:
    """The symbol of the linear operator L, (channels, *modes). It is zero for h."""
    return np.multiply.outer([0] + [-parameters["coefficient"]] * grid.problem.components, grid.k_squared)


def _flux_divergence(modes: Modes, grid: FourierGrid, parameters: Parameters) -> Modes:
    """The divergence of the mass and momentum fluxes, from and to Fourier coefficients, (channels, *modes)."""
    values = grid.values(modes)
    h, q = values[0], values[1:]
    flux = (q[: grid.dims] / h)[:, None] * q  # (axis, component, *points)
    pressure = parameters["gravity"] / 2 * h * h
    for axis in range(grid.dims):
        flux[axis, axis] += pressure
    return np.concatenate([grid.divergence(modes[1:])[None], grid.divergence(grid.modes(flux))])


# The flux is no polynomial, but while h stays near 1 its terms above the second degree are small.
_TERMS = SemilinearTerms(_viscosity, _flux_divergence, degree=2, forcing=lambda grid, p: -1.0)


def solve(initial: Initial, problem: Problem) -> Doubles:
    """Return the trajectory, (snapshots, channels, *grid), by the pseudo-spectral method with ETDRK4."""

    def state(axes: Sequence[Doubles]) -> Doubles:
        amplitude, speed = problem.parameters["amplitude"], np.sqrt(problem.parameters["gravity"])
        h, *q = (amplitude * initial(axes, channel, smooth=True) for channel in range(1 + problem.components))
        return np.stack([1 + h, *(speed * component for component in q)])

    return integrate(state, problem, _TERMS)


def true_rate(u: Doubles, problem: Problem) -> Doubles:
    """The right-hand side of the equation for a periodic state, (channels, *grid), with spectral derivatives."""
    return right_hand_side(u, problem, _TERMS)
