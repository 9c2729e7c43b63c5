"""The gradients of several runs of one shape in one pass, with their weights stacked."""

import math
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor, nn

from prelowd_hpc.models.shortcuts import autocast, foldable, form_for, holding
from prelowd_hpc.training.execution import DTYPES
from prelowd_hpc.training.losses import rollout_loss
from prelowd_hpc.training.trainer import Trainer

Batch = tuple[Tensor, Tensor]


def shape_of(trainer: Trainer) -> Hashable:
    """Equal for runs whose steps differ in nothing but numbers. A batch norm would see the padding of a batch."""
    gradients, objective = trainer.gradients, trainer.gradients.objective
    if gradients.is_coupled or gradients.execution.shrink > 1:
        return trainer
    kind = repr(trainer.operator.description), gradients.sizes
    return kind, objective._replace(units=None), objective.units is None, trainer.training.unroll, gradients.execution


class _Loss(nn.Module):
    """Of one run, with whichever weights the first run's model is lent."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self.model, self._gradients = trainer.model, trainer.gradients
        self._foldable = foldable(self.model)

    def forward(self, inputs: Tensor, targets: Tensor, shares: Tensor, *units: Tensor) -> Tensor:
        execution, objective = self._gradients.execution, self._gradients.objective
        form = form_for(execution.device, execution.precision, compiled=True)
        dtype = None if execution.precision == "fp32" else DTYPES[execution.precision]
        folded = {module: module.fold(form, dtype, self._gradients.sizes) for module in self._foldable}
        with holding(folded), autocast(inputs.device, dtype):
            losses = rollout_loss(objective._replace(units=units[0] if units else None), self.model, inputs, targets)
        return (losses * shares).sum()


def stacked_losses(trainers: Sequence[Trainer], batches: Sequence[Batch]) -> Tensor:
    """Sets each run's `.grad`, and returns its loss. Nothing is summed over the runs, so a NaN stays in its own."""
    owned = [dict(one.model.named_parameters()) | dict(one.model.named_buffers()) for one in trainers]
    stacked = {f"model.{name}": torch.stack([own[name] for own in owned]) for name in owned[0]}
    size = max(len(inputs) for inputs, _ in batches)
    rows = [_padded(*batch, size) for batch in batches]
    units = [one.gradients.objective.units for one in trainers]
    columns = [*zip(*rows, strict=True), *([] if units[0] is None else [units])]
    loss = _Loss(trainers[0])
    losses = torch.vmap(lambda weights, given: torch.func.functional_call(loss, weights, given))(
        stacked, tuple(torch.stack(list(column)) for column in columns)
    )
    for one in trainers:
        one.gradients.clear()
    torch.autograd.backward([one.scale(own) for one, own in zip(trainers, losses, strict=True)])
    with torch.no_grad():
        for place, one in enumerate(trainers):
            for name, buffer in one.changing.items():
                buffer.copy_(stacked[f"model.{name}"][place])
    return losses.detach()


def _padded(inputs: Tensor, targets: Tensor, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """The last batch of an epoch is filled up with samples that have no share in the loss."""
    count = len(inputs)
    shares = inputs.new_full((size,), 1 / count)
    if count == size:
        return inputs, targets, shares
    shares[count:] = 0
    inputs, targets = (torch.cat([one] * math.ceil(size / count))[:size] for one in (inputs, targets))
    return inputs, targets, shares
