"""The gradients of several runs of one shape in one pass, with their weights stacked."""

import contextlib
import math
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch import Tensor, nn

from prelowd_hpc.operators.fast_paths import autocast, foldable, form_for, holding
from prelowd_hpc.training.compiling import as_one_graph, may_be_the_compilers
from prelowd_hpc.training.execution import DTYPES
from prelowd_hpc.training.losses import rollout_loss
from prelowd_hpc.training.trainer import Trainer

Batch = tuple[Tensor, Tensor]


def shape_of(trainer: Trainer) -> Hashable:
    """A key that is equal for trainers that can be stacked.

    One with batch normalisation never can: it would see padding. Nor can one with plane waves.
    """
    gradients, objective = trainer.gradients, trainer.gradients.objective
    if trainer.waves or gradients.is_coupled or gradients.execution.shrink > 1:
        return trainer
    kind = repr(trainer.operator.description), gradients.sizes
    return kind, objective._replace(units=None), objective.units is None, trainer.training.unroll, gradients.execution


class _Loss(nn.Module):
    """One run's loss, computed by the first run's model with whichever weights `functional_call` puts in."""

    def __init__(self, trainer: Trainer, compiled: bool) -> None:
        super().__init__()
        gradients, execution = trainer.gradients, trainer.gradients.execution
        self.model, self._objective = trainer.model, gradients.objective._replace(units=None)
        self._foldable = foldable(self.model)
        self._form = form_for(execution.device, execution.precision, compiled=True)
        self._dtype = None if execution.precision == "fp32" else DTYPES[execution.precision]
        self._sizes = () if compiled else gradients.sizes  # a graph makes its own Fourier bases

    def forward(self, inputs: Tensor, targets: Tensor, shares: Tensor, *units: Tensor) -> Tensor:
        objective = self._objective._replace(units=units[0] if units else None)
        folded = {module: module.fold(self._form, self._dtype, self._sizes) for module in self._foldable}
        with holding(folded), autocast(inputs.device, self._dtype):
            return (rollout_loss(objective, self.model, inputs, targets) * shares).sum()


def _each_loss(loss: _Loss, weights: dict[str, Tensor], given: tuple[Tensor, ...]) -> Tensor:
    return torch.vmap(lambda own, batch: torch.func.functional_call(loss, own, batch))(weights, given)


def stacked_losses(trainers: Sequence[Trainer], batches: Sequence[Batch]) -> Tensor:
    """Set each run's `.grad`. Nothing is summed over the runs, so a NaN stays in its own.

    Args:
        trainers: Runs with the same `shape_of`.
        batches: Each run's inputs, (batch, channels, *grid), and targets, (batch, steps, channels, *grid).

    Returns:
        Each run's mean loss, (runs,).
    """
    gradients = trainers[0].gradients
    if not gradients.compiled:
        return _step(trainers, batches, compiled=False)
    try:
        return _step(trainers, batches, compiled=True)
    except Exception as error:
        if not (gradients.execution.may_fall_back and may_be_the_compilers(error)):
            raise
        losses = _step(trainers, batches, compiled=False)  # if this fails too, they may still compile one by one
        for one in trainers:
            one.gradients.fall_back(error)
        return losses


def _step(trainers: Sequence[Trainer], batches: Sequence[Batch], compiled: bool) -> Tensor:
    """Compute the stacked losses and gradients.

    As runs end one after another, every new shape or frozen set would cost a compilation. So a compiled stack is filled
    with idle runs to a power of two, has full batches, and differentiates all weights.
    """
    idle = 2 ** math.ceil(math.log2(len(trainers))) - len(trainers) if compiled else 0

    def stack(column: Sequence[Tensor]) -> Tensor:
        return torch.stack([*column, *[column[0].detach()] * idle] if idle else list(column))

    for one in trainers:
        one.gradients.clear()
    owned = [dict(one.model.named_parameters()) | dict(one.model.named_buffers()) for one in trainers]
    stacked = {f"model.{name}": stack([own[name] for own in owned]) for name in owned[0]}
    size = max(len(inputs) for inputs, _ in batches)
    size = max(one.training.batch_size for one in trainers) if compiled else size
    rows = [_padded(*batch, size) for batch in batches]
    units = [own for one in trainers if (own := one.gradients.objective.units) is not None]
    given = tuple(stack(column) for column in [*zip(*rows, strict=True), *([units] if units else [])])
    loss = _Loss(trainers[0], compiled)
    if compiled:
        with _none_frozen(loss, stacked):
            losses = as_one_graph(_each_loss, given[0].is_cuda)(loss, stacked, given)
    else:
        losses = _each_loss(loss, stacked, given)
    losses = losses[: len(trainers)] if idle else losses
    torch.autograd.backward([one.scale(own) for one, own in zip(trainers, losses, strict=True)])
    with torch.no_grad():
        for place, one in enumerate(trainers):
            for name, buffer in one.changing.items():
                buffer.copy_(stacked[f"model.{name}"][place])
    return losses.detach()


@contextlib.contextmanager
def _none_frozen(loss: _Loss, stacked: dict[str, Tensor]) -> Iterator[None]:
    """The compiler also looks at the weights that the stacked ones replace. No gradient can reach a frozen weight."""
    frozen = {
        name: weight
        for name, weight in loss.named_parameters()
        if not weight.requires_grad and (weight.is_floating_point() or weight.is_complex())
    }
    try:
        for name, weight in frozen.items():
            weight.requires_grad_()
            stacked[name].requires_grad_()
        yield
    finally:
        for weight in frozen.values():
            weight.requires_grad_(False)


def _padded(inputs: Tensor, targets: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Fill a short batch up to `size` with repeats. Returns it with each sample's weight in the loss, 0 for those."""
    count = len(inputs)
    shares = inputs.new_full((size,), 1 / count)
    if count == size:
        return inputs, targets, shares
    shares[count:] = 0
    inputs, targets = (torch.cat([one] * math.ceil(size / count))[:size] for one in (inputs, targets))
    return inputs, targets, shares
