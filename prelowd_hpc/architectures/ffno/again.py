"""Gradients of gradients, and batches of gradients, for an output that kernels computed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch

from prelowd_hpc import kernels


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plain: Callable[..., Tensor], output: Tensor, *inputs: Tensor) -> Tensor:
        ctx.plain = plain
        ctx.save_for_backward(*inputs)
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        again, needed = torch.is_grad_enabled(), ctx.needs_input_grad[2:]
        is_batch = _functorch.is_batchedtensor(gradient) or _functorch.is_legacy_batchedtensor(gradient)
        if not (again or is_batch) and kernels.can_take(gradient):
            return None, gradient, *[None] * len(needed)
        with torch.enable_grad():
            # Views, or an input that was computed from the weights would count its share of their gradients twice.
            inputs = [one.view_as(one) for one in ctx.saved_tensors]
            wanted = [one for one, is_so in zip(inputs, needed, strict=True) if is_so]
            found = iter(
                torch.autograd.grad(ctx.plain(*inputs), wanted, gradient, create_graph=again, allow_unused=True)
            )
        return None, None, *(next(found) if is_so else None for is_so in needed)


def differentiable(output: Tensor, plain: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """`output` equals `plain(*inputs)`, which is computed only for a backward pass that the kernels cannot do."""
    return _Fork.apply(plain, output, *inputs) if output.requires_grad else output
