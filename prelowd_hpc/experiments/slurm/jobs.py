"""The record of a Slurm job. It is written before `sbatch` is called, so a job is found even if its submitter died."""

import logging
import os
import re
import shutil
import tempfile
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from prelowd_hpc.errors import DamagedError
from prelowd_hpc.experiments.claims import Allocation
from prelowd_hpc.experiments.slurm.queries import chosen_cluster
from prelowd_hpc.experiments.study.tasks import short_hash
from prelowd_hpc.io.files import names_in
from prelowd_hpc.io.records import read_record, write_record
from prelowd_hpc.version import NOT_CODE, PACKAGE, digest_of, source_files

log = logging.getLogger(__name__)

CLOSING = "collate"  # the stage of the job that ends a submission: it sends what did not fit, and collates
RECORD = "job.json"
_ORIGIN = "origin.json"


@dataclass(frozen=True)
class Batch:
    """Array elements that ask for the same resources. Each is a pack of task ids."""

    stage: str
    minutes: int
    memory_gb: float
    elements: list[list[str]]


@dataclass(frozen=True)
class Frozen:
    """What a submission was made with. Its jobs use this, whatever happens to the user's files afterwards."""

    number: int  # of the submission's first job
    study: dict[str, Any]
    site: dict[str, Any]
    code: str  # the digest of a copy of the package in the workspace
    seen: dict[str, int]  # attempts of each task at that time


class Origin(NamedTuple):
    """Where a job was submitted from, to which cluster, and by whom."""

    root: str | None
    cluster: str
    user: int


@dataclass
class Job:
    root: Path
    number: int
    name: str
    batch: Batch
    frozen: Frozen
    backlog: list[Batch] = field(default_factory=list)  # what a closing job has yet to send
    waits: int = 0  # closing jobs in a row that found no room
    job_id: str | None = None
    cancelled: bool = False

    @classmethod
    def new(cls, root: Path, number: int, batch: Batch, frozen: Frozen) -> "Job":
        label = re.sub(r"[^A-Za-z0-9]+", "-", frozen.study["name"]).strip("-")[:20] or "study"
        return cls(root, number, f"{label}-{batch.stage}-{number}-{_place(root)}", batch, frozen)

    @property
    def folder(self) -> Path:
        return self.root / "slurm" / f"{self.number:04}"

    @property
    def closes(self) -> bool:
        return self.batch.stage == CLOSING

    @property
    def submitted_from_here(self) -> bool:
        """False in a copy of the workspace, whose records name the original's jobs."""
        return self.name.endswith(_place(self.root))

    @cached_property
    def origin(self) -> Origin:
        """It is written once, beside the record. Without that file, the job is taken for one of this cluster."""
        try:
            return Origin(**read_record(self.folder / _ORIGIN))
        except (FileNotFoundError, DamagedError):
            return Origin(None, chosen_cluster(), self.folder.stat().st_uid)

    @property
    def is_stranded(self) -> bool:
        """Whether the workspace was moved away from where the job would look for it."""
        if self.submitted_from_here or self.origin.root is None:
            return False
        try:
            Path(self.origin.root, "slurm", self.folder.name).stat()
        except OSError as error:  # a folder that is closed to us may well be there
            return isinstance(error, FileNotFoundError)
        return False

    def element_id(self, index: int) -> str:
        return f"{self.job_id}" if self.closes else f"{self.job_id}_{index}"

    def log(self, index: int) -> Path:
        return self.folder / f"{self.element_id(index)}_0_log.out"

    def allocation(self, index: int) -> Allocation:
        return Allocation(self.name, self.element_id(index), self.batch.minutes, self.batch.memory_gb)

    def save(self) -> None:
        values = asdict(self)
        del values["root"]
        if not (self.folder / RECORD).exists():
            write_record(self.folder / _ORIGIN, Origin(str(self.root), chosen_cluster(), os.getuid())._asdict())
        write_record(self.folder / RECORD, values)

    def forget(self) -> None:
        """Its tasks count as never submitted. The folder stays, so that its number is not used again."""
        (self.folder / RECORD).unlink()


def read_job(folder: Path) -> Job:
    values = read_record(folder / RECORD)
    values |= {"batch": Batch(**values["batch"]), "frozen": Frozen(**values["frozen"])}
    values["backlog"] = [Batch(**batch) for batch in values["backlog"]]
    return Job(root=folder.parents[1], **values)


def read_jobs(root: Path) -> list[Job]:
    """Oldest first."""
    jobs = []
    for number in _numbers(root):
        try:
            jobs.append(read_job(root / "slurm" / f"{number:04}"))
        except FileNotFoundError:
            continue
        except DamagedError as error:
            log.warning("%s The tasks of that job count as not submitted.", error)
    return jobs


def next_number(root: Path) -> int:
    return max(_numbers(root), default=0) + 1


def code_digest() -> str:
    return digest_of(source_files())


def freeze_code(root: Path) -> None:
    """Copy the package into the workspace, once per version, for queued jobs to run."""
    target = root / "code" / code_digest()
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as temporary:
            copy = Path(temporary, "code")
            shutil.copytree(PACKAGE, copy / PACKAGE.name, ignore=shutil.ignore_patterns(*NOT_CODE))
            copy.rename(target)


def _numbers(root: Path) -> list[int]:
    return sorted(int(name) for name in names_in(root / "slurm") if name.isdecimal())


def _place(root: Path) -> str:
    return short_hash(str(root))[:6]
