"""The validation curve and TensorBoard's log. Nothing here steers the training."""

from pathlib import Path

import torch
from torch import Tensor

from prelowd_hpc.evaluation.errors import predicted_channels, relative_error
from prelowd_hpc.evaluation.rollouts import predictor
from prelowd_hpc.io.shards import ShardedDataset
from prelowd_hpc.operators.operator import Operator
from prelowd_hpc.training.trainer import Trainer

_POINTS = 25
_TRAJECTORIES, _PAIRS_OF_EACH = 4, 4


class ValidationCurve:
    """The one-step validation error on a few pairs of snapshots, at about 25 points of the training."""

    def __init__(self, dataset: ShardedDataset, rows: range, iterations: int, device: torch.device) -> None:
        self.every = max(10, iterations // _POINTS)
        self.errors = torch.full((iterations // self.every,), torch.nan, device=device)
        starts = torch.linspace(0, dataset.shape[1] - 2, _PAIRS_OF_EACH).long().unique().tolist()
        pairs = []
        for row in rows[: _TRAJECTORIES if len(self.errors) else 0]:
            with dataset.opened(row) as trajectory:
                pairs += [torch.from_numpy(trajectory(slice(start, start + 2))) for start in starts]
        self._pairs = torch.stack(pairs).to(device) if pairs else torch.empty(0)

    def after(self, step: int, model: Operator) -> None:
        """Measure the model if this step is one of the curve's points."""
        if step % self.every == 0:
            state, truth = predictor(model, self._pairs.shape[3:])(self._pairs[:, 0]), self._pairs[:, 1]
            error = relative_error(predicted_channels(state, model.domain), predicted_channels(truth, model.domain))
            self.errors[step // self.every - 1] = error.nan_to_num(torch.nan, torch.nan).nanmean()
            model.train()

    def until(self, steps: int) -> tuple[Tensor, Tensor]:
        """The steps and the errors of the points up to this step."""
        count = steps // self.every
        return self.every * torch.arange(1, count + 1), self.errors[:count].cpu()


class TensorBoardLog:
    """Writes the loss, the learning rate and the validation curve for TensorBoard while a model trains."""

    def __init__(self, folder: Path, trainer: Trainer, curve: ValidationCurve) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._trainer, self._curve, self._written = trainer, curve, trainer.steps
        # An attempt that was killed may have got further than its checkpoint.
        self._writer = SummaryWriter(folder, purge_step=trainer.steps + 1, flush_secs=20)

    def catch_up(self) -> None:
        """Write the steps that were taken since the last call."""
        first, last = self._written, self._trainer.steps
        for tag, values in (("loss", self._trainer.losses), ("learning rate", self._trainer.rates)):
            for step, value in enumerate(values[first:last].tolist(), start=first + 1):
                self._writer.add_scalar(tag, value, step)
        for step, error in zip(*(values.tolist() for values in self._curve.until(last)), strict=True):
            if step > first:
                self._writer.add_scalar("held-out error", error, step)
        self._written = last

    def close(self) -> None:
        self.catch_up()
        self._writer.close()
