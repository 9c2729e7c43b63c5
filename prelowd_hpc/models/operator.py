"""What all kinds of model share: a forward pass in two halves, and the scaling of inputs."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from prelowd_hpc.errors import InputError
from prelowd_hpc.study.sections import READOUTS, SCALES

Weights = Mapping[str, Tensor]
# A pure function of folded weights, a batch, and the type of the inner products. This is what gets compiled.
Program = Callable[[Weights, Tensor, torch.dtype], Tensor]
# Three ways to compute one function: in plain operations; for products in half precision; and tuned to a CPU's cache.
Form = Literal["plain", "half", "blocks"]


class Operator(nn.Module):
    """Maps (batch, channels, *grid) to the next snapshot. `arguments` are those that rebuild it.

    `_fold` does all that depends on the weights alone, once per step; the `_program` does the rest.
    """

    kind: ClassVar[str]

    def __init__(self, sizes: dict[str, int], **options: Any) -> None:
        super().__init__()
        for name, size in sizes.items():
            if not isinstance(size, int) or size < 1:
                raise InputError(f"{name} must be a whole number of at least 1, not {size!r}.")
        self.arguments: dict[str, Any] = sizes | options
        for name, valid in (("readout", READOUTS), ("scale", SCALES)):
            if name in options and options[name] not in valid:
                raise InputError(f"{name} must be one of {', '.join(valid)}, not {options[name]!r}.")
        if options.get("scale") == "channels":
            self.register_buffer("channel_mean", torch.zeros(sizes["channels"]))
            self.register_buffer("channel_std", torch.ones(sizes["channels"]))

    def forward(self, u: Tensor) -> Tensor:
        dims, channels = self.arguments["dims"], self.arguments["channels"]
        if u.ndim != dims + 2 or u.shape[1] != channels:
            raise InputError(
                f"This model takes (batch, {channels}, *grid) with {dims} grid axes, not {tuple(u.shape)}."
            )
        return program(self, u.shape[2:])(fold(self), u, u.dtype)

    def _fold(self, form: Form) -> dict[str, Tensor]:
        return dict(self.named_parameters())

    def _program(self, grid: Sequence[int]) -> Program:
        raise NotImplementedError

    def _footprint(self, grid: Sequence[int], form: Form) -> int:
        return self.arguments.get("width", self.arguments["channels"]) * math.prod(grid)


def fold(model: Operator, form: Form = "plain") -> dict[str, Tensor]:
    """The weights as the model's program takes them."""
    return model._fold(form) | {name.rpartition(".")[2]: value for name, value in model.named_buffers()}


def program(model: Operator, grid: Sequence[int]) -> Program:
    scale = model.arguments.get("scale", "none")
    return model._program(grid) if scale == "none" else partial(_scaled, scale, model._program(grid))


def footprint(model: Operator, grid: Sequence[int], form: Form) -> int:
    """Values per sample that a layer passes on."""
    return model._footprint(grid, form)


def units(scale: str, weights: Weights, u: Tensor) -> tuple[Tensor | float, Tensor | float]:
    """The offset and the unit in which a model sees `u`."""
    if scale == "rms":
        return 0.0, u.square().mean(list(range(1, u.ndim)), keepdim=True).clamp_min(1e-30).sqrt()
    if scale == "channels":
        return per_channel(weights["channel_mean"], u), per_channel(weights["channel_std"], u)
    return 0.0, 1.0


def per_channel(values: Tensor, u: Tensor) -> Tensor:
    return values.view(-1, *[1] * (u.ndim - 2))


def _scaled(scale: str, inner: Program, weights: Weights, u: Tensor, dtype: torch.dtype) -> Tensor:
    offset, unit = units(scale, weights, u)
    return inner(weights, (u - offset) / unit, dtype) * unit + offset


@torch.no_grad()
def fit_channel_scales(model: Operator, trajectories: Tensor) -> None:
    """Each channel's mean and spread over (samples, snapshots, channels, *grid). A constant one keeps its size."""
    if model.arguments.get("scale") == "channels":
        moments = [torch.var_mean(one.transpose(0, 1).flatten(1).double(), 1, correction=0) for one in trajectories]
        variances, means = (torch.stack(column) for column in zip(*moments, strict=True))
        mean, std = means.mean(0), (variances.mean(0) + means.var(0, correction=0)).sqrt()
        model.get_buffer("channel_mean").copy_(mean)
        model.get_buffer("channel_std").copy_(torch.where(std > 1e-7 * mean.abs(), std, mean.abs().clamp_min(1)))
