"""Whether a fit is good, and if not, why."""

import math
from collections.abc import Sequence

from prelowd_hpc.discovery.equation import Diagnosis, Estimate
from prelowd_hpc.discovery.statistics import Statistics

POOR, _NONE = 0.05, 0.7  # shares of the rate of change that are left unexplained
_UNSURE_ERROR, _UNSURE_INCLUSION = 0.1, 0.6
_ROUGH = 1e-3  # the share of the signal's energy in waves of under four points, from which an axis is unresolved


def is_resolved(statistics: Statistics) -> bool:
    """Whether the fields vary smoothly from point to point, and from snapshot to snapshot."""
    return max(statistics.roughness) <= _ROUGH


def diagnose(
    estimates: Sequence[Estimate],
    residual: float,
    unexplained: float,
    statistics: Statistics,
    is_correlated: bool,
    is_tied: bool,
) -> Diagnosis:
    """Judge a fit.

    Args:
        estimates: Its terms.
        residual: The share of the rate of change that it leaves, in the worst field.
        unexplained: What remains of that once the noise is allowed for.
        statistics: Of the data.
        is_correlated: Whether the residual is put down to noise that `statistics` does not measure.
        is_tied: Whether another term would fit as well in the place of one of its own.
    """
    levels = [
        level / statistics.spread[name] for name, level in statistics.noise.items() if name not in statistics.constant
    ]
    noise, (in_time, *in_space) = max(levels, default=0.0), statistics.roughness
    noisy = f"the data has about {100 * noise:.2g}% of noise"
    if is_correlated:
        noisy = "what is left averages out over time, as noise does that is not white"
    is_noise = is_correlated or (noise > 1e-3 and unexplained < residual / math.sqrt(2))
    is_unsure = is_tied or any(
        one.error > _UNSURE_ERROR * abs(one.coefficient) or one.inclusion < _UNSURE_INCLUSION
        for one in estimates
        if not one.term.neuron
    )
    if is_noise and (is_unsure or residual > _NONE):
        cause, why = "noise", f"{noisy}. More trajectories, snapshots or points would average it out."
    elif is_noise or unexplained < POOR:
        left = f"{100 * unexplained:.2g}% of the rate of change unexplained"
        text = (
            f"Up to noise, the equation explains the rate of change: {noisy}."
            if is_noise
            else f"The equation leaves {left}."
        )
        return Diagnosis(unexplained, noise, text=text)
    elif in_time > max(_ROUGH, *in_space):
        cause, why = "time step", "the snapshots are too far apart, or unrelated. Save them more often."
    elif max(in_space) > _ROUGH:
        cause, why = (
            "grid",
            "the grid does not resolve the fields, which have fronts or waves of a few cells. Use a finer one.",
        )
    else:
        cause = "missing terms"
        why = (
            "the data is well resolved, so terms are missing. Add `terms`, raise `degree`, or give the fields "
            "that are lacking."
        )
        if noise > POOR:  # a weak term is then not significant, which looks the same
            why = f"terms are missing, or hidden as {noisy}. Give more data, add `terms`, or raise `degree`."
    left = f"leaves {min(residual, 1):.0%} of the rate of change"
    found = residual <= _NONE
    verdict = f"The fit is poor, and {left}" if found else f"No equation was found, as the best fit {left}"
    other = "" if found else " Or no PDE made this data."
    return Diagnosis(min(unexplained, 1.0), noise, cause, found, f"{verdict}: {why}{other}")
