"""The evaluation half of a run: the validation trajectories block by block, continued from a checkpoint."""

import contextlib
import functools
import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prelowd_hpc.data.dataset import Dataset
from prelowd_hpc.errors import DamagedError
from prelowd_hpc.models.operator import Operator
from prelowd_hpc.study.cost import pass_flops
from prelowd_hpc.study.tasks import Run
from prelowd_hpc.training.evaluation import Predictor, Scores, predictor
from prelowd_hpc.training.fit import TRAINING_SHARE
from prelowd_hpc.training.pace import Pace
from prelowd_hpc.workspace.files import atomic
from prelowd_hpc.workspace.layout import EXAMPLE, SCORING, Workspace
from prelowd_hpc.workspace.records import FORMAT_VERSION, read_record, write_record


def score(
    workspace: Workspace, run: Run, model: Operator, device: torch.device, pace: Pace
) -> tuple[dict[str, Any], float]:
    """The errors by rollout length, and the seconds that they took."""
    started, folder = time.monotonic(), workspace.folder(run)
    dataset = Dataset(workspace.folder(run.data))
    predict = predictor(model.to(device), run.data.grid)
    scores, earlier = _continue_from(folder / SCORING, run.rollout)

    def block(start: int, stop: int) -> Tensor:
        if device.type == "cuda" and (held := _held_on_gpu(dataset.folder, run.held_out)) is not None:
            return held[start:stop]
        return torch.from_numpy(dataset.read(run.held_out[start:stop])).to(device)

    def save() -> None:
        sums = [value.hex() for value in scores.sums.flatten().tolist()]  # exact, and able to hold an overflow
        seconds = earlier + time.monotonic() - started
        write_record(
            folder / SCORING, {"rollout": run.rollout, "count": scores.count, "sums": sums, "seconds": seconds}
        )

    size = _block_size(run, device)
    while scores.count < run.validation:
        scores.add(predict, block(scores.count, min(scores.count + size, run.validation)))
        share = TRAINING_SHARE + (1 - TRAINING_SHARE) * scores.count / run.validation
        pace.between_steps(share, save, f"validation trajectory {scores.count}")
    _save_example(folder / EXAMPLE, predict, block(0, 1)[0], run.rollout)
    return scores.errors(), earlier + time.monotonic() - started


def _block_size(run: Run, device: torch.device) -> int:
    """Trajectories between two chances to stop: about a second's work, and little memory."""
    flops, values = (2e11, 2**24) if device.type == "cuda" else (2e8, 2**21)
    by_memory = values // (run.data.snapshots * run.data.channels * math.prod(run.data.grid))
    return max(1, min(int(flops / pass_flops(run)[0]), by_memory, 64))


@functools.lru_cache(maxsize=1)
def _held_on_gpu(folder: Path, indices: range) -> Tensor | None:
    """The validation set, kept for the next runs of a pack if it takes a small part of the free memory."""
    dataset = Dataset(folder)
    if 4 * len(indices) * math.prod(dataset.shape[1:]) > torch.cuda.mem_get_info()[0] / 8:
        return None
    return torch.from_numpy(dataset.read(indices)).cuda()


def _continue_from(path: Path, rollout: int) -> tuple[Scores, float]:
    with contextlib.suppress(FileNotFoundError, DamagedError):
        saved = read_record(path)
        if saved["rollout"] == rollout:
            sums = torch.tensor([float.fromhex(value) for value in saved["sums"]], dtype=torch.float64)
            return Scores(rollout, saved["count"], sums.view(2, -1)), saved["seconds"]
    return Scores.empty(rollout), 0.0


def _save_example(path: Path, predict: Predictor, trajectory: Tensor, rollout: int) -> None:
    """The first validation trajectory's start, and its first channel after a rollout. Of 3D, the middle plane."""
    state = trajectory[:1]
    for _ in range(rollout):
        state = predict(state)
    fields = torch.stack([trajectory[0, 0], trajectory[rollout, 0], state[0, 0]])
    start, truth, prediction = (fields[:, fields.shape[1] // 2] if fields.ndim == 4 else fields).cpu().numpy()
    with atomic(path) as temporary, temporary.open("wb") as file:
        np.savez(file, format_version=FORMAT_VERSION, steps=rollout, start=start, truth=truth, prediction=prediction)
