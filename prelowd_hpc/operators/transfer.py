"""Transfer learning: copying weights to more dimensions and channels, and freezing groups of them."""

import dataclasses
from collections.abc import Collection

import torch
from torch import Tensor, nn

from prelowd_hpc.errors import InputError
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.operators.building import build_operator, build_with_weights, copy_for, plugin_of, spec_of, weights_of
from prelowd_hpc.operators.model_files import set_training_data, training_data
from prelowd_hpc.operators.operator import Operator
from prelowd_hpc.plugins.architecture import GROUPS, ModelSpec


def groups_of(model: Operator) -> dict[str, list[str]]:
    """The groups, such as "first.fourier" or "last.ff", of each of the network's weights, by the weight's name.

    A single layer is both the first and the last. A weight in no layer is in a group named after its module.
    """
    plugin, net = plugin_of(model), model.network
    layers = list(plugin.load().groups(net)) if plugin.defines("groups") else []
    found: dict[int, list[str]] = {}
    for index, layer in enumerate(layers):
        if not isinstance(layer, tuple | list) or len(layer) != 2:
            raise InputError(f"groups of {plugin.name} must return a pair for each layer: (mixing, point-wise).")
        places = [place for place, at in (("first", 0), ("last", len(layers) - 1)) if index == at] or ["middle"]
        for half, members in zip(("fourier", "ff"), layer, strict=True):
            for weight in _weights(members):
                found.setdefault(id(weight), []).extend(f"{place}.{half}" for place in places)
    return {name: found.get(id(weight), [name.partition(".")[0]]) for name, weight in net.named_parameters()}


def _weights(members: nn.Module | Tensor | list[nn.Module | Tensor] | None) -> list[Tensor]:
    if isinstance(members, nn.Module):
        return list(members.parameters())
    return [members] if isinstance(members, Tensor) else [one for member in members or () for one in _weights(member)]


def freeze(model: Operator, trainable: Collection[str]) -> None:
    """Freeze every group of the layers' weights except these. Weights that are in no layer always train."""
    frozen, weights = set(GROUPS) - set(trainable), dict(model.network.named_parameters())
    for name, groups in groups_of(model).items():
        if frozen.issuperset(groups):
            weights[name].requires_grad_(False)


@torch.no_grad()
def copy_weights(model: Operator) -> dict[str, Tensor]:
    """A copy of the network's weights on the CPU, by name."""
    return {name: weight.cpu().clone() for name, weight in model.network.named_parameters()}


@torch.no_grad()
def relative_changes(before: dict[str, Tensor], model: Operator) -> dict[str, float]:
    """|after - before| / |before| for each group of weights that did not start at zero."""
    sums: dict[str, Tensor] = {}
    after = dict(model.network.named_parameters())
    for name, groups in groups_of(model).items():
        squares = torch.stack([_energy(after[name].cpu() - before[name]), _energy(before[name])]).double()
        for group in groups:
            sums[group] = sums.get(group, 0) + squares
    return {group: (change / size).sqrt().item() for group, (change, size) in sums.items() if size > 0}


def _energy(values: Tensor) -> Tensor:
    return (torch.view_as_real(values) if values.is_complex() else values).square().sum()


def transfer(model: Operator, dims: int) -> Operator:
    """Copy a network's weights into one of more dimensions, as in Hemmasian and Barati Farimani's PreLowD.

    The copy is a starting point for fine-tuning, and is not accurate before that.

    Args:
        model: A model whose architecture defines `transfer`, such as the FFNO.
        dims: The number of space dimensions, at least the model's. New axes get the first axis's boundaries.

    Returns:
        A new model that maps (batch, channels, *grid) to the same shape. It shares no storage with `model`.
    """
    spec = spec_of(model) if isinstance(model, Operator) else None
    if not (spec and spec.architecture.moves):
        kind = getattr(model, "kind", type(model).__name__)
        raise InputError(f"This model's kind is {kind}, which has no `transfer` to another dimension.")
    given = model.domain
    if dims < given.dims:
        raise InputError(f"Weights only move up in dimension, and this model has {given.dims}: not to {dims}.")
    for vector in (vector for vector in given.vectors if len(vector) < dims):
        raise InputError(
            f"The vector [{', '.join(vector)}] lacks components for {dims} axes. Name this model as `pretrained` in a "
            "study, whose target gives them."
        )
    domain = given.extended([*given.grid, *given.grid[:1] * (dims - given.dims)] or [0] * dims)
    domain = domain if given.grid else dataclasses.replace(domain, grid=())
    lifted = transfer_weights(model, spec, domain)
    lifted.data_info, lifted.adds_offsets = model.data_info, model.adds_offsets
    set_training_data(lifted, training_data(model))
    return lifted


@torch.no_grad()
def transfer_weights(source: Operator, spec: ModelSpec, domain: Domain) -> Operator:
    """Build `spec` for `domain` with the source's weights and scales. The source's channels are among the domain's."""
    if source.domain.channels != domain.channels:
        source = _widened(source, domain)
    plugin, like = spec.architecture, next(source.parameters())
    target = (
        build_with_weights(lambda: build_operator(spec, domain), None, built_in=True)
        if plugin.module
        else build_operator(spec, domain)
    )
    target = target.to(like.device) if like.dtype == torch.float32 or like.is_complex() else target.to(like)
    if plugin.moves:
        plugin.load().transfer(source.network, target.network)
    else:  # only within one dimension
        target.network.load_state_dict(source.network.state_dict())
    for name, values in source.named_buffers(recurse=False):
        target.get_buffer(name).copy_(values)
    return target


def _widened(source: Operator, domain: Domain) -> Operator:
    """Extend a model to all the channels of `domain`. The new ones are ignored as inputs, and predicted as zero."""
    narrow, places = weights_of(source), torch.tensor(domain.indices(source.domain.channels))
    wide_domain = dataclasses.replace(
        domain.reduced(source.domain.dims, domain.channels, source.domain.grid),
        boundaries=source.domain.boundaries,
        fixed_values=source.domain.fixed_values,
    )
    blank = copy_for(source, wide_domain)
    scales = {name for name, _ in blank.named_buffers(recurse=False)}
    same_weights = weights_of(source).keys() - scales == weights_of(blank).keys() - scales
    wide = {}
    for name, like in weights_of(blank).items():
        if name in scales:
            wide[name] = _widened_scale(name, narrow.get(name), source.domain, domain)
        elif same_weights and (spread := _spread(narrow[name], like, places, len(domain.channels))) is not None:
            wide[name] = spread
        else:
            raise InputError(
                f"{name} of {source.kind} does not simply have an entry per channel, so it cannot gain channels. "
                "Give the source all the target's channels."
            )
    return copy_for(source, wide_domain, wide)


def _spread(weight: Tensor, like: Tensor, places: Tensor, channels: int) -> Tensor | None:
    """Zero-pad `weight` to the shape of `like`, along each axis that grows from len(places) to `channels` entries.

    The old entries go to the indices `places`. Returns None if the shapes differ in any other way.
    """
    for axis, (size, wanted) in enumerate(zip(weight.shape, like.shape, strict=True)):
        if size != wanted:
            if (size, wanted) != (len(places), channels):
                return None
            shape = (*weight.shape[:axis], wanted, *weight.shape[axis + 1 :])
            weight = weight.new_zeros(shape).index_copy(axis, places, weight)
    return weight.clone()


def _widened_scale(name: str, values: Tensor | None, source: Domain, domain: Domain) -> Tensor:
    """Extend the normalisation buffer `name` from the channels of `source` to those of `domain`.

    A vector's new component takes the vector's value. Any other new channel gets that of a field that is zero, and is
    fitted later.
    """
    known = dict(zip(source.channels, [] if values is None else values.tolist(), strict=False))
    blank = 1.0 if name == "channel_std" else 0.0
    return torch.tensor([known.get(one, known.get(domain.vector_of(one)[0], blank)) for one in domain.channels])
