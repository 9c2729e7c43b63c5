"""From one snapshot to the next without gradients, on the CPU: under error control, and compiled in 2D and 3D."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prelowd_hpc.discovery.fused import FusedRightHandSide
from prelowd_hpc.discovery.statistics import NOISY
from prelowd_hpc.discovery.terms import Variable
from prelowd_hpc.kernels.pointwise import compiled_loops
from prelowd_hpc.numerics.etdrk import etdrk4_weights
from prelowd_hpc.numerics.step_control import Array, State, error_ratios, integrate
from prelowd_hpc.numerics.tracing import Program, trace_complex

_SHARE_OF_NOISE = 0.1  # in a state, by which a step may err beyond the tolerance


def _half_step(v: Any, rate: Any, propagator: Any, weight: Any) -> list[Any]:
    return [propagator * v + weight * rate]


def _third_stage(a: Any, at_v: Any, at_b: Any, propagator: Any, weight: Any) -> list[Any]:
    return [propagator * a + weight * (at_b + at_b - at_v)]


def _full_step(v: Any, at_v: Any, at_a: Any, at_b: Any, at_c: Any, *weights: Any) -> list[Any]:
    propagator, first, middle, last = weights
    return [propagator * v + first * at_v + middle * (at_a + at_b) + last * at_c]


def _error_and_change(new: Any, v: Any, at_new: Any, at_c: Any, last: Any, scale: Any) -> list[Any]:
    return [scale * (last * (at_new - at_c)), scale * (new - v)]


_STAGES: dict[Callable[..., list[Any]], int] = {_half_step: 4, _third_stage: 5, _full_step: 9, _error_and_change: 6}


@functools.cache
def _traced_stages() -> tuple[Program, ...]:
    return tuple(trace_complex(functools.partial(_unpacked, stage), [count]) for stage, count in _STAGES.items())


def _unpacked(stage: Callable[..., list[Any]], inputs: Sequence[Any]) -> list[Any]:
    return stage(*inputs)


def _in_torch(stage: Callable[..., list[Any]], *inputs: Tensor) -> Tensor:
    return torch.cat(results, 1) if len(results := stage(*inputs)) > 1 else results[0]


class ControlledETDRK:
    """ETDRK4 with the embedded estimate of third order by Whalen, Brio and Moloney (2015).

    The estimate compares N at the last stage with N at the result, which is also the next step's first stage.

    Args:
        side: The right-hand side, on a domain without open boundaries.
        dt: The time that a call covers.
        substeps: The fewest that it takes.
        compiles: Whether the arithmetic between the FFTs is compiled, as far as it can be.
    """

    def __init__(self, side: FusedRightHandSide, dt: float, substeps: int, *, compiles: bool) -> None:
        self._side, self._dt, self._substeps = side, dt, substeps
        self._nonlinear = (side.compiled_nonlinear() if compiles else None) or side.nonlinear
        loops = compiled_loops(_traced_stages(), side.grid.real) if compiles else None
        self._stages = loops or [functools.partial(_in_torch, stage) for stage in _STAGES]
        self._shape = len(side.domain.channels), *side.grid.size.shape
        scales = [1 / side.calculus.unit(Variable(name)) for name in side.domain.channels]
        self._scale = self._flat(side.linear.new_tensor(scales).view(-1, *[1] * side.domain.dims))
        self._weights: dict[float, list[Tensor]] = {}
        equation = side.calculus.equation
        self._noise = 0.0 if equation.tolerance or equation.diagnosis.noise < NOISY else equation.diagnosis.noise

    @functools.cached_property
    def _beyond_band(self) -> Tensor:
        """A mask of the waves that are shorter than the fitted data's signal. It is as large as a state."""
        calculus = self._side.calculus
        return self._flat(~calculus.lowpass([calculus.equation.band * h for h in calculus.spacing]))

    def __call__(self, modes: Tensor) -> Tensor:
        """The Fourier coefficients, (batch, channels, *modes), after `dt`."""
        v = modes.reshape(len(modes), 1, -1)
        size = self._norms(scaled := v * self._scale)[0]
        # Noise in a start may oscillate far faster than the signal, and need not be followed exactly.
        noise = np.minimum(self._norms(scaled * self._beyond_band)[0], self._noise * size) if self._noise else 0.0
        step = functools.partial(self._step, size, _SHARE_OF_NOISE * noise)
        return integrate(step, (v, self._rate(v)), self._substeps)[0].view(modes.shape)

    def _step(self, size: Array, forgiven: Array | float, state: State, share: float) -> tuple[State, Array]:
        if share not in self._weights:
            linear = self._side.linear if self._side.linear.imag.any() else self._side.linear.real
            self._weights[share] = [self._flat(one) for one in etdrk4_weights(linear, share * self._dt, torch)]
        (v, at_v), half, whole = state, self._weights[share][:2], self._weights[share][2:]
        half_step, third_stage, full_step, error_and_change = self._stages
        at_a = self._rate(a := half_step(v, at_v, *half))
        at_b = self._rate(half_step(v, at_a, *half))
        at_c = self._rate(third_stage(a, at_v, at_b, *half))
        at_new = self._rate(new := full_step(v, at_v, at_a, at_b, at_c, *whole))
        error, change = self._norms(error_and_change(new, v, at_new, at_c, whole[-1], self._scale))
        tolerance = self._side.calculus.equation.step_tolerance
        return (new, at_new), error_ratios(error, change + forgiven / tolerance, size, tolerance, self._side.grid.real)

    def _rate(self, v: Tensor) -> Tensor:
        return self._nonlinear(v.view(-1, *self._shape)).reshape(v.shape)

    def _flat(self, factor: Tensor) -> Tensor:
        """A factor of the modes as (batch or 1, 1, values), in their precision."""
        full = factor.expand(np.broadcast_shapes(factor.shape, (1, *self._shape)))
        return full.to(self._side.grid.complex).reshape(len(full), 1, -1).contiguous()

    def _norms(self, groups: Tensor) -> Array:
        """From (batch, groups, values) to (groups, batch, channels)."""
        channels = torch.view_as_real(groups).view(*groups.shape[:2], self._shape[0], -1)
        return np.asarray(torch.linalg.vector_norm(channels, dim=3).numpy(), float).swapaxes(0, 1)
