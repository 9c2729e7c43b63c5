"""What a file was found to hold."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prelowd_hpc.errors import InputError
from prelowd_hpc.experiments.outside.dimensions import text
from prelowd_hpc.experiments.outside.opened import Opened
from prelowd_hpc.experiments.outside.stack import Stack
from prelowd_hpc.settings.validation import did_you_mean

_WORTH_KEEPING = ("units", "long_name", "standard_name", "axis", "calendar", "positive")


class Coordinate(NamedTuple):
    name: str
    values: NDArray[Any] | None = None  # times may have a row for each trajectory
    attributes: Mapping[str, str] = {}


@dataclass(frozen=True)
class Layout:
    name: str
    reason: str  # why the axes are taken as they are
    stacks: list[Stack]
    coordinates: Mapping[str, Coordinate] = field(default_factory=dict)  # by letter
    periodic: bool = True  # False if the file itself says that it is not
    boundaries: tuple[str, ...] = ()  # if it says what they are


def words_on(file: Opened, array: str) -> dict[str, str]:
    given = file.attributes(array) if array in file.arrays else {}
    return {key: text(given[key]) for key in _WORTH_KEEPING if key in given}


def coordinate(file: Opened, array: str, name: str | None = None) -> Coordinate:
    there = file.arrays.get(array)
    values = np.asarray(there[()]) if there is not None and there.dtype.kind in "fiu" else None
    return Coordinate(name or array.rpartition("/")[2], values, words_on(file, array))


def pick(file: Opened, available: Mapping[str, Any], fields: tuple[str, ...]) -> list[str]:
    names = [field.strip("/") for field in fields]
    for name in names:
        if name not in available:
            hint = "It is one array without a name." if "" in available else did_you_mean(name, available)
            raise InputError(f"{file.path} has no field {name!r}. {hint}")
    return names
