"""Fast paths by weight folding: a module multiplies its consecutive linear maps once, and reuses the product."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from prelowd_hpc import kernels

# Three ways to compute one function: in plain operations; for products in half precision; and on the CPU's kernels.
Form = Literal["plain", "half", "native"]

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Foldable(nn.Module):
    """A module that can multiply out its consecutive linear maps in advance ("fold" them), for a faster forward pass.

    Attributes:
        held: The result of `fold` inside a `holding` block, which `forward` then uses in place of the submodules.
    """

    held: Any = None

    def can_fold(self) -> bool:
        """Whether the fast path equals calling the submodules, with all that a user may have done to them."""
        raise NotImplementedError

    def fold(self, form: Form, dtype: torch.dtype | None, sizes: Sequence[int]) -> Any:
        """Compute the folded weights, as nested tuples of differentiable tensors.

        Args:
            form: The way in which they will be used.
            dtype: The precision of the inner matrix products, if it is not that of the input.
            sizes: The points along each axis, as far as they are known.
        """
        raise NotImplementedError


def is_unmodified(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether the module is exactly of this class, with no hook, patched `forward` or parametrization."""
    return (
        type(module) is kind
        and "forward" not in module.__dict__
        and not any(getattr(module, hooks) for hooks in _HOOKS)
        and all(type(weight) is nn.Parameter for weight in module._parameters.values())
    )


def is_traced(u: Tensor) -> bool:
    """Whether PyTorch is exporting, tracing, transforming or autocasting this call, which rules out a fast path."""
    return (
        torch.compiler.is_exporting()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or (not u.is_meta and torch.is_autocast_enabled(u.device.type))
    )


def has_global_hooks() -> bool:
    """Whether a hook is registered for all modules. A fast path would bypass it."""
    return any(getattr(nn.modules.module, f"_global{hooks}") for hooks in _HOOKS)


def foldable(model: nn.Module) -> list[Foldable]:
    """The model's submodules whose fast paths apply."""
    return [module for module in model.modules() if isinstance(module, Foldable) and module.can_fold()]


def fold_all(model: nn.Module, form: Form, dtype: torch.dtype | None, sizes: Sequence[int]) -> dict[Foldable, Any]:
    """Fold the weights of every submodule that has a fast path, for `holding`. See `Foldable.fold`."""
    return {module: module.fold(form, dtype, sizes) for module in foldable(model)}


@contextlib.contextmanager
def holding(folded: dict[Foldable, Any]) -> Iterator[None]:
    """A block in which each of these modules computes with its folded weights."""
    try:
        for module, weights in folded.items():
            module.held = weights
        yield
    finally:
        for module in folded:
            module.held = None


def autocast(device: torch.device, dtype: torch.dtype | None) -> contextlib.AbstractContextManager[Any]:
    """`torch.autocast` to `dtype`. With None it is full precision, whatever the caller has set."""
    if device.type == "meta" or (dtype is None and not torch.is_autocast_enabled(device.type)):
        return contextlib.nullcontext()
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


def form_for(device: torch.device, precision: str = "fp32", *, compiled: bool = False) -> Form:
    """Choose the implementation of a folded forward pass for this device and `precision`: "fp32", "bf16" or "fp16".

    Returns:
        "native" for the CPU's C kernels, if they are built, support the precision and the model is not `compiled`.
        Otherwise torch's operations: "plain" in fp32, and "half" in half precision.
    """
    on_kernels = device.type == "cpu" and not compiled and kernels.library()
    if on_kernels and (precision == "fp32" or (precision == "bf16" and kernels.has_bf16())):
        return "native"
    return "plain" if precision == "fp32" else "half"


def micro_batch_size(footprint: int, device: torch.device) -> int:
    """The number of samples to pass at once: a power of two that fits a CPU's cache, or fills a GPU.

    `footprint` is the number of values per sample that a layer passes on.
    """
    values = 2**26 if device.type == "cuda" else 2**19 * max(4, torch.get_num_threads())
    return 2 ** max(0, int(math.log2(values / footprint)))
