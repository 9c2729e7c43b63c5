"""The sections of a study file. Every default is the paper's value."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter

from prelowd_hpc.study.configs import BUILT_IN, CONFIGS
from prelowd_hpc.study.settings import Count, Positive, Real, SetOf, Settings, Whole, one_of

READOUTS = ("residual", "branch")
SCALES = ("none", "rms", "channels")


def _auto_or_switch(value: Any) -> Any:
    if str(value).lower() == "auto":
        return "auto"
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValueError:
        raise ValueError("Valid: auto, true, false.") from None


def _config_name(word: str) -> str:
    return word.strip().upper() if word.strip().upper() in BUILT_IN else word.strip()


class Data(Settings):
    samples: Count = 10000
    validation: Count = 2000
    snapshots: Annotated[Count, Field(ge=2)] = 21
    dt: Positive = 0.05
    solver_dt: Positive = 0.001
    refinement: Annotated[Count, Field(le=64)] = 3
    seed: Whole = 0


class Source(Settings):
    dims: Annotated[Count, Field(le=3)] = 1
    resolution: Annotated[Count, Field(ge=2)] = 1024
    initial: Annotated[str, one_of("standard", "lines")] = "standard"
    coefficient: Real | None = None
    samples: Count | None = None


class Target(Settings):
    dims: Annotated[Count, Field(le=3)] = 2
    resolution: Annotated[Count, Field(ge=2)] = 64


class Model(Settings):
    kind: Annotated[str, one_of("ffno", "fno")] = "ffno"
    width: Count = 128
    modes: Count = 16
    layers: Count = 4
    share_axes: bool = True
    readout: Annotated[str, one_of(*READOUTS)] = "residual"
    scale: Annotated[str, one_of(*SCALES)] = "none"


class Training(Settings):
    iterations: Count = 5000
    batch_size: Count = 64
    learning_rate: Positive = 1e-3
    weight_decay: Annotated[Real, Field(ge=0)] = 0.01
    schedule: Annotated[str, one_of("plateau", "one-cycle")] = "plateau"
    patience: Whole = 100
    stop_when_stalled: bool = True
    precision: Annotated[str, one_of("auto", "fp32", "bf16", "fp16")] = "auto"
    compile: Annotated[Literal["auto"] | bool, BeforeValidator(_auto_or_switch)] = "auto"


class Splitting(Settings):
    average_orders: bool = True
    correction_width: Whole = 16
    tune_source: bool = False


class Grid(Settings):
    configs: SetOf[Annotated[str, AfterValidator(_config_name)]] = tuple(CONFIGS)
    sample_sizes: SetOf[Count] = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
    seeds: SetOf[Whole] = (0, 1, 2)


class Evaluation(Settings):
    rollout: Count = 5
