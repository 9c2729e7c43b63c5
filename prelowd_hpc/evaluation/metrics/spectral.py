"""The nRMSE within each of The Well's three bands of wavenumbers."""

import math

import torch
from torch import Tensor

from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.numerics.spectral import power_spectrum


def measure(prediction: Tensor, truth: Tensor, domain: Domain) -> dict[str, Tensor]:
    """Split the error of (batch, channels, *grid) into the bands `low`, `mid` and `high`, each (batch, channels).

    Each is divided by the norm of the whole truth, so their squares add up to the square of the nRMSE.
    """
    energy, wavenumber = power_spectrum(prediction - truth, domain)
    # Evenly spaced in the logarithm, from the longest wave to the shortest.
    lowest, highest = 2 * math.pi / max(truth.shape[2:]), math.pi * math.sqrt(domain.dims)
    first, second = (lowest * (highest / lowest) ** (third / 3) for third in (1, 2))
    bands = torch.stack([wavenumber < first, (wavenumber >= first) & (wavenumber < second), wavenumber >= second], 1)
    shares = energy @ bands.to(energy.dtype) / truth.flatten(2).square().mean(2, keepdim=True)
    return dict(zip(("low", "mid", "high"), shares.sqrt().unbind(2), strict=True))
