"""A finished dataset: its manifest, and checked reads of its trajectories."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from prelowd_hpc.data import shards
from prelowd_hpc.errors import DamagedError
from prelowd_hpc.storage.files import set_aside
from prelowd_hpc.storage.records import read_record, write_record
from prelowd_hpc.workspace.layout import MANIFEST


def write_manifest(folder: Path, shape: Sequence[int], entries: list[dict[str, Any]], **about: Any) -> None:
    """Mark the dataset as complete. `shape` is that of one trajectory."""
    whole = [sum(entry["count"] for entry in entries), *shape]
    write_record(folder / MANIFEST, about | {"shape": whole, "shards": entries})


class Dataset:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_record(folder / MANIFEST)
        self.shape: tuple[int, ...] = tuple(self.manifest["shape"])  # (trajectories, snapshots, channels, *grid)

    def read(self, indices: Sequence[int]) -> shards.Trajectories:
        """These trajectories, in this order. A damaged shard is set aside, so that it is generated again."""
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
                for place, values in zip(places, shards.read(path, first, wanted[places] - first), strict=True):
                    out[place] = values
            except DamagedError:
                set_aside(path)
                raise
        return out

    @contextlib.contextmanager
    def opened(self, index: int, *, check: bool = True) -> Iterator[Callable[[slice], shards.Trajectories]]:
        """One trajectory, to be read a few snapshots at a time."""
        entry = next(entry for entry in self.manifest["shards"] if 0 <= index - entry["first"] < entry["count"])
        with contextlib.ExitStack() as stack:
            try:
                read = stack.enter_context(
                    shards.opened(self.folder / entry["file"], entry["first"], index - entry["first"], check)
                )
            except DamagedError:
                set_aside(self.folder / entry["file"])
                raise
            yield read

    def problems(self) -> Iterator[tuple[Path, str]]:
        """Every shard that differs from the manifest, and how."""
        for entry in self.manifest["shards"]:
            path = self.folder / entry["file"]
            if not path.exists():
                yield path, "missing"
            elif shards.sha256(path) != entry["sha256"]:
                yield path, "damaged: it does not match its checksum"
