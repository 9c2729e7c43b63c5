"""The little that tables need of each result. In a large study it is kept, and only changed results are read again."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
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
from prelowd_hpc.io.files import names_in
from prelowd_hpc.plugins.metric import has_diverged
from prelowd_hpc.report.entries import WHOLE, by_field, useful_steps
from prelowd_hpc.report.means import TEST, VALIDATION
from prelowd_hpc.report.spreading import spread
from prelowd_hpc.version import PACKAGE, digest_of

T = TypeVar("T")

OF_RECORD = [
    *["steps", "stopped_when_stalled", "trainable_parameters", "train_seconds", "wall_seconds"],
    *["precision", "compile", "device", "code", "device_name", "threads"],
]


class Digest(NamedTuple):
    finished: bool
    values: list[Any]  # of the record, if there is one, under OF_RECORD
    scores: list[Any]  # rows of `Results.scores`, without the place
    damage: str | None = None
    diverged: bool = False  # in training

    @property
    def record(self) -> dict[str, Any]:
        return dict(zip(OF_RECORD, self.values, strict=False))


def split_of(exam: EvalSpec) -> str:
    return TEST if exam.is_test else VALIDATION


@functools.cache
def report_code() -> str:
    return digest_of(sorted((PACKAGE / "report").glob("*.py")))


class Reader:
    """Of the fine-tunings of a workspace."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.runs = workspace, {run.id: run for run in reversed(workspace.runs)}
        begun = set(names_in(tasks := str(workspace.root / "tasks")))
        self.stamps = {name: stamp(f"{tasks}/{name}/{RESULT}") for name in self.runs if name in begun}
        self.leaks = self._find_leaks()
        # From here on such a run has no result, so no table, cache or figure can hold its errors.
        self.stamps |= dict.fromkeys(self.leaks)
        self._fresh: dict[str, Digest] = {}
        self.look = functools.lru_cache(maxsize=MANY)(self._look)

    def memo(self, name: str) -> WorkspaceCache:
        return WorkspaceCache(self.workspace, name, report_code())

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

        def read(number: int) -> tuple[Digest, T]:
            return self._digest(self.runs[names[number]], self.look(names[number])), also(number)

        for name, (digest, answer) in zip(names, spread(read, range(len(names)), MANY), strict=True):
            self._fresh[name] = digest
            yield answer

    def _digest(self, run: Run, stored: TaskState) -> Digest:
        if (record := stored.record) is None:
            ending = stored.last and stored.last.ending
            return Digest(False, [], [], stored.damage, bool(ending and ending.cause is Cause.DIVERGED))
        return Digest(stored.finished, [record.get(key) for key in OF_RECORD], [*self._scores(run, record)])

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
                yield *where, WHOLE, *pair, *pair, min(useful.values(), default=None), *rest
                for channel, error, still, *judged in by_field(entry, channels) if len(channels) > 1 else ():
                    place = channels.index(channel)
                    yield *where, place, 100 * error, 100 * still, *judged, useful[channel], *rest

    @cached_property
    def digests(self) -> dict[str, Digest]:
        """By id. A field is given by its place, since datasets that share a run may name their channels otherwise."""
        memo = self.memo("digests")
        kept = {name: one for name, one in memo.read().items() if one[0] == self.stamps.get(name)}
        found = {name: Digest(*one[1:]) for name, one in kept.items()}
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
