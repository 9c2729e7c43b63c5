"""What a task's own files say about it, with a cache that spares `status` a visit to each finished run."""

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
from prelowd_hpc.experiments.workspace import MODEL, RESULT, Workspace
from prelowd_hpc.io.files import atomic, names_in
from prelowd_hpc.io.records import FORMAT_VERSION, MANIFEST, read_record
from prelowd_hpc.migrations.results import upgrade_result
from prelowd_hpc.version import __version__


@dataclass
class TaskState:
    """One look at a task's folder."""

    task: Task
    folder: Path
    names: list[str]
    record: dict[str, Any] | None = None  # the result or the manifest
    damage: str | None = None

    @property
    def finished(self) -> bool:
        """Whether the task's numbers are all there."""
        if self.record is None:
            return False
        if self.task.stage == "generate":
            return {shard["file"] for shard in self.record["shards"]} <= set(self.names)
        return not isinstance(self.task, Run) or all(exam.is_in(self.record["errors"]) for exam in self.task.exams)

    @property
    def usable(self) -> bool:
        """Whether it is finished, and still holds what other tasks start from."""
        return self.finished and (self.task.stage != "pretrain" or MODEL in self.names)

    @property
    def inputs(self) -> tuple[Task, ...]:
        """What must be usable before the task can go on. A trained model needs only data, to be scored."""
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
    """By id. One listing saves a look at each fine-tuning that has not begun."""
    begun = set(names_in(workspace.root / "tasks"))
    return {
        task.id: read_state(workspace, task)
        if task.stage != "finetune" or task.id in begun
        else TaskState(task, workspace.folder(task), [])
        for task in tasks
    }


MANY = 256  # fewer results are read again, which costs little


def stamp(path: str | Path) -> str | None:
    """It changes whenever the file does, and a missing one has none."""
    try:
        found = os.stat(path)
    except FileNotFoundError:
        return None
    return f"{found.st_ino}-{found.st_size}-{found.st_mtime_ns}"


class WorkspaceCache:
    """One that is damaged, or was made for another study, release or `key`, is empty."""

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
        """If the workspace can be written to."""
        content = json.dumps(values, separators=(",", ":")).encode()
        with contextlib.suppress(OSError), atomic(self._path) as temporary:
            temporary.write_bytes(self._seal(content) + b"\n" + content)


_NAME, _SPOT_CHECKS = "finished", 8


class CachedTaskState(TaskState):
    """A finished task whose folder was not looked into. It has only a part of its record."""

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
    """Every task, by id. A listed one needs only its folder, as long as a few that are drawn at random are whole."""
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
    """For commands that have looked into every folder."""
    memo = WorkspaceCache(workspace, _NAME)
    listed = memo.read()
    if [listed.pop(name) for name in unfinished if name in listed]:
        memo.write(listed)
