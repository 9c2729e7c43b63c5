"""The optimiser's steps, and all the state that a checkpoint needs to continue them exactly."""

import dataclasses
from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor, nn

from prelowd_hpc.architectures.ffno.ffno import FFNO
from prelowd_hpc.errors import DivergedError, InputError
from prelowd_hpc.hardware.process_group import SINGLE_PROCESS, ProcessGroup
from prelowd_hpc.numerics.boundaries import per_channel
from prelowd_hpc.operators.building import weights_of
from prelowd_hpc.operators.operator import Operator
from prelowd_hpc.operators.scaling import max_over_components, moments
from prelowd_hpc.training.batches import batches, first_trajectories
from prelowd_hpc.training.execution import Execution
from prelowd_hpc.training.gradients import Gradients, operator_in
from prelowd_hpc.training.losses import Objective
from prelowd_hpc.training.plane_waves import PlaneWaveBatches, PlaneWaves
from prelowd_hpc.training.schedule import SCHEDULES
from prelowd_hpc.training.selection import MOST_ROLLED_OUT, CheckpointSelection, count_set_aside
from prelowd_hpc.training.settings import LINES_PER_SAMPLE, Training

# Of a field's spread, for `relative_noise`. More noise would teach a model of fast waves to damp the waves themselves.
_LARGEST_CHANGE = 0.1
# Factors on settings when samples join plane waves. Such a model is nearly right, and the full values would undo that.
_REFINING = {"learning_rate": 0.1, "relative_noise": 1 / 3}
# Without the source's lines, noise would teach it to damp every wave that the few samples lack.
_WITHOUT_LINES = {"relative_noise": 0.0}
_AT_THE_START = "No weight had changed yet, so the learning rate is not the cause. Set model.scale to channels"


class Trainer:
    """Takes AdamW steps on a model. All its randomness follows from the seed and the step, so it resumes exactly.

    Args:
        model: On the device of `execution`. Its weights that need gradients train.
        trajectories: (samples, snapshots, channels, *grid).
        training: The batch size, the schedule, the loss and the like.
        seed: The random seed for the batches' order, the input noise and any dropout.
        execution: The device, the precision, and whether to compile.
        process_group: The ranks that share each batch.
        waves: Plane waves, of which every step has a batch too. With them there may be no trajectories.
    """

    def __init__(
        self,
        model: nn.Module,
        trajectories: Tensor,
        training: Training,
        seed: int,
        execution: Execution,
        process_group: ProcessGroup = SINGLE_PROCESS,
        waves: PlaneWaves | None = None,
    ) -> None:
        if waves and len(trajectories):
            factors = _REFINING | (_WITHOUT_LINES if waves.teacher else {})
            training = training.model_copy(update={key: getattr(training, key) * by for key, by in factors.items()})
        device = self._device = execution.device
        self.model, self.training, self._trajectories, self._seed = model.train(), training, trajectories, seed
        self.operator, self._process_group = operator_in(model), process_group
        self.waves = None
        if waves:
            assert isinstance(self.operator, FFNO)
            self.waves = PlaneWaveBatches(self.operator, waves, training.select * count_set_aside(len(waves.lines)))
        objective = Objective.of(training.loss, self.operator, lambda: self._spread)
        grid = trajectories.shape[3:]
        self.gradients = Gradients(
            model, grid, training.batch_size, execution, objective, distributed=process_group.size > 1
        )
        if self.waves:  # every rank takes the whole batch of lines, and their weights are new at each step
            self._wave_batch = training.batch_size * (LINES_PER_SAMPLE if len(trajectories) else 1)
            eager, points = dataclasses.replace(execution, compile=False), self.waves.lines.shape[3:]
            self._wave_gradients = Gradients(self.waves.line_model, points, self._wave_batch, eager, objective)
        self.schedule = SCHEDULES[training.schedule](training, device)
        self.steps = 0
        self.losses = torch.zeros(training.iterations, device=device)
        self.rates = torch.zeros(training.iterations, device=device)
        self._rate = torch.zeros((), device=device)
        self._trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        if not self._trained:
            raise InputError("The model has no weight to train. A method that trains none states `steps: False`.")
        # A model's own buffers may change, as a batch norm's do.
        changing = (
            set() if self.operator.plugin is None else dict(model.named_buffers()).keys() & weights_of(model).keys()
        )
        self.changing = {name: model.get_buffer(name) for name in sorted(changing)}
        fused = not any(weight.is_complex() for weight in self._trained.values())
        self._optimizer = torch.optim.AdamW(
            self._trained.values(), weight_decay=training.weight_decay, fused=fused, foreach=False
        )
        self._optimizer.param_groups[0]["lr"] = self._rate  # the constructor would read it from the device
        self._scaler = torch.amp.GradScaler(device.type, init_scale=2.0**12, enabled=execution.precision == "fp16")
        self._trained_on = len(trajectories) - training.select * count_set_aside(len(trajectories))
        self.selection = None
        if training.select:
            changed = self._trained | self.changing
            self.selection = CheckpointSelection(changed, self._rollouts, self._spread, training.iterations)
        self._order = (first_trajectories(trajectories, self._trained_on), training.batch_size, seed, training.unroll)
        self._batches = batches(*self._order)

    def _rollouts(self) -> Iterator[tuple[Operator, Tensor]]:
        """What a checkpoint is chosen by: the trajectories that were set aside, or if there are none some others."""
        if not len(self._trajectories):
            assert self.waves
            yield from self.waves.rollouts()
        else:
            start = self._trained_on % len(self._trajectories)
            yield self.operator, self._trajectories[start : start + MOST_ROLLED_OUT]

    @cached_property
    def _spread(self) -> Tensor:
        """Each channel's standard deviation in the samples, and 1 for a constant one."""
        data = self.waves.lines if self.waves and not len(self._trajectories) else self._trajectories
        std = max_over_components(moments(data)[1].sqrt(), self.operator.domain)
        return std.masked_fill(std == 0, 1).to(self._device, self._trajectories.dtype)

    def _with_noise(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Add white noise, which the model then learns to damp. Channels that are not predicted get none."""
        if not (self.training.noise or self.training.relative_noise):
            return inputs
        size = per_channel(self.training.noise * self._spread, inputs)
        if self.training.relative_noise:
            change = max_over_components((targets[:, 0] - inputs).flatten(2).square().mean(2), self.operator.domain)
            change = torch.minimum(change.sqrt(), _LARGEST_CHANGE * self._spread)
            size = size + self.training.relative_noise * change.view(*change.shape, *[1] * (inputs.ndim - 2))
        if self.operator.has_inputs:
            size = size.masked_fill(per_channel(self.operator.carried, inputs), 0)
        return inputs + torch.randn_like(inputs) * size

    def step(self) -> None:
        """One step, in which the host reads nothing from the device."""
        self.update(self.loss_of(*self.next_batch()))

    def reseed(self) -> None:
        """Seed torch's generator for this step's input noise and dropout."""
        index = self.losses.device.index
        generator = torch.cuda.default_generators[index] if self.losses.is_cuda else torch.default_generator
        generator.manual_seed(self._seed * 1_000_003 + self.steps + 1)

    def next_batch(self) -> tuple[Tensor, Tensor]:
        """The next inputs, with their noise, and targets, on the device. Without trajectories they are empty."""
        self.reseed()
        if not len(self._trajectories):
            return torch.empty(0), torch.empty(0)
        inputs, targets = (values.to(self._device) for values in next(self._batches))
        return self._with_noise(inputs, targets), targets

    def scale(self, loss: Tensor) -> Tensor:
        """Multiply a loss by fp16's loss scale, which keeps small gradients from underflowing."""
        return self._scaler.scale(loss)

    def loss_of(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Compute a batch's mean loss, plus that of this step's plane waves, and set the gradients."""
        if not self.waves:
            return self._loss_of_samples(inputs, targets)
        loss = self._loss_of_samples(inputs, targets) if len(inputs) else 0
        of_samples = [(weight, weight.grad) for weight in self._trained.values() if len(inputs)]
        self.reseed()  # as a stack leaves the generator in another state
        lines, following = self.waves.batch(self.steps, self._seed, self._wave_batch, self.training.unroll)
        loss = loss + self._wave_gradients(self._with_noise(lines, following), following, self.scale)
        for weight, gradient in of_samples:
            if weight.grad is not None and gradient is not None:
                weight.grad = weight.grad + gradient
        if of_samples:
            self.waves.project_gradients()
        return loss

    def _loss_of_samples(self, inputs: Tensor, targets: Tensor) -> Tensor:
        """Several ranks each take a part of the batch."""
        if self._process_group.size == 1:
            return self.gradients(inputs, targets, self.scale)
        own = slice(self._process_group.rank, None, self._process_group.size)
        share = len(inputs[own]) / len(inputs)
        own = own if share else slice(1)
        loss = self.gradients(
            inputs[own], targets[own], lambda loss: self.scale(loss * share * self._process_group.size)
        )
        return self._process_group.total(share * loss)

    def update(self, loss: Tensor) -> None:
        """Apply the gradients, record the loss, and advance the schedule."""
        self._rate.copy_(self.schedule.rate)
        self.losses[self.steps] = loss
        if self.training.clip:
            self._scaler.unscale_(self._optimizer)
            nn.utils.clip_grad_norm_(self._trained.values(), self.training.clip)
        self.rates[self.steps] = self._rate
        self._scaler.step(self._optimizer)
        self._scaler.update()
        if self.waves:
            self.waves.project_weights()
        self.steps += 1
        if self.selection:
            self.selection.after(self.steps)
        self.schedule.update(self.losses[: self.steps])

    def is_finished(self) -> bool:
        """Whether all steps are done or the schedule has stalled. It waits for the device, and raises on a NaN loss."""
        finite = self.losses[: self.steps].isfinite()
        if not finite.all():
            step = int(finite.logical_not().nonzero()[0])
            in_half = ", or set training.precision to fp32" * (self.gradients.execution.precision != "fp32")
            raise DivergedError(
                f"the loss is {self.losses[step].item()} at step {step + 1}. "
                + (
                    f"Lower training.learning_rate, or set training.clip{in_half}."
                    if step
                    else _AT_THE_START + in_half + "."
                )
            )
        return self.steps == self.training.iterations or self.stalled

    @property
    def stalled(self) -> bool:
        return bool(self.schedule.rate == 0)

    def state(self) -> dict[str, Tensor]:
        """The tensors of a checkpoint.

        The position in the data is not among them: `restore` skips a batch for each loss.
        """
        state = {"losses": self.losses[: self.steps], "rates": self.rates[: self.steps]}
        state |= {f"schedule/{name}": value for name, value in self.schedule.state().items()}
        if self.selection:
            state |= {f"selection/{name}": value for name, value in self.selection.state().items()}
        scaler = self._scaler.state_dict()
        state |= {f"scaler/{name}": torch.tensor(scaler[name]) for name in ("scale", "_growth_tracker") if scaler}
        for name, weight in self._trained.items():
            state[f"weights/{name}"] = weight
            state |= {f"adam/{name}/{key}": value for key, value in self._optimizer.state[weight].items()}
        return state | {f"buffers/{name}": value for name, value in self.changing.items()}

    @torch.no_grad()
    def restore(self, state: dict[str, Tensor]) -> None:
        """Continue from the tensors that `state` returned."""

        def section(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}

        self.steps = len(state["losses"])
        self.losses[: self.steps], self.rates[: self.steps] = state["losses"], state["rates"]
        self._batches = batches(*self._order, skip=self.steps)
        for name, value in self.schedule.state().items():
            value.copy_(state[f"schedule/{name}"])
        if self.selection:
            self.selection.restore(section("selection/"))
        fused = self._optimizer.defaults["fused"]
        saved = {name: value.item() for name, value in section("scaler/").items()}
        self._scaler.load_state_dict(self._scaler.state_dict() | saved)
        for name, weight in self._trained.items():
            weight.copy_(state[f"weights/{name}"])
            self._optimizer.state[weight] = {
                key: value.to(weight.device if fused or key != "step" else "cpu")
                for key, value in section(f"adam/{name}/").items()
            }
        for name, value in self.changing.items():
            value.copy_(state[f"buffers/{name}"])
