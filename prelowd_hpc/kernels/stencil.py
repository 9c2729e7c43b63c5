"""The Runge-Kutta stages of `stencil.h`, compiled for one stencil and one grid."""

import ctypes
import itertools
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from prelowd_hpc.kernels.compiler import c_list, c_loop, compiled
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.numerics.step_control import Array, State
from prelowd_hpc.numerics.tracing import Program

_BEGIN, _CHECK, _FIRST, _LAST = 0, 1, 2, 6
_LANES = 16


class StencilKernel:
    """Steps u_t = F(u) on a 2D or 3D grid with periodic or mirrored ghost cells, on torch's number of threads.

    Args:
        rate: F at a point. Its inputs are (channels, *box) in C order, for the box of neighbours within `ghosts`.
        truncation: An estimate of the error of F, likewise.
        ghosts: At most the points of any axis.
        domain: Has the boundaries.
        grid: The points along each axis.
        dtype: Of the states.

    Attributes:
        stages: The compiled function, or None if there is no compiler.
    """

    def __init__(
        self, rate: Program, truncation: Program, ghosts: int, domain: Domain, grid: tuple[int, ...], dtype: torch.dtype
    ) -> None:
        self._grid, self._channels = grid, len(domain.channels)
        padded = [*(n + 2 * ghosts for n in grid[:-1]), math.ceil((grid[-1] + 2 * ghosts) / _LANES) * _LANES]
        self._strides = strides = [math.prod(padded[axis + 1 :]) for axis in range(len(grid))]
        self._origin = ghosts * sum(strides[:-1]) + _LANES  # rows begin at a multiple of the vector length
        self._size = math.prod(padded) + _LANES
        box = [int(np.dot(one, strides)) for one in itertools.product(range(-ghosts, ghosts + 1), repeat=len(grid))]
        neighbours = [channel * self._size + offset for channel in range(self._channels) for offset in box]
        used = sorted({*rate.inputs, *truncation.inputs})
        axes = (0, 1, len(grid) - 1)

        constants = {
            "CHANNELS": self._channels,
            "GHOSTS": ghosts,
            "NX": grid[0],
            "NY": math.prod(grid[1:-1]),
            "NZ": grid[-1],
            "ROW": padded[-1],
            "PLANE": strides[0],
            "SIZE": self._size,
            "ORIGIN": self._origin,
        }
        lines = [f"#define {name} {value:d}L" for name, value in constants.items()] + [
            f"#define NEIGHBOURS(at) {c_list(f'at + {neighbours[one]}' for one in used)}",
            f"#define EACH_CHANNEL(k) {c_list(f'k[{c}]' for c in range(self._channels))}",
            f"static const int PERIODIC[] = {{{c_list(int(domain.boundaries[a] == 'periodic') for a in axes)}}};",
            f"static const real SIGNS[3][CHANNELS] = {{{c_list(map(c_list, map(domain.reflection_signs, axes)))}}};",
            c_loop("rate", rate.taking(used), inline=True),
            c_loop("truncation", truncation.taking(used), inline=True),
            Path(__file__).with_suffix(".h").read_text(),
        ]
        self.stages: Callable[..., None] | None = None
        if library := compiled("\n".join(lines), dtype):
            library.stages.argtypes = [*[ctypes.c_long] * 4, ctypes.c_double, *[ctypes.c_void_p] * 7]
            self.stages = library.stages

    def interior(self, padded: Tensor) -> Tensor:
        """The view (batch, channels, *grid) of one of a state's two arrays."""
        shape, strides = (*padded.shape[:2], *self._grid), (*padded.stride()[:2], *self._strides)
        return padded.as_strided(shape, strides, self._origin)

    def begin(self, u: Tensor, scales: Tensor, weights: Tensor) -> State:
        """The state of the fields `u`, (batch, channels, *grid), times `scales`. `weights` are the parameters of F."""
        state = u.new_empty(*u.shape[:2], self._size), u.new_empty(*u.shape[:2], self._size)
        torch.mul(u, scales, out=self.interior(state[0]))
        self._run(_BEGIN, _BEGIN, 0.0, weights, *state, *state, state[0])
        return state

    def truncation(self, state: State, step: float, weights: Tensor) -> Array:
        """The norms of a step's truncation error, of its change and of the state, as (3, batch, channels)."""
        return self._run(_CHECK, _CHECK, step, weights, *state, *state, state[0])

    def step(self, state: State, step: float, weights: Tensor) -> tuple[State, Array]:
        """The next state, and norms like those of `truncation` for the error of the time step."""
        new = torch.empty_like(state[0]), torch.empty_like(state[0])
        return new, self._run(_FIRST, _LAST, step, weights, *state, *new, torch.empty_like(state[0]))

    def _run(self, first: int, last: int, step: float, weights: Tensor, *arrays: Tensor) -> Array:
        assert self.stages
        sums = np.zeros((len(arrays[0]), self._grid[0], 3, self._channels))
        pointers = weights.data_ptr(), sums.ctypes.data, *(one.data_ptr() for one in arrays)
        self.stages(torch.get_num_threads(), len(sums), first, last, step, *pointers)
        return np.asarray(np.sqrt(sums.sum(1)).swapaxes(0, 1))
