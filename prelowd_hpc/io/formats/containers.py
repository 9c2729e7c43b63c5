"""NetCDF, Zarr, HDF5, NumPy, MATLAB and torch files as Datasets of lazy, CF-decoded arrays.

A file is recognised by its content, and nothing in it is run. No file is kept open: each read opens it again. So the
user's own code may have it open too, thousands of files can be read as one, and pages that a library maps into memory
are given back.
"""

import contextlib
import functools
import importlib
import math
import mmap
import pickle
import shutil
import struct
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import IO, Any

import h5py
import numpy as np
import xarray as xr
from numpy.typing import NDArray

from prelowd_hpc.errors import InputError
from prelowd_hpc.io import lazy

NAMELESS = "u"  # the name of a file's only array, if it has none
REVERSED = "MATLAB_class"  # an attribute of arrays whose axes are stored in the reverse of the order that MATLAB shows

_MAPPED_BYTES = 32 * 2**20
_TORCH_BEFORE_ARCHIVES = b"\x80\x02\x8a\x0a"
_PACKING = ("scale_factor", "add_offset")
_VALID = ("valid_range", "valid_min", "valid_max")

Version = tuple[int, ...]  # of a file: it differs once the file has been written to
Variables = dict[str, xr.Variable]


def unnamed_dims(name: str, rank: int) -> list[str]:
    """Stand-ins for the names of an array's dimensions, which no other array shares."""
    return [f"?{axis} {name}" for axis in range(rank)]


def is_unnamed(dim: Hashable) -> bool:
    return str(dim).startswith("?")


def text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def is_zarr(path: Path) -> bool:
    return any((path / name).is_file() for name in ("zarr.json", ".zgroup", ".zarray"))


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turn a library's failure to read the file into an error that names it."""
    try:
        yield
    except (FileNotFoundError, PermissionError, NotADirectoryError) as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except InputError:
        raise
    except (OSError, EOFError, ValueError, KeyError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is cut short or damaged ({error}). Copy it again.") from error


def open_container(path: Path) -> xr.Dataset | None:
    """All arrays of a binary file, or None if it has none of the known formats.

    An array within a group, struct or dict is called by its path, as in "train/u". Dimensions that the file does not
    name get `unnamed_dims`.
    """
    if is_zarr(path):
        return _zarr(path)
    with path.open("rb") as file:
        start = file.read(16)
    if start.startswith(b"\x93NUMPY"):
        return _npy(path)
    if start.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
        if "[Content_Types].xml" in names or "mimetype" in names:
            raise InputError(f"{path} is a spreadsheet's own format. Save the sheet as CSV.")
        return _torch(path, mapped=True) if any(name.endswith("/data.pkl") for name in names) else _npz(path)
    if start.startswith(_TORCH_BEFORE_ARCHIVES):
        return _torch(path, mapped=False)
    if start.startswith((b"CDF\x01", b"CDF\x02")):
        return cf_decoded(_with_xarray(path, lambda: _undecoded(path, engine="scipy")), is_netcdf=True)
    if start.startswith(b"CDF\x05"):
        raise InputError(f"{path} is NetCDF in the CDF-5 format. Convert it: nccopy -k nc4 {path.name} new.nc")
    if start.startswith(b"MATLAB 5.0"):
        return _matlab_5(path)
    return _hdf5(path) if h5py.is_hdf5(path) else None


def _version(path: Path) -> Version:
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns


def _variable(
    path: Path, like: Any, dims: Sequence[Hashable], fetch: Callable[[lazy.Index], Any], attrs: Any = None
) -> xr.Variable:
    """A lazy variable with the shape and dtype of `like`, which refuses to mix two versions of its file."""
    version = _version(path)

    def checked_fetch(index: lazy.Index) -> Any:
        with blaming(path):
            if _version(path) != version:
                raise InputError(f"{path} has changed since it was opened. Read it again.")
            return fetch(index)

    return lazy.fetched(dims, like.shape, like.dtype, checked_fetch, attrs)


def _optional(module: str, path: Path, what: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f"{path} {what}, which needs {module}. Run: pip install 'prelowd-hpc[files]'") from None


# NetCDF and Zarr, which xarray reads


def _undecoded(source: Any, **options: Any) -> xr.Dataset:
    return xr.open_dataset(source, decode_cf=False, cache=False, **options)


def _with_xarray(path: Path, opened: Callable[[], contextlib.AbstractContextManager[xr.Dataset]]) -> xr.Dataset:
    def fetch(name: Hashable, index: lazy.Index) -> NDArray[Any]:
        with opened() as again:
            return again.variables[name][index].values

    with opened() as dataset:
        variables = {
            name: one.to_base_variable()
            if name in dataset.indexes
            else _variable(path, one, one.dims, functools.partial(fetch, name), one.attrs)
            for name, one in sorted(dataset.variables.items())
        }
        return xr.Dataset(variables, attrs=dataset.attrs)


def _netcdf_4(path: Path) -> xr.Dataset:
    @contextlib.contextmanager
    def opened() -> Iterator[xr.Dataset]:
        with path.open("rb") as file, _undecoded(file, engine="h5netcdf") as dataset:  # a file object takes no lock
            yield dataset

    return _with_xarray(path, opened)


def _zarr(path: Path) -> xr.Dataset:
    zarr = _optional("zarr", path, "is a Zarr store")
    root = zarr.open(str(path), mode="r")
    arrays = {NAMELESS: root} if isinstance(root, zarr.Array) else dict(sorted(root.arrays()))
    dims = {
        name: one.attrs.get("_ARRAY_DIMENSIONS") or getattr(getattr(one, "metadata", None), "dimension_names", None)
        for name, one in arrays.items()
    }
    if not isinstance(root, zarr.Array) and all(dims[name] for name, one in arrays.items() if one.shape):
        with contextlib.suppress(KeyError):  # xarray wants even a scalar to list its dimensions
            dataset = _undecoded(path, engine="zarr", consolidated=False)
            return cf_decoded(_with_xarray(path, lambda: contextlib.nullcontext(dataset)))
    variables = {
        name: _variable(path, one, dims[name] or unnamed_dims(name, one.ndim), one.__getitem__, dict(one.attrs))
        for name, one in arrays.items()
    }
    return cf_decoded(xr.Dataset(variables, attrs=dict(root.attrs)))


def cf_decoded(dataset: xr.Dataset, *, is_netcdf: bool = False, in_double: bool = False) -> xr.Dataset:
    """With packing undone and missing values as NaN. Times stay numbers.

    Args:
        dataset: As it is stored.
        is_netcdf: Whether values that were never written hold NetCDF's default fill value.
        in_double: Whether to unpack in double precision, whatever the type of `scale_factor`.
    """
    variables = {}
    for name, variable in dataset.variables.items():
        variable = variable.to_base_variable().copy(deep=False)
        attrs, dtype = variable.attrs, variable.dtype
        attrs.pop("coordinates", None)
        if dtype.kind in "fiu":
            attrs |= {key: np.float64(np.squeeze(attrs[key])) for key in _PACKING if key in attrs and in_double}
            is_whole_coordinate = dtype.kind != "f" and name in dataset.dims
            if is_netcdf and dtype.itemsize > 1 and "_Unsigned" not in attrs and not is_whole_coordinate:
                attrs.setdefault("_FillValue", _default_fill(dtype))
            if attrs.keys() & _VALID and name not in dataset.dims:
                variable = _invalid_as_missing(variable)
        variables[name] = variable
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", xr.SerializationWarning)  # of several fill values, all of which are meant
        return xr.decode_cf(xr.Dataset(variables, attrs=dataset.attrs), decode_times=False, decode_timedelta=False)


def _default_fill(dtype: np.dtype[Any]) -> Any:
    from h5netcdf.legacyapi import default_fillvals

    return dtype.type(default_fillvals.get(dtype.str[1:], np.nan))


def _invalid_as_missing(packed: xr.Variable) -> xr.Variable:
    """Apply CF's `valid_range`, `valid_min` and `valid_max`, which xarray leaves to its users."""
    attrs, dtype = dict(packed.attrs), packed.dtype
    if dtype.kind == "i" and text(attrs.pop("_Unsigned", "")).lower() == "true":
        dtype = np.dtype(f"u{dtype.itemsize}")

    def as_stored(value: Any) -> Any:
        value = np.asarray(value)
        return value.astype(packed.dtype).view(dtype) if value.dtype.kind == "i" and dtype != packed.dtype else value

    def limit(value: Any) -> Any:
        if np.asarray(value).dtype.kind == "f" and dtype.kind != "f":  # then it is in the unpacked units
            return np.round((value - attrs.get("add_offset", 0)) / attrs.get("scale_factor", 1))
        return as_stored(value)

    low, high = attrs.get("valid_range", (attrs.get("valid_min", -np.inf), attrs.get("valid_max", np.inf)))
    low, high = sorted((limit(low), limit(high)))
    attrs |= {key: as_stored(attrs[key]) for key in ("_FillValue", "missing_value") if key in attrs}
    exact = np.result_type(dtype, np.float32)

    def masked(values: NDArray[Any]) -> NDArray[Any]:
        values = values.view(dtype)
        return np.where((values >= low) & (values <= high), values.astype(exact), np.nan)

    variable = lazy.mapped(packed, masked, exact)
    variable.attrs = {key: value for key, value in attrs.items() if key not in _VALID}
    return variable


# HDF5, and so NetCDF-4 and MATLAB 7.3


def open_hdf5(path: Path) -> h5py.File:
    """Open an HDF5 file for reading, without a lock, which many network file systems lack.

    If this process already holds the file with a lock, it is opened with one.
    """
    try:
        return h5py.File(path, "r", locking=False)
    except OSError as error:
        if "locking" not in str(error):
            raise
        return h5py.File(path, "r")


def _hdf5(path: Path) -> xr.Dataset:
    with open_hdf5(path) as file:
        names: list[str] = []
        file.visit_links(names.append)
        items = {name: one for name in names if isinstance(one := file.get(name), h5py.Dataset)}
        items = {name: one for name, one in items.items() if one.shape is not None and not name.startswith("#")}
        for item in items.values():
            _load_filters(path, item)
        is_netcdf = "_NCProperties" in file.attrs or any("_Netcdf4Dimid" in one.attrs for one in items.values())
        if is_netcdf and not any("/" in name for name in items):
            return cf_decoded(_netcdf_4(path), is_netcdf=True, in_double=True)
        variables: Variables = {}
        for name, item in items.items():
            variables |= _hdf5_arrays(path, name, item)
        dataset = xr.Dataset(_with_consistent_dims(variables), attrs=dict(file.attrs))
    return cf_decoded(dataset, is_netcdf=is_netcdf, in_double=True)


def _load_filters(path: Path, item: h5py.Dataset) -> None:
    plan = item.id.get_create_plist()
    for number, *_ in map(plan.get_filter, range(plan.get_nfilters())):
        if not h5py.h5z.filter_avail(number):
            _optional("hdf5plugin", path, f"is compressed with HDF5's filter {number}")
        if not h5py.h5z.filter_avail(number):
            raise InputError(f"{path} needs HDF5's filter {number}. Point HDF5_PLUGIN_PATH at a plugin that has it.")


def _hdf5_arrays(path: Path, name: str, item: h5py.Dataset, location: str | None = None) -> Variables:
    """One array, or those of a cell array of MATLAB, or none if the item holds no data."""
    attrs = {key: item.attrs[key] for key in item.attrs if key not in ("DIMENSION_LIST", "REFERENCE_LIST")}
    kind = text(attrs.get(REVERSED, ""))
    if kind == "char" or "MATLAB_empty" in attrs or text(attrs.get("NAME", "")).startswith("This is a netCDF dim"):
        return {}
    if kind == "cell":
        cells = [item.file[reference] for reference in item[()].ravel()]
        members = [
            _hdf5_arrays(path, f"{name}/{number}", cell, cell.name)
            for number, cell in enumerate(cells)
            if isinstance(cell, h5py.Dataset)
        ]
        return {key: variable for member in members for key, variable in member.items()}
    is_complex = item.dtype.names == ("real", "imag")

    def fetch(index: lazy.Index) -> Any:
        with open_hdf5(path) as file:
            values = file[location or name][index]
        return values["real"] + 1j * values["imag"] if is_complex else values

    dims = unnamed_dims(name, item.ndim)
    if item.is_scale and item.ndim == 1:
        dims = [name]
    elif {"DIMENSION_LIST", "DIMENSION_LABELS"} & item.attrs.keys():
        dims = [_dim_name(one) or dim for one, dim in zip(item.dims, dims, strict=True)]
        dims = [f"{dim} {axis}" if dim in dims[:axis] else dim for axis, dim in enumerate(dims)]
    dtype = np.result_type(item.dtype["real"], np.complex64) if is_complex else item.dtype
    return {name: _variable(path, np.broadcast_to(np.empty((), dtype), item.shape), dims, fetch, attrs)}


def _dim_name(dim: Any) -> str:
    """The name of an HDF5 dimension: that of its dimension scale, which is its coordinate, or else its label."""
    return str(dim[0].name.lstrip("/") if len(dim) else dim.label)


def _with_consistent_dims(variables: Variables) -> Variables:
    """Rename dimensions that share a name and differ in length. HDF5 allows those, and a Dataset does not."""
    sizes: dict[Hashable, int] = {}
    for name, variable in variables.items():
        dims = [dim if sizes.setdefault(dim, n) == n else f"{dim} {n}" for dim, n in variable.sizes.items()]
        variables[name] = lazy.renamed(variable, dims)
    return variables


# NumPy


def _npy(path: Path) -> xr.Dataset:
    with path.open("rb") as file:
        array = _array_in(path, NAMELESS, file, path.stat().st_size, lambda: (path.open("rb"), 0))
    return xr.Dataset({NAMELESS: array})


def _npz(path: Path) -> xr.Dataset:
    def locate(member: str) -> tuple[IO[bytes], int]:
        unpacked = _unpacked(path, version)
        if member not in unpacked:
            unpacked[member] = _unpack(path, member)
        copy, start = unpacked[member]
        return open(copy.fileno(), "rb", closefd=False) if copy else path.open("rb"), start

    variables, version = {}, _version(path)
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.filename.endswith(".npy"):
                with archive.open(member) as file:
                    name, find = member.filename.removesuffix(".npy"), functools.partial(locate, member.filename)
                    variables[name] = _array_in(path, name, file, member.file_size, find)
    return xr.Dataset(variables)


@functools.lru_cache(maxsize=1)
def _unpacked(path: Path, version: Version) -> dict[str, tuple[IO[bytes] | None, int]]:
    """What `_unpack` gave for the members of the archive that was read last."""
    return {}


def _unpack(path: Path, name: str) -> tuple[IO[bytes] | None, int]:
    """Verify a member's checksum, and return a temporary copy if it is compressed, or else where it starts."""
    with zipfile.ZipFile(path) as archive, archive.open(member := archive.getinfo(name)) as packed:
        if member.compress_type != zipfile.ZIP_STORED:
            copy = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (it is closed when the cache lets go of it)
            shutil.copyfileobj(packed, copy)
            return copy, 0
        while packed.read(2**22):
            pass
    with path.open("rb") as file:
        file.seek(member.header_offset + 26)  # the lengths of the name and the extra field, in the local header
        return None, member.header_offset + 30 + sum(struct.unpack("<2H", file.read(4)))


def _array_in(
    path: Path, name: str, stream: IO[bytes], size: int, locate: Callable[[], tuple[IO[bytes], int]]
) -> xr.Variable:
    """The array of a .npy stream of `size` bytes. `locate` opens a real file that holds it, and says at which byte."""
    npy = np.lib.format
    header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = header(stream)
    offset, needed = stream.tell(), math.prod(shape) * dtype.itemsize
    if (there := size - offset) < needed and not dtype.hasobject:
        place = "" if is_fortran or not shape else f", in trajectory {there * shape[0] // needed}"
        raise InputError(f"{path} is cut short{place}: it holds {there:,} of {needed:,} bytes. Copy it again.")

    def fetch(index: lazy.Index) -> NDArray[Any]:
        if dtype.hasobject:
            raise InputError(f"{path}: {name} is an object array. Loading it would run pickled code.")
        file, start = locate()
        with file:
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        view = np.ndarray(shape, dtype, pages, start + offset, order="F" if is_fortran else "C")[(*index, ...)]
        out = np.empty_like(view)
        _copy_mapped(view, out, pages)
        return out

    return _variable(path, np.broadcast_to(np.empty((), dtype), shape), unnamed_dims(name, len(shape)), fetch)


def _copy_mapped(view: NDArray[Any], out: NDArray[Any], pages: mmap.mmap) -> None:
    """Copy a memory-mapped `view` into `out` in parts, since mapped pages count as the process's memory."""
    spans = [(size - 1) * step for size, step in zip(view.shape, view.strides, strict=True)]
    if sum(spans) > _MAPPED_BYTES:
        axis = spans.index(max(spans))
        for halves in zip(np.array_split(view, 2, axis), np.array_split(out, 2, axis), strict=True):
            _copy_mapped(*halves, pages)
    else:
        out[...] = view
        pages.madvise(mmap.MADV_DONTNEED)


# MATLAB 5 and torch


def _nested(path: Path, load: Callable[[], Mapping[str, Any]], as_numpy: Callable[[Any], NDArray[Any]]) -> xr.Dataset:
    def fetch(name: str, index: lazy.Index) -> NDArray[Any]:
        return as_numpy(load()[name][index]).copy()

    variables = {}
    for name, array in load().items():
        like = np.broadcast_to(np.empty((), as_numpy(array[None][:0]).dtype), tuple(array.shape))
        variables[name] = _variable(path, like, unnamed_dims(name, array.ndim), functools.partial(fetch, name))
    return xr.Dataset(variables)


def _matlab_5(path: Path) -> xr.Dataset:
    return _nested(path, functools.partial(_matlab_arrays, path, _version(path)), np.asarray)


@functools.lru_cache(maxsize=1)
def _matlab_arrays(path: Path, version: Version) -> dict[str, NDArray[Any]]:
    """All arrays of a MATLAB 5 file by path. The format cannot be read in part, so the last file stays in memory."""
    import scipy.io

    def arrays(name: str, value: Any) -> Iterator[tuple[str, NDArray[Any]]]:
        if not isinstance(value, np.ndarray) or not value.size:
            return
        if value.dtype.names and value.size == 1:
            for key in value.dtype.names:
                yield from arrays(f"{name}/{key}", value.flat[0][key])
        elif value.dtype.kind == "O":
            for number, cell in enumerate(value.ravel("F")):
                yield from arrays(f"{name}/{number}", cell)
        elif value.dtype.kind in "fiucb":
            # MATLAB stores whole doubles as integers, and times such as 0:100 must not pass for a count of snapshots.
            yield name, value.astype(float) if value.dtype.kind in "iu" and value.size == max(value.shape) else value

    saved = scipy.io.loadmat(path, appendmat=False)
    return dict(one for name, value in saved.items() if not name.startswith("__") for one in arrays(name, value))


def _torch(path: Path, mapped: bool) -> xr.Dataset:
    import torch

    def tensors(saved: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
        if isinstance(saved, torch.Tensor):
            yield name or NAMELESS, saved
        elif isinstance(saved, Mapping | list | tuple):
            for key, value in saved.items() if isinstance(saved, Mapping) else enumerate(saved):
                yield from tensors(value, f"{name}/{key}".lstrip("/"))

    def load() -> dict[str, torch.Tensor]:
        try:
            return dict(tensors(torch.load(path, "cpu", weights_only=True, mmap=mapped), ""))
        except pickle.UnpicklingError:
            raise InputError(
                f"{path} holds objects other than tensors, and loading them would run code. Save a tensor or a dict "
                "of tensors with torch.save, or arrays with numpy.savez."
            ) from None

    return _nested(path, load if mapped else functools.cache(load), tensor_as_numpy)


def tensor_as_numpy(tensor: Any) -> NDArray[Any]:
    """Convert a tensor on any device to NumPy. bfloat16, which NumPy lacks, becomes float32 without loss."""
    return np.asarray((tensor.float() if "bfloat16" in str(tensor.dtype) else tensor).numpy(force=True))
