"""Operator splitting: a 1D model applied along one axis after another, with an optional learned correction."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from prelowd_hpc.errors import InputError
from prelowd_hpc.numerics.boundaries import per_channel
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.operators.fast_paths import autocast
from prelowd_hpc.operators.method_context import MethodContext
from prelowd_hpc.operators.operator import Operator, rms

_LAYERS = 3


class Correction(nn.Module):
    """A small convolutional network that learns the splitting error. It has three-point stencils, and starts at zero.

    It is local because that error is: a product of derivatives along different axes. It is scaled by the size of the
    step's change, since the error falls by orders of magnitude as a trajectory smooths out.
    """

    def __init__(self, domain: Domain, width: int) -> None:
        super().__init__()
        convolution, channels = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[domain.dims - 1], len(domain.channels)
        inputs = [3 * channels] + [width] * (_LAYERS - 1)
        self.padding = "circular" if domain.is_periodic else "replicate"
        self.layers = nn.ModuleList(convolution(count, width, 3, bias=False) for count in inputs)
        self.readout = convolution(width, channels, 1, bias=False)
        nn.init.zeros_(self.readout.weight)

    def forward(self, u: Tensor, change: Tensor, gap: Tensor) -> Tensor:
        """Estimate the splitting error of one step. All tensors are (batch, channels, *grid), in normalised units.

        Args:
            u: The state before the step.
            change: What the split step adds to `u`.
            gap: The difference between the sweeps in forward and in reverse order.

        Returns:
            What to add to `u + change`.
        """
        size = rms(change)
        z = torch.cat([u, change / size, gap / size], 1)
        for layer in self.layers:
            z = nn.functional.gelu(layer(nn.functional.pad(z, (1, 1) * (u.ndim - 2), self.padding)))
        return size * self.readout(z)


PRELOWD = {
    "section": "split",
    "vectors": True,
    "configs": {
        "S0": {"samples": False, "steps": False, "options": {"correction_width": 0, "tune_source": False}},
        "S1": {},
    },
}


class Split(Operator):
    """Dimensional splitting: one step of a 1D model along each axis in turn.

    Args:
        domain: The target's. Along each axis, a vector's components are swapped so that the 1D model sees the one along
            that axis first.
        line: The 1D model.
        average_orders: Average the sweeps in forward and reverse order, which cancels the leading error of splitting
            (symmetrically weighted sequential splitting; Strang, 1963).
        correction_width: The width of a `Correction`, or 0 for none. It starts at zero.
    """

    kind = "split"

    def __init__(self, domain: Domain, line: Operator, average_orders: bool, correction_width: int) -> None:
        super().__init__(domain, {"average_orders": average_orders, "correction_width": correction_width})
        if line.domain.dims != 1:
            raise InputError(f"Splitting needs a 1D model, and this one has {line.domain.dims} dimensions.")
        self.line = line
        self.correction = Correction(domain, correction_width) if correction_width else None
        order = tuple(range(domain.dims))
        self._orders = (order, order[::-1]) if average_orders and domain.dims > 1 else (order,)
        self._views = [
            domain.indices([domain.components_along(axis)[name] for name in line.domain.channels]) for axis in order
        ]
        # For each channel, the line's channel whose units it has.
        known = line.domain.channels
        like = [name if name in known else domain.vector_of(name)[0] for name in domain.channels]
        self._like = [known.index(name) if name in known else 0 for name in like]

    def advance(self, x: Tensor) -> Tensor:
        results = torch.stack([self._sweep(x, order) for order in self._orders])
        v = results.mean(0)
        if self.correction is None:
            return v
        offset, unit = self.line.units(_picked(x, self._views[0]))
        if self.line.has_scales:
            assert isinstance(offset, Tensor)
            assert isinstance(unit, Tensor)
            offset, unit = (
                per_channel(offset.flatten()[self._like], x),
                _picked(unit.view(-1, *offset.shape), self._like),
            )
        with autocast(x.device, None):
            return v + unit * self.correction((x - offset) / unit, (v - x) / unit, (results[0] - results[-1]) / unit)

    def _sweep(self, u: Tensor, order: Sequence[int]) -> Tensor:
        """Advance (batch, channels, *grid) by one step of the 1D model along each axis of `order` in turn."""
        for axis in order:
            view = self._views[axis]
            lines = _picked(u, view).movedim((1, 2 + axis), (-2, -1))  # (batch, *other axes, channels, points)
            moved = self.line(lines.flatten(0, -3)).reshape(lines.shape).movedim((-2, -1), (1, 2 + axis))
            if view == list(range(u.shape[1])):
                u = moved
            else:
                u = torch.stack([moved[:, view.index(i)] if i in view else u[:, i] for i in range(u.shape[1])], 1)
        return u

    def loss_units(self) -> Tensor | None:
        units = self.line.loss_units()
        return None if units is None else torch.stack([units[place] for place in self._like])

    def footprint(self, grid: Sequence[int], on_kernels: bool) -> int:
        return self.line.footprint(grid[:1], False) * math.prod(grid[1:])

    def padded_shape(self, grid: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.line.padded_shape([points])[0] for points in grid)

    @property
    def source(self) -> Operator:
        return self.line


def _picked(u: Tensor, places: list[int]) -> Tensor:
    return u if places == list(range(u.shape[1])) else torch.stack([u[:, place] for place in places], 1)


def build(domain: Domain, source: Operator, *, average_orders: bool, correction_width: int) -> Split:
    """Build the splitting of the 1D model `source` on `domain`. The options are those of `Split`."""
    return Split(domain, source, average_orders, correction_width)


def prepare(start: MethodContext, *, average_orders: bool, correction_width: int, tune_source: bool) -> Operator:
    """Wrap the 1D source model in a `Split`. Its weights train only with `tune_source`."""
    assert start.source
    start.source.requires_grad_(tune_source)
    return start.own(average_orders=average_orders, correction_width=correction_width)
