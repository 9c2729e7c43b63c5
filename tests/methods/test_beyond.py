"""Splitting, the baselines, the one-cycle recipe, 3D, own configurations and sweeps."""

import contextlib
import itertools
import json
from functools import partial

import numpy as np
import pytest
import torch
from helpers import TINY, folder_of, gradients_of, invoke, numbers, results, run_in_process, tiny, waves
from made_up import unpadded
from scipy import ndimage, special

import prelowd_hpc as pl
from prelowd_hpc.architectures.ffno.reference import reference_forward
from prelowd_hpc.architectures.fno import FNO
from prelowd_hpc.errors import InputError, StopRequested
from prelowd_hpc.evaluation.errors import relative_error
from prelowd_hpc.experiments.stages.run import execute
from prelowd_hpc.methods.multipliers import Multipliers, fitted
from prelowd_hpc.methods.split import Correction, Split
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.training.gradients import _piece_loss
from prelowd_hpc.training.schedule import OneCycle
from prelowd_hpc.training.settings import Training


def split(dims, scale="none", average=True, correction=0, channels=1):
    torch.manual_seed(0)
    line = pl.FFNO(1, width=4, modes=3, layers=2, channels=channels, scale=scale)
    return Split(Domain.plain(dims, channels), line, average, correction).double()


def fno(dims, channels, scale="none"):
    model = FNO(Domain.plain(dims, channels), width=4, modes=3, layers=2)
    model.set_units(scale, "state")
    return model.double()


def fit_multipliers(u):
    return fitted(Multipliers(Domain.plain(u.ndim - 3, u.shape[2], u.shape[3:])), u)


@pytest.mark.parametrize("grid", [(6, 7), (4, 5, 6)])
@pytest.mark.parametrize("average", [False, True])
def test_a_split_model_is_the_1d_model_on_every_line_and_its_correction_starts_at_zero(grid, average):
    model, u = split(len(grid), average=average, correction=3, channels=2), torch.randn(2, 2, *grid).double()

    def sweep(order):
        v = u.clone()
        for axis in order:
            for index in itertools.product(*[[slice(None)] if a == axis else range(n) for a, n in enumerate(grid)]):
                v[(..., *index)] = reference_forward(model.line, v[(..., *index)])
        return v

    order = range(len(grid))
    torch.testing.assert_close(model(u), (sweep(order) + sweep(order[::-1])) / 2 if average else sweep(order))


@pytest.mark.parametrize("grid", [(6, 7), (4, 5, 6)])
def test_the_correction_follows_its_formula(grid):
    torch.manual_seed(0)
    model = Correction(Domain.plain(len(grid)), width=3).double()
    torch.nn.init.normal_(model.readout.weight)
    u, change, gap = torch.randn(3, 1, 1, *grid).double()
    size = np.sqrt(np.mean(change.numpy() ** 2))
    z = np.concatenate([u[0], change[0] / size, gap[0] / size])
    for layer in model.layers:
        kernels = layer.weight.detach().numpy()
        z = np.array([sum(map(partial(ndimage.correlate, mode="wrap"), z, row)) for row in kernels])
        z = z * special.ndtr(z)
    expected = size * np.tensordot(model.readout.weight.detach().flatten(), z, 1)
    np.testing.assert_allclose(model(u, change, gap).detach()[0, 0], expected)


def test_rms_scaling_makes_a_model_homogeneous_and_copes_with_lines_of_zeros():
    model, u = split(2, "rms", correction=3), torch.randn(2, 1, 6, 6).double()
    torch.nn.init.normal_(model.correction.readout.weight)
    u[:, :, 2] = 0
    torch.testing.assert_close(model(1e4 * u), 1e4 * model(u))
    model(u).square().sum().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize("grid", [(9,), (8, 7), (6, 5, 7)])
def test_the_plain_fno_follows_its_formula(grid):
    model, u = (
        fno(len(grid), 2),
        torch.randn(3, 2, *grid).double(),
    )
    w, axes = {name: value.numpy() for name, value in model.state_dict().items()}, tuple(range(1, len(grid) + 1))
    z = np.moveaxis(u.numpy(), 1, -1) @ w["lift.weight"].T + w["lift.bias"]
    for i in range(2):
        spectrum, r = np.fft.rfftn(z, axes=axes), w[f"layers.{i}.fourier"] @ [1, 1j]
        mixed = np.zeros_like(spectrum)
        for number, k in enumerate(itertools.product(*[range(-2, 3)] * (len(grid) - 1), range(3))):
            mixed[(slice(None), *k)] = spectrum[(slice(None), *k)] @ r[:, :, number]
        z = np.maximum(
            0,
            z @ w[f"layers.{i}.pointwise.weight"].T
            + w[f"layers.{i}.pointwise.bias"]
            + np.fft.irfftn(mixed, grid, axes),
        )
    np.testing.assert_allclose(
        model(u).detach(), np.moveaxis(z @ w["readout.weight"].T + w["readout.bias"], -1, 1), atol=1e-12
    )


@pytest.mark.parametrize("kind", ["split", "fno"])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_trainers_gradients_are_autograds(kind, compiled, monkeypatch):
    traced = torch.compile(_piece_loss, fullgraph=True, backend="eager")  # one graph, without the time of a C++ build
    monkeypatch.setattr("prelowd_hpc.training.gradients._compiled_loss", lambda graphs: traced)
    model = split(2, "rms", correction=3) if kind == "split" else fno(2, 1, "rms")
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    u, target = torch.randn(2, 4, 1, 6, 7).double()
    expected = torch.autograd.grad(relative_error(model(u), target).mean(), list(model.parameters()))
    gradients_of(model, u, target, 2, compiled)
    torch.testing.assert_close([weight.grad for weight in model.parameters()], list(expected))


def test_least_squares_recovers_a_linear_step_that_couples_channels():
    def step(u):
        return torch.stack([u[:, 0].roll(1, -1) + 0.1 * u[:, 1], 0.8 * u[:, 1].roll(2, -2)], 1)

    states = [torch.randn(3, 2, 6, 7, generator=torch.manual_seed(0))]
    for _ in range(3):
        states.append(step(states[-1]))
    u = torch.randn(2, 2, 6, 7)
    torch.testing.assert_close(fit_multipliers(torch.stack(states, 1))(u), step(u), atol=1e-5, rtol=0)


def test_least_squares_leaves_modes_that_it_never_saw_unchanged():
    model, unseen = (
        fit_multipliers(torch.from_numpy(waves(3, 5, (16,)))),
        torch.sin(torch.arange(16) * torch.pi * 5 / 8)[None, None],
    )
    torch.testing.assert_close(model(unseen), unseen, atol=1e-3, rtol=0)


@pytest.mark.parametrize("steps", [10, 333])
def test_one_cycle_has_pytorchs_rates(steps):
    ours = OneCycle(Training(iterations=steps, learning_rate=3e-3), torch.device("cpu"))
    optimizer = torch.optim.SGD([torch.zeros(1)])
    theirs = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=steps, cycle_momentum=False)
    for step in range(1, steps + 1):
        assert ours.rate.item() == pytest.approx(optimizer.param_groups[0]["lr"], rel=1e-9)
        optimizer.step()
        theirs.step()
        ours.update(torch.zeros(step))


RECIPE = [
    "grid={configs: [C0, S0, S1, LS], seeds: 0, sample_sizes: [2, 4]}",
    "source={initial: lines, resolution: 12, samples: 100}",
    "model={scale: rms, modes: 7, width: 8, layers: 2}",
    "training={schedule: one-cycle, learning_rate: 0.002}",
    "pretraining={iterations: 400, batch_size: 32, learning_rate: 0.01}",
    "split.correction_width=4",
]


def test_a_split_study_beats_c0_with_no_samples_and_its_models_load_and_resume(tmp_path):
    workspace = run_in_process(tiny(tmp_path / "a", *RECIPE))
    frame = pl.collate(workspace.root).query("rollout == 1").set_index(["config", "samples"])
    errors = frame["error_percent"]
    assert list(errors.index) == [("C0", 2), ("C0", 4), ("LS", 2), ("LS", 4), ("S0", 0), ("S1", 2), ("S1", 4)]
    assert errors["S0", 0] < frame["no_change_percent"].iloc[0] / 3 < errors["C0", 4]
    assert errors["LS", 4] < 0.01
    source = pl.load_model(folder_of(workspace.root, "pretrain") / "model.safetensors")
    tuned = pl.load_model(folder_of(workspace.root, "S1-n4") / "model.safetensors")
    torch.testing.assert_close(tuned.line.state_dict(), source.state_dict(), rtol=0, atol=0)
    assert tuned.correction.readout.weight.any()
    for name in ("S0", "LS-n4"):
        u = torch.randn(1, 1, 12, 12)
        assert pl.load_model(folder_of(workspace.root, name) / "model.safetensors")(u).shape == u.shape

    before = numbers(workspace.root)
    for path in workspace.folder(workspace.tasks[-1]).iterdir():
        path.unlink()
    with contextlib.suppress(StopRequested):
        execute(workspace, workspace.tasks[-1], lambda share: share < 0.4)
    assert numbers(run_in_process(workspace).root) == before
    invoke("report", workspace.root)


def test_a_3d_target_starts_from_1d_or_2d_sources_of_another_coefficient(tmp_path):
    settings = "target={dims: 3, resolution: 8}", "source={resolution: 8, coefficient: 0.002}", "sweep.source.dims=1,2"
    workspace = run_in_process(tiny(tmp_path, *settings, "training.iterations=2", "grid.seeds=0"))
    assert [task.id.rpartition("-")[0] for task in workspace.tasks[:3]] == [
        "diffusion-0.002-1d",
        "diffusion-0.002-2d",
        "diffusion-0.004-3d",
    ]
    frame = pl.collate(tmp_path).query("rollout == 1")
    assert frame[["config", "source.dims"]].to_numpy().tolist() == [["C0", 1], ["C1", 1], ["C0", 2], ["C1", 2]]
    assert frame["id"].nunique() == frame["error_percent"].nunique() == 3  # C0 has no source, and runs once


def test_a_sweep_is_a_column_whose_runs_are_those_of_set(finished):
    sweep = "sweep={model.kind: [FNO, ffno], training: {learning_rate: [0.02, 1e-2]}}"
    before = results(finished)
    workspace = run_in_process(tiny(finished, sweep, "grid.seeds=0"))
    assert len(results(finished)) == len(before) + 4
    alone = tiny(finished, "training.learning_rate=0.01", "pretraining.learning_rate=0.02", "grid.seeds=0")
    assert {task.id for task in alone.tasks} < {task.id for task in workspace.tasks}
    table = unpadded(invoke("collate", finished, "--format", "markdown").stdout)
    assert "| model.kind | training.learning_rate | rollout | samples | C0 | C1 | persistence |" in table
    assert table.count("| fno | 0.01 |") == 2
    plan = invoke("plan", finished / "study.yaml", "--only", "model.kind=fno", "--json")
    assert json.loads(plan.stdout)["tasks"] == {"generate": 1, "pretrain": 0, "finetune": 2}
    assert "Only C0 can run where model.kind is fno" in plan.stderr


def test_an_own_configuration_trains_exactly_its_groups(pretrained):
    run_in_process(
        tiny(pretrained, "configurations={mid: [middle.ff], ends: []}", "grid={configs: [mid, ends], seeds: 0}")
    )
    source = pl.load_model(folder_of(pretrained, "pretrain-s0") / "model.safetensors").state_dict()
    for config, prefixes in (("mid", ("lift", "readout", "layers.1.ff")), ("ends", ("lift", "readout"))):
        for name, weight in pl.load_model(folder_of(pretrained, config) / "model.safetensors").state_dict().items():
            assert torch.equal(weight, source[name]) != name.startswith(prefixes)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["model.scale=rms", "datasets={pde: Allen_Cahn, coefficients: 0.001}"], "only for linear equations"),
        (["grid.configs=S0", "source.dims=2"], "split a 1D model"),
        (["grid.configs=S1", "split.correction_width=0"], "nothing to train"),
        (["grid.configs=C1", "model.kind=fno"], "only C0, LS, R0 and R1 can run"),
        (["source={initial: lines, dims: 2}"], "needs a 1D source"),
        (["source.coefficient=-1"], "above 0"),
        (["sweep.model.modes=3,40"], "^--set sweep.model.modes=3,40: model.modes is 40"),
        (["sweep.model.widht=3"], "Did you mean 'model.width'"),
        (["sweep.training.learning_rate=[0.1, -1]"], "greater than 0"),
        (["sweep.training.learning_rate=0,001"], "with a point"),
        (["configurations.c1=[last.ff]"], "is taken"),
        (["configurations.mine=[last.f]"], "Did you mean 'last.ff'"),
        (["datasets=[{pde: burger, coefficients: 1}]"], "Did you mean 'burgers'"),
    ],
)
def test_settings_that_cannot_work_are_refused(overrides, words):
    with pytest.raises(InputError, match=words):
        pl.load_study(TINY, overrides)
