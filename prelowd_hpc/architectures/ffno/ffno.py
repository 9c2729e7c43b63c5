"""The Factorized Fourier Neural Operator (FFNO; Tran et al., 2023) as plain modules.

`folded` and `native` compute the same function faster.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module

from prelowd_hpc import kernels
from prelowd_hpc.architectures.ffno import folded, native
from prelowd_hpc.architectures.ffno.cosine_sine import ParityLift, parity_mask
from prelowd_hpc.architectures.ffno.native import with_double_backward
from prelowd_hpc.architectures.ffno.reference import reference_forward
from prelowd_hpc.errors import InputError
from prelowd_hpc.numerics.domain import MIRRORED, Domain
from prelowd_hpc.numerics.fourier import mode_weights, truncated_dft
from prelowd_hpc.operators.fast_paths import Foldable, Form, autocast, has_global_hooks, is_traced, is_unmodified
from prelowd_hpc.operators.operator import Operator, check_sizes

PRELOWD = {"settings": ["width", "modes", "layers", "share_axes", "readout"], "half_precision": True}


class FactorizedSpectralLayer(nn.Module):
    """A spectral convolution along each axis, summed, and then a pointwise feed-forward network.

    It maps the hidden features, (batch, *grid, width), to what the residual connection adds to them.
    """

    kept: Tensor | None

    def __init__(self, domain: Domain, width: int, modes: int, axes: int) -> None:
        super().__init__()
        self.fourier = nn.ParameterList([mode_weights(width, modes) for _ in range(axes)])
        self.ff1 = nn.Linear(width, 2 * width)
        self.ff2 = nn.Linear(2 * width, width)
        self.mirrored = tuple(kind in MIRRORED for kind in domain.boundaries)
        self.register_buffer("kept", parity_mask(domain, width) if any(self.mirrored) else None, persistent=False)

    def forward(self, z: Tensor) -> Tensor:
        terms = [self.spectral_convolution(z, axis) for axis in range(z.ndim - 2)]
        return self.ff2(self.ff1(sum(terms[1:], terms[0])).relu())

    def spectral_convolution(self, z: Tensor, axis: int) -> Tensor:
        """Transform one axis, multiply each of the lowest modes by its complex matrix, and transform back.

        Args:
            z: The hidden features, (batch, *grid, width).
            axis: The axis of the grid, from 0.

        Returns:
            A tensor shaped like `z`, without the higher modes along that axis.
        """
        weight = self.fourier[axis % len(self.fourier)]
        basis = truncated_dft(z.shape[axis + 1], weight.shape[2], weight, self.kept is not None and self.mirrored[axis])
        real, imaginary = weight.unbind(3)
        blocks = torch.stack([torch.stack([real, imaginary]), torch.stack([-imaginary, real])])
        if self.kept is not None:
            kept = self.kept[axis].view(2, -1)
            blocks = blocks * (kept[:, None, :, None] & kept[None, :, None, :])[..., None]
        spectrum = (z.movedim(axis + 1, -1) @ basis.analysis.T).unflatten(-1, (-1, 2))
        mixed = torch.einsum("...imp,pqiom->...omq", spectrum, blocks).flatten(-2)
        return (mixed @ basis.synthesis.T).movedim(-1, axis + 1)


class FFNO(Operator, Foldable):
    """The Factorized Fourier Neural Operator (Tran et al., 2023, arXiv 2111.13802).

    It maps a snapshot, (batch, channels, *grid), to the next one, on any grid that holds its modes.

    Args:
        dims: The number of space dimensions, all periodic; or a `Domain`, which also gives the channels.
        width: The number of hidden channels.
        modes: The Fourier modes that are kept along each axis, from wavenumber 0.
        layers: The number of spectral layers.
        channels: The number of fields.
        share_axes: Whether all axes use one set of Fourier weights.
        readout: "residual" to read the sum of all layers, or "branch" to read the last feed-forward output alone.
        scale: "none"; "rms" to divide each input by its root mean square; or "channels" to standardise each channel
            by the buffers `channel_mean` and `channel_std`.
        predicts: "state", or "change" to add the output to the input, in units of the buffer `change_std`.
        conserve: Whether to restore the means that the buffer `keeps_mean` marks, and to cap the variances that
            `bounds_variance` marks.
        images: Whether walls and Dirichlet boundaries are treated by mirror images on a doubled axis, in place of
            cosine and sine series. The network is then periodic, as training on plane waves needs.
    """

    kind = "ffno"

    def __init__(
        self,
        dims: int | Domain = 1,
        *,
        width: int = 128,
        modes: int = 16,
        layers: int = 4,
        channels: int = 1,
        share_axes: bool = True,
        readout: str = "residual",
        scale: str = "none",
        predicts: str = "state",
        conserve: bool = False,
        images: bool = False,
    ) -> None:
        if not isinstance(domain := dims, Domain):
            check_sizes(dims=domain, channels=channels)
            domain = Domain.plain(domain, channels)
        check_sizes(width=width, modes=modes, layers=layers)
        if readout not in ("residual", "branch"):
            raise InputError(f"readout must be one of residual, branch, not {readout!r}.")
        options = {"width": width, "modes": modes, "layers": layers, "share_axes": share_axes, "readout": readout}
        super().__init__(domain, options | ({"images": True} if images else {}), continued=True, mirrors=images)
        self.set_units(scale, predicts, conserve)
        domain = domain.unmirrored() if images else domain
        self._mirrored = tuple(kind in MIRRORED for kind in domain.boundaries)
        self.has_wall_series = any(self._mirrored)
        self.lift = ParityLift(domain, width) if self.has_wall_series else nn.Linear(len(domain.channels), width)
        self.layers = nn.ModuleList(
            FactorizedSpectralLayer(domain, width, modes, 1 if share_axes else domain.dims) for _ in range(layers)
        )
        self.readout = nn.Linear(width, len(domain.channels))

    def advance(self, x: Tensor) -> Tensor:
        if self.held is not None:
            with autocast(x.device, None):
                return (native if isinstance(self.held, native.Native) else folded).forward(self.held, x)
        if not is_traced(x) and self.can_fold():
            if kernels.can_take(x) and all(map(kernels.can_take, self.parameters())):
                return self._on_kernels(x)
            return self._plainly(x)
        z = branch = self.lift(x.movedim(1, -1))
        for layer in self.layers:
            branch = layer(z)
            z = z + branch
        return self.readout(z if self.options["readout"] == "residual" else branch).movedim(-1, 1)

    def _plainly(self, x: Tensor) -> Tensor:
        return folded.forward(folded.fold(*self._parts(), "plain", None, ()), x)

    def _on_kernels(self, x: Tensor) -> Tensor:
        output = native.forward(native.fold(*self._parts()), x)
        names, parameters = zip(*self.named_parameters(), strict=True)

        def plain(x: Tensor, *values: Tensor) -> Tensor:
            with _reparametrize_module(self, dict(zip(names, values, strict=True)), tie_weights=True):
                return self._plainly(x)

        return with_double_backward(output, plain, x, *parameters)

    def can_fold(self) -> bool:
        def is_plain(layer: Any) -> bool:
            return (
                is_unmodified(layer, FactorizedSpectralLayer)
                and is_unmodified(layer.fourier, nn.ParameterList)
                and len(layer.fourier) == (1 if self.options["share_axes"] else self.domain.dims)
                and all(weight.shape[2] == self.options["modes"] for weight in layer.fourier)
                and layer.mirrored == self._mirrored
                and is_unmodified(layer.ff1, nn.Linear)
                and is_unmodified(layer.ff2, nn.Linear)
            )

        ends = is_unmodified(self.lift, ParityLift if self.has_wall_series else nn.Linear) and is_unmodified(
            self.readout, nn.Linear
        )
        return ends and len(self.layers) > 0 and all(is_plain(one) for one in self.layers) and not has_global_hooks()

    def fold(self, form: Form, dtype: torch.dtype | None, sizes: Sequence[int]) -> folded.Folded | native.Native:
        if form == "native" and kernels.can_take(self.readout.weight):
            return native.fold(*self._parts(), half=dtype is not None)
        return folded.fold(*self._parts(), form, dtype, sizes)

    def _parts(self) -> tuple[nn.Module, list[nn.Module], nn.Module, int, bool]:
        return self.lift, list(self.layers), self.readout, self.domain.dims, self.options["readout"] == "residual"

    def footprint(self, grid: Sequence[int], on_kernels: bool) -> int:
        only_coefficients = on_kernels and len(grid) == 1 and not self.has_wall_series
        return self.options["width"] * (
            2 * self.options["modes"] if only_coefficients else math.prod(self.padded_shape(grid))
        )


def build(
    domain: Domain, *, width: int, modes: int, layers: int, share_axes: bool, readout: str, images: bool = False
) -> FFNO:
    """Build an FFNO for `domain`. The options are those of `FFNO`."""
    return FFNO(domain, width=width, modes=modes, layers=layers, share_axes=share_axes, readout=readout, images=images)


def groups(model: Any) -> list[tuple[nn.Module, list[nn.Module]]]:
    """Each layer's Fourier weights and its feed-forward network, which fine-tuning may freeze apart."""
    return [(layer.fourier, [layer.ff1, layer.ff2]) for layer in model.layers]


def transfer(source: Any, target: Any) -> None:
    """Copy the weights to an FFNO of as many dimensions or more, in place.

    Each axis that the source has keeps its Fourier weights, and new axes cycle through them.
    """
    weights = dict(source.named_parameters())
    for name, weight in target.named_parameters():
        stem, _, axis = name.rpartition(".")
        weight.copy_(weights[f"{stem}.{int(axis) % len(source.layers[0].fourier)}" if axis.isdecimal() else name])


def reference(model: FFNO, x: Tensor) -> Tensor:
    """The same function by FFTs, as the benchmark's baseline. It treats an axis with walls as periodic."""
    return reference_forward(model, x)


def read_foreign(path: Path) -> Operator:
    """Load a state dict that the PreLowD authors' code saved."""
    from prelowd_hpc.architectures.ffno.paper_checkpoints import load_state_dict

    return load_state_dict(path)
