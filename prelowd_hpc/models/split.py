"""Operator splitting: a 1D FFNO applied along one axis after another, with an optional correction on the whole grid."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prelowd_hpc.errors import InputError
from prelowd_hpc.models.ffno import FFNO
from prelowd_hpc.models.operator import Form, Operator, Program, Weights, fold, program, units


class Split(Operator):
    """`line` holds the 1D model's arguments. With `average_orders` the result is the mean over the axes in order and
    in reverse, which cancels the leading error of splitting.

    The correction is a narrow FFNO that reads the input and the split step. Its readout starts at zero, so training
    starts from the split model's own error.
    """

    kind = "split"

    def __init__(
        self, dims: int, *, channels: int, line: dict[str, Any], average_orders: bool, correction_width: int
    ) -> None:
        super().__init__(
            {"dims": dims, "channels": channels},
            line=line,
            average_orders=average_orders,
            correction_width=correction_width,
        )
        if line["dims"] != 1:
            raise InputError(f"Splitting needs a 1D model, and this one has {line['dims']} dimensions.")
        self.line = FFNO(**line)
        self.correction: FFNO | None = None
        if correction_width:
            self.correction = FFNO(
                dims, width=correction_width, modes=line["modes"], layers=line["layers"], channels=2 * channels
            )
            for weight in self.correction.readout.parameters():
                nn.init.zeros_(weight)

    def _fold(self, form: Form) -> dict[str, Tensor]:
        parts = {"line": self.line} | ({"correction": self.correction} if self.correction else {})
        return {f"{part}/{name}": value for part, model in parts.items() for name, value in fold(model, form).items()}

    def _program(self, grid: Sequence[int]) -> Program:
        order = tuple(range(len(grid)))
        orders = (order, order[::-1]) if self.arguments["average_orders"] and len(grid) > 1 else (order,)
        split = partial(_split, tuple(program(self.line, [points]) for points in grid), orders)
        if self.correction is None:
            return split
        return partial(_corrected, split, program(self.correction, grid), self.line.arguments["scale"])

    def _footprint(self, grid: Sequence[int], form: Form) -> int:
        return self.line.arguments["width"] * math.prod(grid)


def _part(weights: Weights, prefix: str) -> Weights:
    return {name[len(prefix) :]: value for name, value in weights.items() if name.startswith(prefix)}


def _split(
    steps: Sequence[Program], orders: Sequence[Sequence[int]], weights: Weights, u: Tensor, dtype: torch.dtype
) -> Tensor:
    line, results = _part(weights, "line/"), []
    for order in orders:
        v = u
        for axis in order:
            lines = v.movedim((1, 2 + axis), (-2, -1))  # (batch, *other axes, channels, points)
            v = steps[axis](line, lines.flatten(0, -3), dtype).reshape(lines.shape).movedim((-2, -1), (1, 2 + axis))
        results.append(v)
    return torch.stack(results).mean(0)


def _corrected(
    split: Program, correction: Program, scale: str, weights: Weights, u: Tensor, dtype: torch.dtype
) -> Tensor:
    v = split(weights, u, dtype)
    offset, unit = units(scale, weights, u)
    change = correction(_part(weights, "correction/"), torch.cat([(u - offset) / unit, (v - u) / unit], 1), dtype)
    return v + unit * change[:, : u.shape[1]]
