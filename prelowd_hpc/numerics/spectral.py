"""Spectral derivatives and power spectra of fields, with any boundary conditions."""

import math

import torch
from torch import Tensor

from prelowd_hpc.numerics.boundaries import BoundaryPadding, crop, pad_to_periodic, per_channel
from prelowd_hpc.numerics.domain import Domain


class SpectralGrid:
    """The wavenumbers and Fourier transforms of the pseudo-spectral method, on a grid with any boundary conditions.

    An axis that is not periodic is padded to a periodic one (see `BoundaryPadding`). The transforms act on the field
    less its `ramp`, which has homogeneous Dirichlet values. Lengths are in cells.

    Args:
        padding: The boundary conditions.
        u: A field, (batch, channels, *grid). Only its shape, type and device are used.
        halved: The axis of the real transform, which has only half the modes.

    Attributes:
        period: The points along each axis after padding.
        ramp: The linear profile between the Dirichlet values, which broadcasts against `u`, or 0.0.
        k: Each axis's wavenumbers in radians per cell, in float64, shaped to broadcast in the layout of `rfftn`.
    """

    def __init__(self, padding: BoundaryPadding, u: Tensor, halved: int = -1) -> None:
        self.padding, self.domain, self.grid = padding, padding.domain, tuple(u.shape[2:])
        self.period, self.ramp = self.domain.padded_shape(self.grid), padding.ramp(u)
        self.real, self.complex = u.dtype, torch.promote_types(u.dtype, torch.complex64)
        self._halved = halved = halved % len(self.grid)
        self._dims = [axis - len(self.grid) for axis in sorted(range(len(self.grid)), key=lambda axis: axis == halved)]
        self.k = [self._wavenumbers(axis, u.device) for axis in range(len(self.grid))]

    def _wavenumbers(self, axis: int, device: torch.device) -> Tensor:
        frequencies = torch.fft.rfftfreq if axis == self._halved else torch.fft.fftfreq
        k = 2 * math.pi * frequencies(self.period[axis], dtype=torch.float64, device=device)
        return k.view([-1 if other == axis else 1 for other in range(len(self.grid))])

    @property
    def size(self) -> Tensor:
        """The norm |k| of each mode's wave vector in radians per cell, (*modes)."""
        return torch.stack(torch.broadcast_tensors(*self.k)).square().sum(0).sqrt()

    def odd(self, symbol: Tensor, axis: int) -> Tensor:
        """Return i times a real `symbol` that is odd in k along `axis`, with its Nyquist mode set to zero.

        That keeps the result of the operator real. `odd(k[axis], axis)` is the symbol of the first derivative.
        """
        return 1j * symbol * (self.k[axis].abs() < math.pi - 1e-9)

    def modes(self, values: Tensor, flux_along: int | None = None) -> Tensor:
        """Pad a field and take its real FFT, without normalisation.

        Args:
            values: All the channels, (batch, channels, *grid), with homogeneous boundary conditions.
            flux_along: If the values are a flux, its axis. Across that axis a flux has the opposite parity to its
                field.

        Returns:
            The Fourier coefficients, (batch, channels, *modes).
        """
        if not self.domain.is_periodic:
            signs = torch.stack([-row if axis == flux_along else row for axis, row in enumerate(self.padding.signs)])
            values = pad_to_periodic(values, self.domain, signs)
        return self.transform(values)

    def transform(self, periodic: Tensor) -> Tensor:
        """The real FFT of values that are padded already, (..., *period)."""
        return torch.fft.rfftn(periodic, dim=self._dims)

    def values(self, modes: Tensor) -> Tensor:
        """Invert `modes`: from Fourier coefficients, (..., *modes), to (batch, channels, *grid) without padding."""
        return crop(torch.fft.irfftn(modes, [self.period[dim] for dim in self._dims], self._dims), self.grid)

    def state(self, modes: Tensor) -> Tensor:
        """Like `values`, with the ramp added back, so that the field has its own Dirichlet values."""
        return self.values(modes) + self.ramp if self.padding.has_ramp else self.values(modes)

    def slope(self, axis: int, like: Tensor) -> Tensor | float:
        """The ramp's derivative along `axis`, per cell. It broadcasts against the field `like`, or is 0.0."""
        if not (self.padding.has_ramp and axis in self.padding.fixed):
            return 0.0
        low, high = self.padding.ends[axis]
        return per_channel((high - low) / (self.grid[axis] * len(self.padding.fixed)), like)


def power_spectrum(u: Tensor, domain: Domain) -> tuple[Tensor, Tensor]:
    """Compute the energy of each Fourier mode.

    An axis that is not periodic is mirrored first, or the jump between its ends would fill all the modes.

    Args:
        u: A field, (batch, channels, *grid).
        domain: Has the boundary conditions.

    Returns:
        The energies, (batch, channels, modes), which add up to the mean of u^2 (Parseval's identity); and each mode's
        |k| in radians per cell, (modes,).
    """
    for axis, kind in enumerate(domain.boundaries):
        if kind != "periodic":
            u = torch.cat([u, u.flip(axis + 2) * per_channel(u.new_tensor(domain.reflection_signs(axis)), u)], axis + 2)
    *others, last = u.shape[2:]
    axes = [
        *(torch.fft.fftfreq(points, device=u.device) for points in others),
        torch.fft.rfftfreq(last, device=u.device),
    ]
    wavenumber = 2 * math.pi * torch.stack(torch.meshgrid(axes, indexing="ij")).square().sum(0).sqrt()
    mode = torch.arange(last // 2 + 1, device=u.device)
    spectrum = torch.fft.rfftn(u, dim=list(range(2, u.ndim)), norm="forward")
    energy = (spectrum.real.square() + spectrum.imag.square()) * (1 + ((mode > 0) & (2 * mode != last)))
    return energy.flatten(2), wavenumber.flatten()


def shell_spectrum(u: Tensor, domain: Domain) -> Tensor:
    """Compute the isotropic energy spectrum E(k), by summing `power_spectrum` over shells of unit width.

    Args:
        u: A field, (batch, channels, *grid).
        domain: Has the boundary conditions.

    Returns:
        (batch, channels, n // 2 + 1), where the longest axis has n points. Entry k holds the modes whose |k| rounds to
        k periods along that axis.
    """
    energy, wavenumber = power_spectrum(u, domain)
    points = max(u.shape[2:])
    shells = (wavenumber * points / (2 * math.pi) + 0.499).floor().long()
    total = energy.new_zeros(*energy.shape[:2], int(shells.max()) + 1).index_add(2, shells, energy)
    return total[..., : points // 2 + 1]
