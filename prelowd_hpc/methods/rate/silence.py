"""Channels that hardly vary on the lines, like the flow across them when they start from rest.

Nothing there would hold the weights that concern such a channel, so these stay zero until samples show them.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from prelowd_hpc.methods.rate.line import OFFSETS, Rate
from prelowd_hpc.methods.rate.polynomial import Product


@torch.no_grad()
def leave_out(rate: Rate) -> None:
    """Of the coefficients that are free, and of the networks' inputs."""
    form = rate.form
    own = ~_silent(rate, ("", *form.parameters))[:, None, None] & ~_silent(rate, form.predicted)[:, None]
    rate.symbol.allow(rate.symbol.free & own)
    rate.reaction.allow(rate.reaction.free & own & (_factors(rate, rate.reaction_terms) == 0))
    rate.transport.allow(rate.transport.free & own.repeat(1, 2, 1) & (_factors(rate, rate.transport_terms) == 0))
    for network in filter(None, (rate.along, rate.pointwise)):
        first = network.get_parameter("0.weight")
        first.mul_(~_silent(rate, (form.channels + form.fields * len(OFFSETS))[: first.shape[1]]))


def admit(rate: Rate) -> None:
    """Each may be carried along from now on, by fluxes that are linear in such channels."""
    rows = _silent(rate, rate.form.predicted)
    products = rows.new_tensor([len(term) > 1 for term in rate.transport_terms])  # the symbol has the others
    fluxes = rows[:, None] & products & (_factors(rate, rate.transport_terms) == 1)
    rate.transport.allow(rate.transport.free | torch.cat([fluxes, torch.zeros_like(fluxes)]))
    rate.form = rate.form.but(silent=())


def _silent(rate: Rate, names: Sequence[str]) -> Tensor:
    return torch.tensor([name in rate.form.silent for name in names], device=rate.scale.device)


def _factors(rate: Rate, terms: Sequence[Product]) -> Tensor:
    """How many of each term's are silent fields, or their slopes."""
    silent = [name in rate.form.silent for name in 2 * rate.form.fields]
    return torch.tensor([sum(silent[place] for place in term) for term in terms], device=rate.scale.device)
