"""The tasks of a study, and their identity.

A task's id ends in a hash of `settings`: all that can change its numbers, and its inputs' ids. Stored work is found by
that id, so `settings` is a format. A setting added later may enter it only when it departs from the earlier behaviour.
"""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from prelowd_hpc.study.configs import LEAST_SQUARES, SPLIT
from prelowd_hpc.study.datasets import Files, SavedModel
from prelowd_hpc.study.sections import Model, Splitting, Training

STAGES = ("generate", "pretrain", "finetune")

_NO_COORDINATES = dict.fromkeys(("pde", "coefficient", "config", "samples", "seed", "dataset"))
_HASHED_UNLESS = {"scale": "none", "refinement": None, "lines_of": None, "solver": None, "fold": None, "split": None}


def short_hash(values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]


def _departures(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in _HASHED_UNLESS or _HASHED_UNLESS[key] != value}


@lru_cache(maxsize=256)
def _hashed(section: Model | Training) -> dict[str, Any]:
    return _departures(section.model_dump(exclude={"compile"}))


@dataclass(frozen=True, eq=False)
class Generation:
    """One dataset: an equation at one coefficient on one grid."""

    pde: str
    coefficient: float
    dims: int
    resolution: int
    samples: int
    snapshots: int
    dt: float
    solver_dt: float | None
    seed: int
    refinement: int | None = None
    lines_of: int | None = None  # the initial conditions are lines cut from fields of this dimension
    solver: str | None = None  # the code of a user's equation

    stage = "generate"
    channels = 1
    inputs = ()

    @cached_property
    def settings(self) -> dict[str, Any]:
        return _departures(asdict(self))

    @cached_property
    def name(self) -> str:
        return f"{self.pde}-{self.coefficient:g}"

    @cached_property
    def id(self) -> str:
        return f"{self.name}-{self.dims}d-{short_hash(self.settings)}"

    @property
    def grid(self) -> tuple[int, ...]:
        return (self.resolution,) * self.dims

    @property
    def coordinates(self) -> dict[str, Any]:
        return _NO_COORDINATES | {"pde": self.pde, "coefficient": self.coefficient, "dataset": self.name}


class Import:
    """One dataset made of the user's files, one after another. Its id follows their values, and no name or path."""

    stage = "generate"
    inputs = ()
    coordinates = _NO_COORDINATES

    def __init__(self, *parts: Files) -> None:
        self.parts = parts
        self.samples = sum(part.known.shape[0] for part in parts)
        self.snapshots, self.channels = parts[0].known.shape[1:3]
        self.grid = parts[0].known.shape[3:]
        self.dims = len(self.grid)
        self.settings = {"imported": [part.known.sha256 for part in parts]}
        self.name = f"imported-{parts[-1].known.sha256[:4]}"
        self.id = f"{self.name}-{self.dims}d-{short_hash(self.settings)}"


Data = Generation | Import


@dataclass(frozen=True, eq=False)
class Adoption:
    """Copying a saved model into the workspace, in place of a pretraining."""

    file: SavedModel
    model: Model

    stage = "pretrain"
    inputs = ()
    coordinates = _NO_COORDINATES

    @property
    def settings(self) -> dict[str, Any]:
        return {"adopted": self.file.sha256, "model": _hashed(self.model)}

    @cached_property
    def id(self) -> str:
        return f"saved-model-{short_hash(self.settings)}"


@dataclass(frozen=True, eq=False)
class Run:
    """One training with its evaluation. A pretraining has no `config`."""

    data: Data
    validation: int
    model: Model
    training: Training
    config: str | None
    trainable: tuple[str, ...]
    samples: int
    seed: int
    parent: "Run | Adoption | None"
    rollout: int  # not in the hash: another rollout scores the saved model again
    split: Splitting | None = None
    fold: int | None = None  # the one trajectory that is held out, in place of the first ones
    labels: dict[str, Any] = field(default_factory=dict)  # not in the hash: its dataset's name and swept values

    @property
    def stage(self) -> str:
        return "finetune" if self.config else "pretrain"

    @property
    def held_out(self) -> range:
        return range(self.fold or 0, (self.fold or 0) + self.validation)

    @property
    def takes_steps(self) -> bool:
        return self.config not in (SPLIT, LEAST_SQUARES)

    @property
    def settings(self) -> dict[str, Any]:
        settings = {
            "data": self.data.id,
            "validation": self.validation,
            "model": LEAST_SQUARES if self.config == LEAST_SQUARES else _hashed(self.model),
            "training": _hashed(self.training) if self.takes_steps else None,
            "trainable": list(self.trainable),
            "samples": self.samples,
            "seed": self.seed,
            "parent": self.parent.id if self.parent else None,
            "split": self.split.model_dump() if self.split else None,
            "fold": self.fold,
        }
        return _departures(settings)

    @cached_property
    def id(self) -> str:
        role = f"{self.config}-n{self.samples}" if self.config else "pretrain"
        fold = "" if self.fold is None else f"-fold{self.fold}"
        return f"{self.data.name}-{role}-s{self.seed}{fold}-{short_hash(self.settings)}"

    @property
    def inputs(self) -> tuple["Task", ...]:
        return (self.data, self.parent) if self.parent else (self.data,)

    @property
    def coordinates(self) -> dict[str, Any]:
        place = {"config": self.config, "samples": self.samples, "seed": self.seed}
        return self.data.coordinates | place | self.labels | ({} if self.fold is None else {"fold": self.fold})


Task = Data | Adoption | Run
