"""Timed steps, evaluations and matrix products. Each is meant to run in a process of its own."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from prelowd_hpc.models import products
from prelowd_hpc.models.ffno import FFNO
from prelowd_hpc.models.reference import reference_forward
from prelowd_hpc.models.transfer import freeze
from prelowd_hpc.study.tasks import Run
from prelowd_hpc.training.evaluation import error_sums, predictor
from prelowd_hpc.training.execution import DTYPES, choose, default_device, prepare_process
from prelowd_hpc.training.gradients import relative_error
from prelowd_hpc.training.trainer import Trainer


class Timing(NamedTuple):
    seconds: float  # the median call, after warming up
    first_seconds: float  # includes compilation
    mode: str = ""


def _time(call: Callable[[], object], budget: float) -> Timing:
    """At least two timed calls, and more until `budget` seconds are spent."""
    on_gpu = torch.cuda.is_available()

    def timed(repeats: int) -> float:
        started = time.perf_counter()
        for _ in range(repeats):
            call()
        if on_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - started) / repeats

    first = timed(1)
    repeats = 10 if on_gpu else 1  # on a GPU the host runs ahead, as it does in training
    if on_gpu:
        timed(3)  # CUDA graphs are recorded in the second call
    times: list[float] = []
    while len(times) < 2 or (sum(times) * repeats < budget and len(times) < 200):
        times.append(timed(repeats))
    return Timing(statistics.median(times), first)


def _model(run: Run) -> FFNO:
    torch.manual_seed(0)
    return FFNO(run.data.dims, **run.model.model_dump(exclude={"kind"})).to(default_device())


def _trajectories(run: Run, samples: int, snapshots: int) -> Tensor:
    return torch.randn(samples, snapshots, 1, *run.data.grid, device=default_device())


def fast_step(run: Run, budget: float) -> Timing:
    """A step of the real trainer on full batches, with the run's precision, compile setting and frozen weights."""
    prepare_process(torch.get_num_threads())
    model, execution = _model(run), choose(run, default_device())
    freeze(model, run.trainable)
    training = run.training.model_copy(update={"iterations": 10_000, "stop_when_stalled": False})
    trainer = Trainer(model, _trajectories(run, training.batch_size, 2), training, 0, execution)
    timing = _time(trainer.step, budget)
    return timing._replace(mode=f"{execution.precision}, {'compiled' if trainer.gradients.compiled else 'eager'}")


def baseline_step(run: Run, budget: float, compiled: bool = False) -> Timing:
    model = _model(run)
    forward = torch.compile(reference_forward) if compiled else reference_forward
    return _usual_step(run, model, lambda u: forward(model, u), budget)


def neuraloperator_step(run: Run, budget: float) -> Timing:
    from neuralop.models import FNO

    # Its n_modes counts positive and negative wavenumbers together.
    modes = (2 * run.model.modes - 2,) * run.data.dims
    model = FNO(
        n_modes=modes, in_channels=1, out_channels=1, hidden_channels=run.model.width, n_layers=run.model.layers
    )
    return _usual_step(run, model.to(default_device()), model, budget)


def _usual_step(run: Run, model: torch.nn.Module, forward: Callable[[Tensor], Tensor], budget: float) -> Timing:
    inputs, targets = _trajectories(run, run.training.batch_size, 2).unbind(1)
    optimizer = torch.optim.AdamW(model.parameters(), run.training.learning_rate)
    schedule = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)

    def step() -> None:
        optimizer.zero_grad()
        loss = relative_error(forward(inputs), targets).mean()
        loss.backward()
        optimizer.step()
        schedule.step(loss.item())

    return _time(step, budget)


def evaluation(run: Run, budget: float, baseline: bool) -> Timing:
    """Seconds per validation trajectory for both errors, on as many trajectories as fill a batch."""
    count = max(1, run.training.batch_size // (run.data.snapshots - 1))
    model, trajectories = _model(run), _trajectories(run, count, run.data.snapshots)

    @torch.no_grad()
    def usual() -> None:
        for rollout in (1, run.rollout):
            windows = run.data.snapshots - rollout
            state = trajectories[:, :windows].flatten(0, 1)
            for step in range(1, rollout + 1):
                state = reference_forward(model, state)
                relative_error(state, trajectories[:, step : step + windows].flatten(0, 1)).sum().item()

    if baseline:
        timing = _time(usual, budget)
    else:
        prepare_process(torch.get_num_threads())
        predict = predictor(model, run.data.grid)
        timing = _time(lambda: error_sums(predict, trajectories, run.rollout), budget)
    return timing._replace(seconds=timing.seconds / count)


def matrix_rate(precision: str, budget: float) -> float:
    """GFLOP/s of a 128-to-256 linear layer, the product that dominates the model."""
    prepare_process(torch.get_num_threads())
    device = default_device()
    rows = 2**18 if device.type == "cuda" else 4096 * torch.get_num_threads()
    x, weight = (torch.randn(size, 128, device=device).to(DTYPES[precision]) for size in (rows, 256))
    return 2 * rows * 128 * 256 / _time(lambda: products.pointwise(x, weight), budget).seconds / 1e9
