"""The Leray projection, which stands for the pressure in incompressible flow."""

from collections.abc import Sequence

import torch
from torch import Tensor


def leray_projection(velocity: Sequence[Tensor], gradient: Sequence[Tensor]) -> list[Tensor]:
    """The part of a vector field that has no divergence: v - grad laplace^-1 div v. Its mean is kept.

    Args:
        velocity: The Fourier coefficients of each component, (..., *modes).
        gradient: The symbol of the first derivative along each axis, which broadcasts against them.

    Returns:
        The coefficients of each component after the projection.
    """
    laplacian = torch.stack(torch.broadcast_tensors(*((symbol * symbol).real for symbol in gradient))).sum(0)
    divergence = sum(symbol * component for symbol, component in zip(gradient, velocity, strict=True))
    pressure = divergence / torch.where(laplacian == 0, 1, laplacian)
    return [component - symbol * pressure for symbol, component in zip(gradient, velocity, strict=True)]
