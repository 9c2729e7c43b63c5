"""The loss of a batch and its gradients, computed piece by piece, eagerly or compiled."""

import functools
import logging
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from prelowd_hpc.errors import PrelowdError
from prelowd_hpc.models.operator import Operator, Program, Weights, fold, footprint, per_channel, program
from prelowd_hpc.training.execution import DTYPES, Execution, form_for, piece_size

log = logging.getLogger(__name__)


def relative_error(prediction: Tensor, target: Tensor) -> Tensor:
    """|prediction - target| / |target| of each sample."""
    norm = torch.linalg.vector_norm
    return norm((prediction - target).flatten(1), dim=1) / norm(target.flatten(1), dim=1)


def _piece_loss(
    forward: Program, weights: Weights, inputs: Tensor, targets: Tensor, shares: Tensor, dtype: torch.dtype
) -> Tensor:
    prediction = forward(weights, inputs, dtype)
    if "channel_std" in weights:  # small channels count as much as large ones
        unit = per_channel(weights["channel_std"], inputs)
        prediction, targets = prediction / unit, targets / unit
    return (relative_error(prediction, targets) * shares).sum()


@functools.cache
def _compiled_loss(cuda_graphs: bool) -> Callable[..., Tensor]:
    """One compiled function per process, with a graph for each frozen set and piece size that it has met.

    Shapes are static: a dynamic kernel is tuned to the first shape seen, and results would depend on earlier runs.
    """
    config = torch._dynamo.config
    config.recompile_limit = config.accumulated_recompile_limit = 4096
    return torch.compile(_piece_loss, fullgraph=True, dynamic=False, mode="reduce-overhead" if cuda_graphs else None)


class Gradients:
    """Calling it with a batch sets `.grad` of the weights that train, and returns the batch's mean loss."""

    def __init__(self, model: Operator, grid: Sequence[int], batch_size: int, execution: Execution) -> None:
        self.model, self.execution = model, execution
        self.compiled = execution.compile
        self._form = form_for(execution.device, execution.precision, compiled=execution.compile)
        self.piece = min(batch_size, piece_size(footprint(model, grid, self._form), execution.device))
        self._forward = program(model, grid)

    def __call__(self, inputs: Tensor, targets: Tensor, scale: Callable[[Tensor], Tensor]) -> Tensor:
        while True:
            self.model.zero_grad()
            try:
                return self._accumulate(inputs, targets, scale)
            except torch.OutOfMemoryError:
                if self.piece == 1:
                    raise
                self.piece = math.ceil(self.piece / 2)
                log.warning("GPU memory is short: batches are now split into pieces of %d.", self.piece)
            except Exception as error:
                if not self.compiled or isinstance(error, MemoryError):
                    raise
                self._fall_back(error)

    def _fall_back(self, error: Exception) -> None:
        summary = (str(error).strip() or type(error).__name__).splitlines()[0]
        if not self.execution.may_fall_back:
            raise PrelowdError(
                f"torch.compile failed ({summary}). Install a C++ compiler, or set training.compile to auto or false."
            ) from error
        log.warning("torch.compile failed, so this run goes on in eager mode: %s", summary)
        self.compiled = False

    def _accumulate(self, inputs: Tensor, targets: Tensor, scale: Callable[[Tensor], Tensor]) -> Tensor:
        # The pieces differentiate as far as the folded weights, and one last pass goes on through the fold.
        weights = fold(self.model, self._form)
        leaves = {name: weight.detach().requires_grad_(weight.requires_grad) for name, weight in weights.items()}
        names = [name for name, leaf in leaves.items() if leaf.requires_grad]
        graphs = self.compiled and inputs.is_cuda
        piece_loss = _compiled_loss(graphs) if self.compiled else _piece_loss
        dtype = inputs.dtype if self.execution.precision == "fp32" else DTYPES[self.execution.precision]
        totals: list[Tensor] = []
        for start in range(0, len(inputs), self.piece):
            if graphs:
                torch.compiler.cudagraph_mark_step_begin()
            loss = piece_loss(self._forward, leaves, *self._piece(inputs, targets, start), dtype)
            gradients = torch.autograd.grad(scale(loss), [leaves[name] for name in names], materialize_grads=True)
            if totals:
                torch._foreach_add_(totals, [loss.detach(), *gradients])
            else:  # copies, since gradients may share storage, and a CUDA graph reuses that of its outputs
                totals = [part.clone(memory_format=torch.contiguous_format) for part in (loss.detach(), *gradients)]
        torch.autograd.backward([weights[name] for name in names], totals[1:])
        return totals[0]

    def _piece(self, inputs: Tensor, targets: Tensor, start: int) -> tuple[Tensor, Tensor, Tensor]:
        """Samples with their shares of the mean. Compiled pieces are padded with idle samples to one of four sizes."""
        count = min(self.piece, len(inputs) - start)
        unit = math.ceil(self.piece / 4) if self.compiled else 1
        slots = torch.arange(min(self.piece, unit * math.ceil(count / unit)), device=inputs.device)
        rows = start + slots % count
        return inputs[rows], targets[rows], (slots < count).to(inputs.dtype) / len(inputs)
