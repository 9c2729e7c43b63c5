"""`Operator`, the base of every model: scaling, boundary padding, inputs that are not predicted, and other grids."""

import copy
import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prelowd_hpc.errors import InputError
from prelowd_hpc.io.model_description import ModelDescription
from prelowd_hpc.numerics.boundaries import BoundaryPadding, crop, per_channel
from prelowd_hpc.numerics.data_info import DataInfo, quantity
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.plugins.architecture import PREDICTIONS, SCALES, size_of
from prelowd_hpc.plugins.plugin import Plugin


class Operator(nn.Module):
    """A time stepper: it maps a snapshot (batch, channels, *grid) to the next. A subclass supplies `advance`.

    Call it on a tensor or a NumPy array of any real type, with values at the cell centres of its own grid. For other
    grids, times, boundaries or dimensions, use `rollout`.

    Args:
        domain: Its channels, boundaries and grid.
        options: What its plugin's `build` needs to make it again.
        continued: Whether `advance` assumes periodic data, so that other fields are padded for it.
        mirrors: Whether that padding mirrors at walls and fixed values. If not, `advance` handles those itself.

    Attributes:
        data_info: The spacing, time step, units, offsets and range of the data that it was fitted to, if known.
        adds_offsets: Whether a call takes and returns physical values, as for every model that a user is given.
            Otherwise they are less `data_info.offsets`, as in training.
        largest: The greatest magnitude of each channel in a study's training data, less the offsets, if it is known.
        held_out: From `train` or `discover`: the mean relative L2 `error` of a rollout over the data that was held out,
            that of `persistence`, and a `description` of that data. None if nothing was held out.
        fields_with_sources: Of a 1D network from `train`: those with a reaction or a source in its training data.
            None if that is not known.
    """

    kind: str
    data_info: DataInfo | None = None
    adds_offsets: bool = False
    largest: Sequence[float] = ()
    held_out: dict[str, Any] | None = None
    fields_with_sources: Sequence[str] | None = None
    channel_mean: Tensor
    channel_std: Tensor
    change_std: Tensor  # the typical change in a step, in the model's units
    keeps_mean: Tensor  # 1 for each channel whose mean a step leaves as it is, and else 0
    bounds_variance: Tensor  # 1 for each channel whose variance a step never raises in evaluation mode, and else 0
    carried: Tensor  # for each channel, whether it is an input that is handed on unchanged

    def __init__(
        self, domain: Domain, options: dict[str, Any], *, continued: bool = False, mirrors: bool = True
    ) -> None:
        super().__init__()
        self.domain, self.options = domain, options
        self.plugin: Plugin | None = None  # that built it, if that is not the package's own of its kind
        self.scale, self.predicts, self.conserve = SCALES[0], PREDICTIONS[0], False
        self.padding = BoundaryPadding(domain, mirrors) if continued and not domain.is_periodic else None
        self._shape, self._predicted = (domain.dims, len(domain.channels)), domain.indices(domain.predicted)
        self.has_inputs, self.has_scales = len(domain.predicted) < len(domain.channels), False
        if self.has_inputs:
            carried = [name not in domain.predicted for name in domain.channels]
            self.register_buffer("carried", torch.tensor(carried, device="cpu"), persistent=False)

    def __call__(self, u: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(u, Tensor) and u.dtype == torch.float32 and not self.adds_offsets:
            return super().__call__(u, *args, **kwargs)
        if not isinstance(u, Tensor):
            if not isinstance(u, np.ndarray) or u.dtype.kind not in "fiu":
                found = f"an array of {u.dtype}" if isinstance(u, np.ndarray) else f"a {type(u).__name__}"
                raise InputError(
                    f"A model is called on a tensor or a NumPy array of real numbers, not on {found}. For a Dataset, a "
                    "DataArray or a file, use rollout(model, start, steps=1)."
                )
            values = torch.from_numpy(np.array(u, np.float32 if u.dtype.str[1:] == "f4" else np.float64, order="C"))
            with torch.no_grad():
                return self(values.to(any_weight(self, values).device), *args, **kwargs).cpu().numpy()
        if u.is_complex():
            raise InputError("A model takes real numbers. Give the real and the imaginary part as two channels.")
        u, offsets = u if u.is_floating_point() else u.double(), self.offsets if self.adds_offsets else ()
        if not any(offsets) and u.dtype != torch.float64:
            return super().__call__(u, *args, **kwargs)
        self.check_input(u)
        shift = per_channel(torch.tensor(offsets or [0.0], dtype=u.dtype, device=u.device), u)
        return super().__call__((u - shift).to(any_weight(self, u).dtype), *args, **kwargs).to(u.dtype) + shift

    @property
    def offsets(self) -> tuple[float, ...]:
        """The constant that is subtracted from each channel before the model sees it."""
        return tuple(map((self.data_info or DataInfo()).offset_of, range(len(self.domain.channels))))

    def trained_range(self) -> dict[str, tuple[float, float]]:
        """The lowest and highest value of each channel in the training data, less the offsets. Empty if not known."""
        ranges = [(-size, size) for size in self.largest]
        if self.data_info and self.data_info.value_range:
            ranges = [(a - by, b - by) for (a, b), by in zip(self.data_info.value_range, self.offsets, strict=True)]
        return dict(zip(self.domain.channels, ranges, strict=False))

    def without_offsets(self) -> "Operator":
        """The same model, sharing its weights, for values from which the offsets have been subtracted."""
        if not self.adds_offsets:
            return self
        model = copy.copy(self)
        model.adds_offsets = False
        return model

    def adapted_to(self, domain: Domain, info: DataInfo) -> "Operator":
        """Return the model that takes one time step of other data.

        An equation is evaluated on that data's grid, times and boundaries. A neural operator takes another resolution
        of its own box, and whole steps of its own. Either is lifted if the data has more dimensions.

        Args:
            domain: The data's boundaries and grid. Its channels have the model's names and order, followed or
                interleaved by the components that vectors gain.
            info: The data's spacing and time step, with the model's field units and offsets. What either side does
                not know is taken to be equal.

        Returns:
            A model that may share weights with this one.

        Raises:
            InputError: If the model cannot step such data.
        """
        from prelowd_hpc.operators.adaptation import adapt_network  # which builds on this module

        if domain.dims < self.domain.dims:
            raise InputError(
                f"The data is read as {domain.dims}D with {len(domain.channels)} channels, but the model is "
                f"{self.domain.dims}D with {len(self.domain.channels)}. Check --axes and --fields."
            )
        own = self.data_info or DataInfo()
        spacings = tuple(ratio or 1.0 for ratio in info.spacing_ratios(own, domain.dims))
        equation = self._adapted(domain, spacings, info.dt_ratio(own) or 1.0)
        model = copy.copy(adapt_network(self, domain, info) if equation is None else equation)
        model.adds_offsets = self.adds_offsets
        model.data_info = self._info_on(domain, info, keeps_box=equation is None)
        return model

    def _adapted(self, domain: Domain, spacings: Sequence[float], time: float) -> "Operator | None":
        """Return an equation's solver for other data, or None for a neural operator. Equations override this.

        `spacings` (one per axis) and `time` are the data's grid spacing and time step, divided by the model's.
        """
        return None

    def _info_on(self, domain: Domain, info: DataInfo, keeps_box: bool) -> DataInfo:
        """Complete the `info` of data on `domain` with the model's spacing and time step, where it states none.

        With `keeps_box` a missing spacing is chosen so that the box is as long as the model's, and otherwise it is the
        model's spacing. The value range is always that of the model's training data.
        """
        own, ours, steps = self.data_info or DataInfo(), self.domain, []
        for axis in range(domain.dims):
            spacing, units = own.spacing_of(axis)
            if spacing and keeps_box and ours.grid and domain.grid:
                spacing *= ours.grid[axis if axis < ours.dims else 0] / domain.grid[axis]
            steps.append(info.spacing_of(axis) if info.spacing_of(axis)[0] else (spacing, units))
        # A component that is new is like its vector's first.
        places = ours.indices(
            [name if name in ours.channels else domain.vector_of(name)[0] for name in domain.channels]
        )
        return dataclasses.replace(
            info,
            spacing=tuple(spacing for spacing, _ in steps),
            length_units=tuple(units for _, units in steps),
            dt=info.dt or own.dt,
            time_units=(info.time_units or own.time_units) if info.dt else own.time_units,
            value_range=tuple(own.value_range[place] for place in places) if own.value_range else (),
        )

    def summary(self) -> list[str]:
        """Describe the model for `repr`: a line for its kind and time step, each axis, each channel and its error."""
        domain, info = self.domain, self.data_info or DataInfo()
        weights = sum(weight.numel() for weight in self.parameters())
        step = f"steps of {quantity(info.dt, info.time_units)}" if info.dt else "steps of an unknown length"
        lines = [f"{self.kind} in {domain.dims}D, with {weights:,} weights and {step}"]
        for axis, kind in enumerate(domain.boundaries):
            spacing, units = info.spacing_of(axis)
            cells = f"{domain.grid[axis]} cells" if domain.grid else "cells"
            width = f" of {quantity(spacing, units)}" if spacing else ""
            lines.append(f"{'xyz'[axis : axis + 1] or axis}: {cells}{width}, {kind}")
        for place, name in enumerate(domain.channels):
            role = "field" if name in domain.predicted else "static field" if name in domain.static else "parameter"
            low, high = info.value_range[place] if info.value_range else (None, None)
            seen = f", fitted from {low:.6g} to {quantity(high, info.units_of(place))}" if high is not None else ""
            lines.append(f"{name}: {role}{seen}")
        if scored := self.held_out:
            lines.append(
                f"held-out error {100 * scored['error']:.3g}% (persistence {100 * scored['persistence']:.3g}%), on "
                f"{scored['description']}"
            )
        return lines

    def __repr__(self) -> str:
        return "\n  ".join(self.summary())

    def set_units(self, scale: str, predicts: str, conserve: bool = False) -> None:
        """Choose how values are normalised for the network.

        Args:
            scale: "none", "rms" (of each sample) or "channels" (each one's mean and standard deviation). Channels that
                are not predicted are standardised under all three, since a coefficient may be of any size.
            predicts: "state", or "change" if the network's output is added to its input.
            conserve: Whether channels keep their mean, and gain no variance, if that holds in the training data.
        """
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
        self.conserve = conserve
        if conserve:
            self.register_buffer("keeps_mean", torch.zeros(count))
            self.register_buffer("bounds_variance", torch.zeros(count))

    def advance(self, x: Tensor) -> Tensor:
        """Take the step itself, on normalised and padded values: from (batch, channels, *grid) to the same shape."""
        raise NotImplementedError

    def check_input(self, u: Tensor) -> None:
        """Raise an InputError unless `u` is (batch, channels, *grid) with the model's channels and dimension."""
        dims, channels = self._shape
        if u.ndim != dims + 2 or u.shape[1] != channels:
            raise InputError(
                f"This model takes (batch, {channels}, *grid) with {dims} grid axes, not {tuple(u.shape)}."
            )

    def forward(self, u: Tensor) -> Tensor:
        """Advance (batch, channels, *grid) by one time step: normalise, pad, call `advance`, and undo the first two."""
        self.check_input(u)
        if u.shape[0] == 0:
            return self.forward_of_empty_batch(u)
        is_bare = self.scale == "none" and self.predicts == "state" and not self.conserve
        if is_bare and self.padding is None and not self.has_inputs:
            return self.advance(u)
        ramp = 0.0 if self.padding is None else self.padding.ramp(u)
        offset, unit = self.units(u - ramp)
        x = (u - ramp - offset) / unit
        y = self.advance(x) if self.padding is None else crop(self.advance(self.padding(x)), u.shape[2:])
        if self.predicts == "change":
            v = u + y * (unit * per_channel(self.change_std, u))
        else:
            v = y * unit + (offset + ramp)
        if self.conserve:
            v = v - per_channel(self.keeps_mean, u) * (v - u).mean(list(range(2, u.ndim)), keepdim=True)
            if not self.training:  # in training the loss must see the growth, so that the network unlearns it
                v = v - per_channel(self.bounds_variance, u) * _excess(u, v)
        return torch.where(per_channel(self.carried, u), u, v) if self.has_inputs else v

    def forward_of_empty_batch(self, u: Tensor) -> Tensor:
        """Return an empty output for a batch of no samples, which FFTs would refuse.

        It steps one dummy sample and drops it, so that the weights still get gradients, of zero.
        """
        return self.forward(torch.cat([u, u.new_ones(1, *u.shape[1:])]))[:0]

    def units(self, u: Tensor) -> tuple[Tensor | float, Tensor | float]:
        """Return the offset and the scale with which the network sees `(u - offset) / scale`.

        Each is a number, or a tensor that broadcasts against `u`, (batch, channels, *grid).
        """
        offset: Tensor | float = per_channel(self.channel_mean, u) if self.has_scales else 0.0
        unit: Tensor | float = per_channel(self.channel_std, u) if self.has_scales else 1.0
        if self.scale != "rms":
            return offset, unit
        if not self.has_inputs:
            return offset, rms(u)
        return offset, torch.where(per_channel(self.carried, u), unit, rms(u[:, self._predicted]))

    def usual_values(self) -> tuple[Tensor, Tensor]:
        """Each channel's mean and standard deviation in the training data, both (channels,). 0 and 1 if unknown."""
        count = len(self.domain.channels)
        return (self.channel_mean, self.channel_std) if self.has_scales else (torch.zeros(count), torch.ones(count))

    def loss_units(self) -> Tensor | None:
        """What the default loss divides each channel by, (channels,), so that all count alike. None for no scaling."""
        return self.channel_std if self.scale == "channels" else None

    def footprint(self, grid: Sequence[int], on_kernels: bool) -> int:
        """Estimate the activations of one layer for one sample on `grid`, as a count of values. It sizes micro-batches.

        `on_kernels` says whether the C kernels compute the layer, which matters only to some subclasses.
        """
        return size_of(self.options)[0] * math.prod(self.padded_shape(grid))

    def padded_shape(self, grid: Sequence[int]) -> tuple[int, ...]:
        """The grid on which the network works."""
        return tuple(grid) if self.padding is None else self.padding.domain.padded_shape(grid)

    @property
    def network(self) -> nn.Module:
        """What its plugin's `build` returned."""
        return self

    @property
    def source(self) -> "Operator | None":
        """The pretrained model that this one wraps, such as the 1D model of a splitting, or None."""
        return None

    @property
    def description(self) -> ModelDescription:
        """All that is needed to build the model again, apart from its weights."""
        code = self.plugin.mark if self.plugin else None
        source = self.source.description if self.source else None
        return ModelDescription(
            self.kind, self.domain, self.options, self.scale, self.predicts, code, source, self.conserve
        )


class ModuleOperator(Operator):
    """An `Operator` around a plain torch module, `net`, which returns all the channels or only the predicted ones."""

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


def any_weight(model: nn.Module, default: Tensor) -> Tensor:
    """A tensor of the model's precision and on its device, or `default` if it has none."""
    tensors = itertools.chain(model.parameters(), model.buffers())
    return next((one for one in tensors if one.is_floating_point()), default)


def _excess(u: Tensor, v: Tensor) -> Tensor:
    """The least that `v` must lose to have no more spatial variance than `u`. All are (batch, channels, *grid)."""
    axes = list(range(2, u.ndim))
    deviations = [one - one.mean(axes, keepdim=True) for one in (u, v)]
    before, after = (torch.linalg.vector_norm(one, dim=axes, keepdim=True) for one in deviations)
    return deviations[1] * ((after - before).clamp_min(0) / after.clamp_min(1e-30))


def rms(u: Tensor) -> Tensor:
    """The root mean square of each sample of (batch, ...), with its dimensions kept. It is never zero."""
    return u.square().mean(list(range(1, u.ndim)), keepdim=True).clamp_min(1e-30).sqrt()


def check_sizes(**sizes: int) -> None:
    """Raise an InputError unless each keyword argument is a whole number of at least 1."""
    for name, size in sizes.items():
        if not isinstance(size, int) or size < 1:
            raise InputError(f"{name} must be a whole number of at least 1, not {size!r}.")
