"""What a task costs in floating-point operations and in bytes, estimated from its settings alone."""

import functools
import math

from prelowd_hpc.experiments.study.tasks import EvalSpec, ModelImport, Run, Task
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.plugins.architecture import Cost, ModelSpec, size_of
from prelowd_hpc.plugins.method import MethodConfig
from prelowd_hpc.training.settings import LINES_PER_SAMPLE

_TORCH, _WITHOUT_NETWORK = 395 * 2**20, 200 * 2**20  # bytes of torch itself, and of a method that has no network
_MICRO_BATCH = 2**21  # values of a layer that a CPU takes at once


def sample_cost(run: Run) -> Cost:
    """The operations of the run's model on one snapshot, and its number of weights."""
    return _cost(run.config, run.model, run.domain)


@functools.lru_cache(maxsize=256)
def _cost(config: MethodConfig, model: ModelSpec, domain: Domain) -> Cost:
    return config.method.cost(config, model, domain)


def _epoch(run: Run) -> tuple[int, int]:
    """The number of training windows in one pass over the run's samples, and of the batches that they fill."""
    windows = run.samples * (run.data.snapshots - run.training.unroll)
    return windows, max(1, math.ceil(windows / run.training.batch_size))


def epochs(run: Run, steps: int) -> float | None:
    """How many passes over its samples a run has made in this many steps. None if it has no steps or samples."""
    return steps / _epoch(run)[1] if steps and run.samples else None


def _passes(eval_spec: EvalSpec) -> float:
    """The forward passes that an evaluation takes. A rollout's first step is one of the next-step predictions."""
    snapshots = eval_spec.data.snapshots
    rollouts = 1 if eval_spec.from_first else (snapshots - eval_spec.rollout) / eval_spec.stride
    return len(eval_spec.rows) * ((snapshots - 1) / eval_spec.stride + rollouts * (eval_spec.rollout - 1))


def work(task: Task) -> float:
    """A task's cost, comparable only within a stage.

    For a run it is the floating-point operations of preparing, training without early stopping, and scoring. For a
    dataset it is the bytes on disk, and for an imported model 0.
    """
    if not isinstance(task, Run):
        return 0 if isinstance(task, ModelImport) else disk_bytes(task)
    cost, (windows, batches), training = sample_cost(task), _epoch(task), task.training
    steps = training.iterations * (windows / batches) * training.unroll if task.config.variant.steps else 0
    if task.waves and task.config.variant.steps:  # a diagonal has up to twice the modes and the points of an axis
        line = task.model.cost(task.waves.domain.reduced(1, task.domain.channels, task.domain.grid[:1]))
        lines = training.batch_size * (LINES_PER_SAMPLE if task.samples else 1)
        steps += training.iterations * lines * training.unroll * 2 * line.step / cost.step
    return cost.preparation + steps * cost.step + sum(map(_passes, task.eval_specs)) * cost.forward


def disk_bytes(task: Task) -> int:
    """The bytes of a dataset, or about those of a model."""
    if isinstance(task, Run):
        return 4 * sample_cost(task).weights
    if isinstance(task, ModelImport):
        return 4 * task.model.cost(Domain.plain(1, grid=[2])).weights
    return 4 * task.samples * task.snapshots * task.channels * math.prod(task.grid)


def memory_bytes(run: Run) -> int:
    """A run's peak memory on a CPU, with factors that are fitted to measurements.

    It adds up torch itself, the samples, the weights with the optimiser's copies, and one micro-batch's activations.
    """
    data = disk_bytes(run.data) // run.data.samples * run.samples
    data += 3 * disk_bytes(run.waves.data) if run.waves else 0  # with their copies on a finer grid
    if not run.config.method.traits.architecture:
        return _TORCH + _WITHOUT_NETWORK + data
    model, domain, training = run.model, run.domain, run.training
    width, layers = size_of(model.options)
    layer = width * math.prod(domain.padded_shape(domain.grid))
    at_once = max(layer * training.unroll, min(layer * training.unroll * training.batch_size, _MICRO_BATCH))
    kept = layers * model.architecture.kept(model.options, domain)
    return _TORCH + data + 9 * disk_bytes(run) + int(4 * at_once * (5 + kept * run.config.variant.steps))
