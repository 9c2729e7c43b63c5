"""One trajectory that is kept as a file for each snapshot."""

import functools
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from prelowd_hpc.errors import InputError
from prelowd_hpc.experiments.outside.dimensions import letter_of
from prelowd_hpc.experiments.outside.opened import Array, Lazy, Opened, picked
from prelowd_hpc.experiments.outside.opening import in_natural_order, opened

TIME = "time"
_NUMBER = r"\d+(?:\.\d+)?"


def trajectories_of(paths: Sequence[Path]) -> list[list[Path]]:
    """Files belong together if their paths differ only in the last number of the name, which puts them in order."""

    def others(path: Path) -> str:
        return in_natural_order(path.parent / re.sub(rf"{_NUMBER}(?=\D*$)", "", path.stem))

    ordered = sorted(paths, key=lambda path: (others(path), _number_of(path)))
    return [list(group) for _, group in itertools.groupby(ordered, others)]


def _number_of(path: Path) -> float:
    if not (numbers := re.findall(_NUMBER, path.stem)):
        raise InputError(f"{path} has no number in its name, so its place among the snapshots is unknown. Rename it.")
    return float(numbers[-1])


def as_one(paths: Sequence[Path]) -> Opened:
    """Arrays gain a first axis, of time. Their times are the files' own, or else the numbers in their names."""
    with opened(paths[0]) as first:
        inner = {name: _snapshot(first, name) for name in first.arrays}
        clock = next((name for name, one in inner.items() if letter_of(name) == "t" and one.shape in ((), (1,))), None)
        axes = {name for named in first.dimensions.values() for name in named if name in inner and name != clock}
        arrays: dict[str, Array] = {name: np.asarray(inner[name][()]) for name in axes}
        dimensions: dict[str, tuple[str, ...]] = {}
        for name, one in inner.items():
            if name != clock and name not in axes and one.shape:
                arrays[name] = Lazy(
                    (len(paths), *one.shape), one.dtype, functools.partial(_fetch, paths, name, one.shape)
                )
                named = [axis for axis in first.dimensions.get(name, ()) if letter_of(axis) != "t"]
                dimensions[name] = (clock or TIME, *(named if len(named) == len(one.shape) else [""] * len(one.shape)))
        attributes = {name: dict(first.attributes(name)) for name in first.arrays}
    times = [_number_of(path) for path in paths] if clock is None else _fetch(paths, clock, None, (slice(None),))
    arrays[clock or TIME] = np.ravel(times)
    return Opened(paths[0], arrays, None, dimensions, lambda name: attributes.get(name, {}))


def _snapshot(file: Opened, name: str) -> Array:
    """Without the time axis that a single snapshot may have."""
    array, named = file.arrays[name], file.dimensions.get(name, ())
    return picked(
        array, {axis: 0 for axis, one in enumerate(named) if letter_of(one) == "t" and array.shape[axis] == 1}
    )


def _fetch(paths: Sequence[Path], name: str, shape: tuple[int, ...] | None, index: tuple[Any, ...]) -> Any:
    found = []
    for path in np.atleast_1d(np.array(paths, dtype=object)[index[0]]):
        with opened(path) as file:
            if name not in file.arrays or shape not in (None, _snapshot(file, name).shape):
                raise InputError(f"{path} has no {name or 'array'} of shape {shape}, as {paths[0]} has. Leave it out.")
            found.append(np.array(_snapshot(file, name)[index[1:]]))
    return np.stack(found) if isinstance(index[0], slice) else found[0]
