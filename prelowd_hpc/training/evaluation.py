"""Next-step and rollout errors on the validation trajectories, always in float32."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from prelowd_hpc.models.operator import Operator, fold, footprint, program
from prelowd_hpc.training.execution import form_for, piece_size
from prelowd_hpc.training.gradients import relative_error

Predictor = Callable[[Tensor], Tensor]


def predictor(model: Operator, grid: Sequence[int]) -> Predictor:
    """The model with its weights folded once, taking any number of snapshots piece by piece."""
    device = next(model.parameters()).device
    form = form_for(device)
    with torch.no_grad():
        weights, forward = fold(model, form), program(model, grid)
    piece = piece_size(footprint(model, grid, form), device)

    @torch.no_grad()
    def predict(u: Tensor) -> Tensor:
        nonlocal piece
        while True:
            try:
                return torch.cat([forward(weights, part, u.dtype) for part in u.split(piece)])
            except torch.OutOfMemoryError:
                if piece == 1:
                    raise
                piece //= 2

    return predict


def error_sums(predict: Predictor, trajectories: Tensor, rollout: int) -> Tensor:
    """Each trajectory's mean next-step error, then its mean error at each step of a rollout, summed over them."""
    count, snapshots = trajectories.shape[:2]

    def total(prediction: Tensor, first: int, windows: int) -> Tensor:
        truth = trajectories[:, first : first + windows].flatten(0, 1)
        return relative_error(prediction, truth).double().sum() / windows

    state = predict(trajectories[:, :-1].flatten(0, 1))
    sums = [total(state, 1, snapshots - 1)]
    windows = snapshots - rollout
    state = state.unflatten(0, (count, -1))[:, :windows].flatten(0, 1)  # each window's first step is made already
    for step in range(1, rollout + 1):
        state = predict(state) if step > 1 else state
        sums.append(total(state, step, windows))
    return torch.stack(sums)


@dataclass
class Scores:
    """Sums over the trajectories scored so far: of the model, and of predicting no change."""

    rollout: int
    count: int
    sums: Tensor  # (2, 1 + rollout)

    @classmethod
    def empty(cls, rollout: int) -> "Scores":
        return cls(rollout, 0, torch.zeros(2, 1 + rollout, dtype=torch.float64))

    def add(self, predict: Predictor, trajectories: Tensor) -> None:
        both = [error_sums(method, trajectories, self.rollout) for method in (predict, torch.clone)]
        self.sums += torch.stack(both).cpu()
        self.count += len(trajectories)

    def errors(self) -> dict[str, dict[str, Any]]:
        """The `errors` of result.json, by rollout length. An overflow is `null` with `diverged`."""
        percent = 100 * self.sums / self.count
        by_length = {self.rollout: percent[:, 1:], 1: percent[:, :1]}
        return {
            str(length): {
                "error_percent": _finite(model.mean()),
                "diverged": _finite(model.mean()) is None,
                "by_step_percent": [_finite(value) for value in model],
                "no_change_percent": _finite(no_change.mean()),
                "no_change_by_step_percent": [_finite(value) for value in no_change],
            }
            for length, (model, no_change) in sorted(by_length.items())
        }


def _finite(value: Tensor) -> float | None:
    return value.item() if math.isfinite(value.item()) else None
