"""What a task's folder says of its progress, and a cache that spares `status` from reading every finished run."""

import contextlib
import hashlib
import json
import os
import random
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from prelowd_hpc.errors import DamagedError
from prelowd_hpc.experiments.claims import Allocation, Attempt, read_attempts
from prelowd_hpc.experiments.study.tasks import Run, Task, short_hash
from prelowd_hpc.experiments.workspace import FORECAST, MODEL, RESULT, Workspace
from prelowd_hpc.io.files import atomic, names_in
from prelowd_hpc.io.records import FORMAT_VERSION, MANIFEST, read_record
from prelowd_hpc.migrations.results import upgrade_result
from prelowd_hpc.version import __version__


@dataclass
class TaskState:
    """The content of a task's folder at one moment.

    Attributes:
        names: The files in it.
        record: A run's result or a dataset's manifest, if it is there and intact.
        damage: What is wrong with that file, if it is not intact.
    """

    task: Task
    folder: Path
    names: list[str]
    record: dict[str, Any] | None = None
    damage: str | None = None

    @property
    def finished(self) -> bool:
        """Whether a dataset has all its shards, or a run all the errors and the forecast that are asked for."""
        if self.record is None:
            return False
        if self.task.stage == "generate":
            return {shard["file"] for shard in self.record["shards"]} <= set(self.names)
        if not isinstance(self.task, Run):
            return True
        if self.task.start and (self.record.get("forecast") != self.task.forecast_key or FORECAST not in self.names):
            return False
        return all(eval_spec.is_in(self.record["errors"]) for eval_spec in self.task.eval_specs)

    @property
    def usable(self) -> bool:
        """Whether it is finished and, if it is a pretraining, still has the model that fine-tunings start from."""
        return self.finished and (self.task.stage != "pretrain" or MODEL in self.names)

    @property
    def inputs(self) -> tuple[Task, ...]:
        """The tasks that must be usable for this one to go on. A trained run needs only its data, for scoring."""
        return self.task.datasets if isinstance(self.task, Run) and MODEL in self.names else self.task.inputs

    @cached_property
    def attempts(self) -> list[Attempt]:
        return read_attempts(self.folder, self.names)

    @property
    def attempt_count(self) -> int:
        return sum(name.startswith("attempt-") for name in self.names)

    @property
    def last(self) -> Attempt | None:
        return self.attempts[-1] if self.attempts else None

    @property
    def allocation(self) -> Allocation | None:
        return self.last.allocation if self.last else None


def read_state(workspace: Workspace, task: Task) -> TaskState:
    """Read a task's folder. A damaged result or manifest counts as missing."""
    folder = workspace.folder(task)
    stored = TaskState(task, folder, names_in(folder))
    name = MANIFEST if task.stage == "generate" else RESULT
    if name in stored.names:
        try:
            stored.record = read_record(folder / name)
            if stored.record["id"] != task.id:
                raise DamagedError(f"{folder / name} belongs to another task, {stored.record['id']}.")
            if isinstance(task, Run):
                stored.record = upgrade_result(stored.record, len(task.domain.predicted))
        except DamagedError as error:
            stored.record, stored.damage = None, str(error)
        except FileNotFoundError:
            pass
    return stored


def read_states(workspace: Workspace, tasks: Sequence[Task]) -> dict[str, TaskState]:
    """Read many tasks' folders, by id. Those of fine-tunings that have not begun are skipped by one listing."""
    begun = set(names_in(workspace.root / "tasks"))
    return {
        task.id: read_state(workspace, task)
        if task.stage != "finetune" or task.id in begun
        else TaskState(task, workspace.folder(task), [])
        for task in tasks
    }


MANY = 256  # results, below which no cache is kept: reading them again costs little


def stamp(path: str | Path) -> str | None:
    """A text that changes whenever the file does, or None if there is no such file."""
    try:
        found = os.stat(path)
    except FileNotFoundError:
        return None
    return f"{found.st_ino}-{found.st_size}-{found.st_mtime_ns}"


class WorkspaceCache:
    """A JSON file in the workspace's `cache/`. It reads as empty if it is damaged or out of date.

    Args:
        workspace: Any change of its study, or of the release, outdates the content.
        name: The file's name.
        key: Whatever else the content depends on.
    """

    def __init__(self, workspace: Workspace, name: str, key: str = "") -> None:
        self._path = workspace.root / "cache" / f"{name}.memo"
        self._key = short_hash([FORMAT_VERSION, __version__, workspace.study.model_dump(mode="json"), key]).encode()

    def _seal(self, content: bytes) -> bytes:
        return hashlib.sha256(self._key + content).hexdigest().encode()

    def read(self) -> dict[str, Any]:
        with contextlib.suppress(OSError):
            seal, _, content = self._path.read_bytes().partition(b"\n")
            if seal == self._seal(content):
                return json.loads(content)
        return {}

    def write(self, values: dict[str, Any]) -> None:
        """Replace the content. In a read-only workspace nothing happens."""
        content = json.dumps(values, separators=(",", ":")).encode()
        with contextlib.suppress(OSError), atomic(self._path) as temporary:
            temporary.write_bytes(self._seal(content) + b"\n" + content)


_NAME, _SPOT_CHECKS = "finished", 8


class CachedTaskState(TaskState):
    """A finished fine-tuning as the cache knows it. Its `record` has only `wall_seconds`."""

    finished = usable = True

    def __init__(self, task: Task, tasks: Path, record: dict[str, Any], attempts: int = 0, job: Any = None) -> None:
        self.task, self._tasks, self._attempts, self._job = task, tasks, attempts, job
        self.names, self.record = [], record

    @property
    def folder(self) -> Path:  # type: ignore[override]
        return self._tasks / self.task.id

    @property
    def attempt_count(self) -> int:
        return self._attempts

    @property
    def allocation(self) -> Allocation | None:
        return Allocation(*self._job) if self._job else None


def cached_states(workspace: Workspace) -> dict[str, TaskState]:
    """Like `read_states` for all tasks, but fine-tunings that the cache lists as finished are not read.

    A few of those are checked at random. If one is not finished, the cache is discarded.
    """
    memo, folder = WorkspaceCache(workspace, _NAME), workspace.root / "tasks"
    listed, tasks = memo.read(), {task.id: task for task in workspace.tasks}
    kept = {name: listed[name] for name in (names_in(folder) if listed else ()) if name in listed and name in tasks}
    if not all(
        read_state(workspace, tasks[name]).usable for name in random.sample([*kept], min(len(kept), _SPOT_CHECKS))
    ):
        kept = {}
    shrunk, found = len(kept) < len(listed), read_states(workspace, [tasks[name] for name in tasks if name not in kept])
    for name, one in found.items():
        if one.task.stage == "finetune" and one.record and one.usable:
            time = {"wall_seconds": one.record["wall_seconds"]}
            kept[name] = [time, one.attempt_count, one.allocation and astuple(one.allocation)]
    if shrunk or len(kept) >= max(MANY, len(listed) + MANY // 8):
        memo.write(kept)
    return {name: found.get(name) or CachedTaskState(task, folder, *kept[name]) for name, task in tasks.items()}


def forget_finished(workspace: Workspace, unfinished: Iterable[str]) -> None:
    """Remove these task ids from the cache of finished runs, after their folders have shown otherwise."""
    memo = WorkspaceCache(workspace, _NAME)
    listed = memo.read()
    if [listed.pop(name) for name in unfinished if name in listed]:
        memo.write(listed)
