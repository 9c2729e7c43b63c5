"""The checks of `prelowd doctor`, on the machine that calls them.

Run as a script, this module is the job that `doctor --probe` submits to a compute node.
"""

import dataclasses
import os
import socket
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prelowd_hpc.errors import PrelowdError
from prelowd_hpc.experiments.local import resources
from prelowd_hpc.experiments.slurm.doctor import Finding
from prelowd_hpc.experiments.study.cost import work
from prelowd_hpc.experiments.study.loading import load_study
from prelowd_hpc.hardware import gpu_info
from prelowd_hpc.io.records import write_record

_BEFORE_TURING = ("5.0", "5.2", "6.0", "6.1", "7.0")


def check_torch(wants_gpu: bool = False) -> Finding:
    """Report torch's version and device. With `wants_gpu`, a GPU that torch cannot use is an error."""
    import torch

    from prelowd_hpc.hardware.devices import default_device, device_name, why_gpu_is_unusable

    if wants_gpu and (reason := why_gpu_is_unusable()):
        return Finding("error", f"Runs would not use the GPU: {reason}")
    return Finding("ok", f"torch {torch.__version__} on {device_name(default_device())}")


def check_gpus(runs_at_once: int = 1) -> Iterator[Finding]:
    """Warn of GPUs too old for torch's default build, or in exclusive-process mode if runs must share them."""
    if old := [capability for capability in gpu_info.ask("compute_cap") if capability in _BEFORE_TURING]:
        yield Finding(
            "warning",
            f"A GPU here has compute capability {old[0]} (a V100 has 7.0). Only torch's builds for CUDA 12.6 still "
            "support that: install from its `cu126` index. It has no bf16.",
        )
    if runs_at_once > 1 and resources.gpus_are_exclusive():
        yield Finding("warning", f"The GPUs take one process each, so {runs_at_once} runs at once will share it.")


def check_kernels() -> Finding:
    """Check that the C kernels for the CPU are built."""
    from prelowd_hpc.kernels import library

    if built := library():
        return Finding("ok", f"the CPU's kernels are built: {built.name}")
    return Finding("warning", "The CPU's kernels are missing, so the FFNO is slower. Load gcc, and install again.")


def check_compiler() -> Finding:
    """Check that `torch.compile` gives the right result for a small function."""
    import torch

    from prelowd_hpc.hardware.devices import default_device

    x = torch.linspace(-1, 1, 64, device=default_device())
    try:
        torch.testing.assert_close(torch.compile(lambda x: x.relu() * 2, fullgraph=True)(x), x.relu() * 2)
    except Exception as error:
        first_line = str(error).strip().splitlines()[0]
        return Finding(
            "warning", f"torch.compile fails, so `compile: auto` runs eagerly. Load a C++ compiler. {first_line}"
        )
    return Finding("ok", "torch.compile works")


def check_mpi_library() -> Finding:
    """Check that mpi4py finds an MPI library, without initialising MPI."""
    from prelowd_hpc.experiments.stages.mpi import NO_MPI

    os.environ["MPI4PY_RC_INITIALIZE"] = "false"
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError):
        return Finding("warning", f"No MPI library, so data is generated on one rank. {NO_MPI}")
    return Finding("ok", f"MPI library: {' '.join(MPI.Get_library_version().splitlines()[0].split())}")


def _probe_ranks() -> dict[str, Any] | None:
    """Check that the job's MPI ranks connect. Rank 0 returns the findings, and the others None."""
    from prelowd_hpc.experiments.stages.mpi import join_mpi_world

    try:
        world = join_mpi_world()
    except PrelowdError as error:
        return {"findings": [Finding("error", str(error))]}
    hosts = set(world.all_gather(socket.gethostname()))
    return None if world.rank else {"findings": [Finding("ok", f"{world.size} ranks connected on {len(hosts)} nodes")]}


def _probe_training(folder: Path, wants_gpu: bool, threads: int, runs_at_once: int) -> dict[str, Any]:
    """Check this node, and time a training step of each stage of the study in `folder`.

    Returns:
        The `findings`, and by stage the `seconds_per_work` from which `prelowd plan` estimates run times.
    """
    import torch

    from prelowd_hpc.bench.timing import mean_seconds, warm_up
    from prelowd_hpc.bench.workloads import fast_step, runs_to_time
    from prelowd_hpc.plugins.method import baseline

    torch.set_num_threads(threads)
    findings, rates = [check_torch(wants_gpu), check_compiler(), check_kernels()], {}
    findings += check_gpus(runs_at_once) if wants_gpu else ()
    runs = runs_to_time(load_study(folder / "study.yaml"))
    if not runs:
        findings.append(Finding("ok", "no run trains the study's architecture, so no step was timed"))
    for stage, run in runs.items():
        workload = fast_step(dataclasses.replace(run, config=baseline()))
        warm_up(workload)
        step = mean_seconds(workload, seconds=3)
        # Runs that share a GPU are taken to slow each other in proportion.
        seconds = step * (runs_at_once if torch.cuda.is_available() else 1)
        rates[stage] = seconds / (run.training.batch_size * run.training.unroll * run.model.cost(run.domain).step)
        hours = rates[stage] * work(run) / 3600
        findings.append(
            Finding("ok", f"a {stage} step takes {step:.3g} s ({workload.mode()}): up to {hours:.2g} h a run")
        )
    return {"findings": findings, "seconds_per_work": rates}


if __name__ == "__main__":
    place, role, *numbers = sys.argv[1:]
    if role != "generate" and int(os.environ.get("SLURM_PROCID", "0")):
        sys.exit()  # one rank is timed
    report = (
        _probe_ranks()
        if role == "generate"
        else _probe_training(Path(place), bool(int(numbers[0])), *map(int, numbers[1:]))
    )
    if report:
        write_record(Path(place, f"{role}.json"), report)
