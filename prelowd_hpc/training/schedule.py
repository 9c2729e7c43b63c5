"""The schedules of the learning rate, kept in tensors on the device so that a step never waits for its loss."""

import numpy as np
import torch
from torch import Tensor

from prelowd_hpc.training.settings import Training

_WINDOW = 10
_FACTOR = 0.2
_THRESHOLD = 1e-4
_SMALLEST_DROP = 1e-8  # ReduceLROnPlateau's `eps`
_STALLED = 1e-4


class Plateau:
    """ReduceLROnPlateau's rule on the mean of the last ten losses.

    With `stop_when_stalled` a stalled rate becomes 0, at which AdamW changes nothing. So the weights are the same
    however many steps later the host looks and stops.
    """

    def __init__(self, training: Training, device: torch.device) -> None:
        self.training = training
        self.rate = torch.tensor(training.learning_rate, dtype=torch.float64, device=device)
        self.best = torch.full_like(self.rate, torch.inf)
        self.waited = torch.zeros_like(self.rate)

    def state(self) -> dict[str, Tensor]:
        return {"rate": self.rate, "best": self.best, "waited": self.waited}

    def update(self, losses: Tensor) -> None:
        """Set the rate of the next step from the losses of all steps so far."""
        recent = losses[-_WINDOW:].double().mean()
        improved = recent < self.best * (1 - _THRESHOLD)
        self.best.copy_(torch.where(improved, recent, self.best))
        self.waited.add_(1).masked_fill_(improved, 0)
        due = self.waited > self.training.patience
        self.waited.masked_fill_(due, 0)
        lowered = self.rate * _FACTOR
        if self.training.stop_when_stalled:
            lowered.masked_fill_(lowered < self.training.learning_rate * _STALLED, 0)
        else:
            due &= self.rate - lowered > _SMALLEST_DROP
        self.rate.copy_(torch.where(due, lowered, self.rate))


class OneCycle:
    """The one-cycle schedule (Smith and Topin, 2019), with the learning rates of torch's OneCycleLR.

    It rises from 1/25 of the peak by half a cosine over 30% of the steps, and falls by another to almost 0.
    """

    def __init__(self, training: Training, device: torch.device) -> None:
        steps, peak = training.iterations, training.learning_rate
        turn = max(0.3 * steps - 1, 1e-9)
        phase = np.interp(np.arange(steps + 1), [0, turn, max(steps - 1, 1)], [0, 1, 2])
        low = np.where(phase <= 1, peak / 25, peak / 25e4)
        self._rates = torch.from_numpy(low + (peak - low) * (1 - np.cos(np.pi * phase)) / 2).to(device)
        self.rate = self._rates[0].clone()

    def state(self) -> dict[str, Tensor]:
        return {"rate": self.rate}

    def update(self, losses: Tensor) -> None:
        self.rate.copy_(self._rates[len(losses)])


SCHEDULES: dict[str, type[Plateau | OneCycle]] = {"plateau": Plateau, "one-cycle": OneCycle}
