"""The Fourier Neural Operator (FNO; Li et al., 2021), as a baseline.

Its spectral convolution spans all axes at once.
"""

from typing import Any

import torch
from torch import Tensor, nn

from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.numerics.fourier import check_modes, inverse_real_fft, mode_weights
from prelowd_hpc.operators.fast_paths import autocast
from prelowd_hpc.operators.operator import Operator, check_sizes

PRELOWD = {"settings": ["width", "modes", "layers"], "kept": 3}


class SpectralLayer(nn.Module):
    """z = relu(W z + b + irfftn(R rfftn(z))), on hidden features (batch, *grid, width).

    R is the spectral convolution. It keeps wavenumbers from 1 - modes to modes - 1, and on the last axis from 0.
    """

    def __init__(self, width: int, modes: int, dims: int) -> None:
        super().__init__()
        self.modes = modes
        self.fourier = mode_weights(width, (2 * modes - 1) ** (dims - 1) * modes)
        self.pointwise = nn.Linear(width, width)

    def forward(self, z: Tensor) -> Tensor:
        grid, axes, modes = z.shape[1:-1], list(range(1, z.ndim - 1)), self.modes
        check_modes(min(grid), modes, min(grid))
        places = torch.zeros(1, dtype=torch.long, device=z.device)  # of the kept modes in the flattened spectrum
        for points in grid[:-1]:
            places = (places[:, None] * points + torch.arange(1 - modes, modes, device=z.device) % points).flatten()
        places = (places[:, None] * (grid[-1] // 2 + 1) + torch.arange(modes, device=z.device)).flatten()
        with autocast(z.device, None):  # FFTs have no half precision at most sizes
            spectrum = torch.fft.rfftn(z, dim=axes)
            rows = spectrum.flatten(1, -2).transpose(0, 1)
            weight = torch.view_as_complex(self.fourier.permute(2, 0, 1, 3).contiguous())
            mixed = torch.zeros_like(rows).index_add(0, places, rows[places] @ weight)
            spread = inverse_real_fft(mixed.transpose(0, 1).reshape(spectrum.shape), grid, axes)
        return (spread + self.pointwise(z)).relu()


class FNO(Operator):
    """Maps (batch, channels, *grid) to the next snapshot: a lift, `layers` spectral layers, and a readout."""

    kind = "fno"

    def __init__(self, domain: Domain, width: int, modes: int, layers: int) -> None:
        check_sizes(width=width, modes=modes, layers=layers)
        super().__init__(domain, {"width": width, "modes": modes, "layers": layers}, continued=True)
        self.lift = nn.Linear(len(domain.channels), width)
        self.layers = nn.ModuleList(SpectralLayer(width, modes, domain.dims) for _ in range(layers))
        self.readout = nn.Linear(width, len(domain.channels))

    def advance(self, x: Tensor) -> Tensor:
        with autocast(x.device, None):
            z = self.lift(x.movedim(1, -1))
        for layer in self.layers:
            z = layer(z)
        with autocast(x.device, None):
            return self.readout(z).movedim(-1, 1)


def build(domain: Domain, *, width: int, modes: int, layers: int) -> FNO:
    """Build an FNO for `domain` with `layers` layers of `width` channels, which keep |k| < `modes` on each axis."""
    return FNO(domain, width, modes, layers)


def groups(model: Any) -> list[tuple[Tensor, nn.Module]]:
    """Each layer's Fourier weights and its pointwise linear map, which fine-tuning may freeze apart."""
    return [(layer.fourier, layer.pointwise) for layer in model.layers]
