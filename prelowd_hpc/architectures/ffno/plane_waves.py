"""The FFNO of d dimensions on plane waves u(x) = f(n . x), computed on the line s = n . x at the cost of 1D.

All layers but the spectral convolutions act point by point, and those multiply each mode by a matrix. So an FFNO maps
plane waves to plane waves, and acts on f as a 1D FFNO whose Fourier weights for mode j are

    sum over the axes a of W_a(j n_a),    with W_a(-k) = conj(W_a(k)).

The wavenumber j n_a is no integer. So each W_a is held to a short Chebyshev series in k, whose real part is even and
whose imaginary part is odd. Its values at the integers are the FFNO's own weights, and decide all others.
"""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prelowd_hpc import kernels
from prelowd_hpc.architectures.ffno import folded, native
from prelowd_hpc.architectures.ffno.ffno import FFNO
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.operators.fast_paths import Foldable, Form, autocast
from prelowd_hpc.operators.operator import Operator

_ROUNDING = 1e-4  # relative, that float32 weights may lie off their series


class ChebyshevWeights:
    """The linear maps between an axis's Fourier weights at the integers and their Chebyshev series in k.

    Both act from the right on weights (in, out, modes, 2) whose last two axes are flattened.

    Args:
        modes: The weights are those of the wavenumbers 0 to modes - 1. From modes - 1/2 on they are zero.

    Attributes:
        projection: The orthogonal projection onto the series, (2 * modes, 2 * modes).
    """

    def __init__(self, modes: int) -> None:
        # A least-squares fit on n equally spaced points is well conditioned up to a degree of about 2 sqrt(n).
        self.modes, self._terms = modes, max(1, min(modes - 1, round(1.5 * math.sqrt(modes))))
        on_integers = self._basis(np.arange(modes))
        self._coefficients = np.linalg.pinv(on_integers)
        self.projection = torch.from_numpy(self._coefficients @ on_integers)

    def _basis(self, k: NDArray[np.float64] | NDArray[np.int64]) -> NDArray[np.float64]:
        """T_0, T_2, ... in the real parts and T_1, T_3, ... in the imaginary ones: (2 * terms, 2 * len(k))."""
        x = k / (self.modes - 0.5)
        values = np.polynomial.chebyshev.chebvander(x, 2 * self._terms - 1).T * (np.abs(x) < 1)
        return (values.reshape(self._terms, 2, -1, 1) * np.eye(2)[:, None]).reshape(2 * self._terms, -1)

    def interpolation(self, k: NDArray[np.float64]) -> NDArray[np.float64]:
        """The map to the weights at these real wavenumbers of either sign, (2 * modes, 2 * len(k))."""
        return self._coefficients @ self._basis(k)


def fourier_weights(model: FFNO) -> list[Tensor]:
    """The weights of every layer and axis, each (in, out, modes, 2)."""
    return [weight for layer in model.layers for weight in layer.get_submodule("fourier").parameters()]


@torch.no_grad()
def was_trained_on_plane_waves(model: Operator | None) -> bool:
    """Whether this is an FFNO of 2D or 3D whose Fourier weights lie on their series. No other training does that."""
    if not isinstance(model, FFNO) or model.domain.dims == 1 or model.has_wall_series:
        return False
    projection = ChebyshevWeights(model.options["modes"]).projection
    rows = torch.cat([weight.flatten(2).flatten(0, 1) for weight in fourier_weights(model)])
    return bool((rows @ projection.to(rows) - rows).norm() < _ROUNDING * rows.norm())


class PlaneWaveFFNO(Operator, Foldable):
    """An FFNO restricted to the plane waves of one direction: a 1D model that shares its weights and scales.

    It maps a profile f, (batch, channels, points), to the next one. Call `aim` first.

    Args:
        model: The FFNO, on its device. Along an axis with walls it must work on mirror images.
        line: The 1D domain of the profiles, with their grid and all of the model's channels.
        periods: The period of each of the model's axes over that of the line, both after boundary padding.
    """

    kind = "ffno"
    rotation: Tensor  # (channels, channels), from the line's frame to the model's

    def __init__(self, model: FFNO, line: Domain, periods: Sequence[float]) -> None:
        super().__init__(line, model.options, continued=True)
        self.set_units(model.scale, model.predicts, model.conserve)
        for name, values in model.named_buffers(recurse=False):
            setattr(self, name, values)
        self.register_buffer("rotation", torch.eye(len(line.channels)), persistent=False)
        # Only the parts are submodules: the model itself would be folded at each step, for nothing.
        self.lift, self.layers, self.readout = model.lift, model.layers, model.readout
        self.series, self._periods = ChebyshevWeights(model.options["modes"]), np.array(periods)
        # Any mode of the line meets a weight, if only that of an axis along which the wave hardly varies.
        self.line_modes = line.padded_shape(line.grid)[0] // 2 + 1
        self._interpolations: list[Tensor] = []
        self.to(model.readout.weight)

    def aim(self, direction: NDArray[np.float64], frame: NDArray[np.float64] | None = None) -> None:
        """Choose the plane waves.

        Args:
            direction: n, (dims,). Mode j of the line has the wave vector j n.
            frame: The rotation, (dims, dims), that takes the components of the profiles' vectors to the model's axes.
                None if they are along those axes already.
        """
        each = [self.series.interpolation(np.arange(self.line_modes) * n) for n in direction * self._periods]
        each = [np.sum(each, 0)] if self.options["share_axes"] else each
        self._interpolations = [torch.from_numpy(one).to(self.rotation) for one in each]
        rotation = np.eye(len(self.domain.channels))
        for places in map(self.domain.indices, self.domain.vectors if frame is not None else ()):
            rotation[np.ix_(places[: len(direction)], places[: len(direction)])] = frame
        self.rotation = torch.from_numpy(rotation).to(self.rotation)

    def advance(self, x: Tensor) -> Tensor:
        weights = self.fold("plain", None, ()) if self.held is None else self.held
        forward: Any = native.forward if isinstance(weights, native.Native) else folded.forward
        with autocast(x.device, None):
            if not self.domain.vectors:
                return forward(weights, x)
            return self.rotation.T @ forward(weights, self.rotation @ x)

    def can_fold(self) -> bool:
        return True

    def fold(self, form: Form, dtype: torch.dtype | None, sizes: Sequence[int]) -> folded.Folded | native.Native:
        layers = [
            SimpleNamespace(
                fourier=[self._on_the_line(one.fourier)], ff1=one.ff1, ff2=one.ff2, kept=None, mirrored=(False,)
            )
            for one in self.layers
        ]
        parts = self.lift, layers, self.readout, 1, self.options["readout"] == "residual"
        if form == "native" and kernels.can_take(self.rotation):
            return native.fold(*parts, half=dtype is not None)
        return folded.fold(*parts, form, dtype, sizes)

    def _on_the_line(self, fourier: Any) -> Tensor:
        """A layer's weights for the line's modes, (in, out, line_modes, 2), from those of its axes."""
        terms = [weight.flatten(2) @ matrix for weight, matrix in zip(fourier, self._interpolations, strict=True)]
        return sum(terms[1:], terms[0]).unflatten(2, (-1, 2))

    def footprint(self, grid: Sequence[int], on_kernels: bool) -> int:
        return self.options["width"] * (2 * self.line_modes if on_kernels else self.padded_shape(grid)[0])
