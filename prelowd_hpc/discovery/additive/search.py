"""Learning a rate on lines. Every choice of terms, filter and time steps is made on lines that the fit has not seen."""

import functools
import logging
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from prelowd_hpc.discovery.additive import rhs, statistics
from prelowd_hpc.discovery.additive.optimizer import (
    BUDGET,
    CLEARLY,
    CLOSE,
    EXACT,
    Networks,
    Optimizer,
    Progress,
    restore,
    snapshot,
)
from prelowd_hpc.discovery.additive.pde import AdditivePDE, AxisBinding
from prelowd_hpc.discovery.additive.rhs import EVEN
from prelowd_hpc.discovery.additive.statistics import draw
from prelowd_hpc.operators.method_context import MethodContext

log = logging.getLogger(__name__)

_MOST_LINES, _POINTS, _LEAST_PAIRS, _MOST_PAIRS = 1024, 2**13, 32, 192
_ROUGH = 0.05
_HOPELESS = 50  # times the error to beat
_MOST_SUBSTEPS = 64


class SearchSettings(NamedTuple):
    degree: int
    width: int
    substeps: int  # or 0 to choose them
    mirror: bool | None  # or None to test it
    conserve: bool
    effort: float


class Search:
    def __init__(self, start: MethodContext, device: torch.device, settings: SearchSettings) -> None:
        domain, seed, lines = start.domain, start.seed, start.trajectories[:_MOST_LINES].to(device)
        self.domain, self.settings, self.seed = domain, settings, seed
        held = math.ceil(len(lines) / 8) if len(lines) > 1 else 0
        self.lines, self.unseen = lines[held:], lines[: held or 1]
        if settings.mirror is True:
            self.lines = torch.cat([self.lines, statistics.mirrored(self.lines, domain)])
        self.rate, self.band = statistics.blank_rate(self.lines.cpu(), domain, settings.degree, settings.conserve)
        uses = [AxisBinding(0, 0, (1.0,) * len(domain.predicted), (1.0,), 1.0)]
        self.model = AdditivePDE(domain, [self.rate], uses, conserved=self.rate.form.conserved).to(device)
        self.progress = Progress(self.model, start.checkpoint, BUDGET * settings.effort, seed)
        count = min(max(_POINTS // lines.shape[3], _LEAST_PAIRS), _MOST_PAIRS)
        self.solver = Optimizer(self.model, draw(self.lines, count, self.rate.change, seed), self.progress.spend)
        self.held = draw(self.unseen, count, self.rate.change, seed)
        self.period = domain.padded_shape(lines.shape[3:])[0]

    def run(self) -> AdditivePDE:
        stages = [self.begin, self.find_steps, self.find_cutoff, self.find_own_steps, self.widen]
        stages += [self.economise, self.finish, self.review, self.drop_filter, self.add_networks]
        self.progress.run([functools.partial(self._stage, stage) for stage in stages])
        return self.model.cpu().settled()

    def _stage(self, stage: Callable[[], None]) -> None:
        self.solver.forget()
        if stage in (self.begin, self.finish, self.drop_filter) or self.error() > EXACT:
            stage()
            form, error = self.rate.form, self.error()
            terms = sum(int(one.free.sum()) for one in (self.rate.reaction, self.rate.transport, self.rate.symbol))
            log.info(
                "%s leaves %.3g of the change: %d terms, %d substeps of order %d, cutoff %.3g. Work so far: %.0f.",
                *(stage.__name__, error, terms, form.substeps, form.order, form.cutoff / math.pi, self.progress.spent),
            )

    def error(self) -> float:
        return self.solver.error(self.held)

    def begin(self) -> None:
        """With the terms that conservation suggests, under each filter."""
        self._allow_first()
        self.rate.form = self.rate.form.but(substeps=self.settings.substeps or 1)
        self._best_of(self._filters(), lambda: self._fit(3, 8), 0.9, keep=False)

    def widen(self) -> None:
        """Allow every term. If that helps, the steps and the filter are chosen again."""

        def attempt() -> None:
            self._allow(reaction=True, flux=True, drift=True)
            self._fit(4, 15)
            self._prune(0.02)

        worth_it = 5 * CLOSE if self.progress.has_used(0.5) else CLOSE / 2
        if self.error() > worth_it and self._best_of([{}], attempt, CLEARLY):
            for stage in (self.find_steps, self.find_cutoff, self.find_own_steps):
                self._stage(stage)

    def find_steps(self) -> None:
        """The errors of coarse steps can hide which filter is right, so the others get a second chance."""
        self._refine()
        present = {"cutoff": self.rate.form.cutoff, "cuts_rate": self.rate.form.cuts_rate}
        others = [one for one in self._filters() if one != present]
        before = self.error()

        def attempt() -> None:
            self._best_of(others, lambda: self._fit(1, 6), 1, keep=False)
            if self.error() < 1.1 * before:
                self._fit(4, 10)

        is_open = others and before > CLOSE / 2 and not self.progress.has_used(0.5)
        if is_open and self._best_of([{}], attempt, CLEARLY):
            self._refine()
        has_stalled = others and self.error() > _ROUGH and not self.progress.has_used(0.5)
        if has_stalled and self._best_of([{}], self._start_over, CLEARLY):
            self._refine()

    def _start_over(self) -> None:
        """Weights that leave so much unexplained are a worse start than none, and long steps suit no filter."""

        def afresh() -> None:
            self.solver.clear()
            self._fit(3, 8)

        count = self.settings.substeps or max(4, self.rate.form.substeps)
        self._best_of([one | {"order": 4, "substeps": count} for one in self._filters()], afresh, 1, keep=False)

    def _refine(self) -> None:
        """Halve the step for as long as that helps. While it is long and much is unexplained, a second halving may."""

        def refit() -> None:
            self.solver.calm()
            self._fit(3, 10)

        while not (self.settings.substeps or self.progress.has_used(0.5)):
            finer, error = self.rate.form.substeps * self.rate.form.order // 2, self.error()
            counts = [finer, 2 * finer] if error > _ROUGH and finer < 8 else [finer] * (finer <= _MOST_SUBSTEPS)
            if error < EXACT or not any(self._best_of([{"order": 4, "substeps": n}], refit, CLEARLY) for n in counts):
                break

    def find_own_steps(self) -> None:
        """A solver's own steps leave errors in the lines, which only steps like them reproduce."""
        if self.settings.substeps or self.progress.has_used(0.6):
            return
        self._fit(2, 10)
        form, before = self.rate.form, self.error()

        def attempt() -> None:
            counts = sorted({1, 2, form.substeps, 2 * form.substeps}) if form.order == 4 else [form.substeps]
            self._best_of([{"order": 2, "substeps": count} for count in counts], self._nudger(before), 1, keep=False)
            if self.error() < _HOPELESS * before:
                count = self.rate.form.substeps
                self._climb(lambda n: {"substeps": n}, count, count // 4, form.substeps * 4, count // 8)

        self._best_of([{}], attempt, self._tolerance(1))

    def find_cutoff(self) -> None:
        if self.rate.form.cutoff < min(math.pi, self.band) and not self.progress.has_used(0.6):
            self._fit(1, 4)
            waves, last = round(self.rate.form.cutoff * self.period / (2 * math.pi)), self.period // 2
            self._climb(lambda n: {"cutoff": self._cutoff(n)}, waves, self.period // 32, last)
            self._best_of([{"cuts_rate": not self.rate.form.cuts_rate}], self._nudger(self.error()), 0.95)

    def economise(self) -> None:
        """Fewer substeps, where they do about as well."""
        bound = self._tolerance(0) * self.error()
        while (count := self.rate.form.substeps * 5 // 6) and bound and not self.settings.substeps:
            if not self._best_of([{"substeps": count}], self._nudger(bound), bound / max(self.error(), 1e-30)):
                break

    def finish(self) -> None:
        self._fit(2, 15)
        for share in (0.1, 0.02):
            self._best_of([{}], functools.partial(self._prune, share), self._tolerance(1.1))
        form, error = self.rate.form, self.error()
        self.rate.form = form.but(substeps=2 * form.substeps)
        self.rate.form = form.but(mimics=self.error() > 2 * error)

    def review(self) -> None:
        """A few terms are fitted more closely than many, which may show that other steps are the solver's."""
        form = self.rate.form
        may_refine = not self.settings.substeps and form.substeps * form.order <= 32
        if may_refine and self.error() > 2 * CLOSE and self.progress.has_used(0.5):
            self._go_on()
        elif self.error() > CLOSE / 2:
            self.find_own_steps()
            if self.rate.form != form:
                self.finish()

    def _go_on(self) -> None:
        """After a bad start the budget may end on steps that are too long, with terms chosen to suit those."""

        def attempt() -> None:
            self._allow_first()
            self.solver.calm()
            self._fit(3, 10)

        finer = {"order": 4, "substeps": self.rate.form.substeps * self.rate.form.order // 2}
        with self.progress.beyond_budget(0.15):
            if self._best_of([finer], attempt, CLEARLY):
                for stage in (self._refine, self.find_own_steps, self.economise, self.finish):
                    stage()

    def drop_filter(self) -> None:
        """On a line the symbol can make up for a linear reaction that is cut off. Summed over axes it would not."""

        def attempt() -> None:
            self._fit(2, 8)
            if self.error() < EXACT:
                self._prune(0.1)

        if self.rate.reaction.columns and self.rate.form.cutoff < min(self.band, math.pi):
            error = max(self.error(), 1e-30)
            self._best_of([{"cutoff": math.pi}], attempt, max(self._tolerance(1), EXACT / error))

    def add_networks(self) -> None:
        if not self.settings.width or self.error() < CLOSE:
            return
        mirror = self.settings.mirror is None and self._is_symmetric()
        lines = torch.cat([self.lines, statistics.mirrored(self.lines, self.domain)]) if mirror else self.lines
        ahead = min(5, self.unseen.shape[1] - 1)
        later = draw(self.unseen, len(self.held.before), self.rate.change, self.seed, ahead)

        def error() -> float:
            return later.error(lambda u: functools.reduce(lambda v, _: self.model(v), range(ahead), u))

        before, saved = error(), snapshot(self.model)
        self.rate.add_networks(self.settings.width)
        self.rate.form = self.rate.form.but(mirrored=mirror or self.settings.mirror is True)
        networks = Networks(self.model.to(lines.device), lines, self.rate.change, self.progress, self.seed)
        rhs.leave_out(self.rate)
        networks.train(self.rate.pointwise if self.rate.reaction.columns else None)
        if not error() < CLEARLY * before:
            restore(self.model, saved)

    def _tolerance(self, otherwise: float) -> float:
        """What a cheaper model's error may be multiplied by. A very small one is mostly the rounding of float32."""
        return 1.3 if self.error() < CLOSE / 2 else otherwise

    def _is_symmetric(self) -> bool:
        """Whether the terms so far do as well on the lines' mirror images, which they were not fitted to."""
        if self.domain.fixed_values:
            return False
        before, after = (statistics.mirrored(u, self.domain) for u in self.held[:2])
        return self.solver.error(self.held._replace(before=before, after=after)) < 1.25 * self.error()

    def _allow_first(self) -> None:
        carries = bool(self.domain.vectors) or bool(self.rate.form.conserved)
        self._allow(reaction=not carries, flux=carries, drift=False)

    def _allow(self, *, reaction: bool, flux: bool, drift: bool) -> None:
        """Terms that the symbol holds already, or that would repeat others, are left out."""
        rate, fields, periodic = self.rate, self.rate.form.fields, self.domain.is_periodic
        count, rows = len(fields), [fields.index(name) for name in rate.form.predicted]
        fluxes = [
            [
                flux and t != (count + row,) and not (periodic and t == (row,)) and sum(i >= count for i in t) < 2
                for t in rate.transport_terms
            ]
            for row in rows
        ]
        drifts = [[drift and max(t) >= count and len(t) > 1 for t in rate.transport_terms]] * len(rows)
        rate.transport.allow(torch.tensor(fluxes + drifts))
        rate.reaction.allow(torch.tensor(reaction))
        rate.symbol.allow((torch.arange(rate.symbol.free.shape[2]) < EVEN) | periodic)
        rate.stencil.allow(torch.tensor(flux))
        rhs.leave_out(rate)

    def _filters(self) -> list[dict[str, Any]]:
        """None, and the usual rules of spectral solvers. Short waves that the lines lack would only limit the step."""
        filters = [(self._cutoff(int(share * self.period / 2) - 1), False) for share in (2 / 3, 1 / 2)]
        filters = [(math.pi, False), (self._cutoff((self.period - 1) // 3), True), *filters]
        filters = [(1.5 * self.band, True)] if self.band < math.pi / 4 else filters
        return [{"cutoff": cutoff, "cuts_rate": both} for cutoff, both in filters]

    def _cutoff(self, waves: int) -> float:
        return min(math.pi, 2 * math.pi * max(waves, 1) / self.period)

    def _fit(self, rounds: int, iterations: int) -> None:
        error = math.inf
        for _ in range(rounds):
            before, error = error, self.solver.descend(iterations)
            if error > CLEARLY * before or error < EXACT / 10 or self.progress.has_used(0.7):
                break

    def _nudger(self, to_beat: float) -> Callable[[], None]:
        def nudge() -> None:
            if self.error() < _HOPELESS * to_beat:
                self.solver.descend(4, afresh=False)

        return nudge

    def _prune(self, share: float) -> None:
        if self.solver.prune(share):
            self._fit(1, 10)

    def _best_of(
        self, changes: Iterable[dict[str, Any]], refit: Callable[[], None], ratio: float, keep: bool = True
    ) -> bool:
        """Try each from the present weights. One is taken if its error is below `ratio` of the best so far."""
        start = best = snapshot(self.model)
        least = self.error() if keep else math.inf
        for change in changes:
            restore(self.model, start)
            self.rate.form = self.rate.form.but(**change)
            refit()
            error = self.error()
            log.debug("%s: %.3g", change, error)
            if error < ratio * least:
                best, least = snapshot(self.model), error
        restore(self.model, best)
        return best is not start

    def _climb(self, change: Callable[[int], dict[str, Any]], at: int, stride: int, most: int, finest: int = 1) -> None:
        """Move a whole number for as long as that helps, in ever shorter strides."""
        tried, stride = {at}, max(stride, 1)
        while stride >= max(finest, 1) and not self.progress.has_used(0.7) and self.error() > EXACT:
            for other in (n for n in (at + stride, at - stride) if 1 <= n <= most and n not in tried):
                tried.add(other)
                if self._best_of([change(other)], self._nudger(self.error()), 0.97):
                    at = other
                    self._fit(1, 6)
                    break
            else:
                stride //= 2
