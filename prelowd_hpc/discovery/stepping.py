"""The spectral scheme from one snapshot to the next under error control, without gradients."""

import functools

import numpy as np
import torch
from torch import Tensor

from prelowd_hpc.discovery.right_hand_side import RightHandSide
from prelowd_hpc.discovery.statistics import NOISY
from prelowd_hpc.discovery.terms import Variable
from prelowd_hpc.numerics.boundaries import per_channel
from prelowd_hpc.numerics.etdrk import ETDRK21, ETDRK32, ETDRK43, etdrk4_weights
from prelowd_hpc.numerics.step_control import Array, State, error_ratios, integrate

SHARE_OF_NOISE = 0.1  # in a state, by which a step may err beyond the tolerance
_PAIRS = ((0.03, ETDRK43), (0.3, ETDRK32), (1.0, ETDRK21))  # each up to a tolerance: loose ones need fewer stages


class ErrorControl:
    """How an equation's steps are taken and judged.

    Attributes:
        pair: The method.
        tolerance: The share of a step's change that its error may be.
        scales: For each channel, the factor that brings its values near 1.
        noise: The share of a start that may be noise. That may oscillate far faster than the signal, and need not be
            followed exactly.
    """

    def __init__(self, side: RightHandSide) -> None:
        self._calculus, equation = side.calculus, side.calculus.equation
        self.tolerance = equation.step_tolerance
        self.pair = next(pair for loosest, pair in _PAIRS if self.tolerance <= loosest)
        self.scales = tuple(1 / side.calculus.unit(Variable(name)) for name in side.domain.channels)
        self.noise = 0.0 if equation.tolerance or equation.diagnosis.noise < NOISY else equation.diagnosis.noise

    @functools.cached_property
    def short_waves(self) -> Tensor:
        """A mask, (*modes), of the waves that are shorter than the fitted data's signal."""
        return ~self._calculus.lowpass([self._calculus.equation.band * h for h in self._calculus.spacing])


class ControlledETDRK:
    """An embedded pair of exponential Runge-Kutta methods, in torch.

    Args:
        side: The right-hand side, on a domain without open boundaries.
        dt: The time that a call covers.
        substeps: The fewest that it takes.
    """

    def __init__(self, side: RightHandSide, dt: float, substeps: int) -> None:
        self._side, self._dt, self._substeps, self._control = side, dt, substeps, ErrorControl(side)
        self._weights: dict[float, list[Tensor]] = {}

    def __call__(self, modes: Tensor) -> Tensor:
        """The Fourier coefficients, (batch, channels, *modes), after `dt`."""
        size, control = self._norms(modes), self._control
        noise = np.minimum(self._norms(modes * control.short_waves), control.noise * size) if control.noise else 0.0
        step = functools.partial(self._step, size, SHARE_OF_NOISE * noise)
        state = (modes, self._side.nonlinear(modes)) if control.pair.ends_with_rate else (modes,)
        return integrate(step, state, self._substeps)[0]

    def _step(self, size: Array, forgiven: Array | float, state: State, share: float) -> tuple[State, Array]:
        side, tolerance = self._side, self._control.tolerance
        if share not in self._weights:
            linear = side.linear if side.linear.imag.any() else side.linear.real
            self._weights[share] = [
                one.to(side.grid.complex) for one in etdrk4_weights(linear, share * self._dt, torch)
            ]
        v, at_v = state if len(state) > 1 else (state[0], side.nonlinear(state[0]))
        new, error, at_new = self._control.pair.step(v, at_v, side.nonlinear, self._weights[share])
        change = self._norms(new - v) + forgiven / tolerance
        return (new, at_new)[: len(state)], error_ratios(self._norms(error), change, size, tolerance, side.grid.real)

    def _norms(self, modes: Tensor) -> Array:
        """From (batch, channels, *modes) to (batch, channels)."""
        parts = torch.view_as_real(modes)
        scaled = parts * per_channel(parts.new_tensor(self._control.scales), parts)
        return np.asarray(torch.linalg.vector_norm(scaled.flatten(2), dim=2).numpy(), float)
