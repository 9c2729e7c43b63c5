"""Gray-Scott, in which v feeds on u:

    u_t = nu * laplace(u) + rate * (feed * (1 - u) - u v^2)
    v_t = ratio * nu * laplace(v) + rate * (u v^2 - (feed + kill) * v)

`rate` is the usual equation's time per unit of ours. The size of the patterns goes with sqrt(nu / rate). The start
is smooth, with v between about 0 and 0.4. It is stable for solver_dt below about 10 / rate.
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
    "channels": ["u", "v"],
    "parameters": {"coefficient": 0.015, "ratio": 0.5, "feed": 0.042, "kill": 0.059, "rate": 100.0},
    "boundaries": ["periodic", "wall"],
    "isotropic": True,
    "signed": False,
    "refined": True,
    "rank": 7,
}


def _diffusion(grid: FourierGrid, parameters: Parameters) -> Modes:
    """The symbol of the linear operator L, (2, *modes)."""
    return np.multiply.outer([1, parameters["ratio"]], -parameters["coefficient"] * grid.k_squared)


def _reaction(modes: Modes, grid: FourierGrid, parameters: Parameters) -> Modes:
    """The reaction terms without the factor `rate`, from and to Fourier coefficients, (2, *modes)."""
    u, v = grid.values(modes)
    feed, kill, eaten = parameters["feed"], parameters["kill"], u * v * v
    return grid.modes(np.stack([feed * (1 - u) - eaten, eaten - (feed + kill) * v]))


_TERMS = SemilinearTerms(_diffusion, _reaction, degree=3, forcing=lambda grid, p: p["rate"])


def solve(initial: Initial, problem: Problem) -> Doubles:
    """Return the trajectory, (snapshots, channels, *grid), by the pseudo-spectral method with ETDRK4."""

    def state(axes: Sequence[Doubles]) -> Doubles:
        # Where there is much v there is little u. Otherwise v eats all of u at once, and then starves.
        v = 0.2 + 0.2 * initial(axes, 1, smooth=True)
        return np.stack([0.65 - v + 0.1 * initial(axes, 0, smooth=True), v])

    return integrate(state, problem, _TERMS)


def true_rate(u: Doubles, problem: Problem) -> Doubles:
    """The right-hand side of the equation for a periodic state, (channels, *grid), with spectral derivatives."""
    return right_hand_side(u, problem, _TERMS)
