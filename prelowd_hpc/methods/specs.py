"""Where each built-in method applies, what it assumes and what it costs, for checking a study without torch."""

import math

from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.plugins.architecture import Cost, ModelSpec
from prelowd_hpc.plugins.method import Diagnosis, Method, MethodConfig
from prelowd_hpc.settings.validation import SettingsConflict


class FinetuneSpec(Method):
    """Fine-tuning, C1 to C8."""

    def cautions(self, source: Domain, target: Domain) -> list[str]:
        if not target.vectors or source.dims == target.dims:
            return []
        return [
            "cannot swap a vector's components from axis to axis: every axis starts with the first one's weights, and "
            "the samples must teach the rest. S0 and S1 swap them."
        ]


class MultipliersSpec(Method):
    """The least-squares Fourier multipliers, LS."""

    def cost(self, config: MethodConfig, model: ModelSpec, target: Domain) -> Cost:
        points = math.prod(target.padded_shape(target.grid))
        return Cost(10 * points * math.log2(points), 0, points * len(target.channels) ** 2)


class SplitSpec(Method):
    """Operator splitting, S0 and S1."""

    def check(self, config: MethodConfig, source: Domain | None, target: Domain) -> None:
        if config.variant.steps and not (config.options["correction_width"] or config.options["tune_source"]):
            raise SettingsConflict(
                f"{config.name} has nothing to train.\nRaise split.correction_width, or set split.tune_source.",
                "split.correction_width",
            )
        if source is None:
            return
        if source.dims > 1:
            raise SettingsConflict(
                f"S0 and S1 split a 1D model, but the source is {source.dims}D.\nUse a 1D source.",
                "source.dims",
                "datasets",
            )
        if any(_edge(target, axis, source) != _edge(source, 0, source) for axis in range(target.dims)):
            raise SettingsConflict(
                f"S0 and S1 apply one 1D model along every axis, so each needs the source's boundary, "
                f"{source.boundaries[0]}, with the same values. The target has {', '.join(target.boundaries)}.\n"
                "Use C1 for it.",
                "grid.configs",
                "datasets",
            )
        if lacking := [name for name in target.along(1) if name in target.predicted and name not in source.channels]:
            raise SettingsConflict(f"S0 and S1 need {lacking[0]} in the source.\nAdd it, or use C1.", "datasets")

    def cautions(self, source: Domain, target: Domain) -> list[str]:
        if target.vectors and set(target.predicted) - set(source.channels):
            return [
                "will leave the components across a line as they are, since the source has none. If the flow carries "
                "them along, give the source all the channels."
            ]
        return []

    def cost(self, config: MethodConfig, model: ModelSpec, target: Domain) -> Cost:
        points, width = math.prod(target.grid), config.options["correction_width"]
        each = [model.cost(target.reduced(1, target.channels, [size])) for size in target.grid]
        lines = sum(points / size * cost.forward for size, cost in zip(target.grid, each, strict=True))
        lines *= 1 + config.options["average_orders"]
        weights = 3**target.dims * width * (3 * len(target.channels) + 2 * width)
        correction = 2.0 * points * weights
        step = lines * (3 if config.options["tune_source"] else 1) + 3 * correction
        return Cost(lines + correction, step, each[0].weights + weights)


def _edge(domain: Domain, axis: int, source: Domain) -> tuple[str, dict[str, list[float]]]:
    """The boundary condition of `axis` and its Dirichlet values, by the 1D source's names for the channels."""
    seen = domain.components_along(axis)
    values = {seen[name]: ends for at, name, *ends in domain.fixed_values if at == axis}
    return domain.boundaries[axis], {name: ends for name, ends in values.items() if name in source.channels}


_EVALUATIONS = 16  # of the rate in a step. The real number is only known after the fit
_FIT = 3e11  # operations that a core does in the time of a typical fit
_ENOUGH = 0.9  # of the change


class RateSpec(Method):
    """Equation discovery, R0 and R1."""

    def check(self, config: MethodConfig, source: Domain | None, target: Domain) -> None:
        if source is None:
            return
        if not source.predicted:
            raise SettingsConflict("the source has nothing to predict.\nCheck its `channels`.", "datasets")

    def cautions(self, source: Domain, target: Domain) -> list[str]:
        if lacking := [name for name in target.channels if name not in source.channels]:
            return [
                f"cannot learn from the lines what {', '.join(lacking)} does along them, as when the flow carries it. "
                "Give the source all the channels, or let R1 learn that from samples."
            ]
        return []

    def verdict(self, config: MethodConfig, explained: float, channel: str | None) -> Diagnosis | None:
        if config.variant.samples:
            return None
        share = f"{math.floor(1e4 * explained) / 100:g}%" if explained > 0 else "none"
        where = f" in its worst field, {channel}" if channel else ""
        words = f"the equation of {config.name} explains {share} of a step's change{where}."
        if explained >= _ENOUGH:
            return Diagnosis(words, is_warning=False)
        return Diagnosis(
            f"{words} The report has the equation and its diagnosis. If that is good, the target has terms that the "
            "source cannot show: R1 learns those from a few samples. Check `vectors`, `spacing` and `dt` first.",
            is_warning=True,
        )

    def cost(self, config: MethodConfig, model: ModelSpec, target: Domain) -> Cost:
        points, channels = math.prod(target.padded_shape(target.grid)), len(target.channels)
        forward = _EVALUATIONS * points * target.dims * channels * (15 * math.log2(points) + 100 * channels)
        return Cost(forward, 0, 2000 * target.dims, _FIT * config.options["effort"] * config.variant.samples)


SPECS = {"finetune": FinetuneSpec, "multipliers": MultipliersSpec, "split": SplitSpec, "rate": RateSpec}
