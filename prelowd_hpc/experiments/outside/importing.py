"""Streaming outside data into shards: into a folder of the user's, or as a task of a study."""

import contextlib
import itertools
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from prelowd_hpc.errors import InputError, StopRequested
from prelowd_hpc.experiments.outside.content import FINDINGS, Digest, imported_as_is
from prelowd_hpc.experiments.outside.findings import Findings
from prelowd_hpc.experiments.outside.reader import Reader
from prelowd_hpc.experiments.study.tasks import DataImport
from prelowd_hpc.io import shards
from prelowd_hpc.io.files import atomic, check_room
from prelowd_hpc.io.records import MANIFEST
from prelowd_hpc.io.shards import write_manifest


def import_to(reader: Reader, folder: Path) -> None:
    """The folder appears whole, or not at all."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists already. Give -o a new folder, or delete this one.")
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    check_room(folder.parent, 4 * math.prod(reader.shape), "Use strides, fewer fields, or a larger disk.")
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}.") as temporary:
        draft, digest, findings = Path(temporary, "data"), Digest(reader.shape), Findings(reader.shape)
        entries = _write(
            draft, reader.shape, findings.passing(digest.passing(reader.trajectories())), lambda share: True
        )
        findings.save(draft / FINDINGS)
        write_manifest(
            draft,
            reader.shape[1:],
            entries,
            sha256=digest.content.sha256,
            channels=reader.channels,
            supplied=reader.supplied.model_dump(),
            parameters=reader.files.model_dump(mode="json", exclude_none=True),
        )
        draft.rename(folder)


def run_import(task: DataImport, folder: Path, keep_going: Callable[[float], bool]) -> None:
    """It always starts from the first shard, since only a whole pass shows that the files are still the same."""
    started, shape = time.monotonic(), (task.samples, task.snapshots, task.channels, *task.grid)
    (folder / MANIFEST).unlink(missing_ok=True)
    entries = _link(task, folder) or _copy(task, shape, folder, keep_going)
    write_manifest(
        folder,
        shape[1:],
        entries,
        id=task.id,
        parameters=task.settings,
        wall_seconds=round(time.monotonic() - started, 3),
    )


def _link(task: DataImport, folder: Path) -> list[dict[str, Any]] | None:
    """Hard links to an imported folder's shards cost no disk, and stay as they are if that folder is replaced."""
    dataset = imported_as_is(task.parts[0]) if len(task.parts) == 1 else None
    if dataset and dataset.manifest["sha256"] == task.parts[0].known.sha256 and not any(dataset.problems()):
        with contextlib.suppress(OSError):
            for entry in dataset.manifest["shards"]:
                with atomic(folder / entry["file"]) as temporary:
                    os.link(dataset.folder / entry["file"], temporary)
            return dataset.manifest["shards"]
    return None


def _copy(
    task: DataImport, shape: tuple[int, ...], folder: Path, keep_going: Callable[[float], bool]
) -> list[dict[str, Any]]:
    def trajectories() -> Iterator[shards.Blocks]:
        for part in task.parts:
            reader, digest = Reader(part), Digest(part.known.shape)
            if reader.shape == part.known.shape:
                yield from digest.passing(reader.trajectories())
            if digest.content != part.known:
                raise InputError(f"{part.path[0]} has changed since the study was read. Run or submit the study again.")

    return _write(folder, shape, trajectories(), keep_going)


def _write(
    folder: Path, shape: tuple[int, ...], trajectories: Iterator[shards.Blocks], keep_going: Callable[[float], bool]
) -> list[dict[str, Any]]:
    entries = []
    for number, indices in enumerate(shards.split(shape[0], shape[1:])):
        if not keep_going(indices.start / shape[0]):
            raise StopRequested("the import starts again next time")
        path = folder / shards.file_name(number)
        shards.write(path, indices, shape[1:], itertools.islice(trajectories, len(indices)))
        entries.append(shards.describe(path, indices))
    next(trajectories, None)  # what a source does after its last trajectory may be a check
    return entries
