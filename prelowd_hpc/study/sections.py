"""The sections of a study file. Every default is the paper's value."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, model_validator

from prelowd_hpc.config.settings import (
    Count,
    Hashed,
    Options,
    Positive,
    Real,
    SetOf,
    Settings,
    Whole,
    as_list,
    nearest,
    one_of,
)
from prelowd_hpc.specs.architecture import PREDICTIONS, SCALES, Architecture
from prelowd_hpc.specs.code import Code
from prelowd_hpc.specs.method import built_in_configs
from prelowd_hpc.specs.metric import Metric

PAPERS_CONFIGS = tuple(f"C{number}" for number in range(9))
LOSSES = ("relative", "channels", "mse", "mae")

NotNegative = Annotated[Real, Field(ge=0)]


def _auto_or_switch(value: Any) -> Any:
    if str(value).lower() == "auto":
        return "auto"
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValueError:
        raise ValueError("Valid: auto, true, false.") from None


def _auto_or_count(value: Any) -> Any:
    try:
        return "auto" if str(value).lower() == "auto" else TypeAdapter(Count).validate_python(value)
    except ValueError:
        raise ValueError("Give auto, or a whole number of at least 1.") from None


def _config_name(word: str) -> str:
    return word.strip().upper() if word.strip().upper() in built_in_configs() else word.strip()


def _kind(word: str) -> str:
    return word.strip().lower() if word.strip().lower() in Architecture.built_in() else word.strip()


def _metric(value: Any) -> str | Code:
    if not isinstance(value, str) or value.endswith(".py"):
        return Code.model_validate(value)
    if (name := value.strip().lower()) not in Metric.built_in():
        raise ValueError(f"{nearest(name, Metric.built_in())} Your own metric is the path of a .py file.")
    return name


class Data(Settings):
    samples: Count = 10000
    validation: Count = 2000
    test: Whole = 0
    snapshots: Annotated[Count, Field(ge=2)] = 21
    dt: Positive = 0.05
    solver_dt: Positive = 0.001
    refinement: Annotated[Count, Field(le=64)] = 3
    seed: Whole = 0


class Source(Settings):
    dims: Annotated[Count, Field(le=3)] = 1
    resolution: Annotated[Count, Field(ge=2)] = 1024
    initial: Annotated[str, one_of("standard", "lines")] = "standard"
    components: Annotated[str, one_of("all", "along")] = "all"
    coefficient: Real | None = None
    samples: Count | None = None


class Target(Settings):
    dims: Annotated[Count, Field(le=3)] = 2
    resolution: Annotated[Count, Field(ge=2)] = 64


class Model(Settings):
    kind: Annotated[str, AfterValidator(_kind)] = "ffno"
    file: Code | None = None
    options: Options = Field(default_factory=dict)
    width: Count = 128
    modes: Count = 16
    layers: Count = 4
    share_axes: bool = True
    readout: Annotated[str, one_of("residual", "branch")] = "residual"
    scale: Annotated[str, one_of(*SCALES)] = "none"
    predicts: Annotated[str, one_of(*PREDICTIONS)] = "state"

    @model_validator(mode="before")
    @classmethod
    def _named_after_its_file(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("file") and not values.get("kind"):
            return values | {"kind": Path(Code.model_validate(values["file"]).path).stem}
        return values


class Training(Settings):
    iterations: Count = 5000
    batch_size: Count = 64
    learning_rate: Positive = 1e-3
    weight_decay: NotNegative = 0.01
    schedule: Annotated[str, one_of("plateau", "one-cycle")] = "plateau"
    patience: Whole = 100
    stop_when_stalled: bool = True
    precision: Annotated[str, one_of("auto", "fp32", "bf16", "fp16")] = "auto"
    compile: Annotated[Literal["auto"] | bool, BeforeValidator(_auto_or_switch), Hashed.NEVER] = "auto"
    loss: Annotated[str, one_of(*LOSSES), Hashed.UNLESS_DEFAULT] = "relative"
    unroll: Annotated[Count, Hashed.UNLESS_DEFAULT] = 1
    noise: Annotated[NotNegative, Hashed.UNLESS_DEFAULT] = 0.0
    clip: Annotated[NotNegative, Hashed.UNLESS_DEFAULT] = 0.0


class Splitting(Settings):
    average_orders: bool = True
    correction_width: Whole = 16
    tune_source: bool = False


class Rates(Settings):
    degree: Annotated[Count, Field(le=5)] = 3
    width: Whole = 32
    substeps: Annotated[Literal["auto"] | Count, BeforeValidator(_auto_or_count)] = "auto"
    mirror: Annotated[Literal["auto"] | bool, BeforeValidator(_auto_or_switch)] = "auto"
    conserve: bool = True
    effort: Positive = 1.0
    cross_width: Whole = 16


class OwnMethod(Settings):
    short_form = "file"

    file: Code
    options: Options = Field(default_factory=dict)


class Grid(Settings):
    configs: SetOf[Annotated[str, AfterValidator(_config_name)]] = PAPERS_CONFIGS
    sample_sizes: SetOf[Count] = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
    seeds: SetOf[Whole] = (0, 1, 2)


class Evaluation(Settings):
    rollout: Count = 5
    starts: Annotated[str, one_of("all", "first")] = "all"
    stride: Count = 1
    metrics: Annotated[tuple[Annotated[str | Code, BeforeValidator(_metric)], ...], BeforeValidator(as_list)] = ()
    useful_below: Positive = 0.3
