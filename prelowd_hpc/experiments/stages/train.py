"""The training half of a run: from its initial weights or its checkpoint to its model file."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prelowd_hpc import kernels
from prelowd_hpc.errors import DamagedError, DivergedError, InputError
from prelowd_hpc.evaluation.errors import max_magnitudes
from prelowd_hpc.experiments.claims import Cause, read_attempts
from prelowd_hpc.experiments.stages.compile_cache import compile_cache
from prelowd_hpc.experiments.study.domains import saved_domain
from prelowd_hpc.experiments.study.leaks import seed_digests
from prelowd_hpc.experiments.study.tasks import Generation, Run
from prelowd_hpc.experiments.workspace import BOARD, CHECKPOINT, HISTORY, MODEL, Workspace
from prelowd_hpc.hardware.devices import device_name
from prelowd_hpc.hardware.process_group import SINGLE_PROCESS, ProcessGroup
from prelowd_hpc.io.digests import Digests, TrainingData
from prelowd_hpc.io.files import atomic, set_aside
from prelowd_hpc.io.records import FORMAT_VERSION
from prelowd_hpc.io.shards import ShardedDataset
from prelowd_hpc.operators.building import copy_for, weights_of
from prelowd_hpc.operators.method_context import Checkpoint, MethodContext, SourceModel
from prelowd_hpc.operators.model_files import (
    check_storable,
    load_tensors,
    load_with_history,
    save_tensors,
    save_with_history,
    set_training_data,
    training_data,
)
from prelowd_hpc.operators.operator import Operator
from prelowd_hpc.operators.transfer import copy_weights, relative_changes
from prelowd_hpc.plugins.code import Code
from prelowd_hpc.plugins.method import GridScaling
from prelowd_hpc.settings.validation import SettingsConflict
from prelowd_hpc.training import batches
from prelowd_hpc.training.batches import training_indices
from prelowd_hpc.training.checkpoints import CheckpointPolicy
from prelowd_hpc.training.execution import execution_for
from prelowd_hpc.training.monitoring import TensorBoardLog, ValidationCurve
from prelowd_hpc.training.trainer import Trainer
from prelowd_hpc.version import numerical_code

log = logging.getLogger(__name__)


class RunMetadata:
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


def initial_model(run: Run, sources: Sequence[Operator], trajectories: Tensor, checkpoint: Checkpoint) -> Operator:
    """On the CPU, with just the weights that the run trains left to need gradients."""
    config, method = run.config, run.config.method
    models = sources if run.fits else [_as_source_of(run, source) for source in sources]
    fits = run.fits or [GridScaling.plain(run.domain.dims)] * len(sources)
    domains = [parent.domain or model.domain for parent, model in zip(run.parents, models, strict=True)]
    given = tuple(map(SourceModel, models, fits, domains))
    start = MethodContext(run.domain, trajectories, given, run.model, config, run.seed, checkpoint)
    record = _training_data(run, sources, trajectories)  # before a method can change the samples
    function = "pretrain" if run.stage == "pretrain" and method.pretrains else "prepare"
    model = getattr(method.load(), function)(start, **config.options)
    if not isinstance(model, Operator):
        raise InputError(
            f"{function} of {method.name} returned {type(model).__name__}. It must return start.new(), "
            "start.moved(), or start.own() for a model that its own build(domain, source) makes."
        )
    set_training_data(model, record)
    # Find out now, and not after the training, whether it could be loaded again.
    return check_storable(model) if method.digest or run.model.architecture.digest else model


def _training_data(run: Run, sources: Sequence[Operator], trajectories: Tensor) -> TrainingData:
    """Sources of a lower dimension are left out: no model that descends from this one can be given their data."""
    own = [Digests.of(one.numpy() for one in trajectories)] if run.samples else []
    if own and isinstance(run.data, Generation):
        rows = training_indices(run.data.samples - run.reserved, run.held_out, run.samples, run.seed)
        own.append(seed_digests(run.data, rows))
    inherited = (training_data(source) for source in sources if source.domain.dims == run.domain.dims)
    return sum(inherited, TrainingData(tuple(own)))


def _as_source_of(run: Run, source: Operator) -> Operator:
    """With the study's words for its channels, which may be others than when it was saved."""
    saved, target = source.domain, run.domain
    domain = run.parent.domain if isinstance(run.parent, Run) else saved_domain(saved, target)
    if domain is None:
        raise InputError(
            f"The saved model is {saved.dims}D with {len(saved.channels)} channels, and the target {target.dims}D "
            f"with {len(target.channels)}. Pick the model's fields with `fields`."
        )
    try:
        run.config.method.check(run.config, domain, target)  # the authors' files could not be checked earlier
    except SettingsConflict as conflict:
        raise InputError(" ".join(str(conflict).splitlines())) from None
    return source if domain == saved else copy_for(source, domain, weights_of(source))


def code_of(run: Run) -> list[Code]:
    """The user's files that the study names for this run."""
    return [part.code for part in (run.model.architecture, run.config.method) if part.digest]


def trained_model(path: Path, task_id: str, code: list[Code]) -> tuple[Operator, dict[str, Any]]:
    """A task's saved model and record. A damaged file is set aside, so that it is made again."""
    try:
        model, record = load_with_history(path, code)
        if record.get("id") != task_id:
            raise DamagedError(f"{path} holds the model of another task.")
    except DamagedError:
        set_aside(path)
        raise
    return model, record


TRAINING_SHARE = 0.9  # of a run's progress bar
_STEPS_PER_READ = {"cpu": 1, "cuda": 25}  # each read makes the host wait for the device


def fit(
    workspace: Workspace, run: Run, device: torch.device, pace: CheckpointPolicy, team: ProcessGroup = SINGLE_PROCESS
) -> tuple[Operator, dict[str, Any]]:
    """Train and save the model. Returns it with the record of its training, which the file holds too."""
    with own_randomness(device):
        fitting = Fitting(workspace, run, device, pace, team)
        if run.config.variant.steps:
            with contextlib.closing(Steps(fitting)) as steps:
                while not steps.are_over():
                    steps.trainer.step()
                    steps.after_one()
                return fitting.finish(steps)
        return fitting.finish(None)


def own_randomness(device: torch.device) -> AbstractContextManager[Any]:
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])


class Fitting:
    """A run with its samples, and the model that its method has prepared."""

    def __init__(
        self,
        workspace: Workspace,
        run: Run,
        device: torch.device,
        pace: CheckpointPolicy,
        team: ProcessGroup = SINGLE_PROCESS,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.workspace, self.run, self.device, self.pace, self.team = workspace, run, device, pace, team
        self.conditions, self.folder = RunMetadata(device, clock), workspace.folder(run)
        self.conditions.engine = f"{team.size} ranks" if team.size > 1 else "alone"
        self.dataset = ShardedDataset(workspace.folder(run.data))
        rows = training_indices(self.dataset.shape[0] - run.reserved, run.held_out, run.samples, run.seed)
        self.trajectories = batches.load_trajectories(self.dataset, rows)
        sources = [trained_model(workspace.folder(one) / MODEL, one.id, code_of(run))[0] for one in run.parents]
        largest = (
            max_magnitudes(one, run.domain).amax(0) for one in self.trajectories
        )  # a list would fragment the heap
        self._largest = functools.reduce(torch.maximum, largest).tolist() if rows else None
        torch.default_generator.manual_seed(run.seed)
        self.model = initial_model(run, sources, self.trajectories, self._preparation())

    def _preparation(self) -> Checkpoint:
        """Only a method that does all of its training by itself has the checkpoint's file."""
        if self.run.config.variant.steps:
            return Checkpoint()
        tensors = self.resume()

        def offer(share: float, tensors: dict[str, torch.Tensor], about: dict[str, Any]) -> None:
            def save() -> None:
                self.save(tensors, {"method": about} | self.conditions.spent(None))

            self.pace.between_steps(TRAINING_SHARE * share, save, "the last stage of its fit")

        return Checkpoint((tensors, self.conditions.earlier.get("method", {})), offer)

    def resume(self) -> dict[str, torch.Tensor]:
        """What the checkpoint holds, if there is one."""
        saved = _checkpoint(self.folder / CHECKPOINT, self.run.id) if self.team.is_root else None
        tensors, self.conditions.earlier = self.team.broadcast(saved) or ({}, {})
        return tensors

    def save(self, tensors: dict[str, torch.Tensor], about: dict[str, Any]) -> None:
        if self.team.is_root:
            save_tensors(self.folder / CHECKPOINT, tensors, {"id": self.run.id} | about)

    def finish(self, steps: "Steps | None") -> tuple[Operator, dict[str, Any]]:
        weights = list(self.model.parameters())
        if not all(weight.isfinite().all() for weight in weights):
            raise DivergedError("the last step left NaN or infinite weights. Lower training.learning_rate.")
        record: dict[str, Any] = {
            "id": self.run.id,
            "steps": 0,
            "stopped_when_stalled": False,
            "final_loss": None,
            "weight_change": {},
            "largest": self._largest,
            **(steps.summary() if steps else {}),
            "trainable_parameters": sum(weight.numel() for weight in weights if weight.requires_grad),
            **self.conditions.spent(steps.trainer if steps else None),
        }
        if self.team.is_root:
            save_with_history(self.model, self.folder / MODEL, record)
        return self.model, record


class Steps:
    """All that surrounds the optimiser's steps of a fitting. `sharers` runs have the device together."""

    def __init__(self, fitting: Fitting, sharers: int = 1) -> None:
        self.fitting, run, device, model = fitting, fitting.run, fitting.device, fitting.model
        self._before = copy_weights(model.source or model)
        endings = [attempt.ending for attempt in read_attempts(fitting.folder)]
        shortages = sum(ending is not None and ending.cause is Cause.GPU_OUT_OF_MEMORY for ending in endings)
        execution = dataclasses.replace(execution_for(run, device), shrink=fitting.team.broadcast(4**shortages))
        near = batches.move_if_it_fits(device, fitting.trajectories, sharers)
        self.trainer = Trainer(model.to(device), near, run.training, run.seed, execution, fitting.team)
        self._curve = ValidationCurve(fitting.dataset, run.held_out, run.training.iterations, device)
        if state := fitting.resume():
            self.trainer.restore(state)
            self._curve.errors.copy_(state.get("curve", self._curve.errors))
        is_watched = fitting.workspace.study.tensorboard and fitting.team.is_root
        self._board = TensorBoardLog(fitting.folder / BOARD, self.trainer, self._curve) if is_watched else None
        log.info("Training on %s in %s from step %d.", device_name(device), execution.precision, self.trainer.steps)
        if shortages:
            log.info("GPU memory ran out before, so batches go in pieces of %d.", self.trainer.gradients.piece)
        self._cache = contextlib.ExitStack()
        if execution.compile:
            self._cache.enter_context(compile_cache(fitting.workspace.root))

    def are_over(self) -> bool:
        done, total = self.trainer.steps, self.trainer.training.iterations
        return (done % _STEPS_PER_READ[self.fitting.device.type] == 0 or done == total) and self.trainer.is_finished()

    def after_one(self) -> None:
        done = self.trainer.steps
        self._curve.after(done, self.trainer.operator)
        if done % 100 == 0:
            log.info("Step %d: loss %.4g.", done, self.trainer.losses[done - 1])
        if self._board and done % _STEPS_PER_READ["cuda"] == 0:
            self._board.catch_up()
        share = TRAINING_SHARE * done / self.trainer.training.iterations
        self.fitting.pace.between_steps(share, self._save, f"step {done}")

    def _save(self) -> None:
        self.trainer.is_finished()  # never keep a diverged state
        state = self.trainer.state() | {"curve": self._curve.errors}
        self.fitting.save(state, self.fitting.conditions.spent(self.trainer))

    def close(self) -> None:
        self._cache.close()
        if self._board:
            self._board.close()

    def summary(self) -> dict[str, Any]:
        """Write the loss curve, and return its key figures. Steps at rate 0 changed nothing and do not count."""
        trainer, model = self.trainer, self.fitting.model
        steps = int((trainer.rates > 0).sum())
        losses, rates = trainer.losses[:steps].cpu().numpy(), trainer.rates[:steps].cpu().numpy()
        at, errors = (values.numpy() for values in self._curve.until(steps))
        if self.fitting.team.is_root:
            with atomic(self.fitting.folder / HISTORY) as temporary, temporary.open("wb") as file:
                curves: dict[str, Any] = {
                    "loss": losses,
                    "learning_rate": rates,
                    "validation_step": at,
                    "validation": errors,
                }
                np.savez(file, format_version=FORMAT_VERSION, **curves)
        return {
            "steps": steps,
            "stopped_when_stalled": steps < trainer.training.iterations,
            "final_loss": float(losses[-10:].mean()),
            "weight_change": relative_changes(self._before, model.source or model),
        }


def _checkpoint(path: Path, task_id: str) -> tuple[dict[str, torch.Tensor], dict[str, Any]] | None:
    if not path.exists():
        return None
    try:
        state, about = load_tensors(path)
        if about.get("id") != task_id:
            raise DamagedError(f"{path} is the checkpoint of another task.")
    except DamagedError as error:
        log.warning("%s Training starts again from step 0.", error)
        return None
    return state, about
