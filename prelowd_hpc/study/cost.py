"""What a task costs in operations and bytes, from its settings alone."""

import math
from collections.abc import Sequence

from prelowd_hpc.study.schema import Model
from prelowd_hpc.study.tasks import Generation, Run, Task


def forward_flops(model: Model, grid: Sequence[int]) -> float:
    """The matrix products of one sample's folded forward pass."""
    width, rows, layers, points = model.width, 2 * model.modes, model.layers, math.prod(grid)
    if len(grid) == 1:
        return 2.0 * rows * (points * 2 * width * (2 * layers - 1) + 6 * width**2 * (layers - 1))
    spectral = sum(2 * rows * width + 2 * width**2 * rows / size for size in grid)
    return 2.0 * points * (rows * 2 * width + (layers - 1) * (spectral + 4 * width**2))


def step_flops(model: Model, grid: Sequence[int]) -> float:
    """Forward and backward for one sample. A product with weights is done three times, a transform twice."""
    transforms = 2 * model.layers - 1 if len(grid) == 1 else len(grid) * (model.layers - 1)
    return 3 * forward_flops(model, grid) - 8.0 * transforms * math.prod(grid) * model.modes * model.width


def mean_batch(run: Run) -> float:
    pairs = run.samples * (run.data.snapshots - 1)
    return pairs / math.ceil(pairs / run.training.batch_size)


def evaluation_passes(snapshots: int, rollout: int) -> int:
    """Forward passes per validation trajectory. Each window's first step is a next-step prediction."""
    return snapshots - 1 + (snapshots - rollout) * (rollout - 1)


def work(task: Task) -> float:
    """Operations of a run that takes all its iterations, or bytes of a dataset. Comparable within a stage."""
    if isinstance(task, Generation):
        return disk_bytes(task)
    training = task.training.iterations * mean_batch(task) * step_flops(task.model, task.data.grid)
    passes = task.validation * evaluation_passes(task.data.snapshots, task.rollout)
    return training + passes * forward_flops(task.model, task.data.grid)


def disk_bytes(task: Task) -> int:
    """The size of a dataset, or of a run's model."""
    if isinstance(task, Generation):
        return 4 * task.samples * task.snapshots * task.channels * math.prod(task.grid)
    model, width = task.model, task.model.width
    fourier = 2 * model.modes * width**2 * (1 if model.share_axes else task.data.dims)
    return 4 * (model.layers * (fourier + 4 * width**2 + 3 * width) + (2 * width + 1) * task.data.channels + width)


def memory_bytes(run: Run) -> int:
    """A rough bound on a CPU run: its trajectories, its weights with the optimiser's copies, and torch itself."""
    return disk_bytes(run.data) // run.data.samples * run.samples + 20 * disk_bytes(run) + 800 * 2**20
