"""Viscous Burgers, u_t + u * sum_d u_{x_d} = nu * laplace(u).

Fronts are about nu / |u| wide, and the solver's grid must resolve them. With n of its points per axis, it is stable for
solver_dt below about 1.3 / (dims * n * max|u|).
"""

from prelowd_hpc.equations.problem import Doubles, Initial, Problem
from prelowd_hpc.equations.pseudospectral import SemilinearTerms, integrate, right_hand_side

PRELOWD = {"directed": True, "signed": False, "refined": True, "boundaries": ["periodic"], "rank": 2}

_TERMS = SemilinearTerms(
    linear=lambda grid, p: -p["coefficient"] * grid.k_squared,
    nonlinear=lambda modes, grid, p: grid.modes(grid.values(modes) ** 2),
    degree=2,
    forcing=lambda grid, p: -0.5j * grid.problem.along_diagonal * sum(grid.k),
)


def solve(initial: Initial, problem: Problem) -> Doubles:
    """Return the trajectory, (snapshots, channels, *grid), by the pseudo-spectral method with ETDRK4."""
    return integrate(lambda axes: initial(axes)[None], problem, _TERMS)


def true_rate(u: Doubles, problem: Problem) -> Doubles:
    """The right-hand side of the equation for a periodic state, (channels, *grid), with spectral derivatives."""
    return right_hand_side(u, problem, _TERMS)
