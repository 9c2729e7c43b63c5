"""Training a model's networks on what its polynomials leave, which stay as they are."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from prelowd_hpc.methods.rate.pairs import Pairs, draw
from prelowd_hpc.methods.rate.progress import BUDGET, Progress
from prelowd_hpc.methods.rate.solver import work_of
from prelowd_hpc.methods.rate.summed import Summed

_POINTS, _LEAST_BATCH = 1024, 2
_POOL = 2**22  # points of the pairs that batches are drawn from
_LEAST_STEPS, _MOST_STEPS = 100, 4000
_PEAK_RATE, _CLIP = 0.01, 0.1
_OF_THE_REACTION = 0.35  # its share of the steps


class Networks:
    """They train for as many steps as the rest of the budget pays for."""

    def __init__(
        self,
        model: Summed,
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
