"""Central differences on a uniform grid, on numbers or on traced values."""

import functools
import math
from collections.abc import Callable

import numpy as np

from prelowd_hpc.numerics.tracing import Number

Offset = tuple[int, ...]  # from a point to another, in cells along each axis


def half_width(derivative: int, order: int) -> int:
    """The points on either side that a central difference of this even order of accuracy takes."""
    return derivative and (derivative + order - 1) // 2


@functools.cache
def central_weights(derivative: int, order: int) -> tuple[float, ...]:
    """The c_1, c_2, ... in the sum of c_j (f_j - f_-j) for an odd derivative, or c_j (f_j + f_-j - 2 f_0) for an even.

    They make it exact for polynomials of as high a degree as they can.
    """
    points = np.arange(1.0, half_width(derivative, order) + 1)
    powers = 2 * points - derivative % 2
    moments = math.factorial(derivative) / 2 * (powers == derivative)
    return tuple(np.linalg.solve(points ** powers[:, None], moments).tolist())


def largest_gain(derivative: int, order: int) -> float:
    """A bound on the factor by which a central difference multiplies any wave. The shortest attains an even one's."""
    weights = np.abs(central_weights(derivative, order) if derivative else [0.25])
    return float(2 * weights.sum() if derivative % 2 else 4 * weights[::2].sum())


def difference(values: Callable[[Offset], Number], axes: tuple[int, ...], at: Offset, order: int) -> Number:
    """A derivative per cell. That of a constant is exactly zero in floating point too.

    Args:
        values: The function, by its point.
        axes: The sorted axes of the derivative: (0, 0, 1) is d^3 / dx^2 dy.
        at: The point.
        order: The even order of accuracy.
    """
    if not axes:
        return values(at)
    axis, count = axes[0], axes.count(axes[0])

    def moved(cells: int) -> Number:
        return difference(values, axes[count:], (*at[:axis], at[axis] + cells, *at[axis + 1 :]), order)

    return sum(
        weight * (moved(j) - moved(-j) if count % 2 else moved(j) + moved(-j) - 2 * moved(0))
        for j, weight in enumerate(central_weights(count, order), start=1)
    )
