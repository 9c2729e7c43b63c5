"""The finite-volume sweep of `sweep.h`, compiled for one flux."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from prelowd_hpc.kernels.compiler import c_loop, compiled, may_compile
from prelowd_hpc.numerics.finite_volume import Axis, Flux, Sweep, stages_of


def compiled_sweeps(axes: Sequence[Axis], shape: tuple[int, ...], like: Tensor) -> Callable[[Tensor], Sweep] | None:
    """Sweeps that equal `sweep_in_torch` up to rounding, on torch's number of threads, and have no gradient.

    Args:
        axes: Those that a sweep will be given.
        shape: Of the states.
        like: Has their type and device.

    Returns:
        None off the CPU, without a compiler, or if PRELOWD_KERNELS is `off`. Otherwise a function from a contiguous
        state to a sweep, which writes its results by turns into one new array and over that state.
    """
    if not may_compile(like):
        return None
    calls = {}
    for axis in axes:
        if (kernel := _kernel(axis.flux, like.dtype)) is None:
            return None
        sizes = shape[0], math.prod(shape[2 : axis.dim]), shape[axis.dim], math.prod(shape[axis.dim + 1 :])
        layout = torch.tensor([*sizes, torch.get_num_threads(), *axis.ghosts, *axis.order], device="cpu")
        calls[axis.dim] = kernel, [one.contiguous() for one in (layout, axis.weights, axis.signs, axis.values)]
    doubles = ctypes.c_double * shape[0]

    def sweep(
        results: list[Tensor], axis: Axis, state: Tensor, steps: Sequence[float] | None
    ) -> tuple[Tensor, list[float]]:
        (kernel, tables), state, fastest = calls[axis.dim], state.contiguous(), doubles()
        result = state if steps is None else results[state is results[0]]
        pointers = state.data_ptr(), steps and result.data_ptr(), *(one.data_ptr() for one in tables)
        if kernel(*pointers, doubles(*steps or ()), fastest):
            raise MemoryError("There is no memory left for a finite-volume sweep.")
        return result, list(fastest)

    return lambda state: functools.partial(sweep, [state, torch.empty_like(state)])


@functools.cache
def _kernel(flux: Flux, dtype: torch.dtype) -> Callable[..., int] | None:
    sizes = f"#define FIELDS {flux.size:d}\n#define WEIGHTS {flux.weights:d}\n"
    driver = Path(__file__).with_suffix(".h").read_text()
    loops = "".join(c_loop(*stage) for stage in stages_of(flux)._asdict().items())
    if (library := compiled(sizes + loops + driver, dtype)) is None:
        return None
    library.sweep.argtypes = [ctypes.c_void_p] * 8
    return library.sweep
