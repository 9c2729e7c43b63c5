"""The error of a channel's mean over the truth's root mean square. Where the sum is conserved, this is its drift."""

from torch import Tensor

from prelowd_hpc.numerics.domain import Domain


def measure(prediction: Tensor, truth: Tensor, domain: Domain) -> Tensor:
    return (prediction - truth).flatten(2).mean(2).abs() / truth.flatten(2).square().mean(2).sqrt()
