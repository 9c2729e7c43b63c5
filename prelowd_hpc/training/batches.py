"""Which trajectories a run trains on, and the order of their windows. Both follow from its seed alone."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from prelowd_hpc.training.samples import Streamed

_SUBSET, _ORDER = 1, 2  # separate random streams of one seed


def training_indices(total: int, held_out: range, samples: int, seed: int) -> list[int]:
    """The start of one permutation of the trajectories that are not held out, so that subsets are nested."""
    others = np.delete(np.arange(total), held_out)
    return others[np.random.default_rng([_SUBSET, seed]).permutation(len(others))[:samples]].tolist()


def batches(
    trajectories: Tensor, batch_size: int, seed: int, unroll: int = 1, skip: int = 0
) -> Iterator[tuple[Tensor, Tensor]]:
    """Endless inputs, each with the `unroll` snapshots after it, from (samples, snapshots, channels, *grid)."""
    if isinstance(trajectories, Streamed):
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
