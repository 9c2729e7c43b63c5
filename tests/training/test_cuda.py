"""Run by `make gpu`."""

import contextlib

import pytest
import torch
from helpers import TINY, papers_training, prelowd, results, run_in_process, tiny
from torch._dynamo.utils import counters

import prelowd_hpc as pl
from prelowd_hpc.architectures.ffno.reference import reference_forward
from prelowd_hpc.errors import StopRequested
from prelowd_hpc.evaluation.errors import relative_error
from prelowd_hpc.experiments.stages.run import execute
from prelowd_hpc.training.execution import Execution
from prelowd_hpc.training.gradients import Gradients
from prelowd_hpc.training.losses import Objective
from prelowd_hpc.training.stack import stacked_losses
from prelowd_hpc.training.trainer import Trainer

pytestmark = pytest.mark.cuda
CUDA = torch.device("cuda")


def errors(root):
    return {name: result["errors"]["1"]["error_percent"] for name, result in results(root).items()}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("fp16", 0.05), ("bf16", 0.2)])
def test_gradients_in_pieces_match_the_fft_formula(compiled, precision, tolerance):
    torch.manual_seed(0)
    model, u = pl.FFNO(2, width=32).to(CUDA), torch.randn(8, 1, 32, 33, device=CUDA)
    expected = torch.autograd.grad(
        1024 * relative_error(reference_forward(model, u), u).mean(), list(model.parameters())
    )
    gradients = Gradients(model, u.shape[2:], 4, Execution(CUDA, precision, compiled, False), Objective())
    for _ in range(4):  # warm-up, recording and replay of the CUDA graph
        gradients(u, u[:, None], lambda loss: 1024 * loss)
        for weight, gradient in zip(model.parameters(), expected, strict=True):
            assert (weight.grad - gradient).norm() <= tolerance * gradient.norm()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_steps_do_not_wait_for_the_gpu(precision):
    u = torch.randn(4, 21, 1, 32, 32, device=CUDA)
    trainer = Trainer(
        pl.FFNO(2, width=32).to(CUDA), u, papers_training(batch_size=16), 0, Execution(CUDA, precision, True, False)
    )
    for _ in range(5):
        trainer.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(10):
            trainer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.losses[14] < trainer.losses[0]


@pytest.mark.parametrize("runs", [1, 3])
def test_a_cuda_graph_is_recorded_once_and_then_replayed(runs):
    from torch._inductor.cudagraph_trees import get_manager

    u, execution = torch.randn(4, 21, 1, 32, 32, device=CUDA), Execution(CUDA, "fp16", True, False)
    trainers = [
        Trainer(pl.FFNO(2, width=32).to(CUDA), u, papers_training(batch_size=16), seed, execution)
        for seed in range(runs)
    ]
    counters.clear()
    recorded, ballast = [], []
    for _ in range(10):
        ballast.append(torch.empty(2**16, device=CUDA))  # so that a step's new tensors change their addresses
        batches = [one.next_batch() for one in trainers]
        losses = stacked_losses(trainers, batches) if runs > 1 else [trainers[0].loss_of(*batches[0])]
        for one, loss in zip(trainers, losses, strict=True):
            one.update(loss)
        counter = get_manager(torch.cuda.current_device(), False).graph_counter
        recorded.append(next(counter) - len(recorded))  # reading the counter advances it
    assert len(set(recorded[4:])) == 1
    assert not counters["inductor"]["cudagraph_skips"]
    assert all(one.losses[9] < one.losses[0] for one in trainers)


def test_an_interrupted_run_gives_the_cpus_errors(pretrained, undisturbed):
    workspace = tiny(pretrained)
    with contextlib.suppress(StopRequested):
        execute(workspace, workspace.tasks[-1], lambda share: share < 0.5)
    run_in_process(workspace)
    assert results(pretrained)[workspace.tasks[-1].id]["device"] == "cuda"
    assert errors(pretrained) == pytest.approx(errors(undisturbed), rel=0.02)


def test_two_runs_share_a_card_with_auto_settings():
    prelowd("run", TINY, "--workers", 2, "--set", "training.precision=auto")
    assert {(result["device"], result["compile"]) for result in results("runs/tiny").values()} == {("cuda", "compiled")}
