"""Fitting a model's few coefficients to pairs of snapshots, through its time steps.

Monomials are nearly collinear, so gradient descent stalls long before it has found them. A round therefore starts
with a damped Gauss-Newton step and goes on by BFGS. Its line search is our own, since it must step back from a model
that overflows.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from prelowd_hpc.methods.rate.pairs import WORST, Pairs
from prelowd_hpc.methods.rate.polynomial import Coefficients
from prelowd_hpc.methods.rate.summed import Summed

_DAMPINGS = (1e-7, 1e-5, 1e-3, 1e-1)
_ROWS_PER_UNKNOWN, _LEAST_ROWS = 3, 64
_VALUES_AT_ONCE = 2**20  # points times evaluations of the rate, which the backward pass keeps
_HALVINGS = 6
_STALLED = 2e-3  # the share of the loss that three steps must gain

Spend = Callable[[float], None]  # hears the work that was done


def work_of(model: Summed, points: int) -> float:
    """Of a step on this many points, in about the seconds of a slow core. A clock would make runs differ."""
    order, substeps = model.scheme
    calls, values = 1.0, 1.0 * len(model.domain.channels)
    for use in model.uses:
        rate = model.each_rate[use.rate]
        products = len(rate.reaction.columns) * any(use.reacts) + len(rate.transport.columns)
        calls += bool(rate.transport.columns) + 3 * bool(rate.along)
        values += 0.2 * products + 2 * len(model.domain.channels) * bool(rate.transport.columns) + rate.form.width
    values += model.cross.width + 6 * len(model.domain.channels) if model.cross and model.cross.width else 0
    cells = points * math.prod(model.domain.period([4] * model.domain.dims)) / 4**model.domain.dims
    return 8e-3 + order * substeps * (6e-4 * calls + 3e-8 * cells * values)


class Solver:
    def __init__(self, model: Summed, pairs: Pairs, spend: Spend) -> None:
        self.model, self.pairs, self._spend = model, pairs, spend
        self._points = pairs.before[0, 0].numel()
        self._inverse: Tensor | None = None  # of the curvature

    @property
    def _unknowns(self) -> dict[str, Coefficients]:
        modules = self.model.named_modules()
        return {f"{name}.weight": one for name, one in modules if isinstance(one, Coefficients) and one.columns}

    def _vector(self, tensors: dict[str, Tensor] | None = None) -> Tensor:
        """The free entries of the weights, or of tensors that end in their shapes."""
        parts = [
            (one.weight if tensors is None else tensors[name])[..., one.free] for name, one in self._unknowns.items()
        ]
        return torch.cat(parts, -1).detach().double()

    @torch.no_grad()
    def _put(self, vector: Tensor) -> None:
        unknowns = self._unknowns.values()
        for one, part in zip(unknowns, vector.split([int(one.free.sum()) for one in unknowns]), strict=True):
            one.weight[one.free] = part.to(one.weight.dtype)

    def _at_once(self) -> int:
        return max(1, _VALUES_AT_ONCE // max(32, math.prod(self.model.scheme)) // self._points)

    def error(self, pairs: Pairs) -> float:
        self._spend(work_of(self.model, len(pairs.before) * self._points))
        return pairs.error(self.model)

    def _loss(self, at: Tensor, floor: float, with_gradient: bool = True) -> tuple[float, Tensor]:
        """The mean of the pairs' errors, not of their squares, so that a few hard pairs do not decide the fit."""
        self._put(at)
        weights, count = {name: one.weight for name, one in self._unknowns.items()}, len(self.pairs.before)
        total, gradient = 0.0, torch.zeros_like(at)
        for start in range(0, count, self._at_once()):
            piece = self.pairs.at(slice(start, start + self._at_once()))
            self._spend(work_of(self.model, len(piece.before) * self._points) * (3 if with_gradient else 1))
            with torch.set_grad_enabled(with_gradient):
                loss = (piece.residuals(self.model).square().mean(1).double() + floor**2).sqrt().sum() / count
            if not loss < WORST:
                return math.inf, gradient
            total += loss.item()
            if with_gradient:
                found = torch.autograd.grad(loss, list(weights.values()), materialize_grads=True)
                gradient += self._vector(dict(zip(weights, found, strict=True)))
        return (total if gradient.isfinite().all() else math.inf), gradient

    def _curvature(self, floor: float) -> Tensor:
        """J'J from random combinations of each pair's residuals, which cost one backward pass apiece."""
        weights = {name: one.weight.detach() for name, one in self._unknowns.items()}

        def projected(weights: dict[str, Tensor], pair: Pairs, signs: Tensor) -> Tensor:
            residuals = Pairs(*(x[None] for x in pair)).residuals(
                lambda u: torch.func.functional_call(self.model, weights, (u,))
            )[0]
            unit = (residuals.detach().square().mean() + floor**2).sqrt() * len(residuals)
            return (residuals * signs).sum() / unit.sqrt()

        generator, rows = torch.Generator().manual_seed(0), []
        order = torch.arange(max(_LEAST_ROWS, _ROWS_PER_UNKNOWN * len(self._vector()))) % len(self.pairs.before)
        for these in order.split(self._at_once()):
            piece = self.pairs.at(these)
            signs = torch.randn(len(these), piece.before[0].numel(), generator=generator).sign().to(piece.before)
            self._spend(5 * work_of(self.model, len(these) * self._points))
            rows.append(self._vector(torch.func.vmap(torch.func.grad(projected), (None, 0, 0))(weights, piece, signs)))
        jacobian = torch.cat(rows).nan_to_num(0, 0, 0)
        return jacobian.T @ jacobian / len(jacobian)

    def descend(self, iterations: int, *, afresh: bool = True) -> float:
        """One round. Without `afresh` it goes on with the last curvature. Returns the error on its pairs."""
        floor, at = self.error(self.pairs), self._vector()
        loss, gradient = self._loss(at, floor)
        if not math.isfinite(loss) or floor == 0:
            return floor and WORST
        if afresh or self._inverse is None or len(self._inverse) != len(at):
            curvature = self._curvature(floor)
            inverses = [_damped_inverse(curvature, damping) for damping in _DAMPINGS]
            self._inverse = min(inverses, key=lambda one: self._loss(at - one @ gradient, floor, False)[0])
        inverse, losses = self._inverse, [loss]
        for _ in range(iterations):
            step = -inverse @ gradient
            for _ in range(_HALVINGS):
                loss, new = self._loss(at + step, floor)
                if loss < losses[-1]:
                    break
                step /= 3
            else:
                break
            at, inverse, gradient = at + step, _updated(inverse, step, new - gradient), new
            losses.append(loss)
            if len(losses) > 3 and losses[-4] - loss < _STALLED * (loss - floor):
                break
        self._put(at)
        return self.error(self.pairs)

    def forget(self) -> None:
        """The curvature is in no checkpoint, so a stage must not depend on that of the one before."""
        self._inverse = None

    def clear(self) -> None:
        self._put(0 * self._vector())

    def calm(self) -> None:
        """Coefficients that made up for coarse steps may be unstable under finer ones. Shrink them if that helps."""
        at = self._vector()
        self._put(min((share * at for share in (1, 0.5, 0)), key=lambda one: self._loss(one, 0, False)[0]))

    def prune(self, share: float) -> bool:
        """Drop the coefficients that together would raise the error by this share, as the others make up for them."""
        error = self.error(self.pairs)
        at, inverse = self._vector(), _damped_inverse(self._curvature(error), _DAMPINGS[0])
        kept, room = torch.ones_like(at, dtype=torch.bool), share * error
        while kept.sum() > 1:
            cost, place = (at**2 / (2 * inverse.diagonal())).where(kept, math.inf).min(0)
            if not (room := room - cost.item()) > 0:
                break
            column = inverse[:, place] / inverse[place, place]
            at, inverse, kept[place] = at - at[place] * column, inverse - column.outer(inverse[place]), False
        self._put(at)
        unknowns = self._unknowns.values()
        for one, part in zip(unknowns, kept.split([int(one.free.sum()) for one in unknowns]), strict=True):
            one.allow(one.free.masked_scatter(one.free, part))
        return not kept.all()


def _damped_inverse(curvature: Tensor, damping: float) -> Tensor:
    """A coefficient on which the pairs have almost no grip is damped as if they had a little."""
    grip = curvature.diagonal()
    unit = (grip + 1e-4 * grip.median() + 1e-30).rsqrt()
    scaled = curvature * unit.outer(unit) + damping * torch.eye(len(unit), dtype=unit.dtype, device=unit.device)
    return torch.linalg.inv(scaled) * unit.outer(unit)


def _updated(inverse: Tensor, step: Tensor, change: Tensor) -> Tensor:
    """BFGS."""
    if (along := step @ change) <= 0:
        return inverse
    moved = inverse @ change
    return inverse + ((1 + change @ moved / along) * step.outer(step) - moved.outer(step) - step.outer(moved)) / along
