"""The study file. Every default is the paper's value."""

import math
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter, field_validator, model_validator

from prelowd_hpc.study.configs import CONFIGS, SCRATCH
from prelowd_hpc.study.equations import EQUATIONS
from prelowd_hpc.study.settings import Conflict, Count, Positive, Real, SetOf, Settings, Whole, as_list, inherit, one_of

FORMAT_VERSION = 1
MAX_TASKS = 1_000_000


def _auto_or_switch(value: Any) -> Any:
    if str(value).lower() == "auto":
        return "auto"
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValueError:
        raise ValueError("Valid: auto, true, false.") from None


class Family(Settings):
    """An equation and the coefficients at which it is studied."""

    pde: Annotated[str, one_of(*EQUATIONS)]
    coefficients: SetOf[Real]

    @model_validator(mode="after")
    def _meaningful(self) -> "Family":
        signed = EQUATIONS[self.pde].signed
        for value in self.coefficients:
            if value == 0 or (value < 0 and not signed):
                raise Conflict(
                    f"a coefficient of {self.pde} is {value:g}.\n"
                    f"Use a number {'other than' if signed else 'above'} 0, with a point for decimals.",
                    "coefficients",
                )
        return self


class Data(Settings):
    samples: Count = 10000
    validation: Count = 2000
    snapshots: Annotated[Count, Field(ge=2)] = 21
    dt: Positive = 0.05
    solver_dt: Positive = 0.001
    seed: Whole = 0


class Source(Settings):
    dims: Annotated[Count, Field(le=3)] = 1
    resolution: Annotated[Count, Field(ge=2)] = 1024


class Target(Settings):
    dims: Annotated[Count, Field(le=3)] = 2
    resolution: Annotated[Count, Field(ge=2)] = 64


class Model(Settings):
    kind: Annotated[str, one_of("ffno")] = "ffno"
    width: Count = 128
    modes: Count = 16
    layers: Count = 4
    share_axes: bool = True
    readout: Annotated[str, one_of("residual", "branch")] = "residual"


class Training(Settings):
    iterations: Count = 5000
    batch_size: Count = 64
    learning_rate: Positive = 1e-3
    weight_decay: Annotated[Real, Field(ge=0)] = 0.01
    schedule: Annotated[str, one_of("plateau")] = "plateau"
    patience: Whole = 100
    stop_when_stalled: bool = True
    precision: Annotated[str, one_of("auto", "fp32", "bf16", "fp16")] = "auto"
    compile: Annotated[Literal["auto"] | bool, BeforeValidator(_auto_or_switch)] = "auto"


class Grid(Settings):
    configs: SetOf[Annotated[str, one_of(*CONFIGS)]] = tuple(CONFIGS)
    sample_sizes: SetOf[Count] = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
    seeds: SetOf[Whole] = (0, 1, 2)


class Evaluation(Settings):
    rollout: Count = 5


class Study(Settings):
    """A resolved study: `extends` and `--set` are applied, and `pretraining` is complete."""

    name: Annotated[str, Field(min_length=1)] = "study"
    store: str | None = None
    keep_weights: bool = True
    checkpoint_seconds: Positive = 120
    datasets: Annotated[tuple[Family, ...], BeforeValidator(as_list), Field(min_length=1)]
    data: Data = Field(default_factory=Data)
    source: Source = Field(default_factory=Source)
    target: Target = Field(default_factory=Target)
    model: Model = Field(default_factory=Model)
    training: Training = Field(default_factory=Training)
    pretraining: Training = Field(default_factory=Training)
    grid: Grid = Field(default_factory=Grid)
    evaluation: Evaluation = Field(default_factory=Evaluation)

    @property
    def pretrains(self) -> bool:
        return self.grid.configs != (SCRATCH,)

    @model_validator(mode="before")
    @classmethod
    def _complete_pretraining(cls, values: Any) -> Any:
        return inherit(values, "pretraining", "training")

    @field_validator("datasets")
    @classmethod
    def _one_family_per_equation(cls, families: tuple[Family, ...]) -> tuple[Family, ...]:
        values = {
            pde: [c for family in families if family.pde == pde for c in family.coefficients] for pde in EQUATIONS
        }
        return tuple(Family(pde=pde, coefficients=tuple(given)) for pde, given in values.items() if given)

    @model_validator(mode="after")
    def _consistent(self) -> "Study":
        self._check_grids()
        self._check_sizes()
        steps = self.data.dt / self.data.solver_dt
        stepped = any(EQUATIONS[family.pde].stepped for family in self.datasets)
        if stepped and not (1e-9 < steps < 1e12 and math.isclose(steps, round(steps), rel_tol=1e-9)):
            raise Conflict(
                f"data.solver_dt is {self.data.solver_dt:g}, which does not divide data.dt, {self.data.dt:g}.\n"
                f"Use a whole fraction of it, such as {self.data.dt / 50:g}.",
                "data.solver_dt",
                "data.dt",
            )
        return self

    def _check_grids(self) -> None:
        for side in ("source", "target") if self.pretrains else ("target",):
            points = getattr(self, side).resolution
            if self.model.modes > points // 2 + 1:
                raise Conflict(
                    f"model.modes is {self.model.modes}, but a grid of {points} points holds at most "
                    f"{points // 2 + 1}.\nLower model.modes or raise {side}.resolution.",
                    "model.modes",
                    f"{side}.resolution",
                )
        if self.pretrains and self.source.dims > self.target.dims:
            raise Conflict(
                f"source.dims is {self.source.dims}, above target.dims, {self.target.dims}.\n"
                "Weights only move up in dimension: lower source.dims.",
                "source.dims",
                "target.dims",
            )

    def _check_sizes(self) -> None:
        data, grid = self.data, self.grid
        if grid.sample_sizes[-1] > data.samples - data.validation:
            raise Conflict(
                f"grid.sample_sizes goes up to {grid.sample_sizes[-1]}, but {data.samples} trajectories less "
                f"{data.validation} for validation leave {max(data.samples - data.validation, 0)} to train on.\n"
                "Lower grid.sample_sizes or data.validation, or raise data.samples.",
                "grid.sample_sizes",
                "data.samples",
                "data.validation",
            )
        if self.evaluation.rollout >= data.snapshots:
            raise Conflict(
                f"evaluation.rollout is {self.evaluation.rollout}, but {data.snapshots} snapshots allow at most "
                f"{data.snapshots - 1} steps.\nLower evaluation.rollout or raise data.snapshots.",
                "evaluation.rollout",
                "data.snapshots",
            )
        datasets = sum(len(family.coefficients) for family in self.datasets)
        tasks = datasets * (2 + len(grid.seeds) * (1 + len(grid.configs) * len(grid.sample_sizes)))
        if tasks > MAX_TASKS:
            raise Conflict(
                f"the grid has {tasks:,} tasks, and the limit is {MAX_TASKS:,}.\nSplit it into several studies.", "grid"
            )
