"""A convolutional ResNet: z = z + conv(gelu(conv(z))), over three points per axis, on a periodic grid.

It sees two points per layer to each side, so it suits only the grid spacing that it was trained on.
"""

import torch
from torch import Tensor, nn

from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.operators.fast_paths import is_traced

PRELOWD = {"settings": ["width", "layers"], "continued": True}


class _Conv3d(nn.Conv3d):
    """A 3D convolution that splits a batch of one small cube in two. Torch would skip oneDNN, at ten times the time."""

    def forward(self, x: Tensor) -> Tensor:
        if is_traced(x) or not (x.is_cpu and len(x) == 1 and x.shape[2] % 2 == 0 and self.padding_mode == "circular"):
            return super().forward(x)
        around, half = nn.functional.pad(x, [1] * 6, "circular"), x.shape[2] // 2
        halves = torch.cat([around[:, :, : half + 2], around[:, :, half:]])
        return torch.cat(nn.functional.conv3d(halves, self.weight, self.bias).split(1), 2)


def _convolution(dims: int, inputs: int, outputs: int, size: int) -> nn.Module:
    kind = (nn.Conv1d, nn.Conv2d, _Conv3d)[dims - 1]
    return kind(inputs, outputs, size, padding=size // 2, padding_mode="circular" if size > 1 else "zeros")


class ResidualBlock(nn.Module):
    """z + conv(gelu(conv(z))) on (batch, width, *grid), with periodic three-point stencils (He et al., 2016)."""

    def __init__(self, dims: int, width: int) -> None:
        super().__init__()
        self.first, self.second = (_convolution(dims, width, width, 3) for _ in range(2))

    def forward(self, z: Tensor) -> Tensor:
        return z + self.second(nn.functional.gelu(self.first(z)))


class ResNet(nn.Module):
    """Maps (batch, channels, *grid) to the same shape: a lifting layer, `layers` residual blocks, and a readout."""

    def __init__(self, dims: int, channels: int, width: int, layers: int) -> None:
        super().__init__()
        self.lift = _convolution(dims, channels, width, 1)
        self.blocks = nn.Sequential(*(ResidualBlock(dims, width) for _ in range(layers)))
        self.readout = _convolution(dims, width, channels, 1)

    def forward(self, u: Tensor) -> Tensor:
        return self.readout(self.blocks(self.lift(u)))


def build(domain: Domain, *, width: int, layers: int) -> ResNet:
    """Build a ResNet for `domain`, with `layers` residual blocks of `width` channels."""
    return ResNet(domain.dims, len(domain.channels), width, layers)


def groups(model: ResNet) -> list[tuple[object, object]]:
    """Each block's first and second convolution, which fine-tuning may freeze apart."""
    return [(block.first, block.second) for block in model.blocks]


def transfer(source: ResNet, target: ResNet) -> None:
    """Copy the weights to a ResNet of more dimensions, in place, extending each stencil by `_with_another_axis`."""
    for old, new in zip(source.parameters(), target.parameters(), strict=True):
        kernel: Tensor = old
        while kernel.ndim < new.ndim:
            kernel = _with_another_axis(kernel)
        new.copy_(kernel)


def _with_another_axis(kernel: Tensor) -> Tensor:
    """Extend a convolution kernel by one axis, which gets the first axis's stencil less its sum.

    So the output stays the same for a field that is constant along the new axis.
    """
    size, spatial = kernel.shape[-1], kernel.ndim - 2
    stencil = kernel.reshape(*kernel.shape[:3], -1).sum(3)
    wider = torch.zeros(*kernel.shape, size, dtype=kernel.dtype, device=kernel.device)
    wider[..., size // 2] = kernel
    line = wider.flatten(2, -2)[:, :, size**spatial // 2]  # through the centre
    line += stencil
    line[..., size // 2] -= stencil.sum(2)
    return wider
