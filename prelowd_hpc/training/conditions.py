"""The time and the conditions of a run's training, as its result states them."""

import time
from collections.abc import Callable
from typing import Any

import torch

from prelowd_hpc import kernels
from prelowd_hpc.models.machine import device_name
from prelowd_hpc.training.trainer import Trainer
from prelowd_hpc.version import numerical_code


class Conditions:
    """Conditions that changed between sittings are joined by +."""

    def __init__(self, device: torch.device, clock: Callable[[], float] = time.monotonic) -> None:
        self.device, self._clock, self._started = device, clock, clock()
        self.earlier: dict[str, Any] = {}
        self.engine = "alone"

    def spent(self, trainer: Trainer | None) -> dict[str, Any]:
        library = kernels.library() if self.device.type == "cpu" else None
        now = {
            "device": self.device.type,
            "device_name": device_name(self.device),
            "threads": str(torch.get_num_threads()),
            "precision": trainer.gradients.execution.precision if trainer else "fp32",
            "compile": "compiled" if trainer and trainer.gradients.compiled else "eager",
            "kernels": library.name if library else "none",
            "engine": self.engine,
            "code": numerical_code(),
        }
        merged = {
            key: "+".join(sorted({*self.earlier.get(key, value).split("+"), value})) for key, value in now.items()
        }
        return merged | {"train_seconds": self.earlier.get("train_seconds", 0) + self._clock() - self._started}
