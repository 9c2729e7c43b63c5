"""The equation as an object: its terms and coefficients, how sure they are, and how it is written."""

import dataclasses
import functools
import html
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import TypeAdapter

from prelowd_hpc.discovery import notation
from prelowd_hpc.discovery.terms import AXES, Part, Term
from prelowd_hpc.errors import InputError
from prelowd_hpc.numerics.domain import Domain

if TYPE_CHECKING:
    import pandas as pd


class Estimate(NamedTuple):
    """A term with its fitted coefficient, that one's standard error, and the term's inclusion probability."""

    term: Term
    coefficient: float
    error: float = 0.0  # the coefficient's standard error
    inclusion: float = 1.0  # the share of resamples of the data in which the term is kept

    def times(self, factor: float) -> "Estimate":
        return self._replace(coefficient=self.coefficient * factor, error=self.error * abs(factor))


class Discretization(NamedTuple):
    """How the data's solver took derivatives and products, where the data shows that. Forecasts do the same."""

    stencil: float = 0.0  # the spacing of central differences, in cells; 0 for spectral derivatives
    dealias: float = 1.0  # nonlinear terms see this share of each axis's wavenumbers
    dealias_output: bool = True  # and change no others
    dealias_reaction: bool = False  # the reaction is filtered as a whole, with its linear terms


class Diagnosis(NamedTuple):
    unexplained: float = 0.0  # the share of the rate of change that neither the terms nor noise explain, at worst
    noise: float = 0.0  # over the standard deviation of its field, at worst
    cause: str | None = None  # of a poor fit: "noise", "time step", "grid" or "missing terms"
    found: bool = True  # false if the fit is so poor that its terms were dropped
    text: str = ""


@dataclass(frozen=True, repr=False)
class Equation:
    """du/dt = the sum of coefficients times terms, for each predicted field, in the data's units.

    Where the data states no spacing or time step, lengths are in cells and times in snapshots.
    """

    domain: Domain
    estimates: tuple[Estimate, ...]
    ranges: dict[str, tuple[float, float]]  # of each channel in the data, less its offset
    wavenumber: float  # a typical one in the data
    band: float  # the highest one in the data. Nothing shows that shorter waves grow faster
    quotients: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)  # [b][a]: the most |a| / b
    constant: tuple[str, ...] = ()  # channels that hardly varied in the data, and so are in no term
    incompressible: tuple[str, ...] = ()  # the first components of the vectors that a pressure keeps solenoidal
    discretization: Discretization = Discretization()  # noqa: RUF009 (it is immutable)
    max_step: float | None = None  # the longest time step that is accurate; None if the equation is linear
    lift: str = "isotropic"
    offsets: dict[str, float] = dataclasses.field(default_factory=dict)
    units: dict[str, str] = dataclasses.field(default_factory=dict)  # of channels, of x, y and z, and of t
    diagnosis: Diagnosis = Diagnosis()  # noqa: RUF009
    notes: tuple[str, ...] = ()
    scheme: str = "spectral"  # or "finite-volume"
    origin: tuple[float, ...] = (0.0, 0.0, 0.0)  # x, y and z of the first grid point
    tolerance: float | None = None  # the user's `step_tolerance`

    @property
    def terms(self) -> list[Term]:
        return [estimate.term for estimate in self.estimates]

    @property
    def coefficients(self) -> list[float]:
        return [estimate.coefficient for estimate in self.estimates]

    @property
    def parts(self) -> list[Part]:
        return [part for term in self.terms for part in term.parts]

    @property
    def channels(self) -> list[str]:
        """Those that occur in it."""
        return sorted({name for part in self.parts for name in part.channels})

    @property
    def step_tolerance(self) -> float:
        """The error that a forecast's step may make, as a share of its change. By default well below the fit's own."""
        return self.tolerance or min(max((self.diagnosis.unexplained + self.diagnosis.noise / 10) / 3, 1e-3), 0.03)

    @property
    def solenoidal(self) -> list[tuple[str, ...]]:
        """The components along the axes of each incompressible vector."""
        return [vector[: self.domain.dims] for vector in self.domain.vectors if vector[0] in self.incompressible]

    @property
    def blocks(self) -> list[tuple[str, ...]]:
        """The predicted scalars and vectors, as far as they vary. A vector's components share their terms."""
        fields = [name for name in self.domain.predicted if name not in self.constant]
        return list(dict.fromkeys(tuple(one for one in self.domain.vector_of(n) if one in fields) for n in fields))

    def with_terms(self, terms: Sequence[Term], coefficients: Sequence[float]) -> "Equation":
        estimates = tuple(Estimate(term, float(value)) for term, value in zip(terms, coefficients, strict=True))
        return dataclasses.replace(self, estimates=estimates)

    def with_coefficient(self, term: str, value: float, field: str | None = None) -> "Equation":
        """The equation with another coefficient.

        Args:
            term: As `table()` writes it, such as "u_xx". Of a sum, one part is enough.
            value: The new coefficient.
            field: Whose equation is meant, if the term occurs in several.
        """

        def names(one: Term, name: str) -> set[str]:
            texts = [self._text(each, name) for each in (one, *(Term((p,)) for p in one.parts))]
            return {text.replace(" ", "") for text in texts}

        places = [
            place
            for place, one in enumerate(self.terms)
            if any(term.replace(" ", "") in names(one, name) for name in one.fields if field in (None, name))
        ]
        if len(places) != 1 or not math.isfinite(value):
            known = "; ".join(f"{row['term']} of {row['field']}" for row in self._rows())
            raise InputError(
                f"Expected one term and a finite value, and {term!r} = {value} names {len(places)}. "
                f"Give `field` too if it is in several equations. The terms are: {known}."
            )
        estimates = list(self.estimates)
        estimates[places[0]] = Estimate(estimates[places[0]].term, float(value))
        return dataclasses.replace(self, estimates=tuple(estimates))

    def renamed(self, names: dict[str, str]) -> "Equation":
        """With new names for all of its channels."""

        def new(term: Term) -> Term:
            return term.with_parts(part.renamed(names) for part in term.parts)

        changes: dict[str, Any] = {
            key: tuple(map(names.get, getattr(self, key))) for key in ("constant", "incompressible")
        }
        for key in ("ranges", "offsets", "units"):
            changes[key] = {names.get(name, name): value for name, value in getattr(self, key).items()}
        changes["quotients"] = {
            names.get(below, below): {names.get(above, above): value for above, value in row.items()}
            for below, row in self.quotients.items()
        }
        domain = self.domain.renamed([names[name] for name in self.domain.channels])
        estimates = tuple(one._replace(term=new(one.term)) for one in self.estimates)
        return dataclasses.replace(self, domain=domain, estimates=estimates, **changes)

    def placed(self, cells: Sequence[float | None], spacing: Sequence[float]) -> "Equation":
        """On a grid of this `spacing` whose first point lies so many `cells` from zero. None keeps an axis's origin."""
        given = {axis: one * spacing[axis] for axis, one in enumerate(cells[: len(spacing)]) if one is not None}
        return dataclasses.replace(self, origin=tuple(given.get(axis, old) for axis, old in enumerate(self.origin)))

    def rescaled(self, length: float, time: float) -> "Equation":
        """In other units, in which the present units of length and time measure `length` and `time`."""
        if math.isclose(length, 1) and math.isclose(time, 1):
            return self
        estimates = []
        for one in self.estimates:
            first = one.term.parts[0]
            order = len(first.axes) - 2 * sum(power for variable, power in first.monomial if variable.potential)
            term = one.term.with_parts(part.stretched(length) for part in one.term.parts)
            estimates.append(one.times(length**order / time)._replace(term=term))
        return dataclasses.replace(
            self,
            estimates=tuple(estimates),
            wavenumber=self.wavenumber / length,
            band=self.band / length,
            origin=tuple(one * length for one in self.origin),
            max_step=self.max_step and self.max_step * time,
            units={name: unit for name, unit in self.units.items() if name in self.domain.channels},
        )

    def coarsened(self, ratio: float) -> "Equation":
        """For cells that are `ratio` times as wide. Dealiasing then removes no longer waves than it did from the data.

        Incompressible flow keeps its share of the wavenumbers, which it needs to be stable.
        """
        dealias = self.discretization.dealias * (1 if self.incompressible else max(ratio, 1))
        return dataclasses.replace(self, discretization=self.discretization._replace(dealias=min(dealias, 1.0)))

    def table(self) -> "pd.DataFrame":
        """A row for each field and term, with its `coefficient`, standard `error` and `inclusion` probability."""
        import pandas as pd

        return pd.DataFrame(self._rows(), columns=["field", "term", "coefficient", "error", "inclusion"])

    def sympy(self) -> dict[str, Any]:
        """Each predicted field's right-hand side. Fields are functions such as u(x, t), and `.doit()` expands them."""
        import sympy

        self._check_found()
        space = sympy.symbols(AXES[: self.domain.dims])

        def channel(name: str) -> Any:
            arguments = space if name in self.domain.static else (*space, sympy.Symbol("t"))
            return sympy.Symbol(name) if name in self.domain.parameters else sympy.Function(name)(*arguments)

        channels = {name: channel(name) - (self.offsets.get(name) or 0) for name in self.domain.channels}
        sides = dict.fromkeys(self.domain.predicted, sympy.S.Zero)
        for term, coefficient, *_ in self.estimates:
            for field in term.fields:
                sides[field] += coefficient * notation.term_expression(term, field, channels)
        for vector in self.solenoidal:
            for name, axis in zip(vector, space, strict=True):
                sides[name] -= sympy.Derivative(channel(self._pressure), axis)
        return sides

    def latex(self) -> str:
        """An `aligned` environment, to be set in display mathematics."""
        self._check_found()
        rows = r" \\ ".join(line.replace("=", "&=", 1) for line in self.lines(latex=True))
        return rf"\begin{{aligned}} {rows} \end{{aligned}}"

    def lines(self, *, latex: bool = False) -> list[str]:
        """One equation for each predicted field, and one for each constraint."""

        def derivative(name: str, letter: str) -> str:
            return notation.derivative_text(notation.name_text(name, latex=latex), letter, latex=latex)

        lines = []
        for field in self.domain.predicted:
            ours = [one for one in self.estimates if field in one.term.fields]
            items = [(one.coefficient, self._product(one, field, latex)) for one in ours if not one.term.neuron]
            for vector in (vector for vector in self.solenoidal if field in vector):
                items.append((-1, derivative(self._pressure, AXES[vector.index(field)])))
            units = [one.term.parts[0].monomial[0][0] for one in ours if one.term.neuron]
            networks = dict.fromkeys(name for unit in units for name in unit.channels)
            axes = sorted({name for unit in units if not unit.channels for name in unit.arguments})
            for function, names in (("network", networks), ("forcing", axes)):
                inputs = ", ".join(notation.name_text(name, latex=latex) for name in names)
                items += [(1, f"{notation.name_text(function, latex=latex)}({inputs})")] * bool(names)
            lines.append(f"{derivative(field, 't')} = {notation.signed_sum(items)}")
        return lines + [" + ".join(map(derivative, vector, AXES)) + " = 0" for vector in self.solenoidal]

    def remarks(self) -> list[str]:
        """Sentences on its units, on how it is solved, and on how it was lifted."""
        stencil, dealias, _, whole = self.discretization
        filtered = "Nonlinear terms and the whole reaction" if whole else "Nonlinear terms"
        units = ", ".join(f"{name} in {unit}" for name, unit in self.units.items())
        return [
            *[f"Units: {units}."] * bool(units),
            *[f"Left out, as they hardly vary in the data: {', '.join(self.constant)}."] * bool(self.constant),
            f"It is solved by a {self.scheme} scheme{', which captures shocks' * (self.scheme != 'spectral')}.",
            *["Derivatives are central differences, as in the data."] * bool(stencil),
            *[f"{filtered} see the lowest {dealias:.0%} of the wavenumbers."] * (dealias < 1),
            *self.notes,
        ]

    def summary(self) -> str:
        """The equation, its coefficients with their uncertainties, the diagnosis and the remarks."""
        rows = [f"  {row['field']}_t: {row['term']}" for row in self._rows()]
        width = max(map(len, rows), default=0)
        table = [
            f"{text:<{width}}  {row['coefficient']:>12.6g} +- {row['error']:<8.2g} inclusion {row['inclusion']:.0%}"
            for text, row in zip(rows, self._rows(), strict=True)
        ]
        verdict = [] if self.diagnosis.cause else [self.diagnosis.text]
        return "\n".join([str(self), *table * self.diagnosis.found, *verdict, *self.remarks()])

    def __repr__(self) -> str:
        """A poor fit is never shown as the equation: its diagnosis comes first."""
        if not self.diagnosis.found:
            return self.diagnosis.text
        return "\n".join([f"{self.diagnosis.text} The closest fit is:"] * bool(self.diagnosis.cause) + self.lines())

    def _repr_markdown_(self) -> str:
        formula = [f"$${self.latex()}$$"] if self.diagnosis.found else []
        return "\n\n".join([html.escape(self.diagnosis.text), *formula, html.escape(" ".join(self.remarks()))])

    def _repr_latex_(self) -> str | None:
        return None if self.diagnosis.cause else f"$${self.latex()}$$"

    def to_dict(self) -> dict[str, Any]:
        """As plain JSON values."""
        return dict(_adapter().dump_python(self, mode="json"))

    @staticmethod
    def from_dict(stored: dict[str, Any]) -> "Equation":
        """The inverse of `to_dict`."""
        return _adapter().validate_python(stored)

    def _check_found(self) -> None:
        if not self.diagnosis.found:
            raise InputError(self.diagnosis.text)

    @property
    def _pressure(self) -> str:
        return "pressure" if "p" in self.domain.channels else "p"

    def _text(self, term: Term, field: str, latex: bool = False) -> str:
        return notation.term_text(term, field, self.offsets, self.domain.parameters, latex=latex)

    def _product(self, estimate: Estimate, field: str, latex: bool) -> str:
        term, number = estimate.term, notation.number_text(abs(estimate.coefficient), latex=latex)
        text = self._text(term, field, latex)
        is_sum = term.centred or [part.weight for part in term.parts if part.field == field] != [1]
        factors = [one for one in (number, f"({text})" if is_sum else text) if one != "1"]
        return (r"\," if latex else " ").join(factors or ["1"])

    def _rows(self) -> list[dict[str, Any]]:
        return [
            {"field": field} | one._asdict() | {"term": self._text(one.term, field)}
            for field in self.domain.predicted
            for one in self.estimates
            if field in one.term.fields and not one.term.neuron
        ]


@functools.cache
def _adapter() -> TypeAdapter[Equation]:
    return TypeAdapter(Equation)
