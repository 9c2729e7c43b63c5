"""Training on plane waves, in Python and in a study. The truth comes from exact solutions."""

import dataclasses

import numpy as np
import pytest
import torch
from helpers import invoke, numbers, results, run_in_process, tiny

import prelowd_hpc as pl
from prelowd_hpc.architectures.ffno.plane_waves import was_trained_on_plane_waves
from prelowd_hpc.equations.problem import Problem
from prelowd_hpc.errors import InputError, StopRequested
from prelowd_hpc.experiments.stages.generate import trajectory
from prelowd_hpc.experiments.stages.run import execute
from prelowd_hpc.numerics.directions import direction_of_line
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.training.plane_waves import _resampled

SMALL = {"width": 16, "modes": 5, "layers": 2, "iterations": 300, "learning_rate": 1e-2, "batch_size": 32}
WAVES = ["source.directions=all", "source.resolution=16", "grid.sample_sizes=0,2", "grid.seeds=0"]
TIMES = np.arange(5).reshape(-1, 1)


def sound(count, dims, modes):
    """Standing waves of p_t = -div u, u_t = -grad p between walls on 12 cells per axis: (count, 5, p u v, *grid)."""
    rng, x = np.random.default_rng(dims), np.meshgrid(*[(np.arange(12) + 0.5) / 12] * dims, indexing="ij")
    values = np.zeros((count, 5, 3, *x[0].shape))
    for mode in modes:
        k = np.pi * np.array(mode)
        angle = (0.05 * np.linalg.norm(k) * TIMES + rng.uniform(0, 7, count)).T
        cos, sin = (np.multiply.outer(f(angle), np.ones(x[0].shape)) for f in (np.cos, np.sin))
        waves = [np.cos(one * along) for one, along in zip(k, x, strict=True)]
        values[:, :, 0] += cos * np.prod(waves, 0)
        for axis in range(dims):
            others = np.prod(waves[:axis] + waves[axis + 1 :], 0)
            values[:, :, 1 + axis] += sin * k[axis] / np.linalg.norm(k) * np.sin(k[axis] * x[axis]) * others
    return values.astype(np.float32)


def share_of_persistence(model, truth):
    state = truth[:, 0]
    for _ in range(truth.shape[1] - 1):
        state = model(state)
    return np.linalg.norm(state - truth[:, -1]) / np.linalg.norm(truth[:, 0] - truth[:, -1])


def test_lines_between_walls_teach_sound_in_a_basin(tmp_path):
    lines = sound(64, 1, [(1,), (2,), (3,)])[:, :, :2]
    read = {"axes": "ntcx", "boundaries": "wall", "vectors": [["u1"]]}
    model = pl.train(lines, dims=2, isotropic=True, **read, **SMALL)
    truth = sound(4, 2, [(1, 1), (2, 1), (0, 2)])
    assert share_of_persistence(model, truth) < 0.2
    assert model.held_out["error"] < 0.2 * model.held_out["persistence"]
    np.testing.assert_allclose(model(truth[:, 0] + 0.1)[:, 0].mean((1, 2)), 0.1, atol=1e-5)

    pl.save_model(model, tmp_path / "basin.safetensors")
    loaded = pl.load_model(tmp_path / "basin.safetensors")
    assert type(loaded) is pl.FFNO
    np.testing.assert_array_equal(loaded(truth[:, 0]), model(truth[:, 0]))

    # A sample that shows one mode must not make the model forget the others.
    read = {"axes": "ntcxy", "boundaries": "wall", "vectors": [["u1", "u2"]], "validation": 0}
    tuned = pl.train(sound(1, 2, [(1, 0)]), model=loaded, iterations=60, **read)
    assert was_trained_on_plane_waves(tuned)
    assert share_of_persistence(tuned, truth) < 0.25


def test_a_smooth_sample_does_not_teach_the_model_to_damp_short_waves():
    def decaying(wave_vectors, count):
        """Solutions of u_t = 0.001 laplace(u) - 0.3 u."""
        x = np.indices((12,) * len(wave_vectors[0])) / 12
        phases, runs = np.random.default_rng(0).uniform(0, 7, (len(wave_vectors), count)), 0
        for k, phase in zip(2 * np.pi * np.array(wave_vectors), phases, strict=True):
            starts = np.sin(np.add.outer(phase, np.tensordot(k, x, 1)))
            runs = runs + np.stack([starts * np.exp(-(0.001 * k @ k + 0.3) * time) for time in range(5)], 1)
        return runs[:, :, None]

    read = {"boundaries": "periodic", "validation": 0}
    model = pl.train(decaying([(1,), (2,), (3,), (4,)], 64), axes="ntcx", dims=2, isotropic=True, **read, **SMALL)
    tuned = pl.train(3 * decaying([(1, 0)], 1), model=model, axes="ntcxy", iterations=100, learning_rate=0.02, **read)
    short = decaying([(2, 2), (0, 3)], 4)[:, :2]
    assert share_of_persistence(tuned, short) < 0.06


def test_lines_solved_for_each_direction_teach_advection_in_3d():
    velocity, rng, s = np.array([0.03, -0.02, 0.01]), np.random.default_rng(0), np.arange(12) / 12
    directions = np.stack([direction_of_line(3, row) for row in range(256)])
    moved = s - (directions @ velocity)[:, None, None] * TIMES
    lines = sum(np.sin(2 * np.pi * k * (moved + rng.uniform(size=(256, 1, 1)))) for k in (1, 2, 3))
    model = pl.train(lines, axes="ntx", boundaries="periodic", dims=3, directions=directions, **SMALL)
    x = np.indices((12, 12, 12))[None] / 12 - (TIMES * velocity)[..., None, None, None]
    truth = sum(np.sin(2 * np.pi * np.tensordot(k, x, (0, 1))) for k in [(1, 1, 1), (1, -2, 0), (0, 1, 2)])
    assert share_of_persistence(model, truth[None, :, None]) < 0.2


def test_the_command_fits_lines_and_forecasts_a_plane(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("lines.npy", sound(10, 1, [(2,)])[:, :, 0])
    np.save("start.npy", sound(1, 2, [(2, 2)])[:, :, 0])
    fit = ["fit", "lines.npy", "--axes", "ntx", "--dims", 2, "--isotropic", "-o", "net.safetensors"]
    assert "are for --method ffno" in invoke(*fit, expect=2).output
    assert "ffno in 2D" in invoke(*fit, "--method", "ffno", "--set", "iterations=5").output
    invoke("predict", "net.safetensors", "start.npy", "--axes", "ntxy", "--steps", 3, "-o", "forecast.npy")
    assert np.load("forecast.npy").squeeze().shape == (4, 12, 12)


def test_advection_that_is_called_isotropic_is_warned_of(caplog):
    phases = np.random.default_rng(0).uniform(size=(20, 1, 1))
    lines = np.sin(2 * np.pi * (np.arange(12) / 12 - 0.05 * TIMES + phases))
    pl.train(lines, axes="ntx", boundaries="periodic", dims=2, isotropic=True, **SMALL | {"iterations": 30})
    assert "or the equation is not isotropic" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": 2}, "say so with --isotropic"),
        ({"isotropic": True}, "dims is None"),
        ({"dims": 4, "isotropic": True}, "2 or 3"),
        ({"dims": 2, "isotropic": True, "method": "fno"}, "Only a new FFNO"),
        ({"dims": 2, "directions": np.ones((6, 2))}, "rows of length 1"),
    ],
)
def test_what_cannot_be_plane_waves_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        pl.train(sound(6, 1, [(1,)])[:, :, 0], axes="ntx", **options)


@pytest.mark.parametrize("boundary", ["periodic", "wall", "fixed"])
def test_lines_are_resampled_exactly(boundary):
    def profile(points):
        x = (torch.arange(points) + 0.5) / points
        wave = {"periodic": (4 * torch.pi * x + 1).sin(), "wall": (3 * torch.pi * x).cos()}
        return wave.get(boundary, (3 * torch.pi * x).sin() + 1 + 2 * x).view(1, 1, 1, -1)

    line = Domain((boundary,), fixed_values=((0, "u", 1.0, 3.0),) if boundary == "fixed" else ())
    for points in (8, 28):
        torch.testing.assert_close(_resampled(profile(15), line, points), profile(points))


@pytest.mark.parametrize("pde", ["advection", "burgers", "reacting-flow"])
def test_a_line_solved_for_a_direction_is_a_plane_wave_of_the_2d_equation(tmp_path, pde):
    study = tiny(tmp_path, *WAVES, f"datasets={{pde: {pde}, coefficients: 0.05}}", "data.solver_dt=0.01")
    lines = next(run.waves.data for run in study.runs if run.waves)

    solve, n = lines.equation.load().solve, 16
    parameters = {**lines.parameters, "coefficient": 0.05}
    in_2d = Problem(Domain.plain(2, grid=(n, n)), parameters, 0.05, 3, 0.01, 3)
    # The wave along (1, 1) has a period of 1 / sqrt(2). On a line of period 1, each derivative takes that factor.
    scaled = parameters | ({} if pde == "advection" else {"coefficient": 0.1})
    on_a_line = dataclasses.replace(in_2d, domain=Domain.plain(1, grid=(n,)), parameters=scaled, direction=(1.0, 1.0))
    wave = solve(lambda axes: np.sin(2 * np.pi * np.add.outer(axes[0], axes[1] - 0.5 / n)), in_2d)
    line = solve(lambda axes: np.sin(2 * np.pi * axes[0]), on_a_line)
    np.testing.assert_allclose(wave[..., 0], line, atol=1e-9)
    along_x = dataclasses.replace(lines, plane_waves="isotropic")
    np.testing.assert_array_equal(trajectory(lines, 0), trajectory(along_x, 0))  # the first direction is that axis
    assert not np.allclose(trajectory(lines, 1)[-1], trajectory(along_x, 1)[-1], atol=1e-3)


def test_a_study_scores_the_model_zero_shot_and_fine_tunes_it(tmp_path):
    settings = [*WAVES, "grid.configs=C0,C1,C4,S0", "datasets={pde: advection, coefficients: 0.4}"]
    workspace = run_in_process(tiny(tmp_path / "study", *settings))
    runs = {(run.config.name, run.samples): run for run in workspace.runs}
    assert set(runs) == {("C0", 2), ("C1", 0), ("C1", 2), ("C4", 0), ("C4", 2), ("S0", 0)}
    assert runs["S0", 0].parent.domain.dims == 1
    source, unchanged, tuned = (
        pl.load_model(workspace.folder(run) / "model.safetensors")
        for run in (runs["C1", 0].parent, runs["C1", 0], runs["C4", 2])
    )
    assert source.domain.dims == 2
    torch.testing.assert_close(unchanged.state_dict(), source.state_dict(), rtol=0, atol=0)
    assert torch.equal(tuned.layers[0].fourier[0], source.layers[0].fourier[0])
    assert not torch.equal(tuned.layers[2].ff1.weight, source.layers[2].ff1.weight)
    assert results(workspace.root)[runs["C1", 0].id]["steps"] == 0
    peaks = [np.load(workspace.folder(runs[name, 2]) / "history.npz")["learning_rate"].max() for name in ("C0", "C1")]
    assert peaks == pytest.approx([0.02, 0.002])
    invoke("collate", workspace.root)
    assert ",C1,0," in (workspace.root / "tables" / "summary.csv").read_text()


def test_a_stopped_run_on_plane_waves_goes_on_exactly(tmp_path):
    settings = [*WAVES, "grid.configs=C1", "grid.sample_sizes=8", "training.select=true", "training.relative_noise=0.1"]
    whole, stopped = run_in_process(tiny(tmp_path / "whole", *settings)), tiny(tmp_path / "stopped", *settings)
    run_in_process(stopped, [task for task in stopped.tasks if task.stage == "generate"])
    for run in (stopped.runs[0].parent, stopped.runs[0]):
        with pytest.raises(StopRequested):
            execute(stopped, run, lambda share: share < 0.65)
        execute(stopped, run)
    assert numbers(stopped.root) == numbers(whole.root)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["source.directions=axis"], "no configuration here works without samples"),
        (["model.kind=resnet"], "only the FFNO trains on plane waves"),
        (["source.dims=2"], "needs a 1D source"),
        (["source.coefficient=0.1"], "the target's own equation"),
        (["datasets={pde: advection, coefficients: 0.4, isotropic: true}"], "advection is not isotropic"),
    ],
)
def test_a_study_that_cannot_have_plane_waves_is_refused(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        tiny(tmp_path, *WAVES, *settings)


def test_files_must_say_that_they_are_isotropic(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("lines.npy", sound(12, 1, [(1,), (2,)])[:, :, 0])
    np.save("basin.npy", sound(8, 2, [(1, 1), (0, 1)])[:, :, 0])
    files = "source: {path: lines.npy, axes: ntx}, target: {path: basin.npy, axes: ntxy}, boundaries: wall"
    settings = [*WAVES, "grid.configs=C1", "evaluation.rollout=2"]
    with pytest.raises(InputError, match="add `isotropic: true`"):
        tiny("out", *settings, f"datasets={{{files}}}")
    workspace = run_in_process(tiny("out", *settings, f"datasets={{{files}, isotropic: true}}"))
    assert all(run.id in results("out") for run in workspace.runs)
    assert was_trained_on_plane_waves(pl.load_model(workspace.folder(workspace.runs[-1]) / "model.safetensors"))
