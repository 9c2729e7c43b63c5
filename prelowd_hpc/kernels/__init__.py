"""C kernels for a CPU. Installing builds them where there is a compiler; without them torch does the work.

They use nothing of Python or torch, so a build serves any version of either.
"""

import contextlib
import ctypes
import functools
import os
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

_LANES = {"avx512": 16, "avx2": 8, "default": 4}  # of each build, under torch's name for its instructions
_FROM_THE_HEAP, _MOST_SPARE = 2**24, 2**29  # bytes


class Library(NamedTuple):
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
    # Linux grants the matrix units only where there are some, and the question takes no vector instruction.
    if name == "avx512" and (tiled := _loaded("amx")) and tiled.has_tiles(0):
        return Library("amx", _LANES[name], tiled)
    return Library(name, _LANES[name], functions) if (functions := _loaded(name)) else None


def _loaded(name: str) -> ctypes.CDLL | None:
    for path in Path(__file__).parent.glob(f"_{name}.*so"):
        with contextlib.suppress(OSError):
            return ctypes.CDLL(str(path))
    return None


def has_bf16() -> bool:
    return (built := library()) is not None and built.name == "amx"


def can_take(x: Tensor) -> bool:
    """Whether they are there, they can read `x`, and nothing in torch would miss seeing its operations."""
    return (
        not torch.compiler.is_compiling()
        and type(x) in (Tensor, torch.nn.Parameter)
        and x.is_cpu
        and x.dtype is torch.float32
        and x.numel() > 0
        and torch.autograd.forward_ad._current_level < 0
        and not (torch._C._are_functorch_transforms_active() or torch.jit.is_tracing() or is_in_torch_dispatch_mode())
        and library() is not None
    )


def lanes() -> int:
    """What every width must be a multiple of."""
    built = library()
    assert built
    return built.lanes


_spare: list[NDArray[np.float32]] = []


def room(floats: int) -> Tensor:
    """An empty tensor. The last large one is used again once it is dead, since the system would clear new pages."""
    if not _FROM_THE_HEAP < 4 * floats <= _MOST_SPARE:
        return torch.empty(floats, dtype=torch.float32, device="cpu")
    with contextlib.suppress(IndexError):
        if len(whole := _spare.pop()) >= floats + 16:
            return _lent(whole, floats)
    return _lent(np.empty(floats + 16, np.float32), floats)


def _lent(whole: NDArray[np.float32], floats: int) -> Tensor:
    view = whole[-whole.ctypes.data % 64 // 4 :][:floats]  # from the start of a cache line
    weakref.finalize(view, _spare.__setitem__, slice(None), [whole])
    return torch.from_numpy(view)


def _word(value: Tensor | int | None) -> int | None:
    return value.data_ptr() if isinstance(value, Tensor) else value


def words(*values: Tensor | int | None) -> "ctypes.Array[ctypes.c_void_p]":
    """A struct of longs and pointers."""
    return (ctypes.c_void_p * len(values))(*map(_word, values))


def call(name: str, *arguments: Tensor | int | None) -> int:
    """Each kernel takes the number of threads first. Tensors must be contiguous."""
    built = library()
    assert built
    function = getattr(built.functions, name)
    function.restype = ctypes.c_long
    return function(*(ctypes.c_void_p(_word(one)) for one in (torch.get_num_threads(), *arguments)))
