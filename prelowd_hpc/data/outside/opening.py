"""Opening a file by its content, whatever it is called, as a set of named arrays."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from prelowd_hpc.data.outside import numpy_files
from prelowd_hpc.data.outside.stack import Array
from prelowd_hpc.errors import InputError

_MISSING, _PACKING = ("_FillValue", "missing_value"), ("scale_factor", "add_offset")


@dataclass(frozen=True)
class Opened:
    path: Path
    arrays: Mapping[str, Array]
    hdf5: h5py.File | None = None


@contextlib.contextmanager
def opened(path: Path, *, verify: bool = False) -> Iterator[Opened]:
    """Inside the block, a failed read is blamed on the file too. `verify` reads an archive whole, for its checksums."""
    try:
        with contextlib.ExitStack() as files:
            with path.open("rb") as file:
                start = file.read(6)
            if start == b"\x93NUMPY":
                yield Opened(path, {"": numpy_files.open_npy(path, files)})
            elif start.startswith(b"PK"):
                yield Opened(path, numpy_files.open_npz(path, files, verify))
            elif h5py.is_hdf5(path):
                hdf5 = files.enter_context(h5py.File(path, "r", locking=False))
                yield Opened(path, _datasets(hdf5), hdf5)
            else:
                raise InputError(f"{path} is not a NumPy or HDF5 file. Save the array with numpy.save or h5py.")
    except (FileNotFoundError, PermissionError, NotADirectoryError) as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except InputError:
        raise
    except (OSError, EOFError, ValueError, KeyError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is cut short or damaged ({error}). Copy it again.") from error


def _datasets(file: h5py.File) -> dict[str, Array]:
    names: list[str] = []
    file.visit_links(names.append)
    found = {
        name: item for name in names if isinstance(item := file.get(name), h5py.Dataset) and item.shape is not None
    }
    return {name: _Unpacked(item) if set(item.attrs) & {*_MISSING, *_PACKING} else item for name, item in found.items()}


class _Unpacked:
    """A NetCDF variable with its packing undone, and its missing values as NaN."""

    def __init__(self, dataset: h5py.Dataset) -> None:
        self._dataset, self.shape, self.dtype = dataset, dataset.shape, dataset.dtype

    def __getitem__(self, index: tuple[int | slice, ...]) -> NDArray[Any]:
        raw, given = self._dataset[index], self._dataset.attrs
        missing = np.isin(raw, [value for key in _MISSING for value in np.ravel(given.get(key, []))])
        scale = np.asarray(given.get("scale_factor", 1), np.float64)
        return np.where(missing, np.nan, raw * scale + given.get("add_offset", 0))
