"""Rolling a saved model forward from the user's files, trajectory by trajectory."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from prelowd_hpc.data.outside.reader import Reader
from prelowd_hpc.data.shards import new_hdf5
from prelowd_hpc.errors import InputError
from prelowd_hpc.models.operator import Operator
from prelowd_hpc.training.evaluation import predictor
from prelowd_hpc.training.gradients import relative_error
from prelowd_hpc.training.machine import default_device, exact_float32
from prelowd_hpc.workspace.files import atomic

Values = NDArray[np.float32]


@dataclass(frozen=True)
class Forecast:
    errors: NDArray[np.float64]  # percent, (steps that the input has a truth for, 2): the model's and no change's
    predictions: Values  # of the first trajectory, with the start: (steps + 1, channels, *grid)
    truths: Values  # likewise, as far as they go
    finite: bool


def predict(model: Operator, reader: Reader, start: int, steps: int, out: Path) -> Forecast:
    """Write (trajectories, steps + 1, channels, *grid) as .npy or HDF5. Index 0 is the input's snapshot `start`."""
    count, snapshots, channels, *grid = reader.shape
    if (len(grid), channels) != reader.for_model:
        raise InputError(
            f"{reader.files.path[0]} is read as {len(grid)}D with {channels} channels, but the model is "
            f"{model.arguments['dims']}D with {model.arguments['channels']}. Check --axes and --fields."
        )
    if not -snapshots <= start < snapshots:
        raise InputError(f"--start is {start}, but the input has snapshots 0 to {snapshots - 1}.")
    start %= snapshots
    device, first, finite = default_device(), None, True
    sums = torch.zeros(min(steps, snapshots - 1 - start), 2, dtype=torch.float64)
    with exact_float32(), _writer(out, (count, steps + 1, channels, *grid)) as write:
        step = predictor(model.float().to(device), grid)
        for row, blocks in enumerate(reader.trajectories(slice(start, start + steps + 1))):
            truths = torch.from_numpy(np.concatenate(list(blocks)))
            states = truths.new_empty(steps + 1, channels, *grid)
            states[0] = truths[0]
            for done in range(steps):
                states[done + 1] = step(states[done : done + 1].to(device))[0]
            write(row, states.numpy())
            if len(sums):
                sums += torch.stack([relative_error(u, truths[1:]) for u in (states[1 : len(truths)], truths[:1])], 1)
            first, finite = first or (states.numpy(), truths.numpy()), finite and bool(states.isfinite().all())
    assert first
    return Forecast((100 * sums / count).numpy(), *first, finite)


@contextlib.contextmanager
def _writer(path: Path, shape: tuple[int, ...]) -> Iterator[Callable[[int, Values], object]]:
    if path.suffix.lower() == ".npy":
        with atomic(path) as temporary, temporary.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
            yield lambda row, values: file.write(values.astype("<f4").tobytes())
    else:
        with new_hdf5(path) as hdf5:
            yield hdf5.create_dataset("u", shape, dtype="<f4").__setitem__
