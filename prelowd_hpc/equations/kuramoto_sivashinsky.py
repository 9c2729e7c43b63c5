"""Kuramoto-Sivashinsky, u_t = -rate * (c * |grad u|^2 / 2 + c * laplace(u) + c^2 * laplace(laplace(u))).

This is the usual equation in a box of side 1 / sqrt(c), with `rate` of its time per unit of ours. The mean of the first
term is left out, since it only makes u sink without end. u starts as a smooth field whose peak is `amplitude`. It is
stable for solver_dt below about 0.5 / rate.
"""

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
    "parameters": {"coefficient": 0.0016, "rate": 10.0, "amplitude": 3.0},
    "boundaries": ["periodic", "wall"],
    "isotropic": True,
    "signed": False,
    "refined": True,
    "rank": 8,
}


def _linear_symbol(grid: FourierGrid, parameters: Parameters) -> Modes:
    """The symbol of the linear operator L, (*modes): rate * (c |k|^2 - c^2 |k|^4)."""
    squared = parameters["coefficient"] * grid.k_squared
    return parameters["rate"] * (squared - squared**2)


def _squared_slope(modes: Modes, grid: FourierGrid, parameters: Parameters) -> Modes:
    """|grad u|^2, from and to Fourier coefficients, (1, *modes)."""
    return grid.modes(np.square(grid.values(grid.gradient(modes))).sum(0))


_TERMS = SemilinearTerms(
    _linear_symbol,
    _squared_slope,
    degree=2,
    forcing=lambda grid, p: -p["rate"] * p["coefficient"] / 2 * (grid.k_squared > 0),
)


def solve(initial: Initial, problem: Problem) -> Doubles:
    """Return the trajectory, (snapshots, channels, *grid), by the pseudo-spectral method with ETDRK4."""
    return integrate(lambda axes: problem.parameters["amplitude"] * initial(axes, smooth=True)[None], problem, _TERMS)


def true_rate(u: Doubles, problem: Problem) -> Doubles:
    """The right-hand side of the equation for a periodic state, (channels, *grid), with spectral derivatives."""
    return right_hand_side(u, problem, _TERMS)
