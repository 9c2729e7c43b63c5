"""Several files as one sequence of checked float32 trajectories."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prelowd_hpc.errors import DamagedError, InputError
from prelowd_hpc.experiments.outside import checks, inputs, seams, series
from prelowd_hpc.experiments.outside.axes import SPACE
from prelowd_hpc.experiments.outside.checks import LARGEST, SMALLEST
from prelowd_hpc.experiments.outside.layout import Layout
from prelowd_hpc.experiments.outside.layouts import recognise, with_inputs
from prelowd_hpc.experiments.outside.opening import opened
from prelowd_hpc.experiments.outside.other_files import is_zarr
from prelowd_hpc.experiments.outside.stack import Stack, Variable
from prelowd_hpc.experiments.study.files import Files, Supplied
from prelowd_hpc.io.records import MANIFEST
from prelowd_hpc.io.shards import Blocks, ShardedDataset
from prelowd_hpc.numerics.domain import Domain

_BLOCK_VALUES, _SAMPLE_VALUES = 2**22, 2**19


def is_imported(path: Path) -> bool:
    return path.is_dir() and not is_zarr(path)


class Reader:
    """With `for_model` the data is that model's input, and need not be fit to train on. `given` has values for
    its parameters.
    """

    def __init__(self, files: Files, for_model: Domain | None = None, given: Mapping[str, float] | None = None) -> None:
        if for_model:
            carried = tuple(name for name in for_model.channels if name not in for_model.predicted)
            files = files.model_copy(update={"inputs": carried, "names": for_model.channels})
        self.files, self.for_model, self._given = files, for_model, given or {}
        self._folders = [Path(path) for path in files.path if is_imported(Path(path))]
        paths = [file for path in files.path for file in _files_in(Path(path))]
        self._sources = series.trajectories_of(paths) if files.file_per_snapshot else [[path] for path in paths]
        if self._folders and (files.fields or files.axes or files.file_per_snapshot):
            raise InputError(
                f"{self._folders[0]} is imported already. Choose fields and axes when importing its files."
            )
        count, self._dropped, self._steps = 0, "", list[float]()
        for source in self._sources:
            with self._layout(source) as layout:
                if not count:
                    self._learn_from(source[0], layout)
                for stack in layout.stacks:
                    self._check_alike(stack, count)
                    count += stack.sizes["n"]
                self._check_times(layout)
        self.shape = (count, *self._shape_of(self.first))  # (trajectories, snapshots, channels, *grid)
        self._order = self._models_order()
        if self.shape[1] < 2 and not for_model:
            raise InputError(
                f"{self.first.where}, trajectory 0: there is one snapshot, and training needs at least two. "
                "Check the order of the axes and the time stride. For a file per snapshot, add --file-per-snapshot."
            )

    def _learn_from(self, path: Path, layout: Layout) -> None:
        first = self.first = layout.stacks[0]
        self.layout, self.reason, self.channels = layout.name, layout.reason, first.channels
        self.periodic, self.supplied, self.coordinates = (
            layout.periodic,
            self._supplied(path, layout),
            layout.coordinates,
        )
        times = self._times_in(layout)
        self.times = None if times is None else times.reshape(-1, times.shape[-1])[0]  # of the snapshots that are read
        fields = len(first.channels) - sum(name in self.files.inputs for name in first.names)
        if len(offset := self.files.offset) not in (0, 1, fields, len(first.channels)):
            raise InputError(
                f"{first.where} has {fields} channel(s), and {len(offset)} offsets. Give one, or one each."
            )
        self._offset = [*(offset * fields if len(offset) == 1 else offset), *[0.0] * len(first.channels)]
        if self.files.drop_end_point:
            self._dropped = seams.repeating(self._sample(first)[:, -1])
            if not self._dropped:
                raise InputError(f"{first.where} repeats its first point on no axis. Leave out {seams.DROP_END_POINT}.")
        is_rounded = any(field.array.dtype.itemsize > 4 or field.array.dtype.kind != "f" for field in first.fields)
        if is_rounded and not (self.files.as_stored or offset):
            checks.check_resolved(first.where, self._sample(first), first.channels)

    def _sample(self, stack: Stack) -> NDArray[Any]:
        """A few snapshots, up to the last, of the first trajectories, with all their points and in double precision."""
        grid = {axis: range(stack.sizes[axis]) for axis in stack.space}
        room = max(1, _SAMPLE_VALUES // len(stack.channels) // math.prod(map(len, grid.values())))
        times = self._times_of(stack)
        times = times[::-1][:: math.ceil(len(times) / min(room, 4))][::-1]
        rows = range(min(stack.sizes["n"], 16, max(1, room // len(times))))
        return stack.read({"n": rows, "t": times} | grid, self._offset, np.float64)

    def _times_of(self, stack: Stack) -> range:
        if not (
            times := range(stack.sizes["t"])[
                slice(*(int(e) if e.strip("-") else None for e in (self.files.snapshots or ":").split(":")))
            ][:: self.files.time_stride]
        ):
            raise InputError(f"{stack.where} has {stack.sizes['t']} snapshots, and {self.files.snapshots} keeps none.")
        return times

    def points(self, stack: Stack) -> dict[str, range]:
        """Those that are read, by axis."""
        stride = self.files.space_stride
        return {axis: range(0, stack.sizes[axis] - (axis in self._dropped), stride) for axis in stack.space}

    def _times_in(self, layout: Layout) -> NDArray[Any] | None:
        """PDEBench lists one more than it has snapshots."""
        stack, times = layout.stacks[0], layout.coordinates["t"].values if "t" in layout.coordinates else None
        if times is None or (times := np.atleast_1d(np.squeeze(times))).shape[-1] - stack.sizes["t"] not in (0, 1):
            return None
        return times[..., self._times_of(stack)]

    def _check_times(self, layout: Layout) -> None:
        times, where = self._times_in(layout), layout.stacks[0].where
        if times is None or times.shape[-1] < 2 or self.files.uneven_times or self.files.as_stored:
            return
        with contextlib.suppress(InputError):
            return self._check_steps(where, times)
        for stack in layout.stacks:  # the times of snapshots that were never written are missing too
            self._check_written(stack, 0, 0)
        self._check_steps(where, times)

    def _check_steps(self, where: str, times: NDArray[Any]) -> None:
        checks.check_times(where, times)
        self._steps = [*self._steps[:1], float(np.diff(times.astype(float)).mean())]
        if not math.isclose(self._steps[0], self._steps[-1], rel_tol=0.02):
            raise InputError(
                f"{where} has a time step of {self._steps[-1]:.3g}, and {self.first.where} of {self._steps[0]:.3g}. "
                "Make a dataset of each, or take the steps for equal with --uneven-times."
            )

    def _supplied(self, path: Path, layout: Layout) -> Supplied:
        stack = layout.stacks[0]
        imported = ShardedDataset(path.parent).manifest.get("supplied") if path.parent in self._folders else None
        own = Supplied(**imported) if imported else Supplied(vectors=stack.vectors, boundaries=layout.boundaries)
        return own.model_copy(update={"channels": (*own.channels, *stack.names[len(own.channels) :])})

    def _models_order(self) -> list[int] | slice:
        """By name where the files have the model's. Otherwise only the inputs, which are read last, are moved."""
        names, model = self.supplied.channels, self.for_model
        if model and sorted(names) == sorted(model.channels):
            return [names.index(name) for name in model.channels]
        if not (model and len(names) == len(model.channels) and set(names) & set(self.files.inputs)):
            return slice(None)
        others = (place for place, name in enumerate(names) if name not in self.files.inputs)
        return [
            names.index(name) if name in names and name in self.files.inputs else next(others)
            for name in model.channels
        ]

    def as_in_the_files(self, snapshot: NDArray[Any]) -> NDArray[Any]:
        """With its channels in their order, and their offsets."""
        ordered = snapshot if isinstance(self._order, slice) else snapshot[np.argsort(self._order)]
        return self._with_offsets(ordered, self._offset[: len(ordered)])

    def with_offsets(self, snapshot: NDArray[Any]) -> NDArray[Any]:
        return self._with_offsets(snapshot, np.array(self._offset[: len(snapshot)])[self._order])

    def _with_offsets(self, snapshot: NDArray[Any], offsets: Any) -> NDArray[Any]:
        return snapshot + np.reshape(offsets, (-1, *[1] * (snapshot.ndim - 1))) if self.files.offset else snapshot

    def trajectories(self, snapshots: slice = slice(None)) -> Iterator[Blocks]:
        """Use up each trajectory's blocks before taking the next."""
        for folder in self._folders:
            for path, problem in ShardedDataset(folder).problems():
                raise DamagedError(f"{path} is {problem}. Import or generate that dataset again.")
        per_block = max(1, _BLOCK_VALUES // math.prod(self.shape[2:]))
        for source in self._sources:
            with self._layout(source, verify=True) as layout:
                before = 0
                for stack in layout.stacks:
                    times, rows = self._times_of(stack)[snapshots], range(stack.sizes["n"])
                    parts, together = _cut(times, per_block), max(1, per_block // len(times))
                    for group in _cut(rows, together):
                        if len(parts) == 1:
                            yield from ([one] for one in self._read(stack, before, group, times))
                        else:
                            yield self._long_trajectory(stack, before, group, parts)
                    before += len(rows)

    def _long_trajectory(self, stack: Stack, before: int, row: range, parts: list[range]) -> Blocks:
        for times in parts:
            yield self._read(stack, before, row, times)[0]

    @contextlib.contextmanager
    def _layout(self, source: list[Path], verify: bool = False) -> Iterator[Layout]:
        path, is_series = source[0], self.files.file_per_snapshot
        with contextlib.nullcontext(series.as_one(source)) if is_series else opened(path, verify=verify) as file:
            if path.parent in self._folders:
                shard = file.arrays["u"]
                field = Variable("u", shard, "ntc" + SPACE[: len(shard.shape) - 3])
                given = inputs.find(file, list(self._given), self._given)
                yield with_inputs(
                    Layout("prelowd's shards", "shards have them so", [Stack(str(path), [field])]), given, {}
                )
            else:
                wanted = (self.for_model.dims, len(self.for_model.channels)) if self.for_model else None
                yield recognise(file, self.files, wanted, self._given)

    def _shape_of(self, stack: Stack) -> tuple[int, ...]:
        grid, stride = [points.stop for points in self.points(stack).values()], self.files.space_stride
        if any(points % stride or points < 2 * stride for points in grid):
            repeats = not self._dropped and seams.repeating(self._sample(stack)[:, -1])
            raise InputError(
                f"{stack.where} has a grid of {grid}, which a space stride of {stride} does not divide into at least "
                "two evenly spaced points per axis. "
                + (
                    f"Its last point repeats the first: add {seams.DROP_END_POINT}."
                    if repeats
                    else "Change the stride or the axes."
                )
            )
        return len(self._times_of(stack)), len(stack.channels), *[points // stride for points in grid]

    def _check_alike(self, stack: Stack, number: int) -> None:
        first = self.first
        shape, expected = self._shape_of(stack), self._shape_of(first)
        if shape != expected:
            problem = "unequal channels" if shape[1] != expected[1] else "ragged shapes"
            raise InputError(
                f"{stack.where}, trajectory {number} of the dataset: {problem}. It is (snapshots, channels, *grid) = "
                f"{shape}, and {first.where} is {expected}. Leave it out, or bring all to one shape"
                + (
                    f" with --snapshots :{min(shape[0], expected[0]) * self.files.time_stride}."
                    if shape[1:] == expected[1:]
                    else "."
                )
            )
        if min(len(stack.fields), len(first.fields)) > 1 and stack.channels != first.channels:
            raise InputError(
                f"{stack.where}, trajectory {number} of the dataset: unequal channels. "
                f"It has {', '.join(stack.channels)}, and {first.where} has {', '.join(first.channels)}. "
                "Pick fields that all files have."
            )

    def _values(self, stack: Stack, rows: range, times: range) -> NDArray[np.float32]:
        return stack.read({"n": rows, "t": times} | self.points(stack), self._offset)

    def _read(self, stack: Stack, before: int, rows: range, times: range) -> NDArray[np.float32]:
        """`before` trajectories of the same file precede the stack's."""
        try:
            block = self._values(stack, rows, times)[:, :, self._order]
        except OSError as error:
            raise InputError(
                f"{stack.where}, trajectory {before + rows[0]}: damaged ({error}). Copy it again."
            ) from error
        sizes = np.abs(block).reshape(len(rows), len(times), -1).max(axis=2)
        is_zero = (sizes < SMALLEST) & (not self.for_model)
        for row, time in np.argwhere(~(sizes <= LARGEST) | is_zero):
            if time and is_zero[row, time - 1] and is_zero[row, time]:
                continue
            self._check_written(stack, before, rows[row])
            if is_zero[row, time] and self._is_still_at_rest(stack, rows[row], times[time]):
                continue
            problem = checks.unfit(sizes[row, time])
            raise InputError(f"{stack.where}, trajectory {before + rows[row]}, snapshot {times[time]}: {problem}.")
        return block

    def _is_blank(self, stack: Stack, row: int, time: int) -> bool:
        changing = [name not in self.files.inputs for name in stack.names]
        return checks.is_blank(self._values(stack, range(row, row + 1), range(time, time + 1))[0, 0, changing])

    def _is_still_at_rest(self, stack: Stack, row: int, time: int) -> bool:
        times = self._times_of(stack)
        return time == times[0] or self._is_blank(stack, row, time - times.step)

    def _check_written(self, stack: Stack, before: int, row: int) -> None:
        times = self._times_of(stack)
        missing = list(itertools.takewhile(lambda time: self._is_blank(stack, row, time), reversed(times)))
        if missing:
            keep = f", or keep what all have with --snapshots :{missing[-1]}" if len(times) - len(missing) > 1 else ""
            raise InputError(
                f"{stack.where}, trajectory {before + row}, snapshot {missing[-1]}: all zero or fill values from here "
                "to the end. They were never written, as when a job dies, or the solver blew up. Leave the trajectory "
                f"out{keep}."
            )

    def warnings(self) -> list[str]:
        """Of its edges, judged from the last snapshots of the first trajectories."""
        path, (_, _, channels, *grid) = self._sources[0][0], self.shape
        domain = self.for_model or Domain(self.supplied.boundaries, self.supplied.channels)
        domain = domain if domain.dims else Domain.plain(len(grid), channels)
        if (domain.dims, len(domain.channels)) != (len(grid), channels):
            return []
        if not self.periodic and domain.is_periodic:
            return [f"{path} holds problems that are not periodic. {seams.NOT_PERIODIC}"]
        with self._layout(self._sources[0]) as layout:
            stack = layout.stacks[0]
            count = min(stack.sizes["n"], 16, max(1, _BLOCK_VALUES // math.prod(self.shape[2:])))
            sample = self._values(stack, range(count), self._times_of(stack)[-1:])[:, 0, self._order]
        return [f"{path} {words}" for words in [seams.misfit(sample, domain)] if words]


def _files_in(path: Path) -> list[Path]:
    if not is_imported(path):
        return [path]
    if not (path / MANIFEST).exists():
        raise InputError(f"{path} is a folder without a {MANIFEST}. Name its files, as in {path / '*.h5'}.")
    return [path / entry["file"] for entry in ShardedDataset(path).manifest["shards"]]


def _cut(indices: range, size: int) -> list[range]:
    return [indices[start : start + size] for start in range(0, len(indices), size)]
