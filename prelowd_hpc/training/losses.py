"""What training minimises. Each loss gives one number per sample, from the channels that are predicted."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from prelowd_hpc.numerics.boundaries import per_channel
from prelowd_hpc.operators.operator import Operator

_FLAT = 1e-3  # of a field's usual spread: a snapshot with less variation counts as having this much

Fields = tuple[tuple[int, ...], ...]  # the places of each scalar, and of each vector's components


def _relative(prediction: Tensor, target: Tensor, fields: Fields) -> Tensor:
    """The relative L2 error. A target that is still zero has no norm to divide by, and does not count."""
    error, size = (torch.linalg.vector_norm(u.flatten(1), dim=1) for u in (prediction - target, target))
    return error / size.masked_fill(size == 0, torch.inf)


def _channels(prediction: Tensor, target: Tensor, fields: Fields) -> Tensor:
    """The VRMSE averaged over the fields, (batch,): each field's RMS error over its spatial standard deviation."""
    errors = []
    for places in fields:
        error, truth = (torch.stack([u[:, i] for i in places], 1).flatten(2) for u in (prediction - target, target))
        variation = truth.var(2, correction=0).mean(1).sqrt().clamp_min(_FLAT)
        errors.append(torch.linalg.vector_norm(error, dim=(1, 2)) / (error[0].numel() ** 0.5 * variation))
    return torch.stack(errors).mean(0)


def _rmse(prediction: Tensor, target: Tensor, fields: Fields) -> Tensor:
    """The mean over the fields of each one's root mean square error. A sample that is nearly flat counts for little."""
    error = (prediction - target).flatten(2)
    each = (torch.stack([error[:, i] for i in places], 1).flatten(1) for places in fields)
    return torch.stack([torch.linalg.vector_norm(one, dim=1) / one.shape[1] ** 0.5 for one in each]).mean(0)


def _mse(prediction: Tensor, target: Tensor, fields: Fields) -> Tensor:
    return (prediction - target).flatten(1).square().mean(1)


def _mae(prediction: Tensor, target: Tensor, fields: Fields) -> Tensor:
    return (prediction - target).flatten(1).abs().mean(1)


_LOSSES = {"relative": _relative, "channels": _channels, "rmse": _rmse, "mse": _mse, "mae": _mae}


class Objective(NamedTuple):
    """A loss function, with the channels that it sees and their normalisation."""

    loss: Callable[[Tensor, Tensor, Fields], Tensor] = _relative
    units: Tensor | None = None  # that each channel is divided by
    scored: tuple[int, ...] | None = None  # the channels, if not all
    fields: Fields = ()  # among those

    @classmethod
    def of(cls, name: str, model: Operator, spread: Callable[[], Tensor]) -> "Objective":
        """The loss of this name.

        `relative` uses the model's normalisation, and the others each channel's `spread()`.
        """
        domain = model.domain
        vectors = dict.fromkeys(domain.vector_of(one) for one in domain.predicted)
        fields = tuple(tuple(domain.predicted.index(one) for one in v if one in domain.predicted) for v in vectors)
        units = model.loss_units() if _LOSSES[name] is _relative else spread()
        return cls(_LOSSES[name], units, tuple(domain.indices(domain.predicted)) if model.has_inputs else None, fields)


def rollout_loss(objective: Objective, model: Callable[[Tensor], Tensor], state: Tensor, targets: Tensor) -> Tensor:
    """Roll the model forward, and average the loss over the steps.

    Args:
        objective: The loss of one step.
        model: Maps a snapshot to the next.
        state: The start, (batch, channels, *grid).
        targets: The true snapshots that follow, (batch, steps, channels, *grid).

    Returns:
        Each sample's loss, (batch,).
    """
    losses = []
    for target in targets.unbind(1):
        state = model(state)
        pair = [state, target]
        if objective.units is not None:
            pair = [u / per_channel(objective.units, u) for u in pair]
        if objective.scored is not None:
            pair = [torch.stack([u[:, place] for place in objective.scored], 1) for u in pair]
        losses.append(objective.loss(pair[0], pair[1], objective.fields))
    return losses[0] if len(losses) == 1 else torch.stack(losses).mean(0)
