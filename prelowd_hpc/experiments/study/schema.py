"""The sections and keys of a study file, which docs/reference/studies.md describes. `checks` looks for conflicts."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator

from prelowd_hpc.experiments.study.datasets import DatasetConfig, merged
from prelowd_hpc.plugins.architecture import GROUPS
from prelowd_hpc.plugins.code import Code
from prelowd_hpc.plugins.method import built_in_configs
from prelowd_hpc.plugins.metric import Metric
from prelowd_hpc.settings.validation import (
    Count,
    Hashed,
    Options,
    Positive,
    Real,
    SetOf,
    Settings,
    SettingsConflict,
    Whole,
    advice,
    as_list,
    as_typed,
    did_you_mean,
    filled_list,
    inherit,
    one_of,
)
from prelowd_hpc.training.settings import RECIPES, Model, Pretraining, Rates, Splitting, Training

PAPERS_CONFIGS = tuple(f"C{number}" for number in range(9))


def _config_name(word: str) -> str:
    return word.strip().upper() if word.strip().upper() in built_in_configs() else word.strip()


def _metric(value: Any) -> str | Code:
    if not isinstance(value, str) or value.endswith(".py"):
        return Code.model_validate(value)
    if (name := value.strip().lower()) not in Metric.built_in():
        raise ValueError(f"{did_you_mean(name, Metric.built_in())} Your own metric is the path of a .py file.")
    return name


class Data(Settings):
    """The number of trajectories and the times of a generated dataset."""

    samples: Count = 10000
    validation: Count = 2000
    test: Whole = 0
    snapshots: Annotated[Count, Field(ge=2)] = 21
    dt: Positive = 0.05
    solver_dt: Positive = 0.001
    refinement: Annotated[Count, Field(le=64)] = 3
    seed: Whole = 0


class Source(Settings):
    """The generated data that models are pretrained on."""

    dims: Annotated[Count, Field(le=3)] = 1
    resolution: Annotated[Count, Field(ge=2)] = 1024
    initial: Annotated[str, one_of("standard", "lines")] = "standard"
    components: Annotated[str, one_of("all", "along")] = "all"
    directions: Annotated[str, one_of("axis", "all")] = "axis"
    coefficient: Real | None = None
    samples: Count | None = None


class Target(Settings):
    """The grid of the generated data that models are fine-tuned and scored on."""

    dims: Annotated[Count, Field(le=3)] = 2
    resolution: Annotated[Count, Field(ge=2)] = 64


class OwnMethod(Settings):
    """An entry of `methods`: a user's plugin, with the options of its `prepare`."""

    short_form = "file"

    file: Code
    options: Options = Field(default_factory=dict)


class RunGrid(Settings):
    """The runs of each dataset: one for every configuration, number of target samples and seed."""

    configs: SetOf[Annotated[str, AfterValidator(_config_name)]] = PAPERS_CONFIGS
    sample_sizes: SetOf[Whole] = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)
    seeds: SetOf[Whole] = (0, 1, 2)


class Evaluation(Settings):
    """How trained models are scored. Changing it trains nothing again."""

    rollout: Count = 5
    starts: Annotated[str, one_of("all", "first")] = "all"
    stride: Count = 1
    metrics: Annotated[tuple[Annotated[str | Code, BeforeValidator(_metric)], ...], BeforeValidator(as_list)] = ()
    useful_below: Positive = 0.3


T = TypeVar("T")

_SECTIONS: dict[str, type[Settings]] = {
    "model": Model,
    "training": Training,
    "pretraining": Pretraining,
    "source": Source,
    "split": Splitting,
    "rate": Rates,
}
_OPTION = re.compile(r"(model|methods\.[^.]+)\.options\.[^.]+")


def typed_sweep(values: Any) -> dict[str, tuple[Any, ...]]:
    """Validate the `sweep` section, written with dotted keys or with nested sections.

    Returns:
        The values for each dotted key, converted to that setting's type. Keys and values are sorted.
    """
    if not isinstance(values, dict):
        raise ValueError("It is a section: give it keys, as in {model.width: [32, 64]}.")
    valid = [
        f"{name}.{key}"
        for name, section in _SECTIONS.items()
        for key, field in section.model_fields.items()
        if Hashed.NEVER not in field.metadata and key not in ("file", "options")
    ]
    sweep = {}
    for place, listed in _entries(values, ()):
        if (key := ".".join(place)) not in valid and not _OPTION.fullmatch(key):
            raise SettingsConflict(
                f"{key!r} cannot be swept.\n{did_you_mean(key, [*valid, 'model.options.NAME'])}", place
            )
        if listed is not None:
            sweep[key] = _typed(key, listed, place)
    return dict(sorted(sweep.items()))


def with_value(settings: T, key: str, value: Any) -> T:
    """A copy of the settings in which the dotted `key` has this value. It is not validated."""
    name, _, rest = key.partition(".")
    if isinstance(settings, Settings):
        return settings.model_copy(update={name: with_value(getattr(settings, name), rest, value) if rest else value})
    assert isinstance(settings, dict)
    return settings | {name: with_value(settings[name], rest, value) if rest else value}  # type: ignore[return-value]


def _entries(values: dict[str, Any], place: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, given in values.items():
        yield from _entries(given, (*place, key)) if isinstance(given, dict) else [((*place, key), given)]


def _typed(key: str, listed: Any, place: tuple[str, ...]) -> tuple[Any, ...]:
    try:
        typed = {_value(key, value) for value in filled_list(listed)}
    except ValidationError as errors:
        error = errors.errors()[0]
        raise SettingsConflict(f"{key} has the value {str(error['input'])[:80]!r}.\n{advice(error)}", place) from None
    except ValueError as error:
        raise SettingsConflict(f"{key} is {str(listed)[:80]!r}.\n{error}", place) from None
    if None in typed:
        raise SettingsConflict(f"{key} has an empty value.\nRemove it.", place)
    if len({isinstance(value, str) for value in typed}) > 1:
        raise SettingsConflict(f"{key} has both numbers and words.\nSweep one kind at a time.", place)
    return tuple(sorted(typed))


def _value(key: str, value: Any) -> Any:
    if not _OPTION.fullmatch(key):
        section, _, name = key.partition(".")
        return getattr(_SECTIONS[section].model_validate({name: value}), name)
    if isinstance(value, list | tuple | dict):
        raise ValueError("A swept option takes numbers, words or truth values.")
    return as_typed(value)


FORMAT_VERSION = 3

_Groups = Annotated[
    tuple[Annotated[str, one_of(*GROUPS)], ...],
    BeforeValidator(lambda value: as_list(value or [])),
    AfterValidator(lambda groups: tuple(group for group in GROUPS if group in groups)),
]


class Study(Settings):
    """A complete and checked study, from `load_study`. It has every default, and the digests of the files it names."""

    name: Annotated[str, Field(min_length=1)] = "study"
    recipe: Annotated[str, one_of(*RECIPES), Field(exclude=True)] = "default"  # `_complete` spells out any other
    store: str | None = None
    keep_weights: bool = True
    tensorboard: bool = False
    checkpoint_seconds: Positive = 120
    datasets: Annotated[
        tuple[DatasetConfig, ...], BeforeValidator(as_list), Field(min_length=1), AfterValidator(merged)
    ]
    data: Data = Field(default_factory=Data)
    source: Source = Field(default_factory=Source)
    target: Target = Field(default_factory=Target)
    model: Model = Field(default_factory=Model)
    training: Training = Field(default_factory=Training)
    pretraining: Pretraining = Field(default_factory=Pretraining)
    split: Splitting = Field(default_factory=Splitting)
    rate: Rates = Field(default_factory=Rates)
    configurations: dict[str, _Groups] = Field(default_factory=dict)
    methods: dict[str, OwnMethod] = Field(default_factory=dict)
    grid: RunGrid = Field(default_factory=RunGrid)
    sweep: Annotated[dict[str, tuple[Any, ...]], BeforeValidator(typed_sweep)] = Field(default_factory=dict)
    evaluation: Evaluation = Field(default_factory=Evaluation)

    @model_validator(mode="before")
    @classmethod
    def _complete(cls, values: Any) -> Any:
        """Add a study's own configurations to the default grid, and fill `pretraining` from `training`."""
        if not isinstance(values, dict):
            return values
        own = [
            name for key in ("configurations", "methods") if isinstance(values.get(key), dict) for name in values[key]
        ]
        grid = values.get("grid") or {}
        if own and isinstance(grid, dict) and grid.get("configs") is None:
            values = values | {"grid": grid | {"configs": [*PAPERS_CONFIGS, *own]}}
        if (recipe := str(values.get("recipe")).strip().lower()) in RECIPES:
            values = {key: value for key, value in values.items() if key != "recipe"}
            for section, defaults in RECIPES[recipe].items():
                if isinstance(stated := values.get(section) or {}, dict):
                    values[section] = defaults | {key: value for key, value in stated.items() if value is not None}
        return inherit(values, "pretraining", "training")

    @model_validator(mode="after")
    def _own_names(self) -> "Study":
        taken = {*built_in_configs(), "PRETRAIN"}
        for key, names in (("configurations", self.configurations), ("methods", self.methods)):
            for name in names:
                if name.upper() in taken or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,29}", name):
                    raise SettingsConflict(
                        f"in {key}, {name!r} is taken or not a plain word.\nUse a new name of letters and digits.",
                        (key, name),
                    )
                taken.add(name.upper())
        return self
