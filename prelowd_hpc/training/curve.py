"""The validation error during training. It is only drawn: nothing reads it back into the training."""

import torch
from torch import Tensor

from prelowd_hpc.data.dataset import Dataset
from prelowd_hpc.models.operator import Operator
from prelowd_hpc.scoring.rollouts import predictor
from prelowd_hpc.scoring.tally import predicted, relative_error

_POINTS = 25
_TRAJECTORIES, _PAIRS_OF_EACH = 4, 4


class Curve:
    """The next-step error on a few pairs of snapshots, every so many steps."""

    def __init__(self, dataset: Dataset, rows: range, iterations: int, device: torch.device) -> None:
        self.every = max(10, iterations // _POINTS)
        self.errors = torch.full((iterations // self.every,), torch.nan, device=device)
        starts = torch.linspace(0, dataset.shape[1] - 2, _PAIRS_OF_EACH).long().unique().tolist()
        pairs = []
        for row in rows[: _TRAJECTORIES if len(self.errors) else 0]:
            with dataset.opened(row) as trajectory:
                pairs += [torch.from_numpy(trajectory(slice(start, start + 2))) for start in starts]
        self._pairs = torch.stack(pairs).to(device) if pairs else torch.empty(0)

    def after(self, step: int, model: Operator) -> None:
        if step % self.every == 0:
            state, truth = predictor(model, self._pairs.shape[3:])(self._pairs[:, 0]), self._pairs[:, 1]
            error = relative_error(predicted(state, model.domain), predicted(truth, model.domain))
            self.errors[step // self.every - 1] = error.nan_to_num(torch.nan, torch.nan).nanmean()
            model.train()

    def until(self, steps: int) -> tuple[Tensor, Tensor]:
        count = steps // self.every
        return self.every * torch.arange(1, count + 1), self.errors[:count].cpu()
