"""Random initial conditions with PDEBench's distributions, as functions that can be evaluated anywhere."""

import functools
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from prelowd_hpc.equations.problem import Doubles, Problem, SpatialFunction, cell_centres
from prelowd_hpc.errors import InputError
from prelowd_hpc.plugins.equation import Range

_FIELD, _PARAMETER = 1, 2


@dataclass(frozen=True)
class RandomStreams:
    """A trajectory's random generators. Each purpose has its own, so adding a channel or a parameter changes no other.

    Stored datasets are found by their settings, so the numbers that these give must never change.
    """

    seed: int
    index: int
    for_test: bool = False

    def of_field(self, dims: int, channel: int = 0, is_sliced: bool = False) -> np.random.Generator:
        """The random generator of one channel's initial field in `dims` dimensions.

        `is_sliced` selects a separate stream for fields that are sliced to 1D (`draw_slice`), so that no slice comes
        from an initial condition of the 2D or 3D target data.
        """
        key = (_FIELD, int(self.for_test), channel) if self.for_test or channel else ()
        return _generator([self.seed, dims, self.index, *[1] * is_sliced], key)

    def parameter(self, dims: int, name: str, span: Range) -> float:
        """Draw a parameter from `span`. It is rounded to float32, so that the solver and the stored data agree."""
        word = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "big")
        rng = _generator([self.seed, dims, self.index], (_PARAMETER, int(self.for_test), word))
        if span.log:
            return float(np.float32(math.exp(rng.uniform(math.log(span.low), math.log(span.high)))))
        return float(np.float32(rng.uniform(span.low, span.high)))


def _generator(entropy: list[int], key: tuple[int, ...]) -> np.random.Generator:
    # NumPy pads short entropy with zeros, so a flag that is merely appended to it could repeat another stream.
    return np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=key))


_WAVENUMBERS = np.array([-4, -3, -2, -1, 1, 2, 3, 4])
_WEAKEST_SLICE = 0.1  # of the field's RMS. Outside a window a line is zero, and its relative error undefined.


def draw(rng: np.random.Generator, dims: int, smooth: bool = False) -> SpatialFunction:
    """Draw a random field on the unit cube of `dims` dimensions, after PDEBench (Takamoto et al., 2022).

    Args:
        rng: The source of randomness.
        dims: In 1D the field is a `SineSum`, and otherwise a `FourierSeries`.
        smooth: Always draw a `FourierSeries`, and apply no window.

    Returns:
        A function from each axis's coordinates to the values on their tensor-product grid.
    """
    if smooth:
        return FourierSeries(_draw_waves(rng, dims).coefficients, None)
    return _draw_line(rng) if dims == 1 else _draw_waves(rng, dims)


def draw_slice(rng: np.random.Generator, dims: int, smooth: bool = False, diagonals: bool = False) -> SpatialFunction:
    """Draw a field of `dims` dimensions as `draw` does, and return a random 1D slice of it as a function.

    The slice is parallel to the first axis. With `diagonals`, it follows the diagonal of the first two axes with
    probability 1/2, so that the highest wavenumbers occur too. A slice whose root mean square is below `_WEAKEST_SLICE`
    times the field's is drawn again.
    """
    field, probe = draw(rng, dims, smooth), cell_centres([32] * dims)
    least = _WEAKEST_SLICE * np.linalg.norm(field(probe)) / 32 ** ((dims - 1) / 2)
    is_diagonal = diagonals and rng.uniform() < 0.5

    def cut(axes: Sequence[Doubles]) -> Doubles:
        if not is_diagonal:  # the distribution is the same along every axis, so the first will do
            return field([axes[0], *through]).ravel()
        parts = np.array_split(axes[0], math.ceil(len(axes[0]) / 64))  # a field is evaluated on product grids
        return np.concatenate([np.diagonal(field([x, (x + through[0]) % 1, *through[1:]])).ravel() for x in parts])

    while True:
        through = list(rng.uniform(size=(dims - 1, 1)))
        if np.linalg.norm(cut(probe)) >= least:
            return cut


@dataclass(frozen=True)
class SineSum:
    """A random 1D field: sign * window(x) * sum_j A_j sin(2 pi k_j x + phi_j), optionally with |sum| for the sum."""

    wavenumbers: NDArray[np.int64]  # terms with 0 are offsets, which keep diffusion from ending near zero
    amplitudes: Doubles
    phases: Doubles
    absolute: bool
    sign: float
    window_start: float | None

    def __call__(self, axes: Sequence[Doubles]) -> Doubles:
        x = axes[0]
        u = np.zeros_like(x)
        for k, amplitude, phase in zip(self.wavenumbers, self.amplitudes, self.phases, strict=True):
            u += amplitude * np.sin(2 * np.pi * k * x + phase if k else phase)
        u = self.sign * (np.abs(u) if self.absolute else u)
        return u if self.window_start is None else u * _window(x, self.window_start)


@dataclass(frozen=True)
class FourierSeries:
    """A random field Im sum_k c_k exp(2 pi i k.x), optionally multiplied by a window function along every axis."""

    coefficients: NDArray[np.complex128]  # one axis of _WAVENUMBERS per dimension
    window_starts: Doubles | None

    def __call__(self, axes: Sequence[Doubles]) -> Doubles:
        u = self.coefficients
        for axis, x in enumerate(axes):
            waves = np.exp(2j * np.pi * np.outer(_WAVENUMBERS, x))
            if self.window_starts is not None:
                waves *= _window(x, self.window_starts[axis])
            u = (u.reshape(len(waves), -1).T @ waves).reshape(*u.shape[1:], len(x))
        return u.imag


def _window(x: Doubles, start: float) -> Doubles:
    return (np.tanh((x - start) / 0.01) - np.tanh((x - start - 0.45) / 0.01)) / 2


def _draw_line(rng: np.random.Generator) -> SineSum:
    """Draw a sum of sines from two picks among the wavenumbers 1 to 4. One that is picked twice is doubled.

    Those not picked leave constant terms. The absolute value and a window are each applied with probability 0.1.
    """
    counts = np.bincount(rng.integers(4, size=2), minlength=4)
    return SineSum(
        wavenumbers=np.arange(1, 5) * counts,
        amplitudes=rng.uniform(size=4),
        phases=rng.uniform(0, 2 * np.pi, size=4),
        absolute=rng.uniform() < 0.1,
        sign=-1.0 if rng.uniform() < 0.5 else 1.0,
        window_start=rng.uniform(0.1, 0.45) if rng.uniform() < 0.1 else None,
    )


def _draw_waves(rng: np.random.Generator, dims: int) -> FourierSeries:
    """Draw a Fourier series with random phases and amplitudes ~ |k|^(-1/2), for 1 <= |k_a| <= 4 on every axis.

    It is scaled to a mean |u| of 0.2 sqrt(5 p / 3), with p uniform on [0.1, 10], then windowed with probability 0.5.
    """
    squared = functools.reduce(np.add.outer, [_WAVENUMBERS**2] * dims)
    coefficients = squared**-0.25 * np.exp(1j * rng.uniform(0, 2 * np.pi, size=squared.shape))
    # The mean is taken on a fixed grid, so that every resolution samples the same function.
    mean = np.abs(FourierSeries(coefficients, None)(cell_centres([64 if dims == 2 else 32] * dims))).mean()
    wanted = 0.2 * np.sqrt(5 * rng.uniform(0.1, 10) / 3)
    starts = rng.uniform(0.1, 0.45, size=dims) if rng.uniform() < 0.5 else None
    return FourierSeries(coefficients * (wanted / mean), starts)


_PROBE_POINTS = {1: 256, 2: 64, 3: 32}  # a peak is found on a fixed grid, so that all resolutions sample one function


class RandomInitialCondition:
    """The `initial` that a solver is given: a random field for each channel, which meets the boundary conditions."""

    def __init__(
        self, problem: Problem, streams: RandomStreams, lines_of: int | None = None, diagonals: bool = False
    ) -> None:
        self._problem, self._streams, self._lines_of, self._diagonals = problem, streams, lines_of, diagonals
        self._drawn: dict[tuple[int, bool], SpatialFunction] = {}

    def __call__(self, axes: Sequence[Doubles], channel: int = 0, smooth: bool = False) -> Doubles:
        names = self._problem.channels
        if channel not in range(len(names)):
            raise InputError(
                f"initial was asked for channel {channel!r}, but the channels here are {', '.join(names)}.\n"
                f"Give a place from 0 to {len(names) - 1}, or list more `channels` in the solver's PRELOWD."
            )
        if (channel, smooth) not in self._drawn:
            self._drawn[channel, smooth] = self._draw(channel, smooth)
        values = self._drawn[channel, smooth](axes)
        return values + _between_ends(self._problem, axes, channel) if self._problem.domain.fixed_values else values

    def _draw(self, channel: int, smooth: bool) -> SpatialFunction:
        domain, whole = self._problem.domain, self._lines_of
        rng = self._streams.of_field(whole or domain.dims, channel, is_sliced=bool(whole))
        field = draw_slice(rng, whole, smooth, self._diagonals) if whole else draw(rng, domain.dims, smooth)
        for axis, kind in enumerate(domain.boundaries):
            if kind in ("wall", "fixed"):
                field = _symmetrised(field, axis, domain.reflection_signs(axis)[channel])
        if not smooth:
            return field
        peak = np.abs(field(cell_centres([_PROBE_POINTS[domain.dims]] * domain.dims))).max()
        return lambda axes: field(axes) / peak


def _symmetrised(field: SpatialFunction, axis: int, sign: int) -> SpatialFunction:
    """Make a periodic field even (`sign` 1) or odd (-1) about both ends of `axis`.

    The result is (f(x / 2) + sign f(1 - x / 2)) / sqrt(2), which keeps the expected mean square.
    """

    def part(axes: Sequence[Doubles]) -> Doubles:
        before, x, after = axes[:axis], axes[axis], axes[axis + 1 :]
        return (field([*before, x / 2, *after]) + sign * field([*before, 1 - x / 2, *after])) / np.sqrt(2)

    return part


def _between_ends(problem: Problem, axes: Sequence[Doubles], channel: int) -> Doubles:
    """Interpolate the Dirichlet values by the inverse distance to their faces.

    With one such axis that is a straight line.
    """
    total, weights = np.zeros(1), np.zeros(1)
    for axis, x in enumerate(np.meshgrid(*axes, indexing="ij", sparse=True)):
        if problem.boundaries[axis] == "fixed":
            for value, distance in zip(problem.ends(axis, channel), (x, 1 - x), strict=True):
                weight = 1 / np.maximum(distance, 1e-30)
                total, weights = total + value * weight, weights + weight
    return total / weights
