"""Consecutive trajectories whose channels come from one or several arrays, each with its own order of axes."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prelowd_hpc.errors import InputError
from prelowd_hpc.experiments.outside.axes import OPTION, SPACE, size
from prelowd_hpc.experiments.outside.opened import Array
from prelowd_hpc.numerics.domain import default_names


@dataclass(frozen=True)
class Variable:
    name: str
    array: Array
    axes: str  # `c` may repeat, for a tensor's components
    is_vector: bool = False  # the file says that `c` runs over the components along the axes
    labels: tuple[str, ...] = ()  # the file's names for the axes
    attributes: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def size(self, letter: str) -> int:
        return size(letter, self.axes, self.array.shape)

    def read(self, wanted: dict[str, slice]) -> NDArray[Any]:
        """(n, t, c, *grid), with 1 for each axis along which it does not vary."""
        index = [wanted[axis] if axis in wanted and self.size(axis) > 1 else slice(None) for axis in self.axes]
        block = self.array[tuple(index)]
        letters = "ntc" + "".join(axis for axis in SPACE if axis in wanted)
        shape = [size(letter, self.axes, block.shape) for letter in letters]
        return block.transpose(sorted(range(block.ndim), key=lambda i: letters.index(self.axes[i]))).reshape(shape)


class Stack:
    """Only if `sizes` of the axes n, t, x, y, z are given may fields be constant along some of them."""

    def __init__(self, where: str, fields: list[Variable], sizes: dict[str, int] | None = None) -> None:
        self.where, self.fields = where, fields
        for field in fields:
            _check(f"{where} ({field.name})" if field.name else where, field)
        self.space = [axis for axis in SPACE if axis in fields[0].axes]
        self.sizes = sizes or {axis: fields[0].size(axis) for axis in ("n", "t", *self.space)}
        for field in fields:
            fits = [field.size(axis) == n or (sizes and field.size(axis) == 1) for axis, n in self.sizes.items()]
            if not all(fits) or [axis for axis in SPACE if axis in field.axes] not in (self.space, []):
                raise InputError(
                    f"{where} is ragged: {field.name} has shape {field.array.shape}, and {fields[0].name} "
                    f"{fields[0].array.shape}. Pick fields of one shape with --fields (in a study: `fields`)."
                )

    @property
    def channels(self) -> list[str]:
        return [
            f"{field.name or 'channel'}[{i}]" if field.size("c") > 1 else field.name or "u"
            for field in self.fields
            for i in range(field.size("c"))
        ]

    @property
    def names(self) -> tuple[str, ...]:
        """The channels as a study calls them, unless it names them itself."""
        if len(self.fields) == 1 and not self.fields[0].is_vector:
            return default_names(len(self.channels))
        names = []
        for field in self.fields:
            endings = [f"_{axis}" for axis in SPACE] if field.is_vector else map(str, range(field.size("c")))
            whole = field.size("c") == 1 and not field.is_vector
            names += [field.name] if whole else [field.name + ending for ending in endings][: field.size("c")]
        return tuple(names)

    @property
    def vectors(self) -> tuple[tuple[int, ...], ...]:
        ends = list(itertools.accumulate(field.size("c") for field in self.fields))
        pairs = zip(self.fields, ends, strict=True)
        return tuple(tuple(range(end - field.size("c"), end)) for field, end in pairs if field.is_vector)

    def read(
        self, wanted: Mapping[str, range], offset: Sequence[float] = (), dtype: type[np.floating[Any]] = np.float32
    ) -> NDArray[Any]:
        """These indices of n, t and space. Each channel's `offset` is subtracted before it is rounded."""
        lengths = [len(indices) for indices in wanted.values()]
        out = np.empty((*lengths[:2], len(self.channels), *lengths[2:]), dtype=dtype)
        slices, done = {axis: slice(r.start, r.stop, r.step) for axis, r in wanted.items()}, 0
        with np.errstate(over="ignore"):  # it shows as infinity, which the reader reports
            for field in self.fields:
                own, values = slice(done, done := done + field.size("c")), field.read(slices)
                shift = np.reshape(offset[own], (-1, *[1] * len(self.space)))
                out[:, :, own] = values - shift if shift.any() else values
        return out


def check_numeric(where: str, array: Array) -> None:
    if array.dtype.hasobject:
        raise InputError(
            f"{where} is an object array, as NumPy makes from trajectories of unequal shapes. Loading it would run "
            "pickled code, so it is refused. Cut the trajectories to one shape and save np.stack of them."
        )
    if array.dtype.kind not in "fiu":
        raise InputError(f"{where} holds {array.dtype}. Save it as real numbers; real and imaginary parts as channels.")
    if 0 in array.shape:
        raise InputError(f"{where} is empty: its shape is {array.shape}.")


def _check(where: str, field: Variable) -> None:
    check_numeric(where, field.array)
    if len(field.axes) != len(field.array.shape):
        raise InputError(
            f"{where} has shape {field.array.shape}, which does not fit the axes {field.axes}. "
            f"Give one letter per axis with {OPTION}."
        )
