"""The layouts of particular solvers and collections."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from prelowd_hpc.errors import InputError
from prelowd_hpc.experiments.outside import axes
from prelowd_hpc.experiments.outside.axes import SPACE
from prelowd_hpc.experiments.outside.dimensions import text
from prelowd_hpc.experiments.outside.layout import Coordinate, Layout, coordinate, pick
from prelowd_hpc.experiments.outside.opened import Lazy, Opened
from prelowd_hpc.experiments.outside.stack import Stack, Variable
from prelowd_hpc.experiments.study.files import Files

_PY_PDE_RANKS = {"ScalarField": 0, "VectorField": 1, "Tensor2Field": 2}


def recognised(file: Opened, reading: Files) -> Layout | None:
    if file.hdf5 and {"dimensions", "t0_fields", "t1_fields"} <= file.hdf5.keys() and not reading.axes:
        return _well(file, reading.fields, reading.inputs)
    if file.hdf5 and "field_attributes" in file.hdf5.attrs and not (reading.axes or reading.as_stored):
        return _py_pde(file, json.loads(file.hdf5.attrs["field_attributes"]), reading.fields)
    samples = [name for name in file.arrays if name.endswith("/data") and name.partition("/")[0].isdecimal()]
    return (
        _per_sample(file, sorted(samples, key=lambda name: int(name.partition("/")[0])), reading) if samples else None
    )


def _per_sample(file: Opened, samples: list[str], reading: Files) -> Layout:
    pick(file, {"data": None}, reading.fields)
    shape, gridded = file.arrays[samples[0]].shape, any("/grid/" in name for name in file.arrays)
    if not (reading.axes or gridded):
        raise InputError(
            f"{file.path} has a group per sample, of shape {shape}. Name those axes with {axes.OPTION}, as in txy."
        )
    order = reading.axes or "t" + SPACE[: len(shape) - 2] + "c"
    stacks = [Stack(f"{file.path}, {name}", [Variable("data", file.arrays[name], order)]) for name in samples]
    grid = {axis: f"{samples[0].partition('/')[0]}/grid/{axis}" for axis in order}
    coordinates = {axis: coordinate(file, name) for axis, name in grid.items() if name in file.arrays}
    reason = "you named them" if reading.axes else "PDEBench stores them so"
    return Layout("one group per sample", reason, stacks, coordinates, periodic=not gridded)  # PDEBench's have walls


def _well(opened: Opened, fields: tuple[str, ...], static: Sequence[str]) -> Layout:
    """By default the fields that vary in time, scalars first, as The Well's own reader stacks them."""
    file, path = opened.hdf5, opened.path
    assert file
    dimensions = [text(name) for name in file["dimensions"].attrs["spatial_dims"]]
    space = SPACE[: len(dimensions)]
    available = {}
    for order in range(3):
        group = file.get(f"t{order}_fields")
        for name in map(text, group.attrs["field_names"] if group is not None else ()):
            varies = group[name].attrs
            letters = "n" * bool(varies["sample_varying"]) + "t" * bool(varies["time_varying"]) + space + "c" * order
            available[name] = Variable(name, group[name], letters, order == 1 and group[name].shape[-1] >= len(space))
    names = pick(opened, available, fields) or [name for name, field in available.items() if "t" in field.axes]
    if not names:
        raise InputError(f"{path} has no field that varies in time.")
    components = {f"{name}_{space[0]}": name for name, field in available.items() if field.is_vector}
    names += [one for name in static if (one := components.get(name, name)) in available and one not in names]
    stored = dict(zip("t" + space, ("time", *dimensions), strict=True))
    sizes = {"n": int(file.attrs["n_trajectories"])}
    sizes |= {axis: file["dimensions"][name].shape[-1] for axis, name in stored.items()}
    kinds: dict[str, set[str]] = {name: set() for name in dimensions}
    for item in file.get("boundary_conditions", {}).values():
        for name in map(text, np.ravel(item.attrs.get("associated_dims", dimensions))):
            kinds.get(name, set()).add(text(item.attrs["bc_type"]).lower())
    boundaries = tuple(
        "periodic" if found <= {"periodic"} else "wall" if found == {"wall"} else "open" for found in kinds.values()
    )
    periodic = set(boundaries) == {"periodic"}
    stack = Stack(str(path), [available[name] for name in names], sizes)
    coordinates = {axis: coordinate(opened, f"dimensions/{name}") for axis, name in stored.items()}
    return Layout("The Well", "the file describes them", [stack], coordinates, periodic, () if periodic else boundaries)


def _py_pde(file: Opened, described: dict[str, str], fields: tuple[str, ...]) -> Layout:
    """One trajectory. Each value of its description is JSON again."""
    texts = json.loads(described["fields"]) if "fields" in described else [described]
    members = [{key: json.loads(value) for key, value in member.items()} for member in texts]
    grid, data = members[0]["grid"], file.arrays["data"]
    space, available, done = SPACE[: len(grid["shape"])], {}, 0
    ranks = [_PY_PDE_RANKS[member["class"]] for member in members]
    for place, (member, rank) in enumerate(zip(members, ranks, strict=True)):
        name = member["label"] if member["label"] and member["label"] not in available else f"u{place}"
        if len(members) == 1:
            available[name] = Variable(name, data, "t" + "c" * (len(data.shape) - 1 - len(space)) + space, rank == 1)
        else:
            rows = range(done, done := done + len(space) ** rank)
            available[name] = Variable(name, _rows_of(data, rows), "tc" + space, rank == 1)
    if done not in (0, data.shape[1]):
        raise InputError(f"{file.path} is on a curved grid of py-pde's. Name its axes with {axes.OPTION}.")
    coordinates = {"t": coordinate(file, "times", "time")}
    for axis, count, (low, high) in zip(
        space, grid["shape"], grid.get("bounds", [[0, n] for n in grid["shape"]]), strict=False
    ):
        coordinates[axis] = Coordinate(axis, low + (high - low) * (np.arange(count) + 0.5) / count)
    names = pick(file, available, () if fields == ("data",) else fields) or list(available)
    stack = Stack(str(file.path), [available[name] for name in names])
    return Layout("py-pde", "the file describes its grid", [stack], coordinates, bool(np.all(grid.get("periodic"))))


def _rows_of(data: Any, rows: range) -> Lazy:
    def fetch(index: tuple[Any, ...]) -> Any:
        return data[(index[0], slice(rows.start, rows.stop), *index[2:])][:, index[1]]

    return Lazy((data.shape[0], len(rows), *data.shape[2:]), data.dtype, fetch)
