"""Measure what bf16, fp16 and stop_when_stalled do to the final error.

    python scripts/measure_precision.py WORK_DIR

Start it once per core: the copies share the runs, and a stopped one continues. It rewrites
results/precision/runs.csv. A CPU without half-precision units multiplies those types 5 to 30 times slower, so there
the products are computed as such units do: operands and result in half precision, the sum in float32.
"""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from prelowd_hpc.architectures.ffno import folded
from prelowd_hpc.experiments.claims import Cause, Outcome, claim
from prelowd_hpc.experiments.stages.generate import generate
from prelowd_hpc.experiments.stages.mpi import MPIWorld
from prelowd_hpc.experiments.stages.run import execute
from prelowd_hpc.experiments.study.expansion import select
from prelowd_hpc.experiments.study.loading import load_study
from prelowd_hpc.experiments.study.tasks import Generation, Run, Task
from prelowd_hpc.experiments.task_state import read_state
from prelowd_hpc.experiments.workspace import Workspace
from prelowd_hpc.hardware.devices import prepare_process
from prelowd_hpc.io.files import write_text

RESULTS = Path(__file__).resolve().parents[1] / "results" / "precision"
VARIANTS: dict[str, tuple[list[str], list[str]]] = {  # name: (--set, --only)
    "fp32": ([], []),
    "bf16": (["training.precision=bf16"], []),
    "fp16": (["training.precision=fp16"], ["pde=diffusion"]),  # where errors are small enough for rounding to show
    "fp32, all 5,000 steps": (["training.stop_when_stalled=false"], ["pde=diffusion"]),
}


def summed_in_float32(product: Callable[..., Tensor], activations: int) -> Callable[..., Tensor]:
    def emulated(*operands: Tensor) -> Tensor:
        dtype = operands[activations].dtype
        return product(*(operand.to(dtype).float() for operand in operands)).to(dtype)

    return emulated


def run_if_free(workspace: Workspace, task: Task) -> None:
    ready = not read_state(workspace, task).finished and all(
        read_state(workspace, parent).usable for parent in task.inputs
    )
    if ready and (held := claim(workspace.folder(task))):
        if isinstance(task, Generation):
            generate(task, workspace.folder(task), MPIWorld(), lambda share: True)
        elif isinstance(task, Run):
            execute(workspace, task)
        held.end(Outcome(Cause.DONE))


def main(root: Path) -> None:
    prepare_process(threads=1)
    if not torch.cuda.is_available():
        for name, activations in {"pointwise": 0, "along_axis": 1, "per_mode": 0}.items():
            setattr(folded, name, summed_in_float32(getattr(folded, name), activations))
    studies = []
    for variant, (overrides, only) in VARIANTS.items():
        workspace = Workspace(load_study(RESULTS / "study.yaml", overrides), root)
        studies.append((variant, workspace, select(workspace.runs, only)))
    for _, workspace, tasks in 2 * studies:  # the second pass takes those whose inputs another copy was still making
        for task in tasks:
            run_if_free(workspace, task)
            if not (frame := pd.DataFrame(rows(studies))).empty:
                write_text(RESULTS / "runs.csv", frame.to_csv(index=False, float_format="%.5g"))
    summary = frame.groupby(["pde", "config", "variant"], sort=False)[["rollout_1", "rollout_5", "steps"]]
    print(summary.agg(["mean", "std", "count"]).sort_index().round(4).to_string())


def rows(studies: list[tuple[str, Workspace, list[Task]]]) -> Iterator[dict[str, object]]:
    for variant, workspace, tasks in studies:
        for task in tasks:
            if task.stage == "finetune" and (result := read_state(workspace, task).record):
                errors = {f"rollout_{length}": entry["error_percent"] for length, entry in result["errors"].items()}
                yield {"variant": variant, **task.coordinates, "steps": result["steps"], **errors}


if __name__ == "__main__":
    main(Path(sys.argv[1]))
