"""An FFNO's weights in one tensor, laid out for the kernels. Widths are filled up with zeros to whole vectors."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prelowd_hpc import kernels

Entry = tuple[Tensor | None, Tensor | None]  # a weight and its bias. A block that is missing has neither


class Layout(NamedTuple):
    blocks: Tensor  # the `Block`s of kernels/network.h
    shapes: Tensor  # the `Shape`s of kernels/packing.c
    dense_size: int  # floats. The dense blocks come first
    size: int

    def call(self, name: str, tensors: Sequence[Tensor | None], *others: Tensor | int) -> None:
        places = kernels.words(*tensors)
        kernels.call(name, len(tensors) // 2, self.blocks, self.shapes, ctypes.addressof(places), *others)


@functools.lru_cache(maxsize=64)
def _layout(shapes: tuple[Sequence[int] | None, ...], flags: tuple[tuple[bool, bool], ...], lanes: int) -> Layout:
    blocks, at, ends = [[0] * 5 for _ in shapes], 0, []
    for axes in (2, 4):
        for place, shape in enumerate(shapes):
            if shape is not None and len(shape) == axes:
                outputs, inputs = (size + -size % lanes for size in shape[:2])
                blocks[place] = [at, inputs, outputs, *flags[place]]
                at += (1 + inputs) * outputs if axes == 2 else 3 * shape[2] * inputs * outputs
        ends.append(at)
    sizes = [(*(shape or ()), 0, 0, 0)[:3] for shape in shapes]
    first, second = (torch.tensor(table, dtype=torch.int64, device="cpu") for table in (blocks, sizes))
    return Layout(first, second, *ends)


class _Pack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layout: Layout, with_gradient: bool, *flat: Tensor | None) -> tuple[Tensor, Tensor]:
        weights = torch.zeros(layout.size, dtype=torch.float32, device="cpu")
        backwards = weights.new_zeros(layout.size if with_gradient else layout.dense_size)
        given = [None if one is None else one.contiguous() for one in flat]
        layout.call("pack", given, weights, backwards, with_gradient)
        ctx.layout, ctx.shapes = layout, [None if one is None else one.shape for one in flat]
        ctx.mark_non_differentiable(backwards)
        ctx.set_materialize_grads(False)
        return weights, backwards

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        found: list[Tensor | None] = [None] * len(ctx.shapes)
        if gradient is not None:
            for at in range(0, len(found), 2):
                if any(ctx.needs_input_grad[2 + at : 4 + at]):
                    found[at : at + 2] = (one and gradient.new_empty(one) for one in ctx.shapes[at : at + 2])
            ctx.layout.call("unpack", found, gradient.contiguous())
        return None, None, *found


def pack(entries: Sequence[Entry], rounds: Sequence[bool]) -> tuple[Layout, Tensor, Tensor]:
    """The layout, the weights, and the weights that take a gradient back. Autograd can differentiate it once."""
    if any(one is not None and not (one.is_cpu and one.dtype is torch.float32) for entry in entries for one in entry):
        raise TypeError("Some of the model's weights are float32 on the CPU, and others are not.")
    shapes = tuple(None if weight is None else weight.shape for weight, _ in entries)
    trains = tuple(any(one is not None and one.requires_grad for one in entry) for entry in entries)
    layout = _layout(shapes, tuple(zip(trains, rounds, strict=True)), kernels.lanes())
    weights, backwards = _Pack.apply(layout, torch.is_grad_enabled(), *(one for entry in entries for one in entry))
    return layout, weights, backwards
