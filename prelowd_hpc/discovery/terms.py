"""The terms of a right-hand side, as data.

A term has one coefficient, and is a sum of parts. A part is a derivative of a monomial, in the equation of one field:
the Laplacian of a 2D velocity is one term with the four parts u_xx, u_yy, v_xx and v_yy.
A derivative is the sorted tuple of its axes, so (0, 0, 1) is d^3 / dx^2 dy in any dimension.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from prelowd_hpc.discovery.expressions import partial_derivative

AXES = ("x", "y", "z")

Derivative = tuple[int, ...]


class Variable(NamedTuple):
    """A factor of a monomial: a channel or a derivative of it, or a pointwise function of channels and coordinates."""

    name: str  # of the channel. Of a function, its formula in the placeholders a0, a1, ...
    derivative: Derivative = ()
    arguments: tuple[str, ...] = ()  # of a function: channels, or the coordinates x, y and z
    potential: bool = False  # the channel's inverse Laplacian takes its place, as a stream function does

    @property
    def channels(self) -> tuple[str, ...]:
        return tuple(name for name in self.arguments if name not in AXES) if self.arguments else (self.name,)


Monomial = tuple[tuple[Variable, int], ...]  # sorted variables with their powers, which may be negative


class Part(NamedTuple):
    """`weight` times the `derivative` of the `monomial`, in the equation of `field`."""

    field: str
    derivative: Derivative
    monomial: Monomial
    weight: float = 1.0

    @property
    def axes(self) -> Derivative:
        """The axis of each derivative that it takes, outside the monomial and within: (u u_y)_x gives (0, 1)."""
        return self.derivative + tuple(a for variable, power in self.monomial for a in variable.derivative * power)

    @property
    def degree(self) -> int:
        return sum(abs(power) for _, power in self.monomial)

    @property
    def channels(self) -> set[str]:
        return {self.field, *(name for variable, _ in self.monomial for name in variable.channels)}

    @property
    def coordinates(self) -> set[str]:
        """Those of x, y and z that its functions take."""
        return {name for variable, _ in self.monomial for name in variable.arguments if name in AXES}

    def renamed(self, names: Mapping[str, str], axes: Mapping[int, int] | None = None) -> "Part":
        """Return the part with its channels replaced as in `names`, and its axes as in `axes`."""

        def turned(derivative: Derivative) -> Derivative:
            return tuple(sorted((axes or {}).get(axis, axis) for axis in derivative))

        def new(variable: Variable) -> Variable:
            if variable.arguments:
                known = {AXES[old]: AXES[axis] for old, axis in (axes or {}).items()} | dict(names)
                return variable._replace(arguments=tuple(known.get(name, name) for name in variable.arguments))
            name = names.get(variable.name, variable.name)
            return variable._replace(name=name, derivative=turned(variable.derivative))

        factors = product((new(variable), power) for variable, power in self.monomial)
        return Part(names.get(self.field, self.field), turned(self.derivative), factors, self.weight)

    def stretched(self, factor: float) -> "Part":
        """With each coordinate that a function takes divided by `factor`."""

        def new(variable: Variable) -> Variable:
            places = "|".join(str(place) for place, name in enumerate(variable.arguments) if name in AXES)
            formula = re.sub(rf"\ba({places})\b", rf"(a\1/{factor!r})", variable.name) if places else variable.name
            return variable._replace(name=formula)

        return self._replace(monomial=product((new(variable), power) for variable, power in self.monomial))


class Term(NamedTuple):
    """A term of the library: a sum of parts that share one coefficient."""

    parts: tuple[Part, ...]
    centred: bool = False  # its mean over the domain is subtracted, so that it conserves its field's
    neuron: bool = False  # it is a unit of the remainder: of its network, or a wave of its forcing

    @classmethod
    def of(cls, parts: Iterable[Part], *, centred: bool = False, neuron: bool = False) -> "Term":
        """Build a term in canonical form, with like parts added up and sorted, so that equal terms compare equal."""
        weights: dict[tuple[str, Derivative, Monomial], float] = defaultdict(float)
        for part in parts:
            weights[part[:3]] += part.weight
        return cls(tuple(Part(*key, weight) for key, weight in sorted(weights.items()) if weight), centred, neuron)

    def with_parts(self, parts: Iterable[Part]) -> "Term":
        return Term.of(parts, centred=self.centred, neuron=self.neuron)

    @property
    def fields(self) -> tuple[str, ...]:
        """The fields in whose equations it occurs."""
        return tuple(dict.fromkeys(part.field for part in self.parts))

    def restricted(self, dims: int, channels: Collection[str]) -> "Term":
        """What is left on fields that vary along the first `dims` axes alone, if all other channels are zero."""
        return self.with_parts(
            part for part in self.parts if max(part.axes, default=0) < dims and part.channels <= set(channels)
        )


def product(factors: Iterable[tuple[Variable, int]]) -> Monomial:
    """Multiply (variable, power) pairs into a monomial, with the powers of equal variables added up."""
    powers: dict[Variable, int] = defaultdict(int)
    for variable, power in factors:
        powers[variable] += power
    return tuple(sorted((variable, power) for variable, power in powers.items() if power))


def monomial_of(*factors: str | Variable) -> Monomial:
    """The product of these channels and variables."""
    return product((Variable(factor) if isinstance(factor, str) else factor, 1) for factor in factors)


@functools.lru_cache(maxsize=4096)
def expanded(part: Part, constants: tuple[str, ...] = ()) -> tuple[Part, ...]:
    """The part with its outer derivative carried out by the product and chain rules: (u^2)_x becomes 2 u u_x.

    Args:
        part: Any part.
        constants: The channels that do not vary in space.
    """
    parts: tuple[Part, ...] = (part._replace(derivative=()),)
    for axis in part.derivative:
        parts = Term.of(new for one in parts for new in _differentiated(one, axis, constants)).parts
    return parts


def _differentiated(part: Part, axis: int, constants: Collection[str]) -> Iterator[Part]:
    for variable, power in part.monomial:
        inner: list[list[Variable]] = []
        for place, name in enumerate(variable.arguments):
            if name == AXES[axis] or name not in (*AXES, *constants):
                slope = variable._replace(name=partial_derivative(variable.name, len(variable.arguments), place))
                inner.append([slope] if name in AXES else [slope, Variable(name, (axis,))])
        if not variable.arguments and variable.name not in constants:
            inner.append([variable._replace(derivative=tuple(sorted((*variable.derivative, axis))))])
        for factors in inner:
            monomial = product([*part.monomial, (variable, -1), *((factor, 1) for factor in factors)])
            yield Part(part.field, (), monomial, part.weight * power)
