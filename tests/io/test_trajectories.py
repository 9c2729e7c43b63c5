"""Datasets on the models' grid and back, against exact solutions."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import xarray as xr
from exact_cases import CELLS, CHEBYSHEV, NODES, TIMES, runs

from prelowd_hpc.errors import InputError
from prelowd_hpc.io.trajectories import Trajectories
from prelowd_hpc.numerics.data_info import DataInfo, unit_conversion
from prelowd_hpc.numerics.domain import Domain

KINDS = {"": "periodic", "neumann": "wall", "dirichlet": "fixed"}


def of(data, **options):
    return Trajectories.of(data.to_dataset() if isinstance(data, xr.DataArray) else data, **options)


def model(domain, **info):
    return SimpleNamespace(domain=domain, data_info=DataInfo(**info))


def noisy(u, level, seed=0):
    return u + level * float(u.std()) * np.random.default_rng(seed).normal(size=u.shape)


def back(data):
    return data.to_dataset(data.read(), data.dataset["time"].variable)


def test_clean_values_come_out_bit_for_bit():
    u = runs(2)
    data = of(u)
    assert np.array_equal(data.read(), u.values.astype("f4")[:, :, None])
    assert np.array_equal(np.stack([np.concatenate(list(one)) for one in data.blocks()]), data.read())
    assert np.array_equal(data.read(range(1, 3), slice(2, 9, 3)), data.read()[1:3, 2:9:3])
    assert (data.info.spacing, data.info.dt, data.info.time_units) == ((1 / 32, 1 / 32), 0.05, "s")


def test_order_and_direction_of_axes_change_nothing_and_come_back():
    u = runs(2)
    turned = u.isel(y=slice(None, None, -1)).transpose("y", "time", "x", "sample")
    assert np.array_equal(of(turned).read(), of(u).read())
    xr.testing.assert_allclose(back(of(turned))["u"], turned, atol=1e-6)
    assert np.array_equal(of(u.isel(time=slice(None, None, -1))).read(times=slice(1, 8, 2)), of(u).read()[:, 1:8:2])


@pytest.mark.parametrize("dims", [1, 2])
@pytest.mark.parametrize("walls", KINDS)
def test_nodes_are_moved_to_the_cell_centres_exactly_and_back(walls, dims):
    u = runs(dims, NODES, walls=walls)
    data = of(u)
    assert data.domain.boundaries == (KINDS[walls],) * dims
    assert data.info.spacing == (1 / 32,) * dims
    exact = runs(dims, CELLS if walls else NODES[:-1], walls=walls)
    np.testing.assert_allclose(data.read(dtype=float)[:, :, 0], exact, atol=1e-12)
    xr.testing.assert_allclose(back(data)["u"], u, atol=1e-6)


@pytest.mark.parametrize("x", [CELLS, NODES])
def test_fixed_values_are_found(x):
    data = of((runs(1, x, walls="dirichlet") + xr.DataArray(300 + 2.5 * x, dims="x")).rename("u"))
    assert data.domain.fixed_values == ((0, "u", 300.0, 302.5),)
    np.testing.assert_allclose(data.read()[:, :, 0], runs(1, walls="dirichlet") + 300 + 2.5 * CELLS, atol=1e-4)
    assert json.loads(back(data).attrs["fixed_values"]) == {"x": {"u": [300, 302.5]}}


@pytest.mark.parametrize(
    "x", [CHEBYSHEV, (1 - np.cos(np.pi * (np.arange(33) + 0.5) / 33)) / 2, NODES + 0.05 * np.sin(2 * np.pi * NODES)]
)
def test_stretched_nodes_are_interpolated(x):
    u = runs(1, x, walls="neumann")
    data = of(u)
    assert data.info.spacing == pytest.approx((1 / 32,))
    np.testing.assert_allclose(data.read()[:, :, 0], runs(1, walls="neumann"), atol=2e-3)
    xr.testing.assert_allclose(back(data)["u"], u, atol=4e-3)


def test_a_layer_that_uniform_points_would_miss_is_refused():
    u = runs(1, CHEBYSHEV, walls="dirichlet")
    with pytest.raises(InputError, match="Chebyshev nodes"):
        of((u + (1 + u.time) * np.tanh(u.x / 0.01) * np.tanh((1 - u.x) / 0.01)).rename("u"))


@pytest.mark.parametrize("rounded", [lambda x: x.astype("f4"), lambda x: x.round(4), lambda x: (x + 100).astype("f4")])
def test_rounded_coordinates_are_uniform(rounded):
    x, t = (np.arange(48) + 0.5) / 48, np.arange(21) / 30
    u = runs(1, x, t, count=2)
    data = of(u.assign_coords(x=rounded(x), time=rounded(t)))
    assert np.array_equal(data.read(), of(u).read())
    assert (*data.info.spacing, data.info.dt) == pytest.approx((1 / 48, 1 / 30), rel=1e-4)


def test_coordinates_that_only_count_are_unknown():
    info = of(runs(1, count=1).assign_coords(x=np.arange(32), time=np.arange(21))).info
    assert (info.spacing, info.dt) == ((None,), None)


def test_unequal_times_are_refused_by_name():
    with pytest.raises(InputError, match=r"not evenly spaced.*--snapshots :11"):
        of(runs(1, t=np.r_[TIMES[:11], 0.6, 0.7], count=1))


@pytest.mark.parametrize("noise", [0.01, 0.1])
@pytest.mark.parametrize("count", [1, 8])
@pytest.mark.parametrize("points", [32, 128])
@pytest.mark.parametrize("walls", KINDS)
def test_boundaries_are_decided_in_noise(walls, points, count, noise):
    x = (np.arange(points) + 0.5) / points
    data = of(noisy(runs(1, x, count=count, walls=walls), noise))
    assert (data.domain.boundaries, data.domain.grid) == ((KINDS[walls],), (points,))


@pytest.mark.parametrize("noise", [0, 0.05])
def test_a_field_that_is_flat_at_its_edges_is_periodic_or_as_the_model_has_it(noise):
    x, t = xr.DataArray(np.linspace(-8, 8, 200), dims="x"), xr.DataArray(np.linspace(0, 4, 30), dims="time")
    u = noisy((np.exp(-((x + 2 - 0.5 * t) ** 2) / (1 + 0.4 * t)) / np.sqrt(1 + 0.4 * t)).rename("u"), noise)
    data = of(u)
    assert (data.domain.boundaries, data.domain.grid) == (("periodic",), (200,))
    assert "fits wall, fixed as well" in data.decisions[0]
    assert of(u, like=model(Domain(("wall",)))).domain.boundaries == ("wall",)


def test_a_window_of_a_larger_box_is_open_and_a_stated_period_is_doubted():
    u = runs(1, 0.7 * CELLS)
    assert of(u).domain.boundaries == ("open",)
    assert "ends do not meet" in of(u.to_dataset().assign_attrs(boundaries="periodic")).warnings[0]


def test_a_normal_component_must_be_named():
    both = xr.Dataset({"h": runs(1, walls="neumann"), "hu": runs(1, walls="dirichlet")})
    with pytest.raises(InputError, match=r"unclear.*--vectors"):
        of(both)
    assert of(both.assign_attrs(vectors="hu")).domain.boundaries == ("wall",)


@pytest.mark.parametrize("prior", KINDS.values())
@pytest.mark.parametrize("walls", KINDS)
def test_one_snapshot_keeps_the_models_boundaries_unless_it_shows_others(walls, prior):
    start = runs(2, NODES, walls=walls, count=1).isel(sample=0, time=0)
    data = of(start, like=model(Domain((prior,))), training=False)
    assert data.shape == (1, 1, 1, 32, 32)
    assert data.domain.boundaries == (KINDS[walls],) * 2


def test_a_start_that_fits_nothing_is_refused():
    start = runs(2, 0.7 * CELLS, count=1).isel(sample=0, time=0)
    with pytest.raises(InputError, match=r"unclear.*--boundaries"):
        of(start, like=model(Domain(("periodic",))), training=False)


def test_values_are_taken_as_stored_on_request():
    u = runs(1, NODES, count=2).isel(x=slice(None, None, -1))
    assert np.array_equal(of(u, regrid=False).read()[:, :, 0], u.values.astype("f4"))


def test_a_small_variation_is_kept_by_an_offset():
    u = 1e5 + 1e-3 * runs(1)
    data = of(u)
    np.testing.assert_allclose(data.read()[:, :, 0] + (data.info.offsets[0] - 1e5), 1e-3 * runs(1), atol=1e-9)
    assert abs(back(data)["u"] - u).max() < 1e-9
    assert of(300 + 0.1 * runs(1), offsets=()).info.offsets == (0,)


def test_fields_get_the_models_names_order_units_and_offsets():
    kelvin, salt = 300 + runs(1), runs(1, seed=1)
    mine = xr.Dataset({"temp": (kelvin - 273.15).assign_attrs(units="degC"), "extra": salt, "salt": salt})
    like = model(Domain(("periodic",), ("salt", "T")), field_units=(None, "K"), offsets=(0.0, 300.0))
    with pytest.raises(InputError, match="--map T=temp"):
        of(mine, like=like)
    data = of(mine, like=like, mapping={"T": "temp"})
    np.testing.assert_allclose(data.read(), np.stack([salt, kelvin - 300], 2), atol=1e-6)
    xr.testing.assert_allclose(back(data), mine[["temp", "salt"]], atol=1e-6)


def test_vectors_gain_components():
    like = model(Domain(("periodic",), ("h", "hu"), vectors=(("hu",),)))
    planes = xr.Dataset({name: runs(2, count=1, seed=seed) for seed, name in enumerate(["hv", "h", "hu"])})
    assert of(planes, like=like).domain.vectors == (("hu", "hv"),)
    with pytest.raises(InputError, match="needs 2 components"):
        of(planes[["h", "hu"]], like=like)
    with pytest.raises(InputError, match="--vectors hu,hv"):
        of(planes, like=model(Domain(("periodic",), ("h", "hu"))))


@pytest.mark.parametrize(
    ("where", "value", "message"),
    [
        ((1, 4, 3), np.nan, "trajectory 1, snapshot 4: NaN"),
        ((1, 4, 3), 1e20, "trajectory 1, snapshot 4: values above"),
        ((2, slice(9, None)), 0, r"trajectory 2, snapshot 9: .* never written.*--snapshots :9"),
        ((2, slice(9, None)), np.nan, r"trajectory 2, snapshot 9: .* never written"),
    ],
)
def test_unfit_snapshots_are_named(where, value, message):
    u = runs(1, count=3)
    u[where] = value
    data = of(u)
    assert np.isfinite(data.read(times=slice(4))).all()
    with pytest.raises(InputError, match=message):
        data.read()


def test_units_are_converted_as_cf_spells_them():
    assert unit_conversion("km h-1", "m/s", "u") == pytest.approx((1 / 3.6, 0))
    assert unit_conversion("degC", "K", "T") == pytest.approx((1, 273.15))
    assert DataInfo(dt=100, time_units="ms").dt_ratio(DataInfo(dt=0.05, time_units="s")) == 2
    with pytest.raises(InputError, match="'m', which cannot be converted to 's'"):
        unit_conversion("m", "s", "u")
