"""Which axis of a plain array is which, by its shape. Letters: n trajectories, t time, c channels, x, y and z space."""

import math
from collections.abc import Sequence

from prelowd_hpc.errors import InputError

SPACE = "xyz"
OPTION = "--axes (in a study: `axes`)"
SMALLEST_GRID = 8  # a shorter axis may well be channels
_OR_A_SERIES = "If each file is one snapshot, add --file-per-snapshot (in a study: `file_per_snapshot: true`)."


def orders(shape: tuple[int, ...], *patterns: str) -> list[str]:
    """Those that have the shape's number of axes. `{}` stands for those of space."""
    every = [pattern.format(SPACE[:dims]) for pattern in patterns for dims in (1, 2, 3)]
    return [axes for axes in every if len(axes) == len(shape)]


def usual(shape: tuple[int, ...], wanted: tuple[int, int] | None = None, counts: Sequence[int] = ()) -> list[str]:
    """The readings as (trajectories, snapshots, *grid), with perhaps a channel axis first or last.

    `wanted` is a model's (dimensions, channels), which settles most cases. So may `counts`, the numbers of channels
    that a study's names allow.
    """
    every = [axes for axes in orders(shape, "nt{}", "ntc{}", "nt{}c") if min(grid(axes, shape)) > 1]
    if wanted:
        return fitting([*every, *orders(shape, "{}")], shape, wanted)
    named = [axes for axes in every if size("c", axes, shape) in counts and has_a_grid(axes, shape)]
    if len(named) == 1 and size("c", named[0], shape) > 1:
        return named
    return [axes for axes in every if size("c", axes, shape) < SMALLEST_GRID] or every


def unusual(shape: tuple[int, ...], wanted: tuple[int, int] | None) -> list[str]:
    patterns = ["t{}", "tc{}", "t{}c", "tn{}", "tnc{}", "n{}t", "n{}tc", "nc{}t", "{}t", "{}tn"]
    found = orders(shape, *patterns)
    if wanted:
        return fitting(found, shape, wanted)
    return [axes for axes in found if has_a_grid(axes, shape) and size("c", axes, shape) < SMALLEST_GRID]


def size(letter: str, axes: str, shape: tuple[int, ...]) -> int:
    return math.prod(count for axis, count in zip(axes, shape, strict=True) if axis == letter)


def grid(axes: str, shape: tuple[int, ...]) -> list[int]:
    return [size(axis, axes, shape) for axis in SPACE if axis in axes]


def has_a_grid(axes: str, shape: tuple[int, ...]) -> bool:
    return min(grid(axes, shape)) >= SMALLEST_GRID


def is_square(axes: str, shape: tuple[int, ...]) -> bool:
    sizes = grid(axes, shape)
    return len(sizes) > 1 and min(sizes) == max(sizes) >= SMALLEST_GRID


def fitting(given: list[str], shape: tuple[int, ...], wanted: tuple[int, int]) -> list[str]:
    return [axes for axes in given if (len(grid(axes, shape)), size("c", axes, shape)) == wanted]


def the_only(readings: list[str], where: str, shape: tuple[int, ...], wanted: tuple[int, int] | None) -> str:
    if len(readings) == 1:
        return readings[0]
    if readings:
        raise _unsettled(where, shape, "is ambiguous", readings)
    if wanted and (others := fitting(orders(shape, "t{}", "n{}", "c{}", "{}c", "tc{}", "t{}c"), shape, wanted)):
        raise _unsettled(where, shape, "is not (trajectories, snapshots, *grid)", others)
    problem = (
        f"is no {wanted[0]}D field with {wanted[1]} channel(s)" if wanted else "is not (trajectories, snapshots, *grid)"
    )
    raise InputError(
        f"{where} has shape {shape}, which {problem}. If its axes are in another order, name them with {OPTION}: "
        f"n (trajectories), t, c (channels), x, y and z. {_OR_A_SERIES}"
    )


def _unsettled(where: str, shape: tuple[int, ...], problem: str, readings: list[str]) -> InputError:
    names = {"n": "trajectories", "t": "snapshots", "c": "channels"}
    lines = []
    for axes in dict.fromkeys(readings):
        counts = [f"{size(axis, axes, shape)} {name}" for axis, name in names.items() if axis in axes]
        lines.append(
            f"\n  {axes.replace('-', 'c')}: {', '.join(counts)}, on a grid of {' x '.join(map(str, grid(axes, shape)))}"
        )
    series = f"\n{_OR_A_SERIES}" if len(shape) == 3 else ""
    return InputError(f"{where} has shape {shape}, which {problem}. Settle it with {OPTION}:{''.join(lines)}{series}")
