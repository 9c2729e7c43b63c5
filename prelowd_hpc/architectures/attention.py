"""A factorized axial-attention operator. Each point attends along one axis at a time, with one set of queries and keys:

    A_a = softmax(q k / sqrt(size) + kappa cos(2 pi (x_a - x'_a - shift)))
    z = z + sum over axes a of out_a(A_a v - v)
    z = z + ff(z)

The softmax is a quadrature and the position term a function on the circle, so the weights suit any grid. An axis along
which the field is constant adds nothing, so on such fields a transferred model is exactly its source.
"""

import math
import re

import torch
from torch import Tensor, nn

from prelowd_hpc.errors import InputError
from prelowd_hpc.numerics.domain import Domain

PRELOWD = {"settings": ["width", "layers", "share_axes"], "continued": True}

_REACH = (0.02, 0.1)  # of the narrowest and the widest head at the start, as a share of the axis


class AxialAttention(nn.Module):
    """Multi-head attention along each axis (Ho et al., 2019), with a learned periodic bias by distance.

    `axes` is the number of output projections: one for each axis, or 1 if the axes share it.
    """

    def __init__(self, width: int, heads: int, axes: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(axes))
        self.log_reach = nn.Parameter(torch.linspace(math.log(_REACH[0]), math.log(_REACH[1]), heads))
        # In units of the reach. Heads look to either side in turn, so that transport is easy to learn.
        self.shift = nn.Parameter(torch.tensor([0.5 * (-1) ** head for head in range(heads)]))

    def forward(self, z: Tensor) -> Tensor:
        """Map hidden features, (batch, *grid, width), to the sum of their attention updates along each axis."""
        qkv = self.qkv(z).unflatten(-1, (3, self.shift.shape[0], -1))
        terms = [self._along(qkv, dim).flatten(-2) for dim in range(1, z.ndim - 1)]
        if len(self.out) == 1:
            return self.out[0](sum(terms[1:], terms[0]))
        return torch.stack([out(term) for out, term in zip(self.out, terms, strict=True)]).sum(0)

    def _along(self, qkv: Tensor, dim: int) -> Tensor:
        q, k, v = qkv.movedim(dim, -2).unbind(-4)  # (batch, *other axes, heads, points, size)
        x = torch.arange(q.shape[-2], device=q.device, dtype=self.shift.dtype) / q.shape[-2]
        reach, shift = self.log_reach.exp()[:, None, None], self.shift[:, None, None]
        position = ((2 * math.pi * (x[:, None] - x - shift * reach)).cos() - 1) / (2 * math.pi * reach) ** 2
        # Weights below exp(-30) count for nothing, and a CPU is very slow on numbers that are almost zero.
        weights = (q / math.sqrt(q.shape[-1]) @ k.mT + position.clamp_min(-30)).softmax(-1)
        return (weights @ v - v).movedim(-2, dim)


class AxialAttentionBlock(nn.Module):
    """Residual attention, then a residual feed-forward network, on (batch, *grid, width)."""

    def __init__(self, width: int, heads: int, axes: int) -> None:
        super().__init__()
        self.attention = AxialAttention(width, heads, axes)
        self.ff = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, z: Tensor) -> Tensor:
        z = z + self.attention(z)
        return z + self.ff(z)


class AxialOperator(nn.Module):
    """Maps (batch, channels, *grid) to the same shape: a lifting layer, `layers` blocks, and a readout."""

    def __init__(self, channels: int, width: int, layers: int, heads: int, axes: int) -> None:
        super().__init__()
        self.lift = nn.Linear(channels, width)
        self.blocks = nn.Sequential(*(AxialAttentionBlock(width, heads, axes) for _ in range(layers)))
        self.readout = nn.Linear(width, channels)

    def forward(self, u: Tensor) -> Tensor:
        return self.readout(self.blocks(self.lift(u.movedim(1, -1)))).movedim(-1, 1)


def build(domain: Domain, *, width: int, layers: int, share_axes: bool, heads: int = 2) -> AxialOperator:
    """Build the operator for `domain`, with `layers` blocks of `width` hidden channels, split among `heads`."""
    if not isinstance(heads, int) or heads < 1 or width % heads:
        raise InputError(f"model.options.heads is {heads!r}. Give a whole number that divides model.width, {width}.")
    return AxialOperator(len(domain.channels), width, layers, heads, 1 if share_axes else domain.dims)


def groups(model: AxialOperator) -> list[tuple[object, object]]:
    """Each block's attention and its feed-forward network, which fine-tuning may freeze apart."""
    return [(block.attention, block.ff) for block in model.blocks]


def transfer(source: AxialOperator, target: AxialOperator) -> None:
    """Copy the weights to more dimensions. A new axis starts with the first axis's output projection."""
    weights = source.state_dict()
    for name, weight in target.named_parameters():
        weight.copy_(weights[name if name in weights else re.sub(r"\.out\.\d", ".out.0", name)])
