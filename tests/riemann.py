"""Exact solutions of Riemann problems, as conserved fields at the speeds x / t."""

import numpy as np
from scipy.optimize import brentq

GAMMA = 1.4


def _solve(left, right, speeds, sound, wave, state):
    """States are (density, velocity, pressure). `wave` gives the density and the change of velocity at a pressure."""
    pressure = brentq(lambda p: wave(left, p)[1] + wave(right, p)[1] + right[1] - left[1], 1e-12, 1e4)
    contact, sides = left[1] - wave(left, pressure)[1], []
    for sign, side in ((-1, left), (1, right)):
        pressures = np.geomspace(pressure, side[2], 400)
        densities, changes = np.array([wave(side, p) for p in pressures]).T
        velocities = side[1] + sign * changes
        fan = sign * velocities + sound(densities, pressures)
        if pressure > side[2]:
            shock = (densities[0] * contact - side[0] * side[1]) / (densities[0] - side[0])
            fan = sign * shock + np.linspace(0, 1e-9, 400)
        sides.append(state(*(np.interp(sign * speeds, fan, one) for one in (densities, velocities, pressures))))
    return np.where(speeds < contact, *sides)


def gas(left, right, speeds, gamma=GAMMA):
    """Density, momentum and energy of an ideal gas (Toro, 2009, chapter 4), from density, velocity and pressure."""

    def sound(density, pressure):
        return np.sqrt(gamma * pressure / density)

    def wave(side, p):
        density, _, pressure = side
        if p > pressure:
            behind = density * ((gamma + 1) * p + (gamma - 1) * pressure) / ((gamma - 1) * p + (gamma + 1) * pressure)
            return behind, np.sqrt(max((p - pressure) * (1 / density - 1 / behind), 0))
        behind = density * (p / pressure) ** (1 / gamma)
        return behind, 2 / (gamma - 1) * (sound(behind, p) - sound(density, pressure))

    return _solve(
        left, right, speeds, sound, wave, lambda d, v, p: np.stack([d, d * v, p / (gamma - 1) + d * v**2 / 2])
    )


def scalar(flux, left, right, speeds):
    """Osher's formula, which holds for any flux: the state between the two that minimises or maximises f(u) - s u."""
    states = np.linspace(left, right, 1001)
    return states[np.argmin(np.sign(right - left) * (flux(states) - speeds[..., None] * states), -1)][None]


def cell_averages(solution, cells, time):
    """On (-1/2, 1/2) at this time, (fields, cells)."""
    x = (np.arange(4 * cells) + 0.5) / (4 * cells) - 0.5
    values = solution(x / max(time, 1e-12))
    return values.reshape(len(values), cells, 4).mean(2)
