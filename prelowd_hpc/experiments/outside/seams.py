"""Whether data has the boundaries that it is said to have: continued beyond them, is the first step like the others?"""

import numpy as np
from numpy.typing import NDArray

from prelowd_hpc.experiments.outside.axes import SPACE
from prelowd_hpc.numerics.domain import Domain

NOT_PERIODIC = (
    "Taken as periodic, it will have large errors at the edges. Say what is there with the dataset's `boundaries`: "
    "wall, fixed or open."
)


DROP_END_POINT = "--drop-end-point (in a study: `drop_end_point: true`)"


def repeating(sample: NDArray[np.floating]) -> str:
    """The axes whose last point is the first again. Ends that are equal for being fixed or mirrored do not count."""
    found = ""
    for axis, letter in enumerate(SPACE[: sample.ndim - 2]):
        u = np.moveaxis(np.nan_to_num(sample.astype(float)), axis + 2, 0)
        close = 1e-3 * np.sqrt(np.square(np.diff(u, axis=0)).mean())
        if len(u) > 3 and np.abs(u[0] - u[-1]).max() < close < np.abs(u[1] - u[-2]).max():
            found += letter * bool(np.ptp(np.moveaxis(u[0], 1, 0).reshape(u.shape[2], -1), axis=1).max() > close)
    return found


def misfit(sample: NDArray[np.float32], domain: Domain) -> str | None:
    """Of (snapshots, channels, *grid): words to follow the file's name."""
    if twice := [axis for axis in repeating(sample) if domain.boundaries[SPACE.index(axis)] == "periodic"]:
        return (
            f"repeats its first point at the end of {' and '.join(twice)}, so the period would be one point too long. "
            f"Leave that point out with {DROP_END_POINT}."
        )
    for axis, kind in enumerate(domain.boundaries):
        u = np.moveaxis(np.nan_to_num(sample.astype(float)), (1, axis + 2), (0, 1))
        u = u.reshape(*u.shape[:2], -1)  # (channels, points, all else)
        steps = np.square(np.diff(u, axis=1)).mean(axis=2)
        usual = 10 * np.max([steps.mean(axis=1), steps[:, 0], steps[:, -1]], axis=0)
        if kind == "periodic" and np.any(np.square(u[:, 0] - u[:, -1]).mean(axis=1) > usual):
            return f"does not look periodic along {SPACE[axis]}: its ends do not meet. {NOT_PERIODIC}"
        ends = {name: pair for at, name, *pair in domain.fixed_values if at == axis}
        for place, (name, sign) in enumerate(zip(domain.channels, domain.reflection_signs(axis), strict=True)):
            values = np.reshape(ends.get(name, (0, 0)), (2, 1))
            if sign < 0 and np.square(2 * (u[place, [0, -1]] - values)).mean(axis=1).max() > usual[place]:
                way_out = (
                    "Give the values, as in `boundaries: {fixed: [0, 1]}`, or use `open` if they differ between runs."
                    if kind == "fixed"
                    else "Check the order of `vectors`, or use `open`."
                )
                low, high = u[place, [0, -1]].mean(axis=1)
                return (
                    f"does not fit the boundary `{kind}` along {SPACE[axis]}: {name} should be {values[0, 0]:g} and "
                    f"{values[1, 0]:g} at the ends, and averages {low:.3g} and {high:.3g} beside them. {way_out}"
                )
    return None
