"""The FFNO's fast forward pass: real products only, channels last, with the lift and readout folded in.

`fold` does all that depends on the weights alone, once per step; `forward` does the rest, once per piece of a
batch. docs/performance.md derives the rewrites. Below, H is the width, M the modes and C the channels.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from prelowd_hpc.models import blocked, products, three_products
from prelowd_hpc.models.fourier import Basis, by_line, mixing_blocks
from prelowd_hpc.models.operator import Form, Weights


def fold(weights: Weights, *, dims: int, layers: int, share_axes: bool, readout: str, form: Form) -> dict[str, Tensor]:
    """Differentiable products of an FFNO's weights. What comes from frozen weights alone needs no gradient."""
    axes = range(1 if share_axes else dims)
    lift, read = weights["lift.weight"], weights["readout.weight"]
    ff1, last = weights["layers.0.ff1.weight"], layers - 1

    # The lift has rank C, so layer 0 up to its ReLU is a linear map of the input's 2 M C band signals.
    fourier = [weights[f"layers.0.fourier.{axis}"] for axis in axes]
    lifted = [(lift.T @ r.flatten(1)).view(-1, *r.shape[1:]).permute(2, 3, 0, 1).flatten(0, 2) for r in fourier]
    constant = torch.stack([weights["lift.bias"] @ r[:, :, 0, 0] for r in fourier]).mean(0) * dims
    folded = {
        "lift.weight": lift,
        "lift.bias": weights["lift.bias"],
        "0.ff1.weight": ff1 @ torch.cat(lifted).T,
        "0.ff1.bias": weights["layers.0.ff1.bias"] + ff1 @ constant,
    }
    as_real = three_products.factors if form == "blocks" and dims > 1 else mixing_blocks
    for i in range(1, layers):
        folded |= {f"{i}.mix.{axis}": as_real(weights[f"layers.{i}.fourier.{axis}"]) for axis in axes}
        folded |= {f"{i}.{name}": weights[f"layers.{i}.{name}"] for name in ("ff1.weight", "ff1.bias")}
    for i in range(last):
        folded |= {f"{i}.{name}": weights[f"layers.{i}.{name}"] for name in ("ff2.weight", "ff2.bias")}

    # Each layer can add its own share of a residual readout. In 1D it must, since the stream never visits the grid.
    # In half precision that keeps the rounding of ff2 out of the output. Otherwise reading the stream once is cheaper.
    by_layer = readout == "residual" and (dims == 1 or form == "half")
    shares = range(layers) if by_layer else [last]
    offset = weights["readout.bias"]
    for i in shares:
        folded[f"{i}.share"] = read @ weights[f"layers.{i}.ff2.weight"]
        offset = offset + read @ weights[f"layers.{i}.ff2.bias"]
    if by_layer:
        folded["read.input"] = read @ lift
        offset = offset + read @ weights["lift.bias"]
    elif readout == "residual":
        folded["read.stream"] = read
    if form == "blocks":
        folded["blocks"] = offset.new_empty(0)  # like the names above, its presence selects a path
    return folded | {"read.bias": offset}


def forward(bases: Sequence[Basis], folded: Weights, u: Tensor, dtype: torch.dtype) -> Tensor:
    """Map (batch, C, *grid) to the same shape. The inner products run in `dtype`, the ends and stream in `u`'s type."""
    layers = len([name for name in folded if name.endswith("ff1.bias")])
    u = u.movedim(1, -1).contiguous()
    shares = [F.linear(u.flatten(0, -2), folded["read.input"])] if "read.input" in folded else []
    shares += (_on_a_line if len(bases) == 1 else _on_a_grid)(folded, bases, u, layers, dtype)
    return (sum(shares[1:], shares[0]) + folded["read.bias"]).view(u.shape).movedim(-1, 1)


def _on_a_line(w: Weights, bases: Sequence[Basis], u: Tensor, layers: int, dtype: torch.dtype) -> list[Tensor]:
    """The stream is kept as coefficients, (batch, 2 M, H). Only the ReLU and the output are on the grid."""
    (basis,), (batch, _, channels) = bases, u.shape
    rows = len(basis.analysis)
    mean = (torch.arange(rows, device=u.device) == 0)[:, None]  # a bias is a constant: mode 0's real part

    spectrum = products.along_axis(basis.analysis, u)
    z = F.linear(spectrum, w["lift.weight"]) + mean * w["lift.bias"]
    first = w["0.ff1.weight"].T.reshape(rows // 2, 2, channels, -1).permute(2, 3, 0, 1)
    inner = _mix(spectrum, mixing_blocks(first), channels)
    shares = []
    for i in range(layers):
        if i:
            mixed = _mix(z.to(dtype), w[f"{i}.mix.0"], z.shape[-1])
            inner = products.pointwise(mixed.flatten(0, 1), w[f"{i}.ff1.weight"]).view(batch, rows, -1)
        inner = (inner + mean * w[f"{i}.ff1.bias"]).to(dtype)
        hidden, read = _visit_grid(inner, w.get(f"{i}.share"), basis, i < layers - 1, "blocks" in w)
        if read is not None:
            shares.append(read.flatten(0, 1))
        if hidden is not None:
            branch = products.pointwise(hidden.flatten(0, 1), w[f"{i}.ff2.weight"])
            z = z + branch.view(z.shape) + mean * w[f"{i}.ff2.bias"]
    return shares


def _visit_grid(
    inner: Tensor, share: Tensor | None, basis: Basis, goes_on: bool, by_blocks: bool
) -> tuple[Tensor | None, Tensor | None]:
    """The coefficients of the ReLU's output if the stream goes on, and the layer's share of the readout, if any."""
    if by_blocks:
        reader = inner.new_empty(0, inner.shape[2]) if share is None else share
        spectrum, read = blocked.visit_grid(inner, reader, basis.analysis[: None if goes_on else 0], basis.synthesis)
        return spectrum if goes_on else None, None if share is None else read
    hidden = products.along_axis(basis.synthesis, inner).relu_()
    return (
        products.along_axis(basis.analysis, hidden) if goes_on else None,
        None if share is None else F.linear(hidden.to(share.dtype), share),
    )


def _on_a_grid(w: Weights, bases: Sequence[Basis], u: Tensor, layers: int, dtype: torch.dtype) -> list[Tensor]:
    """The stream is (points of the whole batch, H)."""
    bands = [_bands(u, basis, axis) for axis, basis in enumerate(bases)]
    shared = w["0.ff1.weight"].shape[1] == bands[0].shape[1]
    inner = sum(bands[1:], bands[0]) if shared else torch.cat(bands, dim=1)
    z = F.linear(u.flatten(0, -2), w["lift.weight"], w["lift.bias"])
    shares = []
    for i in range(layers):
        if i:
            mixes = [w[f"{i}.mix.{axis}"] for axis in range(1 if shared else len(bases))]
            inner = (three_products.convolve if "blocks" in w else _convolve)(z.to(dtype), mixes, bases, u.shape[:-1])
        ff1 = w[f"{i}.ff1.weight"], w[f"{i}.ff1.bias"]
        if "blocks" in w:  # only the last layer has a share
            if i < layers - 1:
                z = blocked.add_feed_forward(z + w[f"{i}.ff2.bias"], inner, *ff1, w[f"{i}.ff2.weight"])
            else:
                shares.append(blocked.add_feed_forward(u.new_zeros(len(z), u.shape[-1]), inner, *ff1, w[f"{i}.share"]))
            continue
        hidden = products.pointwise(inner, *ff1).relu_()
        if f"{i}.share" in w:
            shares.append(F.linear(hidden.to(u.dtype), w[f"{i}.share"]))
        if i < layers - 1:
            z = z + products.pointwise(hidden.to(dtype), w[f"{i}.ff2.weight"], w[f"{i}.ff2.bias"])
    return [*shares, F.linear(z, w["read.stream"])] if "read.stream" in w else shares


def _convolve(z: Tensor, blocks: Sequence[Tensor], bases: Sequence[Basis], shape: Sequence[int]) -> Tensor:
    """The sum over the axes of transform, mode mixing and inverse. `shape` is (batch, *grid)."""
    terms = []
    for axis, basis in enumerate(bases):
        spectrum = products.along_axis(basis.analysis, by_line(z, shape, axis))
        mixed = _mix(spectrum, blocks[axis % len(blocks)], z.shape[1])
        terms.append(products.along_axis(basis.synthesis, mixed).view(z.shape))
    return sum(terms[1:], terms[0])


def _mix(spectrum: Tensor, blocks: Tensor, width: int) -> Tensor:
    """Multiply each mode of (before, 2 M, after * width) by its complex matrix."""
    before, modes = len(spectrum), len(blocks)
    rows = spectrum.view(before, modes, 2, -1, width).permute(1, 0, 3, 2, 4).reshape(modes, -1, 2 * width)
    mixed = products.per_mode(rows, blocks).view(modes, before, -1, 2, blocks.shape[2] // 2)
    return mixed.permute(1, 0, 3, 2, 4).reshape(before, 2 * modes, -1).contiguous()


def _bands(u: Tensor, basis: Basis, axis: int) -> Tensor:
    """Each mode's signal along `axis` and the signal a quarter period on: (points of the whole batch, 2 M C)."""
    before, points, channels = math.prod(u.shape[: axis + 1]), u.shape[axis + 1], u.shape[-1]
    modes = len(basis.analysis) // 2
    spectrum = products.along_axis(basis.analysis, u.view(before, points, -1))
    real, imaginary = spectrum.view(before, modes, 2, -1, channels).permute(0, 3, 1, 2, 4).unbind(3)
    even, odd = basis.synthesis.view(points, 1, modes, 2, 1).expand(-1, -1, -1, -1, channels).unbind(3)

    def pairs(first: Tensor, second: Tensor) -> Tensor:
        return torch.stack([first, second], dim=-2).flatten(-3)

    bands = pairs(real, -imaginary)[:, None] * pairs(even, even)
    return bands.addcmul_(pairs(imaginary, real)[:, None], pairs(odd, odd)).view(-1, 2 * modes * channels)
