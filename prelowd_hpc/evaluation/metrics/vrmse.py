"""The Well's VRMSE: the error's root mean square over the truth's standard deviation. Predicting the mean scores 1."""

from torch import Tensor

from prelowd_hpc.numerics.domain import Domain

_LEAST_VARIANCE = 1e-7  # as in The Well. It flatters a field whose variation is below about 0.001


def measure(prediction: Tensor, truth: Tensor, domain: Domain) -> Tensor:
    """rms(prediction - truth) / std(truth), from two (batch, channels, *grid) to (batch, channels)."""
    return ((prediction - truth).flatten(2).square().mean(2) / (truth.flatten(2).var(2) + _LEAST_VARIANCE)).sqrt()
