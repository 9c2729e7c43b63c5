"""The folded FFNO on the C kernels: its packed weights, one call for each pass, and the double backward."""

import ctypes
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C import _functorch

from prelowd_hpc import kernels
from prelowd_hpc.architectures.ffno import folded
from prelowd_hpc.numerics.fourier import TruncatedDFT, truncated_dft

Entry = tuple[Tensor | None, Tensor | None]  # a weight and its bias. A block that is missing has neither


class PackedLayout(NamedTuple):
    """Where each weight lies in the one tensor that the kernels read. Widths are padded with zeros to whole vectors."""

    blocks: Tensor  # the `Block`s of kernels/network.h
    shapes: Tensor  # the `Shape`s of kernels/packing.c
    dense_size: int  # floats. The dense blocks come first
    size: int

    def call(self, name: str, tensors: Sequence[Tensor | None], *others: Tensor | int | None) -> None:
        places = kernels.words(*tensors)
        kernels.call(name, len(tensors) // 2, self.blocks, self.shapes, ctypes.addressof(places), *others)


@functools.lru_cache(maxsize=64)
def _layout(shapes: tuple[Sequence[int] | None, ...], flags: tuple[tuple[int, ...], ...], lanes: int) -> PackedLayout:
    blocks, at, ends = [[0] * 6 for _ in shapes], 0, []
    for axes in (2, 4):
        for place, shape in enumerate(shapes):
            if shape is not None and len(shape) == axes:
                outputs, inputs = (size + -size % lanes for size in shape[:2])
                blocks[place] = [at, inputs, outputs, *flags[place]]
                matrices = 1 if flags[place][-1] else 3  # of a mode
                at += (1 + inputs) * outputs if axes == 2 else matrices * shape[2] * inputs * outputs
        ends.append(at)
    sizes = [(*(shape or ()), 0, 0, 0)[:3] for shape in shapes]
    first, second = (torch.tensor(table, dtype=torch.int64, device="cpu") for table in (blocks, sizes))
    return PackedLayout(first, second, *ends)


class _Pack(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, layout: PackedLayout, with_gradient: bool, kept: Tensor | None, *flat: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        weights = torch.zeros(layout.size, dtype=torch.float32, device="cpu")
        backwards = weights.new_zeros(layout.size if with_gradient else layout.dense_size)
        given = [None if one is None else one.contiguous() for one in flat]
        layout.call("pack", given, kept, weights, backwards, with_gradient)
        ctx.layout, ctx.kept, ctx.shapes = layout, kept, [None if one is None else one.shape for one in flat]
        ctx.mark_non_differentiable(backwards)
        ctx.set_materialize_grads(False)
        return weights, backwards

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        found: list[Tensor | None] = [None] * len(ctx.shapes)
        if gradient is not None:
            for at in range(0, len(found), 2):
                if any(ctx.needs_input_grad[3 + at : 5 + at]):
                    found[at : at + 2] = (one and gradient.new_empty(one) for one in ctx.shapes[at : at + 2])
            ctx.layout.call("unpack", found, ctx.kept, gradient.contiguous())
        return None, None, None, *found


def pack(
    entries: Sequence[Entry], rounds: Sequence[bool], walls: Sequence[int], kept: Tensor | None
) -> tuple[PackedLayout, Tensor, Tensor]:
    """Copy the weights into one tensor, in a way that autograd can differentiate once.

    Args:
        entries: Each linear map's weight and bias.
        rounds: For each, whether its products round their operands to bf16.
        walls: For each, 1 + its axis if it is the Fourier weights of an axis with walls, and else 0.
        kept: As in `Native`.

    Returns:
        The layout, the packed weights, and their transposes for the backward pass.
    """
    if any(one is not None and not (one.is_cpu and one.dtype is torch.float32) for entry in entries for one in entry):
        raise TypeError("Some of the model's weights are float32 on the CPU, and others are not.")
    shapes = tuple(None if weight is None else weight.shape for weight, _ in entries)
    trains = tuple(any(one is not None and one.requires_grad for one in entry) for entry in entries)
    layout = _layout(shapes, tuple(zip(trains, rounds, walls, strict=True)), kernels.lanes())
    weights, backwards = _Pack.apply(
        layout, torch.is_grad_enabled(), kept, *(one for entry in entries for one in entry)
    )
    return layout, weights, backwards


# A thread's share of a group of samples: values of the stream that stay in its cache, and the least lines per axis
# and channel that make fetching the Fourier weights worth while.
_CACHED, _LINES_PER_CHANNEL = 2**16, 2


class Native(NamedTuple):
    """A folded FFNO, packed for the C kernels."""

    rest: folded.Folded  # without its layers
    sizes: tuple[int, ...]  # channels, modes, layers and sets of Fourier weights
    has_bands: bool
    kept: Tensor | None  # with walls, (axes, width): 1 for the channels that keep their cosines
    parts: tuple[tuple[int, ...], ...]  # for each axis, 0 if any channel keeps its cosines, and 1 if any its sines
    layout: PackedLayout
    weights: Tensor
    backwards: Tensor


def fold(lift: Any, layers: Sequence[Any], readout: Any, dims: int, residual: bool, half: bool = False) -> Native:
    """Fold and pack an FFNO's weights.

    With `half`, all products but the first and the last round their operands to bf16.
    """
    (width, channels), sets, kept = lift.weight.shape, len(layers[0].fourier), layers[0].kept
    modes = layers[0].fourier[0].shape[2]
    has_bands = dims > 1 and kept is None and 2 * modes * channels * sets <= width
    sets = sets if kept is None else dims  # each axis has its own parities, and so its own matrices

    def mixing(layer: Any) -> tuple[Tensor, ...]:
        return tuple(itertools.islice(itertools.cycle(layer.fourier), sets))

    w = folded.fold(lift, layers, readout, dims, residual, "native", None, (), has_bands, mixing)
    missing: Entry = None, None
    entries: list[Entry] = [w.lift, (w.read.weight, None) if w.reads == "stream" else missing]
    rounds = [False, False]
    for number, layer in enumerate(w.layers):
        rounds += [half and number > 0, half, False, *[half and number > 0] * sets]
        share = layer.share.T if layer.share is not None and w.mirrored == (False,) else layer.share
        entries += [
            layer.ff1,
            layer.ff2 or missing,
            (share, None),
            *((one, None) for one in layer.mix or [None] * sets),
        ]
    walls = [0, 0, *[0, 0, 0, *((1 + axis) * w.mirrored[axis] for axis in range(sets))] * len(layers)]
    parts: tuple[tuple[int, ...], ...] = ((0, 1),) * dims
    if kept is not None:
        parts = tuple(tuple(itertools.compress((0, 1), one)) for one in kept.view(dims, 2, width).any(2).tolist())
        kept = _pad_to_lanes(kept[:, :width].float())
    rest = w._replace(layers=(), lift=folded.Affine(*(one.detach() for one in w.lift)))
    return Native(
        rest, (channels, modes, len(layers), sets), has_bands, kept, parts, *pack(entries, rounds, walls, kept)
    )


def _pad_to_lanes(x: Tensor) -> Tensor:
    return F.pad(x, [0, lacking]) if (lacking := -x.shape[-1] % kernels.lanes()) else x


@functools.lru_cache(maxsize=16)
@torch.inference_mode(False)
def _axis_transform(
    points: int, modes: int, mirrored: bool, parts: tuple[int, ...]
) -> tuple[TruncatedDFT, tuple[int, int, int, Tensor, Tensor, Tensor]]:
    """The DFT matrices of an axis, and the leading members of its `Axis` struct in kernels/network.h."""
    basis = truncated_dft(points, modes, torch.empty(0, dtype=torch.float32, device="cpu"), mirrored)
    rows, radix = [*range(2 * modes)], 1 if points % 4 else 4
    if mirrored:  # about the axis's middle, a cosine is even if its mode is, and a sine if its mode is odd
        used = [2 * mode + part for part in parts for mode in range(part, modes)]
        even, odd = ([row for row in used if (row // 2 + row) % 2 == parity] for parity in (0, 1))
        rows, radix = [(even, odd)[place % 2][place // 2] for place in range(len(used))], 1 if points % 2 else 2
    row_of = torch.tensor([rows.index(row) if row in rows else len(rows) for row in range(2 * modes)], device="cpu")
    first = (
        F.pad(one[rows, : points // radix], [0, 0, 0, -len(rows) % radix])
        for one in (basis.analysis, basis.synthesis.T)
    )
    analysis, synthesis = (
        one.view(len(one) // radix, radix, points // radix).transpose(0, 1).contiguous() for one in first
    )
    return basis, (points, radix, len(rows), analysis, synthesis, row_of)


class _Network:
    """A `Network` of kernels/network.h, which keeps alive all that it points to."""

    def __init__(self, native: Native, grid: Sequence[int]) -> None:
        mirrored, self.grid, self._native = native.rest.mirrored, grid, native
        axes = zip(grid, mirrored, native.parts, strict=True)
        self._axis_transform = [_axis_transform(points, native.rest.modes, *others) for points, *others in axes]
        self.bases = [basis for basis, _ in self._axis_transform]
        kept = [native.kept[axis] if native.kept is not None and m else None for axis, m in enumerate(mirrored)]
        self._axes = kernels.words(
            *(one for (_, axis), k in zip(self._axis_transform, kept, strict=True) for one in (*axis, k))
        )
        places = native.layout.blocks, ctypes.addressof(self._axes), native.weights, native.backwards
        self._words = kernels.words(*native.sizes, len(grid), native.layout.dense_size, *places)

    def call(self, name: str, *arguments: Tensor | int | None) -> int:
        return kernels.call(name, ctypes.addressof(self._words), *arguments)

    def group(self, samples: int) -> int:
        """How many samples the kernels take together."""
        points, width = math.prod(self.grid), len(self._native.rest.lift.bias)
        by_weights = _LINES_PER_CHANNEL * width * max(self.grid) // points
        return max(1, min(samples, max(by_weights, torch.get_num_threads() * _CACHED // (points * width))))


class _OnAGrid(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, net: _Network, keep: bool, weights: Tensor, u: Tensor, bands: Tensor | None) -> Tensor:
        group, out = net.group(len(u)), torch.empty_like(u)
        kept = kernels.room(math.ceil(len(u) / group) * net.call("grid_room", group)) if keep else None
        net.call("grid_forward", len(u), group, u, bands, kept, out)
        ctx.net, ctx.group, ctx.size = net, group, len(weights)
        ctx.save_for_backward(u, bands, kept)
        ctx.set_materialize_grads(False)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * 5
        u, bands, kept = (None if one is None else one.contiguous() for one in ctx.saved_tensors)
        wanted = zip((u, bands), ctx.needs_input_grad[3:], strict=True)
        d_inputs = [torch.empty_like(one) if one is not None and is_needed else None for one, is_needed in wanted]
        d_weights = gradient.new_zeros(ctx.size)
        ctx.net.call(
            "grid_backward", len(gradient), ctx.group, u, bands, kept, gradient.contiguous(), *d_inputs, d_weights
        )
        return None, None, d_weights, *d_inputs


class _OnALine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, net: _Network, weights: Tensor, spectrum: Tensor) -> Tensor:
        _, samples, channels = spectrum.shape
        room, out = spectrum.new_empty(net.call("line_room", samples)), spectrum.new_zeros(samples, *net.grid, channels)
        net.call("line_forward", samples, spectrum, room, out)
        ctx.net, ctx.size = net, len(weights)
        ctx.save_for_backward(spectrum, room)
        ctx.set_materialize_grads(False)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * 3
        spectrum, room = (one.contiguous() for one in ctx.saved_tensors)
        d_spectrum = torch.empty_like(_pad_to_lanes(spectrum)) if ctx.needs_input_grad[2] else None
        d_weights = gradient.new_zeros(ctx.size)
        ctx.net.call("line_backward", len(gradient), spectrum, room, gradient.contiguous(), d_spectrum, d_weights)
        return None, d_weights, None if d_spectrum is None else d_spectrum[..., : spectrum.shape[2]]


def forward(native: Native, u: Tensor) -> Tensor:
    """Map (batch, channels, *grid), float32 on the CPU, to the same shape."""
    w, net, u = native.rest, _Network(native, u.shape[2:]), u.movedim(1, -1).contiguous()
    if u.dtype is not torch.float32 or not u.is_cpu:
        raise TypeError(f"The weights are float32 on the CPU, but the input is {u.dtype} on {u.device}.")
    if w.mirrored == (False,):
        spectrum = (net.bases[0].analysis @ u.transpose(0, 1).flatten(1)).view(-1, len(u), u.shape[2])
        shares = _OnALine.apply(net, native.weights, spectrum)
    else:
        bands = _pad_to_lanes(folded.bands(w, net.bases, u)) if native.has_bands else None
        keep = torch.is_grad_enabled() and (native.weights.requires_grad or u.requires_grad)
        shares = _OnAGrid.apply(net, keep, native.weights, u, bands)
    return folded.read_out(w, u, [shares.flatten(0, -2)])


class _DoubleBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plain: Callable[..., Tensor], output: Tensor, *inputs: Tensor) -> Tensor:
        ctx.plain = plain
        ctx.save_for_backward(*inputs)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        wants_graph, needed = torch.is_grad_enabled(), ctx.needs_input_grad[2:]
        is_batch = _functorch.is_batchedtensor(gradient) or _functorch.is_legacy_batchedtensor(gradient)
        if not (wants_graph or is_batch) and kernels.can_take(gradient):
            return None, gradient, *[None] * len(needed)
        with torch.enable_grad():
            # Views, or an input that was computed from the weights would count its share of their gradients twice.
            inputs = [one.view_as(one) for one in ctx.saved_tensors]
            wanted = [one for one, is_needed in zip(inputs, needed, strict=True) if is_needed]
            found = iter(
                torch.autograd.grad(ctx.plain(*inputs), wanted, gradient, create_graph=wants_graph, allow_unused=True)
            )
        return None, None, *(next(found) if is_needed else None for is_needed in needed)


def with_double_backward(output: Tensor, plain: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Give the kernels' `output` second derivatives and batched gradients, which the kernels cannot compute.

    Args:
        output: Equals `plain(*inputs)`.
        plain: The same function in torch's operations. It runs only for such a backward pass.
        *inputs: The tensors to differentiate by.
    """
    return _DoubleBackward.apply(plain, output, *inputs) if output.requires_grad else output
