"""The FFNO's fast forward pass: real products only, channels last, with the lift and readout folded in.

`fold` does all that depends on the weights alone, once per step; `forward` does the rest, once per
micro-batch. docs/results/performance.md derives the rewrites.

Below, H is the width, M the modes and C the channels. The residual stream is the sum of the lift and the layers so far.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from prelowd_hpc.numerics.fourier import TruncatedDFT, by_line, mixing_blocks, truncated_dft
from prelowd_hpc.operators.fast_paths import Form


def pointwise(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A linear layer on (points, channels)."""
    return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


def along_axis(matrix: Tensor, x: Tensor) -> Tensor:
    """Apply one (out, in) matrix to every slice of (slices, in, columns)."""
    return torch.bmm(matrix.to(x.dtype).expand(len(x), -1, -1), x)


def per_mode(x: Tensor, blocks: Tensor) -> Tensor:
    """Multiply (modes, rows, in) by (modes, in, out)."""
    return torch.bmm(x, blocks.to(x.dtype))


class Affine(NamedTuple):
    """The weight and the bias of a linear layer."""

    weight: Tensor
    bias: Tensor


class FoldedLayer(NamedTuple):
    """One layer's weights after folding."""

    mix: tuple[Tensor, ...]  # for each axis or for all. Without mirrors, layer 0 has its mixing in `ff1`
    ff1: Affine
    ff2: Affine | None  # the last layer adds nothing to the stream
    share: Tensor | None  # readout times ff2, where the layer adds its part of the output itself


class Folded(NamedTuple):
    """A whole FFNO's weights after folding."""

    dtype: torch.dtype | None  # of the inner products, if not the input's
    reads: Literal["input", "stream", "nothing"]  # what `read` applies to, to complete the layers' shares
    modes: int
    shared: bool  # whether all axes have the same weights
    mirrored: tuple[bool, ...]  # by axis. With any, the mixing is no complex product, and takes the general path
    bases: dict[tuple[int, bool], TruncatedDFT]  # by an axis's points and whether it has walls
    lift: Affine
    layers: tuple[FoldedLayer, ...]
    read: Affine


def _mixing(layer: Any) -> tuple[Tensor, ...]:
    blocks = [mixing_blocks(weight) for weight in layer.fourier]
    if layer.kept is None:
        return tuple(blocks)
    return tuple([blocks[axis % len(blocks)] * (kept[:, None] & kept) for axis, kept in enumerate(layer.kept)])


def fold(
    lift: Any,
    layers: Sequence[Any],
    readout: Any,
    dims: int,
    residual: bool,
    form: Form,
    dtype: torch.dtype | None,
    sizes: Sequence[int],
    folds_first: bool = True,
    mixing: Callable[[Any], tuple[Tensor, ...]] = _mixing,
) -> Folded:
    """Multiply out an FFNO's consecutive linear maps. The result is differentiable with respect to the weights.

    Args:
        lift: The linear layer from the channels to the hidden width.
        layers: The spectral layers.
        readout: The linear layer back to the channels.
        dims: The number of space dimensions.
        residual: Whether the readout sees the residual stream, or only the last layer's output.
        form: The way in which the result will be used.
        dtype: The precision of the inner products, if it is not that of the input.
        sizes: The axes' numbers of points, for which the DFT matrices are made in advance.
        folds_first: Whether to fold the lift into the first layer.
        mixing: Gives a layer's Fourier weights in the layout that the forward pass wants.
    """
    fourier, last, mirrored = list(layers[0].fourier), len(layers) - 1, layers[0].mirrored
    modes, general = fourier[0].shape[2], any(mirrored)
    folds_first = folds_first and not general
    lifting = Affine(*lift.masked()) if general else Affine(lift.weight, lift.bias)

    # Each layer can add its own share of a residual readout. In 1D it must, since the stream never visits the grid.
    # In half precision that keeps the rounding of ff2 out of the output. Otherwise reading the stream once is cheaper.
    by_layer = residual and ((dims == 1 and not general) or form == "half")
    read, offset, folded = readout.weight, readout.bias, []
    for i, layer in enumerate(layers):
        has_share = by_layer or i == last
        offset = offset + read @ layer.ff2.bias if has_share else offset
        folded.append(
            FoldedLayer(
                mixing(layer) if i or not folds_first else (),
                Affine(layer.ff1.weight, layer.ff1.bias)
                if i or not folds_first
                else _fold_first_layer(lifting, fourier, layer.ff1, dims),
                Affine(layer.ff2.weight, layer.ff2.bias) if i < last else None,
                read @ layer.ff2.weight if has_share else None,
            )
        )
    return Folded(
        dtype,
        "input" if by_layer else "stream" if residual else "nothing",
        modes,
        len(fourier) == 1,
        mirrored,
        {
            (size, mirror): _kept_basis(size, modes, read.dtype, read.device, mirror)
            for size in sizes
            for mirror in set(mirrored)
            if 2 * modes - 2 <= size * (1 + mirror)
        },
        lifting,
        tuple(folded),
        Affine(read @ lifting.weight, offset + read @ lifting.bias) if by_layer else Affine(read, offset),
    )


def _fold_first_layer(lift: Affine, fourier: Sequence[Tensor], ff1: Any, dims: int) -> Affine:
    """Compose the lifting layer, layer 0's spectral convolution and its first linear layer into one affine map.

    The lifted features span only C directions, so the map acts on the output of `bands`: 2 M C values per point for
    each set of Fourier weights, (H, H, M, 2), in `fourier`. It returns layer 0's values before the ReLU.
    """
    lifted = [(lift.weight.T @ r.flatten(1)).view(-1, *r.shape[1:]).permute(2, 3, 0, 1).flatten(0, 2) for r in fourier]
    constant = torch.stack([lift.bias @ r[:, :, 0, 0] for r in fourier]).mean(0) * dims
    return Affine(ff1.weight @ torch.cat(lifted).T, ff1.bias + ff1.weight @ constant)


@functools.lru_cache(maxsize=16)
@torch.inference_mode(False)
def _kept_basis(points: int, modes: int, dtype: torch.dtype, device: torch.device, mirrored: bool) -> TruncatedDFT:
    return truncated_dft(points, modes, torch.empty(0, dtype=dtype, device=device), mirrored)


def forward(w: Folded, u: Tensor) -> Tensor:
    """Evaluate the FFNO with the folded weights `w`: from `u`, (batch, C, *grid), to the same shape.

    The lifting layer, the residual stream and the readout use `u`'s dtype. The other products use `w.dtype` if set.
    """
    axes = [(u.shape[axis + 2], mirror) for axis, mirror in enumerate(w.mirrored)]
    bases = [w.bases[n, m] if (n, m) in w.bases else truncated_dft(n, w.modes, w.lift.weight, m) for n, m in axes]
    u = u.movedim(1, -1).contiguous()
    layers = _on_a_line if w.mirrored == (False,) else _on_a_grid
    return read_out(w, u, layers(w, bases, u, u.dtype if w.dtype is None else w.dtype))


def read_out(w: Folded, u: Tensor, shares: list[Tensor]) -> Tensor:
    """Sum the layers' contributions to the output, and add the readout's bias.

    Args:
        w: The folded weights. If `w.reads` is "input", the lifted input's contribution is added here too.
        u: The input, (batch, *grid, C).
        shares: The contributions, each (batch * points, C).

    Returns:
        (batch, C, *grid).
    """
    shares = [F.linear(u.flatten(0, -2), w.read.weight), *shares] if w.reads == "input" else shares
    return (sum(shares[1:], shares[0]) + w.read.bias).view(*u.shape[:-1], -1).movedim(-1, 1)


def _on_a_line(w: Folded, bases: Sequence[TruncatedDFT], u: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """The 1D layers. The residual stream stays in Fourier space, (batch, 2 M, H): only the ReLU needs the grid."""
    (basis,), (batch, _, channels) = bases, u.shape
    rows = len(basis.analysis)
    # Adding a bias at every point adds it to one coefficient: the real part of mode 0, which is the mean.
    mean = (torch.arange(rows, device=u.device) == 0)[:, None]

    spectrum = along_axis(basis.analysis, u)
    z = F.linear(spectrum, w.lift.weight) + mean * w.lift.bias
    first = w.layers[0].ff1.weight.T.reshape(rows // 2, 2, channels, -1).permute(2, 3, 0, 1)
    inner = _mix(spectrum, mixing_blocks(first), channels)
    shares = []
    for i, layer in enumerate(w.layers):
        if i:
            mixed = _mix(z.to(dtype), layer.mix[0], z.shape[-1])
            inner = pointwise(mixed.flatten(0, 1), layer.ff1.weight).view(batch, rows, -1)
        hidden = along_axis(basis.synthesis, (inner + mean * layer.ff1.bias).to(dtype)).relu_()
        if layer.share is not None:
            shares.append(F.linear(hidden.to(u.dtype), layer.share).flatten(0, 1))
        if layer.ff2 is not None:
            branch = pointwise(along_axis(basis.analysis, hidden).flatten(0, 1), layer.ff2.weight)
            z = z + branch.view(z.shape) + mean * layer.ff2.bias
    return shares


def _on_a_grid(w: Folded, bases: Sequence[TruncatedDFT], u: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """The layers in any dimension, with the residual stream as (points of the whole batch, H)."""
    z, shares = F.linear(u.flatten(0, -2), *w.lift), []
    for layer in w.layers:
        inner = _spectral_convolution(z.to(dtype), layer.mix, bases, u.shape[:-1]) if layer.mix else bands(w, bases, u)
        hidden = pointwise(inner, *layer.ff1).relu_()
        if layer.share is not None:
            shares.append(F.linear(hidden.to(u.dtype), layer.share))
        if layer.ff2 is not None:
            z = z + pointwise(hidden.to(dtype), *layer.ff2)
    return [*shares, F.linear(z, w.read.weight)] if w.reads == "stream" else shares


def _spectral_convolution(
    z: Tensor, blocks: Sequence[Tensor], bases: Sequence[TruncatedDFT], shape: Sequence[int]
) -> Tensor:
    """The factorized spectral convolution: the sum over the axes of inverse DFT(R_axis DFT(z)), on M modes each.

    Args:
        z: The hidden features, (batch * points, H).
        blocks: R as real matrices, (M, 2 H, 2 H), for each axis or one for all.
        bases: Each axis's DFT matrices.
        shape: (batch, *grid).

    Returns:
        A tensor shaped like `z`.
    """
    terms = []
    for axis, basis in enumerate(bases):
        spectrum = along_axis(basis.analysis, by_line(z, shape, axis))
        mixed = _mix(spectrum, blocks[axis % len(blocks)], z.shape[1])
        terms.append(along_axis(basis.synthesis, mixed).view(z.shape))
    return sum(terms[1:], terms[0])


def _mix(spectrum: Tensor, blocks: Tensor, width: int) -> Tensor:
    """Multiply each mode of (before, 2 M, after * width) by its complex matrix."""
    before, modes = len(spectrum), len(blocks)
    rows = spectrum.view(before, modes, 2, -1, width).permute(1, 0, 3, 2, 4).reshape(modes, -1, 2 * width)
    mixed = per_mode(rows, blocks).view(modes, before, -1, 2, blocks.shape[2] // 2)
    return mixed.permute(1, 0, 3, 2, 4).reshape(before, 2 * modes, -1).contiguous()


def bands(w: Folded, bases: Sequence[TruncatedDFT], u: Tensor) -> Tensor:
    """Split the input `u`, (batch, *grid, C), into its single Fourier modes along each axis, as in `_bands`.

    Returns:
        (batch * points, 2 M C), summed over the axes, if they share their weights. Otherwise the axes' parts side by
        side, (batch * points, dims * 2 M C). Layer 0 before its ReLU is an affine map of this.
    """
    each = [_bands(u, basis, axis) for axis, basis in enumerate(bases)]
    return sum(each[1:], each[0]) if w.shared else torch.cat(each, dim=1)


def _bands(u: Tensor, basis: TruncatedDFT, axis: int) -> Tensor:
    """For each Fourier coefficient c of `u` along `axis`, the inverse DFT of c alone and that of i c alone.

    `u` is (batch, *grid, C). The result is (batch * points, 2 M C), with columns ordered (mode, c or i c, channel).
    """
    before, points, channels = math.prod(u.shape[: axis + 1]), u.shape[axis + 1], u.shape[-1]
    modes = len(basis.analysis) // 2
    spectrum = along_axis(basis.analysis, u.view(before, points, -1))
    real, imaginary = spectrum.view(before, modes, 2, -1, channels).permute(0, 3, 1, 2, 4).unbind(3)
    even, odd = basis.synthesis.view(points, 1, modes, 2, 1).expand(-1, -1, -1, -1, channels).unbind(3)

    def pairs(first: Tensor, second: Tensor) -> Tensor:
        return torch.stack([first, second], dim=-2).flatten(-3)

    bands = pairs(real, -imaginary)[:, None] * pairs(even, even)
    return bands.addcmul(pairs(imaginary, real)[:, None], pairs(odd, odd)).view(-1, 2 * modes * channels)
