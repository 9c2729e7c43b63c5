"""The values of a Dataset's fields as plain blocks, and what makes them unfit for a model."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import DTypeLike, NDArray

from prelowd_hpc.errors import InputError
from prelowd_hpc.io.grid import Coordinate

# Norms are taken in float32, where the squares of values beyond these vanish or overflow.
SMALLEST, LARGEST = 1e-18, 1e15
_SAMPLE_VALUES = 2**17  # of each channel
_UNEVEN = 0.02  # of the usual time step, by which one may differ


@dataclass(frozen=True)
class Channel:
    """A variable of the Dataset. A channel's value is `scale` times the variable's, plus `shift`."""

    variable: str
    is_predicted: bool = True
    scale: float = 1.0
    shift: float = 0.0

    def to_source(self, values: Any) -> Any:
        """Convert values from the channel's units back to the variable's."""
        return values if (self.scale, self.shift) == (1, 0) else (np.asarray(values, float) - self.shift) / self.scale


@dataclass(frozen=True, eq=False)
class StoredFields:
    """Channels on the source's own points, with every axis ascending.

    Attributes:
        dataset: As `read` returns it.
        name: The data's name in messages.
        time: Its coordinate. Data without one has a single snapshot.
        space: The coordinates of x, y and z, as far as it has them.
        channels: What is read.
    """

    dataset: xr.Dataset
    name: str
    time: Coordinate
    space: dict[str, Coordinate]
    channels: Sequence[Channel]

    @property
    def count(self) -> int:
        """The number of trajectories."""
        return self.dataset.sizes.get("sample", 1)

    def read(self, rows: range, steps: range, dtype: DTypeLike, strides: Sequence[int] = (1, 1, 1)) -> NDArray[Any]:
        """Read these trajectories and snapshots, unchecked: (samples, times, channels, *points)."""
        coordinates = {"time": self.time} | self.space
        wanted = {"sample": rows, "time": steps}
        wanted |= {dim: range(by // 2, self.space[dim].size, by) for dim, by in zip(self.space, strides, strict=False)}
        flipped = [dim for dim, coordinate in coordinates.items() if coordinate.descends and wanted[dim]]
        for dim in flipped:
            last = coordinates[dim].size - 1
            wanted[dim] = range(last - wanted[dim][-1], last - wanted[dim][0] + 1, wanted[dim].step)
        lengths = [len(indices) for indices in wanted.values()]
        block = np.empty((*lengths[:2], len(self.channels), *lengths[2:]), dtype)
        for place, channel in enumerate(self.channels):
            variable = self.dataset.variables[channel.variable]
            key = tuple(as_slice(wanted[str(dim)]) for dim in variable.dims)
            try:
                values = np.asarray(variable[key].values)
            except OSError as error:
                raise InputError(f"{self._where(rows[0])}: damaged ({error}). Copy it again.") from error
            # In NumPy, since xarray's lazy transposition is slow.
            values = values.transpose([variable.dims.index(dim) for dim in wanted if dim in variable.dims])
            values = values.reshape([len(wanted[dim]) if dim in variable.dims else 1 for dim in wanted])
            values = np.flip(values, tuple(map(list(wanted).index, flipped)))
            with np.errstate(over="ignore", invalid="ignore"):  # it shows as infinity, which `check_values` reports
                is_plain = (channel.scale, channel.shift) == (1, 0)
                block[:, :, place] = values if is_plain else values.astype(float) * channel.scale + channel.shift
        return block

    def sample(self, whole_axis: int | None = None) -> NDArray[np.float64]:
        """Read a few finite snapshots from all over the data, thinned in space: (samples, times, channels, *points).

        Args:
            whole_axis: An axis to keep all points of, for judging its boundaries. The first snapshot is then left out
                if there are more, since a start need not obey them.
        """
        sizes = [coordinate.size for coordinate in self.space.values()]
        most = 2 * 2 ** (9 // len(sizes))  # 1,024 points of a line, 32 x 32 of a plane
        strides = [1 if axis == whole_axis else max(1, size // most) for axis, size in enumerate(sizes)]
        room = max(2, _SAMPLE_VALUES // math.prod(size // by for size, by in zip(sizes, strides, strict=True)))
        first = int(whole_axis is not None and self.time.size > 1)
        steps = _spread(range(first, self.time.size), min(64, max(2, math.isqrt(room), room // self.count)))
        values = self.read(_spread(range(self.count), min(64, room // len(steps))), steps, float, strides)
        is_fit = (np.abs(values) <= LARGEST).reshape(*values.shape[:2], -1).all(2)
        if not is_fit.any():  # only a start may be left
            values = self.read(range(1), range(1), float, strides)
            self.check_values(values, range(1), range(1), may_be_zero=True)
            return values
        values[~is_fit] = values[is_fit][0]  # an unfit snapshot is refused if it is ever read
        return values

    def check_times(self) -> None:
        """Refuse unequal time steps."""
        if self.time.values is None or self.time.size < 2:
            return
        steps = np.diff(self.time.values)
        usual = np.median(steps)
        room = _UNEVEN * abs(usual) + 4 * self.time.rounding
        if (np.abs(steps - usual) <= room).all() and usual > 0:
            return
        self._check_written(0)  # the times of snapshots that were never written are missing too
        even = int(np.argmin(np.abs(steps - steps[0]) <= room))
        stops = f"keep the even part with --snapshots :{even + 1}, " if even > 1 and not self.time.descends else ""
        raise InputError(
            f"{self.name}: its times are not evenly spaced. The steps range from {np.nanmin(steps):.3g} to "
            f"{np.nanmax(steps):.3g}, and a model takes steps of one length. Interpolate the data to even times "
            f"(xarray's `interp`), {stops}or take the steps for equal with --uneven-times (in a study: `snapshots`, "
            "`uneven_times: true`)."
        )

    def check_values(self, values: NDArray[Any], rows: range, steps: range, may_be_zero: bool) -> None:
        """Refuse a block from `read` that holds NaN, overflows, or snapshots that were never written.

        A trajectory may always start from rest. Only with `may_be_zero` may it be zero after it has moved.
        """
        flat = values.reshape(len(rows), len(steps), math.prod(values.shape[2:]))
        sizes = np.maximum(flat.max(axis=2), -flat.min(axis=2))
        is_zero = (sizes < SMALLEST) & (not may_be_zero)
        for row, time in np.argwhere(~(sizes <= LARGEST) | is_zero):
            if time and is_zero[row, time - 1] and is_zero[row, time]:
                continue
            self._check_written(rows[row])
            if is_zero[row, time] and (steps[time] == 0 or self._is_blank(rows[row], steps[time] - 1)):
                continue
            raise InputError(f"{self._where(rows[row])}, snapshot {steps[time]}: {_why_unfit(sizes[row, time])}.")

    def _is_blank(self, row: int, step: int) -> bool:
        """Whether the fields hold only what files are filled with before anything is written."""
        snapshot = self.read(range(row, row + 1), range(step, step + 1), np.float32)[0, 0]
        size = np.abs(snapshot[[channel.is_predicted for channel in self.channels]])
        return not ((size >= SMALLEST) & (size <= LARGEST)).any()

    def _check_written(self, row: int) -> None:
        if blank := list(itertools.takewhile(lambda step: self._is_blank(row, step), reversed(range(self.time.size)))):
            keep = f", or keep what all have with --snapshots :{blank[-1]}" if blank[-1] > 1 else ""
            raise InputError(
                f"{self._where(row)}, snapshot {blank[-1]}: all zero or fill values from here to the end. They were "
                f"never written, as when a job dies, or the solver blew up. Leave the trajectory out{keep}."
            )

    def _where(self, row: int) -> str:
        for file, count in self.dataset.encoding.get("parts", ()):
            if row < count:
                return f"{file}, trajectory {row}"
            row -= count
        return f"{self.name}, trajectory {row}"


def as_slice(indices: range) -> slice:
    return slice(indices.start, indices.stop, indices.step)


def _spread(indices: range, most: int) -> range:
    """Pick at most `most` evenly spaced indices, from the first to near the last."""
    return indices[:: math.ceil((len(indices) - 1) / (most - 1)) or 1] if most > 1 else indices[:1]


def _why_unfit(size: float) -> str:
    if size < SMALLEST:
        return (
            f"all zero (or below {SMALLEST:g}), so the relative error is undefined. Leave the trajectory out, or "
            "rescale it"
        )
    if np.isfinite(size):
        return f"values above {LARGEST:g}, whose squares overflow. Rescale the data"
    return "NaN or infinity (in float32). Leave the trajectory out, or mend it"
