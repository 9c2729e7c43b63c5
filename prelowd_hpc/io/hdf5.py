"""A stream for writing HDF5. The library cannot close a file after a failed write, and then crashes the process."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any


class ShieldedStream(io.BufferedIOBase):
    """A file that never reports a failure to its writer. `check` raises the first one."""

    def __init__(self, file: io.FileIO) -> None:
        self._file = file
        self._failure: BaseException | None = None

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except BaseException as failure:  # a signal's too
            self._failure = self._failure or failure
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return self._file.truncate(size)
        except BaseException as failure:
            self._failure = self._failure or failure
            return size or 0

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(buffer) or 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)


@contextlib.contextmanager
def shielded(path: Path) -> Iterator[ShieldedStream]:
    """A new file to give to h5py or h5netcdf. Close that inside the block, which raises any failure as it ends."""
    with io.FileIO(path, "w+") as file:
        stream = ShieldedStream(file)
        try:
            yield stream
        finally:
            stream.check()
