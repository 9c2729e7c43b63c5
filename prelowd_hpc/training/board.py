"""A run's loss, learning rate and held-out error, written for TensorBoard while it trains."""

from pathlib import Path

from prelowd_hpc.training.curve import Curve
from prelowd_hpc.training.trainer import Trainer


class Board:
    def __init__(self, folder: Path, trainer: Trainer, curve: Curve) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._trainer, self._curve, self._written = trainer, curve, trainer.steps
        # An attempt that was killed may have got further than its checkpoint.
        self._writer = SummaryWriter(folder, purge_step=trainer.steps + 1, flush_secs=20)

    def catch_up(self) -> None:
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
