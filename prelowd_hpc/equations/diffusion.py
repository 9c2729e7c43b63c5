"""Diffusion, u_t = nu * laplace(u), by central differences and implicit Euler. Stable for any step.

The cell beyond a wall repeats its neighbour u, and the one beyond a fixed value g holds 2 g - u. The scheme's matrix is
then diagonal in Fourier modes on a periodic axis, in cosines between walls, and in sines between fixed values.
"""

import functools

import numpy as np
import scipy.fft

from prelowd_hpc.equations.problem import Doubles, Initial, Problem
from prelowd_hpc.equations.pseudospectral import FourierGrid, Modes

PRELOWD = {
    "linear": True,
    "isotropic": True,
    "signed": False,
    "boundaries": ["periodic", "wall", "fixed"],
    "half_precision": True,
    "rank": 0,
}


def solve(initial: Initial, problem: Problem) -> Doubles:
    """Return the trajectory, (snapshots, *grid), with nu as the coefficient. The steps are taken in the eigenbasis."""
    start = _modes(initial(problem.axes), problem)
    if not problem.domain.fixed_values:
        return _values(start * _decay(problem), problem)
    steady = _modes(_inflow(problem), problem) / _eigenvalues(problem)
    return _values(steady + (start - steady) * _decay(problem), problem)


def true_rate(u: Doubles, problem: Problem) -> Doubles:
    """The right-hand side u_t of a periodic field, (channels, *grid), with spectral derivatives."""
    grid = FourierGrid(problem)
    return -problem.parameters["coefficient"] * grid.values(grid.k_squared * grid.modes(u))


def _inflow(problem: Problem) -> Doubles:
    """The inhomogeneous term that the Dirichlet values add to the discrete Laplacian, (*grid)."""
    inflow = np.zeros(problem.grid)
    for axis, points in enumerate(problem.grid):
        for cell, value in zip((0, -1), problem.ends(axis), strict=True):
            np.moveaxis(inflow, axis, 0)[cell] += 2 * value * points**2
    return inflow


@functools.lru_cache(maxsize=1)
def _decay(problem: Problem) -> Doubles:
    """Implicit Euler's amplification (1 + nu dt lambda)^-n of each mode at each snapshot, (snapshots, *modes)."""
    step = 1 / (1 + problem.parameters["coefficient"] * problem.solver_dt * _eigenvalues(problem))
    return np.stack([step ** (i * problem.steps_per_snapshot) for i in range(problem.snapshots)])


def _eigenvalues(problem: Problem) -> Doubles:
    """The eigenvalues lambda of minus the discrete Laplacian, (*modes).

    Each axis of n points adds 4 n^2 sin^2(pi k / n), for a mode with k periods along it.
    """
    waves = []  # per unit of length
    for axis, (points, kind) in enumerate(zip(problem.grid, problem.boundaries, strict=True), -len(problem.grid)):
        if kind == "periodic":
            frequencies = np.fft.rfftfreq if axis == _axes(problem, kind)[-1] else np.fft.fftfreq
            waves.append(np.rint(frequencies(points, 1 / points)))
        else:
            waves.append((np.arange(points) + (kind == "fixed")) / 2)
    pairs = zip(problem.grid, np.meshgrid(*waves, indexing="ij", sparse=True), strict=True)
    return np.asarray(sum(4 * points**2 * np.sin(np.pi * k / points) ** 2 for points, k in pairs))


def _axes(problem: Problem, kind: str) -> list[int]:
    """The axes with this kind of boundary, as negative indices, so that they hold with leading dimensions too."""
    return [axis for axis in range(-len(problem.grid), 0) if problem.boundaries[axis] == kind]


def _modes(u: Doubles, problem: Problem) -> Modes:
    """Transform (..., *grid) to the discrete Laplacian's eigenbasis: by DCT, DST or FFT, as each axis requires."""
    u = scipy.fft.dstn(scipy.fft.dctn(u, axes=_axes(problem, "wall")), axes=_axes(problem, "fixed"))
    periodic = _axes(problem, "periodic")
    return scipy.fft.rfftn(u, axes=periodic) if periodic else u


def _values(modes: Modes, problem: Problem) -> Doubles:
    """The inverse of `_modes`."""
    if periodic := _axes(problem, "periodic"):
        modes = scipy.fft.irfftn(modes, [problem.grid[axis] for axis in periodic], periodic, overwrite_x=True)
    return scipy.fft.idstn(scipy.fft.idctn(modes, axes=_axes(problem, "wall")), axes=_axes(problem, "fixed"))
