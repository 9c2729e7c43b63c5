"""Exponential time differencing Runge-Kutta (ETDRK) for v_t = L v + N(v), where L is diagonal.

It works on NumPy arrays and on torch tensors alike, and imports neither: data generation runs without torch.
"""

import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

Array: TypeAlias = Any  # a NumPy array, also of traced numbers, or a torch tensor
Nonlinear: TypeAlias = Callable[[Array], Array]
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
    nonlinear: Nonlinear,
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
    if order == 2:
        exponential, phi1, phi2 = phi_functions(dt * linear, 3, xp)
        propagator, predictor, corrector = prepare(exponential), prepare(dt * phi1), prepare(dt * phi2)

        def etdrk2_step(v: Array) -> Array:
            at_v = nonlinear(v)
            guess = _add_product(propagator * v, predictor, at_v)
            return _add_product(guess, corrector, nonlinear(guess) - at_v)

        return etdrk2_step

    weights = list(map(prepare, etdrk4_weights(linear, dt, xp)))
    return lambda v: _etdrk4(v, nonlinear(v), nonlinear, weights)[0]


def _add_product(total: Array, weight: Array, value: Array) -> Array:
    return total.addcmul(weight, value) if hasattr(total, "addcmul") else total + weight * value


def _etdrk4(v: Array, at_v: Array, nonlinear: Nonlinear, weights: Sequence[Array]) -> tuple[Array, Array]:
    """The result, and N at the last stage."""
    half_propagator, to_midpoint, propagator, first, middle, last = weights
    half_way = half_propagator * v
    a = _add_product(half_way, to_midpoint, at_v)
    at_a = nonlinear(a)
    at_b = nonlinear(_add_product(half_way, to_midpoint, at_a))
    at_c = nonlinear(_add_product(half_propagator * a, to_midpoint, 2 * at_b - at_v))
    return propagator * v + first * at_v + middle * (at_a + at_b) + last * at_c, at_c


def _etdrk43(v: Array, at_v: Array, nonlinear: Nonlinear, weights: Sequence[Array]) -> tuple[Array, Array, Array]:
    """The estimate is that of Whalen, Brio and Moloney (2015): N at the result stands in for N at the last stage."""
    new, at_c = _etdrk4(v, at_v, nonlinear, weights)
    at_new = nonlinear(new)
    return new, weights[-1] * (at_new - at_c), at_new


def _etdrk32(v: Array, at_v: Array, nonlinear: Nonlinear, weights: Sequence[Array]) -> tuple[Array, Array, None]:
    """Cox and Matthews' ETDRK3. The estimate is what N's curvature in time adds to a step with N as a straight line."""
    half_propagator, to_midpoint, propagator, first, middle, last = weights
    at_a, unforced = nonlinear(half_propagator * v + to_midpoint * at_v), propagator * v
    at_b = nonlinear(unforced + (first + 2 * middle + last) * (2 * at_a - at_v))
    return unforced + first * at_v + middle * (2 * at_a) + last * at_b, last * (at_v - 2 * at_a + at_b), None


def _etdrk21(v: Array, at_v: Array, nonlinear: Nonlinear, weights: Sequence[Array]) -> tuple[Array, Array, None]:
    """Their ETDRK2, beside the exponential Euler step that is its predictor."""
    propagator, first, middle, last = weights[2:]
    a = propagator * v + (first + 2 * middle + last) * at_v
    error = (middle + last) * (nonlinear(a) - at_v)
    return a + error, error, None


class EmbeddedPair(NamedTuple):
    """A method with an estimate of its error, from one of an order less.

    Attributes:
        step: From v, N(v), N and the `etdrk4_weights` to the result, its estimated error, and N there or else None.
        stages: The evaluations of N, with that at v.
        ends_with_rate: Whether the last is at the result, and so is the next step's first.
    """

    step: Callable[[Array, Array, Nonlinear, Sequence[Array]], tuple[Array, Array, Array]]
    stages: int
    ends_with_rate: bool


ETDRK43 = EmbeddedPair(_etdrk43, stages=5, ends_with_rate=True)
ETDRK32 = EmbeddedPair(_etdrk32, stages=3, ends_with_rate=False)
ETDRK21 = EmbeddedPair(_etdrk21, stages=2, ends_with_rate=False)
