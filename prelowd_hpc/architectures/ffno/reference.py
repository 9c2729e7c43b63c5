"""The FFNO as it is usually written, with FFTs and channels first: the oracle of tests and the benchmark's baseline."""

import torch
import torch.nn.functional as F
from torch import Tensor

from prelowd_hpc.operators.operator import Operator


def reference_forward(model: Operator, u: Tensor) -> Tensor:
    """Evaluate an FFNO by FFTs, as in Tran et al. (2023): z += ff2(relu(ff1(sum of the axes' spectral convolutions))).

    It maps `u`, (batch, channels, *grid), to the same shape. It neither normalises nor pads, so it equals `model(u)`
    for a periodic model that predicts the state, without scaling or imposed conservation.
    """
    weights, given = dict(model.named_parameters()), model.options

    def linear(name: str, x: Tensor) -> Tensor:
        return F.linear(x.movedim(1, -1), weights[f"{name}.weight"], weights[f"{name}.bias"]).movedim(-1, 1)

    z = linear("lift", u)
    for i in range(given["layers"]):
        terms = [
            _spectral_convolution(z, weights[f"layers.{i}.fourier.{0 if given['share_axes'] else axis}"], axis + 2)
            for axis in range(model.domain.dims)
        ]
        branch = linear(f"layers.{i}.ff2", linear(f"layers.{i}.ff1", sum(terms[1:], terms[0])).relu())
        z = z + branch
    return linear("readout", z if given["readout"] == "residual" else branch)


def _spectral_convolution(z: Tensor, weight: Tensor, dim: int) -> Tensor:
    """Multiply the lowest Fourier modes of `z` along the tensor dimension `dim` by `weight`, and drop the others.

    `z` and the result are (batch, width, *grid). `weight` is a complex matrix per mode, as real (in, out, modes, 2).
    """
    modes = weight.shape[2]
    grid = "xyzw"[: z.ndim - 2]
    kept = (slice(None),) * dim + (slice(modes),)
    spectrum = torch.fft.rfft(z, dim=dim)
    mixed = torch.zeros_like(spectrum)
    mixed[kept] = torch.einsum(f"bi{grid},io{grid[dim - 2]}->bo{grid}", spectrum[kept], torch.view_as_complex(weight))
    for own_conjugate in (0, *[modes - 1] * (2 * modes - 2 == z.shape[dim])):  # cuFFT needs these to be real
        mixed.imag.select(dim, own_conjugate).zero_()
    return torch.fft.irfft(mixed, n=z.shape[dim], dim=dim)
