"""The matrix products of the forward pass. Each runs in the type of its activations."""

import torch
import torch.nn.functional as F
from torch import Tensor


def _convolution_is_faster() -> bool:
    """MKL leaves AVX-512 unused on AMD processors, while oneDNN, which runs convolutions, uses it.

    The choice follows from the processor and not from a timing, so that a run repeats bit for bit.
    """
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or not torch.backends.mkldnn.is_available():
        return False
    try:
        with open("/proc/cpuinfo") as description:
            return "AuthenticAMD" in description.read(1024)
    except OSError:
        return False


USE_CONVOLUTION = _convolution_is_faster()


def pointwise(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A linear layer on (points, channels)."""
    weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    if USE_CONVOLUTION and x.device.type == "cpu" and x.dtype == torch.float32:
        image = x[None, :, None].permute(0, 3, 1, 2)  # channels last in memory
        return F.conv2d(image, weight[:, :, None, None], bias).permute(0, 2, 3, 1).reshape(len(x), -1)
    return F.linear(x, weight, bias)


def along_axis(matrix: Tensor, x: Tensor) -> Tensor:
    """Apply one (out, in) matrix to every slice of (slices, in, columns)."""
    return torch.bmm(matrix.to(x.dtype).expand(len(x), -1, -1), x)


def per_mode(x: Tensor, blocks: Tensor) -> Tensor:
    """Multiply (modes, rows, in) by (modes, in, out)."""
    return torch.bmm(x, blocks.to(x.dtype))
