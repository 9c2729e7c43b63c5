"""The ranks that share a generation. MPI is loaded only in a process that a launcher started beside others."""

import os
from typing import Any, TypeVar

from prelowd_hpc.errors import InputError

T = TypeVar("T")

# How MPICH and its kin, Open MPI, MVAPICH and srun tell a process the number of its peers. The first
# counts, since mpiexec may have been started inside a step of another size.
_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")

NO_MPI = "Load your cluster's MPI module, or add the MPICH wheel with `pip install 'mpich<5'`. One rank needs neither."


class MPIWorld:
    """An MPI communicator, or this process alone."""

    def __init__(self, communicator: Any = None) -> None:
        self._communicator = communicator
        self.rank: int = communicator.rank if communicator else 0
        self.size: int = communicator.size if communicator else 1

    def broadcast(self, value: T) -> T:
        """Return the value that rank 0 gave."""
        return self._communicator.bcast(value) if self._communicator else value

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's value, in the order of the ranks."""
        return self._communicator.allgather(value) if self._communicator else [value]

    def abort(self) -> None:
        """End all ranks. Without this the others wait for ever for one that has failed."""
        if self._communicator:
            self._communicator.Abort(1)
            os._exit(1)  # MPICH's Abort may return before the launcher has acted


def join_mpi_world() -> MPIWorld:
    """Connect to the ranks that mpiexec or srun started with this process. Without any, the world has one rank."""
    expected = next((int(os.environ[name]) for name in _SIZES if os.environ.get(name)), 1)
    typed_in_a_step = "SLURM_PTY_PORT" in os.environ and os.isatty(0)  # under `srun --pty`, whose peers have gone
    if typed_in_a_step or (expected == 1 and "PMIX_RANK" not in os.environ):
        return MPIWorld()
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        if expected == 1:
            return MPIWorld()
        raise InputError(f"Several ranks need an MPI library, and mpi4py found none. {NO_MPI}") from error
    if MPI.COMM_WORLD.size < expected:
        raise InputError(
            f"{expected} ranks were started, but MPI connected {MPI.COMM_WORLD.size}: the launcher does not match "
            "the library. Set generate.mpi (srun --mpi) to one of `srun --mpi=list`; the MPICH wheel needs pmi2."
        )
    return MPIWorld(MPI.COMM_WORLD)
