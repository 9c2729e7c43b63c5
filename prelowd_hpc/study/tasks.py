"""The tasks of a study, and their identity.

A task's id ends in a hash of `settings`: all that can change its numbers, and its inputs' ids. Stored work is found by
that id, so `settings` is a format. A setting added later may enter it only when it departs from the earlier behaviour.
"""

import hashlib
import json
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache
from typing import Any

from prelowd_hpc.study.configs import CONFIGS, GROUPS, SCRATCH
from prelowd_hpc.study.equations import EQUATIONS
from prelowd_hpc.study.schema import Model, Source, Study, Target, Training

STAGES = ("generate", "pretrain", "finetune")


def short_hash(values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]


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

    stage = "generate"
    channels = 1

    @cached_property
    def settings(self) -> dict[str, Any]:
        return asdict(self)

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
    def inputs(self) -> tuple["Task", ...]:
        return ()

    @property
    def coordinates(self) -> dict[str, Any]:
        return {"pde": self.pde, "coefficient": self.coefficient, "config": None, "samples": None, "seed": None}


@dataclass(frozen=True, eq=False)
class Run:
    """One training with its evaluation. A pretraining has no `config`."""

    data: Generation
    validation: int
    model: Model
    training: Training
    config: str | None
    trainable: tuple[str, ...]
    samples: int
    seed: int
    parent: "Run | None"
    rollout: int  # not in the hash: another rollout scores the saved model again

    @property
    def stage(self) -> str:
        return "finetune" if self.config else "pretrain"

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "data": self.data.id,
            "validation": self.validation,
            "model": _hashed(self.model),
            "training": _hashed(self.training),
            "trainable": list(self.trainable),
            "samples": self.samples,
            "seed": self.seed,
            "parent": self.parent.id if self.parent else None,
        }

    @cached_property
    def id(self) -> str:
        role = f"{self.config}-n{self.samples}" if self.config else "pretrain"
        return f"{self.data.name}-{role}-s{self.seed}-{short_hash(self.settings)}"

    @property
    def inputs(self) -> tuple["Task", ...]:
        return (self.data, self.parent) if self.parent else (self.data,)

    @property
    def coordinates(self) -> dict[str, Any]:
        return self.data.coordinates | {"config": self.config, "samples": self.samples, "seed": self.seed}


Task = Generation | Run


@lru_cache(maxsize=256)
def _hashed(section: Model | Training) -> dict[str, Any]:
    return section.model_dump(exclude={"compile"})


def expand(study: Study) -> list[Task]:
    """All tasks, each after its inputs. Neighbours share data and frozen weights, so that packs reuse compiled code."""
    datasets: list[Task] = []
    pretrainings: dict[str, Task] = {}
    finetunings: list[Task] = []
    for family in study.datasets:
        for coefficient in family.coefficients:
            parents: dict[int, Run] = {}
            target = _dataset(study, family.pde, coefficient, study.target)
            if study.pretrains:
                source = _dataset(study, family.pde, coefficient, study.source)
                parents = {seed: _pretraining(study, source, seed) for seed in study.grid.seeds}
                datasets += [source] if source.id != target.id else []
            datasets.append(target)
            pretrainings |= {parent.id: parent for parent in parents.values()}
            finetunings += _finetunings(study, target, parents)
    return [*datasets, *pretrainings.values(), *finetunings]


def _dataset(study: Study, pde: str, coefficient: float, side: Source | Target) -> Generation:
    data = study.data
    solver_dt = data.solver_dt if EQUATIONS[pde].stepped else None
    return Generation(
        pde, coefficient, side.dims, side.resolution, data.samples, data.snapshots, data.dt, solver_dt, data.seed
    )


def _pretraining(study: Study, source: Generation, seed: int) -> Run:
    return Run(
        data=source,
        validation=study.data.validation,
        model=study.model,
        training=study.pretraining,
        config=None,
        trainable=GROUPS,
        samples=study.data.samples - study.data.validation,
        seed=seed,
        parent=None,
        rollout=1,
    )


def _finetunings(study: Study, target: Generation, parents: dict[int, Run]) -> list[Run]:
    return [
        Run(
            data=target,
            validation=study.data.validation,
            model=study.model,
            training=study.training,
            config=config,
            trainable=CONFIGS[config],
            samples=samples,
            seed=seed,
            parent=None if config == SCRATCH else parents[seed],
            rollout=study.evaluation.rollout,
        )
        for config in study.grid.configs
        for seed in study.grid.seeds
        for samples in study.grid.sample_sizes
    ]
