"""Generating datasets on all MPI ranks together. The first rank holds the claim on each."""

import logging
import os
import shutil
import sys
from pathlib import Path

from prelowd_hpc.errors import InputError, StopRequested
from prelowd_hpc.experiments.claims import Allocation, Cause, Claim, Outcome, outcome_of, read_attempts, record_ending
from prelowd_hpc.experiments.local.pool import claim_task
from prelowd_hpc.experiments.local.signals import catching_stop_signals
from prelowd_hpc.experiments.policy import check_disk
from prelowd_hpc.experiments.stages.generate import generate
from prelowd_hpc.experiments.stages.mpi import NO_MPI, MPIWorld
from prelowd_hpc.experiments.study.tasks import DataTask
from prelowd_hpc.experiments.task_state import read_state
from prelowd_hpc.experiments.workspace import Workspace

log = logging.getLogger(__name__)


def generate_on_all_ranks(
    workspace: Workspace, task: DataTask, world: MPIWorld, stops: list[int], seen: int, allocation: Allocation | None
) -> Outcome | None:
    """Make one dataset. Every rank calls this, and a failure on one aborts them all.

    Args:
        workspace: Holds the dataset's folder.
        task: The dataset.
        world: The MPI ranks.
        stops: The stop signals that have arrived.
        seen: The task's number of attempts when it was chosen.
        allocation: The Slurm job, if any.

    Returns:
        The outcome, or None if another process is making the dataset.
    """
    folder, held = workspace.folder(task), None
    try:
        taken = claim_task(workspace, task, seen, allocation) if world.rank == 0 else None
        held = taken if isinstance(taken, Claim) else None
        ours, earlier = world.broadcast((held is not None, None if held else taken))
        if not ours:
            return earlier if isinstance(earlier, Outcome) else None
        generate(task, folder, world, lambda fraction: not stops)
        ending = Outcome(Cause.DONE)
    except Exception as error:
        ending = outcome_of(error)
        if world.size > 1 and not isinstance(error, StopRequested):
            try:
                last = read_attempts(folder)[-1]
                record_ending(
                    folder, last, last.allocation, Outcome(ending.cause, f"rank {world.rank}: {ending.detail}")
                )
            finally:
                world.abort()
    if held:
        held.end(ending)
    return ending


def prepare_generation(workspace: Workspace, tasks: list[DataTask], replace: bool) -> dict[str, int]:
    """Check the request and store it in the workspace. Returns each dataset's number of attempts so far, by id."""
    workspace.check_compatible(replace=replace)
    stored = [read_state(workspace, task) for task in tasks]
    check_disk([one for one in stored if not one.usable])
    workspace.remember(tasks)
    return {one.task.id: one.attempt_count for one in stored}


def generate_all(workspace: Workspace, tasks: list[DataTask], world: MPIWorld, replace: bool) -> bool:
    """Make these datasets one after another, as `prelowd generate` does. Every rank calls it. False if one failed."""
    prepared: dict[str, int] | Exception = {}
    if world.rank == 0:
        try:
            prepared = prepare_generation(workspace, tasks, replace)
        except Exception as error:
            prepared = error
    if isinstance(prepared := world.broadcast(prepared), Exception):
        if world.rank:
            return True  # rank 0 reports it, and sets the exit status
        raise prepared
    healthy = True
    with catching_stop_signals() as stops:
        for number, task in enumerate(tasks, start=1):
            ending = generate_on_all_ranks(workspace, task, world, stops, prepared[task.id], None)
            if world.rank == 0:
                log.info("[%d/%d] %s: %s", number, len(tasks), task.id, ending or "another process is making it")
            if any(world.all_gather(bool(stops))):
                raise KeyboardInterrupt
            healthy &= ending is None or ending.cause is Cause.DONE
    return healthy


def mpiexec(ranks: int) -> list[str]:
    """The start of a command line that runs a program on this many ranks of this machine."""
    # The wheel's launcher lies beside the interpreter, and mpi4py prefers the wheel's library to any other.
    path = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")]))
    if path is None:
        raise InputError(f"--ranks {ranks} needs mpiexec, and there is none. {NO_MPI}")
    # Inside a Slurm job MPICH's launcher would call srun, and wait for tasks that the job does not have.
    hydra = Path(path).with_name("hydra_pmi_proxy").exists()
    return [path, *(["-launcher", "fork", "-hosts", "localhost"] if hydra else []), "-n", str(ranks)]
