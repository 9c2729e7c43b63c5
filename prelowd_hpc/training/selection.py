"""Choosing among the checkpoints of a training by a rollout, which shows an instability that one step hides."""

import math
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from prelowd_hpc.evaluation.rollouts import predictor
from prelowd_hpc.numerics.boundaries import per_channel
from prelowd_hpc.operators.operator import Operator

_CANDIDATES = (0.5, 0.7, 0.8, 0.9)  # fractions of the steps. The last step is one too
_ONE_IN, MOST_ROLLED_OUT = 8, 4  # trajectories
_LONGEST = 100  # steps

Rollouts = Callable[[], Iterable[tuple[Operator, Tensor]]]  # models, each with trajectories that it should follow


def count_set_aside(samples: int) -> int:
    """How many of these training trajectories only choose the checkpoint. Of fewer than eight, none can be spared."""
    return min(samples // _ONE_IN, MOST_ROLLED_OUT)


def rollout_error(model: Operator, trajectories: Tensor, units: Tensor) -> float:
    """The root mean square error over a rollout from the first snapshot, of at most 100 steps.

    It is infinite if the rollout is not finite.

    Args:
        model: It is left in training mode.
        trajectories: (samples, snapshots, channels, *grid), on any device.
        units: What each channel's error is divided by, (channels,) on the model's device.
    """
    predict, state = predictor(model, trajectories.shape[3:]), trajectories[:, 0].to(units.device)
    squares = []
    for truth in trajectories[:, 1 : _LONGEST + 1].unbind(1):
        state = predict(state)
        squares.append(((state - truth.to(state)) / per_channel(units, state)).square().mean())
    model.train()
    error = torch.stack(squares).mean().sqrt().item()
    return error if math.isfinite(error) else math.inf


class CheckpointSelection:
    """Keeps the weights whose rollouts were best, among those at a few steps in the second half of a training.

    Args:
        weights: The tensors that training changes, by name.
        rollouts: What to roll out. It must hold no validation or test data.
        units: What each channel's error is divided by.
        iterations: The length of the training.

    Attributes:
        step: The one whose weights are kept, or 0 before the first candidate.
    """

    def __init__(self, weights: Mapping[str, Tensor], rollouts: Rollouts, units: Tensor, iterations: int) -> None:
        self._weights, self._rollouts, self._units = weights, rollouts, units
        self._due = {int(fraction * iterations) for fraction in _CANDIDATES}
        self._best: dict[str, Tensor] = {}
        self._error, self.step = math.inf, 0

    def after(self, step: int) -> None:
        if step in self._due:
            self._consider(step)

    def _consider(self, step: int) -> None:
        error = sum(rollout_error(model, some, self._units) for model, some in self._rollouts())
        if error <= self._error:
            self._best = {name: weight.detach().clone() for name, weight in self._weights.items()}
            self._error, self.step = error, step

    @torch.no_grad()
    def finish(self, step: int) -> None:
        """Consider the last weights too, and put the best into the model."""
        self._consider(step)
        for name, weight in self._weights.items():
            weight.copy_(self._best[name])

    def state(self) -> dict[str, Tensor]:
        chosen = {"chosen": torch.tensor([self._error, self.step], dtype=torch.float64)}
        return chosen | {f"best/{name}": values for name, values in self._best.items()}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        self._error, self.step = state["chosen"][0].item(), int(state["chosen"][1])
        self._best = {name: state[f"best/{name}"] for name in self._weights if self.step}
