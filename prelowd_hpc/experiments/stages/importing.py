"""Streaming data files into shards: into a folder of the user's, or as a task of a study."""

import contextlib
import itertools
import math
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from prelowd_hpc.errors import DamagedError, InputError, StopRequested
from prelowd_hpc.experiments.study.contents import FINDINGS, Digest, Findings, OpenFiles, imported_as_is
from prelowd_hpc.experiments.study.files import Files
from prelowd_hpc.experiments.study.tasks import DataImport
from prelowd_hpc.io import shards
from prelowd_hpc.io.files import atomic, check_room, names_in, nearest_existing, why_closed
from prelowd_hpc.io.outputs import InTheWayError
from prelowd_hpc.io.records import MANIFEST, read_record
from prelowd_hpc.io.shards import write_manifest

Entries = list[dict[str, Any]]  # of a manifest, one for each shard


def import_to(files: Files, opened: OpenFiles, folder: Path, overwrite: bool = False) -> None:
    """Write a dataset into a folder of the user's. Nothing there changes before all values have been checked.

    Args:
        files: What is imported, for the manifest.
        opened: Those files.
        folder: A new or empty one, or that of an earlier import whose files are still there.
        overwrite: Whether to write into any other folder. Only the files of an earlier import are ever removed.
    """
    earlier = _replaceable(files, folder, overwrite)
    way_out = "Use strides, fewer fields, or a larger disk."
    check_room(nearest_existing(folder), 4 * math.prod(opened.shape), way_out)
    digest, findings, is_new = Digest(opened.shape), Findings(opened.shape), not folder.exists()
    try:
        entries = _write(folder, opened.shape, findings.passing(digest.passing(opened.blocks())), lambda share: True)
    except BaseException:
        with contextlib.suppress(OSError):
            if is_new:
                folder.rmdir()
        raise
    findings.save(folder / FINDINGS)
    options = files.model_copy(update={"path": tuple(map(os.path.abspath, files.path))})
    write_manifest(
        folder,
        opened.shape[1:],
        entries,
        sha256=digest.content.sha256,
        supplied=opened.supplied.model_dump(mode="json"),
        parameters=options.model_dump(mode="json", exclude_none=True),
    )
    for name in set(earlier) - {entry["file"] for entry in entries}:
        (folder / name).unlink(missing_ok=True)


def _replaceable(files: Files, folder: Path, overwrite: bool) -> list[str]:
    """Refuse a folder that must not be written to, and return the shards of an earlier import there."""
    if closed := why_closed(folder):
        raise InputError(f"Nothing can be written in {folder}: {closed} Give -o another folder.")
    if any(folder.resolve().is_relative_to(Path(path).resolve()) for path in files.path):
        raise InputError(f"Writing {folder} would change an input. Give -o another folder.")
    manifest: dict[str, Any] = {}
    with contextlib.suppress(OSError, DamagedError):
        manifest = read_record(folder / MANIFEST)
    names = set(names_in(folder))
    listed = sorted(names & {entry["file"] for entry in manifest["shards"]}) if "sha256" in manifest else None
    if overwrite or not names:
        return listed or []
    if listed is None or any(name.startswith("shard-") for name in names - set(listed)):
        raise InTheWayError(
            f"{folder} exists already, with files that no import wrote. Give -o a new folder, or add --overwrite."
        )
    for path in itertools.filterfalse(os.path.exists, manifest["parameters"]["path"]):
        raise InTheWayError(
            f"{folder} was imported from {path}, which has gone, so it may be the last copy. Give -o a new folder, or "
            "add --overwrite."
        )
    return listed


def run_import(task: DataImport, folder: Path, keep_going: Callable[[float], bool]) -> None:
    """Write a study's data files into `folder` as shards with a manifest.

    It always starts from the first shard, since only a whole pass shows that the files are still the same.
    """
    started, shape = time.monotonic(), (task.samples, task.snapshots, task.channels, *task.grid)
    entries = _link(task, folder) or _write(folder, shape, _checked_trajectories(task), keep_going)
    write_manifest(
        folder,
        shape[1:],
        entries,
        id=task.id,
        parameters=task.settings,
        supplied=task.parts[-1].own.model_dump(mode="json"),
        wall_seconds=round(time.monotonic() - started, 3),
    )


def _link(task: DataImport, folder: Path) -> Entries | None:
    """Hard-link the shards of an imported folder, and return their manifest entries. None if that is not possible.

    Links cost no disk, and stay as they are if that folder is replaced.
    """
    dataset = imported_as_is(task.parts[0]) if len(task.parts) == 1 else None
    if dataset and dataset.manifest["sha256"] == task.parts[0].known.sha256 and not any(dataset.problems()):
        with contextlib.suppress(OSError):
            for entry in dataset.manifest["shards"]:
                with atomic(folder / entry["file"]) as temporary:
                    os.link(dataset.folder / entry["file"], temporary)
            return dataset.manifest["shards"]
    return None


def _checked_trajectories(task: DataImport) -> Iterator[shards.Blocks]:
    for part in task.parts:
        opened, digest = OpenFiles(part), Digest(part.known.shape)
        if opened.shape == part.known.shape:
            yield from digest.passing(opened.blocks())
        if digest.content != part.known:
            raise InputError(f"{part.path[0]} has changed since the study was read. Run or submit the study again.")


def _write(
    folder: Path, shape: tuple[int, ...], trajectories: Iterator[shards.Blocks], keep_going: Callable[[float], bool]
) -> Entries:
    """Write the trajectories as shards, and return their manifest entries.

    The shards get their names only at the very end, so that a failure leaves those that were there.
    """
    entries = []
    with contextlib.ExitStack() as renamings:
        for number, indices in enumerate(shards.split(shape[0], shape[1:])):
            if not keep_going(indices.start / shape[0]):
                raise StopRequested("the import starts again next time")
            draft = renamings.enter_context(atomic(folder / shards.file_name(number)))
            shards.write(draft, indices, shape[1:], itertools.islice(trajectories, len(indices)))
            entries.append(shards.describe(draft, indices) | {"file": shards.file_name(number)})
        next(trajectories, None)  # what a source does after its last trajectory may be a check
    return entries
