"""Split a finished study's next-step errors by the sign of each field's mean, and print them as CSV.

    python scripts/errors_by_mean.py DIR

A 2D field without a window has mean zero. The equations must be linear, so that -u is a solution too: the last column
scores -model(-u), which shows whether the sign is the cause.
"""

import sys
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

import prelowd_hpc as pl
from prelowd_hpc.evaluation.errors import relative_error
from prelowd_hpc.evaluation.rollouts import predictor
from prelowd_hpc.experiments.study.tasks import Run
from prelowd_hpc.experiments.workspace import MODEL, Workspace
from prelowd_hpc.io.shards import ShardedDataset
from prelowd_hpc.training.batches import training_indices


def sign_of_mean(trajectory: Tensor) -> str:
    mean = trajectory[0].mean() / trajectory[0].std()
    return "zero" if mean.abs() < 1e-6 else "positive" if mean > 0 else "negative"


def split(workspace: Workspace, run: Run) -> pd.DataFrame:
    dataset = ShardedDataset(workspace.folder(run.data))
    predict = predictor(pl.load_model(workspace.folder(run) / MODEL), run.data.grid)
    trained = dataset.read(training_indices(dataset.shape[0], run.held_out, run.samples, run.seed))
    seen = [sign_of_mean(u) for u in torch.from_numpy(trained)]
    rows = []
    for u in torch.from_numpy(dataset.read(run.held_out)):
        signs = (1, -1) if sign_of_mean(u) == "negative" else (1,)
        errors = [100 * relative_error(sign * predict(sign * u[:-1]), u[1:]).mean().item() for sign in signs]
        rows.append({"mean": sign_of_mean(u), **dict(zip(("error", "flipped"), errors, strict=False))})
    table = pd.DataFrame(rows, columns=["mean", "error", "flipped"]).groupby("mean", as_index=False)
    summary = table.agg(
        validation=("error", "size"), error_percent=("error", "mean"), flipped_percent=("flipped", "mean")
    )
    return summary.assign(
        config=run.config.name, samples=run.samples, seed=run.seed, training=summary["mean"].map(seen.count)
    )


if __name__ == "__main__":
    opened = Workspace.open(Path(sys.argv[1]))
    columns = ["config", "samples", "seed", "mean", "training", "validation", "error_percent", "flipped_percent"]
    print(pd.concat(split(opened, run) for run in opened.runs)[columns].round(3).to_csv(index=False), end="")
