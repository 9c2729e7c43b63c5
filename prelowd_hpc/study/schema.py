"""The study file as a whole. `checks` looks for conflicts between its sections."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from prelowd_hpc.study.configs import BUILT_IN, CONFIGS, GROUPS
from prelowd_hpc.study.datasets import Family, merged
from prelowd_hpc.study.sections import Data, Evaluation, Grid, Model, Source, Splitting, Target, Training
from prelowd_hpc.study.settings import Conflict, Positive, Settings, as_list, inherit, one_of
from prelowd_hpc.study.sweep import typed_sweep

FORMAT_VERSION = 1

_Groups = Annotated[
    tuple[Annotated[str, one_of(*GROUPS)], ...],
    BeforeValidator(lambda value: as_list(value or [])),
    AfterValidator(lambda groups: tuple(group for group in GROUPS if group in groups)),
]


def _own_names(configurations: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    taken = {*BUILT_IN, "PRETRAIN"}
    for name in configurations:
        if name.upper() in taken or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,29}", name):
            raise Conflict(f"{name!r} is taken or not a plain word.\nUse a new name of letters and digits.", (name,))
        taken.add(name.upper())
    return configurations


class Study(Settings):
    """A resolved study: `extends` and `--set` are applied, `pretraining` is complete, and files are described."""

    name: Annotated[str, Field(min_length=1)] = "study"
    store: str | None = None
    keep_weights: bool = True
    checkpoint_seconds: Positive = 120
    datasets: Annotated[tuple[Family, ...], BeforeValidator(as_list), Field(min_length=1), AfterValidator(merged)]
    data: Data = Field(default_factory=Data)
    source: Source = Field(default_factory=Source)
    target: Target = Field(default_factory=Target)
    model: Model = Field(default_factory=Model)
    training: Training = Field(default_factory=Training)
    pretraining: Training = Field(default_factory=Training)
    split: Splitting = Field(default_factory=Splitting)
    configurations: Annotated[dict[str, _Groups], AfterValidator(_own_names)] = Field(default_factory=dict)
    grid: Grid = Field(default_factory=Grid)
    sweep: Annotated[dict[str, tuple[Any, ...]], BeforeValidator(typed_sweep)] = Field(default_factory=dict)
    evaluation: Evaluation = Field(default_factory=Evaluation)

    @model_validator(mode="before")
    @classmethod
    def _complete(cls, values: Any) -> Any:
        if isinstance(values, dict) and isinstance(own := values.get("configurations"), dict):
            grid = values.get("grid") or {}
            if isinstance(grid, dict) and grid.get("configs") is None:
                values = values | {"grid": grid | {"configs": [*CONFIGS, *own]}}
        return inherit(values, "pretraining", "training")
