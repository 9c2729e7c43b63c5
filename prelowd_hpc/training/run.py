"""One run from wherever it stands to its result.json."""

import logging
import platform
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from prelowd_hpc.data.dataset import Dataset
from prelowd_hpc.errors import DamagedError, InputError
from prelowd_hpc.loading.leaks import Leaks, could_leak, training_rows
from prelowd_hpc.models.machine import default_device, exact_float32
from prelowd_hpc.models.operator import Operator
from prelowd_hpc.models.team import ALONE, Team
from prelowd_hpc.pde import true_rate
from prelowd_hpc.scoring.exams import Sitting
from prelowd_hpc.storage.files import TEMPORARY
from prelowd_hpc.storage.records import write_record
from prelowd_hpc.study.cost import sample_cost
from prelowd_hpc.study.tasks import Exam, Generation, Run
from prelowd_hpc.training.fit import TRAINING_SHARE, fit
from prelowd_hpc.training.reuse import stated, take_over_twin
from prelowd_hpc.training.start import code_of, trained_model
from prelowd_hpc.version import __version__, numerical_code
from prelowd_hpc.workspace.layout import CHECKPOINT, EXAMPLE, LEARNED, MODEL, RESULT, SCORING, Workspace
from prelowd_hpc.workspace.pace import KeepGoing, Pace
from prelowd_hpc.workspace.state import look

log = logging.getLogger(__name__)


def execute(workspace: Workspace, run: Run, keep_going: KeepGoing = lambda share: True, team: Team = ALONE) -> None:
    """Train unless the model is there, score it, and write the result. The team's leader holds the task's claim."""
    folder, device = workspace.folder(run), default_device()
    pace = Pace(keep_going, workspace.study.checkpoint_seconds, team.anyones)
    repeated = check_held_out(workspace, run)
    with exact_float32():
        saved = saved_model(workspace, run) if team.leads else None
        if team.leaders(saved is not None):
            model, training = saved or trained_model(folder / MODEL, run.id, code_of(run))
        else:
            model, training = fit(workspace, run, device, pace, team)
        if team.leads:
            (folder / CHECKPOINT).unlink(missing_ok=True)
        if team.leads and run.stage == "pretrain" and run.config.method.defines("readings"):
            truth = true_rate(run.data) if isinstance(run.data, Generation) else None
            write_record(folder / LEARNED, run.config.method.load().readings(model, truth))

        # Earlier scores stay, if they are of this very model.
        before = look(workspace, run).record
        is_ours = before is not None and before["train_seconds"] == training["train_seconds"]
        earlier = (before["errors"], before["evaluation_seconds"]) if before and is_ours else ({}, 0.0)
        errors, seconds = team.leaders(earlier)
        for exam in [exam for exam in run.exams if not exam.is_in(errors)]:
            scored, taken = _sit(workspace, run, exam, model, pace, team, repeated)
            errors, seconds = errors | scored, seconds + taken
    if not team.leads:
        return

    versions = {"prelowd": __version__, "python": platform.python_version(), "numpy": np.__version__}
    result = {
        "id": run.id,
        "stage": run.stage,
        **run.coordinates,
        "errors": errors,
        **({"left_out": repeated} if repeated else {}),
        **training,
        "code": "+".join(sorted({*training["code"].split("+"), numerical_code()})),
        "evaluation_seconds": seconds,
        "wall_seconds": training["train_seconds"] + seconds,
        "settings": stated(run),
        "versions": versions | {"torch": str(torch.__version__)},
    }
    write_record(folder / RESULT, result)
    texts = [f"rollout {key}: {one['error_percent']}%{' (exploded)' * one['diverged']}" for key, one in errors.items()]
    log.info("Wrote the result: %s.", ", ".join(texts))

    unwanted = [folder / MODEL] if run.stage == "finetune" and not workspace.study.keep_weights else []
    for path in (*unwanted, *folder.glob(f"*{SCORING}"), *folder.glob(TEMPORARY)):
        path.unlink(missing_ok=True)


def check_held_out(workspace: Workspace, run: Run) -> list[int]:
    """Refuse a fine-tuning whose held-out trajectories are trained on. A pretraining's are returned, to be left out."""
    if not could_leak(run):
        return []
    leaks = Leaks(workspace)
    if run.stage == "finetune":
        for leak in leaks.among([run]).values():
            raise InputError(" ".join(leak.splitlines()))
        return []
    if repeated := sorted(leaks.repeats(run.exams[0], run.data, training_rows(run))):
        log.warning(
            "%d of the source's %d held-out trajectories repeat ones that it trains on, and do not count in its error.",
            *(len(repeated), len(run.held_out)),
        )
    if len(repeated) == len(run.held_out):
        raise InputError(
            "Every held-out trajectory of the source repeats snapshots of one that it trains on. Take the repeats out."
        )
    return repeated


def _sit(
    workspace: Workspace, run: Run, exam: Exam, model: Operator, pace: Pace, team: Team, left_out: list[int]
) -> tuple[dict[str, Any], float]:
    def between(share: float, save: Callable[[], None], position: str) -> None:
        share = (run.exams.index(exam) + share) / len(run.exams)
        pace.between_steps(TRAINING_SHARE + (1 - TRAINING_SHARE) * share, save, position)

    folder = workspace.folder(run)
    sitting = Sitting(model, run.domain, exam, Dataset(workspace.folder(exam.data)), default_device(), left_out)
    checkpoint = folder / ("test-" * exam.is_test + SCORING)
    scored = sitting.score(checkpoint, sample_cost(run).forward, between, team)
    if team.leads and not exam.is_test:
        sitting.save_example(folder / EXAMPLE)
    return scored


def saved_model(workspace: Workspace, run: Run) -> tuple[Operator, dict[str, Any]] | None:
    """If there is none, what was scored of an earlier one is dropped."""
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
