"""Arrays in HDF5 files, and so in those of NetCDF-4 and MATLAB 7.3."""

from pathlib import Path
from typing import Any

import h5py
import numpy as np

from prelowd_hpc.errors import InputError
from prelowd_hpc.experiments.outside.opened import Array, Lazy, Opened, from_extra

_MISSING, _PACKING = ("_FillValue", "missing_value"), ("scale_factor", "add_offset")
_ONLY_A_DIMENSION = b"This is a netCDF dimension but not"


def as_opened(path: Path, file: h5py.File) -> Opened:
    names: list[str] = []
    file.visit_links(names.append)
    found = {
        name: item for name in names if isinstance(item := file.get(name), h5py.Dataset) and item.shape is not None
    }
    found = {name: item for name, item in found.items() if not _is_only_a_dimension(item)}
    dimensions = {name: named for name, item in found.items() if any(named := _dimensions(item))}
    arrays = {name: _decoded(path, item) for name, item in found.items()}
    return Opened(path, arrays, file, dimensions, lambda name: found[name].attrs)


def _is_only_a_dimension(item: h5py.Dataset) -> bool:
    return isinstance(name := item.attrs.get("NAME"), bytes) and name.startswith(_ONLY_A_DIMENSION)


def _dimensions(item: h5py.Dataset) -> tuple[str, ...]:
    if not {"DIMENSION_LIST", "DIMENSION_LABELS"} & item.attrs.keys():
        return ()
    return tuple(one.label or (one[0].name.lstrip("/") if len(one) else "") for one in item.dims)


def _decoded(path: Path, item: h5py.Dataset) -> Array:
    """With its packing undone in double precision, and its missing values as NaN."""
    plan = item.id.get_create_plist()
    for number, *_ in map(plan.get_filter, range(plan.get_nfilters())):
        if not h5py.h5z.filter_avail(number):
            from_extra("hdf5plugin", path, f"is compressed with HDF5's filter {number}")
        if not h5py.h5z.filter_avail(number):
            raise InputError(f"{path} needs HDF5's filter {number}. Point HDF5_PLUGIN_PATH at a plugin that has it.")
    given = {key: np.squeeze(item.attrs[key])[()] for key in (*_MISSING, *_PACKING) if key in item.attrs}
    given = {key: np.float64(value) if key in _PACKING else value for key, value in given.items()}
    if item.dtype.kind not in "fiu" or all(np.isnan(value).all() for value in given.values()):
        return item

    def fetch(index: tuple[Any, ...]) -> Any:
        import xarray

        raw = np.asarray(item[index], np.float64)
        packed = xarray.Dataset({"values": ([f"axis{axis}" for axis in range(raw.ndim)], raw, given)})
        return xarray.decode_cf(packed, decode_times=False)["values"].to_numpy()

    return Lazy(item.shape, item.dtype, fetch)
