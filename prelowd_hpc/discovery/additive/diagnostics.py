"""What a rate on a line has learned, as curves. Lengths are in cells and times in snapshots."""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from prelowd_hpc.discovery.additive.pde import AdditivePDE
from prelowd_hpc.discovery.additive.rhs import AxisRHS

Doubles = NDArray[np.float64]
LineRate = Callable[[Doubles], Doubles]  # du/dt of one periodic line, (channels, points)

_STATES = 41
_NUDGE = 1e-4  # of a channel's scale


def described(model: AdditivePDE, truth: LineRate | None) -> dict[str, Any]:
    rate, points = copy.deepcopy(model.each_rate[0]).cpu(), model.domain.grid[0]
    ring = dataclasses.replace(model.domain, boundaries=("periodic",), fixed_values=())
    periodic = AdditivePDE(ring, [rate], model.uses, conserved=model.conserved).double()

    @torch.no_grad()
    def learned(u: Doubles) -> Doubles:
        return periodic.rate(torch.from_numpy(u)[None])[0].numpy()

    sides = {"model": learned} | ({"truth": truth} if truth else {})
    reacts = rate.reaction.columns or rate.pointwise
    return {
        "summary": _summary(rate),
        "panels": [*(_reactions(rate, sides, points) if reacts else ()), *_waves(rate, sides, points)],
    }


def _summary(rate: AxisRHS) -> str:
    form = rate.form
    counts = {"reaction": rate.reaction, "flux or drift": rate.transport, "linear": rate.symbol}
    terms = ", ".join(f"{int(one.free.sum())} {name}" for name, one in counts.items())
    networks = f"networks of width {form.width}{', trained on mirror images too' * form.mirrored}"
    cut = f" Its polynomials see the lowest {form.cutoff / math.pi:.0%} of the spectrum." * (form.cutoff < math.pi)
    left_out = f" Left out, as they hardly vary on the lines: {', '.join(form.silent)}." * bool(form.silent)
    return (
        f"Terms: {terms}; {networks if form.width else 'no network'}. "
        f"Conserved: {', '.join(form.conserved) or 'nothing'}. Substeps: {form.substeps}, of order {form.order}.{cut}"
        + left_out
    )


def _level(state: Doubles, points: int) -> Doubles:
    return np.repeat(state[:, None], points, 1)


def _reactions(rate: AxisRHS, sides: dict[str, LineRate], points: int) -> Iterator[dict[str, Any]]:
    """The rate of a constant field, as one channel runs over its range and the others stay at their means."""
    names, rows = rate.form.predicted, rate.indices(rate.form.predicted)
    for name, place in zip(names, rows, strict=True):
        states = np.tile(rate.shift.numpy(), (_STATES, 1))
        states[:, place] = np.linspace(rate.reach[0, place].item(), rate.reach[1, place].item(), _STATES)
        curves = {
            side: np.array([f(_level(u, points))[rows, 0] for u in states]).T.tolist() for side, f in sides.items()
        }
        axes = {"x": [name, 0, 0], "y": ["reaction", 0, -1]}
        yield axes | {"at": states[:, place].tolist(), "names": list(names)} | curves


def _waves(rate: AxisRHS, sides: dict[str, LineRate], points: int) -> Iterator[dict[str, Any]]:
    """Small waves on the mean state, without the reaction, as far as the lines held such waves."""
    k, rows = 2 * np.pi * np.fft.rfftfreq(points), rate.indices(rate.form.predicted)
    shown = (k > 0) & (k < np.pi) & (k <= max(rate.growing_below.item(), 3 * rate.wavenumber.item()))
    level, growth = _level(rate.shift.numpy(), points), {}
    for side, f in sides.items():
        answers = []
        for row in rows:
            impulse = np.zeros_like(level)
            impulse[row, 0] = size = _NUDGE * rate.scale[row].item()
            answers.append(np.fft.rfft(f(level + impulse) - f(level - impulse))[rows] / (2 * size))
        matrices = np.array(answers).T
        growth[side] = np.linalg.eigvals(matrices[shown] - matrices[0]).T
    for label, power, part in (("speed", 1, np.imag), ("diffusivity", 2, np.real)):
        curves = {side: np.sort(-part(one) / k[shown] ** power, 0).round(9).tolist() for side, one in growth.items()}
        yield {"x": ["wavenumber", -1, 0], "y": [label, power, -1], "at": k[shown].tolist(), "names": []} | curves
