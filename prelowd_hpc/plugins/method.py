"""What is known of a method without torch, and a configuration: a method with its options, such as C1 or R0."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.plugins.architecture import GROUPS, Cost, ModelSpec
from prelowd_hpc.plugins.plugin import Plugin
from prelowd_hpc.settings.validation import Settings, one_of


class MethodVariant(Settings):
    """What one of a method's configurations needs and does."""

    samples: bool = True  # whether it reads target samples
    steps: bool = True  # whether the optimiser runs after `prepare`
    trains: tuple[Annotated[str, one_of(*GROUPS)], ...] = ()  # the groups that `start.moved()` leaves to train
    options: dict[str, Any] = Field(default_factory=dict)  # that it fixes


class MethodTraits(MethodVariant):
    """What a method's file may state in its `PRELOWD`."""

    source: bool = True  # whether it starts from a source model
    architecture: bool = True  # whether the study's `model` has an effect
    any_grid: bool = True  # whether its model takes other grids than that of its samples
    baseline: bool = False  # the others' gains are measured against it
    vectors: bool = False  # it treats the components of a vector unlike scalars
    custom: bool = False  # it also runs a study's own `configurations`
    section: str | None = None  # of the study, that holds its options
    half_precision: bool = False  # `precision: auto` has been measured on it
    configs: dict[str, MethodVariant] = Field(default_factory=dict)  # a built-in method's


class GridScaling(NamedTuple):
    """How the grid and time step of a target compare with those of the 1D data that a source was fitted to.

    Attributes:
        axes: The target's axes that the source stands for.
        spacing: The spacing along each of the target's axes, divided by the source's.
        time: The target's time step, divided by the source's.
    """

    axes: tuple[int, ...]  # that they stand for
    spacing: tuple[float, ...]  # of each of the target's axes, over theirs
    time: float  # the target's time step, over theirs

    @classmethod
    def plain(cls, dims: int) -> "GridScaling":
        """The source stands for every axis, with the same spacing and time step."""
        return cls(tuple(range(dims)), (1.0,) * dims, 1.0)


class Diagnosis(NamedTuple):
    """A sentence on how well a method's assumptions hold, and whether it is a warning."""

    words: str
    is_warning: bool


class Method(Plugin):
    """A plugin whose `prepare` returns the model that a run trains and scores."""

    package = "methods"
    folder, function, example = "methods", "prepare", "prepare(start, **options)"

    @cached_property
    def traits(self) -> MethodTraits:
        return self._stated(MethodTraits)

    @property
    def pretrains(self) -> bool:
        """Whether it makes its own source models, in place of the study's architecture."""
        return self.defines("pretrain")

    def identity(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """What a run's id hashes of the method: its options, and for a user's method the digest of its text."""
        if self.digest:
            return {"method": {"code": self.digest, "options": dict(options)}}
        return {self.name: dict(options)} if options else {}

    def check(self, config: "MethodConfig", source: Domain | None, target: Domain) -> None:
        """Raise a SettingsConflict if the method cannot work on these domains.

        `source` is None if it is not known yet.
        """

    def cautions(self, source: Domain, target: Domain) -> list[str]:
        """The method's limits on these domains, each a phrase that follows the names of its configurations."""
        return []

    def verdict(self, config: "MethodConfig", explained: float, channel: str | None) -> Diagnosis | None:
        """Word a diagnosis of a configuration's result, or return None if the method has none.

        Args:
            config: The configuration that was scored.
            explained: The skill score of one step, 1 - error / error of persistence.
            channel: The field with the lowest score, if there are several.
        """
        return None

    def cost(self, config: "MethodConfig", model: ModelSpec, target: Domain) -> Cost:
        """The operations and weights of the method's model on the target. By default those of the architecture."""
        return model.cost(target)


@dataclass(frozen=True, eq=False)
class MethodConfig:
    """A method with its options, under the name that tables show."""

    name: str
    method: Method
    variant: MethodVariant
    options: dict[str, Any]

    @cached_property
    def identity(self) -> dict[str, Any]:
        return {"trainable": list(self.variant.trains)} | self.method.identity(self.options)

    @cached_property
    def pretraining(self) -> "MethodConfig":
        """The configuration that makes this one's source models."""
        if not self.method.pretrains:
            return baseline()
        wanted = self.method.code.outline.signature("pretrain", after=1)
        options = {name: value for name, value in self.options.items() if wanted.takes_any or name in wanted.names}
        return MethodConfig(self.method.name, self.method, MethodVariant(steps=self.variant.steps), options)


@functools.cache
def built_in_configs() -> dict[str, MethodConfig]:
    """C0 to C8 and the other built-in configurations by name, with only the options that they fix."""
    found = {
        name: MethodConfig(name, method, variant, variant.options)
        for method in Method.built_in().values()
        for name, variant in method.traits.configs.items()
    }
    return dict(sorted(found.items()))


def baseline() -> MethodConfig:
    """Training from random weights, which is also how a source model is made."""
    return next(config for config in built_in_configs().values() if config.method.traits.baseline)


def custom(name: str, trains: tuple[str, ...]) -> MethodConfig:
    """A study's own fine-tuning, which trains these groups of weights."""
    method = next(method for method in Method.built_in().values() if method.traits.custom)
    return MethodConfig(name, method, MethodVariant(trains=trains), {})
