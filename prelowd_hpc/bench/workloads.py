"""What the benchmark times: steps, evaluations and matrix products. Each is meant for a process of its own."""

from collections.abc import Callable

import torch
from torch import Tensor

from prelowd_hpc.bench.race import Workload
from prelowd_hpc.models import products
from prelowd_hpc.models.ffno import FFNO
from prelowd_hpc.models.reference import reference_forward
from prelowd_hpc.models.transfer import freeze
from prelowd_hpc.study.tasks import Run
from prelowd_hpc.training.evaluation import error_sums, predictor
from prelowd_hpc.training.execution import DTYPES, choose
from prelowd_hpc.training.gradients import relative_error
from prelowd_hpc.training.machine import default_device, prepare_process
from prelowd_hpc.training.trainer import Trainer


def _model(run: Run) -> FFNO:
    torch.manual_seed(0)
    return FFNO(run.data.dims, **run.model.model_dump(exclude={"kind"})).to(default_device())


def _trajectories(run: Run, samples: int, snapshots: int) -> Tensor:
    return torch.randn(samples, snapshots, 1, *run.data.grid, device=default_device())


def fast_step(run: Run) -> Workload:
    """A step of the real trainer on full batches, with the run's precision, compile setting and frozen weights."""
    prepare_process(torch.get_num_threads())
    model, execution = _model(run), choose(run, default_device())
    freeze(model, run.trainable)
    training = run.training.model_copy(update={"iterations": 10_000, "stop_when_stalled": False})
    trainer = Trainer(model, _trajectories(run, training.batch_size, 2), training, 0, execution)
    return Workload(
        trainer.step, mode=lambda: f"{execution.precision}, {'compiled' if trainer.gradients.compiled else 'eager'}"
    )


def baseline_step(run: Run, compiled: bool = False) -> Workload:
    model = _model(run)
    forward = torch.compile(reference_forward) if compiled else reference_forward
    return _usual_step(run, model, lambda u: forward(model, u))


def neuraloperator_step(run: Run) -> Workload:
    from neuralop.models import FNO

    # Its n_modes counts positive and negative wavenumbers together.
    modes = (2 * run.model.modes - 2,) * run.data.dims
    model = FNO(
        n_modes=modes, in_channels=1, out_channels=1, hidden_channels=run.model.width, n_layers=run.model.layers
    )
    return _usual_step(run, model.to(default_device()), model)


def _usual_step(run: Run, model: torch.nn.Module, forward: Callable[[Tensor], Tensor]) -> Workload:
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


def evaluation(run: Run, baseline: bool) -> Workload:
    """Both errors, on as many trajectories as fill a batch. Its unit is a trajectory."""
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
        return Workload(usual, count)
    prepare_process(torch.get_num_threads())
    predict = predictor(model, run.data.grid)
    return Workload(lambda: error_sums(predict, trajectories, run.rollout), count)


def matrix_product(precision: str) -> Workload:
    """A 128-to-256 linear layer, the product that dominates the model. Its unit is a GFLOP."""
    prepare_process(torch.get_num_threads())
    device = default_device()
    rows = 2**18 if device.type == "cuda" else 4096 * torch.get_num_threads()
    x, weight = (torch.randn(size, 128, device=device).to(DTYPES[precision]) for size in (rows, 256))
    return Workload(lambda: products.pointwise(x, weight), 2 * rows * 128 * 256 / 1e9)
