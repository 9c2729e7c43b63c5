"""The identity of outside data: a digest of its values, found by one pass that also checks them."""

import contextlib
import hashlib
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

from prelowd_hpc.data.dataset import Dataset
from prelowd_hpc.data.outside.reader import Reader
from prelowd_hpc.data.shards import Blocks
from prelowd_hpc.errors import DamagedError
from prelowd_hpc.study.datasets import Content, Files
from prelowd_hpc.study.tasks import short_hash
from prelowd_hpc.workspace.files import cache_folder
from prelowd_hpc.workspace.layout import MANIFEST
from prelowd_hpc.workspace.records import read_record, write_record

log = logging.getLogger(__name__)

_WORTH_REMEMBERING = 100 * 2**20  # bytes


class Digest:
    """It is stored in task ids, so what goes into it must never change."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape, self._hash = shape, hashlib.sha256(str(list(shape)).encode())

    def passing(self, trajectories: Iterable[Blocks]) -> Iterator[Blocks]:
        return map(self._passing, trajectories)

    def _passing(self, blocks: Blocks) -> Blocks:
        for block in blocks:
            self._hash.update(block.astype("<f4", order="C", copy=False).data)
            yield block

    @property
    def content(self) -> Content:
        return Content(sha256=self._hash.hexdigest(), shape=self.shape)


def imported_as_is(files: Files) -> Dataset | None:
    """The folder of `data import`, if that is all that `files` names."""
    folder = Path(files.path[0])
    if files == Files(path=files.path[:1], content=files.content) and (folder / MANIFEST).is_file():
        dataset = Dataset(folder)
        return dataset if "sha256" in dataset.manifest else None
    return None


def describe(files: Files) -> Content:
    """Large files are read once, and known from then on by their sizes and times of change."""
    if dataset := imported_as_is(files):
        return Content(sha256=dataset.manifest["sha256"], shape=dataset.shape)
    paths = [file for path in map(Path, files.path) for file in (sorted(path.iterdir()) if path.is_dir() else [path])]
    stats = [path.stat() for path in paths if path.exists()]
    signature = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    memory = cache_folder() / f"content-{short_hash([files.model_dump(exclude={'content'}), signature])}.json"
    try:
        record = read_record(memory)
    except (OSError, DamagedError):
        reader, size = Reader(files), sum(stat.st_size for stat in stats)
        if size > _WORTH_REMEMBERING:
            log.info("Checking %s, %.1f GB. This is done once.", files.path[0], size / 1e9)
        digest = Digest(reader.shape)
        for blocks in digest.passing(reader.trajectories()):
            for _ in blocks:
                pass
        record = {"content": digest.content.model_dump(mode="json"), "warnings": reader.warnings}
        if size > _WORTH_REMEMBERING:
            with contextlib.suppress(OSError):
                write_record(memory, record)
    for warning in record["warnings"]:
        log.warning("%s", warning)
    count, snapshots, channels, *grid = record["content"]["shape"]
    sizes = (
        f"{count:,} trajectories of {snapshots:,} snapshots, {channels} channel(s), grid {' x '.join(map(str, grid))}"
    )
    log.info("Read %s%s as %s.", files.path[0], " and others" if len(files.path) > 1 else "", sizes)
    return Content(**record["content"])
