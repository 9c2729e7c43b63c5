"""The trajectories that a model trains on, in memory or streamed from shards, and the order of their batches."""

import itertools
import logging
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from prelowd_hpc.io.shards import ShardedDataset

log = logging.getLogger(__name__)


_SHARE_OF_HOST, _SHARE_OF_GPU = 0.5, 0.3  # of the memory, that trajectories may take


class StreamedTrajectories:
    """Acts as a tensor (samples, snapshots, channels, *grid), but reads from the shards only what is indexed."""

    dtype, device = torch.float32, torch.device("cpu")

    def __init__(self, dataset: ShardedDataset, rows: Sequence[int]) -> None:
        self._dataset, self._rows, self.shape = dataset, list(rows), torch.Size([len(rows), *dataset.shape[1:]])
        self._checked: set[int] = set()

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[sample] for sample in range(len(self)))

    def __getitem__(self, index: Any) -> Tensor:
        first, *rest = index if isinstance(index, tuple) else (index,)
        rows = np.asarray(self._rows)[first]
        values = torch.from_numpy(self._dataset.read(rows.reshape(-1).tolist()))
        self._checked.update(rows.flat)
        return values[(slice(None) if rows.ndim else 0, *rest)]

    def first(self, count: int) -> "StreamedTrajectories":
        return StreamedTrajectories(self._dataset, self._rows[:count])

    def to(self, device: torch.device) -> Tensor:
        return self[:].to(device)

    def windows(self, starts: Tensor, length: int) -> Tensor:
        """Read `length` consecutive snapshots from each start, where `starts` index the flattened (samples,
        snapshots).
        """
        found = []
        for sample, time in (divmod(start, self.shape[1]) for start in starts.tolist()):
            with self._dataset.opened(self._rows[sample], check=self._rows[sample] not in self._checked) as read:
                found.append(torch.from_numpy(read(slice(time, time + length))))
            self._checked.add(self._rows[sample])
        return torch.stack(found)


def load_trajectories(dataset: ShardedDataset, rows: Sequence[int]) -> Tensor:
    """Read these trajectories into memory, or stream them if they would take over half of PRELOWD_MEMORY_GB."""
    size, memory = 4 * len(rows) * math.prod(dataset.shape[1:]), float(os.environ.get("PRELOWD_MEMORY_GB") or "inf")
    if size <= _SHARE_OF_HOST * memory * 2**30:
        return torch.from_numpy(dataset.read(rows))
    log.info("The samples take %.3g of the run's %.3g GB, so batches are read from the shards.", size / 2**30, memory)
    return cast(Tensor, StreamedTrajectories(dataset, rows))


def first_trajectories(trajectories: Tensor, count: int) -> Tensor:
    """`trajectories[:count]`, without reading those that are streamed."""
    if isinstance(trajectories, StreamedTrajectories):
        return cast(Tensor, trajectories.first(count))
    return trajectories[:count]


def move_if_it_fits(device: torch.device, trajectories: Tensor, sharers: int = 1) -> Tensor:
    """Move the trajectories to a GPU if those of all `sharers` fits on it take a small part of its free memory."""
    if not isinstance(trajectories, Tensor) or device.type != "cuda":
        return trajectories
    fits = sharers * trajectories.nbytes <= _SHARE_OF_GPU * torch.cuda.mem_get_info()[0]
    return trajectories.to(device) if fits else trajectories


_SUBSET, _ORDER = 1, 2  # separate random streams of one seed


def training_indices(total: int, held_out: range, samples: int, seed: int) -> list[int]:
    """Draw `samples` of the trajectories that are not held out.

    With one seed, a smaller set lies within a larger one.
    """
    others = np.delete(np.arange(total), held_out)
    return others[np.random.default_rng([_SUBSET, seed]).permutation(len(others))[:samples]].tolist()


def batches(
    trajectories: Tensor, batch_size: int, seed: int, unroll: int = 1, skip: int = 0
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield shuffled batches for ever, epoch after epoch.

    Args:
        trajectories: (samples, snapshots, channels, *grid).
        batch_size: The last batch of an epoch may be smaller.
        seed: Decides the order.
        unroll: How many snapshots follow each input as its targets.
        skip: How many batches to pass over, when resuming.

    Yields:
        Inputs, (batch, channels, *grid), and targets, (batch, unroll, channels, *grid).
    """
    if isinstance(trajectories, StreamedTrajectories):
        for rows in itertools.islice(_rows(trajectories, batch_size, seed, unroll), skip, None):
            windows = trajectories.windows(rows, unroll + 1)
            yield windows[:, 0], windows[:, 1:]
    snapshots, ahead = trajectories.flatten(0, 1), torch.arange(1, unroll + 1, device=trajectories.device)
    for rows in itertools.islice(_rows(trajectories, batch_size, seed, unroll), skip, None):
        yield snapshots[rows], snapshots[rows[:, None] + ahead]


def _rows(trajectories: Tensor, batch_size: int, seed: int, unroll: int) -> Iterator[Tensor]:
    samples, snapshots = trajectories.shape[:2]
    inputs = np.arange(samples * snapshots).reshape(samples, snapshots)[:, :-unroll].ravel()
    rng = np.random.default_rng([_ORDER, seed])
    while True:
        # Short epochs go to the device many at a time: each copy makes the host wait.
        epochs = np.stack([rng.permutation(inputs) for _ in range(min(400, 1 + 8192 // len(inputs)))])
        for epoch in torch.from_numpy(epochs).to(trajectories.device):
            yield from epoch.split(batch_size)
