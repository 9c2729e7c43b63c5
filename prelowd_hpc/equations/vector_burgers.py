"""Burgers for a velocity, in conservative form: u_t + div(u (x) u) / 2 = nu * laplace(u).

Each component starts as a smooth field whose peak is `amplitude`. Fronts are about nu / |u| wide. With n points per
axis of the solver's grid, it is stable for solver_dt below about 1.3 / (dims * n * max|u|), and viscosity allows more.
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
    "channels": ["u", "v", "w"],
    "vectors": [["u", "v", "w"]],
    "parameters": {"coefficient": 0.003, "amplitude": 0.25},
    "boundaries": ["periodic", "wall"],
    "isotropic": True,
    "signed": False,
    "refined": True,
    "rank": 4,
}


def _convection(modes: Modes, grid: FourierGrid, parameters: Parameters) -> Modes:
    """div(u (x) u), from and to Fourier coefficients, (components, *modes)."""
    u = grid.values(modes)
    return grid.divergence(grid.modes(u[: grid.dims, None] * u))


_TERMS = SemilinearTerms(
    lambda grid, p: -p["coefficient"] * grid.k_squared, _convection, degree=2, forcing=lambda grid, p: -0.5
)


def solve(initial: Initial, problem: Problem) -> Doubles:
    """Return the trajectory, (snapshots, channels, *grid), by the pseudo-spectral method with ETDRK4."""

    def state(axes: Sequence[Doubles]) -> Doubles:
        fields = [initial(axes, channel, smooth=True) for channel in range(problem.components)]
        return problem.parameters["amplitude"] * np.stack(fields)

    return integrate(state, problem, _TERMS)


def true_rate(u: Doubles, problem: Problem) -> Doubles:
    """The right-hand side of the equation for a periodic state, (channels, *grid), with spectral derivatives."""
    return right_hand_side(u, problem, _TERMS)
