"""`read`: files, Datasets and arrays as one `xarray.Dataset` with named axes."""

import dataclasses
import glob
import itertools
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import NDArray

from prelowd_hpc.errors import InputError
from prelowd_hpc.io import lazy
from prelowd_hpc.io.axes import (
    IN_MEMORY,
    SPACE,
    Expected,
    are_equal_steps,
    coordinate_letter,
    dimension_letter,
)
from prelowd_hpc.io.formats import containers, solvers, tables
from prelowd_hpc.io.grid import Coordinate
from prelowd_hpc.io.naming import FileOptions, named
from prelowd_hpc.io.records import MANIFEST
from prelowd_hpc.numerics.domain import BOUNDARIES, checked_letters
from prelowd_hpc.settings.validation import did_you_mean

_IN_MEMORY_BYTES = 16 * 2**20  # data up to this size is loaded at once, so that its files may then change or go
_NUMBER = r"\d+(?:\.\d+)?"
_LABELLED = (xr.Dataset, xr.DataArray, pd.DataFrame)
_CF_ENCODING = {"scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned"}
_DROP_END_POINT = "--drop-end-point (in Python and in a study: `drop_end_point`)"

Names = str | Sequence[str]
Part = tuple[str, xr.Dataset]  # what one file holds, after its name in messages


def read(
    source: Any,
    *,
    fields: Names = (),
    axes: str | None = None,
    spacing: float | Sequence[float] | None = None,
    dt: float | None = None,
    boundaries: Any = None,
    vectors: Names | Sequence[Names] | None = None,
    inputs: Names = (),
    parameters: Mapping[str, float] | None = None,
    space_stride: int = 1,
    time_stride: int = 1,
    snapshots: slice | str | None = None,
    drop_end_point: bool = False,
    uneven_times: bool = False,
    file_per_snapshot: bool = False,
    expected: Expected | None = None,
) -> xr.Dataset:
    """Read solutions of a PDE, and name their axes and fields.

    Nothing is flipped, resampled or converted to other units. Large data stays in its files until it is used.

    Args:
        source: A path, a pattern such as "run*.nc" or a list of paths, whose trajectories follow each other; or an
            `xarray.Dataset`, a `DataArray`, a `DataFrame`, a list of those, an array or a tensor. Files are
            recognised by their content.
        fields: The arrays to read, in this order. By default all that vary in time and span the grid.
        axes: A letter for each axis of the arrays, as in "ntxyc": n for trajectories, t for time, c for channels, and
            x, y and z. It is needed where neither names nor the lengths of coordinates settle them, and the order is
            not (trajectories, snapshots, *grid).
        spacing: The distance between grid points, for all axes or for each. It replaces the source's coordinates.
        dt: The time between snapshots. Like `spacing`, it is the source's own, before any stride.
        boundaries: "periodic", "wall" (reflecting), "fixed" (Dirichlet) or "open", for all axes or for each.
            Values other than 0 are given as {"fixed": 300}, {"fixed": [0, 1]} or {"fixed": {"T": [0, 1]}}.
        vectors: The components of each vector in the order of the axes, as in [["hu", "hv"]].
        inputs: Static fields and parameters to read too, from arrays or attributes of these names.
        parameters: Values of parameters that the source lacks, as in {"nu": 0.01}.
        space_stride: Keep every n-th point on each axis.
        time_stride: Keep every n-th snapshot.
        snapshots: Keep only these, before the stride: a slice, or text such as ":50".
        drop_end_point: Leave out a last point that repeats the first.
        uneven_times: Take unequal time steps for equal.
        file_per_snapshot: Stack the files in time, by the numbers in their names.
        expected: What a model reads, to settle what the source leaves open.

    Returns:
        A Dataset with those of the dimensions `sample`, `time`, `x`, `y` and `z` that the data has, in the source's
        order, and a variable for each scalar field or component. One without `time` is a static field, and one
        without space a parameter. It has the coordinates that are stated, with their `units`. Its attributes
        `boundaries`, `fixed_values` and `vectors` hold what is stated of those, `source_dims` the source's names for
        the dimensions, and `layout` why the axes were taken so.

    Raises:
        InputError: If the source cannot be read, or if its fields or axes are ambiguous.
    """
    expected = expected or Expected(dims=len(spacing) if isinstance(spacing, Sequence) and spacing[1:] else None)
    expected = dataclasses.replace(expected, inputs=tuple(dict.fromkeys([*expected.inputs, *_names(inputs)])))
    letters = checked_letters(axes) if axes else None
    request = FileOptions(_names(fields), letters, expected, parameters or {}, uneven_times)
    if paths := paths_in(source):
        parts = _read_files(paths, request, file_per_snapshot)
    else:
        request = dataclasses.replace(request, keeps_inputs=True)
        parts = [(where, named(where, _as_dataset(one), request)) for where, one in _parts_in_memory(source)]
    for name in _names(inputs):
        if name not in parts[0][1]:
            raise InputError(
                f"{parts[0][0]} has no array or attribute {name!r}. `prelowd data inspect` lists its arrays."
            )

    dropped = _repeating_axes(parts[0][1]) if drop_end_point else []
    if drop_end_point and not dropped:
        raise InputError(f"{parts[0][0]} repeats its first point on no axis. Leave out {_DROP_END_POINT}.")
    kept = []
    for where, part in parts:
        part = _with_steps(where, part, spacing, dt).isel(dict.fromkeys(dropped, slice(-1)))
        part = _thinned_in_space(where, _thinned_in_time(where, part, snapshots, time_stride), space_stride)
        kept.append((where, _with_even_times(part) if uneven_times else part))
    dataset = _joined(kept, uneven_times)
    dataset.attrs = _with_boundaries(dataset, boundaries, dropped)
    dataset.attrs = _with_vectors(dataset, vectors)
    known = None if paths else getattr(source, "encoding", {}).get("parts")
    counts = [(where, part.sizes.get("sample", 1)) for where, part in kept]
    is_whole = known and sum(count for _, count in known) == counts[0][1]
    dataset.encoding = {"parts": known if is_whole else counts, "static": parts[0][1].encoding["static"]}
    return dataset.load() if paths and dataset.nbytes <= _IN_MEMORY_BYTES else dataset


def _names(given: Names) -> tuple[str, ...]:
    return tuple(name.strip() for name in given.split(",") if name.strip()) if isinstance(given, str) else tuple(given)


# Sources


def paths_in(source: Any) -> list[Path]:
    """The files that `source` names, or none if it is data in memory."""
    listed = source if isinstance(source, list | tuple) else [source]
    if not all(isinstance(one, str | os.PathLike) for one in listed):
        return []
    return [Path(path) for one in listed for path in matches(os.path.expanduser(one))]


def matches(pattern: str) -> list[str]:
    """The files of a pattern such as run*.h5, with run2 before run10; or the path itself."""
    path = Path(pattern)
    folder = next((place for place in path.parents if place.exists()), Path())
    found = [] if path.exists() else glob.glob(str(path.relative_to(folder)), root_dir=folder)
    return [str(folder / name) for name in sorted(found, key=_in_natural_order)] or [pattern]


def _in_natural_order(name: str | Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(name))


def _parts_in_memory(source: Any) -> list[tuple[str, Any]]:
    """A list of labelled data is read like a list of files. Any other list is one array."""
    if isinstance(source, list | tuple) and any(isinstance(one, _LABELLED) for one in source):
        return [(f"{IN_MEMORY}[{place}]", one) for place, one in enumerate(source)]
    return [(IN_MEMORY, source)]


def _as_dataset(source: Any) -> xr.Dataset:
    if isinstance(source, pd.DataFrame):
        if (table := tables.parse_table(IN_MEMORY, source.to_csv(index=any(source.index.names)))) is None:
            raise InputError("The DataFrame needs columns of numbers for the coordinates and fields, as x, t and u.")
        return table
    if isinstance(source, xr.Dataset):
        dataset = source.copy()
        # One that was opened with decode_cf=False still has these among its attributes.
        encoded = [name for name, one in dataset.variables.items() if one.attrs.keys() & _CF_ENCODING]
        dataset.update(containers.cf_decoded(xr.Dataset({name: dataset.variables[name] for name in encoded})))
        dataset.encoding = {}
        return dataset
    if isinstance(source, xr.DataArray):
        stated = {key: source.attrs[key] for key in ("boundaries", "fixed_values") if key in source.attrs}
        return _as_dataset(source.to_dataset(name=str(source.name or containers.NAMELESS)).assign_attrs(stated))
    arrays = source if isinstance(source, Mapping) else {containers.NAMELESS: source}
    variables = {}
    for name, array in arrays.items():
        try:
            values = containers.tensor_as_numpy(array) if hasattr(array, "detach") else np.asanyarray(array)
        except ValueError as error:
            raise InputError(f"The data is no array ({error}). Cut the trajectories to one shape.") from None
        if values.dtype.kind not in "fiucb":
            raise InputError(
                f"A {type(array).__name__} of {values.dtype} cannot be read. Give a path, an xarray Dataset or "
                "DataArray, or an array or tensor of numbers."
            )
        variables[name] = xr.Variable(containers.unnamed_dims(name, values.ndim), values)
    return xr.Dataset(variables)


def open_file(path: Path) -> xr.Dataset:
    """All arrays of one file, or of one folder that is a dataset, under the names that it gives them."""
    with containers.blaming(path):
        if frames := solvers.clawpack_frames(path):
            return solvers.open_clawpack(frames)
        if path.is_dir() and not containers.is_zarr(path):
            return solvers.open_shards(path)
        for opener in (containers.open_container, tables.open_table):
            if (file := opener(path)) is not None:
                return file
    raise InputError(
        f"{path} is not a NumPy or HDF5 file, nor one of NetCDF, Zarr, MATLAB or torch, nor a table with columns such "
        "as x, t and u. Save the array with numpy.save or xarray."
    )


def _read_files(paths: list[Path], request: FileOptions, file_per_snapshot: bool) -> list[Part]:
    files: Iterable[Part]
    imported = [path for path in paths if os.path.exists(path / MANIFEST)]
    if imported and (request.fields or request.axes or file_per_snapshot):
        raise InputError(f"{imported[0]} is imported already. Choose fields and axes when importing its files.")
    if all(frames := [[] if path.is_dir() else solvers.clawpack_frames(path) for path in paths]):
        runs = itertools.groupby(dict.fromkeys(frame for (frame,) in frames), lambda frame: frame.with_suffix(""))
        files = ((str(run), solvers.open_clawpack(list(own))) for run, own in runs)
    elif file_per_snapshot:
        letters = request.axes and ("" if "t" in request.axes else "t") + request.axes
        request = dataclasses.replace(request, axes=letters)
        files = ((str(run[0]), _stacked_in_time(run, request.uneven_times)) for run in _runs_among(paths))
    else:
        files = ((str(path), solvers.adapted(path, open_file(path), request.axes)) for path in paths)
    parts: list[Part] = []
    for where, file in files:
        part = named(where, file, dataclasses.replace(request, keeps_inputs="layout" in file.attrs))
        if parts and _continues(parts[-1][1], part):
            parts[-1] = parts[-1][0], _followed_in_time(parts[-1][1], part)
        else:
            parts.append((where, part))
    return parts


def _continues(earlier: xr.Dataset, later: xr.Dataset) -> bool:
    if not (earlier.encoding["continued"] and later.encoding["continued"]):
        return False
    is_alike = list(earlier) == list(later) and all(
        later.sizes[dim] == earlier.sizes[dim] for dim in _space_of(earlier)
    )
    return is_alike and bool(later["time"][0] > earlier["time"][-1])


def _followed_in_time(earlier: xr.Dataset, later: xr.Dataset) -> xr.Dataset:
    both = earlier.drop_dims("time").assign_coords(time=xr.concat([earlier["time"], later["time"]], "time"))
    both = both.assign(
        {name: lazy.concatenated([earlier[name].variable, later[name].variable], "time") for name in earlier}
    )
    both.encoding = earlier.encoding
    return both


# A file per snapshot


def _runs_among(paths: Sequence[Path]) -> list[list[Path]]:
    """Group snapshot files into trajectories: those whose paths differ only in the name's last number, sorted by it."""

    def run_of(path: Path) -> str:
        return _in_natural_order(path.parent / re.sub(rf"{_NUMBER}(?=\D*$)", "", path.stem))

    ordered = sorted(paths, key=lambda path: (run_of(path), _number_of(path)))
    return [list(run) for _, run in itertools.groupby(ordered, run_of)]


def _number_of(path: Path) -> float:
    if not (numbers := re.findall(_NUMBER, path.stem)):
        raise InputError(f"{path} has no number in its name, so its place among the snapshots is unknown. Rename it.")
    return float(numbers[-1])


def _stacked_in_time(paths: Sequence[Path], uneven_times: bool) -> xr.Dataset:
    """Arrays gain a first axis, of time. Coordinates are the first file's."""
    files = [open_file(path) for path in paths]
    files = [
        one.squeeze([dim for dim in map(str, one.dims) if one.sizes[dim] == 1 and dimension_letter(dim) == "t"])
        for one in files
    ]
    first = files[0]
    clocks = [
        str(name) for name, one in first.variables.items() if one.size == 1 and dimension_letter(str(name)) == "t"
    ]
    time, variables = clocks[0] if clocks else "time", {}
    for name, array in first.variables.items():
        is_coordinate = name in first.dims or (
            coordinate_letter(str(name)) and max(array.shape, default=1) == array.size
        )
        if name != time and (is_coordinate or array.size == 1):
            variables[name] = array
            continue
        for path, file in zip(paths, files, strict=True):
            if name not in file.variables or file[name].shape != array.shape:
                raise InputError(f"{path} has no {name} of shape {array.shape}, as {paths[0]} has. Leave it out.")
        snapshots = [lazy.renamed(file.variables[name], array.dims) for file in files]
        variables[name] = lazy.concatenated([one.squeeze() for one in snapshots] if name == time else snapshots, time)
    # The numbers in the names may count steps or files, so they are no times. But they show a file that is missing.
    gaps = np.diff(numbers := np.array([_number_of(path) for path in paths]))
    if (
        not (clocks or uneven_times)
        and len(gaps)
        and (odd := np.flatnonzero(np.abs(gaps - gaps[0]) > 0.02 * gaps[0])).size
    ):
        raise InputError(
            f"{paths[0]}: the numbers in the files' names are not evenly spaced, since {numbers[odd[0] + 1]:g} follows "
            f"{numbers[odd[0]]:g}. Add the files that are missing, or take the steps for equal with --uneven-times."
        )
    return xr.Dataset(variables, attrs=first.attrs)


# What the caller states or selects


def _space_of(dataset: xr.Dataset) -> list[str]:
    return [dim for dim in SPACE if dim in dataset.dims]


def _with_steps(where: str, part: xr.Dataset, spacing: Any, dt: float | None) -> xr.Dataset:
    """With coordinates of this spacing and time step. Those of the source stay if they agree."""
    space, steps = _space_of(part), {} if dt is None or "time" not in part.dims else {"time": dt}
    if spacing is not None:
        if len(given := np.ravel(spacing)) not in (1, len(space)):
            raise InputError(f"{where} has {len(given)} spacings for {len(space)} axes. Give one, or one per axis.")
        steps |= dict(zip(space, np.broadcast_to(given, len(space)), strict=True))
    for dim, step in steps.items():
        if not (isinstance(step, int | float | np.number) and 0 < step < np.inf):
            raise InputError(f"{'dt' if dim == 'time' else 'spacing'} is {step}. Give a number above 0.")
        values = float(step) * (np.arange(part.sizes[dim]) + (0 if dim == "time" else 0.5))
        if dim in part.coords and len(stated := part[dim].values) > 1:
            values = values[::-1] if stated[-1] < stated[0] else values
            if (own := Coordinate.of(part, dim)).is_monotonic and not own.is_uniform:  # it must not pass for even
                values = stated * (step / np.median(np.abs(np.diff(stated))))
            if part[dim].attrs.get("units") and are_equal_steps(np.diff(stated), np.diff(values), stated):
                continue
        part = part.assign_coords({dim: values})
    return part


def _thinned_in_time(where: str, part: xr.Dataset, snapshots: slice | str | None, stride: int) -> xr.Dataset:
    if isinstance(snapshots, str):
        if not (found := re.fullmatch(r"(?:(-?\d+)?:)?(-?\d+)?", snapshots.replace(" ", ""))):
            raise InputError(f"snapshots is {snapshots!r}. Give START:STOP as in Python, such as 10: or :50.")
        snapshots = slice(*(int(end) if end else None for end in found.groups()))
    _check_stride("time_stride", stride)
    count = part.sizes.get("time", 1)
    if not (kept := range(count)[snapshots or slice(None)][::stride]) or kept.step < 0:
        raise InputError(f"{where} has {count} snapshots, and {_span(snapshots)} keeps none in their order.")
    return part.isel(time=slice(kept.start, kept.stop, kept.step), missing_dims="ignore")


def _span(snapshots: slice | None) -> str:
    return ":".join("" if end is None else str(end) for end in ((snapshots.start, snapshots.stop) if snapshots else ()))


def _check_stride(name: str, stride: int) -> None:
    if not isinstance(stride, int | np.integer) or stride < 1:
        raise InputError(f"{name} is {stride!r}. Give a whole number from 1.")


def _thinned_in_space(where: str, part: xr.Dataset, stride: int) -> xr.Dataset:
    """Keep every `stride`-th point along each axis of space.

    Raises:
        InputError: Unless the stride divides each axis, not counting a repeated end point, and leaves two points.
    """
    _check_stride("space_stride", stride)
    grid = {dim: part.sizes[dim] for dim in _space_of(part)}
    repeating = _repeating_axes(part) if any(points % stride for points in grid.values()) else []
    if any((points - (dim in repeating)) % stride or points < 2 * stride for dim, points in grid.items()):
        raise InputError(
            f"{where} has a grid of {list(grid.values())}, which a space stride of {stride} does not divide into at "
            "least two evenly spaced points per axis. Change the stride or the axes."
        )
    return part.isel(dict.fromkeys(grid, slice(None, None, stride)))


def _repeating_axes(part: xr.Dataset) -> list[str]:
    """The space dimensions whose last point duplicates the first, as on a periodic grid that stores both ends.

    Ends that are equal only through Dirichlet values or mirror symmetry do not count. The test reads the last snapshot
    of up to four trajectories.
    """
    space, sample = _space_of(part), part.isel(sample=slice(4), time=slice(-1, None), missing_dims="ignore")
    fields = [one.variable.compute().astype(float) for one in sample.values() if set(space) <= set(one.dims)]
    found = []
    for dim in space:
        lines = [
            np.nan_to_num(np.moveaxis(one.values, one.get_axis_num(dim), 0)).reshape(part.sizes[dim], -1)
            for one in fields
        ]
        u: NDArray[Any] = np.concatenate(lines, axis=1)
        close = 1e-3 * np.sqrt(np.square(np.diff(u, axis=0)).mean())
        if len(u) > 3 and np.abs(u[0] - u[-1]).max() < close < np.abs(u[1] - u[-2]).max():
            found += [dim] if any(np.ptp(one[0]) > close or one.shape[1] == 1 for one in lines) else []
    return found


def _with_even_times(part: xr.Dataset) -> xr.Dataset:
    if "time" not in part.indexes:
        return part
    time = part["time"]
    if not np.isfinite(even := np.linspace(float(time[0]), float(time[-1]), len(time))).all():
        return part.drop_vars("time")
    return part.assign_coords(time=("time", even, time.attrs))


def _with_boundaries(dataset: xr.Dataset, given: Any, periodic: list[str]) -> dict[Any, Any]:
    """The Dataset's attributes with these boundaries, or else with those that it states."""
    attrs, space = dict(dataset.attrs), _space_of(dataset)
    if given is None:
        words = str(attrs.pop("boundaries", "")).split()
        words = words[:1] * len(space) if len(set(words)) == 1 else words
        if len(words) != len(space) or not set(words) <= {*BOUNDARIES, "unknown"}:  # the attribute means something else
            words = ["unknown"] * len(space)
        words = [
            "periodic" if word == "unknown" and dim in periodic else word
            for dim, word in zip(space, words, strict=True)
        ]
        return attrs | ({"boundaries": " ".join(words)} if set(words) != {"unknown"} else {})
    entries = (
        given.replace(",", " ").split()
        if isinstance(given, str)
        else [given]
        if isinstance(given, Mapping)
        else [*given]
    )
    if len(entries) not in (1, len(space)):
        raise InputError(f"boundaries has {len(entries)} entries for {len(space)} axes. Give one, or one per axis.")
    words, values = [], {}
    for dim, entry in zip(space, entries * (len(space) // len(entries)), strict=True):
        if isinstance(entry, Mapping) and list(entry) == ["fixed"]:
            values[dim], entry = _fixed_values(dataset, entry["fixed"]), "fixed"
        if (word := str(entry).lower()) not in (*BOUNDARIES, "unknown"):
            raise InputError(f"boundaries has {entry!r}. {did_you_mean(word, BOUNDARIES)}")
        words.append(word)
    attrs.pop("fixed_values", None)
    return attrs | {"boundaries": " ".join(words)} | ({"fixed_values": json.dumps(values)} if values else {})


def _fixed_values(dataset: xr.Dataset, given: Any) -> dict[str, list[float]]:
    """Expand the `given` Dirichlet values (a number, a pair, or either by field) to {field: [low end, high end]}."""
    fields = [str(name) for name, one in dataset.items() if set(one.dims) >= set(dataset.dims) - {"sample"}]
    ends = given if isinstance(given, Mapping) else dict.fromkeys(fields, given)
    for name in ends.keys() - set(fields):
        raise InputError(f"A fixed value is given for {name!r}. {did_you_mean(name, fields)}")
    try:
        return {name: np.broadcast_to(np.asarray(pair, float), 2).tolist() for name, pair in ends.items()}
    except (TypeError, ValueError):
        raise InputError(f"The fixed values are {given!r}. Give one number, or the two ends' as in [0, 1].") from None


def _with_vectors(dataset: xr.Dataset, given: Names | Sequence[Names] | None) -> dict[Any, Any]:
    """The Dataset's attributes with these vectors, or else with the components that it has of those that it states."""
    attrs, fields = dict(dataset.attrs), [str(name) for name in dataset]
    stated = str(attrs.pop("vectors", ""))
    if given is None:
        vectors = [list(itertools.takewhile(fields.__contains__, one.split())) for one in stated.split(";")]
    else:
        groups = given.split(";") if isinstance(given, str) else given
        groups = [groups] if all(one in fields for one in groups) else groups  # type: ignore[list-item]
        vectors = [one.replace(",", " ").split() if isinstance(one, str) else list(one) for one in groups]
    for name in {name for vector in vectors for name in vector} - set(fields):
        raise InputError(f"vectors has {name!r}, which is no field. {did_you_mean(name, fields)}")
    words = "; ".join(" ".join(vector) for vector in vectors if vector)
    return attrs | ({"vectors": words} if words else {})


# Several files


def _joined(parts: list[Part], uneven_times: bool) -> xr.Dataset:
    """The trajectories of all parts, with the first one's names and coordinates."""
    first_name, first = parts[0]
    if len(parts) == 1:
        return first.copy()
    counts = [part.sizes.get("sample", 1) for _, part in parts]
    aligned = []
    for (where, part), before in zip(parts, itertools.accumulate([0, *counts]), strict=False):
        _check_alike(f"{where}, trajectory {before} of the dataset", part, first_name, first)
        _check_same_steps(where, part, first_name, first, uneven_times)
        aligned.append([part[name].variable for name in (first if set(part) == set(first) else part)])
    variables = {}
    for name, own in zip(first, zip(*aligned, strict=True), strict=True):
        sizes = {dim: size for one in own for dim, size in one.sizes.items() if dim != "sample"}
        variables[name] = lazy.concatenated(
            [lazy.broadcast(own[0], dict(own[0].sizes) | sizes), *own[1:]], "sample", counts
        )
    return xr.Dataset(variables, first.drop_vars("sample", errors="ignore").coords, first.attrs)


def _check_alike(where: str, part: xr.Dataset, first_name: str, first: xr.Dataset) -> None:
    shape, expected = (
        (one.sizes.get("time", 1), len(one), *(one.sizes[dim] for dim in _space_of(one))) for one in (part, first)
    )
    if shape != expected:
        problem = "unequal channels" if shape[1] != expected[1] else "ragged shapes"
        shorter = f" with --snapshots :{min(shape[0], expected[0])}" if shape[1:] == expected[1:] else ""
        raise InputError(
            f"{where}: {problem}. It is (snapshots, channels, *grid) = {shape}, and {first_name} is {expected}. "
            f"Leave it out, or bring all to one shape{shorter}."
        )
    has_names = all(not re.fullmatch(r"u\d+", str(next(iter(one)))) for one in (part, first))
    if len(first) > 1 and has_names and set(part) != set(first):
        raise InputError(
            f"{where}: unequal channels. It has {', '.join(map(str, part))}, and {first_name} has "
            f"{', '.join(map(str, first))}. Pick fields that all files have."
        )
    for name in set(part) & set(first):
        ours, theirs = (one[name].attrs.get("units") for one in (part, first))
        if ours and theirs and ours != theirs:
            raise InputError(f"{where}: {name} is in {ours}, and in {first_name} in {theirs}. Convert one of them.")


def _check_same_steps(where: str, part: xr.Dataset, first_name: str, first: xr.Dataset, uneven_times: bool) -> None:
    for dim in [*_space_of(first), *([] if uneven_times else ["time"])]:
        if dim not in part.indexes or dim not in first.indexes or part.sizes[dim] < 2:
            continue
        ours, theirs = part[dim].values, first[dim].values
        steps, others = np.diff(ours.astype(float)), np.diff(theirs.astype(float))
        units = [str(one[dim].attrs.get("units", "")).partition(" since ")[0] for one in (part, first)]
        if not are_equal_steps(steps, others, ours, theirs) or (all(units) and units[0] != units[1]):
            at = np.nanargmax(np.abs(steps - others))
            what = "a time step" if dim == "time" else f"a spacing along {dim}"
            way_out = ", or take the steps for equal with --uneven-times" if dim == "time" else ""
            raise InputError(
                f"{where} has {what} of {f'{steps[at]:.4g} {units[0]}'.strip()}, and {first_name} of "
                f"{f'{others[at]:.4g} {units[1]}'.strip()}. Make a dataset of each{way_out}."
            )
