"""The training loop: from a method's preparation of a model to the optimiser's last step.

`pl.train`, `pl.discover` and a study's tasks all fit their models here. They differ only in their `FitHooks`.
"""

import dataclasses
import functools
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from prelowd_hpc.architectures.ffno.ffno import FFNO
from prelowd_hpc.architectures.ffno.plane_waves import was_trained_on_plane_waves
from prelowd_hpc.errors import DivergedError, InputError
from prelowd_hpc.evaluation.errors import max_magnitudes
from prelowd_hpc.hardware.devices import device_name
from prelowd_hpc.hardware.process_group import SINGLE_PROCESS, ProcessGroup
from prelowd_hpc.io.digests import Digests, TrainingData
from prelowd_hpc.numerics.data_info import DataInfo
from prelowd_hpc.numerics.domain import MIRRORED, Domain
from prelowd_hpc.operators.method_context import Checkpoint, MethodContext, SourceModel
from prelowd_hpc.operators.model_files import check_storable, set_training_data, training_data
from prelowd_hpc.operators.operator import Operator
from prelowd_hpc.operators.transfer import copy_weights, relative_changes
from prelowd_hpc.plugins.architecture import ModelSpec
from prelowd_hpc.plugins.method import MethodConfig
from prelowd_hpc.training.batches import move_if_it_fits
from prelowd_hpc.training.execution import Execution
from prelowd_hpc.training.plane_waves import PlaneWaveBatches, PlaneWaves
from prelowd_hpc.training.settings import Training
from prelowd_hpc.training.trainer import Trainer

log = logging.getLogger(__name__)

FitState = tuple[dict[str, Tensor], dict[str, Any]]  # tensors and JSON, from which a fit goes on exactly
STEPS_PER_SYNC = {"cpu": 1, "cuda": 25}  # reading the loss makes the host wait for the device


@dataclass(frozen=True)
class FitSpec:
    """All that decides the numbers of a fit.

    Attributes:
        domain: The channels, boundary conditions and grid of the trajectories.
        trajectories: The training data, (samples, snapshots, channels, *grid). There may be no sample.
        model: The architecture, for the methods that use one.
        config: The method that prepares the model, with its options.
        training: The optimiser's settings, for the methods that are followed by its steps.
        seed: The random seed for the initial weights, the order of the batches and the noise.
        sources: The pretrained models that the method starts from.
        is_pretraining: Whether this fit makes a source model, for which a method may define `pretrain`.
        waves: Plane waves, on which an FFNO trains too. If there are none and the source was trained on some, its own
            predictions stand in for them.
        info: The spacing, time step, units and offsets of the trajectories, for a method that needs them.
    """

    domain: Domain
    trajectories: Tensor
    model: ModelSpec
    config: MethodConfig
    training: Training
    seed: int = 0
    sources: tuple[SourceModel, ...] = ()
    is_pretraining: bool = False
    waves: PlaneWaves | None = None
    info: DataInfo = DataInfo()  # noqa: RUF009 (it is immutable)


class FitHooks:
    """What a caller adds to a fit: checkpoints, progress and monitoring. These defaults do nothing."""

    def load_checkpoint(self) -> FitState:
        """The state that `on_progress` last saved, or two empty dicts."""
        return {}, {}

    def on_progress(self, fraction: float, position: str, state: Callable[[], FitState]) -> None:
        """Called wherever the fit could be saved. Raising an exception here stops it.

        Args:
            fraction: How much of the fit is done, from 0 to 1.
            position: Where it stands, such as "step 7".
            state: Returns what a checkpoint must hold.
        """

    def before_steps(self, trainer: Trainer) -> None:
        """Called once, after the trainer has been restored from any checkpoint."""

    def after_step(self, trainer: Trainer) -> None:
        """Called after each step of the optimiser."""


class Fit:
    """One model's training. Making a Fit lets the method prepare the model, and `run` then takes the steps.

    Args:
        spec: What to fit.
        execution: The device, the precision, and whether to compile.
        hooks: Checkpoints, progress and monitoring.
        process_group: The ranks that share each batch.
        stack_size: How many fits share the device's memory.

    Attributes:
        model: The model, which the steps change in place.
        trainer: The optimiser's state, or None for a method that does all its fitting by itself.
    """

    def __init__(
        self,
        spec: FitSpec,
        execution: Execution,
        hooks: FitHooks,
        process_group: ProcessGroup = SINGLE_PROCESS,
        stack_size: int = 1,
    ) -> None:
        self.spec, self._hooks, self._device = spec, hooks, execution.device
        self.trainer: Trainer | None = None
        magnitudes = (
            max_magnitudes(one, spec.domain).amax(0) for one in spec.trajectories
        )  # a list fragments the heap
        self._largest = functools.reduce(torch.maximum, magnitudes).tolist() if len(spec.trajectories) else None
        torch.default_generator.manual_seed(spec.seed)
        self.model = prepare_model(spec, Checkpoint() if spec.config.variant.steps else self._method_checkpoint())
        if not spec.config.variant.steps:
            return
        self._initial_weights = copy_weights(self.model.source or self.model)
        data = move_if_it_fits(self._device, spec.trajectories, stack_size)
        model, waves = self.model.to(self._device), spec.waves or _remembered_waves(spec, self.model)
        self.trainer = Trainer(model, data, spec.training, spec.seed, execution, process_group, waves)
        if state := hooks.load_checkpoint()[0]:
            self.trainer.restore(state)
        hooks.before_steps(self.trainer)
        log.info(
            "Training on %s in %s from step %d.", device_name(self._device), execution.precision, self.trainer.steps
        )

    def _method_checkpoint(self) -> Checkpoint:
        tensors, about = self._hooks.load_checkpoint()

        def offer(fraction: float, tensors: dict[str, Tensor], about: dict[str, Any]) -> None:
            self._hooks.on_progress(fraction, "the last stage of its fit", lambda: (tensors, {"method": about}))

        return Checkpoint((tensors, about.get("method", {})), offer)

    def run(self) -> None:
        """Take all the steps that are left."""
        while self.trainer and not self.is_over():
            self.trainer.step()
            self.after_step()

    def is_over(self) -> bool:
        """Whether the last step has been taken, or the schedule has stalled. Raises DivergedError on a NaN loss."""
        if self.trainer is None:
            return True
        done, total = self.trainer.steps, self.spec.training.iterations
        return (done % STEPS_PER_SYNC[self._device.type] == 0 or done == total) and self.trainer.is_finished()

    def after_step(self) -> None:
        """Report a step. It is public for stacked fits, whose steps are taken together."""
        trainer = self.trainer
        assert trainer

        def state() -> FitState:
            trainer.is_finished()  # raises, so that a diverged state is never kept
            return trainer.state(), {}

        self._hooks.after_step(trainer)
        if trainer.steps % 100 == 0:
            log.info("Step %d: loss %.4g.", trainer.steps, trainer.losses[trainer.steps - 1])
        self._hooks.on_progress(trainer.steps / self.spec.training.iterations, f"step {trainer.steps}", state)

    def summary(self) -> dict[str, Any]:
        """Put the chosen checkpoint into the model of the finished fit, and return the key figures as JSON.

        Steps at a learning rate of 0 changed nothing and do not count.

        Raises:
            DivergedError: If a weight is not finite.
        """
        weights = list(self.model.parameters())
        if not all(weight.isfinite().all() for weight in weights):
            raise DivergedError("the last step left NaN or infinite weights. Lower training.learning_rate.")
        steps = int((self.trainer.rates > 0).sum()) if self.trainer else 0
        trained, selection = self.model.source or self.model, self.trainer and self.trainer.selection
        if selection:
            selection.finish(steps)
        return {
            **({"selected_step": selection.step} if selection else {}),
            "steps": steps,
            "stopped_when_stalled": bool(self.trainer) and steps < self.spec.training.iterations,
            "final_loss": float(self.trainer.losses[:steps].cpu().numpy()[-10:].mean()) if self.trainer else None,
            "weight_change": relative_changes(self._initial_weights, trained) if self.trainer else {},
            "largest": self._largest,
            "trainable_parameters": sum(weight.numel() for weight in weights if weight.requires_grad),
        }


def prepare_model(spec: FitSpec, checkpoint: Checkpoint) -> Operator:
    """Call the method's `prepare` or `pretrain`.

    Returns:
        Its model, on the CPU and with a record of the data that it trains on. The weights that need gradients train.
    """
    method = spec.config.method
    # Sources of a lower dimension are left out: no model that descends from this one can be given their data.
    inherited = (training_data(one.model) for one in spec.sources if one.model.domain.dims == spec.domain.dims)
    own = (Digests.of(one.numpy() for one in spec.trajectories),) if len(spec.trajectories) else ()
    record = sum(inherited, TrainingData(own))  # before the method can change the samples
    context = MethodContext(
        spec.domain, spec.trajectories, spec.sources, _architecture(spec), spec.config, spec.seed, checkpoint, spec.info
    )
    function = "pretrain" if spec.is_pretraining and method.pretrains else "prepare"
    model = getattr(method.load(), function)(context, **spec.config.options)
    if not isinstance(model, Operator):
        raise InputError(
            f"{function} of {method.name} returned {type(model).__name__}. It must return start.new(), "
            "start.moved(), or start.own() for a model that its own build(domain, source) makes."
        )
    if spec.waves and not spec.sources:
        assert isinstance(model, FFNO)
        PlaneWaveBatches(model, spec.waves).initialise()
    set_training_data(model, record)
    # Find out now, and not after the training, whether it could be loaded again.
    return check_storable(model) if method.digest or spec.model.architecture.digest else model


def _architecture(spec: FitSpec) -> ModelSpec:
    """Plane waves need a periodic network, so at walls it works on mirror images. So does one that descends from it."""
    inherits = any(one.model.options.get("images") for one in spec.sources if isinstance(one.model, FFNO))
    if inherits or (spec.waves and not set(MIRRORED).isdisjoint(spec.domain.boundaries)):
        return dataclasses.replace(spec.model, options=spec.model.options | {"images": True})
    return spec.model


def _remembered_waves(spec: FitSpec, model: Operator) -> PlaneWaves | None:
    if not (spec.sources and len(spec.trajectories) and was_trained_on_plane_waves(model)):
        return None
    assert isinstance(model, FFNO)
    is_lifted = spec.sources[0].model.domain.dims < spec.domain.dims
    return None if is_lifted else PlaneWaves.remembered_by(model, spec.trajectories, spec.domain)


def isolated_randomness(device: torch.device) -> AbstractContextManager[Any]:
    """A block after which torch's random generators are as they were, so that a fit leaves the caller's alone."""
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])
