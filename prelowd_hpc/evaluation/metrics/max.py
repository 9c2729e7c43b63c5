"""The largest error at any point, in the data's units."""

from torch import Tensor

from prelowd_hpc.numerics.domain import Domain


def measure(prediction: Tensor, truth: Tensor, domain: Domain) -> Tensor:
    """The maximum norm of prediction - truth, from two (batch, channels, *grid) to (batch, channels)."""
    return (prediction - truth).flatten(2).abs().amax(2)
