"""The plain Fourier Neural Operator, as a baseline: z = relu(W z + b + irfftn(R rfftn(z))), R over all axes at once."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prelowd_hpc.models import products
from prelowd_hpc.models.fourier import check_modes, mode_weights
from prelowd_hpc.models.operator import Form, Operator, Program, Weights


class _Layer(nn.Module):
    def __init__(self, width: int, modes: int) -> None:
        super().__init__()
        self.fourier = mode_weights(width, modes)
        self.pointwise = nn.Linear(width, width)


class FNO(Operator):
    """It keeps wavenumbers from 1 - modes to modes - 1 on every axis, in that order, and from 0 on the last."""

    kind = "fno"

    def __init__(self, dims: int, *, width: int, modes: int, layers: int, channels: int, scale: str) -> None:
        super().__init__(
            {"dims": dims, "width": width, "modes": modes, "layers": layers, "channels": channels}, scale=scale
        )
        self.lift = nn.Linear(channels, width)
        self.layers = nn.ModuleList(_Layer(width, (2 * modes - 1) ** (dims - 1) * modes) for _ in range(layers))
        self.readout = nn.Linear(width, channels)

    def _fold(self, form: Form) -> dict[str, Tensor]:
        """Modes first, for a batched product."""
        weights = dict(self.named_parameters())
        return weights | {name: r.permute(2, 0, 1, 3).contiguous() for name, r in weights.items() if "fourier" in name}

    def _program(self, grid: Sequence[int]) -> Program:
        modes, device = self.arguments["modes"], self.lift.weight.device
        check_modes(min(grid), modes)
        places = torch.zeros(1, dtype=torch.long, device=device)  # of the kept modes in the flattened spectrum
        for points in grid[:-1]:
            places = (places[:, None] * points + torch.arange(1 - modes, modes, device=device) % points).flatten()
        places = (places[:, None] * (grid[-1] // 2 + 1) + torch.arange(modes, device=device)).flatten()
        return partial(_forward, places, self.arguments["layers"])


def _forward(places: Tensor, layers: int, w: Weights, u: Tensor, dtype: torch.dtype) -> Tensor:
    """Only the point-wise products run in `dtype`: FFTs have no half precision at most sizes."""
    z, axes = F.linear(u.movedim(1, -1), w["lift.weight"], w["lift.bias"]), list(range(1, u.ndim - 1))
    for i in range(layers):
        spectrum = torch.fft.rfftn(z, dim=axes)
        rows = spectrum.flatten(1, -2).transpose(0, 1)
        mixed = torch.zeros_like(rows).index_add(
            0, places, rows[places] @ torch.view_as_complex(w[f"layers.{i}.fourier"])
        )
        spread = torch.fft.irfftn(mixed.transpose(0, 1).reshape(spectrum.shape), s=u.shape[2:], dim=axes)
        local = products.pointwise(
            z.flatten(0, -2).to(dtype), w[f"layers.{i}.pointwise.weight"], w[f"layers.{i}.pointwise.bias"]
        )
        z = (spread + local.view(z.shape)).relu()
    return F.linear(z, w["readout.weight"], w["readout.bias"]).movedim(-1, 1)
