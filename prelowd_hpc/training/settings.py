"""The settings of a model and of its training. They are sections of a study, and keyword arguments in Python."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, model_validator

from prelowd_hpc.plugins.architecture import PREDICTIONS, SCALES, Architecture
from prelowd_hpc.plugins.code import Code
from prelowd_hpc.settings.validation import Count, Hashed, Options, Positive, Real, Settings, Whole, one_of

LOSSES = ("relative", "channels", "rmse", "mse", "mae")
LINES_PER_SAMPLE = 4  # in a batch that has both samples and plane waves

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


def _kind(word: str) -> str:
    return word.strip().lower() if word.strip().lower() in Architecture.built_in() else word.strip()


class Model(Settings):
    """The architecture and its size."""

    kind: Annotated[str, AfterValidator(_kind)] = "ffno"
    file: Code | None = None
    options: Options = Field(default_factory=dict)
    width: Count = 32
    modes: Count = 16
    layers: Count = 3
    share_axes: bool = False
    readout: Annotated[str, one_of("residual", "branch")] = "residual"
    scale: Annotated[str, one_of(*SCALES)] = "channels"
    predicts: Annotated[str, one_of(*PREDICTIONS)] = "change"
    conserve: bool = True

    @model_validator(mode="before")
    @classmethod
    def _named_after_its_file(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("file") and not values.get("kind"):
            return values | {"kind": Path(Code.model_validate(values["file"]).path).stem}
        return values


class Training(Settings):
    """The optimiser, its schedule and the loss."""

    iterations: Count = 1000
    batch_size: Count = 4
    learning_rate: Positive = 3e-3
    weight_decay: NotNegative = 0.01
    schedule: Annotated[str, one_of("plateau", "one-cycle")] = "one-cycle"
    patience: Whole = 100
    stop_when_stalled: bool = True
    precision: Annotated[str, one_of("auto", "fp32", "bf16", "fp16")] = "auto"
    compile: Annotated[Literal["auto"] | bool, BeforeValidator(_auto_or_switch), Hashed.NEVER] = "auto"
    loss: Annotated[str, one_of(*LOSSES)] = "rmse"
    unroll: Count = 1
    noise: NotNegative = 0.0
    relative_noise: NotNegative = 0.3
    clip: NotNegative = 0.0
    select: bool = True


class Pretraining(Training):
    """The same for lines and plane waves, whose steps are cheap."""

    iterations: Count = 8000
    batch_size: Count = 32
    relative_noise: NotNegative = 0.1


# What `recipe` puts in place of the defaults. `training` stands for `pretraining` too.
RECIPES: dict[str, dict[str, dict[str, Any]]] = {
    "default": {},
    "paper": {
        "model": {
            "width": 128,
            "layers": 4,
            "share_axes": True,
            "scale": "none",
            "predicts": "state",
            "conserve": False,
        },
        "training": {
            "iterations": 5000,
            "batch_size": 64,
            "learning_rate": 1e-3,
            "schedule": "plateau",
            "loss": "relative",
            "relative_noise": 0.0,
            "select": False,
        },
    },
}


class Splitting(Settings):
    """The options of S0 and S1."""

    average_orders: bool = True
    correction_width: Whole = 16
    tune_source: bool = False


class Rates(Settings):
    """The options of R0 and R1."""

    degree: Annotated[Count, Field(le=5)] = 3
    width: Whole = 32
    substeps: Annotated[Literal["auto"] | Count, BeforeValidator(_auto_or_count)] = "auto"
    mirror: Annotated[Literal["auto"] | bool, BeforeValidator(_auto_or_switch)] = "auto"
    conserve: bool = True
    effort: Positive = 1.0
    cross_width: Whole = 16
    terms: Annotated[list[str], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)] = Field(
        default_factory=list
    )
    lift: Annotated[str, one_of("isotropic", "axes")] = "isotropic"
