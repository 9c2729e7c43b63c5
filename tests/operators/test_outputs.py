"""What leaves the package: exported programs, and curves for TensorBoard."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import TINY, invoke, run_in_process, tiny
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import prelowd_hpc as pl

ELSEWHERE = """
import sys
sys.modules["prelowd_hpc"] = None
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

step, u = torch.export.load("step.pt2").module(), torch.load("u.pt")
torch.save(step(u).detach(), "next.pt")

class NothingOnTheCPU(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        assert all(one.is_meta for one in tree_leaves([args, result]) if isinstance(one, torch.Tensor)), function
        return result

step, u = step.to("meta"), u.to("meta")
with NothingOnTheCPU():
    assert step(u).shape == u.shape
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        ["grid.configs=C1", "model={predicts: change, scale: channels}"],
        ["grid.configs=C0", "model={kind: fno, modes: 3}"],
        ["grid.configs=C0", "datasets={pde: diffusion, coefficients: 0.004, boundaries: [wall, fixed]}"],
        ["grid.configs=R0", "datasets={pde: burgers, coefficients: 0.05}", "rate={effort: 0.05, substeps: 2}"],
    ],
)
def test_an_exported_model_runs_without_this_package_on_any_batch_and_device(settings):
    workspace = run_in_process(tiny("w", "grid.seeds=0", *settings))
    path = workspace.folder(workspace.runs[0]) / "model.safetensors"
    assert "(batch, 1, 12, 16)" in invoke("export", path, "--grid", "12,16", "-o", "step.pt2").stdout
    torch.save(u := 0.1 * torch.randn(5, 1, 12, 16), "u.pt")
    subprocess.run([sys.executable, "-c", ELSEWHERE], check=True)
    torch.testing.assert_close(torch.load("next.pt"), pl.load_model(path)(u), atol=1e-5, rtol=1e-4)


def test_export_explains_a_grid_that_does_not_fit(finished):
    path = next(finished.glob("tasks/*C1*/model.safetensors"))
    assert "The model is 2D" in invoke("export", path, "--grid", "8,8,8", "-o", "a.pt2", expect=2).stderr
    assert "at least 8 points" in invoke("export", path, "--grid", "4", "-o", "a.pt2", expect=2).stderr
    assert "GB of memory" in invoke("export", path, "--grid", "200000,200000", "-o", "a.pt2", expect=2).stderr


def test_tensorboard_gets_the_loss_the_rate_and_the_held_out_error_and_changes_no_id():
    settings = ["grid={configs: C0, seeds: 0}", "training={iterations: 30, patience: 100}"]
    workspace = run_in_process(tiny("w", "tensorboard=true", *settings))
    folder = workspace.folder(tiny("w", *settings).runs[0])
    board, history = EventAccumulator(str(folder / "tensorboard")).Reload(), np.load(folder / "history.npz")
    for tag, name in (("loss", "loss"), ("learning rate", "learning_rate"), ("held-out error", "validation")):
        np.testing.assert_allclose([event.value for event in board.Scalars(tag)], history[name])
    assert [event.step for event in board.Scalars("held-out error")] == [10, 20, 30]


def test_without_tensorboard_the_extra_is_named_before_anything_runs(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert "prelowd-hpc[tensorboard]" in invoke("run", TINY, "--set", "tensorboard=true", expect=2).stderr
