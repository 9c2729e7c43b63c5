"""Which axis of a plain array is which. Letters: n trajectories, t time, c channels, x, y and z space."""

from prelowd_hpc.errors import InputError

SPACE = "xyz"
_SMALLEST_GRID = 8  # a shorter axis may well be channels


def infer(shape: tuple[int, ...], where: str, wanted: tuple[int, int] | None = None) -> str:
    """The axes of (trajectories, snapshots, *grid) with perhaps a channel axis first or last, if only one reading fits.

    `wanted` is a model's (dimensions, channels), which settles most cases.
    """
    rest = shape[2:]
    if wanted and len(shape) == wanted[0] and wanted[1] == 1:
        return SPACE[: len(shape)]
    readings = {"nt" + SPACE[: len(rest)]: (rest, 1)} if 1 <= len(rest) <= 3 else {}
    if 2 <= len(rest) <= 4:
        space = SPACE[: len(rest) - 1]
        readings |= {f"ntc{space}": (rest[1:], rest[0]), f"nt{space}c": (rest[:-1], rest[-1])}
    readings = {axes: reading for axes, reading in readings.items() if min(reading[0]) > 1}
    if wanted:
        likely = [axes for axes, (grid, channels) in readings.items() if (len(grid), channels) == wanted]
    else:
        likely = [axes for axes, (_, channels) in readings.items() if channels < _SMALLEST_GRID]
    if len(likely) == 1:
        return likely[0]
    option = "--axes (in a study: `axes`)"
    if not (likely or readings):
        raise InputError(
            f"{where} has shape {shape}, which is not (trajectories, snapshots, *grid). "
            f"Name its axes with {option}, from n (trajectories), t, c (channels), x, y and z; for example tx."
        )
    choices = "".join(
        f"\n  {axes}: a {' x '.join(map(str, readings[axes][0]))} grid with {readings[axes][1]} channel(s)"
        for axes in likely or readings
    )
    problem = "fits no reading that the model takes" if wanted and not likely else "is ambiguous"
    raise InputError(f"{where} has shape {shape}, which {problem}. Settle it with {option}:{choices}")
