"""Timing several workloads in turns, so that a machine whose speed drifts slows them all alike."""

import contextlib
import multiprocessing
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch

_ROUNDS = 3


class Workload(NamedTuple):
    call: Callable[[], object]
    units: float = 1  # of work in a call
    mode: Callable[[], str] = str  # how it really ran


class Timing(NamedTuple):
    seconds: float  # per unit, in the median turn
    first_seconds: float  # of the first call, which includes compilation
    mode: str


def _timed(workload: Workload, repeats: int) -> float:
    started = time.perf_counter()
    for _ in range(repeats):
        workload.call()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return (time.perf_counter() - started) / repeats


def warm_up(workload: Workload) -> float:
    first = _timed(workload, 1)
    if torch.cuda.is_available():
        _timed(workload, 3)  # CUDA graphs are recorded in the second call
    return first


def mean_seconds(workload: Workload, seconds: float) -> float:
    """The mean seconds per unit over at least one call, and more until `seconds` are spent."""
    repeats = 10 if torch.cuda.is_available() else 1  # on a GPU the host runs ahead, as it does in training
    times = [_timed(workload, repeats)]
    while sum(times) * repeats < seconds and len(times) < 200:
        times.append(_timed(workload, repeats))
    return statistics.mean(times) / workload.units


_workloads: list[Workload] = []  # in a side's own process


def _load(build: Callable[[], Workload]) -> float:
    _workloads.append(build())
    return warm_up(_workloads[0])


def _time_round(seconds: float) -> tuple[float, str]:
    return mean_seconds(_workloads[0], seconds), _workloads[0].mode()


def time_interleaved(sides: Sequence[Callable[[], Workload]], threads: int, seconds: float) -> list[Timing]:
    """Each side has its own process, so that none inherits another's memory or allocator settings."""
    context = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(ProcessPoolExecutor(1, context, torch.set_num_threads, (threads,))) for _ in sides
        ]
        firsts = [process.submit(_load, build).result() for process, build in zip(processes, sides, strict=True)]
        rounds = [
            [process.submit(_time_round, seconds / _ROUNDS).result() for process in processes] for _ in range(_ROUNDS)
        ]
    return [
        Timing(statistics.median(taken for taken, _ in turns), first, turns[-1][1])
        for first, *turns in zip(firsts, *rounds, strict=True)
    ]


def in_own_process(timing: Callable[[], float], threads: int) -> float:
    """For what times itself, in a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), torch.set_num_threads, (threads,)) as process:
        return process.submit(timing).result()
