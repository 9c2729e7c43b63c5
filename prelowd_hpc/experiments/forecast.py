"""Rolling a saved model forward from the user's files, one snapshot at a time."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import h5py
import numpy as np
import torch
from numpy.typing import NDArray

from prelowd_hpc.errors import InputError
from prelowd_hpc.evaluation.errors import ErrorAccumulator, has_exploded, max_magnitudes
from prelowd_hpc.evaluation.rollouts import predictor
from prelowd_hpc.experiments.outside import netcdf
from prelowd_hpc.experiments.outside.reader import Reader
from prelowd_hpc.hardware.devices import default_device, exact_float32
from prelowd_hpc.io.hdf5 import shielded
from prelowd_hpc.io.outputs import OutputFile
from prelowd_hpc.operators.operator import Operator
from prelowd_hpc.plugins.metric import Metric

Values = NDArray[np.float32]
Write = Callable[[tuple[int, int], Values], object]  # one snapshot, at (trajectory, step)

_ROOM_TO_GROW = 10  # allowed on top of the usual bound, where neither the truth nor the training data gives a size


@dataclass
class Forecast:
    tally: ErrorAccumulator  # of the steps that the input has a truth for
    exploded: dict[int, int] = field(default_factory=dict)  # the step, by trajectory
    predictions: list[Values] = field(default_factory=list)  # the drawn channel of the first trajectory, from the start
    truths: list[Values] = field(default_factory=list)  # likewise, as far as they go


def forecast(
    model: Operator,
    training: dict[str, Any],
    reader: Reader,
    times: range,
    metrics: Sequence[Metric],
    out: OutputFile | None = None,
    drawn: int | None = None,
    only: int | None = None,
    skipped: Collection[int] = (),
) -> Forecast:
    """From the snapshot `times[0]` of all trajectories but the `skipped`, or `only` of one.

    `out` gets (trajectories, len(times), channels, *grid), the start first.
    """
    _, snapshots, channels, *grid = reader.shape
    domain, device = model.domain, default_device()
    if (len(grid), channels) != (domain.dims, len(domain.channels)):
        lacking = [name for name in (*domain.static, *domain.parameters) if name not in reader.supplied.channels]
        also = f" It needs {', '.join(lacking)}: as arrays of those names, or from --parameter." if lacking else ""
        raise InputError(
            f"{reader.files.path[0]} is read as {len(grid)}D with {channels} channels, but the model is "
            f"{domain.dims}D with {len(domain.channels)}. Check --axes and --fields.{also}"
        )
    found = Forecast(ErrorAccumulator(min(len(times), snapshots - times.start) - 1, domain, metrics))
    known = torch.tensor(training.get("largest") or [0.0], device=device)
    with exact_float32(), _writer(out, reader, times, only is not None) as write:
        predict = predictor(model.float().to(device), grid)
        each = enumerate(reader.trajectories(slice(times.start, times.stop)))
        for place, (row, blocks) in enumerate(each if only is None else itertools.islice(each, only, only + 1)):
            if row in skipped:
                continue
            truths = (torch.from_numpy(one)[None].to(device) for block in blocks for one in block)
            state = start = next(truths)
            largest = torch.maximum(max_magnitudes(start, domain), known)
            for step, truth in zip(
                range(len(times)), itertools.chain([start], truths, itertools.repeat(None)), strict=False
            ):
                if step:
                    state = predict(state)
                    largest = largest if truth is None else torch.maximum(largest, max_magnitudes(truth, domain))
                    room = _ROOM_TO_GROW if truth is None and not known.any() else 1
                    if exploded := has_exploded(state, room * largest, domain):
                        found.exploded.setdefault(row, step)
                    if truth is not None:
                        found.tally.add(step, state, truth, start, exploded)
                write((place, step), state[0].cpu().numpy())
                if place == 0 and drawn is not None:
                    found.predictions.append(state[0, drawn].cpu().numpy().copy())
                    found.truths += [] if truth is None else [truth[0, drawn].cpu().numpy().copy()]
    return found


@contextlib.contextmanager
def _writer(out: OutputFile | None, reader: Reader, times: range, of_one: bool) -> Iterator[Write]:
    """Values that get an offset back need double precision."""
    shape = (1 if of_one else reader.shape[0], len(times), *reader.shape[2:])
    kind = "<f8" if reader.files.offset else "<f4"
    if out is None:
        yield lambda place, values: None
    elif out.suffix == ".nc":
        with out.writing() as temporary, netcdf.writer(temporary, reader, times, of_one) as write:
            yield lambda place, values: write(place, reader.as_in_the_files(values))
    elif out.suffix == ".npy":
        with out.writing() as temporary, temporary.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": kind, "fortran_order": False, "shape": shape})
            yield lambda place, values: file.write(reader.with_offsets(values).astype(kind).tobytes())
    else:
        with out.writing() as temporary, shielded(temporary) as stream, h5py.File(stream, "w") as hdf5:
            dataset = hdf5.create_dataset("u", shape, dtype=kind)

            def write_snapshot(place: tuple[int, int], values: Values) -> None:
                dataset[place] = reader.with_offsets(values)
                stream.check()

            yield write_snapshot
