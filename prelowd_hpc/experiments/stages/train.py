"""The training half of a study's run: the training loop with the workspace's data, checkpoints and records."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from prelowd_hpc import kernels
from prelowd_hpc.errors import DamagedError, InputError
from prelowd_hpc.experiments.claims import Cause, read_attempts
from prelowd_hpc.experiments.stages.compile_cache import compile_cache
from prelowd_hpc.experiments.study.cost import work
from prelowd_hpc.experiments.study.domains import saved_domain
from prelowd_hpc.experiments.study.leaks import seed_digests
from prelowd_hpc.experiments.study.spacing import info_of
from prelowd_hpc.experiments.study.tasks import Generation, Run
from prelowd_hpc.experiments.workspace import BOARD, CHECKPOINT, HISTORY, MODEL, Workspace
from prelowd_hpc.hardware.devices import device_name
from prelowd_hpc.hardware.process_group import SINGLE_PROCESS, ProcessGroup
from prelowd_hpc.io.digests import TrainingData
from prelowd_hpc.io.files import atomic, set_aside
from prelowd_hpc.io.records import FORMAT_VERSION
from prelowd_hpc.io.shards import ShardedDataset
from prelowd_hpc.numerics.directions import direction_of_line
from prelowd_hpc.operators.building import copy_for, weights_of
from prelowd_hpc.operators.method_context import SourceModel
from prelowd_hpc.operators.model_files import (
    load_tensors,
    load_with_history,
    save_tensors,
    save_with_history,
    set_training_data,
    training_data,
)
from prelowd_hpc.operators.operator import Operator
from prelowd_hpc.plugins.code import Code
from prelowd_hpc.plugins.method import GridScaling
from prelowd_hpc.settings.validation import SettingsConflict
from prelowd_hpc.training.batches import load_trajectories, training_indices
from prelowd_hpc.training.checkpoints import CheckpointPolicy
from prelowd_hpc.training.execution import Execution, choose_execution
from prelowd_hpc.training.fit import STEPS_PER_SYNC, Fit, FitHooks, FitSpec, FitState, isolated_randomness
from prelowd_hpc.training.monitoring import TensorBoardLog, ValidationCurve
from prelowd_hpc.training.plane_waves import PlaneWaves
from prelowd_hpc.training.trainer import Trainer
from prelowd_hpc.version import numerical_code

log = logging.getLogger(__name__)

TRAINING_FRACTION = 0.9  # of a run's progress bar. The rest is its scoring


def train_run(
    workspace: Workspace,
    run: Run,
    device: torch.device,
    policy: CheckpointPolicy,
    process_group: ProcessGroup = SINGLE_PROCESS,
) -> tuple[Operator, dict[str, Any]]:
    """Train a run from its checkpoint or from the start, and save its model.

    Returns:
        The model, and the record of its training, which the file holds too.
    """
    with (
        isolated_randomness(device),
        contextlib.closing(RunTraining(workspace, run, device, policy, process_group)) as training,
    ):
        training.fit.run()
        return training.finish()


class RunTraining(FitHooks):
    """A run's `Fit`, whose checkpoints, curves and model go to the run's folder. Close it after use.

    Args:
        workspace: Holds the run's data and source models.
        run: What to train.
        device: Where to train.
        policy: When to save a checkpoint, and when to stop.
        process_group: The ranks that train it together. Only the first writes files.
        stack_size: How many runs share the device.
        clock: The seconds that count as this run's.
    """

    def __init__(
        self,
        workspace: Workspace,
        run: Run,
        device: torch.device,
        policy: CheckpointPolicy,
        process_group: ProcessGroup = SINGLE_PROCESS,
        stack_size: int = 1,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._workspace, self._run, self._folder = workspace, run, workspace.folder(run)
        self._policy, self._group, self._open = policy, process_group, contextlib.ExitStack()
        self._trainer: Trainer | None = None
        self._curve: ValidationCurve | None = None
        self._board: TensorBoardLog | None = None
        self.metadata = RunMetadata(device, clock, f"{process_group.size} ranks" if process_group.size > 1 else "alone")
        self._dataset = ShardedDataset(workspace.folder(run.data))
        self._rows = training_indices(self._dataset.shape[0] - run.reserved, run.held_out, run.samples, run.seed)
        trajectories = load_trajectories(self._dataset, self._rows)
        models = [trained_model(workspace.folder(one) / MODEL, one.id, code_of(run))[0] for one in run.parents]
        outcomes = [attempt.ending for attempt in read_attempts(self._folder)]
        shortages = sum(outcome is not None and outcome.cause is Cause.GPU_OUT_OF_MEMORY for outcome in outcomes)
        execution = dataclasses.replace(execution_for(run, device), shrink=process_group.broadcast(4**shortages))
        spec = dataclasses.replace(fit_spec(run, models, trajectories), waves=_plane_waves(workspace, run))
        self.fit = Fit(spec, execution, self, process_group, stack_size)

    def load_checkpoint(self) -> FitState:
        saved = _read_checkpoint(self._folder / CHECKPOINT, self._run.id) if self._group.is_root else None
        tensors, self.metadata.earlier = self._group.broadcast(saved) or ({}, {})
        self._saved_curve = tensors.pop("curve", None)
        return tensors, self.metadata.earlier

    def before_steps(self, trainer: Trainer) -> None:
        self._trainer, execution = trainer, trainer.gradients.execution
        self._curve = ValidationCurve(
            self._dataset, self._run.held_out, self._run.training.iterations, execution.device
        )
        if self._saved_curve is not None:
            self._curve.errors.copy_(self._saved_curve)
        if self._workspace.study.tensorboard and self._group.is_root:
            board = TensorBoardLog(self._folder / BOARD, trainer, self._curve)
            self._board = self._open.enter_context(contextlib.closing(board))
        if execution.shrink > 1:
            log.info("GPU memory ran out before, so batches go in pieces of %d.", trainer.gradients.piece)
        if execution.compile:
            self._open.enter_context(compile_cache(self._workspace.root))

    def after_step(self, trainer: Trainer) -> None:
        assert self._curve
        self._curve.after(trainer.steps, trainer.operator)
        if self._board and trainer.steps % STEPS_PER_SYNC["cuda"] == 0:
            self._board.catch_up()

    def on_progress(self, fraction: float, position: str, state: Callable[[], FitState]) -> None:
        def save() -> None:
            tensors, about = state()
            if self._group.is_root:
                curve = {"curve": self._curve.errors} if self._curve else {}
                about = {"id": self._run.id} | about | self.metadata.so_far(self._trainer)
                save_tensors(self._folder / CHECKPOINT, tensors | curve, about)

        self._policy.between_steps(TRAINING_FRACTION * fraction, save, position)

    def finish(self) -> tuple[Operator, dict[str, Any]]:
        """Save the model of the finished fit. Returns it with the record of its training."""
        model, run, summary = self.fit.model, self._run, self.fit.summary()
        record = {"id": run.id, **summary, **self.metadata.so_far(self._trainer)}
        if self._rows and isinstance(run.data, Generation):
            set_training_data(model, training_data(model) + TrainingData((seed_digests(run.data, self._rows),)))
        model.data_info = dataclasses.replace(info_of(run.data), value_range=_value_range(run, self.fit.spec))
        if self._group.is_root:
            self._save_history(summary["steps"])
            save_with_history(model, self._folder / MODEL, record)
        return model, record

    def _save_history(self, steps: int) -> None:
        if not (self._trainer and self._curve):
            return
        validation_steps, errors = self._curve.until(steps)
        with atomic(self._folder / HISTORY) as temporary, temporary.open("wb") as file:
            np.savez(
                file,
                format_version=FORMAT_VERSION,
                loss=self._trainer.losses[:steps].cpu().numpy(),
                learning_rate=self._trainer.rates[:steps].cpu().numpy(),
                validation_step=validation_steps.numpy(),
                validation=errors.numpy(),
            )

    def close(self) -> None:
        self._open.close()


class RunMetadata:
    """The time that a run has trained, and on what. Values that changed between its attempts are joined by +."""

    def __init__(self, device: torch.device, clock: Callable[[], float], engine: str) -> None:
        self.device, self.engine, self._clock, self._started = device, engine, clock, clock()
        self.earlier: dict[str, Any] = {}  # from the checkpoint

    def so_far(self, trainer: Trainer | None) -> dict[str, Any]:
        """The training time, device, precision and code version of all attempts so far, for the run's record."""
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


def fit_spec(run: Run, source_models: list[Operator], trajectories: torch.Tensor) -> FitSpec:
    """A run as the training loop sees it, given its parents' models and its samples."""
    models = source_models if run.grid_scalings else [_as_source_of(run, model) for model in source_models]
    scalings = run.grid_scalings or [GridScaling.plain(run.domain.dims)] * len(models)
    domains = [parent.domain or model.domain for parent, model in zip(run.parents, models, strict=True)]
    sources = tuple(map(SourceModel, models, scalings, domains))
    is_pretraining, info = run.stage == "pretrain", info_of(run.data)
    return FitSpec(
        run.domain, trajectories, run.model, run.config, run.training, run.seed, sources, is_pretraining, info=info
    )


def _value_range(run: Run, spec: FitSpec) -> tuple[tuple[float, float], ...]:
    """The lowest and highest value of each channel that the run or its sources have trained on, with its offset."""
    info, seen = info_of(run.data), dict[str, list[float]]()
    for model, _, domain in spec.sources:
        for name, ends in zip(domain.channels, model.data_info.value_range if model.data_info else (), strict=False):
            for component in run.domain.vector_of(name):
                seen.setdefault(component, []).extend(ends)
    for trajectory in spec.trajectories:
        for name, ends in zip(run.domain.channels, info.with_range_of(trajectory[None]).value_range, strict=True):
            seen.setdefault(name, []).extend(ends)
    is_known = seen.keys() >= set(run.domain.channels)
    return tuple((min(seen[name]), max(seen[name])) for name in run.domain.channels) if is_known else ()


def _plane_waves(workspace: Workspace, run: Run) -> PlaneWaves | None:
    if not (run.waves and run.config.variant.steps):
        return None
    data, rows, directions = run.waves.data, range(run.waves.data.samples), None
    if isinstance(data, Generation) and data.plane_waves == "directed":
        directions = np.stack([direction_of_line(run.domain.dims, row) for row in rows])
    lines = torch.from_numpy(ShardedDataset(workspace.folder(data)).read(rows))
    return PlaneWaves(lines, run.waves.domain, directions, run.waves.lengths)


def _as_source_of(run: Run, source: Operator) -> Operator:
    """The model with the study's names for its channels, which may be others than when it was saved."""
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
    if domain == saved:
        return source
    renamed = copy_for(source, domain, weights_of(source))
    set_training_data(renamed, training_data(source))
    renamed.data_info = source.data_info
    return renamed


def execution_for(run: Run, device: torch.device) -> Execution:
    """The precision of a run on this device, and whether it is compiled."""
    return choose_execution(run.training, device, run.data.dims, work(run), allow_half=_was_measured_in_half(run))


def _was_measured_in_half(run: Run) -> bool:
    """Whether `precision: auto` may choose half precision: only where its accuracy was measured, the paper's recipe.

    Other data may overflow fp16, or ask for lower errors.
    """
    if not isinstance(run.data, Generation) or run.waves or run.domain.identity() or run.model.predicts != "state":
        return False
    plugins = (run.data.equation, run.model.architecture, run.config.method)
    recipe = run.training.model_dump(include={"schedule", "loss", "unroll", "noise", "relative_noise", "clip"})
    papers_recipe = recipe == {
        "schedule": "plateau",
        "loss": "relative",
        "unroll": 1,
        "noise": 0,
        "relative_noise": 0,
        "clip": 0,
    }
    return papers_recipe and all(plugin.traits.half_precision for plugin in plugins)


def code_of(run: Run) -> list[Code]:
    """The user's plugin files that the study names for this run."""
    return [plugin.code for plugin in (run.model.architecture, run.config.method) if plugin.digest]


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


def _read_checkpoint(path: Path, task_id: str) -> FitState | None:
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
