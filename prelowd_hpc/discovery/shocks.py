"""Data with shocks: finding its conservation law, and choosing between that and the spectral solver's equation.

A solver smears a shock over a few cells, and the flux of those mixed states is wrong. In weak form that error falls
with the width of the test functions, so they are made wide.
"""

import dataclasses
import itertools
import logging
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from prelowd_hpc.discovery.equation import Equation
from prelowd_hpc.discovery.flux import is_balance_law
from prelowd_hpc.discovery.lift import isotropic_forms, summed_over_axes
from prelowd_hpc.discovery.model import EquationModel
from prelowd_hpc.discovery.statistics import Array, Statistics
from prelowd_hpc.discovery.terms import Part, Term, Variable
from prelowd_hpc.discovery.weak_regression import Candidate, WeakRegression

log = logging.getLogger(__name__)

_FRONT_CELLS, _FRONT_SHARE = 3, 0.2  # a front changes a field by this share of its range within so many cells
_WINDOW = 1 / 24  # of an axis: the standard deviation of a test function
_UNEXPLAINED = 0.2  # of the rate of change, beyond which a conservation law is not tried in a rollout
_TRIAL_STEPS, _TRIAL_VALUES, _MOST_SUBSTEPS = 16, 2**12, 512
_CLEARLY = 0.8  # of another equation's error in rollouts
_CAPTURED = 0.02  # of the change in rollouts: an error that the smearing of shocks accounts for


def has_fronts(u: Array, blank: Equation, statistics: Statistics) -> bool:
    """Whether a tenth of the snapshots, (samples, snapshots, channels, *grid), jump by more than noise would."""
    found = np.zeros(u.shape[:2], bool)
    for name in (name for block in blank.blocks for name in block):
        values = u[:, :, blank.domain.channels.index(name)]
        space, noise = tuple(range(2, values.ndim)), statistics.noise[name]
        least = _FRONT_SHARE * np.ptp(values, space) + 5 * noise + 1e-3 * statistics.spread[name]
        for lines in (np.moveaxis(values, axis, -1) for axis in space):
            found |= np.abs(lines[..., _FRONT_CELLS:] - lines[..., :-_FRONT_CELLS]).max(space, initial=0) > least
    return bool(found.mean() >= 0.1)


class ShockTrials:
    """Fits conservation laws to trajectories, and compares equations by short rollouts on them.

    Args:
        u: Trajectories, (samples, snapshots, channels, *grid).
        blank: An equation without terms, which supplies the domain.
        statistics: Of `u`.
        spacing: Of each axis.
        dt: Between snapshots.
    """

    def __init__(self, u: Array, blank: Equation, statistics: Statistics, spacing: Sequence[float], dt: float) -> None:
        self._u, self._blank, self._statistics, self._spacing, self._dt = u, blank, statistics, spacing, dt
        self._steps = steps = min(_TRIAL_STEPS, u.shape[1] - 1)
        count = min(max(_TRIAL_VALUES // u[0, 0].size, 1), len(u) * ((u.shape[1] - 1) // steps))
        rows = np.linspace(0, len(u), count, endpoint=False).astype(int)
        times = np.linspace(0, u.shape[1] - 1 - steps, count).astype(int)
        self._starts, self._truth, domain = u[rows, times], u[rows, times + steps], blank.domain
        self._noise = np.array([statistics.noise[name] for name in domain.channels]).reshape(-1, *[1] * domain.dims)

    def conservation_law(
        self,
        library_of: Callable[[Statistics, int], list[Term]],
        prior: Equation | None,
        seed: int,
        tick: Callable[[], None],
    ) -> Candidate | None:
        """The fluxes and sources that fit, or None if nothing of the kind does.

        Few terms cannot state a flux that the library lacks. So a single field gets a full polynomial of two more
        degrees instead, as an approximation, if that has clearly better rollouts.

        Args:
            library_of: Returns all candidates for data with some statistics, with so many more degrees than usual.
            prior: A law that is kept unless another is better by the rule.
            seed: Of all draws.
            tick: Called often. It may raise to stop the fit.
        """
        blank, statistics = self._blank, self._statistics
        u, positive = _above_vacuum(self._u, blank, statistics)
        corners = [2.5 / (_WINDOW * points) for points in (2 * u.shape[1], *u.shape[3:])]
        wide = dataclasses.replace(statistics, corners=tuple(map(min, corners, statistics.corners)))
        wide = dataclasses.replace(wide, quotients={name: {} for name in positive} | statistics.quotients)
        regression = WeakRegression(u, blank, wide, self._spacing, self._dt, seed, tick)

        def fitted(terms: list[Term], start: Equation | None = None) -> Candidate:
            terms = [term for term in terms if is_balance_law(blank.with_terms([term], [1.0]), needs_flux=False)]
            found = regression.fit(list(dict.fromkeys(terms)), start)
            log.debug("A conservation law leaves %s of the rate of change: %s", found.residuals, found.equation.lines())
            estimates = tuple(one._replace(term=one.term._replace(neuron=False)) for one in found.equation.estimates)
            law = dataclasses.replace(blank, estimates=estimates, scheme="finite-volume")
            return found._replace(equation=law)

        reciprocals = [  # as the pressure of a gas in Lagrangian coordinates is
            term
            for block, name in itertools.product(blank.blocks, positive)
            for part in [Part(block[0], (0,), ((Variable(name), -1),))]
            for term in isotropic_forms(part, blank.domain) or [summed_over_axes(Term((part,)), blank.domain)]
        ]
        sparse = fitted([*(prior.terms if prior else ()), *library_of(wide, 0), *reciprocals], prior)
        if not is_balance_law(sparse.equation) or not sparse.unexplained.max() < _UNEXPLAINED:
            return None
        if blank.domain.dims > 1 or len(blank.domain.channels) > 1:
            return sparse
        if (error := self._error(sparse.equation)) < _CAPTURED:
            return sparse
        # The regression keeps every term that is marked as a neuron.
        dense = fitted([term._replace(neuron=bool(term.parts[0].derivative)) for term in library_of(wide, 2)])
        return dense if self._error(dense.equation) < _CLEARLY * error else sparse

    def is_better(self, law: Equation, general: Equation) -> bool:
        """Whether the law's rollouts are clearly closer than those of the general equation."""
        return self._error(law) < _CLEARLY * self._error(general)

    def _error(self, equation: Equation) -> float:
        """That of the rollouts over that of persistence, as the mean over the scalars and vectors.

        A limiter damps noise, which is no merit of the equation. So each rollout is repeated with as much noise again,
        and what that changes is taken off its error.
        """
        starts, truth, noise, blank = self._starts, self._truth, self._noise, self._blank
        both = np.concatenate([starts, starts + noise * np.random.default_rng(0).normal(size=starts.shape)])
        model = EquationModel(equation, self._spacing, self._dt)
        if equation.scheme == "spectral" and model.substeps > _MOST_SUBSTEPS:
            return math.inf
        state = torch.from_numpy(_above_vacuum(both, blank, self._statistics)[0]).float()
        for _ in range(self._steps):
            if not (state := model(state)).isfinite().all():
                return math.inf
        plain, noisier = np.split(state.double().numpy(), 2)
        left, errors = (plain - truth) ** 2 - (noisier - plain) ** 2 - noise**2, []
        for places in map(blank.domain.indices, blank.blocks):
            # A fifth of the noise's variance stays in, as a smaller difference between two errors is chance.
            squares = max(left[:, places].mean(), 0) + 0.2 * np.square(noise[places]).mean()
            errors.append(math.sqrt(squares / (np.square(starts - truth)[:, places].mean() or 1)))
        log.debug("Rollouts by the %s scheme leave %.2g of the change.", equation.scheme, np.mean(errors))
        return float(np.mean(errors))


def _above_vacuum(u: Array, blank: Equation, statistics: Statistics) -> tuple[Array, tuple[str, ...]]:
    """The scalars that only noise makes negative, and the data with those kept clear of zero, so that they can divide.

    A strong rarefaction or a dry bed leaves a density or a depth at or near zero.
    """
    domain, floors = blank.domain, np.full(len(blank.domain.channels), -np.inf)
    for place, name in enumerate(domain.channels):
        (low, high), noise = statistics.ranges[name], statistics.noise[name]
        if (name,) in blank.blocks and name not in sum(domain.vectors, ()) and low >= -5 * noise - 1e-6 * high:
            floors[place] = 2 * noise + 1e-6 * high
    positive = tuple(name for name, floor in zip(domain.channels, floors, strict=True) if floor > 0)
    return np.maximum(u, floors.reshape(-1, *[1] * domain.dims)), positive
