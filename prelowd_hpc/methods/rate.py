"""R0 and R1: the equation is discovered on the source and lifted to the target. R1 then refits it to a few samples."""

import dataclasses
import logging
from typing import Any

from prelowd_hpc.discovery import additive
from prelowd_hpc.discovery.curves import LineRate, curves_of
from prelowd_hpc.discovery.equation import Equation
from prelowd_hpc.discovery.lift import lifted, summed
from prelowd_hpc.discovery.model import EquationModel
from prelowd_hpc.discovery.pipeline import Options, discover_equation
from prelowd_hpc.discovery.terms import AXES
from prelowd_hpc.errors import InputError
from prelowd_hpc.numerics.data_info import unit_conversion
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.operators.method_context import MethodContext
from prelowd_hpc.operators.operator import Operator

log = logging.getLogger(__name__)

PRELOWD = {
    "section": "rate",
    "architecture": False,
    "vectors": True,
    "configs": {"R0": {"samples": False, "steps": False, "options": {"cross_width": 0}}, "R1": {"steps": False}},
}


def pretrain(
    start: MethodContext,
    *,
    degree: int,
    width: int,
    substeps: int | str,
    mirror: bool | str,
    conserve: bool,
    effort: float,
    terms: list[str],
    lift: str,
) -> EquationModel:
    """Discover the PDE of `start.trajectories` by weak-form sparse regression, in the data's own units.

    Args:
        start: The training data, with its domain, spacing and time step.
        degree: The highest degree of the library's polynomials.
        width: That of the network for what the library leaves unexplained, or 0 for none.
        substeps: The integrator's steps per snapshot, or "auto".
        mirror: If True, the library has only terms that are unchanged when an axis is reversed.
        conserve: For a field whose mean is constant, also offer terms less their spatial mean.
        effort: A factor on the amount of data that is used, and on the budget of refinement.
        terms: Further pointwise functions for the library, such as "sin(u)".
        lift: How the equation extends to more dimensions: "isotropic" or "axes".

    Returns:
        A model that integrates the equation from one snapshot to the next.
    """
    options = _options(degree, width, substeps, mirror, conserve, effort, terms, lift)
    return _discovered(start, options, *_steps_of(start))


def prepare(start: MethodContext, *, cross_width: int, **of_pretrain: Any) -> Operator:
    """Extend each source's discovered equation to the target's dimension, and sum their right-hand sides (R0).

    Args:
        start: The sources and the target. If it has trajectories, discovery runs on them with the sum as prior (R1).
        cross_width: The width of that fit's network for what the library leaves unexplained, or 0 for none.
        **of_pretrain: The options of `pretrain`.

    Returns:
        A model that integrates the equation on the target's grid.
    """
    options = dataclasses.replace(_options(**of_pretrain), width=cross_width)
    models = [source.model for source in start.sources if isinstance(source.model, EquationModel)]
    if len(models) < len(start.sources):
        if len(start.trajectories):
            return _discovered(start, options, *_steps_of(start))
        if models:
            raise InputError(
                "Some of this dataset's `rates` were fitted by release 0.1.0, and cannot be added to equations. Run "
                "the study into a new folder."
            )
        return additive.lift(start.sources, start.domain).requires_grad_(False).settled()

    first, scaling = models[0], start.sources[0].fit
    spacing, dt = [first.spacing[0] * ratio for ratio in scaling.spacing], first.dt * scaling.time
    equations = []
    for model, (_, scaling, names) in zip(models, start.sources, strict=True):
        equation = model.equation().renamed(dict(zip(model.domain.channels, names.channels, strict=True)))
        equation = equation.rescaled(
            spacing[0] / (model.spacing[0] * scaling.spacing[0]), dt / (model.dt * scaling.time)
        )
        equations.append(lifted(equation, start.domain, scaling.axes).coarsened(min(scaling.spacing)))
    equation = summed(equations).placed(start.info.origin, spacing)
    if len(start.trajectories):
        return _discovered(start, options, spacing, dt, equation.units, equation)
    for note in equation.notes:
        log.info("%s", note)
    return EquationModel(equation, spacing, dt).requires_grad_(False)


def build(domain: Domain, source: None, **options: Any) -> Operator:
    """Make a saved model again from its `options`."""
    if "equation" not in options:
        return additive.build(domain, **options)
    equation = dataclasses.replace(Equation.from_dict(options.pop("equation")), domain=domain)
    return EquationModel(equation, **options)


def readings(model: Operator, truth: LineRate | None) -> dict[str, Any]:
    """Describe a discovered equation for the report.

    Args:
        model: The result of `pretrain`.
        truth: The true right-hand side, if it is known.

    Returns:
        The `equation` as text, its diagnosis as `summary`, and `panels` of learned and true curves. A model that is
        no `EquationModel` gives only the last two, empty.
    """
    if not isinstance(model, EquationModel):
        return {"summary": "", "panels": []}
    equation = model.equation()
    return {"equation": equation.summary(), "summary": equation.diagnosis.text, "panels": curves_of(model, truth)}


def _options(
    degree: int,
    width: int,
    substeps: int | str,
    mirror: bool | str,
    conserve: bool,
    effort: float,
    terms: list[str],
    lift: str,
) -> Options:
    fixed = substeps if isinstance(substeps, int) else None
    return Options(degree, tuple(terms), width, fixed, conserve, mirror is True, lift, effort)


def _steps_of(start: MethodContext) -> tuple[list[float], float, dict[str, str]]:
    """The data's spacing in its first axis's unit, its time step, and the units by name. Unknown steps count as 1."""
    info, (first, length) = start.info, start.info.spacing_of(0)
    steps = map(info.spacing_of, range(start.domain.dims))
    spacing = [(step or first or 1.0) * unit_conversion(own, length, "The spacing")[0] for step, own in steps]
    units = {name: info.units_of(place) for place, name in enumerate(start.domain.channels)}
    units |= {AXES[0]: length if first else "cells", "t": info.time_units if info.dt else "snapshots"}
    return spacing, info.dt or 1.0, {name: unit for name, unit in units.items() if unit}


def _discovered(
    start: MethodContext,
    options: Options,
    spacing: list[float],
    dt: float,
    units: dict[str, str],
    prior: Equation | None = None,
) -> EquationModel:
    offsets = {name: start.info.offset_of(place) for place, name in enumerate(start.domain.channels)}
    equation = discover_equation(
        start.trajectories.numpy(),
        start.domain,
        spacing,
        dt,
        options,
        offsets={name: offset for name, offset in offsets.items() if offset},
        origin=start.info.origin,
        prior=prior,
        seed=start.seed,
        progress=lambda share: start.checkpoint.offer(share, {}, {}),  # a fit is short: a stopped one begins again
    )
    if equation.diagnosis.cause:
        log.warning("%s", equation.diagnosis.text)
    model = EquationModel(dataclasses.replace(equation, units=units), spacing, dt, options.substeps)
    return model.requires_grad_(False)
