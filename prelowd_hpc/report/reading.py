"""Reading the stored results of a study: error curves by field, and a cached summary of each run.

A run's result.json holds one *entry* (`StoredErrors`) for each held-out set and rollout length. Each error in it stands
beside that of persistence, the forecast that nothing changes, which the files call `no_change`.
"""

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
from prelowd_hpc.plugins.metric import ALWAYS_SCORED
from prelowd_hpc.version import PACKAGE, digest_of

StoredErrors = Mapping[str, Any]
Series = Sequence[float | None]

VALIDATION, TEST = "validation", "test"
ALL_FIELDS = ""  # stands for all predicted fields together, where a field's name would be
NRMSE, VRMSE = ALWAYS_SCORED


class ErrorCurve(NamedTuple):
    """One metric at each step of a rollout, for the model and for persistence.

    Where persistence is None the metric is undefined, as is the nRMSE of a field that is zero. Where only the model is
    None, its prediction overflowed.
    """

    model: Series
    persistence: Series

    def mean(self, steps: int | None = None) -> tuple[float, float]:
        """Average over the first `steps` steps, or over all, and skip those where the metric is undefined.

        Returns:
            The mean errors of the model and of persistence. The model's is infinite after an overflow. Both are NaN if
                no step is defined.
        """
        pairs = zip(self.model[:steps], self.persistence, strict=False)
        defined = [(math.inf if error is None else error, level) for error, level in pairs if level is not None]
        if not defined:
            return math.nan, math.nan
        model, persistence = (sum(side) / len(defined) for side in zip(*defined, strict=True))
        return model, persistence

    def steps_within(self, limit: float) -> int:
        """Count the steps before the model's error first exceeds `limit` or overflows."""
        for step, (error, persistence) in enumerate(zip(self.model, self.persistence, strict=True)):
            if persistence is not None if error is None else error > limit:
                return step
        return len(self.model)


def all_fields_curve(entry: StoredErrors) -> ErrorCurve:
    """Return the relative L2 error of all predicted fields together, as fractions."""
    sides = entry["by_step_percent"], entry["no_change_by_step_percent"]
    return ErrorCurve(*([None if value is None else value / 100 for value in side] for side in sides))


def error_curves(entry: StoredErrors, channels: Sequence[str], metric: str) -> dict[str, ErrorCurve]:
    """Return one metric's curves by field name, or an empty dict if the entry lacks the metric.

    A metric with a single value for all fields has one curve, under the key `ALL_FIELDS`.
    """
    if stored := entry["metrics"].get(metric):
        names = [ALL_FIELDS] if stored.get("pooled") else channels
        return dict(zip(names, map(ErrorCurve, stored["model"], stored["no_change"]), strict=True))
    return {}


def useful_steps(
    entry: StoredErrors, channels: Sequence[str], threshold: float, *, of_persistence: bool = False
) -> dict[str, int]:
    """Count for each field the rollout steps before its nRMSE or its VRMSE first exceeds a threshold.

    Args:
        entry: The stored errors of one rollout.
        channels: The names of the predicted fields.
        threshold: The largest acceptable error, as a fraction.
        of_persistence: Count the steps of persistence instead of the model's.
    """
    found: dict[str, int] = {}
    for metric in ALWAYS_SCORED:
        for channel, curve in error_curves(entry, channels, metric).items():
            chosen = curve._replace(model=curve.persistence) if of_persistence else curve
            steps = chosen.steps_within(threshold)
            found[channel] = min(steps, found.get(channel, steps))
    return found


def field_means(entry: StoredErrors, channels: Sequence[str]) -> Iterator[tuple[str, float, float, float, float]]:
    """Average each field's errors over the steps of a rollout.

    Yields:
        The field's name, the mean nRMSE of the model and of persistence, and then the two scores that decide whether
            the model beats persistence. Those are the nRMSE again, or the VRMSE for a field that is zero throughout and
            so has no nRMSE. All are fractions.
    """
    for channel, curve in error_curves(entry, channels, NRMSE).items():
        means = curve.mean()
        fallback = error_curves(entry, channels, VRMSE).get(channel) if math.isnan(means[1]) else None
        yield channel, *means, *(fallback.mean() if fallback else means)


def channel_label(channel: str, channels: Sequence[str] = ()) -> str:
    """Name a field for a table. `ALL_FIELDS` is "all", or "all fields" if a field has that name."""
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


def parallel_map(function: Callable[[T], R], items: Sequence[T], chunk_size: int = 1) -> Iterator[R]:
    """Map `function` over `items` in order, in up to four forked processes if there are enough items.

    Each process takes `chunk_size` items at a time. Only the return values are pickled, so `function` may be a closure,
    but what it changes in memory may be lost.
    """
    count = min(
        host.available_cores(),
        host.most_threads() or _MAX_PROCESSES,
        _MAX_PROCESSES,
        len(items) // chunk_size // 2,
    )
    if count < 2 or multiprocessing.current_process().daemon:
        yield from map(function, items)
        return
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start_worker, (function, items))
    try:
        yield from pool.map(_apply, range(len(items)), chunksize=chunk_size)
    finally:
        pool.shutdown(cancel_futures=True)


RECORD_COLUMNS = [
    *["steps", "stopped_when_stalled", "trainable_parameters", "train_seconds", "wall_seconds"],
    *["precision", "compile", "device", "code", "device_name", "threads"],
]


class RunSummary(NamedTuple):
    """What the tables need of one run, small enough to cache for thousands of runs.

    Attributes:
        finished: Whether the run has all the results that the study asks for.
        values: The values of `RECORD_COLUMNS` in its result, or an empty list if it has none.
        scores: Its rows of `Results.scores`, without `run_index` and the grid coordinates.
        damage: The error message, if its stored result is corrupt.
        diverged: Whether it failed because its training diverged.
    """

    finished: bool
    values: list[Any]
    scores: list[Any]
    damage: str | None = None
    diverged: bool = False

    @property
    def record(self) -> dict[str, Any]:
        """`values` as a dict by column name."""
        return dict(zip(RECORD_COLUMNS, self.values, strict=False))


def split_of(spec: EvalSpec) -> str:
    """Name the held-out set that an evaluation uses: "validation" or "test"."""
    return TEST if spec.is_test else VALIDATION


@functools.cache
def _code_digest() -> str:
    """Hash this package's source, so that a change to it invalidates the caches."""
    return digest_of(sorted((PACKAGE / "report").glob("*.py")))


class ResultReader:
    """Reads the results of a workspace's runs, and skips those whose summary is cached and unchanged.

    Attributes:
        runs: The runs of the grid, by id.
        stamps: By id, the size and modification time of each result file, which tell whether it has changed.
        leaks: By id, why a stored result was scored on training data. Such a run counts as having no result.
        state: Returns the `TaskState` of a run id, and keeps the recent ones in memory.
    """

    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.runs = workspace, {run.id: run for run in reversed(workspace.runs)}
        begun = set(names_in(tasks := str(workspace.root / "tasks")))
        self.stamps = {name: stamp(f"{tasks}/{name}/{RESULT}") for name in self.runs if name in begun}
        self.leaks = self._find_leaks()
        # From here on such a run has no result, so no table, cache or figure can hold its errors.
        self.stamps |= dict.fromkeys(self.leaks)
        self._fresh: dict[str, RunSummary] = {}
        self.state = functools.lru_cache(maxsize=MANY)(self._read_state)

    def cache(self, name: str) -> WorkspaceCache:
        """Open the workspace's cache file of this name."""
        return WorkspaceCache(self.workspace, name, _code_digest())

    def _find_leaks(self) -> dict[str, str]:
        """Find the stored results whose held-out trajectories leaked into training, with the reason by run id.

        The data may be deleted later, so a leak that was found once is remembered.
        """
        scored = [run for run in self.workspace.runs if self.stamps.get(run.id)]
        try:
            found = Leaks(self.workspace).among(scored)
        except (DamagedError, OSError):  # a shard is unreadable, but the files that it came from may not be
            found = Leaks().among(scored)
        cache = WorkspaceCache(self.workspace, "leaks")
        if found.keys() - (known := cache.read()).keys():
            cache.write(known | found)
        return {run.id: leak for run in scored if (leak := found.get(run.id) or known.get(run.id))}

    def _read_state(self, name: str) -> TaskState:
        run = self.runs[name]
        if name in self.stamps and name not in self.leaks:
            return read_state(self.workspace, run)
        return TaskState(run, self.workspace.folder(run), [])

    def read_each(self, names: Sequence[str], extract: Callable[[int], T]) -> Iterator[T]:
        """Read and summarise the results of the run ids `names`, in parallel.

        Yields:
            `extract(i)` for each `names[i]`. It is called while that result is in memory, so each file is read once.
        """

        def read(number: int) -> tuple[RunSummary, T]:
            return self._summarise(self.runs[names[number]], self.state(names[number])), extract(number)

        for name, (summary, extracted) in zip(names, parallel_map(read, range(len(names)), MANY), strict=True):
            self._fresh[name] = summary
            yield extracted

    def _summarise(self, run: Run, stored: TaskState) -> RunSummary:
        if (record := stored.record) is None:
            ending = stored.last and stored.last.ending
            return RunSummary(False, [], [], stored.damage, bool(ending and ending.cause is Cause.DIVERGED))
        return RunSummary(stored.finished, [record.get(key) for key in RECORD_COLUMNS], [*self._scores(run, record)])

    def _scores(self, run: Run, record: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
        """Yield a run's rows of `Results.scores`: one for each held-out set, rollout length and field."""
        channels, evaluation = run.domain.predicted, self.workspace.study.evaluation
        passes = epochs(run, record["steps"])
        for spec in run.eval_specs:
            for length in sorted({1, evaluation.rollout}):
                if (entry := record["errors"].get(spec.key(length))) is None:
                    continue
                where, rest = (length, split_of(spec)), (entry["diverged"], entry["exploded_at"], passes)
                useful = useful_steps(entry, channels, evaluation.useful_below)
                overall = math.inf if entry["error_percent"] is None else entry["error_percent"]
                pair = overall, entry["no_change_percent"]
                yield *where, ALL_FIELDS, *pair, *pair, min(useful.values(), default=None), *rest
                for channel, error, persistence, *judged in field_means(entry, channels) if len(channels) > 1 else ():
                    index = channels.index(channel)
                    yield *where, index, 100 * error, 100 * persistence, *judged, useful[channel], *rest

    @cached_property
    def run_summaries(self) -> dict[str, RunSummary]:
        """The summary of every run, by id.

        Their scores give a field by its index, since datasets that share a run may name their fields differently.
        """
        cache = self.cache("digests")
        kept = {name: one for name, one in cache.read().items() if one[0] == self.stamps.get(name)}
        found = {name: RunSummary(*one[1:]) for name, one in kept.items()}
        list(self.read_each([name for name in self.runs if name not in found and name not in self._fresh], int))
        found |= self._fresh
        lasting = {name: [self.stamps[name], *one] for name, one in found.items() if one.values and self.stamps[name]}
        if len(lasting) >= max(MANY, len(kept) + MANY // 8):
            cache.write(lasting)
        forget_finished(self.workspace, {name for name, one in found.items() if not one.finished} - {*self.leaks})
        return {name: found[name] for name in reversed(self.runs)}

    def task_states(self) -> dict[str, TaskState]:
        """Return the state of every task by id, without opening the result of a finished run again."""
        done, tasks = (
            {name: one for name, one in self.run_summaries.items() if one.finished},
            self.workspace.root / "tasks",
        )
        others = read_states(self.workspace, [task for task in self.workspace.tasks if task.id not in done])
        return {
            task.id: others.get(task.id) or CachedTaskState(task, tasks, done[task.id].record)
            for task in self.workspace.tasks
        }
