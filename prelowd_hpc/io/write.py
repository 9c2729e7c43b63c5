"""Writing forecasts to NetCDF, NumPy and HDF5 files, block by block and so in constant memory."""

import contextlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5netcdf
import h5py
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from prelowd_hpc.io.hdf5 import shielded
from prelowd_hpc.version import __version__

SUFFIXES = (".nc", ".npy", ".h5", ".hdf5")

WriteBlock = Callable[[xr.Dataset, int, int], None]  # a block, and the places of its first trajectory and snapshot


def with_source_names(dataset: xr.Dataset) -> xr.Dataset:
    """Undo the naming of `read`: dimensions get their own names back, and split variables are joined again."""
    dataset, groups = dataset.copy(), dict[tuple[str, str, int], dict[int, str]]()
    for name, variable in dataset.data_vars.items():
        if "component_of" in variable.attrs:
            whole, dim, index, following = variable.attrs.pop("component_of").rsplit(" ", 3)
            groups.setdefault((whole, dim, int(following)), {})[int(index)] = str(name)
    joined = {}
    for (whole, dim, following), parts in groups.items():
        if sorted(parts) != list(range(len(parts))):
            continue
        labels = [parts[index] for index in sorted(parts)]
        stacked = xr.Variable.concat([dataset.variables[name] for name in labels], dim)
        order = list(stacked.dims[1:])
        order.insert(max(0, len(order) - following), dim)
        joined[whole], dataset = stacked.transpose(*order), dataset.drop_vars(labels)
        dataset.attrs.pop("vectors", None)  # it names the parts
        if labels[0] not in (whole, "u0", f"{whole}0", f"{whole}_x"):  # the names that `read` makes up
            joined[dim] = xr.Variable(dim, labels)
    names = dict(pair.split("=", 1) for pair in dataset.attrs.pop("source_dims", "").split() if "=" in pair)
    dataset = dataset.assign(joined)
    return dataset.rename({dim: own for dim, own in names.items() if dim in dataset.dims and own not in dataset})


@contextlib.contextmanager
def forecast_writer(path: Path, suffix: str, samples: int, times: int, for_paraview: bool) -> Iterator[WriteBlock]:
    """Open a new file for a forecast.

    A NetCDF file has the variables, dimensions and coordinates of the source. The other kinds hold one array,
    (trajectories, times, channels, *grid), with the axes of space in the source's order. HDF5 has its coordinates too.

    Args:
        path: Where to write.
        suffix: One of `SUFFIXES`.
        samples: The number of trajectories in all.
        times: The number of snapshots in all.
        for_paraview: Whether a NetCDF file of one trajectory has just (time, z, y, x), all that ParaView reads.

    Yields:
        A function that takes a Dataset from `Trajectories.to_dataset`, and where it begins.
    """
    if suffix == ".npy":
        with path.open("wb") as file:
            yield _npy_writer(file, samples, times)
        return
    with shielded(path) as stream, h5netcdf.File(stream, "w") as file:

        def write(block: xr.Dataset, sample: int, step: int) -> None:
            places = {"sample": (sample, samples), "time": (step, times)}
            is_netcdf = suffix == ".nc"
            _write_netcdf(file, block if is_netcdf else _as_labelled_array(block), places, for_paraview and is_netcdf)
            stream.check()

        yield write


def _fullest_field(block: xr.Dataset) -> xr.DataArray:
    return max((one for one in block.data_vars.values() if "time" in one.dims), key=lambda one: one.ndim)


def _as_array(block: xr.Dataset) -> NDArray[Any]:
    """(samples, times, channels, *grid). Static fields and parameters are repeated to fill it."""
    field = _fullest_field(block)
    sizes = {"sample": block.sizes.get("sample", 1), "time": block.sizes["time"], **field.sizes}
    channels = [one.variable.set_dims(sizes).values for one in block.data_vars.values()]
    return np.stack(channels, 2, dtype=field.dtype, casting="unsafe")


def _as_labelled_array(block: xr.Dataset) -> xr.Dataset:
    """`_as_array` as the variable `u`, with the coordinates, and the fields' names along `channel`."""
    field = _fullest_field(block)
    dims = ["sample", "time", "channel", *(dim for dim in field.dims if dim not in ("sample", "time"))]
    units = {one.attrs.get("units") for one in block.data_vars.values()}
    array = xr.Variable(dims, _as_array(block), {"units": units.pop()} if len(units) == 1 else {})
    coords = {dim: block[dim].variable for dim in dims if dim in block.coords}
    return xr.Dataset({"u": array}, coords | {"channel": list(block)}, {"comment": block.attrs.get("comment", "")})


def _npy_writer(file: Any, samples: int, times: int) -> WriteBlock:
    header_size = 0

    def write(block: xr.Dataset, sample: int, step: int) -> None:
        nonlocal header_size
        values = _as_array(block)
        if not header_size:
            header = np.lib.format.header_data_from_array_1_0(np.empty(0, values.dtype))
            np.lib.format.write_array_header_1_0(file, header | {"shape": (samples, times, *values.shape[2:])})
            header_size = file.tell()
        for row, snapshots in enumerate(values, sample):
            file.seek(header_size + (row * times + step) * math.prod(values.shape[2:]) * values.itemsize)
            file.write(snapshots.tobytes())

    return write


def _write_netcdf(file: Any, block: xr.Dataset, places: dict[str, tuple[int, int]], for_paraview: bool) -> None:
    """`places` has the block's first index and the file's size, for the dimensions that are written in parts."""
    names = dict(pair.split("=", 1) for pair in block.attrs.get("source_dims", "").split() if "=" in pair)
    if for_paraview:
        block = block.isel(sample=0, drop=True, missing_dims="ignore")
        block = block.transpose("time", "z", "y", "x", missing_dims="ignore").copy()
        for field in block.data_vars.values():
            field.attrs.pop("component_of", None)
    block = with_source_names(block)
    places = {names[dim] if names.get(dim) in block.dims else dim: place for dim, place in places.items()}
    if not file.dimensions:
        file.dimensions = {dim: places.get(str(dim), (0, size))[1] for dim, size in block.sizes.items()}
        source = {"Conventions": "CF-1.8", "source": f"predicted by prelowd-hpc {__version__}"}
        file.attrs.update(_as_attributes(source | block.attrs))
    for name, variable in block.variables.items():
        is_text = variable.dtype.kind in "OUS"
        if variable.dtype.kind not in "fiu" and not is_text:
            continue
        word = str(name).rpartition("/")[2]  # a slash would make a group
        if word not in file.variables:
            auxiliary = [str(one) for one in block[name].coords if one not in block.dims and name in block.data_vars]
            made = file.create_variable(word, variable.dims, h5py.string_dtype() if is_text else variable.dtype)
            made.attrs.update(_as_attributes(variable.attrs | {"coordinates": " ".join(auxiliary)}))
        starts = [places.get(str(dim), (0, 0))[0] for dim in variable.dims]
        key = tuple(slice(start, start + size) for start, size in zip(starts, variable.shape, strict=True))
        file.variables[word][key] = variable.values.astype(str).astype(object) if is_text else variable.values


def _as_attributes(attrs: dict[Any, Any]) -> dict[str, Any]:
    """Text is written with a fixed length, which every NetCDF library reads. Reserved names are left to them."""
    plain = {key: value for key, value in attrs.items() if not str(key).startswith("_") and not str(key).isupper()}
    texts = {key: np.bytes_(value.encode()) for key, value in plain.items() if isinstance(value, str) and value}
    return texts | {key: value for key, value in plain.items() if np.asarray(value).dtype.kind in "fiu"}
