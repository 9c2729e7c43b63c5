"""Diffusion, u_t = nu * laplace(u), by central differences and implicit Euler. Stable for any step."""

import functools

import numpy as np
import scipy.fft

from prelowd_hpc.pde.problem import Array, Field, Problem, wavenumbers


def solve(initial: Field, problem: Problem) -> Array:
    spectrum = scipy.fft.rfftn(initial(problem.axes))
    return scipy.fft.irfftn(spectrum * _decay(problem), s=problem.grid, overwrite_x=True)


@functools.lru_cache(maxsize=1)
def _decay(problem: Problem) -> Array:
    """Each mode's factor at each snapshot. The scheme's matrix is circulant, so Fourier modes diagonalise it."""
    pairs = zip(problem.grid, wavenumbers(problem.grid), strict=True)
    eigenvalues = sum(4 * points**2 * np.sin(np.pi * k / points) ** 2 for points, k in pairs)
    step = 1 / (1 + problem.coefficient * problem.solver_dt * eigenvalues)
    return np.stack([step ** (i * problem.steps_per_snapshot) for i in range(problem.snapshots)])
