"""Sparse regression in weak form: from trajectories and a term library to a first equation."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from prelowd_hpc.discovery.equation import Equation, Estimate
from prelowd_hpc.discovery.library import complexity, total_cost
from prelowd_hpc.discovery.sparse_regression import PRICE, RESOLUTION, Regression, price_of_a_term
from prelowd_hpc.discovery.statistics import Array, Statistics
from prelowd_hpc.discovery.terms import Term
from prelowd_hpc.discovery.weak_form import WeakForm

_NOISE_ROWS = 1000  # independent rows, over all draws, from which the effect of noise is estimated
_MOST_DRAWS = 4

_Widening = tuple[float, float]


class Candidate(NamedTuple):
    """An equation with the evidence for it. The arrays have an entry for each scalar or vector."""

    equation: Equation
    residuals: Array  # relative to the rate of change
    noise: Array  # the residuals that noise alone would leave
    ranking: tuple[Term, ...] = ()  # the most promising terms, the best first
    ties: tuple[tuple[Term, Term], ...] = ()  # a chosen term, and another that would fit as well in its place

    @property
    def unexplained(self) -> Array:
        return np.asarray(np.sqrt(np.maximum(self.residuals**2 - self.noise**2, 0)))

    @property
    def is_within_noise(self) -> bool:
        return bool((self.residuals < 1.5 * self.noise).all())

    @property
    def cost(self) -> float:
        return total_cost(self.residuals, self.equation.terms, PRICE)


class WeakRegression:
    """Chooses an equation's terms and coefficients by regression in weak form.

    Args:
        u: Trajectories, (samples, snapshots, channels, *grid).
        blank: An equation without terms, which supplies the domain.
        statistics: The noise and the spectra of `u`.
        spacing: The cell width along each axis, in the equation's unit of length.
        dt: The time between snapshots, in its unit of time.
        seed: The random seed for the added noise and the bootstrap.
        tick: Called between the stages. It may raise to stop the fit.
    """

    def __init__(
        self,
        u: Array,
        blank: Equation,
        statistics: Statistics,
        spacing: Sequence[float],
        dt: float,
        seed: int,
        tick: Callable[[], None],
    ) -> None:
        self._u, self._blank, self._statistics, self._spacing, self._dt = u, blank, statistics, spacing, dt
        self._seed, self._tick = seed, tick

    def fit(self, library: Sequence[Term], start: Equation | None = None, widening: _Widening = (1, 1)) -> Candidate:
        """The best equation, with spectral derivatives or with central differences.

        Args:
            library: The candidates.
            start: An equation that is kept as it is, unless another is better by the price of a term.
            widening: Factors on the widths of the test functions, in time and in space.
        """
        own = [[term for term in library if term.fields[0] in block] for block in self._blank.blocks]
        known = dict(zip(start.terms, start.coefficients, strict=True)) if start else {}
        outcomes = []
        for stencil in (0.0, 1.0):
            self._tick()
            scheme = (start or self._blank).discretization._replace(stencil=stencil)
            blank = dataclasses.replace(self._blank, discretization=scheme)
            form, found = self._form(self._u, blank, widening), []
            for block, terms in zip(blank.blocks, own, strict=True):
                prices = price_of_a_term(form.independent_rows) * _relative_prices(terms)
                regression = Regression(*form.system(block, terms), prices)
                found.append((regression, regression.select([terms.index(one) for one in known if one in terms])))
            cost = sum(regression.cost(support) for regression, support in found)
            outcomes.append(
                (cost + PRICE * (stencil != (start or self._blank).discretization.stencil), blank, form, found)
            )
        _, blank, form, found = min(outcomes, key=lambda outcome: outcome[0])

        estimates, residuals, noise, ranks, of_start = list[Estimate](), [], [], dict[Term, int](), []
        ties: list[tuple[Term, Term]] = []
        grams = self._noise_grams(form, blank, own, widening)
        for terms, (regression, support), gram in zip(own, found, grams, strict=True):
            ranking = regression.ranking()
            ranks |= {terms[place]: rank for rank, place in enumerate(ranking)}
            margin = 2 / max(form.independent_rows, 100)  # in log(residual), for two standard errors
            ties += [(terms[term], terms[rival]) for term, rival in regression.ties(support, margin)]
            share = min(regression.noise_residual(support, gram) / (regression.residual(support) or 1), 1)
            if share > 0.5:
                regression.prices = price_of_a_term(form.independent_rows, 1 - share**2) * _relative_prices(terms)
                regression.allow_for_noise(gram, support, ranking[: len(support) + 6])
                support = regression.select(support)
                regression.allow_for_noise(gram, support)
            uncertainties = regression.bootstrap(support, self._seed)
            for place, *numbers in zip(support, regression.coefficients(support), *uncertainties, strict=True):
                estimates.append(Estimate(terms[place], *map(float, numbers)))
            residuals.append(regression.residual(support))
            noise.append(regression.noise_residual(support, gram))
            places = [place for place, term in enumerate(terms) if term in known]
            of_start.append(regression.residual(places, [known[terms[place]] for place in places]))
        ranked = tuple(sorted(ranks, key=ranks.__getitem__))
        best = Candidate(
            dataclasses.replace(blank, estimates=tuple(estimates)),
            np.array(residuals),
            np.array(noise),
            ranked,
            tuple(ties),
        )
        if start and start.discretization == blank.discretization:
            slack = math.exp(price_of_a_term(form.independent_rows, systematic=0.2))
            if (np.hypot(of_start, RESOLUTION) < slack * np.hypot(residuals, RESOLUTION)).all():
                kept = dataclasses.replace(blank, estimates=start.estimates)
                return best._replace(equation=kept, residuals=np.array(of_start))
        return best

    def residuals_of(self, equation: Equation) -> Array:
        """The share of each scalar's or vector's rate of change that an equation leaves, as it is."""
        form = self._form(self._u, equation, (1, 1))
        systems = (form.system(block, equation.terms) for block in equation.blocks)
        return np.array([np.linalg.norm(b - a @ equation.coefficients) / np.linalg.norm(b) for a, b in systems])

    def _form(self, u: Array, blank: Equation, widening: _Widening, noise_factor: float = 1.0) -> WeakForm:
        return WeakForm(
            u, blank, self._statistics, self._spacing, self._dt, noise_factor=noise_factor, widening=widening
        )

    def _noise_grams(self, form: WeakForm, blank: Equation, own: list[list[Term]], widening: _Widening) -> list[Array]:
        """For each system, the Gram matrix of what noise adds to its columns and its target.

        It is measured by adding as much noise again, which follows it through products and derivatives alike.
        """
        statistics, channels = self._statistics, blank.domain.channels
        grams = [np.zeros([len(terms) + 1] * 2) for terms in own]
        if all(statistics.noise[name] <= 1e-5 * statistics.spread[name] for name in channels):
            return grams
        levels = np.array([statistics.noise[name] for name in channels]).reshape(-1, *[1] * blank.domain.dims)
        rng, draws = np.random.default_rng(self._seed), min(math.ceil(_NOISE_ROWS / form.independent_rows), _MOST_DRAWS)
        draws = draws if max(statistics.noise[name] / (statistics.spread[name] or 1) for name in channels) > 1e-3 else 1
        plain = [np.column_stack(form.system(block, terms)) for block, terms in zip(blank.blocks, own, strict=True)]
        for _ in range(draws):
            self._tick()
            noisier = self._form(self._u + levels * rng.normal(size=self._u.shape), blank, widening, math.sqrt(2))
            for gram, block, terms, before in zip(grams, blank.blocks, own, plain, strict=True):
                added = np.column_stack(noisier.system(block, terms)) - before
                gram += added.T @ added / draws
        return grams


def _relative_prices(terms: Sequence[Term]) -> Array:
    return np.array([0 if term.neuron else complexity(term) for term in terms])
