"""What makes values unfit to train on, and the words for it."""

import math

import numpy as np
from numpy.typing import NDArray

from prelowd_hpc.errors import InputError

# Norms are taken in float32, where the squares of values beyond these overflow or vanish.
SMALLEST, LARGEST = 1e-18, 1e15
_UNEVEN = 0.02  # of the usual step, by which one may differ
_COARSEST = 0.01  # of a field's variation, that two neighbouring values of float32 may lie apart


def check_times(where: str, times: NDArray[np.generic]) -> None:
    """Of the snapshots that are read, perhaps as a row for each trajectory."""
    values = times.astype(float)
    if (steps := np.diff(values)).size == 0:
        return
    usual = np.median(steps)
    rounding = 4 * float(np.spacing(np.abs(times).max())) if times.dtype.kind == "f" else 0
    odd = ~(np.abs(steps - usual) <= _UNEVEN * abs(usual) + np.nan_to_num(rounding))
    if usual < 0 and not odd.any():
        raise InputError(f"{where}: its times run backwards. Save the snapshots in the opposite order.")
    if odd.any():
        first = int(
            np.argwhere(~(np.abs(steps - steps.flat[0]) <= _UNEVEN * abs(steps.flat[0]) + rounding) | odd)[0, -1]
        )
        stops = f"keep the even part with --snapshots :{first + 1}, " if first > 1 else ""
        raise InputError(
            f"{where}: its times are not evenly spaced. The steps range from {np.nanmin(steps):.3g} to "
            f"{np.nanmax(steps):.3g}, and a model learns one step of one length. Interpolate the data to even times, "
            f"{stops}or take the steps for equal with --uneven-times (in a study: `snapshots`, `uneven_times: true`)."
        )


def check_resolved(where: str, sample: NDArray[np.float64], names: list[str]) -> None:
    """Of (trajectories, snapshots, channels, *grid), before it is rounded to float32."""
    offsets, lost = [], []
    for name, values in zip(names, np.moveaxis(sample, 2, 0), strict=True):
        with np.errstate(all="ignore"):
            mean, variation = values.mean(), values.reshape(len(values), -1).std(axis=1).max()
            apart = np.spacing(np.float32(abs(mean)))
            is_lost = 1e-13 * abs(mean) < variation < apart / _COARSEST and (values != values.astype("f4")).any()
        offsets.append(f"{round(mean, -math.ceil(math.log10(variation))):.15g}" if is_lost else "0")
        lost += [f"{name} is {mean:.9g} and varies by {variation:.2g}, while float32 has steps of {apart:.2g}"] * bool(
            is_lost
        )
    if lost:
        raise InputError(
            f"{where}: {lost[0]} there. Keep the variation by subtracting a constant first: --offset "
            f"{','.join(offsets)} (in a study: `offset: [{', '.join(offsets)}]`). Give every file the same."
        )


def is_blank(snapshot: NDArray[np.float32]) -> bool:
    """Whether it holds only what files are filled with before anything is written."""
    size = np.abs(snapshot)
    return bool((~((size >= SMALLEST) & (size <= LARGEST))).all())


def unfit(size: float) -> str:
    """Why a snapshot whose largest value has this size is refused."""
    if size < SMALLEST:
        return (
            f"all zero (or below {SMALLEST:g}), so the relative error is undefined. Leave the trajectory out, or "
            "rescale it"
        )
    if np.isfinite(size):
        return f"values above {LARGEST:g}, whose squares overflow. Rescale the data"
    return "NaN or infinity (in float32). Leave the trajectory out, or mend it"
