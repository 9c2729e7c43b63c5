"""Datasets as HDF5 shards with a manifest. Each trajectory has a CRC, so that every read is checked."""

import contextlib
import hashlib
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from prelowd_hpc.errors import DamagedError, check_format
from prelowd_hpc.io.files import atomic, set_aside
from prelowd_hpc.io.records import MANIFEST, read_record, write_record

if TYPE_CHECKING:
    import h5py

FORMAT_VERSION = 1
_MAX_BYTES = 64 * 2**20

Trajectories = NDArray[np.float32]
Blocks = Iterable[NDArray[np.float32]]  # one trajectory, as runs of snapshots


def split(samples: int, shape: Sequence[int]) -> list[range]:
    """The trajectories of each shard. The split depends on the dataset alone, never on the number of ranks."""
    size = max(1, min(_MAX_BYTES // (4 * math.prod(shape)), math.ceil(samples / 8)))
    return [range(start, min(start + size, samples)) for start in range(0, samples, size)]


def file_name(number: int) -> str:
    return f"shard-{number:05}.h5"


def _hdf5_file(file: Path | BinaryIO, mode: str, **options: Any) -> "h5py.File":
    import h5py  # only here, so that the commands of a login node load HDF5 only if they must open a shard

    return h5py.File(file, mode, **options)


@contextlib.contextmanager
def new_hdf5(path: Path) -> Iterator["h5py.File"]:
    """Create an HDF5 file atomically, through a Python file object.

    HDF5's own driver takes locks, which many network file systems lack, and can crash when the disk is full.
    """
    with atomic(path) as temporary, temporary.open("w+b") as raw, _hdf5_file(raw, "w", libver=("v110", "v110")) as file:
        yield file


def write(path: Path, indices: range, shape: Sequence[int], trajectories: Iterable[Blocks]) -> None:
    """Stream trajectories of `shape`, (snapshots, channels, *grid), into a new shard."""
    with new_hdf5(path) as file:
        file.attrs.update(format_version=FORMAT_VERSION, first=indices.start)
        u = file.create_dataset("u", (len(indices), *shape), dtype="<f4", track_times=False)
        sums = []
        for row, blocks in zip(range(len(indices)), trajectories, strict=True):
            done = checksum = 0
            for block in blocks:
                values = np.ascontiguousarray(block, dtype="<f4")
                u[row, done : done + len(values)] = values
                done, checksum = done + len(values), zlib.crc32(values.data, checksum)
            sums.append(checksum)
        file.create_dataset("crc32", data=np.array(sums, dtype="<u4"), track_times=False)


def read(path: Path, first: int, rows: Iterable[int]) -> Iterator[Trajectories]:
    """Yield these rows of the shard that starts at trajectory `first`."""
    with _open(path, first) as file:
        u, sums = file["u"], file["crc32"][:]
        for row in rows:
            values = u[row]
            _check(zlib.crc32(values.data) == sums[row], path, first + row)
            yield values


@contextlib.contextmanager
def opened(path: Path, first: int, row: int, check: bool = True) -> Iterator[Callable[[slice], Trajectories]]:
    """Open one trajectory of a shard, and yield a function from a slice of times to (times, channels, *grid).

    With `check` its checksum is verified first. The trajectory is never in memory whole.
    """
    if check:
        with _open(path, first) as file:
            u, checksum = file["u"], 0
            size = max(1, 2**17 // math.prod(u.shape[2:]))
            for start in range(0, u.shape[1], size):
                checksum = zlib.crc32(u[row, start : start + size].data, checksum)
            _check(checksum == file["crc32"][row], path, first + row)
    with _hdf5_file(path, "r", locking=False) as file:  # outside `_open`, which would blame the caller's errors on it
        yield lambda times: file["u"][row, times]


def _check(matches: bool, path: Path, index: int) -> None:
    if not matches:
        raise DamagedError(f"{path} is damaged: trajectory {index} does not match its checksum.")


def is_whole(path: Path, indices: range) -> bool:
    """Whether the shard exists, and holds all these trajectories with the right checksums."""
    try:
        return path.exists() and sum(1 for _ in read(path, indices.start, range(len(indices)))) == len(indices)
    except DamagedError:
        return False


def describe(path: Path, indices: range) -> dict[str, Any]:
    """The shard's entry in the manifest."""
    return {"file": path.name, "first": indices.start, "count": len(indices), "sha256": sha256(path)}


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


@contextlib.contextmanager
def _open(path: Path, first: int) -> Iterator["h5py.File"]:
    try:
        with _hdf5_file(path, "r", locking=False) as file:
            check_format(int(file.attrs["format_version"]), FORMAT_VERSION, path)
            if file.attrs["first"] != first:
                raise DamagedError(f"{path} is damaged: it holds another part of the dataset.")
            yield file
    except (OSError, KeyError, IndexError, RuntimeError) as error:
        if getattr(error, "errno", None):  # the file system's trouble says nothing about the file
            raise
        raise DamagedError(f"{path} is damaged: {error}") from error


def write_manifest(folder: Path, shape: Sequence[int], entries: list[dict[str, Any]], **about: Any) -> None:
    """Mark the dataset as complete. `shape` is that of one trajectory."""
    whole = [sum(entry["count"] for entry in entries), *shape]
    write_record(folder / MANIFEST, about | {"shape": whole, "shards": entries})


class ShardedDataset:
    """A folder of shards with its manifest, of shape (trajectories, snapshots, channels, *grid)."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_record(folder / MANIFEST)
        self.shape: tuple[int, ...] = tuple(self.manifest["shape"])  # (trajectories, snapshots, channels, *grid)

    def read(self, indices: Sequence[int]) -> Trajectories:
        """Read these trajectories, in this order, as float32 (len(indices), snapshots, channels, *grid).

        A damaged shard raises DamagedError. If it is a task's, it is set aside, to be made again.
        """
        wanted = np.asarray(indices)
        if len(wanted) and not 0 <= wanted.min() <= wanted.max() < self.shape[0]:
            raise IndexError(f"{self.folder} holds trajectories 0 to {self.shape[0] - 1}.")
        out = np.empty((len(wanted), *self.shape[1:]), dtype=np.float32)
        for entry in self.manifest["shards"]:
            first, path = entry["first"], self.folder / entry["file"]
            places = np.flatnonzero((wanted >= first) & (wanted < first + entry["count"]))
            if not len(places):
                continue
            try:
                for place, values in zip(places, read(path, first, wanted[places] - first), strict=True):
                    out[place] = values
            except DamagedError:
                self._set_aside(path)
                raise
        return out

    @contextlib.contextmanager
    def opened(self, index: int, *, check: bool = True) -> Iterator[Callable[[slice], Trajectories]]:
        """One trajectory, to be read a few snapshots at a time."""
        entry = next(entry for entry in self.manifest["shards"] if 0 <= index - entry["first"] < entry["count"])
        with contextlib.ExitStack() as stack:
            try:
                read = stack.enter_context(
                    opened(self.folder / entry["file"], entry["first"], index - entry["first"], check)
                )
            except DamagedError:
                self._set_aside(self.folder / entry["file"])
                raise
            yield read

    def _set_aside(self, shard: Path) -> None:
        """Rename a damaged shard if it is in a task's folder, where it is made again.

        Any other folder is the user's.
        """
        if self.manifest.get("id") == self.folder.name:
            set_aside(shard)

    def problems(self) -> Iterator[tuple[Path, str]]:
        """Every shard that differs from the manifest, and how."""
        for entry in self.manifest["shards"]:
            path = self.folder / entry["file"]
            if not path.exists():
                yield path, "missing"
            elif sha256(path) != entry["sha256"]:
                yield path, "damaged: it does not match its checksum"
