"""`pl.rollout` and `pl.evaluate`, and `predict` and `export` on other grids. The data are exact solutions."""

import logging
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
import xarray as xr
from exact_cases import CELLS, NODES, TIMES, runs, two_fields
from helpers import DATA, invoke
from hypothesis import given, settings
from hypothesis import strategies as st

import prelowd_hpc as pl
from prelowd_hpc.api import forecast as forecasting
from prelowd_hpc.io import lazy

SMALL = {"width": 8, "modes": 8, "layers": 2, "iterations": 5}
UNITS = {"salt": "g/kg", "heat": "K"}


def with_units(fields):
    return fields.assign({name: fields[name].assign_attrs(units=units) for name, units in UNITS.items()})


def assert_close(found, truth, share=1e-3):
    assert found.dims == truth.dims
    assert np.abs(found.values - truth.values).max() < share * truth.values.std()


@pytest.fixture(scope="module")
def pde():
    return pl.discover(runs(1))


@pytest.fixture(scope="module")
def net():
    return pl.train(runs(1), **SMALL)


@pytest.fixture(scope="module")
def two_field_models():
    return pl.discover(with_units(two_fields(1))), pl.train(with_units(two_fields(2)), **SMALL)


@pytest.fixture(scope="module")
def warm():
    """An equation for a thousandth of a kelvin about 300 K, which float32 alone would lose."""
    return pl.discover(300 + 1e-3 * runs(1))


# The same forecast, however the start is stored


@settings(max_examples=12)
@given(
    which=st.sampled_from([0, 1]),
    order=st.permutations(["sample", "time", "x", "y"]),
    flipped=st.sets(st.sampled_from(["x", "y", "time"])),
    names=st.sampled_from([{}, {"x": "lon", "y": "lat"}, {"x": "X", "time": "t", "sample": "member"}]),
    fields=st.permutations(list(UNITS)),
    converted=st.sets(st.sampled_from(["x", "y", "time", "salt", "heat"])),
)
def test_storage_and_units_change_no_forecast(two_field_models, which, order, flipped, names, fields, converted):
    conversions = {
        "x": (100, 0, "cm"),
        "y": (1e-3, 0, "km"),
        "time": (1000, 0, "ms"),
        "salt": (1e-3, 0, "kg/kg"),
        "heat": (1, -273.15, "degC"),
    }

    def stored(data, flips):
        for name in converted:
            scale, shift, units = conversions[name]
            data = data.assign({name: (data[name].dims, scale * data[name].values + shift, {"units": units})})
        return data[fields].isel(dict.fromkeys(flips, slice(None, None, -1))).transpose(*order).rename(names)

    start = with_units(xr.Dataset({name: runs(2, t=TIMES[:3], count=2, seed=5 + i) for i, name in enumerate(UNITS)}))
    model = two_field_models[which]
    expected = stored(pl.rollout(model, start, 3).astype(float), flipped - {"time"})
    found = pl.rollout(model, stored(start, flipped), 3)
    assert list(found) == fields
    for name in (*fields, *expected.coords):
        assert_close(found[name], expected[name], 1e-4)
        assert found[name].units == expected[name].units


@pytest.mark.parametrize("kind", [np.float64, np.float16, torch.tensor, lambda u: torch.tensor(u).bfloat16()])
def test_an_array_or_tensor_of_any_type_is_a_start(pde, kind):
    truth = runs(2, 2 * CELLS, 2 * TIMES, count=1, length=2)[0]
    found = pl.rollout(pde, kind(truth.values[0]), 20, axes="xy", spacing=1 / 16, dt=0.1)["u"]
    assert_close(found, truth, 0.03)
    np.testing.assert_allclose(found.time, truth.time)


def test_whole_numbers_are_a_start_and_it_gets_the_models_coordinates(pde):
    found = pl.rollout(pde, np.ones(32, int), 2)
    np.testing.assert_allclose(found["u"], np.ones((3, 32)), atol=1e-5)
    np.testing.assert_allclose(found["x"], CELLS)
    np.testing.assert_allclose(found["time"], TIMES[:3])


@pytest.mark.parametrize("origin", [np.datetime64("2020-01-01T00:00:00", "ns"), np.timedelta64(0, "ns")])
def test_dates_and_durations_come_back_as_such(pde, origin):
    truth = runs(1, t=np.arange(4.0), count=1, seed=3)
    truth = truth.assign_coords(time=origin + np.arange(4) * np.timedelta64(1, "s"))
    for start, dt in ((truth[:, :2], None), *[(truth[:, 0], 1.0)] * (origin.dtype.kind == "M")):
        found = pl.rollout(pde, start, 3, dt=dt)["u"]
        assert np.abs(found.time.values - truth.time.values).max() < np.timedelta64(1, "ms")
        assert_close(found, truth)


@pytest.mark.parametrize("order", [("sample", "time", "field", "x", "y"), ("field", "sample", "time", "y", "x")])
def test_fields_along_a_dimension_come_back_there_with_their_labels(two_field_models, order):
    truth = two_fields(2)[["heat", "salt"]].to_dataarray("field", "state").transpose(*order)
    for out in (None, "out.nc"):
        with pl.rollout(two_field_models[0], truth, 20, out=out) as found:
            assert_close(found["state"], truth)
            assert found["field"].values.tolist() == ["heat", "salt"]


def test_times_that_only_count_go_on_counting_unless_dt_is_given(pde):
    start = runs(1).assign_coords(time=np.arange(1, 22))
    assert pl.rollout(pde, start, 2).time.values.tolist() == [1, 2, 3]
    assert pl.rollout(pde, start, 2, dt=0.25).time.values.tolist() == [0, 0.25, 0.5]


def test_an_array_file_has_the_starts_order_of_axes_and_its_nodes(pde):
    truth = runs(2, NODES, count=1)[0].isel(y=slice(None, None, -1)).transpose("time", "y", "x")
    truth.to_netcdf("start.nc")
    pl.save_model(pde, "m.safetensors")
    invoke("predict", "m.safetensors", "start.nc", "--steps", 20, "-o", "out.npy")
    np.testing.assert_allclose(np.load("out.npy")[0, :, 0], truth, atol=1e-3)


# Equations take any grid, and networks their own


def test_an_equation_is_lifted_to_3d_on_a_finer_grid_from_a_later_snapshot(pde):
    truth = runs(3, np.arange(40) / 40, 0.03 * np.arange(5), count=1)
    found = pl.rollout(pde, truth[:, :3], 2, from_snapshot=-1)["u"]
    assert_close(found, truth[:, 2:])
    np.testing.assert_allclose(found.time, truth.time[2:])


def test_another_dt_is_not_compared_with_the_starts_snapshots(pde):
    runs(2).to_netcdf("start.nc")
    pl.save_model(pde, "m.safetensors")
    assert not invoke("predict", "m.safetensors", "start.nc", "--dt", 0.1, "--steps", 10, "-o", "out.nc").stdout
    found = xr.load_dataset("out.nc")["u"]
    assert_close(found, runs(2)[:, ::2])
    np.testing.assert_allclose(found.time, TIMES[::2])


def test_an_equation_asks_for_the_spacing_of_a_bare_start_of_another_size(pde):
    with pytest.raises(pl.PrelowdError, match=r"0.015625 for the same box, or 0.03125 for cells"):
        pl.rollout(pde, runs(1, np.arange(64) / 64).values[0, 0], 1)


def test_a_network_takes_whole_steps_of_its_own_on_any_resolution_of_its_box(net):
    start = runs(1, np.arange(48) / 48, 2 * TIMES[:2], count=2)
    twice = net(net(start.values[:, :1]))
    np.testing.assert_allclose(pl.rollout(net, start, 1)["u"][:, 1:], twice, atol=1e-5)


@pytest.mark.parametrize(
    ("start", "words"),
    [
        (runs(1, t=1.08 * TIMES), r"0\.054 s.* 0\.05 s"),
        (runs(1, t=0.5 * TIMES), r"0\.025 s.* 0\.05 s"),
        (runs(1, 1.06 * CELLS, length=1.06), r"1\.06 m.* 1 m"),
        (runs(1, walls="neumann"), "`wall`.* `periodic`"),
    ],
)
def test_a_network_refuses_another_step_box_or_boundary_with_both_values(net, start, words):
    with pytest.raises(pl.PrelowdError, match=words):
        pl.rollout(net, start, 1)


def test_a_1d_network_is_split_along_the_axes_unless_its_data_had_a_source():
    def with_mean(dims):
        return runs(dims, t=TIMES[:4]) + 1

    line = pl.train(with_mean(1), **SMALL | {"iterations": 200, "learning_rate": 0.01})
    frame = pl.evaluate(line, with_mean(2))
    assert (frame["error"] < 0.2 * frame["persistence"]).all()
    decaying = pl.train(with_mean(1) * np.exp(-with_mean(1).time), **SMALL)
    with pytest.raises(pl.PrelowdError, match="a reaction or a source in u"):
        pl.rollout(decaying, with_mean(2), 1)


def test_a_vector_gains_its_components_by_name():
    def sound(dims):
        """Plane waves of p_t = -div(u) / 2, u_t = -grad(p) / 2."""
        rng, (t, *x) = np.random.default_rng(dims), np.meshgrid(0.4 * TIMES[:9], *[CELLS] * dims, indexing="ij")
        fields = np.zeros((1 + dims, 8, *t.shape))
        for run in range(96):
            k = 2 * np.pi * rng.choice([-4, -3, -2, -1, 1, 2, 3, 4], dims)
            wave = rng.normal() / 4 * np.cos(np.tensordot(k, x, 1) - np.linalg.norm(k) * t / 2 + rng.uniform(0, 7))
            fields[:, run % 8] += np.multiply.outer([1, *k / np.linalg.norm(k)], wave)
        names = ("sample", "time", *"xy"[:dims])
        coords = {"time": 0.4 * TIMES[:9]} | dict.fromkeys(names[2:], CELLS)
        return xr.Dataset({name: (names, field) for name, field in zip("puv", fields, strict=False)}, coords)

    model, truth = pl.discover(sound(1), vectors="u"), sound(2)[["v", "p", "u"]].transpose(..., "y", "x")
    found = pl.rollout(model, truth, 8)
    for name in truth:
        assert_close(found[name], truth[name])


def test_fields_of_other_names_need_a_mapping(two_field_models):
    truth = two_fields(2)[["heat", "salt"]].rename(heat="T", salt="S")
    truth.to_netcdf("start.nc")
    pl.save_model(two_field_models[0], "m.safetensors")
    command = "predict", "m.safetensors", "start.nc", "--steps", 20, "-o", "out.nc"
    assert "--map" in invoke(*command, expect=2).stderr
    invoke(*command, "--map", "salt=S,heat=T")
    for found in (xr.load_dataset("out.nc"), pl.rollout(two_field_models[0], truth, 20, mapping={"salt": "S"})):
        for name in truth:
            assert_close(found[name], truth[name])


def test_a_start_far_outside_the_training_range_is_flagged(pde, caplog):
    with caplog.at_level(logging.WARNING):
        pl.rollout(pde, runs(2), 1)
        assert not caplog.text
        assert "extrapolates" in pl.rollout(pde, 10 * runs(2), 1).comment
    assert "the model was trained on values from -2.1" in caplog.text


def test_a_fine_tuned_model_remembers_its_sources_range(net, caplog):
    tuned = pl.train(0.01 * runs(2), model=net, iterations=1)
    with caplog.at_level(logging.WARNING):
        pl.rollout(tuned, runs(2), 1)
    assert "extrapolates" not in caplog.text


def test_a_saved_model_keeps_its_offset(warm):
    pl.save_model(warm, "m.safetensors")
    truth = 300 + 1e-3 * runs(2)
    assert_close(pl.rollout("m.safetensors", truth[:, 0], 20)["u"], truth)
    line = 300 + 1e-3 * runs(1, seed=3).values
    np.testing.assert_allclose(pl.load_model("m.safetensors")(line[:, :1]), line[:, 1:2], atol=1e-6, rtol=0)


@pytest.mark.slow
def test_an_export_has_the_offset_and_the_spacing_and_step_that_are_asked_for(warm):
    pl.save_model(warm, "m.safetensors")
    printed = invoke("export", "m.safetensors", "--grid", "32,32", "--spacing", 1.06 / 32, "--dt", 0.054, "-o", "m.pt2")
    assert "cells of 0.033125 m x 0.033125 m and a step of 0.054 s" in printed.stdout
    truth = torch.from_numpy(300 + 1e-3 * runs(2, 1.06 * CELLS, 1.08 * TIMES, length=1.06).values)
    torch.testing.assert_close(torch.export.load("m.pt2").module()(truth[:, :1]), truth[:, 1:2], atol=1e-6, rtol=0)


@pytest.mark.parametrize(("flags", "words"), [("--dt 0.054", "0.054 s"), ("--grid 32 --spacing 0.04", "1.28 m")])
def test_a_network_is_not_exported_for_another_step_or_box(net, flags, words):
    pl.save_model(net, "m.safetensors")
    assert words in invoke("export", "m.safetensors", *flags.split(), "-o", "m.pt2", expect=2).stderr


def test_stored_models_that_know_no_grid_step_the_values_as_they_are(tmp_path):
    shutil.unpack_archive(DATA / "format-2.tar.xz", tmp_path)
    models = {model.kind: model for model in map(pl.load_model, sorted(tmp_path.rglob("model.safetensors")))}
    assert models
    for model in models.values():
        u = 0.1 * np.random.default_rng(0).normal(size=(2, 1, len(model.domain.channels), *model.domain.grid))
        space = "xyz"[: model.domain.dims]
        descending = {"x": -0.3 * np.arange(u.shape[3])}
        start = xr.DataArray(u, dims=("sample", "time", "channel", *space), coords=descending, name="v")
        found = pl.rollout(model, start, 1)["v"].squeeze().transpose("sample", "time", ..., *space)
        np.testing.assert_allclose(found[:, 1], model(u[:, 0]).squeeze(), atol=1e-5)


# Errors


def test_evaluate_gives_each_fields_error_by_step_beside_persistence(two_field_models):
    truth = with_units(xr.Dataset({name: runs(2, seed=7 + i) for i, name in enumerate(UNITS)}))
    frame = pl.evaluate(two_field_models[1], truth, 4, from_snapshot=2, metrics="max")
    assert list(frame) == ["field", "step", "time", "error", "persistence", "max", "max_persistence"]
    state, heat = np.stack([truth[name].values[:, 2] for name in UNITS], 1), truth["heat"].values
    for row in frame[frame.field == "heat"].itertuples():
        state, true = two_field_models[1](state), heat[:, 2 + row.step]
        errors = [
            np.linalg.norm(u - true, axis=(1, 2)) / np.linalg.norm(true, axis=(1, 2)) for u in (state[:, 1], heat[:, 2])
        ]
        largest = np.abs(state[:, 1] - true).max((1, 2)).mean()
        assert (row.time, row.error, row.persistence, row.max) == pytest.approx(
            (TIMES[2 + row.step], *np.mean(errors, axis=1), largest), rel=1e-4
        )
    assert len(frame) == 8


def test_no_trajectory_that_was_trained_on_counts_in_an_error(net):
    honest = pl.evaluate(net, runs(1)[20:])
    for model, data in ((net, runs(1)), (pl.transfer(net, 1), runs(1).isel(x=slice(None, None, -1)).T)):
        frame = pl.evaluate(model, data)
        assert frame.attrs["left_out"] == [*range(20)]
        np.testing.assert_allclose(frame["error"], honest["error"], rtol=1e-4)
    with pytest.raises(pl.PrelowdError, match="None is left"):
        pl.evaluate(net, runs(1)[:20, 5:], time_stride=2)
    runs(1).to_netcdf("u.nc")
    pl.save_model(net, "m.safetensors")
    printed = invoke("predict", "m.safetensors", "u.nc", "--steps", 20, "-o", "out.nc").stdout
    assert float(printed.splitlines()[-1].split()[1]) == pytest.approx(100 * honest["error"].mean(), rel=1e-3)


@pytest.mark.parametrize(("trained", "scored"), [(2, 1), (1, 2), (2, 4)])
def test_training_data_is_recognised_at_another_space_stride(trained, scored):
    data = runs(1, np.arange(64) / 64, count=5)
    model = pl.train(data, space_stride=trained, **SMALL)
    assert pl.evaluate(model, data, space_stride=scored).attrs["left_out"] == [0, 1, 2, 3]


def test_a_transfer_keeps_the_grid_and_the_offsets():
    line = pl.train(300 + 1e-3 * runs(1), **SMALL)
    plane = pl.transfer(line, dims=2)
    assert plane.offsets == line.offsets == pytest.approx((300,))
    with pytest.raises(pl.PrelowdError, match=r"1\.06 m"):
        pl.rollout(plane, runs(2, 1.06 * CELLS, length=1.06), 1)


# Memory


def test_a_rollout_reads_little_of_a_large_start(pde):
    line, read = runs(1, count=1).values[0, 0], []

    def fetch(index):
        block = np.broadcast_to(line, (4, 10**6, 32))[index]
        read.append(block.size)
        return block

    u = lazy.fetched(("sample", "time", "x"), (4, 10**6, 32), float, fetch)
    assert pl.rollout(pde, xr.Dataset({"u": u}), 2, boundaries="periodic").sizes["time"] == 3
    assert sum(read) < 10**5


def test_a_long_forecast_is_streamed_to_its_file(pde, monkeypatch):
    start = runs(2, count=3)
    whole = pl.rollout(pde, start, 300)
    monkeypatch.setattr(forecasting, "_BLOCK_VALUES", 2**13)
    pl.rollout(pde, start, 1, out="out.nc").close()  # imports what it needs
    tracemalloc.start()
    with pl.rollout(pde, start[:, :2], 300, out="out.nc") as streamed:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        xr.testing.assert_allclose(streamed, whole, atol=1e-5)
    assert peak < whole["u"].nbytes


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"steps": 0}, "a whole number from 1"),
        ({"steps": 2.5}, "a whole number from 1"),
        ({"steps": 10**13}, "GB of memory"),
        ({"steps": 10**13, "out": "a.nc"}, "GB free"),
        ({"out": "a.csv"}, "End its name in .nc"),
        ({"dt": -1}, "a number above 0"),
        ({"from_snapshot": 21}, "snapshots 0 to 20"),
        ({"spacng": 1}, "Did you mean 'spacing'"),
        ({"mapping": "u=v"}, "the data's name for each"),
        ({"model": torch.nn.Identity()}, "model is a Identity"),
        ({"start": np.ones((16, 32))}, "xy: one field, on a grid of 16 x 32"),
        ({"start": np.where(CELLS < 0.5, 1, np.nan)}, "NaN"),
    ],
)
def test_a_bad_argument_is_named(pde, options, words):
    with pytest.raises(pl.PrelowdError, match=words):
        pl.rollout(**{"model": pde, "start": runs(1), "steps": 1} | options)
