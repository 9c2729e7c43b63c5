"""The spacing, time step, units and range of some data. A model keeps those of the data that it was fitted to."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from prelowd_hpc.errors import InputError


@dataclass(frozen=True)
class DataInfo:
    """What the values of an array do not say. An unknown entry is None, and a tuple of unknowns may be empty.

    Channels go by their places in `Domain.channels`.

    Attributes:
        spacing: The width of a cell along each axis, in `length_units`.
        dt: The time between two snapshots, in `time_units`.
        length_units: The unit of each axis, such as "m".
        time_units: The unit of `dt`, such as "s".
        field_units: The unit of each channel.
        offsets: The constant that is subtracted from each channel before it is rounded to float32.
        value_range: The lowest and highest value of each channel, with its offset.
        origin: The coordinate of the first cell's centre along each axis, in cell widths.
    """

    spacing: tuple[float | None, ...] = ()
    dt: float | None = None
    length_units: tuple[str | None, ...] = ()
    time_units: str | None = None
    field_units: tuple[str | None, ...] = ()
    offsets: tuple[float, ...] = ()
    value_range: tuple[tuple[float, float], ...] = ()
    origin: tuple[float | None, ...] = ()

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "DataInfo":
        """Rebuild it from `dataclasses.asdict`, perhaps by way of JSON."""
        return cls(**{key: _as_tuples(value) for key, value in stored.items()})

    def spacing_of(self, axis: int) -> tuple[float | None, str | None]:
        """The spacing along an axis and its units. Axes that the data lacks count as copies of its first."""
        axis = axis if axis < len(self.spacing) else 0
        return _entry(self.spacing, axis), _entry(self.length_units, axis)

    def units_of(self, channel: int) -> str | None:
        """The physical units of the channel at this index, or None if they are unknown."""
        return _entry(self.field_units, channel)

    def offset_of(self, channel: int) -> float:
        """The constant that is subtracted from the channel at this index, in its units. 0 if there is none."""
        return _entry(self.offsets, channel) or 0.0

    def spacing_ratios(self, other: "DataInfo", dims: int) -> tuple[float | None, ...]:
        """The spacing along each of `dims` axes over that of `other`, or None where either is unknown."""
        return tuple(_ratio(self.spacing_of(axis), other.spacing_of(axis), "spacing") for axis in range(dims))

    def dt_ratio(self, other: "DataInfo") -> float | None:
        """The time step over that of `other`, or None if either is unknown."""
        return _ratio((self.dt, self.time_units), (other.dt, other.time_units), "time step")

    def with_range_of(self, values: Any) -> "DataInfo":
        """Return a copy whose `value_range` is that of `values`, with the offsets added back.

        Args:
            values: An array or tensor, (samples, snapshots, channels, *grid), less the offsets.
        """
        channels = [(values[:, :, place], self.offset_of(place)) for place in range(values.shape[2])]
        ranges = tuple((float(one.min()) + offset, float(one.max()) + offset) for one, offset in channels)
        return dataclasses.replace(self, value_range=ranges)


def unit_conversion(source: str | None, target: str | None, what: str) -> tuple[float, float]:
    """Find (scale, shift) such that `scale * value + shift` turns a value in `source` units into `target` units.

    Args:
        source: Units as CF or Pint spell them, such as "m s-1", "m/s" or "degC". None stands for the other's.
        target: The units to convert to, spelt in the same way.
        what: The quantity, for the message.

    Raises:
        InputError: If the units differ and cannot be converted.
    """
    if not source or not target or source == target:
        return 1.0, 0.0
    registry = _unit_registry()
    try:
        zero, one = (registry.Quantity(value, _in_pint_syntax(source)) for value in (0.0, 1.0))
        converted = zero.to(_in_pint_syntax(target))
        return float((one - zero).to((converted - converted).units).magnitude), float(converted.magnitude)
    except Exception as error:  # Pint's parser raises built-in errors of many kinds
        raise InputError(
            f"{what} is in {source!r}, which cannot be converted to {target!r}. Correct its `units` attribute, or "
            "remove it if the two are the same."
        ) from error


def quantity(value: float, units: str | None) -> str:
    """A number with its units, for a message."""
    return f"{value:.6g} {units}" if units else f"{value:.6g}"


@functools.cache
def _unit_registry() -> Any:
    import pint  # 1.5 s with its registry, which only data in other units pays

    return pint.UnitRegistry()


def _in_pint_syntax(units: str) -> str:
    """CF writes powers without a sign, as in m2 s-1, and gives degrees a direction."""
    return re.sub(r"(?<=[A-Za-z])(-?\d+)\b", r"**\1", re.sub(r"(degrees?)_(east|north|[EN])\b", r"\1", units))


def _ratio(ours: tuple[float | None, str | None], theirs: tuple[float | None, str | None], what: str) -> float | None:
    if ours[0] is None or theirs[0] is None:
        return None
    ratio = ours[0] * unit_conversion(ours[1], theirs[1], f"The {what}")[0] / theirs[0]
    return float(f"{ratio:.7g}")  # so that 0.3 / 0.1 is 3, also from float32 coordinates


def _entry(values: tuple[Any, ...], place: int) -> Any:
    return values[place] if place < len(values) else None


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list | tuple) else value
