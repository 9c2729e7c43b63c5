"""Exponential time differencing Runge-Kutta (ETDRK) for v_t = L v + N(v), where L is diagonal.

It works on NumPy arrays and on torch tensors alike, and imports neither: data generation runs without torch.
"""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias

Array: TypeAlias = Any  # a NumPy array or a torch tensor
_SERIES_BELOW, _SERIES_TERMS = 0.02, 5


def phi_functions(z: Array, count: int, xp: ModuleType) -> list[Array]:
    """The first phi functions: exp(z), (exp(z) - 1) / z, (exp(z) - 1 - z) / z^2 and so on.

    These quotients cancel near 0, where their Taylor series takes over.

    Args:
        z: Real or complex, of any shape, in double precision.
        count: How many functions.
        xp: The module `numpy` or `torch`.

    Returns:
        phi_0(z) to phi_{count - 1}(z), each shaped like `z`.
    """
    small = abs(z) < _SERIES_BELOW
    near, far = z * small, xp.where(small, 1, z)
    direct = [xp.exp(far)]
    for n in range(count - 1):
        direct.append((direct[-1] - 1 / math.factorial(n)) / far)
    series = [xp.full_like(z, 1 / math.factorial(count + _SERIES_TERMS - 1))]
    for n in reversed(range(count + _SERIES_TERMS - 1)):
        series.insert(0, series[0] * near + 1 / math.factorial(n))
    return [xp.where(small, series[n], direct[n]) for n in range(count)]


def etdrk4_weights(linear: Array, dt: float, xp: ModuleType) -> list[Array]:
    """The factors of an ETDRK4 step of length `dt`, each shaped like the symbol `linear`.

    Returns:
        For a half step, those of v and of N. Then for the whole step, those of v, of N at the start, of each N at the
        midpoint, and of N at the end.
    """
    half_exponential, half_phi1 = phi_functions(dt / 2 * linear, 2, xp)
    exponential, phi1, phi2, phi3 = phi_functions(dt * linear, 4, xp)
    weights = (phi1 - 3 * phi2 + 4 * phi3, 2 * phi2 - 4 * phi3, 4 * phi3 - phi2)
    return [half_exponential, dt / 2 * half_phi1, exponential, *(dt * weight for weight in weights)]


def etdrk_stepper(
    linear: Array,
    nonlinear: Callable[[Array], Array],
    order: int,
    dt: float,
    xp: ModuleType,
    prepare: Callable[[Array], Array] = lambda weight: weight,
) -> Callable[[Array], Array]:
    """Set up the ETDRK2 or ETDRK4 step of Cox and Matthews (2002).

    L is integrated exactly, so only N limits `dt`.

    Args:
        linear: The symbol of L in double precision, which broadcasts against the Fourier coefficients.
        nonlinear: N, from coefficients to coefficients. It does its own dealiasing.
        order: 2 or 4.
        dt: The step, in the unit of time of L and N.
        xp: The module `numpy` or `torch`.
        prepare: Applied once to each weight of the scheme, for instance to round it to single precision.

    Returns:
        The step: a function from the coefficients at t to those at t + dt.
    """

    def add_product(total: Array, weight: Array, value: Array) -> Array:
        return xp.addcmul(total, weight, value) if xp.__name__ == "torch" else total + weight * value

    if order == 2:
        exponential, phi1, phi2 = phi_functions(dt * linear, 3, xp)
        propagator, predictor, corrector = prepare(exponential), prepare(dt * phi1), prepare(dt * phi2)

        def etdrk2_step(v: Array) -> Array:
            at_v = nonlinear(v)
            guess = add_product(propagator * v, predictor, at_v)
            return add_product(guess, corrector, nonlinear(guess) - at_v)

        return etdrk2_step

    half_propagator, to_midpoint, propagator, first, middle, last = map(prepare, etdrk4_weights(linear, dt, xp))

    def etdrk4_step(v: Array) -> Array:
        at_v, half_way = nonlinear(v), half_propagator * v
        a = add_product(half_way, to_midpoint, at_v)
        at_a = nonlinear(a)
        at_b = nonlinear(add_product(half_way, to_midpoint, at_a))
        at_c = nonlinear(add_product(half_propagator * a, to_midpoint, 2 * at_b - at_v))
        return propagator * v + first * at_v + middle * (at_a + at_b) + last * at_c

    return etdrk4_step
