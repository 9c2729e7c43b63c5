"""The Factorized Fourier Neural Operator: its weights and their names."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor, nn

from prelowd_hpc.models import folded
from prelowd_hpc.models.fourier import make_bases, mode_weights
from prelowd_hpc.models.operator import Form, Operator, Program


class _Layer(nn.Module):
    def __init__(self, width: int, modes: int, axes: int) -> None:
        super().__init__()
        self.fourier = nn.ParameterList([mode_weights(width, modes) for _ in range(axes)])
        self.ff1 = nn.Linear(width, 2 * width)
        self.ff2 = nn.Linear(2 * width, width)


class FFNO(Operator):
    """Maps a periodic field (batch, channels, *grid) to the next snapshot, on any grid that holds its modes.

    With `share_axes` all axes use one set of Fourier weights. `readout` is "residual" to read the sum of all
    layers, or "branch" to read the last layer's feed-forward output alone. `scale` is "none", "rms" to work in units
    of each input's RMS, or "channels" to work in those of the buffers `channel_mean` and `channel_std`.
    """

    kind = "ffno"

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
        scale: str = "none",
    ) -> None:
        sizes = {"dims": dims, "width": width, "modes": modes, "layers": layers, "channels": channels}
        super().__init__(sizes, share_axes=share_axes, readout=readout, scale=scale)
        self.lift = nn.Linear(channels, width)
        self.layers = nn.ModuleList(_Layer(width, modes, 1 if share_axes else dims) for _ in range(layers))
        self.readout = nn.Linear(width, channels)

    def _fold(self, form: Form) -> dict[str, Tensor]:
        shape = {key: self.arguments[key] for key in ("dims", "layers", "share_axes", "readout")}
        return folded.fold(dict(self.named_parameters()), form=form, **shape)

    def _program(self, grid: Sequence[int]) -> Program:
        return partial(folded.forward, make_bases(grid, self.arguments["modes"], self.lift.weight))

    def _footprint(self, grid: Sequence[int], form: Form) -> int:
        only_coefficients = form == "blocks" and len(grid) == 1
        return super()._footprint([2 * self.arguments["modes"]] if only_coefficients else grid, form)
