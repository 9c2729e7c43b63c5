"""The grid, the boundary conditions and the fields of a problem."""

import dataclasses
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from prelowd_hpc.errors import InputError

BOUNDARIES = ("periodic", "wall", "fixed", "open")
MIRRORED = ("wall", "fixed")


@dataclass(frozen=True)
class Domain:
    """The layout of a snapshot, (channels, *grid), whose values lie at the centres of a box's cells.

    Attributes:
        boundaries: For each axis `periodic`, `wall` (reflecting: Neumann for scalars, no flow through it), `fixed`
            (Dirichlet) or `open` (no condition).
        channels: The names of the scalar fields and vector components, in stored order.
        grid: The points along each axis of the training data, if there was any.
        vectors: Each vector's components in the order of the axes. 1D data may have components across its axis.
        parameters: Channels that hold one number per trajectory, repeated over the grid. They are never predicted.
        static: Channels that do not change in time. They are never predicted.
        fixed_values: The Dirichlet values that are not zero, as (axis, channel, at the low end, at the high end).
    """

    boundaries: tuple[str, ...]
    channels: tuple[str, ...] = ("u",)
    grid: tuple[int, ...] = ()
    vectors: tuple[tuple[str, ...], ...] = ()
    parameters: tuple[str, ...] = ()
    static: tuple[str, ...] = ()
    fixed_values: tuple[tuple[int, str, float, float], ...] = ()

    @classmethod
    def plain(cls, dims: int, channels: int = 1, grid: Sequence[int] = ()) -> "Domain":
        """A periodic domain of scalar fields that are all predicted, with default names."""
        return cls(("periodic",) * dims, default_names(channels), tuple(grid))

    @property
    def dims(self) -> int:
        return len(self.boundaries)

    @property
    def is_periodic(self) -> bool:
        return set(self.boundaries) == {"periodic"}

    @property
    def predicted(self) -> tuple[str, ...]:
        """The channels that evolve in time: all but the parameters and the static fields."""
        return tuple(name for name in self.channels if name not in (*self.parameters, *self.static))

    def indices(self, names: Sequence[str]) -> list[int]:
        """The positions of these channels in a snapshot."""
        return [self.channels.index(name) for name in names]

    def vector_of(self, name: str) -> tuple[str, ...]:
        """The components of the vector that this channel belongs to. A scalar is returned alone."""
        return next((vector for vector in self.vectors if name in vector), (name,))

    def components_along(self, axis: int) -> dict[str, str]:
        """Map each channel to the one that takes its role when `axis` is treated as the first axis.

        A vector's first component and its component along `axis` swap, and every other channel maps to itself.
        """
        names = {name: name for name in self.channels}
        for vector in self.vectors:
            names |= {vector[0]: vector[axis], vector[axis]: vector[0]}
        return names

    def reflection_signs(self, axis: int) -> tuple[int, ...]:
        """Each channel's parity across the boundaries of `axis`: -1 where its mirror image is negated, and else 1.

        At a wall only a vector's normal component is odd. At a Dirichlet boundary every predicted channel is.
        """
        normal = {vector[axis] for vector in self.vectors if axis < len(vector)}
        odd = {"wall": normal, "fixed": normal | set(self.predicted)}.get(self.boundaries[axis], set())
        return tuple(-1 if name in odd else 1 for name in self.channels)

    signs = reflection_signs  # the name by which the manual offers it to solvers

    def padded_shape(self, grid: Sequence[int]) -> tuple[int, ...]:
        """The size of `grid` after `BoundaryPadding`: doubled along wall and Dirichlet axes, 5/4 along open ones."""
        pairs = zip(self.boundaries, grid, strict=True)
        return tuple({"periodic": n, "open": n + math.ceil(n / 4)}.get(kind, 2 * n) for kind, n in pairs)

    def unmirrored(self) -> "Domain":
        """A copy whose wall and Dirichlet axes are marked periodic, so that only open axes are padded.

        It is for networks that impose those conditions themselves, by cosine and sine series.
        """
        kinds = tuple("periodic" if kind in MIRRORED else kind for kind in self.boundaries)
        return dataclasses.replace(self, boundaries=kinds)

    def continued(self) -> "Domain":
        """The padded domain: the periodic one that a network sees after `BoundaryPadding`."""
        grid = self.padded_shape(self.grid) if self.grid else ()
        return dataclasses.replace(self, boundaries=("periodic",) * self.dims, grid=grid, fixed_values=())

    def along(self, dims: int) -> tuple[str, ...]:
        """The names of the channels in `dims` dimensions: all scalars, and each vector's first `dims` components."""
        across = {name for vector in self.vectors for name in vector[dims:]}
        return tuple(name for name in self.channels if name not in across)

    def reduced(self, dims: int, channels: Sequence[str], grid: Sequence[int] = ()) -> "Domain":
        """The domain of the first `dims` axes, with only these channels and on this grid."""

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

    def extended(self, grid: Sequence[int]) -> "Domain":
        """The domain on this grid, of as many axes or more.

        A new axis has the boundaries of the first. A vector gains a component for it, such as u_y, as a last channel.
        """
        new = range(self.dims, len(grid))
        vectors = tuple((*one, *(f"{one[0]}_{axis}" for axis in "xyz"[len(one) : len(grid)])) for one in self.vectors)
        gained = {name: vector[0] for vector in vectors for name in vector if name not in self.channels}
        domain = dataclasses.replace(
            self,
            boundaries=self.boundaries + self.boundaries[:1] * len(new),
            channels=(*self.channels, *gained),
            grid=tuple(grid),
            vectors=vectors,
            static=(*self.static, *(name for name, first in gained.items() if first in self.static)),
        )
        first_axis = [entry[1:] for entry in self.fixed_values if entry[0] == 0]
        values = [(a, domain.components_along(a)[name], low, high) for a in new for name, low, high in first_axis]
        return dataclasses.replace(domain, fixed_values=(*self.fixed_values, *values))

    def turned(self, axis: int) -> "Domain":
        """The domain with `axis` and the first axis exchanged, and the vectors' components likewise."""
        order, seen = list(range(self.dims)), self.components_along(axis)
        order[0], order[axis] = axis, 0
        values = tuple((order[at], seen[name], low, high) for at, name, low, high in self.fixed_values)
        boundaries, grid = tuple(self.boundaries[at] for at in order), tuple(self.grid[at] for at in order)
        return dataclasses.replace(self, boundaries=boundaries, grid=grid, fixed_values=values)

    def renamed(self, channels: Sequence[str]) -> "Domain":
        """The same domain with these names for its channels, in stored order."""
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
        """What a task's id hashes of the domain: the attributes in which it differs from `plain`.

        Channels enter by position, so renaming one changes no id.
        """
        differences = {
            "boundaries": None if self.is_periodic else list(self.boundaries),
            "vectors": sorted(map(self.indices, self.vectors)),
            "parameters": sorted(self.indices(self.parameters)),
            "static": sorted(self.indices(self.static)),
            "fixed": sorted([axis, self.channels.index(name), *ends] for axis, name, *ends in self.fixed_values),
        }
        return {key: value for key, value in differences.items() if value}


def default_names(channels: int) -> tuple[str, ...]:
    """Names for this many unnamed channels: u for one, and otherwise u0, u1 and so on."""
    return ("u",) if channels == 1 else tuple(f"u{number}" for number in range(channels))


def checked_letters(text: str) -> str:
    """An order of axes as a user typed it, such as "N,T,X", as plain letters."""
    letters = re.sub(r"[\s,]", "", text.lower())
    once = re.sub("[nc]", "", letters)
    if not re.fullmatch("[txyz]+", once) or len(set(once)) < len(once) or once == "t":
        raise InputError(
            "Give one letter per axis, as in ntxyc: n for trajectories, t for time, c for channels, x, y, z for space."
        )
    return letters
