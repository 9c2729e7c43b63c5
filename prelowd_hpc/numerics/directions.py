"""Directions and rotations that cover the circle or the sphere evenly, however few of them are taken."""

import numpy as np
from numpy.typing import NDArray

# Kronecker sequences: the multiples of these, modulo 1, fill the interval and the cube with low discrepancy. They are
# the inverse powers of the roots of x^2 = x + 1 and of x^4 = x + 1.
_STEPS = {2: np.array([1.618033988749895]) ** -1, 3: 1.2207440846057596 ** -np.arange(1, 4)}
_DIRECTIONS = 64  # stored datasets depend on it


def rotation_in_sequence(dims: int, number: int) -> NDArray[np.float64]:
    """Return one rotation of a low-discrepancy (Kronecker) sequence that tends to the uniform distribution.

    Args:
        dims: 2 or 3.
        number: The index in the sequence. 0 gives the identity.

    Returns:
        The rotation matrix, (dims, dims). Its first column is the image of the first axis.
    """
    turn, *others = number * _STEPS[dims] % 1
    if dims == 2:
        return _in_plane(2, 0, 1, 2 * np.pi * turn)
    tilt, spin = np.arccos(1 - 2 * others[0]), 2 * np.pi * others[1]  # Euler's angles, with a uniform cosine
    return _in_plane(3, 1, 2, 2 * np.pi * turn) @ _in_plane(3, 0, 1, tilt) @ _in_plane(3, 1, 2, spin)


def direction_of_line(dims: int, index: int) -> NDArray[np.float64]:
    """The plane wave's unit direction, (dims,), for 1D trajectory `index` of a generated dataset. It has period 64."""
    return rotation_in_sequence(dims, index % _DIRECTIONS)[:, 0]


def _in_plane(dims: int, first: int, second: int, angle: float) -> NDArray[np.float64]:
    """The Givens rotation, (dims, dims), by `angle` radians from the axis `first` towards the axis `second`."""
    rotation, cos, sin = np.eye(dims), np.cos(angle), np.sin(angle)
    rotation[np.ix_([first, second], [first, second])] = [[cos, -sin], [sin, cos]]
    return rotation
