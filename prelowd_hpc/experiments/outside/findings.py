"""What one pass over outside data finds besides its digest, for the checks of a study that names it."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from prelowd_hpc.errors import check_format
from prelowd_hpc.io.digests import hash_snapshots
from prelowd_hpc.io.files import atomic
from prelowd_hpc.io.shards import Blocks

FORMAT_VERSION = 1
_SAMPLE_VALUES, _SAMPLE_SNAPSHOTS = 2**20, 16


class Findings:
    def __init__(self, shape: tuple[int, ...]) -> None:
        count, snapshots, channels, *grid = shape
        kept = min(count, _SAMPLE_SNAPSHOTS, max(1, _SAMPLE_VALUES // math.prod(shape[2:])))
        self.hashes = np.zeros((count, snapshots), np.uint64)  # of each snapshot
        self.changes = np.zeros(channels, bool)  # whether the channel does, in any trajectory
        self.varies = np.zeros(channels, bool)  # likewise over space
        self.sample = np.zeros((kept, channels, *grid), np.float32)  # the last snapshots of the first trajectories

    def passing(self, trajectories: Iterable[Blocks]) -> Iterator[Blocks]:
        return (self._passing(row, blocks) for row, blocks in enumerate(trajectories))

    def _passing(self, row: int, blocks: Blocks) -> Blocks:
        done, first = 0, None
        for block in blocks:
            block = np.ascontiguousarray(block)
            first = block[0].copy() if first is None else first
            self.hashes[row, done : (done := done + len(block))] = hash_snapshots(block)
            for channel in np.flatnonzero(~self.changes):
                self.changes[channel] = (block[:, channel] != first[channel]).any()
            for channel in np.flatnonzero(~self.varies):
                self.varies[channel] = np.ptp(first[channel]) > 0
            if row < len(self.sample):
                self.sample[row] = block[-1]
            yield block

    def save(self, path: Path) -> None:
        with atomic(path) as temporary, temporary.open("wb") as file:
            np.savez(file, format_version=FORMAT_VERSION, **vars(self))

    @classmethod
    def load(cls, path: Path, shape: tuple[int, ...]) -> "Findings":
        findings = cls(shape)
        with np.load(path) as file:
            check_format(int(file["format_version"]), FORMAT_VERSION, path)
            vars(findings).update({name: file[name] for name in vars(findings)})
        return findings
