"""What a task's own files say about it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from prelowd_hpc.errors import DamagedError
from prelowd_hpc.storage.files import names_in
from prelowd_hpc.storage.records import read_record
from prelowd_hpc.study.tasks import Run, Task
from prelowd_hpc.workspace.claims import Allocation, Attempt, read_attempts
from prelowd_hpc.workspace.layout import MANIFEST, MODEL, RESULT, Workspace


@dataclass
class Stored:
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


def look(workspace: Workspace, task: Task) -> Stored:
    folder = workspace.folder(task)
    stored = Stored(task, folder, names_in(folder))
    name = MANIFEST if task.stage == "generate" else RESULT
    if name in stored.names:
        try:
            stored.record = read_record(folder / name)
            if stored.record["id"] != task.id:
                raise DamagedError(f"{folder / name} belongs to another task, {stored.record['id']}.")
        except DamagedError as error:
            stored.record, stored.damage = None, str(error)
        except FileNotFoundError:
            pass
    return stored


def look_at(workspace: Workspace, tasks: Sequence[Task]) -> dict[str, Stored]:
    """By id. One listing saves a look at each fine-tuning that has not begun."""
    begun = set(names_in(workspace.root / "tasks"))
    return {
        task.id: look(workspace, task)
        if task.stage != "finetune" or task.id in begun
        else Stored(task, workspace.folder(task), [])
        for task in tasks
    }
