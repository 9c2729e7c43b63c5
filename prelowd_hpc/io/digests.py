"""Digests of trajectories, which tell whether a model has trained on some data. All of it works on plain arrays."""

import base64
import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Hashes = NDArray[np.uint64]

_MOST_RECORDED = 2**18  # snapshots of one dataset in a model's record: 2.8 MB as text
_LEAST_RECORDED = 4  # snapshots of each trajectory, however many trajectories there are


def hash_snapshots(snapshots: ArrayLike) -> Hashes:
    """Hash the float32 values of each snapshot, whatever the order of its channels.

    Args:
        snapshots: (snapshots, channels, *grid).

    Returns:
        64 bits for each, (snapshots,).
    """
    values = np.ascontiguousarray(snapshots, dtype="<f4")
    # Adding zero turns -0.0 into 0.0.
    hashes = b"".join(hashlib.sha256((channel + 0).data).digest()[:8] for one in values for channel in one)
    return np.frombuffer(hashes, "<u8").reshape(values.shape[:2]).sum(axis=1, dtype=np.uint64)


@dataclass(frozen=True, eq=False)
class Digests:
    """The snapshots of some trajectories, as hashes.

    Attributes:
        hashes: (trajectories, snapshots). Zero stands for a snapshot that does not identify its trajectory.
        stride: The time steps between two of these snapshots.
    """

    hashes: Hashes
    stride: int = 1

    @classmethod
    def of(cls, trajectories: Iterable[ArrayLike]) -> "Digests":
        """Digest trajectories of one length, each (snapshots, channels, *grid)."""
        return cls.from_hashes([hash_snapshots(one) for one in trajectories])

    @classmethod
    def from_hashes(cls, rows: Hashes | Sequence[Hashes]) -> "Digests":
        """Build digests from the `hash_snapshots` of each trajectory, (trajectories, snapshots).

        A hash is ignored (set to zero) if it repeats an earlier one of its trajectory or equals the next (a steady
        state). The second rule is waived for a trajectory that it would leave with fewer than two.
        """
        hashes = np.array(rows, np.uint64, ndmin=2)
        order = np.argsort(hashes, axis=1, kind="stable")
        recurs = np.zeros(hashes.shape, bool)
        np.put_along_axis(recurs, order[:, 1:], np.diff(np.take_along_axis(hashes, order, 1)) == 0, 1)
        ignored = recurs | np.pad(np.diff(hashes) == 0, ((0, 0), (0, 1)))
        # A trajectory that moves for just a step or two has nothing but its steady states to be known by.
        ignored = np.where((~ignored).sum(axis=1, keepdims=True) >= 2, ignored, recurs)
        return cls(np.where(ignored, np.uint64(0), hashes))

    def __getitem__(self, rows: Sequence[int]) -> "Digests":
        return Digests(self.hashes[list(rows)], self.stride)

    def thinned(self) -> "Digests":
        """With as few snapshots as a model's file has room for."""
        stride = min(math.ceil(self.hashes.size / _MOST_RECORDED), self.hashes.shape[1] // _LEAST_RECORDED)
        return Digests(self.hashes[:, ::stride], self.stride * stride) if stride > 1 else self

    @cached_property
    def _index(self) -> tuple[Hashes, NDArray[np.intp], NDArray[np.intp]]:
        """The hashes in order, each with its trajectory and its place among that one's snapshots."""
        rows, places = np.nonzero(self.hashes)
        order = np.argsort(values := self.hashes[rows, places])
        return values[order], rows[order], places[order]

    def repeated_in(self, other: "Digests") -> dict[int, int]:
        """Find the trajectories of `other` that are among these, perhaps in another time window or at another stride.

        Two trajectories are the same if they share two snapshots and one begins within the other, or if they share
        three at regular but different intervals. So those that only start alike, or that merge on an attractor, differ.

        Args:
            other: Digests of all snapshots, not thinned.

        Returns:
            For each such row of `other`, the row here that it repeats.
        """
        values, rows, places = self._index
        low, high = (np.searchsorted(values, other.hashes, side) for side in ("left", "right"))
        candidates = np.flatnonzero((high > low).sum(axis=1) >= 2)
        found, starts = {}, (self.hashes != 0).argmax(axis=1) if len(candidates) else places
        for row in candidates:
            shared = np.concatenate([np.arange(*ends) for ends in zip(low[row], high[row], strict=True)])
            times = np.repeat(np.arange(low.shape[1]), high[row] - low[row])
            order = np.argsort(rows[shared], kind="stable")
            ours, place, time = rows[shared][order], places[shared][order], times[order]
            # The first, second and third snapshot that the row shares with each of our trajectories.
            matches, first, count = np.unique(ours, return_index=True, return_counts=True)
            three = np.minimum(first + np.arange(3)[:, None], len(ours) - 1)
            our_gaps, its_gaps = np.diff(place[three], axis=0) * self.stride, np.diff(time[three], axis=0)
            its_start = (other.hashes[row] != 0).argmax()
            begins_within = (place[first] == starts[matches]) | (time[first] - its_start < self.stride)
            is_strided = (our_gaps[0] == our_gaps[1]) & (its_gaps[0] == its_gaps[1]) & (our_gaps[0] != its_gaps[0])
            if len(same := matches[((count >= 2) & begins_within) | ((count >= 3) & is_strided)]):
                found[int(row)] = int(same[0])
        return found


@dataclass(frozen=True)
class TrainingData:
    """What a model and its sources have trained on.

    Attributes:
        datasets: The digests of each dataset.
        complete: False if some of the training left no record.
    """

    datasets: tuple[Digests, ...] = ()
    complete: bool = True

    def __add__(self, other: "TrainingData") -> "TrainingData":
        return TrainingData(self.datasets + other.datasets, self.complete and other.complete)

    def rows_in(self, data: Digests) -> list[int]:
        """The rows of `data` that were trained on."""
        return sorted({row for dataset in self.datasets for row in dataset.repeated_in(data)})

    def to_json(self) -> dict[str, Any]:
        datasets = [
            {
                "shape": list(one.hashes.shape),
                "stride": one.stride,
                "hashes": base64.b64encode(one.hashes.astype("<u8").tobytes()).decode(),
            }
            for one in map(Digests.thinned, self.datasets)
        ]
        return {"complete": self.complete, "datasets": datasets}

    @classmethod
    def from_json(cls, stored: dict[str, Any] | None) -> "TrainingData":
        """From what `to_json` gave, or None where there is no record."""
        if stored is None:
            return cls(complete=False)
        datasets = tuple(
            Digests(np.frombuffer(base64.b64decode(one["hashes"]), "<u8").reshape(one["shape"]), one["stride"])
            for one in stored["datasets"]
        )
        return cls(datasets, stored["complete"])
