"""C kernels for float32 on a CPU. Installing builds them where there is a compiler; without them torch does the work.

They use nothing of Python or torch, so a build serves any version of either.
"""

import contextlib
import ctypes
import functools
import os
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

_LANES = {"avx512": 16, "avx2": 8, "default": 4}  # of each build, under torch's name for its instructions


class Library(NamedTuple):
    name: str
    lanes: int
    functions: ctypes.CDLL


@functools.cache
def library() -> Library | None:
    """The build for this processor, unless PRELOWD_KERNELS is `off`. ATEN_CPU_CAPABILITY can choose a lesser one."""
    name = torch.backends.cpu.get_cpu_capability().lower()
    name = name if name in _LANES else "default"
    if os.environ.get("PRELOWD_KERNELS") != "off":
        for path in Path(__file__).parent.glob(f"_{name}.*so"):
            with contextlib.suppress(OSError):
                return Library(name, _LANES[name], ctypes.CDLL(str(path)))
    return None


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
