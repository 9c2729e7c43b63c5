"""The error's root mean square over the truth's."""

from torch import Tensor

from prelowd_hpc.numerics.domain import Domain


def measure(prediction: Tensor, truth: Tensor, domain: Domain) -> Tensor:
    return (prediction - truth).flatten(2).norm(dim=2) / truth.flatten(2).norm(dim=2)
