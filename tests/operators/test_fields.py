"""Several fields, boundaries, and inputs that are not predicted."""

import dataclasses
import itertools
import os
import subprocess
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.fft
import torch
from helpers import PRELOWD, TINY, blocks_of, folder_of, gradients_of, invoke, results, run_in_process, waves

import prelowd_hpc as pl
from prelowd_hpc.architectures.ffno.ffno import FFNO
from prelowd_hpc.errors import InputError
from prelowd_hpc.evaluation.errors import relative_error
from prelowd_hpc.experiments.study.checks import limitations
from prelowd_hpc.experiments.workspace import Workspace
from prelowd_hpc.methods.multipliers import Multipliers, fitted
from prelowd_hpc.methods.split import Split
from prelowd_hpc.numerics.boundaries import BoundaryPadding
from prelowd_hpc.numerics.domain import Domain
from prelowd_hpc.operators.building import spec_of
from prelowd_hpc.operators.fast_paths import fold_all, holding
from prelowd_hpc.operators.transfer import transfer_weights
from prelowd_hpc.training.trainer import Trainer

BASIN = Domain(("wall", "wall"), ("h", "hu", "hv"), (6, 6), (("hu", "hv"),))
SMALL = "model: {width: 8, layers: 2}\ntraining: {iterations: 4, batch_size: 4}\ngrid: {configs: C0, seeds: 0}\n"
VECTOR = "channels: [h, hu, hv], vectors: [[hu, hv]]"


def study(dataset, *overrides):
    Path("mine.yaml").write_text(f"datasets: [{{{dataset}}}]\n{SMALL}")
    return Workspace.of(pl.load_study("mine.yaml", overrides), "out")


def shallow_water(count, dims, seed, points=16, snapshots=51):
    """Central differences with mirrored ghost cells, and the midpoint rule."""
    rng, x = np.random.default_rng(seed), (np.arange(points) + 0.5) / points
    u = np.zeros((count, 1 + dims, *[points] * dims))
    u[:, 0] = 1
    for modes in itertools.product(range(3), repeat=dims):
        shape = np.prod(np.meshgrid(*[np.cos(np.pi * k * x) for k in modes], indexing="ij"), axis=0)
        u[:, 0] += np.multiply.outer(rng.normal(0, 0.02, count), shape)

    def rate(u):
        total = 0
        for axis in range(dims):
            v = np.moveaxis(u, axis + 2, -1)
            sign = np.where(np.arange(1 + dims) == 1 + axis, -1, 1).reshape(-1, *[1] * dims)
            v = np.concatenate([sign * v[..., :1], v, sign * v[..., -1:]], -1)
            flux = v * v[:, 1 + axis, None] / v[:, :1]
            flux[:, 1 + axis] += v[:, 0] ** 2 / 2
            change = -(flux[..., 2:] - flux[..., :-2]) * points / 2 + 0.005 * np.diff(v, 2) * points**2
            total = total + np.moveaxis(change, -1, axis + 2)
        return total

    states = [u]
    for step in range(4 * (snapshots - 1)):
        u = u + 0.008 * rate(u + 0.004 * rate(u))
        states += [u] if step % 4 == 3 else []
    return np.stack(states, 1)


@pytest.mark.slow
def test_the_tutorial_goes_from_two_files_to_a_forecast_that_is_good_in_every_field(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(PRELOWD[0]).parent), prepend=os.pathsep)
    for seed, (name, count, dims) in enumerate((("lines", 100, 1), ("basins", 6, 2), ("storms", 3, 2))):
        np.save(name, shallow_water(count, dims, seed))
    Path("basin.yaml").write_text(blocks_of("docs/tutorials/study.md", "yaml")[1])
    done = subprocess.run(
        ["bash", "-ec", blocks_of("docs/tutorials/study.md", "sh")[3]], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "C1 cannot swap" in done.stderr
    assert "does not" not in done.stderr
    truth, forecast = np.load("storms.npy"), np.load("forecast.npy")
    errors, still = (np.square(u - truth).sum(axis=(0, 1, 3, 4)) ** 0.5 for u in (forecast, truth[:, :1]))
    assert np.all(errors < 0.25 * still)
    steps = pd.read_csv("runs/basin/tables/steps.csv").query("split == 'test' and step == 50")
    assert len(steps) == 3 * 3 * 2
    assert set(steps["channel"]) == {"h", "hu", "hv"}


def walled(domain, **options):
    torch.manual_seed(0)
    return FFNO(domain, **{"width": 8, "modes": 4, "layers": 3} | options).double()


DOMAINS = {
    "line": BASIN.reduced(1, BASIN.channels, [6]),
    "basin": BASIN,
    "channel": Domain(("periodic", "wall", "open"), ("p", "u", "v", "w"), (6, 5, 6), (("u", "v", "w"),)),
    "plate": Domain(("fixed", "wall"), ("T", "k"), (5, 6), static=("k",), fixed_values=((0, "T", 1.0, 3.0),)),
}


@pytest.mark.parametrize("share_axes", [True, False])
@pytest.mark.parametrize("form", ["plain", "half", "native"])
@pytest.mark.parametrize("name", DOMAINS)
def test_with_any_boundary_the_fast_path_equals_the_modules(name, form, share_axes):
    model = walled(domain := DOMAINS[name], share_axes=share_axes)
    u = torch.randn(2, len(domain.channels), *domain.grid, dtype=torch.float64)
    with model.readout.register_forward_hook(lambda *_: None):
        expected = model(u)
    folded = fold_all(model, form, None, domain.grid)
    assert model in folded
    with holding(folded):
        output = model(u)
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), [*model.parameters()]) for y in (output, expected))
    )


def test_at_a_wall_a_layer_is_the_periodic_one_on_the_mirrored_field():
    layer, periodic = walled(DOMAINS["line"]).layers[0], walled(Domain.plain(1)).layers[0]
    periodic.load_state_dict(layer.state_dict())
    z, sign = torch.randn(2, 6, 8, dtype=torch.float64), torch.tensor([1, -1, 1, 1] * 2)  # h, hu, hv, hw in turn
    whole = periodic.spectral_convolution(torch.cat([z, sign * z.flip(1)], 1), 0)
    torch.testing.assert_close(layer.spectral_convolution(z, 0), ((whole + sign * whole.flip(1)) / 2)[:, :6])


@pytest.mark.parametrize(("kind", "transform"), [("wall", "dct"), ("fixed", "dst")])
def test_the_exact_heat_step_is_within_reach_of_a_linear_model_on_the_continued_field(kind, transform):
    ramp = 0 if kind == "wall" else 2 + 3 * (np.arange(12) + 0.5) / 12
    modes = np.random.default_rng(0).normal(size=(6, 1, 1, 12))
    decay = np.exp(-0.02 * np.arange(4)[:, None, None] * (np.arange(12) + (kind == "fixed")) ** 2)
    u = torch.from_numpy(ramp + getattr(scipy.fft, f"i{transform}")(modes * decay, norm="ortho")).float()
    domain = Domain((kind,), grid=(12,), fixed_values=((0, "u", 2.0, 5.0),) if kind == "fixed" else ())
    torch.testing.assert_close(fitted(Multipliers(domain), u[1:])(u[0, :-1]), u[0, 1:], atol=1e-4, rtol=0)


def test_an_open_axis_is_bridged_without_a_jump():
    continued = BoundaryPadding(Domain(("open",)), mirrors=True)(torch.arange(16.0)[None, None])[0, 0]
    assert continued[:16].tolist() == list(range(16))
    assert len(continued) == 20
    assert torch.all(torch.cat([continued[15:], continued[:1]]).diff() < 0)


@pytest.mark.parametrize("channels", [("h", "hu", "hv"), ("h", "hu"), ("hu", "h")])
def test_splitting_shows_the_line_the_component_along_it(channels):
    line, u = walled(BASIN.reduced(1, channels, [6])), torch.randn(1, 3, 6, 6, dtype=torch.float64)
    state = dict(zip(BASIN.channels, u[0].clone(), strict=True))
    for names, turn in (
        (channels, lambda v: v.T),
        ([{"hu": "hv", "hv": "hu"}.get(c, c) for c in channels], lambda v: v),
    ):
        stepped = line(torch.stack([turn(state[name]) for name in names], 1))
        state |= {name: turn(stepped[:, place]) for place, name in enumerate(names)}
    torch.testing.assert_close(Split(BASIN, line, False, 0)(u)[0], torch.stack([*state.values()]))


def test_a_model_that_gains_a_component_keeps_its_function_and_its_vectors_unit():
    source = walled(BASIN.reduced(1, ("h", "hu"), [6]), scale="channels", predicts="change")
    source.channel_std.copy_(torch.tensor([2, 3]))
    wide, u = transfer_weights(source, spec_of(source), DOMAINS["line"]), torch.randn(2, 3, 6, dtype=torch.float64)
    torch.testing.assert_close(wide(u), torch.cat([source(u[:, :2]), u[:, 2:]], 1))
    assert wide.channel_std.tolist() == [2, 3, 3]
    gradients_of(wide, u, u + 1, 2)
    assert wide.readout.weight.grad[2].any()


@pytest.fixture
def water():
    lines = shallow_water(10, 1, 0, 8, 7)
    np.save("lines", lines)
    np.save("padded", np.concatenate([lines, 0 * lines[:, :, :1]], 2))
    np.save("basins", basins := shallow_water(4, 2, 1, 8, 7))
    return basins


WATER = "target: basins.npy, validation: 1, sample_sizes: 3, boundaries: wall"


@pytest.mark.parametrize("source", ["lines.npy", "padded.npy", "{path: lines.npy, channels: [h, hu]}"])
def test_a_source_may_lack_a_component_or_hold_it_at_zero_and_the_vector_has_one_unit(water, source):
    settings = "grid.configs=C1,S0,S1,LS", "model.scale=channels", "split.correction_width=2"
    workspace = run_in_process(study(f"source: {source}, {WATER}, {VECTOR}", *settings))
    model = pl.load_model(folder_of("out", "C1") / "model.safetensors")
    unit = np.sqrt(np.square(np.load("lines.npy")[1:, :, 1]).mean())
    assert model.channel_std[1:].tolist() == pytest.approx([unit, unit], rel=1e-5)
    assert model.channel_mean[1:].tolist() == [0, 0]
    assert (model.domain, model.options["share_axes"]) == (dataclasses.replace(BASIN, grid=(8, 8)), False)
    assert any("C1 cannot swap" in note for note in limitations(workspace.study))
    assert any("leave the components" in note for note in limitations(workspace.study)) == (source != "padded.npy")


def test_a_channel_that_is_constant_in_the_source_is_pointed_out_and_scaled_by_the_target(water, caplog):
    dataset = f"source: padded.npy, {WATER}, channels: [h, hu, hv]"
    workspace = run_in_process(study(dataset, "grid.configs=C1,S0", "model={scale: channels, predicts: change}"))
    model = pl.load_model(folder_of("out", "C1") / "model.safetensors")
    assert model.channel_std[2] == pytest.approx(water[1:, :, 2].std(), rel=1e-4)
    assert model.change_std[2] * model.channel_std[2] == pytest.approx(np.diff(water[1:, :, 2], axis=1).std(), rel=0.2)
    assert "hv never changes" in caplog.text
    assert "hv was constant or missing in the source" in caplog.text
    assert any("S0 will take every channel for a scalar" in note for note in limitations(workspace.study))
    stated = tuple(family.model_copy(update={"vectors": ()}) for family in workspace.study.datasets)
    assert not any("scalar" in note for note in limitations(workspace.study.model_copy(update={"datasets": stated})))


def test_shared_axes_with_vectors_are_warned_of(water):
    workspace = study(f"{WATER}, {VECTOR}", "model.share_axes=true")
    assert "Set model.share_axes to false" in limitations(workspace.study)[0]


def test_renaming_channels_trains_nothing_again(water, monkeypatch):
    run_in_process(study(f"source: lines.npy, {WATER}, {VECTOR}", "grid.configs=C1"))
    renamed = f"source: lines.npy, {WATER}, channels: [depth, a, b], vectors: [a, b]"
    monkeypatch.setattr(Trainer, "step", None)
    run_in_process(study(renamed, "grid.configs=C1,S0"))
    assert len(results("out")) == 3
    assert pl.load_model(folder_of("out", "S0") / "model.safetensors").domain.channels == ("depth", "a", "b")


@pytest.mark.parametrize(
    ("dataset", "words"),
    [
        (
            "channels: [h, hu, hv], boundaries: open, source: {path: lines.npy, axes: ntcx}",
            "list the target's `vectors`",
        ),
        ("channels: [h, hu], target: {path: basins.npy, axes: ntcxy}", "2 names, h, hu, but"),
        ("channels: [h, h, hv]", "a name of its own"),
        ("channels: [h, hu, hv], vectors: [[hu, hw]]", "Did you mean|Valid: h, hu, hv"),
        ("channels: [h, hu, hv], vectors: [[hu]]", "one component per axis"),
        (f"{VECTOR}, source: {{path: lines.npy, channels: [h, hv]}}", "hv without hu"),
        (f"{VECTOR}, boundaries: [wall, wall, wall]", "3 entries for 2 axes"),
        (f"{VECTOR}, boundaries: walls", "Did you mean 'wall'"),
        (f"{VECTOR}, boundaries: {{fixed: {{T: 1}}}}", "fixed value is given for 'T'"),
        (f"{VECTOR}, boundaries: [wall, periodic], source: lines.npy", "each needs the source's boundary"),
        (f"{VECTOR}, static: h", "h changes in time"),
        (f"{VECTOR}, parameters: nu, target: {{path: basins.npy, axes: ntcxy}}", "no channel or an array"),
        (f"{VECTOR}, parameters: {{nu: 1}}", "list just their names"),
    ],
)
def test_fields_that_do_not_fit_are_explained(water, dataset, words):
    with pytest.raises(InputError, match=f"(?s)(mine.yaml, line 1|--set grid).*({words})"):
        study(dataset if "target" in dataset else f"target: basins.npy, {dataset}", "grid.configs=C0,S0")


@pytest.mark.parametrize(
    ("boundaries", "words"),
    [
        ("periodic", "not look periodic"),
        ("fixed", "does not fit the boundary `fixed`"),
        ("{fixed: [3, 5]}", None),
        ("open", None),
    ],
)
def test_data_that_does_not_fit_its_boundaries_gets_a_warning(boundaries, words, caplog):
    x = (np.arange(32) + 0.5) / 32
    np.save("rod", 3 + 2 * x + np.random.default_rng(0).uniform(size=(3, 4, 1)) * np.sin(np.pi * x))
    study(f"target: rod.npy, boundaries: {boundaries}")
    assert words in caplog.text if words else "WARNING" not in caplog.text


def decaying(count, seed):
    """u_t = -nu k(x) u"""
    rng = np.random.default_rng(seed)
    nu, k = rng.uniform(1e-3, 1e-2, count), 1 + waves(count, 1, (8,), seed=seed + 9)[:, 0, 0]
    u = waves(count, 1, (8,), seed=seed)[:, :, 0] * np.exp(-10 * np.arange(7)[:, None] * (nu[:, None] * k)[:, None])
    return {"u": u, "k": k, "nu": nu}


def stacked(u, k, nu):
    return np.stack(np.broadcast_arrays(nu[:, None, None], u, k[:, None]), 2)


def test_inputs_are_the_same_data_as_arrays_as_channels_or_imported():
    arrays = decaying(6, 0)
    np.savez("a.npz", **arrays)
    np.save("b.npy", stacked(**arrays)[:, :, [1, 2, 0]])
    for row in range(6):
        with h5py.File(f"c{row}.h5", "w") as file:
            file["u"], file["k"], file.attrs["nu"] = (values[row] for values in arrays.values())
    invoke("data", "import", "a.npz", "--inputs", "k,nu", "-o", "d")
    targets = ["a.npz", "a.npz, channels: T", "b.npy, channels: [u, k, nu]", "{path: c*.h5, axes: tx}", "d"]
    assert len({study(f"parameters: nu, static: k, target: {target}").runs[0].id for target in targets}) == 1
    with pytest.raises(InputError, match="Put nu in that place"):
        study("parameters: nu, static: k, target: a.npz, channels: [nu, u, k]")


def test_one_model_serves_a_range_of_a_parameter_which_is_never_scored_and_never_drifts():
    np.save("runs.npy", u := stacked(**decaying(60, 0)).astype(np.float32))
    dataset = "target: runs.npy, channels: [nu, u, k], parameters: nu, static: k, validation: 10, sample_sizes: 50"
    recipe = "training={iterations: 400, batch_size: 32, schedule: one-cycle, learning_rate: 0.01}"
    run_in_process(study(dataset, recipe, "model={predicts: change, width: 16}"))
    path, (result,) = folder_of("out", "C0") / "model.safetensors", results("out").values()
    state, truth = pl.load_model(path)(torch.from_numpy(u[:10, :-1]).flatten(0, 1)), torch.from_numpy(u[:10, 1:, 1])
    error = 100 * relative_error(state[:, 1], truth.flatten(0, 1)).mean().item()
    assert result["errors"]["1"]["error_percent"] == pytest.approx(error, rel=1e-3)
    assert error < 0.1 * result["errors"]["1"]["no_change_percent"]  # a model blind to nu would reach about 0.4
    assert [row[0] for row in result["errors"]["5"]["by_trajectory"]] == pytest.approx(u[:10, 0, 0, 0])

    other = decaying(1, 1)
    np.savez("other.npz", u=other["u"], k=other["k"])
    command = ["predict", path, "other.npz", "--steps", 6, "-o", "p.npy"]
    assert "It needs nu" in invoke(*command, "--axes", "ntx", expect=2).stderr
    invoke(*command, "--parameter", f"nu={other['nu'][0]}")
    forecast, truth = np.load("p.npy"), stacked(**other).astype(np.float32)
    np.testing.assert_array_equal(forecast[:, :, [0, 2]], truth[:, :, [0, 2]])
    np.testing.assert_allclose(forecast[:, :, 1], truth[:, :, 1], atol=0.1)


def test_a_drawn_coefficient_goes_through_pretraining_and_every_method():
    dataset = "datasets=[{pde: diffusion, parameters: {coefficient: [0.001, 0.01]}, boundaries: {fixed: 1}}]"
    settings = [dataset, "grid={configs: [C1, S1, LS], seeds: 0}", "training.iterations=2"]
    workspace = run_in_process(Workspace(pl.load_study(TINY, settings), "out"))
    for run in workspace.runs:
        u = torch.rand(1, 2, 12, 12)
        assert torch.equal(pl.load_model(workspace.folder(run) / "model.safetensors")(u)[:, 1], u[:, 1])


@pytest.fixture
def well():
    from the_well.utils.dummy_data import write_dummy_data

    write_dummy_data("a.hdf5")
    with h5py.File("a.hdf5", "a") as file:
        file["boundary_conditions/y_periodic"].attrs["bc_type"] = "WALL"


def test_a_file_of_the_well_supplies_its_facts_and_its_inputs_on_request(well):
    domain = study("target: a.hdf5, parameters: a, static: constant_field").runs[0].domain
    channels = ("field_x", "field_y", "constant_field", "a")
    assert domain == Domain(("periodic", "open"), channels, (32, 32), (channels[:2],), ("a",), ("constant_field",))


def test_an_obstacle_of_the_well_is_a_static_channel_of_the_study(well):
    with h5py.File("a.hdf5", "a") as file:
        block = file.create_group("boundary_conditions/block")
        block.attrs.update(bc_type="WALL", associated_dims=["x", "y"], sample_varying=False, time_varying=False)
        block["mask"] = np.pad(np.ones((4, 4), bool), 14)
    domain = study("target: a.hdf5, channels: [vx, vy]").runs[0].domain
    assert (domain.channels, domain.static) == (("vx", "vy", "block_mask"), ("block_mask",))


def test_named_arrays_are_matched_by_name_in_a_source_in_a_saved_model_and_in_predict(water):
    lines = np.load("lines.npy")
    np.savez("l.npz", hu=lines[:, :, 1], h=lines[:, :, 0])
    np.savez("b.npz", hv=water[:, :, 2], h=water[:, :, 0], hu=water[:, :, 1])
    target, settings = f"target: b.npz, validation: 1, sample_sizes: 3, {VECTOR}", ["grid.configs=C1"]
    run_in_process(study(f"source: {{path: l.npz, fields: [hu, h]}}, {target}", *settings, "model.scale=channels"))
    saved = folder_of("out", "pretrain") / "model.safetensors"
    workspace = run_in_process(study(f"pretrained: {saved}, {target}", *settings))
    paths = list(Path("out").glob("tasks/*-C1-*/model.safetensors"))
    assert len(paths) == 2
    for path in paths:
        assert pl.load_model(path).channel_mean.tolist() == pytest.approx([lines[1:, :, 0].mean(), 0, 0])
    for fields in ([], ["--fields", "hv,h,hu"]):
        invoke("predict", paths[0], "b.npz", *fields, "--steps", 1, "-o", "p.npy")
        np.testing.assert_allclose(np.load("p.npy")[:, 0], water[:, 0], rtol=1e-6)
    workspace.remember([])
    assert Workspace.open("out").study == workspace.study
    with pytest.raises(InputError, match="each needs the source's boundary, wall"):
        study(f"pretrained: {saved}, {target}, boundaries: periodic", "grid.configs=S0")


def test_splitting_takes_fixed_values_of_a_vector_only_if_they_turn_with_the_axes(water):
    dataset = (
        f"source: padded.npy, target: basins.npy, {VECTOR}, boundaries: [{{fixed: {{hu: 1}}}}, {{fixed: {{%s: 1}}}}]"
    )
    assert study(dataset % "hv", "grid.configs=S0").runs
    with pytest.raises(InputError, match="with the same values"):
        study(dataset % "hu", "grid.configs=S0")


def test_two_samples_with_almost_equal_parameters_do_not_put_the_others_out_of_range():
    arrays = decaying(3, 0)
    np.savez("a.npz", **arrays | {"nu": np.array([0.001, 0.005, 0.00501])})
    run_in_process(study("target: a.npz, parameters: nu, static: k, validation: 1, sample_sizes: 2"))
    model = pl.load_model(folder_of("out", "C0") / "model.safetensors")
    assert abs(0.001 - model.channel_mean[2]) / model.channel_std[2] < 2
