"""Reading the stored results of a study: error curves by field, and a cached summary of each run."""

import functools
import math
import multiprocessing
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from prelowd_hpc.errors import DamagedError
from prelowd_hpc.experiments.claims import Cause
from prelowd_hpc.experiments.study.cost import epochs
from prelowd_hpc.experiments.study.leaks import Leaks
from prelowd_hpc.experiments.study.tasks import EvalSpec, Run
from prelowd_hpc.experiments.task_state import (
    MANY,
    CachedTaskState,
    TaskState,
    WorkspaceCache,
    forget_finished,
    read_state,
    read_states,
    stamp,
)
from prelowd_hpc.experiments.workspace import RESULT, Workspace
from prelowd_hpc.hardware import host
from prelowd_hpc.io.files import names_in
from prelowd_hpc.plugins.metric import ALWAYS_SCORED, has_diverged
from prelowd_hpc.version import PACKAGE, digest_of

StoredErrors = Mapping[str, Any]
Series = Sequence[float | None]

VALIDATION, TEST = "validation", "test"
ALL_FIELDS = ""  # in place of a channel's name: all the predicted ones together
NRMSE, VRMSE = ALWAYS_SCORED


class ErrorCurve(NamedTuple):
    """By step. The model's None is an overflow where no change has a value, and otherwise undefined."""

    model: Series
    no_change: Series

    def mean(self, steps: int | None = None) -> tuple[float, float]:
        """The model's and no change's, over those of the first steps that are defined."""
        model, no_change, count = 0.0, 0.0, 0
        for ours, still in zip(self.model[:steps], self.no_change, strict=False):
            if still is not None:
                model, no_change, count = model + (math.inf if ours is None else ours), no_change + still, count + 1
        return (model / count, no_change / count) if count else (math.nan, math.nan)

    def steps_within(self, limit: float) -> int:
        """How many steps pass before the model first exceeds the limit."""
        for step, (ours, still) in enumerate(zip(self.model, self.no_change, strict=True)):
            if still is not None if ours is None else ours > limit:
                return step
        return len(self.model)


def all_fields_curve(entry: StoredErrors) -> ErrorCurve:
    """The relative L2 error of all the predicted channels together."""
    sides = entry["by_step_percent"], entry["no_change_by_step_percent"]
    return ErrorCurve(*([None if value is None else value / 100 for value in side] for side in sides))


def metric_names(entry: StoredErrors, channels: Sequence[str]) -> list[str]:
    """Results of format 1 have only the error of the whole, which is the nRMSE of a single channel."""
    return list(entry.get("metrics") or ([NRMSE] if len(channels) == 1 else []))


def error_curves(entry: StoredErrors, channels: Sequence[str], metric: str) -> dict[str, ErrorCurve]:
    """By channel, or under WHOLE for a metric that pools them. Empty if the entry lacks the metric."""
    if stored := entry.get("metrics", {}).get(metric):
        names = [ALL_FIELDS] if stored.get("pooled") else channels
        return dict(zip(names, map(ErrorCurve, stored["model"], stored["no_change"]), strict=True))
    return {channels[0]: all_fields_curve(entry)} if metric == NRMSE and len(channels) == 1 else {}


def useful_steps(
    entry: StoredErrors, channels: Sequence[str], below: float, *, of_no_change: bool = False
) -> dict[str, int]:
    """By channel: the steps before its nRMSE or its VRMSE first exceeds `below`."""
    found: dict[str, int] = {}
    for metric in ALWAYS_SCORED:
        for channel, curve in error_curves(entry, channels, metric).items():
            steps = (ErrorCurve(curve.no_change, curve.no_change) if of_no_change else curve).steps_within(below)
            found[channel] = min(steps, found.get(channel, steps))
    return found


def field_means(entry: StoredErrors, channels: Sequence[str]) -> Iterator[tuple[str, float, float, float, float]]:
    """Each field's mean nRMSE and no change's, then the same pair in the metric that decides which of them is better.

    That is the nRMSE, or the VRMSE for a field that is zero throughout and so has none.
    """
    for channel, curve in error_curves(entry, channels, NRMSE).items():
        means = curve.mean()
        fallback = error_curves(entry, channels, VRMSE).get(channel) if math.isnan(means[1]) else None
        yield channel, *means, *(fallback.mean() if fallback else means)


def channel_label(channel: str, channels: Sequence[str] = ()) -> str:
    return channel or ("all fields" if "all" in channels else "all")


T = TypeVar("T")
R = TypeVar("R")

_MAX_PROCESSES = 4  # a login node is shared
_work: list[Any] = []  # in a forked process: the function and the items


def _start_worker(*work: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _work[:] = work


def _apply(number: int) -> Any:
    function, items = _work
    return function(items[number])


def parallel_map(function: Callable[[T], R], items: Sequence[T], at_once: int = 1) -> Iterator[R]:
    """Like `map`. Only the answers are pickled, and what else the function changes may be lost."""
    count = min(
        host.available_cores(),
        host.most_threads() or _MAX_PROCESSES,
        _MAX_PROCESSES,
        len(items) // at_once // 2,
    )
    if count < 2 or multiprocessing.current_process().daemon:
        yield from map(function, items)
        return
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start_worker, (function, items))
    try:
        yield from pool.map(_apply, range(len(items)), chunksize=at_once)
    finally:
        pool.shutdown(cancel_futures=True)


RECORD_COLUMNS = [
    *["steps", "stopped_when_stalled", "trainable_parameters", "train_seconds", "wall_seconds"],
    *["precision", "compile", "device", "code", "device_name", "threads"],
]


class RunSummary(NamedTuple):
    finished: bool
    values: list[Any]  # of the record, if there is one, under OF_RECORD
    scores: list[Any]  # rows of `Results.scores`, without the place
    damage: str | None = None
    diverged: bool = False  # in training

    @property
    def record(self) -> dict[str, Any]:
        return dict(zip(RECORD_COLUMNS, self.values, strict=False))


def split_of(exam: EvalSpec) -> str:
    return TEST if exam.is_test else VALIDATION


@functools.cache
def _code_digest() -> str:
    return digest_of(sorted((PACKAGE / "report").glob("*.py")))


class ResultReader:
    """Of the fine-tunings of a workspace."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.runs = workspace, {run.id: run for run in reversed(workspace.runs)}
        begun = set(names_in(tasks := str(workspace.root / "tasks")))
        self.stamps = {name: stamp(f"{tasks}/{name}/{RESULT}") for name in self.runs if name in begun}
        self.leaks = self._find_leaks()
        # From here on such a run has no result, so no table, cache or figure can hold its errors.
        self.stamps |= dict.fromkeys(self.leaks)
        self._fresh: dict[str, RunSummary] = {}
        self.look = functools.lru_cache(maxsize=MANY)(self._look)

    def memo(self, name: str) -> WorkspaceCache:
        return WorkspaceCache(self.workspace, name, _code_digest())

    def _find_leaks(self) -> dict[str, str]:
        """By run id, why a stored result was scored on training data. Earlier releases did not refuse such runs.

        The data may be deleted later, so a leak that was found once is remembered.
        """
        scored = [run for run in self.workspace.runs if self.stamps.get(run.id)]
        try:
            found = Leaks(self.workspace).among(scored)
        except (DamagedError, OSError):  # of a shard, whose source files may still be readable
            found = Leaks().among(scored)
        cache = WorkspaceCache(self.workspace, "leaks")
        if found.keys() - (known := cache.read()).keys():
            cache.write(known | found)
        return {run.id: leak for run in scored if (leak := found.get(run.id) or known.get(run.id))}

    def _look(self, name: str) -> TaskState:
        run = self.runs[name]
        if name in self.stamps and name not in self.leaks:
            return read_state(self.workspace, run)
        return TaskState(run, self.workspace.folder(run), [])

    def through(self, names: Sequence[str], also: Callable[[int], T]) -> Iterator[T]:
        """Digest these results. While each is at hand, `also` is called with its place among them."""

        def read(number: int) -> tuple[RunSummary, T]:
            return self._digest(self.runs[names[number]], self.look(names[number])), also(number)

        for name, (digest, answer) in zip(names, parallel_map(read, range(len(names)), MANY), strict=True):
            self._fresh[name] = digest
            yield answer

    def _digest(self, run: Run, stored: TaskState) -> RunSummary:
        if (record := stored.record) is None:
            ending = stored.last and stored.last.ending
            return RunSummary(False, [], [], stored.damage, bool(ending and ending.cause is Cause.DIVERGED))
        return RunSummary(stored.finished, [record.get(key) for key in RECORD_COLUMNS], [*self._scores(run, record)])

    def _scores(self, run: Run, record: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
        channels, evaluation = run.domain.predicted, self.workspace.study.evaluation
        seen = epochs(run, record["steps"])
        for exam in run.exams:
            for length in sorted({1, evaluation.rollout}):
                if (entry := record["errors"].get(exam.key(length))) is None:
                    continue
                where, rest = (length, split_of(exam)), (has_diverged(entry), entry.get("exploded_at"), seen)
                useful = useful_steps(entry, channels, evaluation.useful_below)
                whole = math.inf if entry["error_percent"] is None else entry["error_percent"]
                pair = whole, entry["no_change_percent"]
                yield *where, ALL_FIELDS, *pair, *pair, min(useful.values(), default=None), *rest
                for channel, error, still, *judged in field_means(entry, channels) if len(channels) > 1 else ():
                    place = channels.index(channel)
                    yield *where, place, 100 * error, 100 * still, *judged, useful[channel], *rest

    @cached_property
    def digests(self) -> dict[str, RunSummary]:
        """By id. A field is given by its place, since datasets that share a run may name their channels otherwise."""
        memo = self.memo("digests")
        kept = {name: one for name, one in memo.read().items() if one[0] == self.stamps.get(name)}
        found = {name: RunSummary(*one[1:]) for name, one in kept.items()}
        list(self.through([name for name in self.runs if name not in found and name not in self._fresh], int))
        found |= self._fresh
        whole = {name: [self.stamps[name], *one] for name, one in found.items() if one.values and self.stamps[name]}
        if len(whole) >= max(MANY, len(kept) + MANY // 8):
            memo.write(whole)
        forget_finished(self.workspace, {name for name, one in found.items() if not one.finished} - {*self.leaks})
        return {name: found[name] for name in reversed(self.runs)}

    def as_stored(self) -> dict[str, TaskState]:
        """Of all tasks, for a survey that needs no more of a finished one."""
        done, tasks = {name: one for name, one in self.digests.items() if one.finished}, self.workspace.root / "tasks"
        others = read_states(self.workspace, [task for task in self.workspace.tasks if task.id not in done])
        return {
            task.id: others.get(task.id) or CachedTaskState(task, tasks, done[task.id].record)
            for task in self.workspace.tasks
        }
