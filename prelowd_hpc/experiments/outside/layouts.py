"""Recognising a file's layout."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

from prelowd_hpc.errors import InputError
from prelowd_hpc.experiments.outside import dimensions, inputs, solvers
from prelowd_hpc.experiments.outside.axes import SMALLEST_GRID, SPACE
from prelowd_hpc.experiments.outside.layout import Coordinate, Layout, coordinate, pick, words_on
from prelowd_hpc.experiments.outside.opened import Array, Opened, picked
from prelowd_hpc.experiments.outside.ordering import Order, count_of_times, order_of, times_in
from prelowd_hpc.experiments.outside.stack import Stack, Variable, check_numeric
from prelowd_hpc.experiments.study.files import Files

_FLOW_FIELDS = ("density", "pressure", "Vx", "Vy", "Vz")
_INCOMPRESSIBLE = ("velocity", "particles")
_FIELDS_OPTION = "--fields (in a study: `fields`)"


def recognise(file: Opened, reading: Files, wanted: tuple[int, int] | None, given: Mapping[str, float]) -> Layout:
    """`wanted` is a model's (dimensions, channels), and `given` has values for inputs that the file may lack."""
    found = inputs.find(file, reading.inputs, given)
    rest = dataclasses.replace(file, arrays={name: array for name, array in file.arrays.items() if name not in found})
    fields = tuple(name for name in reading.fields if name not in found)
    reading = reading.model_copy(update={"fields": fields, "counts": [count - len(found) for count in reading.counts]})
    layout = solvers.recognised(rest, reading) or _of_arrays(
        rest, reading, wanted and (wanted[0], wanted[1] - len(found))
    )
    return with_inputs(layout, found, file.dimensions)


def with_inputs(layout: Layout, found: Mapping[str, Array], named: Mapping[str, tuple[str, ...]]) -> Layout:
    starts = [0, *itertools.accumulate(stack.sizes["n"] for stack in layout.stacks)]
    stacks = [
        inputs.with_inputs(stack, found, named, starts[-1], at)
        for stack, at in zip(layout.stacks, starts, strict=False)
    ]
    return dataclasses.replace(layout, stacks=stacks)


def _of_arrays(file: Opened, reading: Files, wanted: tuple[int, int] | None) -> Layout:
    names = pick(file, file.arrays, reading.fields) or _obvious(file, reading.names)
    for name in names:
        check_numeric(str(file.path), file.arrays[name])
    if _is_incompressible(file) and not reading.axes:
        main, order = "velocity", Order("ntxyc", "PDEBench stores them so", "PDEBench, incompressible")
    else:
        main = _main(file, names, reading.axes)
        alike = all(file.arrays[name].shape == file.arrays[main].shape for name in names)
        each = (wanted[0], wanted[1] // len(names) if alike else 1) if wanted else None
        order = order_of(file, main, reading, each, [count // len(names) for count in reading.counts])
    fields = [_like(file, name, main, order.letters) for name in names]
    stacks = [_stack(file, own) for own in zip(*map(_by_trajectories, fields), strict=False)]
    if len({len(_by_trajectories(field)) for field in fields}) > 1:
        raise InputError(f"{file.path} has fields with unlike axes. Pick some of one shape with {_FIELDS_OPTION}.")
    return Layout(order.layout, order.reason, stacks, _coordinates(file, main, order.letters))


def _is_incompressible(file: Opened) -> bool:
    return all(name in file.arrays and len(file.arrays[name].shape) == 5 for name in _INCOMPRESSIBLE)


def _obvious(file: Opened, names: Sequence[str]) -> list[str]:
    """The arrays that can hold trajectories, those that are called like channels, or a known layout's fields."""
    timed = [name for name, own in file.dimensions.items() if len(own) > 1 and "t" in map(dimensions.letter_of, own)]
    timed = [name for name in timed if name in file.arrays and not name.endswith(("_bnds", "_bounds"))]
    large = [name for name, array in file.arrays.items() if len(array.shape) > 2] or timed or list(file.arrays)
    if len(large) == 1:
        return large
    named = [name for name in names if name in large]
    if named and (len(named) == len(large) or not set(large) <= set(_FLOW_FIELDS)):
        return named
    if large and set(large) <= set(_FLOW_FIELDS):
        return [name for name in _FLOW_FIELDS if name in large]
    if _is_incompressible(file):
        return list(_INCOMPRESSIBLE)
    if timed:
        return [name for name in large if name in timed]
    longest = max((file.arrays[name].shape for name in large), key=len, default=())
    whole = [name for name in large if file.arrays[name].shape == longest]
    lacking = [_lacking(file.arrays[name].shape, longest) for name in large if name not in whole]
    if lacking and None not in lacking and len(set(lacking)) == 1:
        size = longest[lacking[0] or 0]
        if _is_time(size, lacking[0], file) and len(whole) == 1:  # the others are its starts
            return whole
        if not _is_time(size, lacking[0], file) and size < SMALLEST_GRID:  # scalars, then vectors
            return [*(name for name in large if name not in whole), *whole]
    listed = ", ".join(f"{name} {file.arrays[name].shape}" for name in large[:20]) or "no arrays"
    raise InputError(f"{file.path} holds {listed}. Name those to read as channels with {_FIELDS_OPTION}.")


def _lacking(shorter: tuple[int, ...], longer: tuple[int, ...]) -> int | None:
    """The place of the one axis that tells the shapes apart."""
    places = [axis for axis in range(1, len(longer)) if longer[:axis] + longer[axis + 1 :] == shorter]
    return places[-1] if places else None


def _is_time(size: int, place: int | None, file: Opened) -> bool:
    return size == count if (count := count_of_times(file)) else size > len(SPACE) or place == 1


def _main(file: Opened, names: list[str], letters: str | None) -> str:
    """The field whose axes the others' follow from: a scalar, if there is one that varies in time."""
    longest = max((file.arrays[name].shape for name in names), key=len)
    if letters:
        return next((name for name in names if len(file.arrays[name].shape) == len(letters)), names[0])
    for name in names:
        place = _lacking(file.arrays[name].shape, longest)
        if place and not _is_time(longest[place], place, file):
            return name
    return next(name for name in names if file.arrays[name].shape == longest)


def _like(file: Opened, name: str, main: str, letters: str) -> Variable:
    """With the main field's axes, in its own order if it names them; perhaps with components, or without time."""
    array, shape = file.arrays[name], file.arrays[main].shape
    own, theirs = file.dimensions.get(name, ()), file.dimensions.get(main, ())
    if len(letters) != len(shape):
        return Variable(name, array, letters)
    if own and all(own) and all(theirs) and len(set(own) - set(theirs)) <= (len(own) > len(theirs)) and theirs:
        letters = "".join(letters[theirs.index(one)] if one in theirs else "c" for one in own)
    elif (place := _lacking(shape, array.shape)) and "c" not in letters:
        letters = letters[:place] + "c" + letters[place:]
    elif len(array.shape) == len(shape) - 1:
        without = [letters.replace(one, "") for one in "ct" if one in letters]
        sizes = dict(zip(letters, shape, strict=True))
        fits = [
            one for one in without if all(n == sizes[a] or a == "c" for a, n in zip(one, array.shape, strict=False))
        ]
        letters = next(iter(fits), letters)
    dims = sum(axis in SPACE for axis in letters)
    field = Variable(name, array, letters, labels=own if all(own) else (), attributes=words_on(file, name))
    stands_out = array.shape != shape or _is_incompressible(file)  # else its channels may be anything
    return dataclasses.replace(
        field, is_vector=stands_out and len(letters) == len(array.shape) and field.size("c") == dims > 1
    )


def _by_trajectories(field: Variable) -> list[Variable]:
    """Without the axes that are dropped, and one for each index of those that count trajectories before the last."""
    if len(field.axes) != len(field.array.shape):
        return [field]
    fixed = [
        place
        for place, axis in enumerate(field.axes)
        if axis == "-" or (axis == "n" and "n" in field.axes[place + 1 :])
    ]
    axes = "".join(axis for place, axis in enumerate(field.axes) if place not in fixed)
    labels = tuple(label for place, label in enumerate(field.labels) if place not in fixed)
    return [
        dataclasses.replace(
            field, array=picked(field.array, dict(zip(fixed, at, strict=True))), axes=axes, labels=labels
        )
        for at in itertools.product(*(range(field.array.shape[place]) for place in fixed))
    ]


def _stack(file: Opened, fields: Sequence[Variable]) -> Stack:
    timed = [field for field in fields if "t" in field.axes]
    if len(timed) in (0, len(fields)):
        return Stack(str(file.path), list(fields))
    return Stack(str(file.path), list(fields), Stack(str(file.path), timed).sizes)


def _coordinates(file: Opened, main: str, letters: str) -> dict[str, Coordinate]:
    found = {
        axis: coordinate(file, f"{axis}-coordinate", axis) for axis in SPACE if f"{axis}-coordinate" in file.arrays
    }
    if times := times_in(file):
        found["t"] = coordinate(file, times, "time" if "-" in times else None)
    named = zip(letters, file.dimensions.get(main, ()), strict=False)
    return found | {
        axis: coordinate(file, name) for axis, name in named if name and (name in file.arrays or axis not in found)
    }
