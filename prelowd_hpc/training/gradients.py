"""The loss of a batch and its gradients, accumulated over micro-batches ("pieces"), eagerly or compiled."""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves, tree_map_only

from prelowd_hpc.operators.fast_paths import Foldable, autocast, foldable, form_for, holding, micro_batch_size
from prelowd_hpc.operators.operator import Operator
from prelowd_hpc.training.compiling import as_one_graph, may_be_the_compilers, report_failure
from prelowd_hpc.training.execution import DTYPES, Execution
from prelowd_hpc.training.losses import Objective, rollout_loss

log = logging.getLogger(__name__)


def _piece_loss(
    objective: Objective,
    model: nn.Module,
    modules: Sequence[Foldable],
    folded: Sequence[Any],
    inputs: Tensor,
    targets: Tensor,
    shares: Tensor,
) -> Tensor:
    """The function that is compiled. The folded weights are new at every step, so they are its arguments."""
    with holding(dict(zip(modules, folded, strict=True))):
        return (rollout_loss(objective, model, inputs, targets) * shares).sum()


_compiled_loss = functools.partial(as_one_graph, _piece_loss)


class _WholeLoss(nn.Module):
    """What DistributedDataParallel wraps: it cannot be compiled itself, so it must surround the compiled loss."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, loss: Callable[..., Tensor], *arguments: Any) -> Tensor:
        # Cutting the graph at each bucket of gradients would overlap nothing, since they arrive through the fold.
        with torch._dynamo.config.patch(optimize_ddp=False):
            return loss(*arguments)


def operator_in(model: nn.Module) -> Operator:
    """The model itself, or the one that a wrapper such as DistributedDataParallel holds."""
    return next(module for module in model.modules() if isinstance(module, Operator))


class Gradients:
    """Calling it with a batch sets `.grad` of the weights that train, and returns the batch's mean loss.

    Every micro-batch goes through the model's own `__call__`, so hooks and wrappers see it.

    Args:
        model: An `Operator`, or a wrapper around one.
        grid: The points along each axis.
        batch_size: The largest batch that will come.
        execution: The device, the precision, and whether to compile.
        objective: The loss.
        distributed: Average the gradients over the process group, all of whose ranks must make the same calls.
    """

    def __init__(
        self,
        model: nn.Module,
        grid: Sequence[int],
        batch_size: int,
        execution: Execution,
        objective: Objective,
        distributed: bool = False,
    ) -> None:
        self.model, self.execution, self.objective = model, execution, objective
        self.compiled = execution.compile
        self._form = form_for(execution.device, execution.precision, compiled=execution.compile)
        self._dtype = None if execution.precision == "fp32" else DTYPES[execution.precision]
        operator = operator_in(model)
        self.sizes = operator.padded_shape(grid)
        self._foldable, self._weights = foldable(model), list(model.parameters())
        piece = micro_batch_size(operator.footprint(grid, self._form == "native"), execution.device)
        self.piece = max(1, min(batch_size, piece) // execution.shrink)
        # Batch statistics would see the pieces, and the padding of compiled ones.
        self.is_coupled = any(isinstance(one, nn.modules.batchnorm._BatchNorm) for one in model.modules())
        self.piece = batch_size if self.is_coupled else self.piece
        self._parallel = None
        if distributed:
            self._parallel = DistributedDataParallel(
                _WholeLoss(model), find_unused_parameters=operator.plugin is not None
            )
        self._no_sync = getattr(self._parallel or model, "no_sync", contextlib.nullcontext)

    def __call__(self, inputs: Tensor, targets: Tensor, scale: Callable[[Tensor], Tensor]) -> Tensor:
        """Take inputs (batch, channels, *grid), targets (batch, steps, channels, *grid), and fp16's loss scaling."""
        while True:
            self.clear()
            try:
                return self._accumulate(inputs, targets, scale)
            except torch.OutOfMemoryError:
                if self.piece == 1 or self.is_coupled or self._parallel:  # DDP cannot repeat a backward pass
                    raise
                self.piece = math.ceil(self.piece / 2)
                log.warning("GPU memory is short: batches are now split into pieces of %d.", self.piece)
            except Exception as error:
                if not (self.compiled and may_be_the_compilers(error)):
                    raise
                self.fall_back(error)
            if self._parallel:  # the buffers have been broadcast for this step, and the other ranks will not repeat it
                self._parallel.require_forward_param_sync = False

    def clear(self) -> None:
        for weight in self._weights:
            weight.grad = None

    def fall_back(self, error: Exception) -> None:
        """Go on in eager mode after this error of the compiler, if the run may."""
        report_failure(error, self.execution)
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
        with self._no_sync():
            for start in earlier:
                loss = self._loss(cut, inputs, targets, start, piece)
                scale(loss).backward()
                total = total + loss.detach()
        loss = self._loss(folded, inputs, targets, last, piece)
        reached = [(weight, leaf.grad) for weight, leaf in pairs if leaf.grad is not None]
        torch.autograd.backward([scale(loss), *(w for w, _ in reached)], [None, *(sums for _, sums in reached)])
        return total + loss.detach()

    def _loss(self, *piece: Any) -> Tensor:
        return self._parallel(self._local_loss, *piece) if self._parallel else self._local_loss(*piece)

    def _local_loss(
        self, folded: dict[Foldable, Any], inputs: Tensor, targets: Tensor, start: int, piece: int
    ) -> Tensor:
        """A micro-batch's share of the mean loss.

        Compiled ones are padded to one of four sizes, to limit recompilation.
        """
        count = min(piece, len(inputs) - start)
        with autocast(inputs.device, self._dtype) if self._dtype else contextlib.nullcontext():
            if not self.compiled:
                with holding(folded):
                    these = inputs[start : start + count], targets[start : start + count]
                    return rollout_loss(self.objective, self.model, *these).sum() / len(inputs)
            unit = 1 if self.is_coupled else math.ceil(piece / 4)
            slots = torch.arange(min(piece, unit * math.ceil(count / unit)), device=inputs.device)
            rows, shares = start + slots % count, (slots < count).to(inputs.dtype) / len(inputs)
            weights, batch = (list(folded), list(folded.values())), (inputs[rows], targets[rows], shares)
            return _compiled_loss(inputs.is_cuda)(self.objective, self.model, *weights, *batch)


def _as_leaf(weight: Tensor) -> Tensor:
    if not weight.requires_grad:
        return weight
    # A parameter stays one, or the compiler would make a second graph for the last piece.
    return nn.Parameter(weight.detach()) if isinstance(weight, nn.Parameter) else weight.detach().requires_grad_()
