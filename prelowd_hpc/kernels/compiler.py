"""Traced programs as C, which the system's compiler vectorises for this CPU. The libraries are cached on disk.

The source is made of this module's templates, indices and floating-point literals. No text from a model file or a
user reaches it.
"""

import contextlib
import ctypes
import functools
import hashlib
import logging
import math
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from prelowd_hpc.io.files import atomic, cache_folder
from prelowd_hpc.kernels import is_plain
from prelowd_hpc.numerics.tracing import FUNCTIONS, Program

log = logging.getLogger(__name__)

C_TYPES = {torch.float32: "float", torch.float64: "double"}

# Without traps and errno, comparisons and square roots vectorise. Fast math would lose the tests for NaN.
_FLAGS = ("-O2", "-fopenmp", "-march=native", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast")
_TEMPLATES = {name: name + "({0})" for name in FUNCTIONS} | {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "minimum": "{0} < {1} ? {0} : {1}",
    "maximum": "{0} > {1} ? {0} : {1}",
    "if_positive": "{0} > 0 ? {1} : {2}",
    "abs": "fabs({0})",
    "sign": "({0} > 0) - ({0} < 0)",
    "pow": "pow({0}, {1})",
}
# Arithmetic on subnormal numbers, as in the tail of a front, takes a hundred times as long on x86.
_PRELUDE = """
#include <stdlib.h>
#include <string.h>
#include <tgmath.h>
#ifdef __SSE__
#define FLUSH_SUBNORMALS const unsigned mode = __builtin_ia32_stmxcsr(); __builtin_ia32_ldmxcsr(mode | 0x8040)
#define KEEP_SUBNORMALS __builtin_ia32_ldmxcsr(mode)
#else
#define FLUSH_SUBNORMALS
#define KEEP_SUBNORMALS
#endif
"""


def may_compile(x: Tensor) -> bool:
    """Whether compiled code may compute on `x`: it is float32 or 64 on the CPU, and PRELOWD_KERNELS is not off."""
    return x.dtype in C_TYPES and is_plain(x) and os.environ.get("PRELOWD_KERNELS") != "off"


def vectorizes(program: Program) -> bool:
    """Whether it needs no function such as exp or tanh. C takes those one value at a time, and torch is then faster."""
    return {one.operation for _, one in program.instructions}.isdisjoint(set(FUNCTIONS) - {"sqrt", "abs", "sign"})


def vector_bytes() -> int:
    """The size of this processor's vector registers."""
    return 64 if "avx512f" in _machine() else 32 if "avx2" in _machine() else 16


def c_list(items: Iterable[object]) -> str:
    """Separated by commas."""
    return ", ".join(map(str, items))


def c_pointers(addresses: Iterable[str]) -> str:
    """An array of pointers, as the `inputs` and `outputs` of a `c_loop`."""
    return f"(real *[]){{{c_list(addresses)}}}"


def c_loop(name: str, program: Program, *, inline: bool = False) -> str:
    """A program as one fused loop, `name(count, inputs, outputs, parameters)`.

    `inputs` and `outputs` are arrays of pointers to `count` values. An output may be an input at the same index.
    """
    before, body = [f"real *y{k} = outputs[{k}];" for k in range(len(program.outputs))], []
    for place, (operation, operands, literal) in program.instructions:
        if operation == "input":
            before.append(f"const real *x{place} = inputs[{int(literal)}];")
            body.append(f"const real v{place} = x{place}[i];")
        elif operation == "parameter":
            before.append(f"const real v{place} = parameters[{int(literal)}];")
        elif operation == "constant":
            number = float(literal).hex() if math.isfinite(literal) else "NAN"
            before.append(f"const real v{place} = {number};")
        else:
            body.append(f"const real v{place} = {_TEMPLATES[operation].format(*(f'v{one}' for one in operands))};")
    body += [f"y{k}[i] = v{place};" for k, place in enumerate(program.outputs)]
    lines = [
        "static inline __attribute__((always_inline))" if inline else "static __attribute__((noinline))",
        f"void {name}(long count, real *const *inputs, real *const *outputs, const real *parameters) {{",
        *before,
        "#pragma omp simd",
        "for (long i = 0; i < count; i++) {",
        *body,
        "}}",
    ]
    return "\n".join(lines) + "\n"


def compiled(source: str, dtype: torch.dtype) -> ctypes.CDLL | None:
    """The library of this source, or None after a warning if it is not in the cache and cannot be built.

    Processes and nodes may share the cache without a lock. An entry's name hashes its source and the processor's
    instructions, it appears by a rename, and it is checked against its digest. Each process maps a private copy, since
    a network file system takes a replaced file away from those that have it open.

    Args:
        source: C with OpenMP, in which `real` is the type of a value.
        dtype: That type, one of `C_TYPES`.
    """
    source, machine = f"{_PRELUDE}typedef {C_TYPES[dtype]} real;\n{source}", _machine()
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS]
    command += ["-mprefer-vector-width=512"] * (vector_bytes() == 64)
    entry = cache_folder() / "kernels" / hashlib.sha256(f"{command}{machine}{source}".encode()).hexdigest()[:32]
    try:
        with tempfile.TemporaryDirectory() as scratch:
            library = Path(scratch, "kernel.so")
            if code := _cached(entry):
                library.write_bytes(code)
            else:
                command += ["-shared", "-fPIC", "-x", "c", "-", "-o", str(library), "-lm"]
                subprocess.run(command, input=source, capture_output=True, text=True, check=True)
                _keep(library.read_bytes(), entry)
            return ctypes.CDLL(str(library))
    except (OSError, subprocess.CalledProcessError) as error:
        _warn_once((getattr(error, "stderr", None) or str(error)).strip()[-300:])
        return None


def _cached(entry: Path) -> bytes | None:
    with contextlib.suppress(OSError):
        stored = entry.read_bytes()
        if hashlib.sha256(stored[32:]).digest() == stored[:32]:
            return stored[32:]
    return None


def _keep(code: bytes, entry: Path) -> None:
    with contextlib.suppress(OSError):  # on a full or read-only disk, each process compiles for itself
        entry.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with atomic(entry) as temporary:
            temporary.write_bytes(hashlib.sha256(code).digest() + code)


@functools.cache
def _machine() -> str:
    """All that a library needs of the node that runs it: the processor's instructions, and the C library."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    features = {line for line in lines if line.startswith(("flags", "Features", "isa", "cpu\t"))}
    return f"{platform.machine()} {platform.libc_ver()} {sorted(features)}"


@functools.cache
def _warn_once(reason: str) -> None:
    log.warning(
        "The equation could not be compiled, so torch solves it, more slowly. Install gcc, or set CC to a "
        "C compiler with OpenMP. The cause: %s",
        reason,
    )
