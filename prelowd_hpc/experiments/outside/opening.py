"""Opening a file by its content, whatever it is called."""

import contextlib
import glob
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import h5py

from prelowd_hpc.errors import InputError
from prelowd_hpc.experiments.outside import hdf5_files, numpy_files, other_files
from prelowd_hpc.experiments.outside.opened import Opened

_TORCH_BEFORE_ARCHIVES = b"\x80\x02\x8a\x0a"


@contextlib.contextmanager
def opened(path: Path, *, verify: bool = False) -> Iterator[Opened]:
    """Inside the block, a failed read is blamed on the file too. `verify` reads an archive whole, for its checksums."""
    try:
        with contextlib.ExitStack() as files:
            yield _open(path, files, verify)
    except (FileNotFoundError, PermissionError, NotADirectoryError) as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except InputError:
        raise
    except (OSError, EOFError, ValueError, KeyError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is cut short or damaged ({error}). Copy it again.") from error


def _open(path: Path, files: contextlib.ExitStack, verify: bool) -> Opened:
    if other_files.is_zarr(path):
        return other_files.open_zarr(path)
    with path.open("rb") as file:
        start = file.read(16)
    if start.startswith(b"\x93NUMPY"):
        return Opened(path, {"": numpy_files.open_npy(path, files)})
    if start.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            if not any(name.endswith("/data.pkl") for name in archive.namelist()):
                return Opened(path, numpy_files.open_npz(path, files, verify))
    if start.startswith((b"PK", _TORCH_BEFORE_ARCHIVES)):
        return other_files.open_torch(path, is_archive=start.startswith(b"PK"))
    if h5py.is_hdf5(path):
        return hdf5_files.as_opened(path, files.enter_context(h5py.File(path, "r", locking=False)))
    if start.startswith((b"CDF\x01", b"CDF\x02")):
        return other_files.open_classic_netcdf(path)
    if start.startswith(b"CDF\x05"):
        raise InputError(f"{path} is NetCDF in the CDF-5 format. Convert it: nccopy -k nc4 {path.name} new.nc")
    if start.startswith(b"MATLAB 5.0"):
        return other_files.open_matlab(path)
    raise InputError(
        f"{path} is not a NumPy or HDF5 file, nor one of NetCDF, Zarr, MATLAB or torch. "
        "Save the array with numpy.save or xarray."
    )


def in_natural_order(name: str | Path) -> str:
    """A key that puts run2 before run10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(name))


def matches(path: str) -> list[str]:
    """The files of a pattern such as run*.h5."""
    folder = next((place for place in Path(path).parents if place.exists()), Path())
    found = [] if Path(path).exists() else glob.glob(str(Path(path).relative_to(folder)), root_dir=folder)
    return [str(folder / name) for name in sorted(found, key=in_natural_order)] or [path]
