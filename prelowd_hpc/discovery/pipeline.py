"""From trajectories to their equation: a term library, regression in weak form, refinement through the integrator."""

import dataclasses
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from prelowd_hpc.discovery.diagnostics import POOR, diagnose, is_resolved
from prelowd_hpc.discovery.equation import Diagnosis, Discretization, Equation
from prelowd_hpc.discovery.expressions import parse
from prelowd_hpc.discovery.library import complexity, forcing_terms, network_terms, rare_terms, term_library, total_cost
from prelowd_hpc.discovery.lift import joint_ranges
from prelowd_hpc.discovery.model import EquationModel
from prelowd_hpc.discovery.notation import term_text
from prelowd_hpc.discovery.refinement import Refinement
from prelowd_hpc.discovery.shocks import ShockTrials, has_fronts
from prelowd_hpc.discovery.sparse_regression import PRICE, RESOLUTION
from prelowd_hpc.discovery.statistics import Array, measure, without_outliers
from prelowd_hpc.discovery.terms import AXES, Term, Variable
from prelowd_hpc.discovery.weak_regression import Candidate, WeakRegression
from prelowd_hpc.errors import InputError
from prelowd_hpc.numerics.domain import Domain

log = logging.getLogger(__name__)

# At an effort of 1: the values that the weak form reads, the points of the pairs that refinement takes, the values of
# all copies of those that it integrates at once, and the values that it takes through a substep in all.
_VALUES, _PAIR_POINTS, _COPIED_VALUES, _WORK = 2**21, 2**12, 2**19, 6e7
_UNRESOLVED = 0.03  # of the change in a rollout: an error that is as good as none on a grid that is too coarse
_SIMPLE = 1.175  # a complexity: a term's degree and its order add up to three at most
_FEWEST_SNAPSHOTS = 25  # of a trajectory, if the whole is more than the weak form reads, and memory allows


@dataclass(frozen=True)
class Options:
    degree: int = 3  # of the library's polynomials
    terms: tuple[str, ...] = ()  # further pointwise functions, such as "sin(u)"
    width: int = 32  # of the network for the remainder; 0 for none
    substeps: int | None = None  # per snapshot
    conserve: bool = True  # offer terms less their mean, for fields whose mean is constant
    mirror: bool = False  # offer only terms that are unchanged when an axis is reversed
    lift: str = "isotropic"  # or "axes"
    effort: float = 1.0  # multiplies the data that is used and the budget of refinement


def discover_equation(
    trajectories: NDArray[np.floating],
    domain: Domain,
    spacing: Sequence[float],
    dt: float,
    options: Options | None = None,
    *,
    offsets: dict[str, float] | None = None,
    origin: Sequence[float | None] = (),
    prior: Equation | None = None,
    seed: int = 0,
    progress: Callable[[float], None] = lambda share: None,
) -> Equation:
    """Find the equation that made the trajectories.

    Args:
        trajectories: (samples, snapshots, channels, *grid), in 1D, 2D or 3D.
        domain: Their channels and boundaries.
        spacing: The cell width along each axis, in the equation's unit of length.
        dt: The time between snapshots, in its unit of time.
        options: The settings of the term library and of the fit.
        offsets: What was subtracted from each channel.
        origin: The coordinates of the first grid point, in cell widths. Where they are unknown, the prior's, or zero.
        prior: An equation on this domain, as lifted from lines. It is kept unless another is better by the rule.
        seed: The random seed.
        progress: Called often, with the share of the stages that are done. It may raise to stop the fit.

    Returns:
        The equation, with uncertainties and a diagnosis.
    """
    options = options or Options()
    if trajectories.shape[1] < 2:
        raise InputError("An equation cannot be found from one snapshot. Give trajectories of at least two.")
    with torch.no_grad(), np.errstate(all="ignore"):
        u, outliers = without_outliers(_excerpt(trajectories, _VALUES * options.effort), domain)
        first = (prior or Equation(domain, (), {}, 0.0, 0.0)).placed(origin, spacing).origin
        discovery = _Discovery(
            u, outliers > 0, domain, tuple(spacing), first, dt, options, offsets or {}, seed, progress
        )
        best, equation, diagnosis = discovery.best_equation(prior)
    estimates = sorted(equation.estimates, key=lambda one: (len(one.term.parts[0].axes), complexity(one.term)))
    ranges = joint_ranges([equation, prior] if prior else [equation])
    notes = tuple(_tie_text(equation, *pair) for pair in best.ties if pair[0] in equation.terms)
    if outliers.any():
        notes += (f"{outliers.sum()} isolated outliers were replaced by the mean of their neighbours.",)
    return dataclasses.replace(equation, estimates=tuple(estimates), ranges=ranges, diagnosis=diagnosis, notes=notes)


def _tie_text(equation: Equation, term: Term, rival: Term) -> str:
    ours, theirs = (
        term_text(one, one.fields[0], equation.offsets, equation.domain.parameters) for one in (term, rival)
    )
    return f"In the equation of {term.fields[0]}, the data fits a multiple of {theirs} as well as it fits {ours}."


def _excerpt(trajectories: NDArray[np.floating], values: float) -> Array:
    """At most about so many values: trajectories from all over the set, or stretches of a few if they are large."""
    samples, snapshots, size = *trajectories.shape[:2], trajectories[0, 0].size
    fewest = min(_FEWEST_SNAPSHOTS, max(int(8 * values / size), 2))
    length = min(snapshots, max(int(values / size / min(samples, 4)), fewest))
    stretches = snapshots // length
    count = min(max(int(values / size / length), 1), samples * stretches)
    chosen = np.linspace(0, samples, count, endpoint=False).astype(int)
    starts = np.linspace(0, snapshots - length, count).astype(int)
    return np.stack([trajectories[one, at : at + length] for one, at in zip(chosen, starts, strict=True)], dtype=float)


class _Discovery:
    def __init__(
        self,
        u: Array,
        has_outliers: NDArray[np.bool_],
        domain: Domain,
        spacing: tuple[float, ...],
        origin: tuple[float, ...],
        dt: float,
        options: Options,
        offsets: dict[str, float],
        seed: int,
        progress: Callable[[float], None],
    ) -> None:
        self.u, self.has_outliers, self.domain, self.spacing, self.dt = u, has_outliers, domain, spacing, dt
        self.options, self.seed, self.share, self.weak_form_fails = options, seed, 0.2, False
        self.tick = lambda: progress(self.share)
        statistics = measure(u, domain, spacing)
        self.statistics = statistics = statistics if options.conserve else dataclasses.replace(statistics, conserved=())
        self.blank = Equation(
            domain,
            (),
            statistics.ranges,
            wavenumber=max(max(k, 0.01) / h for k, h in zip(statistics.wavenumbers, spacing, strict=True)),
            band=max(k / h for k, h in zip(statistics.bands, spacing, strict=True)),
            quotients=statistics.quotients,
            constant=statistics.constant,
            incompressible=statistics.incompressible,
            # Incompressible flow piles up energy in the shortest waves unless it is dealiased.
            discretization=Discretization(dealias=2 / 3 if statistics.incompressible else 1.0),
            lift=options.lift,
            offsets=offsets,
            origin=origin,
        )
        known = {name: offsets.get(name, 0.0) for name in (*domain.channels, *AXES[: domain.dims])}
        functions = [Variable(formula, (), names) for formula, names in (parse(one, known) for one in options.terms)]
        self.library_of = lambda known, more: term_library(
            domain, known, options.degree + more, functions, options.mirror
        )
        self.library = self.library_of(statistics, 0)
        self.refinement = self._refinement()

    def best_equation(self, prior: Equation | None) -> tuple[Candidate, Equation, Diagnosis]:
        """A conservation law for finite volumes, if one fits fronts clearly better. Otherwise `general_equation`."""
        known = prior if prior and prior.scheme == "finite-volume" else None
        may_have_shocks = self.blank.blocks and not self.blank.incompressible
        if not (may_have_shocks and (known or has_fronts(self.u, self.blank, self.statistics))):
            return self.general_equation(prior)
        trials = ShockTrials(self.u, self.blank, self.statistics, self.spacing, self.dt)
        law = trials.conservation_law(self.library_of, known, self.seed, self.tick)
        general = None if law and law.unexplained.max() < POOR else self.general_equation(prior)
        if law and trials.is_better(law.equation, general[1] if general else self.in_weak_form(prior)):
            return law, law.equation, self.diagnosis_of(law, False)
        return general or self.general_equation(prior)

    def in_weak_form(self, prior: Equation | None) -> Equation:
        """The general equation without refinement, which would spend long on a shock, and only mimic its smearing."""
        proposal = self._regression(self.u).fit(list(dict.fromkeys([*(prior.terms if prior else ()), *self.library])))
        return self.refinement.calibrated(proposal.equation, proposal.residuals.min())

    def general_equation(self, prior: Equation | None) -> tuple[Candidate, Equation, Diagnosis]:
        """The best fit from the whole library, its equation for the spectral scheme, and its diagnosis."""
        best = self.fit(prior)
        averaged = self.averaged_over_time(best)
        best = averaged or best
        if self.options.width and not best.is_within_noise and RESOLUTION < best.unexplained.max() < 0.7:
            best = self.with_remainder(best)
        diagnosis = self.diagnosis_of(best, bool(averaged))
        equation = best.equation if diagnosis.found else self.blank
        if equation.terms:
            equation = self.refinement.calibrated(equation, (best.unexplained + best.noise / 10).min())
        return best, equation, diagnosis

    def fit(self, prior: Equation | None) -> Candidate:
        """The weak form proposes an equation. Where more than noise is left, refinement may find a better one."""
        if not self.blank.blocks:
            return Candidate(self.blank, np.zeros(1), np.zeros(1))
        if prior:
            prior = dataclasses.replace(self.blank, estimates=prior.estimates, discretization=prior.discretization)
        self.library = list(dict.fromkeys([*(prior.terms if prior else ()), *self.library]))
        regression = self._regression(self.u)
        proposal = regression.fit(self.library, prior)
        if proposal.unexplained.max() > max(2 * RESOLUTION, proposal.noise.min() / 2):
            # These can imitate other terms on a few runs, so they must explain most of what is left.
            rare = self._forcing(proposal.equation, self.u, 10, 0.1)
            rare += rare_terms(self.domain, self.statistics, self.options.mirror)
            forced = regression.fit(richer := list(dict.fromkeys(self.library + rare)), prior) if rare else proposal
            if (forced.unexplained < 0.5 * proposal.unexplained).any():
                self.library, proposal = richer, forced
        log.debug("The weak form leaves %s of the rate of change, and noise %s.", proposal.residuals, proposal.noise)
        self.share, self.proposal = 0.5, proposal
        return self._refined(self.refinement, proposal, prior)

    def diagnosis_of(self, best: Candidate, is_correlated: bool) -> Diagnosis:
        worst = int(np.argmax(best.unexplained + 0.1 * best.residuals))
        residual, unexplained = float(best.residuals[worst]), float(best.unexplained[worst])
        is_tied = any(term in best.equation.terms for term, _ in best.ties)
        return diagnose(best.equation.estimates, residual, unexplained, self.statistics, is_correlated, is_tied)

    def averaged_over_time(self, poor: Candidate) -> Candidate | None:
        """The fit with longer test functions, if these average a poor one's residual away. A missing term's stays."""
        if poor.unexplained.max() < POOR or not is_resolved(self.statistics):
            return None
        longer = self._regression(self.u).fit(self.library, widening=(6, 1))
        log.debug("Longer test functions leave %s, against %s.", longer.residuals, self.proposal.residuals)
        is_noise = longer.residuals.max() < 0.5 * self.proposal.residuals.max()
        return longer._replace(noise=longer.residuals) if is_noise else None

    def with_remainder(self, plain: Candidate) -> Candidate:
        """With a network among the reactions or a steady forcing of any shape, if either is clearly better on snapshots
        that its fit has not seen. Otherwise `plain`."""
        held, (samples, snapshots) = math.ceil(len(self.u) / 8), self.u.shape[:2]
        if self.weak_form_fails or (samples == 1 and snapshots < 8):
            return plain
        cut, self.share = snapshots * 3 // 4, 0.8
        fitted, held_out = (np.s_[held:, :], np.s_[:held, :]) if samples > 1 else (np.s_[:, :cut], np.s_[:, cut:])
        seen, unseen = self.u[fitted], self.u[held_out]
        network = network_terms(self.domain, self.statistics, self.options.width, self.seed, seen)
        forcing = [term._replace(neuron=True) for term in self._forcing(plain.equation, seen, self.options.width, 0)]
        regression = self._regression(seen)
        trials = [regression.fit([*self.library, *units]) for units in (network, forcing) if units]
        proposal = min(trials, key=lambda trial: trial.cost, default=plain)
        if proposal is plain or not (proposal.unexplained + RESOLUTION < 0.5 * self.proposal.unexplained).any():
            return plain
        scheme = plain.equation.discretization._replace(stencil=proposal.equation.discretization.stencil)
        start = dataclasses.replace(proposal.equation, discretization=scheme)
        richer = self._refined(self._refinement(fitted), proposal._replace(equation=start, ranking=()))
        # Noise swamps the error of a single step, and snapshots that are far apart spoil the weak form.
        if self.proposal.noise.max() > RESOLUTION:
            before, after = (self._regression(unseen).residuals_of(one.equation).max() for one in (plain, richer))
        else:
            test = self._refinement(held_out)
            before, after = (test.fit_of(test.calibrated(one.equation, 1e-3)).errors.max() for one in (plain, richer))
        log.debug("On held-out snapshots a remainder leaves %.2g of the change, against %.2g without.", after, before)
        return richer if after < 0.5 * before else plain

    def _refined(self, refinement: Refinement, proposal: Candidate, prior: Equation | None = None) -> Candidate:
        if proposal.is_within_noise and proposal.residuals.max() > RESOLUTION:
            return proposal
        if "open" in self.domain.boundaries and proposal.unexplained.max() < RESOLUTION:
            return proposal  # the integrator would have to guess what lies beyond the ends
        count = max(int(_COPIED_VALUES * self.options.effort / refinement.before.numel()), 12)
        count *= bool(proposal.ranking) and not proposal.is_within_noise
        candidates = list(dict.fromkeys([*proposal.ranking[: count // 3], *self.library]))[:count]
        starts = [proposal.equation]
        if prior:
            starts = sorted([prior, *starts], key=lambda one: refinement.fit_of(refinement.calibrated(one)).cost)
        is_clean = candidates and proposal.noise.max() < RESOLUTION
        if is_clean and not refinement.fit_of(refinement.calibrated(starts[0], 1)).errors.max() < 1:
            # Worse than persistence, as where snapshots are far apart. Its ranking is then worthless too, so the
            # search starts from no term, among the simplest, on a few pairs.
            self.weak_form_fails, candidates = True, self.library[:count]
            simplest = [term for term in candidates if complexity(term) < _SIMPLE]
            few = self._refinement(share=0.25)
            starts = [few.refine(starts[0].with_terms([], []), simplest, _WORK * self.options.effort).equation]
        fit = refinement.reweighted(refinement.refine(starts[0], candidates, _WORK * self.options.effort))
        ties = proposal.ties if set(fit.equation.terms) == set(proposal.equation.terms) else ()
        refined = Candidate(fit.equation, fit.errors, np.zeros_like(fit.errors), ties=ties)
        log.debug("Refinement leaves %s of a step's change.", fit.errors)
        if proposal.is_within_noise or fit.errors.max() < RESOLUTION:
            best = refined if refined.cost < proposal.cost + PRICE / 2 else proposal
        else:
            best = self._best_in_rollouts(refinement, refined, proposal)
        return best._replace(equation=refinement.with_uncertainties(fit)) if best is refined else best

    def _best_in_rollouts(self, refinement: Refinement, refined: Candidate, proposal: Candidate) -> Candidate:
        """Return the candidate with the least log(error of a short rollout) plus the price of its terms.

        It decides between the refined equation and the weak form's where neither is exact, and rejects an unstable one.
        If the grid does not resolve the fields, two more are fitted, with test functions two and four times as wide.
        These see less of the data's truncation error, and an error under `_UNRESOLVED` then counts as none, so that no
        term is bought to mimic it.
        """
        candidates, floor = [refined, proposal], RESOLUTION
        if max(self.statistics.corners[1:]) > math.pi / 2 and proposal.ranking and not self.weak_form_fails:
            candidates += [self._regression(self.u).fit(self.library, widening=(factor, factor)) for factor in (2, 4)]
            floor = _UNRESOLVED

        def cost(one: Candidate) -> float:
            errors = refinement.rollout_errors(refinement.calibrated(one.equation, one.residuals.min()))
            log.debug("A rollout with %d terms leaves %s of the change.", len(one.equation.terms), errors)
            return total_cost(errors, one.equation.terms, PRICE, floor)

        return min(candidates, key=cost)

    def _forcing(self, equation: Equation, u: Array, count: int, share: float) -> list[Term]:
        """Sinusoidal sources for what the equation leaves of the trajectories `u` on average.

        Each field gets its `count` strongest waves, as far as they hold over this `share` of that residual's energy.
        """
        if self.options.mirror:
            return []
        runs, model = torch.from_numpy(u), EquationModel(equation, self.spacing, self.dt, substeps=1)
        rates = torch.stack([torch.trapezoid(model.rate(run), dx=self.dt, dim=0) for run in runs])
        left = (runs[:, -1] - runs[:, 0] - rates).mean(0).nan_to_num(0, 0, 0)
        for axis, kind in enumerate(self.domain.boundaries, start=1):
            left = left if kind == "periodic" else torch.cat([left, left.flip(axis)], axis)
        period, terms = np.array(left.shape[1:]), []
        power = torch.fft.rfftn(left, dim=list(range(1, left.ndim))).abs().square().numpy()
        # Test functions hardly see short waves, so a series with those in it could take any size.
        waves = np.meshgrid(*(abs(2 * np.pi * np.fft.fftfreq(n)) for n in period), indexing="ij")
        seen = np.all([k <= min(0.7 * top, 1.2) for k, top in zip(waves, self.statistics.corners[1:], strict=True)], 0)
        seen = seen[..., : power.shape[-1]]
        for field in (name for block in self.blank.blocks for name in block):
            own = power[self.domain.channels.index(field)] * (1 if share else seen)
            strongest = np.argsort(-own, axis=None)[: min(count, (own > share * own.sum()).sum())]
            for mode in np.transpose(np.unravel_index(strongest, own.shape)):
                k = 2 * np.pi * ((mode + period // 2) % period - period // 2) / (period * self.spacing)
                terms += forcing_terms(field, (k * np.sign(k[k != 0][0])).tolist()) if k.any() else []
        return list(dict.fromkeys(terms))

    def _regression(self, u: Array) -> WeakRegression:
        return WeakRegression(u, self.blank, self.statistics, self.spacing, self.dt, self.seed, self.tick)

    def _refinement(self, snapshots: tuple[slice, slice] = np.s_[:, :], share: float = 1.0) -> Refinement:
        points = int(share * _PAIR_POINTS * max(self.options.effort, 0.5))
        return Refinement(
            self.u[snapshots],
            self.has_outliers[snapshots],
            self.blank,
            self.statistics,
            self.spacing,
            self.dt,
            points=points,
            substeps=self.options.substeps,
            seed=self.seed,
            tick=self.tick,
        )
