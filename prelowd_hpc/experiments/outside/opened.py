"""A file as a set of named arrays, whatever its format."""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

import h5py
import numpy as np
from numpy.typing import NDArray

from prelowd_hpc.errors import InputError


class Array(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, index: Any, /) -> NDArray[Any]: ...


@dataclass(frozen=True)
class Lazy:
    """An array whose values are fetched when they are asked for."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fetch: Callable[[tuple[Any, ...]], Any]  # is given an index for every axis

    def __getitem__(self, index: tuple[Any, ...]) -> NDArray[Any]:
        return np.asarray(self.fetch((*index, *[slice(None)] * (len(self.shape) - len(index)))))


def picked(array: Array, fixed: Mapping[int, int]) -> Array:
    """Without these axes, each of which is held at one index."""

    def fetch(index: tuple[Any, ...]) -> NDArray[Any]:
        rest = iter(index)
        return array[tuple(fixed[axis] if axis in fixed else next(rest) for axis in range(len(array.shape)))]

    shape = tuple(size for axis, size in enumerate(array.shape) if axis not in fixed)
    return Lazy(shape, array.dtype, fetch) if fixed else array


@dataclass(frozen=True)
class Opened:
    path: Path
    arrays: Mapping[str, Array]
    hdf5: h5py.File | None = None
    dimensions: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # of the arrays that name theirs
    attributes: Callable[[str], Mapping[str, Any]] = lambda name: {}  # of an array


def from_extra(module: str, path: Path, what: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f"{path} {what}, which needs {module}. Run: pip install 'prelowd-hpc[files]'") from None
