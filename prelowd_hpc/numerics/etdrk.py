"""Exponential Runge-Kutta steps of second and fourth order (Cox and Matthews), for v' = linear * v + rate(v)."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Modes = Callable[[Tensor], Tensor]

_SERIES_BELOW, _SERIES_TERMS = 0.02, 5


def _phis(z: Tensor, count: int) -> list[Tensor]:
    """exp(z), (exp(z) - 1) / z, (exp(z) - 1 - z) / z^2 and so on. Near 0 these cancel, and a series takes over."""
    small = z.abs() < _SERIES_BELOW
    near, far = z * small, torch.where(small, 1, z)
    direct = [far.exp()]
    for n in range(count - 1):
        direct.append((direct[-1] - 1 / math.factorial(n)) / far)
    series = [torch.full_like(z, 1 / math.factorial(count + _SERIES_TERMS - 1))]
    for n in reversed(range(count + _SERIES_TERMS - 1)):
        series.insert(0, series[0] * near + 1 / math.factorial(n))
    return [torch.where(small, series[n], direct[n]) for n in range(count)]


def etdrk_stepper(linear: Tensor, rate: Modes, order: int, h: float, dtype: torch.dtype) -> Modes:
    """One step of length `h`. `linear` is in double precision, and the modes in `dtype`."""
    if order == 2:
        decay, *phis = _phis(h * linear, 3)
        whole, first, second = decay.to(dtype), (h * phis[0]).to(dtype), (h * phis[1]).to(dtype)

        def second_order(v: Tensor) -> Tensor:
            at_v = rate(v)
            guess = torch.addcmul(whole * v, first, at_v)
            return torch.addcmul(guess, second, rate(guess) - at_v)

        return second_order

    (decay, one, two, three), (half, to_half) = _phis(h * linear, 4), _phis(h / 2 * linear, 2)
    weights = (h * (one - 3 * two + 4 * three), h * (2 * two - 4 * three), h * (4 * three - two))
    whole, half, to_half, first, middle, last = (x.to(dtype) for x in (decay, half, h / 2 * to_half, *weights))

    def fourth_order(v: Tensor) -> Tensor:
        at_v, decayed = rate(v), half * v
        a = torch.addcmul(decayed, to_half, at_v)
        at_a = rate(a)
        at_b = rate(torch.addcmul(decayed, to_half, at_a))
        at_c = rate(torch.addcmul(half * a, to_half, 2 * at_b - at_v))
        return whole * v + first * at_v + middle * (at_a + at_b) + last * at_c

    return fourth_order
