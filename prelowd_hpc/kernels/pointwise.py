"""Traced programs as compiled functions on tensors. Each is one pass over its arguments, on torch's threads."""

import ctypes
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from prelowd_hpc.kernels.compiler import c_loop, compiled
from prelowd_hpc.numerics.tracing import Program

Loop = Callable[..., Tensor]

# `words` has the threads, the batch, the points, the parameters and the number of groups. Then, for each group, come
# its address, its arrays and its samples. The last group is the result.
_DRIVER = """
typedef void Loop(long, real *const *, real *const *, const real *);
enum { CHUNK = 2048 };
static void run(Loop *loop, long width, const long *words) {
    const long points = words[2], groups = words[4], chunks = (points + CHUNK - 1) / CHUNK, *group = words + 5;
    long arrays = 0;
    for (long g = 0; g < groups; g++) arrays += group[3 * g + 1];
#pragma omp parallel num_threads(words[0]) if (words[1] * chunks > 2)
    {
        FLUSH_SUBNORMALS;
#pragma omp for schedule(static)
        for (long piece = 0; piece < words[1] * chunks; piece++) {
            const long sample = piece / chunks, first = piece % chunks * CHUNK;
            real *pointers[arrays], **next = pointers;
            for (const long *g = group; g < group + 3 * groups; g += 3)
                for (long k = 0; k < g[1]; k++)
                    *next++ = (real *)g[0] + ((sample % g[2] * g[1] + k) * points + first) * width;
            const long count = points - first < CHUNK ? points - first : CHUNK;
            loop(count, pointers, next - group[3 * groups - 2], (real *)words[3]);
        }
        KEEP_SUBNORMALS;
    }
}
"""


@functools.cache
def compiled_loops(programs: tuple[Program, ...], dtype: torch.dtype) -> list[Loop] | None:
    """A function for each program, or None if there is no compiler.

    A function takes the program's inputs in groups (batch or 1, inputs, *points), of which the first has the batch, and
    a tensor of `parameters` by keyword. All have the precision of `dtype`. It returns (batch, outputs, *points).
    """
    source = [_DRIVER]
    for number, program in enumerate(programs):
        source.append(c_loop(f"loop{number}", program))
        source.append(f"void run{number}(const long *words) {{ run(loop{number}, {1 + program.is_complex}, words); }}")
    if (library := compiled("\n".join(source), dtype)) is None:
        return None
    return [
        functools.partial(_call, library[f"run{number}"], len(program.outputs) // (1 + program.is_complex))
        for number, program in enumerate(programs)
    ]


def _call(function: Callable[..., object], outputs: int, *groups: Tensor, parameters: Tensor | None = None) -> Tensor:
    batch, _, *points = groups[0].shape
    result = groups[0].new_empty((batch, outputs, *points))
    arrays = [*(one.contiguous() for one in groups), result]
    words = [torch.get_num_threads(), batch, result.numel() // batch // outputs]
    words += [0 if parameters is None else parameters.data_ptr(), len(arrays)]
    for one in arrays:
        words += [one.data_ptr(), one.shape[1], one.shape[0]]
    function((ctypes.c_long * len(words))(*words))
    return result
