"""The model that a run starts from: random, moved from its parent, split, or fitted outright."""

from typing import Any

import torch
from torch import Tensor

from prelowd_hpc.errors import DamagedError, InputError
from prelowd_hpc.models.ffno import FFNO
from prelowd_hpc.models.files import load_with_history
from prelowd_hpc.models.fno import FNO
from prelowd_hpc.models.kinds import from_weights
from prelowd_hpc.models.multipliers import fit_multipliers
from prelowd_hpc.models.operator import Operator, fit_channel_scales
from prelowd_hpc.models.split import Split
from prelowd_hpc.models.transfer import freeze, transfer
from prelowd_hpc.study.configs import LEAST_SQUARES
from prelowd_hpc.study.sections import Splitting
from prelowd_hpc.study.tasks import Adoption, Run
from prelowd_hpc.workspace.files import set_aside
from prelowd_hpc.workspace.layout import MODEL, Workspace


def initial_model(workspace: Workspace, run: Run, trajectories: Tensor) -> Operator:
    """On the CPU, with just the weights that the run trains left to need gradients."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(run.seed)
        if run.config == LEAST_SQUARES:
            return fit_multipliers(trajectories)
        if run.parent is None:
            return _random(run, trajectories)
        source = trained_model(workspace, run.parent)[0]
        if source.arguments["channels"] != run.data.channels:
            raise InputError(
                f"The saved model has {source.arguments['channels']} channels, and the target {run.data.channels}. "
                "Pick the model's fields with `fields`."
            )
        if run.split:
            return _split(source, run.data.dims, run.split)
    if source.arguments["dims"] == 1:  # with one axis the choice is still open, also in a saved model
        source = from_weights("ffno", source.arguments | {"share_axes": run.model.share_axes}, source.state_dict())
    model = transfer(source, run.data.dims)
    freeze(model, run.trainable)
    return model


def _random(run: Run, trajectories: Tensor) -> Operator:
    kind, unused = (FNO, {"share_axes", "readout"}) if run.model.kind == "fno" else (FFNO, set())
    model = kind(run.data.dims, channels=run.data.channels, **run.model.model_dump(exclude={"kind", *unused}))
    fit_channel_scales(model, trajectories)
    return model


def _split(source: Operator, dims: int, settings: Splitting) -> Split:
    given = source.arguments
    model = Split(dims, channels=given["channels"], line=given, **settings.model_dump(exclude={"tune_source"}))
    model.line.load_state_dict(source.state_dict())
    model.line.requires_grad_(settings.tune_source)
    return model


def trained_model(workspace: Workspace, task: Run | Adoption) -> tuple[Operator, dict[str, Any]]:
    """A task's saved model and record. A damaged file is set aside, so that it is made again."""
    path = workspace.folder(task) / MODEL
    try:
        model, record = load_with_history(path)
        if not record or record["id"] != task.id:
            raise DamagedError(f"{path} holds the model of another task.")
    except DamagedError:
        set_aside(path)
        raise
    return model, record
