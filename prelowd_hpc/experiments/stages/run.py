"""Carrying out one run, or the import of a saved model, from its last checkpoint to its result.json."""

import contextlib
import glob
import json
import logging
import platform
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from prelowd_hpc.errors import DamagedError, InputError
from prelowd_hpc.experiments.stages.generate import true_rate
from prelowd_hpc.experiments.stages.score import Evaluator
from prelowd_hpc.experiments.stages.train import TRAINING_FRACTION, code_of, train_run, trained_model
from prelowd_hpc.experiments.study.contents import digest_of_bytes
from prelowd_hpc.experiments.study.cost import sample_cost
from prelowd_hpc.experiments.study.files import Start
from prelowd_hpc.experiments.study.leaks import Leaks, could_leak, training_rows
from prelowd_hpc.experiments.study.tasks import DataImport, EvalSpec, Generation, ModelImport, Run
from prelowd_hpc.experiments.task_state import read_state
from prelowd_hpc.experiments.workspace import (
    CHECKPOINT,
    EXAMPLE,
    FORECAST,
    HISTORY,
    LEARNED,
    MODEL,
    RESULT,
    SCORING,
    Workspace,
)
from prelowd_hpc.hardware.devices import default_device, exact_float32
from prelowd_hpc.hardware.process_group import SINGLE_PROCESS, ProcessGroup
from prelowd_hpc.io.files import TEMPORARY, atomic
from prelowd_hpc.io.records import read_record, write_record
from prelowd_hpc.io.shards import ShardedDataset, sha256
from prelowd_hpc.operators.model_files import load_with_history, save_with_history
from prelowd_hpc.operators.operator import Operator
from prelowd_hpc.training.checkpoints import CheckpointPolicy, KeepGoing
from prelowd_hpc.version import __version__, numerical_code

log = logging.getLogger(__name__)


def import_model(task: ModelImport, folder: Path) -> None:
    """Copy a user's saved model into the task's `folder`, after checking it against the study's architecture."""
    started, path = time.monotonic(), Path(task.file.path)
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    architecture = task.model.architecture
    if is_safetensors:
        model = load_with_history(path, [architecture.code])[0]
    elif architecture.defines("read_foreign"):
        model = architecture.load().read_foreign(path)
    else:
        raise InputError(f"{path} is not a model.safetensors, and {architecture.name} reads no other kind of file.")
    if sha256(path) != task.file.sha256:
        raise InputError(f"{path} has changed since the study was read. Run or submit the study again.")
    # C0 is built from the study's settings, and a comparison with another architecture would mislead.
    wanted = {
        "kind": architecture.name,
        "scale": task.model.scale,
        "predicts": task.model.predicts,
        **task.model.options,
    }
    found = {"kind": model.kind, "scale": model.scale, "predicts": model.predicts, **model.options}
    wanted["conserve"], found["conserve"] = task.model.conserve, model.conserve
    wanted.pop("images", None)  # which the runs take from their source
    if model.domain.dims == 1:  # with one axis this choice is still open
        wanted.pop("share_axes", None)
    if differing := [f"{key}: {found[key]}" for key in wanted if key in found and found[key] != wanted[key]]:
        raise InputError(f"{path} differs from the study's model. Set model: {{{', '.join(differing)}}}.")
    save_with_history(model, folder / MODEL, {"id": task.id})
    record = {"id": task.id, "stage": task.stage, **task.coordinates, "settings": task.settings, "file": path.name}
    write_record(folder / RESULT, record | {"errors": {}, "wall_seconds": time.monotonic() - started})


def result_settings(run: Run) -> dict[str, Any]:
    """The `settings` of a run's result.json: all that its id hashes, with its dataset's settings written out."""
    return run.settings | {"data": {"id": run.data.id} | run.data.settings}


def take_over_twin(run: Run, folder: Path) -> None:
    """Copy into `folder` the trained model of a run that differs only in its validation file, if there is one.

    Such runs have different ids, because a target's id covers its validation file, and released ids cannot change.
    """
    if not (isinstance(run.data, DataImport) and len(run.data.parts) > 1):
        return
    wanted = _of_training(json.loads(json.dumps(result_settings(run))))
    for path in sorted(folder.parent.glob(f"{glob.escape(run.id.rpartition('-')[0])}-*/{MODEL}")):
        with contextlib.suppress(OSError, DamagedError):
            if _of_training(read_record(path.with_name(RESULT))["settings"]) == wanted:
                model, record = load_with_history(path, code_of(run))
                _copy_losses(path.with_name(HISTORY), folder / HISTORY)
                save_with_history(model, folder / MODEL, record | {"id": run.id, "trained_as": record["id"]})
                log.info("Nothing is trained: %s differs only in its validation file.", record["id"])
                return


def _of_training(settings: dict[str, Any]) -> dict[str, Any]:
    """A run's settings without its validation data, which has no effect on the trained weights."""
    return settings | {"data": settings["data"].get("imported", [])[1:], "validation": None}


def _copy_losses(old: Path, new: Path) -> None:
    """Copy a training history without its validation curve, which was measured on another file."""
    with contextlib.suppress(OSError, ValueError), np.load(old) as history, atomic(new) as temporary:
        kept = {name: values for name, values in history.items() if not name.startswith("validation")}
        with temporary.open("wb") as file:
            np.savez(file, **kept)


def execute(
    workspace: Workspace,
    run: Run,
    keep_going: KeepGoing = lambda share: True,
    process_group: ProcessGroup = SINGLE_PROCESS,
) -> None:
    """Train a run unless its model is there, score it, and write its result.json.

    Args:
        workspace: Holds the run's folder and its inputs.
        run: What to train.
        keep_going: Is told the fraction that is done, and returns False to ask for a stop.
        process_group: The ranks that work on the run together. Rank 0 holds the task's claim, and writes the files.
    """
    folder, device = workspace.folder(run), default_device()
    policy = CheckpointPolicy(keep_going, workspace.study.checkpoint_seconds, process_group.any_rank)
    repeated = check_held_out(workspace, run)
    with exact_float32():
        saved = saved_model(workspace, run) if process_group.is_root else None
        if process_group.broadcast(saved is not None):
            model, training = saved or trained_model(folder / MODEL, run.id, code_of(run))
        else:
            model, training = train_run(workspace, run, device, policy, process_group)
        if process_group.is_root:
            (folder / CHECKPOINT).unlink(missing_ok=True)
        is_described = saved is not None and (folder / LEARNED).exists()
        if (
            process_group.is_root
            and run.stage == "pretrain"
            and run.config.method.defines("readings")
            and not is_described
        ):
            truth = true_rate(run.data) if isinstance(run.data, Generation) else None
            write_record(folder / LEARNED, run.config.method.load().readings(model, truth))

        # Earlier scores stay, if they are of this very model.
        before = read_state(workspace, run).record
        is_ours = before is not None and before["train_seconds"] == training["train_seconds"]
        earlier = (before["errors"], before["evaluation_seconds"]) if before and is_ours else ({}, 0.0)
        errors, seconds = process_group.broadcast(earlier)
        for eval_spec in [eval_spec for eval_spec in run.eval_specs if not eval_spec.is_in(errors)]:
            scored, taken = _score(workspace, run, eval_spec, model, policy, process_group, repeated)
            errors, seconds = errors | scored, seconds + taken
    if not process_group.is_root:
        return
    if run.start:
        write_forecast(model, run.start, folder / FORECAST)

    versions = {"prelowd": __version__, "python": platform.python_version(), "numpy": np.__version__}
    result = {
        "id": run.id,
        "stage": run.stage,
        **run.coordinates,
        "errors": errors,
        **({"left_out": repeated} if repeated else {}),
        **({"forecast": run.forecast_key} if run.start else {}),
        **training,
        "code": "+".join(sorted({*training["code"].split("+"), numerical_code()})),
        "evaluation_seconds": seconds,
        "wall_seconds": training["train_seconds"] + seconds,
        "settings": result_settings(run),
        "versions": versions | {"torch": str(torch.__version__)},
    }
    write_record(folder / RESULT, result)
    texts = [f"rollout {key}: {one['error_percent']}%{' (exploded)' * one['diverged']}" for key, one in errors.items()]
    log.info("Wrote the result: %s.", ", ".join(texts))

    unwanted = [folder / MODEL] if run.stage == "finetune" and not workspace.study.keep_weights else []
    for path in (*unwanted, *folder.glob(f"*{SCORING}"), *folder.glob(TEMPORARY)):
        path.unlink(missing_ok=True)


def write_forecast(model: Operator, start: Start, path: Path) -> None:
    """Roll a run's model out from the first snapshot of each trajectory of `start`, into a NetCDF file."""
    from prelowd_hpc.api.forecast import Forecast  # with xarray, which other runs do not pay for

    if digest_of_bytes(start) != start.sha256:
        raise InputError(f"{start.path[0]} has changed since the study was read. Run or submit the study again.")
    forecast = Forecast(model, start.path, start.steps, **start.options)
    forecast.check_room(path)
    with atomic(path) as temporary, forecast.writer(temporary, path.suffix) as write:
        outcome = forecast.run(write)
    if outcome.exploded:
        log.warning("%s", outcome.explosion())


def check_held_out(workspace: Workspace, run: Run) -> list[int]:
    """Check a run for held-out trajectories that leaked into its training data.

    Returns:
        For a pretraining, their indices, to be left out of its error.

    Raises:
        InputError: If a fine-tuning has any, or a pretraining has no others.
    """
    if not could_leak(run):
        return []
    leaks = Leaks(workspace)
    if run.stage == "finetune":
        for leak in leaks.among([run]).values():
            raise InputError(" ".join(leak.splitlines()))
        return []
    if repeated := sorted(leaks.repeats(run.eval_specs[0], run.data, training_rows(run))):
        log.warning(
            "%d of the source's %d held-out trajectories repeat ones that it trains on, and do not count in its error.",
            *(len(repeated), len(run.held_out)),
        )
    if len(repeated) == len(run.held_out):
        raise InputError(
            "Every held-out trajectory of the source repeats snapshots of one that it trains on. Take the repeats out."
        )
    return repeated


def _score(
    workspace: Workspace,
    run: Run,
    eval_spec: EvalSpec,
    model: Operator,
    policy: CheckpointPolicy,
    process_group: ProcessGroup,
    left_out: list[int],
) -> tuple[dict[str, Any], float]:
    """Score the model on one validation or test set. Returns the errors by key, and the seconds that it took."""

    def between(share: float, save: Callable[[], None], position: str) -> None:
        share = (run.eval_specs.index(eval_spec) + share) / len(run.eval_specs)
        policy.between_steps(TRAINING_FRACTION + (1 - TRAINING_FRACTION) * share, save, position)

    folder = workspace.folder(run)
    evaluator = Evaluator(
        model, run.domain, eval_spec, ShardedDataset(workspace.folder(eval_spec.data)), default_device(), left_out
    )
    checkpoint = folder / ("test-" * eval_spec.is_test + SCORING)
    scored = evaluator.score(checkpoint, sample_cost(run).forward, between, process_group)
    if process_group.is_root and not eval_spec.is_test:
        evaluator.save_example(folder / EXAMPLE)
    return scored


def saved_model(workspace: Workspace, run: Run) -> tuple[Operator, dict[str, Any]] | None:
    """Load the run's trained model and its record. If there is none, delete any partial scores and return None."""
    folder = workspace.folder(run)
    if not (folder / MODEL).exists():
        take_over_twin(run, folder)
    try:
        if (folder / MODEL).exists():
            return trained_model(folder / MODEL, run.id, code_of(run))
    except DamagedError as error:
        log.warning("%s The run is trained again.", error)
    for path in folder.glob(f"*{SCORING}"):
        path.unlink()
    return None
