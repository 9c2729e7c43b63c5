"""The right-hand side along one axis, per snapshot and per cell of the 1D data that it was learned on.

    du/dt = reaction(u) + symbol(k) u + d/dx flux(u, u_x) + drift(u, u_x) + what the networks add

All but the reaction vanish on a constant field, which is why a line can tell them apart.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from prelowd_hpc import kernels

Product = tuple[int, ...]  # the places of its factors


def products(places: Iterable[int], degrees: Iterable[int]) -> list[Product]:
    """List the monomials of these degrees in the variables with these indices."""
    places = tuple(places)
    return [one for degree in degrees for one in itertools.combinations_with_replacement(places, degree)]


class Coefficients(nn.Module):
    """(rows, columns) numbers, each a linear function of the parameters. Those that are not `free` stay zero."""

    free: Tensor

    def __init__(self, parameters: int, rows: int, columns: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(1 + parameters, rows, columns))
        self.register_buffer("free", torch.zeros(self.weight.shape, dtype=torch.bool))
        self.rows: list[int] = []
        self.columns: list[int] = []
        self.register_load_state_dict_post_hook(_note_use)

    def forward(self, parameters: Tensor) -> Tensor:
        """From (batch, parameters) to (batch or 1, rows, columns)."""
        if len(self.weight) == 1:
            return self.weight
        return self.weight[0] + torch.einsum("bp,prc->brc", parameters, self.weight[1:])


def _note_use(module: Coefficients, *_: object) -> None:
    """Record the rows and columns with free entries, as lists, so that a traced model does not branch on a tensor."""
    used = module.free.any(0)
    module.rows, module.columns = (used.any(dim).nonzero().flatten().tolist() for dim in (1, 0))


class Polynomial:
    """The `terms` that `coefficients` use, as a function from (batch, variables, points) to (batch, outputs, points).

    `inputs` is the (variables, 1 + channels) affine map from the channels that it is given, and `outputs` the
    (outputs, rows) linear map from the rows of the coefficients.
    """

    def __init__(
        self, terms: Sequence[Product], coefficients: Coefficients, parameters: Tensor, inputs: Tensor, outputs: Tensor
    ) -> None:
        used = [terms[column] for column in coefficients.columns]
        with_one = torch.cat([inputs, torch.eye(1, inputs.shape[1], dtype=inputs.dtype, device=inputs.device)])
        # Picking the factors is a matrix product, whose gradient is far cheaper than that of indexing.
        picks = (with_one[[(*term, -1)[min(n, len(term))] for term in used]] for n in range(max(1, *map(len, used))))
        self._factors = [(pick[:, :1], pick[None, :, 1:]) for pick in picks]
        self._weights = outputs @ coefficients(parameters)[..., coefficients.columns]
        degree = len(self._factors)
        self._inputs, self._terms = inputs, [(*term, *[-1] * (degree - len(term))) for term in used]

    def __call__(self, x: Tensor) -> Tensor:
        if not torch.is_grad_enabled() and kernels.can_take(x):
            return self._on_kernels(x.contiguous())
        flat = x.flatten(2)
        first, *others = (torch.baddbmm(shift, pick.expand(x.shape[0], -1, -1), flat) for shift, pick in self._factors)
        for other in others:
            first = first * other
        return (self._weights @ first).unflatten(2, x.shape[2:])

    def _on_kernels(self, x: Tensor) -> Tensor:
        weights, terms = self._weights.contiguous(), torch.tensor(self._terms, device=x.device)
        out = x.new_empty(len(x), weights.shape[1], *x.shape[2:])
        sizes = len(x), x[0, 0].numel(), x.shape[1], len(self._inputs), *terms.shape, weights.shape[1]
        stride = weights[0].numel() * (len(weights) > 1)
        kernels.call("polynomial", *sizes, stride, x, self._inputs.contiguous(), terms, weights, out)
        return out


OFFSETS = (-2, -1, 1, 2)  # of the neighbours that the network sees
EVEN, ODD = 4, 3  # functions of the wavenumber that the symbol is made of


@dataclass(frozen=True)
class RHSConfig:
    """The structure of an `AxisRHS`: its channels, degree, dealiasing and time stepping, without its weights."""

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
    def of(cls, stored: dict[str, Any]) -> "RHSConfig":
        lists: dict[str, Any] = {key: tuple(value) for key, value in stored.items() if isinstance(value, list)}
        return cls(**stored | lists)

    def but(self, **changes: Any) -> "RHSConfig":
        return dataclasses.replace(self, **changes)

    def renamed(self, channels: tuple[str, ...]) -> "RHSConfig":
        new = dict(zip(self.channels, channels, strict=True)).__getitem__
        keys = ("channels", "static", "parameters", "conserved", "silent")
        return self.but(**{key: tuple(map(new, getattr(self, key))) for key in keys})

    @property
    def fields(self) -> tuple[str, ...]:
        return tuple(name for name in self.channels if name not in self.parameters)

    @property
    def predicted(self) -> tuple[str, ...]:
        return tuple(name for name in self.fields if name not in self.static)


class AxisRHS(nn.Module):
    """The right-hand side along one axis that the module's docstring states, with its coefficients and networks."""

    shift: Tensor  # these three by channel
    scale: Tensor
    change: Tensor  # the unit of the rate
    reach: Tensor  # (2, channels): the lowest and the highest value on the lines
    wavenumber: Tensor  # a typical one, the unit of derivatives
    growing_below: Tensor  # shorter waves hardly occur on the lines, so nothing shows that they may grow

    def __init__(self, form: RHSConfig) -> None:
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
        """Add the networks for the remainder, with zero output. To conserved channels they contribute only fluxes."""
        self.form = form = self.form.but(width=width)
        count, fields, rows = len(form.channels), len(form.fields), len(form.predicted)
        open_rows = rows - len(form.conserved)
        self.along = _network(count + len(OFFSETS) * fields, width, 2 * rows + open_rows * (fields + 1))
        self.pointwise = _network(count, width, open_rows) if open_rows else None

    @property
    def moves_things(self) -> bool:
        """Whether it has terms along an axis that are stepped explicitly."""
        return bool(self.transport.columns or self.along)

    def derivative(self, k: Tensor) -> Tensor:
        """The modified wavenumber of the first derivative, over the typical `wavenumber`. `k` is in radians per cell.

        Its two coefficients range from the exact derivative to central differences.
        """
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
        weights = self.symbol(parameters).double() * self.change[self.indices(self.form.predicted), None]
        growth = torch.tensordot(weights[..., :EVEN], even, 1) * beyond**2
        growth = torch.where(k.abs() > self.growing_below, growth.clamp_max(0), growth)
        return growth, torch.tensordot(weights[..., EVEN:], odd, 1) * beyond

    def indices(self, names: tuple[str, ...]) -> list[int]:
        return [self.form.channels.index(name) for name in names]


def _network(inputs: int, width: int, outputs: int) -> nn.Sequential:
    last = nn.Linear(width, outputs)
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    return nn.Sequential(nn.Linear(inputs, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), last)
