"""`source.directions: all` in a study: which runs train on plane waves, on which lines, and what is refused."""

import dataclasses
import math

from prelowd_hpc.experiments.study.cases import Case
from prelowd_hpc.experiments.study.spacing import grid_scaling_of, is_assumed
from prelowd_hpc.experiments.study.tasks import Generation, WaveSource
from prelowd_hpc.plugins.method import MethodConfig
from prelowd_hpc.settings.validation import SettingsConflict

_KEY = "source.directions"


def uses_plane_waves(case: Case, config: MethodConfig) -> bool:
    """Whether this configuration's pretraining is on plane waves. Only fine-tunings of a network can have one."""
    return case.study.source.directions == "all" and config.method.traits.custom and case.source is not None


def waves_of(case: Case) -> WaveSource:
    """The 1D data that a case trains on as plane waves. Generated lines are cut from fields of the target's kind."""
    lines, target = case.source, case.target
    assert lines
    assert case.source_domain
    if isinstance(lines, Generation):
        is_isotropic = case.dataset.isotropic or lines.equation.traits.isotropic
        lines = dataclasses.replace(
            lines, lines_of=target.dims, plane_waves="isotropic" if is_isotropic else "directed"
        )
    # Where no spacing is known, a line is as long as the target's first axis, as for any network.
    spacing = (lines.grid[0] / target.grid[0],) * target.dims if is_assumed(case) else grid_scaling_of(case).spacing
    lengths = (ratio * points / lines.grid[0] for ratio, points in zip(spacing, target.grid, strict=True))
    return WaveSource(lines, case.source_domain, tuple(float(f"{length:.7g}") for length in lengths))


def sample_sizes_of(case: Case, config: MethodConfig) -> tuple[int, ...]:
    """The sample sizes at which a configuration runs.

    One that uses no samples has only 0. For any other, 0 needs a pretraining on plane waves.
    """
    if not config.variant.samples:
        return (0,)
    return tuple(size for size in case.sample_sizes if size or uses_plane_waves(case, config))


def zero_shot(config: MethodConfig) -> MethodConfig:
    """The configuration at sample size 0, where it only scores its source."""
    if not config.variant.samples:
        return config
    return dataclasses.replace(config, variant=config.variant.model_copy(update={"samples": False, "steps": False}))


def check_zero_shot(cases: list[Case]) -> None:
    """Refuse a sample size of 0 that no run of the study can have."""
    asking = [case for case in cases if 0 in case.sample_sizes]
    if asking and not any(0 in sample_sizes_of(case, config) for case in asking for config in case.configs):
        raise SettingsConflict(
            "the sample sizes include 0, but no configuration here works without samples.\n"
            "Remove it, or set source.directions to all and list C1 in grid.configs.",
            "grid.sample_sizes",
            "datasets",
        )


def check_plane_waves(case: Case) -> None:
    """Refuse a case whose lines cannot stand for plane waves of its target."""
    if not any(uses_plane_waves(case, config) for config in case.configs):
        return
    lines, dataset, architecture = case.source, case.dataset, case.model.architecture
    assert lines
    if not architecture.trains_on_plane_waves:
        raise SettingsConflict(
            f"{_KEY} is all, and only the FFNO trains on plane waves, not {architecture.name}.\nUse ffno, or axis.",
            _KEY,
            "model.kind",
        )
    if lines.dims != 1 or case.target.dims == 1:
        raise SettingsConflict(f"{_KEY} is all, which needs a 1D source and a target of 2D or 3D.\nUse axis.", _KEY)
    traits = lines.equation.traits if isinstance(lines, Generation) else None
    if dataset.isotropic and traits and traits.directed:
        raise SettingsConflict(
            f"{dataset.pde} is not isotropic, and solves its lines for each direction.\nRemove `isotropic`.", "datasets"
        )
    if not (dataset.isotropic or (traits and (traits.isotropic or traits.directed))):
        own = " Or let your solver follow `problem.direction`, and state `directed` in its PRELOWD." if traits else ""
        raise SettingsConflict(
            f"{_KEY} is all, but the lines of {case.name} show one direction.\n"
            f"If the equation is the same in every direction, add `isotropic: true` to its dataset.{own}",
            _KEY,
            "datasets",
        )
    if case.study.source.coefficient not in (None, case.coefficient):
        raise SettingsConflict(
            f"{_KEY} is all, so the lines must solve the target's own equation.\nRemove source.coefficient.",
            "source.coefficient",
        )
    if not math.isclose(ratio := grid_scaling_of(case).time, 1, rel_tol=1e-3):
        raise SettingsConflict(
            f"{_KEY} is all, but the time step of {case.name} is {ratio:g} times its source's.\n"
            "Make them equal, with time_stride if need be.",
            "datasets",
        )


def plane_wave_cautions(case: Case) -> list[str]:
    """The limits of plane waves on this case's fields, each a phrase that follows the names of configurations."""
    assert case.source_domain
    domain, known = case.domain, case.source_domain.channels
    if missing := [name for name in domain.predicted if name not in known]:
        return [f"will pretrain without {', '.join(missing)}, and so learn nothing of a flow across a wave."]
    if (
        case.dataset.vectors is None
        and not (domain.vectors or case.dataset.traits.channels)
        and len(domain.predicted) > 1
    ):
        return ["will take every channel for a scalar. List the dataset's `vectors`, or write `vectors: []` for none."]
    return []
