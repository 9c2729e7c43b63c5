"""Fitting coefficients and networks through the time integrator, in stages that can be resumed.

Monomials are nearly collinear, so gradient descent stalls long before it has found them. A round therefore starts
with a damped Gauss-Newton step and goes on by BFGS. Its line search is our own, since it must step back from a model
that overflows.
"""

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from prelowd_hpc.discovery.additive.pde import AdditivePDE
from prelowd_hpc.discovery.additive.rhs import Coefficients, RHSConfig
from prelowd_hpc.discovery.additive.statistics import WORST, Pairs, draw
from prelowd_hpc.operators.method_context import Checkpoint

log = logging.getLogger(__name__)


BUDGET = 200.0  # of a fit with effort 1, in the unit of `work_of`
# Errors, as shares of the change: one that no further term is worth its time for, and one that no network is.
EXACT, CLOSE = 1e-4, 2e-3
CLEARLY = 0.8  # the share of the error to which something dearer must bring it


class Snapshot(NamedTuple):
    weights: dict[str, Tensor]
    forms: list[RHSConfig]
    cross_width: int


def snapshot(model: AdditivePDE) -> Snapshot:
    weights = {name: value.clone() for name, value in model.state_dict().items()}
    return Snapshot(weights, [rate.form for rate in model.each_rate], model.cross.width if model.cross else 0)


def restore(model: AdditivePDE, saved: Snapshot) -> None:
    device = model.each_rate[0].shift.device
    for rate, form in zip(model.each_rate, saved.forms, strict=True):
        if form.width != rate.form.width:
            rate.add_networks(form.width) if form.width else rate.drop_networks()
        rate.form = form
    if model.cross and model.cross.width != saved.cross_width:
        model.cross.set_network(saved.cross_width)
    model.to(device).load_state_dict(saved.weights)


class Progress:
    """`budget` and `spent` are in the unit of `work_of`."""

    def __init__(self, model: AdditivePDE, checkpoint: Checkpoint, budget: float, seed: int) -> None:
        self.model, self.budget, self.spent = model, budget, 0.0
        self._checkpoint, self._seed = checkpoint, seed
        self._safe: tuple[dict[str, Tensor], dict[str, Any]] = ({}, {})

    def spend(self, work: float) -> None:
        self.spent += work
        self._checkpoint.offer(min(self.spent / self.budget, 1), *self._safe)

    def has_used(self, share: float) -> bool:
        return self.spent > share * self.budget

    @contextlib.contextmanager
    def beyond_budget(self, used: float) -> Iterator[None]:
        """The block starts as if this share were used, and takes nothing from what follows."""
        spent, self.spent = self.spent, used * self.budget
        try:
            yield
        finally:
            self.spent = spent

    def run(self, stages: Sequence[Callable[[], None]]) -> None:
        weights, about = self._checkpoint.saved
        if about:
            restore(
                self.model, Snapshot(weights, [RHSConfig.of(form) for form in about["forms"]], about["cross_width"])
            )
            self.spent = about["spent"]
            log.info("Going on after stage %d of %d.", about["done"], len(stages))
        for done in range(about.get("done", 0), len(stages)):
            weights, forms, cross_width = snapshot(self.model)
            stated = [dataclasses.asdict(form) for form in forms]
            self._safe = weights, {"done": done, "spent": self.spent, "forms": stated, "cross_width": cross_width}
            torch.default_generator.manual_seed(self._seed * 1_000_003 + done)
            stages[done]()


_DAMPINGS = (1e-7, 1e-5, 1e-3, 1e-1)
_ROWS_PER_UNKNOWN, _LEAST_ROWS = 3, 64
_VALUES_AT_ONCE = 2**20  # points times evaluations of the rate, which the backward pass keeps
_HALVINGS = 6
_STALLED = 2e-3  # the share of the loss that three steps must gain

Spend = Callable[[float], None]  # hears the work that was done


def work_of(model: AdditivePDE, points: int) -> float:
    """Of a step on this many points, in about the seconds of a slow core. A clock would make runs differ."""
    order, substeps = model.scheme
    calls, values = 1.0, 1.0 * len(model.domain.channels)
    for use in model.uses:
        rate = model.each_rate[use.rate]
        products = len(rate.reaction.columns) * any(use.reacts) + len(rate.transport.columns)
        calls += bool(rate.transport.columns) + 3 * bool(rate.along)
        values += 0.2 * products + 2 * len(model.domain.channels) * bool(rate.transport.columns) + rate.form.width
    values += model.cross.width + 6 * len(model.domain.channels) if model.cross and model.cross.width else 0
    cells = points * math.prod(model.domain.padded_shape([4] * model.domain.dims)) / 4**model.domain.dims
    return 8e-3 + order * substeps * (6e-4 * calls + 3e-8 * cells * values)


class Optimizer:
    def __init__(self, model: AdditivePDE, pairs: Pairs, spend: Spend) -> None:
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


_POINTS, _LEAST_BATCH = 1024, 2
_POOL = 2**22  # points of the pairs that batches are drawn from
_LEAST_STEPS, _MOST_STEPS = 100, 4000
_PEAK_RATE, _CLIP = 0.01, 0.1
_OF_THE_REACTION = 0.35  # its share of the steps


class Networks:
    """They train for as many steps as the rest of the budget pays for."""

    def __init__(
        self,
        model: AdditivePDE,
        trajectories: Tensor,
        change: Tensor,
        progress: Progress,
        seed: int,
        held_out: Pairs | None = None,
    ) -> None:
        self.model, self.progress, points = model, progress, trajectories[0, 0, 0].numel()
        self.batch = max(_LEAST_BATCH, _POINTS // points)
        self.pairs = draw(trajectories, max(16, _POOL // points), change, seed, without=held_out)
        self.work = 3 * work_of(model, self.batch * points)
        affordable = max((progress.budget - progress.spent) / self.work, _LEAST_STEPS)
        self.steps = int(min(affordable, _MOST_STEPS * progress.budget / BUDGET))
        self._errors = torch.zeros(len(self.pairs.before))  # of each pair, when it was last drawn

    def train(self, reaction: nn.Module | None = None) -> None:
        """A `reaction` goes first. Or the others would take over some of its work, which every axis then repeats."""
        first = int(_OF_THE_REACTION * self.steps) if reaction else 0
        if reaction:
            self._train(reaction.modules(), first)
        self._train(self.model.modules(), self.steps - first)

    def _train(self, modules: Iterable[nn.Module], steps: int) -> None:
        weights = [weight for one in modules if isinstance(one, nn.Linear) for weight in one.parameters()]
        optimizer = torch.optim.Adam(weights, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _PEAK_RATE, max(steps, 10), pct_start=0.15)
        self.model.requires_grad_(False)
        for weight in weights:
            weight.requires_grad_(True)
        for _ in range(steps):
            self.progress.spend(self.work)
            optimizer.zero_grad()
            rows = self._rows()
            errors = self.pairs.at(rows).residuals(self.model).square().mean(1).add(1e-12).sqrt()
            errors.mean().backward()
            self._errors[rows] = errors.detach().nan_to_num(0, 0).clamp_max(1).cpu()
            if not nn.utils.clip_grad_norm_(weights, _CLIP).isfinite():
                optimizer.zero_grad()
            optimizer.step()
            schedule.step()
        self.model.requires_grad_(True)

    def _rows(self) -> Tensor:
        """Half of them by their squared error, or rare states would go unlearned. Rollouts often start in those."""
        hard = torch.multinomial(self._errors.square() + 1e-20, self.batch // 2, replacement=True)
        return torch.cat([hard, torch.randint(len(self._errors), [self.batch - len(hard)])])
