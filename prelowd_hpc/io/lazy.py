"""Variables whose values are read only when they are asked for, built on xarray's interface for back ends.

They stay lazy under `isel` with slices and integers, and need no dask.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike, DTypeLike, NDArray
from xarray.backends import BackendArray
from xarray.core import indexing

Index = tuple[int | slice, ...]  # an entry for every axis


class _FetchedArray(BackendArray):
    def __init__(self, shape: Sequence[int], dtype: DTypeLike, fetch: Callable[[Index], ArrayLike]) -> None:
        self.shape, self.dtype, self._fetch = tuple(shape), np.dtype(dtype).newbyteorder("="), fetch

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.BASIC, self._read)

    def _read(self, index: Index) -> NDArray[Any]:
        return np.asarray(self._fetch(index), self.dtype)

    def __deepcopy__(self, memo: object) -> "_FetchedArray":
        return self


def fetched(
    dims: Sequence[Hashable],
    shape: Sequence[int],
    dtype: DTypeLike,
    fetch: Callable[[Index], ArrayLike],
    attrs: Mapping[Any, Any] | None = None,
) -> xr.Variable:
    """A variable whose values at an index are `fetch(index)`."""
    array: Any = indexing.LazilyIndexedArray(_FetchedArray(shape, dtype, fetch))
    return xr.Variable(dims, indexing.CopyOnWriteArray(array), attrs)


def mapped(variable: xr.Variable, function: Callable[[NDArray[Any]], ArrayLike], dtype: DTypeLike) -> xr.Variable:
    """The variable with a pointwise function applied to its values."""
    return fetched(variable.dims, variable.shape, dtype, lambda at: function(variable[at].values), variable.attrs)


def renamed(variable: xr.Variable, dims: Sequence[Hashable]) -> xr.Variable:
    """The variable with other names for its dimensions."""
    copy = variable.to_base_variable().copy(deep=False)
    copy.dims = tuple(dims)
    return copy


def broadcast(variable: xr.Variable, sizes: Mapping[Hashable, int]) -> xr.Variable:
    """The variable on these dimensions, in this order, repeated along those that it lacks."""
    if variable.dims == tuple(sizes):
        return variable

    def fetch(index: Index) -> NDArray[Any]:
        at = dict(zip(sizes, index, strict=True))
        kept = {dim: len(range(sizes[dim])[key]) for dim, key in at.items() if isinstance(key, slice)}
        return variable.isel(at, missing_dims="ignore").compute().set_dims(kept).values.copy()

    return fetched(tuple(sizes), tuple(sizes.values()), variable.dtype, fetch, variable.attrs)


def concatenated(parts: Sequence[xr.Variable], dim: str, lengths: Sequence[int] | None = None) -> xr.Variable:
    """The parts one after another along `dim`, which comes first unless the first part has it elsewhere.

    Args:
        parts: Variables with the same sizes along all other dimensions, in any order.
        dim: The dimension to join them along.
        lengths: How often a part that lacks `dim` is repeated along it. By default once.
    """
    first = parts[0]
    lengths = lengths or [part.sizes.get(dim, 1) for part in parts]
    starts = [0, *itertools.accumulate(lengths)]
    sizes = ({} if dim in first.dims else {dim: 0}) | dict(first.sizes) | {dim: starts[-1]}
    axis, dtype = list(sizes).index(dim), np.result_type(*{part.dtype for part in parts})

    def fetch(index: Index) -> NDArray[Any]:
        slices = [key if isinstance(key, slice) else slice(key, key + 1) for key in index]
        out = np.empty([len(range(size)[key]) for size, key in zip(sizes.values(), slices, strict=True)], dtype)
        rows = np.arange(starts[-1])[slices[axis]]
        owners = np.searchsorted(starts, rows, side="right") - 1
        for owner in np.unique(owners):
            places = np.flatnonzero(owners == owner)
            own = rows[places] - starts[owner]
            slices[axis] = slice(own[0], own[-1] + 1, slices[axis].step)
            block = broadcast(parts[owner], sizes | {dim: lengths[owner]})[tuple(slices)]
            out[(*[slice(None)] * axis, slice(places[0], places[-1] + 1))] = block.values
        return out[tuple(slice(None) if isinstance(key, slice) else 0 for key in index)]

    return fetched(tuple(sizes), tuple(sizes.values()), dtype, fetch, first.attrs)


def blocks(variable: xr.Variable, most: int = 2**21) -> Iterator[NDArray[Any]]:
    """All of a variable's values, in pieces of at most `most`."""
    if variable.size <= most:
        yield variable.values
    elif step := most * len(variable) // variable.size:
        yield from (variable[start : start + step].values for start in range(0, len(variable), step))
    else:
        for row in range(len(variable)):
            yield from blocks(variable[row], most)
