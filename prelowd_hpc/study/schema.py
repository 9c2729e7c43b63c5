"""The study file as a whole. `checks` looks for conflicts between its sections."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from prelowd_hpc.config.settings import Conflict, Positive, Settings, as_list, inherit, one_of
from prelowd_hpc.specs.architecture import GROUPS
from prelowd_hpc.specs.method import built_in_configs
from prelowd_hpc.study import sections
from prelowd_hpc.study.datasets import Family, merged
from prelowd_hpc.study.sweep import typed_sweep

FORMAT_VERSION = 2

_Groups = Annotated[
    tuple[Annotated[str, one_of(*GROUPS)], ...],
    BeforeValidator(lambda value: as_list(value or [])),
    AfterValidator(lambda groups: tuple(group for group in GROUPS if group in groups)),
]


class Study(Settings):
    """A resolved study: `extends` and `--set` are applied, `pretraining` is complete, and files are described."""

    name: Annotated[str, Field(min_length=1)] = "study"
    store: str | None = None
    keep_weights: bool = True
    tensorboard: bool = False
    checkpoint_seconds: Positive = 120
    datasets: Annotated[tuple[Family, ...], BeforeValidator(as_list), Field(min_length=1), AfterValidator(merged)]
    data: sections.Data = Field(default_factory=sections.Data)
    source: sections.Source = Field(default_factory=sections.Source)
    target: sections.Target = Field(default_factory=sections.Target)
    model: sections.Model = Field(default_factory=sections.Model)
    training: sections.Training = Field(default_factory=sections.Training)
    pretraining: sections.Training = Field(default_factory=sections.Training)
    split: sections.Splitting = Field(default_factory=sections.Splitting)
    rate: sections.Rates = Field(default_factory=sections.Rates)
    configurations: dict[str, _Groups] = Field(default_factory=dict)
    methods: dict[str, sections.OwnMethod] = Field(default_factory=dict)
    grid: sections.Grid = Field(default_factory=sections.Grid)
    sweep: Annotated[dict[str, tuple[Any, ...]], BeforeValidator(typed_sweep)] = Field(default_factory=dict)
    evaluation: sections.Evaluation = Field(default_factory=sections.Evaluation)

    @model_validator(mode="before")
    @classmethod
    def _complete(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        own = [
            name for key in ("configurations", "methods") if isinstance(values.get(key), dict) for name in values[key]
        ]
        grid = values.get("grid") or {}
        if own and isinstance(grid, dict) and grid.get("configs") is None:
            values = values | {"grid": grid | {"configs": [*sections.PAPERS_CONFIGS, *own]}}
        return inherit(values, "pretraining", "training")

    @model_validator(mode="after")
    def _own_names(self) -> "Study":
        taken = {*built_in_configs(), "PRETRAIN"}
        for key, names in (("configurations", self.configurations), ("methods", self.methods)):
            for name in names:
                if name.upper() in taken or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,29}", name):
                    raise Conflict(
                        f"in {key}, {name!r} is taken or not a plain word.\nUse a new name of letters and digits.",
                        (key, name),
                    )
                taken.add(name.upper())
        return self
