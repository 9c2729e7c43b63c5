"""What a solver is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

# A function of space: given the coordinates on each axis, its values on their product grid.
Field = Callable[[Sequence[Array]], Array]


def cell_centres(grid: Sequence[int]) -> list[Array]:
    return [(np.arange(points, dtype=np.float64) + 0.5) / points for points in grid]


@dataclass(frozen=True)
class Problem:
    """A solver is `solve(initial: Field, problem: Problem)`, and returns (snapshots, *grid), the first at time 0."""

    coefficient: float
    grid: tuple[int, ...]
    dt: float
    snapshots: int
    solver_dt: float
    refinement: int = 1  # how many times finer than `grid` a spectral solver works

    @property
    def axes(self) -> list[Array]:
        """The coordinates of the grid's points, axis by axis."""
        return cell_centres(self.grid)

    @property
    def steps_per_snapshot(self) -> int:
        return round(self.dt / self.solver_dt)


def wavenumbers(grid: Sequence[int]) -> list[Array]:
    """Whole wavenumbers per axis in the layout of `rfftn`, shaped to broadcast against each other."""
    axes = [np.fft.fftfreq(points, 1 / points) for points in grid[:-1]] + [np.fft.rfftfreq(grid[-1], 1 / grid[-1])]
    return list(np.meshgrid(*[np.rint(axis) for axis in axes], indexing="ij", sparse=True))
