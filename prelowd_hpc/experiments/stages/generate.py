"""Solving a dataset's trajectories into shards. Each MPI rank writes whole shards, one trajectory at a time."""

import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from prelowd_hpc.equations.initial_conditions import RandomInitialCondition, RandomStreams
from prelowd_hpc.equations.problem import Doubles, Problem
from prelowd_hpc.errors import DivergedError, InputError, StopRequested
from prelowd_hpc.experiments.stages.importing import run_import
from prelowd_hpc.experiments.stages.mpi import MPIWorld
from prelowd_hpc.experiments.study.tasks import DataTask, Generation
from prelowd_hpc.io import shards
from prelowd_hpc.io.shards import write_manifest
from prelowd_hpc.numerics.directions import direction_of_line
from prelowd_hpc.plugins.equation import COEFFICIENT, Range
from prelowd_hpc.version import __version__, numerical_code


def trajectory(data: Generation, index: int) -> NDArray[np.float32]:
    """One trajectory of a dataset: (snapshots, channels, *grid), with the drawn parameters as constant channels."""
    streams = RandomStreams(data.seed, index, data.for_test)
    problem = _problem(data, streams)
    if data.plane_waves == "directed" and data.lines_of:
        problem = dataclasses.replace(problem, direction=tuple(direction_of_line(data.lines_of, index).tolist()))
    initial = RandomInitialCondition(problem, streams, data.lines_of, diagonals=bool(data.plane_waves))
    solved = data.equation.load().solve(initial, problem)
    values = np.empty((data.snapshots, data.channels, *data.grid), np.float32)
    with np.errstate(over="ignore"):  # the caller reports a solution that is not finite
        values[:, data.domain.indices(problem.channels)] = _with_channel_axis(solved, data.pde, problem)
    for name in data.domain.parameters:
        values[:, data.domain.channels.index(name)] = problem.parameters[name]
    _check_static(values, data)
    return values


def true_rate(data: Generation) -> Callable[[Doubles], Doubles] | None:
    """The true right-hand side on a periodic domain, or None if the equation's file does not define one.

    Returns:
        A function from a state, (channels, *grid), to its time derivative times the dataset's `dt`.
    """
    if not data.equation.defines("true_rate"):
        return None
    problem = _problem(data, RandomStreams(data.seed, 0, False))
    ring = dataclasses.replace(problem.domain, boundaries=("periodic",) * data.dims, fixed_values=())
    places = data.domain.indices(problem.channels)

    def rate(u: Doubles) -> Doubles:
        drawn = {name: u[data.domain.channels.index(name)].item(0) for name in data.domain.parameters}
        stated = dataclasses.replace(problem, domain=ring, parameters={**problem.parameters, **drawn}, refinement=1)
        change = np.zeros_like(u)
        change[places] = data.dt * data.equation.load().true_rate(u[places], stated)
        return change

    return rate


def _problem(data: Generation, streams: RandomStreams) -> Problem:
    parameters = {
        name: streams.parameter(data.dims, name, value) if isinstance(value, Range) else value
        for name, value in data.parameters.items()
    }
    if data.coefficient is not None:
        parameters[COEFFICIENT] = data.coefficient
    solved = [name for name in data.domain.channels if name not in data.domain.parameters]
    domain = data.domain.reduced(data.dims, solved, data.grid)
    return Problem(domain, parameters, data.dt, data.snapshots, data.solver_dt or data.dt, data.refinement or 1)


def _with_channel_axis(solved: Any, pde: str, problem: Problem) -> NDArray[Any]:
    returned, names = np.asarray(solved), problem.channels
    values = returned[:, None] if returned.shape == (problem.snapshots, *problem.grid) else returned
    shape = (problem.snapshots, len(names), *problem.grid)
    if values.shape == shape and values.dtype.kind == "f":
        return values
    along, way_out = problem.domain.along(len(problem.grid)), ""
    if along != names and values.shape == (problem.snapshots, len(along), *problem.grid):
        way_out = (
            f"\nA source has all components of the target's vectors. If yours has only {', '.join(along)}, "
            "set `source.components: along`."
        )
    elif values.shape[:1] + values.shape[2:] == (problem.snapshots, *problem.grid) and values.shape != shape:
        way_out = "\nIf the equation has other channels, list them as `channels` in its PRELOWD."
    raise InputError(
        f"solve of {pde} returned {returned.dtype} {returned.shape}. It must return real (snapshots, channels, *grid) "
        f"= {shape}, the first at time 0, with the channels {', '.join(names)}.{way_out}"
    )


def _check_static(values: NDArray[np.float32], data: Generation) -> None:
    for name in data.domain.static:
        channel = values[:, data.domain.channels.index(name)]
        if np.isfinite(channel).all() and (channel != channel[0]).any():
            raise InputError(
                f"{name} is static, but solve of {data.pde} changed it by up to {np.abs(channel - channel[0]).max():g}."
                "\nReturn the same values in every snapshot, or take it out of `static`."
            )


def generate(data: DataTask, folder: Path, world: MPIWorld, keep_going: Callable[[float], bool]) -> None:
    """Make a dataset's shards and manifest, by solving its equation or by importing files. Every rank calls this.

    Args:
        data: The dataset.
        folder: Where to write.
        world: The MPI ranks, which divide the shards among them. An import runs on rank 0 alone.
        keep_going: Is told the fraction that is done after each new shard, and returns False to ask for a stop.
    """
    if isinstance(data, Generation):
        _solve_all(data, folder, world, keep_going)
    elif world.rank == 0:
        run_import(data, folder, keep_going)


def _solve_all(data: Generation, folder: Path, world: MPIWorld, keep_going: Callable[[float], bool]) -> None:
    """Solve this rank's shards, except those that are there and intact."""
    started = time.monotonic()
    shape = (data.snapshots, data.channels, *data.grid)
    parts = shards.split(data.samples, shape)
    mine = range(world.rank, len(parts), world.size)
    entries = []
    with threadpool_limits(1):  # the ranks are the parallelism, and rounding must not depend on a thread count
        for number in mine:
            path, indices = folder / shards.file_name(number), parts[number]
            kept = shards.is_whole(path, indices)
            if not kept:
                shards.write(path, indices, shape, ([_solved(data, index)] for index in indices))
            entries.append(shards.describe(path, indices))
            if not kept and not keep_going(len(entries) / len(mine)):
                break
    entries = sorted((entry for part in world.all_gather(entries) for entry in part), key=lambda entry: entry["first"])
    if len(entries) < len(parts):
        raise StopRequested(f"{len(entries)} of {len(parts)} shards are kept")
    if world.rank == 0:
        write_manifest(
            folder,
            shape,
            entries,
            id=data.id,
            parameters=data.settings,
            ranks=world.size,
            wall_seconds=round(time.monotonic() - started, 3),
            versions={"prelowd": __version__, "code": numerical_code(), "numpy": np.__version__},
        )


def _solved(data: Generation, index: int) -> shards.Trajectories:
    values = trajectory(data, index)
    if not np.isfinite(values).all():
        raise DivergedError(f"the solver gave NaN or infinity in trajectory {index}. Lower data.solver_dt.")
    return values
