"""Time steps under error control, by halving and doubling. So an exponential integrator needs few sets of weights."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[np.float64]
State = tuple[Tensor, ...]  # a solution and, if the method keeps it, its explicit rate of change. Each is (batch, ...)
# Takes a state and a step, as a share of the whole interval. Returns the next state, and each sample's `error_ratios`.
Step = Callable[[State, float], tuple[State, Array]]

MOST_HALVINGS = 6


def error_ratios(error: Array, change: Array, size: Array, tolerance: float, dtype: torch.dtype) -> Array:
    """Each sample's error over what is allowed, in its worst channel.

    Args:
        error: The norm of a step's estimated error, (batch, channels), with each channel in a unit near its size.
        change: That of the step's change.
        size: That of the state. An error that is as small as its rounding is always allowed.
        tolerance: The share of the change that the error may be.
        dtype: Of the state.
    """
    allowed = tolerance * change + torch.finfo(dtype).eps * size.max(1, keepdims=True) + 1e-300
    with np.errstate(all="ignore"):
        return np.asarray((error / allowed).max(1))


def integrate(step: Step, state: State, count: int) -> State:
    """Cover an interval in `count` equal steps, and halve those whose error is too large, at most six times.

    The steps of each sample depend on that sample alone. The estimate is taken to be of third order at most, as that of
    Runge-Kutta 4(3) is (Hairer, Norsett and Wanner, 1993, section II.4). kernels/spectral.h follows the same rule.
    """
    end = count << MOST_HALVINGS
    times, levels = [0] * len(state[0]), [0] * len(state[0])
    while (due := min(zip(times, levels, strict=True)))[0] < end:
        now, level = due
        new, ratios = step(state, 1 / (count << level))
        length, passed = 1 << (MOST_HALVINGS - level), [False] * len(times)
        for sample, ratio in enumerate(ratios.tolist()):
            if (times[sample], levels[sample]) != due:
                continue
            if ratio <= 1 or level == MOST_HALVINGS:
                passed[sample] = True
                times[sample] = now + length if ratio < np.inf else end  # it has blown up
                levels[sample] -= level > 0 and ratio < 1 / 16 and (now + length) % (2 * length) == 0
            else:
                levels[sample] = min(level + (1 if ratio < 8 else 2), MOST_HALVINGS)
        if all(passed):
            state = new
        elif any(passed):
            mask = torch.tensor(passed, device=new[0].device).view(-1, *[1] * (new[0].ndim - 1))
            state = tuple(torch.where(mask, *pair) for pair in zip(new, state, strict=True))
    return state
