"""Data and arguments as they turn up in a notebook. The right answers are exact solutions."""

import datetime

import numpy as np
import pytest
import scipy.io
import xarray as xr
from exact_cases import runs, two_fields
from helpers import invoke

import prelowd_hpc as pl

SMALL = {"width": 8, "modes": 8, "layers": 1, "iterations": 1}


def error(found, truth):
    return float(np.linalg.norm(np.asarray(found) - np.asarray(truth)) / np.linalg.norm(truth - truth.mean()))


def with_noise(data, share):
    return data + share * float(data.std()) * np.random.default_rng(0).normal(size=data.shape)


def rod(x, seed=0):
    """T_t = 0.02 T_xx on [0, 2], held at 300 and 310."""
    t, k = 0.05 * np.arange(31), np.arange(1, 7) * np.pi / 2
    amplitudes = np.random.default_rng(seed).normal(size=(6, 6)) / k
    waves = np.einsum("nk,tk,kx->ntx", amplitudes, np.exp(-0.02 * k**2 * t[:, None]), np.sin(k[:, None] * x))
    return xr.DataArray(300 + 5 * x + waves, {"time": t, "x": x}, ("sample", "time", "x"), "T")


@pytest.fixture(scope="module")
def pde():
    return pl.discover(runs(1))


@pytest.mark.parametrize("noise", [0, 0.005])
@pytest.mark.parametrize("x", [np.linspace(0, 2, 51)[1:-1], np.linspace(0, 2, 51), (np.arange(50) + 0.5) / 25])
def test_fixed_ends_are_found_beyond_interior_nodes_on_nodes_and_beyond_cells(x, noise):
    model, truth = pl.discover(with_noise(rod(x), noise)), rod(x, seed=1)[0]
    assert model.domain.grid == (50,)
    found = pl.rollout(model, truth[0], 30)["T"]
    assert error(found - truth[0], truth - truth[0]) < 0.02


@pytest.mark.parametrize("x", [np.linspace(0, 2, 51)[1:-1], np.linspace(0, 2, 51), (np.arange(50) + 0.5) / 25])
def test_a_heat_source_changes_neither_the_fixed_values_nor_the_centring(x):
    heated = rod(x) + 4 * x * (2 - x)  # T_t = 0.02 T_xx + 0.16
    model, truth = pl.discover(heated), rod(x, seed=1)[0] + 4 * x * (2 - x)
    assert model.domain.grid == (50,)
    ((_, _, *ends),) = model.domain.fixed_values
    np.testing.assert_allclose(np.add(ends, model.data_info.offsets or 0), [300, 310], atol=0.01)
    assert error(pl.rollout(model, truth[0], 30)["T"] - truth[0], truth - truth[0]) < 0.02


@pytest.mark.parametrize("dims", [1, 2])
@pytest.mark.parametrize("form", ["DataArray", "dict", "frame", "nc", "mat", "csv"])
def test_a_start_called_t_is_a_temperature(pde, form, dims):
    truth = runs(dims, count=1)[0].rename("T")
    start = truth[0].drop_vars("time")
    arrays = {"T": start.values} | {dim: start[dim].values for dim in start.dims}
    start.to_netcdf("start.nc")
    scipy.io.savemat("start.mat", arrays)
    start.to_dataframe().to_csv("start.csv")
    given = {"DataArray": start, "dict": arrays, "frame": start.to_dataframe()}.get(form, f"start.{form}")
    assert error(pl.rollout(pde, given, 20)["T"], truth) < 1e-3


def test_t_is_still_the_time_where_fields_vary_along_it():
    line = runs(1)[0]
    line.rename(time="T").to_dataframe("u").to_csv("time.csv")
    line.to_dataframe("T").reset_index()[["T", "x", "time"]].to_csv("both.csv")
    for source in ("time.csv", "both.csv", {"T": line.time.values, "x": line.x.values, "u": line.values}):
        (found,) = pl.read(source).values()
        np.testing.assert_allclose(found, line)
        np.testing.assert_allclose(found.time, line.time)


def test_a_dataset_that_was_opened_undecoded_is_unpacked():
    packing = {"dtype": "i2", "scale_factor": 1e-3, "add_offset": 290.0, "_FillValue": -32768}
    (290 + runs(1)).rename("u").to_netcdf("packed.nc", encoding={"u": packing})
    raw = xr.load_dataset("packed.nc", decode_cf=False)
    for source in (raw, raw["u"]):
        np.testing.assert_allclose(pl.read(source)["u"], 290 + runs(1), atol=1e-3)


def test_a_list_of_runs_keeps_its_coordinates():
    lines = runs(1)
    found = pl.read(list(lines))
    np.testing.assert_array_equal(found["u"], lines)
    np.testing.assert_array_equal(found.time, lines.time)
    with pytest.raises(pl.PrelowdError, match="time step"):
        pl.read([lines[0], lines[1].assign_coords(time=2 * lines.time.values)])


def test_the_edges_of_cells_give_their_centres():
    line = runs(1)[0]
    found = pl.read({"x": np.linspace(0, 1, 33), "t": line.time.values, "u": line.values})
    np.testing.assert_allclose(found.x, (np.arange(32) + 0.5) / 32)


def test_east_is_x_however_it_is_stored():
    found = pl.read(runs(2, count=1).rename(x="east", y="north").transpose(..., "north", "east"))
    np.testing.assert_array_equal(found["u"].transpose(..., "x", "y"), runs(2, count=1))


def test_an_axis_without_a_unit_has_that_of_the_others(pde):
    truth = runs(2, count=1)
    start = truth.assign_coords(x=("x", 1000 * truth.x.values, {"units": "mm"}), y=1000 * truth.y.values)
    assert error(pl.rollout(pde, start, 20)["u"], truth) < 1e-3


@pytest.mark.parametrize("dims", [2, 3])
def test_a_bare_square_or_cube_is_one_snapshot(pde, dims):
    truth = runs(dims, t=np.array([0, 0.05]), count=1)[0]
    assert error(pl.rollout(pde, truth.values[0], 1)["u"], truth) < 1e-3
    np.save("start.npy", truth.values[0])
    pl.save_model(pde, "pde.safetensors")
    invoke("predict", "pde.safetensors", "start.npy", "--steps", 1, "-o", "forecast.npy")
    assert error(np.load("forecast.npy")[0, :, 0], truth) < 1e-3


def test_as_many_starts_as_cells_are_not_taken_for_a_snapshot(pde):
    with pytest.raises(pl.PrelowdError, match="nx: 32 trajectories"):
        pl.rollout(pde, runs(1, count=32).values[:, 0], 1)
    with pytest.raises(pl.PrelowdError, match="xyz: one field, on a grid of 20 x 32 x 32"):
        pl.rollout(pde, np.ones((20, 32, 32)), 1)


@pytest.mark.parametrize("dt", [np.timedelta64(100, "ms"), datetime.timedelta(seconds=0.1)])
def test_dt_may_be_a_duration(pde, dt):
    truth = runs(2, count=1)
    assert error(pl.rollout(pde, truth[:, 0], 10, dt=dt)["u"], truth[:, ::2]) < 1e-3


def test_a_parameter_that_the_model_lacks_is_refused(pde):
    with pytest.raises(pl.PrelowdError, match="no parameter 'nu'"):
        pl.rollout(pde, runs(1), 1, parameters={"nu": 1})


def test_a_saved_model_keeps_its_held_out_error(pde):
    pl.save_model(pde, "m.safetensors")
    assert pl.load_model("m.safetensors").held_out == pde.held_out
    assert pde.held_out["error"] < 1e-3
    exploded = pl.load_model("m.safetensors")
    exploded.held_out["error"] = np.inf
    pl.save_model(exploded, "m.safetensors")
    assert "held-out error inf%" in repr(pl.load_model("m.safetensors"))


def test_a_forecast_in_hdf5_can_be_continued():
    pl.save_model(pl.discover(two_fields(1)), "m.safetensors")
    truth = two_fields(2)
    truth[list(truth)[::-1]].transpose(..., "y", "x").to_netcdf("start.nc")
    invoke("predict", "m.safetensors", "start.nc", "--steps", 10, "-o", "half.h5")
    found = pl.read(pl.rollout("m.safetensors", "half.h5", 10, from_snapshot=-1))
    np.testing.assert_allclose(found.time, truth.time[10:])
    for name in truth:
        assert error(found[name].transpose(*truth[name].dims), truth[name][:, 10:]) < 1e-3


@pytest.mark.parametrize("noise", [0, 0.05])
@pytest.mark.parametrize("damping", [0, 1])
def test_a_network_is_split_unless_it_is_damped_though_the_mean_stays_zero(damping, noise):
    lines = runs(1) * np.exp(-damping * runs(1).time)
    pl.save_model(pl.train(with_noise(lines - lines.mean("x"), noise), **SMALL), "m.safetensors")
    if damping:
        with pytest.raises(pl.PrelowdError, match="a reaction or a source in u"):
            pl.rollout("m.safetensors", runs(2), 1)
    else:
        assert pl.rollout("m.safetensors", runs(2), 1).sizes["y"] == 32


def test_a_network_of_unknown_physics_is_not_split():
    noise = np.random.default_rng(0).normal(size=runs(1).shape)
    with pytest.raises(pl.PrelowdError, match="not known to be free of one"):
        pl.rollout(pl.train(runs(1).copy(data=noise), boundaries="periodic", **SMALL), runs(2), 1)
