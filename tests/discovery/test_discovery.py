"""The pipeline on arrays. The data comes from formulas and from SciPy's integrator, not from the product's solvers."""

import functools

import numpy as np
import pytest
import sympy
import torch
import xarray as xr
from scipy.integrate import solve_ivp
from scipy.ndimage import gaussian_filter

import prelowd_hpc as pl
from prelowd_hpc.discovery.equation import Equation
from prelowd_hpc.discovery.lift import lifted
from prelowd_hpc.discovery.model import EquationModel
from prelowd_hpc.discovery.pipeline import Options, discover_equation
from prelowd_hpc.discovery.statistics import noise_level
from prelowd_hpc.discovery.stepping import ControlledETDRK
from prelowd_hpc.numerics.domain import Domain


def smooth(shape, modes=4.0, size=0.5, seed=0):
    """Random periodic fields, (samples, channels, *grid)."""
    axes = range(2, len(shape))
    squares = sum(k**2 for k in np.meshgrid(*[np.fft.fftfreq(n, 1 / n) for n in shape[2:]], indexing="ij"))
    white = np.fft.fftn(np.random.default_rng(seed).normal(size=shape), axes=axes)
    u = np.fft.ifftn(white * np.exp(-squares / modes**2), axes=axes).real
    return size * u / u.std()


def d(u, length, order=1, axis=-1):
    n = u.shape[axis]
    symbol = (2j * np.pi * np.fft.rfftfreq(n, length / n)) ** order
    return np.moveaxis(np.fft.irfft(np.fft.rfft(np.moveaxis(u, axis, -1)) * symbol, n), -1, axis)


def laplace(u, length):
    return sum(d(u, length, 2, axis) for axis in range(2, u.ndim))


def solved(rate, start, dt, steps):
    times = dt * np.arange(steps + 1)
    flat = lambda t, y: rate(y.reshape(start.shape)).ravel()  # noqa: E731
    found = solve_ivp(flat, times[[0, -1]], start.ravel(), t_eval=times, rtol=1e-8, atol=1e-10).y
    return np.moveaxis(found.reshape(*start.shape, -1), -1, 1)


def noisy(u, share):
    return u + share * u.std() * np.random.default_rng(1).normal(size=u.shape)


def domain_of(u, vector=False):
    names = tuple("uvw"[: u.shape[2]])
    return Domain(("periodic",) * (u.ndim - 3), names, u.shape[3:], vectors=(names,) * vector)


def discovered(u, length, dt, vector=False, **options):
    spacing = [length / n for n in u.shape[3:]]
    return discover_equation(u, domain_of(u, vector), spacing, dt, Options(**options))


def coefficients(equation, field="u"):
    table = equation.table()
    return dict(table[table.field == field][["term", "coefficient"]].values)


def forecast_error(equation, truth, length, dt, vector=False):
    """At the last snapshot, over that of persistence."""
    model = EquationModel(lifted(equation, domain_of(truth, vector)), [length / n for n in truth.shape[3:]], dt)
    u = torch.from_numpy(truth[:, 0]).float()
    with torch.no_grad():
        for _ in range(truth.shape[1] - 1):
            u = model(u)
    return np.linalg.norm(u.numpy() - truth[:, -1]) / np.linalg.norm(truth[:, 0] - truth[:, -1])


def burgers_rate(u):
    return -0.5 * d(u**2, 16) + 0.1 * d(u, 16, 2)


@functools.cache
def burgers():
    return solved(burgers_rate, smooth((1, 1, 192)), 0.1, 100)


@functools.cache
def burgers_equation():
    return discovered(burgers(), 16, 0.1)


@pytest.mark.parametrize(("noise", "tolerance"), [(0, 1e-3), (0.01, 1e-2), (0.1, 5e-2)])
def test_one_noisy_trajectory_gives_exactly_the_true_terms(noise, tolerance):
    equation = discovered(noisy(burgers(), noise), 16, 0.1)
    assert coefficients(equation) == pytest.approx({"(u^2)_x": -0.5, "u_xx": 0.1}, rel=tolerance)
    assert equation.diagnosis.cause is None
    assert equation.diagnosis.noise == pytest.approx(noise, rel=0.1, abs=1e-5)


def test_the_standard_errors_are_of_the_size_of_the_true_errors():
    rng, scores = np.random.default_rng(0), []
    for _ in range(6):
        table = discovered(burgers() + 0.02 * rng.normal(size=burgers().shape), 16, 0.1).table()
        scores += list((table.coefficient - [-0.5, 0.1]) / table.error)
        assert table.inclusion.min() > 0.9
    assert 0.3 < np.sqrt(np.mean(np.square(scores))) < 3


def test_the_noise_level_ignores_a_front():
    front = np.sign(np.arange(200) - 60 - np.arange(50)[:, None])[None]
    assert noise_level(front + 0.01 * np.random.default_rng(0).normal(size=front.shape)) == pytest.approx(
        0.01, rel=0.15
    )


def test_coupled_fields_with_dispersion():
    def schroedinger(w):
        u, v = w[:, 0], w[:, 1]
        return np.stack([-0.5 * d(v, 30, 2) - (u**2 + v**2) * v, 0.5 * d(u, 30, 2) + (u**2 + v**2) * u], 1)

    u = solved(schroedinger, smooth((1, 2, 128), size=0.3), 0.05, 120)
    equation = discovered(noisy(u, 0.01), 30, 0.05)
    assert coefficients(equation, "v") == pytest.approx({"u_xx": 0.5, "u^3": 1, "u v^2": 1}, rel=0.01)
    assert forecast_error(equation, u[:, :30], 30, 0.05) < 0.01


def test_snapshots_that_are_far_apart_are_finished_through_the_integrator():
    u = solved(lambda u: 0.1 * d(u, 20, 2) + u - u**3, smooth((16, 1, 96)), 1.5, 2)
    assert coefficients(discovered(u, 20, 1.5)) == pytest.approx({"u": 1, "u^3": -1, "u_xx": 0.1}, rel=1e-3)


def test_the_time_stepping_error_of_the_datas_solver_buys_no_term():
    def rate(u):
        return 0.05 * d(u, 16, 2) + u - u**3

    states = [smooth((16, 1, 32), 2, 1.0)]
    for _ in range(40):  # Heun's method, which errs by several percent where u starts far from 1
        slope = rate(states[-1])
        states.append(states[-1] + 0.05 * (slope + rate(states[-1] + 0.1 * slope)))
    equation = discovered(np.stack(states[::2], 1), 16, 0.2)
    assert coefficients(equation) == pytest.approx({"u": 1, "u^3": -1, "u_xx": 0.05}, rel=3e-3)


def test_the_units_of_the_data_do_not_matter():
    equation = discovered(1e15 * burgers(), 16e-9, 1e-7)
    assert coefficients(equation) == pytest.approx({"(u^2)_x": -0.5e-18, "u_xx": 1e-13}, rel=1e-3, abs=0)
    assert forecast_error(equation, 1e15 * burgers()[:, :5], 16e-9, 1e-7) < 1e-3


def test_a_users_term_enters_the_library():
    u = solved(lambda u: 0.1 * d(u, 16, 2) + np.sin(3 * u), smooth((4, 1, 128), size=1), 0.02, 40)
    equation = discovered(u, 16, 0.02, terms=("sin(3*u)", "exp(-u^2)"))
    assert coefficients(equation) == pytest.approx({"sin(3*u)": 1, "u_xx": 0.1}, rel=1e-3)


@pytest.mark.parametrize(
    ("term", "words"),
    [("sin(w)", "names w"), ("u.real", "cannot be part"), ("print(u)", "cannot be part"), ("sin(u", "no formula")],
)
def test_a_term_that_is_no_formula_in_the_fields_is_refused(term, words):
    with pytest.raises(pl.PrelowdError, match=words):
        discovered(burgers(), 16, 0.1, terms=(term,))


def test_the_equation_as_text_latex_and_sympy():
    equation, (x, t) = burgers_equation(), sympy.symbols("x t")
    assert str(equation) == "u_t = -0.5 (u^2)_x + 0.1 u_xx"
    assert r"{u}_{t} &= -0.5\,{(u^2)}_{x} + 0.1\,{u}_{xx}" in equation.latex()
    assert equation.latex() in equation._repr_markdown_()
    rate = equation.sympy()["u"].subs(sympy.Function("u")(x, t), sympy.sin(x)).doit()
    assert float(rate.subs(x, 1)) == pytest.approx(-np.sin(1) * np.cos(1) - 0.1 * np.sin(1), rel=1e-4)
    assert Equation.from_dict(equation.to_dict()) == equation


def test_a_changed_coefficient_is_forecast():
    truth = solved(lambda u: burgers_rate(u) + 0.2 * d(u, 16, 2), burgers()[:, 0], 0.1, 1)
    model = EquationModel(burgers_equation(), [16 / 192], 0.1).with_coefficient("u_xx", 0.3)
    np.testing.assert_allclose(model(torch.from_numpy(truth[:, 0])).detach(), truth[:, 1], atol=1e-5)
    with pytest.raises(pl.PrelowdError, match=r"The terms are: \(u\^2\)_x of u; u_xx of u"):
        model.with_coefficient("u_xxx", 1)


def swift_hohenberg(u):
    return -0.5 * u - 2 * laplace(u, 30) - laplace(laplace(u, 30), 30) - u**3


def test_the_lift_is_isotropic_and_names_the_other_that_fits():
    equation = discovered(solved(swift_hohenberg, smooth((4, 1, 40)), 0.1, 20), 30, 0.1)
    plane = solved(swift_hohenberg, smooth((1, 1, 24, 24), 3), 0.1, 10)
    assert forecast_error(equation, plane, 30, 0.1) < 1e-3
    (note,) = lifted(equation, domain_of(plane)).notes
    assert "lifted to u_xxxx + 2 u_xxyy + u_yyyy. The lines fit these as well: u_xxxx + u_yyyy." in note


def test_target_samples_decide_between_lifts():
    def by_axis(u):
        return -sum(d(u, 30, 4, axis) for axis in range(2, u.ndim)) - u**3

    plane = solved(by_axis, smooth((1, 1, 24, 24), 3), 0.1, 12)
    equation = discovered(solved(by_axis, smooth((4, 1, 40)), 0.1, 20), 30, 0.1)
    decided = discover_equation(plane, domain_of(plane), [1.25] * 2, 0.1, prior=lifted(equation, domain_of(plane)))
    assert coefficients(decided) == pytest.approx({"u_xxxx + u_yyyy": -1, "u^3": -1}, rel=1e-3)
    assert forecast_error(equation, plane, 30, 0.1) > 0.01


def test_a_viscosity_that_differs_along_and_across_the_line_lifts_to_the_gradient_of_the_divergence():
    def compressible(w):
        axes = range(2, w.ndim)
        divergence, rate = sum(d(w[:, a - 2, None], 16, 1, a) for a in axes), 0.1 * laplace(w, 16)
        for a in axes:
            rate -= w[:, a - 2, None] * d(w, 16, 1, a)
            rate[:, a - 2, None] += 0.2 * d(divergence, 16, 1, a)
        return rate

    equation = discovered(solved(compressible, smooth((6, 2, 64), 3, 0.2), 0.1, 20), 16, 0.1, vector=True)
    plane = solved(compressible, smooth((1, 2, 32, 32), 2, 0.2), 0.1, 10)
    assert forecast_error(equation, plane, 16, 0.1, vector=True) < 1e-3


def navier_stokes(w, force=0.0):
    """On a box of side 2 pi, with a viscosity of 0.05 and the 2/3 rule."""
    axes, n = tuple(range(2, w.ndim)), w.shape[-1]
    k = np.array(np.meshgrid(*[np.fft.fftfreq(n, 1 / n)] * len(axes), indexing="ij"))
    kept = (abs(k) <= n / 3).all(0)
    u = np.fft.ifftn(np.fft.fftn(w, axes=axes) * kept, axes=axes).real
    rate = np.fft.fftn(force - sum(u[:, a - 2, None] * d(u, 2 * np.pi, 1, a) for a in axes), axes=axes) * kept
    rate -= k * (k * rate).sum(1, keepdims=True) / np.maximum((k**2).sum(0), 1)
    return np.fft.ifftn(rate, axes=axes).real + 0.05 * laplace(w, 2 * np.pi)


def test_forced_navier_stokes_from_noisy_2d_runs_forecasts_a_taylor_green_vortex():
    stream, y = smooth((2, 1, 32, 32), 2.5, 0.4), np.arange(32) * 2 * np.pi / 32
    start = np.concatenate([-d(stream, 2 * np.pi, 1, 3), d(stream, 2 * np.pi, 1, 2)], 1)
    force = np.array([0.3, 0])[:, None, None] * np.sin(2 * y)
    runs = solved(lambda w: navier_stokes(w, force), start, 0.1, 30)
    equation = discovered(noisy(runs, 0.01), 2 * np.pi, 0.1, vector=True)
    truth = {"sin(2*y)": 0.3, "(u^2)_x + (u v)_y": -1, "u_xx + u_yy": 0.05}
    assert coefficients(equation) == pytest.approx(truth, rel=0.01)
    assert str(equation).endswith("- p_y\nu_x + v_y = 0")

    x, y, z = np.meshgrid(*[np.arange(16) * 2 * np.pi / 16] * 3, indexing="ij")
    vortex = np.stack([np.sin(x) * np.cos(y) * np.cos(z), -np.cos(x) * np.sin(y) * np.cos(z), 0 * x])[None]
    unforced = equation.with_coefficient("sin(2*y)", 0)
    assert forecast_error(unforced, solved(navier_stokes, vortex, 0.1, 20), 2 * np.pi, 0.1, vector=True) < 0.01


def test_much_noise_is_diagnosed():
    assert discovered(noisy(burgers()[:, :30, :, ::3], 0.5), 16, 0.1).diagnosis.cause == "noise"


def test_snapshots_too_far_apart_are_diagnosed():
    k, times = np.arange(49), np.arange(25)[:, None]  # u_t = -u_xxx turns most waves many times between two snapshots
    u = np.fft.irfft(np.fft.rfft(smooth((1, 1, 96), 6)) * np.exp(1.3j * k**3 * times))[:, :, None]
    equation = discovered(u, 2 * np.pi, 1.3)
    assert equation.diagnosis.cause == "time step"
    assert "too far apart" in str(equation)


def test_smooth_noise_is_not_mistaken_for_missing_terms():
    noise = gaussian_filter(np.random.default_rng(0).normal(size=burgers().shape), (0, 1, 0, 1.5), mode="wrap")
    equation = discovered(burgers() + 0.02 * burgers().std() * noise / noise.std(), 16, 0.1)
    assert coefficients(equation) == pytest.approx({"(u^2)_x": -0.5, "u_xx": 0.1}, rel=0.03)
    assert equation.diagnosis.cause is None
    assert "noise" in equation.diagnosis.text


def test_terms_that_the_data_cannot_tell_apart_are_named():
    wave = np.exp(-0.05 * np.arange(30))[:, None] * np.sin(2 * np.pi * np.arange(64) / 64)
    assert "a multiple of u_xx as well as it fits u." in discovered(wave[None, :, None], 1, 1).summary()
    assert not burgers_equation().notes
    assert discovered(noisy(wave[None, :, None], 0.003), 1, 1).diagnosis.cause == "noise"


def test_the_fluxes_of_eulers_equations_are_found_through_shocks_and_forecast_stably():
    def rate(w):
        """Rusanov's scheme, with a viscosity that is the same everywhere."""
        rho, m, energy = w.swapaxes(0, 1)
        pressure = 0.4 * (energy - m**2 / rho / 2)
        flux = np.stack([m, m**2 / rho + pressure, m / rho * (energy + pressure)], 1)
        left, right = np.roll(flux + 1.5 * w, 1, -1), np.roll(flux - 1.5 * w, -1, -1)
        return (left - right) / 2 - 1.5 * w

    rho, v, p = (
        np.random.default_rng(0).uniform([0.5, -0.5, 0.5], [1, 0.5, 1], (6, 4, 3)).repeat(16, 1).transpose(2, 0, 1)
    )
    u = solved(rate, np.stack([rho, rho * v, p / 0.4 + rho * v**2 / 2], 1), 0.25, 40)
    equation = discovered(u, 64, 0.25)
    assert coefficients(equation, "v") == pytest.approx({"w_x": -0.4, "(v^2 / u)_x": -0.8, "v_xx": 0.75}, rel=0.01)
    assert forecast_error(equation, u[:1], 64, 0.25) < 0.01


def test_an_unresolved_grid_is_diagnosed():
    u = solved(lambda u: -0.5 * d(u**2, 16) + 0.04 * d(u, 16, 2), smooth((2, 1, 256)), 0.1, 60)
    assert discovered(u[..., ::16], 16, 0.1).diagnosis.cause == "grid"


def test_missing_terms_are_diagnosed_and_the_fit_is_not_shown_as_the_equation():
    u = solved(lambda u: burgers_rate(u) + 0.1 * np.roll(u, 40, -1), smooth((4, 1, 128), size=0.3), 0.1, 40)
    equation = discovered(u, 16, 0.1)
    assert equation.diagnosis.cause == "missing terms"
    assert str(equation).startswith("The fit is poor")


@pytest.mark.parametrize("kind", ["white", "smooth", "walk"])
def test_data_that_no_pde_made_gives_no_equation(kind):
    white = np.random.default_rng(0).normal(size=(4, 48, 1, 48))
    u = {"white": white, "smooth": smooth((4, 1, 48, 48)).swapaxes(1, 2), "walk": white.cumsum(1)}[kind]
    equation = discovered(np.ascontiguousarray(u), 1, 1)
    assert str(equation).startswith("No equation was found")
    assert "u_t" not in equation.summary()
    with pytest.raises(pl.PrelowdError, match="No equation was found"):
        equation.sympy()


def test_mirror_symmetry_bars_a_drift():
    u = solved(lambda u: 0.1 * d(u, 16, 2) - 0.01 * d(u, 16), smooth((2, 1, 48)), 0.1, 20)
    assert set(coefficients(discovered(u, 16, 0.1))) == {"u_x", "u_xx"}
    assert set(coefficients(discovered(u, 16, 0.1, mirror=True))) == {"u_xx"}


def dataset(u, length, dt, first=0.0):
    coords = {"time": dt * np.arange(u.shape[1]), "x": first + length * np.arange(u.shape[-1]) / u.shape[-1]}
    return xr.Dataset({"u": (("sample", "time", "x"), u[:, :, 0].astype(np.float32))}, coords)


def test_a_field_far_from_zero_is_expanded_about_its_mean():
    u = solved(lambda u: 0.1 * d(u, 16, 2) + u - u**3, smooth((4, 1, 96), 6, 0.3), 0.05, 60)
    data = dataset(300 + u, 16, 0.05)
    model = pl.discover(data)
    assert coefficients(model.equation()) == pytest.approx({"(u - 300)": 1, "(u - 300)^3": -1, "u_xx": 0.1}, rel=1e-3)
    np.testing.assert_allclose(pl.rollout(model, data.isel(time=[0]), 60).u, data.u, atol=1e-3)


@pytest.mark.parametrize("terms", [[], ["x^2 * u"]])
def test_a_potential_is_written_in_the_datas_coordinates_and_stays_there_on_another_grid(terms):
    def run(first, points):
        x = first + 16 * np.arange(points) / points
        start = np.exp(-((x - 1) ** 2)) * np.cos(2 * x)
        return dataset(
            solved(lambda u: 0.1 * d(u, 16, 2) - 0.3 * x**2 * u, start[None, None], 0.05, 40), 16, 0.05, first
        )

    model, truth = pl.discover(run(-8, 128), boundaries="periodic", terms=terms), run(-6.5, 96)
    assert sorted(model.equation().coefficients) == pytest.approx([-0.3, 0.1], rel=1e-3)
    np.testing.assert_allclose(pl.rollout(model, truth.isel(time=[0]), 40).u, truth.u, atol=1e-4)


@pytest.mark.parametrize("noise", [0, 0.01])
def test_a_steady_forcing_of_any_shape_is_found_beside_the_terms(noise):
    heating = 0.3 * np.exp(-((np.arange(128) / 8 - 8) ** 2))
    u = solved(lambda u: burgers_rate(u) + heating - heating.mean(), smooth((2, 1, 128), 3), 0.05, 60)
    equation = discovered(noisy(u, noise), 16, 0.05)
    assert coefficients(equation) == pytest.approx({"(u^2)_x": -0.5, "u_xx": 0.1}, rel=0.02)
    assert str(equation).endswith("+ forcing(x)")
    assert forecast_error(equation, u, 16, 0.05) < 0.02


def test_fast_diffusion_is_the_laplacian_of_a_reciprocal():
    u = solved(lambda u: -0.05 * d(1 / u, 16, 2), np.exp(smooth((1, 1, 128), 5, 0.4)), 0.05, 60)
    assert coefficients(discovered(u, 16, 0.05)) == pytest.approx({"(1 / u)_xx": -0.05}, rel=1e-3)


def test_isolated_outliers_are_replaced_and_counted():
    u, rng = noisy(burgers(), 0.01), np.random.default_rng(0)
    u[0, 2 + 3 * np.arange(30), 0, rng.integers(1, 191, 30)] += rng.choice([-2, 2], 30)
    equation = discovered(u, 16, 0.1)
    assert coefficients(equation) == pytest.approx({"(u^2)_x": -0.5, "u_xx": 0.1}, rel=0.01)
    assert "30 isolated outliers were replaced" in equation.summary()


def test_a_window_cut_from_a_run_needs_no_boundary_condition():
    model = pl.discover(dataset(burgers(), 16, 0.1).isel(x=slice(30, 150)), boundaries="open")
    assert coefficients(model.equation()) == pytest.approx({"(u^2)_x": -0.5, "u_xx": 0.1}, rel=1e-3)


def test_the_cut_off_of_the_datas_dealiasing_is_fitted():
    def low(u):
        return np.fft.irfft(np.fft.rfft(u) * (np.arange(25) <= 14))

    u = solved(lambda u: -0.5 * d(low(low(u) ** 2), 16) + 0.05 * d(u, 16, 2), smooth((4, 1, 48), 5), 0.1, 30)
    equation = discovered(u, 16, 0.1)
    assert equation.discretization.dealias == pytest.approx(14 / 24)
    assert coefficients(equation) == pytest.approx({"(u^2)_x": -0.5, "u_xx": 0.05}, rel=1e-3)


def test_a_reaction_that_the_datas_solver_filtered_as_a_whole_is_forecast_so_in_2d():
    def runs(start):
        def low(u):
            axes = range(2, u.ndim)
            kept = np.all(np.meshgrid(*[abs(np.fft.fftfreq(32, 1 / 32)) <= 7 for _ in axes]), 0)
            return np.fft.ifftn(np.fft.fftn(u, axes=axes) * kept, axes=axes).real

        return solved(lambda u: 0.01 * laplace(u, 16) + low(u) - low(u) ** 3, start, 0.2, 20)

    equation = discovered(runs(smooth((8, 1, 32), 5)), 16, 0.2)
    assert coefficients(equation) == pytest.approx({"u": 1, "u^3": -1, "u_xx": 0.01}, rel=1e-3)
    assert "the whole reaction see the lowest 44%" in equation.summary()
    assert forecast_error(equation, runs(smooth((1, 1, 32, 32), 5)), 16, 0.2) < 1e-3


@pytest.mark.parametrize(("seed", "diffusivity"), [(0, 5e-6), (1, 1.5e-5)])
def test_no_term_is_bought_to_mimic_the_filter_of_the_datas_solver(seed, diffusivity):
    """Gray-Scott, whose false terms fit so well that the true filter is worse until they are fitted anew."""

    def rate(state):
        u, v = np.fft.irfft(np.fft.rfft(state) * (np.arange(33) <= 15)).swapaxes(0, 1)
        diffusion = diffusivity * np.array([[2], [1]]) * d(state, 1, 2)
        return diffusion + np.stack([0.04 * (1 - u) - u * v**2, u * v**2 - 0.1 * v], 1)

    blobs = np.exp(-((np.arange(64) / 64 - 0.5) ** 2) / np.random.default_rng(seed).uniform(0.002, 0.02, (8, 1)))
    equation = discovered(solved(rate, np.stack([1 - 0.5 * blobs, 0.4 * blobs], 1), 4, 30), 1, 4)
    assert equation.discretization == (0, 15 / 32, False, True)
    expected = [-1, -0.1, -0.04, diffusivity, 2 * diffusivity, 0.04, 1]
    assert sorted(equation.coefficients) == pytest.approx(expected, rel=2e-3)


def test_noise_in_a_start_does_not_shorten_the_steps_of_a_dispersive_equation(monkeypatch):
    u = solved(lambda u: -3 * d(u**2, 20) - d(u, 20, 3), smooth((1, 1, 64), 3, 0.3), 0.05, 80)
    model, shares, step = (
        EquationModel(discovered(noisy(u, 0.01), 20, 0.05), [20 / 64], 0.05),
        [],
        ControlledETDRK._step,
    )
    monkeypatch.setattr(ControlledETDRK, "_step", lambda *given: shares.append(given[-1]) or step(*given))
    start, counts = torch.from_numpy(noisy(u, 0.01)[:, 0]), []
    for one in (model, model.with_tolerance(model.equation().step_tolerance)):
        with torch.no_grad():
            assert np.std(one(start).numpy() - u[:, 1]) < 0.013 * u.std()
        counts.append(len(shares) - sum(counts))
    assert counts[0] < counts[1] / 3
