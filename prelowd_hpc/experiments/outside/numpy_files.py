"""Arrays in .npy and .npz files, read slice by slice with bounded memory. Nothing is unpickled."""

import contextlib
import math
import mmap
import shutil
import struct
import tempfile
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from prelowd_hpc.errors import InputError

_MAPPED_BYTES = 32 * 2**20


class DescribedArray:
    """An array of which only the header is read. It is refused if its values are asked for."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype = shape, dtype

    def __getitem__(self, index: tuple[int | slice, ...]) -> NDArray[Any]:
        raise TypeError(f"{self.dtype} is not a numeric type")


class MappedArray(DescribedArray):
    """Mapped pages count as the process's memory until they are given back, which NumPy's memmap never does."""

    def __init__(self, file: IO[bytes], shape: tuple[int, ...], fortran: bool, dtype: np.dtype[Any]) -> None:
        super().__init__(shape, dtype)
        self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._array: NDArray[Any] = np.ndarray(shape, dtype, self._map, file.tell(), order="F" if fortran else "C")

    def __getitem__(self, index: tuple[int | slice, ...]) -> NDArray[Any]:
        view = self._array[(*index, ...)]
        out = np.empty_like(view)
        self._copy(view, out)
        return out

    def _copy(self, view: NDArray[Any], out: NDArray[Any]) -> None:
        spans = [(size - 1) * step for size, step in zip(view.shape, view.strides, strict=True)]
        if sum(spans) > _MAPPED_BYTES:
            axis = spans.index(max(spans))
            for halves in zip(np.array_split(view, 2, axis), np.array_split(out, 2, axis), strict=True):
                self._copy(*halves)
        else:
            out[...] = view
            self._map.madvise(mmap.MADV_DONTNEED)


def open_npy(path: Path, files: contextlib.ExitStack) -> DescribedArray:
    return _array_at(files.enter_context(path.open("rb")), path.stat().st_size, path)


def open_npz(path: Path, files: contextlib.ExitStack, verify: bool) -> dict[str, DescribedArray]:
    """A compressed member is first unpacked to a temporary file, since only that allows reading in any order."""
    arrays = {}
    archive, raw = files.enter_context(zipfile.ZipFile(path)), files.enter_context(path.open("rb"))
    if verify and (name := archive.testzip()):
        raise zipfile.BadZipFile(f"{name} does not match its checksum")
    for member in archive.infolist():
        if not member.filename.endswith(".npy"):
            continue
        file: IO[bytes] = raw
        if member.compress_type == zipfile.ZIP_STORED:
            raw.seek(member.header_offset + 26)  # the lengths of the name and the extra field, in the local header
            raw.seek(sum(struct.unpack("<2H", raw.read(4))), 1)
        else:
            file = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 (the stack closes it)
            with archive.open(member) as packed:
                shutil.copyfileobj(packed, file)
            file.seek(0)
        arrays[member.filename.removesuffix(".npy")] = _array_at(file, file.tell() + member.file_size, path)
    return arrays


def _array_at(file: IO[bytes], end: int, path: Path) -> DescribedArray:
    formats = np.lib.format
    header = formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
    shape, fortran, dtype = header(file)
    if dtype.hasobject or 0 in shape:
        return DescribedArray(shape, dtype)
    there, needed = end - file.tell(), math.prod(shape) * dtype.itemsize
    if there < needed:
        place = "" if fortran or not shape else f", in trajectory {there * shape[0] // needed}"
        raise InputError(f"{path} is cut short{place}: it holds {there:,} of {needed:,} bytes. Copy it again.")
    return MappedArray(file, shape, fortran, dtype)
