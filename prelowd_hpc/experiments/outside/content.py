"""The identity of outside data: a digest of its values, found by one pass that also checks them."""

import contextlib
import hashlib
import logging
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from prelowd_hpc.errors import DamagedError
from prelowd_hpc.experiments.outside.findings import Findings
from prelowd_hpc.experiments.outside.reader import Reader
from prelowd_hpc.experiments.study.files import READING, Content, Files, Supplied
from prelowd_hpc.experiments.study.tasks import short_hash
from prelowd_hpc.io.files import cache_folder
from prelowd_hpc.io.records import MANIFEST, read_record, write_record
from prelowd_hpc.io.shards import Blocks, ShardedDataset

log = logging.getLogger(__name__)

FINDINGS = "findings.npz"  # in a folder of `data import`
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


class Examined(NamedTuple):
    content: Content
    supplied: Supplied
    periodic: bool  # False if the files say that they are not
    findings: Findings


_examined: dict[str, Examined] = {}  # by the study that is being loaded


def imported_as_is(files: Files) -> ShardedDataset | None:
    """The folder of `data import`, if that is all that `files` names."""
    folder, plain = Path(files.path[0]), Files(path=files.path)
    is_plain = all(getattr(files, key) == getattr(plain, key) for key in READING)
    if len(files.path) == 1 and is_plain and (folder / MANIFEST).is_file():
        dataset = ShardedDataset(folder)
        return dataset if "sha256" in dataset.manifest else None
    return None


def examine(files: Files, *, aloud: bool = False) -> Examined:
    """Large files are read once, and known from then on by their sizes and times of change.

    Without `aloud` it may answer as it last did for these files.
    """
    name = files.reading.model_dump_json()
    if aloud or name not in _examined:
        _examined[name] = _examine(files)
        count, snapshots, channels, *grid = _examined[name].content.shape
        log.info(
            "Read %s%s as %s trajectories of %s snapshots, %d channel(s), grid %s.",
            *(files.path[0], " and others" if len(files.path) > 1 else "", f"{count:,}", f"{snapshots:,}", channels),
            " x ".join(map(str, grid)),
        )
    return _examined[name]


def _examine(files: Files) -> Examined:
    paths = [file for path in map(Path, files.path) for file in (sorted(path.rglob("*")) if path.is_dir() else [path])]
    stats = [path.stat() for path in paths if path.exists()]
    size = sum(stat.st_size for stat in stats)
    if dataset := imported_as_is(files):
        content = Content(sha256=dataset.manifest["sha256"], shape=dataset.shape)
        if findings := _saved_findings(dataset.folder / FINDINGS, dataset.shape):
            return Examined(content, Supplied(**dataset.manifest.get("supplied", {})), True, findings)
    signature = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    memory = cache_folder() / f"content-{short_hash([files.reading.model_dump(), signature])}.json"
    with contextlib.suppress(OSError, DamagedError):
        record = read_record(memory)
        content = Content(**record["content"])
        if findings := _saved_findings(memory.with_suffix(".npz"), content.shape):
            return Examined(content, Supplied(**record["supplied"]), record["periodic"], findings)
    reader = Reader(files)
    if size > _WORTH_REMEMBERING:
        log.info("Checking %s, %.1f GB. This is done once.", files.path[0], size / 1e9)
    digest, findings = Digest(reader.shape), Findings(reader.shape)
    for blocks in findings.passing(digest.passing(reader.trajectories())):
        for _ in blocks:
            pass
    if size > _WORTH_REMEMBERING:
        with contextlib.suppress(OSError):
            findings.save(memory.with_suffix(".npz"))
            about = {"content": digest.content.model_dump(), "supplied": reader.supplied.model_dump()}
            write_record(memory, about | {"periodic": reader.periodic})
    return Examined(digest.content, reader.supplied, reader.periodic, findings)


def _saved_findings(path: Path, shape: tuple[int, ...]) -> Findings | None:
    with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        return Findings.load(path, shape)
    return None
