"""What a solver is given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.plugins.equation import COEFFICIENT

Doubles = NDArray[np.float64]

# Given the coordinates on each axis, its values on their product grid.
SpatialFunction = Callable[[Sequence[Doubles]], Doubles]


class Initial(Protocol):
    """The first argument of an equation's `solve`: a random initial condition that can be evaluated anywhere."""

    def __call__(self, axes: Sequence[Doubles], channel: int = 0, smooth: bool = False) -> Doubles:
        """The random field of the channel at this place, on the product of these coordinates."""


def cell_centres(grid: Sequence[int]) -> list[Doubles]:
    """The coordinates of a grid's cell centres on the unit cube, axis by axis."""
    return [(np.arange(points, dtype=np.float64) + 0.5) / points for points in grid]


@dataclass(frozen=True)
class Problem:
    """The second argument of an equation's `solve(initial, problem)`, which returns (snapshots, channels, *grid).

    Attributes:
        domain: The grid and boundaries on the unit cube, with the channels to return.
        parameters: This trajectory's parameters by name, with the `coefficient` among them.
        dt: The time between two snapshots. The first is at time 0.
        snapshots: How many to return.
        solver_dt: The solver's own step, which divides `dt`.
        refinement: How many times finer than the stored grid a spectral solver works.
        direction: For an equation that is `directed`: the unit vector n of the plane wave u = f(n . x) that a 1D
            problem stands for, so that the derivative along axis a is n_a d/ds. Otherwise empty.
    """

    domain: Domain
    parameters: Mapping[str, float] = field(hash=False)
    dt: float
    snapshots: int
    solver_dt: float
    refinement: int = 1
    direction: tuple[float, ...] = ()

    @property
    def along_diagonal(self) -> float:
        """The factor on the sum of the first derivatives along all axes: sum_a n_a for a plane wave, and else 1."""
        return sum(self.direction) if self.direction else 1.0

    @property
    def coefficient(self) -> float | None:
        return self.parameters.get(COEFFICIENT)

    @property
    def grid(self) -> tuple[int, ...]:
        return self.domain.grid

    @property
    def axes(self) -> list[Doubles]:
        """The coordinates of the grid's points, axis by axis."""
        return cell_centres(self.grid)

    @property
    def channels(self) -> tuple[str, ...]:
        return self.domain.channels

    @property
    def components(self) -> int:
        """How many components a vector has: one per axis, or more in a plane-symmetric run."""
        return max(map(len, self.domain.vectors), default=self.domain.dims)

    @property
    def boundaries(self) -> tuple[str, ...]:
        return self.domain.boundaries

    @property
    def steps_per_snapshot(self) -> int:
        return round(self.dt / self.solver_dt)

    def ends(self, axis: int, channel: int = 0) -> tuple[float, float]:
        """A channel's Dirichlet values at x = 0 and x = 1 along an axis whose boundary is `fixed`."""
        given = {(along, name): (low, high) for along, name, low, high in self.domain.fixed_values}
        return given.get((axis, self.channels[channel]), (0.0, 0.0))
