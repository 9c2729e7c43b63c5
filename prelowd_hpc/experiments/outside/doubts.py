"""Other readings of a bare array that its sizes or its values make as plausible as the usual one.

Along time and space values are smooth, and from one trajectory to the next they are not. Along a periodic axis the ends
meet, and along time they do not. Grids tend to have round sizes, and times odd ones.
"""

import functools
from typing import NamedTuple

import numpy as np

from prelowd_hpc.experiments.outside import axes
from prelowd_hpc.experiments.outside.axes import SPACE
from prelowd_hpc.experiments.outside.opened import Array

_ACROSS, _MOST_ALONG, _MOST_FIRST = 5, 4096, 16  # indices that are looked at


class _Along(NamedTuple):
    is_smooth: bool
    is_rough: bool
    closes: bool


def _along(array: Array, axis: int) -> _Along:
    index = [slice(0, None, -(-size // _ACROSS)) for size in array.shape]
    index[0] = slice(_ACROSS)
    index[axis] = slice(None if axis else _MOST_FIRST)
    u = np.moveaxis(np.nan_to_num(np.asarray(array[tuple(index)], float), posinf=0, neginf=0), axis, 0)
    u = u.reshape(len(u), -1)[:: -(-len(u) // _MOST_ALONG)]
    if len(u) < 4 or not (spread := 2 * u.var(axis=0, ddof=1).mean()) > 0:
        return _Along(False, False, False)
    steps = np.square(np.diff(u, axis=0)).mean(axis=1)
    closes = np.square(u[0] - u[-1]).mean() <= 4 * max(steps.mean(), steps[0], steps[-1])
    return _Along(steps.mean() < 0.35 * spread, steps.mean() > 0.6 * spread, closes and len(u) >= axes.SMALLEST_GRID)


def _roundness(size: int) -> int:
    return 2 if size % 8 == 0 else 1 if size % 2 == 0 or size % 16 == 1 else 0


def rivals(array: Array, usual: str) -> list[str]:
    shape = array.shape
    if not usual.startswith("nt") or axes.size("c", usual, shape) > 1:
        return []
    along, space = functools.cache(functools.partial(_along, array)), [i for i, a in enumerate(usual) if a in SPACE]
    is_square, last = axes.is_square(usual, shape), len(shape) - 1
    others = [one for one in axes.orders(shape, "t{}", "n{}t", "{}tn") if axes.is_square(one, shape) and not is_square]
    if others:
        return others

    def all_close(places: list[int]) -> bool:
        return all(along(axis).closes for axis in places)

    def time_is_like_space() -> bool:
        return along(1).is_smooth and along(1).closes

    def is_rounder() -> bool:
        lead = _roundness(shape[1]) - _roundness(shape[last])
        return not is_square and lead >= (1 if len(space) == 1 else 0) and not all_close(space)

    tests = {
        "n{}t": lambda: not along(last).closes and (is_rounder() or (time_is_like_space() and all_close(space[:-1]))),
        "t{}": lambda: along(0).is_smooth and not is_square and (time_is_like_space() or is_rounder()),
        "tn{}": lambda: along(0).is_smooth and along(1).is_rough,
        "{}tn": lambda: along(0).is_smooth and along(last).is_rough,
        "nnt{}": lambda: not is_square and not along(2).closes and (along(1).is_rough or shape[0] == 1),
    }
    return [
        other
        for pattern, is_plausible in tests.items()
        for other in axes.orders(shape, pattern)
        if "c" not in usual and axes.has_a_grid(other, shape) and is_plausible()
    ]
