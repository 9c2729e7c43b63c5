"""The truncated discrete Fourier transform (DFT) of one axis as real matrices, and the weights that mix its modes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from prelowd_hpc.errors import InputError


class TruncatedDFT(NamedTuple):
    """The forward (`analysis`) and inverse (`synthesis`) matrices of the DFT, for the lowest modes.

    Coefficients are ordered (mode, real or imaginary part). The forward matrix holds the factor 1 / points, which keeps
    them within the range of fp16.
    """

    analysis: Tensor  # (2 * modes, points)
    synthesis: Tensor  # (points, 2 * modes)


def mode_weights(width: int, modes: int) -> nn.Parameter:
    """The weights of a spectral convolution: a random complex matrix for each mode, as real (in, out, modes, 2)."""
    weight = nn.Parameter(torch.empty(width, width, modes, 2))
    if not weight.is_meta:  # drawing on the meta device would import the compiler, which takes seconds
        nn.init.xavier_normal_(weight)
    return weight


def check_modes(period: int, modes: int, points: int) -> None:
    """Raise an InputError if an axis of `points`, padded to `period` points, cannot hold this many Fourier modes."""
    if modes > period // 2 + 1:
        raise InputError(
            f"The model has {modes} modes, but an axis of {points} points holds at most {period // 2 + 1}. "
            f"Use a grid of at least {(2 * modes - 2) * points // period} points on every axis."
        )


def truncated_dft(points: int, modes: int, like: Tensor, mirrored: bool = False) -> TruncatedDFT:
    """The first rows of `rfft` and the first columns of `irfft`, as real matrices.

    The points lie at cell centres. That shifts each mode's phase, which cancels between the two matrices.

    Args:
        points: The number of points along the axis.
        modes: How many to keep, from wavenumber 0.
        like: Gives the type and the device.
        mirrored: If so, the period is twice the axis and starts at its wall: the cosine and the sine transform.

    Returns:
        `analysis`, (2 * modes, points), and `synthesis`, (points, 2 * modes).
    """
    period = 2 * points if mirrored else points
    check_modes(period, modes, points)
    mode, point = torch.arange(modes, device=like.device)[:, None], torch.arange(points, device=like.device)
    paired = (mode > 0) & (2 * mode != period)  # modes 0 and Nyquist are their own conjugates
    angle = (mode * (2 * point + 1) % (2 * period)).double() * math.pi / period
    waves = torch.stack([angle.cos(), -angle.sin()], dim=1)
    synthesis = (waves * (1 + paired[:, :, None])).flatten(0, 1).T.contiguous()
    return TruncatedDFT((waves.flatten(0, 1) / points).to(like.dtype), synthesis.to(like.dtype))


def inverse_real_fft(spectrum: Tensor, sizes: Sequence[int], axes: Sequence[int]) -> Tensor:
    """`irfftn` as a CPU computes it, also for a spectrum that is not Hermitian, where cuFFT's result is undefined.

    Args:
        spectrum: Complex, in the layout of `rfftn` along `axes`.
        sizes: The points along each of those axes.
        axes: The axes to transform. Along the last, the imaginary parts of modes 0 and Nyquist are dropped.

    Returns:
        The real values, with `sizes` along `axes`.
    """
    *others, last = (axis % spectrum.ndim for axis in axes)
    lines = torch.fft.ifftn(spectrum, dim=others) if others else spectrum
    mode = torch.arange(lines.shape[last], device=lines.device).view(-1, *[1] * (lines.ndim - last - 1))
    return torch.fft.irfft(torch.complex(lines.real, lines.imag * (2 * mode % sizes[-1] != 0)), sizes[-1], last)


def by_line(z: Tensor, shape: Sequence[int], axis: int) -> Tensor:
    """Reshape hidden features so that a matrix product acts along one axis of the grid. No data is copied.

    Args:
        z: (batch * points, width).
        shape: (batch, *grid).
        axis: The axis of the grid, from 0.

    Returns:
        (batch * prod(grid[:axis]), grid[axis], prod(grid[axis + 1 :]) * width).
    """
    return z.view(math.prod(shape[: axis + 1]), shape[axis + 1], -1)


class _MixingBlocks(torch.autograd.Function):
    """`mixing_blocks` with its own backward pass, since autograd's would copy the blocks several times."""

    generate_vmap_rule = True

    @staticmethod
    def forward(weight: Tensor) -> Tensor:
        inputs, outputs, modes, _ = weight.shape
        real, imaginary = weight.reshape(inputs * outputs, -1).T.contiguous().view(modes, 2, inputs, outputs).unbind(1)
        blocks = weight.new_empty(modes, 2, inputs, 2, outputs)
        blocks[:, 0, :, 0] = real
        blocks[:, 0, :, 1] = imaginary
        blocks[:, 1, :, 0] = -imaginary
        blocks[:, 1, :, 1] = real
        return blocks.view(modes, 2 * inputs, 2 * outputs)

    @staticmethod
    def setup_context(ctx: object, inputs: object, output: object) -> None:
        """The map is linear, so there is nothing to save."""

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> Tensor:
        modes, inputs, outputs = gradient.shape[0], gradient.shape[1] // 2, gradient.shape[2] // 2
        parts = gradient.reshape(modes, 2, inputs, 2, outputs)
        planes = torch.stack([parts[:, 0, :, 0] + parts[:, 1, :, 1], parts[:, 0, :, 1] - parts[:, 1, :, 0]], dim=1)
        return planes.view(2 * modes, -1).T.contiguous().view(inputs, outputs, modes, 2)


def mixing_blocks(weight: Tensor) -> Tensor:
    """Write complex weights, (in, out, modes, 2), as real matrices [[Re, Im], [-Im, Re]], (modes, 2 in, 2 out)."""
    if torch.compiler.is_compiling():  # the compiler fuses the copies, and cannot trace such a function under vmap
        real, imaginary = weight.permute(3, 2, 0, 1)
        return torch.cat([torch.cat([real, imaginary], 2), torch.cat([-imaginary, real], 2)], 1)
    return _MixingBlocks.apply(weight)
