"""Timing several workloads in turns, so that a machine whose speed drifts slows them all alike."""

import contextlib
import multiprocessing
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch

from prelowd_hpc import kernels

_ROUNDS = 3


class Workload(NamedTuple):
    """Something to time.

    Attributes:
        call: Does the work once.
        units: How much work one call does, as in trajectories or GFLOP. Times are per unit.
        mode: Describes how the work actually ran, as in "fp32, eager".
    """

    call: Callable[[], object]
    units: float = 1
    mode: Callable[[], str] = str


class Timing(NamedTuple):
    """The measured time of a workload.

    Attributes:
        seconds: Wall time per unit of work, in the median round.
        first_seconds: Wall time of the first call, which includes any compilation.
        mode: How the work actually ran.
        operations: The floating-point operations of the C kernels' products per unit of work, or 0 without them.
    """

    seconds: float
    first_seconds: float
    mode: str
    operations: float


def _timed(workload: Workload, repeats: int) -> float:
    started = time.perf_counter()
    for _ in range(repeats):
        workload.call()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return (time.perf_counter() - started) / repeats


def warm_up(workload: Workload) -> float:
    """Call a workload until its one-off costs are paid, and return the seconds of the first call."""
    first = _timed(workload, 1)
    if torch.cuda.is_available():
        _timed(workload, 3)  # CUDA graphs are recorded in the second call
    return first


def mean_seconds(workload: Workload, seconds: float) -> float:
    """Return the mean wall time per unit of work, over at least one call and until `seconds` are spent."""
    repeats = 10 if torch.cuda.is_available() else 1  # on a GPU the host runs ahead, as it does in training
    times = [_timed(workload, repeats)]
    while sum(times) * repeats < seconds and len(times) < 200:
        times.append(_timed(workload, repeats))
    return statistics.mean(times) / workload.units


_workloads: list[Workload] = []  # in a worker process: the one workload that it times


def _load(build: Callable[[], Workload]) -> tuple[float, float]:
    _workloads.append(build())
    _kernel_operations()
    return warm_up(_workloads[0]), _kernel_operations() / _workloads[0].units


def _kernel_operations() -> int:
    return kernels.call("operations_done") if kernels.library() else 0


def _time_round(seconds: float) -> tuple[float, str]:
    return mean_seconds(_workloads[0], seconds), _workloads[0].mode()


def time_interleaved(builders: Sequence[Callable[[], Workload]], threads: int, seconds: float) -> list[Timing]:
    """Time several workloads in three rounds, in each of which they take turns.

    Each has its own process, so that none inherits another's memory or allocator settings.

    Args:
        builders: Picklable functions that each build a workload.
        threads: The threads of each process.
        seconds: The time to spend on each workload, over all rounds.

    Returns:
        A timing for each builder, in their order.
    """
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(ProcessPoolExecutor(1, context, torch.set_num_threads, (threads,))) for _ in builders
        ]
        firsts = [process.submit(_load, build).result() for process, build in zip(processes, builders, strict=True)]
        rounds = [
            [process.submit(_time_round, seconds / _ROUNDS).result() for process in processes] for _ in range(_ROUNDS)
        ]
    return [
        Timing(statistics.median(taken for taken, _ in results), first, results[-1][1], operations)
        for (first, operations), *results in zip(firsts, *rounds, strict=True)
    ]


def in_own_process(timing: Callable[[], float], threads: int) -> float:
    """Call a picklable function that times itself in a new process with `threads` threads, and return its result."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), torch.set_num_threads, (threads,)) as process:
        return process.submit(timing).result()
