"""The linear baseline: one complex multiplier per Fourier mode (a matrix, for several channels), by least squares."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from prelowd_hpc.errors import InputError
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.numerics.fourier import inverse_real_fft
from prelowd_hpc.operators.method_context import MethodContext
from prelowd_hpc.operators.operator import Operator

PRELOWD = {"source": False, "architecture": False, "any_grid": False, "configs": {"LS": {"steps": False}}}

# Modes with less than this share of the strongest one's energy hold little but float32 rounding, and stay unchanged.
_RIDGE = 1e-11


class Multipliers(Operator):
    """A linear, translation-invariant model: it multiplies each Fourier mode by a complex matrix over the channels."""

    kind = "multipliers"

    def __init__(self, domain: Domain) -> None:
        super().__init__(domain, {}, continued=True)
        self._period, channels = domain.padded_shape(domain.grid), len(domain.channels)
        *others, last = self._period
        self.factors = nn.Parameter(torch.zeros(*others, last // 2 + 1, channels, channels, 2))

    def advance(self, x: Tensor) -> Tensor:
        if x.shape[2:] != self._period:
            raise InputError(
                f"A least-squares model works only on the grid that it was fitted on, {list(self.domain.grid)}."
            )
        mixed = (_spectrum(x)[..., None] * torch.view_as_complex(self.factors).unsqueeze(-3)).sum(-2)
        return inverse_real_fft(mixed.movedim((-2, -1), (0, 1)), x.shape[2:], range(2, x.ndim))

    def footprint(self, grid: Sequence[int], on_kernels: bool) -> int:
        return len(self.domain.channels) * math.prod(self._period)


def _spectrum(u: Tensor) -> Tensor:
    """The real FFT of (batch, channels, *grid), arranged as (*modes, batch, channels)."""
    return torch.fft.rfftn(u, dim=list(range(2, u.ndim))).movedim((0, 1), (-2, -1))


def build(domain: Domain, source: None) -> Multipliers:
    """Build the model for the grid of `domain`, with all multipliers zero."""
    return Multipliers(domain)


def prepare(start: MethodContext) -> Operator:
    """Fit the multipliers to the run's samples."""
    return fitted(start.own(), start.trajectories)


@torch.no_grad()
def fitted(model: Operator, trajectories: Tensor) -> Operator:
    """Set the multipliers by ridge regression, mode by mode, to minimise the sum of squared relative one-step errors.

    Args:
        model: A `Multipliers`, which is changed in place and returned.
        trajectories: (samples, snapshots, channels, *grid).
    """
    gram = change = torch.zeros((), dtype=torch.complex128)
    for one in trajectories:
        norms = one[1:].double().flatten(1).norm(dim=1, keepdim=True)
        norms = norms.masked_fill(norms == 0, torch.inf)  # a pair that is still at rest does not count
        spectrum = _spectrum((one if model.padding is None else model.padding(one - model.padding.ramp(one))).double())
        before, after = spectrum[..., :-1, :] / norms, spectrum[..., 1:, :] / norms
        gram, change = gram + before.mH @ before, change + before.mH @ (after - before)
    identity = torch.eye(trajectories.shape[2], dtype=torch.complex128)
    energies = gram.diagonal(dim1=-2, dim2=-1).real.flatten(0, -2).amax(0).clamp_min(1e-200)  # by channel
    factors = identity + torch.linalg.solve(gram + _RIDGE * energies * identity, change)
    model.get_parameter("factors").copy_(torch.view_as_real(factors))
    return model
