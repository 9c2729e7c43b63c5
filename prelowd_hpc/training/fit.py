"""The training half of a run: from its initial weights or its checkpoint to its model file."""

import logging
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from prelowd_hpc.data.dataset import Dataset
from prelowd_hpc.errors import DamagedError, DivergedError
from prelowd_hpc.models.ffno import FFNO
from prelowd_hpc.models.files import load_tensors, load_with_history, save_tensors, save_with_history
from prelowd_hpc.models.transfer import freeze, relative_changes, transfer
from prelowd_hpc.study.cost import work
from prelowd_hpc.study.tasks import Run
from prelowd_hpc.training.batches import training_indices
from prelowd_hpc.training.execution import choose, device_name
from prelowd_hpc.training.pace import Pace
from prelowd_hpc.training.trainer import Trainer
from prelowd_hpc.version import numerical_code
from prelowd_hpc.workspace.files import FORMAT_VERSION, atomic, set_aside
from prelowd_hpc.workspace.layout import CHECKPOINT, HISTORY, MODEL, Workspace

log = logging.getLogger(__name__)

TRAINING_SHARE = 0.9  # of a run's progress bar
_STEPS_PER_READ = {"cpu": 1, "cuda": 25}  # each read makes the host wait for the device


def fit(workspace: Workspace, run: Run, device: torch.device, pace: Pace) -> tuple[FFNO, dict[str, Any]]:
    """Train and save the model. Returns it with the record of its training, which the file holds too."""
    started, folder = time.monotonic(), workspace.folder(run)
    initial = _initial_model(workspace, run)
    model = transfer(initial, run.data.dims).to(device)
    freeze(model, run.trainable)
    dataset = Dataset(workspace.folder(run.data))
    indices = training_indices(dataset.shape[0], run.validation, run.samples, run.seed)
    execution = choose(run.training, work(run), device)
    trainer = Trainer(model, torch.from_numpy(dataset.read(indices)).to(device), run.training, run.seed, execution)
    earlier = _continue_from(folder / CHECKPOINT, trainer, run)

    def spent() -> dict[str, Any]:
        """Time and conditions so far. Conditions that changed between sittings are all named, joined by +."""
        now = {
            "device": device.type,
            "device_name": device_name(device),
            "threads": str(torch.get_num_threads()),
            "precision": execution.precision,
            "compile": "compiled" if trainer.gradients.compiled else "eager",
            "code": numerical_code(),
        }
        merged = {key: "+".join(sorted({*earlier.get(key, value).split("+"), value})) for key, value in now.items()}
        return merged | {"train_seconds": earlier.get("train_seconds", 0) + time.monotonic() - started}

    def save() -> None:
        trainer.is_finished()  # never keep a diverged state
        save_tensors(folder / CHECKPOINT, trainer.state(), {"id": run.id} | spent())

    log.info("Training on %s in %s from step %d.", device_name(device), execution.precision, trainer.steps)
    total, per_read = run.training.iterations, _STEPS_PER_READ[device.type]
    while not ((trainer.steps % per_read == 0 or trainer.steps == total) and trainer.is_finished()):
        trainer.step()
        if trainer.steps % 100 == 0:
            log.info("Step %d: loss %.4g.", trainer.steps, trainer.losses[trainer.steps - 1])
        pace.between_steps(TRAINING_SHARE * trainer.steps / total, save, f"step {trainer.steps}")
    if not all(weight.isfinite().all() for weight in model.parameters()):
        raise DivergedError("the last step left NaN or infinite weights. Lower training.learning_rate.")

    record = {"id": run.id} | _summary(trainer, folder) | {"weight_change": relative_changes(initial, model)} | spent()
    save_with_history(model, folder / MODEL, record)
    return model, record


def _initial_model(workspace: Workspace, run: Run) -> FFNO:
    if run.parent is None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(run.seed)
            return FFNO(run.data.dims, channels=run.data.channels, **run.model.model_dump(exclude={"kind"}))
    return transfer(trained_model(workspace, run.parent)[0], run.data.dims)


def trained_model(workspace: Workspace, run: Run) -> tuple[FFNO, dict[str, Any]]:
    """A run's saved model and record. A damaged file is set aside, so that the run is trained again."""
    path = workspace.folder(run) / MODEL
    try:
        model, record = load_with_history(path)
        if not record or record["id"] != run.id:
            raise DamagedError(f"{path} holds the model of another task.")
    except DamagedError:
        set_aside(path)
        raise
    return model, record


def _continue_from(path: Path, trainer: Trainer, run: Run) -> dict[str, Any]:
    if not path.exists():
        return {}
    try:
        state, about = load_tensors(path)
        if about.get("id") != run.id:
            raise DamagedError(f"{path} is the checkpoint of another task.")
    except DamagedError as error:
        log.warning("%s Training starts again from step 0.", error)
        return {}
    trainer.restore(state)
    return about


def _summary(trainer: Trainer, folder: Path) -> dict[str, Any]:
    """Write the loss curve, and return its key figures. Steps at rate 0 changed nothing and do not count."""
    steps = int((trainer.rates > 0).sum())
    losses, rates = trainer.losses[:steps].cpu().numpy(), trainer.rates[:steps].cpu().numpy()
    with atomic(folder / HISTORY) as temporary, temporary.open("wb") as file:
        np.savez(file, format_version=FORMAT_VERSION, loss=losses, learning_rate=rates)
    return {
        "steps": steps,
        "stopped_when_stalled": steps < trainer.training.iterations,
        "final_loss": float(losses[-10:].mean()),
        "trainable_parameters": sum(weight.numel() for weight in trainer.model.parameters() if weight.requires_grad),
    }
