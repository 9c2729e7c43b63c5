"""Advection along the diagonal, u_t + beta * sum_d u_{x_d} = 0, by its exact solution u0(x - beta t)."""

import numpy as np

from prelowd_hpc.equations.problem import Doubles, Initial, Problem
from prelowd_hpc.equations.pseudospectral import FourierGrid

PRELOWD = {
    "linear": True,
    "directed": True,
    "stepped": False,
    "boundaries": ["periodic"],
    "half_precision": True,
    "rank": 1,
}


def solve(initial: Initial, problem: Problem) -> Doubles:
    """Return the exact trajectory, (snapshots, *grid), with beta as the coefficient."""
    shifts = problem.parameters["coefficient"] * problem.along_diagonal * problem.dt * np.arange(problem.snapshots)
    return np.stack([initial([(x - shift) % 1 for x in problem.axes]) for shift in shifts])


def true_rate(u: Doubles, problem: Problem) -> Doubles:
    """The right-hand side u_t of a periodic field, (channels, *grid), with spectral derivatives."""
    grid = FourierGrid(problem)
    return -problem.parameters["coefficient"] * grid.values(grid.gradient(grid.modes(u)).sum(0))
