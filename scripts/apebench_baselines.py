"""Tune the baselines on APEBench's validation trajectories, and score three seeds of each on its test sets.

    python scripts/apebench_baselines.py STUDY [DATASET ...]

STUDY is a copy of `apebench-baselines` or `apebench-baselines-3d`. Seed 0 tries every swept rate with the test sets
left out, and the lowest validation score wins. C1 starts from the pretraining that does best on its held-out lines.
Running it again goes on where it stopped.
"""

import sys
from typing import Any

from apebench_scores import score

import prelowd_hpc as pl
from prelowd_hpc.experiments.study.expansion import select
from prelowd_hpc.experiments.study.schema import Study
from prelowd_hpc.experiments.study.tasks import Run, Task
from prelowd_hpc.experiments.task_state import read_state
from prelowd_hpc.experiments.workspace import Workspace

RATE, SOURCE_RATE = "training.learning_rate", "pretraining.learning_rate"


def finished(study: Study, where: dict[str, Any]) -> list[Run]:
    """One that diverges is left out."""
    only = [f"{key}={value}" for key, value in where.items()]
    try:
        pl.run(study, only=only, workers=1, threads=1)
    except pl.PrelowdError as error:
        print(error, file=sys.stderr)
    runs = (task for task in select(Workspace(study).runs, only) if isinstance(task, Run))
    return [run for run in runs if run.stage == "finetune" and errors(study, run)]


def errors(study: Study, task: Task | None) -> dict[str, Any]:
    record = read_state(Workspace(study), task).record if task else None
    return record["errors"] if record else {}


def tune_and_score(study: Study, dataset: str) -> None:
    blind = study.model_copy(update={"datasets": tuple(d.model_copy(update={"test": None}) for d in study.datasets)})

    def validation(run: Run) -> float:
        return score(errors(blind, run)[run.eval_specs[0].key(run.rollout)]["metrics"]["nrmse"]["model"])

    def tuned(config: str, kind: str, fixed: dict[str, float]) -> list[Run]:
        where = {"dataset": dataset, "config": config, "model.kind": kind}
        best = min(tried := finished(blind, where | fixed | {"seed": 0}), key=validation)
        chosen = {key: best.labels[key] for key in (RATE, SOURCE_RATE)}
        print(where, "scores", [f"{validation(run):.3g}" for run in tried], "and takes", chosen, flush=True)
        finished(study, where | chosen)
        return tried

    without_effect = {key: study.sweep[key][0] for key in (RATE, SOURCE_RATE)}
    splits = tuned("S0", "ffno", {RATE: without_effect[RATE]})
    source = min(splits, key=lambda run: errors(blind, run.parent)["1"]["error_percent"])
    tuned("C1", "ffno", {SOURCE_RATE: source.labels[SOURCE_RATE]})
    for kind in ("ffno", "resnet"):
        tuned("C0", kind, {SOURCE_RATE: without_effect[SOURCE_RATE]})


if __name__ == "__main__":
    whole = pl.load_study(sys.argv[1])
    for name in sys.argv[2:] or [str(dataset.name) for dataset in whole.datasets]:
        tune_and_score(whole, name)
