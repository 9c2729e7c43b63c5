"""R1: the summed rate, fitted further on a few target trajectories. A stage is kept if it helps on pairs that it has
not seen. A single pair cannot be split: it fits and judges the coefficients, and trains no network.
"""

import logging

import torch
from torch import Tensor

from prelowd_hpc.discovery.additive import rhs, statistics
from prelowd_hpc.discovery.additive.lift import untied
from prelowd_hpc.discovery.additive.optimizer import (
    BUDGET,
    CLEARLY,
    CLOSE,
    EXACT,
    Networks,
    Optimizer,
    Progress,
    Snapshot,
    restore,
    snapshot,
)
from prelowd_hpc.discovery.additive.pde import AdditivePDE, Cross
from prelowd_hpc.discovery.additive.statistics import draw, typical_change
from prelowd_hpc.operators.method_context import MethodContext

log = logging.getLogger(__name__)

_POINTS, _LEAST_PAIRS = 2**16, 4
_ROUNDS, _ITERATIONS = 6, 12


class Tuning:
    def __init__(
        self, summed: AdditivePDE, start: MethodContext, device: torch.device, effort: float, cross_width: int
    ) -> None:
        self.model, self.seed, self.width = untied(summed), start.seed, cross_width
        self.cross = self.model.cross = _blank_cross(start.trajectories, self.model)
        steady = statistics.conserved(start.trajectories, summed.domain, self.cross.change)
        self.model.conserved = tuple(name for name in summed.conserved if name in steady)
        self.model.to(device)
        self.progress = Progress(self.model, start.checkpoint, BUDGET * effort, start.seed)
        self.trajectories = start.trajectories.to(device)
        count = max(_POINTS // self.trajectories[0, 0, 0].numel(), _LEAST_PAIRS)
        pairs = draw(self.trajectories, 2 * count, self.cross.change, start.seed)
        self.solver = Optimizer(self.model, pairs.at(slice(None, None, 2)), self.progress.spend)
        self.held = pairs.at(slice(min(1, len(pairs.before) - 1), None, 2))

    def run(self) -> AdditivePDE:
        self.progress.run([self.fit_coefficients, self.fit_network])
        return self.model.cpu().settled()

    def fit_coefficients(self) -> None:
        before, saved = self.solver.error(self.held), snapshot(self.model)
        if before < 10 * EXACT:
            return
        domain = self.model.domain
        predicted = torch.tensor([name in domain.predicted for name in domain.channels])[:, None]
        others = ~torch.eye(len(predicted), dtype=torch.bool).repeat(1, len(self.cross.pairs))
        self.cross.symbol.allow(predicted)
        self.cross.coupling.allow(predicted & others)
        for rate in self.model.each_rate:
            rate.symbol.allow(torch.tensor(True))
            rhs.admit(rate)
        error = self.solver.error(self.solver.pairs)
        for _ in range(_ROUNDS):
            earlier, error = error, self.solver.descend(_ITERATIONS)
            if error > CLEARLY * earlier or error < EXACT / 10 or self.progress.has_used(0.4):
                break
        if not self.progress.has_used(0.4) and self.solver.prune(0.05):
            self.solver.descend(_ITERATIONS)
        self._keep_if_below(before, saved, "The coefficients")

    def fit_network(self) -> None:
        before, saved = self.solver.error(self.held), snapshot(self.model)
        has_several_pairs = len(self.trajectories) * (self.trajectories.shape[1] - 1) > 1
        if before > CLOSE and self.width and has_several_pairs:
            self.cross.set_network(self.width)
            self.model.to(self.trajectories.device)
            Networks(self.model, self.trajectories, self.cross.change, self.progress, self.seed, self.held).train()
            self._keep_if_below(0.95 * before, saved, "The networks")

    def _keep_if_below(self, bound: float, saved: Snapshot, what: str) -> None:
        error = self.solver.error(self.held)
        log.info("%s leave %.3g of the change, and had to get under %.3g.", what, error, bound)
        if not error < bound:
            restore(self.model, saved)


def _blank_cross(trajectories: Tensor, model: AdditivePDE) -> Cross:
    cross, domain = Cross(model.domain, 0), model.domain
    shift, scale = statistics.units(trajectories, domain)
    typical, growing, _ = statistics.wavenumbers(trajectories, domain, scale)
    cross.shift, cross.scale, cross.change = shift, scale, typical_change(trajectories, domain)
    cross.wavenumber, cross.growing_below = torch.tensor(typical), torch.tensor(growing)
    return cross
