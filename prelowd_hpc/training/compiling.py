"""Calling a loss through torch.compile, and what to tell the user when that fails."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from prelowd_hpc.errors import InputError, PrelowdError
from prelowd_hpc.training.execution import Execution

log = logging.getLogger(__name__)


@functools.cache
def as_one_graph(function: Callable[..., Tensor], cuda_graphs: bool) -> Callable[..., Tensor]:
    """`function` compiled, once per process, with a graph for each frozen set and shape that it meets.

    Shapes are static: a dynamic kernel is tuned to the first shape seen, and results would depend on earlier runs.

    A CUDA graph reads parameters, and all tensors that it finds on a module, at the address that they had when it was
    recorded, and is recorded again when one moves. So a tensor that is new at every step must be an argument.
    The result and its gradients lie in the graph's own memory, and are valid until the next call.
    """
    config = torch._dynamo.config
    config.recompile_limit = config.accumulated_recompile_limit = 4096
    graph = torch.compile(function, fullgraph=True, dynamic=False, mode="reduce-overhead" if cuda_graphs else None)

    def replay(*arguments: Any) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return graph(*arguments)

    return replay if cuda_graphs else graph


def may_be_the_compilers(error: Exception) -> bool:
    """Whether eager mode might get past this error of a compiled step."""
    return not isinstance(error, MemoryError | torch.OutOfMemoryError | InputError)


def report_failure(error: Exception, execution: Execution) -> None:
    """Warn that training goes on in eager mode, or raise if the user asked for compiled steps."""
    summary = (str(error).strip() or type(error).__name__).splitlines()[0]
    if execution.may_fall_back:
        log.warning("torch.compile failed, so this run goes on in eager mode: %s", summary)
        return
    remedy = "Set"
    if isinstance(error, torch._dynamo.exc.Unsupported):
        remedy = "The model does not compile as one graph. Change it, or set"
    elif isinstance(error, torch._dynamo.exc.ShortenTraceback):  # the base of the code generators' errors
        remedy = f"Install a C++ compiler{' and Triton' * (execution.device.type == 'cuda')}, or set"
    raise PrelowdError(f"torch.compile failed ({summary}). {remedy} training.compile to auto or false.") from error
