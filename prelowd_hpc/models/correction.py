"""A small convolutional network that corrects another model's step from the neighbourhood of each point."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from prelowd_hpc.models.operator import Weights, units

_LAYERS = 3


class Correction(nn.Module):
    """Periodic convolutions over three points per axis, and a readout that starts at zero.

    It is local because the error of splitting is: a product of derivatives along different axes. It works in units
    of the step's own size, since that error falls by orders of magnitude as a trajectory smooths out.
    """

    def __init__(self, dims: int, channels: int, width: int) -> None:
        super().__init__()
        convolution = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[dims - 1]
        inputs = [3 * channels] + [width] * (_LAYERS - 1)
        self.layers = nn.ModuleList(convolution(count, width, 3, bias=False) for count in inputs)
        self.readout = convolution(width, channels, 1, bias=False)
        nn.init.zeros_(self.readout.weight)


def correct(weights: Weights, u: Tensor, change: Tensor, gap: Tensor) -> Tensor:
    """What to add to the step from `u` to `u + change`. `gap` is the difference between two estimates of that step."""
    dims = u.ndim - 2
    convolve = (functional.conv1d, functional.conv2d, functional.conv3d)[dims - 1]
    size = units("rms", weights, change)[1]
    z = torch.cat([u, change / size, gap / size], 1)
    for layer in range(_LAYERS):
        z = functional.gelu(convolve(functional.pad(z, (1, 1) * dims, "circular"), weights[f"layers.{layer}.weight"]))
    return size * convolve(z, weights["readout.weight"])
