"""The term library: the candidates from which an equation is chosen."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from prelowd_hpc.discovery.lift import isotropic_forms, summed_over_axes
from prelowd_hpc.discovery.sparse_regression import RESOLUTION
from prelowd_hpc.discovery.statistics import Array, Statistics
from prelowd_hpc.discovery.terms import AXES, Derivative, Monomial, Part, Term, Variable, monomial_of, product
from prelowd_hpc.numerics.domain import Domain

HIGHEST_ORDER = 6


def term_library(
    domain: Domain, statistics: Statistics, degree: int, functions: Sequence[Variable], mirror: bool = False
) -> list[Term]:
    """The candidate terms of all predicted fields, the simplest first.

    They are written down as on a line, and take every isotropic form that they have on the domain. The simpler ones
    also come for each axis and component by itself, for equations that are not isotropic.

    Args:
        domain: The channels and their roles.
        statistics: Say which channels vary, are positive, keep their mean, or have no divergence.
        degree: Of the polynomials. Those in a single field, and reactions in two, go two degrees higher.
        functions: The user's own, each of which enters as a source, as a flux, and under a Laplacian.
        mirror: Keep only the terms that are unchanged when an axis is reversed.
    """
    varying = [name for name in domain.channels if name not in statistics.constant]
    fields = [name for name in varying if name not in domain.parameters]
    predicted = [name for name in fields if name in domain.predicted]

    def one_of_each_vector(names: Sequence[str]) -> list[str]:
        return [name for name in names if name == next(one for one in domain.vector_of(name) if one in names)]

    positive = [name for name in statistics.quotients if name in fields and len(fields) > 1]
    shapes = list(_shapes(one_of_each_vector(fields), positive, degree, functions))
    if degree > 1:
        # In an incompressible flow, a product with the velocity's gradient is a flux in disguise.
        sloping = [name for name in one_of_each_vector(fields) if name not in statistics.incompressible]
        shapes += _shapes_with_gradients(sloping, sum(domain.vectors, ()))
    terms: list[Term] = []
    for field, (order, monomial) in itertools.product(one_of_each_vector(predicted), shapes):
        part = Part(field, (0,) * order, monomial)
        terms += isotropic_forms(part, domain)
        if not domain.vectors or part.degree <= 2:
            terms.append(summed_over_axes(Term((part,)), domain))
    terms += _anisotropic(domain, predicted, fields, functions, bool(statistics.incompressible))
    if domain.dims == 2 and domain.is_periodic and not domain.vectors:
        terms += [_vorticity_transport(field, vorticity) for field in predicted for vorticity in predicted]
    terms = [term for one in terms if (term := one.restricted(domain.dims, varying)).parts]
    terms += [
        term._replace(centred=True)
        for term in terms
        if term.fields[0] in statistics.conserved and not term.parts[0].derivative and 1 < term.parts[0].degree <= 3
    ]
    terms += [
        term.with_parts(part._replace(monomial=product([*part.monomial, (Variable(name), 1)])) for part in term.parts)
        for name in domain.parameters
        if name in varying
        for term in terms
    ]
    return sorted(dict.fromkeys(term for term in terms if not mirror or _is_even(term, domain)), key=complexity)


def _is_even(term: Term, domain: Domain) -> bool:
    """Whether each axis occurs an even number of times among each part's derivatives and vector components."""
    for part in term.parts:
        names = [part.field, *(variable.name for variable, power in part.monomial for _ in range(abs(power)))]
        indices = [*part.axes, *(vector.index(name) for vector in domain.vectors for name in names if name in vector)]
        if any(indices.count(axis) % 2 for axis in range(domain.dims)):
            return False
    return True


def complexity(term: Term) -> float:
    """A term's price, near 1. Of two terms that explain the data alike, it lets the simpler one win."""
    part = max(term.parts, key=lambda part: part.degree)
    inner = len(part.axes) - len(part.derivative)
    return 1 + 0.05 * (part.degree + len(part.axes) + inner) + 0.01 * (len(term.parts) - 1) ** 0.5 + 0.5 * term.centred


def total_cost(residuals: Array, terms: Sequence[Term], price: float, floor: float = RESOLUTION) -> float:
    """The rule of the sparse regression, for a system with these relative residuals in its scalars and vectors."""
    return float(np.log(np.hypot(residuals, floor)).sum() + price * sum(complexity(t) for t in terms if not t.neuron))


def _shapes(
    fields: Sequence[str], positive: Sequence[str], degree: int, functions: Sequence[Variable]
) -> Iterator[tuple[int, Monomial]]:
    """Terms on a line, as the order of the outer derivative and the monomial."""

    def monomials(names: Sequence[str], *degrees: int) -> list[Monomial]:
        return [monomial_of(*one) for n in degrees for one in itertools.combinations_with_replacement(names, n)]

    yield 0, ()
    yield from itertools.product(range(HIGHEST_ORDER + 1), monomials(fields, 1))
    yield from itertools.product(range(5 if len(fields) == 1 else 3), monomials(fields, *range(2, degree + 1)))
    if len(fields) <= 2 and degree > 1:
        yield from itertools.product(range(3 if len(fields) == 1 else 1), monomials(fields, degree + 1, degree + 2))
    for name, power in itertools.product(positive, (1, 2)):  # such as m^2 / rho and m^3 / rho^2
        for above in monomials([one for one in fields if one != name], *range(power, min(power + 1, degree) + 1)):
            yield from itertools.product(range(3), [product([*above, (Variable(name), -power)])])
    yield from itertools.product(range(3), map(monomial_of, functions))


def _shapes_with_gradients(fields: Sequence[str], vectors: Sequence[str]) -> Iterator[tuple[int, Monomial]]:
    """u_x v_x, v u_x and (v u_x)_x. For one scalar the last two are derivatives of its square."""
    slopes = [Variable(name, (0,)) for name in fields]
    yield from ((0, monomial_of(*pair)) for pair in itertools.combinations_with_replacement(slopes, 2))
    for name, slope in itertools.product(fields, slopes):
        orders = (0, 1) if name != slope.name else (0,) * (name in vectors)
        yield from ((order, monomial_of(name, slope)) for order in orders)


def _anisotropic(
    domain: Domain, predicted: Sequence[str], fields: Sequence[str], functions: Sequence[Variable], projected: bool
) -> Iterator[Term]:
    """Under a projection, many fluxes of single components are equal up to a pressure. So those are left out."""

    def derivatives(*orders: int) -> list[tuple[int, ...]]:
        return [one for n in orders for one in itertools.combinations_with_replacement(range(domain.dims), n)]

    for field in predicted:
        sources = [(), *map(monomial_of, fields), *map(monomial_of, functions)]
        shapes: list[tuple[Derivative, Monomial]] = [((), monomial) for monomial in sources]
        if not (projected and len(domain.vector_of(field)) > 1):
            shapes += [(one, monomial_of(name)) for name in fields for one in derivatives(1, 2)]
            shapes += [(one, monomial_of(field)) for one in derivatives(3, 4)]
            shapes += [(one, monomial_of(field, name)) for name in fields for one in derivatives(1)]
        yield from (Term((Part(field, *shape),)) for shape in shapes)


def _vorticity_transport(field: str, vorticity: str) -> Term:
    """div(field * velocity), where the velocity is (-psi_y, psi_x) and the Laplacian of psi is `vorticity`."""
    return Term.of(
        Part(field, (axis,), monomial_of(field, Variable(vorticity, (1 - axis,), potential=True)), sign)
        for axis, sign in enumerate((-1.0, 1.0))
    )


def forcing_terms(field: str, wavevector: Sequence[float]) -> list[Term]:
    """sin(k . x) and cos(k . x), as sources that are fixed in space."""
    axes = [axis for axis, k in enumerate(wavevector) if k]
    phase = " + ".join(f"{wavevector[axis]:.9g}*a{place}" for place, axis in enumerate(axes))
    waves = [Variable(f"{name}({phase})", arguments=tuple(AXES[axis] for axis in axes)) for name in ("sin", "cos")]
    return [Term((Part(field, (), monomial_of(wave)),)) for wave in waves]


def rare_terms(domain: Domain, statistics: Statistics, mirror: bool) -> list[Term]:
    """Terms of scalars that easily imitate others, and so are offered only where those do not suffice.

    They are sources, potentials such as x^2 u and drifts such as (x u)_x, linear or quadratic in a coordinate; and the
    reciprocal of a positive field or of its square, as a source, as a flux and under a Laplacian. `mirror` keeps
    only those that are unchanged when an axis is reversed, about any point.
    """
    scalars = [name for name in domain.predicted if name not in (*statistics.constant, *sum(domain.vectors, ()))]
    terms = []
    for field, axis, formula in itertools.product(scalars, range(domain.dims), ("a0", "a0**2")):
        position = Variable(formula, arguments=(AXES[axis],))
        parts = [Part(field, (), monomial_of(position, name)) for name in scalars]
        parts += [Part(field, (), monomial_of(position)), Part(field, (axis,), monomial_of(position, field))]
        terms += [Term((part,)) for part in parts]
    positive = [name for name in scalars if name in statistics.quotients]
    for field, name, power, order in itertools.product(scalars, positive, (-1, -2), range(3)):
        part = Part(field, (0,) * order, ((Variable(name), power),))
        terms += isotropic_forms(part, domain) or [summed_over_axes(Term((part,)), domain)]
    return [term for term in terms if not mirror or (_is_even(term, domain) and not term.parts[0].coordinates)]


def network_terms(domain: Domain, statistics: Statistics, width: int, seed: int, u: Array) -> list[Term]:
    """The hidden layer of a network for what is left of the scalars' reactions.

    Each unit is the tanh of a random direction. Half of them pass through a random point of the range of values, and
    half through a state of the trajectories `u`, (samples, snapshots, channels, *grid). Only the output layer is
    fitted, so the network is linear in its weights like any other terms (Huang, Zhu and Siew, 2006).
    """
    vectors = sum(domain.vectors, ())
    inputs = tuple(name for name in domain.channels if name not in (*statistics.constant, *vectors))
    if not inputs:
        return []
    rng, (low, high) = np.random.default_rng(seed), np.array([statistics.ranges[name] for name in inputs]).T
    units, places = [], domain.indices(inputs)
    for number in range(width):
        sample, snapshot, _, *point = rng.integers(u.shape)
        centre = u[(sample, snapshot, places, *point)] if number % 2 else rng.uniform(low, high)
        direction = rng.normal(size=len(inputs))
        slopes = (
            direction / np.linalg.norm(direction) * rng.uniform(0.3, 1) * width ** (0.6 / len(inputs)) / (high - low)
        )
        formula = " + ".join(f"{slope:.6g}*a{place}" for place, slope in enumerate(slopes))
        units.append(Variable(f"tanh({formula} + {-slopes @ centre:.6g})", arguments=inputs))
    outputs = [name for name in inputs if name in domain.predicted]
    return [Term((Part(field, (), monomial_of(unit)),), neuron=True) for field in outputs for unit in units]
