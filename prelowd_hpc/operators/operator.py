"""What surrounds every network: units, boundaries, channels that are not predicted, and predicting the change."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from prelowd_hpc.errors import InputError
from prelowd_hpc.io.model_description import ModelDescription
from prelowd_hpc.numerics.boundaries import BoundaryPadding, crop, per_channel
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.plugins.architecture import PREDICTIONS, SCALES, size_of
from prelowd_hpc.plugins.plugin import Plugin


class Operator(nn.Module):
    """Maps (batch, channels, *grid) to the next snapshot. A subclass supplies `advance`.

    With `continued` it is given fields that `Edges` has continued beyond boundaries that are not periodic.
    """

    kind: str
    channel_mean: Tensor
    channel_std: Tensor
    change_std: Tensor  # the typical change in a step, in the model's units
    carried: Tensor

    def __init__(
        self, domain: Domain, options: dict[str, Any], *, continued: bool = False, mirrors: bool = True
    ) -> None:
        super().__init__()
        self.domain, self.options = domain, options
        self.plugin: Plugin | None = None  # that built it, if that is not the package's own part of its kind
        self.scale, self.predicts = SCALES[0], PREDICTIONS[0]
        self.padding = BoundaryPadding(domain, mirrors) if continued and not domain.is_periodic else None
        self._shape, self._predicted = (domain.dims, len(domain.channels)), domain.indices(domain.predicted)
        self.has_inputs, self.has_scales = len(domain.predicted) < len(domain.channels), False
        if self.has_inputs:
            carried = [name not in domain.predicted for name in domain.channels]
            self.register_buffer("carried", torch.tensor(carried, device="cpu"), persistent=False)

    def set_units(self, scale: str, predicts: str) -> None:
        """Channels that are not predicted are standardised under every scale: a coefficient may be of any size."""
        for name, value, valid in (("scale", scale, SCALES), ("predicts", predicts, PREDICTIONS)):
            if value not in valid:
                raise InputError(f"{name} must be one of {', '.join(valid)}, not {value!r}.")
        self.scale, self.predicts, count = scale, predicts, len(self.domain.channels)
        self.has_scales = scale == "channels" or self.has_inputs
        if self.has_scales:
            self.register_buffer("channel_mean", torch.zeros(count))
            self.register_buffer("channel_std", torch.ones(count))
        if predicts == "change":
            self.register_buffer("change_std", torch.ones(count))

    def advance(self, x: Tensor) -> Tensor:
        """The network itself, in the model's units."""
        raise NotImplementedError

    def check_input(self, u: Tensor) -> None:
        dims, channels = self._shape
        if u.ndim != dims + 2 or u.shape[1] != channels:
            raise InputError(
                f"This model takes (batch, {channels}, *grid) with {dims} grid axes, not {tuple(u.shape)}."
            )

    def forward(self, u: Tensor) -> Tensor:
        self.check_input(u)
        if u.shape[0] == 0:
            return self.forward_of_empty_batch(u)
        if self.padding is None and not self.has_inputs and self.scale == "none" and self.predicts == "state":
            return self.advance(u)
        ramp = 0.0 if self.padding is None else self.padding.ramp(u)
        offset, unit = self.units(u - ramp)
        x = (u - ramp - offset) / unit
        y = self.advance(x) if self.padding is None else crop(self.advance(self.padding(x)), u.shape[2:])
        if self.predicts == "change":
            v = u + y * (unit * per_channel(self.change_std, u))
        else:
            v = y * unit + (offset + ramp)
        return torch.where(per_channel(self.carried, u), u, v) if self.has_inputs else v

    def forward_of_empty_batch(self, u: Tensor) -> Tensor:
        """FFTs refuse an empty batch. One sample that is dropped again also gives each weight a gradient of zero."""
        return self.forward(torch.cat([u, u.new_ones(1, *u.shape[1:])]))[:0]

    def units(self, u: Tensor) -> tuple[Tensor | float, Tensor | float]:
        """The offset and the unit in which the network sees `u`."""
        offset: Tensor | float = per_channel(self.channel_mean, u) if self.has_scales else 0.0
        unit: Tensor | float = per_channel(self.channel_std, u) if self.has_scales else 1.0
        if self.scale != "rms":
            return offset, unit
        if not self.has_inputs:
            return offset, rms(u)
        return offset, torch.where(per_channel(self.carried, u), unit, rms(u[:, self._predicted]))

    def usual_values(self) -> tuple[Tensor, Tensor]:
        """Each channel's mean and spread in the data that the model was fitted to, as far as it knows them."""
        count = len(self.domain.channels)
        return (self.channel_mean, self.channel_std) if self.has_scales else (torch.zeros(count), torch.ones(count))

    def loss_units(self) -> Tensor | None:
        """What the default loss divides each channel by, so that small ones count as much as large ones."""
        return self.channel_std if self.scale == "channels" else None

    def footprint(self, grid: Sequence[int], on_kernels: bool) -> int:
        """Values per sample that a layer passes on."""
        return size_of(self.options)[0] * math.prod(self.padded_shape(grid))

    def padded_shape(self, grid: Sequence[int]) -> tuple[int, ...]:
        """The grid on which the network works."""
        return tuple(grid) if self.padding is None else self.padding.domain.padded_shape(grid)

    @property
    def network(self) -> nn.Module:
        """What its part's `build` returned."""
        return self

    @property
    def source(self) -> "Operator | None":
        """The model that a method's own is built around."""
        return None

    @property
    def arguments(self) -> dict[str, Any]:
        change = {"predicts": self.predicts} if self.predicts == "change" else {}
        return dict(zip(("dims", "channels"), self._shape, strict=True)) | self.options | {"scale": self.scale} | change

    @property
    def description(self) -> ModelDescription:
        code = self.plugin.mark if self.plugin else None
        source = self.source.description if self.source else None
        return ModelDescription(self.kind, self.domain, self.options, self.scale, self.predicts, code, source)


class ModuleOperator(Operator):
    """Any module, as `net`. It may return all the channels, or only those that are predicted."""

    def __init__(
        self,
        net: nn.Module,
        kind: str,
        domain: Domain,
        options: dict[str, Any],
        continued: bool,
        source: Operator | None,
    ) -> None:
        super().__init__(domain, options, continued=continued)
        self.net, self.kind = net, kind
        self._source = (source,)  # whether it is a submodule is up to `net`

    @property
    def network(self) -> nn.Module:
        return self.net

    @property
    def source(self) -> Operator | None:
        return self._source[0]

    @property
    def arguments(self) -> dict[str, Any]:
        return super().arguments | dict(zip(("dims", "channels"), self._shape, strict=True))

    def advance(self, x: Tensor) -> Tensor:
        y = self.net(x)
        if (
            not isinstance(y, Tensor)
            or y.shape[2:] != x.shape[2:]
            or y.shape[1] not in (x.shape[1], len(self._predicted))
        ):
            found = tuple(y.shape) if isinstance(y, Tensor) else type(y).__name__
            raise InputError(
                f"{self.kind} was given (batch, channels, *grid) = {tuple(x.shape)} and returned {found}. "
                "It must return a tensor of the same shape."
            )
        if y.shape[1] == x.shape[1]:
            return y.to(x.dtype)
        return y.to(x.dtype)[:, [self._predicted.index(i) if i in self._predicted else 0 for i in range(x.shape[1])]]


def rms(u: Tensor) -> Tensor:
    """Of each sample, and never zero."""
    return u.square().mean(list(range(1, u.ndim)), keepdim=True).clamp_min(1e-30).sqrt()


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise InputError(f"{name} must be a whole number of at least 1, not {size!r}.")
