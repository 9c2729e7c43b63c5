"""R0 and R1. The data comes from formulas and from finite differences written here, not from the product's solvers."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from helpers import REPOSITORY, invoke, numbers, prelowd, results, run_in_process, site, waves
from scipy.integrate import solve_ivp

import prelowd_hpc as pl
from prelowd_hpc.errors import StopRequested
from prelowd_hpc.experiments.stages.run import execute
from prelowd_hpc.experiments.workspace import Workspace

STAGES = ("generate", "train", "collate")
QUICK = {"rate": {"effort": 0.2, "width": 0, "cross_width": 0}, "evaluation": {"rollout": 8, "metrics": ["nrmse"]}}


def fields(count, grid, seed, parity=None):
    """Smooth and at most 1. With `parity`, one per axis, they are even or odd at the ends."""
    rng, total = np.random.default_rng(seed), 0
    centres = np.meshgrid(*[(np.arange(n) + 0.5) / n for n in grid], indexing="ij")
    shape = (count, *[1] * len(grid))
    for mode in np.ndindex(*[4] * len(grid)):
        product = rng.normal(size=shape) / (1 + sum(mode))
        for axis, (x, k) in enumerate(zip(centres, mode, strict=True)):
            if parity:
                product = product * (np.cos if parity[axis] > 0 else np.sin)(np.pi * k * x)
            else:
                product = product * np.cos(2 * np.pi * k * x + rng.uniform(0, 7, shape))
        total = total + product
    return total / np.abs(total).reshape(count, -1).max(1).reshape(shape)


def solved(rate, start, dt=1.0, steps=8):
    times = dt * np.arange(steps + 1)
    flat = lambda t, y: rate(y.reshape(start.shape)).ravel()  # noqa: E731
    found = solve_ivp(flat, times[[0, -1]], start.ravel(), t_eval=times, rtol=1e-8, atol=1e-10).y
    return np.moveaxis(found.reshape(*start.shape, -1), -1, 1)


def neighbours(u, axis, sign=None, ends=(0, 0)):
    """To the left and to the right. `sign` mirrors the field about `ends`; without it the axis is periodic."""
    v = np.moveaxis(u, axis, 0)
    low, high = (v[-1], v[0]) if sign is None else (e + sign * (x - e) for e, x in zip(ends, v[[0, -1]], strict=True))
    padded = np.concatenate([low[None], v, high[None]])
    return np.moveaxis(padded[:-2], 0, axis), np.moveaxis(padded[2:], 0, axis)


def slope(u, axis, sign=None):
    left, right = neighbours(u, axis, sign)
    return (right - left) / 2


def curvature(u, axis, *edge):
    return sum(neighbours(u, axis, *edge)) - 2 * u


def axes_of(u):
    return range(2, u.ndim)


def spectral(symbol, start, dt=1.0, steps=8, spacing=1.0):
    """The exact solution of a linear equation, whose symbol takes a wavenumber per axis."""
    grid, axes = start.shape[2:], tuple(axes_of(start))
    each = zip(grid, np.broadcast_to(spacing, len(grid)), strict=True)
    k = np.meshgrid(*[2 * np.pi * np.fft.fftfreq(n, h) for n, h in each], indexing="ij")
    modes = np.fft.fftn(start, axes=axes)
    return np.stack([np.fft.ifftn(modes * np.exp(n * dt * symbol(*k)), axes=axes).real for n in range(steps + 1)], 1)


def study(files, dataset=(), configs=("R0",), **sections):
    """The workspace of a study on these arrays. The first target trajectory is for validation."""
    for name, values in files.items():
        np.save(f"{name}.npy", values.astype(np.float32))
    entry = {role: f"{role}.npy" for role in ("source", "target") if role in files} | {"name": "own", "validation": 1}
    grid = {"configs": list(configs), "seeds": 0, "sample_sizes": 2}
    Path("own.yaml").write_text(yaml.safe_dump({"datasets": [entry | dict(dataset)], "grid": grid} | QUICK | sections))
    return Workspace(pl.load_study("own.yaml"), "own")


def last_errors(workspace):
    """By configuration, the worst field's error at the last step over that of no change."""
    found = {}
    for result in results(run_in_process(workspace).root).values():
        if result["config"]:
            nrmse = result["errors"]["8"]["metrics"]["nrmse"]
            found[result["config"]] = (np.array(nrmse["model"]) / nrmse["no_change"])[:, -1].max()
    return found


def learned(root):
    (path,) = Path(root).glob("tasks/*/learned.json")
    return json.loads(path.read_text())


def model_of(config):
    (path,) = Path("own").glob(f"tasks/*-{config}-*/model.safetensors")
    return path


def carried_and_reacting(u):
    return sum(0.05 * curvature(u, a) - 0.4 * slope(u, a) for a in axes_of(u)) + 0.2 * (u - u**3)


@pytest.fixture
def reacting():
    return {
        role: solved(carried_and_reacting, fields(count, grid, count)[:, None])
        for role, count, grid in (("source", 40, [16]), ("target", 1, [16, 16]))
    }


def test_a_moving_reacting_scalar_needs_no_target_sample_and_shows_what_was_learned(reacting):
    workspace = study(reacting)
    assert last_errors(workspace)["R0"] < 2e-3
    reaction, speed, diffusivity = learned("own")["panels"]
    u, k = np.array(reaction["at"]), np.array(speed["at"])
    np.testing.assert_allclose(reaction["model"][0], 0.2 * (u - u**3), atol=1e-4)
    np.testing.assert_allclose(speed["model"][0], 0.4 * np.sin(k) / k, rtol=2e-3)
    np.testing.assert_allclose(diffusivity["model"][0], 0.05 * (2 - 2 * np.cos(k)) / k**2, rtol=5e-3)

    assert "R0 explains 99.9" in invoke("collate", "own").stderr
    invoke("report", "own")
    assert "The learned right-hand side" in Path("own/report/index.html").read_text()
    assert "u_t = 0.2 u - 0.2 u^3 - 0.4 u_x + 0.05 u_xx" in Path("own/report/index.html").read_text()
    assert Path("own/report/learned-1.png").exists()
    best = invoke("best", "own").stdout.strip()
    invoke("predict", best, "target.npy", "--steps", 8, "-o", "out.npy")
    np.testing.assert_allclose(np.load("out.npy"), reacting["target"], atol=2e-3)

    model, u = pl.load_model(best), torch.from_numpy(reacting["target"][0, :3]).float()
    pl.save_model(model, "again.safetensors")
    assert torch.equal(pl.load_model("again.safetensors")(u), model(u))
    exported = torch.export.export(model, (u,), dynamic_shapes=({0: torch.export.Dim("batch")},)).module()
    torch.testing.assert_close(exported(u[:2]), model(u[:2]))


def test_a_fit_that_is_stopped_gives_the_same_numbers_when_it_is_run_again(reacting):
    undisturbed = numbers(run_in_process(study(reacting)).root)
    workspace = Workspace(pl.load_study("own.yaml"), "stopped")
    run_in_process(workspace, [task for task in workspace.tasks if task.stage == "generate"])
    with pytest.raises(StopRequested):
        execute(workspace, workspace.runs[0].parent, lambda share: share < 0.1)
    run_in_process(workspace)
    assert numbers("stopped") == undisturbed


def test_a_vector_in_a_box_is_swapped_from_axis_to_axis_and_its_mass_is_conserved():
    def sound(u):
        p, change = u[:, :1], np.zeros_like(u)
        for a in axes_of(u):
            normal = u[:, a - 1 : a]
            change[:, :1] -= 0.5 * slope(normal * (1 + 0.3 * p), a, -1)
            change[:, a - 1 : a] -= 0.5 * slope(p, a, 1)
        change[:, 1:] -= 0.05 * u[:, 1:]
        return change

    def start(count, grid):
        signs = [[1 - 2 * (a == c - 1) for a in range(len(grid))] for c in range(len(grid) + 1)]
        return np.stack([fields(count, grid, c, parity) for c, parity in enumerate(signs)], 1)

    files = {"source": solved(sound, start(40, [12])), "target": solved(sound, start(1, [12, 10, 8]))}
    dataset = {"channels": ["p", "u", "v", "w"], "vectors": [["u", "v", "w"]], "boundaries": "wall"}
    assert last_errors(study(files, dataset))["R0"] < 5e-3
    assert "p_t = -0.5 u_x - 0.15 (p u)_x" in learned("own")["equation"]
    u = torch.from_numpy(files["target"][:, 0]).float()
    assert pl.load_model(model_of("R0"))(u)[:, 0].mean().item() == pytest.approx(u[:, 0].mean().item(), abs=1e-6)


WATER = {"channels": ["h", "hu", "hv"], "vectors": [["hu", "hv"]]}


def water(u):
    """Viscous shallow water."""
    change = np.zeros_like(u)
    for a in axes_of(u):
        flux = u * u[:, a - 1 : a] / u[:, :1]
        flux[:, a - 1] += u[:, 0] ** 2 / 2
        change += 0.1 * curvature(u, a) - 0.5 * slope(flux, a)
    return change


def water_at_rest(count, grid, cross_flow=0.0):
    h = 1 + 0.5 * fields(count, grid, 1)
    return np.stack([h, 0 * h, cross_flow * fields(count, grid, 2)], 1)


@pytest.mark.parametrize("cross_flow", [0, 1e-4])
def test_isotropy_says_how_the_flow_carries_a_component_that_the_lines_hardly_vary(cross_flow):
    lines, plane = solved(water, water_at_rest(40, [16], cross_flow)), solved(water, water_at_rest(1, [16, 16]))
    assert last_errors(study({"source": lines, "target": plane}, WATER))["R0"] < 1e-3
    assert "Left out, as they hardly vary in the data: hv." in learned("own")["equation"]


def test_a_rotation_is_not_cancelled_by_swapping_components():
    def turning(u):
        return 0.2 * np.stack([u[:, 1], -u[:, 0]], 1) + sum(0.1 * curvature(u, a) for a in axes_of(u))

    def start(count, grid):
        return np.stack([fields(count, grid, seed) for seed in range(2)], 1)

    files = {"source": solved(turning, start(30, [12])), "target": solved(turning, start(1, [12, 12]))}
    assert last_errors(study(files, {"channels": ["u", "v"], "vectors": [["u", "v"]]}))["R0"] < 5e-3


def test_fixed_values_on_one_axis_and_a_wall_on_the_other():
    def heating(u):
        edges = [(-1, (1, 3)), (1,)]
        return sum(0.3 * curvature(u, a, *edges[a - 2]) for a in axes_of(u)) - 0.02 * u**2

    def start(count, grid):
        ramp = (1 + 2 * (np.arange(16) + 0.5) / 16).reshape(-1, *[1] * (len(grid) - 1))
        return (ramp + fields(count, grid, 0, (-1, 1)))[:, None]

    files = {"source": solved(heating, start(30, [16])), "target": solved(heating, start(1, [16, 16]))}
    assert last_errors(study(files, {"boundaries": [{"fixed": [1, 3]}, "wall"]}))["R0"] < 0.02


def test_parameters_and_static_fields_enter_the_rate():
    def rate(u):
        change = np.zeros_like(u)
        change[:, 0] = (sum(u[:, 2:] * curvature(u[:, :1], a) for a in axes_of(u)) - u[:, 1:2] * u[:, :1])[:, 0]
        return change

    def start(count, grid):
        nu = np.random.default_rng(count).uniform(0.1, 0.4, (count, *[1] * len(grid))) + np.zeros(grid)
        return np.stack([fields(count, grid, 0), 0.1 + 0.1 * fields(count, grid, 1), nu], 1)

    files = {"source": solved(rate, start(40, [16])), "target": solved(rate, start(1, [16, 16]))}
    dataset = {"channels": ["u", "loss", "nu"], "static": ["loss"], "parameters": ["nu"]}
    assert last_errors(study(files, dataset))["R0"] < 5e-3


def drifting(*k):
    return sum(-0.3j * one - 0.05 * one**2 for one in k) - 0.03


def test_a_target_of_another_size_spacing_and_time_step():
    files = {
        "source": spectral(drifting, fields(30, [24], 0)[:, None]),
        "target": spectral(drifting, fields(1, [40, 12], 1)[:, None], dt=2.5, spacing=(0.5, 2)),
    }
    stated = {
        "source": {"path": "source.npy", "spacing": 0.01, "dt": 0.1},
        "target": {"path": "target.npy", "spacing": [0.005, 0.02], "dt": 0.25},
    }
    assert last_errors(study(files, stated))["R0"] < 2e-3
    invoke("run", "own.yaml", "--out", "own")
    with pytest.raises(pl.PrelowdError, match=r"the spacing of \S*source.npy is needed"):
        study(files, {"target": stated["target"]})
    study(files)
    assert "though their sizes differ" in invoke("plan", "own.yaml").stderr


def test_r0_says_that_it_misses_mixed_derivatives_and_unequal_axes_and_r1_learns_them():
    def tilted(x, y=0):
        return -0.1 * x**2 - 0.2 * x * y - 0.25 * y**2

    files = {
        "source": spectral(tilted, fields(30, [16], 0)[:, None]),
        "target": spectral(tilted, fields(3, [16, 16], 1)[:, None]),
    }
    errors = last_errors(study(files, configs=["R0", "R1"]))
    assert errors["R0"] > 0.05
    assert errors["R1"] < 1e-3
    assert "R1 learns those from a few samples" in invoke("collate", "own").stderr
    summary = pd.read_csv("own/tables/summary.csv").query("rollout == 8").set_index("config")
    assert summary["samples"].to_dict() == {"R0": 0, "R1": 2}
    u = torch.from_numpy(files["target"][0]).float()
    torch.testing.assert_close(pl.load_model(model_of("R1"))(u[:-1]), u[1:], atol=1e-4, rtol=0)


def test_a_2d_source_is_lifted_to_3d():
    def decay(*k):
        return -0.05 * sum(one**2 for one in k) ** 2

    grids = {"source": [12, 12], "target": [12, 12, 12]}
    files = {role: spectral(decay, fields(3, grid, 0)[:, None]) for role, grid in grids.items()}
    assert last_errors(study(files))["R0"] < 1e-3


def test_rates_of_other_datasets_and_of_single_axes_add_up():
    def along(speed):
        return lambda u: -speed * slope(u, 2) - 0.1 * u

    def whole(u):
        return -0.4 * slope(u, 2) + 0.2 * slope(u, 3) - 0.1 * u - 0.2 * u**3

    lines = {"x": along(0.4), "y": along(-0.2), "cube": lambda u: -0.2 * u**3}
    files = {name: solved(rate, fields(30, [16], seed)[:, None]) for seed, (name, rate) in enumerate(lines.items())}
    files["target"] = solved(whole, fields(1, [16, 16], 9)[:, None])
    workspace = study(files, {"rates": [{"source": "x.npy", "axes": 0}, {"source": "y.npy", "axes": 1}, "cube.npy"]})
    assert last_errors(workspace)["R0"] < 3e-3
    assert [task.stage for task in workspace.tasks].count("pretrain") == 3
    assert [task.id for task in Workspace.open("own").tasks] == [task.id for task in workspace.tasks]
    assert str(Path.cwd()) not in Path("own/study.yaml").read_text()


def test_one_rate_serves_two_channels_whatever_they_are_called():
    def decay(*k):
        return sum(-0.1 * one**2 for one in k) - 0.05

    files = {
        "lines": spectral(decay, fields(20, [12], 0)[:, None]),
        "target": spectral(decay, np.stack([fields(1, [12, 12], seed) for seed in (1, 2)], 1)),
    }
    for names in (["a", "b"], ["c", "d"]):
        rates = [{"source": {"path": "lines.npy", "channels": [name]}} for name in names]
        workspace = study(files, {"channels": names, "rates": rates})
        assert last_errors(workspace)["R0"] < 1e-3
        shutil.rmtree(workspace.folder(workspace.runs[0]))
    assert len(list(Path("own").glob("tasks/*pretrain*"))) == 1


def test_lines_for_each_axis_have_its_boundary_and_bring_the_friction_of_their_own_component():
    def damped(u, signs):
        change = -0.1 * u
        for a, sign in zip(axes_of(u), signs, strict=True):
            change[:, :1] -= 0.5 * slope(u[:, a - 1 : a], a, sign and -1)
            change[:, a - 1 : a] -= 0.5 * slope(u[:, :1], a, sign)
        return change

    x = np.stack([fields(20, [12], seed) for seed in (0, 1)], 1)
    y = np.stack([fields(20, [12], 2 + c, [sign]) for c, sign in enumerate((1, -1))], 1)
    start = np.stack([np.outer(x[c, 0], y[c, c // 2]) for c in range(3)])[None]
    files = {name: solved(lambda u, s=signs: damped(u, s), u) for name, u, signs in (("x", x, [None]), ("y", y, [1]))}
    files["target"] = solved(lambda u: damped(u, [None, 1]), start)
    dataset = {"channels": ["p", "u", "v"], "vectors": [["u", "v"]], "boundaries": ["periodic", "wall"]}
    rates = [{"source": "x.npy", "axes": 0}, {"source": "y.npy", "axes": 1}]
    assert last_errors(study(files, dataset | {"rates": rates}))["R0"] < 0.02


def test_equations_that_were_found_in_other_units_add_up():
    files = {
        "moving": spectral(lambda k: -0.3j * k, fields(12, [16], 0)[:, None], dt=2, spacing=0.5),
        "fading": spectral(lambda k: -0.1 * k**2, fields(12, [16], 1)[:, None]),
        "target": spectral(lambda *k: sum(-0.3j * one - 0.1 * one**2 for one in k), fields(1, [16, 16], 2)[:, None]),
    }
    rates = [
        {"source": {"path": "moving.npy", "spacing": 0.5, "dt": 2}},
        {"source": {"path": "fading.npy", "spacing": 1, "dt": 1}},
    ]
    assert (
        last_errors(study(files, {"rates": rates, "target": {"path": "target.npy", "spacing": 1, "dt": 1}}))["R0"]
        < 1e-3
    )


def test_r1_lets_a_mean_change_that_the_lines_conserved():
    files = {
        "source": spectral(lambda k: -0.1 * k**2, fields(20, [12], 0)[:, None]),
        "target": spectral(lambda x, y: -0.1 * (x**2 + y**2) - 0.1, 1 + fields(3, [12, 12], 1)[:, None]),
    }
    errors = last_errors(study(files, configs=["R0", "R1"], rate={"effort": 0.1, "width": 0, "cross_width": 8}))
    assert errors["R1"] < 0.1 < 0.5 < errors["R0"]


@pytest.mark.slow
def test_a_network_takes_over_where_no_cubic_fits():
    def burning(u):
        return sum(0.1 * curvature(u, a) for a in axes_of(u)) + 0.05 * np.sin(5 * u)

    files = {
        role: solved(burning, fields(count, grid, count)[:, None])
        for role, count, grid in (("source", 60, [16]), ("target", 1, [16, 16]))
    }
    workspace = study(files, sweep={"rate.width": [0, 16]})
    run_in_process(workspace)
    without, with_network = (results("own")[run.id]["errors"]["8"]["error_percent"] for run in workspace.runs)
    assert with_network < without / 4


@pytest.mark.slow
def test_a_reaction_that_saturates_is_learned_where_rollouts_start_though_the_lines_soon_leave_those_states():
    def feeding(u):
        food, cells = u[:, 0], u[:, 1]
        eaten = 0.15 * food * cells / (0.3 + food)
        reaction = np.stack([0.025 * (1 - food) - eaten, eaten - 0.04 * cells], 1)
        return sum(0.1 * curvature(u, a) for a in axes_of(u)) + reaction

    def start(count, grid):
        return np.stack([0.6 + 0.5 * fields(count, grid, 1), 0.5 + 0.45 * fields(count, grid, 2)], 1)

    files = {"source": solved(feeding, start(100, [24]), steps=60), "target": solved(feeding, start(1, [24, 24]))}
    assert last_errors(study(files, {"channels": ["food", "cells"]}, rate={"effort": 0.5}))["R0"] < 8e-3


@pytest.mark.parametrize(
    ("dataset", "words"),
    [
        ({"rates": [{"source": "source.npy", "axes": 2}]}, "a rate is for axis 2, and the target has 2"),
        ({"rates": [{"axes": 0}]}, "neither source nor pde"),
        ({"rates": [{"pde": "advektion", "coefficient": 1}]}, "Did you mean 'advection'"),
        ({"rates": [{"source": "source.npy", "pde": "advection"}]}, "on files or on an equation"),
        ({"rates": [{"pde": "advection", "parameters": {"coefficient": [0, 1]}}]}, "`rates` draws coefficient"),
        ({"rates": ["missing.npy"]}, "missing.npy"),
        ({"source": {"path": "source.npy", "dt": 0.1}}, r"the dt of \S*target.npy is needed"),
        ({"target": {"path": "target.npy", "spacing": [1, 1, 1]}}, "3 spacings for 2 axes"),
    ],
)
def test_what_cannot_be_added_up_is_refused_before_anything_runs(dataset, words):
    grids = {"source": [8], "target": [8, 8]}
    files = {name: spectral(drifting, fields(12, grid, n)[:, None]) for n, (name, grid) in enumerate(grids.items())}
    with pytest.raises(pl.PrelowdError, match=words):
        study(files, dataset)


def test_the_outside_benchmarks_study_loads_beside_its_files_and_its_score_is_a_geometric_mean_of_sums():
    invoke("init", "apebench")
    for entry in yaml.safe_load(Path("apebench.yaml").read_text())["datasets"]:
        channels, dims = len(entry.get("channels", "u")), 3 if entry["name"].endswith("3d") else 2
        for seed, role in enumerate(("source", "target", "validation", "test")):
            Path(entry[role]).parent.mkdir(parents=True, exist_ok=True)
            np.save(entry[role], waves(4, 101, [8] * (dims if seed else 1), channels, seed))
    assert {run.rollout for run in Workspace(pl.load_study("apebench.yaml")).runs} == {100}
    score = runpy.run_path(REPOSITORY / "scripts/apebench_scores.py")["score"]
    assert score([[0.5, 1.0], [0.5, 3.0]]) == pytest.approx(2)
    assert score([[0.5, None]]) == np.inf


@pytest.mark.slow
def test_a_sum_of_rates_waits_for_all_of_them_on_slurm(slurm):
    slurm.start()
    symbols = {"moving": lambda *k: -0.3j * sum(k), "fading": lambda *k: -0.1 + 0 * k[0]}
    files = {name: spectral(one, fields(12, [12], len(name))[:, None]) for name, one in symbols.items()}
    files["target"] = spectral(lambda x, y: -0.3j * (x + y) - 0.1, fields(3, [12, 12], 0)[:, None])
    study(files, {"rates": ["moving.npy", "fading.npy"]}, configs=["R0", "R1"])
    prelowd("submit", "own.yaml", "--out", "own", *site(**{stage: {"memory_gb": 2} for stage in STAGES}))
    slurm.drain()
    errors = [result["errors"]["8"]["error_percent"] for result in results("own").values() if result["config"]]
    assert len(errors) == 2
    assert max(errors) < 0.1
