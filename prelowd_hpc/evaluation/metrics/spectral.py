"""The nRMSE within each of The Well's three bands of wavenumbers."""

import math

import torch
from torch import Tensor

from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.numerics.spectral import power_spectrum


def measure(prediction: Tensor, truth: Tensor, domain: Domain) -> dict[str, Tensor]:
    """Split the nRMSE into three bands of |k|, after The Well (Ohana et al., 2024).

    The edges divide the range from 2 pi / n to pi sqrt(dims) radians per cell evenly in log |k|, where the longest axis
    has n points. The mean counts as `low`. Each band is divided by the norm of the whole truth, so the squares of the
    three add up to the square of the nRMSE.

    Args:
        prediction: (batch, channels, *grid).
        truth: Of the same shape.
        domain: Has the boundary conditions.

    Returns:
        `low`, `mid` and `high` as fractions, each (batch, channels).
    """
    energy, wavenumber = power_spectrum(prediction - truth, domain)
    # Evenly spaced in the logarithm, from the longest wave to the shortest.
    lowest, highest = 2 * math.pi / max(truth.shape[2:]), math.pi * math.sqrt(domain.dims)
    first, second = (lowest * (highest / lowest) ** (third / 3) for third in (1, 2))
    bands = torch.stack([wavenumber < first, (wavenumber >= first) & (wavenumber < second), wavenumber >= second], 1)
    shares = energy @ bands.to(energy.dtype) / truth.flatten(2).square().mean(2, keepdim=True)
    return dict(zip(("low", "mid", "high"), shares.sqrt().unbind(2), strict=True))
