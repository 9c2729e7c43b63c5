"""The layouts of particular solvers and collections, as Datasets with named dimensions.

An adapter may say more in the Dataset's `encoding`: "format" is its name, "fields" and "static" list the variables to
read by default, and "continued" says that the files of one run follow each other in time. A variable whose `encoding`
has "vector" holds a vector's components.
"""

import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from prelowd_hpc.errors import DamagedError, InputError
from prelowd_hpc.io import lazy
from prelowd_hpc.io.axes import AXES_OPTION, SPACE, shared_vector
from prelowd_hpc.io.formats.containers import REVERSED, is_unnamed, open_hdf5, text, unnamed_dims
from prelowd_hpc.io.records import MANIFEST
from prelowd_hpc.io.shards import ShardedDataset, sha256
from prelowd_hpc.migrations.files import supplied_by
from prelowd_hpc.numerics.data_info import DataInfo
from prelowd_hpc.numerics.domain import default_names

_PY_PDE_RANKS = {"ScalarField": 0, "VectorField": 1, "Tensor2Field": 2}
_CLAWPACK_FRAME = re.compile(r"(.*)\.(?:[qtba]|pkl)(\d{4,})")


def adapted(path: Path, file: xr.Dataset, axes: str | None) -> xr.Dataset:
    """Name the dimensions and fields of a file that has a known solver's layout. Any other keeps its own names.

    With `axes` the user describes the raw arrays, which are only joined: from a group per sample, or a cell array.
    """
    names = [str(name) for name in file.variables]
    if samples := [name for name in names if re.fullmatch(r"\d+/data", name)]:
        return _group_per_sample(path, file, sorted(samples, key=lambda name: int(name.partition("/")[0])), axes)
    if not axes:
        if "n_spatial_dims" in file.attrs and "dimensions/time" in names:
            return _the_well(path, file)
        if "field_attributes" in file.attrs:
            return _py_pde(path, file)
        if "scales/sim_time" in names:
            return _dedalus(path, file)
        if {"U_exact/0", "xs/1"} <= set(names):
            return _wsindy(file)
        if all(name in names and file[name].ndim == 5 for name in ("velocity", "particles")):
            return _pdebench_incompressible(file)
        if groups := [one for one in ("train", "valid", "test") if {f"{one}/vx", f"{one}/d_field"} & set(names)]:
            return _pdearena(file, groups[0]) if len(groups) == 1 else file
    return _cells_stacked(file) if path.suffix == ".mat" else file


def _field(array: xr.Variable, before: Sequence[str], after: Sequence[str] = (), vector: bool = False) -> xr.Variable:
    """The array with these dimensions first and last. Those between them count components."""
    lengths = array.shape[len(before) : array.ndim - len(after)]
    field = lazy.renamed(array, [*before, *(f"component {axis}:{size}" for axis, size in enumerate(lengths)), *after])
    field.encoding = {"vector": True} if vector else {}
    return field


def _space(names: Sequence[str], vectors: Sequence[xr.Variable]) -> dict[str, xr.Variable]:
    """Coordinates that are marked as the first, second and third axis, whatever they are called."""
    found = zip(names, vectors, SPACE.upper(), strict=False)
    return {name: xr.Variable(name, shared_vector(one), one.attrs | {"axis": axis}) for name, one, axis in found}


def _dataset(name: str, variables: dict[str, Any], attrs: dict[str, Any] | None = None, **encoding: Any) -> xr.Dataset:
    dataset = xr.Dataset(variables, attrs=attrs)
    dataset.encoding = {"format": name, **encoding}
    return dataset


def _cell(file: xr.Dataset, name: str) -> list[xr.Variable]:
    """The members of a cell array of MATLAB."""
    return [file.variables[one] for one in file.variables if re.fullmatch(rf"{re.escape(name)}/\d+", str(one))]


def _cells_stacked(file: xr.Dataset) -> xr.Dataset:
    """A cell array of equal arrays becomes one array, whose first axis in MATLAB's order counts the cells."""
    for name in dict.fromkeys(str(one).rpartition("/")[0] for one in file.variables):
        if (cells := _cell(file, name)) and len({cell.shape for cell in cells}) == 1:
            outer, *inner = unnamed_dims(name, cells[0].ndim + 1)
            cells = [lazy.renamed(cell, inner) for cell in cells]
            if REVERSED in cells[0].attrs:
                cells[0] = lazy.broadcast(cells[0], {**cells[0].sizes, outer: 1})
            file = file.drop_vars([f"{name}/{number}" for number in range(len(cells))], errors="ignore")
            file[name] = (
                lazy.concatenated(cells, outer) if len(cells) > 1 else cells[0].squeeze(set(cells[0].dims) & {outer})
            )
    return file


def _wsindy(file: xr.Dataset) -> xr.Dataset:
    """Read WSINDy's MATLAB files. `U_exact` has a cell for each field, and `xs` one for each axis, with time last."""
    vectors, fields = _cell(file, "xs"), _cell(file, "U_exact")
    dims = [*SPACE[: len(vectors) - 1], "time"]
    stored = dims[::-1] if REVERSED in fields[0].attrs else dims
    variables = {f"u{number}" if fields[1:] else "u": lazy.renamed(one, stored) for number, one in enumerate(fields)}
    coords = {dim: xr.Variable(dim, one.values.ravel()) for dim, one in zip(dims, vectors, strict=True)}
    return _dataset("WSINDy", variables | coords)


def _group_per_sample(path: Path, file: xr.Dataset, samples: list[str], axes: str | None) -> xr.Dataset:
    """PDEBench's 0000/data, 0001/data and so on: each is (t, *grid, channels), with its coordinates under `grid`."""
    first, grid = file.variables[samples[0]], samples[0].replace("/data", "/grid/")
    if not (axes or any(str(name).startswith(grid) for name in file.variables)):
        raise InputError(
            f"{path} has a group per sample, of shape {first.shape}. Name those axes with {AXES_OPTION}, as in txy."
        )
    letters = axes or "t" + SPACE[: first.ndim - 2] + "c"
    if len(letters) != first.ndim or "n" in letters:
        raise InputError(
            f"{path} has a group per sample, of shape {first.shape}, which does not fit the axes {letters}. "
            f"Give one letter for each of those axes with {AXES_OPTION}."
        )
    for number, name in enumerate(samples):
        if file[name].shape != first.shape:
            raise InputError(
                f"{path}, {name}, trajectory {number} of the dataset: ragged shapes. It is {file[name].shape}, and "
                f"{samples[0]} is {first.shape}. Leave it out, or bring all to one shape."
            )
    dims = [{"t": "time", "c": f"component {place}"}.get(letter, letter) for place, letter in enumerate(letters)]
    variables = {"data": lazy.concatenated([lazy.renamed(file.variables[name], dims) for name in samples], "sample")}
    for letter, dim, size in zip(letters, dims, first.shape, strict=True):
        if grid + letter in file.variables and file[grid + letter].shape == (size,):
            variables[dim] = lazy.renamed(file.variables[grid + letter], [dim])
    return _dataset("one group per sample", variables, file.attrs)


def _pdebench_incompressible(file: xr.Dataset) -> xr.Dataset:
    """Read PDEBench's incompressible flow: `velocity`, `particles` and the static `force`, with components last."""
    variables: dict[str, Any] = dict(file.variables)  # type: ignore[arg-type]
    for name in {"velocity", "particles", "force"} & variables.keys():
        dims = ["sample", *["time"] * (variables[name].ndim == 5), "x", "y"]
        variables[name] = _field(variables[name], dims, vector=name != "particles")
    return _dataset("PDEBench, incompressible", variables, file.attrs, fields=["velocity", "particles"])


def _pdearena(file: xr.Dataset, group: str) -> xr.Dataset:
    """Read one group of a PDEArena file: u, vx and vy of Navier-Stokes, or the two vectors of Maxwell's equations."""
    variables = {str(name).removeprefix(f"{group}/"): one for name, one in file.variables.items()}
    fields: list[str] = [name for name in ("u", "vx", "vy", "d_field", "h_field") if name in variables]
    for name in fields:
        is_vector = name.endswith("_field")
        space = SPACE[: variables[name].ndim - 2 - is_vector]
        variables[name] = _field(variables[name], ["sample", "time", *space], vector=is_vector)
    for name in {"x", "y"} & variables.keys():
        variables[name] = xr.Variable(name, shared_vector(variables[name]))
    return _dataset("PDEArena", variables, {"vectors": "vx vy"} if "vy" in fields else {}, fields=fields)


def _the_well(path: Path, file: xr.Dataset) -> xr.Dataset:
    """Read a file of The Well. The default fields are those that vary in time, scalars first, as in its own reader."""
    with open_hdf5(path) as hdf5:
        space = [text(name) for name in hdf5["dimensions"].attrs["spatial_dims"]]
        groups = [group for group in ("t0_fields", "t1_fields", "t2_fields", "scalars") if group in hdf5]
        listed = [(group, text(name)) for group in groups for name in hdf5[group].attrs["field_names"]]
        conditions = {name: dict(one.attrs) for name, one in hdf5.get("boundary_conditions", {}).items()}
    variables = _space(space, [file.variables[f"dimensions/{name}"] for name in space])
    grid = {name: variables[name].size for name in space}

    def leading(attrs: Any) -> list[str]:
        return [dim for dim in ("sample", "time") if attrs.get(f"{dim}_varying")]

    def on_the_grid(field: xr.Variable) -> xr.Variable:
        """A field is stored with one point along an axis on which it does not vary."""
        outer = {dim: size for dim, size in field.sizes.items() if dim in ("sample", "time")}
        flat = {dim: 0 for dim in space if field.sizes.get(dim) == 1}
        whole = lazy.broadcast(field.isel(flat), outer | dict(field.sizes) | grid)
        whole.encoding = field.encoding
        return whole

    for group, name in listed:
        array = file.variables[f"{group}/{name}"]
        if group == "scalars":
            variables[name] = _field(array, leading(array.attrs)).squeeze()
        else:
            is_vector = group == "t1_fields" and array.shape[-1] >= len(space)
            variables[name] = on_the_grid(_field(array, [*leading(array.attrs), *space], vector=is_vector))
    fields = [name for group, name in listed if group != "scalars" and "time" in variables[name].dims]

    kinds: dict[str, set[str]] = {name: set() for name in space}
    obstacles = []
    for name, attrs in conditions.items():
        dims, kind = (
            [text(dim) for dim in np.ravel(attrs.get("associated_dims", space))],
            text(attrs["bc_type"]).lower(),
        )
        stored = file.variables.get(f"boundary_conditions/{name}/mask")
        if kind != "periodic" and stored is not None:
            mask = lazy.renamed(stored, [*leading(attrs), *dims]).compute().astype(bool)
            if mask.isel(dict.fromkeys(dims, slice(1, -1))).any():
                obstacles.append(f"{name}_mask")
                variables[obstacles[-1]] = on_the_grid(mask.astype(np.float32))
            # A wall along y also touches both ends of x, at the corners, without being a boundary of x.
            faces = {dim: {other: slice(1, -1) for other in dims} | {dim: [0, -1]} for dim in dims}
            dims = [dim for dim in dims if mask.isel(faces[dim]).any() or not mask.any()]
        for dim in dims:
            kinds[dim].add(kind)
    # WALL does not say which condition holds there, and `open` is the boundary that assumes none.
    words = ["unknown" if not found else "periodic" if found == {"periodic"} else "open" for found in kinds.values()]
    variables["times"] = file.variables["dimensions/time"]
    attrs = file.attrs | {"boundaries": " ".join(words)}
    return _dataset("The Well", variables, attrs, fields=fields, static=obstacles)


def _py_pde(path: Path, file: xr.Dataset) -> xr.Dataset:
    """Read the one trajectory of py-pde's `FileStorage`, whose description is JSON with further JSON as values."""
    described = json.loads(file.attrs["field_attributes"])
    texts = json.loads(described["fields"]) if "fields" in described else [described]
    members = [{key: json.loads(value) for key, value in member.items()} for member in texts]
    grid, data = members[0]["grid"], file.variables["data"]
    if grid.get("class", "CartesianGrid") not in ("CartesianGrid", "UnitGrid"):
        raise InputError(f"{path} is on a curved grid of py-pde's. Name its axes with {AXES_OPTION}.")
    space, variables, done = list(SPACE[: len(grid["shape"])]), {}, 0
    for place, member in enumerate(members):
        rank, label = _PY_PDE_RANKS[member["class"]], member["label"]
        name = label if label and label not in variables else f"u{place}" if members[1:] else "u"
        rows = data[:, done : (done := done + len(space) ** rank)] if "fields" in described else data
        variables[name] = _field(rows, ["time"], space, vector=rank == 1)
    fields = list(variables)
    bounds = grid.get("bounds", [[0, count] for count in grid["shape"]])
    for axis, count, (low, high) in zip(space, grid["shape"], bounds, strict=True):
        variables[axis] = xr.Variable(axis, low + (high - low) * (np.arange(count) + 0.5) / count)
    variables["time"] = lazy.renamed(file.variables["times"], ["time"])
    boundaries = " ".join("periodic" if one else "unknown" for one in grid["periodic"])
    return _dataset("py-pde", variables, {"boundaries": boundaries}, fields=fields, whole="data")


def _dedalus(path: Path, file: xr.Dataset) -> xr.Dataset:
    """Read Dedalus's output. Its tasks are (t, *components, *grid), and those on the whole grid are the fields."""
    tasks = {
        str(name).removeprefix("tasks/"): one
        for name, one in file.variables.items()
        if str(name).startswith("tasks/") and np.all(one.attrs.get("grid_space", True))
    }
    scales = {
        name: [str(dim) for dim in one.dims[1:] if not is_unnamed(dim) and one.sizes[dim] > 1]
        for name, one in tasks.items()
    }
    if not (grid := max(scales.values(), key=len, default=[])):
        raise InputError(f"{path} has no task in grid space. Write Dedalus's fields with layout='g'.")
    # Dedalus 3 calls a coordinate scales/x_hash_..., and Dedalus 2 scales/x/1.0.
    space = [re.split("_hash_|/", scale.removeprefix("scales/"))[0] for scale in grid]
    variables = _space(space, [file.variables[scale] for scale in grid])
    variables["time"] = xr.Variable("time", file["scales/sim_time"].values)
    fields = [name for name in tasks if scales[name] == grid]
    for name in fields:
        task = tasks[name].squeeze([dim for dim in tasks[name].dims[1:] if "constant" in str(dim)])
        variables[name] = _field(
            task, ["time"], space, vector=task.ndim == len(space) + 2 and task.shape[1] >= len(space)
        )
    return _dataset("Dedalus", variables, fields=fields, continued=True)


def open_shards(folder: Path) -> xr.Dataset:
    """A folder of `prelowd data import`, or a dataset of a workspace, with what its manifest says of the grid."""
    if not (folder / MANIFEST).exists():
        raise InputError(f"{folder} is a folder without a {MANIFEST}. Name its files, as in {folder / '*.h5'}.")
    shards = ShardedDataset(folder)
    _, snapshots, channels, *grid = shards.shape
    stated, space = supplied_by(shards.manifest), SPACE[: len(grid)]
    info, names = DataInfo.from_dict(stated["info"]), stated.get("channels") or default_names(channels)

    @functools.cache
    def verified(file: str, checksum: str) -> Path:
        if not (path := folder / file).exists() or sha256(path) != checksum:
            raise DamagedError(f"{path} is damaged or missing. Import or generate that dataset again.")
        return path

    def fetch(entry: dict[str, Any], index: lazy.Index) -> Any:
        with open_hdf5(verified(entry["file"], entry["sha256"])) as file:
            return file["u"][index]

    dims = ["sample", "time", "channel", *space]
    parts = [
        lazy.fetched(dims, (entry["count"], *shards.shape[1:]), np.float32, functools.partial(fetch, entry))
        for entry in shards.manifest["shards"]
    ]
    u, variables = lazy.concatenated(parts, "sample"), {}
    for place, name in enumerate(names):
        field = u.isel(channel=place)
        field = field.isel(time=0) if name in (*stated.get("static", ()), *stated.get("parameters", ())) else field
        field = field.isel(dict.fromkeys(space, 0)) if name in stated.get("parameters", ()) else field
        if offset := info.offset_of(place):
            field = lazy.mapped(field, functools.partial(np.add, offset, dtype=np.float64), np.float64)
        field.attrs = {"units": units} if (units := info.units_of(place)) else {}
        variables[name] = field
    steps = [
        (dim, np.arange(size) + 0.5, *info.spacing_of(axis))
        for axis, (dim, size) in enumerate(zip(space, grid, strict=True))
    ]
    for dim, points, step, units in [("time", np.arange(snapshots), info.dt, info.time_units), *steps]:
        if step:
            variables[dim] = xr.Variable(dim, step * points, {"units": units} if units else {})
    fixed: dict[str, dict[str, list[float]]] = {}
    for axis, place, *ends in stated.get("fixed_values", ()):
        fixed.setdefault(space[axis], {})[names[place]] = [end + info.offset_of(place) for end in ends]
    attrs = {
        "boundaries": " ".join(stated.get("boundaries", ())),
        "vectors": "; ".join(" ".join(names[place] for place in vector) for vector in stated.get("vectors", ())),
        "layout": f"prelowd's shards: u is read as ntc{space}, because shards have their axes so",
    } | ({"fixed_values": json.dumps(fixed)} if fixed else {})
    return _dataset(
        "prelowd's shards", variables, attrs, fields=[name for name in names if "time" in variables[name].dims]
    )


# Clawpack and PyClaw write a frame as fort.t0003, with its time, and fort.q0003, with its grid and values.


def clawpack_frames(path: Path) -> list[Path]:
    """The frames in a folder of output, or the one frame that a file belongs to. Each is named by its fort.q file."""
    matches = [_CLAWPACK_FRAME.fullmatch(str(one)) for one in (path.iterdir() if path.is_dir() else [path])]
    frames = {(one[1], int(one[2])): Path(f"{one[1]}.q{one[2]}") for one in matches if one}
    return [frames[key] for key in sorted(frames) if frames[key].is_file()]


def open_clawpack(frames: Sequence[Path]) -> xr.Dataset:
    """One run's frames on a single grid, in ASCII or binary form. The fields are called q0, q1 and so on."""
    times, snapshots, grids = [], [], set()
    for frame in frames:
        header = [line.split()[0] for line in _beside(frame, "t").read_text().splitlines() if line.strip()]
        time, count, patches, _, dims = map(_fortran_number, header[:5])
        if patches != 1:
            raise InputError(f"{frame} has {patches:g} patches. Interpolate them to one uniform grid first.")
        with frame.open() as file:
            lines = (line for line in file if line.strip())
            grids.add(grid := tuple(_fortran_number(next(lines, "").split()[0]) for _ in range(2 + 3 * int(dims)))[2:])
        if len(grids) > 1:
            raise InputError(f"{frame} has another grid than {frames[0]}. Read the frames of one run.")
        cells, lower, spacing = np.reshape(grid, (3, -1))
        shape, space = (int(count), *cells.astype(int)), SPACE[: int(dims)]
        fetch = functools.partial(_clawpack_values, frame, shape, int(header[5]) if header[5:] else 0)
        snapshots.append(lazy.fetched(["component", *space], shape, np.float64, fetch))
        times.append(time)
    q = lazy.concatenated(snapshots, "time")
    variables = {f"q{number}": q.isel(component=number) for number in range(shape[0])}
    for axis, size, start, step in zip(space, cells, lower, spacing, strict=True):
        variables[axis] = xr.Variable(axis, start + step * (np.arange(size) + 0.5))
    return _dataset("Clawpack", variables | {"time": xr.Variable("time", times)})


def _beside(frame: Path, letter: str) -> Path:
    return frame.with_suffix(f".{letter}{frame.suffix[2:]}")


def _fortran_number(word: str) -> float:
    return float(word.upper().replace("D", "E"))


def _clawpack_values(frame: Path, shape: tuple[int, ...], ghosts: int, index: lazy.Index) -> NDArray[Any]:
    """Read `index` of a frame, (components, *grid). It is stored in Fortran order, in binary with its ghost cells."""
    words = frame.read_text().upper().replace("D", "E").split()[2 * (2 + 3 * (len(shape) - 1)) :]
    try:
        if words:
            return np.array(words, np.float64).reshape(shape, order="F")[index]
        padded, raw = (shape[0], *(size + 2 * ghosts for size in shape[1:])), _beside(frame, "b").read_bytes()
        values = np.frombuffer(raw, "f8" if len(raw) == 8 * np.prod(padded) else "f4").reshape(padded, order="F")
    except (ValueError, OSError) as error:
        raise InputError(f"{frame} is cut short or damaged ({error}). Copy it again.") from error
    return values[(slice(None), *(slice(ghosts, ghosts + size) for size in shape[1:]))][index]
