"""Which axis of an array is which: by the names of its dimensions, or by the lengths of the coordinates beside it.

An order of axes is a string of letters: n trajectories, t time, c channels, and x, y and z space. Values are never
looked at to guess it. What names and lengths leave open is asked about.
"""

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from prelowd_hpc.errors import InputError
from prelowd_hpc.numerics.domain import Domain

SPACE = "xyz"
AXES_OPTION = "--axes (in Python and in a study: `axes`)"
BY_DEFAULT = "that is the default order, and nothing names the axes"  # a reason in the attribute `layout`
IN_MEMORY = "The data"  # how messages call data that is in no file
SMALLEST_GRID = 8  # a shorter axis that nothing names may well be channels
DROPPED = "-"  # the letter of an axis of one point that is neither trajectories, time nor channels

Shape = tuple[int, ...]

_ANY_SPACE = "s"
_OR_A_SERIES = "If each file is one snapshot, add --file-per-snapshot (in a study: `file_per_snapshot: true`)."
_DIMENSION_WORDS = {
    "t": "tt?|time|timestep|step|snapshot|frame|iteration|date|timedelta",
    "n": "n|sample|trajectory|trajectorie|traj|member|ensemble|ens|reali[sz]ation|number|batch|run|case|sim"
    "|simulation|seed",
    "c": "c|channel|component|comp|variable|var|field|specie",
    "x": "n?x[ctx]?",
    "y": "n?y[cty]?",
    "z": "n?z[ctz]?",
    _ANY_SPACE: "r?lat|r?lon|latitude|longitude|level|p?lev|depth|height|altitude|r|radius|theta|phi|i|j|k|row|col"
    "|column|position|east|easting|north|northing",
}
_GEOGRAPHIC = {
    "x": "r?lon|longitude|east|easting",
    "y": "r?lat|latitude|north|northing",
    "z": "level|p?lev|depth|height|altitude",
}
_COORDINATE_ENDINGS = r"(?:[-_ ]?(?:coordinates?|coords?|grid|vec|vals?|values|span|star|eval|pts|s))?"
_COORDINATE_NAMES = {
    "t": "tt?|time|sim_time|date",
    "x": "xx?|lon|longitude|position",
    "y": "yy?|lat|latitude",
    "z": "zz?",
}
_TIME_UNITS = re.compile(r".* since .*|[munµ]?s|(milli|micro|nano)?seconds?|sec|min(utes?)?|h|hours?|days?|years?")
_LENGTH_UNITS = re.compile("[kcmunµ]?m|met(er|re)s?|degrees?.*")
# The documented orders of an array that says nothing of its axes, and others that files are found in. {} is space.
_USUAL = ("nt{}", "ntc{}", "nt{}c")
_OTHERS = ("t{}", "tc{}", "t{}c", "tn{}", "tnc{}", "n{}t", "n{}tc", "nc{}t", "{}t", "{}tn", "{}tc", "nnt{}")
_SNAPSHOTS = ("{}", "c{}", "{}c")


class BareArrayError(InputError):
    """An array has neither names nor coordinates, and its `shape` does not settle the order of its axes."""

    shape: Shape


@dataclass(frozen=True)
class Expected:
    """What a model or a study expects of data. It settles what the file leaves open, and refuses nothing.

    Attributes:
        dims: The number of space dimensions.
        counts: The numbers of predicted channels that would do.
        names: The predicted channels, to find them among other arrays.
        inputs: The static fields and parameters, which are read too where the file has them.
        stored_order: Whether space axes that are not called x, y or z, such as lat and lon, keep their stored order.
            Otherwise longitude is x.
    """

    dims: int | None = None
    counts: tuple[int, ...] = ()
    names: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()
    stored_order: bool = False

    @classmethod
    def of(cls, domain: Domain, *, stored_order: bool = False) -> "Expected":
        """What a model of this domain reads."""
        inputs = tuple(name for name in domain.channels if name not in domain.predicted)
        return cls(domain.dims, (len(domain.predicted),), domain.predicted, inputs, stored_order)


def size(letter: str, order: str, shape: Shape) -> int:
    """The product of the lengths in `shape` of the axes that have this letter in `order`. 1 if there is none."""
    return math.prod(count for axis, count in zip(order, shape, strict=True) if axis == letter)


def grid(order: str, shape: Shape) -> list[int]:
    """The points along x, y and z, as far as `order` has them, of an array of this shape."""
    return [size(axis, order, shape) for axis in SPACE if axis in order]


def coordinate_letter(name: str) -> str | None:
    """t, x, y or z, if an array or a column of this name is taken for that coordinate."""
    name = name.rpartition("/")[2].lower()
    known = _COORDINATE_NAMES.items()
    return next((letter for letter, words in known if re.fullmatch(f"(?:{words}){_COORDINATE_ENDINGS}", name)), None)


def shared_vector(coordinate: xr.Variable) -> NDArray[Any]:
    """The 1D values of a coordinate, which may be stored as a row for each trajectory. Rows must have equal steps."""
    rows = np.atleast_2d(coordinate.values.squeeze())
    steps = np.diff(rows.astype(float))
    if not are_equal_steps(steps, steps[0], rows):
        raise InputError(
            f"The trajectories have different steps in their times or grids, from {np.nanmin(np.abs(steps)):.3g} to "
            f"{np.nanmax(np.abs(steps)):.3g}. Make a dataset of those that agree, or for times add --uneven-times."
        )
    return np.asarray(rows[0])


def are_equal_steps(steps: NDArray[Any], others: NDArray[Any], *coordinates: NDArray[Any]) -> bool:
    """Whether two arrays of steps agree to 0.1%, plus the rounding error of their coordinates. NaN equals anything."""
    floats = [np.nan_to_num(one) for one in coordinates if one.dtype.kind == "f"]
    rounding = max((4 * float(np.spacing(np.abs(one).max())) for one in floats), default=0)
    return not (np.abs(steps - others) > 1e-3 * np.abs(others) + rounding).any()


# By the names of dimensions


def dimension_letter(name: str, coordinate: xr.Variable | None = None, *, stored_order: bool = False) -> str | None:
    """What a dimension is: by the conventions of CF, or by the one word of its name that says so, as in valid_time."""
    attrs = coordinate.attrs if coordinate is not None else {}
    axis, units = str(attrs.get("axis", "")).lower(), str(attrs.get("units", ""))
    words = re.findall("[a-z]+", name.rpartition("/")[2].lower())
    words = words if len(words) == 1 else [word for word in words if word != "n"]

    def matching(known: Mapping[str, str]) -> set[str]:
        return {letter for letter, one in known.items() for word in words if re.fullmatch(f"({one})s?", word)}

    named = matching(_DIMENSION_WORDS)
    if not stored_order and axis in tuple(SPACE):
        return axis
    if len(named) == 1:
        placed = matching(_GEOGRAPHIC) if named == {_ANY_SPACE} and not stored_order else set()
        return (placed if len(placed) == 1 else named).pop()
    if axis == "t" or _TIME_UNITS.fullmatch(units):
        return "t"
    return _ANY_SPACE if axis in tuple(SPACE) or _LENGTH_UNITS.fullmatch(units) else None


def is_space(letter: str | None) -> bool:
    return letter in (*SPACE, _ANY_SPACE)


def by_names(where: str, shape: Shape, known: Sequence[str | None], expected: Expected) -> str:
    """The order of axes, given the `dimension_letter` of each. Those without one are settled by the usual order."""

    def possible(length: int, letter: str | None) -> list[str]:
        if length == 1 and letter not in ("n", "t", "c"):
            return [DROPPED]
        if letter == "t" and known.count("t") > 1:  # as in a forecast's start and its lead time
            return ["t", "n"]
        return [letter] if letter else ["n", "t", "c" if length < SMALLEST_GRID else _ANY_SPACE]

    found = []
    for letters in itertools.product(*map(possible, shape, known)):
        space = [letter for letter in letters if is_space(letter)]
        guessed = {letter for letter, given in zip(letters, known, strict=True) if given is None}
        repeats = any(letters.count(letter) > 1 for letter in ("t", *(guessed & {"n", "c"})))
        lacks_time = "t" not in letters and ("t" in known or (bool(guessed - {DROPPED}) and not expected.dims))
        if 1 <= len(space) <= len(SPACE) and not (lacks_time or repeats):
            ranks = sorted(range(len(space)), key=lambda place: 0 if _ANY_SPACE in space else SPACE.index(space[place]))
            names = (SPACE[ranks.index(place)] for place in range(len(space)))
            found.append("".join(next(names) if is_space(letter) else letter for letter in letters))
    found = _as_expected(found, shape, expected)
    usual = _orders(shape, _USUAL if known[0] != "t" else ("t{}", "tc{}", "t{}c"))
    return _the_only([order for order in found if order in usual] or found, where, shape)


# By the lengths of coordinates


def by_lengths(
    where: str, shape: Shape, lengths: Mapping[str, int], expected: Expected, *, has_starts: bool = False
) -> tuple[str, str] | None:
    """The order of axes in which these coordinates fit, and the reason. None if none of them fits any axis.

    Args:
        where: The array's name in messages.
        shape: Its shape.
        lengths: The length of each coordinate, by its letter. PDEBench lists one time more than it has snapshots.
        expected: What is expected of the array.
        has_starts: Whether another array has this shape less the last axis, as the initial fields of the FNO paper do.
    """
    spare = [length for letter, length in lengths.items() if letter != "t"]
    lengths = {letter: length for letter, length in lengths.items() if length in shape and length > 1} | (
        {"t": times - 1}
        if (times := lengths.get("t", 0)) - 1 in shape and shape.count(times) <= spare.count(times)
        else {}
    )
    if not lengths:
        return None

    def fitting(patterns: Sequence[str]) -> list[str]:
        found = []
        for order in _orders(shape, patterns):
            space = [letter for letter in order if letter in SPACE]
            # Axes of equal lengths stay in their stored order, which is the first permutation.
            permuted = (
                order.translate(str.maketrans("".join(space), "".join(one))) for one in itertools.permutations(space)
            )
            found += [one for one in permuted if fits(one)][:1]
        complete = [one for one in found if set(one) & set(SPACE) <= lengths.keys()]
        return _as_expected(complete or found, shape, expected)

    def fits(order: str) -> bool:
        stated = all(letter in order and size(letter, order, shape) == length for letter, length in lengths.items())
        unstated = [size(letter, order, shape) for letter in SPACE if letter in order and letter not in lengths]
        channels = size("c", order, shape)
        return (
            stated
            and min(unstated, default=SMALLEST_GRID) >= smallest
            and (channels < SMALLEST_GRID or channels in expected.counts)
        )

    smallest = 2 if lengths.keys() == {"t"} else SMALLEST_GRID
    found, smallest = fitting(_USUAL), SMALLEST_GRID
    others = fitting(_OTHERS if "t" in lengths else (*_OTHERS, *_SNAPSHOTS))
    if found and lengths.keys() == {"t"} and len(found) == 1:
        found += [order for order in _square_rivals(found[0], shape, expected) if order in others]
    if not found:
        found = [order for order in others if "n" in order] if has_starts and len(others) > 1 else others
    if not found:
        return None
    stated = ", ".join(f"{length:,} for {letter}" for letter, length in sorted(lengths.items()))
    return _the_only(found, where, shape), f"its coordinates have the lengths {stated}"


# By the documented default


def by_default(where: str, shape: Shape, expected: Expected) -> str:
    """The order of the axes of an array that has neither names nor coordinates.

    That is (trajectories, snapshots, *grid), perhaps with channels before or after the grid, or else a single field. An
    ambiguous shape raises a `BareArrayError`.
    """
    try:
        return _default_order(where, shape, expected)
    except InputError as cause:
        error = BareArrayError(str(cause))
        error.shape = shape
        raise error from None


def _default_order(where: str, shape: Shape, expected: Expected) -> str:
    if len(shape) == (expected.dims or 1):
        return SPACE[: len(shape)]
    usual = [order for order in _orders(shape, _USUAL) if min(grid(order, shape)) > 1]
    counted = [
        one for one in usual if size("c", one, shape) in expected.counts and min(grid(one, shape)) >= SMALLEST_GRID
    ]
    if expected.dims:
        found = _as_expected(usual, shape, expected)
        if not any(len(grid(order, shape)) >= expected.dims for order in found):
            others = _orders(shape, ("t{}", "n{}", "c{}", "{}c", "tc{}", "t{}c", "{}"))
            others = [order for order in others if len(grid(order, shape)) >= expected.dims]
            if others := [order for order in others if size("c", order, shape) in expected.counts] or others:
                raise _unsettled(where, shape, "is not (trajectories, snapshots, *grid)", others)
    elif len(counted) == 1 and size("c", counted[0], shape) > 1:
        found = counted
    else:
        found = usual
    found = [order for order in found if size("c", order, shape) < SMALLEST_GRID] or found
    if len(shape) == 2:
        raise _unsettled(where, shape, "is not (trajectories, snapshots, *grid)", ["tx", "xt", "xy"])
    rivals = _square_rivals(found[0], shape, expected) if len(found) == 1 else []
    snapshot = [SPACE] if rivals and expected.dims and len(shape) == len(SPACE) else []
    return _the_only(found + rivals + snapshot, where, shape)


def _square_rivals(usual: str, shape: Shape, expected: Expected) -> list[str]:
    """Other orders of axes that would make the grid square or cubic, if the order `usual` does not.

    They make a shape ambiguous: (21, 64, 64) may be 21 trajectories in 1D, or 21 snapshots of one in 2D.
    """

    def is_square(order: str) -> bool:
        sizes = grid(order, shape)
        return len(sizes) > 1 and min(sizes) == max(sizes) >= SMALLEST_GRID

    if is_square(usual) or size("c", usual, shape) > 1:
        return []
    rivals = filter(is_square, _orders(shape, ("t{}", "n{}t", "{}tn")))
    return [order for order in rivals if len(grid(order, shape)) >= (expected.dims or 0)]


def _orders(shape: Shape, patterns: Sequence[str]) -> list[str]:
    every = [pattern.format(SPACE[:dims]) for pattern in patterns for dims in (1, 2, 3)]
    return [order for order in every if len(order) == len(shape)]


def _as_expected(orders: list[str], shape: Shape, expected: Expected) -> list[str]:
    """Narrow `orders` to those with the expected channels, and then dimension, unless that would leave none."""
    if expected.dims or max(expected.counts, default=1) > 1:
        orders = [order for order in orders if size("c", order, shape) in expected.counts] or orders
    return [order for order in orders if len(grid(order, shape)) == expected.dims] or orders


def _the_only(orders: list[str], where: str, shape: Shape) -> str:
    # It makes no difference what an axis of one point is called.
    distinct = {tuple(letter for letter, n in zip(one, shape, strict=True) if n > 1): one for one in reversed(orders)}
    if len(distinct) == 1:
        return orders[0]
    if orders:
        raise _unsettled(where, shape, "is ambiguous", orders)
    raise InputError(
        f"{where} has shape {shape}, which is not (trajectories, snapshots, *grid). If its axes are in another order, "
        f"name them with {AXES_OPTION}: n (trajectories), t, c (channels), x, y and z."
        + f" {_OR_A_SERIES}"
        * (where != IN_MEMORY)
    )


def _unsettled(where: str, shape: Shape, problem: str, orders: Sequence[str]) -> InputError:
    names = {"n": "trajectories", "t": "snapshots", "c": "channels"}
    lines = []
    for order in dict.fromkeys(orders):
        counts = [f"{size(letter, order, shape)} {name}" for letter, name in names.items() if letter in order]
        points = " x ".join(map(str, grid(order, shape)))
        lines.append(f"\n  {order.replace(DROPPED, 'c')}: {', '.join(counts) or 'one field'}, on a grid of {points}")
    series = f"\n{_OR_A_SERIES}" if len(shape) in (2, 3) and where != IN_MEMORY else ""
    option = f'`axes`, as in axes="{orders[0].replace(DROPPED, "c")}"' if where == IN_MEMORY else AXES_OPTION
    return InputError(f"{where} has shape {shape}, which {problem}. Settle it with {option}:{''.join(lines)}{series}")
