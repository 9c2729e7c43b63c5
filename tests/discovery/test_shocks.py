"""Conservation laws with shocks. Data and expected values are exact solutions of Riemann problems."""

import dataclasses
import functools
import logging

import numpy as np
import pytest
import riemann
import torch
import xarray as xr
from helpers import invoke, run_in_process
from simulated_gpu import is_on_gpu, simulated_gpu

import prelowd_hpc as pl
from prelowd_hpc.discovery.equation import Equation
from prelowd_hpc.discovery.lift import lifted
from prelowd_hpc.discovery.model import EquationModel
from prelowd_hpc.discovery.pipeline import Options, discover_equation
from prelowd_hpc.discovery.terms import Part, Term, Variable, product
from prelowd_hpc.experiments.workspace import Workspace
from prelowd_hpc.kernels import sweep
from prelowd_hpc.numerics.domain import Domain

SOD = (1, 0, 1), (0.125, 0, 0.1)


def law(domain, fluxes, sources=()):
    """Each of them is (field, coefficient, {variable: power})."""

    def term(field, derivative, powers):
        factors = ((Variable(one) if isinstance(one, str) else one, power) for one, power in powers.items())
        return Term((Part(field, derivative, product(factors)),))

    terms = [term(field, (0,), powers) for field, _, powers in fluxes] + [term(f, (), p) for f, _, p in sources]
    blank = Equation(domain, (), dict.fromkeys(domain.channels, (0.1, 1.0)), 1.0, 1.0, scheme="finite-volume")
    return blank.with_terms(terms, [-one[1] for one in fluxes] + [one[1] for one in sources])


def euler(*boundaries):
    """Its channels are rho, m, E and then the further components of m."""
    fluxes = [("rho", 1, {"m": 1}), ("m", 0.8, {"m": 2, "rho": -1}), ("m", 0.4, {"E": 1})]
    fluxes += [("E", 1.4, {"m": 1, "E": 1, "rho": -1}), ("E", -0.2, {"m": 3, "rho": -2})]
    line = law(Domain(boundaries[:1], ("rho", "m", "E"), vectors=(("m",),)), fluxes)
    return lifted(line, dataclasses.replace(line.domain.extended([8] * len(boundaries)), boundaries=boundaries))


def burgers(boundary="open", sources=(), **domain):
    return law(Domain((boundary,), **domain), [("u", 0.5, {"u": 2})], sources)


def solved(equation, start, time):
    """On the unit box, from one start."""
    model = EquationModel(equation, [1 / n for n in start.shape[1:]], time)
    return model(start[None].astype(np.float32))[0]


def error(u, truth):
    return np.abs(u - truth).sum() / np.abs(truth).sum()


def riemann_error(equation, solution, time, cells=200):
    u = solved(equation, riemann.cell_averages(solution, cells, 0), time)
    return u, error(u, riemann.cell_averages(solution, cells, time))


def rough_gas(*grid, samples=2):
    """Cells that differ by two orders of magnitude in density and pressure, and fly apart faster than sound."""
    rng = np.random.default_rng(0)
    density, pressure = 10 ** rng.uniform(-2, 0, (2, samples, 1, *grid))
    momentum = density * rng.uniform(-2, 2, (samples, len(grid), *grid))
    energy = pressure / 0.4 + np.square(momentum).sum(1, keepdims=True) / density / 2
    return torch.from_numpy(np.concatenate([density, momentum[:, :1], energy, momentum[:, 1:]], 1))


def test_the_exact_solver_has_the_published_plateaus_of_sods_problem():
    density, momentum, _ = riemann.gas(*SOD, np.array([0.5, 1.3]))
    np.testing.assert_allclose([*density, momentum[0] / density[0]], [0.42632, 0.26557, 0.92745], rtol=1e-4)


@pytest.mark.parametrize(
    ("left", "right", "time", "most"),
    [
        (*SOD, 0.2, 0.005),
        ((1, 0.75, 1), SOD[1], 0.2, 0.003),  # a sonic point in the rarefaction
        ((1, -2, 0.4), (1, 2, 0.4), 0.15, 0.015),  # nearly a vacuum
        ((1, 0, 1000), (1, 0, 0.01), 0.012, 0.015),
    ],
)
def test_shock_tubes_keep_a_positive_density_and_pressure(left, right, time, most):
    (density, momentum, energy), left = riemann_error(euler("open"), functools.partial(riemann.gas, left, right), time)
    assert left < most
    assert density.min() > 0
    assert (energy - momentum**2 / density / 2).min() > 0


def test_a_contact_at_rest_stays_sharp():
    _, left = riemann_error(euler("open"), functools.partial(riemann.gas, (1, 0, 1), (0.2, 0, 1)), 0.3)
    assert left < 1e-5


def test_a_dam_breaks_onto_a_dry_bed_as_ritter_found():
    def ritter(speeds):
        depth = (2 - (speeds := speeds.clip(-1, 2))) ** 2 / 9
        return np.stack([depth, depth * 2 / 3 * (1 + speeds)])

    fluxes = [("h", 1, {"m": 1}), ("m", 1, {"m": 2, "h": -1}), ("m", 0.5, {"h": 2})]
    u, left = riemann_error(law(Domain(("open",), ("h", "m"), vectors=(("m",),)), fluxes), ritter, 0.2)
    assert left < 0.01
    assert u[0].min() >= 0


def test_a_users_flux_that_is_not_convex_and_has_no_speed_at_either_state_gives_the_entropy_solution():
    buckley_leverett = Variable("a0**2 / (a0**2 + 0.5 * (1 - a0)**2)", arguments=("u",))
    solution = functools.partial(riemann.scalar, lambda u: u**2 / (u**2 + 0.5 * (1 - u) ** 2), 1, 0)
    u, left = riemann_error(law(Domain(("open",)), [("u", 1, {buckley_leverett: 1})]), solution, 0.25)
    assert left < 0.005
    assert 0 <= u.min() <= u.max() <= 1


def test_smooth_flow_along_a_diagonal_converges_at_second_order():
    def wave(cells, time):
        x = (np.arange(cells) + 0.5) / cells
        density = 1 + 0.3 * np.sin(2 * np.pi * (x + x[:, None] - 1.5 * time))
        return np.stack([density, density, 2.5 + 0.625 * density, 0.5 * density])

    errors = [error(solved(euler("periodic", "periodic"), wave(n, 0), 0.3), wave(n, 0.3)) for n in (32, 64)]
    assert errors[1] < min(errors[0] / 3.4, 5e-4)


def test_the_lift_carries_a_velocity_across_the_line_with_the_flow_and_counts_it_in_the_pressure():
    """Sod's tube along y, seen from a frame that moves along x."""

    def tube(time):
        density, momentum, energy = riemann.cell_averages(functools.partial(riemann.gas, *SOD), 200, time)
        return np.stack([density, 1.5 * density, energy + 1.125 * density, momentum])[:, None].repeat(3, 1)

    assert error(solved(euler("periodic", "open"), tube(0), 0.2), tube(0.2)) < 0.005


def test_a_wall_reflects_like_the_mirror_image():
    def solution(speeds):
        return riemann.gas((1, 1, 1), (1, -1, 1), speeds)

    start, truth = (riemann.cell_averages(solution, 400, time)[:, 200:] for time in (0, 0.1))
    # The far wall's rarefaction has not reached the nearer half.
    assert error(solved(euler("wall"), start, 0.2)[:, :100], truth[:, :100]) < 0.005


def test_a_fixed_value_flows_in_as_a_shock():
    u = solved(burgers("fixed", fixed_values=((0, "u", 1.0, 0.0),)), np.zeros((1, 100)), 0.8)
    assert error(u[0], 1.0 * (np.arange(100) < 40)) < 0.015


def test_a_source_and_a_parameter_slow_each_samples_shock():
    """With u_t + (u^2 / 2)_x = -k u, a step of height 1 decays, and moves by (1 - exp(-k t)) / (2 k)."""
    equation = burgers(sources=[("u", -1, {"u": 1, "k": 1})], channels=("u", "k"), parameters=("k",))
    x, k = (np.arange(200) + 0.5) / 200, np.array([[0.5], [2.0]])
    u = EquationModel(equation, [1 / 200], 1.0)(np.stack(np.broadcast_arrays(1.0 * (x < 0.25), k), 1))
    assert error(u[:, 0], np.exp(-k) * (x < 0.25 + (1 - np.exp(-k)) / (2 * k))) < 0.01
    assert (u[:, 1] == k).all()


def test_the_compiled_sweeps_equal_torchs_and_conserve_and_stay_positive_in_3d(monkeypatch):
    model = EquationModel(euler("periodic", "wall", "periodic"), [0.1, 0.2, 0.15], 0.03).double().requires_grad_(False)
    start, threads = rough_gas(6, 11, 19), torch.get_num_threads()
    with monkeypatch.context() as patch:
        patch.setattr("prelowd_hpc.discovery.flux.sweep_in_torch", None)
        u, alone = model(start), model(start[1:])
        patch.setattr(torch, "get_num_threads", lambda: threads + 1)
        assert torch.equal(model(start), u)
    assert torch.equal(alone, u[1:])
    kept = [0, 1, 2, 4]  # a wall exerts a force
    torch.testing.assert_close(u.sum((2, 3, 4))[:, kept], start.sum((2, 3, 4))[:, kept], rtol=1e-12, atol=1e-11)
    assert u[:, 0].min() > 0
    assert (u[:, 2] - u[:, [1, 3, 4]].square().sum(1) / u[:, 0] / 2).min() > 0
    monkeypatch.setenv("PRELOWD_KERNELS", "off")
    torch.testing.assert_close(model(start), u, rtol=1e-9, atol=1e-9)


def test_gradients_match_finite_differences():
    model = EquationModel(euler("periodic"), [1 / 16], 0.03).double()
    start, weights = rough_gas(16, samples=1).requires_grad_(), torch.linspace(0, 1, 16) ** 2
    (model(start) * weights).sum().backward()
    direction = torch.randn(start.shape, generator=torch.Generator().manual_seed(0)).double()
    gains, ends = model.gains.detach().clone(), []
    with torch.no_grad():
        for step in (1e-8, -1e-8):
            model.gains.copy_(gains + step * torch.arange(5).double())
            ends.append((model(start + step * direction) * weights).sum())
    expected = (start.grad * direction).sum() + model.gains.grad @ torch.arange(5).double()
    assert (ends[0] - ends[1]).item() / 2e-8 == pytest.approx(expected.item(), rel=1e-4)


def test_on_a_simulated_gpu_no_tensor_stays_behind():
    model = EquationModel(burgers("wall", [("u", -1, {"u": 1})]), [0.1], 0.1).requires_grad_(False)
    expected = model(start := torch.linspace(-1, 1, 10).view(1, 1, -1))
    with simulated_gpu():
        u = model.to("cuda")(start.to("cuda"))
        assert is_on_gpu(u)
        torch.testing.assert_close(u.cpu(), expected)


def test_a_start_with_a_negative_density_ends_at_once_and_spares_the_other_samples(caplog):
    start = rough_gas(16).float()
    start[0, 0, 3] = -0.1
    u = EquationModel(euler("open"), [1 / 16], 0.03).requires_grad_(False)(start)
    assert u[0].isnan().all()
    assert u[1].isfinite().all()
    assert "rho above zero" in caplog.text.replace(" and E", "")


def test_names_and_coefficients_are_no_part_of_a_kernel_and_without_a_compiler_torch_takes_over(
    monkeypatch, tmp_path, caplog
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(sweep, "_kernel", sweep._kernel.__wrapped__)
    start = np.linspace(1, -1, 20)[None]
    expected = solved(burgers(), start, 0.3)
    solved(burgers().renamed({"u": "*/ exit(1);"}).with_coefficient("(*/ exit(1);^2)_x", -2), start, 0.1)
    assert len(list(tmp_path.glob("prelowd/kernels/*"))) == 1
    monkeypatch.setenv("CC", str(tmp_path / "no-compiler"))
    with caplog.at_level(logging.WARNING):
        np.testing.assert_allclose(solved(burgers(), start, 0.3), expected, atol=1e-6)
    assert "Install gcc" in caplog.text


def test_a_formula_in_a_model_file_is_never_run():
    equation = law(Domain(("open",)), [("u", 1, {Variable("open('ran', 'w')", arguments=("u",)): 1})])
    with pytest.raises(pl.PrelowdError, match="cannot be part of a term"):
        solved(Equation.from_dict(equation.to_dict()), np.ones((1, 8)), 0.1)


def tubes(solutions, cells, end):
    times = np.linspace(0, end, 25)
    return np.array([[riemann.cell_averages(solution, cells, time) for time in times] for solution in solutions])


def test_eulers_flux_is_discovered_from_shock_tubes_and_saved_and_solved_in_2d():
    states = np.random.default_rng(0).uniform([0.2, -0.7, 0.2], 1, (12, 2, 3))
    u = tubes([functools.partial(riemann.gas, *pair) for pair in states], 96, 0.15)
    x = (np.arange(96) + 0.5) / 96
    fields = {name: (("sample", "time", "x"), u[:, :, k]) for k, name in enumerate(("rho", "m", "E"))}
    lines = xr.Dataset(fields, {"time": np.linspace(0, 0.15, 25), "x": x})
    pl.save_model(pl.discover(lines, vectors=[["m"]]), "gas.safetensors")
    model = pl.load_model("gas.safetensors")
    assert "finite-volume" in repr(model)
    assert model.domain.boundaries == ("open",)
    expected = euler("open")
    found = dict(zip(model.equation().terms, model.equation().coefficients, strict=True))
    assert found == pytest.approx(dict(zip(expected.terms, expected.coefficients, strict=True)), abs=0.01)

    def along_y(time):
        density, momentum, energy = riemann.cell_averages(functools.partial(riemann.gas, *SOD), 96, time)
        values = {"rho": density, "m": density, "m_y": momentum, "E": energy + density / 2}
        return xr.Dataset({name: (("x", "y"), np.tile(one, (96, 1))) for name, one in values.items()}, {"x": x, "y": x})

    forecast = pl.rollout(model, along_y(0), steps=2, dt=0.1, boundaries="open", vectors=[["m", "m_y"]])
    assert error(forecast.isel(time=-1).squeeze().to_dataarray(), along_y(0.2).to_dataarray()) < 0.01


def test_a_system_that_the_method_was_not_developed_on_is_discovered_through_noise():
    """Keyfitz and Kranzer's w_t + (|w|^2 w)_x = 0: a contact turns w, and its length obeys r_t + (r^3)_x = 0."""

    def solution(left, right, speeds):
        length = riemann.scalar(lambda r: r**3, left[0], right[0], speeds)[0]
        angle = np.where(speeds < left[0] ** 2, left[1], right[1])
        return length * np.stack([np.cos(angle), np.sin(angle)])

    *seen, unseen = np.random.default_rng(0).uniform([0.3, -3], [1, 3], (13, 2, 2))
    u = tubes([functools.partial(solution, *pair) for pair in seen], 64, 0.2)
    u += 0.01 * u.std() * np.random.default_rng(1).normal(size=u.shape)
    equation = discover_equation(u, Domain(("open",), ("u", "v")), [1 / 64], 0.2 / 24, Options(width=0, effort=0.1))
    assert equation.scheme == "finite-volume"
    assert sorted(equation.table().term) == ["(u v^2)_x", "(u^2 v)_x", "(u^3)_x", "(v^3)_x"]
    assert equation.coefficients == pytest.approx([-1] * 4, rel=0.03)
    assert riemann_error(equation, functools.partial(solution, *unseen), 0.15)[1] < 0.02


def test_a_flux_that_the_library_lacks_is_approximated():
    def flux(u):
        return u**2 / (u**2 + 0.5 * (1 - u) ** 2)

    pairs = [(1, 0), (0, 1), *np.random.default_rng(0).uniform(size=(10, 2))]
    u = tubes([functools.partial(riemann.scalar, flux, *pair) for pair in pairs], 128, 0.2)
    equation = discover_equation(u, Domain(("open",)), [1 / 128], 0.2 / 24)
    assert equation.scheme == "finite-volume"
    assert riemann_error(equation, functools.partial(riemann.scalar, flux, 0.9, 0.1), 0.2)[1] < 0.02


def test_the_commands_and_a_study_carry_traffic_from_lines_to_a_plane(tmp_path):
    """The files state no boundaries, and each line has another state at each end."""

    def runs(pairs):
        return tubes([functools.partial(riemann.scalar, lambda u: u * (1 - u), *pair) for pair in pairs], 64, 0.4)[
            :, :, 0
        ]

    x, times = (np.arange(64) + 0.5) / 64, np.linspace(0, 0.4, 25)
    lines, plane = runs(np.random.default_rng(0).uniform(size=(10, 2))), runs([(0.1, 0.6)])[..., None].repeat(12, 3)
    xr.Dataset({"u": (("sample", "time", "x"), lines)}, {"time": times, "x": x}).to_netcdf("lines.nc")
    xr.Dataset({"u": (("sample", "time", "x", "y"), plane)}, {"time": times, "x": x, "y": x[:12]}).to_netcdf("plane.nc")
    assert "finite-volume" in invoke("fit", "lines.nc", "-o", "law.safetensors").stdout
    invoke("predict", "law.safetensors", "plane.nc", "--steps", "24", "-o", "forecast.npy")
    assert error(np.load("forecast.npy")[0, -1, 0], plane[0, -1]) < 0.01
    study = {
        "datasets": [{"source": "lines.nc", "target": "plane.nc"}],
        "grid": {"configs": ["R0"], "seeds": 1},
        "evaluation": {"rollout": 20},
    }
    run_in_process(Workspace(pl.load_study(study), "study"))
    invoke("report", "study")
    assert "finite-volume" in (tmp_path / "study/report/index.html").read_text()
    model = pl.load_model(invoke("best", "study").stdout.strip())
    assert error(pl.rollout(model, "plane.nc", 24).u[0, -1], plane[0, -1]) < 0.01


@pytest.mark.parametrize("noise", [0, 0.03])
def test_steep_waves_that_the_grid_resolves_keep_the_spectral_scheme(noise):
    rng = np.random.default_rng(0)
    x = np.arange(32) / 32 - 0.01 * np.arange(40)[:, None, None] + rng.uniform(size=(4, 1, 1, 1))
    u = np.sin(2 * np.pi * x) + 0.5 * np.cos(6 * np.pi * x) + noise * rng.normal(size=x.shape)
    model = EquationModel(discover_equation(u, Domain(("periodic",)), [1 / 32], 0.01), [1 / 32], 0.01)
    assert "solved by a spectral scheme" in repr(model)
    assert "finite-volume" in repr(model.with_scheme("finite-volume"))


def test_finite_volumes_are_refused_for_a_diffusion():
    equation = burgers().with_terms([Term((Part("u", (0, 0), ((Variable("u"), 1),)),))], [1.0])
    with pytest.raises(pl.PrelowdError, match="Keep the spectral scheme for u_t = u_xx"):
        EquationModel(equation, [0.1], 0.1).with_scheme("finite-volume")
