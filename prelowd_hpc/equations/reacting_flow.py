"""A scalar that is carried along the diagonal while it reacts:

    u_t + (speed + steepening * u) * sum_d u_{x_d} = nu * laplace(u) + u - u^3

It is Allen-Cahn's rate plus that of advection or of Burgers' equation. With n points per axis of the solver's grid, it
is stable for solver_dt below about 1.3 / (dims * n * (speed + steepening * max|u|)).
"""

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
    "parameters": {"coefficient": 0.002, "speed": 0.4, "steepening": 0.0},
    "boundaries": ["periodic"],
    "directed": True,
    "signed": False,
    "refined": True,
    "rank": 9,
}


def _nonlinear_terms(modes: Modes, grid: FourierGrid, parameters: Parameters) -> Modes:
    """Minus the terms outside L: u^3 + sum_d d/dx_d (speed * u + steepening * u^2 / 2).

    It maps Fourier coefficients, (1, *modes), to the same. For a plane wave the sum is (sum_a n_a) d/ds.
    """
    u = grid.values(modes)
    flux = grid.modes(u * (parameters["speed"] + parameters["steepening"] / 2 * u))
    return grid.modes(u * u * u) + grid.problem.along_diagonal * grid.gradient(flux).sum(0)


_TERMS = SemilinearTerms(
    lambda grid, p: 1 - p["coefficient"] * grid.k_squared, _nonlinear_terms, degree=3, forcing=lambda grid, p: -1.0
)


def solve(initial: Initial, problem: Problem) -> Doubles:
    """Return the trajectory, (snapshots, channels, *grid), by the pseudo-spectral method with ETDRK4."""
    return integrate(lambda axes: initial(axes)[None], problem, _TERMS)


def true_rate(u: Doubles, problem: Problem) -> Doubles:
    """The right-hand side of the equation for a periodic state, (channels, *grid), with spectral derivatives."""
    return right_hand_side(u, problem, _TERMS)
