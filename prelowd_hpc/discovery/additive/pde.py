"""A PDE whose right-hand side is a sum over the axes, integrated over the time between two snapshots."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from prelowd_hpc.discovery.additive.rhs import OFFSETS, AxisRHS, Coefficients, Polynomial
from prelowd_hpc.errors import InputError
from prelowd_hpc.numerics.boundaries import BoundaryPadding, per_channel
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.numerics.etdrk import etdrk_stepper
from prelowd_hpc.numerics.spectral import SpectralGrid
from prelowd_hpc.operators.fast_paths import Foldable, autocast
from prelowd_hpc.operators.operator import Operator

Modes = Callable[[Tensor], Tensor]  # from Fourier coefficients to Fourier coefficients
_LONG_WAVE = 1e-6


@dataclass(frozen=True)
class AxisBinding:
    """The use of one `AxisRHS` along one axis of the target, with the ratios of their spacings and time steps."""

    rate: int  # its place among the model's
    axis: int
    reacts: Sequence[float]  # its share of the reaction, for each of the rate's predicted channels
    spacings: Sequence[float]  # of each of the field's axes, over that of the lines
    time: float  # likewise

    @property
    def spacing(self) -> float:
        return self.spacings[self.axis]


class TermSum:
    """One evaluation of all terms: the values that they share, and their sums before these are transformed."""

    def __init__(self, waves: SpectralGrid, modes: Tensor) -> None:
        self.waves, self.modes = waves, modes
        self._seen: dict[int, tuple[Tensor, Tensor]] = {}
        self._values: dict[int, tuple[Tensor | None, Tensor]] = {}
        self._sum: Tensor | None = None

    def seen(self, kept: Tensor | None) -> tuple[Tensor, Tensor]:
        """The Fourier coefficients after the dealiasing mask `kept`, and their values on the grid."""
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
    """An `AxisRHS` along one axis of a grid, with all that is constant during a step precomputed.

    `kept` is the dealiasing mask of the polynomials, or None.
    """

    def __init__(self, rate: AxisRHS, use: AxisBinding, waves: SpectralGrid, u: Tensor, kept: Tensor | None) -> None:
        self.rate, self.use, self.waves, self.kept = rate, use, waves, kept
        form, domain = rate.form, waves.domain
        view = domain.indices([domain.components_along(use.axis)[name] for name in form.channels])
        heard = u.new_tensor([name not in form.silent for name in form.channels])[:, None]
        picks = torch.eye(u.shape[1], dtype=u.dtype, device=u.device)[view] * heard
        self._scaled, self._shift = picks / rate.scale[:, None], -(rate.shift / rate.scale)[:, None] * heard
        self._fields, rows = rate.indices(form.fields), rate.indices(form.predicted)
        self._placed = picks[rows].T
        self._out = self._placed * (use.time * rate.change[rows])
        self._share = torch.tensor(use.reacts, dtype=u.dtype, device=u.device)
        self._k = waves.k[use.axis] / use.spacing
        self._cut = kept if form.cuts_rate else None
        given = rate.indices(form.parameters)
        self._parameters = u.flatten(2)[..., 0] @ self._scaled[given].T + self._shift[given, 0]
        self._parts: list[Callable[[TermSum], None]] = []
        if rate.reaction.columns and any(use.reacts):
            self._prepare_reaction()
        if rate.transport.columns:
            self._prepare_transport()
        if waves.padding.has_ramp and use.axis in waves.padding.fixed:
            self._prepare_ramp(u)
        if rate.along:
            self._prepare_networks(rate.along)

    def linear(self) -> Tensor:
        even, odd = self.rate.linear(self._k, self._parameters)
        symbol = self.use.time * (even + self.waves.odd(odd, self.use.axis))
        return torch.einsum("cr,br...->bc...", self._placed.to(symbol.dtype), symbol)

    def add_to(self, tally: TermSum) -> None:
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

        def add(tally: TermSum) -> None:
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
        """Add the advection of the ramp between the Dirichlet values, which the linear symbol does not act on."""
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

        def add(tally: TermSum) -> None:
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
        """A mask of the wavenumbers up to the Nyquist limit of the 1D data."""
        return self._k.abs() <= math.pi + 1e-9


_ORDERS = ((1, 1), (2, 1), (1, 2), (2, 2), (3, 1), (1, 3))  # of a derivative along two axes


class Cross(nn.Module):
    """The terms that couple the axes, which 1D data cannot show: mixed derivatives, and optionally a network."""

    shift: Tensor
    scale: Tensor
    change: Tensor  # zero for channels that are not predicted
    wavenumber: Tensor  # these two as in a Rate
    growing_below: Tensor

    def __init__(self, domain: Domain, width: int) -> None:
        super().__init__()
        count, self.pairs = len(domain.channels), list(itertools.combinations(range(domain.dims), 2))
        for name in ("shift", "scale", "change"):
            self.register_buffer(name, torch.ones(count))
        for name in ("wavenumber", "growing_below"):
            self.register_buffer(name, torch.ones(()))
        self._given = domain.indices(domain.parameters)
        self.symbol = Coefficients(len(self._given), count, len(self.pairs) * (len(_ORDERS) + 2))
        self.coupling = Coefficients(len(self._given), count, len(self.pairs) * count)  # u_xy in another's rate
        self.network: nn.Sequential | None = None
        self.domain, self.width = domain, 0
        self.set_network(width)

    def set_network(self, width: int) -> None:
        """Create a gated network of this width, or none for 0.

        Its inputs are each channel, its gradient, and the gradient of its inverse Laplacian.
        """
        count, self.width, self.network = len(self.domain.channels), width, None
        if width:
            last = nn.Linear(width, count, bias=False)
            nn.init.zeros_(last.weight)
            self.network = nn.Sequential(nn.Linear(count * (1 + 2 * self.domain.dims), 2 * width), _Gate(), last)

    def with_mixed(self, linear: Tensor, waves: SpectralGrid, u: Tensor) -> Tensor:
        """Add the symbol of the mixed derivatives to `linear`. Beyond `growing_below` they may not add growth."""
        if not self.symbol.columns:
            return linear
        exact = [[waves.odd(k, a) ** n if n % 2 else (1j * k) ** n for n in range(4)] for a, k in enumerate(waves.k)]
        central = [[waves.odd(k.sin(), a), 2 * k.cos() - 2 + 0j] for a, k in enumerate(waves.k)]
        basis = []
        for a, b in self.pairs:
            basis += [exact[a][m] * exact[b][n] / self.wavenumber ** (m + n) for m, n in _ORDERS]
            basis += [central[a][n] * central[b][n] / self.wavenumber ** (2 * n + 2) for n in range(2)]
        weights = (self.symbol(self._given_in(u)) * self.change[:, None] / self.scale[:, None]).to(torch.complex128)
        total = linear + torch.tensordot(weights, torch.stack(torch.broadcast_tensors(*basis)), 1)
        excess = (total.real - linear.real.clamp_min(0)).relu()
        return total - excess * (waves.size > self.growing_below)

    def add_to(self, tally: TermSum, u: Tensor) -> None:
        if not (self.coupling.columns or self.network):
            return
        waves, z = tally.waves, tally.modes / per_channel(self.scale, u)
        slopes = [waves.odd(k / self.wavenumber, axis).to(waves.complex) for axis, k in enumerate(waves.k)]
        if self.coupling.columns:
            mixed = torch.cat([waves.values(z * (slopes[a] * slopes[b])) for a, b in self.pairs], 1)
            weights = self.coupling(self._given_in(u)) * self.change[:, None]
            tally.add_values((weights @ mixed.flatten(2)).view_as(u))
        if self.network:
            squared = (waves.size / self.wavenumber) ** 2
            inverse = (1 / squared.where(squared > 0, torch.inf)).to(waves.real)
            state = (tally.seen(None)[1] - per_channel(self.shift, u)) / per_channel(self.scale, u)
            others = [waves.values(z * symbol) for slope in slopes for symbol in (slope, slope * inverse)]
            inputs = torch.cat([state, *others], 1).movedim(1, -1)
            tally.add_values((self.network(inputs) * self.change).movedim(-1, 1))

    def _given_in(self, u: Tensor) -> Tensor:
        return ((u.flatten(2)[..., 0] - self.shift) / self.scale)[:, self._given]


class _Gate(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, -1)
        return nn.functional.gelu(gate) * value


_VALUES_PER_CHANNEL = 24  # held at once by an evaluation of the rate


class AdditivePDE(Operator, Foldable):
    """A time stepper for u_t = the sum of 1D right-hand sides over the axes, plus any `Cross` terms, by ETDRK."""

    kind = "rate"

    def __init__(
        self,
        domain: Domain,
        rates: Sequence[AxisRHS],
        uses: Sequence[AxisBinding],
        steps: tuple[int, int] | None = None,
        conserved: Sequence[str] = (),
        cross: Cross | None = None,
    ) -> None:
        """`steps` are the order and the number of the substeps, if not those of the first rate."""
        super().__init__(domain, {})
        self.rates, self.uses, self.cross = nn.ModuleList(rates), tuple(uses), cross
        self.steps, self.conserved, self.beyond = steps, tuple(conserved), BoundaryPadding(domain, mirrors=True)

    @property
    def each_rate(self) -> list[AxisRHS]:
        return [rate for rate in self.rates if isinstance(rate, AxisRHS)]

    @property
    def scheme(self) -> tuple[int, int]:
        """The order of ETDRK, and the number of substeps per snapshot."""
        form = self.each_rate[0].form
        return self.steps or (form.order, form.substeps)

    def equation(self) -> NoReturn:
        raise InputError("This model was fitted by release 0.1.0, which kept no equation. Fit it again to see one.")

    def settled(self) -> "AdditivePDE":
        """Store the `options` that rebuild the model as it is now, and return it."""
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

    def _adapted(self, domain: Domain, spacings: Sequence[float], time: float) -> "AdditivePDE | None":
        from prelowd_hpc.discovery.additive.lifting import adapted  # which builds on this module

        return adapted(self, domain, spacings, time)

    def can_fold(self) -> bool:
        """Whether a step can be reused. With parameters, its factors differ from sample to sample."""
        return not self.domain.parameters

    def fold(self, *_: object) -> dict[torch.Size, tuple[SpectralGrid, Modes]]:
        """Return an empty cache of ETDRK steps by input shape. Setting one up costs as much as a few substeps."""
        return {}

    def _substep(self, x: Tensor) -> tuple[SpectralGrid, Modes]:
        keeps = self.held is not None and not torch.is_grad_enabled()
        if keeps and x.shape in self.held:
            return self.held[x.shape]
        waves, (order, substeps) = SpectralGrid(self.beyond, x), self.scheme
        found = (
            waves,
            etdrk_stepper(*self._parts(waves, x), order, 1 / substeps, torch, lambda one: one.to(waves.complex)),
        )
        return self.held.setdefault(x.shape, found) if keeps else found

    def advance(self, x: Tensor) -> Tensor:
        (waves, step), substeps = self._substep(x), self.scheme[1]
        v = waves.modes(x - waves.ramp)
        for count in range(substeps):
            # Whatever has crossed a boundary is taken back.
            v = step(v if self.domain.is_periodic or not count else waves.modes(waves.values(v)))
        return torch.where(per_channel(self.carried, x), x, waves.state(v)) if self.has_inputs else waves.state(v)

    def rate(self, u: Tensor) -> Tensor:
        """The right-hand side du/dt per snapshot, shaped like `u`, (batch, channels, *grid)."""
        waves = SpectralGrid(self.beyond, u)
        (linear, rate), v = self._parts(waves, u), waves.modes(u - waves.ramp)
        return waves.values(linear.to(v.dtype) * v + rate(v))

    def _parts(self, waves: SpectralGrid, u: Tensor) -> tuple[Tensor, Modes]:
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
            tally = TermSum(waves, modes)
            for term in terms:
                term.add_to(tally)
            if self.cross is not None:
                self.cross.add_to(tally, u)
            return tally.total() if changing is None else tally.total() * changing

        return linear, rate

    def _changing(self, waves: SpectralGrid, u: Tensor) -> Tensor | None:
        """A mask that removes the mean of each conserved channel's right-hand side, or None if none is conserved."""
        if not self.conserved:
            return None
        fixed = torch.tensor([name in self.conserved for name in self.domain.channels], device=u.device)
        return (1 - per_channel(fixed, u) * _passing(waves, [0.0] * self.domain.dims).real).to(waves.complex)

    def usual_values(self) -> tuple[Tensor, Tensor]:
        first, count = self.each_rate[0], len(self.domain.channels)
        return (first.shift, first.scale) if len(first.shift) == count else super().usual_values()

    def footprint(self, grid: Sequence[int], on_kernels: bool) -> int:
        widths = [rate.form.width for rate in self.each_rate]
        return (_VALUES_PER_CHANNEL * len(self.domain.channels) + max(widths)) * math.prod(self.padded_shape(grid))

    def padded_shape(self, grid: Sequence[int]) -> tuple[int, ...]:
        return self.domain.padded_shape(grid)

    @property
    def arguments(self) -> dict[str, Any]:
        return {"dims": self.domain.dims, "channels": len(self.domain.channels)} | self.options


def _passing(waves: SpectralGrid, limits: Sequence[float]) -> Tensor:
    below = [k.abs() <= limit + 1e-9 for k, limit in zip(waves.k, limits, strict=True)]
    return torch.stack(torch.broadcast_tensors(*below)).all(0).to(waves.complex)
