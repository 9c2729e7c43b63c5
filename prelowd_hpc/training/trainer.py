"""The optimiser's steps, and all the state that a checkpoint needs to continue them exactly."""

import torch
from torch import Tensor

from prelowd_hpc.errors import DivergedError
from prelowd_hpc.models.operator import Operator
from prelowd_hpc.study.sections import Training
from prelowd_hpc.training.batches import batches
from prelowd_hpc.training.execution import Execution
from prelowd_hpc.training.gradients import Gradients
from prelowd_hpc.training.schedule import SCHEDULES


class Trainer:
    """Trains `model` on `trajectories`, both on the device. Its only randomness is the data order."""

    def __init__(
        self, model: Operator, trajectories: Tensor, training: Training, seed: int, execution: Execution
    ) -> None:
        device = execution.device
        self.model, self.training = model, training
        self.gradients = Gradients(model, trajectories.shape[3:], training.batch_size, execution)
        self.schedule = SCHEDULES[training.schedule](training, device)
        self.steps = 0
        self.losses = torch.zeros(training.iterations, device=device)
        self.rates = torch.zeros(training.iterations, device=device)
        self._rate = torch.zeros((), device=device)
        self._trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._optimizer = torch.optim.AdamW(self._trained.values(), weight_decay=training.weight_decay, fused=True)
        self._optimizer.param_groups[0]["lr"] = self._rate  # the constructor would read it from the device
        self._scaler = torch.amp.GradScaler(device.type, init_scale=2.0**12, enabled=execution.precision == "fp16")
        self._order = (trajectories, training.batch_size, seed)
        self._batches = batches(*self._order)

    def step(self) -> None:
        """One step, in which the host reads nothing from the device."""
        self._rate.copy_(self.schedule.rate)
        self.losses[self.steps] = self.gradients(*next(self._batches), self._scaler.scale)
        self.rates[self.steps] = self._rate
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self.steps += 1
        self.schedule.update(self.losses[: self.steps])

    def is_finished(self) -> bool:
        """Read the device, and raise if training has diverged."""
        finite = self.losses[: self.steps].isfinite()
        if not finite.all():
            step = int(finite.logical_not().nonzero()[0])
            raise DivergedError(
                f"the loss is {self.losses[step].item()} at step {step + 1}. "
                "Lower training.learning_rate, or set training.precision to fp32."
            )
        return self.steps == self.training.iterations or self.stalled

    @property
    def stalled(self) -> bool:
        return bool(self.schedule.rate == 0)

    def state(self) -> dict[str, Tensor]:
        """The data order is a function of the seed and the step, so the losses' length stands for it."""
        state = {"losses": self.losses[: self.steps], "rates": self.rates[: self.steps]}
        state |= {f"schedule/{name}": value for name, value in self.schedule.state().items()}
        scaler = self._scaler.state_dict()
        state |= {f"scaler/{name}": torch.tensor(scaler[name]) for name in ("scale", "_growth_tracker") if scaler}
        for name, weight in self._trained.items():
            state[f"weights/{name}"] = weight
            state |= {f"adam/{name}/{key}": value for key, value in self._optimizer.state[weight].items()}
        return state

    @torch.no_grad()
    def restore(self, state: dict[str, Tensor]) -> None:
        def section(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}

        self.steps = len(state["losses"])
        self.losses[: self.steps], self.rates[: self.steps] = state["losses"], state["rates"]
        self._batches = batches(*self._order, skip=self.steps)
        for name, value in self.schedule.state().items():
            value.copy_(state[f"schedule/{name}"])
        saved = {name: value.item() for name, value in section("scaler/").items()}
        self._scaler.load_state_dict(self._scaler.state_dict() | saved)
        for name, weight in self._trained.items():
            weight.copy_(state[f"weights/{name}"])
            self._optimizer.state[weight] = {k: v.to(weight.device) for k, v in section(f"adam/{name}/").items()}
