"""Predictions as NetCDF, with the names, coordinates and times of the input that they start from."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prelowd_hpc.experiments.outside.axes import SPACE
from prelowd_hpc.experiments.outside.layout import Coordinate
from prelowd_hpc.experiments.outside.reader import Reader
from prelowd_hpc.experiments.outside.stack import Variable
from prelowd_hpc.io.hdf5 import shielded
from prelowd_hpc.version import __version__

_NAMES = {"n": "sample", "t": "time"}


@contextlib.contextmanager
def writer(
    path: Path, reader: Reader, times: range, of_one: bool
) -> Iterator[Callable[[tuple[int, int], NDArray[Any]], None]]:
    """It takes a snapshot with the channels in the files' order, at (trajectory, step).

    A file `of_one` trajectory has (time, z, y, x) for each channel, since ParaView reads no other dimension.
    """
    import h5netcdf

    sizes = {"n": 1 if of_one else reader.shape[0], "t": len(times)} | dict(zip(SPACE, reader.shape[3:], strict=False))
    axes = {letter: _axis(reader, letter, size, times) for letter, size in sizes.items()}
    with shielded(path) as stream, h5netcdf.File(stream, "w") as file:
        file.attrs.update(Conventions=np.bytes_("CF-1.8"), source=np.bytes_(f"predicted by prelowd-hpc {__version__}"))

        def variable(name: str, dimensions: dict[str, int], dtype: Any, attributes: Any) -> Any:
            file.dimensions.update({key: size for key, size in dimensions.items() if key not in file.dimensions})
            made = file.create_variable(name, tuple(dimensions), dtype)
            made.attrs.update({key: np.bytes_(value.encode()) for key, value in attributes.items()})
            return made

        outputs = []
        for field, channels in _fields(reader, of_one):
            letters = field.axes if "n" in field.axes or sizes["n"] == 1 else "n" + field.axes
            stated = dict(zip(field.axes, field.labels, strict=False))
            names = [_word(stated[axis]) if axis == "c" else axes[axis].name for axis in letters]
            lengths = [len(channels) if axis == "c" else sizes[axis] for axis in letters]
            kind = "f8" if reader.files.offset else "f4"
            made = variable(_word(field.name), dict(zip(names, lengths, strict=True)), kind, field.attributes)
            outputs.append((made, letters, channels))
        for letter, axis in axes.items():
            if axis.values is not None and axis.name in file.dimensions:
                variable(axis.name, {axis.name: sizes[letter]}, axis.values.dtype, axis.attributes)[:] = axis.values

        def write(place: tuple[int, int], values: NDArray[Any]) -> None:
            at = dict(zip("nt", place, strict=True))
            for made, letters, channels in outputs:
                inner = [axis for axis in letters if axis not in at]
                block = values[channels] if "c" in letters else values[channels[0]]
                order = [sorted(inner).index(axis) for axis in inner]
                made[tuple(at.get(axis, slice(None)) for axis in letters)] = block.transpose(order)
            stream.check()

        yield write


def _word(name: str) -> str:
    return name.rpartition("/")[2]


def _fields(reader: Reader, of_one: bool) -> Iterator[tuple[Variable, list[int]]]:
    """A field that names its dimensions keeps them. Any other becomes a variable for each of its channels."""
    stack = reader.first
    names = reader.for_model.channels if reader.for_model and not stack.fields[0].name else stack.names
    names = (stack.fields[0].name,) if len(names) == 1 and stack.fields[0].name else names
    ends = itertools.accumulate(field.size("c") for field in stack.fields)
    for field, end in zip(stack.fields, ends, strict=True):
        channels = list(range(end - field.size("c"), end))
        if field.labels and "t" in field.axes and field.axes.count("c") < 2 and not of_one:
            yield field, channels
            continue
        letters = "t" + "".join(reversed(stack.space) if of_one else stack.space)
        for channel in channels:
            yield Variable(names[channel], field.array, letters, attributes=field.attributes), [channel]


def _axis(reader: Reader, letter: str, size: int, times: range) -> Coordinate:
    given = reader.coordinates.get(letter, Coordinate(_NAMES.get(letter, letter)))
    if letter == "n":
        return given if given.values is not None and given.values.shape == (size,) else given._replace(values=None)
    if letter != "t":
        kept = reader.points(reader.first)[letter]
        fits = given.values is not None and given.values.shape == (reader.first.sizes[letter],)
        return given._replace(values=given.values[kept] if given.values is not None and fits else None)
    known = reader.times
    if known is None or len(known) < 2:
        return Coordinate(
            given.name, np.array(times) - times.start, {"long_name": "steps since the start", "axis": "T"}
        )
    later = known[-1] + np.diff(known.astype(float)).mean() * np.arange(1, times.stop - len(known) + 1)
    return given._replace(values=np.concatenate([known, later])[times], attributes={"axis": "T", **given.attributes})
