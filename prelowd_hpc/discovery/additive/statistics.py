"""Statistics of trajectories, and the pairs of snapshots that a fit draws from them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from prelowd_hpc.discovery.additive.rhs import AxisRHS, RHSConfig
from prelowd_hpc.numerics.boundaries import BoundaryPadding, per_channel
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.numerics.spectral import SpectralGrid
from prelowd_hpc.operators.scaling import max_over_components, moments

_QUIET = 0.1  # of the usual change: a pair with less counts as having about this much
WORST = 1e3  # the error of a prediction that is not finite


class Pairs(NamedTuple):
    before: Tensor
    after: Tensor
    weights: Tensor  # (pairs, channels, 1, ...)
    indices: Tensor  # among all the pairs of the trajectories that they were drawn from

    def residuals(self, step: Callable[[Tensor], Tensor]) -> Tensor:
        return ((step(self.before) - self.after) * self.weights).flatten(1)

    @torch.no_grad()
    def error(self, step: Callable[[Tensor], Tensor]) -> float:
        return self.residuals(step).square().mean(1).sqrt().nan_to_num(WORST, WORST).clamp_max(WORST).mean().item()

    def at(self, rows: Tensor | slice) -> "Pairs":
        return Pairs(*(values[rows] for values in self))


def typical_change(trajectories: Tensor, domain: Domain) -> Tensor:
    """By channel. It is zero for those that are not predicted, and for others that never change well above rounding."""
    mean, variance = moments(one[1:] - one[:-1] for one in trajectories)
    change = max_over_components((variance + mean**2).sqrt(), domain).float()
    size = trajectories[:, 0].abs().transpose(0, 1).flatten(1).amax(1)
    predicted = torch.tensor([name in domain.predicted for name in domain.channels])
    return torch.where(change > 1e-6 * size, change, _QUIET * size.where(size > 0, 1)) * predicted


def draw(
    trajectories: Tensor, count: int, change: Tensor, seed: int, ahead: int = 1, without: Pairs | None = None
) -> Pairs:
    """Without repeats, and more often where more happens. `after` is `ahead` snapshots later.

    The pairs `without`, of an earlier draw from the same trajectories, are never drawn.
    """
    inverse = per_channel(torch.where(change > 0, 1 / change, 0), trajectories[0])
    sizes = torch.stack([((u[ahead:] - u[:-ahead]) * inverse).flatten(1).square().mean(1).sqrt() for u in trajectories])
    odds, generator = sizes.flatten().sqrt() + 1e-12, torch.Generator().manual_seed(seed)
    if without is not None:
        odds[without.indices] = 0
    picked = torch.multinomial(odds.cpu(), min(count, int(odds.count_nonzero())), generator=generator)
    row, time, size = picked // sizes.shape[1], picked % sizes.shape[1], sizes.flatten()[picked]
    unit = (size + _QUIET * size.mean()).clamp_min(1e-3).view(-1, *[1] * inverse.ndim)
    return Pairs(
        trajectories[row, time], trajectories[row, time + ahead], inverse / unit, picked.to(trajectories.device)
    )


_DRIFT = 1e-4  # of the typical change, up to which a mean counts as constant
_FLAT, _FAINT = 1e-5, 0.03  # spans that show nothing: of a channel's scale, and of its vector's widest component
_PRESENT = 1e-4  # of the strongest wave's energy at the end, from which a wave may be one that grows
_EMPTY = 1e-11  # and at any time, below which there is only rounding


def conserved(trajectories: Tensor, domain: Domain, change: Tensor) -> tuple[str, ...]:
    """The channels whose sums stay constant. A wall pushes on the normal component, whose mirror image cancels it."""
    if {"open", "fixed"} & set(domain.boundaries):
        return ()
    drift = trajectories.flatten(3).mean(3, dtype=torch.float64).diff(dim=1).square().mean((0, 1)).sqrt()
    rounding = 2e-7 * trajectories[:, 0].flatten(2).abs().amax((0, 2))
    even = torch.tensor([domain.reflection_signs(axis) for axis in range(domain.dims)]).amin(0) > 0
    steady = dict(zip(domain.channels, (even & (drift <= _DRIFT * change + rounding)).tolist(), strict=True))
    return tuple(name for name in domain.predicted if steady[name])


def silent(spans: Tensor, domain: Domain) -> tuple[str, ...]:
    """The channels that hardly vary. `spans` are their ranges over their scales."""
    widest = [spans[domain.indices(domain.vector_of(name))].max() for name in domain.channels]
    rows = zip(domain.channels, spans, widest, strict=True)
    return tuple(name for name, span, most in rows if span < _FLAT + _FAINT * most)


def mirrored(u: Tensor, domain: Domain) -> Tensor:
    """Of (..., channels, points). A vector's component along the line changes its sign."""
    along = {vector[0] for vector in domain.vectors}
    return u.flip(-1) * u.new_tensor([-1.0 if name in along else 1.0 for name in domain.channels])[:, None]


def units(trajectories: Tensor, domain: Domain) -> tuple[Tensor, Tensor]:
    """Each channel's shift and scale. A vector's components share a scale, and are not shifted."""
    mean, variance = moments(trajectories)
    shift = mean * torch.tensor([not any(name in vector for vector in domain.vectors) for name in domain.channels])
    scale = max_over_components((variance + (mean - shift) ** 2).sqrt(), domain)
    return shift.float(), torch.where(scale > 1e-6 * shift.abs(), scale, shift.abs().clamp_min(1)).float()


def blank_rate(lines: Tensor, domain: Domain, degree: int, conserve: bool) -> tuple[AxisRHS, float]:
    """A rate of zero in units that suit the lines, and the highest wavenumber that they hold."""
    change = typical_change(lines, domain)
    kept = conserved(lines, domain, change) if conserve else ()
    rate = AxisRHS(RHSConfig(domain.channels, domain.static, domain.parameters, degree, kept))
    for buffer, values in zip((rate.shift, rate.scale, rate.change), (*units(lines, domain), change), strict=True):
        buffer.copy_(values)
    rate.reach.copy_(torch.stack([lines.amin((0, 1, 3)), lines.amax((0, 1, 3))]))
    rate.form = rate.form.but(silent=silent((rate.reach[1] - rate.reach[0]) / rate.scale, domain))
    typical, growing, highest = wavenumbers(lines, domain, rate.scale)
    rate.wavenumber.fill_(typical)
    rate.growing_below.fill_(growing)
    return rate, highest


def wavenumbers(trajectories: Tensor, domain: Domain, scale: Tensor) -> tuple[float, float, float]:
    """A typical one, the highest that is still strong at the end, and the highest that is there at all."""
    waves = SpectralGrid(BoundaryPadding(domain, mirrors=True), trajectories[0])
    k = waves.size.flatten()[1:]

    def energy(u: Tensor) -> Tensor:
        modes = waves.modes((u - waves.ramp) / per_channel(scale, u))[:, domain.indices(domain.predicted)]
        return modes.abs().double().square().sum((0, 1)).flatten()[1:] + 1e-30

    always, last = torch.stack([energy(one) for one in trajectories]).sum(0), energy(trajectories[:, -1])
    growing, highest = (k[one >= share * one.max()].max().item() for one, share in ((last, _PRESENT), (always, _EMPTY)))
    return ((always * k**2).sum() / always.sum()).sqrt().item(), growing * (1 + 1e-6), highest
