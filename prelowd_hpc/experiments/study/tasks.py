"""The tasks of a study, and their identity.

A task's id ends in a hash of its `settings`: all that can change its numbers, and its inputs' ids. Stored work is found
by that id, so the settings pass through `migrations.task_ids`, which keeps the ids the same from release to release.
"""

import functools
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from prelowd_hpc.experiments.study.files import Files, SavedModel, Start
from prelowd_hpc.migrations import task_ids
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.plugins.architecture import ModelSpec
from prelowd_hpc.plugins.equation import Equation, Range
from prelowd_hpc.plugins.method import GridScaling, MethodConfig
from prelowd_hpc.plugins.metric import Metric
from prelowd_hpc.training.settings import Training

STAGES = ("generate", "pretrain", "finetune")

_NO_COORDINATES = dict.fromkeys(("pde", "coefficient", "config", "samples", "seed", "dataset"))


def short_hash(values: Any) -> str:
    """The first 12 hexadecimal digits of the SHA-256 of these values as JSON."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:12]


_training_settings = functools.lru_cache(maxsize=256)(Training.identity)
_domain_settings = functools.lru_cache(maxsize=256)(Domain.identity)


@functools.lru_cache(maxsize=256)
def _model_settings(model: ModelSpec) -> dict[str, Any]:
    return task_ids.hashed_model(model.identity, model.shared)


@dataclass(frozen=True, eq=False)
class Generation:
    """The task of solving an equation from random initial conditions, to make one dataset.

    Attributes:
        equation: Its solver.
        coefficient: The equation's coefficient, or None if each trajectory draws its own.
        domain: The grid, boundary conditions and channels. The last channels hold the parameters that are drawn.
        samples: The number of trajectories.
        snapshots: Those of each trajectory, `dt` apart in time.
        solver_dt: The solver's time step, or None if it has none.
        seed: For the initial conditions and the drawn parameters.
        refinement: How many times finer than the stored grid a spectral solver works.
        lines_of: If set, the initial conditions are lines cut from random fields of this dimension.
        parameters: The equation's other parameters, each a value or a range to draw from.
        for_test: Whether it is a test set, which has random numbers of its own.
        plane_waves: If set, the lines are the profiles of plane waves: `isotropic` ones serve for every direction, and
            `directed` ones are each solved for a direction of their own.
    """

    equation: Equation
    coefficient: float | None
    domain: Domain
    samples: int
    snapshots: int
    dt: float
    solver_dt: float | None
    seed: int
    refinement: int | None = None
    lines_of: int | None = None
    parameters: dict[str, float | Range] = field(default_factory=dict)
    for_test: bool = False
    plane_waves: Literal["isotropic", "directed"] | None = None

    stage = "generate"
    inputs = ()

    @cached_property
    def settings(self) -> dict[str, Any]:
        settings = {
            "pde": self.pde,
            "coefficient": self.coefficient,
            "dims": self.dims,
            "resolution": self.grid[0],
            "samples": self.samples,
            "snapshots": self.snapshots,
            "dt": self.dt,
            "solver_dt": self.solver_dt,
            "seed": self.seed,
            "refinement": self.refinement,
            "lines_of": self.lines_of,
            "solver": self.equation.digest and self.equation.code.code,
            "channels": self.channels,
            "domain": self.domain.identity(),
            "parameters": self.parameters,
            "drawn": list(self.domain.parameters),
            "for_test": self.for_test,
            "plane_waves": self.plane_waves,
        }
        return task_ids.hashed_generation(settings)

    @property
    def pde(self) -> str:
        return self.equation.name

    @cached_property
    def name(self) -> str:
        return self.pde if self.coefficient is None else f"{self.pde}-{self.coefficient:g}"

    @cached_property
    def id(self) -> str:
        return f"{self.name}{'-test' * self.for_test}-{self.dims}d-{short_hash(self.settings)}"

    @property
    def dims(self) -> int:
        return self.domain.dims

    @property
    def grid(self) -> tuple[int, ...]:
        return self.domain.grid

    @property
    def channels(self) -> int:
        return len(self.domain.channels)

    @property
    def coordinates(self) -> dict[str, Any]:
        return _NO_COORDINATES | {"pde": self.pde, "coefficient": self.coefficient, "dataset": self.name}


class DataImport:
    """The task of copying the user's files into one dataset, one after another.

    Its id depends on their values, and not on their names or paths.
    """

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


DataTask = Generation | DataImport


class WaveSource(NamedTuple):
    """The lines that a run trains on as plane waves of its target."""

    data: DataTask
    domain: Domain
    lengths: tuple[float, ...]  # the length of each of the target's axes, divided by that of a line

    def settings(self, target: Domain) -> dict[str, Any]:
        lines = {"data": self.data.id, "domain": self.domain.identity()}
        return lines | {"channels": target.indices(self.domain.channels), "lengths": list(self.lengths)}


@dataclass(frozen=True, eq=False)
class ModelImport:
    """The task of copying a saved model into the workspace, in place of a pretraining.

    Attributes:
        file: The model's file.
        model: The study's architecture, which it must match.
        domain: The model's domain with the target's names for its channels, if its file states one. It is not hashed.
    """

    file: SavedModel
    model: ModelSpec
    domain: Domain | None

    stage = "pretrain"
    inputs = ()
    coordinates = _NO_COORDINATES

    @property
    def settings(self) -> dict[str, Any]:
        return {"adopted": self.file.sha256, "model": _model_settings(self.model)}

    @cached_property
    def id(self) -> str:
        return f"saved-model-{short_hash(self.settings)}"


@dataclass(frozen=True, eq=False)
class EvalSpec:
    """How a trained model is scored on a validation or test set. It is not part of a run's id.

    Attributes:
        data: The dataset.
        rows: The indices of the trajectories to score on.
        rollout: The number of autoregressive steps.
        metrics: What to measure.
        required: The keys of the metrics that a stored result must have, or the model is scored again.
        from_first: Whether rollouts start from the first snapshot alone.
        is_test: Whether this is the test set.
        stride: Predictions start from every n-th snapshot. The offset cycles from trajectory to trajectory.
    """

    data: DataTask
    rows: range
    rollout: int
    metrics: tuple[Metric, ...]
    required: frozenset[str] = frozenset()
    from_first: bool = False
    is_test: bool = False
    stride: int = 1

    def key(self, length: int) -> str:
        """The key in a result's `errors` for rollouts of `length` steps, such as "5" or "5 from first"."""
        test = f" test {short_hash([self.data.id, self.rows.start, self.rows.stop])}" if self.is_test else ""
        return f"{length}{' from first' if self.from_first and length > 1 else ''}{test}"

    def is_in(self, errors: Mapping[str, Any]) -> bool:
        """Whether a result's `errors` already hold this evaluation. Those of stride 1 serve for any stride."""
        if (entry := errors.get(self.key(self.rollout))) is None:
            return False
        return entry.get("stride", 1) in (1, self.stride) and self.required <= set(entry["scored_with"])


@dataclass(frozen=True, eq=False)
class Run:
    """The task of training one model and scoring it: a pretraining or a fine-tuning.

    Attributes:
        data: The dataset that it trains on, whose first trajectories are the validation set.
        domain: That data's grid, boundary conditions and channels.
        model: The architecture and its options.
        training: The optimiser's settings.
        config: The method, such as C1.
        samples: The number of trajectories that it trains on.
        seed: For the initial weights, the choice of samples and their order.
        parent: The pretraining that it starts from, if any.
        eval_specs: How it is scored: on the validation set, then on the test set if there is one.
        stage: `pretrain` or `finetune`.
        fold: Under leave-one-out, the index of the one validation trajectory.
        labels: Its dataset's name and its swept values, for the tables. They are not hashed.
        others: Further parents, where an equation's terms are learned apart.
        grid_scalings: For a method with its own pretraining, each parent's grid and time step against the data's.
        waves: Lines to train on as plane waves. A pretraining with these has the target's domain, and no samples.
        start: The initial condition of a forecast to write. It is not hashed, so another needs no new model.
    """

    data: DataTask
    domain: Domain
    model: ModelSpec
    training: Training
    config: MethodConfig
    samples: int
    seed: int
    parent: "Run | ModelImport | None"
    eval_specs: tuple[EvalSpec, ...]
    stage: str = "finetune"
    fold: int | None = None
    labels: dict[str, Any] = field(default_factory=dict)
    others: tuple["Run", ...] = ()
    grid_scalings: tuple[GridScaling, ...] = ()
    waves: WaveSource | None = None
    start: Start | None = None

    @property
    def forecast_key(self) -> str | None:
        """What its result.json says once the forecast from `start` is written."""
        return short_hash([self.start.sha256, self.start.steps, self.start.options]) if self.start else None

    @property
    def parents(self) -> tuple["Run | ModelImport", ...]:
        return (self.parent, *self.others) if self.parent else ()

    @property
    def held_out(self) -> range:
        """The indices of the validation trajectories in `data`."""
        return self.eval_specs[0].rows

    @property
    def rollout(self) -> int:
        return self.eval_specs[0].rollout

    @property
    def reserved(self) -> int:
        """How many trajectories at the end of `data` are the test set."""
        return sum(len(eval_spec.rows) for eval_spec in self.eval_specs[1:] if eval_spec.data is self.data)

    @property
    def settings(self) -> dict[str, Any]:
        config, parent = self.config, self.parent
        order = self.domain.indices(parent.domain.channels) if parent and parent.domain else None
        settings = {
            "data": self.data.id,
            "validation": len(self.held_out),
            "model": _model_settings(self.model) if config.method.traits.architecture else config.name,
            "training": _training_settings(self.training) if config.variant.steps else None,
            "samples": self.samples,
            "seed": self.seed,
            "parent": parent.id if parent else None,
            **config.identity,
            "domain": _domain_settings(self.domain),
            "source_channels": None if order == list(range(self.data.channels)) else order,
            "reserved": self.reserved,
            "others": [[other.id, self.domain.indices(other.domain.channels)] for other in self.others],
            "fits": self.grid_scalings,
            "fold": self.fold,
            "waves": self.waves and self.waves.settings(self.domain),
        }
        return task_ids.hashed_run(settings, uses_vectors=self._uses_vectors)

    @property
    def _uses_vectors(self) -> bool:
        """Whether the run treats a vector's components unlike scalars. A user's plugin is taken to do so."""
        model, method, training = self.model, self.config.method, self.training
        scales_fields = model.scale == "channels" or model.predicts == "change" or model.conserve
        scales_fields |= training.loss in ("channels", "rmse") or training.relative_noise > 0 or training.select
        return bool(scales_fields or self.waves or method.traits.vectors or method.digest or model.architecture.digest)

    @cached_property
    def id(self) -> str:
        role = f"{self.config.name}-n{self.samples}" if self.stage == "finetune" else self.stage
        fold = "" if self.fold is None else f"-fold{self.fold}"
        return f"{self.data.name}-{role}-s{self.seed}{fold}-{short_hash(self.settings)}"

    @cached_property
    def datasets(self) -> tuple[DataTask, ...]:
        return tuple(dict.fromkeys(eval_spec.data for eval_spec in self.eval_specs))

    @property
    def inputs(self) -> tuple["Task", ...]:
        return (*self.datasets, *([self.waves.data] if self.waves else []), *self.parents)

    @property
    def coordinates(self) -> dict[str, Any]:
        """Its place in the study's grid: the columns of the tables, and the keys of `--only`."""
        name = self.config.name if self.stage == "finetune" else None
        place = {"config": name, "samples": self.samples, "seed": self.seed}
        return self.data.coordinates | place | self.labels | ({} if self.fold is None else {"fold": self.fold})


Task = DataTask | ModelImport | Run
