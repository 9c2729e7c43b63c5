"""Carrying an equation to more dimensions.

Every derivative and every component of a vector in a term is a tensor index. The term's isotropic forms are the ways
to contract those indices in pairs: u_xxxx becomes the biharmonic operator, and the flux (u^2)_x of a velocity becomes
div(u u) or grad |u|^2. An odd number of indices has no such form, and the term is summed over the axes instead.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from prelowd_hpc.discovery.equation import Equation, Estimate
from prelowd_hpc.discovery.notation import term_text
from prelowd_hpc.discovery.terms import Monomial, Part, Term, Variable, expanded, product
from prelowd_hpc.errors import InputError
from prelowd_hpc.numerics.domain import Domain

LIFTS = ("isotropic", "axes")

_Expansion = dict[tuple[str, Monomial], float]


@functools.lru_cache(maxsize=1024)
def isotropic_forms(part: Part, domain: Domain) -> tuple[Term, ...]:
    """The distinct contractions of a part's indices on `domain`, whichever axes and components the part itself has.

    The first pairs the equation's component with a factor's, and outer derivatives with each other. So a flux becomes
    the divergence of a tensor, and an even derivative a power of the Laplacian.
    """
    vectors = {name: vector for vector in domain.vectors for name in vector}
    if any(name in vectors for variable, _ in part.monomial for name in variable.arguments):
        return ()
    indexed = [one for one, power in part.monomial if one.name in vectors or one.derivative for _ in range(power)]
    scalars = [(variable, power) for variable, power in part.monomial if variable not in indexed]
    slots = [("field", 0)] * (part.field in vectors)
    slots += [("component", place) for place, variable in enumerate(indexed) if variable.name in vectors]
    slots += [("inner", place) for place, variable in enumerate(indexed) for _ in variable.derivative]
    slots += [("outer", 0)] * len(part.derivative)

    def instance(values: Sequence[tuple[tuple[str, int], int]]) -> Part:
        def at(*slot: object) -> tuple[int, ...]:
            return tuple(sorted(value for one, value in values if one == slot))

        def factor(place: int, variable: Variable) -> Variable:
            name = vectors[variable.name][at("component", place)[0]] if variable.name in vectors else variable.name
            return variable._replace(name=name, derivative=at("inner", place))

        field = vectors[part.field][at("field", 0)[0]] if part.field in vectors else part.field
        return Part(field, at("outer", 0), product([*scalars, *((factor(*one), 1) for one in enumerate(indexed))]))

    def extent(slot: tuple[str, int]) -> int:
        kind, place = slot
        if kind in ("inner", "outer"):
            return domain.dims
        return len(vectors[part.field if kind == "field" else indexed[place].name])

    forms = []
    for pairs in dict.fromkeys(tuple(sorted(pairs)) for pairs in _pairings(slots)):
        choices = itertools.product(*(range(min(map(extent, pair))) for pair in pairs))
        each = ([(slot, value) for pair, value in zip(pairs, one, strict=True) for slot in pair] for one in choices)
        forms.append(Term.of(map(instance, each)))
    return tuple(dict.fromkeys(forms))


def _pairings(slots: list[tuple[str, int]]) -> Iterator[list[tuple[tuple[str, int], tuple[str, int]]]]:
    if not slots:
        yield []
    for partner in dict.fromkeys(slots[1:]):
        rest = slots[1:]
        rest.remove(partner)
        yield from ([(slots[0], partner), *pairs] for pairs in _pairings(rest))


def summed_over_axes(term: Term, domain: Domain, axes: Sequence[int] | None = None) -> Term:
    """The parts that act along x alone, repeated along each of `axes` with the components of vectors swapped."""
    along_x = [part for part in term.parts if set(part.axes) == {0}]
    axes = range(domain.dims) if axes is None else axes
    return term.with_parts(part.renamed(domain.components_along(a), {0: a, a: 0}) for a in axes for part in along_x)


def lifted(equation: Equation, domain: Domain, axes: Sequence[int] | None = None) -> Equation:
    """The equation on a domain of any dimension. On fields like those that it came from, it is unchanged.

    Args:
        equation: Its `lift` says which form is taken where several fit. The others are named in the result's notes.
        domain: The target. Its vectors may have components that the equation lacks.
        axes: The target's axes that a 1D equation stands for, if not all.
    """
    source = equation.domain
    if lacking := [name for name in equation.channels if name not in (*domain.channels, *sum(source.vectors, ()))]:
        raise InputError(f"The equation needs {', '.join(lacking)}, and the data has {', '.join(domain.channels)}.")
    if domain.dims != source.dims and any(v.potential for p in equation.parts for v, _ in p.monomial):
        raise InputError("An equation for vorticity holds in 2D alone. Discover it from the velocity to lift it.")
    vectors = [*domain.vectors, *(one for one in source.vectors if not set(one) & set(sum(domain.vectors, ())))]
    widest = [max([one, *(v for v in source.vectors if v[0] == one[0])], key=len) for one in vectors]
    if short := [vector for vector in widest if len(vector) < domain.dims]:
        raise InputError(f"The vector {' '.join(short[0])} needs a component for each of the {domain.dims} axes.")
    whole = dataclasses.replace(domain, vectors=tuple(widest))
    seen = [name for name in source.channels if name not in equation.constant]
    components = [name for vector in widest if set(vector) & set(seen) for name in vector]
    notes: list[str] = []
    if axes is not None and len(axes) < domain.dims:
        estimates = [one._replace(term=_along(one.term, whole, axes, seen)) for one in equation.estimates]
    elif domain.dims > source.dims or not set(components) <= set(seen):
        estimates, notes = _Lift(equation, whole, seen).run()
    else:
        estimates = list(equation.estimates)
    estimates = [one._replace(term=one.term.restricted(domain.dims, domain.channels)) for one in estimates]
    carries = any(part.axes and part.degree > 1 for part in equation.parts)
    return dataclasses.replace(
        equation,
        domain=domain,
        estimates=tuple(one for one in estimates if one.term.parts),
        constant=tuple(name for name in equation.constant if name not in components),
        # A wave along a diagonal is carried by all axes at once.
        max_step=equation.max_step and equation.max_step / (max(domain.dims / source.dims, 1) if carries else 1),
        notes=(*equation.notes, *dict.fromkeys(notes)),
    )


def summed(equations: Sequence[Equation]) -> Equation:
    """The equation whose right-hand side is the sum of theirs. They must have one domain and the same units."""
    first, totals = equations[0], dict[Term, Estimate]()
    for term, coefficient, error, inclusion in (estimate for one in equations for estimate in one.estimates):
        known = totals.get(term, Estimate(term, 0.0))
        totals[term] = Estimate(
            term, known.coefficient + coefficient, math.hypot(known.error, error), min(known.inclusion, inclusion)
        )
    schemes = [one.discretization for one in equations]
    return dataclasses.replace(
        first,
        estimates=tuple(totals.values()),
        ranges=joint_ranges(equations),
        scheme="spectral" if all(one.scheme == "spectral" for one in equations) else "finite-volume",
        band=max(one.band for one in equations),
        constant=tuple(name for name in first.constant if all(name in one.constant for one in equations)),
        discretization=min(schemes, key=lambda one: one.dealias)._replace(stencil=max(one.stencil for one in schemes)),
        max_step=1 / steps if (steps := sum(1 / one.max_step for one in equations if one.max_step)) else None,
        diagnosis=max((one.diagnosis for one in equations), key=lambda one: one.unexplained),
        notes=tuple(dict.fromkeys(note for one in equations for note in one.notes)),
    )


def joint_ranges(equations: Sequence[Equation]) -> dict[str, tuple[float, float]]:
    """The lowest and highest value of each channel that any of the equations was fitted to."""
    names = dict.fromkeys(name for one in equations for name in one.ranges)
    ends = {name: [end for one in equations for end in one.ranges.get(name, ())] for name in names}
    return {name: (min(values), max(values)) for name, values in ends.items()}


def _along(term: Term, domain: Domain, axes: Sequence[int], seen: Collection[str]) -> Term:
    """Lines for some of the axes bring that share of each field's reaction, so that lines for all count it once."""
    if term.parts[0].axes:
        return summed_over_axes(term, domain, axes)
    views = [domain.components_along(axis) for axis in range(domain.dims)]
    having = {name: [a for a, view in enumerate(views) if view[name] in seen] for name in domain.channels}
    parts = []
    for axis, part in itertools.product(axes, term.parts):
        turned = part.renamed(views[axis])
        ours = [one for one in having[turned.field] if one in axes]
        if axis == ours[0]:
            parts.append(turned._replace(weight=part.weight * len(ours) / len(having[turned.field])))
    return term.with_parts(parts)


class _Lift:
    """Finds terms on the target whose restriction to the source's fields is the equation."""

    def __init__(self, equation: Equation, domain: Domain, seen: Collection[str]) -> None:
        self.equation, self.domain, self.seen = equation, domain, seen

    def run(self) -> tuple[list[Estimate], list[str]]:
        estimates, notes, unmatched = [], [], []
        for estimate in self.equation.estimates:
            wanted = self._expansion(estimate.term)
            ratios = {form: _ratio(wanted, self._on_source(form)) for form in self._forms(estimate.term)}
            fitting = [form for form, ratio in ratios.items() if ratio]
            isotropic = self._isotropic(estimate.term)
            if len(forms := [one for one in fitting if one in isotropic]) == 2 and (flow := self._flow(estimate)):
                rest = estimate._replace(term=forms[1], coefficient=estimate.coefficient - flow.coefficient)
                estimates += [flow._replace(term=forms[0]), rest]
                field = estimate.term.fields[0]
                notes.append(
                    f"Of {self._text(estimate.term, field)} in the equation of {field}, the share that moves with the "
                    "flow was lifted as advection, and the rest as a pressure, as Galilean invariance asks."
                )
            elif fitting and (fitting[0] in isotropic or not isotropic or self.equation.lift == "axes"):
                estimates.append(estimate.times(ratios[fitting[0]])._replace(term=fitting[0]))
                notes += self._notes(estimate.term, fitting, bool(isotropic))
            else:
                unmatched.append(estimate)
        return estimates + self._combined(unmatched), notes

    def _flow(self, estimate: Estimate) -> Estimate | None:
        """For (m^2 / rho)_x in the equation of m: the term m_x that is the only flux of rho, unless the two agree.

        Only as much of the term as matches that flux carries momentum. In a gas the rest is the kinetic energy's share
        of the pressure, which has another isotropic form.
        """
        part, equation = estimate.term.parts[0], self.equation
        if equation.lift != "isotropic":
            return None
        for density in equation.domain.predicted:
            fluxes = [one for one in equation.estimates if density in one.term.fields and one.term.parts[0].axes]
            if part[1:3] == ((0,), product([(Variable(part.field), 2), (Variable(density), -1)])) and [
                one.term.parts for one in fluxes
            ] == [(Part(density, (0,), ((Variable(part.field), 1),)),)]:
                return None if math.isclose(fluxes[0].coefficient, estimate.coefficient, rel_tol=0.03) else fluxes[0]
        return None

    def _combined(self, estimates: list[Estimate]) -> list[Estimate]:
        """Terms that are isotropic only together, like a viscosity that differs along the line and across it."""
        if not estimates:
            return []
        forms = [form for one in estimates for form in self._isotropic(one.term)]
        forms += [form for one in estimates for form in self._forms(one.term)]
        expansions = [*map(self._on_source, forms), *(self._expansion(one.term) for one in estimates)]
        keys = sorted({key for expansion in expansions for key in expansion})
        matrix = np.array([[expansion.get(key, 0.0) for expansion in expansions] for key in keys])
        basis: list[int] = []
        for place in range(len(forms)):
            basis += [place] * int(np.linalg.matrix_rank(matrix[:, [*basis, place]]) > len(basis))
        mixing = np.linalg.lstsq(matrix[:, basis], matrix[:, len(forms) :], rcond=None)[0].round(12)
        values, errors, inclusions = np.array([one[1:] for one in estimates]).T
        return [
            Estimate(forms[place], float(row @ values), math.hypot(*row * errors), float(inclusions[row != 0].min()))
            for place, row in zip(basis, mixing, strict=True)
            if abs(row @ values) > 1e-12 * (abs(row) @ abs(values))
        ]

    def _isotropic(self, term: Term) -> list[Term]:
        first = term.parts[0]
        shapes = [first, *(expanded(first, self.domain.parameters) if len(first.axes) == 1 else ())]
        return [term.with_parts(form.parts) for shape in shapes for form in isotropic_forms(shape, self.domain)]

    def _forms(self, term: Term) -> list[Term]:
        """In the order of preference. The last resort is the term as it is."""
        isotropic, summed = self._isotropic(term), [summed_over_axes(term, self.domain)]
        forms = summed + isotropic if self.equation.lift == "axes" else isotropic + summed
        is_on_a_line = self.equation.domain.dims == 1 and term.parts[0].axes
        return [form for form in dict.fromkeys(forms if is_on_a_line else [*forms, term]) if form.parts]

    def _notes(self, term: Term, fitting: list[Term], has_isotropic_form: bool) -> list[str]:
        field, taken = term.fields[0], fitting[0]
        name = f"{self._text(term, field)} in the equation of {field}"
        if taken == term and term.neuron:
            return ["The forcing is constant along the further axes."] * bool(term.parts[0].coordinates)
        if taken == term:
            has_an_axis = term.parts[0].axes or term.parts[0].coordinates
            return [f"{name} acts along no further axis."] * bool(has_an_axis and self.domain.dims > 1)
        if not has_isotropic_form:
            return [f"{name} has no isotropic form, and was summed over the axes."]
        distinct = [taken]
        for form in fitting[1:] if self.equation.domain.dims == 1 else ():
            distinct += [form] * (not any(_ratio(self._expansion(form), self._expansion(one)) for one in distinct))
        texts = dict.fromkeys(self._text(form, field) for form in distinct)
        if len(texts) == 1:
            return []
        first, *others = texts
        return [f"{name} was lifted to {first}. The lines fit these as well: {'; '.join(others)}. Samples can decide."]

    def _text(self, term: Term, field: str) -> str:
        return term_text(term, field, self.equation.offsets, self.domain.parameters)

    def _on_source(self, term: Term) -> _Expansion:
        return self._expansion(term.restricted(self.equation.domain.dims, self.seen))

    def _expansion(self, term: Term) -> _Expansion:
        parts = Term.of(one for part in term.parts for one in expanded(part, self.domain.parameters)).parts
        return {(part.field, part.monomial): part.weight for part in parts}


def _ratio(wanted: _Expansion, found: _Expansion) -> float:
    """The factor that turns one into the other, or 0 if there is none."""
    ratios = [wanted[key] / found[key] for key in wanted] if wanted.keys() == found.keys() else []
    return ratios[0] if ratios and np.allclose(ratios, ratios[0], rtol=1e-12, atol=0) else 0.0
