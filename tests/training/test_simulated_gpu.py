"""Whole runs on a simulated GPU: no tensor is left on the wrong device, and the numbers are the CPU's."""

import contextlib

import pytest
import torch
from helpers import results, run_in_process, tiny
from simulated_gpu import simulated_gpu

from prelowd_hpc.errors import StopRequested
from prelowd_hpc.experiments.stages.run import execute

EAGER = ["training.compile=false", "training.iterations=10", "grid.seeds=0"]


def errors(root):
    return {name: result["errors"]["1"]["error_percent"] for name, result in results(root).items()}


def test_the_simulation_refuses_what_cuda_refuses():
    with simulated_gpu():
        there = torch.ones(3, device="cuda") * torch.tensor(2.0)
        assert (there.is_cuda, there.cpu().numpy().sum()) == (True, 6)
        with pytest.raises(RuntimeError, match="same device"):
            there[torch.tensor([0, 1, 2])] + torch.ones(3)
        with pytest.raises(TypeError, match="numpy"):
            there.numpy()


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        ["training={unroll: 2, noise: 0.01, loss: channels, clip: 1}", "model={scale: channels, predicts: change}"],
        ["model.kind=fno", "training.schedule=one-cycle"],
        ["model.kind=attention"],
        ["grid.configs=[S0, S1, LS]"],
        ["grid.configs=[C1, S1]", "datasets={pde: shallow_water}", "model.modes=3"],
        ["grid.configs=[R0, R1]", "rate={effort: 0.02, substeps: 1}"],
    ],
    ids=" ".join,
)
def test_a_study_runs_on_the_device_and_survives_an_interruption(settings):
    workspace = tiny("gpu", *EAGER, *settings)
    with simulated_gpu():
        run_in_process(workspace, workspace.tasks[:-1])
        with contextlib.suppress(StopRequested):
            execute(workspace, workspace.tasks[-1], lambda share: share < 0.3)
        run_in_process(workspace)
    assert {result["device"] for result in results("gpu").values()} == {"cuda"}
    run_in_process(tiny("cpu", *EAGER, *settings))
    assert errors("gpu") == pytest.approx(errors("cpu"), rel=0.05, abs=0.05)
