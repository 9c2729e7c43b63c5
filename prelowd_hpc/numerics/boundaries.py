"""Boundary padding: extending a field beyond its boundaries to a periodic one, on which Fourier methods apply."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from prelowd_hpc.numerics.domain import Domain


def per_channel(values: Tensor, u: Tensor) -> Tensor:
    """Reshape `values`, (channels,), to broadcast against a field `u`, (batch, channels, *grid)."""
    return values.view(-1, *[1] * (u.ndim - 2))


class BoundaryPadding(nn.Module):
    """Pads a field to a periodic one that meets the domain's boundary conditions (the method of images).

    A wall (Neumann) or a Dirichlet boundary gets the field's even or odd mirror image, which is exact on cell centres.
    An open boundary gets a half cosine from the last value back to the first.

    Args:
        domain: Has the boundary conditions.
        mirrors: If False, only open axes are padded: the network treats walls and Dirichlet boundaries itself.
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
        """The linear profile between the Dirichlet values. Subtracting it from `u` makes those conditions homogeneous.

        That is exact if one axis has Dirichlet boundaries, or if all the values agree.

        Args:
            u: A field, (batch, channels, *grid). Only its shape, type and device are used.

        Returns:
            A tensor that broadcasts against `u`, or 0.0 if all the values are zero.
        """
        total: Tensor | float = 0.0
        for axis in self.fixed if self.has_ramp else ():
            low, high = per_channel(self.ends[axis, 0], u), per_channel(self.ends[axis, 1], u)
            points = u.shape[axis + 2]
            total = total + (low + (high - low) * (_steps(points, axis, u) + 0.5) / points) / len(self.fixed)
        return total

    def forward(self, x: Tensor) -> Tensor:
        """Pad (batch, channels, *grid), from which the ramp has been subtracted, to (batch, channels, *padded grid)."""
        return pad_to_periodic(x, self.domain, self.signs)


def pad_to_periodic(x: Tensor, domain: Domain, signs: Tensor) -> Tensor:
    """Append a mirror image or a smooth return to each axis that is not periodic.

    Args:
        x: A field with homogeneous boundary conditions, (batch, channels, *grid).
        domain: Has the kind of each axis's boundary.
        signs: 1 for an even mirror image and -1 for an odd one, (axes, channels).

    Returns:
        (batch, channels, *domain.padded_shape(grid)), which starts with `x` along every axis.
    """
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
    """Undo `pad_to_periodic`: keep the first `grid` points of (batch, channels, *padded grid)."""
    for axis, points in enumerate(grid):
        y = y.narrow(axis + 2, 0, points)
    return y


def _steps(count: int, axis: int, like: Tensor) -> Tensor:
    """The indices 0 to `count` - 1, shaped to broadcast along `axis` of a field `like`, (batch, channels, *grid)."""
    return torch.arange(count, dtype=like.dtype, device=like.device).view(-1, *[1] * (like.ndim - 3 - axis))
