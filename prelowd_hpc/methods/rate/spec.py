"""Where rates can be added up, what that assumes, and what it costs."""

import math

from prelowd_hpc.config.settings import Conflict
from prelowd_hpc.specs.architecture import Blueprint, Cost
from prelowd_hpc.specs.domain import Domain
from prelowd_hpc.specs.method import Config, Method, Verdict

_EVALUATIONS = 16  # of the rate in a step. The real number is only known after the fit
_FIT = 3e12  # operations that a core does in the time of a typical fit
_ENOUGH = 0.9  # of the change


class Spec(Method):
    def check(self, config: Config, source: Domain | None, target: Domain) -> None:
        if source is None:
            return
        if source.dims > 1:
            raise Conflict(
                f"R0 and R1 learn on lines, but the source is {source.dims}D.\nUse a 1D source.",
                "source.dims",
                "datasets",
            )
        if not source.predicted:
            raise Conflict("the source has nothing to predict.\nCheck its `channels`.", "datasets")

    def cautions(self, source: Domain, target: Domain) -> list[str]:
        if lacking := [name for name in target.channels if name not in source.channels]:
            return [
                f"cannot learn from the lines what {', '.join(lacking)} does along them, as when the flow carries it. "
                "Give the source all the channels, or let R1 learn that from samples."
            ]
        return []

    def verdict(self, config: Config, explained: float, channel: str | None) -> Verdict | None:
        if config.variant.samples:
            return None
        share = f"{math.floor(1e4 * explained) / 100:g}%" if explained > 0 else "none"
        where = f" in its worst field, {channel}" if channel else ""
        words = f"the rate of {config.name} explains {share} of a step's change{where}."
        if explained >= _ENOUGH:
            return Verdict(words, is_warning=False)
        return Verdict(
            f"{words} It takes the axes for alike, and misses mixed derivatives and terms that are not local. R1 "
            "learns those from a few samples, and C1 assumes no sum at all. Check `vectors`, `spacing` and `dt` first.",
            is_warning=True,
        )

    def cost(self, config: Config, model: Blueprint, target: Domain) -> Cost:
        points, channels = math.prod(target.period(target.grid)), len(target.channels)
        forward = _EVALUATIONS * points * target.dims * channels * (15 * math.log2(points) + 100 * channels)
        return Cost(forward, 0, 2000 * target.dims, _FIT * config.options["effort"] * config.variant.samples)
