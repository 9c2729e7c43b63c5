"""The model: rates added up over the axes, and integrated over one snapshot's time."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from prelowd_hpc.methods.rate.cross import Cross
from prelowd_hpc.methods.rate.line import Rate
from prelowd_hpc.methods.rate.stepping import Modes, stepper
from prelowd_hpc.methods.rate.terms import Tally, Term, Use
from prelowd_hpc.methods.rate.waves import Waves
from prelowd_hpc.models.edges import Edges, per_channel
from prelowd_hpc.models.operator import Operator
from prelowd_hpc.models.shortcuts import Foldable, autocast
from prelowd_hpc.specs.domain import Domain

_VALUES_PER_CHANNEL = 24  # held at once by an evaluation of the rate


class Summed(Operator, Foldable):
    kind = "rate"

    def __init__(
        self,
        domain: Domain,
        rates: Sequence[Rate],
        uses: Sequence[Use],
        steps: tuple[int, int] | None = None,
        conserved: Sequence[str] = (),
        cross: Cross | None = None,
    ) -> None:
        """`steps` are the order and the number of the substeps, if not those of the first rate."""
        super().__init__(domain, {})
        self.rates, self.uses, self.cross = nn.ModuleList(rates), tuple(uses), cross
        self.steps, self.conserved, self.beyond = steps, tuple(conserved), Edges(domain, mirrors=True)

    @property
    def each_rate(self) -> list[Rate]:
        return [rate for rate in self.rates if isinstance(rate, Rate)]

    @property
    def scheme(self) -> tuple[int, int]:
        form = self.each_rate[0].form
        return self.steps or (form.order, form.substeps)

    def settled(self) -> "Summed":
        """With the `options` that rebuild it as it is now."""
        self.options = {
            "rates": [dataclasses.asdict(rate.form) for rate in self.each_rate],
            "uses": [dataclasses.asdict(use) for use in self.uses],
            "steps": self.steps,
            "conserved": self.conserved,
            "cross": None if self.cross is None else self.cross.width,
        }
        return self

    def forward(self, u: Tensor) -> Tensor:
        self.check_input(u)
        if u.shape[0] == 0:
            return self.forward_of_empty_batch(u)
        with autocast(u.device, None):
            return self.advance(u)

    def can_fold(self) -> bool:
        """With parameters, a step's factors differ from sample to sample."""
        return not self.domain.parameters

    def fold(self, *_: object) -> dict[torch.Size, tuple[Waves, Modes]]:
        """A place for the substep of each shape, which takes as long to set up as a few take to run."""
        return {}

    def _substep(self, x: Tensor) -> tuple[Waves, Modes]:
        keeps = self.held is not None and not torch.is_grad_enabled()
        if keeps and x.shape in self.held:
            return self.held[x.shape]
        waves, (order, substeps) = Waves(self.beyond, x), self.scheme
        found = waves, stepper(*self._parts(waves, x), order, 1 / substeps, waves.complex)
        return self.held.setdefault(x.shape, found) if keeps else found

    def advance(self, x: Tensor) -> Tensor:
        (waves, step), substeps = self._substep(x), self.scheme[1]
        v = waves.modes(x - waves.ramp)
        for count in range(substeps):
            # Whatever has crossed a boundary is taken back.
            v = step(v if self.domain.is_periodic or not count else waves.modes(waves.values(v)))
        return torch.where(per_channel(self.carried, x), x, waves.state(v)) if self.has_inputs else waves.state(v)

    def rate(self, u: Tensor) -> Tensor:
        """du/dt, per snapshot."""
        waves = Waves(self.beyond, u)
        (linear, rate), v = self._parts(waves, u), waves.modes(u - waves.ramp)
        return waves.values(linear.to(v.dtype) * v + rate(v))

    def _parts(self, waves: Waves, u: Tensor) -> tuple[Tensor, Modes]:
        rates, filters, terms = self.each_rate, dict[tuple[float, ...], Tensor | None](), []
        for use in self.uses:
            cutoff = rates[use.rate].form.cutoff
            limits = tuple(cutoff * spacing for spacing in use.spacings)
            if limits not in filters:
                filters[limits] = _passing(waves, limits) if cutoff < math.pi else None
            terms.append(Term(rates[use.rate], use, waves, u, filters[limits]))
        linear = sum((term.linear() for term in terms[1:]), terms[0].linear())
        linear = linear if self.cross is None else self.cross.with_mixed(linear, waves, u)
        changing = self._changing(waves, u)

        def rate(modes: Tensor) -> Tensor:
            tally = Tally(waves, modes)
            for term in terms:
                term.add_to(tally)
            if self.cross is not None:
                self.cross.add_to(tally, u)
            return tally.total() if changing is None else tally.total() * changing

        return linear, rate

    def _changing(self, waves: Waves, u: Tensor) -> Tensor | None:
        """All modes but the means that are conserved."""
        if not self.conserved:
            return None
        fixed = torch.tensor([name in self.conserved for name in self.domain.channels], device=u.device)
        return (1 - per_channel(fixed, u) * _passing(waves, [0.0] * self.domain.dims).real).to(waves.complex)

    def usual_values(self) -> tuple[Tensor, Tensor]:
        first, count = self.each_rate[0], len(self.domain.channels)
        return (first.shift, first.scale) if len(first.shift) == count else super().usual_values()

    def footprint(self, grid: Sequence[int], on_kernels: bool) -> int:
        widths = [rate.form.width for rate in self.each_rate]
        return (_VALUES_PER_CHANNEL * len(self.domain.channels) + max(widths)) * math.prod(self.period(grid))

    def period(self, grid: Sequence[int]) -> tuple[int, ...]:
        return self.domain.period(grid)

    @property
    def arguments(self) -> dict[str, Any]:
        return {"dims": self.domain.dims, "channels": len(self.domain.channels)} | self.options


def _passing(waves: Waves, limits: Sequence[float]) -> Tensor:
    below = [k.abs() <= limit + 1e-9 for k, limit in zip(waves.k, limits, strict=True)]
    return torch.stack(torch.broadcast_tensors(*below)).all(0).to(waves.complex)
