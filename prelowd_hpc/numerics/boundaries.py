"""Continuing a field beyond its boundaries to a periodic one."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from prelowd_hpc.numerics.domain import Domain


def per_channel(values: Tensor, u: Tensor) -> Tensor:
    return values.view(-1, *[1] * (u.ndim - 2))


class BoundaryPadding(nn.Module):
    """At a wall or a fixed value the mirror image is appended, which is exact on cell centres. Where the domain is
    open, a bridge leads from the last value back to the first. Without `mirrors` the first is left to the network.
    """

    signs: Tensor  # (axes, channels)
    ends: Tensor  # (axes, 2, channels): the fixed values

    def __init__(self, domain: Domain, mirrors: bool) -> None:
        super().__init__()
        self.domain, self.has_ramp = domain if mirrors else domain.unmirrored(), bool(domain.fixed_values)
        self.fixed = [axis for axis, kind in enumerate(domain.boundaries) if kind == "fixed"]
        ends = torch.zeros(domain.dims, 2, len(domain.channels), device="cpu")
        for axis, name, *values in domain.fixed_values:
            ends[axis, :, domain.channels.index(name)] = torch.tensor(values, device="cpu")
        signs = torch.tensor(
            [domain.reflection_signs(axis) for axis in range(domain.dims)], dtype=ends.dtype, device="cpu"
        )
        self.register_buffer("signs", signs, persistent=False)
        self.register_buffer("ends", ends, persistent=False)

    def ramp(self, u: Tensor) -> Tensor | float:
        """What to subtract so that fixed values become zero. It is exact if one axis is fixed, or all values agree."""
        total: Tensor | float = 0.0
        for axis in self.fixed if self.has_ramp else ():
            low, high = per_channel(self.ends[axis, 0], u), per_channel(self.ends[axis, 1], u)
            points = u.shape[axis + 2]
            total = total + (low + (high - low) * (_steps(points, axis, u) + 0.5) / points) / len(self.fixed)
        return total

    def forward(self, x: Tensor) -> Tensor:
        return pad_to_periodic(x, self.domain, self.signs)


def pad_to_periodic(x: Tensor, domain: Domain, signs: Tensor) -> Tensor:
    """`signs` is (axes, channels)."""
    for axis, (kind, period) in enumerate(zip(domain.boundaries, domain.padded_shape(x.shape[2:]))):  # noqa: B905
        dim, points = axis + 2, x.shape[axis + 2]
        if kind == "open":
            first, last = x.narrow(dim, 0, 1), x.narrow(dim, points - 1, 1)
            angle = (_steps(period - points, axis, x) + 1) * (torch.pi / (period - points + 1))
            x = torch.cat([x, last + (first - last) * (1 - angle.cos()) / 2], dim)
        elif kind != "periodic":
            x = torch.cat([x, x.flip(dim) * per_channel(signs[axis], x)], dim)
    return x


def crop(y: Tensor, grid: Sequence[int]) -> Tensor:
    for axis, points in enumerate(grid):
        y = y.narrow(axis + 2, 0, points)
    return y


def _steps(count: int, axis: int, like: Tensor) -> Tensor:
    """0, 1, 2, ... along a grid axis."""
    return torch.arange(count, dtype=like.dtype, device=like.device).view(-1, *[1] * (like.ndim - 3 - axis))
