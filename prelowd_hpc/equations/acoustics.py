"""Linear acoustics with the speed of sound c, solved exactly for each Fourier mode, so with no limit on the step:

    p_t + c * div(u) = 0
    u_t + c * grad(p) = 0

Every channel starts as a smooth field. The part of u without divergence stays as it is.
"""

import numpy as np

from prelowd_hpc.equations.problem import Doubles, Initial, Problem
from prelowd_hpc.equations.pseudospectral import FourierGrid

PRELOWD = {
    "channels": ["p", "u", "v", "w"],
    "vectors": [["u", "v", "w"]],
    "parameters": {"coefficient": 0.5},
    "boundaries": ["periodic", "wall"],
    "linear": True,
    "isotropic": True,
    "signed": False,
    "stepped": False,
    "rank": 6,
}


def solve(initial: Initial, problem: Problem) -> Doubles:
    """Return the exact trajectory of p and the velocity, (snapshots, channels, *grid), with c as the coefficient."""
    grid, channels = FourierGrid(problem), range(1 + problem.components)
    start = grid.modes(grid.sample(lambda axes: np.stack([initial(axes, c, smooth=True) for c in channels])))
    size = np.sqrt(grid.k_squared)
    inverse = 1 / np.where(size > 0, size, np.inf)
    p, spread = start[0], grid.divergence(start[1:]) * inverse  # the two turn into each other at the rate c |k|
    snapshots = []
    for snapshot in range(problem.snapshots):
        angle = problem.parameters["coefficient"] * size * problem.dt * snapshot
        cos, sin, modes = np.cos(angle), np.sin(angle), start.copy()
        modes[0] = cos * p - sin * spread
        modes[1 : 1 + grid.dims] -= grid.gradient((sin * p + (cos - 1) * spread) * inverse)
        snapshots.append(grid.stored(grid.values(modes)))
    return np.stack(snapshots)


def true_rate(u: Doubles, problem: Problem) -> Doubles:
    """The time derivative of a periodic state, (channels, *grid), with spectral derivatives."""
    grid = FourierGrid(problem)
    modes, change = grid.modes(u), np.zeros_like(u)
    change[0], change[1 : 1 + grid.dims] = grid.values(grid.divergence(modes[1:])), grid.values(grid.gradient(modes[0]))
    return -problem.parameters["coefficient"] * change
