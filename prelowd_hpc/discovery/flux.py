"""An equation as a balance law, u_t + div f(u) = s(u), and its solution by finite volumes."""

import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from prelowd_hpc.discovery.equation import Equation
from prelowd_hpc.discovery.expressions import evaluate, partial_derivative
from prelowd_hpc.discovery.terms import Part, Variable
from prelowd_hpc.kernels.sweep import compiled_sweeps
from prelowd_hpc.numerics import finite_volume
from prelowd_hpc.numerics.boundaries import per_channel
from prelowd_hpc.numerics.finite_volume import VACUUM, Axis, Vector, absolute, ghost_cells, maximum, sweep_in_torch
from prelowd_hpc.numerics.tracing import TRACED, Number, Program, trace

log = logging.getLogger(__name__)


class Factor(NamedTuple):
    """A power of a field, or of a function of fields."""

    fields: tuple[int, ...]
    power: int
    formula: str = ""  # of a function, which takes the fields in the data's units
    units: tuple[float, ...] = ()


class Monomials(NamedTuple):
    """A vector function whose components are sums of weighted monomials. It is a `finite_volume.Flux`.

    The weights are given at run time, so all equations with the same terms share one compiled kernel.
    """

    size: int
    terms: tuple[tuple[int, tuple[Factor, ...]], ...]  # for each weight, the component and the monomial
    positive: tuple[int, ...]

    @property
    def weights(self) -> int:
        return len(self.terms)

    def values(self, weights: Vector, u: Vector) -> list[Number]:
        sums: list[Number] = [0.0] * self.size
        for weight, (row, factors) in zip(weights, self.terms, strict=False):
            sums[row] += weight * self._product(factors, u)
        return sums

    def jacobian(self, weights: Vector, u: Vector) -> list[list[Number]]:
        matrix: list[list[Number]] = [[0.0] * self.size for _ in range(self.size)]
        for weight, (row, factors) in zip(weights, self.terms, strict=False):
            for factor in factors:
                lowered = [one._replace(power=one.power - (one is factor)) for one in factors]
                for place, column in enumerate(factor.fields):
                    slope: Number = 1.0
                    if factor.formula:
                        formula = partial_derivative(factor.formula, len(factor.fields), place)
                        slope = self._product([factor._replace(formula=formula, power=1)], u) * factor.units[place]
                    matrix[row][column] += weight * factor.power * (self._product(lowered, u) * slope)
        return matrix

    def _product(self, factors: Sequence[Factor], u: Vector) -> Number:
        """Divisions come in turn with the multiplications, so that m^3 / rho^3 stays finite near a vacuum."""
        above, below = list[Number](), list[Number]()
        for fields, power, formula, units in factors:
            value = u[fields[0]]
            if formula:
                value = evaluate(formula, [u[one] * unit for one, unit in zip(fields, units, strict=True)], TRACED)
            elif power < 0:
                value = maximum(value, VACUUM)
            above, below = above + [value] * power, below + [1 / value for _ in range(-power)]
        ratios = [a * b for a, b in zip(above, below, strict=False)]
        return math.prod([*ratios, *above[len(ratios) :], *below[len(ratios) :]], start=1.0)


def is_balance_law(equation: Equation, *, needs_flux: bool = True) -> bool:
    """Whether it has a flux, and else only sources, all of them functions of the evolving fields and the parameters."""
    domain = equation.domain

    def is_pointwise(variable: Variable) -> bool:
        if variable.arguments:
            return set(variable.arguments) <= set(domain.predicted)
        return variable == Variable(variable.name) and variable.name not in domain.static

    return (
        (not needs_flux or any(part.derivative for part in equation.parts))
        and not (equation.incompressible or any(term.centred for term in equation.terms))
        and all(len(p.derivative) <= 1 and all(is_pointwise(one) for one, _ in p.monomial) for p in equation.parts)
    )


def positive_fields(equation: Equation) -> list[str]:
    """Those that a term divides by; and a system's scalars that are positive in the data and have no flux at zero."""
    domain, parts = equation.domain, equation.parts
    fields = [name for name in domain.predicted if name in equation.channels]
    return [
        name
        for name in fields
        if any(dict(part.monomial).get(Variable(name), 0) < 0 for part in parts)
        or (
            len(fields) > 1
            and name not in sum(domain.vectors, ())
            and equation.ranges.get(name, (0, 0))[0] > 0
            and all(Variable(name) in dict(part.monomial) for part in parts if part.field == name)
        )
    ]


class BalanceLaw:
    """Solves an equation for which `is_balance_law` holds.

    Args:
        equation: On its own domain.
        spacing: Of each axis.
        dt: The time between snapshots.
    """

    def __init__(self, equation: Equation, spacing: Sequence[float], dt: float) -> None:
        self.equation, self.domain, self.spacing, self.dt = equation, equation.domain, spacing, dt
        self.fields = [name for name in self.domain.predicted if name in equation.channels]
        self.positive, self.units = positive_fields(equation), {}
        for name in self.fields:  # powers of two, so that scaling rounds nothing
            size = max(abs(end) for one in self.domain.vector_of(name) for end in equation.ranges.get(one, (0, 0)))
            self.units[name] = 2.0 ** round(math.log2(size or 1))
        self._sources, self._fluxes = self._monomials((), self.fields), {}
        for axis in range(self.domain.dims):
            # With the normal component first, an isotropic flux is the same function along every axis.
            turned = [self.domain.components_along(axis)[name] for name in self.fields]
            names = turned if set(turned) == set(self.fields) else self.fields
            if any(part.derivative == (axis,) for part in equation.parts):
                self._fluxes[axis] = names, *self._monomials((axis,), names)

    def solver(self, like: Tensor, gains: Tensor, *, compiles: bool) -> Callable[[Tensor], Tensor]:
        """The function from fields (batch, channels, *grid) to those after `dt`.

        Args:
            like: Fields of the shape, the type and the parameters of all that it will be given.
            gains: A factor on each coefficient.
            compiles: Whether to compile the sweeps, if that can be done. They then have no gradient.
        """
        places, units = self.domain.indices(self.fields), per_channel(like.new_tensor([*self.units.values()]), like)
        axes, is_whole = [self._axis(axis, like, gains) for axis in self._fluxes], len(places) == like.shape[1]
        sources = self._sources[1]
        source = functools.partial(self._source, self._weights(sources, like, gains)) if sources else None
        sweeps = compiled_sweeps(axes, (len(like), len(places), *like.shape[2:]), like) if compiles else None

        def solve(u: Tensor) -> Tensor:
            state = ((u if is_whole else u[:, places]) / units).contiguous()
            state = finite_volume.advance(state, axes, sweeps(state) if sweeps else sweep_in_torch, source)
            if self.positive and state.flatten(1)[:, 0].isnan().any() and u.isfinite().all():
                log.warning(
                    "Waves became too fast for finite volumes. Check that the start has %s above zero wherever another "
                    "field is not zero.",
                    " and ".join(self.positive),
                )
            state = state.mul_(units) if sweeps else state * units
            return state if is_whole else u.index_copy(1, torch.tensor(places, device=u.device), state)

        return solve

    def _monomials(self, derivative: tuple[int, ...], names: list[str]) -> tuple[Monomials, list[tuple[int, Part]]]:
        """The flux along an axis, or the sources; and for each weight, its part with the number of its term."""

        def factor(variable: Variable, power: int) -> Factor:
            fields, units = tuple(map(names.index, variable.channels)), (self.units[one] for one in variable.channels)
            return Factor(fields, power, variable.name, tuple(units)) if variable.arguments else Factor(fields, power)

        def key(part: Part) -> tuple[int, tuple[Factor, ...]]:
            factors = [factor(*one) for one in part.monomial if one[0].name not in self.domain.parameters]
            return names.index(part.field), tuple(sorted(factors))

        parts = [(n, p) for n, term in enumerate(self.equation.terms) for p in term.parts if p.derivative == derivative]
        parts.sort(key=lambda one: key(one[1]))
        positive = tuple(sorted(map(names.index, self.positive)))
        return Monomials(len(names), tuple(key(part) for _, part in parts), positive), parts

    def _weights(self, parts: list[tuple[int, Part]], u: Tensor, gains: Tensor) -> Tensor:
        """(batch, parts), for lengths in cells, times in snapshots, and fields in their units."""
        sizes, coefficients = [], self.equation.coefficients
        for number, part in parts:
            unit = math.prod(self.units.get(one.name, 1) ** power for one, power in part.monomial if not one.arguments)
            size = coefficients[number] * part.weight * self.dt * unit / self.units[part.field]
            sizes.append(size / -self.spacing[part.derivative[0]] if part.derivative else size)
        weights = (u.new_tensor(sizes) * gains[[number for number, _ in parts]].to(u)).expand(len(u), -1)
        for name in self.domain.parameters:
            powers = u.new_tensor([dict(part.monomial).get(Variable(name), 0) for _, part in parts])
            weights = weights * u[:, self.domain.channels.index(name)].flatten(1)[:, :1] ** powers
        return weights

    def _axis(self, axis: int, u: Tensor, gains: Tensor) -> Axis:
        """A fixed boundary's ghost cells hold its values, so waves may leave where they cannot hold."""
        (names, flux, parts), kind = self._fluxes[axis], self.domain.boundaries[axis]
        signs = [self.domain.reflection_signs(axis)[place] * (kind != "fixed") for place in self.domain.indices(names)]
        fixed = {name: ends for at, name, *ends in self.domain.fixed_values if at == axis}
        values = [[fixed.get(name, (0, 0))[end] / self.units[name] for name in names] for end in (0, 1)]
        order, ghosts = tuple(map(self.fields.index, names)), ghost_cells(kind, u.shape[axis + 2])
        weights = self._weights(parts, u, gains)
        return Axis(axis + 2, flux, order, weights, ghosts, u.new_tensor(signs), u.new_tensor(values))

    def _source(self, weights: Tensor, state: Tensor) -> tuple[Tensor, list[float]]:
        parameters = [one.view(-1, *[1] * self.domain.dims) for one in weights.T]
        results = _source_program(self._sources[0])(state.unbind(1), parameters)
        return results[:-1].transpose(0, 1), results[-1].detach().flatten(1).amax(1).tolist()


@functools.cache
def _source_program(sources: Monomials) -> Program:
    """s(u), and then the largest row sum of its Jacobian."""

    def formula(weights: Vector, u: Vector) -> Vector:
        sums: Vector = [sum(map(absolute, row)) for row in sources.jacobian(weights, u)]
        return [*sources.values(weights, u), functools.reduce(maximum, sums)]

    return trace(formula, [sources.size], sources.weights)
