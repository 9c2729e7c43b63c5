"""Normalisation: fitting the offsets and scales in which a network sees each channel to its training data."""

import logging
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn

from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.operators.operator import Operator

log = logging.getLogger(__name__)

_LAST_LAYER_SCALE = 0.01  # of the last layer's usual size
_DRIFT = 1e-3  # of a field's change: a mean that moves less counts as conserved
_GAIN = 1e-2  # of a field's change: a standard deviation that rises less counts as never growing


def max_over_components(values: Tensor, domain: Domain) -> Tensor:
    """Give every component of a vector the largest value among them. `values` is (..., channels)."""
    if not domain.vectors:
        return values
    return torch.stack([values[..., domain.indices(domain.vector_of(name))].amax(-1) for name in domain.channels], -1)


def moments(pieces: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """Each channel's mean and variance, (channels,) in float64, over equally large pieces (batch, channels, *grid)."""
    each = [torch.var_mean(piece.transpose(0, 1).flatten(1).double(), 1, correction=0) for piece in pieces]
    variances, means = (torch.stack(column) for column in zip(*each, strict=True))
    return means.mean(0), variances.mean(0) + means.var(0, correction=0)


@torch.no_grad()
def fit_scales(model: Operator, trajectories: Tensor, *, only_unfitted: bool = False) -> None:
    """Set the model's `channel_mean`, `channel_std`, `change_std`, `keeps_mean` and `bounds_variance`, if any.

    Args:
        model: It is changed in place.
        trajectories: The training data, (samples, snapshots, channels, *grid).
        only_unfitted: Fit only the channels that were constant or missing in the model's earlier training.
    """
    domain, refitted = model.domain, torch.zeros(len(model.domain.channels), dtype=torch.bool)
    if not len(trajectories):
        return
    if model.has_scales:
        mean, std = _channel_scales(model, trajectories)
        wanted = model.channel_std == _size_of_constant(model.channel_mean) if only_unfitted else ~refitted
        wanted &= (std != _size_of_constant(mean)) | (not only_unfitted)
        wanted &= model.carried | (model.scale == "channels") if model.has_inputs else True
        model.channel_mean[wanted], model.channel_std[wanted] = mean[wanted], std[wanted]
        refitted |= wanted
    if model.predicts == "change":
        mean, variance = moments(
            (u[1:] - u[:-1]) / model.units(v[:-1])[1] for u, v in _without_ramp(model, trajectories)
        )
        change = max_over_components((variance + mean**2).sqrt(), domain).float()
        wanted = (model.change_std == 0) & (change > 0) if only_unfitted else change >= 0
        model.change_std[wanted] = change[wanted]
        refitted |= wanted
    if model.conserve:
        model.keeps_mean.copy_(conserves_mean(trajectories, domain))
        bounded = model.keeps_mean * _never_gains_variance(trajectories, domain).to(model.keeps_mean)
        # Growth that an earlier training showed still counts.
        model.bounds_variance.copy_(bounded * model.bounds_variance if only_unfitted else bounded)
    if only_unfitted and refitted.any():
        names = ", ".join(name for name, again in zip(domain.channels, refitted, strict=True) if again)
        log.warning(
            "%s was constant or missing in the source, so its scale is fitted on the target's samples. "
            "If it is a component of a vector, list the dataset's `vectors`.",
            names,
        )


def conserves_mean(trajectories: Tensor, domain: Domain) -> Tensor:
    """For each channel, whether the data conserves its spatial mean: (channels,), bool.

    With d = u(t) - u(0) over all `trajectories`, (samples, snapshots, channels, *grid), the test is
    rms(spatial mean of d) < 0.001 rms(d). For a vector each side is the largest among its components. A field that
    never changes gives False.
    """
    drift, change = torch.zeros(2, len(domain.channels), dtype=torch.float64)
    for u in trajectories:
        moved = (u[1:] - u[:1]).flatten(2)
        drift += moved.mean(2).double().square().mean(0).cpu()
        change += torch.linalg.vector_norm(moved, dim=(0, 2)).double().square().cpu() / moved[:, 0].numel()
    return max_over_components(drift, domain) < _DRIFT**2 * max_over_components(change, domain)


def _never_gains_variance(trajectories: Tensor, domain: Domain) -> Tensor:
    """For each channel, whether the data never raises its spatial variance: (channels,), bool.

    That holds for a scalar that is only carried and diffused, and not for a vector's components, which trade variance.
    The standard deviation may rise above its least value so far by 1% of the field's change, in the root mean square,
    as it does when a sharp edge moves between grid points.
    """
    gain, change = torch.zeros(2, len(domain.channels), dtype=torch.float64)
    for u in trajectories:
        spread = u.flatten(2).double().std(2, correction=0).cpu()  # (snapshots, channels)
        gain += (spread - spread.cummin(0).values).square().sum(0)
        change += (u - u[:1]).flatten(2).double().square().mean(2).sum(0).cpu()
    is_scalar = torch.tensor([not any(name in vector for vector in domain.vectors) for name in domain.channels])
    return is_scalar & (gain < _GAIN**2 * change)


def _without_ramp(model: Operator, trajectories: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each trajectory, and the same less the linear profile between its Dirichlet values."""
    return ((u, u if model.padding is None else u - model.padding.ramp(u)) for u in trajectories)


def _channel_scales(model: Operator, trajectories: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's offset and scale. Channels that are odd at a boundary get no offset; a vector has one scale."""
    domain = model.domain
    mean, variance = moments(v for _, v in _without_ramp(model, trajectories))
    odd = [
        any(name in vector for vector in domain.vectors)
        or any(domain.reflection_signs(a)[place] < 0 for a in range(domain.dims))
        for place, name in enumerate(domain.channels)
    ]
    shift = mean.masked_fill(torch.tensor(odd), 0)
    std = max_over_components((variance + (mean - shift) ** 2).sqrt(), domain)
    # A few samples may have drawn almost equal parameters, whose spread would put all others far out of range.
    drawn = domain.indices(domain.parameters)
    std[drawn] = torch.maximum(std[drawn], mean[drawn].abs() / len(trajectories))
    return shift.float(), torch.where(std > 1e-7 * shift.abs(), std.float(), _size_of_constant(shift.float()))


def _size_of_constant(mean: Tensor) -> Tensor:
    """The normalisation scale of a constant channel, max(|mean|, 1). This value also marks a channel as not fitted."""
    return mean.abs().clamp_min(1)


@torch.no_grad()
def shrink_last_layer(model: Operator, u: Tensor) -> None:
    """Multiply the last layer's parameters by `_LAST_LAYER_SCALE`, so that a model of the increment starts near zero.

    That layer is found by a forward pass on `u`, (batch, channels, *grid). The model is left in training mode.
    """
    ran: list[nn.Module] = []
    note: Callable[..., None] = lambda module, *_: ran.append(module)  # noqa: E731
    owners = [module for module in model.modules() if next(module.parameters(recurse=False), None) is not None]
    leaves = [module for module in owners if next(module.children(), None) is None]
    hooks = [module.register_forward_hook(note) for module in leaves or owners]
    model.eval()(u)
    model.train()
    for hook in hooks:
        hook.remove()
    for weight in ran[-1].parameters(recurse=False) if ran else ():
        weight.mul_(_LAST_LAYER_SCALE)
