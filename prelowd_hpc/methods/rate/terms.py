"""One rate at work along one axis of a field."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from prelowd_hpc.methods.rate.line import OFFSETS, Rate
from prelowd_hpc.methods.rate.polynomial import Polynomial
from prelowd_hpc.methods.rate.waves import Waves

_LONG_WAVE = 1e-6


@dataclass(frozen=True)
class Use:
    rate: int  # its place among the model's
    axis: int
    reacts: Sequence[float]  # its share of the reaction, for each of the rate's predicted channels
    spacings: Sequence[float]  # of each of the field's axes, over that of the lines
    time: float  # likewise

    @property
    def spacing(self) -> float:
        return self.spacings[self.axis]


class Tally:
    """One evaluation of all terms: the values that they share, and their sums before these are transformed."""

    def __init__(self, waves: Waves, modes: Tensor) -> None:
        self.waves, self.modes = waves, modes
        self._seen: dict[int, tuple[Tensor, Tensor]] = {}
        self._values: dict[int, tuple[Tensor | None, Tensor]] = {}
        self._sum: Tensor | None = None

    def seen(self, kept: Tensor | None) -> tuple[Tensor, Tensor]:
        """The modes that pass a filter, and their state."""
        if id(kept) not in self._seen:
            modes = self.modes if kept is None else self.modes * kept
            self._seen[id(kept)] = modes, self.waves.state(modes)
        return self._seen[id(kept)]

    def add_values(self, values: Tensor, kept: Tensor | None = None) -> None:
        earlier = self._values.get(id(kept))
        self._values[id(kept)] = kept, values if earlier is None else earlier[1] + values

    def add_modes(self, modes: Tensor) -> None:
        self._sum = modes if self._sum is None else self._sum + modes

    def total(self) -> Tensor:
        for kept, values in self._values.values():
            self.add_modes(self.waves.modes(values) if kept is None else self.waves.modes(values) * kept)
        return torch.zeros_like(self.modes) if self._sum is None else self._sum


class Term:
    """All that stays the same during a step is worked out once. `kept` is the filter of the polynomials."""

    def __init__(self, rate: Rate, use: Use, waves: Waves, u: Tensor, kept: Tensor | None) -> None:
        self.rate, self.use, self.waves, self.kept = rate, use, waves, kept
        form, domain = rate.form, waves.domain
        view = domain.places([domain.swapped(use.axis)[name] for name in form.channels])
        heard = u.new_tensor([name not in form.silent for name in form.channels])[:, None]
        picks = torch.eye(u.shape[1], dtype=u.dtype, device=u.device)[view] * heard
        self._scaled, self._shift = picks / rate.scale[:, None], -(rate.shift / rate.scale)[:, None] * heard
        self._fields, rows = rate.places(form.fields), rate.places(form.predicted)
        self._placed = picks[rows].T
        self._out = self._placed * (use.time * rate.change[rows])
        self._share = torch.tensor(use.reacts, dtype=u.dtype, device=u.device)
        self._k = waves.k[use.axis] / use.spacing
        self._cut = kept if form.cuts_rate else None
        given = rate.places(form.parameters)
        self._parameters = u.flatten(2)[..., 0] @ self._scaled[given].T + self._shift[given, 0]
        self._parts: list[Callable[[Tally], None]] = []
        if rate.reaction.columns and any(use.reacts):
            self._prepare_reaction()
        if rate.transport.columns:
            self._prepare_transport()
        if waves.edges.has_ramp and use.axis in waves.edges.fixed:
            self._prepare_ramp(u)
        if rate.along:
            self._prepare_networks(rate.along)

    def linear(self) -> Tensor:
        even, odd = self.rate.linear(self._k, self._parameters)
        symbol = self.use.time * (even + self.waves.odd(odd, self.use.axis))
        return torch.einsum("cr,br...->bc...", self._placed.to(symbol.dtype), symbol)

    def add_to(self, tally: Tally) -> None:
        for part in self._parts:
            part(tally)

    def _prepare_reaction(self) -> None:
        rate, inputs = self.rate, torch.cat([self._shift, self._scaled], 1)[self._fields]
        reaction = Polynomial(rate.reaction_terms, rate.reaction, self._parameters, inputs, self._out * self._share)
        self._parts.append(lambda tally: tally.add_values(reaction(tally.seen(self.kept)[1]), self._cut))

    def _prepare_transport(self) -> None:
        rate, waves, axis, rows = self.rate, self.waves, self.use.axis, self._out.shape[1]
        has_flux, has_drift = min(rate.transport.rows) < rows, max(rate.transport.rows) >= rows
        fields = len(self._fields)
        has_slopes = any(max(rate.transport_terms[column]) >= fields for column in rate.transport.columns)
        scaled, shift = self._scaled[self._fields], self._shift[self._fields]
        inputs = torch.block_diag(torch.cat([shift, scaled], 1), scaled)[:, : 1 + (1 + has_slopes) * scaled.shape[1]]
        outputs = torch.block_diag(self._out, self._out).unflatten(0, (2, -1))[1 - has_flux : 1 + has_drift]
        transport = Polynomial(rate.transport_terms, rate.transport, self._parameters, inputs, outputs.flatten(0, 1))
        derivative = waves.odd(rate.derivative(self._k) * self._resolved(), axis).to(waves.complex)
        divergence = derivative if self._cut is None else derivative * self._cut

        def add(tally: Tally) -> None:
            modes, state = tally.seen(self.kept)
            if has_slopes:
                ramp = waves.slope(axis, state) / (self.use.spacing * rate.wavenumber)
                state = torch.cat([state, waves.values(modes * derivative) + ramp], 1)
            parts = transport(state).split(modes.shape[1], 1)
            if has_flux:
                tally.add_modes(waves.modes(parts[0], axis) * divergence)
            if has_drift:
                tally.add_values(parts[-1], self._cut)

        self._parts.append(add)

    def _prepare_ramp(self, u: Tensor) -> None:
        """The symbol does not see the ramp between fixed values, yet its speed carries that along too."""
        slope, long = self.waves.slope(self.use.axis, u), self._k.new_full(self._k.ndim * [1], _LONG_WAVE)
        speeds = self.rate.linear(long, self._parameters)[1].to(u.dtype) / _LONG_WAVE
        drift = torch.einsum("cr,br...->bc...", self._placed, speeds) * slope * self.use.time / self.use.spacing
        self._parts.append(lambda tally: tally.add_values(drift.expand_as(u)))

    def _prepare_networks(self, along: nn.Module) -> None:
        """As in a finite-volume scheme, the flux at a face is one value's mean plus another's difference."""
        rate, waves, axis, k = self.rate, self.waves, self.use.axis, self._k
        form, resolved, rows = rate.form, self._resolved(), self._out.shape[1]
        moves = [((n * k).cos() - 1 + waves.odd((n * k).sin(), axis)) * resolved for n in OFFSETS]
        shifts = torch.stack(moves).to(waves.complex)[:, None, None]
        central = waves.odd(k.sin() * resolved / rate.wavenumber, axis).to(waves.complex)
        second = ((2 * k.cos() - 2) * resolved / rate.wavenumber).to(waves.real)
        unconserved = [row for row, name in enumerate(form.predicted) if name not in form.conserved]
        own = [form.fields.index(form.predicted[row]) for row in unconserved]
        to_slopes = (self._scaled[self._fields] / rate.wavenumber).T
        offsets = torch.tensor(OFFSETS, dtype=waves.real, device=k.device).view(-1, *[1] * (2 + len(waves.grid)))

        def add(tally: Tally) -> None:
            modes, state = tally.seen(None)
            z = state.movedim(1, -1) @ self._scaled.T + self._shift[:, 0]
            steps = waves.values((modes * shifts).flatten(0, 1)).unflatten(0, (len(OFFSETS), -1))
            steps = (steps + offsets * (waves.slope(axis, state) / self.use.spacing)).movedim(2, -1) @ to_slopes
            y = along(torch.cat([z, *steps], -1))
            mean, difference = ((part @ self._out.T).movedim(-1, 1) for part in y[..., : 2 * rows].split(rows, -1))
            tally.add_modes(waves.modes(mean, axis) * central + waves.modes(difference) * second)
            if rate.pointwise:
                left, right = steps[OFFSETS.index(-1)], steps[OFFSETS.index(1)]
                gates = y[..., 2 * rows :].unflatten(-1, (len(own), -1))
                rest = (gates[..., 1:] * (right - left).unsqueeze(-2)).sum(-1) + gates[..., 0] * (left + right)[
                    ..., own
                ]
                rest = rest + rate.pointwise(z) * self._share[unconserved] if any(self.use.reacts) else rest
                tally.add_values((rest @ self._out[:, unconserved].T).movedim(-1, 1))

        self._parts.append(add)

    def _resolved(self) -> Tensor:
        """The waves that the lines' grid could hold."""
        return self._k.abs() <= math.pi + 1e-9
