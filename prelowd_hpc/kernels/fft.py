"""C for the FFT of one length, on a vector of lines at once. Its butterflies are traced, as an equation's terms are.

A library's FFT takes whole arrays. This one runs on a few lines in the cache, between the arithmetic on those lines.
"""

import cmath
import functools
import math
from collections.abc import Sequence

from prelowd_hpc.kernels.compiler import c_list, c_loop, c_pointers
from prelowd_hpc.numerics.tracing import Complex, Number, from_parts, to_parts, trace

_LARGEST_RADIX, _LARGEST_PRIME = 10, 31  # the butterfly of a prime p has about p^2 instructions


@functools.cache
def radices(points: int) -> tuple[int, ...] | None:
    """The factors of the fewest and most even passes, or None if a prime factor is too large."""
    if points == 1:
        return ()
    factors = [n for n in range(2, _LARGEST_PRIME + 1) if points % n == 0 and (n <= _LARGEST_RADIX or _factor(n) == n)]
    options = [(n, *rest) for n in factors if (rest := radices(points // n)) is not None]
    return min(options, key=lambda option: (len(option), sum(option)), default=None)


def c_fft(points: int) -> str:
    """`fft_<points>(re, im, out_re, out_im)`, by Cooley and Tukey's decimation in frequency.

    Each argument holds `points` vectors of LANES values. The input is used up. Swapping the real and imaginary parts on
    both sides gives the inverse, without normalisation.
    """
    *early, last = radices(points) or (1,)
    lines, body, length, starts = list[str](), [], points, [0]

    def places(arrays: Sequence[str], first: str, stride: int, count: int) -> str:
        return c_pointers(f"{one} + ({first} + {i * stride}) * LANES" for i in range(count) for one in arrays)

    for radix in early:
        name, stride = f"pass_{points}_{length}", length // radix
        twiddles = to_parts([_root(i * j, length) for j in range(stride) for i in range(1, radix)])
        legs = places(("re", "im"), "at + j", stride, radix)
        lines += [_c_butterfly(name, radix, True), f"static const real {name}_twiddles[] = {{{c_list(twiddles)}}};"]
        body += [
            f"for (long at = 0; at < {points}; at += {length}) for (long j = 0; j < {stride}; j++)",
            f"{name}(LANES, {legs}, {legs}, {name}_twiddles + {2 * (radix - 1)} * j);",
        ]
        length, starts = stride, [start + i * len(starts) for start in starts for i in range(radix)]
    legs = places(("re", "im"), f"{last} * j", 1, last)
    results = places(("out_re", "out_im"), "starts[j]", len(starts), last)
    lines += [
        _c_butterfly(f"last_pass_{points}", last, False),
        f"static __attribute__((noinline)) void fft_{points}(real *re, real *im, real *out_re, real *out_im) {{",
        f"static const long starts[] = {{{c_list(starts)}}};",
        *body,
        f"for (long j = 0; j < {len(starts)}; j++) last_pass_{points}(LANES, {legs}, {results}, 0);",
        "}",
    ]
    return "\n".join(lines)


def _c_butterfly(name: str, radix: int, has_twiddles: bool) -> str:
    def butterfly(twiddles: Sequence[Number], legs: Sequence[Number]) -> list[Number]:
        first, *others = _dft(from_parts(legs))
        return to_parts([first, *(map(Complex.__mul__, others, from_parts(twiddles)) if twiddles else others)])

    return c_loop(name, trace(butterfly, [2 * radix], 2 * (radix - 1) * has_twiddles), inline=True)


def _dft(x: Sequence[Complex]) -> list[Complex]:
    n = len(x)
    if n <= 2:
        return [x[0] + x[1], x[0] - x[1]] if n == 2 else [*x]
    if (radix := 4 if n % 4 == 0 and n > 4 else _factor(n)) < n:
        columns = [_dft(x[j :: n // radix]) for j in range(n // radix)]
        rows = [_dft([column[i] * _root(i * j, n) for j, column in enumerate(columns)]) for i in range(radix)]
        return [rows[k % radix][k // radix] for k in range(n)]
    half, zero = range(1, (n + 1) // 2), Complex(0.0, 0.0)  # an odd prime, whose terms j and n - j share a cosine
    even = [sum(((x[j] + x[-j]) * _root(j * k, n).real for j in half), x[0]) for k in range(len(half) + 1)]
    odd = [sum(((x[j] - x[-j]) * _root(j * k, n).imag for j in half), zero) * Complex(0.0, 1.0) for k in half]
    return [even[0], *(even[k] + odd[k - 1] for k in half), *(even[k] - odd[k - 1] for k in reversed(half))]


def _factor(n: int) -> int:
    return next(factor for factor in range(2, n + 1) if n % factor == 0)


def _root(power: int, n: int) -> Complex:
    """exp(-2 pi i power / n), with exact zeros."""
    root = cmath.exp(-2j * math.pi * (power % n) / n)
    return Complex(*(part * (abs(part) > 1e-12) for part in (root.real, root.imag)))
