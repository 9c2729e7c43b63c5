"""Operator splitting: a 1D FFNO applied along one axis after another, with an optional correction."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from prelowd_hpc.errors import InputError
from prelowd_hpc.models.correction import Correction, correct
from prelowd_hpc.models.ffno import FFNO
from prelowd_hpc.models.operator import Form, Operator, Program, Weights, fold, program, units


class Split(Operator):
    """`line` holds the 1D model's arguments. With `average_orders` the result is the mean over the axes in order and
    in reverse, which cancels the leading error of splitting.

    The correction starts at zero, so training starts from the split model's own error.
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
        self.correction = Correction(dims, channels, correction_width) if correction_width else None

    def _fold(self, form: Form) -> dict[str, Tensor]:
        correction = self.correction.named_parameters() if self.correction else ()
        line = {f"line/{name}": value for name, value in fold(self.line, form).items()}
        return line | {f"correction/{name}": value for name, value in correction}

    def _program(self, grid: Sequence[int]) -> Program:
        order = tuple(range(len(grid)))
        orders = (order, order[::-1]) if self.arguments["average_orders"] and len(grid) > 1 else (order,)
        sweeps = partial(_sweeps, tuple(program(self.line, [points]) for points in grid), orders)
        return partial(_step, sweeps, self.line.arguments["scale"])

    def _footprint(self, grid: Sequence[int], form: Form) -> int:
        return self.line.arguments["width"] * math.prod(grid)


def _part(weights: Weights, prefix: str) -> Weights:
    return {name[len(prefix) :]: value for name, value in weights.items() if name.startswith(prefix)}


def _sweeps(
    steps: Sequence[Program], orders: Sequence[Sequence[int]], weights: Weights, u: Tensor, dtype: torch.dtype
) -> Tensor:
    """The split step in each order, stacked."""
    line, results = _part(weights, "line/"), []
    for order in orders:
        v = u
        for axis in order:
            lines = v.movedim((1, 2 + axis), (-2, -1))  # (batch, *other axes, channels, points)
            v = steps[axis](line, lines.flatten(0, -3), dtype).reshape(lines.shape).movedim((-2, -1), (1, 2 + axis))
        results.append(v)
    return torch.stack(results)


def _step(sweeps: Program, scale: str, weights: Weights, u: Tensor, dtype: torch.dtype) -> Tensor:
    results, correction = sweeps(weights, u, dtype), _part(weights, "correction/")
    v = results.mean(0)
    if not correction:
        return v
    offset, unit = units(scale, weights, u)
    return v + unit * correct(correction, (u - offset) / unit, (v - u) / unit, (results[0] - results[-1]) / unit)
