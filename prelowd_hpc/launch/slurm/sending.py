"""Handing a script to `sbatch`, so that the job exists once or not at all."""

import contextlib
import logging
import os
import re
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import submitit

from prelowd_hpc.config.site import Stage
from prelowd_hpc.errors import SchedulerError
from prelowd_hpc.launch.slurm import queries
from prelowd_hpc.launch.slurm.sbatch import Script

log = logging.getLogger(__name__)

_BUSY = (
    r"temporarily un|Socket timed out|Unable to contact slurm controller|Connection (refused|reset|timed out)"
    r"|Zero Bytes|Rate limit exceeded|standby mode"
)
_OWN_LIMIT = r"(Max|Grp)SubmitJob"
_CLUSTER_FULL = r"(unable to accept job|queue full), sleeping|MaxJobCount"  # sbatch would go on trying for minutes
_PAUSES = (2, 8, 30)


class NoRoom(SchedulerError):
    """The job would exceed a limit on submitted jobs."""


class ClusterFull(NoRoom):
    """The limit is that on everyone's jobs together."""


def send(script: Script) -> str:
    """Submit, waiting out a busy controller. Returns the job id."""
    path = Path(script.folder, f"{script.job_name}.sh")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(script.text)
    job_id = _accepted(script, path)
    path.replace(path.with_name(f"{job_id}_submission.sh"))
    return job_id


def _accepted(script: Script, path: Path) -> str:
    is_in_doubt, reply = False, ""  # a request that timed out may still have been accepted
    for pause in (0, *_PAUSES):
        if pause:
            log.warning("Slurm is busy; trying again in %d s. (%s)", pause, reply)
            time.sleep(pause)
        try:
            if is_in_doubt and (alive := [entry.job_id for entry in queries.queue([script.job_name]) if entry.alive]):
                return min(alive, key=int)
        except SchedulerError as error:
            reply = str(error)
            continue
        reply, is_in_doubt = _sbatch(path, script.stage), True
        if found := re.search(r"Submitted batch job (\d+)", reply):
            return found[1]
        if re.search(_CLUSTER_FULL, reply):
            raise ClusterFull("The cluster holds as many jobs as its MaxJobCount allows.")
        if re.search(_OWN_LIMIT, reply):
            raise NoRoom(f"Slurm has no room for another job: {reply}")
        if not re.search(_BUSY, reply):
            break
    raise SchedulerError(f"Slurm did not accept the job {script.job_name}: {reply}")


def _sbatch(path: Path, stage: Stage) -> str:
    """All that it prints, on one line."""
    lines = []
    try:
        with outside_any_job(stage):
            process = subprocess.Popen(
                ["sbatch", str(path)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            )
    except FileNotFoundError:
        raise SchedulerError("sbatch is not on the PATH. Is this a machine of the cluster?") from None
    with process:
        for line in process.stdout or ():
            lines.append(line)
            if re.search(_CLUSTER_FULL, line):
                _end(process.pid)
                break
    return " ".join("".join(lines).split())


def _end(pid: int) -> None:
    """With its children, since a site may have put a script in front of sbatch."""
    with contextlib.suppress(psutil.Error):
        for process in (parent := psutil.Process(pid), *parent.children(recursive=True)):
            process.kill()


@contextlib.contextmanager
def outside_any_job(stage: Stage) -> Iterator[None]:
    """Hide the variables of a surrounding job, and the SBATCH_ ones that would override the script."""
    defaults = [key for key in ("account", "qos", "partition") if not getattr(stage, key) and key not in stage.sbatch]
    names = ["SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", *(f"SBATCH_{key.upper()}" for key in defaults)]
    kept = {name: os.environ[name] for name in names if name in os.environ}
    with submitit.helpers.clean_env():
        os.environ.update(kept)
        yield
