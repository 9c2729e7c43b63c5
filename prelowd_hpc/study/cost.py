"""What a task costs in operations and bytes, from its settings alone."""

import math
from collections.abc import Sequence

from prelowd_hpc.study.configs import LEAST_SQUARES
from prelowd_hpc.study.sections import Model
from prelowd_hpc.study.tasks import Adoption, Run, Task


def forward_flops(model: Model, grid: Sequence[int]) -> float:
    """The matrix products of one sample's folded forward pass; for the plain FNO, its FFTs too."""
    width, rows, layers, points = model.width, 2 * model.modes, model.layers, math.prod(grid)
    if model.kind == "fno":
        mixing = 4 * _fourier_values(model, len(grid))
        return layers * (points * width * (2 * width + 5 * math.log2(points)) + mixing)
    if len(grid) == 1:
        return 2.0 * rows * (points * 2 * width * (2 * layers - 1) + 6 * width**2 * (layers - 1))
    spectral = sum(2 * rows * width + 2 * width**2 * rows / size for size in grid)
    return 2.0 * points * (rows * 2 * width + (layers - 1) * (spectral + 4 * width**2))


def step_flops(model: Model, grid: Sequence[int]) -> float:
    """Forward and backward for one sample. A product with weights is done three times, a transform twice."""
    if model.kind == "fno":
        return 3 * forward_flops(model, grid)
    transforms = 2 * model.layers - 1 if len(grid) == 1 else len(grid) * (model.layers - 1)
    return 3 * forward_flops(model, grid) - 8.0 * transforms * math.prod(grid) * model.modes * model.width


def pass_flops(run: Run) -> tuple[float, float]:
    """One sample's forward pass and training step in the run's own kind of model."""
    grid, points = run.data.grid, math.prod(run.data.grid)
    if run.config == LEAST_SQUARES:
        return 10 * points * math.log2(points), 0
    if run.split is None:
        return forward_flops(run.model, grid), step_flops(run.model, grid)
    lines = (1 + run.split.average_orders) * sum(points / size * forward_flops(run.model, [size]) for size in grid)
    width = run.split.correction_width
    correction = 2.0 * points * 3 ** len(grid) * width * (3 * run.data.channels + 2 * width)
    return lines + correction, lines * (3 if run.split.tune_source else 1) + 3 * correction


def _epoch(run: Run) -> tuple[int, int]:
    """Its pairs and its batches."""
    pairs = run.samples * (run.data.snapshots - 1)
    return pairs, max(1, math.ceil(pairs / run.training.batch_size))


def epochs(run: Run, steps: int) -> float | None:
    """How often a run of this many steps has seen its data."""
    return steps / _epoch(run)[1] if steps else None


def evaluation_passes(snapshots: int, rollout: int) -> int:
    """Forward passes per validation trajectory. Each window's first step is a next-step prediction."""
    return snapshots - 1 + (snapshots - rollout) * (rollout - 1)


def work(task: Task) -> float:
    """Operations of a run that takes all its iterations, or bytes of a dataset. Comparable within a stage."""
    if not isinstance(task, Run):
        return 0 if isinstance(task, Adoption) else disk_bytes(task)
    passes = task.validation * evaluation_passes(task.data.snapshots, task.rollout)
    forward, step = pass_flops(task)
    pairs, batches = _epoch(task)
    return task.training.iterations * (pairs / batches) * step + passes * forward


def disk_bytes(task: Task) -> int:
    """The size of a dataset, or about that of a model."""
    if not isinstance(task, Run | Adoption):
        return 4 * task.samples * task.snapshots * task.channels * math.prod(task.grid)
    model, width = task.model, task.model.width
    dims, channels = (task.data.dims, task.data.channels) if isinstance(task, Run) else (1, 1)
    return 4 * (
        model.layers * (_fourier_values(model, dims) + 4 * width**2 + 3 * width) + (2 * width + 1) * channels + width
    )


def memory_bytes(run: Run) -> int:
    """A rough bound on a CPU run: its trajectories, its weights with the optimiser's copies, and torch itself."""
    return disk_bytes(run.data) // run.data.samples * run.samples + 20 * disk_bytes(run) + 800 * 2**20


def _fourier_values(model: Model, dims: int) -> int:
    sets = (2 * model.modes - 1) ** (dims - 1) if model.kind == "fno" else 1 if model.share_axes else dims
    return 2 * model.modes * model.width**2 * sets
