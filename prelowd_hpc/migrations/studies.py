"""Stored studies of formats 1 and 2, and the default settings that those releases had."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prelowd_hpc.migrations.files import upgrade_datasets

# Settings that a later release added, by section, each with the value that does what the releases before it did.
# A stored study that lacks one gets this value, whatever the default is now, and this value never enters a task's id.
# `training` stands for `pretraining` too. An entry, once released, must not change.
ADDED_SETTINGS: dict[str, dict[str, Any]] = {
    "source": {"components": "all", "directions": "axis"},
    "model": {"scale": "none", "predicts": "state", "conserve": False},
    "training": {"loss": "relative", "unroll": 1, "noise": 0.0, "clip": 0.0, "relative_noise": 0.0, "select": False},
    "evaluation": {"starts": "all", "stride": 1},
    "rate": {"terms": [], "lift": "isotropic"},  # which no stored run consults: its model is there, or is fitted anew
}

# The other defaults of formats 1 and 2 that decide a trained model: the paper's recipe.
_FORMER_DEFAULTS: dict[str, dict[str, Any]] = {
    "source": {"dims": 1, "resolution": 1024, "initial": "standard"},
    "model": {"kind": "ffno", "width": 128, "modes": 16, "layers": 4, "share_axes": True, "readout": "residual"},
    "training": {
        "iterations": 5000,
        "batch_size": 64,
        "learning_rate": 1e-3,
        "weight_decay": 0.01,
        "schedule": "plateau",
        "patience": 100,
        "stop_when_stalled": True,
        "precision": "auto",
    },
    "split": {"average_orders": True, "correction_width": 16, "tune_source": False},
    "rate": {
        "degree": 3,
        "width": 32,
        "substeps": "auto",
        "mirror": "auto",
        "conserve": True,
        "effort": 1.0,
        "cross_width": 16,
    },
}

_ALWAYS_STORED = {"checkpoint_seconds", "data", "source", "target", "model", "training", "pretraining", "evaluation"}


def upgrade_study(values: dict[str, Any], version: int) -> None:
    """Bring a study that a release stored up to the current format, in place.

    Args:
        values: The file's content before validation, so every scalar is still text.
        version: The `format_version` that it states. A file that a user wrote states none, and is not passed here.
    """
    if version >= 3 or not values.keys() >= _ALWAYS_STORED:
        return
    upgrade_datasets(values.get("datasets") or [])
    for section, added in ADDED_SETTINGS.items():
        if isinstance(stated := values.get(section, {}), dict):
            values[section] = added | stated  # `pretraining` inherits from `training`


def former_defaults(workspace: Path) -> Iterator[tuple[str, str, Any]]:
    """The defaults that held when this workspace was begun, as (section, key, value), if an earlier release began it.

    A study file that relied on them must go on describing the runs that are there.
    """
    stored = [workspace / "study.yaml", *workspace.glob("earlier/study-*.yaml")]
    if not any(path.is_file() and re.match(rb"format_version: [12]\s", path.read_bytes()) for path in stored):
        return
    for section, defaults in (*_FORMER_DEFAULTS.items(), *ADDED_SETTINGS.items()):
        for name in ("training", "pretraining") if section == "training" else (section,):
            yield from ((name, key, value) for key, value in defaults.items())
