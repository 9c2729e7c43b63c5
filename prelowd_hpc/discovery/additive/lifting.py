"""Lifting right-hand sides that were learned in 1D to their sum over the axes of a target."""

import copy
import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Sequence

from prelowd_hpc.discovery.additive.pde import AdditivePDE, AxisBinding
from prelowd_hpc.discovery.additive.rhs import AxisRHS, RHSConfig
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.operators.method_context import SourceModel
from prelowd_hpc.plugins.method import GridScaling


def lift(sources: Sequence[SourceModel], domain: Domain) -> AdditivePDE:
    """Sum the sources' 1D right-hand sides over the axes of `domain`, with enough substeps for the sum."""
    rates: list[AxisRHS] = []
    uses, needed, carrying = [], [1.0], 0.0
    for model, fit, words in sources:
        assert isinstance(model, AdditivePDE)
        rate = copy.deepcopy(model.each_rate[0])
        rate.form = rate.form.renamed(words.channels)
        shares = _shares(rate.form, domain, fit.axes)
        uses += [AxisBinding(len(rates), axis, shares[axis], fit.spacing, fit.time) for axis in fit.axes]
        rates.append(rate)
        needed.append(rate.form.substeps * fit.time)
        # A wave along a diagonal is as fast as all axes and rates together. A solver's own steps have borne that.
        carrying += needed[-1] * len(fit.axes) * (rate.moves_things and not rate.form.mimics)
    forms = [rate.form for rate in rates]
    scheme = max(form.order for form in forms), math.ceil(max(carrying, *needed) - 1e-9)
    return AdditivePDE(domain, rates, uses, scheme, _conserved(forms, domain))


def adapted(model: AdditivePDE, domain: Domain, spacings: Sequence[float], time: float) -> AdditivePDE | None:
    """The equation on another domain, whose spacings and time step are these multiples of its own.

    None if it is tied to its grid by a cross term, or lifted although its axes differ.
    """
    uses, own = model.uses, model.domain
    if (domain.boundaries, domain.fixed_values, {*spacings, time}) == (own.boundaries, own.fixed_values, {1.0}):
        return model
    if model.cross is not None or (domain.dims > own.dims and len(model.rates) > 1):
        return None
    scaled = tuple(by * uses[0].spacings[axis if axis < own.dims else 0] for axis, by in enumerate(spacings))
    if domain.dims > own.dims:
        scaling = GridScaling(tuple(range(domain.dims)), scaled, time * uses[0].time)
        model = lift(
            [SourceModel(model, scaling, dataclasses.replace(own, channels=model.each_rate[0].form.channels))], domain
        )
        uses, time = model.uses, 1.0
    else:
        uses = tuple(
            dataclasses.replace(
                use, spacings=[a * b for a, b in zip(use.spacings, spacings, strict=True)], time=use.time * time
            )
            for use in uses
        )
    scheme = model.scheme[0], math.ceil(model.scheme[1] * time - 1e-9)
    conserved = _conserved([rate.form for rate in model.each_rate], domain)
    return AdditivePDE(domain, model.each_rate, uses, scheme, conserved).settled()


def _shares(form: RHSConfig, domain: Domain, axes: Sequence[int]) -> dict[int, tuple[float, ...]]:
    """By axis, the weight of each predicted channel's reaction term, so that the sum over the axes counts it once.

    The first axis that has the channel carries it. A source for only some axes brings that fraction of it. A mean over
    the axes would be wrong: swapping two components reverses a rotation such as the Coriolis force.
    """
    views = [[domain.components_along(axis)[name] for name in form.predicted] for axis in range(domain.dims)]
    ours, every = Counter(name for axis in axes for name in views[axis]), Counter(itertools.chain(*views))
    return {axis: tuple(ours.pop(name, 0) / every[name] for name in views[axis]) for axis in axes}


def _conserved(forms: Sequence[RHSConfig], domain: Domain) -> list[str]:
    """The channels whose mean every right-hand side conserves. A vector counts only as a whole."""
    if "open" in domain.boundaries:
        return []
    changed = {name for form in forms for name in form.predicted if name not in form.conserved}
    kept = {name for form in forms for name in form.conserved}
    vectors = {name: set(domain.vector_of(name)) for name in domain.predicted}
    return [name for name, vector in vectors.items() if vector & kept and not vector & changed]
