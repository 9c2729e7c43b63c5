"""What is known of an equation's solver without running it."""

from functools import cached_property
from typing import Annotated, NamedTuple

from pydantic import Field

from prelowd_hpc.numerics.domain import BOUNDARIES
from prelowd_hpc.plugins.plugin import Plugin
from prelowd_hpc.settings.validation import Settings, SettingsConflict, one_of

COEFFICIENT = "coefficient"  # the parameter that every equation has, and that a dataset's `coefficients` sets


class EquationTraits(Settings):
    """What an equation's file may state in its `PRELOWD`."""

    channels: tuple[str, ...] = ()  # as in 3D. With fewer axes a vector loses its last components
    vectors: tuple[tuple[str, ...], ...] = ()
    static: tuple[str, ...] = ()
    parameters: dict[str, float] = Field(default_factory=dict)  # with their defaults
    boundaries: tuple[Annotated[str, one_of(*BOUNDARIES)], ...] = BOUNDARIES  # that it can solve with
    linear: bool = False
    isotropic: bool = False  # it is the same in every direction, so that any line is a plane wave in all of them
    directed: bool = False  # it solves a line as the plane wave of `problem.direction`
    signed: bool = True  # whether a negative coefficient or parameter makes sense
    stepped: bool = True  # whether data.solver_dt has an effect
    refined: bool = False  # whether data.refinement has an effect
    half_precision: bool = False  # `precision: auto` has been measured on it
    rank: int = 100  # its place in tables


class Range(NamedTuple):
    """The interval from which each trajectory draws a parameter."""

    low: float
    high: float
    log: bool = False  # uniform in the logarithm


class Equation(Plugin):
    """A plugin whose `solve` returns one trajectory."""

    package = "equations"
    folder, function, example = "equations", "solve", "solve(initial, problem)"

    @cached_property
    def traits(self) -> EquationTraits:
        return self._stated(EquationTraits)

    def check_coefficient(self, value: float, key: str) -> None:
        """Refuse a coefficient of 0, or a negative one unless the equation is `signed`. `key` is its setting."""
        signed = self.traits.signed
        if value == 0 or (value < 0 and not signed):
            raise SettingsConflict(
                f"a coefficient of {self.name} is {value:g}.\n"
                f"Use a number {'other than' if signed else 'above'} 0, with a point for decimals.",
                key,
            )
