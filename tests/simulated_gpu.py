"""A stand-in for a GPU that computes on the CPU, and refuses what CUDA refuses: tensors of both in one operation.

Fake tensors hold no values, so they cannot follow code that branches on a loss. Here the values are real, and a mark on
each storage says where it would lie. Kernels, CUDA graphs and half precision are beyond it.
"""

import contextlib
from unittest import mock

import torch
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda", 0)
_MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "expand_as", "view_as"}
_INDEXING = {"__getitem__", "__setitem__"}


def _storage(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def is_on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return hasattr(_storage(tensor), "on_gpu")


def _marked(values):
    for one in tree_leaves(values):
        if isinstance(one, Tensor):
            _storage(one).on_gpu = True
    return values


def _moved(tensor, name, args, kwargs):
    given = [*args, *kwargs.values()]
    there = {"cuda": True, "cpu": False}.get(name, is_on_gpu(tensor))
    dtype = tensor.dtype
    for one in given:
        if isinstance(one, Tensor):
            there, dtype = is_on_gpu(one), one.dtype
        elif isinstance(one, str | torch.device):
            there = torch.device(one).type == "cuda"
        elif isinstance(one, torch.dtype):
            dtype = one
    moved = tensor.to(dtype, copy=there != is_on_gpu(tensor) or kwargs.get("copy", False))
    return _marked(moved) if there else moved


class _Mode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, Tensor)]
        there = any(map(is_on_gpu, tensors))
        if name == "__get__" and there:
            facts = {"device": GPU, "is_cuda": True, "is_cpu": False}
            if function.__self__.__name__ in facts:
                return facts[function.__self__.__name__]
        if name in ("to", "cuda", "cpu") and not args[0].is_meta and "meta" not in str(args[1:2]):
            return _moved(args[0], name, args[1:], kwargs)
        if name in ("numpy", "__array__") and there:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in _INDEXING and is_on_gpu(args[0]):
            pass  # an index, and a value that is assigned, may come from the host
        elif there and name not in _MAY_MIX and any(one.ndim and not is_on_gpu(one) for one in tensors):
            raise RuntimeError(f"Expected all tensors of {name} to be on the same device, but found cuda:0 and cpu")
        if kwargs.get("device") is not None and not isinstance(kwargs["device"], int):
            there = torch.device(kwargs["device"]).type == "cuda"
            kwargs["device"] = "cpu" if there else kwargs["device"]
        elif name in ("copy_", "expand_as", "view_as"):
            there = is_on_gpu(args[0])
        result = function(*args, **kwargs)
        return _marked(result) if there else result


@contextlib.contextmanager
def simulated_gpu():
    """Inside the block the package takes `cuda` for its device."""
    answers = {
        "is_available": lambda: True,
        "mem_get_info": lambda *_: (2**34, 2**34),
        "get_device_name": lambda *_: "a simulated GPU",
        "get_rng_state": lambda *_: torch.get_rng_state(),
        "set_rng_state": lambda *_: None,
        "is_current_stream_capturing": lambda: False,
        "_lazy_init": lambda: None,
        "default_generators": (torch.default_generator,),
    }
    with mock.patch.multiple(torch.cuda, **answers), _Mode():
        yield
