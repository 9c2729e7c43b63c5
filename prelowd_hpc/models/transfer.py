"""Moving an FFNO's weights to more dimensions, and choosing which of them train."""

from collections.abc import Collection

import torch
from torch import Tensor

from prelowd_hpc.errors import InputError
from prelowd_hpc.models.kinds import from_weights
from prelowd_hpc.models.operator import Operator


def transfer(model: Operator, dims: int) -> Operator:
    """A copy of the FFNO `model` for `dims` dimensions, which shares no storage with it.

    Without `share_axes`, each axis that the model has keeps its weights, and new axes cycle through them.
    """
    given = model.arguments
    if model.kind != "ffno":
        raise InputError(f"Only an FFNO's weights fit another dimension, and this model's kind is {model.kind}.")
    if dims < given["dims"]:
        raise InputError(f"Weights only move up in dimension, and this model has {given['dims']}: not to {dims}.")
    weights = model.state_dict()
    if not given["share_axes"]:
        for layer in range(given["layers"]):
            for axis in range(given["dims"], dims):
                weights[f"layers.{layer}.fourier.{axis}"] = weights[f"layers.{layer}.fourier.{axis % given['dims']}"]
    return from_weights("ffno", given | {"dims": dims}, {name: weight.clone() for name, weight in weights.items()})


def groups_of(name: str, layers: int) -> list[str]:
    """The groups that a weight belongs to. A single layer is both the first and the last."""
    if not name.startswith("layers."):
        return [name.partition(".")[0]]
    _, index, part = name.split(".")[:3]
    places = [place for place, at in (("first", 0), ("last", layers - 1)) if int(index) == at] or ["middle"]
    return [f"{place}.{'fourier' if part == 'fourier' else 'ff'}" for place in places]


def freeze(model: Operator, trainable: Collection[str]) -> None:
    """Leave only these groups, the lift and the readout to train."""
    training = {"lift", "readout", *trainable}
    for name, weight in model.named_parameters():
        weight.requires_grad_(not training.isdisjoint(groups_of(name, model.arguments["layers"])))


@torch.no_grad()
def relative_changes(before: Operator, after: Operator) -> dict[str, float]:
    """|after - before| / |before| for each group of weights."""
    sums: dict[str, Tensor] = {}
    for (name, old), new in zip(before.named_parameters(), after.parameters(), strict=True):
        squares = torch.stack([(new.cpu() - old).square().sum(), old.square().sum()]).double()
        for group in groups_of(name, before.arguments["layers"]):
            sums[group] = sums.get(group, 0) + squares
    return {group: (change / size).sqrt().item() for group, (change, size) in sums.items()}
