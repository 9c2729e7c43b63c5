"""A list of the finished fine-tunings, which spares `status` a visit to each. Nothing is started or skipped by it."""

import random
from collections.abc import Iterable
from dataclasses import astuple
from pathlib import Path
from typing import Any

from prelowd_hpc.storage.files import names_in
from prelowd_hpc.study.tasks import Task
from prelowd_hpc.workspace.claims import Allocation
from prelowd_hpc.workspace.layout import Workspace
from prelowd_hpc.workspace.memo import MANY, Memo
from prelowd_hpc.workspace.state import Stored, look, look_at

_NAME, _SPOT_CHECKS = "finished", 8


class Recalled(Stored):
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


def recall(workspace: Workspace) -> dict[str, Stored]:
    """Every task, by id. A listed one needs only its folder, as long as a few that are drawn at random are whole."""
    memo, folder = Memo(workspace, _NAME), workspace.root / "tasks"
    listed, tasks = memo.read(), {task.id: task for task in workspace.tasks}
    kept = {name: listed[name] for name in (names_in(folder) if listed else ()) if name in listed and name in tasks}
    if not all(look(workspace, tasks[name]).usable for name in random.sample([*kept], min(len(kept), _SPOT_CHECKS))):
        kept = {}
    shrunk, found = len(kept) < len(listed), look_at(workspace, [tasks[name] for name in tasks if name not in kept])
    for name, one in found.items():
        if one.task.stage == "finetune" and one.record and one.usable:
            time = {"wall_seconds": one.record["wall_seconds"]}
            kept[name] = [time, one.attempt_count, one.allocation and astuple(one.allocation)]
    if shrunk or len(kept) >= max(MANY, len(listed) + MANY // 8):
        memo.write(kept)
    return {name: found.get(name) or Recalled(task, folder, *kept[name]) for name, task in tasks.items()}


def strike_off(workspace: Workspace, unfinished: Iterable[str]) -> None:
    """For commands that have looked into every folder."""
    memo = Memo(workspace, _NAME)
    listed = memo.read()
    if [listed.pop(name) for name in unfinished if name in listed]:
        memo.write(listed)
