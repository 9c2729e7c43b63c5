"""What the benchmark times: steps, evaluations and matrix products. Each is meant for a process of its own."""

import os
from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from prelowd_hpc.bench import neuraloperator_fno
from prelowd_hpc.bench.timing import Workload
from prelowd_hpc.evaluation.errors import relative_error
from prelowd_hpc.evaluation.rollouts import RolloutScores, predictor
from prelowd_hpc.experiments.stages.train import execution_for
from prelowd_hpc.experiments.study.expansion import expand
from prelowd_hpc.experiments.study.schema import Study
from prelowd_hpc.experiments.study.tasks import Run
from prelowd_hpc.hardware.devices import default_device, prepare_process
from prelowd_hpc.operators.building import build_operator
from prelowd_hpc.operators.model_files import load_model
from prelowd_hpc.operators.operator import Operator
from prelowd_hpc.operators.transfer import freeze
from prelowd_hpc.training.execution import DTYPES
from prelowd_hpc.training.trainer import Trainer

_ROLLOUT = 100


def runs_to_time(study: Study) -> dict[str, Run]:
    """By stage, the last that trains the study's architecture."""
    runs = (task for task in expand(study) if isinstance(task, Run) and task.config.method.traits.architecture)
    return {run.stage: run for run in runs}


def _model(run: Run) -> Operator:
    torch.manual_seed(0)
    return build_operator(run.model, run.domain).to(default_device())


def _trajectories(run: Run, samples: int, snapshots: int) -> Tensor:
    return torch.randn(samples, snapshots, run.data.channels, *run.data.grid, device=default_device())


def _reference_forward(run: Run, model: Operator) -> Callable[[Tensor], Tensor]:
    """An architecture with fast paths has a `reference` without them. Any other is its own."""
    if run.model.architecture.defines("reference"):
        model.advance = partial(run.model.architecture.load().reference, model)  # type: ignore[method-assign]
    return model


def fast_step(run: Run) -> Workload:
    """A step of the real trainer on full batches, with the run's precision, compile setting and frozen weights."""
    prepare_process(torch.get_num_threads())
    model, execution = _model(run), execution_for(run, default_device())
    freeze(model, run.config.variant.trains)
    training = run.training.model_copy(update={"iterations": 10_000, "stop_when_stalled": False})
    trainer = Trainer(model, _trajectories(run, training.batch_size, training.unroll + 1), training, 0, execution)
    return Workload(
        trainer.step, mode=lambda: f"{execution.precision}, {'compiled' if trainer.gradients.compiled else 'eager'}"
    )


def baseline_step(run: Run, compiled: bool = False) -> Workload:
    model = _model(run)
    forward = _reference_forward(run, model)
    return _plain_training_step(run, model, torch.compile(forward) if compiled else forward)


def own_loop(run: Run) -> Workload:
    """The baseline's loop around `model(u)`, in a process that nothing has prepared."""
    return _plain_training_step(run, model := _model(run), model)


def neuraloperator_step(run: Run) -> Workload:
    model = neuraloperator_fno.build(run.domain, **{key: run.model.shared[key] for key in ("width", "modes", "layers")})
    return _plain_training_step(run, model.to(default_device()), model)


def _plain_training_step(run: Run, model: torch.nn.Module, forward: Callable[[Tensor], Tensor]) -> Workload:
    inputs, targets = _trajectories(run, run.training.batch_size, 2).unbind(1)
    optimizer = torch.optim.AdamW(model.parameters(), run.training.learning_rate)
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)

    def step() -> None:
        optimizer.zero_grad()
        loss = relative_error(forward(inputs), targets).mean()
        loss.backward()
        optimizer.step()
        schedule.step(loss.item())

    return Workload(step)


def evaluation(run: Run, baseline: bool, stride: int = 1) -> Workload:
    """Both errors, on as many trajectories as fill a batch. Its unit is a trajectory."""
    count = max(1, run.training.batch_size // (run.data.snapshots - 1))
    model, trajectories = _model(run), _trajectories(run, count, run.data.snapshots)

    @torch.no_grad()
    def usual() -> None:
        for rollout in (1, run.rollout):
            windows = run.data.snapshots - rollout
            state = trajectories[:, :windows].flatten(0, 1)
            for step in range(1, rollout + 1):
                state = model(state)
                relative_error(state, trajectories[:, step : step + windows].flatten(0, 1)).sum().item()

    if baseline:
        _reference_forward(run, model)
        return Workload(usual, count)
    prepare_process(torch.get_num_threads())
    predict = predictor(model, run.data.grid)
    scores, snapshots = RolloutScores(run.domain, run.rollout, run.exams[0].metrics), run.data.snapshots
    return Workload(
        lambda: scores.add(predict, lambda times: trajectories[:, times], range(0, snapshots - 1, stride), snapshots),
        count,
    )


def rollout(run: Run, baseline: bool) -> Workload:
    """One field, each step from the last. Its unit is a step."""
    model, start = _model(run), _trajectories(run, 1, 1)[0]
    if not baseline:
        prepare_process(torch.get_num_threads())
    step: Any = torch.no_grad()(_reference_forward(run, model)) if baseline else predictor(model, run.data.grid)
    return Workload(lambda: reduce(lambda u, _: step(u / u.std()), range(_ROLLOUT), start), _ROLLOUT)


def saved_model_step(path: Path, start: Tensor, baseline: bool) -> Workload:
    """Its baseline is the model called plainly, in torch's own operations."""
    if baseline:
        os.environ["PRELOWD_KERNELS"] = "off"
    else:
        prepare_process(torch.get_num_threads())
    model, start = load_model(path).to(default_device()), start.to(default_device())
    return Workload(partial(torch.no_grad()(model) if baseline else predictor(model, start.shape[2:]), start))


def matrix_product(precision: str, library: str = "torch") -> Workload:
    """A 128-to-256 linear layer, the product that dominates the model, on rows that suit the cache. Per GFLOP."""
    prepare_process(threads := torch.get_num_threads())
    device = default_device()
    rows = 2**18 if device.type == "cuda" else 1024 * threads
    x, weight, out = (
        torch.randn(size).to(device, DTYPES[precision]) for size in ((rows, 128), (128, 256), (rows, 256))
    )
    call: Callable[[], object] = partial(torch.mm, x, weight, out=out)
    if library == "NumPy":
        threadpool_limits(threads)
        call = partial(np.matmul, x.numpy(), weight.numpy(), out=out.numpy())
    elif library == "oneDNN":
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.T.contiguous(), rows)
        call = partial(torch.ops.mkldnn._linear_pointwise, x, packed, None, "none", [], "")
    return Workload(lambda: [call() is None for _ in range(20)], 20 * 2 * rows * 128 * 256 / 1e9)
