"""Allen-Cahn, u_t = nu * laplace(u) + u - u^3.

Fronts are about sqrt(2 nu) wide. It is stable for solver_dt below about 0.9 / max(u^2).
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

PRELOWD = {"isotropic": True, "signed": False, "refined": True, "boundaries": ["periodic", "wall"], "rank": 3}


def _cube(modes: Modes, grid: FourierGrid, parameters: Parameters) -> Modes:
    u = grid.values(modes)
    return grid.modes(u * u * u)


_TERMS = SemilinearTerms(
    lambda grid, p: 1 - p["coefficient"] * grid.k_squared, _cube, degree=3, forcing=lambda grid, p: -1.0
)


def solve(initial: Initial, problem: Problem) -> Doubles:
    """Return the trajectory, (snapshots, channels, *grid), by the pseudo-spectral method with ETDRK4."""
    return integrate(lambda axes: initial(axes)[None], problem, _TERMS)


def true_rate(u: Doubles, problem: Problem) -> Doubles:
    """The right-hand side of the equation for a periodic state, (channels, *grid), with spectral derivatives."""
    return right_hand_side(u, problem, _TERMS)
