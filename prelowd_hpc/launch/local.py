"""Running tasks on this machine."""

import contextlib
from dataclasses import replace
from typing import TYPE_CHECKING

from prelowd_hpc.errors import DamagedError
from prelowd_hpc.launch import hardware
from prelowd_hpc.launch.crew import Crew
from prelowd_hpc.launch.pool import Listener, Pool
from prelowd_hpc.launch.share import Share
from prelowd_hpc.launch.signals import noting_signals
from prelowd_hpc.launch.status import Status, Survey
from prelowd_hpc.storage.records import read_record, write_record
from prelowd_hpc.workspace.causes import Ending
from prelowd_hpc.workspace.layout import Workspace

if TYPE_CHECKING:
    from prelowd_hpc.models.team import Team

_GRACE_SECONDS = 60


def remembered_share(workspace: Workspace) -> Share | None:
    """The last local run's, if it fits this machine: equal numbers need equal threads."""
    with contextlib.suppress(FileNotFoundError, DamagedError):
        share = Share(**read_record(workspace.root / "local.json"))
        if share.threads <= min(hardware.cores() // share.workers, hardware.most_threads() or share.threads):
            return replace(share, needs_gpu=hardware.job_has_gpus())
    return None


def run_here(
    survey: Survey, chosen: list[Status], share: Share, listener: Listener, team: "Team | None" = None
) -> dict[str, Ending]:
    """Run the tasks, and return how each ended. After a signal the workers save, and KeyboardInterrupt is raised."""
    workspace = survey.workspace
    write_record(workspace.root / "local.json", {key: getattr(share, key) for key in ("workers", "threads", "stack")})
    for status in chosen:
        survey.settle(status)
    seen = {status.task.id: status.stored.attempt_count for status in chosen}
    pool = Crew(workspace, team, listener, seen) if team else Pool(workspace, share, listener, seen)
    with noting_signals() as stops:
        pool.run([status.task for status in chosen], stops, _GRACE_SECONDS)
    if stops:
        raise KeyboardInterrupt
    return pool.endings
