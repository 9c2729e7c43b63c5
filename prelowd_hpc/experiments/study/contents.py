"""Opening a study's data files, and the one pass that checks their values and finds their identity.

xarray is imported only once a file is opened, so that commands which just look at a workspace start without it.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import logging
import math
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from prelowd_hpc.errors import DamagedError, check_format
from prelowd_hpc.experiments.study.files import READING, Content, Files, Supplied
from prelowd_hpc.experiments.study.tasks import short_hash
from prelowd_hpc.io.digests import hash_snapshots
from prelowd_hpc.io.files import atomic, cache_folder
from prelowd_hpc.io.records import MANIFEST, read_record, write_record
from prelowd_hpc.io.shards import Blocks, ShardedDataset, sha256
from prelowd_hpc.migrations.files import supplied_by
from prelowd_hpc.version import __version__

if TYPE_CHECKING:
    import xarray as xr

log = logging.getLogger(__name__)

FINDINGS = "findings.npz"  # in a folder of `data import`
_FINDINGS_VERSION = 1
_WORTH_REMEMBERING = 100 * 2**20  # bytes


class OpenFiles:
    """Data files on the models' grid, read lazily.

    Args:
        files: Without `wanted`, boundaries that the data leaves unclear stay unknown.
        **stated: Further options of `read`.

    Attributes:
        trajectories: The data.
        shape: (trajectories, snapshots, channels, *grid) of `blocks`.
    """

    def __init__(self, files: Files, **stated: Any) -> None:
        from prelowd_hpc.io.trajectories import Trajectories

        dataset, wanted = _dataset(files, **stated), files.wanted
        if wanted:
            encoding, dataset = dataset.encoding, dataset[list(wanted.domain.channels)].copy()
            dataset.encoding = encoding
        self._own = _stated_by(dataset)
        if wanted:
            dataset.attrs["vectors"] = "; ".join(map(" ".join, wanted.domain.vectors))
        if wanted and wanted.states_boundaries:
            dataset.attrs["boundaries"] = " ".join(wanted.domain.boundaries)
            dataset.attrs.pop("fixed_values", None)
        self.trajectories = Trajectories.of(
            dataset,
            like=wanted,
            offsets=_offsets(files, self._own),
            regrid=not files.as_stored,
            may_postpone=not wanted,
            warns=False,
        )
        count, snapshots, *rest = self.trajectories.shape
        self._spans = [range(snapshots)]
        if files.windows:
            # The last comes first, since a run holds out the first trajectories. Each starts where another ends.
            steps = (snapshots - 1) // files.windows
            self._spans = [range(k * steps, (k + 1) * steps + 1) for k in reversed(range(files.windows))]
        self.shape = (count * len(self._spans), len(self._spans[0]), *rest)

    def blocks(self) -> Iterator[Blocks]:
        """Yield each trajectory as blocks of (times, channels, *grid). Use up one's blocks before taking the next."""
        return itertools.chain.from_iterable(map(self.trajectories.blocks, self._spans))

    @property
    def supplied(self) -> Supplied:
        """What the files state of their channels and grid, and what was decided in reading them."""
        data, domain = self.trajectories, self.trajectories.domain
        kinds = tuple("unknown" if axis in data.undecided else kind for axis, kind in enumerate(domain.boundaries))
        values = tuple((axis, domain.channels.index(name), *ends) for axis, name, *ends in domain.fixed_values)
        cut = f"The one trajectory is cut into {len(self._spans)} spans of time, and the last is held out."
        decided = {"boundaries": kinds, "fixed_values": values, "info": data.info, "warnings": tuple(data.warnings)}
        return self._own.model_copy(update=decided | {"decisions": (*data.decisions, *[cut] * (len(self._spans) > 1))})


def _dataset(files: Files, **stated: Any) -> xr.Dataset:
    from prelowd_hpc.io.axes import Expected
    from prelowd_hpc.io.read import read

    options = {key: getattr(files, key) for key in (*READING, "spacing", "dt") if key != "offset"}
    expected = Expected(None, files.counts, files.names, files.inputs, bool(files.as_stored))
    dataset = read(files.path, expected=expected, **options | stated)
    if files.as_stored:
        return dataset.drop_vars(set(dataset.encoding["static"]) - set(files.inputs))
    return dataset


def _stated_by(dataset: xr.Dataset) -> Supplied:
    names = tuple(map(str, dataset))
    parameters = tuple(name for name in names if not set(dataset[name].dims) & set("xyz"))
    timeless = [name for name in names if "time" in dataset.dims and "time" not in dataset[name].dims]
    vectors = [one.split() for one in dataset.attrs.get("vectors", "").split(";") if one.strip()]
    return Supplied(
        channels=names,
        vectors=tuple(tuple(map(names.index, vector)) for vector in vectors),
        static=tuple(name for name in timeless if name not in parameters),
        parameters=parameters,
        boundaries=tuple(dataset.attrs.get("boundaries", "").split()),
    )


def _offsets(files: Files, own: Supplied) -> tuple[float, ...]:
    """The offsets to subtract: those of the study, plus those that an imported folder was made with."""
    folder = Path(files.path[0])
    imported = _supplied_by(ShardedDataset(folder)) if (folder / MANIFEST).is_file() else Supplied()
    if not any(imported.info.offsets):
        return files.offset
    earlier = dict(zip(imported.channels or own.channels, imported.info.offsets, strict=True))
    given = files.offset * len(own.channels) if len(files.offset) == 1 else files.offset
    pairs = itertools.zip_longest(own.channels, given, fillvalue=0.0)
    return tuple(earlier.get(str(name), 0.0) + float(more) for name, more in pairs)


def _supplied_by(dataset: ShardedDataset) -> Supplied:
    return Supplied(**supplied_by(dataset.manifest))


class Digest:
    """The SHA-256 of a dataset's shape and float32 values. Task ids hold it, so what goes into it must never change."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape, self._hash = shape, hashlib.sha256(str(list(map(int, shape))).encode())

    def passing(self, trajectories: Iterable[Blocks]) -> Iterator[Blocks]:
        """Yield the trajectories, and digest them as they are used."""
        return map(self._passing, trajectories)

    def _passing(self, blocks: Blocks) -> Blocks:
        for block in blocks:
            self._hash.update(block.astype("<f4", order="C", copy=False).data)
            yield block

    @property
    def content(self) -> Content:
        """The digest and the shape, once all the trajectories have passed."""
        return Content(sha256=self._hash.hexdigest(), shape=self.shape)


class Findings:
    """What a study's checks need to know of all values of a dataset of this shape.

    Attributes:
        hashes: A hash of each snapshot, (trajectories, snapshots).
        changes: For each channel, whether it changes in time in any trajectory.
        varies: For each channel, whether it varies in space in any trajectory.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.hashes = np.zeros(shape[:2], np.uint64)
        self.changes, self.varies = np.zeros(shape[2], bool), np.zeros(shape[2], bool)

    def passing(self, trajectories: Iterable[Blocks]) -> Iterator[Blocks]:
        """Yield the trajectories, and take note of them as they are used."""
        return (self._passing(row, blocks) for row, blocks in enumerate(trajectories))

    def _passing(self, row: int, blocks: Blocks) -> Blocks:
        done, first = 0, None
        for block in blocks:
            first = block[0].copy() if first is None else first
            self.hashes[row, done : (done := done + len(block))] = hash_snapshots(block)
            for channel in np.flatnonzero(~self.changes):
                self.changes[channel] = (block[:, channel] != first[channel]).any()
            for channel in np.flatnonzero(~self.varies):
                self.varies[channel] = np.ptp(first[channel]) > 0
            yield block

    def save(self, path: Path) -> None:
        """Write the findings to an .npz file, atomically."""
        with atomic(path) as temporary, temporary.open("wb") as file:
            np.savez(file, format_version=_FINDINGS_VERSION, **vars(self))

    @classmethod
    def load(cls, path: Path, shape: tuple[int, ...]) -> Findings | None:
        """Read what `save` wrote, or return None if the file is missing or damaged."""
        findings = cls(shape)
        with contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(path) as file:
            check_format(int(file["format_version"]), _FINDINGS_VERSION, path)
            vars(findings).update({name: file[name] for name in vars(findings)})
            return findings
        return None


class Examined(NamedTuple):
    """The result of `examine`: the files' digest and shape, their metadata, and the findings on their values."""

    content: Content
    supplied: Supplied
    findings: Findings


_examined: dict[str, Examined] = {}  # of the study that is being loaded


def imported_as_is(files: Files) -> ShardedDataset | None:
    """The dataset that `prelowd data import` wrote, if `files` names just that folder and no option. Else None."""
    folder, plain = Path(files.path[0]), Files(path=files.path)
    is_plain = all(getattr(files, key) == getattr(plain, key) for key in (*READING, "windows"))
    if len(files.path) == 1 and is_plain and (folder / MANIFEST).is_file():
        dataset = ShardedDataset(folder)
        return dataset if "sha256" in dataset.manifest else None
    return None


def outline(files: Files) -> Files:
    """Return `files` with their metadata and their stored shape filled in. No value is checked or resampled."""
    memory = _memory_of(files, "outline")
    with contextlib.suppress(OSError, DamagedError):
        if memory:
            record = read_record(memory)
            return _described(files, Content(**record["content"]), Supplied(**record["supplied"]))
    dataset = _dataset(files)
    grid = [dataset.sizes[dim] for dim in "xyz" if dim in dataset.dims]
    content = Content(
        sha256="", shape=(*(dataset.sizes.get(dim, 1) for dim in ("sample", "time")), len(dataset), *grid)
    )
    _remember(memory, content, supplied := _stated_by(dataset))
    return _described(files, content, supplied)


def described(files: Files) -> Files:
    """Read and check all values now, and return `files` with `content` and `supplied` filled in."""
    content, supplied, _ = examine(files, anew=True)
    count, snapshots, channels, *grid = content.shape
    log.info(
        "Read %s%s as %s trajectories of %s snapshots, %d channel(s), grid %s.%s",
        *(files.path[0], " and others" if len(files.path) > 1 else "", f"{count:,}", f"{snapshots:,}", channels),
        *(" x ".join(map(str, grid)), "".join(f" {decision}" for decision in supplied.decisions)),
    )
    return _described(files, content, supplied)


def _described(files: Files, content: Content, supplied: Supplied) -> Files:
    return files.model_copy(update={"content": content, "supplied": supplied})


def examine(files: Files, *, anew: bool = False) -> Examined:
    """Read and check all the values of some files.

    Large files are read once. The result is cached, and holds while their sizes and modification times do. Without
    `anew`, this process's last result for these files is reused unchecked.
    """
    name = files.reading.model_dump_json()
    if anew or name not in _examined:
        _examined[name] = _of_imported(files) or _examine(files)
    return _examined[name]


def _of_imported(files: Files) -> Examined | None:
    """What `data import` found, unless the study asks for anything that it did not do."""
    if not (dataset := imported_as_is(files)) or files.spacing or files.dt:
        return None
    supplied, wanted = _supplied_by(dataset), files.wanted
    if wanted:
        domain, units = wanted.domain, zip(wanted.units, supplied.info.field_units, strict=False)
        values = tuple((axis, domain.channels.index(name), *ends) for axis, name, *ends in domain.fixed_values)
        is_decided = supplied.boundaries and "unknown" not in supplied.boundaries
        differs = (domain.boundaries, values) != (supplied.boundaries, supplied.fixed_values)
        converts = any(ours and theirs and ours != theirs for ours, theirs in units)
        if domain.channels != supplied.channels or converts or not is_decided or (wanted.states_boundaries and differs):
            return None
    if not (findings := Findings.load(dataset.folder / FINDINGS, dataset.shape)):
        return None
    return Examined(Content(sha256=dataset.manifest["sha256"], shape=dataset.shape), supplied, findings)


def _examine(files: Files) -> Examined:
    if memory := _memory_of(files, "content"):
        with contextlib.suppress(OSError, DamagedError):
            record = read_record(memory)
            content = Content(**record["content"])
            if findings := Findings.load(memory.with_suffix(".npz"), content.shape):
                return Examined(content, Supplied(**record["supplied"]), findings)
    opened = OpenFiles(files)
    if memory:
        log.info("Checking %s, %.1f GB as float32. This is done once.", files.path[0], 4e-9 * math.prod(opened.shape))
    digest, findings = Digest(opened.shape), Findings(opened.shape)
    for blocks in findings.passing(digest.passing(opened.blocks())):
        for _ in blocks:
            pass
    _remember(memory, digest.content, opened.supplied, findings)
    return Examined(digest.content, opened.supplied, findings)


def digest_of_bytes(files: Files) -> str:
    """A hash of the files' raw bytes. Unlike `Digest`, it covers their coordinates and attributes too."""
    return short_hash([sha256(path) for path in _all_paths(files) if path.is_file()])


def _all_paths(files: Files) -> list[Path]:
    return [file for path in map(Path, files.path) for file in (sorted(path.rglob("*")) if path.is_dir() else [path])]


def _memory_of(files: Files, kind: str) -> Path | None:
    """The cache file for what is found out about these files, or None if they are too small to be worth one."""
    stats = [path.stat() for path in _all_paths(files) if path.exists()]
    if sum(stat.st_size for stat in stats) <= _WORTH_REMEMBERING:
        return None
    signature = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    return cache_folder() / f"{kind}-{short_hash([files.reading.model_dump(), signature, __version__])}.json"


def _remember(memory: Path | None, content: Content, supplied: Supplied, findings: Findings | None = None) -> None:
    with contextlib.suppress(OSError):
        if memory and findings:
            findings.save(memory.with_suffix(".npz"))
        if memory:
            write_record(memory, {"content": content.model_dump(), "supplied": supplied.model_dump()})
