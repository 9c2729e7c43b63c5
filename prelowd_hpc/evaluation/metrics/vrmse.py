"""The Well's VRMSE: the error's root mean square over the truth's standard deviation. Predicting the mean scores 1."""

from torch import Tensor

from prelowd_hpc.numerics.domain import Domain

_LEAST_VARIANCE = 1e-7  # as in The Well. It flatters a field whose variation is below about 0.001


def measure(prediction: Tensor, truth: Tensor, domain: Domain) -> Tensor:
    """The VRMSE of The Well (Ohana et al., 2024): sqrt(mean((prediction - truth)^2) / (var(truth) + 1e-7)).

    It maps two (batch, channels, *grid) to (batch, channels). The mean and the unbiased variance are over the grid.
    """
    return ((prediction - truth).flatten(2).square().mean(2) / (truth.flatten(2).var(2) + _LEAST_VARIANCE)).sqrt()
