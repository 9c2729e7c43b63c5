"""Cosine and sine bases, by which the FFNO treats walls (Neumann) and Dirichlet boundaries without doubling the grid.

Mirrored at such a boundary, a field is even or odd, and so is a series of cosines or of sines alone. Each hidden
channel is given one parity per axis, and keeps only that half of its coefficients. The channels take turns among the
kinds of field, in a way that does not depend on the dimension, so the weights still transfer from 1D upward.
"""

import torch
from torch import Tensor, nn

from prelowd_hpc.numerics.domain import MIRRORED, Domain

_SCALAR, _INPUT = -1, -2  # kinds of field. A vector's component is its axis


def _hidden_kinds(domain: Domain, width: int) -> list[int]:
    """Assign each of `width` hidden channels, cyclically, the kind of field whose parity it has at the boundaries.

    A kind is `_SCALAR`, a vector component's axis (0 to 2), or `_INPUT` for a static field or a parameter, which stays
    even at a Dirichlet boundary.
    """
    has_even_inputs = "fixed" in domain.boundaries and domain.predicted != domain.channels
    kinds = [_SCALAR, *([0, 1, 2] if domain.vectors else []), *([_INPUT] if has_even_inputs else [])]
    return [kinds[channel % len(kinds)] for channel in range(width)]


def parity_mask(domain: Domain, width: int) -> Tensor:
    """A mask (axes, 2 * width): the hidden channels that keep their cosines, then those that keep their sines.

    Along a periodic axis every channel keeps both.
    """
    rows = []
    for axis, boundary in enumerate(domain.boundaries):
        odd = [kind != _INPUT if boundary == "fixed" else kind == axis for kind in _hidden_kinds(domain, width)]
        rows.append([*(not one for one in odd), *odd] if boundary in MIRRORED else [True] * (2 * width))
    return torch.tensor(rows, device="cpu")


class ParityLift(nn.Linear):
    """A lifting layer that keeps parity: a field feeds only hidden channels of its kind, the bias only even ones."""

    reaches: Tensor
    is_even: Tensor

    def __init__(self, domain: Domain, width: int) -> None:
        super().__init__(len(domain.channels), width)
        hidden = _hidden_kinds(domain, width)
        kinds = []
        for name in domain.channels:
            vector = next((vector for vector in domain.vectors if name in vector), None)
            kinds.append(vector.index(name) if vector else _SCALAR)
            kinds[-1] = _INPUT if name not in domain.predicted and _INPUT in hidden else kinds[-1]
        reaches = [[kind == own or own not in hidden for own in kinds] for kind in hidden]
        self.register_buffer("reaches", torch.tensor(reaches, device="cpu"), persistent=False)
        self.register_buffer("is_even", parity_mask(domain, width)[:, :width].all(0), persistent=False)

    def masked(self) -> tuple[Tensor, Tensor]:
        """The weight, (width, channels), and the bias, (width,), with zeros where they would mix parities."""
        return self.weight * self.reaches, self.bias * self.is_even

    def forward(self, u: Tensor) -> Tensor:
        return nn.functional.linear(u, *self.masked())
