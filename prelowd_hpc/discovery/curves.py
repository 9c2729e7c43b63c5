"""An equation on a line as curves, for the report. Lengths are in cells and times in snapshots."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from prelowd_hpc.discovery.equation import Equation
from prelowd_hpc.discovery.model import EquationModel
from prelowd_hpc.discovery.statistics import Array

LineRate = Callable[[Array], Array]  # du/dt of one periodic line, (channels, points), per snapshot

_STATES = 41
_NUDGE = 1e-4  # of a channel's range


def curves_of(model: EquationModel, truth: LineRate | None) -> list[dict[str, Any]]:
    """Each field's reaction against its value, and the speed and diffusivity of small waves against their wavenumber.

    Returns:
        A panel for each plot: its axes `x` and `y` as a name with powers of length and time, the abscissae `at`, and
        the curves of the `model` and of the `truth`. There are none beyond 1D, or if no equation was found.
    """
    equation = model.equation()
    if model.domain.dims > 1 or not equation.diagnosis.found:
        return []
    ring = dataclasses.replace(model.domain, boundaries=("periodic",), fixed_values=())
    periodic = EquationModel(dataclasses.replace(equation, domain=ring), model.spacing, model.dt, 1).double()

    @torch.no_grad()
    def learned(u: Array) -> Array:
        return np.asarray(model.dt * periodic.rate(torch.from_numpy(u)[None])[0].numpy())

    sides = {"model": learned} | ({"truth": truth} if truth else {})
    reacts = any(not part.axes for part in equation.parts)
    with np.errstate(all="ignore"):
        return [*(_reactions(equation, sides) if reacts else ()), *_waves(equation, sides, model.spacing[0])]


def _middle(equation: Equation) -> Array:
    """The constant state in the middle of each channel's range, (channels, points)."""
    domain = equation.domain
    return np.repeat([[np.mean(equation.ranges[name])] for name in domain.channels], domain.grid[0], 1)


def _reactions(equation: Equation, sides: dict[str, LineRate]) -> Iterator[dict[str, Any]]:
    names, rows = equation.domain.predicted, equation.domain.indices(equation.domain.predicted)
    for name, place in zip(names, rows, strict=True):
        values, states = np.linspace(*equation.ranges[name], _STATES), np.stack([_middle(equation)] * _STATES)
        states[:, place] = values[:, None]
        curves = {side: np.nan_to_num([f(u)[rows, 0] for u in states]).T.tolist() for side, f in sides.items()}
        yield {"x": [name, 0, 0], "y": ["reaction", 0, -1], "at": values.tolist(), "names": list(names)} | curves


def _waves(equation: Equation, sides: dict[str, LineRate], spacing: float) -> Iterator[dict[str, Any]]:
    """From the linearisation without the reaction, as far as the data held such waves."""
    domain, state = equation.domain, _middle(equation)
    k, rows = 2 * np.pi * np.fft.rfftfreq(domain.grid[0]), domain.indices(domain.predicted)
    shown, growth = (k > 0) & (k < np.pi) & (k <= spacing * max(equation.band, 3 * equation.wavenumber)), {}
    for side, f in sides.items():
        answers = []
        for row in rows:
            impulse = np.zeros_like(state)
            impulse[row, 0] = size = _NUDGE * (np.ptp(equation.ranges[domain.channels[row]]) or 1)
            answers.append(np.fft.rfft(f(state + impulse) - f(state - impulse))[rows] / (2 * size))
        matrices = np.nan_to_num(answers).T
        growth[side] = np.linalg.eigvals(matrices[shown] - matrices[0]).T
    for label, power, part in (("speed", 1, np.imag), ("diffusivity", 2, np.real)):
        curves = {side: np.sort(-part(one) / k[shown] ** power, 0).round(9).tolist() for side, one in growth.items()}
        yield {"x": ["wavenumber", -1, 0], "y": [label, power, -1], "at": k[shown].tolist(), "names": []} | curves
