"""Pairs of snapshots to fit on or to judge by. An error is a share of the pair's change."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from prelowd_hpc.models.edges import per_channel
from prelowd_hpc.models.scales import by_vector, moments
from prelowd_hpc.specs.domain import Domain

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
    change = by_vector((variance + mean**2).sqrt(), domain).float()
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
