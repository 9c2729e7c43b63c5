"""Where splitting can work, and what it costs."""

import math

from prelowd_hpc.config.settings import Conflict
from prelowd_hpc.specs.architecture import Blueprint, Cost
from prelowd_hpc.specs.domain import Domain
from prelowd_hpc.specs.method import Config, Method


class Spec(Method):
    def check(self, config: Config, source: Domain | None, target: Domain) -> None:
        if config.variant.steps and not (config.options["correction_width"] or config.options["tune_source"]):
            raise Conflict(
                f"{config.name} has nothing to train.\nRaise split.correction_width, or set split.tune_source.",
                "split.correction_width",
            )
        if source is None:
            return
        if source.dims > 1:
            raise Conflict(
                f"S0 and S1 split a 1D model, but the source is {source.dims}D.\nUse a 1D source.",
                "source.dims",
                "datasets",
            )
        if any(_edge(target, axis, source) != _edge(source, 0, source) for axis in range(target.dims)):
            raise Conflict(
                f"S0 and S1 apply one 1D model along every axis, so each needs the source's boundary, "
                f"{source.boundaries[0]}, with the same values. The target has {', '.join(target.boundaries)}.\n"
                "Use C1 for it.",
                "grid.configs",
                "datasets",
            )
        if lacking := [name for name in target.along(1) if name in target.predicted and name not in source.channels]:
            raise Conflict(f"S0 and S1 need {lacking[0]} in the source.\nAdd it, or use C1.", "datasets")

    def cautions(self, source: Domain, target: Domain) -> list[str]:
        if target.vectors and set(target.predicted) - set(source.channels):
            return [
                "will leave the components across a line as they are, since the source has none. If the flow carries "
                "them along, give the source all the channels."
            ]
        return []

    def cost(self, config: Config, model: Blueprint, target: Domain) -> Cost:
        points, width = math.prod(target.grid), config.options["correction_width"]
        each = [model.cost(target.reduced(1, target.channels, [size])) for size in target.grid]
        lines = sum(points / size * cost.forward for size, cost in zip(target.grid, each, strict=True))
        lines *= 1 + config.options["average_orders"]
        weights = 3**target.dims * width * (3 * len(target.channels) + 2 * width)
        correction = 2.0 * points * weights
        step = lines * (3 if config.options["tune_source"] else 1) + 3 * correction
        return Cost(lines + correction, step, each[0].weights + weights)


def _edge(domain: Domain, axis: int, source: Domain) -> tuple[str, dict[str, list[float]]]:
    """As the line sees it."""
    seen = domain.swapped(axis)
    values = {seen[name]: ends for at, name, *ends in domain.fixed_values if at == axis}
    return domain.boundaries[axis], {name: ends for name, ends in values.items() if name in source.channels}
