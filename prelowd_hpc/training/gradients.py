"""The loss of a batch and its gradients, computed piece by piece, eagerly or compiled."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from prelowd_hpc.errors import InputError, PrelowdError
from prelowd_hpc.models.operator import Operator
from prelowd_hpc.models.shortcuts import autocast, foldable, form_for, holding, piece_size
from prelowd_hpc.training.execution import DTYPES, Execution
from prelowd_hpc.training.losses import Objective, rollout_loss

log = logging.getLogger(__name__)


def _piece_loss(objective: Objective, model: nn.Module, inputs: Tensor, targets: Tensor, shares: Tensor) -> Tensor:
    return (rollout_loss(objective, model, inputs, targets) * shares).sum()


@functools.cache
def _compiled_loss(cuda_graphs: bool) -> Callable[..., Tensor]:
    """One compiled function per process, with a graph for each frozen set and piece size that it has met.

    Shapes are static: a dynamic kernel is tuned to the first shape seen, and results would depend on earlier runs.
    """
    config = torch._dynamo.config
    config.recompile_limit = config.accumulated_recompile_limit = 4096
    return torch.compile(_piece_loss, fullgraph=True, dynamic=False, mode="reduce-overhead" if cuda_graphs else None)


def operator_in(model: nn.Module) -> Operator:
    """The model itself, or the one that a wrapper such as DistributedDataParallel holds."""
    return next(module for module in model.modules() if isinstance(module, Operator))


class Gradients:
    """Calling it with a batch sets `.grad` of the weights that train, and returns the batch's mean loss.

    Every piece goes through the model's own `__call__`, so hooks and wrappers see it.
    """

    def __init__(
        self, model: nn.Module, grid: Sequence[int], batch_size: int, execution: Execution, objective: Objective
    ) -> None:
        self.model, self.execution, self.objective = model, execution, objective
        self.compiled = execution.compile
        self._form = form_for(execution.device, execution.precision, compiled=execution.compile)
        self._dtype = None if execution.precision == "fp32" else DTYPES[execution.precision]
        operator = operator_in(model)
        self.sizes = operator.period(grid)
        self._foldable, self._weights = foldable(model), list(model.parameters())
        piece = piece_size(operator.footprint(grid, self._form == "native"), execution.device)
        self.piece = max(1, min(batch_size, piece) // execution.shrink)
        # Batch statistics would see the pieces, and the padding of compiled ones.
        self.is_coupled = any(isinstance(one, nn.modules.batchnorm._BatchNorm) for one in model.modules())
        self.piece = batch_size if self.is_coupled else self.piece

    def __call__(self, inputs: Tensor, targets: Tensor, scale: Callable[[Tensor], Tensor]) -> Tensor:
        """`targets` is (batch, steps, channels, *grid)."""
        while True:
            self.clear()
            try:
                return self._accumulate(inputs, targets, scale)
            except torch.OutOfMemoryError:
                if self.piece == 1 or self.is_coupled:
                    raise
                self.piece = math.ceil(self.piece / 2)
                log.warning("GPU memory is short: batches are now split into pieces of %d.", self.piece)
            except Exception as error:
                if not self.compiled or isinstance(error, MemoryError | InputError):
                    raise
                self._fall_back(error)

    def clear(self) -> None:
        for weight in self._weights:
            weight.grad = None

    def _fall_back(self, error: Exception) -> None:
        summary = (str(error).strip() or type(error).__name__).splitlines()[0]
        if not self.execution.may_fall_back:
            raise PrelowdError(
                f"torch.compile failed ({summary}). Install a C++ compiler, or set training.compile to auto or false."
            ) from error
        log.warning("torch.compile failed, so this run goes on in eager mode: %s", summary)
        self.compiled = False

    def _accumulate(self, inputs: Tensor, targets: Tensor, scale: Callable[[Tensor], Tensor]) -> Tensor:
        # All pieces but the last differentiate only as far as the folded weights. The last takes their sum along
        # through the fold, so every weight gets its gradient in one pass, as DistributedDataParallel needs.
        folded = {module: module.fold(self._form, self._dtype, self.sizes) for module in self._foldable}
        piece = self.piece if self.is_coupled else max(1, self.piece // targets.shape[1])
        *earlier, last = range(0, len(inputs), piece)
        cut = {module: tree_map_only(Tensor, _as_leaf, weights) for module, weights in folded.items() if earlier}
        pairs = [
            (weight, leaf)
            for module, leaves in cut.items()
            for weight, leaf in zip(tree_leaves(folded[module]), tree_leaves(leaves), strict=True)
            if isinstance(leaf, Tensor) and leaf.requires_grad
        ]
        if earlier and self.compiled and inputs.is_cuda:  # or a gradient could keep storage that the graph reuses
            for weight in (*(leaf for _, leaf in pairs), *self.model.parameters()):
                weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
        total: Any = 0
        with holding(cut), getattr(self.model, "no_sync", contextlib.nullcontext)():
            for start in earlier:
                loss = self._loss(inputs, targets, start, piece)
                scale(loss).backward()
                total = total + loss.detach()
        with holding(folded):
            loss = self._loss(inputs, targets, last, piece)
        reached = [(weight, leaf.grad) for weight, leaf in pairs if leaf.grad is not None]
        torch.autograd.backward([scale(loss), *(w for w, _ in reached)], [None, *(sums for _, sums in reached)])
        return total + loss.detach()

    def _loss(self, inputs: Tensor, targets: Tensor, start: int, piece: int) -> Tensor:
        """A piece's share of the mean. Compiled pieces are padded with idle samples to one of four sizes."""
        count, graphs = min(piece, len(inputs) - start), self.compiled and inputs.is_cuda
        if not self.compiled:
            with autocast(inputs.device, self._dtype) if self._dtype else contextlib.nullcontext():
                these = inputs[start : start + count], targets[start : start + count]
                return rollout_loss(self.objective, self.model, *these).sum() / len(inputs)
        unit = 1 if self.is_coupled else math.ceil(piece / 4)
        slots = torch.arange(min(piece, unit * math.ceil(count / unit)), device=inputs.device)
        rows, shares = start + slots % count, (slots < count).to(inputs.dtype) / len(inputs)
        if graphs:
            torch.compiler.cudagraph_mark_step_begin()
        with autocast(inputs.device, self._dtype) if self._dtype else contextlib.nullcontext():
            return _compiled_loss(graphs)(self.objective, self.model, inputs[rows], targets[rows], shares)


def _as_leaf(weight: Tensor) -> Tensor:
    if not weight.requires_grad:
        return weight
    # A parameter stays one, or the compiler would make a second graph for the last piece.
    return nn.Parameter(weight.detach()) if isinstance(weight, nn.Parameter) else weight.detach().requires_grad_()
