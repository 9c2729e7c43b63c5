"""What a problem's snapshots hold, and what lies beyond their edges."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

BOUNDARIES = ("periodic", "wall", "fixed", "open")
MIRRORED = ("wall", "fixed")


@dataclass(frozen=True)
class Domain:
    """A snapshot is (channels, *grid), with values at cell centres.

    `parameters` and `static` name channels that a model reads and does not predict. A parameter is one number per
    trajectory, repeated over the grid.
    """

    boundaries: tuple[str, ...]  # one per axis
    channels: tuple[str, ...] = ("u",)
    grid: tuple[int, ...] = ()  # that of the training data, if there was any
    vectors: tuple[tuple[str, ...], ...] = ()  # components in the order of the axes. A line may have further ones
    parameters: tuple[str, ...] = ()
    static: tuple[str, ...] = ()
    fixed_values: tuple[tuple[int, str, float, float], ...] = ()  # (axis, channel, low end, high end), if not zero

    @classmethod
    def plain(cls, dims: int, channels: int = 1, grid: Sequence[int] = ()) -> "Domain":
        """Periodic, with scalars that are all predicted."""
        return cls(("periodic",) * dims, default_names(channels), tuple(grid))

    @property
    def dims(self) -> int:
        return len(self.boundaries)

    @property
    def is_periodic(self) -> bool:
        return set(self.boundaries) == {"periodic"}

    @property
    def predicted(self) -> tuple[str, ...]:
        return tuple(name for name in self.channels if name not in (*self.parameters, *self.static))

    def indices(self, names: Sequence[str]) -> list[int]:
        return [self.channels.index(name) for name in names]

    def vector_of(self, name: str) -> tuple[str, ...]:
        """The components of this channel's vector, or just itself."""
        return next((vector for vector in self.vectors if name in vector), (name,))

    def components_along(self, axis: int) -> dict[str, str]:
        """What a line along `axis` sees in each channel's place: a vector's first component and that axis's swap."""
        names = {name: name for name in self.channels}
        for vector in self.vectors:
            names |= {vector[0]: vector[axis], vector[axis]: vector[0]}
        return names

    def reflection_signs(self, axis: int) -> tuple[int, ...]:
        """By which each channel is mirrored at a wall or a fixed value."""
        normal = {vector[axis] for vector in self.vectors if axis < len(vector)}
        odd = {"wall": normal, "fixed": normal | set(self.predicted)}.get(self.boundaries[axis], set())
        return tuple(-1 if name in odd else 1 for name in self.channels)

    def padded_shape(self, grid: Sequence[int]) -> tuple[int, ...]:
        """The periodic grid that a field is continued to: mirrored at walls and fixed values, padded where open."""
        pairs = zip(self.boundaries, grid, strict=True)
        return tuple({"periodic": n, "open": n + math.ceil(n / 4)}.get(kind, 2 * n) for kind, n in pairs)

    def unmirrored(self) -> "Domain":
        """What is left to continue for a network that knows walls and fixed values itself."""
        kinds = tuple("periodic" if kind in MIRRORED else kind for kind in self.boundaries)
        return dataclasses.replace(self, boundaries=kinds)

    def continued(self) -> "Domain":
        """As a network that assumes periodic data sees it."""
        grid = self.padded_shape(self.grid) if self.grid else ()
        return dataclasses.replace(self, boundaries=("periodic",) * self.dims, grid=grid, fixed_values=())

    def along(self, dims: int) -> tuple[str, ...]:
        """The channels less the components across the first `dims` axes."""
        across = {name for vector in self.vectors for name in vector[dims:]}
        return tuple(name for name in self.channels if name not in across)

    def reduced(self, dims: int, channels: Sequence[str], grid: Sequence[int] = ()) -> "Domain":
        """The first `dims` axes with these of the channels."""

        def kept(names: Sequence[str]) -> tuple[str, ...]:
            return tuple(name for name in names if name in channels)

        return Domain(
            self.boundaries[:dims],
            tuple(channels),
            tuple(grid),
            tuple(filter(None, map(kept, self.vectors))),
            kept(self.parameters),
            kept(self.static),
            tuple(entry for entry in self.fixed_values if entry[0] < dims and entry[1] in channels),
        )

    def turned(self, axis: int) -> "Domain":
        """As a line along `axis` sees it: that axis and the first have changed places."""
        order, seen = list(range(self.dims)), self.components_along(axis)
        order[0], order[axis] = axis, 0
        values = tuple((order[at], seen[name], low, high) for at, name, low, high in self.fixed_values)
        boundaries, grid = tuple(self.boundaries[at] for at in order), tuple(self.grid[at] for at in order)
        return dataclasses.replace(self, boundaries=boundaries, grid=grid, fixed_values=values)

    def renamed(self, channels: Sequence[str]) -> "Domain":
        new = dict(zip(self.channels, channels, strict=True)).__getitem__
        return Domain(
            self.boundaries,
            tuple(channels),
            self.grid,
            tuple(tuple(map(new, vector)) for vector in self.vectors),
            tuple(map(new, self.parameters)),
            tuple(map(new, self.static)),
            tuple((axis, new(name), low, high) for axis, name, low, high in self.fixed_values),
        )

    def identity(self) -> dict[str, Any]:
        """How it departs from a plain domain. Channels go by their places, so renaming one trains nothing again."""
        facts = {
            "boundaries": None if self.is_periodic else list(self.boundaries),
            "vectors": sorted(map(self.indices, self.vectors)),
            "parameters": sorted(self.indices(self.parameters)),
            "static": sorted(self.indices(self.static)),
            "fixed": sorted([axis, self.channels.index(name), *ends] for axis, name, *ends in self.fixed_values),
        }
        return {key: value for key, value in facts.items() if value}


def default_names(channels: int) -> tuple[str, ...]:
    return ("u",) if channels == 1 else tuple(f"u{number}" for number in range(channels))
