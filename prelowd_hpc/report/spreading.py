"""Sharing the reading and drawing of a large study among a few processes."""

import multiprocessing
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

from prelowd_hpc.experiments.local import resources

T = TypeVar("T")
R = TypeVar("R")

_MOST_PROCESSES = 4  # a login node is shared
_work: list[Any] = []  # in a forked process: the function and the items


def _begin(*work: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _work[:] = work


def _do(number: int) -> Any:
    function, items = _work
    return function(items[number])


def spread(function: Callable[[T], R], items: Sequence[T], at_once: int = 1) -> Iterator[R]:
    """Like `map`. Only the answers are pickled, and what else the function changes may be lost."""
    count = min(
        resources.available_cores(),
        resources.most_threads() or _MOST_PROCESSES,
        _MOST_PROCESSES,
        len(items) // at_once // 2,
    )
    if count < 2 or multiprocessing.current_process().daemon:
        yield from map(function, items)
        return
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _begin, (function, items))
    try:
        yield from pool.map(_do, range(len(items)), chunksize=at_once)
    finally:
        pool.shutdown(cancel_futures=True)
