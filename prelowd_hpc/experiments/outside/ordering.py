"""The order of one array's axes, from all that its file says."""

import math
from typing import NamedTuple

from prelowd_hpc.errors import InputError
from prelowd_hpc.experiments.outside import axes, dimensions, doubts
from prelowd_hpc.experiments.outside.axes import SPACE
from prelowd_hpc.experiments.outside.opened import Opened
from prelowd_hpc.experiments.study.files import Files

_TIMES = ("t-coordinate", "t", "time", "times")


class Order(NamedTuple):
    letters: str
    reason: str
    layout: str = "plain arrays"


def times_in(file: Opened) -> str | None:
    """The array that holds them, perhaps as a row for each trajectory."""
    listed = (name for name, array in file.arrays.items() if name.rpartition("/")[2].lower() in _TIMES and array.shape)
    return next((name for name in listed if len(file.arrays[name].shape) <= 2), None)


def count_of_times(file: Opened) -> int | None:
    shape = file.arrays[name].shape if (name := times_in(file)) else None
    return (shape[-1] if shape[-1] > 1 else shape[0]) if shape else None


def order_of(file: Opened, name: str, reading: Files, wanted: tuple[int, int] | None, counts: list[int]) -> Order:
    array, where = file.arrays[name], str(file.path)
    if reading.axes:
        return Order("t" * (reading.file_per_snapshot and "t" not in reading.axes) + reading.axes, "you named them")
    if not reading.as_stored and (named := _by_names(file, name, wanted, counts)):
        return named
    if "MATLAB_class" in file.attributes(name):
        raise InputError(
            f"{where} has shape {array.shape}: MATLAB stores axes in reverse. Name them with {axes.OPTION}."
        )
    if found := _by_coordinates(file, name):
        return found
    likely = axes.usual(array.shape, wanted, counts)
    if not reading.as_stored and (timed := _by_times(file, name, likely, wanted)):
        return Order(axes.the_only(timed, where, array.shape, wanted), f"`{times_in(file)}` has as many times")
    if len(likely) == 1 and not reading.as_stored:
        others = doubts.rivals(array, likely[0])
        likely += axes.fitting(others, array.shape, wanted) if wanted else others
    reason = "that is the usual order, and neither sizes nor values suggest another"
    return Order(axes.the_only(likely, where, array.shape, wanted), reason)


def _by_names(file: Opened, name: str, wanted: tuple[int, int] | None, counts: list[int]) -> Order | None:
    shape, names = file.arrays[name].shape, file.dimensions.get(name, ())
    known = [dimensions.letter_of(one, file.attributes(one) if one in file.arrays else {}) for one in names]
    if not any(known):
        return None
    found = dimensions.readings(shape, known, wanted)
    # Of unnamed axes beside a time that stands first, as in a file of one run, those that look like it are space.
    preferred = axes.usual(shape, wanted, counts) if known[0] != "t" else axes.orders(shape, "t{}", "tc{}", "t{}c")
    if not any(names[1:]) or known[0] != "t":
        found = [one for one in found if one in preferred] or found
    stated = ", ".join(one.rpartition("/")[2] or "?" for one in names)
    order = axes.the_only(found, f"{file.path} ({stated})", shape, wanted)
    return Order(order, f"the dimensions are called {stated}", "named dimensions")


def _by_coordinates(file: Opened, name: str) -> Order | None:
    if not (space := "".join(axis for axis in SPACE if f"{axis}-coordinate" in file.arrays)):
        return None
    shape = file.arrays[name].shape
    lengths = tuple(math.prod(file.arrays[f"{axis}-coordinate"].shape) for axis in space)
    if shape[-len(space) :] != lengths:
        raise InputError(
            f"{file.path} has shape {shape}, which does not end in the lengths of its coordinates, {lengths}. "
            f"Name its axes with {axes.OPTION}."
        )
    extra, reason = len(shape) - 2 - len(space), "it ends in the lengths of its coordinates"
    if name == "tensor" and extra == 1:
        return Order("nnt" + space, reason, "PDEBench, with a device axis")
    return Order("nt" + space, reason, "PreLowD" if name == "u" else "PDEBench") if extra == 0 else None


def _by_times(file: Opened, name: str, likely: list[str], wanted: tuple[int, int] | None) -> list[str]:
    """PDEBench lists one time more than it has snapshots."""
    shape, count = file.arrays[name].shape, count_of_times(file) or 0
    others = axes.unusual(shape, wanted)
    if {name, times_in(file)} == {"data", "times"}:  # as py-pde writes one run
        others = [one for one in others if one.startswith(("tc", "tx")) and not one.endswith("c")]

    def fit(orders: list[str], snapshots: int) -> list[str]:
        return [one for one in orders if "t" in one and axes.size("t", one, shape) == snapshots]

    usual = fit(likely, count) or fit(likely, count - 1)
    if len(usual) == 1:
        return usual + fit(doubts.rivals(file.arrays[name], usual[0]), count)
    found = usual or fit(others, count)
    return [one for one in found if "n" in one or len(found) == 1] if _has_start(file, shape) else found


def _has_start(file: Opened, shape: tuple[int, ...]) -> bool:
    """Whether another array holds the initial fields, as `a` does beside `u` in the FNO paper's files."""
    return any(array.shape == shape[:-1] for array in file.arrays.values())
