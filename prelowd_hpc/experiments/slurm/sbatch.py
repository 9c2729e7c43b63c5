"""Batch scripts, written by submitit and handed to `sbatch` so that each job exists once or not at all."""

import contextlib
import logging
import math
import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil
import submitit

from prelowd_hpc.errors import InputError, SchedulerError
from prelowd_hpc.experiments.site import OMIT, Generate, Stage, Train, parse_minutes
from prelowd_hpc.experiments.slurm import queries
from prelowd_hpc.experiments.slurm.cluster import STARTED

log = logging.getLogger(__name__)


_FREE_PORT = "import socket; s = socket.socket(); s.bind(('', 0)); print(s.getsockname()[1])"


def warning_seconds(minutes: int) -> int:
    """How long before the time limit a job is told to save. Slurm may send the signal up to a minute sooner."""
    return min(120, 20 * minutes)


def python_module(module: str, *arguments: object) -> str:
    """The shell command that runs a module with this interpreter."""
    return shlex.join([sys.executable, "-u", "-m", module, *map(str, arguments)])


def check_path(folder: Path) -> None:
    """Refuse a folder that #SBATCH lines cannot name."""
    if bad := re.search(r"[%\\\x00-\x1f]", str(folder)):
        raise InputError(f"Slurm cannot write logs to {folder}, because the path holds {bad[0]!r}. Use another --out.")


class BatchScript(submitit.SlurmExecutor):
    """A batch script for one shell command, written by submitit.

    submitit's own task runner is not used. It checkpoints inside the signal handler, ignores SIGTERM, and writes its
    pickles only after `sbatch`, so that a killed submitter leaves jobs that cannot run.

    Args:
        folder: For the script and the job's logs.
        name: The job's name.
        stage: What to ask Slurm for.
        command: What to run.
        code: The folder that holds the package to run.
    """

    def __init__(self, folder: Path, name: str, stage: Stage, command: str, code: Path) -> None:
        super().__init__(folder)
        self.job_name, self.stage, self.command = name, stage, command
        # `python -m` looks in the working directory first, so the job runs the copy of the package in `code`.
        setup = [*stage.setup, f"cd {shlex.quote(str(code))} || exit"]
        if isinstance(stage, Train) and stage.ranks > 1:  # the script runs on the node of the first rank
            port = shlex.join([sys.executable, "-c", _FREE_PORT])
            setup.append(f"export MASTER_ADDR=$(hostname) MASTER_PORT=$({port})")
        setup.append(shlex.join(["echo", STARTED]))  # once for all ranks, of which one may fail before another starts
        self.update_parameters(job_name=name, setup=setup, stderr_to_stdout=True, wckey=None, **_srun_parameters(stage))
        self.update_parameters(**{key: getattr(stage, key) for key in ("partition", "account", "qos", "constraint")})
        self.options: dict[str, Any] = {
            key: True if value == "true" else value for key, value in stage.extra_options.items()
        }
        if "no-requeue" not in self.options:
            self.options["requeue"] = True
        if isinstance(stage, Train) and stage.gpus and not stage.names_its_gpus:
            self.options["gres"] = ",".join(filter(None, [self.options.get("gres"), f"gpu:{stage.gpus}"]))
        self.ask_for(parse_minutes(stage.minutes), stage.gigabytes)

    @classmethod
    def affinity(cls) -> int:
        return 1  # a dry run needs no Slurm

    def ask_for(self, minutes: int, memory_gb: float) -> "BatchScript":
        """Set the time limit, and the memory per node unless it is 0. A `mem-per-*` option is scaled in proportion."""
        as_typed = minutes == parse_minutes(self.stage.minutes)
        self.options["time"] = self.stage.minutes if as_typed else minutes
        shares = {key: value for key, value in self.stage.extra_options.items() if key.startswith("mem-per-")}
        growth = memory_gb / self.stage.gigabytes if self.stage.gigabytes else 1
        for key, value in shares.items():
            self.options[key] = re.sub(r"^\d+", lambda size: str(math.ceil(int(size[0]) * growth)), value)
        if memory_gb and not shares:
            self.options["mem"] = f"{round(memory_gb * 1024)}M"
        self.options["signal"] = f"USR2@{warning_seconds(minutes)}"  # submitit would obey SUBMITIT_PREEMPT_SIGNAL
        return self

    def as_array(self, size: int, throttle: int, after: Sequence[str]) -> "BatchScript":
        """Make it an array of `size` elements, `throttle` at a time, that starts once the jobs `after` have ended."""
        self.parameters |= {"map_count": size, "array_parallelism": throttle}
        if after:
            self.options["dependency"] = "afterany:" + ":".join(after)
        return self

    @property
    def text(self) -> str:
        self.parameters["additional_parameters"] = {key.replace("-", "_"): value for key, value in self.options.items()}
        text = self._make_submission_file_text(self.command, "")
        for key in (key for key, value in self.stage.sbatch.items() if value == OMIT):
            text = re.sub(rf"(?m)^#SBATCH --{key}(=.*)?\n", "", text)
        return text


def _srun_parameters(stage: Stage) -> dict[str, Any]:
    """submitit's parameters for a stage's nodes, ranks and cores.

    srun gets --export=ALL, since under `sbatch --export=NONE` it would not pass on what `setup` has loaded.
    """
    if isinstance(stage, Generate):
        mpi = stage.mpi if stage.ranks > 1 else "none"
        step = [f"--mpi={mpi}", "--kill-on-bad-exit=1", "--export=ALL"]
        step += [f"--ntasks={stage.ranks}"] * (stage.sbatch.get("ntasks-per-node") == OMIT)
        return {"nodes": stage.nodes, "ntasks_per_node": stage.ranks // stage.nodes, "srun_args": step}
    if isinstance(stage, Train):
        # From Slurm 22.05 on, srun does not inherit --cpus-per-task.
        each = stage.ranks // stage.nodes
        step = ["--mpi=none", f"--cpus-per-task={stage.cpus // each}", "--export=ALL"]
        step += [f"--ntasks={stage.ranks}", "--kill-on-bad-exit=1"] if stage.ranks > 1 else []
        step += ["--ntasks=1"] * (stage.ranks == 1 and stage.sbatch.get("ntasks-per-node") == OMIT)
        return {"nodes": stage.nodes, "ntasks_per_node": each, "cpus_per_task": stage.cpus // each, "srun_args": step}
    return {"use_srun": False}


_BUSY = (
    r"temporarily un|Socket timed out|Unable to contact slurm controller|Connection (refused|reset|timed out)"
    r"|Zero Bytes|Rate limit exceeded|standby mode"
)
_OWN_LIMIT = r"(Max|Grp)SubmitJob"
_CLUSTER_FULL = r"(unable to accept job|queue full), sleeping|MaxJobCount"  # sbatch would go on trying for minutes
_PAUSES = (2, 8, 30)


class SubmitLimitError(SchedulerError):
    """The job would exceed a limit on submitted jobs."""


class ClusterFullError(SubmitLimitError):
    """The cluster holds as many jobs, of all users together, as its MaxJobCount allows."""


def submit_script(script: BatchScript) -> str:
    """Submit a batch script with sbatch, and return the job's id. A busy controller is tried again a few times."""
    path = Path(script.folder, f"{script.job_name}.sh")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(script.text)
    job_id = _submit_with_retries(script, path)
    path.replace(path.with_name(f"{job_id}_submission.sh"))
    return job_id


def _submit_with_retries(script: BatchScript, path: Path) -> str:
    """Call sbatch until it succeeds. Before each retry the queue is searched, so that no job is sent twice."""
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
            raise ClusterFullError("The cluster holds as many jobs as its MaxJobCount allows.")
        if re.search(_OWN_LIMIT, reply):
            raise SubmitLimitError(f"Slurm has no room for another job: {reply}")
        if not re.search(_BUSY, reply):
            break
    raise SchedulerError(f"Slurm did not accept the job {script.job_name}: {reply}")


def _sbatch(path: Path, stage: Stage) -> str:
    """Call sbatch once, and return all that it printed as one line."""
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
                _kill_process_tree(process.pid)
                break
    return " ".join("".join(lines).split())


def _kill_process_tree(pid: int) -> None:
    """Kill a process and its children, since a site may have wrapped sbatch in a script."""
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
