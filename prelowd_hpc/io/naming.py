"""From the arrays of one file to fields on `sample`, `time`, `x`, `y` and `z`: which are fields, and on which axes."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from prelowd_hpc.errors import InputError
from prelowd_hpc.io import axes, lazy
from prelowd_hpc.io.axes import AXES_OPTION, DROPPED, SMALLEST_GRID, SPACE, Expected, Shape
from prelowd_hpc.io.formats.containers import REVERSED, is_unnamed, text
from prelowd_hpc.numerics.domain import default_names
from prelowd_hpc.settings.validation import did_you_mean

DIMS = {"n": "sample", "t": "time", "x": "x", "y": "y", "z": "z"}
FIELDS_OPTION = "--fields (in Python and in a study: `fields`)"

_PDEBENCH_FLOW = ("density", "pressure", "Vx", "Vy", "Vz")
_KEPT_ATTRIBUTES = ("units", "long_name", "standard_name", "calendar", "positive", "component_of")
_NEGLIGIBLE = 1e-4  # of the real part's size: an imaginary part below it is what an inverse FFT left behind
_LARGEST_MESH = 2**24  # values, of an array that may be a coordinate repeated over the other axes


@dataclass(frozen=True)
class FileOptions:
    """The options of `read` that bear on a single file."""

    fields: tuple[str, ...] = ()
    axes: str | None = None
    expected: Expected = dataclasses.field(default_factory=Expected)
    parameters: Mapping[str, float] = dataclasses.field(default_factory=dict)
    uneven_times: bool = False
    keeps_inputs: bool = False  # whether every variable without time or space is a static field or a parameter


@dataclass(frozen=True)
class _Coordinate:
    name: str
    variable: xr.Variable  # a vector, or for times perhaps a row for each trajectory
    mesh: tuple[Shape, int] | None = None  # if it was stored repeated: in which shape, and along which axis it runs


def named(where: str, file: xr.Dataset, request: FileOptions) -> xr.Dataset:
    """The file's fields in the form that `read` returns. `where` names the file in messages."""
    arrays = {str(name): variable.to_base_variable() for name, variable in file.variables.items()}
    wanted_inputs = dict.fromkeys([*request.expected.inputs, *request.parameters, *file.encoding.get("static", ())])
    inputs = _inputs(file, arrays, list(wanted_inputs), request.parameters)
    chosen = [_array_called(where, one, arrays, file) for one in request.fields if one not in inputs]
    is_ours = "layout" in file.attrs  # it was read before, so that a variable called z is a field
    loose = {name: one for name, one in arrays.items() if name not in (*chosen, *inputs) and not is_ours}
    coordinates = _coordinates_among(loose)
    if (clock := coordinates.get("t")) and _short(clock.name) == "T" and not chosen:
        # No field varies along it, so it is a temperature.
        rest = [one for name, one in loose.items() if name not in {known.name for known in coordinates.values()}]
        if not any(
            one.size > clock.variable.size and clock.variable.shape[-1] in (*one.shape, *np.add(one.shape, 1))
            for one in rest
        ):
            coordinates = _coordinates_among({name: one for name, one in loose.items() if name != clock.name})
    spent = {*map(str, file.dims), *map(str, file.coords), *(one.name for one in coordinates.values())}
    spent |= {name for name in arrays if name in inputs or name.rpartition("/")[2] in inputs}
    others = {name: one for name, one in arrays.items() if name not in spent}
    naming = _Naming(where, file, arrays, coordinates, request)
    fields = [name for name in chosen if name] or naming.default_fields(others)
    for name in fields:
        _check_numeric(where, name, arrays[name])

    main = naming.main_field(fields)
    order, reason = naming.order_of(main, fields)
    sizes = {DIMS[letter]: axes.size(letter, order, arrays[main].shape) for letter in order if letter in DIMS}
    if request.keeps_inputs and not request.fields:
        own = [name for name, one in others.items() if name not in fields and naming.is_input(one, main)]
        inputs = {name: arrays[name] for name in own} | inputs

    variables: dict[str, xr.Variable] = {}
    vectors, short = [], _short_names(fields)
    short |= {path: f"{name}_field" for path, name in short.items() if name in (*sizes, "sample", "time")}
    for name in fields:
        letters = naming.order_like(name, main, order)
        is_vector = naming.is_vector(name, main, letters)
        channels = _channels(short[name], arrays[name], letters, file, is_vector=is_vector, is_alone=len(fields) == 1)
        _check_fits(where, name, main, arrays, next(iter(channels.values())), sizes)
        vectors += [list(channels)] if is_vector else []
        variables |= {part: one for key, channel in channels.items() for part, one in _real_parts(key, channel).items()}
    for name, array in inputs.items():
        _check_numeric(where, name, array)
        variables[name] = _renamed(array, naming.order_of_input(name, array, main, order), {})
    if is_ours and not request.fields:
        variables = {name: variables[name] for name in (*arrays, *variables) if name in variables}

    coords, source_dims = naming.coordinates_of(main, order)
    attrs = _plain_attributes(file.attrs)
    vectors = [vector for vector in vectors if set(vector) <= variables.keys()]
    if vectors:
        attrs["vectors"] = "; ".join(" ".join(vector) for vector in vectors)
    if source_dims:
        attrs["source_dims"] = " ".join(f"{dim}={'_'.join(name.split())}" for dim, name in source_dims.items())
    if source_dims or "layout" not in attrs:
        kind = f"{file.encoding['format']}: " if "format" in file.encoding else ""
        attrs["layout"] = f"{kind}{short[main]} is read as {order.replace(DROPPED, 'c')}, because {reason}"
    dataset = xr.Dataset(variables, coords, attrs)
    dataset.encoding = {"continued": file.encoding.get("continued", False), "static": file.encoding.get("static", [])}
    return dataset


class _Naming:
    """Works out which arrays of one file are fields, and the order of their axes. `axes` defines the letters."""

    def __init__(
        self,
        where: str,
        file: xr.Dataset,
        arrays: dict[str, xr.Variable],
        coordinates: dict[str, _Coordinate],
        request: FileOptions,
    ) -> None:
        self.where, self.file, self.arrays, self.coordinates, self.request = where, file, arrays, coordinates, request
        self.lengths = {letter: one.variable.shape[-1] for letter, one in coordinates.items()}

    def letters(self, array: xr.Variable) -> list[str | None]:
        """The letter that the name of each of the array's dimensions implies, or None where it implies none."""
        stored_order = self.request.expected.stored_order
        return [
            None if is_unnamed(dim) else axes.dimension_letter(dim, self.arrays.get(dim), stored_order=stored_order)
            for dim in map(str, array.dims)
        ]

    def default_fields(self, candidates: dict[str, xr.Variable]) -> list[str]:
        """The arrays to read if the user names none."""
        expected, where = self.request.expected, self.where
        if listed := [name for name in self.file.encoding.get("fields", ()) if name in candidates]:
            return listed
        candidates = {name: one for name, one in candidates.items() if not name.endswith(("_bnds", "_bounds"))}
        if len(candidates) > 1:
            candidates = {name: one for name, one in candidates.items() if one.dtype.kind in "fiuc"}
        shapes = {name: one.shape for name, one in candidates.items()}
        labelled = self._on_the_whole_grid(candidates)
        matching = [name for name, shape in shapes.items() if self._spans_the_coordinates(shape)]
        matrices = [name for name, shape in shapes.items() if sum(length > 1 for length in shape) > 1]
        large = labelled or [name for name in shapes if len(shapes[name]) > 2] or matching or matrices or list(shapes)
        if len(large) == 1:
            return large
        is_flow = bool(large) and set(large) <= set(_PDEBENCH_FLOW)
        known = [name for name in expected.names if name in large]
        if known and (
            len(known) in (len(large), len(expected.names)) or (len(known) in expected.counts and not is_flow)
        ):
            return known
        if is_flow and not self.request.keeps_inputs:
            return [name for name in _PDEBENCH_FLOW if name in large]
        if labelled:
            return labelled
        longest = max((shapes[name] for name in large), key=len, default=())
        whole = [name for name in large if shapes[name] == longest]
        lacking = {_lacking(shapes[name], longest) for name in large if name not in whole}
        if len(lacking) == 1 and (place := lacking.pop()):
            if self._is_time(longest, place) and len(whole) == 1:  # the others are its initial fields
                return whole
            if not self._is_time(longest, place) and longest[place] < SMALLEST_GRID:  # scalars, then vectors
                return [*(name for name in large if name not in whole), *whole]
        if large and set(large) <= set(matching) and large == whole:
            return large
        held = ", ".join(f"{name} {shapes[name]}" for name in large[:20]) or "no arrays"
        raise InputError(f"{where} holds {held}. Name those to read as channels with {FIELDS_OPTION}.")

    def _on_the_whole_grid(self, candidates: dict[str, xr.Variable]) -> list[str]:
        """Among the arrays with named dimensions, pick those that have the most space dimensions.

        If any array has both time and space, only such arrays compete.
        """
        letters = {name: self.letters(one) for name, one in candidates.items()}
        extents = {
            name: (
                "t" in own and len(own) > 1 + own.count("n"),
                sum(
                    length > 1 and (axes.is_space(letter) or (not letter and length >= SMALLEST_GRID))
                    for letter, length in zip(own, candidates[name].shape, strict=True)
                ),
            )
            for name, own in letters.items()
            if any(own)
        }
        timed = {name: extent for name, extent in extents.items() if extent[0] and extent[1]} or extents
        most = max(timed.values(), key=lambda extent: extent[::-1], default=(False, 0))
        return [name for name, extent in timed.items() if extent == most and any(extent)]

    def _spans_the_coordinates(self, shape: Shape) -> bool:
        return bool(self.lengths) and not collections.Counter(self.lengths.values()) - collections.Counter(shape)

    def _is_time(self, shape: Shape, place: int) -> bool:
        return shape[place] == self.lengths["t"] if "t" in self.lengths else shape[place] > len(SPACE) or place == 1

    def is_input(self, array: xr.Variable, main: str) -> bool:
        """Whether it is a static field or a parameter: on some of the main field's dimensions, and not on time."""
        letters, whole = self.letters(array), self.letters(self.arrays[main])
        fits = set(array.dims) <= set(self.arrays[main].dims) and array.dtype.kind in "fiub" and "t" not in letters
        is_stated = array.ndim > 0 or not {"grid_mapping_name", "crs_wkt"} & array.attrs.keys()
        return fits and is_stated and sum(map(axes.is_space, letters)) in (0, sum(map(axes.is_space, whole)))

    def main_field(self, fields: list[str]) -> str:
        """The field whose axes the others' follow from: a scalar that varies in time, if there is one."""
        shapes = {name: self.arrays[name].shape for name in fields}
        if letters := self.request.axes:
            return next((name for name in fields if len(shapes[name]) == len(letters)), fields[0])
        if timed := [name for name in fields if "t" in self.letters(self.arrays[name])]:
            return min(timed, key=lambda name: (not {"n"} & set(self.letters(self.arrays[name])), len(shapes[name])))
        longest = max(shapes.values(), key=len)
        for name in fields:
            if (place := _lacking(shapes[name], longest)) and not self._is_time(longest, place):
                return name
        return next(name for name in fields if shapes[name] == longest)

    def order_of(self, main: str, fields: list[str]) -> tuple[str, str]:
        """The letters of the main field's axes, and why."""
        array, where, expected = self.arrays[main], self.where, self.request.expected
        if letters := self.request.axes:
            if len(letters) != array.ndim:
                raise InputError(
                    f"{where} has shape {array.shape}, which does not fit the axes {letters}. "
                    f"Give one letter per axis with {AXES_OPTION}."
                )
            return letters, "you named the axes so"
        is_alike = all(self.arrays[name].shape == array.shape for name in fields)
        each = tuple(count // len(fields) if is_alike else 1 for count in expected.counts)
        expected = dataclasses.replace(expected, counts=each)
        if any(known := self.letters(array)):
            names = ", ".join("?" if is_unnamed(dim) else _short(str(dim)) for dim in array.dims)
            return axes.by_names(
                f"{where} ({names})", array.shape, known, expected
            ), f"its dimensions are called {names}"
        meshes = {
            one.mesh[1]: letter for letter, one in self.coordinates.items() if one.mesh and one.mesh[0] == array.shape
        }
        if len(meshes) == array.ndim:
            return "".join(meshes[axis] for axis in range(array.ndim)), "its coordinates are stored in its shape"
        step = -1 if REVERSED in array.attrs else 1
        shape = array.shape[::step]
        has_starts = any(one.shape[::step] == shape[:-1] for one in self.arrays.values())
        lengths = dict(self.lengths)
        if "t-coordinate" in self.arrays and lengths.get("t", 0) - 1 in shape[-len(lengths) :][:1]:
            lengths["t"] -= 1  # PDEBench lists one time more than it has snapshots
        try:
            found = axes.by_lengths(where, shape, lengths, expected, has_starts=has_starts)
        except InputError:
            if step == 1:
                raise
            found = None  # the question would list letters in the reverse of the order that `axes` takes
        stated = [one for letter, one in self.coordinates.items() if letter != "t" and one.name.endswith("-coordinate")]
        if any(one.variable.size not in shape for one in stated):
            raise InputError(
                f"{where} has shape {shape}, which does not have the lengths of its coordinates, "
                f"{tuple(one.variable.size for one in stated)}. Name its axes with {AXES_OPTION}."
            )
        if found:
            return found[0][::step], found[1]
        if step == -1:
            raise InputError(
                f"{where} has shape {array.shape}: MATLAB stores axes in reverse. "
                f"Name them in this order with {AXES_OPTION}."
            )
        return axes.by_default(where, shape, expected), axes.BY_DEFAULT

    def order_like(self, name: str, main: str, order: str) -> str:
        """The letters of another field: the main field's, perhaps with components or without time."""
        array, theirs = self.arrays[name], self.arrays[main]
        if name == main:
            return order
        if not any(map(is_unnamed, theirs.dims)) and set(array.dims) & set(theirs.dims):
            own = dict(zip(theirs.dims, order, strict=True))
            if all(
                dim in own or letter in (None, "c") for dim, letter in zip(array.dims, self.letters(array), strict=True)
            ):
                return "".join(own.get(dim, "c") for dim in array.dims)
        if (place := _lacking(theirs.shape, array.shape)) and "c" not in order:
            return order[:place] + "c" + order[place:]
        sizes = dict(zip(order, theirs.shape, strict=True))
        for letters in (order, order.replace("c", ""), order.replace("t", "")):
            if len(letters) == array.ndim and all(
                length == sizes[letter] or letter == "c" for letter, length in zip(letters, array.shape, strict=True)
            ):
                return letters
        raise _ragged(self.where, name, main, self.arrays)

    def is_vector(self, name: str, main: str, letters: str) -> bool:
        """Whether an array is a vector: its format says so, or unlike the main field it has a component per axis."""
        array, dims = self.arrays[name], sum(letter in SPACE for letter in letters)
        if "format" in self.file.encoding:
            return bool(array.encoding.get("vector"))
        return array.shape != self.arrays[main].shape and axes.size("c", letters, array.shape) == dims > 1

    def order_of_input(self, name: str, array: xr.Variable, main: str, order: str) -> str:
        """The letters of a parameter or a static field."""
        field = self.arrays[main]
        own = dict(zip(field.dims, order, strict=True))
        if set(array.dims) <= own.keys():
            return "".join(own[dim] for dim in array.dims)
        count = axes.size("n", order, field.shape)
        if array.size in (1, count) and max(array.shape) == array.size:
            return "".join("n" if length > 1 else DROPPED for length in array.shape)
        space = "".join(letter for letter in order if letter in SPACE)
        for letters in (space, "n" + space, order.replace("c", ""), re.sub("[ct]", "", order)):
            if tuple(axes.size(letter, order, field.shape) for letter in letters) == array.shape:
                return letters if "n" in order else letters.replace("n", DROPPED)
        grid = tuple(axes.size(letter, order, field.shape) for letter in space)
        if len(grid) == 1 and array.size == max(array.shape) == grid[0]:  # MATLAB has no vectors, only rows
            return "".join("x" if length > 1 else DROPPED for length in array.shape)
        by_components = f" Name a vector's components one by one: {name}_x, {name}_y."
        raise InputError(
            f"{self.where}: {name} has shape {array.shape}. A parameter is one number, or one for each of the {count} "
            f"trajectories; a static field is {grid}, or {(count, *grid)}."
            + (by_components if array.shape[-1] == len(space) > 1 else "")
        )

    def coordinates_of(self, main: str, order: str) -> tuple[dict[str, xr.Variable], dict[str, str]]:
        """The coordinates that the file states, and the file's names for the dimensions where they are not ours."""
        field, coords, names = self.arrays[main], {}, {}
        for letter, dim, length in zip(order, map(str, field.dims), field.shape, strict=True):
            if letter not in DIMS or order.count(letter) > 1:
                continue
            ours, stated = DIMS[letter], None
            if dim in self.arrays and self.arrays[dim].dims == (dim,):
                stated = _Coordinate(dim, self.arrays[dim])
            elif (found := self.coordinates.get(letter)) and found.variable.shape[-1] - length in (0, letter == "t"):
                stated = found
            elif found and letter in SPACE and found.variable.shape == (length + 1,):  # the edges of the cells
                stated = _Coordinate(found.name, (found.variable[1:] + found.variable[:-1]) / 2)
                stated.variable.attrs = found.variable.attrs
            names[ours] = _short(stated.name if stated and is_unnamed(dim) else ours if is_unnamed(dim) else dim)
            if stated and (coordinate := self._vector(stated.variable, ours, length)) is not None:
                coords[ours] = coordinate
        clocks = [one for name, one in self.arrays.items() if axes.coordinate_letter(name) == "t" and one.size == 1]
        if (
            "t" not in order
            and clocks
            and (time := self._vector(lazy.renamed(clocks[0].squeeze(), ()).set_dims("time"), "time", 1)) is not None
        ):
            coords["time"] = time[0]
        return coords, {ours: name for ours, name in names.items() if name != ours and not name.endswith("-coordinate")}

    def _vector(self, stated: xr.Variable, dim: str, length: int) -> xr.Variable | None:
        stated = stated.compute()
        if stated.dtype.kind in "mMO" and dim == "time":  # dates become numbers, with their units
            stated = xr.conventions.encode_cf_variable(xr.Variable(stated.dims, stated.values, _plain(stated.attrs)))
        if stated.dtype.kind not in "fiu" and dim != "sample":
            return None
        if stated.ndim > 1 and self.request.uneven_times and dim == "time":
            stated = stated[0]
        try:
            values = axes.shared_vector(stated) if stated.ndim > 1 else stated.values
        except InputError as error:
            raise InputError(f"{self.where}: {error}") from None
        return xr.Variable(dim, values[:length], _plain(stated.attrs))


def _coordinates_among(arrays: Mapping[str, xr.Variable]) -> dict[str, _Coordinate]:
    """Arrays called like x or t, by letter: rows, columns, the output of `meshgrid`, or a row for each trajectory."""
    found: dict[str, _Coordinate] = {}
    for name, array in sorted(arrays.items(), key=lambda item: (not item[0].endswith("-coordinate"), item[1].size < 2)):
        letter = axes.coordinate_letter(name)
        if not letter or letter in found or array.dtype.kind not in "fiumM" or not 1 < array.size <= _LARGEST_MESH:
            continue
        along = {axes.dimension_letter(dim) for dim in map(str, array.dims) if not is_unnamed(dim)} - {None, "n"}
        if along and letter not in along and (letter == "t" or along & set(SPACE)):
            continue  # a field, such as a temperature T(x) or a height z(x, y)
        if (squeezed := array.squeeze()).ndim == 1:
            found[letter] = _Coordinate(name, squeezed)
            continue
        values = array.values
        varying = [axis for axis in range(array.ndim) if (values != values.take([0], axis)).any()]
        if len(varying) == 1:
            line = array[tuple(slice(None) if axis in varying else 0 for axis in range(array.ndim))]
            found[letter] = _Coordinate(name, line, (array.shape, varying[0]))
        elif letter == "t" and array.ndim == 2 and any(one.ndim > 2 for one in arrays.values()):
            found[letter] = _Coordinate(name, array)
    return found


def _inputs(
    file: xr.Dataset, arrays: Mapping[str, xr.Variable], names: Sequence[str], given: Mapping[str, float]
) -> dict[str, xr.Variable]:
    """Those of the names that are given a value, or that the file has as an array, a component or an attribute."""
    found = {}
    for name in names:
        vector, _, axis = name.rpartition("_")
        if name in given:
            found[name] = xr.Variable((), float(given[name]))
        elif paths := [path for path in arrays if name in (path, _short(path))]:
            found[name] = arrays[name if name in arrays else paths[0]]
        elif name in file.attrs:
            values = np.squeeze(file.attrs[name])
            found[name] = xr.Variable([f"?{place}" for place in range(values.ndim)], values)
        elif vector in arrays and axis in tuple(SPACE) and arrays[vector].ndim > 1:
            found[name] = arrays[vector][..., SPACE.index(axis)]
    return found


def _array_called(where: str, field: str, arrays: Mapping[str, xr.Variable], file: xr.Dataset) -> str:
    """The array that the user means, by its path or the last part of that. "" stands for the file's default fields."""
    name = field.strip("/")
    if name == file.encoding.get("whole") and name not in arrays:
        return ""
    if name in arrays:
        return name
    if (
        len(paths := [path for path in arrays if _short(path) == _short(name) and ("/" not in name or "/" not in path)])
        == 1
    ):
        return paths[0]
    raise InputError(f"{where} has no field {name!r}. {did_you_mean(name, arrays)}")


def _short(path: str) -> str:
    return path.rpartition("/")[2]


def _short_names(paths: Sequence[str]) -> dict[str, str]:
    """Map each array's path to a name: its last part, unless two would be alike. Slashes and spaces become _."""
    is_distinct = len(set(map(_short, paths))) == len(paths) and not any(_short(path).isdecimal() for path in paths)
    return {path: re.sub(r"[/\s;]+", "_", _short(path) if is_distinct else path) for path in paths}


def _lacking(shorter: Shape, longer: Shape) -> int | None:
    """The index of the axis, other than the first, that `longer` has and `shorter` lacks. None if there is none."""
    places = [axis for axis in range(1, len(longer)) if longer[:axis] + longer[axis + 1 :] == shorter]
    return places[-1] if places else None


def _renamed(array: xr.Variable, letters: str, channel: Mapping[int, int]) -> xr.Variable:
    """Select one channel of an array, on the dimensions of `read`. Several axes of trajectories become one."""
    outer = [place for place, letter in enumerate(letters) if letter == "n"][:-1]
    fixed = {place: channel.get(place, 0) for place, letter in enumerate(letters) if letter not in DIMS}
    dims = [DIMS[letter] for place, letter in enumerate(letters) if place not in (*outer, *fixed)]
    parts = []
    for indices in itertools.product(*(range(array.shape[place]) for place in outer)):
        at = fixed | dict(zip(outer, indices, strict=True))
        parts.append(lazy.renamed(array[tuple(at.get(place, slice(None)) for place in range(array.ndim))], dims))
    variable = lazy.concatenated(parts, "sample") if outer else parts[0]
    variable.attrs, variable.encoding = _plain(array.attrs), {}
    return lazy.mapped(variable, np.asarray, np.uint8) if variable.dtype.kind == "b" else variable


def _channels(
    name: str, array: xr.Variable, letters: str, file: xr.Dataset, *, is_vector: bool, is_alone: bool
) -> dict[str, xr.Variable]:
    """A variable for each of the array's components."""
    places = [place for place, letter in enumerate(letters) if letter == "c"]
    indices = list(itertools.product(*(range(array.shape[place]) for place in places)))
    parts = [_renamed(array, letters, dict(zip(places, at, strict=True))) for at in indices]
    dim = str(array.dims[places[0]]) if len(places) == 1 else "?"
    labels = file[dim].values if dim in file.variables and file[dim].dtype.kind in "OUS" else None
    if is_vector:
        names = [f"{name}_{axis}" for axis in SPACE[: len(parts)]]
    elif len(parts) == 1:
        names = [name]
    elif is_alone:
        names = list(default_names(len(parts)) if labels is None else _short_names(list(map(text, labels))).values())
    else:
        names = [f"{name}{number}" for number in range(len(parts))]
    for number, part in enumerate(parts if not is_unnamed(dim) and "format" not in file.encoding else ()):
        # The array, its dimension of components, the index along that, and how many dimensions follow it.
        part.attrs["component_of"] = f"{name} {'_'.join(_short(dim).split())} {number} {array.ndim - 1 - places[0]}"
    return dict(zip(names, parts, strict=True))


def _real_parts(name: str, variable: xr.Variable) -> dict[str, xr.Variable]:
    """A complex field is its real part if the imaginary one is negligible, and otherwise two fields."""
    if variable.dtype.kind != "c":
        return {name: variable}
    sizes = [[np.abs(np.nan_to_num(part)).max() for part in (one.real, one.imag)] for one in lazy.blocks(variable)]
    real_size, imaginary_size = np.max(sizes, axis=0)
    real, imaginary = (lazy.mapped(variable, part, np.finfo(variable.dtype).dtype) for part in (np.real, np.imag))
    return {name: real} if imaginary_size <= _NEGLIGIBLE * real_size else {f"{name}_re": real, f"{name}_im": imaginary}


def _check_numeric(where: str, name: str, array: xr.Variable) -> None:
    if array.dtype.hasobject:
        raise InputError(
            f"{where} is an object array, as NumPy makes from trajectories of unequal shapes. Loading it would run "
            "pickled code, so it is refused. Cut the trajectories to one shape and save np.stack of them."
        )
    if array.dtype.kind not in "fiucb":
        raise InputError(f"{where}: {name} holds {array.dtype}. Save it as numbers.")
    if 0 in array.shape:
        raise InputError(f"{where} is empty: {name} has shape {array.shape}.")


def _check_fits(
    where: str, name: str, main: str, arrays: Mapping[str, xr.Variable], channel: xr.Variable, sizes: Mapping[str, int]
) -> None:
    """Refuse a channel unless it has the main field's sizes, and either all of its space dimensions or none."""
    space = {dim for dim in channel.dims if dim in tuple(SPACE)}
    if any(sizes.get(str(dim)) != length for dim, length in channel.sizes.items()) or space not in (
        set(),
        sizes.keys() & set(SPACE),
    ):
        raise _ragged(where, name, main, arrays)


def _ragged(where: str, name: str, main: str, arrays: Mapping[str, xr.Variable]) -> InputError:
    return InputError(
        f"{where} is ragged: {name} has shape {arrays[name].shape}, and {main} {arrays[main].shape}. "
        f"Pick fields of one shape with {FIELDS_OPTION}."
    )


def _plain(attrs: Mapping[Any, Any]) -> dict[str, str]:
    return {key: text(attrs[key]) for key in _KEPT_ATTRIBUTES if key in attrs}


def _plain_attributes(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    """Keep the file's global attributes that are text or a number."""
    kept = {str(key): value for key, value in attrs.items() if isinstance(value, str | bytes | int | float | np.number)}
    return {
        key: text(value) if isinstance(value, bytes) else value
        for key, value in kept.items()
        if not key.startswith("_") and not isinstance(value, bool)
    }
