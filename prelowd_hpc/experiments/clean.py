"""What can be deleted from a workspace without losing a result. Nothing in a shared store is ever offered."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from prelowd_hpc.errors import PrelowdError
from prelowd_hpc.experiments.claims import read_attempts
from prelowd_hpc.experiments.slurm.jobs import Job
from prelowd_hpc.experiments.status import StudyStatus
from prelowd_hpc.experiments.study.contents import examine, imported_as_is
from prelowd_hpc.experiments.study.documents import dump
from prelowd_hpc.experiments.study.files import Files
from prelowd_hpc.experiments.study.tasks import DataImport, ModelImport, Task
from prelowd_hpc.experiments.workspace import CHECKPOINT, MODEL, SCORING
from prelowd_hpc.io import shards
from prelowd_hpc.io.files import names_in
from prelowd_hpc.io.records import MANIFEST

KINDS = {
    "weights": "the models of finished fine-tunings",
    "data": "datasets that no queued or running task reads",
    "stale": "data, models and checkpoints of tasks that are not in the study any more, and leftovers",
}

# The names that tasks give their files, as patterns. Any other file in their folders is the user's.
_DATA = rf"{re.escape(MANIFEST)}|shard-\d+\.h5"
_LARGE = rf"{_DATA}|{re.escape(MODEL)}|{re.escape(CHECKPOINT)}|(test-)?{re.escape(SCORING)}"
_DAMAGED = rf"({_LARGE})\.damaged"
_TEMPORARY = r"\..+\.[0-9a-f]{12}\.tmp"


class Removable(NamedTuple):
    """A file that `clean` may delete, and whether the study could make it again from what remains."""

    path: Path
    can_be_made_again: bool


def removable(study_status: StudyStatus, kinds: list[str]) -> dict[str, list[Removable]]:
    """List the files that `clean` would delete, for each of these `KINDS`.

    Links, and files that the study names as its input, are never among them.
    """
    study_status.cluster.require_queue()
    cleaning, named = _Cleaning(study_status), _named_paths(study_status)
    found = {"weights": cleaning.weights, "data": cleaning.data, "stale": cleaning.stale}
    return {
        kind: [one for one in found[kind]() if not any(map(one.path.resolve().is_relative_to, named))] for kind in kinds
    }


def is_task_folder(folder: Path) -> bool:
    """Whether the folder's name has the form of a task id, and it is no link."""
    return bool(re.fullmatch(r".+-[0-9a-f]{12}", folder.name)) and not folder.is_symlink()


class _Cleaning:
    """Finds the removable files of each kind, in the folders of tasks that are neither queued nor running."""

    def __init__(self, study_status: StudyStatus) -> None:
        self._study_status, self._root = study_status, study_status.workspace.root
        statuses = study_status.statuses.values()
        self._idle = [s.stored for s in statuses if s.stored.folder.is_relative_to(self._root) and not s.alive]
        self._in_use = {parent.id for status in statuses if status.alive for parent in status.task.inputs}
        self._can_be_made = functools.cache(self._has_its_inputs)

    def weights(self) -> Iterator[Removable]:
        for stored in self._idle:
            if stored.task.stage == "finetune" and stored.finished:
                for path in _files(stored.folder, re.escape(MODEL)):
                    yield Removable(path, self._can_be_made(stored.task))

    def data(self) -> Iterator[Removable]:
        for stored in self._idle:
            if stored.task.stage == "generate" and stored.task.id not in self._in_use:
                yield from (Removable(path, self._can_be_made(stored.task)) for path in _files(stored.folder, _DATA))

    def stale(self) -> Iterator[Removable]:
        for stored in self._idle:
            yield from (Removable(path, True) for path in _files(stored.folder, _TEMPORARY))
            yield from (Removable(path, self._can_be_made(stored.task)) for path in _files(stored.folder, _DAMAGED))
        if _earlier_study_may_run(self._study_status.cluster.live_jobs(), self._study_status):
            return
        folders = [folder for kind in ("data", "tasks") for folder in sorted(self._root.glob(f"{kind}/*/"))]
        others = [
            folder for folder in folders if is_task_folder(folder) and folder.name not in self._study_status.statuses
        ]
        if any(attempt.is_alive() for folder in others for attempt in read_attempts(folder)):
            return
        # The study no longer says where these came from. So copies of the user's files count as the last ones, and
        # what was trained on them can be made again only while such a copy is here.
        copies = {_origin(path.parent) for path in self._root.glob(f"data/*/{MANIFEST}")}
        for folder in others:
            origin = _origin(folder)
            can_be_made = origin is None or (folder.parent.name == "tasks" and origin in copies)
            yield from (Removable(path, True) for path in _files(folder, _TEMPORARY))
            yield from (Removable(path, can_be_made) for path in _files(folder, f"{_LARGE}|{_DAMAGED}"))

    def _has_its_inputs(self, task: Task) -> bool:
        """Whether the task could run again: all it descends from is there, or could itself be made again."""
        if isinstance(task, DataImport):
            return all(map(_is_unchanged, task.parts))
        if isinstance(task, ModelImport):
            return (path := Path(task.file.path)).is_file() and shards.sha256(path) == task.file.sha256
        return all(self._study_status.statuses[one.id].stored.usable or self._can_be_made(one) for one in task.inputs)


def _is_unchanged(files: Files) -> bool:
    """Whether the user's files are there, and give the very values that were imported."""
    try:
        if not files.are_there or ((dataset := imported_as_is(files)) and any(dataset.problems())):
            return False
        return examine(files, anew=True).content == files.known
    except (PrelowdError, OSError):
        return False


def _origin(folder: Path) -> str | None:
    """The prefix of a task folder's name, such as `imported-21c9`, if its task depends on the user's files."""
    found = re.match(r"imported-[0-9a-f]{4}|saved-model", folder.name)
    return found[0] if found else None


def _named_paths(study_status: StudyStatus) -> set[Path]:
    named, study = set(), study_status.workspace.study

    def note(path: str) -> str:
        named.add(Path(path).resolve())
        return path

    dump(study.model_copy(update={"store": None}), note)
    return named


def _earlier_study_may_run(jobs: list[Job], study_status: StudyStatus) -> bool:
    """Whether any of these jobs holds a task that the present study does not have."""
    batches = [batch for job in jobs for batch in (job.batch, *job.backlog)]
    return any(name not in study_status.statuses for batch in batches for names in batch.elements for name in names)


def _files(folder: Path, pattern: str) -> list[Path]:
    names = sorted(names_in(folder)) if is_task_folder(folder) else []
    return [folder / name for name in names if re.fullmatch(pattern, name) and not (folder / name).is_symlink()]
