"""C kernels for a CPU. Installing builds them where there is a compiler; without them torch does the work.

They use nothing of Python or torch, so a build serves any version of either.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

_LANES = {"avx512": 16, "avx2": 8, "default": 4}  # of each build, under torch's name for its instructions
_WITH_BF16 = ("amx", "bf16")  # builds for more than avx512, the best first
_FROM_THE_HEAP = 2**24  # bytes


class Library(NamedTuple):
    """A loaded build: its instruction set, its floats per vector register, and its C functions."""

    name: str
    lanes: int
    functions: ctypes.CDLL


@functools.cache
def library() -> Library | None:
    """The build for this processor, unless PRELOWD_KERNELS is `off`. ATEN_CPU_CAPABILITY can choose a lesser one."""
    name = torch.backends.cpu.get_cpu_capability().lower()
    name = name if name in _LANES else "default"
    if os.environ.get("PRELOWD_KERNELS") == "off":
        return None
    for better in _WITH_BF16 if name == "avx512" else ():
        if (functions := _loaded(better)) and functions.can_run(0):  # which itself takes no vector instruction
            return Library(better, _LANES[name], functions)
    return Library(name, _LANES[name], functions) if (functions := _loaded(name)) else None


def _loaded(name: str) -> ctypes.CDLL | None:
    for path in Path(__file__).parent.glob(f"_{name}.*so"):
        with contextlib.suppress(OSError):
            return ctypes.CDLL(str(path))
    return None


def has_bf16() -> bool:
    return (built := library()) is not None and built.name in _WITH_BF16


def can_take(x: Tensor) -> bool:
    """Whether the kernels may compute on `x`: they are built, it is float32 on the CPU, and torch is not tracing."""
    return is_plain(x) and x.dtype is torch.float32 and library() is not None


def is_plain(x: Tensor) -> bool:
    """Whether C may read `x` behind torch's back: it has values on the CPU, and torch is not tracing."""
    return (
        not torch.compiler.is_compiling()
        and type(x) in (Tensor, torch.nn.Parameter)
        and x.is_cpu
        and x.numel() > 0
        and torch.autograd.forward_ad._current_level < 0
        and not (torch._C._are_functorch_transforms_active() or torch.jit.is_tracing() or is_in_torch_dispatch_mode())
    )


def lanes() -> int:
    """The floats in a vector register. Every width that a kernel gets must be a multiple of it."""
    built = library()
    assert built
    return built.lanes


_spare: list[mmap.mmap] = []


def room(floats: int) -> Tensor:
    """Allocate a float32 workspace. A large one reuses the pages of the last, since the system would zero new ones."""
    if 4 * floats <= _FROM_THE_HEAP:
        return torch.empty(floats, dtype=torch.float32, device="cpu")
    with contextlib.suppress(IndexError):
        if len(pages := _spare.pop()) >= 4 * floats:
            return _lent(pages, floats)
    try:
        return _lent(mmap.mmap(-1, 4 * floats, mmap.MAP_PRIVATE), floats)
    except OSError as error:
        raise MemoryError(f"Cannot allocate memory: {4 * floats / 1e9:.1f} GB for a backward pass.") from error


def _lent(pages: mmap.mmap, floats: int) -> Tensor:
    view = np.frombuffer(pages, np.float32, floats)
    weakref.finalize(view, _put_aside, pages).atexit = False
    return torch.from_numpy(view)


def _put_aside(pages: mmap.mmap) -> None:
    """Keep pages for reuse. The system may reclaim them when it, or the job's cgroup, is short of memory."""
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_FREE)
        _spare[:] = [pages]


def _word(value: Tensor | int | None) -> int | None:
    return value.data_ptr() if isinstance(value, Tensor) else value


def words(*values: Tensor | int | None) -> "ctypes.Array[ctypes.c_void_p]":
    """Pack integers and the addresses of tensors into a C struct of longs and pointers."""
    return (ctypes.c_void_p * len(values))(*map(_word, values))


def call(name: str, *arguments: Tensor | int | None) -> int:
    """Call a C kernel with torch's number of threads, and then these arguments. Tensors must be contiguous."""
    built = library()
    assert built
    function = getattr(built.functions, name)
    function.restype = ctypes.c_long
    return function(*(ctypes.c_void_p(_word(one)) for one in (torch.get_num_threads(), *arguments)))
