"""Where a run keeps the trajectories that it trains on: on the device, in memory, or in their shards."""

import logging
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from prelowd_hpc.data.dataset import Dataset

log = logging.getLogger(__name__)

_SHARE_OF_HOST, _SHARE_OF_GPU = 0.5, 0.3  # of the memory, that trajectories may take


class Streamed:
    """Stands for a tensor, (samples, snapshots, channels, *grid), and reads what is asked of it from the shards."""

    dtype, device = torch.float32, torch.device("cpu")

    def __init__(self, dataset: Dataset, rows: Sequence[int]) -> None:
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

    def to(self, device: torch.device) -> Tensor:
        return self[:].to(device)

    def windows(self, starts: Tensor, length: int) -> Tensor:
        """Of `length` snapshots each. `starts` count through all snapshots of all samples."""
        found = []
        for sample, time in (divmod(start, self.shape[1]) for start in starts.tolist()):
            with self._dataset.opened(self._rows[sample], check=self._rows[sample] not in self._checked) as read:
                found.append(torch.from_numpy(read(slice(time, time + length))))
            self._checked.add(self._rows[sample])
        return torch.stack(found)


def load(dataset: Dataset, rows: Sequence[int]) -> Tensor:
    """PRELOWD_MEMORY_GB is this process's share of the memory."""
    size, memory = 4 * len(rows) * math.prod(dataset.shape[1:]), float(os.environ.get("PRELOWD_MEMORY_GB") or "inf")
    if size <= _SHARE_OF_HOST * memory * 2**30:
        return torch.from_numpy(dataset.read(rows))
    log.info("The samples take %.3g of the run's %.3g GB, so batches are read from the shards.", size / 2**30, memory)
    return cast(Tensor, Streamed(dataset, rows))


def nearest_to(device: torch.device, trajectories: Tensor, sharers: int = 1) -> Tensor:
    if not isinstance(trajectories, Tensor) or device.type != "cuda":
        return trajectories
    fits = sharers * trajectories.nbytes <= _SHARE_OF_GPU * torch.cuda.mem_get_info()[0]
    return trajectories.to(device) if fits else trajectories
