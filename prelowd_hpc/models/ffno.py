"""The Factorized Fourier Neural Operator: its weights and their names."""

from typing import Any

import torch
from torch import Tensor, nn

from prelowd_hpc.errors import InputError
from prelowd_hpc.models import folded
from prelowd_hpc.models.fourier import make_bases


class _Layer(nn.Module):
    def __init__(self, width: int, modes: int, axes: int) -> None:
        super().__init__()
        self.fourier = nn.ParameterList(torch.empty(width, width, modes, 2) for _ in range(axes))
        for weight in self.fourier:
            if not weight.is_meta:  # drawing on the meta device would import the compiler, which takes seconds
                nn.init.xavier_normal_(weight)
        self.ff1 = nn.Linear(width, 2 * width)
        self.ff2 = nn.Linear(2 * width, width)


class FFNO(nn.Module):
    """Maps a periodic field (batch, channels, *grid) to the next snapshot, on any grid that holds its modes.

    With `share_axes` all axes use one set of Fourier weights. `readout` is "residual" to read the sum of all
    layers, or "branch" to read the last layer's feed-forward output alone.
    """

    def __init__(
        self,
        dims: int = 1,
        *,
        width: int = 128,
        modes: int = 16,
        layers: int = 4,
        channels: int = 1,
        share_axes: bool = True,
        readout: str = "residual",
    ) -> None:
        super().__init__()
        sizes = {"dims": dims, "width": width, "modes": modes, "layers": layers, "channels": channels}
        for name, size in sizes.items():
            if not isinstance(size, int) or size < 1:
                raise InputError(f"{name} must be a whole number of at least 1, not {size!r}.")
        if readout not in ("residual", "branch"):
            raise InputError(f"readout must be 'residual' or 'branch', not {readout!r}.")
        self.arguments: dict[str, Any] = sizes | {"share_axes": share_axes, "readout": readout}
        self.lift = nn.Linear(channels, width)
        self.layers = nn.ModuleList(_Layer(width, modes, 1 if share_axes else dims) for _ in range(layers))
        self.readout = nn.Linear(width, channels)

    def forward(self, u: Tensor) -> Tensor:
        dims, channels = self.arguments["dims"], self.arguments["channels"]
        if u.ndim != dims + 2 or u.shape[1] != channels:
            raise InputError(
                f"This model takes (batch, {channels}, *grid) with {dims} grid axes, not {tuple(u.shape)}."
            )
        return folded.forward(fold(self), make_bases(u.shape[2:], self.arguments["modes"], u), u, u.dtype)


def fold(model: FFNO, *, half: bool = False) -> dict[str, Tensor]:
    """The model's weights in the form that `folded.forward` takes; with `half`, for products in half precision."""
    given = model.arguments
    return folded.fold(
        dict(model.named_parameters()),
        dims=given["dims"],
        layers=given["layers"],
        share_axes=given["share_axes"],
        readout=given["readout"],
        half=half,
    )


def from_weights(arguments: dict[str, Any], weights: dict[str, Tensor]) -> FFNO:
    """A model that owns `weights`. It draws no random numbers."""
    with torch.device("meta"):
        model = FFNO(**arguments)
    model.load_state_dict(weights, assign=True)
    return model
