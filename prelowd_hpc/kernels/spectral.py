"""The pseudo-spectral solver of `spectral.h`, compiled for one equation and one grid."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from prelowd_hpc.kernels import words
from prelowd_hpc.kernels.compiler import c_list, c_loop, c_pointers, compiled, vector_bytes
from prelowd_hpc.kernels.fft import c_fft, radices
from prelowd_hpc.numerics.etdrk import EmbeddedPair
from prelowd_hpc.numerics.step_control import MOST_HALVINGS
from prelowd_hpc.numerics.tracing import Complex, Number, Program, from_parts, to_parts, trace

_FEWEST_SHARED_POINTS = 8192  # of a sample that several threads work on


def has_fast_transforms(grid: Sequence[int]) -> bool:
    """Whether the kernel takes this grid: it is 2D or 3D, and no length has a large prime factor."""
    return len(grid) > 1 and grid[-1] > 1 and all(radices(points) is not None for points in grid)


class Layout(NamedTuple):
    """How the kernel holds the modes of a grid, whose first axis is the halved one: (blocks, last axis, lanes)."""

    grid: tuple[int, ...]
    dtype: torch.dtype

    @property
    def lanes(self) -> int:
        return min(vector_bytes() // self.dtype.itemsize, 1 << self.grid[-1].bit_length() - 1)

    @property
    def modes(self) -> tuple[int, ...]:
        return self.grid[0] // 2 + 1, *self.grid[1:]

    @property
    def blocks(self) -> int:
        return math.ceil(math.prod(self.modes[:-1]) / self.lanes)

    def arranged(self, factors: Tensor) -> Tensor:
        """From real (count, *modes) to (blocks, last axis, count, lanes). The last axis may have one entry for all."""
        rows = factors.to(self.dtype).flatten(1, -2)
        rows = torch.nn.functional.pad(rows, [0, 0, 0, -rows.shape[1] % self.lanes])
        return rows.unflatten(1, (-1, self.lanes)).permute(1, 3, 0, 2).contiguous()


class Factor(NamedTuple):
    """A complex factor of the modes. Each part is the index of a real table, "zero" or "one"."""

    real: int | str
    imag: int | str

    def of(self, tables: Sequence[Number]) -> Complex:
        return Complex(*(tables[part] if isinstance(part, int) else float(part == "one") for part in self))


class Tables:
    """Collects factors of the modes. Reading them is much of a stage's cost, so none is stored twice, nor along an
    axis on which it is constant."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._given, self.arrays = layout, list[Tensor](), list[Tensor]()

    def add(self, symbol: Tensor) -> Factor:
        """Take a real or complex factor that broadcasts against (1, *modes)."""
        return Factor(self._part(symbol.real), self._part(symbol.imag) if symbol.is_complex() else "zero")

    def _part(self, values: Tensor) -> int | str:
        values = values.to(self._layout.dtype).expand(1, *self._layout.modes).contiguous()
        low, high = map(float, values.aminmax())
        if low == high and low in (0, 1):
            return "one" if low else "zero"
        for place, other in enumerate(self._given):
            if torch.equal(values, other):
                return place
        self._given.append(values)
        lines = values.view(1, -1, values.shape[-1])
        if torch.equal(lines[:, 1:], lines[:, :-1]):
            lines = lines[:, :1].expand(-1, self._layout.lanes, -1)
        elif torch.equal(lines[..., 1:], lines[..., :-1]):
            lines = lines[..., :1]
        self.arrays.append(self._layout.arranged(lines))
        return len(self.arrays) - 1


class TracedEquation(Protocol):
    """An equation's arithmetic on one mode, whose lists have an entry for each channel. It is hashable."""

    @property
    def products(self) -> Program:
        """From the values of the `variables` and of the fixed functions, to those that `rates` needs transformed."""

    @property
    def weights(self) -> tuple[tuple[Factor, ...], ...]:
        """Each of `etdrk4_weights` for each channel, in tables of their own."""

    def variables(self, modes: Sequence[Complex], tables: Sequence[Number]) -> list[Complex]: ...

    def rates(self, modes: Sequence[Complex], given: Sequence[Complex], tables: Sequence[Number]) -> list[Complex]: ...

    def projected(self, modes: Sequence[Complex], tables: Sequence[Number]) -> list[Complex]: ...

    def squares(self, modes: Sequence[Complex], tables: Sequence[Number], *, short: bool = False) -> list[Number]:
        """In each channel's unit. With `short`, only of the waves that may be noise."""


class Problem(ctypes.Structure):
    """That of spectral.h."""

    _fields_ = (
        ("substeps", ctypes.c_long),
        *((name, ctypes.c_double) for name in ("tolerance", "noise", "share_of_noise")),
        *((name, ctypes.c_void_p) for name in ("tables", "weights", "coefficients", "fixed")),
    )


@functools.cache
def spectral_library(
    equation: TracedEquation, pair: EmbeddedPair, layout: Layout, shapes: tuple[torch.Size, ...]
) -> ctypes.CDLL | None:
    """`advance` and `room_size` of spectral.h, for tables of these `shapes`. None if there is no compiler."""
    grid, lanes, channels = layout.grid, layout.lanes, len(equation.weights[0])
    variables = len(equation.variables([Complex(0.0, 0.0)] * channels, [0.0] * len(shapes)))
    fields, slots = max(channels, variables, len(equation.products.outputs)), 1 + pair.stages + pair.ends_with_rate
    weights = 1 + max(part for each in equation.weights for one in each for part in one if isinstance(part, int))
    mode = f"(block * {grid[-1]} + z) * LANES"
    places = _Places(
        [f"lines + {k} * PART + z * LANES" for k in range(2 * fields)],
        [f"slots[{s}] + {mode} * {2 * channels} + {k} * LANES" for s in range(slots) for k in range(2 * channels)],
        [f"weights + {mode} * {weights} + {k} * LANES" for k in range(weights)],
        [
            f"tables[{k}] + (block * {points * (blocks > 1)} + z * {int(points > 1)}) * LANES"
            for k, (blocks, points, *_) in enumerate(shapes)
        ],
        [f"sums + {k} * LANES" for k in range(2 * channels)],
    )
    stages = _stages(equation, pair, places)
    lengths = dict(zip("XYZ", (grid[0], math.prod(grid[1:-1]), grid[-1]), strict=True))
    constants = {f"N{axis}": f"{points}L" for axis, points in lengths.items()}
    constants |= {f"FFT_{axis}": f"fft_{points}" for axis, points in lengths.items()}
    sizes = {"LANES": lanes, "BLOCKS": layout.blocks, "CHANNELS": channels, "FIELDS": fields, "SLOTS": slots}
    sizes |= {"STAGES": pair.stages, "ENDS_WITH_RATE": pair.ends_with_rate, "MOST_HALVINGS": MOST_HALVINGS}
    sizes["PART"] = (max(grid) | 1) * lanes  # odd, or the parts would compete for a few places in the cache
    constants |= {name: f"{size:d}L" for name, size in sizes.items()}
    for name, first in (("LOW_HALVES", 0), ("HIGH_HALVES", lanes // 2)):
        constants[name] = c_list(first + i // 2 + i % 2 * lanes for i in range(lanes))
    values = [f"lines + {2 * k} * PART + x * LANES" for k in range(fields)]
    fixed = [f"fixed + ({k} * NX + x) * NY * NZ" for k in range(max(equation.products.inputs, default=0) + 1)]
    source = [
        *(f"#define {name} {value}" for name, value in constants.items()),
        *map(c_fft, sorted(set(lengths.values()))),
        c_loop("product", equation.products, inline=True),
        "static void products(real *lines, real *fixed, const real *restrict coefficients) {",
        "for (long x = 0; x < NX; x++)",
        f"product(LANES, {c_pointers(values[:variables] + fixed)}, {c_pointers(values)}, coefficients);",
        "}",
        *(stage.source(f"stage_{number}", places) for number, stage in enumerate(stages)),
        f"static __typeof__(stage_0) *const ARITHMETIC[] = {{{c_list(f'stage_{n}' for n in range(len(stages)))}}};",
        f"static const long TAKES[] = {{{c_list(one.takes for one in stages)}}};",
        f"static const long GIVES[] = {{{c_list(one.gives for one in stages)}}};",
        Path(__file__).with_suffix(".h").read_text(),
    ]
    if library := compiled("\n".join(source), layout.dtype):
        library.advance.argtypes = [ctypes.POINTER(Problem), *[ctypes.c_long] * 3, *[ctypes.c_void_p] * 3]
        library.advance.restype = library.room_size.restype = ctypes.c_long
    return library


class SpectralKernel:
    """Advances fields on the layout's grid by one snapshot, on torch's number of threads.

    Args:
        library: From `spectral_library`.
        problem: Its numbers. The addresses are set here.
        tables: The `Tables.arrays`.
        coefficients: The parameters of the products.
        fixed: The values of the fixed functions, (functions, *grid).
        weights: Makes the arranged weights of a substep that is halved so many times.
    """

    def __init__(
        self,
        library: ctypes.CDLL,
        problem: Problem,
        tables: Sequence[Tensor],
        coefficients: Tensor,
        fixed: Tensor,
        weights: Callable[[int], Tensor],
    ) -> None:
        self._library, self._problem, self._weights_of, self._room = library, problem, weights, fixed.new_empty(0, 0)
        self._tables = words(*tables)
        self._weights, self._alive = (ctypes.c_void_p * (MOST_HALVINGS + 1))(), [*tables, coefficients, fixed]
        problem.tables, problem.weights = map(ctypes.addressof, (self._tables, self._weights))
        problem.coefficients, problem.fixed = coefficients.data_ptr(), fixed.data_ptr()
        self._add_weights(0)

    def __call__(self, u: Tensor) -> Tensor:
        """From (batch, channels, *grid) to the same shape. Threads take whole samples, or else share each."""
        u, (batch, _, *grid), threads = u.contiguous(), u.shape, torch.get_num_threads()
        is_shared = batch < 4 * threads and batch % threads > 0 and math.prod(grid) >= _FEWEST_SHARED_POINTS
        teams, members, out = 1 if is_shared else min(batch, threads), threads if is_shared else 1, torch.empty_like(u)
        if self._room.shape[0] < teams:
            self._room = u.new_zeros(teams, self._library.room_size())
        arrays = self._room.data_ptr(), u.data_ptr(), out.data_ptr()
        while level := self._library.advance(self._problem, teams, members, batch, *arrays):
            self._add_weights(level)
        return out

    def _add_weights(self, level: int) -> None:
        self._alive.append(weights := self._weights_of(level))
        self._weights[level] = weights.data_ptr()


class _Places(NamedTuple):
    """The addresses that a stage may read and write for a mode, as C. Complex numbers take two."""

    lines: list[str]  # what was just transformed, and what will be transformed back
    slots: list[str]  # the solution, the new one, and N at each stage
    weights: list[str]
    tables: list[str]
    sums: list[str]


class _Stage(NamedTuple):
    """The arithmetic between two transforms, which takes and gives so many fields."""

    program: Program
    destinations: list[str]
    takes: int
    gives: int

    def source(self, name: str, places: _Places) -> str:
        inputs = c_pointers([place for group in places for place in group])
        return (
            f"{c_loop(f'{name}_loop', self.program, inline=True)}"
            f"static void {name}(long block, real *lines, real *const *restrict slots, real *weights, "
            "real *const *restrict tables, real *restrict sums) {\n"
            f"for (long z = 0; z < NZ; z++) {name}_loop(LANES, {inputs}, {c_pointers(self.destinations)}, 0);\n}}"
        )


def _stages(equation: TracedEquation, pair: EmbeddedPair, places: _Places) -> list[_Stage]:
    """LOAD, STORE, BEGIN, RESUME and each STAGE of spectral.h. A stage computes its own value anew from those of N."""
    channels, transformed = len(equation.weights[0]), len(equation.products.outputs)

    def traced(name: str, number: int = 0) -> _Stage:
        written: dict[str, Number] = {}

        def arithmetic(_: object, *groups: Sequence[Number]) -> list[Number]:
            lines, (weights, tables, sums) = from_parts(groups[0]), groups[2:]
            v, _, *stored = np.array(from_parts(groups[1]), object).reshape(-1, channels)
            values, rates = list[Any](), list[Any]()

            def nonlinear(value: Any) -> Any:
                is_new = (name == "STAGE" and len(values) == number) or len(values) == len(stored)
                rates.append(np.array(equation.rates(value, lines, tables), object) if is_new else stored[len(values)])
                values.append(value)
                return rates[-1]

            def keep(slot: int, modes: Sequence[Complex]) -> None:
                written.update(zip(places.slots[2 * channels * slot :], to_parts(modes), strict=False))

            def add_up(*squares: Number) -> None:
                written.update(zip(places.sums, (a + b for a, b in zip(sums, squares, strict=True)), strict=True))

            factors = [np.array([one.of(weights) for one in each], object) for each in equation.weights]
            new, error, _ = pair.step(v, nonlinear(v), nonlinear, factors)
            given: Sequence[Complex] = ()
            if name == "LOAD":
                keep(0, start := equation.projected(lines[:channels], tables))
                add_up(*equation.squares(start, tables), *equation.squares(start, tables, short=True))
                given = equation.variables(start, tables)
            elif name == "STORE":
                given = v
            elif number + 1 < pair.stages:
                given = equation.variables(values[number + 1], tables)
            else:
                keep(1, new)
                add_up(*equation.squares(error, tables), *equation.squares(new - v, tables))
            if name == "STAGE" and number < len(stored):
                keep(2 + number, rates[number])
            written.update(zip(places.lines, to_parts(given), strict=False))
            return list(written.values())

        program = trace(arithmetic, list(map(len, places)), 0)
        takes = {"LOAD": channels, "STAGE": transformed}.get(name, 0)
        return _Stage(program, list(written), takes, len(written.keys() & places.lines) // 2)

    steps = [traced("STAGE", number) for number in range(pair.stages)]
    return [traced("LOAD"), traced("STORE"), traced("BEGIN", -1), traced("RESUME"), *steps]
