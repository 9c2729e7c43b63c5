"""A sum of products of a few variables, of which only some are in use."""

import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from prelowd_hpc import kernels

Product = tuple[int, ...]  # the places of its factors


def products(places: Iterable[int], degrees: Iterable[int]) -> list[Product]:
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

    @torch.no_grad()
    def allow(self, free: Tensor) -> None:
        self.free.copy_(free)
        self.weight.mul_(self.free)
        _note_use(self)

    def forward(self, parameters: Tensor) -> Tensor:
        """From (batch, parameters) to (batch or 1, rows, columns)."""
        if len(self.weight) == 1:
            return self.weight
        return self.weight[0] + torch.einsum("bp,prc->brc", parameters, self.weight[1:])


def _note_use(module: Coefficients, *_: object) -> None:
    """As plain lists, so that a traced model does not branch on a tensor."""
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
