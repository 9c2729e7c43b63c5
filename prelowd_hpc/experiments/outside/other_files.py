"""Arrays in Zarr stores, and in files of classic NetCDF, MATLAB 5 and torch. Nothing in them is run.

A file that its library maps into memory is opened anew for each read, or all that was read would stay there.
"""

import functools
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from prelowd_hpc.errors import InputError
from prelowd_hpc.experiments.outside.opened import Lazy, Opened, from_extra

_RAW: dict[str, Any] = {"decode_times": False, "decode_timedelta": False, "cache": False}
_OF_MATLAB = {"double": "f8", "single": "f4", "logical": "u1"}


def is_zarr(path: Path) -> bool:
    return any((path / name).is_file() for name in ("zarr.json", ".zgroup", ".zarray"))


def open_zarr(path: Path) -> Opened:
    import xarray

    zarr = from_extra("zarr", path, "is a Zarr store")
    root = zarr.open(str(path), mode="r")
    arrays = {"": root} if isinstance(root, zarr.Array) else dict(sorted(root.arrays()))
    named = (
        "_ARRAY_DIMENSIONS" in one.attrs or getattr(one.metadata, "dimension_names", None) for one in arrays.values()
    )
    if "" in arrays or not all(named):
        return Opened(path, arrays)
    dataset = xarray.open_dataset(path, engine="zarr", consolidated=False, **_RAW)
    return _labelled(path, dataset, lambda name, index: dataset.variables[name][index].values)


def open_classic_netcdf(path: Path) -> Opened:
    import xarray

    def fetch(name: str, index: tuple[Any, ...]) -> Any:
        with xarray.open_dataset(path, engine="scipy", **_RAW) as again:
            return again.variables[name][index].values

    with xarray.open_dataset(path, engine="scipy", **_RAW) as dataset:
        return _labelled(path, dataset, fetch)


def _labelled(path: Path, dataset: Any, fetch: Any) -> Opened:
    variables = dict(sorted(dataset.variables.items()))
    arrays = {name: Lazy(one.shape, one.dtype, functools.partial(fetch, name)) for name, one in variables.items()}
    dimensions = {name: one.dims for name, one in variables.items()}
    return Opened(path, arrays, None, dimensions, lambda name: variables[name].attrs)


def open_matlab(path: Path) -> Opened:
    """This format allows no reading of a part, so a variable is in memory whole. It holds 2 GB at most."""
    import scipy.io

    @functools.cache
    def whole(name: str) -> Any:
        values = scipy.io.loadmat(path, variable_names=[name])[name]
        if np.iscomplexobj(values):
            raise InputError(f"{path} ({name}) is complex. Save its real and imaginary parts as channels.")
        return values

    return Opened(
        path,
        {
            name: Lazy(shape, np.dtype(_OF_MATLAB.get(kind, kind)), functools.partial(_part, whole, name))
            for name, shape, kind in scipy.io.whosmat(path)
            if kind in _OF_MATLAB or "int" in kind
        },
    )


def _part(whole: Any, name: str, index: tuple[Any, ...]) -> Any:
    return whole(name)[index]


def open_torch(path: Path, is_archive: bool) -> Opened:
    import torch

    def tensors() -> dict[str, Any]:
        try:
            return dict(_tensors_in(torch.load(path, "cpu", weights_only=True, mmap=is_archive), ""))
        except pickle.UnpicklingError:
            raise InputError(
                f"{path} holds objects other than tensors, and loading them would run code. Save a tensor or a dict "
                "of tensors with torch.save, or arrays with numpy.savez."
            ) from None

    def fetch(name: str, index: tuple[Any, ...]) -> Any:
        return plain(again()[name][index]).copy()

    def plain(tensor: Any) -> Any:
        return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)

    again = tensors if is_archive else functools.cache(tensors)
    return Opened(
        path,
        {
            name: Lazy(tuple(one.shape), plain(one.new_empty(0)).dtype, functools.partial(fetch, name))
            for name, one in again().items()
        },
    )


def _tensors_in(saved: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(saved, Mapping | list | tuple):
        for key, value in saved.items() if isinstance(saved, Mapping) else enumerate(saved):
            yield from _tensors_in(value, f"{name}/{key}".lstrip("/"))
    elif hasattr(saved, "numpy"):
        yield name, saved
