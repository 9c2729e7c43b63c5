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
class ArrayRequest:
    """The elements of a job array, each a list of task ids, with the time and memory that each asks for."""

    stage: str
    minutes: int
    memory_gb: float
    elements: list[list[str]]


@dataclass(frozen=True)
class Submission:
    """The settings that one `submit` used. Its jobs run with these, whatever happens to the user's files afterwards.

    Attributes:
        number: That of its first job.
        study: The study, as JSON.
        site: The site profile, as JSON.
        code: The digest of the workspace's copy of the package, which the jobs run.
        seen: By task id, how many attempts it had had by then.
    """

    number: int
    study: dict[str, Any]
    site: dict[str, Any]
    code: str
    seen: dict[str, int]


class Origin(NamedTuple):
    """The workspace's path when a job was submitted, the value of SLURM_CLUSTERS, and the submitter's user id."""

    root: str | None
    cluster: str
    user: int


@dataclass
class Job:
    """The record of one Slurm job: an array of tasks, or a submission's closing job.

    Attributes:
        root: The workspace.
        number: Its place among the workspace's jobs, from 1.
        name: Its name in Slurm, which is unique to the workspace's path.
        batch: Its elements and what they ask for.
        frozen: The settings that it runs with.
        backlog: The arrays that did not fit under the submit limit, which a closing job will submit.
        waits: How many closing jobs in a row have found no room for the backlog.
        job_id: Slurm's id, once sbatch has answered.
        cancelled: Whether `prelowd cancel` ended it.
    """

    root: Path
    number: int
    name: str
    batch: ArrayRequest
    frozen: Submission
    backlog: list[ArrayRequest] = field(default_factory=list)
    waits: int = 0
    job_id: str | None = None
    cancelled: bool = False

    @classmethod
    def new(cls, root: Path, number: int, batch: ArrayRequest, frozen: Submission) -> "Job":
        label = re.sub(r"[^A-Za-z0-9]+", "-", frozen.study["name"]).strip("-")[:20] or "study"
        return cls(root, number, f"{label}-{batch.stage}-{number}-{_folder_hash(root)}", batch, frozen)

    @property
    def folder(self) -> Path:
        return self.root / "slurm" / f"{self.number:04}"

    @property
    def closes(self) -> bool:
        """Whether it is a closing job, which runs after a submission's arrays, submits the backlog and collates."""
        return self.batch.stage == CLOSING

    @property
    def submitted_from_here(self) -> bool:
        """Whether it was submitted from this very folder, and not from where that was copied or moved from."""
        return self.name.endswith(_folder_hash(self.root))

    @cached_property
    def origin(self) -> Origin:
        """Where it was submitted from. If that record is missing, it is taken for a job of the current cluster."""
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
        """Slurm's id of one element, such as `1234_7`."""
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
        """Delete the record, so that its tasks count as never submitted. The folder stays, to keep its number taken."""
        (self.folder / RECORD).unlink()


def read_job(folder: Path) -> Job:
    """Read the record that `Job.save` wrote into this folder."""
    values = read_record(folder / RECORD)
    values |= {"batch": ArrayRequest(**values["batch"]), "frozen": Submission(**values["frozen"])}
    values["backlog"] = [ArrayRequest(**batch) for batch in values["backlog"]]
    return Job(root=folder.parents[1], **values)


def read_jobs(root: Path) -> list[Job]:
    """The workspace's jobs, oldest first. A damaged record is skipped with a warning."""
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
    """The number of the next job of the workspace `root`."""
    return max(_numbers(root), default=0) + 1


def code_digest() -> str:
    """A digest of this package's files, which names its copy in a workspace."""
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


def _folder_hash(root: Path) -> str:
    return short_hash(str(root))[:6]
