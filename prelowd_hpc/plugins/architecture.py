"""What is known of an architecture without torch, and an architecture together with its settings."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, NamedTuple

from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.plugins.plugin import Plugin
from prelowd_hpc.settings.validation import Settings, SettingsConflict, one_of

# Keys of a study's `model` that an architecture may ask for. Any other setting is one of its `options`.
SHARED_SETTINGS = ("width", "modes", "layers", "share_axes", "readout")
GROUPS = ("first.fourier", "first.ff", "middle.fourier", "middle.ff", "last.fourier", "last.ff")
SCALES = ("none", "rms", "channels")
PREDICTIONS = ("state", "change")


class ArchitectureTraits(Settings):
    """What an architecture's file may state in its `PRELOWD`."""

    settings: tuple[Annotated[str, one_of(*SHARED_SETTINGS)], ...] = ()
    continued: bool = False  # it assumes periodic data, and is to be given fields continued beyond other boundaries
    half_precision: bool = False  # `precision: auto` has been measured on it
    kept: float = 8  # the memory that a layer takes in training, in multiples of its output


class Cost(NamedTuple):
    """Floating-point operations for one sample, and the number of weights."""

    forward: float  # operations
    step: float  # forward and backward
    weights: int
    preparation: float = 0  # operations of a whole run's `prepare` or `pretrain`


def size_of(options: Mapping[str, Any]) -> tuple[int, int]:
    """The width and the number of layers in an architecture's options, or a guess where it has no such option."""
    width, layers = options.get("width"), options.get("layers")
    return width if isinstance(width, int) else 32, layers if isinstance(layers, int) else 4


class Architecture(Plugin):
    """A plugin whose `build` returns a network."""

    package = "architectures"
    folder, function, example = "architectures", "build", "build(domain, **options)"
    trains_on_plane_waves = False  # which needs a form of the network that works on a line

    @cached_property
    def traits(self) -> ArchitectureTraits:
        return self._stated(ArchitectureTraits)

    @property
    def moves(self) -> bool:
        """Whether it defines `transfer`, so that its weights can be copied to more dimensions."""
        return self.defines("transfer")

    def check_groups(self, config: str, trains: Sequence[str]) -> None:
        """Refuse a configuration that freezes groups of weights if the architecture does not define `groups`."""
        if set(trains) != set(GROUPS) and not self.defines("groups"):
            raise SettingsConflict(
                f"{config} trains some groups of weights, and {self.code.path} does not define groups(model).\n"
                "Add it, or list in grid.configs only configurations that train every weight.",
                "grid.configs",
                "model.file",
            )

    def cost(self, options: Mapping[str, Any], domain: Domain) -> Cost:
        """A rough estimate from the width and the layers, good for comparing sizes of one architecture."""
        width, layers = size_of(options)
        weights = 8 * width**2 * layers
        forward = 2.0 * weights * math.prod(domain.padded_shape(domain.grid) if self.traits.continued else domain.grid)
        return Cost(forward, 3 * forward, weights)

    def kept(self, options: Mapping[str, Any], domain: Domain) -> float:
        """The memory that a layer keeps for the backward pass, in multiples of its output."""
        return self.traits.kept


@dataclass(frozen=True, eq=False)
class ModelSpec:
    """An architecture with its options and its scaling: all that a model is built from, except the domain."""

    architecture: Architecture
    options: dict[str, Any]  # the arguments of `build`
    scale: str = "none"
    predicts: str = "state"
    shared: dict[str, Any] = field(default_factory=dict)  # the study's SHARED_SETTINGS, whether it takes them or not
    conserve: bool = False

    @cached_property
    def identity(self) -> dict[str, Any]:
        """All that tells this model from another. A user's architecture is known by the digest of its text."""
        code = {"code": self.architecture.digest} if self.architecture.digest else {}
        scaling = {"scale": self.scale, "predicts": self.predicts, "conserve": self.conserve}
        return {"kind": self.architecture.name, "options": dict(self.options), **code, **scaling}

    def cost(self, domain: Domain) -> Cost:
        """The operations for one snapshot on this domain, and the number of weights."""
        return self.architecture.cost(self.options, domain)
