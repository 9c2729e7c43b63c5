"""Time ways to compile one traced right-hand side: that of Burgers' equation by eighth-order stencils, on 160 x 160.

    OMP_NUM_THREADS=1 python scripts/measure_compilers.py   # needs numba, which is no dependency

Each gets the same program on the same float32 array, starts from an empty cache, and must give torch's result.
"""

import ctypes
import os
import tempfile
import time
import timeit
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from prelowd_hpc.kernels.compiler import c_list, c_loop, c_pointers, compiled
from prelowd_hpc.numerics.stencils import Offset, difference
from prelowd_hpc.numerics.tracing import Number, Program, trace

ROW, GHOSTS = 168, 4
SIZE, FIRST = ROW * ROW, GHOSTS * ROW + GHOSTS
COUNT = SIZE - 2 * FIRST  # all points of a field are taken as one line
PLACES = [field * SIZE + FIRST + x * ROW + y for field in (0, 1) for x in range(-4, 5) for y in range(-4, 5)]
SIGNS = {"add": "+", "subtract": "-", "multiply": "*"}

Rate = Callable[[Tensor], Tensor]


def burgers(_: object, box: Sequence[Number]) -> list[Number]:
    def u(field: int) -> Callable[[Offset], Number]:
        return lambda at: box[81 * field + 9 * (at[0] + GHOSTS) + at[1] + GHOSTS]

    def along(field: int, axis: int) -> Number:
        flux = difference(lambda at: u(field)(at) * u(axis)(at), (axis,), (0, 0), 8)
        return 0.375 * difference(u(field), (axis, axis), (0, 0), 8) - 0.375 * flux

    return [along(field, 0) + along(field, 1) for field in (0, 1)]


def in_torch(program: Program) -> Rate:
    return lambda u: program([u[place : place + COUNT] for place in PLACES], [])


def by_inductor(program: Program) -> Rate:
    return torch.compile(make_fx(in_torch(program))(torch.zeros(2 * SIZE)), fullgraph=True)


def by_numba(program: Program) -> Rate:
    import numba

    lines = ["def rate(u, out):", f" for i in range({COUNT}):"]
    for place, (operation, operands, literal) in program.instructions:
        value = f" {SIGNS.get(operation)} ".join(f"v{one}" for one in operands) or f"float32({literal})"
        lines.append(f"  v{place} = {f'u[i + {PLACES[int(literal)]}]' if operation == 'input' else value}")
    lines += [f"  out[{field}, i] = v{place}" for field, place in enumerate(program.outputs)]
    names: dict[str, Any] = {"float32": numba.float32}
    exec("\n".join(lines), names)
    rate, out = numba.njit(fastmath={"contract"})(names["rate"]), torch.empty(2, COUNT)
    return lambda u: rate(u.numpy(), out.numpy()) or out


def by_cc(program: Program) -> Rate:
    arguments = c_list([c_pointers(f"u + {place}" for place in PLACES), c_pointers(["out", f"out + {COUNT}"])])
    source = (
        c_loop("loop", program, inline=True) + f"void rate(real *u, real *out) {{ loop({COUNT}, {arguments}, 0); }}"
    )
    library, out = compiled(source, torch.float32), torch.empty(2, COUNT)
    assert library
    library.rate.restype = None
    return lambda u: library.rate(*(ctypes.c_void_p(one.data_ptr()) for one in (u, out))) or out


def main() -> None:
    program, u = trace(burgers, [len(PLACES)], 0), torch.randn(2 * SIZE)
    for way in (in_torch, by_inductor, by_numba, by_cc):
        started = time.perf_counter()
        result = (rate := way(program))(u)
        first = time.perf_counter() - started
        torch.testing.assert_close(result, in_torch(program)(u), atol=1e-4, rtol=0)
        seconds = min(timeit.repeat("rate(u)", number=20, repeat=20, globals={"rate": rate, "u": u})) / 20
        print(f"{way.__name__:<12} first call {first:6.2f} s, then {1e6 * seconds:6.0f} microseconds")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(XDG_CACHE_HOME=cache, TORCHINDUCTOR_CACHE_DIR=cache)
        main()
