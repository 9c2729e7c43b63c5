"""Calling Slurm's commands, such as squeue, sacct and sinfo, and parsing their replies."""

import os
import re
import subprocess
from collections.abc import Collection, Iterator
from typing import NamedTuple

from prelowd_hpc.errors import SchedulerError
from prelowd_hpc.experiments.site import parse_minutes

# Any other state, also one of a later Slurm, may still run.
_ENDED = frozenset(
    ["BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"]
)
DEFAULT_ARRAY_SIZE = 1001


class QueueEntry(NamedTuple):
    """A line of squeue or sacct: a job, or one element of an array.

    Attributes:
        element: The array index, or 0 for a plain job.
        reason: Why it is pending.
        partition: One name, or several with commas.
        after: The ids of the jobs that it still depends on.
    """

    name: str
    job_id: str
    element: int
    state: str
    reason: str = ""
    partition: str = ""
    after: tuple[str, ...] = ()

    @property
    def alive(self) -> bool:
        return self.state not in _ENDED


class Partition(NamedTuple):
    """What sinfo says of a partition."""

    time_limit: str = "infinite"  # or a Slurm time
    is_default: bool = False
    is_up: bool = True

    def is_too_short_for(self, minutes: int) -> bool:
        return bool(re.fullmatch(r"[\d:-]+", self.time_limit)) and minutes > parse_minutes(self.time_limit)


def call(*command: str, cluster: str | None = None) -> str:
    """Run a Slurm command and return its output, or raise a SchedulerError.

    Variables such as SQUEUE_FORMAT, by which users change the output, are hidden from it. `cluster` replaces
    SLURM_CLUSTERS unless it is None.
    """
    prefixes = ("SQUEUE_", "SINFO_", "SACCT_", "SCANCEL_", "SCONTROL_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}
    environment["SLURM_BITSTR_LEN"] = "0"  # by default a list of array indices is cut at 64 characters
    if cluster is not None:
        environment.pop("SLURM_CLUSTERS", None)
        environment |= {"SLURM_CLUSTERS": cluster} if cluster else {}
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", env=environment, timeout=90, check=False
        )
    except FileNotFoundError:
        raise SchedulerError(f"{command[0]} is not on the PATH. Is this a machine of the cluster?") from None
    except subprocess.TimeoutExpired:
        raise SchedulerError(f"{command[0]} did not answer within 90 s.") from None
    if done.returncode:
        raise SchedulerError(f"{command[0]} failed: {(done.stderr or done.stdout).strip()}")
    return done.stdout


def chosen_cluster() -> str:
    """The cluster that Slurm's commands address: SLURM_CLUSTERS, or "" for this machine's own."""
    return os.environ.get("SLURM_CLUSTERS", "")


def queue(names: Collection[str], users: Collection[int] = (), cluster: str | None = None) -> list[QueueEntry]:
    """List the jobs with these names that squeue still knows, in any state. `users` are user ids, by default one's own.

    Jobs are asked for by name because squeue fails on the id of a job that it has forgotten.
    """
    if not names:
        return []
    options = ["--all", "--array", "--noheader", "--states=all", "--format=%j|%F|%K|%T|%r|%P|%E"]
    options += [f"--name={','.join(names)}", f"--user={','.join(map(str, sorted(users or [os.getuid()])))}"]
    return list(parse_queue(call("squeue", *options, cluster=cluster)))


def history(job_ids: Collection[str], cluster: str = "") -> list[QueueEntry]:
    """List what sacct knows of these jobs, which is nothing on a cluster without accounting."""
    if not job_ids:
        return []
    options = ["--noheader", "--parsable2", "--format=JobID,JobName,State", *[f"--clusters={cluster}"] * bool(cluster)]
    try:
        return list(parse_history(call("sacct", *options, f"--jobs={','.join(job_ids)}")))
    except SchedulerError:
        return []


def is_being_preempted(job_id: str) -> bool:
    """Whether the job is in the grace time that a partition or QOS allows before preemption."""
    try:
        return bool(re.search(r"\d", call("squeue", "--noheader", f"--jobs={job_id}", "--Format=PreemptTime")))
    except SchedulerError:
        return False


def max_array_size() -> int:
    """The most elements that the cluster allows in a job array."""
    configuration = call("scontrol", "show", "config")
    sizes = re.findall(r"(?:^MaxArraySize\s*= *|\bmax_array_tasks=)(\d+)", configuration, flags=re.MULTILINE)
    size = min(map(int, sizes), default=DEFAULT_ARRAY_SIZE)
    if size == 0:
        raise SchedulerError("This cluster allows no job arrays. Use slurm/run.sbatch, which runs a study in one job.")
    return size


def partitions(cluster: str | None = None) -> dict[str, Partition]:
    """The cluster's partitions, by name."""
    listing = call("sinfo", "--all", "--noheader", "--format=%P|%l|%a", cluster=cluster)
    rows = [line.strip().split("|") for line in listing.splitlines() if line.count("|") == 2]
    return {name.rstrip("*"): Partition(limit, name.endswith("*"), state == "up") for name, limit, state in rows}


def exceeds_its_qos(job_id: str, cluster: str | None = None) -> bool:
    """Whether this job alone asks for more than its QOS lets one user, or all users, have at a time."""
    job = call("scontrol", "--oneliner", "show", "job", job_id, cluster=cluster)
    qos, request = re.search(r" QOS=(\S+)", job), re.search(r" (?:Req)?TRES=(\S+)", job)
    if not (qos and request):
        return False
    limits = call("sacctmgr", "--noheader", "--parsable2", "show", "qos", qos[1], "format=MaxTRESPerUser,GrpTRES")
    asked = dict(_amounts(request[1]))
    return any(asked.get(name, 0) > limit for name, limit in _amounts(limits))


def _amounts(text: str) -> Iterator[tuple[str, float]]:
    """Parse a list of trackable resources, such as `cpu=8,mem=1.50G,gres/gpu=2`, into names and amounts."""
    for name, number, unit in re.findall(r"([\w/:.-]+)=([\d.]+)([KMGTP]?)", text):
        yield name, float(number) * 1024 ** " KMGTP".index(unit or " ")


def parse_queue(text: str) -> Iterator[QueueEntry]:
    """Parse the output of squeue in the format that `queue` asks for."""
    for line in text.splitlines():
        fields = line.strip().split("|")
        if len(fields) >= 7:
            name, job_id, indices, state, *reason, partition, dependencies = fields
            after = tuple(re.findall(r":(\d+)", dependencies))  # as in afterany:12_*(unfulfilled),afterany:13
            for index in parse_indices(indices):
                yield QueueEntry(name, job_id, index, state, "|".join(reason), partition, after)


def parse_history(text: str) -> Iterator[QueueEntry]:
    """Parse the output of sacct. A job step is kept only if it ran out of memory, which its job's state may not say."""
    for line in text.splitlines():
        if match := re.fullmatch(r"(\d+)(?:_([^.|]+))?(\.[^|]+)?\|(.*)\|([A-Z_]+)[^|]*", line.strip()):
            job_id, indices, step, name, state = match.groups()
            if not step or state == "OUT_OF_MEMORY":
                yield from (QueueEntry(name, job_id, index, state) for index in parse_indices(indices or "0"))


def parse_indices(text: str) -> list[int]:
    """Expand array indices as Slurm prints them: `7`, `[2-4,6,8-20:2%3]`, or `N/A` for a plain job."""
    if text == "N/A":
        return [0]
    indices: list[int] = []
    for part in text.strip("[]").partition("%")[0].split(","):
        if match := re.fullmatch(r"(\d+)(?:-(\d+)(?::([1-9]\d*))?)?", part):
            indices += range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1))
    return indices
