"""What trajectories show before anything is fitted: their noise, their spectra, and what they conserve."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import scipy.fft
import scipy.ndimage
from numpy.typing import NDArray

from prelowd_hpc.numerics.domain import Domain

Array = NDArray[np.float64]

NOISY = 1e-4  # of a field's spread: more noise than rounding leaves
_DIFFERENCES = 6  # the order of the differences that leave only noise
_OUTLIER = 5  # standard deviations of the noise
_FAINT_POWER = 1e-6  # of a spectrum's peak. Fainter waves do not narrow the test functions
_FAINT_COMPONENT = 0.03  # of the range of a vector's widest component


@dataclass(frozen=True)
class Statistics:
    """The noise, ranges, spectra and invariants of trajectories.

    Wavenumbers are in radians per cell, and frequencies in radians per snapshot.
    """

    noise: dict[str, float]  # the standard deviation of white noise, by channel
    spread: dict[str, float]  # each channel's standard deviation
    ranges: dict[str, tuple[float, float]]
    constant: tuple[str, ...]  # channels that hardly vary, so that nothing can be learned of them
    quotients: dict[str, dict[str, float]]  # for each scalar that a term may divide by, the most |channel| / scalar
    conserved: tuple[str, ...]  # fields whose mean does not change
    incompressible: tuple[str, ...]  # the first components of vectors that have no divergence
    corners: tuple[float, ...]  # for time and each axis: where the spectrum becomes faint or meets the noise
    bands: tuple[float, ...]  # for each axis: where it meets the noise
    wavenumbers: tuple[float, ...]  # for each axis: the root mean square
    roughness: tuple[float, ...]  # for time and each axis: the share of the signal in the spectrum's upper half


def measure(u: Array, domain: Domain, spacing: tuple[float, ...]) -> Statistics:
    """The statistics of trajectories, (samples, snapshots, channels, *grid), whose cells have this `spacing`."""
    channels = dict(zip(domain.channels, np.moveaxis(u, 2, 0), strict=True))
    ranges = {name: (float(values.min()), float(values.max())) for name, values in channels.items()}
    spread = {name: float(values.std()) for name, values in channels.items()}
    noise = {name: noise_level(one) if name in domain.predicted else 0.0 for name, one in channels.items()}
    constant = tuple(
        name
        for name, (low, high) in ranges.items()
        if high - low <= 1e-6 * max(abs(low), abs(high))
        or (name in domain.vector_of(name)[domain.dims :] and _is_faint(name, domain, spread, noise))
    )
    fields = [name for name in domain.predicted if name not in constant]
    periodic = [False, *(kind == "periodic" for kind in domain.boundaries)]
    floor = sum((noise[name] / spread[name]) ** 2 for name in fields)
    corners, bands, wavenumbers, roughness = [], [], [], []
    for axis, wraps in enumerate(periodic, start=1):
        k = 2 * np.pi * np.fft.rfftfreq(channels[domain.channels[0]].shape[axis])
        power = sum((_power(channels[name], axis, wraps) / spread[name] ** 2 for name in fields), 1e-300 + 0 * k)
        corners.append(_corner(k, power, 2 * floor + _FAINT_POWER * power.max()))
        bands.append(_corner(k, power, 2 * floor + 1e-14 * power.max()))
        signal = np.maximum(power - floor, 0) * (k <= bands[-1]) + 1e-300
        wavenumbers.append(math.sqrt(signal @ k**2 / signal.sum()))
        roughness.append(float(signal[k > np.pi / 2].sum() / signal.sum()))
    closed = set(domain.boundaries) <= {"periodic", "wall"}
    scalars = [name for name in domain.channels if name not in sum(domain.vectors, ())]
    positive = [name for name in scalars if ranges[name][0] > 0.01 * ranges[name][1] + 3 * noise[name]]
    return Statistics(
        noise,
        spread,
        ranges,
        constant,
        {
            name: {other: float((abs(one) / channels[name]).max()) for other, one in channels.items()}
            for name in positive
        },
        tuple(name for name in fields if closed and name in scalars and _keeps_its_mean(channels[name], noise[name])),
        tuple(
            vector[0]
            for vector in domain.vectors
            if closed and domain.dims > 1 and set(vector[: domain.dims]) <= set(fields)
            if _is_solenoidal([channels[name] for name in vector[: domain.dims]], spacing, corners[1:])
        ),
        tuple(corners),
        tuple(bands[1:]),
        tuple(wavenumbers[1:]),
        tuple(roughness),
    )


def noise_level(values: Array) -> float:
    """The standard deviation of white noise in one channel, (samples, snapshots, *grid).

    High differences along time and x remove whatever is smooth along either, and multiply white noise by a known
    factor. Their median ignores fronts.
    """
    for axis in (1, 2):
        order = min(_DIFFERENCES, values.shape[axis] - 1)
        values = np.diff(values, order, axis) / math.sqrt(math.comb(2 * order, order))
    return float(np.median(np.abs(values)) / 0.6745)


def without_outliers(u: Array, domain: Domain) -> tuple[Array, NDArray[np.int64]]:
    """Replace isolated outliers, such as a sensor's glitches, in trajectories (samples, snapshots, channels, *grid).

    An outlier lies beyond both of its neighbours in time and both along x, by twice what these differ among themselves
    plus several times the noise. Fronts lie between their neighbours, and narrow peaks last, so both are left alone.

    Returns:
        `u`, in which each has been overwritten by the mean of those four, and their number in each snapshot, (samples,
        snapshots).
    """
    counts = np.zeros(u.shape[:2], np.int64)
    for place in domain.indices(domain.predicted) if min(u.shape[1], u.shape[3]) > _DIFFERENCES else ():
        values = u[:, :, place]
        inner = values[:, 1:-1, 1:-1]
        around = values[:, :-2, 1:-1], values[:, 2:, 1:-1], values[:, 1:-1, :-2], values[:, 1:-1, 2:]
        low, high = functools.reduce(np.minimum, around), functools.reduce(np.maximum, around)
        margin = 2 * (high - low) + _OUTLIER * noise_level(values) + 0.01 * values.std()
        found = (inner > high + margin) | (inner < low - margin)
        inner[found] = sum(one[found] for one in around) / 4
        counts[:, 1:-1] += found.sum(tuple(range(2, found.ndim)))
    return u, counts


def _is_faint(name: str, domain: Domain, spread: dict[str, float], noise: dict[str, float]) -> bool:
    return spread[name] < _FAINT_COMPONENT * max(spread[one] for one in domain.vector_of(name)) + 1.1 * noise[name]


def _power(values: Array, axis: int, periodic: bool) -> Array:
    """The mean spectrum along an axis, scaled so that white noise has its variance at every wavenumber."""
    lines = np.moveaxis(values, axis, -1)
    points = lines.shape[-1]
    taper = np.ones(points) if periodic else np.hanning(points + 2)[1:-1]
    modes = scipy.fft.rfft((lines - lines.mean(-1, keepdims=True)) * taper)
    return np.asarray((np.abs(modes.reshape(-1, modes.shape[-1])) ** 2).mean(0) / (taper @ taper))


def _corner(k: Array, power: Array, level: float) -> float:
    """The wavenumber beyond which the spectrum stays below `level` on average."""
    excess_beyond = np.cumsum((power / level - 1)[:0:-1])[::-1]
    return float(k[1 + np.argmin(np.append(excess_beyond, 0)[1:])]) if len(k) > 1 else math.pi


def _keeps_its_mean(values: Array, noise: float) -> bool:
    flat = values.reshape(*values.shape[:2], -1)
    drift, change = flat.mean(2).std(1).mean(), flat.std(1).mean()
    return bool(drift <= 1e-4 * change + 1.5 * noise / math.sqrt(flat.shape[2]))


def _is_solenoidal(components: list[Array], spacing: tuple[float, ...], corners: list[float]) -> bool:
    """Whether the parts of the divergence cancel, once noise is smoothed away."""
    widths = [0, 0, *(max(2.5 / corner, 1.0) for corner in corners)]
    inside = (..., *(slice(min(int(4 * w), n // 3), -min(int(4 * w), n // 3)) for w, n in
                     zip(widths[2:], components[0].shape[2:], strict=True)))  # fmt: skip
    slopes = [
        scipy.ndimage.gaussian_filter(values[:, ::4], widths, [int(a == axis + 2) for a in range(values.ndim)])[inside]
        / h
        for axis, (values, h) in enumerate(zip(components, spacing, strict=True))
    ]
    return bool(np.square(sum(slopes)).sum() < 0.01 * sum(np.square(slope).sum() for slope in slopes))
