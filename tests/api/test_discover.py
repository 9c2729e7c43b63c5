"""`pl.discover` and `prelowd fit` as a user meets them. The data are exact solutions of linear equations."""

import numpy as np
import pytest
import xarray as xr
from exact_cases import runs
from helpers import invoke

import prelowd_hpc as pl


def hyperdiffusion(dims, power):
    """Of u_t = -0.001 (k_x^4 + k_y^4) u for a `power` of 4, and of the biharmonic operator for one of 2."""
    rng, x = np.random.default_rng(dims), 2 * np.pi * np.arange(24) / 24
    k = np.array(np.meshgrid(*[np.fft.fftfreq(24, 1 / 24)] * dims, indexing="ij"))
    axes, t = tuple(range(-dims, 0)), 0.5 * np.arange(12).reshape(-1, *[1] * dims)
    modes = np.fft.fftn(rng.normal(size=(6 if dims == 1 else 1, 1, *k.shape[1:])), axes=axes) * (abs(k) <= 5).all(0)
    u = np.fft.ifftn(modes * np.exp(-0.001 * t * (k**power).sum(0) ** (4 // power)), axes=axes).real
    coords = {"time": t.ravel()} | dict.fromkeys("xy"[:dims], x)
    return pl.read(xr.DataArray(u, dims=("sample", *coords), coords=coords, name="u"), boundaries="periodic")


def error_of(model, truth):
    return float(abs(pl.rollout(model, truth, 11).u - truth.u).max() / truth.u.std())


def test_fit_prints_the_equation_in_the_datas_names_and_units_and_the_file_keeps_it():
    runs(1).rename("salt").assign_attrs(units="g/kg").to_netcdf("lines.nc")
    said = invoke("fit", "lines.nc", "-o", "pde.safetensors").output
    assert "salt_t = -0.2 salt_x + 0.002 salt_xx" in said
    assert "Units: salt in g/kg, x in m, t in s." in said
    assert pl.load_model("pde.safetensors").equation().summary().splitlines()[1] in said


def test_fit_says_so_if_no_pde_made_the_data():
    runs(1).copy(data=np.random.default_rng(0).normal(size=runs(1).shape)).to_netcdf("noise.nc")
    said = invoke("fit", "noise.nc", "--boundaries", "periodic", "-o", "pde.safetensors").output
    assert "No equation was found" in said
    assert "u_t" not in said


def test_a_changed_coefficient_is_saved_and_forecast_in_2d():
    pl.save_model(pl.discover(runs(1)).with_coefficient("u_xx", 0.005), "pde.safetensors")
    truth = runs(2, nu=0.005)
    np.testing.assert_allclose(pl.rollout("pde.safetensors", truth, 20).u, truth, atol=1e-4)


def test_the_user_or_one_sample_chooses_the_lift():
    model, isotropic, by_axis = pl.discover(hyperdiffusion(1, 4)), hyperdiffusion(2, 2), hyperdiffusion(2, 4)
    assert error_of(model, isotropic) < 1e-3 < 0.1 < error_of(model, by_axis)
    assert error_of(model.with_lift("axes"), by_axis) < 1e-3
    assert error_of(pl.discover(hyperdiffusion(1, 4), lift="axes"), by_axis) < 1e-3
    assert error_of(pl.discover(by_axis, model=model), by_axis) < 1e-3
    with pytest.raises(pl.PrelowdError, match="'isotropic' or 'axes'"):
        model.with_lift("axis")


def test_a_noisy_sample_does_not_spoil_an_equation_that_fits_it():
    model, truth = pl.discover(hyperdiffusion(1, 4)), hyperdiffusion(2, 2)
    noise = 0.03 * float(truth.u.std()) * np.random.default_rng(0).normal(size=truth.u.shape)
    assert error_of(pl.discover(truth.copy(data={"u": truth.u.values + noise}), model=model), truth) < 1e-3
