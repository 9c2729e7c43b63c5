"""The spectral right-hand side as three compiled loops around two batched FFTs."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from prelowd_hpc.discovery.expressions import evaluate
from prelowd_hpc.discovery.right_hand_side import RightHandSide
from prelowd_hpc.discovery.terms import Monomial, Variable
from prelowd_hpc.kernels.compiler import vectorizes
from prelowd_hpc.kernels.pointwise import compiled_loops
from prelowd_hpc.numerics.tracing import TRACED, Complex, Number, Program, trace, trace_complex

_Entry = tuple[int, int, bool]  # a channel, what is added to its rate, and whether a symbol multiplies that


class FusedRightHandSide(RightHandSide):
    """A `RightHandSide` that can also compile its nonlinear terms."""

    def compiled_nonlinear(self) -> Callable[[Tensor], Tensor] | None:
        """`nonlinear` without gradients. None unless the domain is periodic, the symbols are the same for all samples,
        and the terms compile to vector instructions.
        """
        grid, names, variables = self.grid, self.domain.channels, tuple(self._multipliers)
        if not (self.domain.is_periodic and variables) or self.domain.parameters:
            return None
        sums = [[(1.0, monomial)] for monomial in dict.fromkeys(key[2] for key in self._fluxes)]
        terms: list[tuple[int, int, Tensor | None]] = [(*key[1:], symbol) for key, symbol in self._couplings.items()]
        terms += [
            (row, len(names) + sums.index([(1.0, one)]), symbol) for (_, row, one), symbol in self._fluxes.items()
        ]
        for (_, row, centred), sources in self._sources.items():
            terms.append((row, len(names) + len(sums), self._source_filters[centred]))
            sums.append([(float(weight), monomial) for weight, monomial in sources])
        monomials = tuple(tuple(monomial for _, monomial in each) for each in sums)
        fixed = tuple(sorted({one for each in monomials for m in each for one, _ in m if not one.channels}))
        programs = _programs(
            names,
            variables,
            tuple(map(self.calculus.unit, variables)),
            fixed,
            monomials,
            tuple((row, column, symbol is not None) for row, column, symbol in terms),
        )
        if programs is None or (loops := compiled_loops(programs, grid.real)) is None:
            return None

        def table(arrays: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
            rows = [one.expand(1, *shape).to(dtype) for one in arrays]
            return torch.stack(rows, 1) if rows else torch.empty(1, 0, *shape, dtype=dtype, device="cpu")

        shape, axes = grid.size.shape, tuple(range(2, 2 + self.domain.dims))
        multipliers = table(list(self._multipliers.values()), shape, grid.complex)
        symbols = table([symbol for *_, symbol in terms if symbol is not None], shape, grid.complex)
        given = table([self.calculus.function(one, _no_channel) for one in fixed], grid.grid, grid.real)
        weights = given.new_tensor([weight for each in sums for weight, _ in each])

        def nonlinear(modes: Tensor) -> Tensor:
            values = torch.fft.irfftn(loops[0](modes, multipliers), grid.grid, axes)
            transforms = torch.fft.rfftn(loops[1](values, given, parameters=weights), dim=axes)
            rates = loops[2](modes, transforms, symbols)
            return self.projected(rates.unbind(1)) if self.calculus.equation.solenoidal else rates

        return nonlinear


def _no_channel(variable: Variable) -> Tensor:
    raise AssertionError(f"A function of the coordinates asked for {variable}.")


@functools.cache
def _programs(
    channels: tuple[str, ...],
    variables: tuple[Variable, ...],
    units: tuple[float, ...],
    fixed: tuple[Variable, ...],
    sums: tuple[tuple[Monomial, ...], ...],
    entries: tuple[_Entry, ...],
) -> tuple[Program, ...] | None:
    """From the modes to those of the `variables`; from their values to the weighted `sums`; and on to the rates.

    `fixed` are the functions of the coordinates alone, whose values are given. None if another function takes one.
    """
    functions = {one for each in sums for monomial in each for one, _ in monomial if one.arguments} - set(fixed)
    if any(one.channels != one.arguments for one in functions):
        return None

    def differentiated(modes: Sequence[Complex], multipliers: Sequence[Complex]) -> list[Complex]:
        return [modes[channels.index(one.name)] * factor for one, factor in zip(variables, multipliers, strict=True)]

    def products(weights: Sequence[Number], values: Sequence[Number]) -> list[Number]:
        known, factors = dict(zip((*variables, *fixed), values, strict=True)), iter(weights)
        for one in sorted(functions):
            places = [variables.index(Variable(name)) for name in one.arguments]
            known[one] = evaluate(one.name, [values[place] * units[place] for place in places], TRACED)
        return [
            sum(next(factors) * math.prod(known[one] ** power for one, power in monomial) for monomial in each)
            for each in sums
        ]

    def rates(columns: Sequence[Complex], symbols: Sequence[Complex]) -> list[Complex]:
        totals, factors = [Complex(0.0, 0.0)] * len(channels), iter(symbols)
        for row, column, has_symbol in entries:
            totals[row] += columns[column] * next(factors) if has_symbol else columns[column]
        return totals

    pointwise = trace(products, [len(variables) + len(fixed)], sum(map(len, sums)))
    first = trace_complex(differentiated, [len(channels), len(variables)])
    last = trace_complex(rates, [len(channels) + len(sums), sum(entry[2] for entry in entries)])
    return (first, pointwise, last) if vectorizes(pointwise) else None
