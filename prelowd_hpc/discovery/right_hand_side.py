"""An equation's terms on a grid, by the pseudo-spectral method, in the form u_t = L u + N(u) that ETDRK takes."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from prelowd_hpc.discovery.equation import Equation
from prelowd_hpc.discovery.expressions import evaluate
from prelowd_hpc.discovery.terms import AXES, Derivative, Monomial, Part, Term, Variable, expanded
from prelowd_hpc.numerics.boundaries import pad_to_periodic
from prelowd_hpc.numerics.domain import MIRRORED, Domain
from prelowd_hpc.numerics.projection import leray_projection
from prelowd_hpc.numerics.spectral import SpectralGrid


def derivative_symbol(k: Tensor, order: int, stencil: float) -> Tensor:
    """The Fourier symbol of a derivative along one axis: (i k)^order, or that of its central difference.

    Args:
        k: Wavenumbers, in radians per cell. An odd derivative of the Nyquist mode is zero.
        order: The order of the derivative.
        stencil: The spacing of central differences in cells, or 0 for the exact derivative.

    Returns:
        The complex symbol, shaped like `k`, per cell^order.
    """
    first, root = ((stencil * k).sin() / stencil, 2 * (stencil * k / 2).sin() / stencil) if stencil else (k, k)
    even = (-(root**2)) ** (order // 2) + 0j
    return even * 1j * first * (k.abs() < math.pi - 1e-9) if order % 2 else even


def _parity(monomial: Monomial, domain: Domain) -> list[int]:
    """A monomial's parity across each axis: 1 if even, -1 if odd, and 0 if it is neither."""

    def sign(variable: Variable, axis: int) -> int:
        signs = [domain.reflection_signs(axis)[place] for place in domain.indices(variable.channels)]
        if variable.arguments:
            return int(min(signs, default=1) > 0 and AXES[axis] not in variable.arguments)
        return signs[0] * (1 - 2 * (variable.derivative.count(axis) % 2))

    return [math.prod(sign(one, axis) ** abs(n) for one, n in monomial) for axis in range(domain.dims)]


def _has_parity(part: Part, domain: Domain) -> bool:
    """Whether the part is even or odd across each mirrored boundary just as its field is."""
    row = domain.channels.index(part.field)
    return domain.is_periodic or all(
        parity * (-1) ** part.derivative.count(axis) == domain.reflection_signs(axis)[row]
        for axis, parity in enumerate(_parity(part.monomial, domain))
        if domain.boundaries[axis] in MIRRORED
    )


def has_mirror_images(parts: Iterable[Part], domain: Domain) -> bool:
    """Whether these parts go on beyond each boundary as their periodic copies or their mirror images."""
    is_homogeneous = not domain.fixed_values and "open" not in domain.boundaries
    return is_homogeneous and all(_has_parity(part, domain) for part in parts)


class Calculus:
    """Derivatives and pointwise values of an equation's variables, for fields on one grid.

    Each variable is held in a unit near its size, so that products stay within the range of float32.
    """

    def __init__(self, equation: Equation, grid: SpectralGrid, spacing: Sequence[float]) -> None:
        self.equation, self.grid, self.spacing, self.domain = equation, grid, spacing, grid.domain
        self._symbols: dict[Derivative, Tensor] = {}
        self._steady: dict[Variable, Tensor] = {}  # functions of the coordinates alone

    def symbol(self, derivative: Derivative) -> Tensor:
        """The Fourier symbol of a derivative, in the equation's unit of length. It broadcasts against (*modes)."""
        if derivative not in self._symbols:
            stencil = self.equation.discretization.stencil
            factors = [
                derivative_symbol(self.grid.k[axis], order, stencil) / self.spacing[axis] ** order
                for axis in range(self.domain.dims)
                if (order := derivative.count(axis)) or not derivative
            ]
            self._symbols[derivative] = functools.reduce(torch.mul, factors)
        return self._symbols[derivative]

    def lowpass(self, limits: Sequence[float]) -> Tensor:
        """A mask, (*modes), of the modes with |k| within each axis's limit, in radians per cell."""
        return functools.reduce(torch.mul, [k.abs() <= top + 1e-9 for k, top in zip(self.grid.k, limits, strict=True)])

    def unit(self, variable: Variable) -> float:
        """The power of two near a variable's typical size, by which its values are divided. 1 for a function."""
        if variable.arguments:
            return 1.0
        ranges = [self.equation.ranges.get(name, (0, 0)) for name in self.domain.vector_of(variable.name)]
        size = max(abs(end) for ends in ranges for end in ends) or 1.0
        return 2.0 ** round(
            math.log2(size * self.equation.wavenumber ** (len(variable.derivative) - 2 * variable.potential))
        )

    def multiplier(self, variable: Variable) -> Tensor:
        """The symbol that turns a channel's Fourier coefficients into those of this variable, divided by its `unit`."""
        symbol = self.symbol(variable.derivative) / self.unit(variable)
        if not variable.potential:
            return symbol
        laplacian = torch.stack(torch.broadcast_tensors(*(self.symbol((a, a)) for a in range(self.domain.dims)))).sum(0)
        return symbol / torch.where(laplacian == 0, 1, laplacian)

    def boundary_share(self, variable: Variable, like: Tensor) -> Tensor | None:
        """What the ramp between fixed values adds to a variable, since the modes leave it out."""
        derivative = variable.derivative
        if not isinstance(self.grid.ramp, Tensor) or len(derivative) > 1:
            return None
        share = self.grid.slope(derivative[0], like) / self.spacing[derivative[0]] if derivative else self.grid.ramp
        place = self.domain.channels.index(variable.name)
        return share[place] / self.unit(variable) if isinstance(share, Tensor) else None

    def function(self, variable: Variable, channel: Callable[[Variable], Tensor]) -> Tensor:
        """A function's values, given those of plain channels in their units."""

        def argument(name: str) -> Tensor:
            if name not in AXES:
                return channel(Variable(name)) * self.unit(Variable(name))
            k, axis = self.grid.k[AXES.index(name)], AXES.index(name)
            points = torch.arange(self.grid.grid[axis], dtype=torch.float64, device=k.device)
            points = self.equation.origin[axis] + points * self.spacing[axis]
            return points.view([-1 if a == axis else 1 for a in range(self.domain.dims)])

        if variable in self._steady:
            return self._steady[variable]
        value = evaluate(variable.name, [argument(name) for name in variable.arguments], torch)
        values = torch.as_tensor(value, dtype=self.grid.real, device=self.grid.k[0].device)
        return values if variable.channels else self._steady.setdefault(variable, values)


class RightHandSide:
    """The sum of terms times coefficients, on modes (batch, channels, *modes).

    Args:
        calculus: The grid.
        terms: Those to evaluate.
        coefficients: One for each term, in double precision.
        u: Fields (batch, channels, *grid), which supply the parameters.
        separately: Return each term by itself, (terms, batch, channels, *modes), and leave none of them to `linear`.

    Attributes:
        linear: The symbol of the terms that are linear in their own field, (batch or 1, channels, *modes).
    """

    def __init__(
        self, calculus: Calculus, terms: Sequence[Term], coefficients: Tensor, u: Tensor, *, separately: bool = False
    ) -> None:
        self.calculus, self.grid, self.domain = calculus, calculus.grid, calculus.domain
        self._count, self._separately = len(terms) if separately else 1, separately
        _, share, on_output, whole_reaction = calculus.equation.discretization
        kept = calculus.lowpass([math.pi * share] * self.domain.dims) if share < 1 else 1.0
        mean_free = ~calculus.lowpass([0.0] * self.domain.dims)
        nothing = calculus.symbol(())[None] * 0
        # By (output, channel): factors of a channel's modes, factors of a monomial's modes, and pointwise sums.
        couplings: dict[tuple[int, int, int], Tensor] = defaultdict(lambda: nothing)
        fluxes: dict[tuple[int, int, Monomial], Tensor] = defaultdict(lambda: nothing)
        self._sources: dict[tuple[int, int, bool], list[tuple[Tensor, Monomial]]] = defaultdict(list)
        diagonal = [[nothing] * len(self.domain.channels) for _ in range(2)]  # without and with derivatives
        for number, term in enumerate(terms):
            for part in (one for whole in term.parts for one in self._admissible(whole)):
                output, row = number * separately, self.domain.channels.index(part.field)
                weight = coefficients[number] * part.weight
                if (column := self._linear_in(part)) is not None and not term.centred:
                    symbol = weight * self._parameters(part, u) * calculus.symbol(part.derivative)
                    symbol = symbol * kept if whole_reaction and not part.derivative else symbol
                    if column == row and not separately:
                        diagonal[bool(part.derivative)][row] = diagonal[bool(part.derivative)][row] + symbol
                    else:
                        couplings[output, row, column] = couplings[output, row, column] + symbol
                    continue
                weight = weight * math.prod(calculus.unit(variable) ** power for variable, power in part.monomial)
                if part.derivative:
                    key = output, row, part.monomial
                    fluxes[key] = fluxes[key] + weight * calculus.symbol(part.derivative)
                else:
                    self._sources[output, row, term.centred].append((weight.to(self.grid.real), part.monomial))
        local, differential = (torch.stack(torch.broadcast_tensors(*rows), 1) for rows in diagonal)
        self.linear = local + self._well_posed(differential)
        cut, dtype = kept if on_output else 1.0, self.grid.complex
        self._couplings = {key: symbol.to(dtype) for key, symbol in couplings.items()}
        self._fluxes = {key: (symbol * cut).to(dtype) for key, symbol in fluxes.items()}
        self._source_filters = [cut if isinstance(cut, Tensor) else None, mean_free * cut]
        monomials = [*(key[2] for key in fluxes), *(one for sums in self._sources.values() for _, one in sums)]
        variables = {variable for monomial in monomials for variable, _ in monomial}
        plain = {one for one in variables if not one.arguments}
        plain |= {Variable(name) for one in variables - plain for name in one.channels}
        self._multipliers = {one: (calculus.multiplier(one) * kept).to(dtype) for one in sorted(plain)}
        self._shares = {one: calculus.boundary_share(one, u) for one in self._multipliers}
        self._gradient = [calculus.symbol((axis,)).to(dtype) for axis in range(self.domain.dims)]
        self.is_linear = not (couplings or monomials)
        self.transforms = len(plain) + len({key[2] for key in fluxes}) + len(self._sources)  # FFTs of one evaluation

    def nonlinear(self, modes: Tensor) -> Tensor:
        """Evaluate N(u), all the terms that are not in `linear`, on Fourier coefficients (batch, channels, *modes).

        Returns:
            Its coefficients, of the same shape, or with `separately` (terms, batch, channels, *modes).
        """
        values, transforms = _Products(self, modes), dict[Monomial, Tensor]()
        sums: dict[tuple[int, int], Tensor] = {}

        def add(output: int, row: int, rate: Tensor) -> None:
            sums[output, row] = sums[output, row] + rate if (output, row) in sums else rate

        for (output, row, column), symbol in self._couplings.items():
            add(output, row, symbol * modes[:, column])
        for (output, row, monomial), symbol in self._fluxes.items():
            if monomial not in transforms:
                transforms[monomial] = self._transform(values.monomial(monomial), _parity(monomial, self.domain))
            add(output, row, symbol * transforms[monomial])
        for (output, row, centred), sources in self._sources.items():
            total = functools.reduce(torch.add, (weight * values.monomial(monomial) for weight, monomial in sources))
            total = total.expand(modes.shape[0], *self.grid.grid)
            rate = self._transform(total, [self.domain.reflection_signs(axis)[row] for axis in range(self.domain.dims)])
            add(output, row, rate if (mask := self._source_filters[centred]) is None else rate * mask)
        zero, rows = torch.zeros_like(modes[:, 0]), range(modes.shape[1])
        each = [self.projected([sums.get((output, row), zero) for row in rows]) for output in range(self._count)]
        return torch.stack(each) if self._separately else each[0]

    def projected(self, channels: Sequence[Tensor]) -> Tensor:
        """The modes of all channels, stacked, after the Leray projection of each incompressible vector."""
        channels = list(channels)
        for places in map(self.domain.indices, self.calculus.equation.solenoidal):
            for place, one in zip(places, leray_projection([channels[p] for p in places], self._gradient), strict=True):
                channels[place] = one
        return torch.stack(channels, 1)

    def variable(self, variable: Variable, modes: Tensor) -> Tensor:
        """The values of a channel or of its derivative, (batch, *grid), in its unit."""
        own = modes[:, self.domain.channels.index(variable.name)] * self._multipliers[variable]
        values, share = self.grid.values(own[:, None])[:, 0], self._shares[variable]
        return values if share is None else values + share

    def _transform(self, values: Tensor, signs: Sequence[int]) -> Tensor:
        if not self.domain.is_periodic:
            values = pad_to_periodic(values[:, None], self.domain, values.new_tensor(signs)[:, None])[:, 0]
        return self.grid.transform(values)

    def _admissible(self, part: Part) -> tuple[Part, ...]:
        """A flux whose continuation beyond the boundaries would not be smooth is differentiated by the product rule."""
        if self._linear_in(part) is not None or has_mirror_images([part], self.domain):
            return (part,)
        return expanded(part, self.domain.parameters)

    def _linear_in(self, part: Part) -> int | None:
        """The channel whose modes the part merely multiplies, if there is one."""
        fields = [(one, power) for one, power in part.monomial if one.name not in self.domain.parameters]
        if len(fields) != 1 or fields[0] != (Variable(fields[0][0].name), 1) or not _has_parity(part, self.domain):
            return None
        sees_the_ramp = self.domain.fixed_values and len(part.derivative) < 2
        return None if sees_the_ramp else self.domain.channels.index(fields[0][0].name)

    def _parameters(self, part: Part, u: Tensor) -> Tensor | float:
        corner, factor = u.flatten(2)[..., 0].double().view(*u.shape[:2], *[1] * self.domain.dims), 1.0
        given = [(one.name, power) for one, power in part.monomial if one.name in self.domain.parameters]
        return math.prod((corner[:, self.domain.channels.index(name)] ** power for name, power in given), start=factor)

    def _well_posed(self, symbol: Tensor) -> Tensor:
        """Cap the growth rate Re(symbol) at its largest within the data's band, so that short waves cannot blow up."""
        squares = sum((k / h) ** 2 for k, h in zip(self.grid.k, self.calculus.spacing, strict=True))
        seen = symbol.real * (squares <= self.calculus.equation.band**2 * (1 + 1e-9))
        return symbol - (symbol.real - seen.amax(tuple(range(2, seen.ndim)), keepdim=True)).relu()


class _Products:
    """The variables and monomials of one state, each computed once."""

    def __init__(self, side: RightHandSide, modes: Tensor) -> None:
        self._side, self._modes, self._known = side, modes, dict[Monomial, Tensor]()

    def variable(self, variable: Variable) -> Tensor:
        return self.monomial(((variable, 1),))

    def monomial(self, monomial: Monomial) -> Tensor:
        if monomial not in self._known:
            if not monomial:
                value = self._modes.real.new_ones(())
            elif len(monomial) > 1:
                value = self.monomial(monomial[:-1]) * self.monomial(monomial[-1:])
            elif (power := monomial[0][1]) != 1:
                value = self.variable(monomial[0][0]) ** power
            elif monomial[0][0].arguments:
                value = self._side.calculus.function(monomial[0][0], self.variable)
            else:
                value = self._side.variable(monomial[0][0], self._modes)
            self._known[monomial] = value
        return self._known[monomial]
