"""The linear baseline: one complex multiplier per Fourier mode (a matrix, for several channels), by least squares."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from prelowd_hpc.errors import InputError
from prelowd_hpc.models.operator import Operator, Program, Weights

# Modes with less than this share of the strongest one's energy hold little but float32 rounding, and stay unchanged.
_RIDGE = 1e-11


class Multipliers(Operator):
    kind = "multipliers"

    def __init__(self, dims: int, *, channels: int, grid: Sequence[int]) -> None:
        super().__init__({"dims": dims, "channels": channels}, grid=list(grid))
        self.factors = nn.Parameter(torch.zeros(*grid[:-1], grid[-1] // 2 + 1, channels, channels, 2))

    def _program(self, grid: Sequence[int]) -> Program:
        if list(grid) != self.arguments["grid"]:
            raise InputError(
                f"A least-squares model works only on the grid that it was fitted on, {self.arguments['grid']}, "
                f"not on {list(grid)}."
            )
        return _forward


def _spectrum(u: Tensor) -> Tensor:
    """(batch, channels, *grid) to (*modes, batch, channels)."""
    return torch.fft.rfftn(u, dim=list(range(2, u.ndim))).movedim((0, 1), (-2, -1))


def _forward(weights: Weights, u: Tensor, dtype: torch.dtype) -> Tensor:
    mixed = (_spectrum(u)[..., None] * torch.view_as_complex(weights["factors"]).unsqueeze(-3)).sum(-2)
    return torch.fft.irfftn(mixed.movedim((-2, -1), (0, 1)), s=u.shape[2:])


def fit_multipliers(trajectories: Tensor) -> Multipliers:
    """Minimise the sum of squared relative errors over all pairs of (samples, snapshots, channels, *grid)."""
    channels, grid = trajectories.shape[2], trajectories.shape[3:]
    gram = change = torch.zeros((), dtype=torch.complex128)
    for one in trajectories:
        spectrum, norms = _spectrum(one.double()), one[1:].double().flatten(1).norm(dim=1, keepdim=True)
        before, after = spectrum[..., :-1, :] / norms, spectrum[..., 1:, :] / norms
        gram, change = gram + before.mH @ before, change + before.mH @ (after - before)
    identity = torch.eye(channels, dtype=torch.complex128)
    energies = gram.diagonal(dim1=-2, dim2=-1).real.flatten(0, -2).amax(0).clamp_min(1e-200)  # by channel
    factors = identity + torch.linalg.solve(gram + _RIDGE * energies * identity, change)
    model = Multipliers(len(grid), channels=channels, grid=grid)
    model.load_state_dict({"factors": torch.view_as_real(factors)})
    return model
