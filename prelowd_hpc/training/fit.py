"""The training half of a run: from its initial weights or its checkpoint to its model file."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from prelowd_hpc.data.dataset import Dataset
from prelowd_hpc.errors import DamagedError, DivergedError
from prelowd_hpc.models.files import load_tensors, save_tensors, save_with_history
from prelowd_hpc.models.groups import relative_changes, weights_now
from prelowd_hpc.models.machine import device_name
from prelowd_hpc.models.operator import Operator
from prelowd_hpc.models.start import Checkpoint
from prelowd_hpc.models.team import ALONE, Team
from prelowd_hpc.scoring.tally import sizes
from prelowd_hpc.storage.files import atomic
from prelowd_hpc.storage.records import FORMAT_VERSION
from prelowd_hpc.study.tasks import Run
from prelowd_hpc.training import samples
from prelowd_hpc.training.batches import training_indices
from prelowd_hpc.training.board import Board
from prelowd_hpc.training.caches import compile_cache
from prelowd_hpc.training.conditions import Conditions
from prelowd_hpc.training.curve import Curve
from prelowd_hpc.training.execution import execution_for
from prelowd_hpc.training.start import code_of, initial_model, trained_model
from prelowd_hpc.training.trainer import Trainer
from prelowd_hpc.workspace.causes import Cause
from prelowd_hpc.workspace.claims import read_attempts
from prelowd_hpc.workspace.layout import BOARD, CHECKPOINT, HISTORY, MODEL, Workspace
from prelowd_hpc.workspace.pace import Pace

log = logging.getLogger(__name__)

TRAINING_SHARE = 0.9  # of a run's progress bar
_STEPS_PER_READ = {"cpu": 1, "cuda": 25}  # each read makes the host wait for the device


def fit(
    workspace: Workspace, run: Run, device: torch.device, pace: Pace, team: Team = ALONE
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
        pace: Pace,
        team: Team = ALONE,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.workspace, self.run, self.device, self.pace, self.team = workspace, run, device, pace, team
        self.conditions, self.folder = Conditions(device, clock), workspace.folder(run)
        self.conditions.engine = f"{team.size} ranks" if team.size > 1 else "alone"
        self.dataset = Dataset(workspace.folder(run.data))
        rows = training_indices(self.dataset.shape[0] - run.reserved, run.held_out, run.samples, run.seed)
        self.trajectories = samples.load(self.dataset, rows)
        sources = [trained_model(workspace.folder(one) / MODEL, one.id, code_of(run))[0] for one in run.parents]
        largest = (sizes(one, run.domain).amax(0) for one in self.trajectories)  # a list would fragment the heap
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
        saved = _checkpoint(self.folder / CHECKPOINT, self.run.id) if self.team.leads else None
        tensors, self.conditions.earlier = self.team.leaders(saved) or ({}, {})
        return tensors

    def save(self, tensors: dict[str, torch.Tensor], about: dict[str, Any]) -> None:
        if self.team.leads:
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
        if self.team.leads:
            save_with_history(self.model, self.folder / MODEL, record)
        return self.model, record


class Steps:
    """All that surrounds the optimiser's steps of a fitting. `sharers` runs have the device together."""

    def __init__(self, fitting: Fitting, sharers: int = 1) -> None:
        self.fitting, run, device, model = fitting, fitting.run, fitting.device, fitting.model
        self._before = weights_now(model.source or model)
        endings = [attempt.ending for attempt in read_attempts(fitting.folder)]
        shortages = sum(ending is not None and ending.cause is Cause.GPU_OUT_OF_MEMORY for ending in endings)
        execution = dataclasses.replace(execution_for(run, device), shrink=fitting.team.leaders(4**shortages))
        near = samples.nearest_to(device, fitting.trajectories, sharers)
        self.trainer = Trainer(model.to(device), near, run.training, run.seed, execution, fitting.team)
        self._curve = Curve(fitting.dataset, run.held_out, run.training.iterations, device)
        if state := fitting.resume():
            self.trainer.restore(state)
            self._curve.errors.copy_(state.get("curve", self._curve.errors))
        is_watched = fitting.workspace.study.tensorboard and fitting.team.leads
        self._board = Board(fitting.folder / BOARD, self.trainer, self._curve) if is_watched else None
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
        if self.fitting.team.leads:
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
