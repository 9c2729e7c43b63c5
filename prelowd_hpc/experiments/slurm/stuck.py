"""Jobs that Slurm has accepted and will never start: how to recognise them, and what to change.

The reasons are those of squeue's manual, under "Job reason codes". Limits on what runs at one time, and partitions or
nodes that are down, pass without the user's doing, so jobs that wait for those are merely queued, unless
one job alone exceeds the limit.
"""

import contextlib
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from prelowd_hpc.errors import SchedulerError
from prelowd_hpc.experiments.site import Site, parse_minutes
from prelowd_hpc.experiments.slurm import queries
from prelowd_hpc.experiments.slurm.jobs import Job
from prelowd_hpc.experiments.slurm.queries import QueueEntry

_HELD = r"JobHeld|JobHoldMaxRequeue|requeued[ _](held|in[ _]held|in[ _]special)"
_AT_A_TIME = r"QOS(Max(Cpu|Mem|Memory|GRES|Node|Billing)PerUser|Grp(Cpu|Mem|Memory|GRES|Node|Billing)(Limit)?$)"

# The first that matches counts: Slurm's reason, what it means, and the change in the site profile.
_REASONS = [
    (_HELD, "is on hold", ""),
    (r"PartitionTimeLimit|MaxWallDurationPerJob", "asks for {time}, more than {authority} allows", "lower {minutes}"),
    (
        r"(Assoc|QOS)Max\w*Minutes?PerJob",
        "asks for more resources over its {time} than {authority} allows one job",
        "lower {minutes}",
    ),
    (
        r"(Assoc|QOS)Grp(Wall|\w*(?<!Run)Minutes)",
        "needs more computing time than {authority} has left",
        "choose another account or qos, unless the administrators grant more",
    ),
    (r"(Assoc|QOS)MaxMem\w*Per(Job|Node)|MaxMemPerLimit", "asks for more memory than is allowed", "lower {memory}"),
    (r"(Assoc|QOS)MaxCpuPer(Job|Node)", "asks for more cores than {authority} allows", "lower {cores}"),
    (r"(Assoc|QOS)MaxGRESPer(Job|Node)", "asks for more GPUs than {authority} allows", "lower {gpus}"),
    (
        r"Partition(NodeLimit|MinNodes|MaxNodes)|(Assoc|QOS)MaxNodePerJob",
        "asks for a number of nodes that {authority} does not allow",
        "change {nodes}",
    ),
    (r"(Assoc|QOS)Max\w*Per(Job|Node)", "asks for more than {authority} allows one job", "ask for less in {section}"),
    (_AT_A_TIME, "alone asks for more than {authority} allows at a time", "lower {size}, or choose another qos"),
    (r"QOSMin", "asks for less than the least that {authority} accepts", "raise {size}, or choose another qos"),
    (r"PartitionConfig|BadConstraints", "fits no node of its partition", "change {size}, or the constraint"),
    (r"InvalidAccount|AccountNotAllowed", "may not use its account there", "change account or partition"),
    (r"InvalidQOS|QOSNotAllowed", "may not use its QOS there", "change qos or partition"),
    (r"DependencyNeverSatisfied|DependencyInvalid", "waits for a job that can no longer end as required", ""),
]


def is_hold(entry: QueueEntry) -> bool:
    """Whether a person, or Slurm after failed launches, has put the job on hold."""
    return bool(re.search(_HELD, entry.reason))


class StuckJobDetector:
    """Tells jobs that will wait until somebody changes something from those that only wait their turn.

    Slurm's reason does not always settle that. Then it is asked for more, once.
    """

    def __init__(self, cluster: str | None = None) -> None:
        self._cluster = cluster
        self._exceeds_its_qos: dict[str, bool] = {}  # by job id

    def of(self, entry: QueueEntry, minutes: int) -> tuple[QueueEntry, str] | None:
        """Decide whether a pending job can never start.

        Args:
            entry: The job in the queue.
            minutes: Its time limit.

        Returns:
            None if it may start. Otherwise the entry with its true reason, and the partition's time limit if it exceeds
                that.
        """
        if not entry.alive or entry.state == "RUNNING":
            return None
        if is_hold(entry):
            return entry, ""
        names = entry.partition.split(",")
        # A job that is too long may show as PartitionConfig, and so may one whose partition is down for a while.
        if entry.reason.startswith("Partition"):
            partitions = [self._partitions.get(name, queries.Partition()) for name in names]
            if entry.reason in ("PartitionTimeLimit", "PartitionConfig") and all(
                partition.is_too_short_for(minutes) for partition in partitions
            ):
                limits = ", ".join(partition.time_limit for partition in partitions)
                return entry._replace(reason="PartitionTimeLimit"), limits
            if not all(partition.is_up for partition in partitions):
                return None
        if len(names) > 1:  # the reason is that in just one of them
            return None
        if re.search(_AT_A_TIME, entry.reason):
            return (entry, "") if self._is_too_large(entry) else None
        return (entry, "") if any(re.search(pattern, entry.reason) for pattern, _, _ in _REASONS) else None

    @cached_property
    def _partitions(self) -> dict[str, queries.Partition]:
        with contextlib.suppress(SchedulerError):
            return queries.partitions(self._cluster)
        return {}

    def _is_too_large(self, entry: QueueEntry) -> bool:
        if entry.job_id not in self._exceeds_its_qos:
            self._exceeds_its_qos[entry.job_id] = False
            with contextlib.suppress(SchedulerError):
                self._exceeds_its_qos[entry.job_id] = queries.exceeds_its_qos(entry.job_id, self._cluster)
        return self._exceeds_its_qos[entry.job_id]


def _authority(entry: QueueEntry) -> str:
    """Whose limit the job has met, in words: its partition's, its QOS's or its account's."""
    if entry.reason.startswith("Partition"):
        return f"partition {entry.partition}"
    return "its QOS" if entry.reason.startswith("QOS") else "its account"


@dataclass(frozen=True)
class StuckJob:
    """A job that cannot start, and with it all that wait for it.

    Attributes:
        job: Its record.
        entry: One of its waiting elements, with Slurm's reason.
        time_limit: The most that its partition allows, as a Slurm time, if that is the reason.
    """

    job: Job
    entry: QueueEntry
    time_limit: str = ""

    @property
    def why(self) -> str:
        """The cause, such as "job 12 asks for 60 min, more than partition main allows (PartitionTimeLimit: 30:00)"."""
        meaning = self._row[1].format(**self._words())
        return f"job {self.job.job_id} {meaning} ({self.entry.reason}{self.time_limit and ': '}{self.time_limit})"

    def way_out(self, folder: str) -> str:
        """What the user should do, with commands that name the workspace as `folder`."""
        if is_hold(self.entry):
            verb = "Ask an administrator to run" if self.entry.reason == "JobHeldAdmin" else "Run"
            return f"{verb} `scontrol release {self.job.job_id}`."
        if not (change := self._row[2].format(**self._words())):
            return f"Submit it afresh with `prelowd cancel {folder}` and `prelowd resume {folder}`."
        other = ", or choose another partition" * self.entry.reason.startswith("Partition")
        return f"In the site profile, {change}{other}. Then `prelowd resume {folder} --site PROFILE` replaces the job."

    def is_helped_by(self, site: Site) -> bool:
        """Whether submitting with this profile could end differently. A hold is somebody's decision, and stays."""
        return not is_hold(self.entry) and site != Site.model_validate(self.job.frozen.site)

    def as_json(self, folder: str) -> dict[str, Any]:
        return {
            "job_id": self.job.job_id,
            "stage": self.job.batch.stage,
            "slurm_reason": self.entry.reason,
            "reason": self.why,
            "advice": self.way_out(folder),
        }

    @property
    def _row(self) -> tuple[str, str, str]:
        return next(row for row in _REASONS if re.search(row[0], self.entry.reason))

    def _words(self) -> dict[str, str]:
        """The words for the blanks in `_REASONS`, mostly the profile's keys that set each part of the request."""
        site, batch = Site.model_validate(self.job.frozen.site), self.job.batch
        stage = site.stage(batch.stage)
        inherits = batch.stage == "finetune" or (batch.stage == "pretrain" and site.pretrain == site.train)
        section = "train" if inherits else batch.stage
        has_own_time = "time" in site.sbatch | getattr(site, section).sbatch
        minutes = "sbatch's time" if has_own_time else f"{section}.minutes"
        cores = {"generate": "generate.ranks", "collate": "what collate asks for"}.get(section, f"{section}.cpus")
        return {
            "authority": _authority(self.entry),
            "time": f"{batch.minutes} min",
            "section": section,
            # A request beyond the stage's own was doubled by `resume`.
            "minutes": "limits.minutes" if batch.minutes > parse_minutes(stage.minutes) else minutes,
            "memory": "limits.memory_gb" if batch.memory_gb > stage.gigabytes else f"{section}.memory_gb",
            "cores": cores,
            "gpus": f"{section}.gpus",
            "nodes": f"{section}.nodes",
            "size": f"the cores, memory or GPUs of {section}",
        }
