"""The conservation error: the error of each channel's spatial mean, relative to the truth's root mean square."""

from torch import Tensor

from prelowd_hpc.numerics.domain import Domain


def measure(prediction: Tensor, truth: Tensor, domain: Domain) -> Tensor:
    """|mean(prediction - truth)| / rms(truth), from two (batch, channels, *grid) to (batch, channels)."""
    return (prediction - truth).flatten(2).mean(2).abs() / truth.flatten(2).square().mean(2).sqrt()
