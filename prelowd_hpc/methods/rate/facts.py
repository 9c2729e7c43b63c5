"""What can be read off trajectories before anything is fitted: (samples, snapshots, channels, *grid)."""

import torch
from torch import Tensor

from prelowd_hpc.methods.rate.line import Form, Rate
from prelowd_hpc.methods.rate.pairs import typical_change
from prelowd_hpc.methods.rate.waves import Waves
from prelowd_hpc.models.edges import Edges, per_channel
from prelowd_hpc.models.scales import by_vector, moments
from prelowd_hpc.specs.domain import Domain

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
    even = torch.tensor([domain.signs(axis) for axis in range(domain.dims)]).amin(0) > 0
    steady = dict(zip(domain.channels, (even & (drift <= _DRIFT * change + rounding)).tolist(), strict=True))
    return tuple(name for name in domain.predicted if steady[name])


def silent(spans: Tensor, domain: Domain) -> tuple[str, ...]:
    """The channels that hardly vary. `spans` are their ranges over their scales."""
    widest = [spans[domain.places(domain.siblings(name))].max() for name in domain.channels]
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
    scale = by_vector((variance + (mean - shift) ** 2).sqrt(), domain)
    return shift.float(), torch.where(scale > 1e-6 * shift.abs(), scale, shift.abs().clamp_min(1)).float()


def blank_rate(lines: Tensor, domain: Domain, degree: int, conserve: bool) -> tuple[Rate, float]:
    """A rate of zero in units that suit the lines, and the highest wavenumber that they hold."""
    change = typical_change(lines, domain)
    kept = conserved(lines, domain, change) if conserve else ()
    rate = Rate(Form(domain.channels, domain.static, domain.parameters, degree, kept))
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
    waves = Waves(Edges(domain, mirrors=True), trajectories[0])
    k = waves.size.flatten()[1:]

    def energy(u: Tensor) -> Tensor:
        modes = waves.modes((u - waves.ramp) / per_channel(scale, u))[:, domain.places(domain.predicted)]
        return modes.abs().double().square().sum((0, 1)).flatten()[1:] + 1e-30

    always, last = torch.stack([energy(one) for one in trajectories]).sum(0), energy(trajectories[:, -1])
    growing, highest = (k[one >= share * one.max()].max().item() for one, share in ((last, _PRESENT), (always, _EMPTY)))
    return ((always * k**2).sum() / always.sum()).sqrt().item(), growing * (1 + 1e-6), highest
