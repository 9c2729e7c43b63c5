"""The spectral scheme as one compiled function: an equation's terms, traced for `kernels.spectral`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from prelowd_hpc.discovery.equation import Equation
from prelowd_hpc.discovery.expressions import evaluate
from prelowd_hpc.discovery.right_hand_side import RightHandSide, has_mirror_images
from prelowd_hpc.discovery.stepping import SHARE_OF_NOISE, ErrorControl
from prelowd_hpc.discovery.terms import Monomial, Variable
from prelowd_hpc.kernels.compiler import vectorizes
from prelowd_hpc.kernels.spectral import (
    Factor,
    Layout,
    Problem,
    SpectralKernel,
    Tables,
    has_fast_transforms,
    spectral_library,
)
from prelowd_hpc.numerics.boundaries import crop, pad_to_periodic
from prelowd_hpc.numerics.etdrk import etdrk4_weights
from prelowd_hpc.numerics.tracing import TRACED, Complex, Number, Program, trace

_ZERO = Complex(0.0, 0.0)


def is_fusable(equation: Equation, grid: Sequence[int]) -> bool:
    """Whether it is one periodic problem for all samples, on a grid that the kernel takes once it is mirrored."""
    domain = equation.domain
    return (
        not domain.parameters
        and has_mirror_images(equation.parts, domain)
        and has_fast_transforms(domain.padded_shape(grid))
    )


@dataclasses.dataclass(frozen=True)
class _TracedTerms:
    """A `kernels.spectral.TracedEquation`. Coefficients are in the tables, so it is the same for any values of them."""

    products: Program
    weights: tuple[tuple[Factor, ...], ...]
    multipliers: tuple[tuple[int, Factor], ...]  # for each variable, of a channel
    symbols: tuple[tuple[int, int, Factor], ...]  # a channel's rate gains a column, of the modes and then the products
    solenoidal: tuple[tuple[int, ...], ...]
    direction: tuple[Factor, ...]  # of the wave vector
    scales: tuple[float, ...]
    short_waves: Factor

    def variables(self, modes: Sequence[Complex], tables: Sequence[Number]) -> list[Complex]:
        return [modes[channel] * factor.of(tables) for channel, factor in self.multipliers]

    def rates(self, modes: Sequence[Complex], given: Sequence[Complex], tables: Sequence[Number]) -> list[Complex]:
        totals, columns = [_ZERO] * len(modes), [*modes, *given]
        for row, column, symbol in self.symbols:
            totals[row] += columns[column] * symbol.of(tables)
        return self.projected(totals, tables)

    def projected(self, modes: Sequence[Complex], tables: Sequence[Number]) -> list[Complex]:
        """With the Leray projection of each incompressible vector."""
        modes, direction = [*modes], [one.of(tables) for one in self.direction]
        for places in self.solenoidal:
            along = sum((modes[place] * one for place, one in zip(places, direction, strict=True)), _ZERO)
            for place, one in zip(places, direction, strict=True):
                modes[place] -= along * one
        return modes

    def squares(self, modes: Sequence[Complex], tables: Sequence[Number], *, short: bool = False) -> list[Number]:
        mask = self.short_waves.of(tables) if short else 1.0
        scaled = [one * mask * scale for one, scale in zip(modes, self.scales, strict=True)]
        return [one.real * one.real + one.imag * one.imag for one in scaled]


class FusedRightHandSide(RightHandSide):
    """A `RightHandSide` that can also compile its whole solver."""

    def compiled_solver(self, dt: float, substeps: int) -> Callable[[Tensor], Tensor] | None:
        """From fields (batch, channels, *grid) to those `dt` later, by the steps that `ControlledETDRK` would take.

        The grid's halved axis must be the first, and the equation `is_fusable`. None if the terms do not compile to
        vector instructions, or are linear and so take one exact step.
        """
        if self.is_linear:
            return None
        grid, names, variables = self.grid, self.domain.channels, tuple(self._multipliers)
        layout, control = Layout(tuple(grid.period), grid.real), ErrorControl(self)
        tables = Tables(layout)
        sums = [[(1.0, monomial)] for monomial in dict.fromkeys(key[2] for key in self._fluxes)]
        symbols = [(row, column, tables.add(symbol)) for (_, row, column), symbol in self._couplings.items()]
        for (_, row, monomial), symbol in self._fluxes.items():
            symbols.append((row, len(names) + sums.index([(1.0, monomial)]), tables.add(symbol)))
        for (_, row, centred), sources in self._sources.items():
            mask = self._source_filters[centred]
            symbols.append((row, len(names) + len(sums), Factor("one", "zero") if mask is None else tables.add(mask)))
            sums.append([(float(weight), monomial) for weight, monomial in sources])
        monomials = tuple(tuple(monomial for _, monomial in each) for each in sums)
        fixed = tuple(sorted({one for each in monomials for m in each for one, _ in m if not one.channels}))
        if (products := _products(variables, tuple(map(self.calculus.unit, variables)), fixed, monomials)) is None:
            return None
        solenoidal = tuple(tuple(self.domain.indices(vector)) for vector in self.calculus.equation.solenoidal)
        weights, weights_of = _weights(self.linear[0], layout, dt / substeps)
        terms = _TracedTerms(
            products,
            weights,
            tuple((names.index(one.name), tables.add(factor)) for one, factor in self._multipliers.items()),
            tuple(symbols),
            solenoidal,
            tuple(map(tables.add, self._direction() if solenoidal else ())),
            control.scales,
            tables.add(control.short_waves) if control.noise else Factor("zero", "zero"),
        )
        library = spectral_library(terms, control.pair, layout, tuple(one.shape for one in tables.arrays))
        if library is None:
            return None
        given = torch.empty(len(fixed), *grid.period, dtype=grid.real, device="cpu")
        for values, one in zip(given, fixed, strict=True):
            values.copy_(self.calculus.function(one, _no_channel))
        problem = Problem(substeps, control.tolerance, control.noise, SHARE_OF_NOISE)
        coefficients = given.new_tensor([weight for each in sums for weight, _ in each])
        kernel = SpectralKernel(library, problem, tables.arrays, coefficients, given, weights_of)
        if self.domain.is_periodic:
            return kernel
        return lambda u: crop(kernel(pad_to_periodic(u, self.domain, grid.padding.signs)), grid.grid)

    def _direction(self) -> Tensor:
        gradient = torch.stack(torch.broadcast_tensors(*(symbol.imag for symbol in self._gradient)))
        return (gradient / gradient.norm(dim=0)).nan_to_num(0)


def _no_channel(variable: Variable) -> Tensor:
    raise AssertionError(f"A function of the coordinates asked for {variable}.")


def _weights(
    linear: Tensor, layout: Layout, dt: float
) -> tuple[tuple[tuple[Factor, ...], ...], Callable[[int], Tensor]]:
    """Where the ETDRK weights of each channel lie, and a function that makes them for `dt` halved so many times.

    Channels with the same symbol in `linear`, (channels, *modes), share theirs, and a real symbol has real ones.
    """
    is_complex = bool(linear.imag.any())
    firsts = [
        next((earlier for earlier in range(own) if torch.equal(linear[earlier], linear[own])), own)
        for own in range(len(linear))
    ]
    distinct = sorted(set(firsts))
    symbols = (linear if is_complex else linear.real)[distinct]

    def weights_of(halvings: int) -> Tensor:
        weights = torch.cat(etdrk4_weights(symbols, dt / 2**halvings, torch))
        return layout.arranged(torch.cat([weights.real, weights.imag]) if is_complex else weights)

    places = [[number * len(distinct) + distinct.index(first) for first in firsts] for number in range(6)]
    factors = (tuple(Factor(at, at + 6 * len(distinct) if is_complex else "zero") for at in each) for each in places)
    return tuple(factors), weights_of


@functools.cache
def _products(
    variables: tuple[Variable, ...],
    units: tuple[float, ...],
    fixed: tuple[Variable, ...],
    sums: tuple[tuple[Monomial, ...], ...],
) -> Program | None:
    """From the values of the `variables` and of the `fixed` functions of the coordinates to the weighted `sums`.

    None if another function takes a coordinate, or if the program does not vectorise.
    """
    functions = {one for each in sums for monomial in each for one, _ in monomial if one.arguments} - set(fixed)
    if any(one.channels != one.arguments for one in functions):
        return None

    def products(weights: Sequence[Number], values: Sequence[Number]) -> list[Number]:
        known, factors = dict(zip((*variables, *fixed), values, strict=True)), iter(weights)
        for one in sorted(functions):
            places = [variables.index(Variable(name)) for name in one.arguments]
            known[one] = evaluate(one.name, [values[place] * units[place] for place in places], TRACED)
        return [
            sum(next(factors) * math.prod(known[one] ** power for one, power in monomial) for monomial in each)
            for each in sums
        ]

    program = trace(products, [len(variables) + len(fixed)], sum(map(len, sums)))
    return program if vectorizes(program) else None
