"""Refinement through the integrator.

The weak form integrates over time with the snapshots as its nodes, and fails where these are far apart. Here the
equation itself is integrated from one snapshot to the next. Gauss-Newton linearises that step in the coefficients of
present and candidate terms, which gives a linear regression again, and the same rule chooses the terms.
"""

import copy
import dataclasses
import functools
import itertools
import logging
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prelowd_hpc.discovery.equation import Discretization, Equation, Estimate
from prelowd_hpc.discovery.library import complexity, total_cost
from prelowd_hpc.discovery.model import initial_modes, integrator, needed_substeps
from prelowd_hpc.discovery.right_hand_side import Calculus, RightHandSide
from prelowd_hpc.discovery.sparse_regression import PRICE, RESOLUTION, Regression, price_of_a_term
from prelowd_hpc.discovery.statistics import NOISY, Array, Statistics
from prelowd_hpc.discovery.terms import Term
from prelowd_hpc.numerics.boundaries import BoundaryPadding, per_channel
from prelowd_hpc.numerics.spectral import SpectralGrid

log = logging.getLogger(__name__)

_TOLERANCE = 1e-5  # of a step's change: the error of time stepping, and a residual that needs no refinement
_MOST_SUBSTEPS = 512
_ROUNDS, _REWEIGHTINGS = 12, 8
_HORIZON = 20  # the snapshots of a rollout that compares equations
_OVERHEAD = 10_000  # of a substep, in the values that take as long
_NUDGE = 1e-6  # of the fields, by which a term is switched on to take the derivative


class Fit(NamedTuple):
    equation: Equation
    residual: Tensor  # (pairs, channels, *grid), smoothed, over each channel's typical change
    errors: Array  # its root mean square, for each scalar or vector
    cost: float


class Refinement:
    """Fits equations to pairs of successive snapshots.

    Args:
        u: Trajectories, (samples, snapshots, channels, *grid). Pairs that change more are drawn more often.
        has_outliers: (samples, snapshots). Such snapshots are drawn last: a value that was replaced may have been a
            real spike, which no equation would then fit.
        blank: Supplies the domain.
        statistics: The noise and the spectra of `u`.
        spacing: The cell width along each axis, in the equation's unit of length.
        dt: The time between snapshots, in its unit of time.
        points: How many grid points the pairs should have in all.
        substeps: Per snapshot, or None to choose them.
        seed: The random seed for the choice of pairs.
        tick: Called before each integration. It may raise to stop the fit.
    """

    def __init__(
        self,
        u: Array,
        has_outliers: NDArray[np.bool_],
        blank: Equation,
        statistics: Statistics,
        spacing: Sequence[float],
        dt: float,
        *,
        points: int,
        substeps: int | None,
        seed: int,
        tick: Callable[[], None],
    ) -> None:
        self.domain, self._spacing, self._dt, self._substeps = blank.domain, spacing, dt, substeps
        self._seed, self._tick = seed, tick
        self.blocks = blank.blocks
        squares = np.square(np.diff(u, axis=1)).reshape(-1, u.shape[2], u[0, 0, 0].size).mean(2)
        odds = np.sqrt(squares / (squares.mean(0) + 1e-300)).sum(1) + 1e-9
        odds[(has_outliers[:, 1:] | has_outliers[:, :-1]).ravel()] *= 1e-12
        count = min(max(points // u[0, 0, 0].size, 1 + (self.domain.dims < 3)), len(odds))
        drawn = np.sort(np.random.default_rng(seed).choice(len(odds), count, replace=False, p=odds / odds.sum()))
        samples, times = np.divmod(drawn, u.shape[1] - 1)
        self.before, self._after = torch.from_numpy(u[samples, times]), torch.from_numpy(u[samples, times + 1])
        is_noisy = any(level > NOISY * statistics.spread[name] for name, level in statistics.noise.items())
        horizon = min(u.shape[1] - 1, _HORIZON, max(_HORIZON * 2 * points // self.before.numel(), 2))
        firsts = np.linspace(0, u.shape[1] - 1 - horizon, count).astype(int)
        self._runs = torch.from_numpy(u[samples[:, None], firsts[:, None] + np.arange(horizon + 1)])
        self._grid = grid = SpectralGrid(BoundaryPadding(self.domain, mirrors=True), self.before)
        if is_noisy:  # waves that hold only noise would ask for short steps, and bias the nonlinear terms
            signal = Calculus(blank, grid, spacing).lowpass([1.2 * band for band in statistics.bands])
            self.before = grid.state(grid.modes(self.before - grid.ramp) * signal)
        # As in the weak form, short waves count less: they hold the noise and the aliasing.
        exponent = sum((1.25 * k / corner) ** 2 for k, corner in zip(grid.k, statistics.corners[1:], strict=True))
        self._smoothing, self._inside = torch.exp(-torch.as_tensor(exponent)), self._interior()
        change = self._tested(grid.modes(self._after - self.before))
        self._weights = torch.zeros(u.shape[2], dtype=torch.float64)
        for places in map(self.domain.indices, self.blocks):
            size = max(statistics.spread[self.domain.channels[place]] for place in places)
            self._weights[places] = 1 / (change[:, places].square().mean().sqrt() + 1e-7 * size)
        self._rows = self._after[:, 0].numel() * self._smoothing.square().mean().item()
        self.price = price_of_a_term(self._rows)
        self._pair_weights = torch.ones(count, *[1] * (u.ndim - 2), dtype=torch.float64)
        self.work = 0  # values that have been taken through a substep

    def fit_of(self, equation: Equation) -> Fit:
        """How well an equation does, as it is."""
        residual = self._tested(self._grid.modes(self._after - self._grid.ramp) - self._step(equation))
        residual = residual * per_channel(self._weights, residual) * self._pair_weights
        errors = np.array([residual[:, self.domain.indices(block)].square().mean().sqrt() for block in self.blocks])
        errors = np.nan_to_num(errors, nan=np.inf, posinf=np.inf)
        return Fit(equation, residual, errors, total_cost(errors, equation.terms, self.price))

    def refine(self, proposal: Equation, candidates: Sequence[Term], budget: float) -> Fit:
        """The best equation that Gauss-Newton reaches from the proposal, or from none if that is closer.

        Args:
            proposal: Where to start.
            candidates: Terms that may be added.
            budget: The amount of `work` beyond which no further round begins.
        """
        best = fit = self._rediscretized(self.fit_of(self.calibrated(proposal)))
        if not fit.errors.max() < 1:
            neurons = [term for term in proposal.terms if term.neuron]
            fit = self.fit_of(dataclasses.replace(proposal.with_terms(neurons, [0] * len(neurons)), max_step=None))
        for _ in range(_ROUNDS):
            if fit.errors.max() < _TOLERANCE or self.work > budget:
                break
            earlier = fit
            affordable = int(budget / 4 / self._work_of(self._count(fit.equation), 1))
            fit = self._gauss_newton(fit, candidates[: affordable * (fit.errors.max() > RESOLUTION)], selects=True)
            for _ in range(2):
                fit, previous = self._gauss_newton(fit, (), selects=False), fit
                if _misfit(fit) > _misfit(previous) - 0.1 or self.work > budget:
                    break
            fit = self._rediscretized(self.fit_of(self.calibrated(fit.equation, fit.errors.min())))
            log.debug("Refined to %s with %d terms: %s", fit.errors, len(fit.equation.terms), fit.equation.lines())
            best = min(fit, best, key=lambda one: one.cost)
            if _misfit(fit) > _misfit(earlier) - 0.05 and fit.cost > earlier.cost - 0.05:
                break
        if len(best.equation.terms) > 1 and best.errors.max() < RESOLUTION:  # some were needed only on the way
            best = min(self._gauss_newton(best, (), selects=True), best, key=lambda one: one.cost)
        return best

    def reweighted(self, plain: Fit) -> Fit:
        """Fit the same terms, or fewer, by iteratively reweighted least squares, which lets the accurate pairs decide.

        The data's own solver errs most where the fields change fastest. Plain least squares bends the coefficients, and
        buys terms, to mimic that. So each pair is divided first by the square of its change, and then by its own error,
        unless that is among the lowest eighth. The result must lower the geometric mean of the pairs' errors.
        """
        is_inexact = 10 * _TOLERANCE < plain.errors.max() < 1
        if len(self.before) < 8 or not is_inexact or any(term.neuron for term in plain.equation.terms):
            return plain
        changes = _pair_sizes((self._after - self.before) * per_channel(self._weights, self.before)) ** 2
        errors = _pair_sizes(plain.residual).mean() * changes / changes.mean()
        weighted, fits, typical = copy.copy(self), [plain], [_pair_sizes(plain.residual).log().mean().item()]
        for _ in range(_REWEIGHTINGS):
            low = errors.quantile(1 / 8).item() + _TOLERANCE
            weighted._pair_weights = (1 + (errors / low) ** 2).rsqrt()
            start = weighted.fit_of(self.calibrated(fits[-1].equation, low))
            fits.append(self.fit_of(weighted._rediscretized(weighted._gauss_newton(start, (), selects=True)).equation))
            errors = _pair_sizes(fits[-1].residual)
            typical.append(errors.log().mean().item())
            log.debug("Reweighted to %.2g in a typical pair: %s", math.exp(typical[-1]), fits[-1].equation.lines())
            is_shorter = len(fits[-1].equation.terms) < len(start.equation.terms)
            if not (is_shorter or typical[-1] < typical[-2] - 0.05):
                break
        costs = [error + PRICE * len(fit.equation.terms) for error, fit in zip(typical, fits, strict=True)]
        return fits[int(np.argmin(costs))] if min(costs) < costs[0] - PRICE else plain

    def rollout_errors(self, equation: Equation) -> Array:
        """For each scalar or vector, the geometric mean over a short rollout of its error over that of persistence."""
        start, ratios = self._runs[:, 0], []
        side, count = self._side(equation, start), self._count(equation)
        if count > _MOST_SUBSTEPS and not self._substeps:
            return np.full(len(self.blocks), np.inf)
        advance, modes = integrator(side, side.nonlinear, self._dt, count), initial_modes(side, start)
        for truth in self._runs[:, 1:].unbind(1):
            self._tick()
            state = self._grid.state(advance(modes))
            modes = initial_modes(side, state)
            error, change = (self._tested(self._grid.modes(truth - one)) for one in (state, start))
            rows = map(self.domain.indices, self.blocks)
            ratios.append([float(error[:, at].norm() / change[:, at].norm().clamp_min(1e-300)) for at in rows])
            if not np.max(ratios[-1]) < 1e3:
                return np.full(len(self.blocks), np.inf)
        return np.asarray(np.exp(np.log(np.nan_to_num(ratios, nan=np.inf, posinf=np.inf) + 1e-12).mean(0)))

    def with_uncertainties(self, fit: Fit) -> Equation:
        """The fit's equation, with standard errors and inclusion probabilities from the linearised step."""
        terms = fit.equation.terms
        if not terms:
            return fit.equation
        errors, inclusions = self._regression(fit, terms).bootstrap(range(len(terms)), self._seed)
        estimates = map(Estimate, terms, fit.equation.coefficients, errors.tolist(), inclusions.tolist())
        return dataclasses.replace(fit.equation, estimates=tuple(estimates))

    def calibrated(self, equation: Equation, error: float = 0.0) -> Equation:
        """With the longest `max_step` at which halving the step changes far less than the fit's `error`."""
        if self._substeps:
            return dataclasses.replace(equation, max_step=self._dt / self._substeps)
        count = needed_substeps(dataclasses.replace(equation, max_step=None), self._spacing, self._dt)
        coarse = self._step(equation, count)
        if "open" in self.domain.boundaries:  # no step is short enough to make up for what comes in from outside
            error = max(error, 10 * self._size(self._grid.modes(self._after - self._grid.ramp) - coarse))
        tolerance = max(_TOLERANCE, min(error, 1) / 30)
        while 2 * count <= _MOST_SUBSTEPS:
            fine = self._step(equation, 2 * count)
            size = self._size(fine - coarse)
            if size < 16 * tolerance:  # the error falls with the fourth power of the step
                steps = count * (size / tolerance) ** 0.25
                return dataclasses.replace(equation, max_step=self._dt / max(steps, 0.25) if size > 1e-12 else None)
            if count >= 32 and not math.isfinite(size):  # the equation itself blows up
                break
            count, coarse = 2 * count, fine
        return dataclasses.replace(equation, max_step=self._dt / count)

    def _gauss_newton(self, fit: Fit, candidates: Sequence[Term], *, selects: bool) -> Fit:
        """One step, shortened until it helps."""
        equation, present = fit.equation, range(len(fit.equation.terms))
        if not (terms := list(dict.fromkeys([*equation.terms, *candidates]))):
            return fit
        regression = self._regression(fit, terms)
        support = regression.select(present) if selects else list(present)
        old, new = np.zeros((2, len(terms)))
        old[present], new[support] = equation.coefficients, regression.coefficients(support)
        for share in (1, 0.5, 0.2, 0.05):
            values = old + share * (new - old)
            used = np.flatnonzero(values)
            trial = self.fit_of(equation.with_terms([terms[place] for place in used], values[used].tolist()))
            if _misfit(trial) < _misfit(fit) or (share == 1 and trial.cost < fit.cost):
                return trial
        return fit

    def _regression(self, fit: Fit, terms: Sequence[Term]) -> Regression:
        """The step, linearised in the coefficients of `terms`, which begin with the equation's own.

        Each field's rows are divided by its error, so that the sum of squares stands for the sum of their logarithms.
        """
        weights, floors = torch.zeros_like(self._weights), []
        for block, error in zip(self.blocks, np.hypot(fit.errors, RESOLUTION), strict=True):
            weights[self.domain.indices(block)] = 1 / (error * math.sqrt(len(block)))
            floors.append(RESOLUTION / error)
        rows = weights.nonzero()[:, 0]
        columns = self._sensitivities(fit.equation, terms) * per_channel(weights * self._weights, self.before)
        matrix = (columns * self._pair_weights)[:, :, rows].flatten(1).nan_to_num(0, 0, 0).numpy().T
        target = (fit.residual * per_channel(weights, self.before))[:, rows].flatten().numpy()
        target = target + matrix[:, : len(fit.equation.terms)] @ fit.equation.coefficients
        prices = np.array([0 if term.neuron else self.price * complexity(term) for term in terms]) / len(self.blocks)
        return Regression(matrix, target, prices, math.hypot(*floors) * math.sqrt(fit.residual[:, 0].numel()))

    def _sensitivities(self, equation: Equation, terms: Sequence[Term]) -> Tensor:
        """The derivative of the step with respect to each term's coefficient, (terms, pairs, channels, *grid).

        One copy of the pairs for each term is integrated beside the original, which forces it with a little of that.
        """
        pairs, copies = len(self.before), len(terms) + 1
        many = self.before.repeat(copies, *[1] * (self.before.ndim - 1))
        side = self._side(equation, many)
        ones = torch.ones(len(terms), dtype=torch.float64)
        forcing = RightHandSide(side.calculus, terms, ones, self.before, separately=True).nonlinear
        start = initial_modes(side, many)
        sizes = (forcing(start[:pairs]) * per_channel(self._weights, self.before)).abs().flatten(1).amax(1)
        nudges = _NUDGE * (start[:pairs] * per_channel(self._weights, self.before)).abs().max() / (self._dt * sizes)
        nudges = nudges.nan_to_num(0, 0, 0).view(-1, *[1] * start.ndim)

        def nonlinear(modes: Tensor) -> Tensor:
            rates = side.nonlinear(modes)
            rates[pairs:] += (nudges * forcing(modes[:pairs])).flatten(0, 1)
            return rates

        count = self._count(equation)
        self._tick()
        self.work += self._work_of(count, copies) + _OVERHEAD * count
        ends = integrator(side, nonlinear, self._dt, count)(start).unflatten(0, (copies, pairs))
        return self._tested(((ends[1:] - ends[0]) / nudges).flatten(0, 1)).unflatten(0, (copies - 1, pairs))

    def _rediscretized(self, fit: Fit) -> Fit:
        """With dealiased products, if that fits clearly better. The cut-off is fitted, from the 2/3 and 1/2 rules.

        The terms have adapted to the present scheme, and would hide a better one. So each scheme that makes a
        difference is judged after a step of Gauss-Newton, and the present one too.
        """
        if fit.errors.max() < 10 * _TOLERANCE or all(part.degree < 2 for part in fit.equation.parts):
            return fit
        if "open" in self.domain.boundaries:  # a spectral solver has none
            return fit
        if any(term.neuron for term in fit.equation.terms):  # dear, and settled by the fit without them
            return fit
        highest, stencil = min(self._grid.period) / 2, fit.equation.discretization.stencil

        @functools.cache
        def cut_at(mode: float, where: tuple[bool, bool] = (True, False)) -> Fit:
            scheme = Discretization(stencil, min(mode / highest, 1.0), *where)
            return self.fit_of(dataclasses.replace(fit.equation, discretization=scheme))

        has_linear_reaction = any(part.degree == 1 and not part.axes for part in fit.equation.parts)
        filters = list(itertools.product((True, False), (False, True)[: 1 + has_linear_reaction]))
        rules = [math.ceil(share * highest) - 1 for share in (2 / 3, 1 / 2)]
        starts = [min(((mode, one) for one in filters), key=lambda start: _misfit(cut_at(*start))) for mode in rules]
        mode, where = min(starts, key=lambda start: _misfit(cut_at(*start)))
        for step in (-1, 1):
            while 1 < mode < highest and _misfit(cut_at(mode + step, where)) < _misfit(cut_at(mode, where)) - 0.01:
                mode += step
        trials = [cut_at(highest), *itertools.starmap(cut_at, dict.fromkeys([(mode, where), *starts]))]
        rivals = [one for one in trials if abs(_misfit(one) - _misfit(fit)) > 0.1]
        _, share, *present = fit.equation.discretization
        if share < 1:  # what is filtered shows only once the terms have adapted
            rivals += [cut_at(share * highest, one) for one in filters if [*one] != present]
        schemes = {one.equation.discretization: one for one in rivals if _misfit(one) < _misfit(fit) + 2}
        if not schemes:
            return fit
        fit, *rivals = (self._gauss_newton(one, (), selects=False) for one in (fit, *schemes.values()))
        best = min(rivals, key=_misfit)
        return best if _misfit(best) < _misfit(fit) - 0.1 else fit

    def _side(self, equation: Equation, u: Tensor) -> RightHandSide:
        coefficients = torch.tensor(equation.coefficients, dtype=torch.float64)
        return RightHandSide(Calculus(equation, self._grid, self._spacing), equation.terms, coefficients, u)

    def _work_of(self, substeps: int, copies: int) -> int:
        return substeps * copies * self.before.numel()

    def _count(self, equation: Equation) -> int:
        return self._substeps or needed_substeps(equation, self._spacing, self._dt)

    def _step(self, equation: Equation, substeps: int | None = None) -> Tensor:
        """The modes after one snapshot. They are NaN if the equation is too stiff to try."""
        self._tick()
        side, count = self._side(equation, self.before), substeps or self._count(equation)
        if count > _MOST_SUBSTEPS and not self._substeps:
            return initial_modes(side, self.before) * math.nan
        self.work += self._work_of(count, 1) + _OVERHEAD * count
        return integrator(side, side.nonlinear, self._dt, count)(initial_modes(side, self.before))

    def _tested(self, modes: Tensor) -> Tensor:
        return self._grid.values(modes * self._smoothing)[self._inside]

    def _size(self, modes: Tensor) -> float:
        """The root mean square of a difference between states, over the typical change in a step."""
        values = self._tested(modes)
        return (values * per_channel(self._weights, values)).square().mean().sqrt().item()

    def _interior(self) -> tuple[slice, ...]:
        """Nothing says what comes in through an open boundary, so the outer quarters there do not count."""
        margins = [n // 4 * (kind == "open") for n, kind in zip(self._grid.grid, self.domain.boundaries, strict=True)]
        return (slice(None), slice(None), *(slice(margin, -margin or None) for margin in margins))


def _pair_sizes(values: Tensor) -> Tensor:
    """The root mean square of each pair's values, with all other axes kept."""
    return values.square().mean(list(range(1, values.ndim)), keepdim=True).sqrt()


def _misfit(fit: Fit) -> float:
    return float(np.log(np.hypot(fit.errors, _TOLERANCE)).sum())
