"""The weights of one rate, per snapshot and per cell of the lines that it was learned on.

    du/dt = reaction(u) + symbol(k) u + d/dx flux(u, u_x) + drift(u, u_x) + what the networks add

All but the reaction vanish on a constant field, which is why a line can tell them apart.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from prelowd_hpc.methods.rate.polynomial import Coefficients, products

OFFSETS = (-2, -1, 1, 2)  # of the neighbours that the network sees
EVEN, ODD = 4, 3  # functions of the wavenumber that the symbol is made of


@dataclass(frozen=True)
class Form:
    """All of a rate that is no weight."""

    channels: tuple[str, ...]
    static: tuple[str, ...] = ()
    parameters: tuple[str, ...] = ()
    degree: int = 3
    conserved: tuple[str, ...] = ()  # whose sums stayed constant on the lines
    mirrored: bool = False  # the networks also trained on mirror images
    width: int = 0  # of the networks, if there are any
    cutoff: float = math.pi  # the highest wavenumber that the polynomials see
    cuts_rate: bool = False  # and that they return
    order: int = 4  # of the time steps
    substeps: int = 1
    mimics: bool = False  # these very steps fit better than finer ones, so they are like the solver's own
    silent: tuple[str, ...] = ()  # which hardly varied on the lines. The rate neither sees nor changes them

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "Form":
        lists: dict[str, Any] = {key: tuple(value) for key, value in stored.items() if isinstance(value, list)}
        return cls(**stored | lists)

    def but(self, **changes: Any) -> "Form":
        return dataclasses.replace(self, **changes)

    def renamed(self, channels: tuple[str, ...]) -> "Form":
        new = dict(zip(self.channels, channels, strict=True)).__getitem__
        keys = ("channels", "static", "parameters", "conserved", "silent")
        return self.but(**{key: tuple(map(new, getattr(self, key))) for key in keys})

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(name for name in self.channels if name not in self.parameters)

    @property
    def predicted(self) -> tuple[str, ...]:
        return tuple(name for name in self.fields if name not in self.static)


class Rate(nn.Module):
    shift: Tensor  # these three by channel
    scale: Tensor
    change: Tensor  # the unit of the rate
    reach: Tensor  # (2, channels): the lowest and the highest value on the lines
    wavenumber: Tensor  # a typical one, the unit of derivatives
    growing_below: Tensor  # shorter waves hardly occur on the lines, so nothing shows that they may grow

    def __init__(self, form: Form) -> None:
        super().__init__()
        self.form = form
        count, fields, rows = len(form.channels), len(form.fields), len(form.predicted)
        for name, shape in {"shift": [count], "scale": [count], "change": [count], "reach": [2, count]}.items():
            self.register_buffer(name, torch.ones(shape))
        self.register_buffer("wavenumber", torch.ones(()))
        self.register_buffer("growing_below", torch.ones(()))
        values, slopes = range(fields), range(fields, 2 * fields)
        self.reaction_terms = products(values, range(form.degree + 1))
        sloped = [(*one, slope) for one in products(values, range(3 if fields < 3 else 2)) for slope in slopes]
        self.transport_terms = [*self.reaction_terms[1:], *sloped, *products(slopes, [2])]
        parameters = len(form.parameters)
        self.reaction = Coefficients(parameters, rows, len(self.reaction_terms))
        self.transport = Coefficients(parameters, 2 * rows, len(self.transport_terms))  # fluxes, then drifts
        self.symbol = Coefficients(parameters, rows, EVEN + ODD)
        self.stencil = Coefficients(0, 1, 2)  # how a first derivative departs from the exact one
        self.along: nn.Sequential | None = None
        self.pointwise: nn.Sequential | None = None
        if form.width:
            self.add_networks(form.width)

    def add_networks(self, width: int) -> None:
        """They start at zero. Conserved channels get nothing but fluxes from them."""
        self.form = form = self.form.but(width=width)
        count, fields, rows = len(form.channels), len(form.fields), len(form.predicted)
        open_rows = rows - len(form.conserved)
        self.along = _network(count + len(OFFSETS) * fields, width, 2 * rows + open_rows * (fields + 1))
        self.pointwise = _network(count, width, open_rows) if open_rows else None

    def drop_networks(self) -> None:
        self.form, self.along, self.pointwise = self.form.but(width=0), None, None

    @property
    def moves_things(self) -> bool:
        """Whether it has terms along an axis that are stepped explicitly."""
        return bool(self.transport.columns or self.along)

    def derivative(self, k: Tensor) -> Tensor:
        """What a first derivative multiplies a mode by, over i. It spans exact and central differences."""
        second, fourth = self.stencil.weight[0, 0]
        return (k + second * (k.sin() - k) + fourth * ((2 * k).sin() - 2 * k.sin())) / self.wavenumber

    def linear(self, k: Tensor, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """The even and the odd part of the symbol, as (batch or 1, predicted channels, *k.shape).

        Beyond the lines' shortest wave they go on like diffusion and advection.
        """
        seen = k.clamp(-math.pi, math.pi)
        q, unit, beyond = seen / self.wavenumber, self.wavenumber, (k.abs() / math.pi).clamp_min(1)
        even = torch.stack([q**2, q**4, q**6, (2 - 2 * seen.cos()) / unit**2])
        odd = torch.stack([q, q**3, seen.sin() / unit])
        weights = self.symbol(parameters).double() * self.change[self.places(self.form.predicted), None]
        growth = torch.tensordot(weights[..., :EVEN], even, 1) * beyond**2
        growth = torch.where(k.abs() > self.growing_below, growth.clamp_max(0), growth)
        return growth, torch.tensordot(weights[..., EVEN:], odd, 1) * beyond

    def places(self, names: tuple[str, ...]) -> list[int]:
        return [self.form.channels.index(name) for name in names]


def _network(inputs: int, width: int, outputs: int) -> nn.Sequential:
    last = nn.Linear(width, outputs)
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    return nn.Sequential(nn.Linear(inputs, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), last)
