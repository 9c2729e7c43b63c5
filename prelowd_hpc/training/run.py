"""One run from wherever it stands to its result.json."""

import logging
import platform
from typing import Any

import numpy as np
import torch

from prelowd_hpc.errors import DamagedError
from prelowd_hpc.models.operator import Operator
from prelowd_hpc.study.tasks import Run
from prelowd_hpc.training.fit import fit
from prelowd_hpc.training.machine import default_device, exact_float32
from prelowd_hpc.training.pace import KeepGoing, Pace
from prelowd_hpc.training.score import score
from prelowd_hpc.training.start import trained_model
from prelowd_hpc.version import __version__, numerical_code
from prelowd_hpc.workspace.files import TEMPORARY
from prelowd_hpc.workspace.layout import CHECKPOINT, MODEL, RESULT, SCORING, Workspace
from prelowd_hpc.workspace.records import write_record
from prelowd_hpc.workspace.state import look

log = logging.getLogger(__name__)


def execute(workspace: Workspace, run: Run, keep_going: KeepGoing = lambda share: True) -> None:
    """Train unless the model is there, score it, and write the result. The caller holds the task's claim."""
    folder, device = workspace.folder(run), default_device()
    pace = Pace(keep_going, workspace.study.checkpoint_seconds)
    with exact_float32():
        saved = _saved_model(workspace, run)
        if not saved:
            (folder / SCORING).unlink(missing_ok=True)
        model, training = saved or fit(workspace, run, device, pace)
        (folder / CHECKPOINT).unlink(missing_ok=True)
        errors, seconds = score(workspace, run, model, device, pace)

    # Scores at other rollout lengths stay, if they are of this very model.
    before = look(workspace, run).record
    if before and before["train_seconds"] == training["train_seconds"]:
        errors, seconds = errors | before["errors"], seconds + before["evaluation_seconds"]
    versions = {"prelowd": __version__, "python": platform.python_version(), "numpy": np.__version__}
    result = {
        "id": run.id,
        "stage": run.stage,
        **run.coordinates,
        "errors": errors,
        **training,
        "code": "+".join(sorted({*training["code"].split("+"), numerical_code()})),
        "evaluation_seconds": seconds,
        "wall_seconds": training["train_seconds"] + seconds,
        "settings": run.settings | {"data": {"id": run.data.id} | run.data.settings},
        "versions": versions | {"torch": str(torch.__version__)},
    }
    write_record(folder / RESULT, result)
    log.info("Wrote the result: %s.", ", ".join(f"rollout {k}: {v['error_percent']}%" for k, v in errors.items()))

    unwanted = [folder / MODEL] if run.stage == "finetune" and not workspace.study.keep_weights else []
    for path in (*unwanted, folder / SCORING, *folder.glob(TEMPORARY)):
        path.unlink(missing_ok=True)


def _saved_model(workspace: Workspace, run: Run) -> tuple[Operator, dict[str, Any]] | None:
    if not (workspace.folder(run) / MODEL).exists():
        return None
    try:
        return trained_model(workspace, run)
    except DamagedError as error:
        log.warning("%s The run is trained again.", error)
        return None
