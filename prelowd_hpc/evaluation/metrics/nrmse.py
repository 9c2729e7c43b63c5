"""The normalised root mean square error (nRMSE), which is each channel's relative L2 error."""

from torch import Tensor

from prelowd_hpc.numerics.domain import Domain


def measure(prediction: Tensor, truth: Tensor, domain: Domain) -> Tensor:
    """|prediction - truth| / |truth| as a fraction, from two (batch, channels, *grid) to (batch, channels)."""
    return (prediction - truth).flatten(2).norm(dim=2) / truth.flatten(2).norm(dim=2)
