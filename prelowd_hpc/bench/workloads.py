"""What the benchmark times: training steps, evaluations, rollouts and matrix products, on random data.

Building a workload may change settings of the whole process, so each is meant for a process of its own.
"""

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
    """Choose for each stage of a study the last run that trains its neural operator."""
    runs = (task for task in expand(study) if isinstance(task, Run) and task.config.method.traits.architecture)
    return {run.stage: run for run in runs}


def _model(run: Run) -> Operator:
    torch.manual_seed(0)
    return build_operator(run.model, run.domain).to(default_device())


def _trajectories(run: Run, samples: int, snapshots: int) -> Tensor:
    return torch.randn(samples, snapshots, run.data.channels, *run.data.grid, device=default_device())


def _reference_forward(run: Run, model: Operator) -> Callable[[Tensor], Tensor]:
    """Switch the model to its architecture's `reference` implementation, without fast paths, if it has one."""
    if run.model.architecture.defines("reference"):
        model.advance = partial(run.model.architecture.load().reference, model)  # type: ignore[method-assign]
    return model


def fast_step(run: Run) -> Workload:
    """Build a training step of the real trainer, with the run's precision, compile setting and frozen weights."""
    prepare_process(torch.get_num_threads())
    model, execution = _model(run), execution_for(run, default_device())
    freeze(model, run.config.variant.trains)
    training = run.training.model_copy(update={"iterations": 10_000, "stop_when_stalled": False})
    trainer = Trainer(model, _trajectories(run, training.batch_size, training.unroll + 1), training, 0, execution)
    return Workload(
        trainer.step, mode=lambda: f"{execution.precision}, {'compiled' if trainer.gradients.compiled else 'eager'}"
    )


def baseline_step(run: Run, compiled: bool = False) -> Workload:
    """Build the baseline's training step: the reference forward pass in a plain AdamW loop."""
    model = _model(run)
    forward = _reference_forward(run, model)
    return _plain_training_step(run, model, torch.compile(forward) if compiled else forward)


def user_loop_step(run: Run) -> Workload:
    """Build a plain AdamW step around `model(u)`, as a user would write it, with default process settings."""
    return _plain_training_step(run, model := _model(run), model)


def neuraloperator_step(run: Run) -> Workload:
    """Build a plain AdamW step of the FNO of `neuraloperator`, with the run's width, modes and layers."""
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
    """Build the scoring of next-step and rollout errors, on enough trajectories to fill a batch.

    Its unit is a trajectory. The `baseline` rolls the reference model out separately for each error. Otherwise the
    product's scoring runs, with rollouts from every `stride`-th snapshot.
    """
    count = max(1, run.training.batch_size // (run.data.snapshots - 1))
    model, trajectories = _model(run), _trajectories(run, count, run.data.snapshots)

    @torch.no_grad()
    def plain_evaluation() -> None:
        for rollout in (1, run.rollout):
            windows = run.data.snapshots - rollout
            state = trajectories[:, :windows].flatten(0, 1)
            for step in range(1, rollout + 1):
                state = model(state)
                relative_error(state, trajectories[:, step : step + windows].flatten(0, 1)).sum().item()

    if baseline:
        _reference_forward(run, model)
        return Workload(plain_evaluation, count)
    prepare_process(torch.get_num_threads())
    predict = predictor(model, run.data.grid)
    scores, snapshots = RolloutScores(run.domain, run.rollout, run.eval_specs[0].metrics), run.data.snapshots
    return Workload(
        lambda: scores.add(predict, lambda times: trajectories[:, times], range(0, snapshots - 1, stride), snapshots),
        count,
    )


def rollout(run: Run, baseline: bool) -> Workload:
    """Build a rollout of 100 steps from one initial condition. Its unit is a step."""
    model, start = _model(run), _trajectories(run, 1, 1)[0]
    if not baseline:
        prepare_process(torch.get_num_threads())
    step: Any = torch.no_grad()(_reference_forward(run, model)) if baseline else predictor(model, run.data.grid)
    return Workload(lambda: reduce(lambda u, _: step(u / u.std()), range(_ROLLOUT), start), _ROLLOUT)


def saved_model_step(path: Path, start: Tensor, baseline: bool) -> Workload:
    """Build one step of a saved model from `start`, (batch, fields, *grid). The `baseline` has no C kernels."""
    if baseline:
        os.environ["PRELOWD_KERNELS"] = "off"
    else:
        prepare_process(torch.get_num_threads())
    model, start = load_model(path).to(default_device()), start.to(default_device())
    return Workload(partial(torch.no_grad()(model) if baseline else predictor(model, start.shape[2:]), start))


def matrix_product(precision: str, library: str = "torch") -> Workload:
    """Build the product that dominates the FFNO, a 128-to-256 linear layer, on as many rows as suit the cache.

    Its unit is a GFLOP. `library` is "torch", "NumPy" or "oneDNN".
    """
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
